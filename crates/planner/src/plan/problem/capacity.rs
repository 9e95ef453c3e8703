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
        snapshot::{NodeView, Snapshot},
    },
};
use smallvec::SmallVec;

use super::targets::{SoftTaints, TargetId, TargetSet, Targets};

/// One amount for each dimension, in thousandths.
pub type ResourceVector = SmallVec<[i64; 4]>;

/// The index of the `pods` resource. The first three dimensions are always cpu, memory and pods.
pub const POD_SLOTS: usize = 2;

/// This is far above any real attach limit, and small enough to add up safely.
const UNLIMITED_VOLUMES: i64 = Amount::units(1_000_000).0;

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
}

pub struct FreeCapacity<'a> {
    pub dimensions: IndexSet<Dimension>,
    /// Each DaemonSet, with the targets that it runs on.
    pub daemons: Vec<(&'a Daemon, TargetSet)>,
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
        let daemons = snapshot
            .daemons
            .iter()
            .filter(|daemon| !daemon.shape.uses_resource_claims)
            .map(|daemon| (daemon, daemon_targets(daemon, targets)))
            .collect();
        let dimensions = dimensions(targets, requested, drivers);
        let mut capacity = Self { dimensions, daemons, amounts: Vec::new() };
        capacity.amounts = capacity.compute_amounts(targets);
        capacity
    }

    fn compute_amounts(&self, targets: &Targets) -> Vec<i64> {
        let daemon_requests: Vec<_> =
            self.daemons.iter().map(|(daemon, _)| self.vector(&daemon.shape.requests)).collect();
        let mut amounts = Vec::with_capacity(targets.len() * self.dimensions.len());
        for target in 0..targets.len() {
            let daemon_overhead = |dimension: usize| {
                self.daemons
                    .iter()
                    .zip(&daemon_requests)
                    .filter(|((_, runs_on), _)| runs_on.contains(target))
                    .fold(0i64, |sum, (_, requests)| sum.saturating_add(requests[dimension]))
            };
            let dimensions = self.dimensions.iter().enumerate();
            if let Some(node) = targets.node_at(target) {
                amounts.extend(dimensions.map(|(index, dimension)| match dimension {
                    Dimension::Resource(name) => free_resource(node, name, daemon_overhead(index)),
                    Dimension::Volumes(driver) => free_attachments(node, driver),
                }));
            } else {
                let offer = &targets.offers[target];
                let allocatable = offer.allocatable();
                amounts.extend(dimensions.map(|(index, dimension)| match dimension {
                    Dimension::Resource(name) => {
                        allocatable.amount(name).0 - daemon_overhead(index)
                    }
                    Dimension::Volumes(driver) => {
                        volume_limit(&offer.instance_type.volume_limits, driver)
                    }
                }));
            }
        }
        amounts
    }

    /// Converts `requests` to this problem's dimensions, with no volumes.
    pub fn vector(&self, requests: &Resources) -> ResourceVector {
        let amount = |dimension: &Dimension| match dimension {
            Dimension::Resource(name) => requests.amount(name).0,
            Dimension::Volumes(_) => 0,
        };
        self.dimensions.iter().map(amount).collect()
    }

    /// What is left for pending pods after DaemonSets and bound pods. An offer that is too small
    /// for its DaemonSets has a negative amount.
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
        targets.offers.iter().any(|offer| offer.instance_type.volume_limits.contains(driver))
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
    (volume_limit(&node.volume_limits, driver) - Amount::units(attached as i64).0).max(0)
}

fn volume_limit(limits: &Resources, driver: &Text) -> i64 {
    limits.get(driver).map_or(UNLIMITED_VOLUMES, |limit| limit.0)
}

/// The targets on which a DaemonSet's pod takes room.
fn daemon_targets(Daemon { shape, .. }: &Daemon, targets: &Targets) -> TargetSet {
    let allowed = targets.and(
        &targets.selected_by(shape),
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
