//! What a cluster on fixed MachineDeployments would save, and the rules for shrinking one.
//!
//! The JSON form of an [`Estimate`] is a released format: fields may be added, never changed.

pub mod deployment;
pub mod pods;
pub mod proposal;
pub mod workers;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{catalog::CapacityType, kind::Kind},
    capi::cluster::Cluster,
    model::{
        Text, brief_list,
        names::{NamespacedName, PoolName},
        price::Price,
    },
    state::{
        fact::{Daemon, NodeRow, Row},
        index::Index,
        pod::{OwnerKind, PodRow, Stage},
        snapshot::{Policy, Purpose, Snapshot},
    },
};
use karpenter_capi_planner::{
    disrupt::risks::{Placements, Risk},
    plan::{PlacedOn, Plan, plan},
};
use serde::Serialize;

use self::{
    pods::Remark,
    workers::{Group, Worker},
};
use crate::money::Amount;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Estimate {
    pub cluster: Option<Text>,
    pub currency: String,
    pub price_per_hour_before: Amount,
    pub price_per_hour_after: Amount,
    pub covered_per_hour_before: Amount,
    pub covered_per_hour_after: Amount,
    /// How many pods get a place.
    pub pods: usize,
    pub workers: Vec<WorkerSet>,
    pub new_nodes: Vec<NodeSet>,
    /// These workers stay, and their price is in both totals.
    pub kept_workers: Vec<Remark>,
    pub unschedulable: Vec<Remark>,
    pub blocking: Vec<Remark>,
    pub losing_protection: Vec<Remark>,
    pub expendable: Vec<Remark>,
    pub risks: Vec<Risk>,
    /// YAML, if the input had no NodePool.
    pub proposed_pools: Option<String>,
    pub warnings: Vec<String>,
}

/// Workers of one group and size.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerSet {
    #[serde(flatten)]
    pub group: Group,
    pub instance_type: Text,
    pub capacity_type: CapacityType,
    pub nodes: usize,
    /// This is for all of the nodes, and `None` if it is unknown.
    pub price_per_hour: Option<Amount>,
}

/// New nodes of one pool and size.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeSet {
    pub node_pool: PoolName,
    pub instance_type: Text,
    pub capacity_type: CapacityType,
    pub nodes: usize,
    pub price_per_hour: Amount,
}

fn worker_sets(workers: &[Worker]) -> Vec<WorkerSet> {
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for worker in workers {
        let key = (worker.group.clone(), worker.size.clone(), worker.capacity_type);
        sets.entry(key).or_default().push(worker.price);
    }
    let set =
        |((group, instance_type, capacity_type), prices): (_, Vec<Option<Price>>)| WorkerSet {
            group,
            instance_type,
            capacity_type,
            nodes: prices.len(),
            price_per_hour: prices.into_iter().sum::<Option<Price>>().map(Amount),
        };
    sets.into_iter().map(set).collect()
}

fn node_sets(plan: &Plan) -> Vec<NodeSet> {
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for claim in &plan.claims {
        let key = (
            claim.pool.clone(),
            claim.offering.instance_type.clone(),
            claim.offering.capacity_type,
        );
        sets.entry(key).or_default().push(claim.price);
    }
    let set = |((node_pool, instance_type, capacity_type), prices): (_, Vec<Price>)| NodeSet {
        node_pool,
        instance_type,
        capacity_type,
        nodes: prices.len(),
        price_per_hour: Amount(prices.into_iter().sum()),
    };
    sets.into_iter().map(set).collect()
}

/// A worker that has been taken out of the index, with its pods as they were.
struct Vacated {
    node: Arc<NodeRow>,
    price: Price,
    pods: Vec<(NamespacedName, PodRow)>,
}

impl Vacated {
    fn take(index: &mut Index, node: &Arc<NodeRow>, price: Price) -> Self {
        let name = &node.metadata.name;
        let pods: Vec<_> =
            index.pods_on(name).map(|(key, pod)| (key.clone(), pod.clone())).collect();
        for (key, pod) in &pods {
            let daemon_set = NamespacedName::new(key.namespace(), &pod.owner);
            if pod.is_reschedulable() {
                index.put(
                    key.clone(),
                    Row::Pod(PodRow { stage: Stage::Unschedulable, ..pod.clone() }),
                );
            } else if pod.owner_kind == OwnerKind::DaemonSet
                && !index.daemons.contains_key(&daemon_set)
            {
                // A dump without DaemonSets must not make new nodes look roomier than they will be.
                let daemon = Daemon {
                    identity: pod.identity.clone(),
                    shape: pod.shape.clone(),
                    ..Daemon::default()
                };
                index.put(daemon_set, Row::Daemon(daemon));
            }
        }
        index.remove(&Kind::Node.into(), &NamespacedName::new("", name));
        Self { node: node.clone(), price, pods }
    }

