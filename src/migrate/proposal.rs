//! A NodeClass and a NodePool that launch what some MachineDeployments do, as YAML for Git.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    api::{catalog::CapacityType, kind::GroupKind, node_class::CatalogRef},
    capi::{
        azure,
        cluster::Cluster,
        inventory::{Document, Reference, text},
        sources::Sources,
    },
    catalog::azure::Size,
    model::{Text, keys, labels::Labels},
    state::index::Index,
};
use serde_json::{Value, json};

const MIN_CPU_LIMIT: i64 = 256;
const MAX_CPUS_OF_A_NODE: i64 = 64;
/// No cluster has more nodes than this, and each replica is priced by itself.
const MAX_REPLICAS: u64 = 15_000;
/// The fields in which the providers' templates choose a size, a zone or spot.
const CHOSEN_AT_LAUNCH: [&str; 9] = [
    "vmSize",
    "instanceType",
    "machineType",
    "flavor",
    "type",
    "failureDomain",
    "spotVMOptions",
    "spotMarketOptions",
    "preemptible",
];

pub(super) fn replicas(deployment: &Document) -> u64 {
    deployment.spec["replicas"].as_u64().unwrap_or(1).min(MAX_REPLICAS)
}

/// The only InstanceCatalog, if there is just one.
pub(super) fn catalog_ref(index: &Index) -> Option<CatalogRef> {
    let name = index.catalogs.keys().next().filter(|_| index.catalogs.len() == 1)?;
    Some(CatalogRef { name: name.clone() })
}

fn template_spec<'a>(cluster: Cluster<'a>, reference: Option<Reference>) -> &'a Value {
    let template = reference.and_then(|it| cluster.inventory.get(&it, "").ok());
    template.map_or(&Value::Null, Document::template_spec)
}

/// The VMs that a MachineDeployment launches.
pub struct VmTemplate {
    pub size: Text,
    pub capacity_type: CapacityType,
    /// The labels of an Azure size. Other sizes have none.
    labels: Labels,
    replicas: u64,
}

impl VmTemplate {
    pub fn of(deployment: &Document, cluster: Cluster) -> Self {
        let spec = template_spec(cluster, Sources::of_deployment(deployment).infrastructure);
        let size = CHOSEN_AT_LAUNCH[..5].iter().find_map(|field| text(&spec[*field]));
        let is_spot = spec["spotVMOptions"].is_object() || spec["spotMarketOptions"].is_object();
        Self {
            size: size.unwrap_or_default().into(),
            capacity_type: if is_spot { CapacityType::Spot } else { CapacityType::OnDemand },
            labels: size
                .and_then(Size::named)
                .map(|it| it.instance_type().labels)
                .unwrap_or_default(),
            replicas: replicas(deployment),
        }
    }

    /// Whether they are spot VMs or have GPUs.
    pub fn is_special(&self) -> bool {
        self.capacity_type == CapacityType::Spot || self.labels.contains(keys::SKU_GPU_NAME)
    }

    fn cpus(&self) -> i64 {
        self.labels.value(keys::SKU_CPU).and_then(|cpus| cpus.parse().ok()).unwrap_or(0)
    }
}

/// CAPZ names this Secret after each template, and its content is the same.
fn forget_secret_names(value: &mut Value) {
    match value {
        Value::String(name) if name.ends_with("-azure-json") => name.clear(),
        Value::Array(items) => {
            for item in items {
                forget_secret_names(item);
            }
        }
        Value::Object(fields) => {
            for field in fields.values_mut() {
                forget_secret_names(field);
            }
        }
        _ => {}
    }
}

/// All that makes a MachineDeployment's nodes differ from another's, but for size, zone and spot. A
/// GPU model counts too, since pods rarely say which one they need.
fn character(deployment: &Document, cluster: Cluster) -> Value {
    let sources = Sources::of_deployment(deployment);
    let mut infrastructure = template_spec(cluster, sources.infrastructure).clone();
    if let Some(fields) = infrastructure.as_object_mut() {
        fields.retain(|field, _| !CHOSEN_AT_LAUNCH.contains(&field.as_str()));
    }
    let mut bootstrap = template_spec(cluster, sources.bootstrap).clone();
    forget_secret_names(&mut bootstrap);
    let mut labels = deployment.template_metadata("labels");
    labels.retain(|key, _| keys::is_synced_from_machine(key));
    let machine = deployment.template_spec();
    let vm = VmTemplate::of(deployment, cluster);
    let hardware = [keys::SKU_GPU_NAME, keys::ARCH].map(|key| vm.labels.value(key));
    json!([infrastructure, bootstrap, labels, machine["version"], machine["taints"], hardware])
}

