//! Whether the pods that a drain has evicted are back, by what is seen of their workloads.

use std::collections::BTreeMap;

use jiff::Timestamp;
use karpenter_capi_core::{
    model::{
        Text, counted,
        names::{ClaimName, NamespacedName, NodeName},
    },
    state::{
        controller::{CreateFailure, Workload},
        index::Index,
        pod::{Phase, PodRow, Stage},
    },
};
use serde::{Deserialize, Serialize};

/// A workload as it was before a drain. This is stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Baseline {
    #[serde(flatten)]
    pub workload: Workload,
    pub ready: usize,
    pub ready_elsewhere: usize,
    /// How many of its pods were not Ready, on other nodes or on none.
    pub unready: usize,
    /// When its newest pod was created. Any later one is a successor.
    pub newest: Timestamp,
    /// How many of its pods were created in that second. Times are no finer, so any further one is a successor too.
    pub as_new: usize,
}

/// The annotation `displaced`: what a drain has to give back. This is stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Displacement {
    pub node: NodeName,
    pub workloads: Vec<Baseline>,
    /// The claims that were to take the pods.
    pub room: Vec<ClaimName>,
    /// Whether the node goes even if no pool can take its pods.
    pub is_retirement: bool,
}

/// How far a workload has recovered from a drain.
#[derive(Clone, Debug, PartialEq)]
pub enum Comeback {
    /// As many pods are Ready as before, or as are still wanted, and none is left on the node.
    Complete,
    /// Nothing is missing, but the drain has more to evict.
    SoFar,
    Lacking {
        pods: usize,
        cause: Lack,
    },
}

/// Why a workload lacks a pod.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Lack {
    #[error("pod {0} has a node but is not Ready")]
    NotReady(NamespacedName),
    #[error("pod {0} is unschedulable; its events say why")]
    Unschedulable(NamespacedName),
    #[error(
        "no scheduler has placed pod {0}; check that its scheduler runs, and its spec.schedulingGates"
    )]
    Unscheduled(NamespacedName),
    #[error("pod {0} has not ended yet")]
    Ending(NamespacedName),
    #[error("its new pods are refused by ResourceQuota {0}")]
    Quota(Text),
    #[error("the API server refuses its new pods; its FailedCreate events say why")]
    Refused,
    #[error("no new pod has been created; check its events and its controller")]
    NotCreated,
}

/// A workload that lacks pods since a drain.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{workload} lacks {} since node {node} was drained: {cause}", counted(*.pods, "Ready pod"))]
pub struct MissingPods {
    pub workload: Workload,
    pub pods: usize,
    pub node: NodeName,
    pub cause: Lack,
}

type Pods<'a> = Vec<(&'a NamespacedName, &'a PodRow)>;

/// The pods of some workloads, grouped by workload.
pub struct Members<'a> {
    index: &'a Index,
    pods: BTreeMap<Workload, Pods<'a>>,
}

impl<'a> Members<'a> {
    /// This takes one pass over each namespace.
    pub fn of(index: &'a Index, workloads: impl Iterator<Item = Workload>) -> Self {
        let mut pods: BTreeMap<_, Pods> =
            workloads.map(|workload| (workload, Vec::new())).collect();
        let mut namespaces: Vec<_> =
            pods.keys().map(|workload| workload.namespace.clone()).collect();
        namespaces.dedup();
        for namespace in namespaces {
            // An owner's pods have similar names, so one lookup serves many of them.
            let mut last_owner = None;
            let mut members = None;
            for (key, pod) in index.pods.in_namespace(&namespace) {
                let owner = Workload::of(pod);
                if owner != last_owner {
                    last_owner = owner;
                    members = index.workload_of(pod).and_then(|workload| pods.get_mut(&workload));
                }
                if let Some(members) = &mut members {
                    members.push((key, pod));
                }
            }
        }
        Self { index, pods }
    }

    fn pods(
        &self,
        workload: &Workload,
    ) -> impl Iterator<Item = (&'a NamespacedName, &'a PodRow)> + Clone {
        self.pods.get(workload).into_iter().flatten().copied()
    }

    pub fn has_running_pods(&self, workload: &Workload) -> bool {
        self.pods(workload).any(|(_, pod)| pod.is_placed())
    }

    pub fn has_pod_on_failing_node(&self, workload: &Workload) -> bool {
        let mut nodes = self.pods(workload).filter_map(|(_, pod)| pod.node());
        nodes.any(|name| self.index.nodes.get(name).is_none_or(|node| !node.is_ready))
    }

    pub fn newest(&self, workload: &Workload) -> Timestamp {
        self.pods(workload).map(|(_, pod)| pod.created).max().unwrap_or_default()
    }

    /// Whether a successor that was created by `latest` is not Ready, though its node is.
    pub fn has_failing_successor(&self, before: &Baseline, latest: Timestamp) -> bool {
        let has_working_node = |pod: &PodRow| {
            pod.node().and_then(|it| self.index.nodes.get(it)).is_some_and(|it| it.is_ready)
        };
        let mut successors = self
            .pods(&before.workload)
            .filter(|(_, pod)| before.newest < pod.created && pod.created <= latest);
        successors.any(|(_, pod)| pod.is_placed() && !pod.is_ready && has_working_node(pod))
    }

