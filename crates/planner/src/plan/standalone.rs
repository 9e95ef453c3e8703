//! Chooses nodes that no pending pod asked for: those of a static pool, or the node for a NodeClaim
//! that a user wrote. It runs the ordinary planner on placeholder pods, one for each node.

use std::sync::Arc;

use karpenter_capi_core::{
    model::{
        keys,
        names::NamespacedName,
        pod::{HostPort, Protocol, Shape},
        quantity::{Amount, PODS, Resources},
        requirement::{Expression, Operator, Requirements},
        taint::{Toleration, TolerationOperator},
    },
    state::snapshot::{PendingPod, Role, Snapshot},
};

use super::{PlannedClaim, plan, unschedulable::Unschedulable};

/// A pod that stands for one node of any kind.
pub(super) fn placeholder(snapshot: &Snapshot, requests: &Resources) -> PendingPod {
    let mut shape = Shape { requests: requests.clone(), ..Shape::default() };
    shape.requests.underlay(&[(PODS, Amount::units(1))].into_iter().collect());
    shape
        .tolerations
        .push(Toleration { operator: TolerationOperator::Exists, ..Toleration::default() });
    // Linux comes first, but a pool that has only Windows gets that.
    let windows = Expression::among(keys::OS, ["windows"]);
    if snapshot.pools.iter().flat_map(|pool| &pool.instance_type_sets).any(|it| it.is_windows()) {
        let other = Expression { operator: Operator::NotIn, ..windows.clone() };
        shape.required_terms = vec![Requirements::of(&[other]), Requirements::of(&[windows])];
    }
    // A port that no real pod can have gives each placeholder a node of its own.
    shape.host_ports.push(HostPort { address: None, port: 0, protocol: Protocol::Tcp });
    PendingPod::new(NamespacedName::new("", ""), Arc::default(), shape.into(), Role::Placeholder)
}

/// The `count` cheapest nodes that each hold `requests`, or the reason why there is none. The
/// snapshot must have only one pool.
pub fn cheapest_nodes(
    mut snapshot: Snapshot,
    requests: &Resources,
    count: usize,
) -> Result<Vec<PlannedClaim>, String> {
    snapshot.pods = vec![placeholder(&snapshot, requests); count];
    let plan = plan(&snapshot);
    if plan.claims.is_empty()
        && let Some((_, why)) = plan.unplaced.first()
        && let Unschedulable::Pools(pools) | Unschedulable::Shortage(pools) = &**why
    {
        return Err(pools.first().map(|(_, reason)| reason.clone()).unwrap_or_default());
    }
    Ok(plan.claims.into_iter().map(|claim| PlannedClaim { pods: Vec::new(), ..claim }).collect())
}
