//! kube-scheduler spreads pods only over the zones that have a Node. If a batch's first nodes opened
//! before every zone had one, all replicas of a workload could end in one zone, and stay there.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    model::keys,
    state::{index::Index, snapshot::is_for_pending_pods},
};
use karpenter_capi_planner::plan::Zones;

use crate::nodeclaim::launcher::Launcher;

/// No zone is awaited unless pending pods must spread.
pub fn zones(index: &Index, launcher: &Launcher) -> Zones {
    let known: BTreeSet<_> =
        index.nodes.values().filter_map(|node| node.metadata.labels.value(keys::ZONE)).collect();
    let is_one_missing = index.claims.iter().any(|(name, claim)| {
        claim.metadata.labels.value(keys::ZONE).is_some_and(|zone| !known.contains(zone))
            && !claim.metadata.is_deleting()
            && is_for_pending_pods(claim)
            && launcher.problem(name).is_none()
    });
    let mut pending = index.pending.iter().filter_map(|key| index.pods.get(key));
    if is_one_missing && pending.any(|pod| pod.shape.must_spread_widely()) {
        Zones::SomeAwaited
    } else {
        Zones::AllPresent
    }
}
