//! The nodes that each pod could have by itself. A lower bound on a price starts from these.

use indexmap::IndexSet;
use karpenter_capi_core::{model::price::Price, state::snapshot::Snapshot};

use super::{
    pack::Frontiers,
    problem::{Problem, capacity::fits},
};

/// All amounts list the same resources in the same order.
pub struct Choices {
    pub nodes: Vec<NodeChoice>,
    /// One entry for each of the snapshot's pods.
    pub pods: Vec<PodChoices>,
}

#[derive(PartialEq)]
pub struct NodeChoice {
    pub price: Price,
    /// What the node has left beside its DaemonSets.
    pub free: Vec<i64>,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodChoices {
    pub requests: Vec<i64>,
    /// Positions among the nodes. A node is left out if a cheaper one is as large.
    pub nodes: Vec<usize>,
}

pub fn choices(snapshot: &Snapshot) -> Choices {
    let problem = Problem::compile(snapshot);
    let mut frontiers = Frontiers::new(&problem, problem.quotas.unlimited());
    let mut offers = IndexSet::new();
    let mut pods = vec![PodChoices::default(); snapshot.pods.len()];
    for class in &problem.classes {
        let frontier = frontiers.of(class.allowed_when_relaxed());
        let fitting = frontier.iter().filter(|it| fits(&class.requests, problem.free.at(it.offer)));
        let nodes = fitting.map(|option| offers.insert_full(option.offer).0).collect();
        let choices = PodChoices { requests: class.requests.to_vec(), nodes };
        for pod in class.pod_indexes() {
            pods[pod] = choices.clone();
        }
    }
    let node =
        |offer| NodeChoice { price: problem.price(offer), free: problem.free.at(offer).into() };
    Choices { nodes: offers.into_iter().map(node).collect(), pods }
}
