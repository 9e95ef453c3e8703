//! In place of a kubelet: runs the program as an installed pod says, with its account, variables
//! and volumes.

use std::{collections::BTreeMap, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use karpenter_capi::demo::{
    plane::ControlPlane,
    process::{Process, fetch, free_ports},
};
use serde_json::{Value, json};

use super::super::rig::{is_deleting, name, terminate, until};
use crate::support::{PROGRAM, items, text};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct Container {
    process: Option<Process>,
}

pub async fn controller_pods(plane: &ControlPlane) -> Vec<Value> {
    let all = plane.admin.list("Pod", "app.kubernetes.io/name=karpenter-capi").await.unwrap();
    all.into_iter().filter(|pod| !is_deleting(pod)).collect()
}

/// The keys of a ConfigMap or Secret beside the pod.
async fn data(
    plane: &ControlPlane,
    pod: &Value,
    kind: &str,
    name: &Value,
) -> BTreeMap<String, String> {
    let name = format!("{}/{}", text(&pod["metadata"]["namespace"]), text(name));
    let object = plane
        .admin
        .get(kind, &name)
        .await
        .unwrap()
        .unwrap_or_else(|| panic!("there is no {kind} {name}"));
    let decoded = |value: &Value| match kind {
        "Secret" => String::from_utf8(BASE64_STANDARD.decode(text(value)).unwrap()).unwrap(),
        _ => text(value).into(),
    };
    object["data"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| (key.clone(), decoded(value)))
        .collect()
}

async fn variables(plane: &ControlPlane, pod: &Value) -> BTreeMap<String, String> {
    let container = &pod["spec"]["containers"][0];
    let mut all = BTreeMap::new();
    for source in items(&container["envFrom"]) {
        all.extend(data(plane, pod, "ConfigMap", &source["configMapRef"]["name"]).await);
    }
    for variable in items(&container["env"]) {
        let field = variable["valueFrom"]["fieldRef"]["fieldPath"].as_str();
        let value = field.map_or(&variable["value"], |path| {
            path.split('.').fold(pod, |value, step| &value[step])
        });
        all.insert(text(&variable["name"]).into(), text(value).into());
    }
    all
}

/// Writes the account's files and the volumes under `root`. Returns a kubeconfig in place of the
/// in-cluster settings.
async fn mount(plane: &ControlPlane, pod: &Value, root: &str) -> String {
    let write = |folder: &str, file: &str, content: &str| {
        std::fs::create_dir_all(format!("{root}{folder}")).unwrap();
        let local = content.replace(ACCOUNT, &format!("{root}{ACCOUNT}"));
        let local = local.replace("https://kubernetes.default.svc", &plane.url);
        std::fs::write(format!("{root}{folder}/{file}"), local).unwrap();
    };
    for mount in items(&pod["spec"]["containers"][0]["volumeMounts"]) {
        let volume = items(&pod["spec"]["volumes"])
            .iter()
            .find(|volume| volume["name"] == mount["name"])
            .unwrap();
        let files = if volume["secret"].is_object() {
            data(plane, pod, "Secret", &volume["secret"]["secretName"]).await
        } else {
            data(plane, pod, "ConfigMap", &volume["configMap"]["name"]).await
        };
        for (file, content) in &files {
            write(text(&mount["mountPath"]), file, content);
        }
    }
    let account = format!(
        "{}/{}",
        text(&pod["metadata"]["namespace"]),
        text(&pod["spec"]["serviceAccountName"])
    );
    let token = plane.token_of(&account).await.unwrap();
    write(ACCOUNT, "token", &token);
    write(ACCOUNT, "ca.crt", &plane.certificate_authority);
    plane.kubeconfig_for(&name(pod), &plane.url, &token).unwrap().display().to_string()
}

impl Container {
    /// Waits for both replicas to be admitted, runs one, and returns once its probes pass.
    pub async fn start(plane: &ControlPlane) -> Self {
        let both = async || Some(controller_pods(plane).await).filter(|pods| pods.len() == 2);
        let pod = &until("the controller's two pods", both).await[0];
        let container = &pod["spec"]["containers"][0];
        let root = plane.file(&format!("{}.root", name(pod)));
        let root = root.to_str().unwrap();
        let mut variables = variables(plane, pod).await;
        variables.insert("KUBECONFIG".into(), mount(plane, pod, root).await);

        let ports: Vec<_> =
            items(&container["ports"]).iter().zip(free_ports::<2>().unwrap()).collect();
        let local = |argument: &Value| {
            let (flag, value) = text(argument).split_once('=')?;
            let port = ports
                .iter()
                .find(|(port, _)| value.parse::<u16>().is_ok_and(|it| port["containerPort"] == it));
            let path = value.starts_with('/').then(|| format!("{flag}={root}{value}"));
            port.map(|(_, free)| format!("{flag}={free}")).or(path)
        };
        let arguments =
            items(&container["args"]).iter().map(|it| local(it).unwrap_or_else(|| text(it).into()));
        let command =
            variables.iter().map(|(name, value)| format!("{name}={value}")).chain([PROGRAM.into()]);
        let log = plane.file(&format!("{}.log", name(pod)));
        let process =
            Process::start(Path::new("/usr/bin/env"), command.chain(arguments), log).unwrap();
        let mut started = Self { process: Some(process) };

        let metrics = json!({"path": "/metrics", "port": "metrics"});
        for request in [
            &container["livenessProbe"]["httpGet"],
            &container["readinessProbe"]["httpGet"],
            &metrics,
        ] {
            let (_, port) = ports.iter().find(|(port, _)| port["name"] == request["port"]).unwrap();
            until(&format!("an answer to {request}"), async || {
                started.process.as_mut().unwrap().check_running().unwrap();
                (fetch(*port, text(&request["path"])).await.split(' ').nth(1) == Some("200"))
                    .then_some(())
            })
            .await;
        }
        started
    }

    /// Stops the container, and fails if the API server has refused it anything.
    pub async fn stop(mut self) {
        assert!(!self.process.as_ref().unwrap().log().contains("forbidden"));
        terminate(self.process.take().unwrap()).await;
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Some(process) = &self.process
        {
            eprintln!("the pod's log:\n{}", process.log());
        }
    }
}
