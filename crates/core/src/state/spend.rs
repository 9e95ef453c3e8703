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
        quantity::{CPU, MEMORY},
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
    claimed_gpus: BTreeMap<NamespacedName, f64>,
    pub priced: Vec<PricedVm<'a>>,
    pub unpriced: Vec<ClusterVm<'a>>,
    /// The part of the list prices that commitments cover.
    pub covered: Price,
    pub commitments: Vec<CommitmentUse>,
}

/// The GPUs that each pod holds through resource claims. Pods that share a claim share its GPUs.
fn claimed_gpus(index: &Index) -> BTreeMap<NamespacedName, f64> {
    let claims = || index.devices.claims.iter().filter(|(_, claim)| claim.held_gpus() > 0);
    let mut users: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (key, claim) in claims() {
        let owner = claim.made_for.iter().map(|(pod, _)| NamespacedName::new(key.namespace(), pod));
        users.insert(key.clone(), owner.collect());
    }
    if users.is_empty() {
        return BTreeMap::new();
    }
    for (name, pod) in index.nodes.keys().flat_map(|node| index.pods_on(node)) {
        for claim in pod.shape.resource_claims.iter().flat_map(|it| &it.resource_claim_name) {
            let key = NamespacedName::new(name.namespace(), claim);
            users.entry(key).and_modify(|pods| pods.push(name.clone()));
        }
    }
    let mut gpus = BTreeMap::new();
    for (key, claim) in claims() {
        let pods = users.get(key).map_or(&[][..], Vec::as_slice);
        for pod in pods {
            *gpus.entry(pod.clone()).or_default() += claim.held_gpus() as f64 / pods.len() as f64;
        }
    }
    gpus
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
        Self {
            index,
            claimed_gpus: claimed_gpus(index),
            priced,
            unpriced,
            covered: covered.sum(),
            commitments,
        }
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
        let node_name = &node.metadata.name;
        let gpus_of = |name: &NamespacedName, pod: &PodRow| {
            pod.shape.requests.gpus() as f64 + self.claimed_gpus.get(name).copied().unwrap_or(0.0)
        };
        let gpus = node.allocatable.gpus().max(self.index.devices.published_gpus(node_name) as i64);
        let gpu_weight = if gpus > 0 { GPU_WEIGHT } else { 0.0 };
        // Requests can exceed the allocatable, and the shares must still not exceed the price.
        let used_gpus = self.index.pods_on(node_name).map(|(name, pod)| gpus_of(name, pod)).sum();
        let gpus = (gpus.max(1) as f64).max(used_gpus);
        let used = &self.index.node_usage(node_name).used;
        let part = |pod: &PodRow, resource| {
            let whole = node.allocatable.amount(resource).max(used.amount(resource));
            pod.shape.requests.amount(resource).0.max(0) as f64 / whole.0.max(1) as f64
        };
        for (name, pod) in self.index.pods_on(node_name) {
            let fraction = (1.0 - gpu_weight) * (part(pod, CPU) + part(pod, MEMORY)) / 2.0
                + gpu_weight * gpus_of(name, pod) / gpus;
            let share = Price((price.total().0 as f64 * fraction).round() as i64).min(idle);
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
