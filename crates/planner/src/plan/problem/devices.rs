//! Turns pods' resource claims into sets of targets, and into further dimensions of capacity.
//!
//! This is the data for kube-scheduler's DynamicResources filter. Each demand is allocated once on each
//! distinct set of devices. That shows whether it fits there at all, and which devices would do for it.
//! Every such group of devices then gives a limit: the pods that depend on the group take no more
//! devices than it has. Limits that weigh all demands alike share a dimension, so nodes of identical
//! GPUs need only one.

use std::collections::BTreeSet;

use indexmap::{IndexMap, IndexSet};
use karpenter_capi_core::{
    devices::{Allocation, Allocator, ClaimUsage, Device, DeviceDemand},
    model::{Text, quantity::Amount},
    state::{
        fact::Daemon,
        seen_devices,
        snapshot::{PendingPod, Snapshot},
    },
};
use rustc_hash::FxHashMap;

use super::targets::{TargetId, TargetSet, Targets};

/// An index into the distinct demands.
pub type DemandId = usize;

/// No node holds more pods.
const MAX_PODS: i64 = 1024;

/// The devices of some targets, and what each demand would get of them.
struct Layout<'a> {
    devices: Vec<Device>,
    outcomes: Vec<Result<Option<Allocation<'a>>, String>>,
}

pub struct DemandTargets {
    /// The targets whose devices meet the demand, or may turn out to.
    pub possible: TargetSet,
    /// Those of them that only may.
    pub guessed: TargetSet,
}

#[derive(Default)]
pub struct DeviceSupply<'a> {
    demands: IndexSet<&'a DeviceDemand>,
    ids: FxHashMap<*const DeviceDemand, DemandId>,
    /// The extended resources that DeviceClasses serve.
    served: BTreeSet<&'a Text>,
    targets: Vec<DemandTargets>,
    layouts: Vec<Layout<'a>>,
    layout_of: Vec<usize>,
    /// For each dimension: what each demand takes, and how much the layouts have that it limits.
    limits: IndexMap<Vec<i64>, FxHashMap<usize, i64>>,
}

