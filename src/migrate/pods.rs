//! The pods that an operator should look at before a migration.

use jiff::Timestamp;
use karpenter_capi_core::{
    model::{Text, names::NamespacedName},
    state::{
        fact::NodeRow,
        index::Index,
        pod::{Control, PodRow, SafeToEvict, Stage},
    },
};
use karpenter_capi_planner::disrupt::protection;
use serde::Serialize;

/// cluster-autoscaler's default for `--expendable-pods-priority-cutoff`.
const EXPENDABLE_BELOW: i32 = -10;

#[derive(Serialize)]
pub struct Remark {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<NamespacedName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<NamespacedName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Text>,
    pub reason: String,
}

impl Remark {
    pub(super) fn on(index: &Index, key: &NamespacedName, reason: impl ToString) -> Self {
        let pod = index.pods.get(key);
        Self {
            pod: Some(key.clone()),
            workload: pod.map(|pod| index.workload_name(key, pod)),
            node: pod.and_then(PodRow::node).map(Text::from),
            reason: reason.to_string(),
        }
    }
}

/// What would keep `migrate --retire` from draining the node.
pub(super) fn blocking(index: &Index, node: &NodeRow, now: Timestamp) -> Vec<Remark> {
    let remark = |why: protection::Protection| match why.pod() {
        Some(pod) => Remark::on(index, pod, &why),
        None => {
            let name = &node.metadata.name;
            Remark {
                pod: None,
                workload: None,
                node: Some(name.clone()),
                reason: format!("node {name}: {why}"),
            }
        }
    };
    protection::against_migration(index, node, now).into_iter().map(remark).collect()
}

fn lost_protection(index: &Index, pod: &PodRow) -> Option<&'static str> {
    if pod.control == Control::Custom {
        Some("its controller is a custom resource")
    } else if pod.identity.namespace == "kube-system" && index.pdbs_of(pod).next().is_none() {
        Some("it is in kube-system, and has no PodDisruptionBudget")
    } else {
        pod.has_local_storage.then_some("it has an emptyDir or a hostPath, whose data is lost")
    }
}

/// The pods whose node cluster-autoscaler keeps at its default settings, and which we evict.
pub(super) fn losing_protection(index: &Index, node: &NodeRow, now: Timestamp) -> Vec<Remark> {
    let mut remarks = Vec::new();
    for (key, pod) in index.pods_on(&node.metadata.name) {
        let is_evicted =
            pod.is_reschedulable() && protection::of_pod(index, key, pod, now).is_none();
        if is_evicted
            && pod.safe_to_evict != SafeToEvict::True
            && pod.shape.priority >= EXPENDABLE_BELOW
        {
            remarks.extend(lost_protection(index, pod).map(|why| Remark::on(index, key, why)));
        }
    }
    remarks
}

/// The pods for which cluster-autoscaler launches no node, and we do.
pub(super) fn expendable(index: &Index) -> Vec<Remark> {
    let live =
        index.pods.iter().filter(|(_, pod)| pod.stage != Stage::Finished && !pod.belongs_to_node());
    let expendable = live.filter(|(_, pod)| pod.shape.priority < EXPENDABLE_BELOW);
    let why = |pod: &PodRow| format!("its priority is {}", pod.shape.priority);
    expendable.map(|(key, pod)| Remark::on(index, key, why(pod))).collect()
}