/// A MachineDeployment, and the label by which a NodeClass can select it.
#[derive(Clone)]
pub struct Selected {
    pub name: String,
    pub key: &'static str,
    pub value: String,
}

impl Selected {
    pub fn of(deployment: &Document) -> Self {
        let name = deployment.metadata.name.to_string();
        // Under a ClusterClass the name is generated, and only this label is stable.
        match deployment.metadata.labels.value(keys::TOPOLOGY_DEPLOYMENT_NAME) {
            Some(value) => Self { name, key: keys::TOPOLOGY_DEPLOYMENT_NAME, value: value.into() },
            None => Self { key: keys::DEPLOYMENT_NAME, value: name.clone(), name },
        }
    }

    /// Its name without the Cluster's.
    pub fn short_name(&self, cluster: Cluster) -> String {
        let short = self.value.strip_prefix(&format!("{}-", cluster.name()));
        short
            .filter(|it| !it.is_empty())
            .unwrap_or(&self.value)
            .to_ascii_lowercase()
            .replace('_', "-")
    }
}

pub struct Proposal {
    pub name: String,
    /// This is empty if the input holds no MachineDeployment. There is then no NodeClass.
    pub selected: Vec<Selected>,
    pub vms: Vec<VmTemplate>,
    pub is_on_azure: bool,
    pub catalog: Option<CatalogRef>,
    /// The Nodes' architectures. Only a pool without templates needs them, as no image decides.
    pub architectures: Vec<Text>,
}

/// A Cluster whose ClusterClass has not been applied yet has no AzureCluster, so its templates
/// decide.
pub fn is_on_azure(cluster: Cluster) -> bool {
    match cluster.infrastructure_ref() {
        Some(reference) => reference.kind.kind.starts_with("Azure"),
        None => cluster.inventory.documents.keys().any(|key| key.kind == azure::TEMPLATE_KIND),
    }
}

/// Text as a YAML scalar, in quotes unless it is plainly a word.
fn scalar(text: &str) -> String {
    let is_word = text.starts_with(char::is_alphabetic)
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
        && !["y", "n", "yes", "no", "on", "off", "true", "false", "null"]
            .contains(&text.to_lowercase().as_str());
    if is_word { text.into() } else { Value::from(text).to_string() }
}

fn list<'a>(values: impl IntoIterator<Item = &'a str>) -> String {
    let distinct: BTreeSet<_> = values.into_iter().collect();
    format!("[{}]", distinct.into_iter().map(scalar).collect::<Vec<_>>().join(", "))
}

fn requirement(key: &str, operator: &str, values: &str) -> String {
    format!("\n        - key: {key}\n          operator: {operator}\n          values: {values}")
}

impl Proposal {
    /// One for each set of MachineDeployments that differ only in size, zone or spot.
    pub fn all(index: &Index, cluster: Option<Cluster>) -> Vec<Self> {
        let mut sets = Vec::<(Value, Self)>::new();
        let mut names = BTreeSet::new();
        let new = |name, is_on_azure| Self {
            name,
            selected: Vec::new(),
            vms: Vec::new(),
            is_on_azure,
            catalog: catalog_ref(index),
            architectures: Vec::new(),
        };
        if let Some(cluster) = cluster {
            for deployment in cluster.members(&GroupKind::machine_deployment()) {
                let own = character(deployment, cluster);
                let selected = Selected::of(deployment);
                let is_alike = |(other, it): &(Value, Self)| {
                    *other == own && it.selected[0].key == selected.key
                };
                let at = sets.iter().position(is_alike).unwrap_or(sets.len());
                if at == sets.len() {
                    let short = selected.short_name(cluster);
                    let name =
                        if names.insert(short.clone()) { short } else { selected.name.clone() };
                    sets.push((own, new(name, is_on_azure(cluster))));
                }
                sets[at].1.selected.push(selected);
                sets[at].1.vms.push(VmTemplate::of(deployment, cluster));
            }
        }
        let mut all: Vec<_> = sets.into_iter().map(|(_, proposal)| proposal).collect();
        match &mut all[..] {
            [] => {
                let labels = index.nodes.values().map(|node| &node.metadata.labels);
                let architectures = labels.filter_map(|it| it.get(keys::ARCH)).cloned().collect();
                all.push(Self { architectures, ..new("default".into(), true) });
            }
            [only] => only.name = "default".into(),
            _ => {}
        }
        all
    }

