//! Everything that launching a node uses up: NodePool limits, ceilings, capacity reservations, cloud
//! quotas and commitments.
//!
//! [`Quotas`] knows what each offer is charged. The ledger and the packer each keep a
//! [`QuotaBalance`] of what is left.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    model::{
        Text, keys,
        price::Price,
        quantity::{Amount, NODES, Resources},
    },
    state::{launch_limits::QuotaConsumer, snapshot::Snapshot},
};
use smallvec::SmallVec;

use super::targets::{TargetId, Targets};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quota {
    /// One entry of a NodePool's `spec.limits`.
    PoolLimit { pool: usize, resource: Text },
    /// A capacity reservation for one instance type.
    Reservation { id: Text, instance_type: Text, zone: Option<Text> },
    /// A quota of the cloud's, as an index into the snapshot's `remaining_quotas`.
    Cloud(usize),
    /// An index into the snapshot's ceilings.
    Ceiling(usize),
    /// An index into the amounts of the snapshot's cover.
    Commitment(usize),
}

/// An index into [`Quotas::all`], and the amount that one node takes of that quota.
type Charge = (usize, i64);

pub struct Quotas {
    pub all: Vec<Quota>,
    /// What is left before any node is planned.
    pub initial: QuotaBalance,
    /// What each offer is charged.
    charges: Vec<SmallVec<[Charge; 2]>>,
}

/// What is left of each quota.
#[derive(Clone)]
pub struct QuotaBalance(Vec<i64>);

impl QuotaBalance {
    pub fn cover_left(&self, commitment: usize) -> i64 {
        self.0[commitment]
    }

    pub fn add_cover(&mut self, commitment: usize, amount: i64) {
        self.0[commitment] += amount;
    }
}

impl Quotas {
    pub fn new(snapshot: &Snapshot, targets: &Targets) -> Self {
        let mut indexes = BTreeMap::new();
        let mut all = Vec::new();
        let mut initial = Vec::new();
        let mut index_of = |quota: Quota, remaining: i64| {
            *indexes.entry(quota).or_insert_with_key(|quota| {
                all.push(quota.clone());
                initial.push(remaining);
                all.len() - 1
            })
        };
        // These come first, so that a commitment's index is also that of its quota.
        for (index, left) in snapshot.launch_limits.cover.apply().left.into_iter().enumerate() {
            index_of(Quota::Commitment(index), left);
        }
        let mut charges_by_offer = Vec::with_capacity(targets.offers.len());
        let mut limits_by_pool = vec![Vec::new(); snapshot.pools.len()];
        for offer in &targets.offers {
            let pool = &snapshot.pools[offer.pool];
            let limits = &mut limits_by_pool[offer.pool];
            for (resource, limit) in pool.limits.iter().skip(limits.len()) {
                let quota = Quota::PoolLimit { pool: offer.pool, resource: resource.clone() };
                limits
                    .push((index_of(quota, limit.minus(pool.usage.amount(resource)).0), resource));
            }
            let mut charges = SmallVec::new();
            for &(index, resource) in limits.iter() {
                let charge =
                    if resource == NODES { Amount::units(1) } else { offer.capacity(resource) };
                charges.push((index, charge.0));
            }
            if let Some(reservation) = &offer.offering.reservation {
                let id = reservation.id.clone();
                let instance_type = offer.instance_type.name.clone();
                let zones_in_use = snapshot.reserved.get(&(id.clone(), instance_type.clone()));
                let taken = zones_in_use
                    .into_iter()
                    .flatten()
                    .filter(|zone| reservation.zone.is_none() || **zone == reservation.zone)
                    .count();
                let quota =
                    Quota::Reservation { id, instance_type, zone: reservation.zone.clone() };
                charges.push((index_of(quota, reservation.count.saturating_sub(taken as i64)), 1));
            }
            for (index, remaining) in snapshot.launch_limits.remaining_quotas.iter().enumerate() {
                let charge = remaining.quota_key.charge(QuotaConsumer {
                    class: pool.labels.value(keys::NODE_CLASS).unwrap_or_default(),
                    blueprint: &targets.templates[offer.template].offered.blueprint,
                    capacity_type: offer.offering.capacity_type,
                    draw: &offer.instance_type.quota,
                });
                if charge > 0 {
                    charges.push((index_of(Quota::Cloud(index), remaining.left), charge));
                }
            }
            for (index, ceiling) in snapshot.launch_limits.ceilings.iter().enumerate() {
                if ceiling.applies_to(pool.labels.value(keys::NODE_POOL).unwrap_or_default()) {
                    let left = ceiling.limit.0 - ceiling.spent.0;
                    charges.push((index_of(Quota::Ceiling(index), left), offer.list_price.0));
                }
            }
            charges.extend(offer.draw.map(|draw| (draw.commitment, draw.amount)));
            charges_by_offer.push(charges);
        }
        Self { charges: charges_by_offer, all, initial: QuotaBalance(initial) }
    }

