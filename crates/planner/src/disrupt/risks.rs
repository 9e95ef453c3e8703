//! What a reviewer should know before a change is applied.

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    model::{
        Text, keys,
        names::{NamespacedName, NodeName},
    },
    state::{
        controller::Workload,
        index::Index,
        pod::{OwnerKind, PodRow},
    },
};
use serde::Serialize;

/// The variants are in order of gravity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum RiskKind {
    /// No node could take a pod of the workload.
    Stranded,
    MovedToSpot,
    SingleReplicaRestarted,
    LimitBelowUse,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Risk {
    pub kind: RiskKind,
    /// A workload as `NAMESPACE/NAME`, or what has the limit.
    pub subject: String,
    pub message: String,
}

struct Placement {
    workload: NamespacedName,
    node: NodeName,
    is_on_spot: bool,
    /// Whether its workload has no pod while this one moves.
    is_only_replica: bool,
}

/// Where the pods run before anything moves.
pub struct Placements(BTreeMap<NamespacedName, Placement>);

fn spot_nodes(index: &Index) -> BTreeSet<Text> {
    let on_spot = index.vms().filter(|vm| vm.capacity_type == CapacityType::Spot);
    on_spot.filter_map(|vm| Some(vm.node?.metadata.name.clone())).collect()
}

fn risks_of(
    kind: RiskKind,
    by_workload: BTreeMap<&NamespacedName, String>,
) -> impl Iterator<Item = Risk> {
    by_workload.into_iter().map(move |(name, message)| Risk {
        kind,
        subject: name.to_string(),
        message,
    })
}

impl Placements {
    pub fn of(index: &Index) -> Self {
        let spot = spot_nodes(index);
        let mut replicas = BTreeMap::<_, usize>::new();
        let mut placements = BTreeMap::new();
        let is_service =
            |pod: &PodRow| Workload::of(pod).is_some_and(|it| it.kind != OwnerKind::Job);
        for (key, pod) in index.pods.iter().filter(|(_, pod)| pod.is_reschedulable()) {
            let Some(node) = pod.node().cloned() else { continue };
            let workload = index.workload_name(key, pod);
            *replicas.entry(workload.clone()).or_default() += 1;
            let is_on_spot = spot.contains(&*node);
            let is_only_replica = is_service(pod) && !index.starts_before_evict(pod);
            placements
                .insert(key.clone(), Placement { workload, node, is_on_spot, is_only_replica });
        }
        for placement in placements.values_mut() {
            placement.is_only_replica &= replicas.get(&placement.workload) == Some(&1);
        }
        Self(placements)
    }

    /// The risks of moving each pod to a node of that capacity type.
    pub fn risks_of_moves<'a>(
        &self,
        moves: impl IntoIterator<Item = (&'a NamespacedName, CapacityType)>,
    ) -> Vec<Risk> {
        let mut to_spot = BTreeMap::new();
        let mut restarted = BTreeMap::new();
        for (key, capacity_type) in moves {
            let Some(before) = self.0.get(key) else { continue };
            if capacity_type == CapacityType::Spot && !before.is_on_spot {
                let message = "moves to spot nodes, which the cloud can take back at any time";
                to_spot.insert(&before.workload, message.into());
            }
            if before.is_only_replica {
                let message = format!(
                    "has one replica, and is down while that moves (see {})",
                    keys::START_BEFORE_EVICT
                );
                restarted.insert(&before.workload, message);
            }
        }
        let restarts = risks_of(RiskKind::SingleReplicaRestarted, restarted);
        risks_of(RiskKind::MovedToSpot, to_spot).chain(restarts).collect()
    }

    /// The risks of having the pods where `index` has them now.
    pub fn risks_until(&self, index: &Index) -> Vec<Risk> {
        let spot = spot_nodes(index);
        self.risks_of_moves(self.0.iter().filter_map(|(key, before)| {
            let node = index.pods.get(key)?.node().filter(|node| **node != before.node)?;
            Some((
                key,
                if spot.contains(&**node) { CapacityType::Spot } else { CapacityType::OnDemand },
            ))
        }))
    }

    /// Each item is a pod that has no other place, and why.
    pub fn risks_of_stranding<'a>(
        &self,
        pods: impl IntoIterator<Item = (&'a NamespacedName, String)>,
    ) -> Vec<Risk> {
        let mut stranded = BTreeMap::new();
        for (key, why) in pods {
            if let Some(before) = self.0.get(key) {
                let message =
                    || format!("would have nowhere to go from node {}: {why}", before.node);
                stranded.entry(&before.workload).or_insert_with(message);
            }
        }
        risks_of(RiskKind::Stranded, stranded).collect()
    }
}

/// A limit removes no node. It keeps the pool from launching any, also as a replacement.
pub fn limits_below_use(index: &Index) -> Vec<Risk> {
    let risk = |subject, limit: String, used: String| Risk {
        kind: RiskKind::LimitBelowUse,
        subject,
        message: format!("has a limit of {limit} and uses {used}, so it cannot grow"),
    };
    let usage = index.usage();
    let mut risks = Vec::new();
    for (name, pool) in index.our_pools().filter(|(_, pool)| !pool.metadata.is_deleting()) {
        for (resource, limit) in pool.spec.limits.iter() {
            let used = usage.get(name).map(|it| it.amount(resource)).unwrap_or_default();
            if used > *limit {
                risks.push(risk(
                    format!("NodePool {name}"),
                    format!("{limit} {resource}"),
                    used.to_string(),
                ));
            }
        }
    }
    for ceiling in index.ceilings().into_iter().filter(|it| it.spent > it.limit) {
        let subject = ceiling.pool.map_or("The Cluster".into(), |name| format!("NodePool {name}"));
        let limit = format!("{} {} per hour", ceiling.limit, index.currency());
        risks.push(risk(subject, limit, format!("{:.3}", ceiling.spent.per_hour())));
    }
    risks
}
