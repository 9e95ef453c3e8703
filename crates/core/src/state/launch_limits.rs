//! What holds launches back besides the pools' own limits: unavailable offerings, quotas, caps, and
//! blueprints that fail or are full. With them go the things that change what a launch costs.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;

use super::{
    ceilings::Ceiling, fact::Claim, index::Index, interruptions::SpotRisks, pools::capacity_type,
};
use crate::{
    api::{
        catalog::{CapacityType, Quota, QuotaShare},
        condition::{INITIALIZED, REGISTERED},
        learned::{FailingBlueprint, Learned, LearnedQuota, OfferingScope, UnavailableOffering},
    },
    capi::{blueprint::Blueprint, failure::ProviderError},
    catalog::{
        InstanceType, InstanceTypes, Offering, QuotaCost, azure::Size, commitments::Cover,
        quota_family,
    },
    model::{
        Text, keys,
        names::{ClassName, digest},
        quantity::CPU,
    },
};

/// Something that machines use up.
#[derive(Clone, Debug, PartialEq)]
pub enum QuotaKey {
    Cpus {
        capacity_type: CapacityType,
        family: Option<Text>,
    },
    /// `class` is `None` if the machines of all NodeClasses count.
    Machines {
        blueprint: Text,
        class: Option<ClassName>,
    },
    AllCpus,
    AllMachines,
}

/// A machine, as far as it draws on a quota.
#[derive(Clone, Copy)]
pub struct QuotaConsumer<'a> {
    pub class: &'a str,
    pub blueprint: &'a str,
    pub capacity_type: CapacityType,
    pub draw: &'a QuotaCost,
}

impl QuotaKey {
    fn of(quota: &Quota) -> Self {
        Self::Cpus {
            capacity_type: quota.capacity_type,
            family: quota.family.as_deref().map(quota_family),
        }
    }

    pub fn charge(&self, machine: QuotaConsumer) -> i64 {
        match self {
            Self::Cpus { capacity_type, family } => {
                let applies = *capacity_type == machine.capacity_type
                    && (family.is_none() || *family == machine.draw.family);
                if applies { machine.draw.cpus } else { 0 }
            }
            Self::Machines { blueprint, class } => {
                let applies = blueprint == machine.blueprint
                    && class.as_deref().is_none_or(|class| class == machine.class);
                i64::from(applies)
            }
            Self::AllCpus => machine.draw.cpus,
            Self::AllMachines => 1,
        }
    }
}

impl std::fmt::Display for QuotaKey {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Cpus { capacity_type, family: Some(family) } => {
                write!(f, "{capacity_type} sizes of {family}")
            }
            Self::Cpus { capacity_type, family: None } => write!(f, "all {capacity_type} sizes"),
            Self::Machines { blueprint, .. } => write!(f, "machines from {blueprint}"),
            Self::AllCpus | Self::AllMachines => f.write_str("all sizes"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RemainingQuota {
    pub quota_key: QuotaKey,
    pub left: i64,
    /// The explanation for a pod that this quota keeps from getting a node.
    pub why: String,
    /// When a launch is tried again, if a refusal has shown the quota.
    pub next_try: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LaunchLimits {
    pub shortages: Vec<UnavailableOffering>,
    pub remaining_quotas: Vec<RemainingQuota>,
    /// The offerings whose last node did not come up.
    pub suspects: Vec<OfferingScope>,
    /// The capacity types for which several quota families have refused, each with the families
    /// that are known to have quota.
    pub proven_families: Vec<(CapacityType, BTreeSet<Text>)>,
    pub ceilings: Vec<Ceiling>,
    pub spot_risks: SpotRisks,
    pub cover: Cover,
}

/// Why an offering is used only if no other fits. The stronger doubt is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    /// Its size has failed in another zone, or its family may well have no quota.
    Slight,
    /// It has failed itself.
    Strong,
}

impl LaunchLimits {
    pub fn doubt(
        &self,
        instance_type_set: &InstanceTypes,
        size: &InstanceType,
        offering: &Offering,
    ) -> Option<Doubt> {
        if self.suspects.iter().any(|scope| scope.covers(instance_type_set, size, offering)) {
            return Some(Doubt::Strong);
        }
        let has_failed_elsewhere = self.suspects.iter().any(|scope| {
            scope.instance_type.as_ref() == Some(&size.name)
                && scope.blueprint.as_ref() == Some(&instance_type_set.blueprint)
        });
        let is_unproven = self.proven_families.iter().any(|(capacity_type, proven)| {
            *capacity_type == offering.capacity_type
                && size.quota.family.as_ref().is_some_and(|family| !proven.contains(family))
        });
        (has_failed_elsewhere || is_unproven).then_some(Doubt::Slight)
    }

    /// The provider's error message, if the offering is unavailable.
    pub fn shortage(
        &self,
        instance_type_set: &InstanceTypes,
        size: &InstanceType,
        offering: &Offering,
    ) -> Option<&str> {
        if offering.capacity_type == CapacityType::Spot
            && instance_type_set
                .max_spot_price
                .is_some_and(|max| offering.price().less(offering.parts.disks) > max)
        {
            return Some("its spot price is above the template's spotVMOptions.maxPrice");
        }
        self.shortages
            .iter()
            .find(|unavailable| unavailable.scope.covers(instance_type_set, size, offering))
            .map(|unavailable| unavailable.backoff.message.as_str())
    }
}

/// Our claims that have or will have a machine, each with what it draws.
pub struct QuotaUsage<'a>(Vec<(&'a Claim, QuotaCost)>);