    fn put_back(&self, index: &mut Index) {
        let name = NamespacedName::new("", &self.node.metadata.name);
        index.put(name, Row::Node(Box::new(NodeRow::clone(&self.node))));
        for (key, pod) in &self.pods {
            index.put(key.clone(), Row::Pod(pod.clone()));
        }
    }
}

fn covered(index: &Index, now: Timestamp) -> Price {
    index.cover(&index.commitments(now)).apply().covered()
}

impl Estimate {
    pub fn of(mut index: Index, cluster: Option<Text>, policy: &Policy, now: Timestamp) -> Self {
        let found = cluster.as_ref().and_then(|name| Cluster::find(&index.inventory, name).ok());
        let workers = workers::all(&index, found);
        let mut estimate = Self {
            cluster,
            currency: index.currency().into(),
            price_per_hour_before: Amount(workers.iter().filter_map(|it| it.price).sum()),
            covered_per_hour_before: Amount(covered(&index, now)),
            workers: worker_sets(&workers),
            expendable: pods::expendable(&index),
            ..Self::default()
        };
        let unpriced = estimate.workers.iter().filter(|set| set.price_per_hour.is_none());
        let unpriced =
            brief_list(unpriced.map(|set| format!("{} of {}", set.instance_type, set.group)));
        if !unpriced.is_empty() {
            estimate.warnings.push(format!(
                "no price is known for {unpriced}, so those nodes and their pods are in neither total; \
                 add an InstanceCatalog that lists the size"
            ));
        }
        for node in workers.iter().filter_map(|worker| worker.node.as_ref()) {
            estimate.blocking.extend(pods::blocking(&index, node, now));
            estimate.losing_protection.extend(pods::losing_protection(&index, node, now));
        }

        let placements = Placements::of(&index);
        let priced = workers.iter().filter_map(|it| Some((it.node.as_ref()?, it.price?)));
        let vacated = priced.map(|(node, price)| Vacated::take(&mut index, node, price)).collect();
        let (snapshot, plan) = estimate.plan_without(&mut index, vacated, policy, now);
        estimate.price_per_hour_after.0 = estimate.price_per_hour_after.0 + plan.price();
        let covered = covered(&index, now) + plan.covered_by(&snapshot.launch_limits.cover);
        estimate.covered_per_hour_after = Amount(covered);
        estimate.pods = plan.placements.len();
        estimate.new_nodes = node_sets(&plan);
        estimate.unschedulable =
            plan.unplaced.iter().map(|(pod, why)| Remark::on(&index, pod, why)).collect();
        estimate.risks = placements.risks_of_moves(plan.placements.iter().map(|(pod, place)| {
            let capacity_type = match place {
                PlacedOn::New(at) => plan.claims[*at].offering.capacity_type,
                PlacedOn::Existing(_) => CapacityType::OnDemand,
            };
            (&snapshot.pods[*pod].name, capacity_type)
        }));
        estimate
    }

    /// Plans the pods of the vacated workers. A worker with a pod that no pool can take is kept and
    /// paid for, so that the saving never rests on a pod that would not run.
    fn plan_without(
        &mut self,
        index: &mut Index,
        mut vacated: Vec<Vacated>,
        policy: &Policy,
        now: Timestamp,
    ) -> (Snapshot, Plan) {
        loop {
            let snapshot = index.snapshot(policy, Purpose::Provisioning, now);
            let plan = plan(&snapshot);
            let unplaced: BTreeMap<_, _> = plan.unplaced.iter().cloned().collect();
            let mut kept = BTreeSet::new();
            for worker in &vacated {
                let mut own = worker.pods.iter();
                let Some((pod, why)) = own.find_map(|(key, _)| unplaced.get_key_value(key)) else {
                    continue;
                };
                worker.put_back(index);
                self.price_per_hour_after.0 = self.price_per_hour_after.0 + worker.price;
                self.kept_workers.push(Remark::on(index, pod, why));
                kept.insert(worker.node.metadata.name.clone());
            }
            if kept.is_empty() {
                return (snapshot, plan);
            }
            vacated.retain(|worker| !kept.contains(&worker.node.metadata.name));
        }
    }

    /// By how much what is still to pay falls. This is negative if it rises.
    pub fn saving(&self) -> Price {
        let before = self.price_per_hour_before.0.0 - self.covered_per_hour_before.0.0;
        Price(before - (self.price_per_hour_after.0.0 - self.covered_per_hour_after.0.0))
    }
}
