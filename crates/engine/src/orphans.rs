//! Machines and Nodes of ours that have lost their NodeClaim.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        meta::Meta,
        node_claim::{NodeClaimSpec, NodeClassRef},
    },
    capi::machine::Machine,
    catalog::ProspectiveNode,
    model::{
        keys,
        names::{ClaimName, MachineName, NodeName, digest, suffixed},
        requirement::Expression,
    },
    state::{
        fact::{Claim, NodeRow, Pool},
        index::{claim_label, is_machine_of, is_retiring},
        pools::ChosenOffering,
    },
};
use karpenter_capi_planner::plan::draft;
use serde_json::json;

use super::{
    Engine, Halt, Step,
    claim::{creation, record_of},
    gate::Request,
    protocol::{Call, ReconcileKey},
};

/// Time for a Node to register, or for claims and pools to be restored or installed again.
const GRACE: Duration = Duration::from_secs(60);
/// A claim's labels go back onto its Node if that registers again, and these must not.
const NODES_OWN_LABELS: [&str; 5] = [
    keys::HOSTNAME,
    keys::REGISTERED,
    keys::INITIALIZED,
    keys::NODE_CLAIM,
    keys::EXCLUDE_FROM_LOAD_BALANCERS,
];

/// The next patch that frees a Machine from a claim's name that another has taken, so that it can get its own.
fn renaming(taken: &ClaimName, machine: &Machine, node: Option<&NodeRow>) -> Call {
    let name = suffixed(taken, digest(machine.metadata.name.as_bytes()));
    let patch = json!({"metadata": {"labels": {keys::NODE_CLAIM: name}}});
    match node.filter(|node| node.metadata.labels.value(keys::NODE_CLAIM) != Some(&name)) {
        Some(node) => Call::patch(Kind::Node, &node.metadata, patch),
        None => Call::patch(Source::machines(), &machine.metadata, patch),
    }
}

impl Engine {
    pub(super) fn attend_machine(&mut self, name: &MachineName) -> Step {
        let subject = ReconcileKey::Machine(name.clone());
        let machine = self
            .index
            .machines
            .get(name)
            .filter(|machine| !machine.metadata.is_deleting())
            .cloned();
        let orphan =
            machine.and_then(|machine| Some((claim_label(&machine.metadata.labels)?, machine)));
        let orphan = orphan.filter(|(claim, machine)| {
            !self.index.claims.get(claim).is_some_and(|claim| is_machine_of(machine, claim))
        });
        let Some((claim, machine)) = orphan.filter(|_| self.active_cluster().is_ok()) else {
            self.orphaned_since.remove(name);
            return Ok(());
        };
        let (is_name_free, node) =
            (!self.index.claims.contains_key(&claim), self.index.node_of_machine(&machine));
        let pool = machine.metadata.labels.value(keys::NODE_POOL);
        let lacks_pool = pool.is_some_and(|pool| !self.index.pools.contains_key(pool));
        let due = *self.orphaned_since.entry(name.clone()).or_insert(self.now.uptime) + GRACE;
        if self.now.uptime < due && (node.is_none() || !is_name_free || lacks_pool) {
            self.confirmed.remove(&subject);
            self.agenda.wake(&subject, due);
            return Err(Halt::Wait);
        }
        if node.is_none() && !machine.is_committed() {
            let deletion = self.authorize(Request::OrphanedMachine(&machine))?;
            tracing::info!(machine = %name, "collecting a Machine that has no NodeClaim and no VM");
            return Err(deletion.into());
        }
        if !is_name_free {
            return Err(renaming(&claim, &machine, node.as_deref()).into());
        }
        // Whether it still works is then judged as for any node, by the timeouts and by repair.
        self.confirm_absent(&subject, Kind::NodeClaim, &claim)?;
        tracing::info!(machine = %name, nodeclaim = %claim, "rebuilding a lost NodeClaim");
        Err(creation(&self.rebuilt_claim(&claim, &machine, node.as_deref())).into())
    }

    fn rebuilt_claim(&self, name: &ClaimName, machine: &Machine, node: Option<&NodeRow>) -> Claim {
        let recorded = &machine.metadata.labels;
        let class = NodeClassRef::ours(recorded.value(keys::NODE_CLASS).unwrap_or("default"));
        let pool = recorded.value(keys::NODE_POOL).and_then(|pool| self.index.pools.get(pool));
        // A deleted pool waits for the claim, and then retires it.
        let is_claimable = |pool: &Pool| {
            !pool.metadata.is_deleting()
                || is_retiring(pool) && pool.metadata.has_finalizer(keys::POOL_FINALIZER)
        };
        let pool = pool
            .filter(|pool| is_claimable(pool) && pool.spec.template.spec.node_class_ref.is_ours());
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
        *labels = node.map(|node| node.metadata.labels.clone()).unwrap_or_default();
        labels.retain(|key, _| !NODES_OWN_LABELS.contains(&key));
        for key in keys::RECORDED_ON_MACHINE {
            let Some(value) = recorded.value(key) else { continue };
            labels.set(key, value);
            claim.spec.requirements.push(Expression::among(key, [value]).into());
        }
        // The pool may have changed since the node was made.
        if let Some(hash) = node.and_then(|node| node.metadata.annotations.get(keys::POOL_HASH)) {
            annotations.set(keys::POOL_HASH, hash);
        }
        annotations.remove(keys::POOL_FIELDS);
        annotations.overlay(&record_of(machine));
        if node.is_none_or(|node| !node.metadata.labels.contains(keys::REGISTERED)) {
            // The Node is yet to be given its labels, so they are worked out as for a launch.
            let mut given =
                pool.map(|pool| pool.spec.template.metadata.labels.clone()).unwrap_or_default();
            if let Some(ChosenOffering { menu, instance_type, offering, .. }) =
                self.index.choice(&claim)
            {
                given.underlay(&menu.labels);
                given = ProspectiveNode { given: &given, instance_type, offering }.labels();
            }
            claim.metadata.labels.underlay(&given);
        }
        claim
    }

    /// Lets a deleted Node go once nothing of ours is left behind it.
    pub(super) fn attend_node(&mut self, name: &NodeName) -> Step {
        let Some(node) = self.index.nodes.get(name).cloned() else { return Ok(()) };
        let is_held =
            node.metadata.is_deleting() && node.metadata.has_finalizer(keys::TERMINATION_FINALIZER);
        if !is_held || !node.metadata.labels.contains(keys::NODE_CLASS) {
            return Ok(());
        }
        Err(self.authorize(Request::AbandonedNode(&node))?.into())
    }
}
