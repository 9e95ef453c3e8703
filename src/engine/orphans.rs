//! Machines and Nodes of ours that have lost their NodeClaim.

use std::{sync::Arc, time::Duration};

use super::{
    Engine, Halt, Step,
    claim::creation,
    protocol::{Call, Subject},
};
use crate::{
    api::{
        kind::{Kind, Source},
        meta::Meta,
        node_claim::{NodeClaimSpec, NodeClassRef},
    },
    capi::machine::Machine,
    model::{
        keys,
        names::{ClaimName, MachineName, NodeName},
        requirement::Expression,
    },
    plan::draft,
    state::{
        fact::{Claim, NodeRow},
        index::{claim_label, is_machine_of},
    },
};

/// Time for a Node to turn Ready, or for a backup's claims to be restored.
const GRACE: Duration = Duration::from_secs(60);

impl Engine {
    pub(super) fn attend_machine(&mut self, name: &MachineName) -> Step {
        let subject = Subject::Machine(name.clone());
        let machine = self.index.machines.get(name).filter(|machine| !machine.metadata.is_deleting()).cloned();
        let orphan = machine.and_then(|machine| Some((claim_label(&machine.metadata.labels)?, machine)));
        let orphan = orphan.filter(|(claim, machine)| {
            !self.index.claims.get(claim).is_some_and(|claim| is_machine_of(machine, claim))
        });
        let Some((claim, machine)) = orphan.filter(|_| self.active_cluster().is_ok()) else {
            self.orphaned_since.remove(name);
            return Ok(());
        };
        let is_name_free = !self.index.claims.contains_key(&claim);
        if let Some(node) = self.node_of_machine(&machine).filter(|node| node.is_ready) {
            self.orphaned_since.remove(name);
            if !is_name_free {
                tracing::warn!(machine = %name, nodeclaim = %claim, "left alone: its Node is Ready, but its NodeClaim's name is taken");
                return Ok(());
            }
            self.confirm_absent(&subject, Kind::NodeClaim, &claim)?;
            tracing::info!(machine = %name, nodeclaim = %claim, "rebuilding the lost NodeClaim of a Ready node");
            return Err(creation(&self.rebuilt_claim(&claim, &machine, &node)).into());
        }
        let due = *self.orphaned_since.entry(name.clone()).or_insert(self.now.uptime) + GRACE;
        if self.now.uptime < due {
            self.absent.remove(&subject);
            self.agenda.wake(&subject, due);
            return Err(Halt::Wait);
        }
        if self.serves_another_cluster() {
            tracing::error!(machine = %name, "not collected: these Nodes belong to another Cluster; check --cluster and --kubeconfig");
            return Ok(());
        }
        if is_name_free {
            self.confirm_absent(&subject, Kind::NodeClaim, &claim)?;
        }
        // Without our annotations, Cluster API drains whatever is left.
        tracing::info!(machine = %name, "collecting a Machine that has neither a NodeClaim nor a Ready Node");
        Err(Call::delete(Source::machines(), &machine.metadata).into())
    }

    fn node_of_machine(&self, machine: &Machine) -> Option<Arc<NodeRow>> {
        let by_id = machine.provider_id.iter().flat_map(|id| self.index.nodes_by_provider_id.get(&id.normalized()));
        let claim = claim_label(&machine.metadata.labels).filter(|_| machine.provider_id.is_none());
        let by_label = claim.iter().flat_map(|claim| self.index.nodes_by_claim_label.get(claim));
        by_id.chain(&machine.node).chain(by_label).find_map(|name| self.index.nodes.get(name)).cloned()
    }

    /// With the wrong workload cluster, every Machine would look abandoned.
    fn serves_another_cluster(&self) -> bool {
        let owners = self.index.nodes.values().filter_map(|node| node.metadata.annotations.get(keys::CLUSTER_NAME));
        let ours = self.cluster().ok().map(|cluster| cluster.name());
        owners.map(|owner| Some(owner) == ours).reduce(|any, this| any || this) == Some(false)
    }

    fn rebuilt_claim(&self, name: &ClaimName, machine: &Machine, node: &NodeRow) -> Claim {
        let recorded = &machine.metadata.labels;
        let class = NodeClassRef::ours(recorded.value(keys::NODE_CLASS).unwrap_or("default"));
        let pool = recorded.value(keys::NODE_POOL).and_then(|pool| self.index.pools.get(pool));
        let pool = pool.filter(|pool| !pool.metadata.is_deleting() && pool.spec.template.spec.node_class_ref.is_ours());
        let mut claim = pool.map(|pool| draft::bare(pool, name)).unwrap_or_else(|| Claim {
            metadata: Meta {
                name: name.into(),
                finalizers: vec![keys::TERMINATION_FINALIZER.into()],
                ..Meta::default()
            },
            spec: NodeClaimSpec::new(class.clone()),
            status: Default::default(),
        });
        claim.spec.node_class_ref = class;
        let Meta { labels, annotations, .. } = &mut claim.metadata;
        *labels = node.metadata.labels.clone();
        labels.retain(|key, _| ![keys::HOSTNAME, keys::REGISTERED, keys::INITIALIZED, keys::NODE_CLAIM].contains(&key));
        for key in keys::RECORDED_ON_MACHINE {
            let Some(value) = recorded.value(key) else { continue };
            labels.set(key, value);
            claim.spec.requirements.push(Expression::among(key, [value]).into());
        }
        // The pool may have changed since the node was made.
        node.metadata
            .annotations
            .get(keys::POOL_HASH)
            .into_iter()
            .for_each(|hash| annotations.set(keys::POOL_HASH, hash));
        annotations.remove(keys::POOL_FIELDS);
        machine.metadata.annotations.get(keys::LINEAGE).into_iter().for_each(|it| annotations.set(keys::LINEAGE, it));
        annotations.set(keys::MACHINE, &machine.metadata.name);
        machine
            .metadata
            .annotations
            .get(keys::BLUEPRINT)
            .into_iter()
            .for_each(|it| annotations.set(keys::BLUEPRINT, it));
        machine
            .infrastructure_kind
            .iter()
            .for_each(|kind| annotations.set(keys::INFRASTRUCTURE_KIND, kind.to_string()));
        claim
    }

    /// Lets a deleted Node go once nothing of ours is left behind it.
    pub(super) fn attend_node(&mut self, name: &NodeName) -> Step {
        let Some(node) = self.index.nodes.get(name) else { return Ok(()) };
        let Meta { labels, .. } = &node.metadata;
        let is_held = node.metadata.is_deleting() && node.metadata.has_finalizer(keys::TERMINATION_FINALIZER);
        let Some(claim) = claim_label(labels).filter(|_| is_held && labels.contains(keys::NODE_CLASS)) else {
            return Ok(());
        };
        self.active_cluster()?;
        if self.index.claim_of(node).is_some() || !self.index.machines_by_claim.get(&claim).is_empty() {
            return Ok(());
        }
        Err(Call::remove_finalizer(Kind::Node, &node.metadata, keys::TERMINATION_FINALIZER).into())
    }
}
