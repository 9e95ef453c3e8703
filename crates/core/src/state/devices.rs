//! What is kept of DeviceClasses, ResourceClaims, their templates, and ResourceSlices.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{index::Lookup, shape::node_term};
use crate::{
    api::{
        devices::{
            AllocatedDevice, DeviceClaim, DeviceClassSpec, PublishedDevice, ResourceClaimSpec,
            ResourceClaimStatus, ResourcePool, ResourceSliceSpec,
        },
        meta::Lenient,
    },
    devices::{Device, DeviceModel},
    model::{
        Text,
        intern::Interner,
        names::{NamespacedName, NodeName},
        pod::NODE_NAME_FIELD,
        requirement::Requirements,
    },
};

/// Every DeviceClass serves the extended resource of its name behind this prefix.
const IMPLICIT_RESOURCE: &str = "deviceclass.resource.kubernetes.io/";

#[derive(Clone, Debug, PartialEq)]
pub struct DeviceClassRow {
    pub spec: DeviceClassSpec,
    pub created: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ResourceClaimRow {
    pub spec: Arc<DeviceClaim>,
    /// The pod that it was made for from a template, and its name in that pod's spec.
    pub made_for: Option<(Text, Text)>,
    pub allocation: Option<AllocationRow>,
    pub is_deleting: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AllocationRow {
    devices: Vec<AllocatedDevice>,
    /// The claim's pods must run on a node that meets one of these. An empty list allows any node.
    pub terms: Vec<Requirements>,
}

fn is_gpu_driver(driver: &str) -> bool {
    driver.starts_with("gpu.")
}

impl ResourceClaimRow {
    /// How many GPUs the claim holds. Admin access only looks at those of others.
    pub fn held_gpus(&self) -> usize {
        let devices = self.allocation.iter().flat_map(|allocation| &allocation.devices);
        devices.filter(|it| is_gpu_driver(&it.driver) && it.admin_access != Some(true)).count()
    }
}

impl AllocationRow {
    /// The one node that has the devices.
    pub fn node(&self) -> Option<&Text> {
        self.terms.first()?.get(NODE_NAME_FIELD)?.listed()?.first()
    }
}

impl From<Lenient<ResourceClaimSpec, ResourceClaimStatus>> for ResourceClaimRow {
    fn from(
        Lenient { metadata, spec, status }: Lenient<ResourceClaimSpec, ResourceClaimStatus>,
    ) -> Self {
        let pod = metadata.controller().filter(|owner| owner.kind == "Pod");
        let name = metadata.annotations.get("resource.kubernetes.io/pod-claim-name");
        Self {
            spec: spec.devices.into(),
            made_for: pod.map(|pod| pod.name.clone()).zip(name.cloned()),
            allocation: status.allocation.map(|it| AllocationRow {
                devices: it.devices.results,
                terms: it.node_selector.node_selector_terms.iter().map(node_term).collect(),
            }),
            is_deleting: metadata.is_deleting(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SliceRow {
    driver: Text,
    pool: ResourcePool,
    pub node: Option<NodeName>,
    /// For devices that are not a node's own: the nodes that reach them. An empty list stands for all.
    pub terms: Vec<Requirements>,
    /// By name. Tainted devices are left out, as if no claim tolerated them.
    devices: Vec<(Text, Device)>,
}

impl From<ResourceSliceSpec> for SliceRow {
    fn from(spec: ResourceSliceSpec) -> Self {
        let is_usable = |device: &PublishedDevice| {
            !spec.per_device_node_selection && device.taints.iter().all(|it| it.effect == "None")
        };
        let convert = |published: PublishedDevice| {
            let capacity = published.capacity.into_iter().map(|(name, it)| (name, it.value));
            let mut device = Device::new(&spec.driver, &published.attributes, &capacity.collect());
            Arc::make_mut(&mut device.model).is_partition = !published.consumes_counters.is_empty();
            (published.name, device)
        };
        Self {
            devices: spec.devices.into_iter().flatten().filter(is_usable).map(convert).collect(),
            node: spec.node_name.as_ref().filter(|name| !name.is_empty()).map(Into::into),
            terms: spec.node_selector.node_selector_terms.iter().map(node_term).collect(),
            driver: spec.driver,
            pool: spec.pool,
        }
    }
}

/// A driver, a pool and a device's name.
pub type DeviceId<'a> = (&'a Text, &'a Text, &'a Text);

#[derive(Default)]
pub struct DeviceObjects {
    pub classes: BTreeMap<Text, DeviceClassRow>,
    pub templates: BTreeMap<NamespacedName, Arc<DeviceClaim>>,
    pub claims: BTreeMap<NamespacedName, ResourceClaimRow>,
    pub slices: BTreeMap<Text, SliceRow>,
    slices_by_node: Lookup<NodeName, Text>,
    specs: Interner<DeviceClaim>,
    models: Interner<DeviceModel>,
}

impl DeviceObjects {
    pub(super) fn put_claim(&mut self, key: NamespacedName, claim: ResourceClaimRow) {
        self.remove_claim(&key);
        let spec = self.specs.share(claim.spec);
        self.claims.insert(key, ResourceClaimRow { spec, ..claim });
    }

    pub(super) fn remove_claim(&mut self, key: &NamespacedName) {
        if self.claims.remove(key).is_some() {
            self.specs.released();
        }
    }

    pub(super) fn put_slice(&mut self, name: &str, mut slice: SliceRow) {
        self.remove_slice(name);
        for (_, device) in &mut slice.devices {
            device.model = self.models.share(device.model.clone());
        }
        self.slices_by_node.link(slice.node.clone(), name.into());
        self.slices.insert(name.into(), slice);
    }

    pub(super) fn remove_slice(&mut self, name: &str) {
        if let Some((name, slice)) = self.slices.remove_entry(name) {
            self.slices_by_node.unlink(slice.node, &name);
            self.models.released();
        }
    }

    /// The DeviceClass that serves an extended resource. Of several, the newest does.
    pub fn class_serving(&self, resource: &str) -> Option<&Text> {
        if let Some(name) = resource.strip_prefix(IMPLICIT_RESOURCE) {
            return self.classes.get_key_value(name).map(|(name, _)| name);
        }
        let serving = self
            .classes
            .iter()
            .filter(|(_, class)| class.spec.extended_resource_name.as_deref() == Some(resource));
        serving.min_by_key(|(_, class)| Reverse(class.created)).map(|(name, _)| name)
    }

    /// The node's slices that count: those of a pool's newest generation, once all of them exist.
    fn complete_slices(&self, node: &str) -> Vec<&SliceRow> {
        let names = self.slices_by_node.get(&node.into());
        let all: Vec<_> = names.iter().filter_map(|name| self.slices.get(name)).collect();
        let counts = |slice: &&SliceRow| {
            let of_pool = all
                .iter()
                .filter(|it| it.driver == slice.driver && it.pool.name == slice.pool.name);
            let generations: Vec<_> = of_pool.map(|it| it.pool.generation).collect();
            let current = generations.iter().filter(|it| **it == slice.pool.generation);
            generations.iter().max() == Some(&slice.pool.generation)
                && current.count() >= slice.pool.resource_slice_count
        };
        all.iter().copied().filter(counts).collect()
    }

    /// The drivers that have published a complete pool for the node.
    pub fn drivers_on(&self, node: &str) -> BTreeSet<&Text> {
        self.complete_slices(node).into_iter().map(|slice| &slice.driver).collect()
    }

    /// Whether the claim holds devices that only one node has.
    pub fn is_tied_to_node(&self, claim: &NamespacedName) -> bool {
        self.claims.get(claim).and_then(|it| it.allocation.as_ref()?.node()).is_some()
    }

    /// How many of the node's GPUs belong to claims.
    pub fn claimed_gpus(&self, node: &str, allocated: &BTreeSet<DeviceId>) -> usize {
        let slices = self.complete_slices(node).into_iter();
        let of_gpus = slices.filter(|slice| is_gpu_driver(&slice.driver));
        of_gpus.flat_map(|slice| slice.devices(allocated)).filter(|it| it.is_allocated).count()
    }

    pub fn published_gpus(&self, node: &str) -> usize {
        let slices = self.complete_slices(node).into_iter();
        slices.filter(|slice| is_gpu_driver(&slice.driver)).map(|slice| slice.devices.len()).sum()
    }

    pub fn allocated(&self) -> BTreeSet<DeviceId<'_>> {
        let allocations = self.claims.values().filter_map(|claim| claim.allocation.as_ref());
        let held =
            allocations.flat_map(|it| &it.devices).filter(|it| it.admin_access != Some(true));
        held.map(|it| (&it.driver, &it.pool, &it.device)).collect()
    }

    pub fn on_node(&self, node: &str, allocated: &BTreeSet<DeviceId>) -> Vec<Device> {
        self.complete_slices(node).into_iter().flat_map(|slice| slice.devices(allocated)).collect()
    }
}

impl SliceRow {
    pub fn devices(&self, allocated: &BTreeSet<DeviceId>) -> Vec<Device> {
        let with_state = |(name, device): &(Text, Device)| Device {
            is_allocated: allocated.contains(&(&self.driver, &self.pool.name, name)),
            ..device.clone()
        };
        self.devices.iter().map(with_state).collect()
    }
}