    fn baseline(&self, workload: &Workload, node: &str) -> Baseline {
        let placed = self.pods(workload).map(|(_, pod)| pod).filter(|pod| pod.is_placed());
        let newest = self.newest(workload);
        Baseline {
            workload: workload.clone(),
            ready: placed.clone().filter(|pod| pod.is_ready).count(),
            ready_elsewhere: placed.filter(|pod| pod.is_ready && !is_on(pod, node)).count(),
            unready: self
                .pods(workload)
                .filter(|(_, pod)| is_unready(pod) && !is_on(pod, node))
                .count(),
            newest,
            as_new: self.pods(workload).filter(|(_, pod)| pod.created == newest).count(),
        }
    }

    pub fn comeback(&self, before: &Baseline, node: &str) -> Comeback {
        let workload = &before.workload;
        let pods = self.pods(workload);
        let controller = self.index.controller(workload);
        let wanted = match workload.watched_kind() {
            Some(_) => controller.map_or(0, |controller| controller.wanted as usize),
            None => usize::MAX,
        };
        let count =
            |is_it: &dyn Fn(&PodRow) -> bool| pods.clone().filter(|(_, pod)| is_it(pod)).count();
        let is_successor = |pod: &PodRow| pod.created > before.newest;
        let succeeded = count(&|pod| {
            pod.phase == Phase::Succeeded && pod.deleted.is_none() && is_successor(pod)
        });
        let ready = count(&|pod| pod.is_placed() && pod.is_ready) + succeeded;
        // A pod that we did not touch and that has failed since is none of the drain's doing.
        let early_successors =
            count(&|pod| pod.created == before.newest).saturating_sub(before.as_new);
        let bystanders =
            count(&|pod| is_unready(pod) && !is_successor(pod)).saturating_sub(early_successors);
        // A pod that was still starting, and is Ready now, does not make up for one that we took.
        let recovered = count(&|pod| {
            pod.is_placed() && pod.is_ready && !is_successor(pod) && !is_on(pod, node)
        })
        .saturating_sub(before.ready_elsewhere.saturating_add(early_successors));
        let due_ready = before.ready.saturating_add(recovered).min(wanted);
        let due_placed = before.ready.saturating_add(before.unready).min(wanted).max(due_ready);
        if ready >= due_ready || ready + bystanders >= due_placed {
            let has_more = pods.clone().any(|(_, pod)| pod.is_placed() && is_on(pod, node));
            return if has_more { Comeback::SoFar } else { Comeback::Complete };
        }
        // The newest is the likeliest to be a successor.
        let find = |is_it: &dyn Fn(&PodRow) -> bool| {
            pods.clone()
                .filter(|(_, pod)| is_it(pod))
                .max_by_key(|(_, pod)| pod.created)
                .map(|it| it.0.clone())
        };
        let waiting_bystanders =
            count(&|pod| is_waiting(pod) && !is_successor(pod)).saturating_sub(early_successors);
        let are_all_placed =
            count(&PodRow::is_placed) + succeeded + waiting_bystanders >= due_placed;
        let cause = if let Some(pod) =
            find(&|pod| are_all_placed && pod.is_placed() && !pod.is_ready)
        {
            Lack::NotReady(pod)
        } else if let Some(pod) = find(&PodRow::wants_capacity) {
            Lack::Unschedulable(pod)
        } else if let Some(pod) = find(&|pod| pod.stage == Stage::Waiting && pod.deleted.is_none())
        {
            Lack::Unscheduled(pod)
        } else if let Some(pod) = find(&|pod| pod.deleted.is_some() && is_on(pod, node)) {
            Lack::Ending(pod)
        } else {
            match controller.and_then(|controller| controller.create_failure.clone()) {
                Some(CreateFailure::Quota(name)) => Lack::Quota(name),
                Some(CreateFailure::Other) => Lack::Refused,
                None => Lack::NotCreated,
            }
        };
        Comeback::Lacking { pods: due_ready - ready, cause }
    }
}

fn is_waiting(pod: &PodRow) -> bool {
    pod.deleted.is_none() && !matches!(pod.stage, Stage::Bound(_) | Stage::Finished)
}

fn is_unready(pod: &PodRow) -> bool {
    is_waiting(pod) || pod.is_placed() && !pod.is_ready
}

fn is_on(pod: &PodRow, node: &str) -> bool {
    pod.node().is_some_and(|own| **own == *node)
}

/// The baselines of the workloads that have a Ready pod on the node. A workload that is already
/// broken cannot be expected back.
pub fn baselines(
    index: &Index,
    node: &str,
    is_expected: impl Fn(&NamespacedName) -> bool,
) -> Vec<Baseline> {
    let working = index
        .pods_on(node)
        .filter(|(key, pod)| pod.is_placed() && pod.is_ready && is_expected(key));
    let members = Members::of(index, working.filter_map(|(_, pod)| index.workload_of(pod)));
    members.pods.keys().map(|workload| members.baseline(workload, node)).collect()
}
