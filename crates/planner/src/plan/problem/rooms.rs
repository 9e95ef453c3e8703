//! Resources as short vectors: what each place has free, and what each offer draws on a limit.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;
use karpenter_capi_core::{
    model::{
        Text, keys,
        quantity::{Amount, CPU, MEMORY, NODES, PODS, Resources},
    },
    state::{fact::Daemon, launch_limits::QuotaConsumer, snapshot::Snapshot},
};
use smallvec::SmallVec;

use super::places::{Mask, Place, Places, SoftTaints};

/// One amount, in thousandths, per dimension.
pub type Vector = SmallVec<[i64; 4]>;

/// The dimensions start with cpu, memory and this.
pub const POD_SLOTS: usize = 2;

/// Far above any real attach limit, and small enough to add up safely.
const UNLIMITED_VOLUMES: i64 = Amount::units(1_000_000).0;

pub fn fits(demand: &[i64], room: &[i64]) -> bool {
    demand.iter().zip(room).all(|(demand, room)| demand <= room)
}

/// The largest share of `room` that `demand` takes in any dimension.
pub fn dominant_share(demand: &[i64], room: &[i64]) -> f64 {
    demand
        .iter()
        .zip(room)
        .map(|(demand, room)| *demand as f64 / (*room).max(1) as f64)
        .fold(0.0, f64::max)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dimension {
    Resource(Text),
    /// Attached volumes of one CSI driver.
    Volumes(Text),
}

pub struct Rooms<'a> {
    pub dimensions: IndexSet<Dimension>,
    /// Each DaemonSet, and where it runs.
    pub daemons: Vec<(&'a Daemon, Mask)>,
    free: Vec<i64>,
}

impl<'a> Rooms<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        places: &Places,
        requested: BTreeSet<&Text>,
        drivers: BTreeSet<&Text>,
    ) -> Self {
        let limit_sets = || {
            let offered = places.offers.iter().map(|offer| &offer.instance_type.volume_limits);
            offered.chain(places.nodes.iter().map(|node| &node.volume_limits))
        };
        let resources =
            [CPU, MEMORY, PODS].map(Text::from).into_iter().chain(requested.into_iter().cloned());
        let limited =
            drivers.into_iter().filter(|driver| limit_sets().any(|limits| limits.contains(driver)));
        let dimensions = resources
            .map(Dimension::Resource)
            .chain(limited.cloned().map(Dimension::Volumes))
            .collect();
        let planned_for =
            snapshot.daemons.iter().filter(|daemon| !daemon.shape.uses_resource_claims);
        let daemons = planned_for.map(|daemon| (daemon, where_it_runs(daemon, places))).collect();
        let mut rooms = Self { dimensions, daemons, free: Vec::new() };

        let demands: Vec<_> =
            rooms.daemons.iter().map(|(daemon, _)| rooms.vector(&daemon.shape.requests)).collect();
        let mut free = Vec::with_capacity(places.len() * rooms.dimensions.len());
        for place in 0..places.len() {
            let running = || {
                rooms
                    .daemons
                    .iter()
                    .zip(&demands)
                    .filter(move |((_, mask), _)| mask.contains(place))
            };
            let reserved =
                |at: usize| running().fold(0i64, |sum, (_, demand)| sum.saturating_add(demand[at]));
            let volume_limit = |limits: &Resources, driver| {
                limits.get(driver).map_or(UNLIMITED_VOLUMES, |limit| limit.0)
            };
            let each = rooms.dimensions.iter().enumerate();
            if let Some(node) = places.node_at(place) {
                free.extend(each.map(|(at, dimension)| match dimension {
                    Dimension::Resource(name) => {
                        let awaited =
                            (reserved(at) - node.node_usage.used_by_daemons.amount(name).0).max(0);
                        node.allocatable
                            .amount(name)
                            .minus(node.node_usage.used.amount(name))
                            .0
                            .saturating_sub(awaited)
                            .max(0)
                    }
                    Dimension::Volumes(driver) => {
                        let attached = node
                            .attachments
                            .iter()
                            .filter(|volume| volume.driver == *driver)
                            .count();
                        (volume_limit(&node.volume_limits, driver)
                            - Amount::units(attached as i64).0)
                            .max(0)
                    }
                }));
            } else {
                let allocatable = places.offers[place].allocatable();
                free.extend(each.map(|(at, dimension)| match dimension {
                    Dimension::Resource(name) => allocatable.amount(name).0 - reserved(at),
                    Dimension::Volumes(driver) => {
                        volume_limit(&places.offers[place].instance_type.volume_limits, driver)
                    }
                }));
            }
        }
        rooms.free = free;
        rooms
    }

    pub fn vector(&self, requests: &Resources) -> Vector {
        let amount = |dimension: &Dimension| match dimension {
            Dimension::Resource(name) => requests.amount(name).0,
            Dimension::Volumes(_) => 0,
        };
        self.dimensions.iter().map(amount).collect()
    }

    /// What is left for pending pods once DaemonSets and bound pods have theirs.
    pub fn at(&self, place: Place) -> &[i64] {
        let width = self.dimensions.len();
        &self.free[place * width..][..width]
    }
}

