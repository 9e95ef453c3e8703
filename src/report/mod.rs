//! Plans as tables, JSON and HTML.

pub mod cost;
pub mod explanation;
pub mod history;
pub mod html;
pub mod markdown;
pub mod migration;
pub mod preview;
#[cfg(feature = "demo")]
pub mod simulation;
pub mod sizes;
pub mod status;
mod style;
pub mod table;

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    model::{
        Text, brief_list,
        labels::Labels,
        names::{NamespacedName, PoolName},
        price::PriceParts,
        quantity::Resources,
    },
    state::{expectations::LearnedRequests, snapshot::Snapshot},
};
use karpenter_capi_planner::plan::{PlacedOn, Plan};
use serde::Serialize;

use crate::money::{Amount, Parts};

pub use karpenter_capi_core::model::counted;

/// The JSON form of a report is a released format: fields may be added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report<'a> {
    pub node_claims: Vec<NewNode<'a>>,
    pub existing_nodes: Vec<ExistingNode<'a>>,
    pub unschedulable: Vec<Unschedulable<'a>>,
    pub price_per_hour: Amount,
    #[serde(flatten)]
    pub parts: Parts,
    pub price_per_month: f64,
    pub covered_per_hour: Amount,
    pub still_to_pay_per_hour: Amount,
    pub currency: &'a str,
    pub planning_seconds: f64,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<preview::Changes>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NewNode<'a> {
    pub node_pool: &'a PoolName,
    pub instance_type: &'a str,
    /// Empty if the node is in no zone.
    pub zone: &'a str,
    pub capacity_type: CapacityType,
    pub price_per_hour: Amount,
    #[serde(flatten)]
    pub parts: Parts,
    pub pods: Vec<&'a NamespacedName>,
    pub requests: &'a Resources,
    #[serde(skip_serializing_if = "LearnedRequests::is_empty")]
    pub learned_requests: &'a LearnedRequests,
    pub allocatable: &'a Resources,
    pub labels: &'a Labels,
    pub fallback_instance_types: &'a [Text],
    #[serde(skip)]
    pub pod_requests: Vec<&'a Resources>,
}

#[derive(Serialize)]
pub struct ExistingNode<'a> {
    pub name: &'a str,
    pub pods: Vec<&'a NamespacedName>,
}

#[derive(Serialize)]
pub struct Unschedulable<'a> {
    pub pod: &'a NamespacedName,
    pub reason: String,
}

impl<'a> Report<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        plan: &'a Plan,
        currency: &'a str,
        mut warnings: Vec<String>,
    ) -> Self {
        let node_claims = plan.claims.iter().map(|claim| NewNode {
            node_pool: &claim.pool,
            instance_type: &claim.offering.instance_type,
            zone: claim.offering.zone.as_deref().unwrap_or_default(),
            capacity_type: claim.offering.capacity_type,
            price_per_hour: Amount(claim.price),
            parts: claim.price_parts.into(),
            pods: claim.pods.iter().map(|pod| &snapshot.pods[*pod].name).collect(),
            requests: &claim.requests,
            learned_requests: &claim.learned_requests,
            allocatable: &claim.allocatable,
            labels: &claim.labels,
            fallback_instance_types: claim.fallbacks.instance_types.get(1..).unwrap_or_default(),
            pod_requests: claim
                .pods
                .iter()
                .map(|pod| &snapshot.pods[*pod].shape.requests)
                .collect(),
        });
        let mut existing_nodes: Vec<_> = snapshot
            .nodes
            .iter()
            .map(|node| ExistingNode { name: node.name(), pods: Vec::new() })
            .collect();
        for (pod, target) in &plan.placements {
            if let PlacedOn::Existing(node) = target {
                existing_nodes[*node].pods.push(&snapshot.pods[*pod].name);
            }
        }
        existing_nodes.retain(|node| !node.pods.is_empty());
        warnings.extend(
            plan.empty_pools
                .iter()
                .map(|(pool, why)| format!("NodePool {pool} can launch nothing: {why}")),
        );
        let covered = plan.covered_by(&snapshot.launch_limits.cover);
        let parts = plan.claims.iter().map(|claim| claim.price_parts);
        Self {
            node_claims: node_claims.collect(),
            existing_nodes,
            unschedulable: plan
                .unplaced
                .iter()
                .map(|(pod, why)| Unschedulable { pod, reason: why.to_string() })
                .collect(),
            price_per_hour: Amount(plan.price()),
            parts: parts.sum::<PriceParts>().into(),
            covered_per_hour: Amount(covered),
            still_to_pay_per_hour: Amount(plan.price().less(covered)),
            currency,
            price_per_month: (plan.price().per_month() * 100.0).round() / 100.0,
            planning_seconds: 0.0,
            changes: None,
            warnings,
        }
    }

    pub fn has_pending_pods(&self) -> bool {
        !(self.node_claims.is_empty()
            && self.existing_nodes.is_empty()
            && self.unschedulable.is_empty())
    }

    pub fn summary(&self) -> String {
        let pods = self.node_claims.iter().map(|node| node.pods.len()).sum();
        let nodes = self.node_claims.len();
        let (hourly, currency) = (self.price_per_hour, self.currency);
        let monthly = self.price_per_month;
        format!(
            "{} for {}: {hourly} {currency} per hour, {monthly:.2} per month",
            counted(nodes, "new node"),
            counted(pods, "pod")
        )
    }

    /// What the price consists of, and how much of it is paid already.
    pub fn price_details(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.parts.describe().map(|it| format!("Per hour: {it}")));
        if self.covered_per_hour.0.0 > 0 {
            lines.push(format!(
                "Commitments cover {} per hour, so {} is still to pay",
                self.covered_per_hour, self.still_to_pay_per_hour
            ));
        }
        lines
    }

    pub fn pods_on_existing_nodes(&self) -> Option<String> {
        let pods = self.existing_nodes.iter().map(|node| node.pods.len()).sum();
        if pods == 0 {
            return None;
        }
        let nodes = self.existing_nodes.len();
        Some(format!("{} on {}", counted(pods, "more pod"), counted(nodes, "existing node")))
    }

    /// One sentence for each set of requests that was learned, with the nodes that have it.
    pub fn learned_requests(&self) -> Vec<String> {
        let mut sizes = BTreeMap::<_, BTreeSet<_>>::new();
        for node in self.node_claims.iter().filter(|node| !node.learned_requests.is_empty()) {
            let key = (node.node_pool, node.learned_requests.to_string());
            sizes.entry(key).or_default().insert(node.instance_type);
        }
        let sentence = |((pool, requests), sizes)| {
            let sizes = brief_list(sizes);
            format!("Learned from real nodes, for each {sizes} of NodePool {pool}: {requests}")
        };
        sizes.into_iter().map(sentence).collect()
    }

    /// The unschedulable pods, in runs of neighbours that have the same reason.
    pub fn unschedulable_runs(&self) -> impl Iterator<Item = &[Unschedulable<'a>]> {
        self.unschedulable.chunk_by(|a, b| a.reason == b.reason)
    }
}

impl NewNode<'_> {
    /// The percentage of a resource that `requests` take of this node.
    pub fn share(&self, requests: &Resources, resource: &str) -> f64 {
        100.0 * requests.amount(resource).0 as f64
            / self.allocatable.amount(resource).0.max(1) as f64
    }
}

/// Keeps text from a file from moving the cursor or recolouring a terminal.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && c != '\n' { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}
