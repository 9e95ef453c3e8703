//! The offers that are used only if no other fits.

use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::azure::DiskTier,
    state::{launch_limits::Doubt, snapshot::Snapshot},
};
use rustc_hash::FxHashSet;

use super::targets::{TargetSet, Targets};

/// Ever wider sets of targets, to be tried in turn before all targets are. Usually there is none.
pub fn trusted_targets(snapshot: &Snapshot, targets: &Targets) -> Vec<TargetSet> {
    let limits = &snapshot.launch_limits;
    if limits.suspects.is_empty()
        && limits.proven_families.is_empty()
        && !snapshot.has_premium_disks
    {
        return Vec::new();
    }
    let mut doubts: Vec<_> = targets
        .offers
        .iter()
        .map(|it| {
            limits.doubt(targets.templates[it.template].offered, it.instance_type, it.offering)
        })
        .collect();
    if snapshot.has_premium_disks {
        doubt_sizes_without_premium_storage(targets, &mut doubts);
    }
    let below = |limit: Doubt| {
        targets.set_where(|target| doubts.get(target).copied().flatten() < Some(limit))
    };
    let mut sets = vec![below(Doubt::Slight), below(Doubt::Strong)];
    sets.dedup();
    sets.retain(|set| *set != targets.all);
    sets
}

/// kube-scheduler knows nothing of disk types, and would put a pod with a premium disk on any node
/// that has room. So a pool that can do without such nodes does, whatever pods they are for.
fn doubt_sizes_without_premium_storage(targets: &Targets, doubts: &mut [Option<Doubt>]) {
    let standard = targets.without(
        &targets.all_offers,
        &targets.meeting(&DiskTier::FIELD.into(), &(&DiskTier::Premium.requirement()).into()),
    );
    let offers = || targets.offers.iter().enumerate();
    let pools_with_choice: FxHashSet<_> =
        offers().filter(|(id, _)| !standard.contains(*id)).map(|(_, offer)| offer.pool).collect();
    for (id, offer) in offers() {
        let is_paid_for = offer.offering.capacity_type == CapacityType::Reserved;
        if standard.contains(id) && pools_with_choice.contains(&offer.pool) && !is_paid_for {
            doubts[id] = doubts[id].max(Some(Doubt::Slight));
        }
    }
}
