//! Why a pod waits.

use karpenter_capi_core::{
    capi::inventory::ReadFrom,
    model::names::NamespacedName,
    state::{
        pod::{Phase, PodRow, Stage},
        progress::Progress,
        snapshot::{Purpose, SCHEDULER_PATIENCE, Snapshot, UnsupportedPod},
    },
};
use karpenter_capi_planner::plan::{PlacedOn, PlannedClaim, PodOutcome, add_fixes, plan_for_pod};

use super::{Asking, Explanation, NotFound, age};

/// A running controller has planned a pod by then, even if it first waited for the scheduler.
const PLANNED_WITHIN_SECONDS: u64 = 30;

impl Asking<'_> {
    pub(super) fn pod(self, key: &NamespacedName) -> Result<Explanation, NotFound> {
        let all = self.index.pods.iter().map(|(key, _)| key);
        let pod = self.index.pods.get(key).ok_or_else(|| NotFound::among("pod", key, all))?;
        let mut answer =
            Explanation { kind: "Pod", name: key.to_string(), ..Explanation::default() };
        answer.summary = match &pod.stage {
            Stage::Finished => "It has finished, and needs no node.".into(),
            Stage::Bound(node) if pod.phase == Phase::Pending => {
                format!(
                    "It is bound to node {node}, so it waits for its kubelet and not for a node; see `kubectl describe pod`."
                )
            }
            Stage::Bound(node) => format!("It runs on node {node}."),
            _ if pod.deleted.is_some() => "It is being deleted, and needs no node.".into(),
            Stage::Waiting if pod.is_unbound_member() && pod.gangs().any(|gang| {
                self.index.gangs.size(gang) > 1 && self.index.members_of(gang).any(|(_, it)| it.wants_capacity())
            }) => self.pending(key, pod, &mut answer),
            Stage::Waiting => "No scheduler has found it unschedulable, and only such pods get nodes. Check \
                               spec.schedulingGates, and that the scheduler of spec.schedulerName runs."
                .into(),
            _ if pod.belongs_to_node() => {
                "It belongs to a DaemonSet and to one node, so a new node would not help; make room on its own.".into()
            }
            Stage::Nominated(node) if self.index.awaits_preemption(pod) => {
                format!("kube-scheduler is making room for it on node {node} by preemption, so it gets no new node.")
            }
            Stage::Unschedulable | Stage::Nominated(_) => self.pending(key, pod, &mut answer),
        };
        Ok(answer)
    }

    fn pending(self, key: &NamespacedName, pod: &PodRow, answer: &mut Explanation) -> String {
        let snapshot = self.index.snapshot(self.policy, Purpose::Provisioning, self.now);
        let outcome = plan_for_pod(&snapshot, key);
        let is_backing_off = matches!(outcome, PodOutcome::Refused(UnsupportedPod::BackingOff(_)));
        if let Some((_, record)) = self.index.stuck_record(key, pod).filter(|_| !is_backing_off) {
            answer.notes.push(format!("So far, {}.", record.explanation()));
        }
        match outcome {
            PodOutcome::Refused(why) if is_backing_off => format!("It gets no node for now, as {why}."),
            PodOutcome::Refused(UnsupportedPod::Gang(why)) => format!("It gets no node for now, as {why}."),
            PodOutcome::Refused(refusal) => format!("No node would help it: {refusal}."),
            PodOutcome::Unplaced(funnels) if funnels.is_empty() => {
                "No node can be launched: there is no NodePool. Create one, for example with `karpenter-capi init`."
                    .into()
            }
            PodOutcome::Unplaced(mut funnels) => {
                add_fixes(self.index, &snapshot, key, &mut funnels);
                answer.node_pools = funnels;
                "No NodePool can launch a node for it.".into()
            }
            PodOutcome::Placed(plan, PlacedOn::New(at)) => {
                let claim = &plan.claims[at];
                let waited = self.seconds_since(pod.created);
                if self.index.inventory.origin == ReadFrom::Server && waited > PLANNED_WITHIN_SECONDS {
                    answer.notes.push(format!(
                        "The pod is {} old and has no NodeClaim. If none comes, `karpenter-capi doctor` shows whether a controller runs.",
                        age(waited)
                    ));
                }
                let PlannedClaim { offering, pool, .. } = claim;
                let price = claim.price.per_hour();
                format!("The next round launches {offering} for it, in NodePool {pool}, at {price:.3} per hour.")
            }
            PodOutcome::Placed(_, PlacedOn::Existing(at)) => self.awaits_node(&snapshot, at, pod, answer),
        }
    }

    fn awaits_node(
        self,
        snapshot: &Snapshot,
        at: usize,
        pod: &PodRow,
        answer: &mut Explanation,
    ) -> String {
        let view = &snapshot.nodes[at];
        match view.claim.as_ref().and_then(|claim| self.index.claims.get(claim)) {
            Some(claim) if Progress::of(claim) != Progress::Running => {
                answer.launch = Some(self.launch(claim));
                format!(
                    "It waits for NodeClaim {}, which is {}.",
                    claim.metadata.name,
                    Progress::of(claim).as_str()
                )
            }
            _ => {
                if let Some(message) = pod.scheduler_message.as_deref().filter(|it| !it.is_empty())
                {
                    answer.notes.push(format!("kube-scheduler last said: {message}"));
                }
                format!(
                    "Node {} has room for it, so it gets no new one unless kube-scheduler leaves it \
                     pending for {}s more.",
                    view.name(),
                    SCHEDULER_PATIENCE.as_secs()
                )
            }
        }
    }
}
