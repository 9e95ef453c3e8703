//! The PodTemplates and workloads that CapacityBuffers refer to. They are polled, since watching
//! every workload for the sake of a few would cost far more.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::{
    api::kind::{Kind, Source},
    capi::NotReady,
    model::names::NamespacedName,
    state::fact::{Buffer, Row},
};

use crate::{
    protocol::{Action, ApiError, Call, Outcome, Reply},
    view::View,
};

/// The latest read of what one buffer refers to.
#[derive(Default)]
pub struct BufferRead {
    /// The buffer's generation and the uptime, if the read was for what the buffer refers to now.
    pub answered: Option<(i64, Duration)>,
    pub error: Option<ApiError>,
}

/// The call that reads what the buffer refers to.
pub fn read_pod_model(buffer: &Buffer) -> Option<Call> {
    let (kind, name) = buffer.spec.model().ok()?;
    let key = NamespacedName::new(&buffer.metadata.namespace, name);
    Some(Call { source: Source::PodModel(kind), key, action: Action::Get })
}

impl View {
    pub fn buffer_read(&self, buffer: &NamespacedName) -> Option<&BufferRead> {
        self.buffer_reads.get(buffer)
    }

    /// Fails while a buffer's pods are not known yet, as its nodes would look empty.
    pub(super) fn sees_buffers(&self) -> Result<(), NotReady> {
        if self.watches.has_listed(&Kind::CapacityBuffer.into()) {
            self.sees(Kind::CapacityBuffer)?;
        }
        let is_final = |read: &BufferRead| {
            read.answered.is_some() && read.error.as_ref().is_none_or(|it| it.code == Some(403))
        };
        for (key, buffer) in &self.index.buffers {
            let is_known = buffer.spec.model().is_err()
                || self.index.resolve_buffer(buffer).is_ok()
                || self.buffer_read(key).is_some_and(is_final);
            if !is_known {
                return Err(NotReady::new("Syncing", "a CapacityBuffer has not been read yet"));
            }
        }
        Ok(())
    }

    /// Returns whether the buffer's pods have changed.
    pub fn on_buffer_reply(
        &mut self,
        key: &NamespacedName,
        call: &Call,
        outcome: &Outcome,
    ) -> bool {
        let Source::PodModel(kind) = call.source else { return false };
        let Some(buffer) = self.index.buffers.get(key) else { return false };
        let read = self.buffer_reads.entry(key.clone()).or_default();
        *read = BufferRead::default();
        if buffer.spec.model() == Ok((kind, call.key.name())) {
            read.answered = Some((buffer.metadata.generation, self.now.uptime));
        }
        let model = (kind, call.key.clone());
        let old = match outcome {
            Ok(Reply::Object(fact)) if let Row::PodModel(_, new) = &fact.row => {
                self.index.pod_models.insert(model.clone(), new.clone())
            }
            Err(error) if error.code != Some(404) => {
                read.error = Some(error.clone());
                return false;
            }
            _ => self.index.pod_models.remove(&model),
        };
        old.as_ref() != self.index.pod_models.get(&model)
    }

    pub fn forget_buffer(&mut self, key: &NamespacedName) {
        self.buffer_reads.remove(key);
        let reads = self.index.buffers.values().filter_map(read_pod_model);
        let in_use: BTreeSet<_> = reads.map(|call| call.key).collect();
        let watches = &self.watches;
        self.index.pod_models.retain(|(kind, model), _| {
            in_use.contains(model) || *kind == Kind::PodTemplate && watches.has(&(*kind).into())
        });
    }
}
