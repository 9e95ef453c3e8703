//! From a catalog to the node types that one template can launch in one cluster.

use std::{collections::BTreeMap, sync::Arc};

use super::azure::{self, MachineSpec};
use crate::{
    api::{catalog::InstanceType, node_class::Kubelet},
    catalog::{
        NodeType, Offering,
        azure::{DISK_DRIVER, Size},
    },
    model::{
        Text, keys,
        quantity::{Amount, Resources},
    },
};

/// Where a cluster can put machines.
#[derive(Clone, Debug, Default)]
pub struct Location {
    pub region: Option<Text>,
    /// `None` is wherever the catalog says. An empty list is outside every zone.
    pub failure_domains: Option<Vec<Text>>,
}

impl Location {
    fn zones(&self, offered: &[Text]) -> Vec<Option<Text>> {
        if offered.is_empty() || self.failure_domains.as_ref().is_some_and(Vec::is_empty) {
            return vec![None];
        }
        let is_ours = |zone: &&Text| match (&self.failure_domains, &self.region) {
            (Some(domains), Some(region)) => domains.iter().any(|domain| **zone == format!("{region}-{domain}")),
            _ => true,
        };
        offered.iter().filter(is_ours).cloned().map(Some).collect()
    }
}

#[derive(Default)]
pub struct Sizing {
    pub node_types: Vec<NodeType>,
    /// Why each of the catalog's other sizes is missing.
    pub left_out: BTreeMap<Text, &'static str>,
}

impl Sizing {
    /// Without a template, every size is taken to boot, from a 128 GiB disk.
    pub fn new(
        catalog: &[InstanceType],
        location: &Location,
        template: Option<MachineSpec>,
        kubelet: &Kubelet,
    ) -> Self {
        let mut sizing = Self::default();
        let mut label_sets = BTreeMap::new();
        let mut zone_lists = BTreeMap::new();
        for size in catalog {
            let facts = Size::named(&size.name);
            let arch = size.labels.value(keys::ARCH).or(facts.map(|facts| facts.arch)).unwrap_or("amd64");
            let mut offerings = Vec::new();
            for offered in &size.offerings {
                let capacity_type = offered.capacity_type;
                for zone in &*zone_lists.entry(&offered.zones).or_insert_with(|| location.zones(&offered.zones)) {
                    let labels = (label_sets.entry((zone.clone(), capacity_type)))
                        .or_insert_with(|| Arc::new(azure::offering_labels(zone.as_ref(), capacity_type)));
                    offerings.push(Offering {
                        zone: zone.clone(),
                        capacity_type,
                        price: offered.price,
                        reservation: offered.reservation.clone(),
                        labels: labels.clone(),
                    });
                }
            }
            let refusal = match template {
                Some(template) if template.arch() != arch => Some(
                    "another architecture than the template's image (arm64 needs an explicit image and an arm64 vmSize)",
                ),
                Some(template) => facts.and_then(|facts| template.refuses(facts)),
                None => facts.and_then(|facts| MachineSpec(&serde_json::Value::Null).refuses(facts)),
            };
            if let Some(reason) = refusal.or(offerings.is_empty().then_some("not offered in the cluster's zones")) {
                sizing.left_out.insert(size.name.clone(), reason);
                continue;
            }

            let mut labels = size.labels.clone();
            labels.set(keys::INSTANCE_TYPE, &size.name);
            labels.set(keys::ARCH, arch);
            labels.set(keys::OS, template.map(MachineSpec::os).or(size.labels.value(keys::OS)).unwrap_or("linux"));
            let zone_prefix = || Some(offerings.first()?.zone.as_ref()?.rsplit_once('-')?.0);
            if let Some(region) = location.region.as_deref().or_else(zone_prefix) {
                labels.set(keys::REGION, region);
            }
            let mut volume_limits = size.volume_limits.clone();
            volume_limits.underlay(&facts.map(Size::volume_limits).unwrap_or_default());
            if let Some(template) = template.filter(|_| volume_limits.contains(DISK_DRIVER)) {
                volume_limits.deduct(&Resources::from_iter([(DISK_DRIVER, Amount::units(template.data_disks()))]));
            }
            let capacity = kubelet.capacity(size, template.map_or(Amount::mebibytes(128 << 10), MachineSpec::os_disk));
            let allocatable = kubelet.allocatable(&capacity, &size.overhead);
            let name = size.name.clone();
            sizing.node_types.push(NodeType { name, labels, capacity, allocatable, volume_limits, offerings });
        }
        sizing
    }
}
