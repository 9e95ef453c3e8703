//! How much of a machine the kubelet leaves for pods.

use crate::{
    api::{
        catalog::InstanceTypeSpec,
        node_class::{Kubelet, Threshold},
    },
    model::quantity::{Amount, EPHEMERAL_STORAGE, HUGE_PAGES_PREFIX, MEMORY, PODS, Resources},
};

pub const DEFAULT_MAX_PODS: i32 = 110;

impl Kubelet {
    /// The kubelet's defaults on Windows, where only the memory eviction threshold differs.
    pub fn on_windows() -> Self {
        Self {
            eviction_hard: [("memory.available", "500Mi".into())].into_iter().collect(),
            ..Self::default()
        }
    }

    /// These settings, except where `overrides` sets a value of its own.
    pub fn overridden_by(&self, overrides: &Self) -> Self {
        let mut merged = self.clone();
        merged.max_pods = overrides.max_pods.or(self.max_pods);
        merged.kube_reserved.overlay(&overrides.kube_reserved);
        merged.system_reserved.overlay(&overrides.system_reserved);
        merged.eviction_hard.overlay(&overrides.eviction_hard);
        merged
    }

    pub fn capacity(&self, instance_type: &InstanceTypeSpec, os_disk: Amount) -> Resources {
        let mut capacity = instance_type.capacity.clone();
        // The boot partition and the file system's own tables take about 4% of the disk.
        let file_system = Amount::mebibytes((os_disk.whole_units() >> 20) * 96 / 100);
        capacity.underlay(&Resources::from_iter([
            (PODS, Amount::units(DEFAULT_MAX_PODS.into())),
            (EPHEMERAL_STORAGE, file_system),
        ]));
        if let Some(pods) = self.max_pods {
            capacity.insert(PODS, Amount::units(pods.into()));
        }
        capacity
    }

    /// The part of `capacity` that pods can have. For each resource that a catalog's `overhead`
    /// names, that overhead is reserved, unless these settings reserve more.
    pub fn allocatable(&self, capacity: &Resources, overhead: &Resources) -> Resources {
        let mut reserved = self.kube_reserved.clone();
        reserved.add(&self.system_reserved);
        let signals = [
            (MEMORY, "memory.available", Threshold::Fixed(Amount::mebibytes(100))),
            (EPHEMERAL_STORAGE, "nodefs.available", Threshold::Percent(10.0)),
        ];
        for (resource, signal, default) in signals {
            let configured = self.eviction_hard.value(signal).and_then(|text| text.parse().ok());
            let threshold = match configured {
                Some(threshold) => threshold,
                // A catalog's overhead already includes the default threshold.
                None if overhead.contains(resource) => Threshold::Fixed(Amount::ZERO),
                None => default,
            };
            let margin = threshold.amount_of(capacity.amount(resource));
            reserved.insert(resource, reserved.amount(resource).plus(margin));
        }
        reserved.raise_to(overhead);
        let mut allocatable = capacity.clone();
        allocatable.deduct(&reserved);
        allocatable.retain(|resource, _| capacity.contains(resource));
        subtract_huge_pages(&mut allocatable, capacity);
        allocatable
    }
}

impl Threshold {
    fn amount_of(self, capacity: Amount) -> Amount {
        match self {
            Self::Fixed(amount) => amount,
            Self::Percent(percent) => {
                Amount::units((capacity.whole_units() as f64 * percent / 100.0).ceil() as i64)
            }
        }
    }
}

/// Subtracts the huge pages in `added` from allocatable memory, out of which they are carved.
pub fn subtract_huge_pages(allocatable: &mut Resources, added: &Resources) {
    for (resource, amount) in added.iter() {
        if resource.starts_with(HUGE_PAGES_PREFIX) {
            allocatable.insert(MEMORY, allocatable.amount(MEMORY).minus(*amount).max(Amount::ZERO));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn allocatable_follows_the_settings_and_the_catalog() {
        let capacity =
            from_value(json!({"cpu": 4, "memory": "10000Mi", "hugepages-2Mi": "1000Mi"})).unwrap();
        let cases = [
            (json!({}), json!({}), "4", "8900Mi"),
            (json!({}), json!({"cpu": "140m", "memory": "50Mi"}), "3860m", "8950Mi"),
            (
                json!({"kubeReserved": {"cpu": 1}, "systemReserved": {"cpu": 1}}),
                json!({"cpu": "140m"}),
                "2",
                "8900Mi",
            ),
            (json!({"evictionHard": {"memory.available": "5%"}}), json!({}), "4", "8500Mi"),
        ];
        for (kubelet, overhead, cpu, memory) in cases {
            let kubelet: Kubelet = from_value(kubelet).unwrap();
            let left = kubelet.allocatable(&capacity, &from_value(overhead).unwrap());
            assert_eq!(
                [left.amount("cpu").to_string(), left.amount("memory").to_string()],
                [cpu, memory]
            );
        }
    }
}
