//! Listing and then watching one kind, for ever. Each object is reduced to a fact as it arrives.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, header};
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
use kube::{
    client::Body,
    core::params::{ListParams, WatchParams},
};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    sync::mpsc::Sender,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::api::{ApiClient, Collection, MAX_RESPONSE_BYTES, Request, RequestError, local_error};

const MAX_PAGE_SIZE: u32 = 500;
/// The server ends each watch after this long. It is short, so that a connection that has died
/// quietly is noticed soon.
const SERVER_TIMEOUT_SECONDS: u32 = 60;
/// We end a watch ourselves if the server has not done so by then.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(SERVER_TIMEOUT_SECONDS as u64 + 15);
const RECONNECT_DELAY: Duration = Duration::from_millis(100);
/// For this long, a watch that the server has no time for counts only as late.
const MAX_THROTTLING: Duration = Duration::from_secs(30);
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// One page of a list.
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
    continue_token: String,
}

impl Page<'_> {
    pub fn facts(&self, source: &Source) -> Result<Vec<Fact>, ApiError> {
        self.items
            .iter()
            .flatten()
            .map(|item| Fact::read(source, *item).map_err(local_error))
            .collect()
    }
}

/// One line of a watch's response.
#[derive(Deserialize)]
struct RawEvent<'a> {
    #[serde(rename = "type")]
    type_: &'a str,
    object: &'a RawValue,
}

/// Says why a kind cannot be read, and what the operator can do about it.
pub fn not_ready(source: &Source, error: &ApiError) -> NotReady {
    let is_workload = matches!(source, Source::Workload(_));
    let server = if is_workload { "workload" } else { "management" };
    let message = &error.message;
    match error.code {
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
                "the {source} CRD is not installed; apply the files in crds/, or run the fleet \
                 with --install-crds"
            ),
        ),
        Some(404) => NotReady::new(
            NotReady::CRD_NOT_FOUND,
            format!(
                "the management cluster has no {source} CRD; install its provider, or point \
                 --cluster-api-kubeconfig at the cluster that has it"
            ),
        ),
        _ => NotReady::new(
            "Unreachable",
            format!("the {server} API server is unreachable: {message}"),
        ),
    }
}

/// How long to wait before a request is repeated, if the server has only answered that it is busy.
/// That is no outage, unless it lasts.
fn wait_before_repeating(error: &RequestError, tried_for: Duration) -> Option<Duration> {
    match error {
        RequestError::Other(ApiError { code: Some(429), retry_after, .. })
            if tried_for < MAX_THROTTLING =>
        {
            Some(retry_after.unwrap_or_default().max(MIN_BACKOFF))
        }
        _ => None,
    }
}

