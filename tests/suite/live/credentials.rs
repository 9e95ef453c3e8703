//! The operator's kubeconfigs work as they do for kubectl. Plugins, issuers and proxies are local
//! stand-ins.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use http::{StatusCode, header};
use karpenter_capi::demo::{plane::ControlPlane, process::Process, setup};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{TlsAcceptor, rustls};

use super::{
    gate::{Gate, Handling},
    rig::*,
};
use crate::support::{PROGRAM, merged, read};

type Notes = Arc<Mutex<Vec<String>>>;

/// Returns its address. It ends with the test's runtime.
async fn serve<F: Future<Output = std::io::Result<()>> + Send + 'static>(
    handle: impl Fn(TcpStream) -> F + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(handle(stream));
        }
    });
    address
}

async fn head(stream: &mut BufReader<impl AsyncRead + Unpin>) -> std::io::Result<String> {
    let mut head = String::new();
    while stream.read_line(&mut head).await? > 2 {}
    Ok(head)
}

async fn counted(stream: &mut BufReader<TcpStream>) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

/// Speaks HTTP CONNECT and SOCKS5, notes what was asked, and leads to the plane whatever that was.
async fn proxy(plane: &ControlPlane, notes: Notes) -> String {
    let target = plane.url.replace("https://", "");
    serve(move |client| {
        let mut client = BufReader::new(client);
        let notes = notes.clone();
        let target = target.clone();
        async move {
            let mut asked = Vec::new();
            if client.fill_buf().await?.first() == Some(&5) {
                client.read_u8().await?;
                let has_login = counted(&mut client).await?.contains(&2);
                client.write_all(&[5, if has_login { 2 } else { 0 }]).await?;
                if has_login {
                    client.read_u8().await?;
                    asked = [counted(&mut client).await?, counted(&mut client).await?].join(&b':');
                    client.write_all(&[1, 0]).await?;
                }
                client.read_u32().await?;
                asked.extend([b" socks ".to_vec(), counted(&mut client).await?].concat());
                client.read_u16().await?;
                client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await?;
            } else {
                asked = head(&mut client).await?.into();
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            }
            notes.lock().unwrap().push(String::from_utf8(asked).unwrap());
            tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?)
                .await
                .map(drop)
        }
    })
    .await
}

fn kubeconfig(plane: &ControlPlane, file: &str, cluster: Value, user: Value) -> PathBuf {
    let mut own: Value = serde_json::from_str(&read(plane.kubeconfig())).unwrap();
    for (place, change) in [("/clusters/0/cluster", cluster), ("/users/0/user", user)] {
        let entry = own.pointer_mut(place).unwrap();
        *entry = merged(entry.take(), change);
    }
    std::fs::write(plane.file(file), own.to_string()).unwrap();
    plane.file(file)
}

/// The error is what it printed.
async fn init(kubeconfig: PathBuf, variables: &[(&str, &str)]) -> Result<(), String> {
    let mut command = tokio::process::Command::new(PROGRAM);
    command.arg("init").env_clear().env("KUBECONFIG", kubeconfig).envs(variables.iter().copied());
    let output = command.output().await.unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

async fn authorities_names_and_proxies(plane: &ControlPlane) {
    let notes = Notes::default();
    let proxy = proxy(plane, notes.clone()).await;
    let port = plane.url.rsplit(':').next().unwrap();
    std::fs::write(plane.file("ca.crt"), &plane.certificate_authority).unwrap();
    // Only the proxy knows the first name. The second is this machine, and is not exempt by itself
    // as loopback is.
    let [hidden, direct] = ["api.invalid", "0.0.0.0"].map(|host| {
        json!({
            "server": format!("https://{host}:{port}"),
            "tls-server-name": "kubernetes",
            "certificate-authority-data": null,
            "certificate-authority": "ca.crt",
        })
    });
    let through = |url: String| merged(hidden.clone(), json!({"proxy-url": url}));
    let cases = [
        (
            hidden.clone(),
            vec![("HTTPS_PROXY", &*proxy), ("NO_PROXY", "other.invalid,")],
            Some("CONNECT api.invalid"),
        ),
        (
            through(format!("http://me:pass@{proxy}")),
            vec![("NO_PROXY", "*")],
            Some("Basic bWU6cGFzcw=="),
        ),
        (through(format!("socks5://{proxy}")), vec![], Some(" socks api.invalid")),
        (through(format!("socks5://me:p%40ss@{proxy}")), vec![], Some("me:p@ss socks api.invalid")),
        (direct.clone(), vec![("https_proxy", &*proxy)], Some("CONNECT 0.0.0.0")),
        (direct.clone(), vec![("https_proxy", &*proxy), ("no_proxy", ".local, 0.0.0.0/8")], None),
    ];
    for (cluster, variables, expected) in cases {
        assert_eq!(
            init(kubeconfig(plane, "case", cluster, json!({})), &variables).await,
            Ok(()),
            "{expected:?}"
        );
        let asked = std::mem::take(&mut *notes.lock().unwrap());
        assert!(expected.map_or(asked.is_empty(), |it| asked[0].contains(it)), "{asked:?}");
    }
    let misnamed =
        kubeconfig(plane, "case", merged(direct, json!({"tls-server-name": "other"})), json!({}));
    assert!(init(misnamed, &[]).await.unwrap_err().contains("certificate"));
}

/// A controller behind a gate that takes only the last of `issued`, and the tokens that it has
/// taken.
async fn guarded(
    plane: &ControlPlane,
    name: &str,
    user: Value,
    issued: Notes,
) -> (Process, Gate, Notes) {
    let taken = Notes::default();
    let noted = taken.clone();
    let gate = Gate::before(plane, move |request| {
        let shown = request
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|it| it.to_str().ok()?.strip_prefix("Bearer "));
        let Some(token) = issued.lock().unwrap().last().filter(|it| shown == Some(it)).cloned()
        else {
            return Handling::Refuse(StatusCode::UNAUTHORIZED);
        };
        let mut noted = noted.lock().unwrap();
        noted.push(token);
        noted.dedup();
        Handling::Pass
    })
    .await;
    let file =
        kubeconfig(plane, name, json!({"server": gate.url}), merged(json!({"token": null}), user));
    let flags = [
        "run",
        &format!("--kubeconfig={}", file.display()),
        "--health-probe-port=0",
        "--metrics-port=0",
        "--disable-leader-election",
    ];
    (
        Process::start(PROGRAM.as_ref(), flags, plane.file(&format!("{name}.log"))).unwrap(),
        gate,
        taken,
    )
}

