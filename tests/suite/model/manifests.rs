//! A random cluster as Kubernetes objects.

use serde_json::{Value, json};

use super::*;

const TAINT: &str = "example.com/dedicated";

fn object(api_version: &str, kind: &str, name: &str, mut rest: Value) -> Value {
    (rest["apiVersion"], rest["kind"], rest["metadata"]["name"]) =
        (api_version.into(), kind.into(), name.into());
    rest
}

fn resources([cpu, memory, pods, gpus, huge_pages]: Amounts) -> Value {
    let all = [
        ("cpu", cpu, "m"),
        ("memory", memory, "Mi"),
        ("pods", pods, ""),
        ("example.com/gpu", gpus, ""),
        ("hugepages-2Mi", huge_pages, "Mi"),
    ];
    Value::Object(
        all.into_iter()
            .filter(|(_, amount, _)| *amount > 0)
            .map(|(name, amount, unit)| (name.into(), format!("{amount}{unit}").into()))
            .collect(),
    )
}

fn rules(rules: &[Rule]) -> Vec<Value> {
    rules
        .iter()
        .map(|rule| json!({"key": rule.key, "operator": rule.operator, "values": rule.values}))
        .collect()
}

fn taints(effect: Option<&str>) -> Value {
    effect.iter().map(|effect| json!({"key": TAINT, "effect": effect})).collect()
}

fn terms(terms: &[Term]) -> Value {
    let one = |term: &Term| {
        let mut written =
            json!({"topologyKey": term.key, "labelSelector": {"matchLabels": {"app": term.app}}});
        match term.namespaces {
            Namespaces::Own => {}
            Namespaces::Listed(namespace) => written["namespaces"] = json!([namespace]),
            Namespaces::All => written["namespaceSelector"] = json!({}),
            Namespaces::Labelled => {
                written["namespaceSelector"] = json!({"matchLabels": {"tier": "back"}});
            }
        }
        written
    };
    let preferred = terms
        .iter()
        .filter(|term| !term.is_required)
        .map(|term| json!({"weight": 10, "podAffinityTerm": one(term)}));
    let required = terms.iter().filter(|term| term.is_required).map(one);
    json!({
        "requiredDuringSchedulingIgnoredDuringExecution": required.collect::<Value>(),
        "preferredDuringSchedulingIgnoredDuringExecution": preferred.collect::<Value>(),
    })
}

