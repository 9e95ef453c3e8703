//! Machines and Nodes of ours that have lost their NodeClaim.

use std::{collections::BTreeMap, time::Duration};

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
        index::{Index, claim_label, is_deleted_with_nodes, is_machine_of},
        pools::ChosenOffering,
    },
};
use karpenter_capi_planner::plan::draft;
use serde_json::json;

use crate::{
    flow::{Flow, Yield, request},
    nodeclaim::{launch::machine_annotations, launcher::claim_creation},
    outbox::{Message, Outbox},
    protocol::{Call, ReconcileKey},
    termination::{facts::authorize_unclaimed, gate::Request},
    view::View,
};

/// This is time for a Node to register, or for claims and pools to be restored or installed again.
const ORPHAN_GRACE: Duration = Duration::from_secs(60);
/// A claim's labels go back onto its Node if that registers again, and these must not.
const NODE_ONLY_LABELS: [&str; 5] = [
    keys::HOSTNAME,
    keys::REGISTERED,
    keys::INITIALIZED,
    keys::NODE_CLAIM,
    keys::EXCLUDE_FROM_LOAD_BALANCERS,
];

#[derive(Default)]
pub struct Orphans {
    /// The uptime since which each Machine has had no claim.
    since: BTreeMap<MachineName, Duration>,
}

impl Orphans {
    /// A Machine that may have a VM gets a new claim. One that cannot have a VM is deleted.
    pub fn reconcile_machine(&mut self, view: &View, out: &mut Outbox, name: &MachineName) -> Flow {
        let index = &view.index;
        let Some((machine, claim)) = orphaned_machine(view, name) else {
            self.since.remove(name);
            return Ok(());
        };
        let key = ReconcileKey::Machine(name.clone());
        let node = index.node_of_machine(machine);
        let is_name_taken = index.claims.contains_key(&claim);
        let pool = machine.metadata.labels.value(keys::NODE_POOL);
        let lacks_pool = pool.is_some_and(|pool| !index.pools.contains_key(pool));
        let due = *self.since.entry(name.clone()).or_insert(view.now.uptime) + ORPHAN_GRACE;
        if view.now.uptime < due && (node.is_none() || is_name_taken || lacks_pool) {
            out.queue.requeue_at(&key, due);
            out.post(Message::LiveReadsOutdated(key));
            return Err(Yield::Wait);
        }
        if node.is_none() && !machine.is_committed() {
            let deletion = authorize_unclaimed(view, &key, Request::OrphanedMachine(machine))?;
            tracing::info!(machine = %name, "collecting a Machine that has no NodeClaim and no VM");
            return request(deletion);
        }
        if is_name_taken {
            return request(renaming(&claim, machine, node.as_deref()));
        }
        // Whether the node still works is then up to the timeouts and to repair, as for any node.
        view.confirm_absent(&key, Kind::NodeClaim, &claim)?;
        tracing::info!(machine = %name, nodeclaim = %claim, "rebuilding a lost NodeClaim");
        request(claim_creation(&rebuilt_claim(index, &claim, machine, node.as_deref())))
    }
}

/// Returns the Machine and the name of its lost claim.
fn orphaned_machine<'a>(view: &'a View, name: &MachineName) -> Option<(&'a Machine, ClaimName)> {
    let machine = view.index.machines.get(name)?;
    let claim = claim_label(&machine.metadata.labels)?;
    let has_claim = view.index.claims.get(&claim).is_some_and(|it| is_machine_of(machine, it));
    if has_claim || machine.metadata.is_deleting() || view.active_cluster().is_err() {
        return None;
    }
    Some((machine, claim))
}

/// The next patch that gives a Machine another claim name, since a new claim has taken its own.
fn renaming(taken: &ClaimName, machine: &Machine, node: Option<&NodeRow>) -> Call {
    let name = suffixed(taken, digest(machine.metadata.name.as_bytes()));
    let patch = json!({"metadata": {"labels": {keys::NODE_CLAIM: name}}});
    match node {
        Some(node) if node.metadata.labels.value(keys::NODE_CLAIM) != Some(&name) => {
            Call::patch(Kind::Node, &node.metadata, patch)
        }
        _ => Call::patch(Source::machines(), &machine.metadata, patch),
    }
}

/// The Machine's pool, if it can own a claim. A deleted pool waits for the claim, and retires it.
fn pool_for<'a>(index: &'a Index, machine: &Machine) -> Option<&'a Pool> {
    let pool = index.pools.get(machine.metadata.labels.value(keys::NODE_POOL)?)?;
    let can_own = !pool.metadata.is_deleting()
        || (is_deleted_with_nodes(pool) && pool.metadata.has_finalizer(keys::POOL_FINALIZER));
    (can_own && pool.spec.template.spec.node_class_ref.is_ours()).then_some(pool)
}

fn rebuilt_claim(
    index: &Index,
    name: &ClaimName,
    machine: &Machine,
    node: Option<&NodeRow>,
) -> Claim {
    let recorded = &machine.metadata.labels;
    let class = NodeClassRef::ours(recorded.value(keys::NODE_CLASS).unwrap_or("default"));
    let pool = pool_for(index, machine);
    let mut claim = match pool {
        Some(pool) => draft::bare(pool, name),
        None => Claim {
            metadata: Meta {
                name: name.into(),
                finalizers: vec![keys::TERMINATION_FINALIZER.into()],
                ..Meta::default()
            },
            spec: NodeClaimSpec::new(class.clone()),
            status: Default::default(),
        },
    };
    claim.spec.node_class_ref = class;
    let Meta { labels, annotations, .. } = &mut claim.metadata;
    *labels = node.map(|node| node.metadata.labels.clone()).unwrap_or_default();
    labels.retain(|key, _| !NODE_ONLY_LABELS.contains(&key));
    for key in keys::RECORDED_ON_MACHINE {
        if let Some(value) = recorded.value(key) {
            labels.set(key, value);
            claim.spec.requirements.push(Expression::among(key, [value]).into());
        }
    }
    // The pool may have changed since the node was launched.
    if let Some(hash) = node.and_then(|node| node.metadata.annotations.get(keys::POOL_HASH)) {
        annotations.set(keys::POOL_HASH, hash);
    }
    annotations.remove(keys::POOL_FIELDS);
    annotations.overlay(&machine_annotations(machine));
    if node.is_none_or(|node| !node.metadata.labels.contains(keys::REGISTERED)) {
        // The Node has yet to get its labels, so they are worked out as for a launch.
        let mut given = pool.map(|it| it.spec.template.metadata.labels.clone()).unwrap_or_default();
        if let Some(ChosenOffering { instance_type_set, instance_type, offering, .. }) =
            index.chosen_offering(&claim)
        {
            given.underlay(&instance_type_set.labels);
            given = ProspectiveNode { given: &given, instance_type, offering }.labels();
        }
        claim.metadata.labels.underlay(&given);
    }
    claim
}

/// Lets a deleted Node go once nothing of ours is left behind it.
pub fn reconcile_node(view: &View, name: &NodeName) -> Flow {
    let Some(node) = view.index.nodes.get(name) else { return Ok(()) };
    let is_held_by_us = node.metadata.is_deleting()
        && node.metadata.has_finalizer(keys::TERMINATION_FINALIZER)
        && node.metadata.labels.contains(keys::NODE_CLASS);
    if !is_held_by_us {
        return Ok(());
    }
    request(authorize_unclaimed(
        view,
        &ReconcileKey::Node(name.clone()),
        Request::AbandonedNode(node),
    )?)
}
