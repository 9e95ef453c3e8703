//! A front for an API server that sees each request, and can refuse it or lose its answer.

use std::{path::PathBuf, sync::Arc};

use axum::{
    Router,
    body::{Body, to_bytes},
    extract::Request,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header, request::Parts};
use karpenter_capi::demo::plane::ControlPlane;
use tokio::{net::TcpListener, sync::Notify, task::JoinSet};

pub enum Handling {
    Pass,
    Refuse(StatusCode),
    CutBefore,
    CutAfter,
    /// The request is forwarded and the `Notify` is woken, but no answer ever comes.
    Hold(Arc<Notify>),
    Hang,
    /// An answer that never ends.
    Flood,
}

pub struct Gate {
    pub url: String,
    _server: JoinSet<()>,
}

fn cut() -> Response {
    Body::from_stream(futures::stream::iter([Err::<Vec<u8>, _>("cut")])).into_response()
}

/// Writes to Leases and Events do not count, as they are not the engine's.
pub fn is_write(request: &Parts) -> bool {
    request.method != http::Method::GET
        && !["/leases", "/events"].iter().any(|it| request.uri.path().contains(it))
}

impl Gate {
    /// Starts a gate that forwards requests with the administrator's credentials.
    pub async fn before(
        plane: &ControlPlane,
        judge: impl Fn(&Parts) -> Handling + Clone + Send + Sync + 'static,
    ) -> Self {
        let client = plane.admin.client.clone();
        let handle = move |request: Request| async move {
            let (mut parts, body) = request.into_parts();
            let fate = judge(&parts);
            let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
            parts.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            parts.headers.remove(header::AUTHORIZATION);
            parts.headers.remove(header::HOST);
            let forward = client.send(http::Request::from_parts(parts, body.into()));
            match fate {
                Handling::Pass => {
                    forward.await.map_or_else(|_| cut(), |answer| answer.map(Body::new))
                }
                Handling::Refuse(status) => status.into_response(),
                Handling::CutBefore => cut(),
                Handling::CutAfter => forward.await.map_or_else(|_| cut(), |_| cut()),
                Handling::Hold(landed) => {
                    _ = forward.await;
                    landed.notify_one();
                    std::future::pending().await
                }
                Handling::Hang => std::future::pending().await,
                Handling::Flood => {
                    Body::from_stream(futures::stream::repeat(Ok::<_, String>(vec![b' '; 1 << 16])))
                        .into_response()
                }
            }
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut server = JoinSet::new();
        let url = format!("http://{}", listener.local_addr().unwrap());
        server
            .spawn(async { axum::serve(listener, Router::new().fallback(handle)).await.unwrap() });
        Self { url, _server: server }
    }

    pub fn kubeconfig(&self, plane: &ControlPlane) -> PathBuf {
        plane.kubeconfig_for(self.url.rsplit(':').next().unwrap(), &self.url, "any").unwrap()
    }
}
