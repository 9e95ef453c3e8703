//! From a catalog to the instance types that one template can launch in one cluster.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    azure::{self, BootRequirements},
    infrastructure::{MachineSpec, SizeSource},
    inventory::items,
    location::Location,
};
use crate::{
    api::{
        catalog::{self as listed, CapacityType, OfferingSpec},
        node_class::{Kubelet, NodeClassSpec},
        profile::ZoneNaming,
    },
    catalog::{
        InstanceType, InstanceTypes, Offering, QuotaCost, Reservation,
        azure::{DISK_DRIVER, Disk, Size},
        listing::Listed,
        quota_family, shared_instance_types, shared_labels,
    },
    model::{
        Text, keys,
        labels::Labels,
        price::Price,
        quantity::{Amount, CPU, Resources},
    },
};

pub struct Sizing<'a> {
    pub class: &'a NodeClassSpec,
    pub location: &'a Location,
    pub kubelet: &'a Kubelet,
    /// Without a template, every size is taken to boot on Azure, from a 128 GiB disk.
    pub template: Option<Template<'a>>,
}

pub struct Template<'a> {
    pub machine: MachineSpec<'a>,
    pub sizes: SizeSource,
    pub boot: Option<BootRequirements<'a>>,
    /// The architecture of the template's image.
    pub arch: &'a str,
    /// The labels that the image decides, such as the operating system.
    pub labels: Labels,
}

/// The offerings of one zone and capacity type share their labels.
type LabelSets = BTreeMap<(Option<Text>, CapacityType), Arc<Labels>>;

pub fn arch_of(Listed { size, facts, .. }: &Listed) -> &str {
    size.labels.value(keys::ARCH).or(facts.as_deref().map(Size::arch)).unwrap_or("amd64")
}

