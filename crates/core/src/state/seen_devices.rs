//! The devices that the next node will have: from the catalog at first, and then from the
//! ResourceSlices of real nodes.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{fact::NodeRow, index::Index};
use crate::{
    api::{
        condition::stored_time,
        devices::{Attribute, DeviceSpec},
        learned::{Learned, SeenDevices},
    },
    catalog::{InstanceType, azure::Size},
    devices::Device,
    model::{Text, keys, names::ClassName, quantity::Resources},
};

pub const NVIDIA_DRIVER: &str = "gpu.nvidia.com";
pub const NVIDIA_GPU: &str = "nvidia.com/gpu";
/// A slice holds no more.
const MAX_SEEDED_GPUS: i64 = 128;
/// This limit on the entries of all sizes together keeps the NodeClass small.
const MAX_STORED_DEVICES: usize = 400;
const COMPARED_NODES: usize = 3;

/// The devices that a new node of this pool and size is expected to publish.
pub fn predict(seen: &[SeenDevices], pool: &str, size: &InstanceType) -> Vec<Device> {
    let own = seen.iter().find(|it| it.node_pool == pool && it.instance_type == size.name);
    let mut devices = own.map(|it| Device::all_of(&it.devices)).unwrap_or_default();
    let mut described = Device::all_of(&size.devices);
    if described.iter().all(|it| it.model.driver != NVIDIA_DRIVER) {
        let gpus = size.capacity.amount(NVIDIA_GPU).whole_units().clamp(0, MAX_SEEDED_GPUS);
        if gpus > 0 {
            described.extend(vec![gpu_of(seen, size); gpus as usize]);
        }
    }
    described.retain(|it| devices.iter().all(|seen| seen.model.driver != it.model.driver));
    devices.extend(described.into_iter().map(Device::partly_known));
    devices
}

/// The sizes of one series have the same card, so what one has shown holds for the others.
fn gpu_of(seen: &[SeenDevices], size: &InstanceType) -> Device {
    let shows_same_card = |other: &SeenDevices| {
        let facts = Size::named(&other.instance_type).map(Size::instance_type);
        let is_same = |key| {
            let theirs = facts.as_ref().and_then(|it| it.labels.get(key));
            theirs.is_some() && theirs == size.labels.get(key)
        };
        other.instance_type == size.name
            || [keys::SKU_SERIES, keys::SKU_GPU_NAME, keys::SIZE_CLASS].into_iter().all(is_same)
    };
    let whole_gpu = Attribute::text("gpu");
    for other in seen.iter().filter(|it| shows_same_card(it)) {
        let mut gpus = Device::all_of(&other.devices);
        gpus.retain(|it| it.attribute("gpu.nvidia.com/type") == Some(&whole_gpu));
        let Some(first) = gpus.first() else { continue };
        let mut common = first.model.attributes.clone();
        common.retain(|name, value| gpus.iter().all(|gpu| gpu.attribute(name) == Some(value)));
        return Device::new(&NVIDIA_DRIVER.into(), &common, &first.model.capacity);
    }
    Device::new(&NVIDIA_DRIVER.into(), &[("type".into(), whole_gpu)].into(), &Resources::default())
}

/// What holds for the next node too. Of a serial number that is only which devices share it.
fn describe(devices: &[Device]) -> Vec<DeviceSpec> {
    let mut values = Vec::new();
    let mut specs = Vec::<DeviceSpec>::new();
    for Device { model, own, .. } in devices.iter().filter(|it| !it.model.is_partition) {
        let mut attributes = model.attributes.clone();
        for (name, value) in own {
            let number = values.iter().position(|it| *it == value).unwrap_or(values.len());
            if number == values.len() {
                values.push(value);
            }
            attributes.insert(name.clone(), Attribute::text(number.to_string()));
        }
        let capacity = model.capacity.clone();
        let spec = DeviceSpec { driver: model.driver.clone(), count: 1, attributes, capacity };
        match specs.last_mut() {
            Some(last) if last.count < 128 && (DeviceSpec { count: 1, ..last.clone() }) == spec => {
                last.count += 1;
            }
            _ => specs.push(spec),
        }
    }
    specs
}

fn count(devices: &[DeviceSpec]) -> usize {
    devices.iter().map(|it| usize::from(it.count)).sum()
}

impl Index {
    pub fn seen_devices(&self) -> Vec<SeenDevices> {
        let names: BTreeSet<_> = self.classes.keys().chain(self.learned.keys()).collect();
        let learned = names.into_iter().filter_map(|name| self.learned(name));
        learned.flat_map(|it| it.devices.clone()).collect()
    }

    /// A node counts from the moment that its slices exist. Until it is initialized, its pod would
    /// otherwise get a second node of the size that has just proved wrong.
    pub(super) fn observe_devices(&self, by_class: &mut BTreeMap<ClassName, Learned>) {
        if self.devices.slices.is_empty() {
            return;
        }
        let mut by_kind = BTreeMap::<_, Vec<&NodeRow>>::new();
        for node in self.nodes.values() {
            let labels = &node.metadata.labels;
            if let Some(kind) = labels.get(keys::NODE_POOL).zip(labels.get(keys::INSTANCE_TYPE))
                && !self.devices.drivers_on(&node.metadata.name).is_empty()
            {
                by_kind.entry(kind).or_default().push(node);
            }
        }
        for ((pool, size), mut nodes) in by_kind {
            let class =
                self.pools.get(pool.as_str()).map(|it| &it.spec.template.spec.node_class_ref);
            let Some(learned) = class.and_then(|class| by_class.get_mut(&class.name)) else {
                continue;
            };
            nodes.sort_by_key(|node| Reverse(node.metadata.created()));
            nodes.truncate(COMPARED_NODES);
            self.record_devices(&mut learned.devices, pool, size, &nodes);
        }
        for learned in by_class.values_mut() {
            learned.devices.retain(|it| self.pools.contains_key(it.node_pool.as_str()));
            learned.devices.sort_by_key(|it| Reverse(it.since.0));
            let mut stored = 0;
            learned.devices.retain(|it| {
                stored += it.devices.len();
                stored <= MAX_STORED_DEVICES
            });
        }
    }

    /// What two of the newest nodes agree on counts. Without that, a node that has lost a device must
    /// not make every later one look small, so the one with the most devices counts.
    fn record_devices(
        &self,
        all: &mut Vec<SeenDevices>,
        pool: &Text,
        size: &Text,
        nodes: &[&NodeRow],
    ) {
        let of_node = |node: &&NodeRow| SeenDevices {
            node_pool: pool.clone(),
            instance_type: size.clone(),
            devices: describe(&self.devices.on_node(&node.metadata.name, &BTreeSet::new())),
            since: stored_time(node.metadata.created()),
        };
        let shown: Vec<_> = nodes.iter().map(of_node).collect();
        let known = all.iter().position(|it| it.node_pool == *pool && it.instance_type == *size);
        let is_shown_twice =
            |seen: &&SeenDevices| shown.iter().filter(|it| it.devices == seen.devices).count() > 1;
        let most = shown
            .iter()
            .chain(known.map(|at| &all[at]))
            .min_by_key(|it| Reverse(count(&it.devices)));
        let Some(best) = shown.iter().find(is_shown_twice).or(most).cloned() else { return };
        match known {
            Some(at) if all[at].devices != best.devices => all[at] = best,
            None if !best.devices.is_empty() => all.push(best),
            _ => {}
        }
    }
}