impl<'a> QuotaUsage<'a> {
    pub fn of(index: &'a Index) -> Self {
        let instance_type_sets =
            index.offers.classes.values().flat_map(|class| &class.instance_type_sets);
        let listed: BTreeMap<_, _> = instance_type_sets
            .flat_map(|instance_type_set| instance_type_set.instance_types.iter())
            .map(|it| (&it.name, &it.quota))
            .collect();
        let draw = |claim: &Claim| {
            let instance_type = claim.metadata.labels.get(keys::INSTANCE_TYPE);
            let known = instance_type.and_then(|name| match listed.get(name) {
                Some(&draw) => Some(draw.clone()),
                None => Size::named(name).map(Size::quota),
            });
            known.unwrap_or_else(|| QuotaCost {
                family: None,
                cpus: claim.status.capacity.amount(CPU).whole_units(),
            })
        };
        // A VM holds its quota until it is gone, and one may be made as soon as there is bootstrap
        // data.
        let may_have_vm = |claim: &Claim| {
            let infrastructure = index.infrastructure_of(claim);
            // Azure may keep a refused VM's interface for minutes, but that takes no quota.
            if infrastructure.is_some_and(|(machine, _)| machine.status.is_vm_deleted) {
                return false;
            }
            let error = infrastructure
                .and_then(|(machine, profile)| machine.status.provider_error(profile, &[]));
            let is_wanted = !claim.metadata.is_deleting()
                || index.machine_of(claim).is_some_and(|machine| machine.has_bootstrap_data);
            is_wanted && !matches!(error, Some(ProviderError::Refused(_)))
        };
        let holding = index
            .our_claims()
            .filter(|claim| claim.status.node_name.is_some() || may_have_vm(claim));
        Self(holding.map(|claim| (&**claim, draw(claim))).collect())
    }

    pub fn charged(&self, quota_key: &QuotaKey) -> impl Iterator<Item = (&'a Claim, i64)> {
        let charges = self.0.iter().map(|(claim, draw)| {
            let machine = QuotaConsumer {
                class: &claim.spec.node_class_ref.name,
                blueprint: claim.metadata.annotations.value(keys::BLUEPRINT).unwrap_or_default(),
                capacity_type: capacity_type(claim),
                draw,
            };
            (*claim, quota_key.charge(machine))
        });
        charges.filter(|(_, charge)| *charge > 0)
    }

    fn total(&self, quota_key: &QuotaKey) -> i64 {
        self.charged(quota_key).fold(0, |sum, (_, charge)| sum.saturating_add(charge))
    }

