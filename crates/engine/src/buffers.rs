//! CapacityBuffers: reading what their pods are like, and reporting whether the room is there.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        buffer::BufferStatus,
        condition::{ConditionUpdate, PROVISIONING, READY_FOR_PROVISIONING},
        kind::{Kind, Source},
    },
    capi::NotReady,
    model::names::NamespacedName,
    state::{
        buffer::buffer_of,
        fact::{Buffer, Row},
        snapshot::{Role, Snapshot},
    },
};
use karpenter_capi_planner::plan::{Plan, Target};

use super::{
    Engine, Step, make,
    protocol::{Action, ApiError, Call, ReconcileKey, Reply},
};

/// Watching every workload for the sake of a few would cost far more.
const MODEL_POLL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Memo {
    /// The buffer's generation and the uptime when its model was last asked for.
    asked: Option<(i64, Duration)>,
    failure: Option<ApiError>,
    /// By the latest round.
    room: Option<ConditionUpdate>,
}

fn look_up(buffer: &Buffer) -> Option<Call> {
    let (kind, name) = buffer.spec.model().ok()?;
    Some(Call {
        source: Source::PodModel(kind),
        key: NamespacedName::new(&buffer.metadata.namespace, name),
        action: Action::Get,
    })
}

impl Engine {
    /// For an engine that only looks, and so attends to no subject.
    pub(super) fn look_up_new_buffers(&mut self) {
        let new = self.index.buffers.iter().filter(|(key, _)| !self.buffers.contains_key(key));
        for (key, call) in new
            .filter_map(|(key, buffer)| Some((key.clone(), look_up(buffer)?)))
            .collect::<Vec<_>>()
        {
            self.buffers.insert(key.clone(), Memo::default());
            self.send(&ReconcileKey::Buffer(key), call);
        }
    }

    pub(super) fn has_heard_of_buffers(&self) -> bool {
        self.buffers.values().all(|memo| memo.asked.is_some())
    }

    /// Fails while a buffer's pods are not known yet, as its nodes would look empty.
    pub(super) fn sees_buffers(&self) -> Result<(), NotReady> {
        let listed =
            self.feeds.0.get(&Kind::CapacityBuffer.into()).filter(|feed| feed.has_listed());
        listed.map_or(Ok(()), |_| self.feeds.current(&Kind::CapacityBuffer.into()))?;
        let is_known = |(key, buffer): (&NamespacedName, &Buffer)| {
            let is_answered = |memo: &Memo| {
                memo.asked.is_some() && memo.failure.as_ref().is_none_or(|it| it.code == Some(403))
            };
            buffer.spec.model().is_err()
                || self.index.resolve_buffer(buffer).is_ok()
                || self.buffers.get(key).is_some_and(is_answered)
        };
        self.index
            .buffers
            .iter()
            .all(is_known)
            .then_some(())
            .ok_or_else(|| NotReady::new("Syncing", "a CapacityBuffer has not been read yet"))
    }

    pub(super) fn attend_buffer(&mut self, key: &NamespacedName) -> Step {
        let Some(buffer) = self.index.buffers.get(key).cloned() else {
            self.buffers.remove(key);
            let used: BTreeSet<_> =
                self.index.buffers.values().filter_map(look_up).map(|call| call.key).collect();
            self.index.pod_models.retain(|(_, model), _| used.contains(model));
            return Ok(());
        };
        let memo = self.buffers.entry(key.clone()).or_default();
        if let Some(look_up) = look_up(&buffer) {
            let current =
                memo.asked.filter(|(generation, _)| *generation == buffer.metadata.generation);
            match current.map(|(_, at)| at + MODEL_POLL).filter(|due| self.now.uptime < *due) {
                Some(due) => self.agenda.wake(&ReconcileKey::Buffer(key.clone()), due),
                None => return Err(look_up.into()),
            }
        }
        make(Call::status(
            Kind::CapacityBuffer,
            &buffer.metadata,
            &buffer.status,
            &self.buffer_status(key, &buffer),
        ))
    }

