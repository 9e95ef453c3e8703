//! Learning from launches, and giving up those that the lesson dooms too.

use std::sync::Arc;

use karpenter_capi_core::{
    api::{
        condition::INITIALIZED,
        kind::Kind,
        learned::{Learned, Measurement},
    },
    capi::{class::Resolution, failure::LaunchError, lineage::Lineage},
    catalog::ProspectiveNode,
    model::{
        Text, keys,
        names::{ClaimName, ClassName},
    },
    state::{
        fact::{Claim, NodeRow},
        index::Index,
        launch_limits::{QuotaKey, QuotaUsage},
        learned::HeldCpus,
        pools::{ChosenOffering, capacity_type},
    },
};

use super::{
    Engine,
    claim::Cause,
    protocol::{Event, ReconcileKey, Severity},
};

/// Whether the cloud has taken the request, so that another's refusal says nothing of it.
pub fn is_granted(index: &Index, claim: &Claim) -> bool {
    claim.status.provider_id.is_some()
        || !index.nodes_by_claim_label.get(&(&claim.metadata.name).into()).is_empty()
        || index.machine_of(claim).is_some_and(|machine| machine.provider_id.is_some())
        || index.infrastructure_of(claim).is_some_and(|(machine, _)| machine.report.is_underway)
}

impl Engine {
    fn learn_for(&mut self, class: &ClassName, change: impl FnOnce(&mut Learned, &Self)) {
        let Some(old) = self.index.learned(class) else { return };
        let mut new = old.clone();
        change(&mut new, self);
        if new == *old {
            return;
        }
        let is_remeasured = new.measurements != old.measurements;
        if let Some(resolution) = self.index.offers.classes.get_mut(class).filter(|_| is_remeasured)
        {
            *resolution = Arc::new(Resolution::clone(resolution).corrected_by(&new));
        }
        self.index.learned.insert(class.clone(), new);
        self.agenda.mark(ReconcileKey::Class(class.clone()));
    }

    /// `change` is called only if the claim's offering is still known.
    fn learn_from(
        &mut self,
        claim: &Claim,
        change: impl FnOnce(&mut Learned, &ChosenOffering, &Self),
    ) {
        self.learn_for(&claim.spec.node_class_ref.name, |learned, engine| {
            if let Some(choice) = engine.index.choice(claim) {
                change(learned, &choice, engine);
            }
        });
    }

    pub(super) fn prune_lessons(&mut self, name: &ClassName) {
        let Some(class) = self.index.classes.get(name) else { return };
        let moment = class
            .metadata
            .annotations
            .value(keys::FORGET_BEFORE)
            .map(str::parse::<jiff::Timestamp>)
            .transpose();
        if moment.is_err() {
            let message = format!(
                "annotation {} is ignored; write a time such as 2026-01-31T12:00:00Z",
                keys::FORGET_BEFORE
            );
            self.tell(Event::on(
                Kind::ClusterAPINodeClass,
                &class.metadata,
                Severity::Warning,
                "InvalidAnnotation",
                message,
            ));
        }
        self.learn_for(name, |learned, engine| {
            learned.prune(moment.unwrap_or_default(), engine.now.wall)
        });
    }

    fn is_given_up(&self, claim: &Claim) -> bool {
        self.claims
            .get(claim.metadata.name.as_str())
            .is_some_and(|memo| memo.verdict.is_some() || memo.refusal.is_some())
    }

    pub(super) fn note_refusal(&mut self, claim: &Claim, refusal: &LaunchError) {
        self.learn_from(claim, |learned, choice, engine| {
            let holding = |family: Option<&Text>| {
                let quota_key =
                    QuotaKey::Cpus { capacity_type: capacity_type(claim), family: family.cloned() };
                let (quota_usage, mut holding) =
                    (QuotaUsage::of(&engine.index), HeldCpus { granted: 0, all: 0 });
                for (other, cpus) in quota_usage
                    .charged(&quota_key)
                    .filter(|(it, _)| it.metadata.name != claim.metadata.name)
                {
                    holding.all += cpus;
                    holding.granted += if is_granted(&engine.index, other) { cpus } else { 0 };
                }
                holding
            };
            learned.note_refusal(refusal, choice, holding, engine.now.wall);
        });
        if refusal.rule.is_none() {
            self.note_failed_start(claim, &refusal.message);
        }
        self.batch.discard_plan();
        self.give_up_doomed_launches();
    }