    /// Our own part of the usage that an imported quota states. That usage includes the nodes that
    /// we had when it was exported, which are taken to be those that we had when we first saw it.
    pub fn share(&self, quota: &Quota, recorded: &[QuotaShare]) -> QuotaShare {
        let known = recorded.iter().find(|share| share.quota == *quota).cloned();
        known.unwrap_or_else(|| QuotaShare {
            quota: quota.clone(),
            own: self.total(&QuotaKey::of(quota)),
        })
    }

    fn remaining(&self, quota_key: QuotaKey, limit: i64, why: String) -> RemainingQuota {
        let left = limit.saturating_sub(self.total(&quota_key));
        RemainingQuota { quota_key, left, why, next_try: None }
    }

    fn remaining_of_learned(&self, quota: &LearnedQuota) -> RemainingQuota {
        let why = format!(
            "{} is used up: {}",
            describe(quota.capacity_type, quota.family.as_ref()),
            quota.backoff.message
        );
        let quota_key =
            QuotaKey::Cpus { capacity_type: quota.capacity_type, family: quota.family.clone() };
        let next_try = Some(quota.backoff.until.0);
        RemainingQuota { next_try, ..self.remaining(quota_key, quota.cpus, why) }
    }

    fn remaining_of_imported(
        &self,
        catalog: &str,
        quota: &Quota,
        shares: &[QuotaShare],
    ) -> RemainingQuota {
        let others = quota.used.saturating_sub(self.share(quota, shares).own).max(0);
        let why = format!(
            "another node would exceed {} in InstanceCatalog {catalog}: {} vCPUs, of which others \
             use {others}",
            describe(quota.capacity_type, quota.family.as_ref()),
            quota.limit
        );
        self.remaining(QuotaKey::of(quota), quota.limit.saturating_sub(others), why)
    }

    /// A stopped blueprint may launch one machine as a probe, unless one is on its way or the last
    /// has only just failed.
    fn remaining_probes(
        &self,
        class: &ClassName,
        failing: &FailingBlueprint,
        now: Timestamp,
    ) -> RemainingQuota {
        let quota_key =
            QuotaKey::Machines { blueprint: failing.name.clone(), class: Some(class.clone()) };
        // An earlier node that registered and never got further may stay for good, and must not
        // hold the probe back.
        let is_on_its_way = |claim: &Claim| {
            let is_probe = claim.metadata.created() >= failing.backoff.since.0;
            let awaited = if is_probe { INITIALIZED } else { REGISTERED };
            !claim.metadata.is_deleting() && !claim.status.conditions.is_true(awaited)
        };
        let may_launch = !failing.backoff.is_active(now)
            && !self.charged(&quota_key).any(|(claim, _)| is_on_its_way(claim));
        let next_try = failing.backoff.is_active(now).then_some(failing.backoff.until.0);
        RemainingQuota { quota_key, left: may_launch.into(), why: failing.explanation(), next_try }
    }
}

fn describe(capacity_type: CapacityType, family: Option<&Text>) -> String {
    match family {
        Some(family) => format!("the {capacity_type} quota of {family}"),
        None => format!("the total {capacity_type} quota"),
    }
}

/// A short digest of some settings, which is stored to tell later whether they have changed.
pub(super) fn edition_of(settings: &serde_json::Value) -> Text {
    format!("{:08x}", digest(settings.to_string().as_bytes()) >> 32).into()
}

impl Index {
    pub fn learned(&self, class: &str) -> Option<&Learned> {
        self.learned.get(class).or_else(|| Some(&self.classes.get(class)?.status.learned))
    }

    /// A hash that changes with whatever could make a blueprint's nodes come up again.
    pub fn edition(&self, class: &str, blueprint: &Blueprint) -> Text {
        let generation = self.classes.get(class).map(|class| class.metadata.generation);
        edition_of(&serde_json::json!([blueprint.recipe, blueprint.version, generation]))
    }