async fn await_taken(taken: &Notes, count: usize) {
    until(&format!("{count} tokens to be used"), async || {
        (taken.lock().unwrap().len() >= count).then_some(())
    })
    .await;
}

/// As kubelogin is called. A token that says when it expires is renewed before, and any other once
/// it is refused.
async fn plugin(plane: &ControlPlane, name: &str, tells_expiry: bool) {
    let issued = Notes::default();
    let answer = plane.file(&format!("{name}.json"));
    let issue = |token: &str| {
        let expiry =
            tells_expiry.then(|| jiff::Timestamp::now() + jiff::SignedDuration::from_secs(65));
        let credential = json!({
            "kind": "ExecCredential",
            "status": {"token": token, "expirationTimestamp": expiry},
        });
        std::fs::write(answer.with_extension("new"), credential.to_string()).unwrap();
        std::fs::rename(answer.with_extension("new"), &answer).unwrap();
        issued.lock().unwrap().push(token.into());
    };
    let script = r#"case "$KUBERNETES_EXEC_INFO" in *127.0.0.1*) /bin/cat "$ANSWER" ;; *) echo hunter2; exit 3 ;; esac"#;
    let mut exec = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "/bin/sh",
        "args": ["-c", script],
        "env": [{"name": "ANSWER", "value": answer}],
    });
    let failure =
        init(kubeconfig(plane, name, json!({}), json!({"token": null, "exec": exec})), &[])
            .await
            .unwrap_err();
    assert!(failure.contains("plugin /bin/sh failed") && !failure.contains("hunter2"), "{failure}");

    exec["provideClusterInfo"] = true.into();
    issue("first-token");
    let (controller, _gate, taken) =
        guarded(plane, name, json!({"exec": exec}), issued.clone()).await;
    await_taken(&taken, 1).await;
    issue("second-token");
    await_taken(&taken, 2).await;
    assert!(!controller.log().contains("-token"));
}

/// An issuer under a private authority, for a public client, whose refresh tokens are good once.
async fn oidc(plane: &ControlPlane) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_string()]).unwrap();
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    #[allow(deprecated, reason = "it takes ring, the only provider in the tree")]
    let tls = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key);
    let acceptor = TlsAcceptor::from(Arc::new(tls.unwrap()));
    let issued = Notes::default();
    let tokens = issued.clone();
    let issuer = serve(move |stream| {
        let acceptor = acceptor.clone();
        let tokens = tokens.clone();
        async move {
            let address = stream.local_addr()?;
            let mut stream = BufReader::new(acceptor.accept(stream).await?);
            let mut answer = json!({"token_endpoint": format!("https://{address}/token")});
            if head(&mut stream).await?.starts_with("POST /token") {
                let form = String::from_utf8_lossy(stream.fill_buf().await?).into_owned();
                let mut tokens = tokens.lock().unwrap();
                assert_eq!(
                    form,
                    format!(
                        "grant_type=refresh_token&refresh_token=r{}&client_id=app",
                        tokens.len()
                    )
                );
                let claims = json!({
                    "exp": jiff::Timestamp::now().as_second() + 13,
                    "jti": tokens.len(),
                });
                tokens.push(format!("e30.{}.x", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string())));
                answer = json!({
                    "id_token": tokens.last(),
                    "refresh_token": format!("r{}", tokens.len()),
                });
            }
            stream.write_all(format!("HTTP/1.0 200 OK\r\n\r\n{answer}").as_bytes()).await?;
            stream.shutdown().await
        }
    })
    .await;
    let authority = BASE64_STANDARD.encode(identity.cert.pem());
    let config = json!({
        "idp-issuer-url": format!("https://{issuer}"),
        "idp-certificate-authority-data": authority,
        "client-id": "app",
        "refresh-token": "r0",
    });
    let (_controller, _gate, taken) = guarded(
        plane,
        "oidc",
        json!({"auth-provider": {"name": "oidc", "config": config}}),
        issued,
    )
    .await;
    await_taken(&taken, 3).await;
}

#[tokio::test]
async fn plugins_oidc_private_authorities_and_proxies_work_as_for_kubectl() {
    let plane = ControlPlane::start_small().await.unwrap();
    plane
        .admin
        .install_crds(&[setup::own_crds(), setup::stand_in_crds(setup::Contract::V1Beta2)].concat())
        .await
        .unwrap();
    setup::add_to_fleet(&plane.admin, "demo", "").await.unwrap();
    tokio::join!(
        authorities_names_and_proxies(&plane),
        plugin(&plane, "expiring", true),
        plugin(&plane, "lasting", false),
        oidc(&plane)
    );
}
