//! Resources as short vectors, and what each target has free for pending pods.
//!
//! This is the data for kube-scheduler's NodeResourcesFit and NodeVolumeLimits filters. Only the
//! resources and CSI drivers that pending pods use get a dimension, which keeps the vectors short.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use karpenter_capi_core::{
    model::{
        Text,
        quantity::{Amount, CPU, MEMORY, PODS, Resources},
    },
    state::{
        fact::Daemon,
        snapshot::{NodeView, SERVED_AMOUNT, Snapshot},
    },
};
use smallvec::SmallVec;

use super::{
    devices::DeviceSupply,
    targets::{SoftTaints, TargetId, TargetSet, Targets},
};

/// One amount for each dimension, in thousandths.
pub type ResourceVector = SmallVec<[i64; 4]>;

/// The index of the `pods` resource. The first three dimensions are always cpu, memory and pods.
pub const POD_SLOTS: usize = 2;

/// This is far above any real attach limit, and small enough to add up safely.
const UNLIMITED_VOLUMES: i64 = Amount::units(1_000_000).0;

#[inline]
pub fn fits(requests: &[i64], free: &[i64]) -> bool {
    requests.iter().zip(free).all(|(requested, free)| requested <= free)
}

/// The largest share of `free` that `requests` takes in any dimension.
pub fn dominant_share(requests: &[i64], free: &[i64]) -> f64 {
    requests
        .iter()
        .zip(free)
        .map(|(requested, free)| *requested as f64 / (*free).max(1) as f64)
        .fold(0.0, f64::max)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dimension {
    Resource(Text),
    /// The attached volumes of one CSI driver.
    Volumes(Text),
    /// One of the limits that the devices set. These dimensions come last.
    Devices(usize),
}

pub struct FreeCapacity<'a> {
    pub dimensions: IndexSet<Dimension>,
    /// Each DaemonSet, with the targets that it runs on.
    pub daemons: Vec<(&'a Daemon, TargetSet)>,
    pub devices: DeviceSupply<'a>,
    /// One row for each target, with one amount for each dimension.
    amounts: Vec<i64>,
}

impl<'a> FreeCapacity<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        targets: &Targets,
        requested: BTreeSet<&Text>,
        drivers: BTreeSet<&Text>,
    ) -> Self {
        let mut daemons: Vec<_> = snapshot
            .daemons
            .iter()
            .map(|daemon| (daemon, daemon_targets(daemon, targets)))
            .collect();
        let devices = DeviceSupply::new(snapshot, targets, &mut daemons);
        let mut dimensions = dimensions(targets, requested, drivers);
        dimensions.extend((0..devices.dimension_count()).map(Dimension::Devices));
        let mut capacity = Self { dimensions, daemons, devices, amounts: Vec::new() };
        capacity.amounts = capacity.compute_amounts(targets);
        capacity
    }

    /// The requests of each DaemonSet's pod on the target.
    pub fn daemon_requests<'s>(
        &'s self,
        targets: &'s Targets,
        target: TargetId,
    ) -> impl Iterator<Item = &'s Resources> {
        let running = self.daemons.iter().filter(move |(_, runs_on)| runs_on.contains(target));
        running.map(move |(daemon, _)| {
            observed_requests(daemon, targets, target).unwrap_or(&daemon.shape.requests)
        })
    }

    fn compute_amounts(&self, targets: &Targets) -> Vec<i64> {
        let usual_requests: Vec<_> =
            self.daemons.iter().map(|(daemon, _)| self.vector(&daemon.shape.requests)).collect();
        let mut amounts = Vec::with_capacity(targets.len() * self.dimensions.len());
        for target in 0..targets.len() {
            let mut overhead = ResourceVector::from_elem(0, self.dimensions.len());
            for ((daemon, runs_on), usual) in self.daemons.iter().zip(&usual_requests) {
                if !runs_on.contains(target) {
                    continue;
                }
                let observed = observed_requests(daemon, targets, target).map(|it| self.vector(it));
                for (sum, requested) in overhead.iter_mut().zip(observed.as_ref().unwrap_or(usual))
                {
                    *sum = sum.saturating_add(*requested);
                }
            }
            let dimensions = self.dimensions.iter().zip(overhead);
            if let Some(node) = targets.node_at(target) {
                amounts.extend(dimensions.map(|(dimension, overhead)| match dimension {
                    Dimension::Resource(name) => free_resource(node, name, overhead),
                    Dimension::Volumes(driver) => free_attachments(node, driver),
                    Dimension::Devices(at) => self.devices.free(*at, target).0,
                }));
            } else {
                let offer = &targets.offers[target];
                let allocatable = offer.allocatable();
                amounts.extend(dimensions.map(|(dimension, overhead)| match dimension {
                    // The offer's devices decide how many pods with such a resource fit.
                    Dimension::Resource(name)
                        if self.devices.serves(name) && !allocatable.contains(name) =>
                    {
                        SERVED_AMOUNT.0
                    }
                    Dimension::Devices(at) => self.devices.free(*at, target).0,
                    Dimension::Resource(name) => {
                        let for_pods =
                            allocatable.amount(name).minus(offer.static_pods().amount(name));
                        for_pods.0.saturating_sub(overhead)
                    }
                    Dimension::Volumes(driver) => volume_limit(offer.volume_limit(driver)),
                }));
            }
        }
        amounts
    }

    /// Converts `requests` to this problem's dimensions, with no volumes or devices.
    pub fn vector(&self, requests: &Resources) -> ResourceVector {
        let amount = |dimension: &Dimension| match dimension {
            Dimension::Resource(name) => requests.amount(name).0,
            Dimension::Volumes(_) | Dimension::Devices(_) => 0,
        };
        self.dimensions.iter().map(amount).collect()
    }

    /// What is left for pending pods after DaemonSets and bound pods. An offer that is too small
    /// for its DaemonSets has a negative amount.
    #[inline]
    pub fn at(&self, target: TargetId) -> &[i64] {
        let width = self.dimensions.len();
        &self.amounts[target * width..][..width]
    }
}

