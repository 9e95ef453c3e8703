//! What holds launches back besides the pools' own limits: shortages, quotas, caps, and blueprints that fail or are full.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{fact::Claim, index::Index, pools::capacity_type};
use crate::{
    api::{
        catalog::{CapacityType, Quota, QuotaShare},
        condition::{INITIALIZED, REGISTERED},
        learned::{FailingBlueprint, Learned, UnavailableOffering},
    },
    capi::{blueprint::Blueprint, failure::ProviderError},
    catalog::{InstanceType, InstanceTypes, Offering, QuotaDraw, azure::Size, quota_family},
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

/// A machine, as far as it draws on a pot.
#[derive(Clone, Copy)]
pub struct QuotaConsumer<'a> {
    pub class: &'a str,
    pub blueprint: &'a str,
    pub capacity_type: CapacityType,
    pub draw: &'a QuotaDraw,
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
            Self::Machines { blueprint, class } => (blueprint == machine.blueprint
                && class.as_deref().is_none_or(|class| class == machine.class))
            .into(),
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
    /// For a pod that it stands in the way of.
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LaunchLimits {
    pub shortages: Vec<UnavailableOffering>,
    pub remaining_quotas: Vec<RemainingQuota>,
}

impl LaunchLimits {
    /// The provider's words.
    pub fn shortage(
        &self,
        menu: &InstanceTypes,
        size: &InstanceType,
        offering: &Offering,
    ) -> Option<&str> {
        self.shortages
            .iter()
            .find(|it| it.scope.covers(menu, size, offering))
            .map(|it| it.setback.message.as_str())
    }
}

/// Our claims that have or will have a machine, each with what it draws.
pub struct QuotaUsage<'a>(Vec<(&'a Claim, QuotaDraw)>);

impl<'a> QuotaUsage<'a> {
    pub fn of(index: &'a Index) -> Self {
        let menus = index.offers.classes.values().flat_map(|class| &class.menus);
        let listed: BTreeMap<_, _> = menus
            .flat_map(|menu| menu.instance_types.iter())
            .map(|it| (&it.name, &it.quota))
            .collect();
        let draw = |claim: &Claim| {
            let size = claim.metadata.labels.get(keys::INSTANCE_TYPE);
            let known = size.and_then(|size| {
                listed.get(size).copied().cloned().or_else(|| Size::named(size).map(Size::quota))
            });
            known.unwrap_or_else(|| QuotaDraw {
                family: None,
                cpus: claim.status.capacity.amount(CPU).whole_units(),
            })
        };
        // A VM holds its quota until it is gone, and one may be made as soon as there is bootstrap data.
        let may_have_vm = |claim: &Claim| {
            let trouble = index
                .infrastructure_of(claim)
                .and_then(|(it, profile)| it.report.trouble(profile, &[]));
            let is_wanted = !claim.metadata.is_deleting()
                || index.machine_of(claim).is_some_and(|it| it.has_bootstrap_data);
            is_wanted && !matches!(trouble, Some(ProviderError::Refused(_)))
        };
        let holding = index
            .our_claims()
            .filter(|claim| claim.status.node_name.is_some() || may_have_vm(claim));
        Self(holding.map(|claim| (&**claim, draw(claim))).collect())
    }