    pub fn stopped_blueprints<'a>(
        &'a self,
        class: &'a str,
    ) -> impl Iterator<Item = &'a FailingBlueprint> {
        let failing =
            self.learned(class).into_iter().flat_map(|learned| &learned.failing_blueprints);
        failing.filter(move |failing| failing.is_stopped() && self.is_unchanged(class, failing))
    }

    /// Whether the blueprint still exists as it was when its nodes failed.
    fn is_unchanged(&self, class: &str, failing: &FailingBlueprint) -> bool {
        let Some(resolution) = self.offers.classes.get(class) else { return false };
        resolution.blueprints.iter().any(|blueprint| {
            *blueprint.name() == failing.name && self.edition(class, blueprint) == failing.edition
        })
    }

    pub(super) fn is_catalog_in_use(&self, name: &str) -> bool {
        let mut references = self.classes.values().flat_map(|class| &class.spec.catalog_ref);
        references.any(|reference| reference.name == name)
    }

    /// What one NodeClass has learned of the cloud holds for all, as they share a subscription and
    /// a region.
    pub fn launch_limits(&self, now: Timestamp) -> LaunchLimits {
        // Adding up the usage takes a pass over all claims, which only a quota makes necessary.
        let usage = LazyCell::new(|| QuotaUsage::of(self));
        let mut quotas = Vec::new();
        let mut unavailable = Vec::new();
        let mut suspects = Vec::new();
        let mut refusing_families = BTreeMap::<_, BTreeSet<_>>::new();
        for learned in self.classes.keys().filter_map(|class| self.learned(class)) {
            for quota in learned.quotas.iter().filter(|quota| quota.backoff.is_active(now)) {
                quotas.push(usage.remaining_of_learned(quota));
                refusing_families.entry(quota.capacity_type).or_default().extend(&quota.family);
            }
            let active = learned.suspects.iter().filter(|it| it.backoff.is_active(now));
            suspects.extend(active.map(|it| it.scope.clone()));
            unavailable
                .extend(learned.shortages.iter().filter(|it| it.backoff.is_active(now)).cloned());
        }
        for (name, catalog) in self.catalogs.iter().filter(|(name, _)| self.is_catalog_in_use(name))
        {
            for quota in &catalog.spec.quotas {
                quotas.push(usage.remaining_of_imported(name, quota, &catalog.status.quota_shares));
            }
        }
        for instance_type_set in
            self.offers.classes.values().flat_map(|class| &class.instance_type_sets)
        {
            let Some(limit) = instance_type_set.max_machines else { continue };
            let why = format!(
                "another node would exceed the max-size annotation of {}",
                instance_type_set.blueprint
            );
            let quota_key =
                QuotaKey::Machines { blueprint: instance_type_set.blueprint.clone(), class: None };
            quotas.push(usage.remaining(quota_key, limit, why));
        }
        for class in self.classes.keys() {
            for failing in self.stopped_blueprints(class) {
                quotas.push(usage.remaining_probes(class, failing, now));
            }
        }
        quotas.extend(self.remaining_caps());
        // A subscription in which two families lack quota often has it for hardly any.
        refusing_families.retain(|_, families| families.len() >= 2);
        let proven_families =
            refusing_families.into_keys().map(|it| (it, self.families_in_use())).collect();
        LaunchLimits {
            shortages: unavailable,
            remaining_quotas: quotas,
            suspects,
            proven_families,
            ceilings: self.ceilings(),
            spot_risks: self.spot_risks(now),
            cover: self.cover(&self.commitments(now)),
        }
    }

    /// The quota families of the templates' own sizes, and of all Nodes.
    fn families_in_use(&self) -> BTreeSet<Text> {
        let classes = || self.offers.classes.values();
        let of_templates =
            classes().flat_map(|it| &it.blueprints).flat_map(|it| it.template_size());
        let of_nodes =
            self.nodes.values().flat_map(|it| it.metadata.labels.value(keys::INSTANCE_TYPE));
        let names: BTreeSet<_> = of_templates.chain(of_nodes).collect();
        let listed = classes()
            .flat_map(|class| &class.instance_type_sets)
            .flat_map(|instance_type_set| instance_type_set.instance_types.iter())
            .filter(|size| names.contains(size.name.as_str()))
            .filter_map(|size| size.quota.family.clone());
        let built_in = names.iter().filter_map(|name| Size::named(name)?.quota().family);
        listed.chain(built_in).collect()
    }
}
