//! The calls that take a cluster out of our hands, with or without its nodes.

use std::cell::OnceCell;

use karpenter_capi_core::{
    api::{condition::REGISTERED, kind::Kind, meta::Meta},
    model::{brief_list, keys},
    state::index::{Index, is_owned_by},
};

use crate::{
    node_patches::freeing,
    protocol::Call,
    termination::{
        gate::{self, Facts, Request},
        handover::restoring,
    },
};

/// Whether the NodeClaim CRD is there, or is deleted and waits for our finalizers.
#[derive(Clone, Copy, PartialEq)]
pub enum ClaimCrd {
    Installed,
    Deleted,
}

fn deletion(index: &Index, cluster: &str, kind: Kind, object: &Meta) -> Option<Call> {
    if object.is_deleting() {
        return None;
    }
    let brake = OnceCell::new();
    let facts = Facts::of_command(index, cluster, &brake);
    gate::authorize(&facts, Request::Uninstall(kind, object)).ok()
}

/// The next calls for an uninstall that keeps the nodes. There are none once it is done.
///
/// The claims go too. Deleting one later would end its node if a controller ever came back.
pub fn keeping_nodes(index: &Index, cluster: &str, crd: ClaimCrd) -> Result<Vec<Call>, String> {
    let in_transition = index.our_claims().filter(|claim| {
        claim.metadata.has_finalizer(keys::TERMINATION_FINALIZER)
            && (claim.metadata.is_deleting() || !claim.status.conditions.is_true(REGISTERED))
    });
    let in_transition = brief_list(in_transition.map(|claim| &claim.metadata.name));
    // Without the CRD, no controller would finish them either.
    if !in_transition.is_empty() && crd == ClaimCrd::Installed {
        return Err(format!(
            "some NodeClaims are still starting or being deleted ({in_transition}); let the \
             controller finish first"
        ));
    }
    let nodes = index.nodes.values().filter(|node| node.metadata.labels.contains(keys::NODE_CLAIM));
    let mut calls: Vec<_> = nodes.filter_map(|node| freeing(node)).collect();
    calls.extend(index.handovers.iter().filter_map(|key| restoring(key, index.pods.get(key)?)));
    if !calls.is_empty() {
        return Ok(calls);
    }
    for claim in index.our_claims() {
        let release = Call::release(Kind::NodeClaim, &claim.metadata, keys::TERMINATION_FINALIZER);
        calls
            .extend(release.or_else(|| deletion(index, cluster, Kind::NodeClaim, &claim.metadata)));
    }
    for pool in index.pools.values() {
        calls.extend(Call::release(Kind::NodePool, &pool.metadata, keys::POOL_FINALIZER));
    }
    for class in index.classes.values() {
        calls.extend(Call::release(
            Kind::ClusterAPINodeClass,
            &class.metadata,
            keys::CLASS_FINALIZER,
        ));
    }
    Ok(calls)
}

/// The next calls for an uninstall that removes the nodes, and the objects that are still there. A
/// running controller drains the nodes.
pub fn removing_nodes(index: &Index, cluster: &str) -> (Vec<Call>, Vec<String>) {
    let mut calls = Vec::new();
    let mut left = Vec::new();
    for (name, pool) in index.our_pools() {
        calls.extend(deletion(index, cluster, Kind::NodePool, &pool.metadata));
        left.push(format!("NodePool {name}"));
    }
    for claim in index.our_claims() {
        let goes_with_pool = index.pool_of(claim).is_some_and(|pool| is_owned_by(claim, pool));
        if !goes_with_pool {
            calls.extend(deletion(index, cluster, Kind::NodeClaim, &claim.metadata));
        }
        left.push(format!("NodeClaim {}", claim.metadata.name));
    }
    let are_classes_unused = left.is_empty() && index.machines.is_empty();
    for (name, class) in &index.classes {
        if are_classes_unused {
            calls.extend(deletion(index, cluster, Kind::ClusterAPINodeClass, &class.metadata));
        }
        left.push(format!("{} {name}", Kind::ClusterAPINodeClass.name()));
    }
    left.extend(index.machines.keys().map(|name| format!("Machine {name}")));
    (calls, left)
}
