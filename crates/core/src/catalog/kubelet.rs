//! How much of a machine the kubelet leaves for pods.

use crate::{
    api::{
        catalog::InstanceTypeSpec,
        node_class::{Kubelet, Threshold},
    },
    model::quantity::{Amount, EPHEMERAL_STORAGE, HUGE_PAGES_PREFIX, MEMORY, PODS, Resources},
};

const DEFAULT_MAX_PODS: i64 = 110;

impl Kubelet {
    /// The one default that differs there.
    pub fn on_windows() -> Self {
        Self {
            eviction_hard: [("memory.available", "500Mi".into())].into_iter().collect(),
            ..Self::default()
        }
    }

    /// These settings, with what `over` sets laid on top.
    pub fn overridden_by(&self, over: &Self) -> Self {
        let mut merged = self.clone();
        merged.max_pods = over.max_pods.or(self.max_pods);
        merged.kube_reserved.overlay(&over.kube_reserved);
        merged.system_reserved.overlay(&over.system_reserved);
        merged.eviction_hard.overlay(&over.eviction_hard);
        merged
    }

    pub fn capacity(&self, size: &InstanceTypeSpec, os_disk: Amount) -> Resources {
        let mut capacity = size.capacity.clone();
        // The boot partition and the file system's own tables take about 4% of the disk.
        let file_system = Amount::mebibytes((os_disk.whole_units() >> 20) * 96 / 100);
        capacity.underlay(&Resources::from_iter([
            (PODS, Amount::units(DEFAULT_MAX_PODS)),
            (EPHEMERAL_STORAGE, file_system),
        ]));
        if let Some(pods) = self.max_pods {
            capacity.insert(PODS, Amount::units(pods.into()));
        }
        capacity
    }

    /// A catalog's `overhead` stands for the resources that it names, unless these settings hold back more.
    pub fn allocatable(&self, capacity: &Resources, overhead: &Resources) -> Resources {
        let mut held = self.kube_reserved.clone();
        held.add(&self.system_reserved);
        let signals = [
            (MEMORY, "memory.available", Threshold::Fixed(Amount::mebibytes(100))),
            (EPHEMERAL_STORAGE, "nodefs.available", Threshold::Percent(10.0)),
        ];
        for (resource, signal, default) in signals {
            let configured = self.eviction_hard.value(signal).and_then(|text| text.parse().ok());
            let margin = match configured.or((!overhead.contains(resource)).then_some(default)) {
                Some(Threshold::Fixed(amount)) => amount,
                Some(Threshold::Percent(percent)) => Amount::units(
                    (capacity.amount(resource).whole_units() as f64 * percent / 100.0).ceil()
                        as i64,
                ),
                None => Amount::ZERO,
            };
            held.insert(resource, held.amount(resource).plus(margin));
        }
        held.raise_to(overhead);
        let mut allocatable = capacity.clone();
        allocatable.deduct(&held);
        allocatable.retain(|resource, _| capacity.contains(resource));
        without_huge_pages(&mut allocatable, capacity);
        allocatable
    }
}

/// Huge pages are carved out of ordinary memory.
pub fn without_huge_pages(allocatable: &mut Resources, added: &Resources) {
    for (_, pages) in added.iter().filter(|(resource, _)| resource.starts_with(HUGE_PAGES_PREFIX)) {
        allocatable.insert(MEMORY, allocatable.amount(MEMORY).minus(*pages).max(Amount::ZERO));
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
