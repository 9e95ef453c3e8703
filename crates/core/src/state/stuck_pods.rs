//! Pods that did not run on the nodes that were made for them. Whatever the cause, such a pod gets
//! three nodes, and then one after each back-off.
//!
//! A claim records how many misses its pods had when it was planned. So a miss is counted once
//! however often it is seen, and the many nodes of one batch count as one.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{
    fact::{Claim, NodeRow},
    index::Index,
    launch_limits::edition_of,
    learned::find_or_add,
    observations::is_foreign,
    pod::PodRow,
};
use crate::{
    api::{
        condition::stored_time,
        learned::{Learned, MissKind, StoredBackoff, StuckPods},
    },
    model::{
        Text, brief_list, counted, keys,
        names::{ClassName, NamespacedName, digest},
        pod::ShapeKey,
        quantity::Resources,
    },
};

pub const MAX_MISSES: u32 = 3;
pub const FIRST_BACKOFF: Duration = Duration::from_mins(15);
const MAX_BACKOFF: Duration = Duration::from_hours(6);
/// These limits keep the NodeClass small.
const MAX_RECORDS: usize = 500;
const MAX_MESSAGE_BYTES: usize = 500;

/// A node that was planned for a pod, and did not get it.
pub struct Miss {
    pub pod: NamespacedName,
    /// Which node in a row this was for the pod, from 1.
    pub number: u32,
    /// The NodeClass of the node, if that was made for the pod.
    pub class: Option<ClassName>,
    pub pool: Text,
    pub kind: MissKind,
    /// How the node differs from what was planned.
    pub difference: String,
}

/// What pods have in common that would fare alike on any node.
fn workload_of(name: &NamespacedName, pod: &PodRow) -> Text {
    let owner = if pod.owner.is_empty() { name.name() } else { &pod.owner };
    let shape = ShapeKey::of(&pod.identity, &pod.shape).0;
    let parts = format!("{owner} {shape} {}", pod.volume_claims.join(" "));
    format!("{:016x}", digest(parts.as_bytes())).into()
}

fn earlier_misses(claim: &Claim) -> u32 {
    claim
        .metadata
        .annotations
        .value(keys::EARLIER_MISSES)
        .and_then(|it| it.parse().ok())
        .unwrap_or(0)
}

impl StuckPods {
    /// A pod that came after the last miss gets a node of its own. So deleting a pod ends its wait,
    /// unless it is the node that makes each pod give way to a new one.
    pub fn covers(&self, pod: &PodRow) -> bool {
        self.cause == MissKind::Rejected || pod.created <= self.backoff.since.0
    }

    /// Whether only a node that kube-scheduler has not tried yet could help the pod.
    pub fn needs_untried_node(&self, pod: &PodRow) -> bool {
        self.cause == MissKind::Refused && self.covers(pod)
    }

    /// What happened, in our words and in kube-scheduler's.
    pub fn explanation(&self) -> String {
        let mut text = if self.cause == MissKind::NotBound {
            "a node had room for it, but it could not be bound".into()
        } else {
            let nodes = counted(self.misses as usize, "node");
            format!("it did not run on the last {nodes} planned for it: {}", self.backoff.message)
        };
        if !self.scheduler_message.is_empty() {
            text += &format!(". kube-scheduler said: {}", self.scheduler_message);
        }
        text
    }

    fn quote_scheduler(&mut self, pod: &PodRow) {
        if let Some(message) = pod.scheduler_message.as_deref().filter(|it| !it.is_empty()) {
            // What follows is about preemption, and doubles the length.
            let words = message.split(" preemption: ").next().unwrap_or_default();
            let words = &words[..words.floor_char_boundary(MAX_MESSAGE_BYTES)];
            self.scheduler_message = words.trim_end_matches(['.', ',']).into();
        }
    }
}

impl Index {
    fn all_stuck_pods(&self) -> impl Iterator<Item = (&ClassName, &StuckPods)> {
        self.classes.keys().flat_map(|class| {
            let records = self.learned(class).into_iter().flat_map(|learned| &learned.stuck_pods);
            records.map(move |record| (class, record))
        })
    }

