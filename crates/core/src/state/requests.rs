//! The pods that a ProvisioningRequest stands for.

use super::{
    fact::{Daemon, Request},
    gangs::GangName,
    index::Index,
    pod::{Phase, PodRow},
};
use crate::{api::kind::Kind, model::names::NamespacedName};

/// This limit keeps a typing error from taking the controller's memory.
const MAX_PODS: usize = 100_000;

/// Whether a consumer has been given its room.
pub(super) fn has_started(pod: &PodRow) -> bool {
    pod.is_placed() || pod.phase == Phase::Succeeded
}

impl Index {
    /// The requests that wait for room, or that have it booked.
    pub fn open_requests(&self) -> impl Iterator<Item = (&NamespacedName, &Request)> {
        self.gangs.requests.iter().filter(|(_, request)| {
            request.spec.is_ours() && !request.status.has_ended() && !request.metadata.is_deleting()
        })
    }

    /// Whether any pod or request waits for room.
    pub fn has_demand(&self) -> bool {
        !self.pending.is_empty() || self.open_requests().next().is_some()
    }

    pub fn started_consumers(&self, request: &NamespacedName) -> usize {
        self.members_of(&GangName::of_request(request)).filter(|(_, pod)| has_started(pod)).count()
    }

    /// The pod of each of the request's sets, and how many of it do not exist yet.
    pub fn missing_pods(
        &self,
        Request { metadata, spec, .. }: &Request,
    ) -> Result<Vec<(&Daemon, usize)>, String> {
        if !(1..=MAX_PODS).contains(&spec.pod_count()) {
            return Err(format!(
                "spec.podSets asks for {} pods; ask for 1 to {MAX_PODS}",
                spec.pod_count()
            ));
        }
        let mut sets = Vec::new();
        for set in &spec.pod_sets {
            let key = NamespacedName::new(&metadata.namespace, &set.pod_template_ref.name);
            let Some(model) = self.pod_models.get(&(Kind::PodTemplate, key.clone())) else {
                return Err(format!("PodTemplate {key} of spec.podSets does not exist; create it"));
            };
            sets.push((&model.as_written, set.count as usize));
        }
        let consumers = self.members_of(&GangName::of_request(&metadata.namespaced_name()));
        for (_, pod) in consumers.filter(|(_, pod)| has_started(pod) || pod.is_unbound_member()) {
            // A pod does not name its set, so it takes a place in the one that is most like it.
            let open = sets.iter_mut().filter(|(_, count)| *count > 0);
            let set = open.min_by_key(|(model, _)| model.shape.requests != pod.shape.requests);
            if let Some((_, count)) = set {
                *count -= 1;
            }
        }
        Ok(sets)
    }
}
