//! Finds the NodeClaim, Node, Machine and infrastructure machine that belong together.

use std::{
    cmp::Reverse,
    sync::{Arc, LazyLock},
};

use super::Index;
use crate::{
    api::{node_class::NodeClassSpec, profile::InfrastructureProfile},
    capi::{
        inventory::ReadFrom,
        machine::{InfrastructureMachine, Machine},
        profile,
    },
    model::{
        keys,
        labels::Labels,
        names::{ClaimName, ProviderId},
    },
    state::fact::{Claim, NodeRow},
};

pub fn claim_label(labels: &Labels) -> Option<ClaimName> {
    labels.get(keys::NODE_CLAIM).map(Into::into)
}

/// A restored or rebuilt claim has a new UID, so its record of the Machine's name counts too.
pub fn is_machine_of(machine: &Machine, claim: &Claim) -> bool {
    let labels = &machine.metadata.labels;
    labels.get(keys::NODE_CLAIM) == Some(&claim.metadata.name)
        && labels.value(keys::NODE_CLAIM_UID).is_some_and(|uid| {
            uid == &*claim.metadata.uid
                || claim.metadata.annotations.get(keys::MACHINE) == Some(&machine.metadata.name)
        })
}

impl Index {
    /// The Nodes that carry a providerID, the live one first. A VM that was renamed leaves a stale
    /// Node behind.
    pub fn nodes_with(&self, id: &ProviderId) -> Vec<Arc<NodeRow>> {
        let names = self.nodes_by_provider_id.get(&id.normalized());
        let mut nodes: Vec<_> =
            names.iter().filter_map(|name| self.nodes.get(name)).cloned().collect();
        nodes.sort_by_key(|node| Reverse((node.is_ready, node.readiness_changed_at())));
        nodes
    }

    /// The Nodes that carry a claim's providerID, the live one first.
    pub fn nodes_of(&self, claim: &Claim) -> Vec<Arc<NodeRow>> {
        claim.status.provider_id.as_ref().map(|id| self.nodes_with(id)).unwrap_or_default()
    }

    /// The live one of [`Self::nodes_of`].
    pub fn live_node(&self, claim: &Claim) -> Option<Arc<NodeRow>> {
        self.nodes_of(claim).into_iter().next()
    }

    /// The Nodes of a claim that are proven to be its own. A claim's status can name any Node, such
    /// as a control plane's, so only the kubelet's label or the Machine counts as proof.
    pub fn own_nodes(&self, claim: &Claim) -> Vec<Arc<NodeRow>> {
        let mut nodes = self.nodes_of(claim);
        // A dump may leave out the Machines, and nothing is done to its Nodes.
        if self.inventory.origin == ReadFrom::Files {
            return nodes;
        }
        let machine_id = self
            .machine_of(claim)
            .and_then(|machine| machine.provider_id.as_ref())
            .map(ProviderId::normalized);
        nodes.retain(|node| {
            node.provider_id == machine_id
                || node.metadata.labels.get(keys::NODE_CLAIM) == Some(&claim.metadata.name)
        });
        nodes
    }

    /// The live Node of a claim, also of one whose status does not have its providerID yet.
    pub fn node_of(&self, claim: &Claim) -> Option<Arc<NodeRow>> {
        if let Some(node) = self.own_nodes(claim).into_iter().next() {
            return Some(node);
        }
        if let Some(machine) = self.machine_of(claim) {
            return self.node_of_machine(machine);
        }
        let machine_name = claim.metadata.annotations.value(keys::MACHINE)?;
        self.node_by_claim_label(&claim.metadata.name, machine_name)
    }

    /// Until there is a providerID, only the kubelet's label links a Node to its claim. A Node that
    /// is already registered under that label belongs to an earlier claim of the same name, unless
    /// it is named after the Machine.
    fn node_by_claim_label(&self, claim: &str, machine: &str) -> Option<Arc<NodeRow>> {
        let names = self.nodes_by_claim_label.get(&claim.into());
        let mut labelled = names.iter().filter_map(|name| self.nodes.get(name));
        let node = labelled.find(|node| {
            node.metadata.name == machine || !node.metadata.labels.contains(keys::REGISTERED)
        });
        node.cloned()
    }

    pub fn node_of_machine(&self, machine: &Machine) -> Option<Arc<NodeRow>> {
        if let Some(id) = &machine.provider_id
            && let Some(node) = self.nodes_with(id).into_iter().next()
        {
            return Some(node);
        }
        let claim = machine.metadata.labels.value(keys::NODE_CLAIM)?;
        let node = self.node_by_claim_label(claim, &machine.metadata.name)?;
        // If both have a providerID, the two differ, so the Node is another machine's.
        if machine.provider_id.is_some() && node.provider_id.is_some() {
            return None;
        }
        Some(node)
    }

    /// A Node's claim. Until Cluster API reports the providerID, only the kubelet's label links
    /// them.
    pub fn claim_of(&self, node: &NodeRow) -> Option<&Arc<Claim>> {
        if let Some(id) = &node.provider_id
            && let Some(name) = self.claims_by_provider_id.get(id).first()
            && let Some(claim) = self.claims.get(name)
        {
            return Some(claim);
        }
        let claim = self.claims.get(node.metadata.labels.value(keys::NODE_CLAIM)?)?;
        let is_registered = node.metadata.labels.contains(keys::REGISTERED);
        let is_match = if is_registered && self.inventory.origin == ReadFrom::Server {
            self.node_of(claim).is_some_and(|found| found.metadata.name == node.metadata.name)
        } else {
            claim.status.provider_id.is_none() || node.provider_id.is_none()
        };
        is_match.then_some(claim)
    }

    /// The Machine that was made for this very claim, and not for an earlier one of the same name.
    pub fn machine_of(&self, claim: &Claim) -> Option<&Arc<Machine>> {
        let named = self.machines_by_claim.get(&(&claim.metadata.name).into());
        named
            .iter()
            .filter_map(|name| self.machines.get(name))
            .find(|machine| is_machine_of(machine, claim))
    }

    /// A claim's infrastructure machine, and the profile by which its status is read.
    pub fn infrastructure_of(
        &self,
        claim: &Claim,
    ) -> Option<(&InfrastructureMachine, &InfrastructureProfile)> {
        static DEFAULT_CLASS: LazyLock<NodeClassSpec> = LazyLock::new(Default::default);
        let machine = self.infrastructure.get(self.machine_of(claim)?.metadata.name.as_str())?;
        let class = self
            .classes
            .get(&claim.spec.node_class_ref.name)
            .map_or(&*DEFAULT_CLASS, |class| &class.spec);
        Some((machine, profile::infrastructure(class, &machine.kind, &machine.api_version)))
    }
}
