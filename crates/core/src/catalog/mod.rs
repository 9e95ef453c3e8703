//! Sizes, what they cost, and how much of each is left for pods.

pub mod azure;
pub mod kubelet;
pub mod listing;
pub mod overlay;

use std::{
    collections::BTreeMap,
    hash::Hash,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use crate::{
    api::catalog::CapacityType,
    model::{
        Text, intern::Interner, labels::Labels, price::Price, quantity::Resources, taint::Taint,
    },
};

/// The nodes that one set of templates can make.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InstanceTypes {
    pub blueprint: Text,
    /// What the templates themselves put on every node.
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// From [`shared_sizes`].
    pub instance_types: Arc<Vec<InstanceType>>,
    /// Why each of the catalog's other sizes is missing.
    pub left_out: BTreeMap<Text, &'static str>,
    /// Empty for the cluster's default one.
    pub subnet: Text,
    /// What its MachineDeployment's max-size annotation leaves for us.
    pub most_machines: Option<i64>,
}

/// A size, as one set of templates would launch it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct InstanceType {
    pub name: Text,
    /// From [`shared_labels`].
    pub labels: Arc<Labels>,
    pub capacity: Resources,
    pub allocatable: Resources,
    /// By CSI driver.
    pub volume_limits: Resources,
    pub quota: QuotaDraw,
    pub offerings: Vec<Offering>,
}

type Shared<T> = LazyLock<Mutex<Interner<T>>>;

fn share<T: Eq + Hash>(all: &Shared<T>, value: T) -> Arc<T> {
    let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
    // Nothing tells when a menu goes, so each new use stands for an old one that may have ended.
    all.released();
    all.share(value.into())
}

/// A size's labels are most of a menu, and the same in all of a region's blueprints and clusters.
pub fn shared_labels(labels: Labels) -> Arc<Labels> {
    static ALL: Shared<Labels> = LazyLock::new(Mutex::default);
    share(&ALL, labels)
}

/// The clusters of a fleet mostly have their templates in common.
pub fn shared_sizes(mut sizes: Vec<InstanceType>) -> Arc<Vec<InstanceType>> {
    static ALL: Shared<Vec<InstanceType>> = LazyLock::new(Mutex::default);
    sizes.shrink_to_fit();
    share(&ALL, sizes)
}

impl InstanceType {
    /// Against a cap. A catalog cannot make a known size count for less.
    pub fn counted_cpus(&self) -> i64 {
        azure::Size::named(&self.name).map_or(0, |size| size.quota().cpus).max(self.quota.cpus)
    }
}

/// What one machine takes of the provider's quotas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct QuotaDraw {
    /// From [`quota_family`].
    pub family: Option<Text>,
    pub cpus: i64,
}

/// The form to compare by. Azure's exports disagree about case and spaces.
pub fn quota_family(name: &str) -> Text {
    name.replace(' ', "").to_ascii_lowercase().into()
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reservation {
    pub id: Text,
    /// `None` if its machines may be in any of several zones.
    pub zone: Option<Text>,
    pub count: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Offering {
    /// `None` is outside every zone.
    pub zone: Option<Text>,
    pub capacity_type: CapacityType,
    pub price: Price,
    pub reservation: Option<Box<Reservation>>,
    /// The labels that follow from zone and capacity type.
    pub labels: Arc<Labels>,
}

/// The labels of a node that does not exist yet, without copying them.
#[derive(Clone, Copy)]
pub struct ProspectiveNode<'a> {
    /// From the pool and the templates.
    pub given: &'a Labels,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
}

impl<'a> ProspectiveNode<'a> {
    pub fn label(&self, key: &str) -> Option<&'a str> {
        let (offering, instance_type) = (&self.offering.labels, &self.instance_type.labels);
        offering.value(key).or_else(|| instance_type.value(key)).or_else(|| self.given.value(key))
    }

    pub fn labels(&self) -> Labels {
        let mut labels = Labels::clone(&self.instance_type.labels);
        labels.overlay(&self.offering.labels);
        labels.underlay(self.given);
        labels
    }
}

/// One size in one zone at one capacity type.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OfferingId {
    pub instance_type: Text,
    pub zone: Option<Text>,
    pub capacity_type: CapacityType,
}

impl OfferingId {
    pub fn of(instance_type: &InstanceType, offering: &Offering) -> Self {
        Self {
            instance_type: instance_type.name.clone(),
            zone: offering.zone.clone(),
            capacity_type: offering.capacity_type,
        }
    }
}

impl std::fmt::Display for OfferingId {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.capacity_type, self.instance_type)?;
        self.zone.iter().try_for_each(|zone| write!(f, " in zone {zone}"))
    }
}
