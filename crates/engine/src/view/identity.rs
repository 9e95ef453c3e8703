//! Whether the workload cluster and the Cluster belong together. With the wrong pair, every Machine would look
//! abandoned.

use karpenter_capi_core::{
    capi::{NotReady, machine::Machine},
    model::{brief_list, keys},
    state::index::{Index, claim_label},
};

/// Cluster API writes its Cluster on every Node. Returns another one, if the Nodes name only others.
fn named_by_nodes(index: &Index, name: &str) -> Option<String> {
    let namespace = index.inventory.namespace.as_str();
    let mut other = None;
    for annotations in index.nodes.values().map(|node| &node.metadata.annotations) {
        let Some(its_name) = annotations.value(keys::CLUSTER_NAME) else { continue };
        let its_namespace = annotations.value(keys::CLUSTER_NAMESPACE).unwrap_or(namespace);
        if (its_namespace, its_name) == (namespace, name) {
            return None;
        }
        other.get_or_insert((its_namespace, its_name));
    }
    other.map(|(namespace, name)| format!("{namespace}/{name}"))
}

/// Whether a Machine that has no Node here looks as if it was made for another workload cluster.
fn belongs_elsewhere(index: &Index, machine: &Machine) -> bool {
    let here = index.undeletable_owner.as_ref().map(|namespace| &*namespace.uid);
    if let Some((made_for, here)) =
        machine.metadata.annotations.value(keys::WORKLOAD_CLUSTER).zip(here)
    {
        return made_for != here;
    }
    let claim = claim_label(&machine.metadata.labels).and_then(|name| index.claims.get(&name));
    let is_claimed = claim.is_some_and(|it| {
        machine.metadata.labels.value(keys::NODE_CLAIM_UID) == Some(&it.metadata.uid)
    });
    machine.is_committed() && !is_claimed
}

/// Names alone prove nothing, since two management clusters may each have a `default/prod`. One Machine whose Node
/// is here is proof. Without one, no Machine may look like another cluster's, which holds for a Cluster that has none.
pub fn check(index: &Index, name: &str) -> Result<(), NotReady> {
    let title = || format!("{}/{name}", index.inventory.namespace);
    let wrong = |message| Err(NotReady::new("WrongCluster", message));
    if let Some(other) = named_by_nodes(index, name) {
        let title = title();
        return wrong(format!(
            "these Nodes belong to Cluster {other}, not to {title}; check --cluster and which kubeconfig is used for it"
        ));
    }
    let has_node_here = |machine: &Machine| {
        machine.provider_id.as_ref().is_some_and(|id| !index.nodes_with(id).is_empty())
    };
    if index.machines.values().any(|machine| has_node_here(machine)) {
        return Ok(());
    }
    let others = index
        .machines
        .values()
        .filter(|it| !it.metadata.is_deleting() && belongs_elsewhere(index, it));
    let others = brief_list(others.map(|machine| &machine.metadata.name));
    if others.is_empty() {
        return Ok(());
    }
    wrong(format!(
        "no Machine of Cluster {} has a Node here, and Machine {others} was not made for this workload cluster; check \
         --cluster and both kubeconfigs, or delete those Machines if they are left over",
        title()
    ))
}
