//! A random cluster as Kubernetes objects.

use serde_json::{Value, json};

use super::*;

const TAINT: &str = "example.com/dedicated";
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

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
        let mut labels = Labels::from([
            ("kubernetes.io/os", if self.is_windows { "windows" } else { "linux" }.into()),
            (FAMILY, self.family.clone()),
            (CORES, (self.capacity[0] / 1000).to_string()),
        ]);
        labels.extend(self.has_premium_storage.map(|has| (PREMIUM, has.to_string())));
        json!({
            "name": self.name,
            "labels": labels,
            "capacity": resources(self.capacity),
            "overhead": {"cpu": "100m", "memory": "256Mi"},
            "volumeLimits": {DRIVER: self.disks},
            "offerings": offerings.collect::<Value>(),
        })
    }
}

impl Medium {
    fn class_name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// A StorageClass's parameters, which the driver copies to the volumes that it makes.
    fn parameters(self) -> Value {
        match self {
            Self::Standard => json!({"skuName": "StandardSSD_LRS"}),
            Self::Premium => json!({"skuName": "Premium_LRS"}),
            Self::Ultra => json!({"skuName": "UltraSSD_LRS"}),
            Self::Local => json!({}),
        }
    }

    fn class(self) -> Value {
        let class = json!({
            "provisioner": if self == Self::Local { "rancher.io/local-path" } else { DRIVER },
            "parameters": self.parameters(),
            "volumeBindingMode": "WaitForFirstConsumer",
        });
        object("storage.k8s.io/v1", "StorageClass", &self.class_name(), class)
    }
}

impl Volume {
    fn access_mode(&self) -> &'static str {
        match self.binding {
            _ if self.is_for_one_pod => "ReadWriteOncePod",
            Binding::Anywhere => "ReadWriteMany",
            _ => "ReadWriteOnce",
        }
    }

    /// The PersistentVolume, for the nodes that meet `rule`.
    fn persistent_volume(&self, namespace: &str, rule: Option<Rule>) -> Value {
        let affinity = rule.map(
            |rule| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": rules(&[rule])}]}}),
        );
        let mut spec = json!({
            "accessModes": [self.access_mode()],
            "capacity": {"storage": "1Gi"},
            "claimRef": {"namespace": namespace, "name": self.name},
            "nodeAffinity": affinity,
        });
        if self.medium == Medium::Local {
            spec["local"] = json!({"path": "/data"});
        } else {
            spec["csi"] = json!({
                "driver": DRIVER,
                "volumeHandle": self.name,
                "volumeAttributes": self.medium.parameters(),
            });
        }
        object("v1", "PersistentVolume", &self.name, json!({"spec": spec}))
    }

    /// The PersistentVolume that a provisioner makes for the node.
    pub fn provisioned_for(&self, namespace: &str, node: &Node) -> Value {
        let key = self.medium.topology_key();
        let values: Vec<_> = node.labels.get(key).cloned().into_iter().collect();
        let operator = if values.is_empty() { "DoesNotExist" } else { "In" };
        self.persistent_volume(namespace, Some(Rule { key, operator, values }))
    }

    /// What binding adds to the claim.
    pub fn bound(&self) -> Value {
        json!({
            "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": {"volumeName": self.name},
        })
    }

    fn manifests(&self, namespace: &str) -> Vec<Value> {
        let mut all = Vec::new();
        let mut claim = json!({"spec": {"storageClassName": self.medium.class_name()}});
        match &self.binding {
            Binding::Anywhere => all.push(self.persistent_volume(namespace, None)),
            Binding::Within(place) => {
                let key = self.medium.topology_key();
                let rule = Rule { key, operator: "In", values: vec![place.clone()] };
                all.push(self.persistent_volume(namespace, Some(rule)));
            }
            Binding::Selected(node) => {
                claim["metadata"]["annotations"][SELECTED_NODE] = json!(node);
            }
            Binding::Waiting => {}
        }
        if !all.is_empty() {
            claim = self.bound();
        }
        claim["metadata"]["namespace"] = namespace.into();
        claim["spec"]["accessModes"] = json!([self.access_mode()]);
        claim["spec"]["resources"] = json!({"requests": {"storage": "1Gi"}});
        all.push(object("v1", "PersistentVolumeClaim", &self.name, claim));
        all
    }
}

/// What every random cluster refers to.
pub fn constants() -> [Value; 6] {
    [
        Medium::Standard.class(),
        Medium::Premium.class(),
        Medium::Ultra.class(),
        Medium::Local.class(),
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
        volumes.into_values().flat_map(|(namespace, volume)| volume.manifests(namespace)).collect()
    }

    /// The pods that the DaemonSets have on a node.
    pub fn daemon_pods(&self, node: &Node) -> Vec<Value> {
        let host = &node.labels[HOST];
        let manifest = |daemon: &Pod| {
            let pod = Pod { name: format!("{}-{host}", daemon.name), ..daemon.clone() };
            let mut pod = pod.manifest(Some(host));
            pod["metadata"]["ownerReferences"] = json!([{
                "apiVersion": "apps/v1",
                "kind": "DaemonSet",
                "name": daemon.name,
                "uid": daemon.name,
                "controller": true,
            }]);
            pod
        };
        self.daemon_pods_on(node).map(manifest).collect()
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
        all.extend(self.nodes.iter().flat_map(|node| self.daemon_pods(node)));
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