fn dimensions(
    targets: &Targets,
    requested: BTreeSet<&Text>,
    drivers: BTreeSet<&Text>,
) -> IndexSet<Dimension> {
    let has_limit = |driver: &Text| {
        targets.offers.iter().any(|offer| offer.volume_limit(driver).is_some())
            || targets.nodes.iter().any(|node| node.volume_limits.contains(driver))
    };
    let resources =
        [CPU, MEMORY, PODS].map(Text::from).into_iter().chain(requested.into_iter().cloned());
    let limited_drivers = drivers.into_iter().filter(|driver| has_limit(driver)).cloned();
    resources.map(Dimension::Resource).chain(limited_drivers.map(Dimension::Volumes)).collect()
}

fn free_resource(node: &NodeView, name: &Text, daemon_overhead: i64) -> i64 {
    let usage = &node.node_usage;
    // DaemonSet pods that are not bound to the node yet will still need their room.
    let unbound_daemons = (daemon_overhead - usage.used_by_daemons.amount(name).0).max(0);
    let unused = node.allocatable.amount(name).minus(usage.used.amount(name));
    unused.0.saturating_sub(unbound_daemons).max(0)
}

fn free_attachments(node: &NodeView, driver: &Text) -> i64 {
    let attached = node.attachments.iter().filter(|volume| volume.driver == *driver).count();
    let limit = volume_limit(node.volume_limits.get(driver).copied());
    (limit - Amount::units(attached as i64).0).max(0)
}

fn volume_limit(limit: Option<Amount>) -> i64 {
    limit.map_or(UNLIMITED_VOLUMES, |limit| limit.0)
}

/// What the DaemonSet's pod requested on earlier nodes like the target, if that was unforeseen.
fn observed_requests<'s>(
    daemon: &Daemon,
    targets: &'s Targets,
    target: TargetId,
) -> Option<&'s Resources> {
    let expected = match targets.node_at(target) {
        Some(node) => node.expected.as_deref(),
        None => targets.offers[target].expected,
    };
    expected?.daemon_sets.get(&daemon.name)
}

/// The targets on which a DaemonSet's pod takes room.
fn daemon_targets(daemon: &Daemon, targets: &Targets) -> TargetSet {
    let shape = &daemon.shape;
    let observed = targets.set_where(|target| observed_requests(daemon, targets, target).is_some());
    let allowed = targets.and(
        &targets.or(&targets.selected_by(shape), &observed),
        &targets.tolerated_by(&shape.tolerations, SoftTaints::Ignore),
    );
    let extended: Vec<_> = shape
        .requests
        .keys()
        .filter(|name| ![CPU, MEMORY, PODS].contains(&name.as_str()))
        .collect();
    if extended.is_empty() {
        return allowed;
    }
    // The pod never starts on a node that lacks a resource altogether, so it takes no room there.
    let has_all = |allocatable: &Resources| {
        extended.iter().all(|name| allocatable.amount(name) > Amount::ZERO)
    };
    targets.set_of(allowed.bits().ones().filter(|target| match targets.node_at(*target) {
        Some(node) => has_all(&node.allocatable),
        None => has_all(&targets.offers[*target].allocatable()),
    }))
}