impl Pod {
    pub fn manifest(&self, node: Option<&str>) -> Value {
        let container = |name: &str, [cpu, memory, _, gpus, huge_pages]: Amounts| {
            json!({
                "name": name,
                "image": "example.com/app",
                "resources": {"limits": resources([cpu, memory, 0, gpus, huge_pages])},
            })
        };
        let mut main = container("main", self.main);
        let mut status = json!({});
        if let Some(cpu) = self.infeasible_cpu {
            let held = &main["resources"]["limits"];
            status = json!({
                "conditions": [{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}],
                "containerStatuses": [
                    {"name": "main", "allocatedResources": held, "resources": {"requests": held}},
                ],
            });
            main["resources"]["limits"]["cpu"] = format!("{cpu}m").into();
        }
        let mut sidecar = container("sidecar", [self.sidecar, 0, 0, 0, 0]);
        main["ports"] = self
            .port
            .iter()
            .map(|(port, address)| {
                json!({
                    "containerPort": port,
                    "hostPort": port,
                    "hostIP": address,
                })
            })
            .collect();
        sidecar["restartPolicy"] = "Always".into();
        let policy = |honors| if honors { "Honor" } else { "Ignore" };
        let spreads = self.spreads.iter().map(|spread| {
            let action = if spread.is_required { "DoNotSchedule" } else { "ScheduleAnyway" };
            json!({
                "topologyKey": spread.key,
                "maxSkew": spread.max_skew,
                "minDomains": spread.min_domains,
                "whenUnsatisfiable": action,
                "labelSelector": {"matchLabels": {"app": spread.app}},
                "matchLabelKeys": spread.by_version.then_some(["version"]),
                "nodeAffinityPolicy": policy(spread.honors_affinity),
                "nodeTaintsPolicy": policy(spread.honors_taints),
            })
        });
        let required: Vec<_> =
            self.terms.iter().map(|term| json!({"matchExpressions": rules(term)})).collect();
        let required = (!required.is_empty()).then(|| json!({"nodeSelectorTerms": required}));
        let selector: Labels =
            self.selector.iter().map(|rule| (rule.key, rule.values[0].clone())).collect();
        let preferred = (!self.preferred.is_empty()).then(|| {
            [json!({"weight": 1, "preference": {"matchExpressions": rules(&self.preferred)}})]
        });
        let volumes = self
            .volumes
            .iter()
            .map(|it| json!({"name": it.name, "persistentVolumeClaim": {"claimName": it.name}}));
        let spec = json!({
            "nodeName": node,
            "priorityClassName": self.is_urgent.then_some("urgent"),
            "containers": [main],
            "initContainers": [sidecar, container("init", [self.init, 0, 0, 0, 0])],
            "tolerations": self.tolerates.then(|| [json!({"key": TAINT, "operator": "Exists"})]),
            "nodeSelector": selector,
            "affinity": {
                "nodeAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": required,
                    "preferredDuringSchedulingIgnoredDuringExecution": preferred,
                },
                "podAffinity": terms(&self.near),
                "podAntiAffinity": terms(&self.away),
            },
            "topologySpreadConstraints": spreads.collect::<Value>(),
            "volumes": volumes.collect::<Value>(),
        });
        let metadata = json!({
            "namespace": self.namespace,
            "labels": {"app": self.app, "version": self.version},
        });
        object(
            "v1",
            "Pod",
            &self.name,
            json!({"metadata": metadata, "spec": spec, "status": status}),
        )
    }
}

impl Node {
    /// Returns the node's CSINode and its Node, in the order in which they are created.
    pub fn manifests(&self) -> [Value; 2] {
        let name = &self.labels[HOST];
        let driver = json!({"name": DRIVER, "nodeID": name, "allocatable": {"count": self.disks}});
        let status = json!({
            "capacity": resources(self.capacity),
            "allocatable": resources(self.allocatable),
        });
        [
            object("storage.k8s.io/v1", "CSINode", name, json!({"spec": {"drivers": [driver]}})),
            object(
                "v1",
                "Node",
                name,
                json!({
                    "metadata": {"labels": self.labels},
                    "spec": {"taints": taints(self.taint)},
                    "status": status,
                }),
            ),
        ]
    }
}

impl Pool {
    fn manifest(&self) -> Value {
        let mut requirements = rules(&self.rules);
        requirements.extend(
            (!self.teams.is_empty())
                .then(|| json!({"key": TEAM, "operator": "In", "values": self.teams})),
        );
        requirements.extend(
            self.min_families
                .map(|least| json!({"key": FAMILY, "operator": "Exists", "minValues": least})),
        );
        let class = json!({
            "group": "karpenter.cluster.x-k8s.io",
            "kind": "ClusterAPINodeClass",
            "name": "class",
        });
        let template = json!({
            "spec": {
                "nodeClassRef": class,
                "requirements": requirements,
                "taints": taints(self.taint),
            },
        });
        let spec = json!({
            "template": template,
            "weight": self.weight,
            "limits": {"cpu": self.max_cores, "nodes": self.max_nodes},
        });
        object("karpenter.sh/v1", "NodePool", &self.name, json!({"spec": spec}))
    }
}

impl Size {
    fn entry(&self) -> Value {
        let offerings = self.offerings.iter().map(|(zone, kind, price)| {
            json!({
                "zones": [zone],
                "capacityType": kind,
                "price": *price as f64 / 1000.0,
            })
        });
        json!({
            "name": self.name,
            "labels": {"kubernetes.io/os": if self.is_windows { "windows" } else { "linux" }, FAMILY: self.family, CORES: (self.capacity[0] / 1000).to_string()},
            "capacity": resources(self.capacity),
            "overhead": {"cpu": "100m", "memory": "256Mi"},
            "volumeLimits": {DRIVER: self.disks},
            "offerings": offerings.collect::<Value>(),
        })
    }
}