    pub fn charged(&self, quota_key: &QuotaKey) -> impl Iterator<Item = (&'a Claim, i64)> {
        let charges = self.0.iter().map(|(claim, draw)| {
            let (class, blueprint) = (
                &claim.spec.node_class_ref.name,
                claim.metadata.annotations.value(keys::BLUEPRINT),
            );
            let machine = QuotaConsumer {
                class,
                blueprint: blueprint.unwrap_or_default(),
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

    /// An export's usage includes our nodes of that time, which are taken to be those at its first sight.
    pub fn share(&self, quota: &Quota, recorded: &[QuotaShare]) -> QuotaShare {
        let known = recorded.iter().find(|share| share.quota == *quota).cloned();
        known.unwrap_or_else(|| QuotaShare {
            quota: quota.clone(),
            own: self.total(&QuotaKey::of(quota)),
        })
    }
}

fn describe(capacity_type: CapacityType, family: Option<&Text>) -> String {
    family.map_or_else(
        || format!("the total {capacity_type} quota"),
        |family| format!("the {capacity_type} quota of {family}"),
    )
}

impl Index {
    pub fn learned(&self, class: &str) -> Option<&Learned> {
        self.learned.get(class).or_else(|| Some(&self.classes.get(class)?.status.learned))
    }

    /// Changes with whatever could make a blueprint's nodes come up again.
    pub fn edition(&self, class: &str, blueprint: &Blueprint) -> Text {
        let generation = self.classes.get(class).map(|class| class.metadata.generation);
        let parts = serde_json::json!([blueprint.lineage.recipe(), blueprint.version, generation]);
        format!("{:08x}", digest(parts.to_string().as_bytes()) >> 32).into()
    }

    pub fn stopped_blueprints<'a>(
        &'a self,
        class: &'a str,
    ) -> impl Iterator<Item = &'a FailingBlueprint> {
        let failing =
            self.learned(class).into_iter().flat_map(|learned| &learned.failing_blueprints);
        failing.filter(move |failing| {
            let mut blueprints =
                self.offers.classes.get(class).into_iter().flat_map(|it| &it.blueprints);
            failing.is_stopped()
                && blueprints.any(|it| {
                    *it.name() == failing.name && self.edition(class, it) == failing.edition
                })
        })
    }

    /// What one NodeClass has learned of the cloud holds for all, as they share a subscription and a region.
    pub fn launch_limits(&self, now: Timestamp) -> LaunchLimits {
        let (mut launch_limits, quota_usage) =
            (LaunchLimits::default(), std::cell::LazyCell::new(|| QuotaUsage::of(self)));
        let mut remaining_quota = |quota_key: QuotaKey, most: i64, why| {
            launch_limits.remaining_quotas.push(RemainingQuota {
                left: most.saturating_sub(quota_usage.total(&quota_key)),
                quota_key,
                why,
            })
        };
        let learned = || self.classes.keys().filter_map(|class| self.learned(class));
        for quota in learned().flat_map(|it| &it.quotas).filter(|it| it.setback.holds_at(now)) {
            let why = format!(
                "{} is used up: {}",
                describe(quota.capacity_type, quota.family.as_ref()),
                quota.setback.message
            );
            remaining_quota(
                QuotaKey::Cpus { capacity_type: quota.capacity_type, family: quota.family.clone() },
                quota.cpus,
                why,
            );
        }
        for (name, catalog) in &self.catalogs {
            let is_used = self
                .classes
                .values()
                .any(|it| it.spec.catalog_ref.as_ref().is_some_and(|it| it.name == *name));
            for quota in catalog.spec.quotas.iter().filter(|_| is_used) {
                let others = quota
                    .used
                    .saturating_sub(quota_usage.share(quota, &catalog.status.quota_shares).own)
                    .max(0);
                let why = format!(
                    "another node would exceed {} in InstanceCatalog {name}: {} vCPUs, of which others use {others}",
                    describe(quota.capacity_type, quota.family.as_ref()),
                    quota.limit
                );
                remaining_quota(QuotaKey::of(quota), quota.limit.saturating_sub(others), why);
            }
        }
        for menu in self.offers.classes.values().flat_map(|class| &class.menus) {
            if let Some(most) = menu.most_machines {
                let why = format!(
                    "another node would exceed the max-size annotation of {}",
                    menu.blueprint
                );
                remaining_quota(
                    QuotaKey::Machines { blueprint: menu.blueprint.clone(), class: None },
                    most,
                    why,
                );
            }
        }
        for class in self.classes.keys() {
            launch_limits.remaining_quotas.extend(
                self.stopped_blueprints(class).map(|it| probe(class, it, &quota_usage, now)),
            );
        }
        launch_limits.remaining_quotas.extend(self.cap_rations());
        launch_limits.shortages = learned()
            .flat_map(|it| &it.shortages)
            .filter(|it| it.setback.holds_at(now))
            .cloned()
            .collect();
        launch_limits
    }
}

/// One machine, unless one is on its way or the last has only just failed.
fn probe(
    class: &ClassName,
    failing: &FailingBlueprint,
    quota_usage: &QuotaUsage,
    now: Timestamp,
) -> RemainingQuota {
    let quota_key =
        QuotaKey::Machines { blueprint: failing.name.clone(), class: Some(class.clone()) };
    // An earlier node that registered and never got further may stay for good, and must not hold the probe back.
    let is_awaited = |(claim, _): (&Claim, i64)| {
        let (conditions, is_probe) =
            (&claim.status.conditions, claim.metadata.created() >= failing.setback.since.0);
        !claim.metadata.is_deleting()
            && !conditions.is_true(if is_probe { INITIALIZED } else { REGISTERED })
    };
    let may_go = !failing.setback.holds_at(now) && !quota_usage.charged(&quota_key).any(is_awaited);
    RemainingQuota { quota_key, left: may_go.into(), why: failing.explanation() }
}