impl<'a> DeviceSupply<'a> {
    /// Each DaemonSet is taken off the targets that lack its devices.
    pub fn new(
        snapshot: &'a Snapshot,
        targets: &Targets,
        daemons: &mut [(&'a Daemon, TargetSet)],
    ) -> Self {
        let mut supply = Self::default();
        for demand in snapshot.pods.iter().filter_map(|pod| pod.devices.as_deref()) {
            let demands = &mut supply.demands;
            supply.ids.entry(demand).or_insert_with(|| demands.insert_full(demand).0);
        }
        if supply.demands.is_empty() && daemons.iter().all(|(it, _)| it.devices.is_none()) {
            return supply;
        }
        let claims = supply.demands.iter().flat_map(|demand| &demand.claims);
        supply.served = claims
            .filter(|it| it.usage == ClaimUsage::ExtendedResource)
            .map(|it| &it.name)
            .collect();
        let mut allocator = Allocator::default();
        supply.lay_out(snapshot, targets, daemons, &mut allocator);
        for layout in 0..supply.layouts.len() {
            supply.add_limits(layout, &mut allocator);
        }
        // No running pod is moved for the sake of a guess.
        let may_guess = |target| snapshot.movable.is_empty() || targets.node_at(target).is_some();
        for demand in 0..supply.demands.len() {
            let is_guess = |target| supply.allocation(demand, target).map(|it| it.is_guess);
            let possible =
                targets.set_where(|it| is_guess(it).is_some_and(|guess| !guess || may_guess(it)));
            let guessed = targets.set_where(|it| {
                !snapshot.trusts_guesses && possible.contains(it) && is_guess(it) == Some(true)
            });
            supply.targets.push(DemandTargets { possible, guessed });
        }
        supply
    }

    fn lay_out(
        &mut self,
        snapshot: &'a Snapshot,
        targets: &Targets,
        daemons: &mut [(&'a Daemon, TargetSet)],
        allocator: &mut Allocator,
    ) {
        let claiming: Vec<_> =
            (0..daemons.len()).filter(|it| daemons[*it].0.devices.is_some()).collect();
        let mut known = FxHashMap::default();
        // For each layout, the DaemonSets that find no devices there.
        let mut refused = Vec::new();
        for target in 0..targets.len() {
            let node = targets.node_at(target);
            let is_to_come = |at: &usize| {
                let (daemon, runs_on) = &daemons[*at];
                let mut bound = node.iter().flat_map(|it| &it.node_usage.bound_pods);
                runs_on.contains(target)
                    && !bound.any(|pod| {
                        pod.identity.namespace == daemon.identity.namespace
                            && pod.shape.resource_claims == daemon.shape.resource_claims
                            && pod.shape.requests == daemon.shape.requests
                    })
            };
            let to_come: Vec<_> = claiming.iter().copied().filter(is_to_come).collect();
            let offer = targets.offers.get(target);
            let key = (offer.map(|it| it.instance_type_id), node.map(|_| target), to_come);
            let layout = *known.entry(key).or_insert_with_key(|(.., to_come)| {
                let (mut devices, plugins) = devices_of(snapshot, targets, target);
                let mut allocate = |demand: &'a DeviceDemand, devices: &[Device]| {
                    let claims = demand.claims.iter().map(|claim| &**claim).filter(|claim| {
                        claim.usage != ClaimUsage::ExtendedResource
                            || !plugins.contains(&claim.name)
                    });
                    allocator.allocate(claims, devices)
                };
                let mut without_devices = Vec::new();
                for at in to_come {
                    let Some(demand) = &daemons[*at].0.devices else { continue };
                    match allocate(demand, &devices) {
                        Ok(Some(allocation)) => allocation.apply_to(&mut devices),
                        Ok(None) | Err(_) => without_devices.push(*at),
                    }
                }
                refused.push(without_devices);
                let outcomes = self.demands.iter().map(|it| allocate(it, &devices)).collect();
                self.layouts.push(Layout { devices, outcomes });
                self.layouts.len() - 1
            });
            self.layout_of.push(layout);
        }
        for at in claiming {
            let lacks_devices = targets.set_where(|it| refused[self.layout_of[it]].contains(&at));
            daemons[at].1 = targets.without(&daemons[at].1, &lacks_devices);
        }
    }

    fn add_limits(&mut self, at: usize, allocator: &mut Allocator) {
        let Layout { devices, outcomes } = &self.layouts[at];
        let allocations: Vec<_> = outcomes.iter().map(|it| it.as_ref().ok()?.as_ref()).collect();
        let mut limits = Vec::new();
        for group in device_groups(allocations.iter().flatten().copied()) {
            let taken =
                |(allocation, demand): (&Option<&Allocation>, &&DeviceDemand)| match allocation {
                    Some(allocation) => taken_from(allocation, &group),
                    // Any number would do here, and this one lets the most limits share a dimension.
                    None => demand.usual_count(),
                };
            limits.push((allocations.iter().zip(&self.demands).map(taken).collect(), group.len()));
        }
        // Devices that must have an attribute in common can run out before all are taken.
        let constrained = |(allocation, demand): (&Option<&'_ Allocation<'a>>, &&DeviceDemand)| {
            allocation.filter(|_| demand.has_constraints()).map_or(0, |it| taken(it).count())
        };
        let sizes: Vec<_> = allocations.iter().zip(&self.demands).map(constrained).collect();
        for (allocation, size) in allocations.iter().zip(&sizes).filter(|(_, size)| **size > 1) {
            let Some(allocation) = allocation else { continue };
            let usable: BTreeSet<_> =
                allocation.picks.iter().flat_map(|it| &it.candidates).collect();
            let times = repetitions(allocation, devices, allocator);
            // A claim that can use only some of these devices cannot be left to take the rest.
            let is_choosy = |other: &Allocation| {
                other.picks.iter().any(|pick| {
                    let shared = pick.candidates.iter().filter(|it| usable.contains(it)).count();
                    (1..usable.len()).contains(&shared) && is_divided(allocation, devices)
                })
            };
            if (times + 1) * size <= usable.len()
                || allocations.iter().flatten().any(|other| is_choosy(other))
                || sizes.iter().any(|it| *it > 1 && it != size) && is_divided(allocation, devices)
            {
                let rivals = |(other, other_size): (&Option<&Allocation>, &usize)| {
                    if let Some(other) = other.filter(|it| is_choosy(it)) {
                        // Each of its devices may spoil another set.
                        return taken(other).count().min(times);
                    }
                    let overlaps = other.is_some_and(|it| taken(it).any(|at| usable.contains(&at)));
                    if overlaps { other_size.div_ceil(*size).min(times) } else { 0 }
                };
                limits
                    .push((allocations.iter().zip(&sizes).map(rivals).collect::<Vec<_>>(), times));
            }
        }
        for (column, limit) in limits {
            let column = column.into_iter().map(|count: usize| count as i64).collect();
            let known = self.limits.entry(column).or_default().entry(at).or_insert(i64::MAX);
            *known = (*known).min(limit as i64);
        }
    }

    pub fn demand_of(&self, pod: &PendingPod) -> Option<DemandId> {
        self.ids.get(&std::ptr::from_ref(pod.devices.as_deref()?)).copied()
    }

    pub fn targets_of(&self, demand: DemandId) -> &DemandTargets {
        &self.targets[demand]
    }

    pub fn serves(&self, resource: &Text) -> bool {
        self.served.contains(resource)
    }

    pub fn dimension_count(&self) -> usize {
        self.limits.len()
    }

    /// What a pod takes in each of the dimensions.
    pub fn requests(&self, demand: DemandId) -> impl Iterator<Item = Amount> {
        self.limits.keys().map(move |column| Amount::units(column[demand]))
    }

    pub fn free(&self, dimension: usize, target: TargetId) -> Amount {
        let layout = self.layout_of[target];
        let Some((column, limits)) = self.limits.get_index(dimension) else { return Amount::ZERO };
        if let Some(limit) = limits.get(&layout) {
            return Amount::units(*limit);
        }
        if !self.layouts[layout].outcomes.iter().any(|it| matches!(it, Ok(Some(_)))) {
            return Amount::ZERO;
        }
        Amount::units(MAX_PODS * column.iter().max().unwrap_or(&0))
    }

    fn allocation(&self, demand: DemandId, target: TargetId) -> Option<&Allocation<'a>> {
        self.layouts[self.layout_of[target]].outcomes[demand].as_ref().ok()?.as_ref()
    }

    /// How a selector of the demand fails on the target's devices, if one does.
    pub fn error(&self, demand: DemandId, target: TargetId) -> Option<&String> {
        self.layouts[self.layout_of[target]].outcomes[demand].as_ref().err()
    }

    /// The drivers that must have published before the pod can run on the target.
    pub fn drivers(&self, demand: DemandId, target: TargetId) -> impl Iterator<Item = &Text> {
        let devices = &self.layouts[self.layout_of[target]].devices;
        let picks = self.allocation(demand, target).into_iter().flat_map(|it| &it.picks);
        // A device plugin may turn out to provide an extended resource.
        let of_claims = picks.filter(|pick| pick.claim.usage != ClaimUsage::ExtendedResource);
        of_claims.flat_map(|pick| &pick.taken).map(|at| &devices[*at].model.driver)
    }
}

/// The target's devices, and the extended resources that it has from device plugins.
fn devices_of(
    snapshot: &Snapshot,
    targets: &Targets,
    target: TargetId,
) -> (Vec<Device>, Vec<Text>) {
    if let Some(node) = targets.node_at(target) {
        return (node.devices.clone(), node.plugin_resources.clone());
    }
    let offer = &targets.offers[target];
    let pool = &snapshot.pools[offer.pool].name;
    let reported = offer.expected.iter().flat_map(|it| it.resources.keys());
    let plugins = reported.chain(offer.overlay_capacity.keys()).cloned().collect();
    (seen_devices::predict(&snapshot.seen_devices, pool, offer.instance_type), plugins)
}

fn taken<'s>(allocation: &'s Allocation) -> impl Iterator<Item = usize> + 's {
    allocation.picks.iter().filter(|it| it.is_exclusive()).flat_map(|it| it.taken.iter().copied())
}