    /// The record of the pod's workload, and the NodeClass that keeps it.
    pub fn stuck_record(
        &self,
        name: &NamespacedName,
        pod: &PodRow,
    ) -> Option<(&ClassName, &StuckPods)> {
        if !pod.wants_capacity() || self.all_stuck_pods().next().is_none() {
            return None;
        }
        let workload = workload_of(name, pod);
        self.all_stuck_pods().find(|(_, record)| record.workload == workload)
    }

    /// A digest that changes with whatever the operator may change to mend the pool's nodes.
    fn launch_edition(&self, pool: &str) -> Text {
        let template = self.pools.get(pool).map(|pool| &pool.spec.template);
        let mut blueprints = Vec::new();
        if let Some(name) = template.map(|it| &it.spec.node_class_ref.name)
            && let Some(class) = self.offers.classes.get(name)
        {
            blueprints.extend(class.blueprints.iter().map(|it| self.edition(name, it)));
        }
        edition_of(&serde_json::json!([template, blueprints]))
    }

    /// Why the pod gets no node for now, if it is backing off.
    pub fn why_backing_off(
        &self,
        record: &StuckPods,
        pod: &PodRow,
        now: Timestamp,
    ) -> Option<String> {
        let is_backing_off = record.misses >= MAX_MISSES
            && record.covers(pod)
            && record.backoff.is_active(now)
            && record.edition == self.launch_edition(&record.node_pool);
        is_backing_off.then(|| {
            format!(
                "{}. The next node comes at {}, or when the pod, NodePool {} or its templates change",
                record.explanation(),
                record.backoff.until.0,
                record.node_pool
            )
        })
    }

    /// What a NodeClass has learned after this miss, or `None` if nothing is new.
    pub fn after_miss(&self, miss: &Miss, now: Timestamp) -> Option<(ClassName, Learned)> {
        let name = &miss.pod;
        let pod = self.pods.get(name)?;
        let known = self.stuck_record(name, pod);
        let class =
            known.map(|(class, _)| class).or(miss.class.as_ref()).or(self.classes.keys().next())?;
        let workload = workload_of(name, pod);
        let mut record = known.map(|(_, record)| record.clone()).unwrap_or_else(|| StuckPods {
            workload: workload.clone(),
            pod: name.to_string().into(),
            misses: 0,
            cause: miss.kind,
            node_pool: Text::default(),
            scheduler_message: String::new(),
            edition: Text::default(),
            backoff: StoredBackoff::new(now),
        });
        let is_newly_refused = matches!(miss.kind, MissKind::Refused | MissKind::NotBound)
            && !(record.cause == miss.kind && record.covers(pod));
        if miss.number > record.misses || is_newly_refused {
            record.misses = record.misses.max(miss.number);
            // The nodes that kube-scheduler has passed over stay of no use.
            if (record.cause, miss.kind) != (MissKind::Refused, MissKind::Unfit) {
                record.cause = miss.kind;
            }
            record.node_pool = miss.pool.clone();
            record.edition = self.launch_edition(&miss.pool);
            record.pod = name.to_string().into();
            record.backoff.since = stored_time(now);
            record.backoff.message.clone_from(&miss.difference);
            if record.misses >= MAX_MISSES {
                record.backoff.until = stored_time(now);
                record.backoff.record_failure(FIRST_BACKOFF, MAX_BACKOFF, &miss.difference, now);
            }
        }
        if *name.to_string() == *record.pod {
            record.quote_scheduler(pod);
        }
        if known.is_some_and(|(_, known)| *known == record) {
            return None;
        }
        let mut learned = self.learned(class)?.clone();
        let records = &mut learned.stuck_pods;
        *find_or_add(records, |it| it.workload == workload, || record.clone()) = record.clone();
        if records.len() > MAX_RECORDS {
            records.sort_by_key(|it| std::cmp::Reverse(it.misses));
            records.pop();
        }
        Some((class.clone(), learned))
    }

