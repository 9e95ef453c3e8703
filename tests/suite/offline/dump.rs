//! A small cluster as files, with five sizes in one zone.

use serde_json::{Value, json};

use crate::support::{Outcome, merged, run};

pub const SIZES: [(&str, u32, u32, f64); 5] = [
    ("small", 2, 8, 0.1),
    ("medium", 4, 16, 0.2),
    ("roomy", 2, 32, 0.22),
    ("large", 8, 32, 0.38),
    ("huge", 16, 64, 1.0),
];

#[derive(Clone)]
pub struct Dump {
    pub pool: Value,
    /// What the catalog has besides its sizes.
    pub catalog: Value,
    pub objects: Vec<Value>,
    pub flags: Vec<&'static str>,
}

pub fn class_ref() -> Value {
    json!({"group": "karpenter.cluster.x-k8s.io", "kind": "ClusterAPINodeClass", "name": "c"})
}

pub fn requiring(key: &str, values: &[&str]) -> Value {
    json!({
        "spec": {
            "template": {
                "spec": {"requirements": [{"key": key, "operator": "In", "values": values}]},
            },
        },
    })
}

pub fn pod(cpu: &str, memory: &str) -> Value {
    json!({
        "spec": {
            "containers": [
                {"name": "c", "resources": {"requests": {"cpu": cpu, "memory": memory}}},
            ],
        },
    })
}

pub fn cores(count: usize) -> Vec<Value> {
    vec![pod("1", "1Gi"); count]
}

impl Dump {
    pub fn new() -> Self {
        let spec = json!({
            "template": {"spec": {"nodeClassRef": class_ref()}},
            "disruption": {"budgets": [{"nodes": "100%"}]},
        });
        let pool = json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodePool",
            "metadata": {"name": "p"},
            "spec": spec,
        });
        Self {
            pool: merged(pool, requiring("karpenter.sh/capacity-type", &["on-demand"])),
            catalog: json!({}),
            objects: Vec::new(),
            flags: Vec::new(),
        }
    }

    pub fn pool(self, patch: Value) -> Self {
        Self { pool: merged(self.pool, patch), ..self }
    }

    pub fn with(mut self, object: Value) -> Self {
        self.objects.push(object);
        self
    }

    /// Lays `patch` over every object of a kind.
    pub fn edit(mut self, kind: &str, patch: Value) -> Self {
        for object in self.objects.iter_mut().filter(|object| object["kind"] == kind) {
            json_patch::merge(object, &patch);
        }
        self
    }

    /// Adds a Node, with a claim that has only what the first release stored.
    pub fn node(mut self, name: &str, size: &str, pods: Vec<Value>) -> Self {
        let (_, cpus, memory, _) = SIZES.into_iter().find(|known| known.0 == size).unwrap();
        let labels = json!({
            "karpenter.sh/nodepool": "p",
            "karpenter.cluster.x-k8s.io/clusterapinodeclass": "c",
            "kubernetes.io/hostname": name,
            "node.kubernetes.io/instance-type": size,
            "topology.kubernetes.io/zone": "z-1",
            "karpenter.sh/capacity-type": "on-demand",
        });
        let metadata =
            json!({"name": name, "labels": labels, "creationTimestamp": "2020-01-01T00:00:00Z"});
        let capacity = json!({"cpu": cpus, "memory": format!("{memory}Gi"), "pods": 110});
        let holding = |types: &[&str]| {
            json!(types.iter().map(|it| json!({"type": it, "status": "True"})).collect::<Vec<_>>())
        };
        let spec = json!({"nodeClassRef": class_ref(), "requirements": [], "expireAfter": "Never"});
        let status = json!({
            "providerID": name,
            "nodeName": name,
            "conditions": holding(&["Launched", "Registered", "Initialized"]),
        });
        self.objects.push(json!({
            "apiVersion": "karpenter.sh/v1",
            "kind": "NodeClaim",
            "metadata": metadata,
            "spec": spec,
            "status": status,
        }));
        let status = json!({"capacity": capacity, "conditions": holding(&["Ready"])});
        self.objects.push(json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": metadata,
            "spec": {"providerID": name},
            "status": status,
        }));
        self.objects.extend(pods.into_iter().enumerate().map(|(at, pod)| {
            let owner = json!({
                "apiVersion": "apps/v1",
                "kind": "ReplicaSet",
                "name": "a",
                "uid": "a",
                "controller": true,
            });
            let metadata = json!({
                "name": format!("{name}-{at}"),
                "labels": {"app": "a"},
                "ownerReferences": [owner],
            });
            merged(
                json!({
                    "apiVersion": "v1",
                    "kind": "Pod",
                    "metadata": metadata,
                    "spec": {"nodeName": name},
                    "status": {"conditions": holding(&["Ready"])},
                }),
                pod,
            )
        }));
        self
    }

    /// Runs a command on it.
    pub fn run(&self, command: &[&str]) -> Outcome {
        let sizes = SIZES.map(|(name, cpus, memory, price)| {
            let offerings = [("on-demand", price), ("spot", price / 2.0)]
                .map(|(it, price)| json!({"capacityType": it, "zones": ["z-1"], "price": price}));
            json!({
                "name": name,
                "capacity": {"cpu": cpus, "memory": format!("{memory}Gi")},
                "offerings": offerings,
            })
        });
        let ours = |kind, spec| {
            json!({
                "apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1",
                "kind": kind,
                "metadata": {"name": "c"},
                "spec": spec,
            })
        };
        let given = [
            ours("InstanceCatalog", merged(json!({"instanceTypes": sizes}), self.catalog.clone())),
            ours("ClusterAPINodeClass", json!({"catalogRef": {"name": "c"}})),
            self.pool.clone(),
        ];
        let objects = [&given[..], &self.objects].concat();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        run(&[command, &["-f", "-"], &self.flags].concat(), list.to_string())
    }
}
