//! A cluster at a glance. It holds moments and no ages, so that it changes only when the cluster does.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{
        condition::{DISRUPTION_REASON, DRIFTED, EXPECTING_PODS},
        learned::OfferingScope,
    },
    model::{
        Text, keys,
        price::Price,
        quantity::{CPU, MEMORY, Resources},
    },
    state::{
        devices::DeviceId,
        fact::{Claim, Pool},
        index::Index,
        progress::Progress,
    },
};
use karpenter_capi_planner::disrupt::{candidates::stop_of, protection};
use serde::Serialize;

use super::{Asking, Launch, claim::offering_of};
use crate::money::Parts;

#[derive(Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// What keeps a controller from launching and removing nodes.
    pub problem: Option<String>,
    pub price_per_hour: f64,
    pub currency: String,
    pub pending_pods: usize,
    /// How many nodes we did not launch.
    pub other_nodes: usize,
    pub node_pools: Vec<PoolStatus>,
    pub nodes: Vec<NodeStatus>,
    pub launches: Vec<Launch>,
    pub disruptions: Vec<Disruption>,
    pub ruled_out: Vec<RuledOut>,
}

/// Percentages of allocatable that pods request.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Fullness {
    pub cpu_percent: u32,
    pub memory_percent: u32,
    /// These two are counts, of every vendor's GPUs.
    pub gpus: i64,
    pub gpus_requested: i64,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolStatus {
    pub name: Text,
    pub problem: Option<String>,
    pub nodes: usize,
    #[serde(flatten)]
    pub fullness: Fullness,
    pub price_per_hour: f64,
    pub usage: Resources,
    pub limits: Resources,
    /// Why room is launched or kept for pods that have not come yet.
    pub expected_pods: Option<String>,
    /// When its budgets next let a drifted node go, if they let none go now.
    pub window_opens_at: Option<Timestamp>,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub name: Text,
    pub node_claim: Text,
    pub node_pool: Text,
    pub instance_type: Text,
    pub zone: Text,
    pub capacity_type: Text,
    pub ready: bool,
    pub cordoned: bool,
    pub drifted: bool,
    /// Why a drifted node has not been replaced yet.
    pub waits_because: Option<String>,
    pub pods: usize,
    #[serde(flatten)]
    pub fullness: Fullness,
    pub price_per_hour: Option<f64>,
    #[serde(flatten)]
    pub parts: Option<Parts>,
    pub created_at: Timestamp,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Disruption {
    pub node_claim: Text,
    pub offering: String,
    pub reason: Text,
    pub since: Option<Timestamp>,
    pub detail: String,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct RuledOut {
    pub offerings: String,
    /// When the next try is made. `None` lasts until something changes.
    pub until: Option<Timestamp>,
    pub reason: String,
}

fn describe(scope: &OfferingScope) -> String {
    let kin = scope.quota_family.as_ref().map(|_| "and larger sizes of its family".to_string());
    let size = scope.instance_type.as_deref().unwrap_or("any size");
    let parts = [
        scope.capacity_type.map(|it| it.to_string()),
        Some(size.into()),
        kin,
        scope.zone.as_ref().map(|zone| format!("in zone {zone}")),
        scope.blueprint.as_ref().map(|name| format!("from {name}")),
        scope.subnet.as_ref().map(|name| {
            format!("in subnet {}", if name.is_empty() { "of the cluster" } else { name })
        }),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn problem_of(index: &Index, pool: &Pool) -> Option<String> {
    let of_budgets =
        || Some(format!("none of its nodes is removed: {}", pool.spec.budgets().err()?));
    index.class_of_pool(pool).err().or_else(|| stop_of(pool).map(Into::into)).or_else(of_budgets)
}

pub(super) fn expected_pods(pool: &Pool) -> Option<&str> {
    Some(&pool.status.conditions.get(EXPECTING_PODS)?.message)
}

pub(super) fn ruled_out(index: &Index, now: Timestamp) -> Vec<RuledOut> {
    let launch_limits = index.launch_limits(now);
    let shortages = launch_limits.shortages.into_iter().map(|it| RuledOut {
        offerings: describe(&it.scope),
        until: Some(it.backoff.until.0),
        reason: it.backoff.message,
    });
    let used_up = launch_limits
        .remaining_quotas
        .into_iter()
        .filter(|quota| quota.left <= 0 || quota.next_try.is_some());
    shortages
        .chain(used_up.map(|it| RuledOut {
            offerings: it.quota_key.to_string(),
            until: it.next_try,
            reason: it.why,
        }))
        .collect()
}

impl Asking<'_> {
    pub fn status(self) -> Status {
        let index = self.index;
        let mut usage = index.usage();
        let is_starting = |claim: &&Arc<Claim>| {
            ![Progress::Running, Progress::Terminating].contains(&Progress::of(claim))
        };
        let allocated = index.devices.allocated();
        let mut nodes: Vec<_> =
            index.our_claims().filter_map(|claim| self.node_status(claim, &allocated)).collect();
        let mut waits = self.waits_of_drifted();
        for node in nodes.iter_mut().filter(|node| node.drifted) {
            node.waits_because = waits.remove(&node.node_claim);
        }
        let pools = index.our_pools().map(|(name, pool)| {
            let own: Vec<_> = index
                .our_claims()
                .filter(|it| it.metadata.labels.value(keys::NODE_POOL) == Some(name))
                .collect();
            PoolStatus {
                name: pool.metadata.name.clone(),
                problem: problem_of(index, pool),
                nodes: own.len(),
                fullness: self.fullness(&own, &allocated),
                price_per_hour: own
                    .iter()
                    .filter_map(|claim| index.price(claim))
                    .sum::<Price>()
                    .per_hour(),
                usage: usage.remove(name).unwrap_or_default(),
                limits: pool.spec.limits.clone(),
                expected_pods: expected_pods(pool).map(Into::into),
                window_opens_at: self.window_opens_at(pool),
            }
        });
        Status {
            problem: None,
            price_per_hour: index
                .our_claims()
                .filter_map(|claim| index.price(claim))
                .sum::<Price>()
                .per_hour(),
            currency: index.currency().into(),
            pending_pods: index.pending.len(),
            other_nodes: index.nodes.len().saturating_sub(nodes.len()),
            node_pools: pools.collect(),
            nodes,
            launches: index
                .our_claims()
                .filter(is_starting)
                .map(|claim| self.launch(claim))
                .collect(),
            disruptions: index.our_claims().filter_map(|claim| self.disruption(claim)).collect(),
            ruled_out: ruled_out(index, self.now),
        }
    }

    fn fullness(self, claims: &[&Arc<Claim>], allocated: &BTreeSet<DeviceId>) -> Fullness {
        let mut room = Resources::default();
        let mut used = Resources::default();
        let mut claimed_gpus = 0;
        for node in claims.iter().flat_map(|claim| self.index.nodes_of(claim)) {
            claimed_gpus += self.index.devices.claimed_gpus(&node.metadata.name, allocated) as i64;
            room.add(&node.allocatable);
            used.add(&self.index.node_usage(&node.metadata.name).used);
        }
        let percent = |it| {
            (100.0 * used.amount(it).0 as f64 / room.amount(it).0.max(1) as f64).round() as u32
        };
        Fullness {
            cpu_percent: percent(CPU),
            memory_percent: percent(MEMORY),
            gpus: room.gpus().max(claimed_gpus),
            gpus_requested: used.gpus().max(claimed_gpus),
        }
    }

    fn node_status(self, claim: &Arc<Claim>, allocated: &BTreeSet<DeviceId>) -> Option<NodeStatus> {
        let node = self.index.live_node(claim)?;
        let label = |key| claim.metadata.labels.get(key).cloned().unwrap_or_default();
        Some(NodeStatus {
            name: node.metadata.name.clone(),
            node_claim: claim.metadata.name.clone(),
            node_pool: label(keys::NODE_POOL),
            instance_type: label(keys::INSTANCE_TYPE),
            zone: label(keys::ZONE),
            capacity_type: label(keys::CAPACITY_TYPE),
            ready: node.is_ready,
            cordoned: node.is_cordoned,
            drifted: claim.status.conditions.is_true(DRIFTED),
            waits_because: None,
            pods: self.index.node_usage(&node.metadata.name).bound_pods.len(),
            fullness: self.fullness(&[claim], allocated),
            price_per_hour: self.index.price(claim).map(Price::per_hour),
            parts: self.index.price_parts(claim).map(Into::into),
            created_at: claim.metadata.created(),
        })
    }

    fn disruption(self, claim: &Claim) -> Option<Disruption> {
        let conditions = &claim.status.conditions;
        let deleted = claim.metadata.deleted();
        let chosen = conditions.get(DISRUPTION_REASON);
        let detail = match deleted {
            Some(_) => protection::deletion_waits_for(self.index, claim, self.now),
            None => chosen?.message.clone(),
        };
        Some(Disruption {
            detail,
            node_claim: claim.metadata.name.clone(),
            offering: offering_of(claim),
            reason: chosen.map_or("Deleted".into(), |it| it.reason.clone()),
            since: conditions.changed_at(DISRUPTION_REASON).or(deleted),
        })
    }
}
