//! The planner: from pending pods to the cheapest nodes that hold them.
//!
//! It does the job of Karpenter's scheduler, as a pure function of a snapshot. A plan is made in
//! three stages:
//!
//! 1. `problem` compiles the snapshot into integers and bit sets.
//! 2. `search` proposes placements, with the bin packer in `pack` for most of the pods. The
//!    `ledger` records them, and it alone decides whether a placement is allowed.
//! 3. `output` turns the ledger into a [`Plan`], and `unschedulable` explains the pods left over.
//!
//! `gangs` makes several such plans, to find the gangs that can start.
//! [`draft`] writes the NodeClaim for a planned node. `relocate` uses the same stages to simulate
//! removing nodes, and `standalone` uses them to choose nodes that no pod asked for.
//!
//! # Terms
//!
//! | Term | Meaning |
//! |---|---|
//! | Offer | A node that could be launched: an offering with a NodePool's labels and taints |
//! | Target | An offer or an existing node: anything that a pod's constraints are checked against |
//! | Existing node | A node of the snapshot, whether it is registered or still in flight |
//! | Planned node | A node that the plan launches. Its offer can change during the search |
//! | Pod class | Pending pods that are interchangeable |
//! | Relaxation level | A class's constraints after some of its preferences are dropped |
//! | Topology counter | A count of certain pods for each node, or for each topology domain |
//! | Topology rule | A test on a counter: a spread, an affinity, an anti-affinity or a host port |
//! | Partition | Offers of one NodePool that no topology rule can tell apart |
//! | Quota | A NodePool limit, a capacity reservation or a quota of the cloud's |

mod broken_preferences;
mod choices;
pub mod draft;
mod gangs;
mod ledger;
mod opening;
mod output;
mod pack;
mod problem;
mod relocate;
mod search;
mod spread_room;
mod standalone;
mod unschedulable;

use karpenter_capi_core::{
    model::names::NamespacedName,
    state::snapshot::{Role, Snapshot, UnsupportedPod},
};

pub use self::{
    choices::{Choices, NodeChoice, PodChoices, choices},
    opening::{Opening, Zones, fill_opening_nodes},
    output::{PlacedOn, Plan, PlannedClaim},
    pack::Effort,
    relocate::{Launch, PriceLowerBound, Relocation, Relocator, Stranded, Vacated, with_relocator},
    spread_room::plan_around_spreads,
    standalone::cheapest_nodes,
    unschedulable::{
        Unschedulable,
        fixes::{add_fixes, fixes_for_pool},
        funnel::Funnel,
    },
};
use self::{
    ledger::Ledger,
    problem::{Problem, offers::Sizes},
};

/// Above this share of expected pods, the pods that come will differ from the plan by more than a
/// thorough search gains.
const MAX_EXPECTED_FOR_THOROUGH: f64 = 0.2;

fn effort_for(snapshot: &Snapshot) -> Effort {
    let expected = snapshot.pods.iter().filter(|pod| pod.role == Role::Expected).count();
    let is_a_guess = expected as f64 > MAX_EXPECTED_FOR_THOROUGH * snapshot.pods.len() as f64;
    if is_a_guess { Effort::Rough } else { Effort::Thorough }
}

/// Plans the snapshot's pods, and hands the finished ledger to `read`.
fn solve<T>(snapshot: &Snapshot, mut sizes: Sizes, read: impl FnOnce(&Ledger) -> T) -> T {
    let mut assumed_launched = Vec::new();
    loop {
        let problem = Problem::compile_with(snapshot, sizes, &assumed_launched);
        let ledger = search::solve(Ledger::new(&problem), effort_for(snapshot));
        if sizes == Sizes::WithinLimits && unschedulable::may_need_larger_sizes(&ledger) {
            sizes = Sizes::All;
            assumed_launched.clear();
            continue;
        }
        // A new node can add a domain to a spread that was planned without it. The plan is then
        // made again, with that domain counted from the start.
        let adding_domains = problem.offers_adding_domains(ledger.new_offers());
        if adding_domains.is_empty() {
            return read(&ledger);
        }
        assumed_launched.extend(adding_domains);
    }
}

/// Decides where the snapshot's pods go, and which nodes to launch for them.
pub fn plan(snapshot: &Snapshot) -> Plan {
    if snapshot.gangs.is_empty() { plan_each_pod(snapshot) } else { gangs::plan(snapshot) }
}

/// Plans as if no pod were in a gang.
fn plan_each_pod(snapshot: &Snapshot) -> Plan {
    solve(snapshot, Sizes::to_try_first(snapshot), output::full_plan)
}

/// What a plan does for one pod.
pub enum PodOutcome {
    /// No node would help the pod.
    Refused(UnsupportedPod),
    /// The whole plan, and the pod's node in it.
    Placed(Plan, PlacedOn),
    /// The pod gets no node. There is one funnel for each NodePool.
    Unplaced(Vec<Funnel>),
}

/// Plans all of the snapshot's pods, and reports on one of them.
pub fn plan_for_pod(snapshot: &Snapshot, pod: &NamespacedName) -> PodOutcome {
    if let Some((_, unsupported)) = snapshot.unsupported_pods.iter().find(|(name, _)| name == pod) {
        return PodOutcome::Refused(unsupported.clone());
    }
    let is_the_pod = |index: usize| snapshot.pods[index].name == *pod;
    let plan = plan(snapshot);
    if let Some(&(_, node)) = plan.placements.iter().find(|(index, _)| is_the_pod(*index)) {
        return PodOutcome::Placed(plan, node);
    }
    let why = plan.unplaced.iter().find(|(name, _)| name == pod).map(|(_, why)| &**why);
    if let Some(Unschedulable::Refused(refusal)) = why {
        return PodOutcome::Refused(refusal.clone());
    }
    // A funnel counts every size, also those that the plan has left out.
    let snapshot = &without_cover(snapshot);
    solve(snapshot, Sizes::All, |ledger| {
        let problem = ledger.problem;
        let class = problem.classes.iter().position(|class| class.pod_indexes().any(is_the_pod));
        let mut funnels = Vec::new();
        if let Some(class) = class {
            for (pool, offers) in snapshot.pools.iter().zip(&problem.offers_by_pool) {
                funnels.push(Funnel::of_pod(ledger, class, pool, offers));
            }
        }
        for (name, why) in &snapshot.unusable_pools {
            funnels.push(Funnel::of_unusable_pool(name, why));
        }
        PodOutcome::Unplaced(funnels)
    })
}

/// What each of the snapshot's NodePools offers, before any pod narrows it.
pub fn pool_funnels(snapshot: &Snapshot) -> Vec<Funnel> {
    let snapshot = &without_cover(snapshot);
    let problem = Problem::compile(snapshot);
    let pools = snapshot.pools.iter().zip(&problem.offers_by_pool);
    pools.map(|(pool, offers)| Funnel::of_pool(&problem, pool, offers)).collect()
}

/// A funnel would count a covered offering twice.
fn without_cover(snapshot: &Snapshot) -> Snapshot {
    let mut snapshot = snapshot.clone();
    snapshot.launch_limits.cover = Default::default();
    snapshot
}
