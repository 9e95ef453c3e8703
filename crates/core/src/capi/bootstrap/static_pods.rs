//! The static pods that a template puts on every node.

use serde::Deserialize;
use serde_json::Value;

use super::kubelet_config::documents_in;
use crate::{
    api::{pod::Pod, pod_requests},
    capi::inventory::{items, text},
    model::quantity::Resources,
};

/// The folders from which the kubelets of kubeadm, and of RKE2 and k3s, read static pods.
const FOLDERS: [&str; 2] = ["/etc/kubernetes/manifests", "/agent/pod-manifests"];

fn is_manifest(file: &Value) -> bool {
    let Some((folder, name)) = text(&file["path"]).and_then(|path| path.rsplit_once('/')) else {
        return false;
    };
    !name.starts_with('.') && FOLDERS.iter().any(|known| folder.ends_with(known))
}

/// A manifest that comes from a Secret, or that cannot be read, is learned from the first node.
pub fn requests(spec: &Value, settings: &Value) -> Resources {
    let in_files = items(&spec["files"]).iter().filter(|it| is_manifest(it)).flat_map(documents_in);
    let of_talos = items(&settings["machine"]["pods"]).iter().cloned();
    let mut total = Resources::default();
    for manifest in in_files.chain(of_talos).filter(|manifest| manifest["kind"] == "Pod") {
        if let Ok(mut pod) = Pod::deserialize(manifest) {
            pod.spec.default_requests();
            total.add(&pod_requests::requests(&pod.spec, &pod.status));
        }
    }
    total
}
