//! A pass-through in front of an API server that can be cut and restored.

use std::sync::{Arc, Mutex};

use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

pub struct Proxy {
    pub url: String,
    /// `None` while it is cut.
    connections: Arc<Mutex<Option<JoinSet<()>>>>,
    _listener: JoinSet<()>,
}

impl Proxy {
    pub async fn to(url: &str) -> Self {
        let target = url.trim_start_matches("https://").to_string();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let connections = Arc::new(Mutex::new(Some(JoinSet::new())));
        let mut tasks = JoinSet::new();
        let shared = connections.clone();
        tasks.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut server = TcpStream::connect(&target).await.unwrap();
                if let Some(open) = shared.lock().unwrap().as_mut() {
                    open.spawn(async move {
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
                    });
                }
            }
        });
        Self { url, connections, _listener: tasks }
    }

    pub fn cut(&self) {
        *self.connections.lock().unwrap() = None;
    }

    pub fn restore(&self) {
        *self.connections.lock().unwrap() = Some(JoinSet::new());
    }
}
