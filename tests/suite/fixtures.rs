//! The least that a cluster of any provider needs.

use serde_json::{Value, json};

/// A kind is given as the start of its name and its version, such as `AWS/v1beta2`.
pub struct Provider {
    pub machine: &'static str,
    pub config: &'static str,
    /// The spec of the infrastructure template.
    pub spec: Value,
    pub status: Value,
    /// The annotations of the MachineDeployment.
    pub annotations: Value,
    pub replicas: u32,
}

impl Default for Provider {
    fn default() -> Self {
        Self {
            machine: "AWS/v1beta2",
            config: "Kubeadm/v1beta2",
            spec: json!({}),
            status: Value::Null,
            annotations: json!({}),
            replicas: 0,
        }
    }
}

impl Provider {
    pub fn objects(&self) -> Vec<Value> {
        let template = |group: &str, kind: &str, suffix: &str, spec: &Value| {
            let (kind, version) = kind.split_once('/').unwrap();
            json!({
                "apiVersion": format!("{group}.cluster.x-k8s.io/{version}"),
                "kind": format!("{kind}{suffix}Template"),
                "metadata": {"name": "workers"},
                "spec": {"template": {"spec": spec}},
            })
        };
        let mut machine = template("infrastructure", self.machine, "Machine", &self.spec);
        let config = template("bootstrap", self.config, "Config", &json!({}));
        let reference = |it: &Value| {
            json!({
                "apiVersion": it["apiVersion"],
                "kind": it["kind"],
                "name": "workers",
            })
        };
        let spec = json!({
            "clusterName": "demo",
            "version": "v1.34.3",
            "infrastructureRef": reference(&machine),
            "bootstrap": {"configRef": reference(&config)},
        });
        let deployment = json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineDeployment",
            "metadata": {"name": "my-cluster-md-0", "annotations": self.annotations},
            "spec": {"clusterName": "demo", "replicas": self.replicas, "template": {"spec": spec}},
        });
        if !self.status.is_null() {
            machine["status"] = self.status.clone();
        }
        let cluster = json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2",
            "kind": "Cluster",
            "metadata": {"name": "demo"},
            "spec": {},
        });
        vec![cluster, deployment, machine, config]
    }

    pub fn yaml(&self) -> String {
        self.objects().iter().map(|object| format!("---\n{object}\n")).collect()
    }
}

/// A Deployment whose pods each need a node of their own.
pub fn solitary_pods(replicas: u32) -> String {
    let container = json!({
        "name": "main",
        "ports": [{"containerPort": 80, "hostPort": 80}],
        "resources": {"requests": {"cpu": 1}},
    });
    let spec = json!({"replicas": replicas, "template": {"spec": {"containers": [container]}}});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web"},
        "spec": spec,
    })
    .to_string()
}