    /// Drops the records whose pods are no longer pending.
    pub fn forget_unstuck_pods(&self, learned: &mut Learned) {
        if learned.stuck_pods.is_empty() {
            return;
        }
        let mut oldest = BTreeMap::<Text, &PodRow>::new();
        for (name, pod) in self.pending.iter().filter_map(|name| self.pods.get_key_value(name)) {
            let entry = oldest.entry(workload_of(name, pod)).or_insert(pod);
            if pod.created < entry.created {
                *entry = pod;
            }
        }
        learned.stuck_pods.retain(|it| oldest.get(&it.workload).is_some_and(|pod| it.covers(pod)));
    }

    /// `claim` is the node's, if the node was made for the pod.
    pub fn miss(
        &self,
        name: &NamespacedName,
        pod: &PodRow,
        claim: Option<&Claim>,
        node: &NodeRow,
        kind: MissKind,
    ) -> Miss {
        let number = claim.map_or(0, earlier_misses).saturating_add(1);
        Miss {
            pod: name.clone(),
            // Where a pod cannot be bound, another node would not help.
            number: if kind == MissKind::NotBound { number.max(MAX_MISSES) } else { number },
            pool: node.metadata.labels.get(keys::NODE_POOL).cloned().unwrap_or_default(),
            class: claim.map(|claim| claim.spec.node_class_ref.name.clone()),
            kind,
            difference: self.difference(claim, node, pod),
        }
    }

    /// Whether kube-scheduler has chosen the pod's node, and waits for a volume to be made there.
    pub fn is_provisioning_volume(&self, name: &NamespacedName, pod: &PodRow) -> bool {
        let claims =
            pod.volume_claims.iter().map(|claim| NamespacedName::new(name.namespace(), claim));
        let mut claims = claims.filter_map(|key| self.storage.claims.get(&key));
        claims.any(|claim| claim.volume.is_none() && claim.selected_node.is_some())
    }

    /// How a node differs from what was planned, as far as that matters to the pod.
    fn difference(&self, claim: Option<&Claim>, node: &NodeRow, pod: &PodRow) -> String {
        let shape = &pod.shape;
        let usage = self.node_usage(&node.metadata.name);
        let mut found = Vec::new();
        if node.is_cordoned {
            found.push("is cordoned".into());
        }
        let planned = claim.map_or(&[][..], |claim| &claim.spec.taints);
        for taint in node.taints.iter().filter(|it| it.blocks_scheduling(&shape.tolerations)) {
            if is_foreign(taint, planned) || !taint.is_transient() && taint.reports_node_state() {
                found.push(format!("has the taint {taint}"));
            }
        }
        let alternatives = shape.alternatives();
        if !alternatives.iter().any(|term| term.admit(&node.metadata.labels)) {
            let requirements = alternatives.iter().flat_map(|term| term.iter());
            let unmet =
                requirements.filter(|(key, it)| !it.admits(node.metadata.labels.value(key)));
            found.push(format!("lacks {}", brief_list(unmet.map(|(key, it)| it.describe(key)))));
        }
        let mut free = node.allocatable.clone();
        free.deduct(&usage.used);
        if let Some(resource) = shape.requests.exceeding(&free) {
            let amount = |resources: &Resources| resources.amount(resource);
            found.push(format!(
                "has {} {resource} free for the pod's {} (allocatable {}, static pods {}, DaemonSets {})",
                amount(&free),
                amount(&shape.requests),
                amount(&node.allocatable),
                amount(&usage.used_by_static_pods),
                amount(&usage.used_by_daemons)
            ));
        }
        if found.is_empty() && !shape.resource_claims.is_empty() {
            found.push("has no free devices that meet the pod's resource claims".into());
        }
        if found.is_empty() {
            found.push("shows no difference from what was planned".into());
        }
        format!("node {} {}", node.metadata.name, found.join(", and "))
    }
}