    /// The first quota that cannot pay for `offer`, once the offer that it replaces is refunded.
    pub fn blocking(
        &self,
        balance: &QuotaBalance,
        offer: TargetId,
        replacing: Option<TargetId>,
    ) -> Option<&Quota> {
        let refund = |quota: usize| {
            let charges = replacing.map_or(&[][..], |old| &self.charges[old]);
            charges.iter().find(|(charged, _)| *charged == quota).map_or(0, |(_, amount)| *amount)
        };
        let exceeded = self.charges[offer]
            .iter()
            .find(|(quota, amount)| *amount > balance.0[*quota].saturating_add(refund(*quota)));
        exceeded.map(|(quota, _)| &self.all[*quota])
    }

    /// Whether any quota counts the offer.
    pub fn is_charged(&self, offer: TargetId) -> bool {
        !self.charges[offer].is_empty()
    }

    /// Under this balance, every offer can be had at its list price.
    pub fn unlimited(&self) -> QuotaBalance {
        let amount = |quota: &Quota| if let Quota::Commitment(_) = quota { 0 } else { i64::MAX };
        QuotaBalance(self.all.iter().map(amount).collect())
    }

    pub fn affords(&self, balance: &QuotaBalance, offer: TargetId) -> bool {
        self.blocking(balance, offer, None).is_none()
    }

    pub fn charge(&self, balance: &mut QuotaBalance, offer: TargetId) {
        for (quota, amount) in &self.charges[offer] {
            balance.0[*quota] -= amount;
        }
    }

    pub fn refund(&self, balance: &mut QuotaBalance, offer: TargetId) {
        for (quota, amount) in &self.charges[offer] {
            balance.0[*quota] += amount;
        }
    }

    /// Gives a pool's limits back what one of its existing nodes, of this capacity, takes of them.
    pub fn refund_node(&self, balance: &mut QuotaBalance, node_pool: usize, capacity: &Resources) {
        for (quota, remaining) in self.all.iter().zip(&mut balance.0) {
            if let Quota::PoolLimit { pool, resource } = quota
                && *pool == node_pool
            {
                let taken =
                    if resource == NODES { Amount::units(1) } else { capacity.amount(resource) };
                *remaining = remaining.saturating_add(taken.0);
            }
        }
    }

    /// Gives the ceilings back the price of an existing node of this pool.
    pub fn refund_price(
        &self,
        balance: &mut QuotaBalance,
        snapshot: &Snapshot,
        pool: &str,
        price: Price,
    ) {
        for (quota, remaining) in self.all.iter().zip(&mut balance.0) {
            if let Quota::Ceiling(index) = quota
                && snapshot.launch_limits.ceilings[*index].applies_to(pool)
            {
                *remaining = remaining.saturating_add(price.0);
            }
        }
    }

    /// Whether `offer` takes no more of any quota than `other` does.
    pub fn charges_no_more(&self, offer: TargetId, other: TargetId) -> bool {
        self.charges[offer].iter().all(|(quota, amount)| {
            self.charges[other]
                .iter()
                .any(|(other_quota, other_amount)| other_quota == quota && other_amount >= amount)
        })
    }
}
