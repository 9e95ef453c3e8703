//! Nodes that are wanted for their own sake: a static pool's, or the one of a claim that a user wrote.

use std::sync::Arc;

use karpenter_capi_core::{
    model::{
        names::NamespacedName,
        pod::{HostPort, Protocol, Shape},
        quantity::{Amount, PODS, Resources},
        taint::{Toleration, TolerationOperator},
    },
    state::snapshot::{PendingPod, Role, Snapshot},
};

use super::{PlannedClaim, plan, why::Why};

/// The `count` cheapest nodes of the snapshot's one pool that hold `requests`, or why there is none.
pub fn cheapest_nodes(
    mut snapshot: Snapshot,
    requests: &Resources,
    count: usize,
) -> Result<Vec<PlannedClaim>, String> {
    let mut shape = Shape { requests: requests.clone(), ..Shape::default() };
    shape.requests.underlay(&[(PODS, Amount::units(1))].into_iter().collect());
    shape
        .tolerations
        .push(Toleration { operator: TolerationOperator::Exists, ..Toleration::default() });
    // A port that no real pod can have gives each stand-in a node of its own.
    shape.host_ports.push(HostPort { address: None, port: 0, protocol: Protocol::Tcp });
    let stand_in = PendingPod {
        name: NamespacedName::new("", ""),
        identity: Arc::default(),
        shape: shape.into(),
        volumes: None,
        role: Role::Placeholder,
    };
    snapshot.pods = vec![stand_in; count];
    let plan = plan(&snapshot);
    match plan.unplaced.first().map(|(_, why)| &**why) {
        Some(Why::Pools(pools) | Why::Shortage(pools)) if plan.claims.is_empty() => {
            Err(pools.first().map(|(_, why)| why.clone()).unwrap_or_default())
        }
        _ => Ok(plan
            .claims
            .into_iter()
            .map(|claim| PlannedClaim { pods: Vec::new(), ..claim })
            .collect()),
    }
}
