//! Following a cluster's workloads for a while, for the command `record`. Nothing is written.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, stream::select_all};
use jiff::Timestamp;
use karpenter_capi_core::{api::kind::Kind, model::keys};
use karpenter_capi_simulator::replay::{RECORDED_KINDS, Recording};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde_json::{Value, json};

use super::access::endpoints::Endpoints;

fn api_of(client: &Client, kind: Kind) -> Api<DynamicObject> {
    let name = GroupVersionKind::gvk(kind.group(), kind.version(), kind.name());
    Api::all_with(client.clone(), &ApiResource::from_gvk_with_plural(&name, kind.plural()))
}

/// The region of any Node. Without one, `simulate` says which region it has assumed.
async fn region(client: &Client) -> Option<String> {
    let one = ListParams::default().labels(keys::REGION).limit(1);
    let nodes = api_of(client, Kind::Node).list_metadata(&one).await.ok()?;
    nodes.items.into_iter().next()?.metadata.labels?.remove(keys::REGION)
}

/// The kinds that can be listed. Those of ours may not be installed yet.
async fn readable_kinds(client: &Client) -> Result<Vec<(Kind, Api<DynamicObject>)>> {
    let mut readable = Vec::new();
    for kind in RECORDED_KINDS {
        let api = api_of(client, kind);
        match api.list_metadata(&ListParams::default().limit(1)).await {
            Ok(_) => readable.push((kind, api)),
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            Err(error) => return Err(error).context(format!("cannot list {}", kind.plural())),
        }
    }
    Ok(readable)
}

/// Returns the timeline after `length`, or sooner if a signal comes. `report` is told when the
/// recording has begun, and of watches that fail.
pub async fn record(
    endpoints: &Endpoints,
    length: Duration,
    report: impl Fn(&str),
) -> Result<Value> {
    let mut stop = std::pin::pin!(super::stop_signal()?);
    let client = endpoints.workload().await?.active_client().client.clone();
    let kinds = readable_kinds(&client).await?;
    let region = region(&client).await;
    let mut unlisted: Vec<_> = kinds.iter().map(|(kind, _)| *kind).collect();
    let mut events = select_all(kinds.into_iter().map(|(kind, api)| {
        let watch = watcher::watcher(api, watcher::Config::default()).default_backoff();
        watch.map(move |event| (kind, event)).boxed()
    }));
    let mut end = std::pin::pin!(tokio::time::sleep(length));
    let mut recording = Recording::new(Timestamp::now());
    let mut lists = BTreeMap::<Kind, Vec<Value>>::new();
    let mut initial_steps = None;
    loop {
        let (kind, event) = tokio::select! {
            () = &mut stop => break,
            () = &mut end, if initial_steps.is_some() => break,
            Some(next) = events.next() => next,
        };
        let now = Timestamp::now();
        match event {
            Ok(Event::Init) => _ = lists.remove(&kind),
            Ok(Event::InitApply(object)) => lists.entry(kind).or_default().push(json!(object)),
            Ok(Event::InitDone) => {
                recording.replace(kind, &lists.remove(&kind).unwrap_or_default(), now);
                unlisted.retain(|other| *other != kind);
            }
            Ok(Event::Apply(object)) => recording.apply(kind, &json!(object), now),
            Ok(Event::Delete(object)) => recording.delete(kind, &json!(object), now),
            Err(error) => {
                report(&format!("the watch of {} is started again: {error}", kind.plural()));
            }
        }
        if unlisted.is_empty() && initial_steps.is_none() {
            initial_steps = Some(recording.steps());
            report("recording; Ctrl-C ends it early, and still prints the timeline");
        }
    }
    let initial_steps = initial_steps.context("stopped before the cluster had been read")?;
    let mut timeline = recording.finish(initial_steps, Timestamp::now());
    timeline["region"] = region.into();
    Ok(timeline)
}
