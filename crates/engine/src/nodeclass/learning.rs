//! What launches show about a NodeClass. Each function returns the new `status.learned`, or `None`
//! if there is nothing to learn, as when the claim's offering is no longer known.

use karpenter_capi_core::{
    api::{
        condition::INITIALIZED,
        kind::Kind,
        learned::{Learned, Measurement},
    },
    capi::{blueprint::Blueprint, failure::LaunchError, lineage::Lineage},
    catalog::ProspectiveNode,
    model::{Text, keys, names::ClassName},
    state::{
        fact::{Claim, NodeRow},
        index::Index,
        launch_limits::{QuotaKey, QuotaUsage},
        learned::HeldCpus,
        pools::{ChosenOffering, capacity_type},
    },
};
use karpenter_capi_planner::disrupt::{
    cause::Cause,
    health::{self, Loss},
};

use crate::{
    events::{EventReason, warning},
    nodeclaim::launch_errors::is_granted,
    outbox::Outbox,
    view::View,
};

/// What has been learned so far about the claim's NodeClass, and the claim's offering.
fn learned_so_far<'a>(index: &'a Index, claim: &'a Claim) -> Option<(Learned, ChosenOffering<'a>)> {
    Some((index.learned(&claim.spec.node_class_ref.name)?.clone(), index.chosen_offering(claim)?))
}

fn blueprint_of<'a>(
    index: &'a Index,
    claim: &Claim,
    chosen: &ChosenOffering,
) -> Option<&'a Blueprint> {
    let class = index.offers.classes.get(&claim.spec.node_class_ref.name)?;
    Some(class.blueprints.get(chosen.blueprint)?)
}

/// The digest of the templates from which the claim was launched.
fn recipe_of(claim: &Claim) -> Option<Text> {
    Some(Lineage::read(claim.metadata.annotations.value(keys::LINEAGE)?)?.recipe())
}

/// Drops what has expired, and what the annotation `forget-before` asks to forget.
pub fn pruned(view: &View, out: &mut Outbox, name: &ClassName) -> Option<Learned> {
    let class = &view.index.classes.get(name)?.metadata;
    let annotation = class.annotations.value(keys::FORGET_BEFORE);
    let forget_before = annotation.and_then(|time| time.parse().ok());
    if annotation.is_some() && forget_before.is_none() {
        let message = format!(
            "annotation {} is ignored; write a time such as 2026-01-31T12:00:00Z",
            keys::FORGET_BEFORE
        );
        out.emit(
            view,
            warning(EventReason::InvalidAnnotation, message).on(Kind::ClusterAPINodeClass, class),
        );
    }
    let mut learned = view.index.learned(name)?.clone();
    learned.prune(forget_before, view.now.wall);
    // A node that is still there would only be observed again.
    if let Some(moment) = forget_before.filter(|moment| *moment <= view.now.wall) {
        let exists = |node: &str| view.index.nodes.contains_key(node);
        learned.observations.retain(|it| moment < it.since.0 || exists(&it.node));
    }
    Some(learned)
}

pub fn after_launch_error(view: &View, claim: &Claim, error: &LaunchError) -> Option<Learned> {
    let index = &view.index;
    let (mut learned, chosen) = learned_so_far(index, claim)?;
    let held_by_others = |family: Option<&Text>| {
        let quota = QuotaKey::Cpus { capacity_type: capacity_type(claim), family: family.cloned() };
        let mut held = HeldCpus { granted: 0, all: 0 };
        for (other, cpus) in QuotaUsage::of(index).charged(&quota) {
            if other.metadata.name == claim.metadata.name {
                continue;
            }
            held.all += cpus;
            if is_granted(index, other) {
                held.granted += cpus;
            }
        }
        held
    };
    learned.note_launch_error(error, &chosen, held_by_others, view.now.wall);
    Some(learned)
}

pub fn after_failed_start(view: &View, claim: &Claim, why: &str) -> Option<Learned> {
    let index = &view.index;
    let class = &claim.spec.node_class_ref.name;
    let launched = claim.metadata.created();
    let (mut learned, chosen) = learned_so_far(index, claim)?;
    let blueprint = blueprint_of(index, claim, &chosen)?;
    let has_changed = recipe_of(claim).is_some_and(|recipe| recipe != blueprint.recipe);
    // A few stragglers of a batch that came up say nothing against the templates.
    let has_worked_since = index.our_claims().any(|other| {
        other.spec.node_class_ref.name == *class
            && other.metadata.annotations.get(keys::BLUEPRINT) == Some(blueprint.name())
            && other.status.conditions.true_since(INITIALIZED).is_some_and(|since| since > launched)
    });
    if has_changed || has_worked_since {
        return None;
    }
    let edition = index.edition(class, blueprint);
    learned.note_failed_start(blueprint.name(), &edition, launched, why, view.now.wall);
    Some(learned)
}

/// The next launch goes to another size or zone, unless the templates have changed meanwhile.
pub fn after_timeout(view: &View, claim: &Claim, why: &str) -> Option<Learned> {
    let (mut learned, chosen) = learned_so_far(&view.index, claim)?;
    let blueprint = blueprint_of(&view.index, claim, &chosen)?;
    // Without a recipe there was no Machine, and so the cloud never heard of the size.
    if recipe_of(claim)? != blueprint.recipe {
        return None;
    }
    learned.note_suspect(&chosen, why, view.now.wall);
    Some(learned)
}

pub fn after_good_start(view: &View, claim: &Claim) -> Option<Learned> {
    let (mut learned, chosen) = learned_so_far(&view.index, claim)?;
    learned.note_good_start(&chosen, view.now.wall);
    Some(learned)
}

/// A spot VM may also be taken back without notice, and is then simply gone.
pub fn after_deletion(view: &View, claim: &Claim, cause: Cause) -> Option<Learned> {
    let index = &view.index;
    let node = index.node_of(claim);
    let is_gone = matches!(
        health::loss(index, claim, node.as_deref()),
        Some(Loss::VmDeleted | Loss::VmStopped | Loss::NodeDeleted | Loss::NodeGone)
    );
    let is_lost = matches!(cause, Cause::Unhealthy | Cause::NodeDeleted | Cause::GarbageCollected);
    if cause == Cause::Interrupted || is_lost && is_gone {
        return index.after_interruption(claim, view.now.wall);
    }
    None
}

pub struct Measured {
    pub learned: Learned,
    /// A plan that is being made counts on more room than such nodes have.
    pub is_smaller_than_expected: bool,
}

/// Compares a real Node with what the catalog and the templates led us to expect.
pub fn measure(view: &View, claim: &Claim, node: &NodeRow) -> Option<Measured> {
    let index = &view.index;
    let (mut learned, chosen) = learned_so_far(index, claim)?;
    let ChosenOffering { instance_type, offering, .. } = chosen;
    let blueprint = blueprint_of(index, claim, &chosen)?;
    let estimate = blueprint
        .instance_type_set
        .instance_types
        .iter()
        .find(|it| it.name == instance_type.name)?;
    let recipe = recipe_of(claim).filter(|recipe| *recipe == blueprint.recipe)?;
    let expected = ProspectiveNode { given: &claim.metadata.labels, instance_type, offering };
    let (_, added_by_overlays) = index.offers.overlays.effect_on(&expected);
    let measurement = Measurement::of(estimate, recipe, node, &added_by_overlays, view.now.wall);
    let is_smaller_than_expected = measurement
        .allocatable
        .iter()
        .any(|(resource, amount)| *amount < instance_type.allocatable.amount(resource));
    learned.note_measurement(measurement, estimate);
    Some(Measured { learned, is_smaller_than_expected })
}
