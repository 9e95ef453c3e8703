//! List, then watch, for ever; each object is reduced to a fact as it arrives.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Method, header};
use http_body_util::BodyExt;
use karpenter_capi_core::{
    api::{
        kind::Source,
        meta::{MetaOnly, Version},
    },
    capi::NotReady,
    state::fact::Fact,
};
use karpenter_capi_engine::protocol::{ApiError, WatchEvent};
use kube::client::Body;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::mpsc::Sender,
    time::{Instant, sleep, timeout_at},
};

use super::api::{MAX_ANSWER, Server, TOO_LONG, escaped, request, unanswered};

const PAGE: usize = 500;
/// Short, so that a connection that died quietly is noticed soon.
const WATCH_SECONDS: u64 = 60;
const MAX_PAUSE: Duration = Duration::from_secs(10);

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
    pub fn facts(&self, source: &Source) -> Result<Vec<Fact>, ApiError> {
        self.items
            .iter()
            .flatten()
            .map(|item| Fact::read(source, *item).map_err(unanswered))
            .collect()
    }
}

#[derive(Deserialize)]
struct Change<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    object: &'a RawValue,
}

pub fn not_ready(source: &Source, failure: &ApiError) -> NotReady {
    let is_workload = matches!(source, Source::Workload(_));
    let (server, message) = (if is_workload { "workload" } else { "management" }, &failure.message);
    match failure.code {
        Some(401) => NotReady::new(
            "Unauthorized",
            format!("the {server} API server refuses our credentials; renew them"),
        ),
        Some(403) => NotReady::new(
            NotReady::FORBIDDEN,
            format!("cannot read {source} objects: {message}; grant that permission"),
        ),
        Some(404) if is_workload => NotReady::new(
            NotReady::CRD_NOT_FOUND,
            format!(
                "the {source} CRD is not installed; apply the files in crds/, or run the fleet with --install-crds"
            ),
        ),
        Some(404) => NotReady::new(
            NotReady::CRD_NOT_FOUND,
            format!(
                "the management cluster has no {source} CRD; install its provider, or point --cluster-api-kubeconfig at the cluster that has it"
            ),
        ),
        _ => NotReady::new(
            "Unreachable",
            format!("the {server} API server is unreachable: {message}"),
        ),
    }
}

/// Hands on each sight, as whatever its receiver takes.
pub struct Watcher<T> {
    pub source: Source,
    pub server: Arc<Server>,
    /// Empty for all.
    pub namespace: String,
    pub selector: String,
    pub sights: Sender<T>,
    pub wrap: fn(Source, WatchEvent) -> T,
}

impl<T> Watcher<T> {
    pub async fn run(self) {
        let (mut pause, mut page_size) = (Duration::ZERO, PAGE);
        while !self.sights.is_closed() {
            let started = Instant::now();
            match (self.follow(page_size).await, &self.source) {
                // The version expired: list again.
                (Ok(()), _) => {}
                (Err(failure), _) if failure.message == TOO_LONG && page_size > 1 => {
                    page_size = page_size.div_ceil(5)
                }
                (Err(ApiError { code: Some(404), .. }), Source::Workload(kind))
                    if kind.is_optional() =>
                {
                    self.report(WatchEvent::ListFinished(Version::default())).await;
                }
                (Err(failure), source) => {
                    self.server.forget_versions();
                    self.report(WatchEvent::Unreadable(not_ready(source, &failure))).await;
                }
            }
            pause = if started.elapsed() > MAX_PAUSE {
                Duration::ZERO
            } else {
                (pause * 2).clamp(Duration::from_millis(250), MAX_PAUSE)
            };
            sleep(pause).await;
        }
    }

    async fn report(&self, sight: WatchEvent) {
        _ = self.sights.send((self.wrap)(self.source.clone(), sight)).await;
    }

    async fn list(&self, path: &str, page_size: usize) -> Result<Version, ApiError> {
        let mut next = String::new();
        loop {
            let (facts, position) = {
                let text = self
                    .server
                    .get(&format!("{path}&limit={page_size}&continue={}", escaped(&next)))
                    .await?;
                let page: Page = serde_json::from_str(&text).map_err(unanswered)?;
                (page.facts(&self.source)?, page.metadata)
            };
            self.report(WatchEvent::Listed(facts)).await;
            if position.next.is_empty() {
                return Ok(position.resource_version);
            }
            next = position.next;
        }
    }

    async fn follow(&self, page_size: usize) -> Result<(), ApiError> {
        self.report(WatchEvent::ListStarted).await;
        let (collection, address) = (
            self.server.collection(&self.source, &self.namespace).await?,
            self.server.access.issued().address,
        );
        let path = format!("{collection}?labelSelector={}", escaped(&self.selector));
        let mut version = self.list(&path, page_size).await?;
        let mut listed = Some(WatchEvent::ListFinished(version));
        // One server's versions mean nothing to another.
        while self.server.access.issued().address == address {
            let query = format!(
                "{path}&watch=1&allowWatchBookmarks=true&timeoutSeconds={WATCH_SECONDS}&resourceVersion={}",
                version.0
            );
            let mut watch = request(Method::GET, &query, None)?;
            watch
                .headers_mut()
                .insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            let deadline = Instant::now() + Duration::from_secs(WATCH_SECONDS + 15);
            let opened = timeout_at(deadline, self.server.open(watch)).await;
            let body = opened.map_err(|_| unanswered("a watch got no answer"))??;
            // Not before the watch is open: a list that cannot be followed would go stale unnoticed.
            if let Some(listed) = listed.take() {
                self.report(listed).await;
            }
            if timeout_at(deadline, self.take_lines(body, &mut version)).await == Ok(None) {
                break;
            }
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// `None` when the watch cannot go on from `version`.
    async fn take_lines(&self, mut body: Body, version: &mut Version) -> Option<()> {
        let mut line = Vec::new();
        while let Some(Ok(frame)) = body.frame().await {
            for part in frame
                .data_ref()
                .into_iter()
                .flat_map(|data| data.split_inclusive(|byte| *byte == b'\n'))
            {
                line.extend_from_slice(part);
                if part.ends_with(b"\n") || line.len() > MAX_ANSWER {
                    *version = self.take_line(&std::mem::take(&mut line)).await?;
                }
            }
        }
        Some(())
    }

    async fn take_line(&self, line: &[u8]) -> Option<Version> {
        let change: Change = serde_json::from_slice(line).ok()?;
        if ["ADDED", "MODIFIED"].contains(&change.kind) {
            let fact = Fact::read(&self.source, change.object).ok()?;
            let version = fact.version;
            self.report(WatchEvent::Changed(Box::new(fact))).await;
            return Some(version);
        }
        let MetaOnly { metadata } = MetaOnly::deserialize(change.object).ok()?;
        if change.kind == "DELETED" {
            self.report(WatchEvent::Deleted(metadata.namespaced_name(), metadata.resource_version))
                .await;
        }
        (change.kind != "ERROR").then_some(metadata.resource_version)
    }
}
