//! Writing events, on a rate limit of their own so that they never hold up a launch.

use std::sync::Arc;

use futures::StreamExt;
use http::Method;
use karpenter_capi_core::api::condition::stored_time;
use karpenter_capi_engine::protocol::{ApiError, Event};
use serde_json::json;
use tokio::sync::mpsc::{self, Sender};

use super::{
    api::{Server, escaped, request},
    execute::MANAGER,
    tenure::{Right, Tenure},
};

const QUEUE: usize = 50_000;
const MAX_MESSAGE: usize = 8192;

pub fn start(
    server: Arc<Server>,
    tenure: Arc<Tenure>,
) -> (Sender<Event>, impl Future<Output = ()>) {
    let (sender, mut receiver) = mpsc::channel(QUEUE);
    let events = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    let writer = events.for_each_concurrent(4, move |event: Event| {
        let (server, tenure) = (server.clone(), tenure.clone());
        async move {
            // 404 and a terminating namespace only mean that the object is going away.
            if let Err(failure) = write(&server, &tenure, &event).await
                && failure.code != Some(404)
                && !failure.message.contains("being terminated")
            {
                tracing::warn!(object = %event.key, event = event.message, "cannot write an event: {}", failure.message);
            }
        }
    });
    (sender, writer)
}

async fn write(server: &Server, tenure: &Tenure, event: &Event) -> Result<String, ApiError> {
    let (namespace, name, now) =
        (event.key.namespace(), event.key.name(), stored_time(jiff::Timestamp::now()));
    let body = json!({
        "metadata": {"generateName": format!("{}-", name[..name.floor_char_boundary(200)].trim_end_matches('.'))},
        "involvedObject": {"apiVersion": event.kind.api_version(), "kind": event.kind.name(), "namespace": namespace, "name": name, "uid": event.uid},
        "type": event.severity,
        "reason": event.reason,
        "message": event.message[..event.message.floor_char_boundary(MAX_MESSAGE)],
        "source": {"component": MANAGER},
        "reportingComponent": MANAGER,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let path = format!(
        "/api/v1/namespaces/{}/events",
        escaped(if namespace.is_empty() { "default" } else { namespace })
    );
    server
        .send_if(request(Method::POST, &path, Some(&body))?, || tenure.grants(Right::Report))
        .await
}
