//! What holds launches back besides the pools' own limits: shortages, quotas, caps, and blueprints that fail or are full.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{fact::Claim, index::Index, pools::capacity_type};
use crate::{
    api::{
        catalog::{CapacityType, Quota, QuotaShare},
        condition::{INITIALIZED, REGISTERED},
        experience::{Experience, FailingBlueprint, Shortage},
    },
    capi::{blueprint::Blueprint, failure::Trouble},
    catalog::{Menu, NodeType, Offering, QuotaDraw, azure::Size, quota_family},
    model::{
        Text, keys,
        names::{ClassName, digest},
        quantity::CPU,
    },
};

/// Something that machines use up.
#[derive(Clone, Debug, PartialEq)]
pub enum Pot {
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
pub struct Drawer<'a> {
    pub class: &'a str,
    pub blueprint: &'a str,
    pub capacity_type: CapacityType,
    pub draw: &'a QuotaDraw,
}

impl Pot {
    fn of(quota: &Quota) -> Self {
        Self::Cpus { capacity_type: quota.capacity_type, family: quota.family.as_deref().map(quota_family) }
    }

    pub fn charge(&self, machine: Drawer) -> i64 {
        match self {
            Self::Cpus { capacity_type, family } => {
                let applies =
                    *capacity_type == machine.capacity_type && (family.is_none() || *family == machine.draw.family);
                if applies { machine.draw.cpus } else { 0 }
            }
            Self::Machines { blueprint, class } => {
                (blueprint == machine.blueprint && class.as_deref().is_none_or(|class| class == machine.class)).into()
            }
            Self::AllCpus => machine.draw.cpus,
            Self::AllMachines => 1,
        }
    }
}

impl std::fmt::Display for Pot {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Cpus { capacity_type, family: Some(family) } => write!(f, "{capacity_type} sizes of {family}"),
            Self::Cpus { capacity_type, family: None } => write!(f, "all {capacity_type} sizes"),
            Self::Machines { blueprint, .. } => write!(f, "machines from {blueprint}"),
            Self::AllCpus | Self::AllMachines => f.write_str("all sizes"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ration {
    pub pot: Pot,
    pub left: i64,
    /// For a pod that it stands in the way of.
    pub why: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restraints {
    pub shortages: Vec<Shortage>,
    pub rations: Vec<Ration>,
}

impl Restraints {
    /// The provider's words.
    pub fn shortage(&self, menu: &Menu, size: &NodeType, offering: &Offering) -> Option<&str> {
        self.shortages.iter().find(|it| it.scope.covers(menu, size, offering)).map(|it| it.setback.message.as_str())
    }
}

/// Our claims that have or will have a machine, each with what it draws.
pub struct Holdings<'a>(Vec<(&'a Claim, QuotaDraw)>);

impl<'a> Holdings<'a> {
    pub fn of(index: &'a Index) -> Self {
        let menus = index.offers.classes.values().flat_map(|class| &class.menus);
        let listed: BTreeMap<_, _> =
            menus.flat_map(|menu| menu.node_types.iter()).map(|it| (&it.name, &it.quota)).collect();
        let draw = |claim: &Claim| {
            let size = claim.metadata.labels.get(keys::INSTANCE_TYPE);
            let known =
                size.and_then(|size| listed.get(size).copied().cloned().or_else(|| Size::named(size).map(Size::quota)));
            known.unwrap_or_else(|| QuotaDraw { family: None, cpus: claim.status.capacity.amount(CPU).whole_units() })
        };
        // A VM holds its quota until it is gone, and one may be made as soon as there is bootstrap data.
        let may_have_vm = |claim: &Claim| {
            let trouble = index.infrastructure_of(claim).and_then(|(it, profile)| it.report.trouble(profile, &[]));
            let is_wanted =
                !claim.metadata.is_deleting() || index.machine_of(claim).is_some_and(|it| it.has_bootstrap_data);
            is_wanted && !matches!(trouble, Some(Trouble::Refused(_)))
        };
        let holding = index.our_claims().filter(|claim| claim.status.node_name.is_some() || may_have_vm(claim));
        Self(holding.map(|claim| (&**claim, draw(claim))).collect())
    }

    pub fn charged(&self, pot: &Pot) -> impl Iterator<Item = (&'a Claim, i64)> {
        let charges = self.0.iter().map(|(claim, draw)| {
            let (class, blueprint) =
                (&claim.spec.node_class_ref.name, claim.metadata.annotations.value(keys::BLUEPRINT));
            let machine =
                Drawer { class, blueprint: blueprint.unwrap_or_default(), capacity_type: capacity_type(claim), draw };
            (*claim, pot.charge(machine))
        });
        charges.filter(|(_, charge)| *charge > 0)
    }

    fn total(&self, pot: &Pot) -> i64 {
        self.charged(pot).fold(0, |sum, (_, charge)| sum.saturating_add(charge))
    }