fn where_it_runs(Daemon { shape, .. }: &Daemon, places: &Places) -> Mask {
    let allowed = places.and(
        &places.selected_by(shape),
        &places.tolerating(&shape.tolerations, SoftTaints::Ignore),
    );
    let extended: Vec<_> = shape
        .requests
        .keys()
        .filter(|name| ![CPU, MEMORY, PODS].contains(&name.as_str()))
        .collect();
    if extended.is_empty() {
        return allowed;
    }
    // It never starts on a node that lacks a resource altogether, so it takes no room there.
    let has_all = |allocatable: &Resources| {
        extended.iter().all(|name| allocatable.amount(name) > Amount::ZERO)
    };
    places.mask_of(allowed.bits().ones().filter(|place| match places.node_at(*place) {
        Some(node) => has_all(&node.allocatable),
        None => has_all(&places.offers[*place].allocatable()),
    }))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quota {
    Limit {
        pool: usize,
        resource: Text,
    },
    Reservation {
        id: Text,
        size: Text,
        zone: Option<Text>,
    },
    /// An index into the snapshot's rations.
    RemainingQuota(usize),
}

/// Pools' limits, capacity reservations and rations: everything that launching a node uses up.
pub struct Quotas {
    pub all: Vec<Quota>,
    pub initial: Balance,
    charges: Vec<SmallVec<[(usize, i64); 2]>>,
}

/// What is left of each quota.
#[derive(Clone)]
pub struct Balance(Vec<i64>);

impl Quotas {
    pub fn new(snapshot: &Snapshot, places: &Places) -> Self {
        let (mut numbers, mut all, mut initial) = (BTreeMap::new(), Vec::new(), Vec::new());
        let mut number = |quota: Quota, left: i64| {
            *numbers.entry(quota).or_insert_with_key(|quota| {
                all.push(quota.clone());
                initial.push(left);
                all.len() - 1
            })
        };
        let charges = places.offers.iter().map(|offer| {
            let pool = &snapshot.pools[offer.pool];
            let mut charges = SmallVec::new();
            for (resource, limit) in pool.limits.iter() {
                let capacity = offer
                    .added
                    .get(resource)
                    .copied()
                    .unwrap_or(offer.instance_type.capacity.amount(resource));
                let quota = Quota::Limit { pool: offer.pool, resource: resource.clone() };
                let charge = if resource == NODES { Amount::units(1) } else { capacity };
                charges.push((number(quota, limit.minus(pool.usage.amount(resource)).0), charge.0));
            }
            if let Some(reservation) = &offer.offering.reservation {
                let (id, size) = (reservation.id.clone(), offer.instance_type.name.clone());
                let zones =
                    snapshot.reserved.get(&(id.clone(), size.clone())).into_iter().flatten();
                let taken = zones
                    .filter(|zone| reservation.zone.is_none() || **zone == reservation.zone)
                    .count();
                let quota = Quota::Reservation { id, size, zone: reservation.zone.clone() };
                charges.push((number(quota, reservation.count.saturating_sub(taken as i64)), 1));
            }
            for (at, remaining_quota) in snapshot.launch_limits.remaining_quotas.iter().enumerate()
            {
                let charge = remaining_quota.quota_key.charge(QuotaConsumer {
                    class: pool.labels.value(keys::NODE_CLASS).unwrap_or_default(),
                    blueprint: &places.variants[offer.variant].menu.blueprint,
                    capacity_type: offer.offering.capacity_type,
                    draw: &offer.instance_type.quota,
                });
                charges
                    .extend((charge > 0).then(|| {
                        (number(Quota::RemainingQuota(at), remaining_quota.left), charge)
                    }));
            }
            charges
        });
        Self { charges: charges.collect(), all, initial: Balance(initial) }
    }

    /// The first quota that cannot pay for `offer`, once the one that it replaces is refunded.
    pub fn blocking(
        &self,
        balance: &Balance,
        offer: Place,
        replacing: Option<Place>,
    ) -> Option<&Quota> {
        let refund = |quota: usize| {
            let charges = replacing.map_or(&[][..], |old| &self.charges[old]);
            charges.iter().find(|(charged, _)| *charged == quota).map_or(0, |(_, amount)| *amount)
        };
        let short = self.charges[offer]
            .iter()
            .find(|(quota, amount)| *amount > balance.0[*quota].saturating_add(refund(*quota)));
        short.map(|(quota, _)| &self.all[*quota])
    }

    pub fn unlimited(&self) -> Balance {
        Balance(vec![i64::MAX; self.all.len()])
    }

    pub fn affords(&self, balance: &Balance, offer: Place) -> bool {
        self.blocking(balance, offer, None).is_none()
    }

    pub fn charge(&self, balance: &mut Balance, offer: Place) {
        self.charges[offer].iter().for_each(|(quota, amount)| balance.0[*quota] -= amount);
    }

    pub fn refund(&self, balance: &mut Balance, offer: Place) {
        self.charges[offer].iter().for_each(|(quota, amount)| balance.0[*quota] += amount);
    }

    /// Gives a pool's limits back what a node of this capacity holds of them.
    pub fn credit(&self, balance: &mut Balance, owner: usize, capacity: &Resources) {
        for (quota, left) in self.all.iter().zip(&mut balance.0) {
            if let Quota::Limit { pool, resource } = quota
                && *pool == owner
            {
                let held =
                    if resource == NODES { Amount::units(1) } else { capacity.amount(resource) };
                *left = left.saturating_add(held.0);
            }
        }
    }

    /// Whether `offer` draws no more on any quota than `other` does.
    pub fn draws_no_more(&self, offer: Place, other: Place) -> bool {
        let within = |(quota, amount): &(usize, i64)| {
            self.charges[other].iter().any(|it| it.0 == *quota && it.1 >= *amount)
        };
        self.charges[offer].iter().all(within)
    }
}