    /// Each would otherwise wait for its turn in the provider's queue, only to be refused.
    fn give_up_doomed_launches(&mut self) {
        let (index, launch_limits) = (&self.index, self.index.launch_limits(self.now.wall));
        let is_waiting = |claim: &Claim| {
            !claim.metadata.is_deleting() && !self.is_given_up(claim) && !is_granted(index, claim)
        };
        let mut doomed = std::collections::BTreeMap::<ClaimName, String>::new();
        for claim in index.our_claims().filter(|claim| is_waiting(claim)) {
            let why = index
                .choice(claim)
                .and_then(|it| launch_limits.shortage(it.menu, it.instance_type, it.offering));
            doomed.extend(why.map(|why| ((&claim.metadata.name).into(), why.into())));
        }
        let quota_usage = QuotaUsage::of(index);
        for remaining_quota in launch_limits
            .remaining_quotas
            .iter()
            .filter(|it| it.left < 0 && matches!(it.quota_key, QuotaKey::Cpus { .. }))
        {
            let is_freed = |claim: &Claim| {
                claim.status.node_name.is_none()
                    && (claim.metadata.is_deleting()
                        || self.is_given_up(claim)
                        || doomed.contains_key(claim.metadata.name.as_str()))
            };
            let (freed, mut held): (Vec<_>, Vec<_>) = quota_usage
                .charged(&remaining_quota.quota_key)
                .partition(|(claim, _)| is_freed(claim));
            let mut left = remaining_quota.left + freed.iter().map(|(_, cpus)| cpus).sum::<i64>();
            // The oldest are the likeliest to have been granted without our knowing.
            held.retain(|(claim, _)| is_waiting(claim));
            held.sort_by_key(|(claim, _)| {
                (claim.metadata.uid.is_empty(), claim.metadata.created())
            });
            while let Some((claim, cpus)) = held.pop().filter(|_| left < 0) {
                doomed.insert((&claim.metadata.name).into(), remaining_quota.why.clone());
                left += cpus;
            }
        }
        for (name, why) in doomed {
            self.claims.entry(name.clone()).or_default().refusal = Some(why);
            self.agenda.mark(ReconcileKey::Claim(name));
        }
    }

    /// The pods of all refused claims are planned again together, as soon as the last of those is deleted.
    pub(super) fn is_last_refused(&self, name: &str) -> bool {
        let is_refused = |name: &str| {
            self.claims
                .get(name)
                .is_some_and(|memo| memo.verdict == Some(Cause::InsufficientCapacity))
        };
        let is_still_there = |claim: &Arc<Claim>| {
            claim.metadata.name != name
                && !claim.metadata.is_deleting()
                && is_refused(&claim.metadata.name)
        };
        is_refused(name) && !self.index.claims.values().any(is_still_there)
    }

    pub(super) fn note_failed_start(&mut self, claim: &Claim, why: &str) {
        let class = &claim.spec.node_class_ref.name;
        self.learn_from(claim, |learned, choice, engine| {
            let Some(blueprint) = engine
                .index
                .offers
                .classes
                .get(class)
                .and_then(|it| it.blueprints.get(choice.blueprint))
            else {
                return;
            };
            // A few stragglers of a batch that came up say nothing against the templates.
            let has_worked = |other: &Arc<Claim>| {
                (&other.spec.node_class_ref.name, other.metadata.annotations.get(keys::BLUEPRINT))
                    == (class, Some(blueprint.name()))
                    && other
                        .status
                        .conditions
                        .true_since(INITIALIZED)
                        .is_some_and(|since| since > claim.metadata.created())
            };
            if recipe_of(claim).is_none_or(|it| it == blueprint.lineage.recipe())
                && !engine.index.our_claims().any(has_worked)
            {
                let edition = engine.index.edition(class, blueprint);
                learned.note_failed_start(
                    blueprint.name(),
                    &edition,
                    claim.metadata.created(),
                    why,
                    engine.now.wall,
                );
            }
        });
    }

    pub(super) fn note_good_start(&mut self, claim: &Claim) {
        if self.index.stopped_blueprints(&claim.spec.node_class_ref.name).next().is_some() {
            self.batch.trigger(self.now.uptime);
        }
        self.learn_from(claim, |learned, choice, engine| {
            learned.note_good_start(choice, engine.now.wall)
        });
    }

    pub(super) fn measure(&mut self, claim: &Claim, node: &NodeRow) {
        let mut is_short = false;
        self.learn_from(
            claim,
            |learned,
             &ChosenOffering { blueprint, instance_type, offering, .. },
             Self { index, now, .. }| {
                let Some(blueprint) = index
                    .offers
                    .classes
                    .get(&claim.spec.node_class_ref.name)
                    .and_then(|it| it.blueprints.get(blueprint))
                else {
                    return;
                };
                let estimate =
                    blueprint.menu.instance_types.iter().find(|it| it.name == instance_type.name);
                if let Some((estimate, recipe)) =
                    estimate.zip(recipe_of(claim).filter(|it| *it == blueprint.lineage.recipe()))
                {
                    let (_, added) = index.offers.overlays.effect_on(&ProspectiveNode {
                        given: &claim.metadata.labels,
                        instance_type,
                        offering,
                    });
                    let measurement = Measurement::of(estimate, recipe, node, &added, now.wall);
                    is_short = measurement
                        .allocatable
                        .iter()
                        .any(|(it, amount)| *amount < instance_type.allocatable.amount(it));
                    learned.note_measurement(measurement, estimate);
                }
            },
        );
        if is_short {
            self.batch.discard_plan();
        }
    }
}

fn recipe_of(claim: &Claim) -> Option<Text> {
    Some(Lineage::read(claim.metadata.annotations.value(keys::LINEAGE)?)?.recipe())
}
