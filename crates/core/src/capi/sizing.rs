//! From a catalog to the node types that one template can launch in one cluster.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    azure::{self, Boot},
    infrastructure::{MachineSpec, Sizes},
    inventory::items,
    location::Location,
};
use crate::{
    api::{
        catalog::{self as listed, CapacityType, OfferingSpec},
        node_class::{Kubelet, NodeClassSpec},
    },
    catalog::{
        InstanceType, InstanceTypes, Offering, QuotaDraw, Reservation,
        azure::{DISK_DRIVER, Size},
        listing::Listed,
        quota_family, shared_labels, shared_sizes,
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
    /// Without one, every size is taken to boot on Azure, from a 128 GiB disk.
    pub template: Option<Template<'a>>,
}

pub struct Template<'a> {
    pub machine: MachineSpec<'a>,
    pub sizes: Sizes,
    pub boot: Option<Boot<'a>>,
    /// That of its image.
    pub arch: &'a str,
    /// What the image decides, such as the operating system.
    pub labels: Labels,
}

/// Offerings share them.
type LabelSets = BTreeMap<(Option<Text>, CapacityType), Arc<Labels>>;

pub fn arch_of(Listed { size, facts, .. }: &Listed) -> &str {
    size.labels.value(keys::ARCH).or(facts.as_deref().map(Size::arch)).unwrap_or("amd64")
}