impl Sizing<'_> {
    pub fn instance_types(&self, sizes: &[Listed]) -> InstanceTypes {
        let mut instance_type_set = InstanceTypes::default();
        let mut instance_types = Vec::new();
        let mut label_sets = LabelSets::new();
        for listed in sizes {
            let offerings = match self.incompatibility(listed) {
                Some(reason) => Err(reason),
                None => self.offerings(listed, &mut label_sets),
            };
            match offerings {
                Ok(offerings) => instance_types.push(self.instance_type(listed, offerings)),
                Err(reason) => {
                    instance_type_set.left_out.insert(listed.size.name.clone(), reason);
                }
            }
        }
        InstanceTypes { instance_types: shared_instance_types(instance_types), ..instance_type_set }
    }

    fn boot(&self) -> Option<BootRequirements<'_>> {
        self.template.as_ref()?.boot
    }

    fn is_on_azure(&self) -> bool {
        self.template.as_ref().is_none_or(|template| template.boot.is_some())
    }

    /// Why the template cannot launch this size in any zone.
    fn incompatibility(&self, listed: &Listed) -> Option<&'static str> {
        let arch = arch_of(listed);
        let image = self.class.image_for(arch);
        // Other providers may pick an image by the size themselves.
        let has_image = image.is_some_and(|it| !it.image.is_null() || !self.is_on_azure());
        if self.template.as_ref().is_some_and(|template| template.arch != arch && !has_image) {
            return Some(
                "another architecture than the template's image (spec.images of the NodeClass can \
                 add one, such as arm64)",
            );
        }
        if listed.is_retired {
            return Some("retired by Azure");
        }
        if !self.is_on_azure() {
            return None;
        }
        let facts = listed.facts.as_deref()?;
        if facts.is_below_capz_minimum() {
            return Some("below CAPZ's minimum of 2 vCPUs and 2 GiB");
        }
        self.boot()?.incompatibility(facts, image)
    }

    fn reserved_offerings(&self, size: &str) -> Vec<OfferingSpec> {
        let reservations = self.class.capacity_reservations.iter();
        reservations
            .filter(|reservation| reservation.instance_type == size)
            .map(|reservation| OfferingSpec {
                capacity_type: CapacityType::Reserved,
                zones: reservation.zone.iter().cloned().collect(),
                price: Price(0),
                reservation: Some(listed::Reservation {
                    id: reservation.id.clone(),
                    count: reservation.count,
                }),
            })
            .collect()
    }

    fn offering_labels(&self, zone: Option<&Text>, capacity_type: CapacityType) -> Labels {
        let mut labels = if self.is_on_azure() {
            azure::offering_labels(capacity_type)
        } else {
            Labels::default()
        };
        labels.set(keys::CAPACITY_TYPE, capacity_type.as_str());
        if let Some(zone) = zone {
            labels.set(keys::ZONE, zone);
            if self.location.naming == ZoneNaming::DomainAndSuffix {
                labels.set(keys::REGION, self.location.domain_of(zone));
            }
        }
        labels
    }

    /// Fails with the reason if the size has no offering that the template can launch.
    fn offerings(
        &self,
        listed @ Listed { size, facts, .. }: &Listed,
        label_sets: &mut LabelSets,
    ) -> Result<Vec<Offering>, &'static str> {
        let template = self.template.as_ref();
        let disks = self.boot().map_or(vec![Disk::USUAL], BootRequirements::managed_disks);
        let no_labels = Labels::default();
        let image_labels = template.map_or(&no_labels, |template| &template.labels);
        let is_resized = template.is_none_or(|template| template.sizes == SizeSource::FromCatalog);
        let reserved = if is_resized { self.reserved_offerings(&size.name) } else { Vec::new() };
        let boots_in = |zone: &Option<Text>| match (self.boot(), facts, zone) {
            (Some(boot), Some(facts), Some(zone)) => {
                boot.boots_in(facts, self.location.domain_of(zone))
            }
            _ => true,
        };
        let mut offerings = Vec::new();
        let mut why_none = "not offered with a capacity type that the template's kind can have";
        for offered in size.offerings.iter().chain(&reserved) {
            let capacity_type = offered.capacity_type;
            if is_resized && template.is_some_and(|it| !it.machine.supports(capacity_type)) {
                continue;
            }
            why_none = "not offered in the cluster's zones";
            let parts = listed.price_parts(offered.price, capacity_type, &disks, image_labels);
            for zone in self.location.zones(&offered.zones).into_iter().filter(boots_in) {
                let labels = label_sets
                    .entry((zone.clone(), capacity_type))
                    .or_insert_with(|| Arc::new(self.offering_labels(zone.as_ref(), capacity_type)))
                    .clone();
                let reservation = offered.reservation.as_ref().map(|reservation| {
                    Box::new(Reservation {
                        id: reservation.id.clone(),
                        zone: if offered.zones.len() == 1 { zone.clone() } else { None },
                        count: reservation.count,
                    })
                });
                offerings.push(Offering { zone, capacity_type, parts, reservation, labels });
            }
        }
        offerings.shrink_to_fit();
        if offerings.is_empty() { Err(why_none) } else { Ok(offerings) }
    }

    fn region<'a>(&'a self, offerings: &'a [Offering]) -> Option<&'a str> {
        if self.location.region.is_some() || !self.is_on_azure() {
            return self.location.region.as_deref();
        }
        // An Azure zone is named after its region, as in `eastus-1`.
        let (region, _) = offerings.first()?.zone.as_ref()?.rsplit_once('-')?;
        Some(region)
    }

    fn instance_type(&self, listed: &Listed, offerings: Vec<Offering>) -> InstanceType {
        let size = &listed.size;
        let facts = listed.facts.as_deref();
        let template = self.template.as_ref();
        let mut labels = size.labels.clone();
        labels.set(keys::INSTANCE_TYPE, &size.name);
        labels.set(keys::ARCH, arch_of(listed));
        labels.underlay(&Labels::from_iter([(keys::OS, "linux".into())]));
        if let Some(template) = template {
            labels.overlay(&template.labels);
        }
        if let Some(region) = self.region(&offerings) {
            labels.set(keys::REGION, region);
        }
        let mut volume_limits = size.volume_limits.clone();
        volume_limits.underlay(&facts.map(Size::volume_limits).unwrap_or_default());
        if let Some(boot) = self.boot()
            && volume_limits.contains(DISK_DRIVER)
        {
            let taken = Amount::units(items(&boot.spec["dataDisks"]).len() as i64);
            volume_limits.deduct(&Resources::from_iter([(DISK_DRIVER, taken)]));
        }
        let disk_gib = template.map_or(Disk::USUAL.gib, |template| template.machine.disk_gib());
        let disk = Amount::mebibytes(disk_gib.saturating_mul(1024));
        let capacity = self.kubelet.capacity(size, disk);
        let allocatable = self.kubelet.allocatable(&capacity, &size.overhead);
        let mut quota = match facts {
            Some(facts) => facts.quota(),
            None => QuotaCost { family: None, cpus: capacity.amount(CPU).whole_units() },
        };
        if let Some(family) = &size.quota_family {
            quota.family = Some(quota_family(family));
        }
        let labels = shared_labels(labels);
        InstanceType {
            name: size.name.clone(),
            labels,
            capacity,
            allocatable,
            volume_limits,
            devices: size.devices.clone(),
            quota,
            plan_rates: listed.plan_rates(),
            evicted_percent: listed.evicted_percent(),
            offerings,
        }
    }
}
