//! Writing events, on a rate limit of their own so that they never hold up a launch.

use std::sync::Arc;

use futures::StreamExt;
use karpenter_capi_core::api::condition::stored_time;
use karpenter_capi_engine::protocol::{ApiError, Event};
use serde_json::json;
use tokio::sync::mpsc::{self, Sender};

use super::{
    api::{ApiClient, Collection, MANAGER},
    permit::{WritePermit, WriteScope},
};

const MAX_QUEUED_EVENTS: usize = 50_000;
const MAX_CONCURRENT_WRITES: usize = 4;
const MAX_MESSAGE_BYTES: usize = 8192;
const MAX_NAME_PREFIX_BYTES: usize = 200;

/// Returns a queue of events, and the task that writes them.
pub fn start(
    client: Arc<ApiClient>,
    permit: Arc<WritePermit>,
) -> (Sender<Event>, impl Future<Output = ()>) {
    let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_EVENTS);
    let events = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    let writer = events.for_each_concurrent(MAX_CONCURRENT_WRITES, move |event: Event| {
        let client = client.clone();
        let permit = permit.clone();
        async move {
            if let Err(error) = write(&client, &permit, &event).await
                && !is_namespace_going_away(&error)
            {
                tracing::warn!(
                    object = %event.key,
                    event = event.message,
                    "cannot write an event: {}",
                    error.message
                );
            }
        }
    });
    (sender, writer)
}

/// A deleted namespace gives 404. A terminating one gives 403, with the namespace as the cause.
fn is_namespace_going_away(error: &ApiError) -> bool {
    match error.code {
        Some(404) => true,
        Some(403) => error.fields.iter().any(|field| field == "metadata.namespace"),
        _ => false,
    }
}

async fn write(client: &ApiClient, permit: &WritePermit, event: &Event) -> Result<(), ApiError> {
    let namespace = event.key.namespace();
    let name = event.key.name();
    let name_prefix = name[..name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches('.');
    let now = stored_time(jiff::Timestamp::now());
    let body = json!({
        "metadata": {"generateName": format!("{name_prefix}-")},
        "involvedObject": {
            "apiVersion": event.kind.api_version(),
            "kind": event.kind.name(),
            "namespace": namespace,
            "name": name,
            "uid": event.uid,
        },
        "type": event.severity,
        "reason": event.reason,
        "message": event.message[..event.message.floor_char_boundary(MAX_MESSAGE_BYTES)],
        "source": {"component": MANAGER},
        "reportingComponent": MANAGER,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let event_namespace = if namespace.is_empty() { "default" } else { namespace };
    let request = Collection::new("", "v1", event_namespace, "events").create(&body)?;
    client.send_if(request, || permit.check(WriteScope::Reports)).await?;
    Ok(())
}
