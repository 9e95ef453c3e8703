//! Writes the NodeClaim that asks for a planned node.
//!
//! The claim's labels and annotations record the offering that the planner chose. Its requirements
//! say what else would do, in case that offering fails to launch.

use std::{collections::BTreeMap, sync::Arc};

use karpenter_capi_core::{
    api::{
        kind::Kind,
        meta::{Meta, Owner},
        node_claim::{ClaimResources, NodeClaimSpec},
        node_pool::HASH_VERSION,
        requirement::NodeRequirement,
    },
    model::{
        keys,
        labels::Labels,
        pod::{NODE_NAME_FIELD, ShapeKey},
        requirement::{Expression, Operator},
        taint,
    },
    state::{
        fact::{Claim, Pool},
        pools::PoolView,
        snapshot::{GangId, Role, Snapshot},
    },
};

use super::PlannedClaim;

/// The NodeClaim CRD allows no more requirements than this.
const MAX_REQUIREMENTS: usize = 100;

/// The annotations in which a claim records the offering that was chosen for it.
pub fn offering_annotations(planned: &PlannedClaim) -> Labels {
    let mut annotations = Labels::default();
    annotations.set(keys::BLUEPRINT, &planned.blueprint);
    annotations.set(keys::PRICE, planned.price.to_string());
    annotations.set(keys::MIN_VALUES_RELAXED, planned.misses_min_values.to_string());
    if let Some(currency) = &planned.currency {
        annotations.set(keys::CURRENCY, currency);
    }
    if let Some(id) = &planned.reservation {
        annotations.set(keys::RESERVATION, id);
    }
    if planned.is_price_overlaid {
        annotations.set(keys::PRICE_OVERLAY_APPLIED, "true");
    }
    if planned.is_capacity_overlaid {
        annotations.set(keys::CAPACITY_OVERLAY_APPLIED, "true");
    }
    annotations
}

/// The requirements of the pool and of the claim's pods, narrowed to the claim's fallbacks.
fn requirements(
    pool: &PoolView,
    planned: &PlannedClaim,
    snapshot: &Snapshot,
) -> Vec<NodeRequirement> {
    let mut all = pool.requirements.clone();
    let distinct_shapes: BTreeMap<_, _> = planned
        .pods
        .iter()
        .map(|pod| &snapshot.pods[*pod].shape)
        .map(|shape| (Arc::as_ptr(shape), shape))
        .collect();
    for shape in distinct_shapes.values() {
        let met_term = shape.alternatives().into_iter().find(|term| term.admit(&planned.labels));
        all = all.and(&met_term.unwrap_or_default());
    }
    all.retain(|key, _| {
        key != NODE_NAME_FIELD && (key == keys::NODE_POOL || !keys::is_restricted(key))
    });

    let fallbacks = &planned.fallbacks;
    all.require(&Expression::among(keys::INSTANCE_TYPE, fallbacks.instance_types.iter().cloned()));
    all.require(&Expression::among(
        keys::CAPACITY_TYPE,
        fallbacks.capacity_types.iter().map(|it| it.as_str()),
    ));
    if !fallbacks.zones.is_empty() {
        all.require(&Expression::among(keys::ZONE, fallbacks.zones.iter().cloned()));
    }

    let mut written: Vec<NodeRequirement> = all.expressions().map(Into::into).collect();
    for requirement in &mut written {
        requirement.min_values = min_values(pool, requirement);
    }
    if written.len() > MAX_REQUIREMENTS {
        // Requirements on the machine are kept first. The claim's labels say the rest.
        written.sort_by_key(|requirement| !keys::describes_machine(&requirement.key));
        written.truncate(MAX_REQUIREMENTS);
    }
    written
}

/// The pool's `minValues` for the requirement's key, but no more than the values that it lists.
fn min_values(pool: &PoolView, requirement: &NodeRequirement) -> Option<usize> {
    let for_key = pool.min_values.iter().filter(|(key, _)| *key == requirement.key);
    let wanted = for_key.map(|(_, wanted)| *wanted).max()?;
    if requirement.operator == Operator::In {
        Some(wanted.min(requirement.values.len()))
    } else {
        Some(wanted)
    }
}

/// A claim with only what every claim of the pool has.
pub fn bare(pool: &Pool, name: &str) -> Claim {
    let template = &pool.spec.template;
    let mut annotations = template.metadata.annotations.clone();
    annotations.set(keys::POOL_HASH, pool.spec.template_hash());
    annotations.set(keys::POOL_HASH_VERSION, HASH_VERSION);
    annotations.set(keys::POOL_FIELDS, pool.spec.traits().stored());
    let owner = Owner {
        block_owner_deletion: Some(true),
        ..Owner::new(&Kind::NodePool.api_version(), "NodePool", &pool.metadata)
    };
    let finalizers = vec![keys::TERMINATION_FINALIZER.into()];
    Claim {
        metadata: Meta {
            name: name.into(),
            annotations,
            finalizers,
            owner_references: vec![owner],
            ..Meta::default()
        },
        spec: NodeClaimSpec {
            taints: template.spec.taints.clone(),
            startup_taints: template.spec.startup_taints.clone(),
            expire_after: template.spec.expire_after.clone(),
            termination_grace_period: template.spec.termination_grace_period.clone(),
            ..NodeClaimSpec::new(template.spec.node_class_ref.clone())
        },
        status: Default::default(),
    }
}

/// A claim for a node that no pod asked for. It keeps the pool's own requirements.
pub fn without_pods(pool: &Pool, name: &str, planned: &PlannedClaim) -> Claim {
    let mut claim = bare(pool, name);
    claim.metadata.labels = planned.labels.clone();
    claim.metadata.annotations.overlay(&offering_annotations(planned));
    claim.spec.requirements = pool.spec.template.spec.requirements.clone();
    taint::merge(&mut claim.spec.taints, &planned.taints);
    claim
}

/// A claim for a node that was planned for pods. It records their shapes and their requests.
pub fn planned(pool: &Pool, name: &str, planned: &PlannedClaim, snapshot: &Snapshot) -> Claim {
    let mut claim = without_pods(pool, name, planned);
    if let Some(view) = snapshot.pools.iter().find(|view| view.name == planned.pool) {
        let mut counts = BTreeMap::new();
        // No room is set aside for expected pods, since any pod that comes may have it.
        let pods = planned.pods.iter().map(|pod| &snapshot.pods[*pod]);
        for pod in pods.filter(|pod| pod.role != Role::Expected) {
            *counts.entry(ShapeKey::of(&pod.identity, &pod.shape)).or_default() += 1;
        }
        claim.metadata.annotations.set(keys::PLANNED_PODS, ShapeKey::write_counts(counts));
        if !planned.drivers.is_empty() {
            let drivers: Vec<_> = planned.drivers.iter().map(|driver| driver.as_str()).collect();
            claim.metadata.annotations.set(keys::REQUESTED_DRIVERS, drivers.join(","));
        }
        if let Some(GangId(at)) = planned.pods.iter().find_map(|pod| snapshot.pods[*pod].gang) {
            claim
                .metadata
                .annotations
                .set(keys::GANG, snapshot.gangs[at as usize].name.to_string());
        }
        claim.spec.requirements = requirements(view, planned, snapshot);
        claim.spec.resources = ClaimResources { requests: planned.requests.clone() };
    }
    claim
}