    /// An export's usage includes our nodes of that time, which are taken to be those at its first sight.
    pub fn share(&self, quota: &Quota, recorded: &[QuotaShare]) -> QuotaShare {
        let known = recorded.iter().find(|share| share.quota == *quota).cloned();
        known.unwrap_or_else(|| QuotaShare { quota: quota.clone(), own: self.total(&Pot::of(quota)) })
    }
}

fn describe(capacity_type: CapacityType, family: Option<&Text>) -> String {
    family.map_or_else(
        || format!("the total {capacity_type} quota"),
        |family| format!("the {capacity_type} quota of {family}"),
    )
}

impl Index {
    pub fn experience(&self, class: &str) -> Option<&Experience> {
        self.learned.get(class).or_else(|| Some(&self.classes.get(class)?.status.learned))
    }

    /// Changes with whatever could make a blueprint's nodes come up again.
    pub fn edition(&self, class: &str, blueprint: &Blueprint) -> Text {
        let generation = self.classes.get(class).map(|class| class.metadata.generation);
        let parts = serde_json::json!([blueprint.lineage.recipe(), blueprint.version, generation]);
        format!("{:08x}", digest(parts.to_string().as_bytes()) >> 32).into()
    }

    pub fn stopped_blueprints<'a>(&'a self, class: &'a str) -> impl Iterator<Item = &'a FailingBlueprint> {
        let failing = self.experience(class).into_iter().flat_map(|learned| &learned.failing_blueprints);
        failing.filter(move |failing| {
            let mut blueprints = self.offers.classes.get(class).into_iter().flat_map(|it| &it.blueprints);
            failing.is_stopped()
                && blueprints.any(|it| *it.name() == failing.name && self.edition(class, it) == failing.edition)
        })
    }

    /// What one NodeClass has learned of the cloud holds for all, as they share a subscription and a region.
    pub fn restraints(&self, now: Timestamp) -> Restraints {
        let (mut restraints, holdings) = (Restraints::default(), std::cell::LazyCell::new(|| Holdings::of(self)));
        let mut ration = |pot: Pot, most: i64, why| {
            restraints.rations.push(Ration { left: most.saturating_sub(holdings.total(&pot)), pot, why })
        };
        let learned = || self.classes.keys().filter_map(|class| self.experience(class));
        for quota in learned().flat_map(|it| &it.quotas).filter(|it| it.setback.holds_at(now)) {
            let why = format!(
                "{} is used up: {}",
                describe(quota.capacity_type, quota.family.as_ref()),
                quota.setback.message
            );
            ration(Pot::Cpus { capacity_type: quota.capacity_type, family: quota.family.clone() }, quota.cpus, why);
        }
        for (name, catalog) in &self.catalogs {
            let is_used =
                self.classes.values().any(|it| it.spec.catalog_ref.as_ref().is_some_and(|it| it.name == *name));
            for quota in catalog.spec.quotas.iter().filter(|_| is_used) {
                let others = quota.used.saturating_sub(holdings.share(quota, &catalog.status.quota_shares).own).max(0);
                let why = format!(
                    "another node would exceed {} in InstanceCatalog {name}: {} vCPUs, of which others use {others}",
                    describe(quota.capacity_type, quota.family.as_ref()),
                    quota.limit
                );
                ration(Pot::of(quota), quota.limit.saturating_sub(others), why);
            }
        }
        for menu in self.offers.classes.values().flat_map(|class| &class.menus) {
            if let Some(most) = menu.most_machines {
                let why = format!("another node would exceed the max-size annotation of {}", menu.blueprint);
                ration(Pot::Machines { blueprint: menu.blueprint.clone(), class: None }, most, why);
            }
        }
        for class in self.classes.keys() {
            restraints.rations.extend(self.stopped_blueprints(class).map(|it| probe(class, it, &holdings, now)));
        }
        restraints.rations.extend(self.cap_rations());
        restraints.shortages =
            learned().flat_map(|it| &it.shortages).filter(|it| it.setback.holds_at(now)).cloned().collect();
        restraints
    }
}

/// One machine, unless one is on its way or the last has only just failed.
fn probe(class: &ClassName, failing: &FailingBlueprint, holdings: &Holdings, now: Timestamp) -> Ration {
    let pot = Pot::Machines { blueprint: failing.name.clone(), class: Some(class.clone()) };
    // An earlier node that registered and never got further may stay for good, and must not hold the probe back.
    let is_awaited = |(claim, _): (&Claim, i64)| {
        let (conditions, is_probe) = (&claim.status.conditions, claim.metadata.created() >= failing.setback.since.0);
        !claim.metadata.is_deleting() && !conditions.is_true(if is_probe { INITIALIZED } else { REGISTERED })
    };
    let may_go = !failing.setback.holds_at(now) && !holdings.charged(&pot).any(is_awaited);
    Ration { pot, left: may_go.into(), why: failing.explanation() }
}
