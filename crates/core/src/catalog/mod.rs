//! Instance types, what they cost, and how much of each is left for pods.

pub mod azure;
pub mod commitments;
pub mod kubelet;
pub mod listing;
pub mod overlay;

use std::{
    collections::BTreeMap,
    fmt,
    hash::Hash,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use self::commitments::{PlanRates, Vm};
use crate::{
    api::{catalog::CapacityType, devices::DeviceSpec},
    model::{
        Text,
        intern::Interner,
        labels::Labels,
        price::{Price, PriceParts},
        quantity::Resources,
        taint::Taint,
    },
};

/// The instance types that one blueprint, which is a set of templates, can launch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InstanceTypes {
    pub blueprint: Text,
    /// The labels that the templates themselves put on every node.
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// The list is interned by [`shared_instance_types`].
    pub instance_types: Arc<Vec<InstanceType>>,
    /// Why each of the catalog's other instance types is missing.
    pub left_out: BTreeMap<Text, &'static str>,
    /// An empty name stands for the cluster's default subnet.
    pub subnet: Text,
    /// How many Machines the max-size annotation of the blueprint's MachineDeployment leaves for
    /// us.
    pub max_machines: Option<i64>,
    /// What the static pods in the bootstrap template request together.
    pub static_pods: Resources,
    /// How many pods a node has addresses for, if that is fewer than its kubelet would take.
    pub max_pods: Option<i32>,
    /// The most that the template pays for a spot VM.
    pub max_spot_price: Option<Price>,
    /// Whether the template's VMs are created without the capability for ultra disks.
    pub lacks_ultra_disks: bool,
    /// Whether the catalog puts every size in every zone, for want of better knowledge.
    pub are_zones_assumed: bool,
}

/// An instance type, as one blueprint would launch it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct InstanceType {
    pub name: Text,
    /// The labels are interned by [`shared_labels`].
    pub labels: Arc<Labels>,
    pub capacity: Resources,
    pub allocatable: Resources,
    /// How many volumes can be attached, by CSI driver.
    pub volume_limits: Resources,
    pub devices: Vec<DeviceSpec>,
    pub quota: QuotaCost,
    pub plan_rates: PlanRates,
    /// The percentage of its spot VMs that the cloud says it takes back in an hour.
    pub evicted_percent: u8,
    pub offerings: Vec<Offering>,
}

type GlobalInterner<T> = LazyLock<Mutex<Interner<T>>>;

fn intern<T: Eq + Hash>(interner: &GlobalInterner<T>, value: T) -> Arc<T> {
    let mut interner = interner.lock().unwrap_or_else(PoisonError::into_inner);
    // Nothing reports when a value is dropped, so each new use counts as the end of an old one.
    interner.released();
    interner.share(value.into())
}

/// Interns an instance type's labels. They take most of its memory, and are the same in all
/// blueprints and clusters of a region.
pub fn shared_labels(labels: Labels) -> Arc<Labels> {
    static INTERNER: GlobalInterner<Labels> = LazyLock::new(Mutex::default);
    intern(&INTERNER, labels)
}

/// Interns a list of instance types, because the clusters of a fleet mostly have the same
/// templates.
pub fn shared_instance_types(mut instance_types: Vec<InstanceType>) -> Arc<Vec<InstanceType>> {
    static INTERNER: GlobalInterner<Vec<InstanceType>> = LazyLock::new(Mutex::default);
    instance_types.shrink_to_fit();
    intern(&INTERNER, instance_types)
}

impl InstanceTypes {
    pub fn is_windows(&self) -> bool {
        self.instance_types.first().is_some_and(|it| it.labels.is_windows())
    }
}

impl InstanceType {
    /// Whether it has GPUs or other devices.
    pub fn is_accelerated(&self) -> bool {
        self.capacity.iter().any(|(name, amount)| name.contains('/') && amount.0 > 0)
            || !self.devices.is_empty()
    }

    /// Returns `None` for an offering that no commitment covers.
    pub fn as_vm(&self, offering: &Offering) -> Option<Vm> {
        (offering.capacity_type == CapacityType::OnDemand).then(|| Vm {
            size: self.name.clone(),
            compute: offering.parts.compute,
            plan_rates: self.plan_rates,
        })
    }

    /// The vCPUs that count against a cluster's cap. A catalog cannot make a built-in size count
    /// for less than it really has.
    pub fn counted_cpus(&self) -> i64 {
        azure::Size::named(&self.name).map_or(0, |size| size.quota().cpus).max(self.quota.cpus)
    }
}

/// What one machine takes of the provider's quotas.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct QuotaCost {
    /// The name is normalized by [`quota_family`].
    pub family: Option<Text>,
    pub cpus: i64,
}

/// The form in which quota families are compared. Azure's exports disagree about case and spaces.
pub fn quota_family(name: &str) -> Text {
    name.replace(' ', "").to_ascii_lowercase().into()
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reservation {
    pub id: Text,
    /// The zone is `None` if the reserved machines may be in any of several zones.
    pub zone: Option<Text>,
    pub count: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Offering {
    /// `None` means outside every zone.
    pub zone: Option<Text>,
    pub capacity_type: CapacityType,
    pub parts: PriceParts,
    pub reservation: Option<Box<Reservation>>,
    /// The labels that follow from zone and capacity type.
    pub labels: Arc<Labels>,
}

impl Offering {
    pub fn price(&self) -> Price {
        self.parts.total()
    }
}

/// The labels of a node that does not exist yet, without copying them.
#[derive(Clone, Copy)]
pub struct ProspectiveNode<'a> {
    /// The labels that come from the NodePool and the templates.
    pub given: &'a Labels,
    pub instance_type: &'a InstanceType,
    pub offering: &'a Offering,
}

impl<'a> ProspectiveNode<'a> {
    pub fn label(&self, key: &str) -> Option<&'a str> {
        self.offering
            .labels
            .value(key)
            .or_else(|| self.instance_type.labels.value(key))
            .or_else(|| self.given.value(key))
    }

    pub fn labels(&self) -> Labels {
        let mut labels = Labels::clone(&self.instance_type.labels);
        labels.overlay(&self.offering.labels);
        labels.underlay(self.given);
        labels
    }
}

/// One instance type in one zone with one capacity type.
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

impl fmt::Display for OfferingId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.capacity_type, self.instance_type)?;
        if let Some(zone) = &self.zone {
            write!(f, " in zone {zone}")?;
        }
        Ok(())
    }
}