impl Sizing<'_> {
    pub fn menu(&self, sizes: &[Listed]) -> InstanceTypes {
        let (mut menu, mut instance_types, mut label_sets) =
            (InstanceTypes::default(), Vec::new(), LabelSets::new());
        for listed in sizes {
            let offerings =
                self.refusal(listed).map_or_else(|| self.offerings(listed, &mut label_sets), Err);
            match offerings {
                Ok(offerings) => instance_types.push(self.instance_type(listed, offerings)),
                Err(reason) => drop(menu.left_out.insert(listed.size.name.clone(), reason)),
            }
        }
        InstanceTypes { instance_types: shared_sizes(instance_types), ..menu }
    }

    fn boot(&self) -> Option<Boot<'_>> {
        self.template.as_ref()?.boot
    }

    fn is_on_azure(&self) -> bool {
        self.template.as_ref().is_none_or(|template| template.boot.is_some())
    }

    fn refusal(&self, listed: &Listed) -> Option<&'static str> {
        let (arch, facts) =
            (arch_of(listed), listed.facts.as_deref().filter(|_| self.is_on_azure()));
        let image = self.class.image_for(arch);
        // Other providers may pick an image by the size themselves.
        let has_image = image.is_some_and(|it| !it.image.is_null() || !self.is_on_azure());
        if self.template.as_ref().is_some_and(|template| template.arch != arch && !has_image) {
            return Some(
                "another architecture than the template's image (spec.images of the NodeClass can add one, such as arm64)",
            );
        }
        if listed.is_retired {
            return Some("retired by Azure");
        }
        if facts?.is_below_capz_minimum() {
            return Some("below CAPZ's minimum of 2 vCPUs and 2 GiB");
        }
        self.boot()?.refuses(facts?, image)
    }

    fn reserved(&self, size: &str) -> impl Iterator<Item = OfferingSpec> {
        self.class.capacity_reservations.iter().filter(move |it| it.instance_type == size).map(
            |it| OfferingSpec {
                capacity_type: CapacityType::Reserved,
                zones: it.zone.iter().cloned().collect(),
                price: Price(0),
                reservation: Some(listed::Reservation { id: it.id.clone(), count: it.count }),
            },
        )
    }

    fn offerings(
        &self,
        Listed { size, facts, .. }: &Listed,
        sets: &mut LabelSets,
    ) -> Result<Vec<Offering>, &'static str> {
        let template = self.template.as_ref();
        let is_resized = template.is_none_or(|it| it.sizes == Sizes::FromCatalog);
        let reserved: Vec<_> = self.reserved(&size.name).filter(|_| is_resized).collect();
        let can_be = |it: &&OfferingSpec| {
            !is_resized || template.is_none_or(|own| own.machine.can_be(it.capacity_type))
        };
        let boots_in = |zone: &Option<Text>| match (self.boot(), facts, zone) {
            (Some(boot), Some(facts), Some(zone)) => {
                boot.boots_in(facts, self.location.domain_of(zone))
            }
            _ => true,
        };
        let (mut offerings, mut why_none) =
            (Vec::new(), "not offered with a capacity type that the template's kind can have");
        for offered in size.offerings.iter().chain(&reserved).filter(can_be) {
            let capacity_type = offered.capacity_type;
            why_none = "not offered in the cluster's zones";
            for zone in self.location.zones(&offered.zones).into_iter().filter(boots_in) {
                let labels = sets.entry((zone.clone(), capacity_type)).or_insert_with(|| {
                    let mut labels = if self.is_on_azure() {
                        azure::offering_labels(capacity_type)
                    } else {
                        Labels::default()
                    };
                    labels.set(keys::CAPACITY_TYPE, capacity_type.as_str());
                    zone.iter().for_each(|zone| labels.set(keys::ZONE, zone));
                    Arc::new(labels)
                });
                let reservation =
                    offered.reservation.as_ref().map(|listed::Reservation { id, count }| {
                        let zone = zone.clone().filter(|_| offered.zones.len() == 1);
                        Box::new(Reservation { id: id.clone(), zone, count: *count })
                    });
                offerings.push(Offering {
                    zone,
                    capacity_type,
                    price: offered.price,
                    reservation,
                    labels: labels.clone(),
                });
            }
        }
        offerings.shrink_to_fit();
        if offerings.is_empty() { Err(why_none) } else { Ok(offerings) }
    }

    fn instance_type(&self, listed: &Listed, offerings: Vec<Offering>) -> InstanceType {
        let (size, facts, template) =
            (&listed.size, listed.facts.as_deref(), self.template.as_ref());
        let mut labels = size.labels.clone();
        labels.set(keys::INSTANCE_TYPE, &size.name);
        labels.set(keys::ARCH, arch_of(listed));
        labels.underlay(&Labels::from_iter([(keys::OS, "linux".into())]));
        template.iter().for_each(|template| labels.overlay(&template.labels));
        let zone_prefix = || {
            Some(
                offerings
                    .first()?
                    .zone
                    .as_ref()
                    .filter(|_| self.is_on_azure())?
                    .rsplit_once('-')?
                    .0,
            )
        };
        if let Some(region) = self.location.region.as_deref().or_else(zone_prefix) {
            labels.set(keys::REGION, region);
        }
        let mut volume_limits = size.volume_limits.clone();
        volume_limits.underlay(&facts.map(Size::volume_limits).unwrap_or_default());
        if let Some(boot) = self.boot().filter(|_| volume_limits.contains(DISK_DRIVER)) {
            let taken = Amount::units(items(&boot.spec["dataDisks"]).len() as i64);
            volume_limits.deduct(&Resources::from_iter([(DISK_DRIVER, taken)]));
        }
        let disk = Amount::mebibytes(
            template.map_or(128, |it| it.machine.disk_gib()).saturating_mul(1024),
        );
        let capacity = self.kubelet.capacity(size, disk);
        let allocatable = self.kubelet.allocatable(&capacity, &size.overhead);
        let known = facts.map_or_else(
            || QuotaDraw { family: None, cpus: capacity.amount(CPU).whole_units() },
            Size::quota,
        );
        let quota = QuotaDraw {
            family: size.quota_family.as_deref().map(quota_family).or(known.family),
            ..known
        };
        let labels = shared_labels(labels);
        InstanceType {
            name: size.name.clone(),
            labels,
            capacity,
            allocatable,
            volume_limits,
            quota,
            offerings,
        }
    }
}
