//! The planner: from pending pods to the cheapest nodes that hold them. It is a pure function of its snapshot.
//!
//! `problem` turns the snapshot into integers and bit sets. `search` proposes placements, with `pack` for the bulk.
//! `ledger` alone decides whether a placement is allowed.

pub mod draft;
mod ledger;
mod output;
mod pack;
mod problem;
mod relocate;
mod search;
mod spare;
mod why;

pub use output::{Plan, PlannedClaim, Target};
pub use pack::Effort;
pub use relocate::{Floor, Relocation, Relocator, Stranded, with_relocator};
pub use spare::cheapest_nodes;

pub use why::{Why, funnel::Funnel};

use karpenter_capi_core::{
    model::names::NamespacedName,
    state::snapshot::{Snapshot, UnsupportedPod},
};

use self::{ledger::Ledger, problem::Problem};

fn solve<T>(snapshot: &Snapshot, read: impl FnOnce(&Ledger) -> T) -> T {
    // A new node can add a domain to a spread that was not planned with it. Then plan again, knowing of that node.
    let mut assumed = Vec::new();
    loop {
        let problem = Problem::compile(snapshot, &assumed);
        let ledger = search::solve(Ledger::new(&problem), Effort::Thorough);
        let surprises =
            problem.offers_adding_domains(ledger.new_bins().map(|bin| ledger.bin(bin).place));
        if surprises.is_empty() {
            return read(&ledger);
        }
        assumed.extend(surprises);
    }
}

pub fn plan(snapshot: &Snapshot) -> Plan {
    solve(snapshot, output::write)
}

/// What a plan does for one pod.
pub enum Finding {
    Refused(UnsupportedPod),
    Placed(Plan, Target),
    /// One for each pool.
    Unplaced(Vec<Funnel>),
}

pub fn inquire(snapshot: &Snapshot, pod: &NamespacedName) -> Finding {
    if let Some((_, refusal)) = snapshot.refused.iter().find(|(name, _)| name == pod) {
        return Finding::Refused(refusal.clone());
    }
    solve(snapshot, |ledger| {
        let (plan, is_it) = (output::write(ledger), |at: usize| snapshot.pods[at].name == *pod);
        if let Some((_, target)) = plan.placements.iter().copied().find(|(at, _)| is_it(*at)) {
            return Finding::Placed(plan, target);
        }
        let group = ledger
            .problem
            .groups
            .iter()
            .position(|group| group.pods.iter().any(|at| is_it(*at as usize)));
        let pools = snapshot.pools.iter().zip(ledger.problem.pool_masks());
        let usable =
            pools.filter_map(|(pool, offers)| Some(Funnel::of_pod(ledger, group?, pool, &offers)));
        Finding::Unplaced(
            usable
                .chain(snapshot.unusable_pools.iter().map(|(name, why)| Funnel::closed(name, why)))
                .collect(),
        )
    })
}

/// What each of the snapshot's pools offers, before any pod narrows it.
pub fn offers_of(snapshot: &Snapshot) -> Vec<Funnel> {
    let problem = Problem::compile(snapshot, &[]);
    let (ledger, pools) = (Ledger::new(&problem), snapshot.pools.iter().zip(problem.pool_masks()));
    pools.map(|(pool, offers)| Funnel::of_pool(&ledger, pool, &offers)).collect()
}
