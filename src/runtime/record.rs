//! Following a cluster's workloads for a while, for the command `record`. Nothing is written.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, stream::select_all};
use jiff::Timestamp;
use karpenter_capi_core::api::kind::Kind;
use karpenter_capi_simulator::replay::{RECORDED_KINDS, Recording};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use serde_json::{Value, json};

use super::access::endpoints::Endpoints;

/// The kinds that can be listed. Those of ours may not be installed yet.
async fn readable_kinds(endpoints: &Endpoints) -> Result<Vec<(Kind, Api<DynamicObject>)>> {
    let client = endpoints.workload().await?.active_client().client.clone();
    let mut readable = Vec::new();
    for kind in RECORDED_KINDS {
        let name = GroupVersionKind::gvk(kind.group(), kind.version(), kind.name());
        let resource = ApiResource::from_gvk_with_plural(&name, kind.plural());
        let api = Api::all_with(client.clone(), &resource);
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
    let kinds = readable_kinds(endpoints).await?;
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
    Ok(recording.finish(initial_steps, Timestamp::now()))
}
