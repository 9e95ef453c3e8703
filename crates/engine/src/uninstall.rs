//! The calls that take a cluster out of our hands, with or without its nodes.

use std::{cell::OnceCell, collections::BTreeSet};

use karpenter_capi_core::{
    api::{condition::REGISTERED, kind::Kind, meta::Meta},
    model::{brief_list, keys},
    state::{
        index::{Index, is_owned_by},
        snapshot::Gates,
    },
};
use karpenter_capi_planner::disrupt::budgets::DisruptionBudgets;

use super::{
    claim::freeing,
    gate::{self, Facts, Findings, Request},
    protocol::Call,
};

fn letting_go(kind: Kind, object: &Meta, finalizer: &str) -> Option<Call> {
    object.has_finalizer(finalizer).then(|| Call::remove_finalizer(kind, object, finalizer))
}

fn deletion(index: &Index, cluster: &str, kind: Kind, object: &Meta) -> Option<Call> {
    let facts = Facts {
        index,
        gates: Gates::default(),
        cluster: Ok(cluster),
        protections: Ok(()),
        confirmed: &BTreeSet::new(),
        allowances: &DisruptionBudgets::default(),
        brake: &OnceCell::new(),
        findings: Findings::default(),
    };
    gate::authorize(&facts, Request::Uninstall(kind, object)).ok().filter(|_| !object.is_deleting())
}

/// Whether the NodeClaim CRD is there, or is deleted and waits for our finalizers.
#[derive(Clone, Copy, PartialEq)]
pub enum ClaimCrd {
    Installed,
    Deleted,
}

/// The next calls for keeping the nodes; none once it is done. The claims go too, since deleting one later would end
/// its node if a controller ever came back.
pub fn keeping_nodes(index: &Index, cluster: &str, crd: ClaimCrd) -> Result<Vec<Call>, String> {
    let held = || {
        index.our_claims().filter(|claim| claim.metadata.has_finalizer(keys::TERMINATION_FINALIZER))
    };
    let moving = held().filter(|claim| {
        claim.metadata.is_deleting() || !claim.status.conditions.is_true(REGISTERED)
    });
    let moving = brief_list(moving.map(|claim| &claim.metadata.name));
    // Without the CRD no controller would finish them either.
    if !moving.is_empty() && crd == ClaimCrd::Installed {
        return Err(format!(
            "NodeClaim {moving} is still starting or being deleted; let the controller finish first"
        ));
    }
    let nodes = index.nodes.values().filter(|node| node.metadata.labels.contains(keys::NODE_CLAIM));
    let calls: Vec<_> = nodes.filter_map(|node| freeing(node)).collect();
    if !calls.is_empty() {
        return Ok(calls);
    }
    let claims = index.our_claims().filter_map(|claim| {
        letting_go(Kind::NodeClaim, &claim.metadata, keys::TERMINATION_FINALIZER)
            .or_else(|| deletion(index, cluster, Kind::NodeClaim, &claim.metadata))
    });
    let pools = index
        .pools
        .values()
        .filter_map(|it| letting_go(Kind::NodePool, &it.metadata, keys::POOL_FINALIZER));
    let classes = index.classes.values().map(|class| &class.metadata);
    let classes = classes
        .filter_map(|class| letting_go(Kind::ClusterAPINodeClass, class, keys::CLASS_FINALIZER));
    Ok(claims.chain(pools).chain(classes).collect())
}

/// The next calls for removing the nodes, which a running controller then drains, and what is still there.
pub fn removing_nodes(index: &Index, cluster: &str) -> (Vec<Call>, Vec<String>) {
    let pools =
        index.pools.values().filter(|pool| pool.spec.template.spec.node_class_ref.is_ours());
    let mut all: Vec<_> = pools.map(|pool| (Kind::NodePool, &pool.metadata, true)).collect();
    for claim in index.our_claims() {
        let goes_with_pool = index.pool_of(claim).is_some_and(|pool| is_owned_by(claim, pool));
        all.push((Kind::NodeClaim, &claim.metadata, !goes_with_pool));
    }
    let is_unused = all.is_empty() && index.machines.is_empty();
    all.extend(
        index.classes.values().map(|class| (Kind::ClusterAPINodeClass, &class.metadata, is_unused)),
    );
    let due = all.iter().filter(|(.., is_due)| *is_due);
    let left = all.iter().map(|(kind, object, _)| format!("{} {}", kind.name(), object.name));
    let left = left.chain(index.machines.keys().map(|name| format!("Machine {name}")));
    (
        due.filter_map(|(kind, object, _)| deletion(index, cluster, *kind, object)).collect(),
        left.collect(),
    )
}