/// What every random cluster refers to.
pub fn constants() -> [Value; 2] {
    [
        object("v1", "Namespace", "other", json!({"metadata": {"labels": {"tier": "back"}}})),
        object(
            "scheduling.k8s.io/v1",
            "PriorityClass",
            "urgent",
            json!({"value": 100, "preemptionPolicy": "Never"}),
        ),
    ]
}

impl Cluster {
    pub fn storage(&self) -> Vec<Value> {
        let pods = self.pending.iter().chain(self.bound.iter().map(|(pod, _)| pod));
        let volumes: BTreeMap<_, _> = pods
            .flat_map(|pod| pod.volumes.iter().map(|it| (&it.name, (pod.namespace, it))))
            .collect();
        let both = volumes.into_iter().flat_map(|(name, (namespace, Volume { zone, is_for_one_pod, .. }))| {
            let term = |zone| json!({
                "required": {
                    "nodeSelectorTerms": [
                        {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]},
                    ],
                },
            });
            let modes = [if *is_for_one_pod { "ReadWriteOncePod" } else { "ReadWriteMany" }];
            let size = json!({"storage": "1Gi"});
            let volume = json!({
                "accessModes": modes,
                "capacity": size,
                "csi": {"driver": DRIVER, "volumeHandle": name},
                "nodeAffinity": zone.as_ref().map(term),
            });
            let claim = json!({
                "accessModes": modes,
                "resources": {"requests": size},
                "volumeName": name,
            });
            let metadata = json!({
                "namespace": namespace,
                "annotations": {"pv.kubernetes.io/bind-completed": "yes"},
            });
            let claim = json!({"metadata": metadata, "spec": claim});
            [
                object("v1", "PersistentVolume", name, json!({"spec": volume})),
                object("v1", "PersistentVolumeClaim", name, claim),
            ]
        });
        both.collect()
    }

    pub fn manifests(&self) -> Vec<Value> {
        let group = "karpenter.cluster.x-k8s.io/v1alpha1";
        let mut all = vec![
            object(
                group,
                "ClusterAPINodeClass",
                "class",
                json!({"spec": {"catalogRef": {"name": "sizes"}}}),
            ),
            object(
                group,
                "InstanceCatalog",
                "sizes",
                json!({
                    "spec": {
                        "instanceTypes": self.sizes.iter().map(Size::entry).collect::<Value>(),
                    },
                }),
            ),
        ];
        all.extend(
            constants()
                .into_iter()
                .chain(self.storage())
                .chain(self.pools.iter().map(Pool::manifest)),
        );
        all.extend(self.overlaid.iter().map(|family| {
            let requirements = [json!({"key": FAMILY, "operator": "In", "values": [family]})];
            let spec = json!({
                "requirements": requirements,
                "priceAdjustment": "+50%",
                "capacity": {"example.com/gpu": 1},
            });
            object("karpenter.sh/v1alpha1", "NodeOverlay", "overlay", json!({"spec": spec}))
        }));
        all.extend(self.daemons.iter().map(|daemon| {
            let pod = daemon.manifest(None);
            object(
                "apps/v1",
                "DaemonSet",
                &daemon.name,
                json!({"spec": {"template": {"metadata": pod["metadata"], "spec": pod["spec"]}}}),
            )
        }));
        all.extend(self.nodes.iter().flat_map(Node::manifests));
        all.extend(
            self.bound
                .iter()
                .map(|(pod, node)| pod.manifest(Some(&self.nodes[*node].labels[HOST]))),
        );
        all.extend(self.pending.iter().map(|pod| pod.manifest(None)));
        all
    }

    pub fn plan(&self) -> Value {
        karpenter_capi::testkit::plan(json!(self.manifests()).to_string().as_bytes()).unwrap()
    }
}
