//! Writing a plan into the pods' `nominatedNodeName`, and taking back what has led nowhere.

use std::{sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::kind::Kind,
    model::names::{NamespacedName, NodeName, Uid},
    state::{
        pod::{PodRow, Stage},
        snapshot::{NodeView, Snapshot},
    },
};
use karpenter_capi_planner::plan::{PlacedOn, Plan};
use serde_json::json;

use super::{Steering, daemon_room};
use crate::{
    flow::{Flow, request},
    protocol::{Action, ApiError, Call, Outcome},
    view::{Change, View},
};

/// A nomination that has led nowhere by then is taken back.
const NOMINATION_LIFETIME: Duration = Duration::from_secs(60);
/// It stays for up to this much longer while kube-scheduler keeps binding other nominated pods. With
/// thousands of pending pods, a pod's turn can take minutes, and any other pod would take its room.
const MAX_EXTENSION: Duration = Duration::from_mins(4);

pub(super) struct Nomination {
    uid: Uid,
    /// `None` takes the nomination back.
    pub(super) node: Option<NodeName>,
    /// The node that we nominated before. Any other that the pod has is a scheduler's choice.
    earlier: Option<NodeName>,
    expires_at: Duration,
}

impl Nomination {
    /// The pod's nominated node, if it was we who nominated it.
    fn own<'a>(&self, pod: &'a PodRow) -> Option<&'a NodeName> {
        nominated_node(pod)
            .filter(|it| [&self.node, &self.earlier].into_iter().flatten().any(|own| own == *it))
    }
}

pub(super) fn nominated_node(pod: &PodRow) -> Option<&NodeName> {
    if let Stage::Nominated(node) = &pod.stage { Some(node) } else { None }
}

fn nominating(view: &View, key: &NamespacedName, node: Option<&NodeName>) -> Option<Call> {
    // With the version, a nomination that a scheduler makes meanwhile is never overwritten.
    let version = view.watches.version_of(Kind::Pod, key)?;
    let patch = json!({
        "metadata": {"resourceVersion": version},
        "status": {"nominatedNodeName": node},
    });
    Some(Call { source: Kind::Pod.into(), key: key.clone(), action: Action::PatchStatus(patch) })
}

/// Pending pods that can take each other's place, and the held nodes that are planned for them.
#[derive(Default)]
struct Interchangeable<'a> {
    pods: Vec<(&'a NamespacedName, &'a PodRow)>,
    nodes: Vec<&'a NodeName>,
}

impl Steering {
    pub fn on_change(&mut self, view: &View, change: Change) {
        if view.is_deciding()
            && change.new_pod().is_some_and(|pod| daemon_room::node_to_keep(view, pod).is_some())
        {
            self.writes.push(change.key.clone());
        }
        if !change.is_of(Kind::Pod) || !self.nominations.contains_key(change.key) {
            return;
        }
        let Some(new) = change.new_pod().filter(|pod| pod.wants_capacity()) else {
            self.nominations.remove(change.key);
            if change.new_pod().is_some_and(|pod| pod.node().is_some()) {
                self.last_binding = Some(view.now.uptime);
            }
            return;
        };
        let was_nominated = view.index.pods.get(change.key).and_then(nominated_node).is_some();
        if was_nominated && nominated_node(new).is_none() {
            self.nominations.remove(change.key);
            self.needs_plan = true;
        }
    }

    pub(super) fn nominate_planned(&mut self, view: &View, snapshot: &Snapshot, plan: &Plan) {
        let mut groups = indexmap::IndexMap::<_, Interchangeable>::new();
        for (at, target) in &plan.placements {
            let pod = &snapshot.pods[*at];
            let Some(row) = view.index.pods.get(&pod.name) else { continue };
            if !row.wants_capacity() || !row.follows_nomination {
                continue;
            }
            // A pod with volumes is like no other.
            let own_volumes = pod.volumes.as_ref().map(|_| at);
            let likeness = (Arc::as_ptr(&pod.shape), Arc::as_ptr(&pod.identity), own_volumes);
            let group = groups.entry(likeness).or_default();
            if self.promised_node(view, &pod.name, row).is_none() {
                group.pods.push((&pod.name, row));
            }
            if let PlacedOn::Existing(node) = *target
                && let NodeView { claim: Some(claim), node: Some(node), .. } = &snapshot.nodes[node]
                && self.held.contains_key(claim)
            {
                group.nodes.push(node);
            }
        }
        for group in groups.into_values() {
            self.nominate(group, view.now.uptime + NOMINATION_LIFETIME);
        }
    }

    /// A pod keeps its nomination if the plan has any pod like it on that node, which saves a write.
    fn nominate(
        &mut self,
        Interchangeable { pods, mut nodes }: Interchangeable,
        expires_at: Duration,
    ) {
        let mut unsettled = Vec::new();
        for (key, pod) in pods {
            let nominated = self.nominations.get(key).and_then(|it| it.node.as_ref());
            if let Some(at) = nodes.iter().position(|node| nominated == Some(*node)) {
                nodes.swap_remove(at);
            } else {
                unsettled.push((key, pod));
            }
        }
        unsettled.sort_by_key(|(key, _)| !self.nominations.contains_key(*key));
        for (key, pod) in unsettled {
            let node = nodes.pop().cloned();
            if node.is_some() || self.nominations.get(key).is_some_and(|it| it.node.is_some()) {
                let earlier = self.nominations.get(key).and_then(|it| it.own(pod)).cloned();
                let nomination = Nomination { uid: pod.uid.clone(), node, earlier, expires_at };
                self.nominations.insert(key.clone(), nomination);
                self.writes.push(key.clone());
            }
        }
    }

    pub(super) fn withdraw_expired_nominations(&mut self, uptime: Duration) {
        let is_scheduler_behind =
            self.last_binding.is_some_and(|last| uptime < last + NOMINATION_LIFETIME);
        self.nominations.retain(|key, nomination| {
            if uptime < nomination.expires_at {
                return true;
            }
            if nomination.node.is_none() {
                return false;
            }
            if is_scheduler_behind && uptime < nomination.expires_at + MAX_EXTENSION {
                return true;
            }
            nomination.earlier = nomination.node.take();
            nomination.expires_at = uptime + NOMINATION_LIFETIME;
            self.writes.push(key.clone());
            true
        });
    }

    pub fn reconcile_nomination(&mut self, view: &View, key: &NamespacedName) -> Flow {
        if self.writes.is_turn_of(key)
            && let Some(call) = self.nomination_patch(view, key)
        {
            return request(call);
        }
        self.writes.skip(key);
        Ok(())
    }

    fn nomination_patch(&self, view: &View, key: &NamespacedName) -> Option<Call> {
        let pod = view.index.pods.get(key)?;
        if let Some(node) = daemon_room::node_to_keep(view, pod) {
            return nominating(view, key, Some(node));
        }
        let nomination @ Nomination { uid, node, .. } = self.nominations.get(key)?;
        if pod.uid != *uid
            || !pod.wants_capacity()
            || nominated_node(pod) == node.as_ref()
            || nominated_node(pod) != nomination.own(pod)
            || view.index.awaits_preemption(pod)
        {
            return None;
        }
        nominating(view, key, node.as_ref())
    }

    pub fn on_nomination_reply(&mut self, key: &NamespacedName, outcome: &Outcome) {
        self.writes.on_reply(key, outcome);
        if let Err(ApiError { code: Some(409), .. }) = outcome
            && self.nominations.remove(key).is_some()
        {
            self.needs_plan = true;
        }
    }
}
