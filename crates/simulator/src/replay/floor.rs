//! The least that the pods which are asked for at one moment could cost. It pays for no boot, and
//! buys fractions of nodes.

use std::{
    collections::BTreeMap,
    panic::resume_unwind,
    sync::mpsc::{self, Receiver, Sender},
    thread::{self, JoinHandle},
};

use karpenter_capi_core::{
    model::names::NamespacedName,
    state::{
        index::Index,
        snapshot::{PendingPod, Policy, Role, Snapshot},
    },
};
use karpenter_capi_planner::plan::{Choices, NodeChoice, PodChoices, choices};
use microlp::{ComparisonOp, LinearExpr, OptimizationDirection, Problem, SolveOutcome};

use super::workloads::Demand;
use crate::START;

/// How many pods there are with each set of choices.
type PodCounts = BTreeMap<PodChoices, usize>;

#[derive(Default, PartialEq)]
struct Moment {
    nodes: Vec<NodeChoice>,
    pods: PodCounts,
}

/// Solving takes a quarter of a run and the run does not depend on it, so it has a thread of its own.
pub struct Floor {
    moments: Sender<Moment>,
    solver: JoinHandle<Vec<f64>>,
}

impl Floor {
    pub fn start() -> Self {
        let (moments, received) = mpsc::channel();
        Self { moments, solver: thread::spawn(|| solve_each(received)) }
    }

    /// Adds a moment, with the index's pools and DaemonSets. Pods that fit no node are left out.
    pub fn note(&self, index: Option<&Index>, demand: &[&Demand]) {
        _ = self.moments.send(index.map(|index| moment(index, demand)).unwrap_or_default());
    }

    /// The price per hour at each moment.
    pub fn finish(self) -> Vec<f64> {
        drop(self.moments);
        self.solver.join().unwrap_or_else(|panic| resume_unwind(panic))
    }
}

fn solve_each(moments: Receiver<Moment>) -> Vec<f64> {
    let mut prices = Vec::new();
    let mut last = (Moment::default(), 0.0);
    for moment in moments {
        // The demand often stays.
        if moment != last.0 {
            let price = solve(&moment.nodes, &moment.pods);
            last = (moment, price);
        }
        prices.push(last.1);
    }
    prices
}

fn moment(index: &Index, demand: &[&Demand]) -> Moment {
    let (mut pools, _) = index.pool_views();
    for pool in &mut pools {
        pool.limits = Default::default();
    }
    let stand_in = |Demand { template, .. }: &&Demand| {
        let name = NamespacedName::new("", "");
        PendingPod::new(name, template.identity.clone(), template.shape.clone(), Role::Placeholder)
    };
    let pods = demand.iter().map(stand_in).collect();
    let snapshot = Snapshot { pools, pods, ..index.bare_snapshot(&Policy::default(), START) };
    let Choices { nodes, pods } = choices(&snapshot);
    let mut counts = PodCounts::new();
    for (pod, demand) in pods.into_iter().zip(demand).filter(|(pod, _)| !pod.nodes.is_empty()) {
        *counts.entry(pod).or_default() += demand.pods;
    }
    Moment { nodes, pods: counts }
}

fn solve(nodes: &[NodeChoice], counts: &PodCounts) -> f64 {
    let mut program = Problem::new(OptimizationDirection::Minimize);
    // For each kind of node and each resource: how many such nodes its pods would fill.
    let mut filled = BTreeMap::<(usize, usize), LinearExpr>::new();
    for (pod, count) in counts {
        let mut placed = LinearExpr::empty();
        for &node in &pod.nodes {
            let on_node = program.add_var(0.0, (0.0, f64::INFINITY));
            placed.add(on_node, 1.0);
            for (resource, (wanted, free)) in pod.requests.iter().zip(&nodes[node].free).enumerate()
            {
                if *wanted > 0 {
                    let row = filled.entry((node, resource)).or_insert_with(LinearExpr::empty);
                    row.add(on_node, *wanted as f64 / *free as f64);
                }
            }
        }
        program.add_constraint(placed, ComparisonOp::Eq, *count as f64);
    }
    let bought: Vec<_> =
        nodes.iter().map(|it| program.add_var(it.price.per_hour(), (0.0, f64::INFINITY))).collect();
    for ((node, _), mut row) in filled {
        row.add(bought[node], -1.0);
        program.add_constraint(row, ComparisonOp::Le, 0.0);
    }
    let outcome = program.solve().ok();
    outcome.as_ref().and_then(SolveOutcome::solution).map_or(f64::NAN, |it| it.objective())
}
