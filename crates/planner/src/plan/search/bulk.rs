//! Places many pods at once, in three steps.
//!
//! 1. On a scratch copy of the ledger, each pod takes room on a node that is already there, or is
//!    assigned to topology domains, such as a zone, in which a node can be launched.
//! 2. The bin packer chooses new nodes for the pods that were assigned to domains.
//! 3. The placements are replayed on the real ledger in the order of step 1, which is an order that
//!    satisfies the topology rules. A pod that the ledger refuses stays unplaced.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::{
    averaging::{self, Dealt, Merged, PackedShares},
    place_with_relaxation,
};
use crate::plan::{
    ledger::{Ledger, NodeId, RelaxedPod},
    pack::{self, Effort, Frontiers, Launchable, PodSet, PodSetId},
    problem::{PodClassId, Problem, targets::TargetSet, topology::CountTest},
};

/// Returns whether any pod was placed.
pub fn place(ledger: &mut Ledger, classes: &[PodClassId], effort: Effort) -> bool {
    let classes: Vec<_> =
        classes.iter().copied().filter(|class| ledger.unplaced[*class] > 0).collect();
    if classes.is_empty() {
        return false;
    }
    let mut assigner = DomainAssigner::new(ledger, &classes);
    place_with_relaxation(&mut ledger.clone(), &classes, |scratch, pod| {
        assigner.assign_class(scratch, pod);
    });

    let before = ledger.placements.len();
    let averaged = averaging::merge(ledger.problem, &assigner.pod_sets);
    let start = (averaged.sets.len() < assigner.pod_sets.len()).then(|| ledger.clone());
    let dealt = pack_and_replay(ledger, &mut assigner, &averaged, effort);
    if let Some(start) = start
        && dealt.is_far_from_average()
    {
        *ledger = start;
        let apart = averaging::keep_apart(&assigner.pod_sets);
        pack_and_replay(ledger, &mut assigner, &apart, effort);
    }
    ledger.placements.len() > before
}

fn pack_and_replay(
    ledger: &mut Ledger,
    assigner: &mut DomainAssigner,
    Merged { sets, merged_into }: &Merged,
    effort: Effort,
) -> Dealt {
    let mut shares = vec![PackedShares::default(); sets.len()];
    for (part, &set) in assigner.pod_sets.iter().zip(merged_into) {
        shares[set].is_averaged |= part.count < sets[set].count;
    }
    for packed in pack::pack(ledger.problem, sets, &mut assigner.frontiers, effort, ledger.ceiling)
    {
        let node = ledger.add_node(packed.offer);
        for (set, count) in packed.pods {
            shares[set].add(node, count);
        }
    }
    for &(pod, assignment) in &assigner.assignments {
        match assignment {
            Assignment::Node(node) => {
                ledger.try_place(pod, node);
            }
            Assignment::PodSet(set) => shares[merged_into[set]].place(ledger, pod),
        }
    }
    Dealt::of(&shares)
}

#[derive(Clone, Copy)]
enum Assignment {
    /// The pod goes on a node that the ledger already has.
    Node(NodeId),
    /// The pod goes wherever the packer puts this set.
    PodSet(PodSetId),
}

/// The targets that are in the same domain for every topology key that matters to a pod. For a pod
/// that only spreads over zones, a cell is a zone.
struct TopologyCell {
    targets: TargetSet,
    /// The nodes that may have room. The next one to try is the last.
    nodes: Vec<NodeId>,
    /// This is `None` if no node can be launched for the pod in this cell.
    launchable: Option<Launchable>,
    /// The set that collects the pods that need a new node here, once there are any.
    pod_set: Option<PodSetId>,
}

impl TopologyCell {
    /// Whether the pod's rules allow it in this cell now. Per-node rules are left for later.
    fn allows(&self, ledger: &Ledger, pod: RelaxedPod) -> bool {
        let example = match &self.launchable {
            Some(launchable) => Some(launchable.best_offer),
            None => self.targets.first(),
        };
        let Some(target) = example else { return false };
        pod.constraints(ledger.problem).rules.iter().all(|rule| {
            ledger.problem.topology.is_per_node(rule.counter)
                || ledger.satisfies(rule, None, target)
        })
    }
}

/// The state of the first step.
struct DomainAssigner<'p, 'a> {
    problem: &'p Problem<'a>,
    frontiers: Frontiers<'p, 'a>,
    /// The nodes that have room for at least the smallest requests.
    nodes_with_room: Vec<NodeId>,
    /// The cells of the classes that are waiting for another turn.
    saved_cells: FxHashMap<RelaxedPod, Vec<TopologyCell>>,
    /// How many pods of all classes need a new node in each cell.
    pods_in_cell: FxHashMap<TargetSet, u32>,
    pod_sets: Vec<PodSet>,
    assignments: Vec<(RelaxedPod, Assignment)>,
}