    fn buffer_status(&self, key: &NamespacedName, buffer: &Buffer) -> BufferStatus {
        let memo = self.buffers.get(key);
        let resolved = self.index.resolve_buffer(buffer).map_err(|not_ready| {
            match memo.and_then(|it| it.failure.as_ref()) {
                Some(failure) => NotReady::new(
                    "ResolutionFailed",
                    format!("what it refers to cannot be read: {}", failure.message),
                ),
                None => not_ready,
            }
        });
        let template = resolved.as_ref().ok().zip(buffer.spec.pod_template_ref.clone());
        let mut status = BufferStatus {
            replicas: resolved.as_ref().ok().map(|(_, count)| *count),
            pod_template_generation: template.as_ref().map(|((model, _), _)| model.generation),
            pod_template_ref: template.map(|(_, reference)| reference),
            provisioning_strategy: Some(buffer.spec.provisioning_strategy.clone()),
            conditions: buffer.status.conditions.clone(),
        };
        let (ready, room) = match resolved {
            Ok((_, 0)) => (
                ConditionUpdate::holds("Resolved"),
                Some(ConditionUpdate::fails("BufferEmpty", "it asks for no pods")),
            ),
            Ok(_) => (ConditionUpdate::holds("Resolved"), memo.and_then(|memo| memo.room.clone())),
            Err(not_ready) => (
                not_ready.verdict(),
                Some(ConditionUpdate::fails("NotReadyForProvisioning", not_ready)),
            ),
        };
        let mut set = |type_, verdict| {
            status.conditions.set(type_, verdict, buffer.metadata.generation, self.now.wall)
        };
        set(READY_FOR_PROVISIONING, ready);
        room.into_iter().for_each(|room| set(PROVISIONING, room));
        status
    }

    pub(super) fn buffer_heard(
        &mut self,
        key: &NamespacedName,
        call: &Call,
        outcome: &Result<Reply, ApiError>,
    ) {
        let (Source::PodModel(kind), Some(buffer)) = (&call.source, self.index.buffers.get(key))
        else {
            return;
        };
        let (memo, model) =
            (self.buffers.entry(key.clone()).or_default(), (*kind, call.key.clone()));
        let is_wanted = buffer.spec.model() == Ok((*kind, call.key.name()));
        (memo.asked, memo.failure) =
            (is_wanted.then_some((buffer.metadata.generation, self.now.uptime)), None);
        let new = match outcome {
            Ok(Reply::Object(fact)) if let Row::PodModel(_, new) = &fact.row => Some(new.clone()),
            Err(failure) if failure.code != Some(404) => {
                return memo.failure = Some(failure.clone());
            }
            _ => None,
        };
        if self.index.pod_models.remove(&model) != new {
            self.stir();
        }
        self.index.pod_models.extend(new.map(|new| (model, new)));
    }

    /// Returns whether every buffer's room is there.
    pub(super) fn note_buffer_room(&mut self, snapshot: &Snapshot, plan: &Plan) -> bool {
        let is_there = |target: &Target| matches!(target, Target::Existing(node) if snapshot.nodes[*node].is_initialized);
        let coming = plan.placements.iter().filter(|(pod, target)| {
            snapshot.pods[*pod].role == Role::Placeholder && !is_there(target)
        });
        let coming = coming.map(|(pod, _)| (&snapshot.pods[*pod].name, None));
        let lacking = coming.chain(plan.unplaced.iter().map(|(pod, why)| (pod, Some(why))));
        let lacking: BTreeMap<_, _> =
            lacking.filter_map(|(pod, why)| Some((buffer_of(pod)?, why))).collect();
        for (key, memo) in &mut self.buffers {
            let room = Some(match lacking.get(key) {
                None => ConditionUpdate::holds("FitsExistingCapacity"),
                Some(None) => {
                    ConditionUpdate::fails("RequiresNewCapacity", "nodes are on their way")
                }
                Some(Some(why)) => ConditionUpdate::fails(
                    "RequiresNewCapacity",
                    format!("no node can be launched: {why}"),
                ),
            });
            if std::mem::replace(&mut memo.room, room.clone()) != room {
                self.agenda.mark(ReconcileKey::Buffer(key.clone()));
            }
        }
        lacking.is_empty()
    }
}
