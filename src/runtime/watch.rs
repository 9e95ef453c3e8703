//! List, then watch, for ever; each object is reduced to a fact as it arrives.

use std::{sync::Arc, time::Duration};

use futures::{AsyncBufReadExt, StreamExt};
use http::{HeaderValue, Method, header};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::mpsc::Sender;

use super::api::{Servers, escaped, request};
use crate::{
    api::{
        kind::Source,
        meta::{MetaOnly, Version},
    },
    capi::Obstacle,
    engine::protocol::{Failure, Input, Sight},
    model::keys,
    state::fact::Fact,
};

const PAGE: usize = 500;
/// Short, so that a connection that died quietly is noticed soon.
const WATCH_SECONDS: u64 = 60;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Page<'a> {
    metadata: PageMeta,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMeta {
    resource_version: Version,
    #[serde(rename = "continue")]
    next: String,
}

impl Page<'_> {
    pub fn facts(&self, source: &Source) -> Result<Vec<Fact>, Failure> {
        self.items.iter().flatten().map(|item| Fact::read(source, *item).map_err(Failure::unanswered)).collect()
    }
}

#[derive(Deserialize)]
struct Change<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    object: &'a RawValue,
}

pub fn obstacle(source: &Source, failure: &Failure) -> Obstacle {
    let is_workload = matches!(source, Source::Workload(_));
    let (server, message) = (if is_workload { "workload" } else { "management" }, &failure.message);
    match failure.code {
        Some(401) => {
            Obstacle::new("Unauthorized", format!("the {server} API server refuses our credentials; renew them"))
        }
        Some(403) => {
            Obstacle::new("Forbidden", format!("cannot read {source} objects: {message}; grant that permission"))
        }
        Some(404) if is_workload => {
            Obstacle::new("CRDNotFound", format!("the {source} CRD is not installed; apply the files in crds/"))
        }
        Some(404) => Obstacle::new(
            "CRDNotFound",
            format!(
                "the management cluster has no {source} CRD; install its provider, or point --cluster-api-kubeconfig at the cluster that has it"
            ),
        ),
        _ => Obstacle::new("Unreachable", format!("the {server} API server is unreachable: {message}")),
    }
}

pub struct Watcher {
    pub source: Source,
    pub servers: Arc<Servers>,
    pub inputs: Sender<Input>,
}

impl Watcher {
    pub async fn run(self) {
        let mut pause = Duration::ZERO;
        while !self.inputs.is_closed() {
            let started = tokio::time::Instant::now();
            match (self.follow().await, &self.source) {
                // The version expired: list again.
                (Ok(()), _) => {}
                (Err(Failure { code: Some(404), .. }), Source::Workload(kind)) if kind.is_optional() => {
                    self.report(Sight::ListFinished(Version::default())).await;
                }
                (Err(failure), source) => {
                    self.servers.forget_versions();
                    self.report(Sight::Unreadable(obstacle(source, &failure))).await;
                }
            }
            pause = if started.elapsed() > LONGEST_PAUSE {
                Duration::ZERO
            } else {
                (pause * 2).clamp(Duration::from_millis(250), LONGEST_PAUSE)
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn report(&self, sight: Sight) {
        _ = self.inputs.send(Input::Watch(self.source.clone(), sight)).await;
    }

    /// Of Machines and infrastructure machines, only this Cluster's and only ours.
    fn filter(&self) -> String {
        let is_many = self.source == Source::machines() || matches!(self.source, Source::Infrastructure(_));
        let selector = self.servers.cluster.get().filter(|_| is_many);
        let selector =
            selector.map(|cluster| format!("{},{}={}", keys::NODE_CLAIM_UID, keys::CLUSTER_NAME, cluster.name()));
        format!("labelSelector={}", escaped(&selector.unwrap_or_default()))
    }

    async fn follow(&self) -> Result<(), Failure> {
        self.report(Sight::ListStarted).await;
        let server = self.servers.of(&self.source);
        let path = format!("{}?{}", self.servers.collection(&self.source, "").await?, self.filter());
        let mut position = PageMeta::default();
        loop {
            let text = server.get(&format!("{path}&limit={PAGE}&continue={}", escaped(&position.next))).await?;
            let page: Page = serde_json::from_str(&text).map_err(Failure::unanswered)?;
            self.report(Sight::Listed(page.facts(&self.source)?)).await;
            position = page.metadata;
            if position.next.is_empty() {
                break;
            }
        }
        let (mut version, mut listed) =
            (position.resource_version, Some(Sight::ListFinished(position.resource_version)));
        loop {
            let query = format!(
                "{path}&watch=1&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={}",
                version.0
            );
            let mut watch = request(Method::GET, &query, None)?;
            watch.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            let deadline = tokio::time::Instant::now() + Duration::from_secs(WATCH_SECONDS + 15);
            let opened = tokio::time::timeout_at(deadline, server.client.request_stream(watch)).await;
            let mut lines = std::pin::pin!(opened.map_err(|_| Failure::unanswered("a watch got no answer"))??.lines());
            // Not before the watch is open: a list that cannot be followed would go stale unnoticed.
            if let Some(listed) = listed.take() {
                self.report(listed).await;
            }
            while let Ok(Some(Ok(line))) = tokio::time::timeout_at(deadline, lines.next()).await {
                match self.take_line(&line).await {
                    Some(reached) => version = reached,
                    None => return Ok(()),
                }
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// `None` when the watch cannot go on.
    async fn take_line(&self, line: &str) -> Option<Version> {
        let change: Change = serde_json::from_str(line).ok()?;
        if ["ADDED", "MODIFIED"].contains(&change.kind) {
            let fact = Fact::read(&self.source, change.object).ok()?;
            let version = fact.version;
            self.report(Sight::Changed(Box::new(fact))).await;
            return Some(version);
        }
        let MetaOnly { metadata } = MetaOnly::deserialize(change.object).ok()?;
        if change.kind == "DELETED" {
            self.report(Sight::Deleted(metadata.namespaced_name(), metadata.resource_version)).await;
        }
        (change.kind != "ERROR").then_some(metadata.resource_version)
    }
}