async fn despite_throttling<T, F: Future<Output = Result<T, RequestError>>>(
    request: impl Fn() -> F,
) -> Result<T, RequestError> {
    let started = Instant::now();
    loop {
        let error = match request().await {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        sleep(wait_before_repeating(&error, started.elapsed()).ok_or(error)?).await;
    }
}

/// What follows when a list, or the watch after it, has ended.
#[derive(Debug, PartialEq)]
enum Recovery {
    ListAgain {
        page_size: u32,
    },
    /// The kind counts as unreadable until a list succeeds, which holds up the engine.
    Outage(ApiError),
}

impl Recovery {
    fn after(outcome: Result<(), RequestError>, page_size: u32) -> Self {
        match outcome {
            // A version or a page that has expired only calls for a new list.
            Ok(()) | Err(RequestError::Other(ApiError { code: Some(410), .. })) => {
                Self::ListAgain { page_size }
            }
            Err(RequestError::ResponseTooLarge) if page_size > 1 => {
                Self::ListAgain { page_size: page_size.div_ceil(5) }
            }
            Err(error) => Self::Outage(error.into()),
        }
    }
}

/// Sends the watch events of one kind to a channel.
pub struct Watcher<T> {
    pub source: Source,
    pub client: Arc<ApiClient>,
    /// The namespace to watch, or empty for all namespaces.
    pub namespace: String,
    /// A label selector, or empty for all objects.
    pub selector: String,
    pub sender: Sender<T>,
    /// Turns an event into what the channel carries.
    pub wrap: fn(Source, WatchEvent) -> T,
}

impl<T> Watcher<T> {
    /// Runs until the channel is closed.
    pub async fn run(self) {
        let mut backoff = Duration::ZERO;
        let mut page_size = MAX_PAGE_SIZE;
        while !self.sender.is_closed() {
            let started = Instant::now();
            match Recovery::after(self.list_and_watch(page_size).await, page_size) {
                Recovery::ListAgain { page_size: next } => page_size = next,
                Recovery::Outage(error) => self.report_error(&error).await,
            }
            backoff = if started.elapsed() > MAX_BACKOFF {
                Duration::ZERO
            } else {
                (backoff * 2).clamp(MIN_BACKOFF, MAX_BACKOFF)
            };
            sleep(backoff).await;
        }
    }

    async fn report(&self, event: WatchEvent) {
        _ = self.sender.send((self.wrap)(self.source.clone(), event)).await;
    }

    async fn report_error(&self, error: &ApiError) {
        let is_optional = matches!(&self.source, Source::Workload(kind) if kind.is_optional());
        if is_optional && error.code == Some(404) {
            // An optional kind that is not installed simply has no objects.
            self.report(WatchEvent::ListFinished(Version::default())).await;
        } else {
            self.client.forget_versions();
            self.report(WatchEvent::Unreadable(not_ready(&self.source, error))).await;
        }
    }

    /// Returns `Ok` when the watch cannot be resumed, so that the kind has to be listed again.
    async fn list_and_watch(&self, page_size: u32) -> Result<(), RequestError> {
        self.report(WatchEvent::ListStarted).await;
        let collection = self.client.collection(&self.source, &self.namespace).await?;
        let address = self.client.access.active_client().address;
        let mut version = self.list(&collection, page_size).await?;
        let mut list_finished = Some(WatchEvent::ListFinished(version));
        // One server's resource versions mean nothing to another server.
        while self.client.access.active_client().address == address {
            let body = despite_throttling(|| self.open_watch(&collection, version)).await?;
            let deadline = Instant::now() + CLIENT_TIMEOUT;
            // The list counts as finished only once the watch is open. A list that cannot be
            // watched would go stale unnoticed.
            if let Some(event) = list_finished.take() {
                self.report(event).await;
            }
            if timeout_at(deadline, self.read_events(body, &mut version)).await == Ok(None) {
                break;
            }
            sleep(RECONNECT_DELAY).await;
        }
        Ok(())
    }

    async fn open_watch(
        &self,
        collection: &Collection,
        from: Version,
    ) -> Result<Body, RequestError> {
        let request = self.watch_request(collection, from)?;
        let Ok(response) = timeout(CLIENT_TIMEOUT, self.client.stream(request)).await else {
            return Err(local_error("a watch got no answer").into());
        };
        Ok(response?)
    }

    /// Reports every page, and returns the resource version to watch from.
    async fn list(&self, collection: &Collection, page_size: u32) -> Result<Version, RequestError> {
        let mut params = ListParams::default().labels(&self.selector).limit(page_size);
        loop {
            let (facts, metadata) =
                despite_throttling(|| self.read_page(collection, &params)).await?;
            self.report(WatchEvent::Listed(facts)).await;
            if metadata.continue_token.is_empty() {
                return Ok(metadata.resource_version);
            }
            params.continue_token = Some(metadata.continue_token);
        }
    }

    async fn read_page(
        &self,
        collection: &Collection,
        params: &ListParams,
    ) -> Result<(Vec<Fact>, PageMeta), RequestError> {
        let text = self.client.send_if(collection.list(params)?, || Ok(())).await?;
        let page: Page = serde_json::from_str(&text).map_err(local_error)?;
        Ok((page.facts(&self.source)?, page.metadata))
    }

    fn watch_request(&self, collection: &Collection, from: Version) -> Result<Request, ApiError> {
        let params = WatchParams::default().labels(&self.selector).timeout(SERVER_TIMEOUT_SECONDS);
        let mut request = collection.watch(&params, &from.0.to_string())?;
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        Ok(request)
    }

    /// Reports events until the response ends, and advances `version` past each. Returns `None` if
    /// the watch cannot be resumed from that version.
    async fn read_events(&self, mut body: Body, version: &mut Version) -> Option<()> {
        let mut line = Vec::new();
        while let Some(Ok(frame)) = body.frame().await {
            let Some(data) = frame.data_ref() else { continue };
            for part in data.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(part);
                if part.ends_with(b"\n") || line.len() > MAX_RESPONSE_BYTES {
                    *version = self.read_event(&std::mem::take(&mut line)).await?;
                }
            }
        }
        Some(())
    }

    /// Returns the event's resource version, or `None` if it is an error or cannot be parsed.
    async fn read_event(&self, line: &[u8]) -> Option<Version> {
        let event: RawEvent = serde_json::from_slice(line).ok()?;
        let metadata = || MetaOnly::deserialize(event.object).ok().map(|object| object.metadata);
        match event.type_ {
            "ADDED" | "MODIFIED" => {
                let fact = Fact::read(&self.source, event.object).ok()?;
                let version = fact.version;
                self.report(WatchEvent::Changed(Box::new(fact))).await;
                Some(version)
            }
            "DELETED" => {
                let metadata = metadata()?;
                let version = metadata.resource_version;
                self.report(WatchEvent::Deleted(metadata.namespaced_name(), version)).await;
                Some(version)
            }
            "ERROR" => None,
            // A bookmark only advances the version.
            _ => Some(metadata()?.resource_version),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(code: u16) -> ApiError {
        ApiError { code: Some(code), ..local_error("no") }
    }

    #[test]
    fn a_busy_server_is_asked_again_when_it_says_for_half_a_minute() {
        let seconds = Duration::from_secs;
        let asking_for = |wait| ApiError { retry_after: Some(seconds(wait)), ..answer(429) };
        let cases = [
            (answer(429), 0, Some(MIN_BACKOFF)),
            (asking_for(0), 0, Some(MIN_BACKOFF)),
            (asking_for(7), 29, Some(seconds(7))),
            (asking_for(7), 30, None),
            (answer(410), 0, None),
            (ApiError { code: Some(503), ..asking_for(7) }, 0, None),
            (local_error("no answer"), 0, None),
        ];
        for (error, tried_for, expected) in cases {
            let wait = wait_before_repeating(&error.clone().into(), seconds(tried_for));
            assert_eq!(wait, expected, "{error:?} after {tried_for} s");
        }
    }

    #[test]
    fn an_expired_version_or_a_large_page_is_no_outage() {
        let again = |page_size| Recovery::ListAgain { page_size };
        assert_eq!(Recovery::after(Ok(()), 500), again(500));
        assert_eq!(Recovery::after(Err(answer(410).into()), 500), again(500));
        assert_eq!(Recovery::after(Err(RequestError::ResponseTooLarge), 500), again(100));
        assert_eq!(Recovery::after(Err(RequestError::ResponseTooLarge), 4), again(1));
        assert_eq!(
            Recovery::after(Err(RequestError::ResponseTooLarge), 1),
            Recovery::Outage(RequestError::ResponseTooLarge.into())
        );
        // A 429 gets this far only when it has lasted.
        for error in [answer(401), answer(429), answer(500), local_error("no answer")] {
            assert_eq!(Recovery::after(Err(error.clone().into()), 500), Recovery::Outage(error));
        }
    }
}
