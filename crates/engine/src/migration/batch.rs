//! Choosing the next few nodes that the controller launches room for.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    model::{
        budget::{self, DisruptionReason},
        keys,
        names::PoolName,
        price::Price,
    },
    state::{
        fact::NodeRow,
        snapshot::{Purpose, Snapshot},
    },
};
use karpenter_capi_planner::{
    disrupt::{blocker::Blocker, candidates::stop_of, protection},
    plan::{PlacedOn, Plan, Vacated, with_relocator},
};

use super::Situation;

#[derive(Default)]
pub(super) struct Batch<'a> {
    pub chosen: Vec<&'a NodeRow>,
    pub blocked: Vec<(&'a NodeRow, Blocker)>,
}

/// The pool of the node that a plan puts a pod on, if that node is ours.
pub(super) fn pool_at(snapshot: &Snapshot, plan: &Plan, place: PlacedOn) -> Option<PoolName> {
    match place {
        PlacedOn::New(at) => Some(plan.claims[at].pool.clone()),
        PlacedOn::Existing(at) => snapshot.nodes[at].labels.get(keys::NODE_POOL).map(Into::into),
    }
}

impl Situation<'_> {
    /// One node is drained at a time, so a pool that takes pods needs a budget of only one. The
    /// budget for drift applies, and with it the pool's maintenance windows.
    pub(super) fn check_budget(&self, name: &PoolName) -> Result<(), Blocker> {
        let Some(pool) = self.index.pools.get(name) else { return Ok(()) };
        if let Some(why) = stop_of(pool) {
            return Err(Blocker::CannotLaunch(why.into()));
        }
        let allowed = |budgets| budget::allowed(budgets, DisruptionReason::Drifted, 1, self.now);
        if self.index.budgets.get(name).map_or(0, allowed) == 0 {
            return Err(Blocker::BudgetAllowsNone(name.clone()));
        }
        Ok(())
    }

    pub(super) fn check_unprotected(&self, node: &NodeRow) -> Result<(), Blocker> {
        // Its pods may still be serving behind a partition, and would never be seen to end.
        if !node.is_ready && self.index.has_workload_pods(&node.metadata.name) {
            return Err(Blocker::LeftToRepair);
        }
        let protections = protection::against_migration(self.index, node, self.now);
        protections.into_iter().next().map_or(Ok(()), |first| Err(first.into()))
    }

    /// Takes up to `size` of the nodes, such that the pools could take all their pods together.
    pub(super) fn choose<'n>(&self, nodes: &[&'n NodeRow], size: usize) -> Batch<'n> {
        let names: BTreeSet<_> = nodes.iter().map(|node| (&node.metadata.name).into()).collect();
        let snapshot = self.index.snapshot(self.policy, Purpose::Disruption(&names), self.now);
        let to_vacate = |node: &'n NodeRow| {
            let at = snapshot.nodes.iter().position(|view| view.name() == node.metadata.name)?;
            Some(Vacated { node: at, capacity: &node.capacity, price: Price(0) })
        };
        with_relocator(&snapshot, |relocator| {
            let mut batch = Batch::default();
            for &node in nodes {
                if batch.chosen.len() == size {
                    break;
                }
                let check = || {
                    self.check_unprotected(node)?;
                    let together = batch.chosen.iter().copied().chain([node]);
                    let vacated: Vec<_> = together.filter_map(to_vacate).collect();
                    let plan = relocator.verify(&vacated)?.plan();
                    let places = plan.placements.iter().map(|(_, place)| *place);
                    let mut pools = places.filter_map(|place| pool_at(&snapshot, &plan, place));
                    pools.try_for_each(|pool| self.check_budget(&pool))
                };
                match check() {
                    Ok(()) => batch.chosen.push(node),
                    Err(blocker) => batch.blocked.push((node, blocker)),
                }
            }
            batch
        })
    }
}
