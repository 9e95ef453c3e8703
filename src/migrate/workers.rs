//! The nodes that someone else runs for the cluster's pods, and the groups that they belong to.

use std::{collections::BTreeMap, sync::Arc};

use karpenter_capi_core::{
    api::{catalog::CapacityType, kind::GroupKind, node_class::NodeClassSpec},
    capi::{class::Resolution, cluster::Cluster, inventory::Document, machine::Machine},
    model::{
        Text, keys,
        labels::{Labels, Selector},
        price::Price,
    },
    state::{
        fact::NodeRow,
        index::Index,
        price_list::{ClusterVm, PriceList},
    },
};
use serde::Serialize;

use super::proposal::VmTemplate;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "kind", content = "name")]
pub enum Group {
    MachineDeployment(Text),
    MachinePool(Text),
    /// Nothing in the input says what made the node.
    Other,
}

impl std::fmt::Display for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::MachineDeployment(name) => write!(f, "MachineDeployment/{name}"),
            Self::MachinePool(name) => write!(f, "MachinePool/{name}"),
            Self::Other => f.write_str("(other nodes)"),
        }
    }
}

pub struct Worker {
    pub group: Group,
    /// This is `None` for a replica of a MachineDeployment in files that hold no Nodes.
    pub node: Option<Arc<NodeRow>>,
    pub size: Text,
    pub capacity_type: CapacityType,
    pub price: Option<Price>,
}

fn is_control_plane(labels: &Labels) -> bool {
    labels.contains(keys::CONTROL_PLANE_ROLE) || labels.contains("node-role.kubernetes.io/master")
}

fn group_by_labels(labels: &Labels) -> Option<Group> {
    let deployment = labels.get(keys::DEPLOYMENT_NAME).cloned().map(Group::MachineDeployment);
    deployment.or_else(|| labels.get(keys::MACHINE_POOL_NAME).cloned().map(Group::MachinePool))
}

/// A Machine's labels are the surest sign. A dump without Machines still has what Cluster API
/// annotates Nodes with, and names that begin with the MachineDeployment's.
fn group_of(node: &NodeRow, machine: Option<&Machine>, deployments: &[&Document]) -> Group {
    let annotations = &node.metadata.annotations;
    let owner = annotations.get(keys::OWNER_NAME);
    if let Some(group) = machine.and_then(|machine| group_by_labels(&machine.metadata.labels)) {
        return group;
    }
    if let (Some("MachinePool"), Some(name)) = (annotations.value(keys::OWNER_KIND), owner) {
        return Group::MachinePool(name.clone());
    }
    let named = owner.unwrap_or(&node.metadata.name);
    let names = deployments.iter().map(|it| &it.metadata.name);
    let longest = names.filter(|it| named.starts_with(&format!("{it}-"))).max_by_key(|it| it.len());
    let by_name = longest.cloned().map(Group::MachineDeployment);
    by_name.or_else(|| group_by_labels(&node.metadata.labels)).unwrap_or(Group::Other)
}

/// What a NodeClass for this MachineDeployment alone would offer. That has the template's disks.
fn offers_of(deployment: &Document, cluster: Cluster, index: &Index) -> Resolution {
    let name = deployment.metadata.name.clone();
    let class = NodeClassSpec {
        scalable_resource_selector: Selector::of(Labels::from_iter([(
            keys::DEPLOYMENT_NAME,
            name,
        )])),
        catalog_ref: super::proposal::catalog_ref(index),
        ..NodeClassSpec::default()
    };
    Resolution::of(&class, cluster, &|name| index.catalog(name))
}

fn price_in(offers: &Resolution, size: &str, capacity_type: CapacityType) -> Option<Price> {
    let mut sizes = offers.instance_type_sets.iter().flat_map(|set| set.instance_types.iter());
    let offerings = &sizes.find(|it| it.name == size)?.offerings;
    Some(offerings.iter().find(|it| it.capacity_type == capacity_type)?.parts.total())
}

pub fn all(index: &Index, cluster: Option<Cluster>) -> Vec<Worker> {
    let deployments: Vec<_> =
        cluster.iter().flat_map(|it| it.members(&GroupKind::machine_deployment())).collect();
    let mut templates = BTreeMap::new();
    for (cluster, deployment) in
        cluster.iter().flat_map(|cluster| deployments.iter().map(move |it| (*cluster, *it)))
    {
        let group = Group::MachineDeployment(deployment.metadata.name.clone());
        templates.insert(
            group,
            (
                deployment,
                VmTemplate::of(deployment, cluster),
                offers_of(deployment, cluster, index),
            ),
        );
    }
    let documents = cluster.iter().flat_map(|it| it.members(&GroupKind::machine()));
    let machines = documents.cloned().map(Machine::from);
    let machines: BTreeMap<_, _> = machines.filter_map(|it| Some((it.node.clone()?, it))).collect();

    let mut prices = PriceList::of(index);
    let mut workers = Vec::new();
    for vm in index.vms().filter(|vm| vm.claim.is_none() && !is_control_plane(vm.labels)) {
        let Some(node) = vm.node.clone() else { continue };
        let machine = machines.get(node.metadata.name.as_str());
        if machine.is_some_and(|it| it.metadata.labels.contains(keys::CONTROL_PLANE)) {
            continue;
        }
        let group = group_of(&node, machine, &deployments);
        let template = templates.get(&group);
        let vm_template = template.map(|(_, vm, _)| vm);
        let size = vm.size().cloned().or(vm_template.map(|it| it.size.clone())).unwrap_or_default();
        let is_spot = vm_template.is_some_and(|it| it.capacity_type == CapacityType::Spot);
        let capacity_type = if is_spot { CapacityType::Spot } else { vm.capacity_type };
        let exact = template.and_then(|(.., offers)| price_in(offers, &size, capacity_type));
        let price =
            exact.or_else(|| Some(prices.estimate(&ClusterVm { capacity_type, ..vm })?.total()));
        workers.push(Worker { group, node: Some(node), size, capacity_type, price });
    }
    if !index.nodes.is_empty() {
        return workers;
    }
    for (group, (deployment, VmTemplate { size, capacity_type, .. }, offers)) in templates {
        let price = price_in(&offers, &size, capacity_type);
        for _ in 0..super::proposal::replicas(deployment) {
            workers.push(Worker {
                group: group.clone(),
                node: None,
                size: size.clone(),
                capacity_type,
                price,
            });
        }
    }
    workers
}