/// The devices that would do for each request, and the unions of those that overlap.
fn device_groups<'s, 'a: 's>(
    allocations: impl Iterator<Item = &'s Allocation<'a>>,
) -> BTreeSet<BTreeSet<usize>> {
    let picks = allocations.flat_map(|it| &it.picks).filter(|pick| pick.is_exclusive());
    let lists: BTreeSet<_> = picks.map(|pick| &pick.candidates).collect();
    let mut groups: BTreeSet<BTreeSet<_>> =
        lists.iter().map(|it| it.iter().copied().collect()).collect();
    let mut unions = Vec::<BTreeSet<usize>>::new();
    for group in &groups {
        let overlapping = unions.extract_if(.., |union| !union.is_disjoint(group)).flatten();
        let union = overlapping.chain(group.iter().copied()).collect();
        unions.push(union);
    }
    groups.extend(unions);
    groups
}

/// How many devices of the group the allocation cannot do without.
fn taken_from(allocation: &Allocation, group: &BTreeSet<usize>) -> usize {
    let mut count = 0;
    for pick in allocation.picks.iter().filter(|pick| pick.is_exclusive()) {
        let elsewhere = pick.candidates.iter().filter(|at| !group.contains(at)).count();
        count += pick.taken.len().saturating_sub(elsewhere);
    }
    count
}

/// Whether the candidates differ in an attribute that a constraint tests.
fn is_divided(allocation: &Allocation, devices: &[Device]) -> bool {
    allocation.picks.iter().any(|pick| {
        let mut names = pick.claim.constraints.iter().flat_map(|it| &it.match_attribute);
        names.any(|name| {
            pick.candidates
                .windows(2)
                .any(|it| devices[it[0]].attribute(name) != devices[it[1]].attribute(name))
        })
    })
}

/// How many pods with this allocation's claims the devices serve.
fn repetitions(first: &Allocation, devices: &[Device], allocator: &mut Allocator) -> usize {
    let mut claims: Vec<_> = first.picks.iter().map(|pick| pick.claim).collect();
    claims.dedup_by(|a, b| std::ptr::eq(*a, *b));
    let mut devices = devices.to_vec();
    let mut times = 0;
    while times < devices.len()
        && let Ok(Some(allocation)) = allocator.allocate(claims.iter().copied(), &devices)
    {
        allocation.apply_to(&mut devices);
        times += 1;
    }
    times
}
