//! CapacityBuffers: polling what their pods are like, and reporting whether the room is there.

use std::{collections::BTreeMap, time::Duration};

use karpenter_capi_core::{
    api::{
        buffer::BufferStatus,
        condition::{ConditionUpdate, PROVISIONING, READY_FOR_PROVISIONING},
        kind::Kind,
    },
    capi::NotReady,
    model::names::NamespacedName,
    state::{
        buffer::buffer_of,
        fact::Buffer,
        snapshot::{Role, Snapshot},
    },
};
use karpenter_capi_planner::plan::{PlacedOn, Plan};

use crate::{
    flow::{Flow, request, request_if},
    outbox::{Message, Outbox},
    protocol::{ApiError, Call, ReconcileKey},
    view::{View, buffer_reads::read_pod_model},
};

const POLL_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Buffers {
    /// Each buffer's condition `Provisioning`, by the latest plan.
    provisioning: BTreeMap<NamespacedName, Option<ConditionUpdate>>,
}

impl Buffers {
    /// Reads each buffer's pods once. This is for an engine that only looks, and reconciles nothing.
    pub fn read_new(&mut self, view: &View, out: &mut Outbox) {
        for (key, buffer) in &view.index.buffers {
            if !self.provisioning.contains_key(key)
                && let Some(call) = read_pod_model(buffer)
            {
                self.provisioning.insert(key.clone(), None);
                out.send(view, &ReconcileKey::Buffer(key.clone()), call);
            }
        }
    }

    pub fn have_been_read(&self, view: &View) -> bool {
        self.provisioning
            .keys()
            .all(|key| view.buffer_read(key).is_some_and(|it| it.answered.is_some()))
    }

    pub fn reconcile(&mut self, view: &View, out: &mut Outbox, key: &NamespacedName) -> Flow {
        let Some(buffer) = view.index.buffers.get(key) else {
            self.provisioning.remove(key);
            out.post(Message::BufferGone(key.clone()));
            return Ok(());
        };
        let provisioning = self.provisioning.entry(key.clone()).or_default();
        let read = view.buffer_read(key);
        if let Some(call) = read_pod_model(buffer) {
            let Some((generation, answered_at)) = read.and_then(|read| read.answered) else {
                return request(call);
            };
            let due = answered_at + POLL_INTERVAL;
            if generation != buffer.metadata.generation || due <= view.now.uptime {
                return request(call);
            }
            out.queue.requeue_at(&ReconcileKey::Buffer(key.clone()), due);
        }
        let error = read.and_then(|read| read.error.as_ref());
        let status = status_of(view, buffer, error, provisioning.clone());
        request_if(Call::status(Kind::CapacityBuffer, &buffer.metadata, &buffer.status, &status))
    }

    /// Returns whether every buffer's room is there.
    pub(super) fn on_plan(&mut self, out: &mut Outbox, snapshot: &Snapshot, plan: &Plan) -> bool {
        let mut lacking = BTreeMap::new();
        for (pod, target) in &plan.placements {
            let pod = &snapshot.pods[*pod];
            let has_room =
                matches!(*target, PlacedOn::Existing(at) if snapshot.nodes[at].is_initialized);
            if pod.role == Role::Placeholder
                && !has_room
                && let Some(buffer) = buffer_of(&pod.name)
            {
                lacking.insert(buffer, None);
            }
        }
        for (pod, why) in &plan.unplaced {
            if let Some(buffer) = buffer_of(pod) {
                lacking.insert(buffer, Some(why));
            }
        }
        for (key, provisioning) in &mut self.provisioning {
            let new = Some(match lacking.get(key) {
                None => ConditionUpdate::holds("FitsExistingCapacity"),
                Some(None) => {
                    ConditionUpdate::fails("RequiresNewCapacity", "nodes are on their way")
                }
                Some(Some(why)) => ConditionUpdate::fails(
                    "RequiresNewCapacity",
                    format!("no node can be launched: {why}"),
                ),
            });
            if *provisioning != new {
                *provisioning = new;
                out.queue.enqueue(ReconcileKey::Buffer(key.clone()));
            }
        }
        lacking.is_empty()
    }
}

fn status_of(
    view: &View,
    buffer: &Buffer,
    read_error: Option<&ApiError>,
    mut provisioning: Option<ConditionUpdate>,
) -> BufferStatus {
    let mut status = BufferStatus {
        replicas: None,
        pod_template_generation: None,
        pod_template_ref: None,
        provisioning_strategy: Some(buffer.spec.provisioning_strategy.clone()),
        conditions: buffer.status.conditions.clone(),
    };
    let ready = match view.index.resolve_buffer(buffer) {
        Ok((model, replicas)) => {
            status.replicas = Some(replicas);
            if let Some(reference) = &buffer.spec.pod_template_ref {
                status.pod_template_generation = Some(model.generation);
                status.pod_template_ref = Some(reference.clone());
            }
            if replicas == 0 {
                provisioning = Some(ConditionUpdate::fails("BufferEmpty", "it asks for no pods"));
            }
            ConditionUpdate::holds("Resolved")
        }
        Err(mut not_ready) => {
            if let Some(error) = read_error {
                let message = format!("what it refers to cannot be read: {}", error.message);
                not_ready = NotReady::new("ResolutionFailed", message);
            }
            provisioning = Some(ConditionUpdate::fails("NotReadyForProvisioning", &not_ready));
            not_ready.to_condition()
        }
    };
    let generation = buffer.metadata.generation;
    status.conditions.set(READY_FOR_PROVISIONING, ready, generation, view.now.wall);
    if let Some(provisioning) = provisioning {
        status.conditions.set(PROVISIONING, provisioning, generation, view.now.wall);
    }
    status
}