impl<'p, 'a> DomainAssigner<'p, 'a> {
    fn new(ledger: &Ledger<'p, 'a>, classes: &[PodClassId]) -> Self {
        let problem = ledger.problem;
        let mut smallest = problem.classes[classes[0]].requests.clone();
        for class in classes {
            for (min, requested) in smallest.iter_mut().zip(&problem.classes[*class].requests) {
                *min = (*min).min(*requested);
            }
        }
        let has_room = |node: NodeId| {
            let node = ledger.node(node);
            let amounts = problem.free.at(node.target).iter().zip(&node.requests);
            amounts.zip(&smallest).all(|((free, placed), smallest)| *smallest <= free - placed)
        };
        let nodes_with_room = ledger
            .existing_nodes()
            .chain(ledger.new_nodes())
            .filter(|node| !ledger.is_closed(*node) && has_room(*node))
            .collect();
        Self {
            problem,
            frontiers: Frontiers::new(problem, ledger.balance.clone()),
            nodes_with_room,
            saved_cells: FxHashMap::default(),
            pods_in_cell: FxHashMap::default(),
            pod_sets: Vec::new(),
            assignments: Vec::new(),
        }
    }

    fn launchable(
        &mut self,
        ledger: &Ledger,
        pod: RelaxedPod,
        cell: &TargetSet,
    ) -> Option<Launchable> {
        let problem = self.problem;
        let mut offers = cell.clone();
        if problem.snapshot.pools.iter().any(|pool| !pool.min_values.is_empty()) {
            offers = ledger.meeting_min_values(pod, offers);
        }
        self.frontiers.launchable(&offers, &problem.classes[pod.class].requests)
    }

    /// The pod's cells, with the best one to launch in first.
    fn cells(&mut self, ledger: &Ledger, pod: RelaxedPod) -> Vec<TopologyCell> {
        let Problem { targets, topology, .. } = self.problem;
        let allowed = &pod.constraints(self.problem).allowed;
        let split = topology.split(targets, allowed, pod.related_counters(self.problem));
        let mut cells = Vec::with_capacity(split.len());
        for targets in split.iter() {
            let in_cell = |node: &NodeId| targets.contains(ledger.node(*node).target);
            let nodes = self.nodes_with_room.iter().rev().copied().filter(in_cell).collect();
            let launchable = self.launchable(ledger, pod, targets);
            cells.push(TopologyCell { targets: targets.clone(), nodes, launchable, pod_set: None });
        }
        // Between equally good cells, a pod joins other pods rather than need a node for itself.
        // Beyond that, it goes to the cell with the fewest pods.
        cells.sort_by_key(|cell| {
            let pods = self.pods_in_cell.get(&cell.targets).copied().unwrap_or(0);
            let rank = cell.launchable.as_ref().map(|launchable| launchable.rank);
            (Reverse(rank.is_some()), rank, pods == 0, pods)
        });
        cells
    }

    /// Assigns as many pods of the class as its rules allow for now.
    fn assign_class(&mut self, ledger: &mut Ledger, pod: RelaxedPod) {
        let mut cells = self.saved_cells.remove(&pod).unwrap_or_else(|| self.cells(ledger, pod));
        let rules = &pod.constraints(self.problem).rules;
        let has_self_affinity = rules
            .iter()
            .any(|rule| matches!(rule.test, CountTest::AtLeastOne { unless_all_zero: Some(_) }));
        while ledger.unplaced[pod.class] > 0 {
            let launch_cell =
                cells.iter().position(|cell| cell.launchable.is_some() && cell.allows(ledger, pod));
            // The first pod with affinity to its own kind decides where all of them go, so it must
            // not pick a cell that cannot grow.
            let needs_launchable = has_self_affinity && launch_cell.is_some();
            if let Some(node) = place_on_known_node(ledger, pod, &mut cells, needs_launchable) {
                self.assignments.push((pod, Assignment::Node(node)));
                continue;
            }
            let Some(index) = launch_cell else { break };
            let TopologyCell { targets, launchable: Some(launchable), pod_set, .. } =
                &mut cells[index]
            else {
                break;
            };
            let set = *pod_set.get_or_insert_with(|| {
                self.pod_sets.push(PodSet {
                    pod,
                    companions: Vec::new(),
                    count: 0,
                    offers: launchable.offers.clone(),
                    requests: self.problem.classes[pod.class].requests.clone(),
                });
                self.pod_sets.len() - 1
            });
            self.pod_sets[set].count += 1;
            *self.pods_in_cell.entry(targets.clone()).or_default() += 1;
            self.assignments.push((pod, Assignment::PodSet(set)));
            ledger.assume_in_domains(pod.class, launchable.best_offer);
        }
        if ledger.unplaced[pod.class] > 0 {
            self.saved_cells.insert(pod, cells);
        }
    }
}

/// Places the pod on the first of the cells' nodes that admits it, and returns that node. A node
/// that refuses the pod is dropped from its cell.
fn place_on_known_node(
    ledger: &mut Ledger,
    pod: RelaxedPod,
    cells: &mut [TopologyCell],
    needs_launchable: bool,
) -> Option<NodeId> {
    for cell in cells {
        if cell.nodes.is_empty()
            || (needs_launchable && cell.launchable.is_none())
            || !cell.allows(ledger, pod)
        {
            continue;
        }
        while let Some(&node) = cell.nodes.last() {
            if ledger.try_place(pod, node) {
                return Some(node);
            }
            cell.nodes.pop();
        }
    }
    None
}
