//! Where a cluster's money goes: what each VM costs, and each pod's share of that.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    index::Index,
    pod::{OwnerKind, PodRow},
    price_list::{ClusterVm, PriceList},
};
use crate::{
    api::catalog::CapacityType,
    catalog::commitments::{Commitment, Cover, Scope},
    model::{
        Text, keys,
        names::NamespacedName,
        price::{Price, PriceParts},
        quantity::{CPU, MEMORY, Resources},
    },
};

/// The part of a GPU node's price that falls to its GPUs. CPU and memory share the rest equally.
const GPU_WEIGHT: f64 = 0.8;

pub struct PricedVm<'a> {
    pub vm: ClusterVm<'a>,
    pub price: PriceParts,
    /// How much less its compute costs than on demand.
    pub spot_saving: Price,
}

pub struct CommitmentUse {
    pub commitment: Commitment,
    /// From 0 to 1.
    pub unused_share: f64,
    /// This is known only for a savings plan. A reservation's export does not say what it cost.
    pub unused: Option<Price>,
}

pub struct Spend<'a> {
    index: &'a Index,
    pub priced: Vec<PricedVm<'a>>,
    pub unpriced: Vec<ClusterVm<'a>>,
    /// The part of the list prices that commitments cover.
    pub covered: Price,
    pub commitments: Vec<CommitmentUse>,
}

/// What one unit of each resource costs on a node. Requests can exceed the allocatable, and the
/// shares must still not exceed the price.
fn unit_prices<'r>(
    price: Price,
    allocatable: &'r Resources,
    used: &Resources,
) -> Vec<(&'r str, f64)> {
    let is_gpu = |name: &str| name.ends_with("/gpu") && allocatable.amount(name).0 > 0;
    let gpu = allocatable.keys().map(Text::as_str).find(|name| is_gpu(name));
    let rest = if gpu.is_some() { 1.0 - GPU_WEIGHT } else { 1.0 };
    let weights = [(CPU, rest / 2.0), (MEMORY, rest / 2.0)];
    let weights = weights.into_iter().chain(gpu.map(|name| (name, GPU_WEIGHT)));
    let unit_price = |(name, weight): (&'r str, f64)| {
        let units = allocatable.amount(name).max(used.amount(name)).0.max(1);
        (name, price.0 as f64 * weight / units as f64)
    };
    weights.map(unit_price).collect()
}

impl<'a> Spend<'a> {
    pub fn of(index: &'a Index, now: Timestamp) -> Self {
        let commitments = index.commitments(now);
        let mut cover = Cover::of(&commitments);
        let mut prices = PriceList::of(index);
        let mut priced = Vec::new();
        let mut unpriced = Vec::new();
        // For each size, what its compute costs with NodeOverlays and without.
        let mut compute = BTreeMap::<Text, (Price, Price)>::new();
        for vm in index.vms() {
            let own = vm.claim.and_then(|claim| index.price_parts(claim));
            let Some(price) = own.or_else(|| prices.estimate(&vm)) else {
                unpriced.push(vm);
                continue;
            };
            let mut spot_saving = Price(0);
            match (vm.capacity_type, prices.on_demand(&vm)) {
                (CapacityType::OnDemand, Some(on_demand)) => {
                    cover.add(&on_demand);
                    let (own, listed) = compute.entry(on_demand.size).or_default();
                    *own = *own + price.compute;
                    *listed = *listed + on_demand.compute;
                }
                (CapacityType::Spot, Some(on_demand)) => {
                    spot_saving = on_demand.compute.less(price.compute);
                }
                _ => {}
            }
            priced.push(PricedVm { vm, price, spot_saving });
        }
        let coverage = cover.apply();
        let usage = |commitment: Commitment| {
            let mut scopes = cover.amounts.iter().zip(&coverage.left);
            let found = scopes.find(|((scope, _), _)| *scope == commitment.scope);
            let unused_share =
                found.map_or(0.0, |((_, all), left)| *left as f64 / (*all).max(1) as f64);
            let is_money = matches!(commitment.scope, Scope::AnySize { .. });
            let unused =
                is_money.then_some(Price((commitment.amount as f64 * unused_share) as i64));
            CommitmentUse { commitment, unused_share, unused }
        };
        let commitments = commitments.into_iter().map(usage).collect();
        let covered = compute.iter().filter_map(|(size, (own, listed))| {
            Some(coverage.by_size.get(size)?.scaled(*own, *listed))
        });
        Self { index, priced, unpriced, covered: covered.sum(), commitments }
    }

    pub fn total(&self) -> PriceParts {
        self.priced.iter().map(|it| it.price).sum()
    }

    pub fn spot_saving(&self) -> Price {
        self.priced.iter().map(|it| it.spot_saving).sum()
    }

    /// Calls `charge` with each pod on the VM and its share of the price. Returns the rest, which is
    /// idle.
    pub fn share_out(
        &self,
        PricedVm { vm, price, .. }: &PricedVm,
        mut charge: impl FnMut(&'a NamespacedName, &'a PodRow, Price),
    ) -> Price {
        let mut idle = price.total();
        let Some(node) = &vm.node else { return idle };
        let used = &self.index.node_usage(&node.metadata.name).used;
        let units = unit_prices(idle, &node.allocatable, used);
        for (name, pod) in self.index.pods_on(&node.metadata.name) {
            let cost = |(resource, unit): &(&str, f64)| {
                pod.shape.requests.amount(resource).0.max(0) as f64 * unit
            };
            let share = Price(units.iter().map(cost).sum::<f64>().round() as i64).min(idle);
            idle = idle.less(share);
            charge(name, pod, share);
        }
        idle
    }
}

impl Index {
    /// What people call a pod's workload, as `NAMESPACE/NAME`. A bare pod is its own.
    pub fn workload_name(&self, name: &NamespacedName, pod: &PodRow) -> NamespacedName {
        // A ReplicaSet's name is its Deployment's and this hash, also where a dump has neither.
        let hash = pod.identity.labels.value(keys::POD_TEMPLATE_HASH).unwrap_or_default();
        let without_hash =
            |name: Text| name.strip_suffix(&format!("-{hash}")).map_or(name.clone(), Text::from);
        let owner = self.workload_of(pod).map(|it| without_hash(it.name));
        let daemon = || (pod.owner_kind == OwnerKind::DaemonSet).then(|| pod.owner.clone());
        NamespacedName::new(name.namespace(), &owner.or_else(daemon).unwrap_or(name.name().into()))
    }
}