    fn label_values(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.vms.iter().filter_map(move |vm| vm.labels.value(key))
    }

    fn requirements(&self) -> String {
        if !self.is_on_azure {
            return " [] # each MachineDeployment is one size; a catalogRef in the NodeClass gives more".into();
        }
        let has = |wanted| self.vms.iter().any(|vm| vm.capacity_type == wanted);
        let capacity_types = match (has(CapacityType::Spot), has(CapacityType::OnDemand)) {
            (false, _) => "[on-demand] # add spot for workloads that can be interrupted",
            (true, false) => {
                "[spot] # add on-demand as a fallback for when there is no spot capacity"
            }
            (true, true) => "[spot, on-demand] # a pod runs on spot unless it selects on-demand",
        };
        let mut text = requirement(keys::CAPACITY_TYPE, "In", capacity_types);
        if !self.architectures.is_empty() {
            text +=
                &requirement(keys::ARCH, "In", &list(self.architectures.iter().map(Text::as_str)));
        }
        if self.label_values(keys::SKU_GPU_NAME).next().is_some() {
            text += &requirement(
                keys::SKU_GPU_NAME,
                "In",
                &list(self.label_values(keys::SKU_GPU_NAME)),
            );
        } else {
            let families = ["D", "E", "F"].into_iter().chain(self.label_values(keys::SKU_FAMILY));
            let most = self.vms.iter().map(VmTemplate::cpus).fold(MAX_CPUS_OF_A_NODE, i64::max);
            text += &requirement(keys::SKU_FAMILY, "In", &list(families));
            text += &requirement(keys::SKU_CPU, "Lt", &format!("[\"{}\"]", most + 1));
        }
        if self.label_values(keys::SIZE_CLASS).any(|class| class != "standard") {
            let classes = self.label_values(keys::SIZE_CLASS).chain(["standard"]);
            text += &requirement(keys::SIZE_CLASS, "In", &list(classes));
        }
        text
    }

    fn selector(&self, first: &Selected) -> String {
        // On Azure one template launches every size. A spot one may limit the price, though.
        let on_demand = self.vms.iter().position(|vm| vm.capacity_type == CapacityType::OnDemand);
        if self.is_on_azure || self.selected.len() == 1 {
            let Selected { key, value, .. } =
                on_demand.and_then(|at| self.selected.get(at)).unwrap_or(first);
            return format!("matchLabels:\n      {key}: {}", Value::from(value.as_str()));
        }
        let values = list(self.selected.iter().map(|it| it.value.as_str()));
        format!("matchExpressions:\n      - {{key: {}, operator: In, values: {values}}}", first.key)
    }

    fn class(&self) -> Option<String> {
        let selector = self.selector(self.selected.first()?);
        let catalog = self
            .catalog
            .as_ref()
            .map(|it| format!("  catalogRef:\n    name: {}\n", scalar(&it.name)));
        Some(format!(
            "apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: {}
spec:
  # New nodes are cloned from this MachineDeployment's templates. The controller never scales or edits it.
  scalableResourceSelector:
    {selector}
{}---
",
            scalar(&self.name),
            catalog.unwrap_or_default()
        ))
    }

    pub fn to_yaml(&self) -> String {
        let cpus: i64 = self.vms.iter().map(|vm| vm.cpus() * vm.replicas as i64).sum();
        format!(
            "{}apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: {name}
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: {name}
      requirements:{}
  limits:
    cpu: {} # the most vCPUs of all this pool's nodes together
  disruption:
    consolidateAfter: 1m # how long after its last pod came or left a node may be consolidated
",
            self.class().unwrap_or_default(),
            self.requirements(),
            MIN_CPU_LIMIT.max(2 * cpus),
            name = scalar(&self.name),
        )
    }
}
