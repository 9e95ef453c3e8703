//! How far a launch has got, and why a node has its size.

use std::sync::Arc;

use karpenter_capi_core::{
    api::{catalog::CapacityType, condition::ConditionStatus, requirement},
    capi::failure::ProviderError,
    catalog::{Offering, OfferingId},
    model::{
        Text, brief_list, counted, keys,
        quantity::{CPU, MEMORY, PODS, Resources},
    },
    state::{
        fact::Claim,
        launch_limits::{LaunchLimits, QuotaConsumer, RemainingQuota},
        pools::{PoolView, capacity_type},
        progress::Progress,
        snapshot::Snapshot,
    },
};
use karpenter_capi_planner::disrupt::protection;
use karpenter_capi_planner::plan::{PlannedClaim, cheapest_nodes};
use serde::Serialize;

use super::{Asking, Explanation, NotFound};
use crate::money::Parts;

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Launch {
    pub node_claim: Text,
    pub node_pool: Text,
    pub offering: String,
    pub stage: Progress,
    pub created_at: jiff::Timestamp,
    pub machine: Option<Text>,
    pub waits_for: String,
    /// The error in the infrastructure machine's status.
    pub cloud_error: Option<String>,
    /// Why it is launched for pods that had not come yet.
    pub bought_ahead: Option<Text>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size {
    pub offering: String,
    pub price_per_hour: Option<f64>,
    #[serde(flatten)]
    pub parts: Option<Parts>,
    pub allocatable: Resources,
    pub requested: Resources,
    pub reasons: Vec<String>,
}

pub(super) fn offering_of(claim: &Claim) -> String {
    let label = |key| claim.metadata.labels.value(key);
    let zone = label(keys::ZONE).map(|zone| format!(" in zone {zone}")).unwrap_or_default();
    match label(keys::CAPACITY_TYPE).zip(label(keys::INSTANCE_TYPE)) {
        Some((capacity_type, size)) => format!("{capacity_type} {size}{zone}"),
        None => "a size that is not chosen yet".into(),
    }
}

/// Lists the resources without `pods`, which every pod asks for.
fn amounts(resources: &Resources) -> String {
    let main = [CPU, MEMORY]
        .into_iter()
        .chain(resources.keys().map(Text::as_str).filter(|it| it.contains('/')));
    brief_list(main.map(|resource| format!("{} {resource}", resources.amount(resource))))
}

impl Asking<'_> {
    pub(super) fn node(self, name: &str) -> Result<Explanation, NotFound> {
        // A node that is still booting has only its NodeClaim's name.
        if !self.index.nodes.contains_key(name) && self.index.claims.contains_key(name) {
            return self.claim(name);
        }
        let node = self
            .index
            .nodes
            .get(name)
            .ok_or_else(|| NotFound::among("Node", name, self.index.nodes.keys()))?;
        let summary = if node.metadata.labels.contains(keys::NODE_CLAIM) {
            "karpenter-capi launched it, but its NodeClaim is lost. A running controller makes that again from its Machine."
        } else if node.metadata.annotations.contains(keys::MIGRATION) {
            "`karpenter-capi migrate` has cordoned it. Run that with --retire to go on, or with --undo."
        } else {
            "It has no NodeClaim: karpenter-capi did not launch it, and never removes it. Pods may move to it."
        };
        let mut notes = Vec::new();
        if node.metadata.annotations.contains(keys::MIGRATION) {
            let protections = protection::against_migration(self.index, node, self.now);
            notes.extend(protections.iter().map(|it| format!("It is not drained, as {it}.")));
        }
        let foreign = || Explanation { summary: summary.into(), notes, ..Explanation::default() };
        let answer = self.index.claim_of(node).map_or_else(foreign, |claim| self.life_of(claim));
        Ok(Explanation { kind: "Node", name: name.into(), ..answer })
    }

    pub(super) fn claim(self, name: &str) -> Result<Explanation, NotFound> {
        // People often have the Node's name at hand.
        let of_node = || self.index.claim_of(self.index.nodes.get(name)?);
        let claim = self
            .index
            .claims
            .get(name)
            .or_else(of_node)
            .ok_or_else(|| NotFound::among("NodeClaim", name, self.index.claims.keys()))?;
        Ok(Explanation {
            kind: "NodeClaim",
            name: claim.metadata.name.as_str().into(),
            ..self.life_of(claim)
        })
    }

    fn life_of(self, claim: &Arc<Claim>) -> Explanation {
        let name = &claim.metadata.name;
        let stage = Progress::of(claim);
        if !claim.spec.node_class_ref.is_ours() || self.index.is_inherited(claim) {
            let summary = format!(
                "NodeClaim {name} was made by another Karpenter provider, so karpenter-capi leaves its node alone."
            );
            return Explanation { summary, ..Explanation::default() };
        }
        let pool =
            claim.metadata.labels.value(keys::NODE_POOL).map(|pool| format!(" of NodePool {pool}"));
        let node = claim.status.node_name.as_ref().map(|node| format!(" as node {node}"));
        let is_starting = ![Progress::Running, Progress::Terminating].contains(&stage);
        Explanation {
            summary: format!(
                "NodeClaim {name}{} is {}{}.",
                pool.unwrap_or_default(),
                stage.as_str(),
                node.unwrap_or_default()
            ),
            launch: is_starting.then(|| self.launch(claim)),
            size: Some(self.size(claim)),
            stays: if is_starting { Vec::new() } else { self.stays(claim) },
            ..Explanation::default()
        }
    }

    pub(super) fn launch(self, claim: &Claim) -> Launch {
        let stage = Progress::of(claim);
        let awaited = stage.awaited(claim).filter(|it| it.status != ConditionStatus::True);
        let provider_error = self
            .index
            .infrastructure_of(claim)
            .and_then(|(machine, profile)| machine.status.provider_error(profile, &[]));
        Launch {
            node_claim: claim.metadata.name.clone(),
            node_pool: claim.metadata.labels.get(keys::NODE_POOL).cloned().unwrap_or_default(),
            offering: offering_of(claim),
            stage,
            created_at: claim.metadata.created(),
            machine: self.index.machine_of(claim).map(|machine| machine.metadata.name.clone()),
            waits_for: awaited
                .map_or("no controller has reported on it yet".into(), |it| it.message.clone()),
            bought_ahead: claim.metadata.annotations.get(keys::BOUGHT_AHEAD).cloned(),
            cloud_error: provider_error.map(|provider_error| match provider_error {
                ProviderError::Refused(refusal) => refusal.message,
                ProviderError::Retrying(message) | ProviderError::BootstrapFailed(message) => {
                    message
                }
            }),
        }
    }

    fn size(self, claim: &Claim) -> Size {
        let node = self.index.live_node(claim);
        let requests = &claim.spec.resources.requests;
        let origin = match self.index.pool_of(claim) {
            None => {
                "It belongs to no NodePool, and got the cheapest offering that meets its own spec."
                    .into()
            }
            Some(_) if requests.is_empty() => {
                "It was not launched for pods, so it got its pool's cheapest offering.".into()
            }
            Some(_) => format!(
                "It was planned for {}, DaemonSets included, requesting {}. The planner seeks the lowest price of a whole batch.",
                counted(requests.amount(PODS).whole_units().unsigned_abs() as usize, "pod"),
                amounts(requests)
            ),
        };
        let replaces = claim
            .metadata
            .annotations
            .value(keys::REPLACES)
            .map(|old| format!("It replaced NodeClaim {old}."));
        let ahead = claim.metadata.annotations.value(keys::BOUGHT_AHEAD);
        let ahead = ahead.map(|why| format!("It was bought ahead: {why}."));
        let learned = self.index.learned_requests(claim, self.now).map(|requests| {
            format!(
                "Real nodes have shown that one like it needs {requests}. Plans leave that room."
            )
        });
        Size {
            offering: offering_of(claim),
            price_per_hour: self.index.price(claim).map(|price| price.per_hour()),
            parts: self.index.price_parts(claim).map(Into::into),
            requested: node
                .as_ref()
                .map(|it| self.index.node_usage(&it.metadata.name).used.clone())
                .unwrap_or_default(),
            allocatable: node.map_or_else(
                || self.index.expected_resources(claim).1,
                |node| node.allocatable.clone(),
            ),
            reasons: [Some(origin), ahead, learned, replaces, self.alternative(claim)]
                .into_iter()
                .flatten()
                .collect(),
        }
    }

    /// How it compares with what the planner would choose for the same requests and requirements today.
    fn alternative(self, claim: &Claim) -> Option<String> {
        let pool = self.index.pool_of(claim)?;
        let mut view = PoolView::of(
            pool,
            &self.index.class_of_pool(pool).ok()?.instance_type_sets,
            Resources::default(),
        );
        view.requirements = view.requirements.and(&requirement::combine(&claim.spec.requirements));
        view.limits = Resources::default();
        let mut snapshot = Snapshot {
            pools: vec![view],
            daemons: Vec::new(),
            ..self.index.bare_snapshot(self.policy, self.now)
        };
        let limits = std::mem::take(&mut snapshot.launch_limits);
        let best =
            cheapest_nodes(snapshot.clone(), &claim.spec.resources.requests, 1).ok()?.pop()?;
        if best.price >= self.index.price(claim)? {
            return Some(
                "No cheaper offering that its pool allows could hold what it was planned for."
                    .into(),
            );
        }
        Some(format!(
            "{} would hold that for {:.3} per hour today. {}.",
            best.offering,
            best.price.per_hour(),
            why_not_chosen(claim, &best, &snapshot, &limits)
        ))
    }
}

/// What speaks against a cheaper offering than the claim's own.
fn why_not_chosen(
    claim: &Claim,
    best: &PlannedClaim,
    snapshot: &Snapshot,
    limits: &LaunchLimits,
) -> String {
    let OfferingId { instance_type, zone, capacity_type } = &best.offering;
    let sets = snapshot.pools.iter().flat_map(|pool| &pool.instance_type_sets);
    for set in sets.filter(|set| set.blueprint == best.blueprint) {
        let Some(size) = set.instance_types.iter().find(|it| it.name == *instance_type) else {
            continue;
        };
        let is_best = |it: &&Offering| it.zone == *zone && it.capacity_type == *capacity_type;
        let Some(offering) = size.offerings.iter().find(is_best) else { continue };
        if let Some(shortage) =
            limits.shortages.iter().find(|it| it.scope.covers(set, size, offering))
        {
            return format!("It is ruled out for now: {}", shortage.backoff.message);
        }
        let machine = QuotaConsumer {
            class: &claim.spec.node_class_ref.name,
            blueprint: &set.blueprint,
            capacity_type: *capacity_type,
            draw: &size.quota,
        };
        let is_exceeded = |it: &&RemainingQuota| it.quota_key.charge(machine) > it.left.max(0);
        if let Some(quota) = limits.remaining_quotas.iter().find(is_exceeded) {
            return format!("It is ruled out, as {}", quota.why);
        }
        if limits.doubt(set, size, offering).is_some() {
            return "Launches like it have failed lately, so it is a last resort".into();
        }
        let is_risky =
            size.evicted_percent > 0 || limits.spot_risks.of(instance_type, zone.as_ref()) > 0;
        if *capacity_type == CapacityType::Spot && is_risky {
            return "Its spot VMs are often taken back, and that is counted against it".into();
        }
    }
    if !limits.cover.amounts.is_empty() && self::capacity_type(claim) == CapacityType::OnDemand {
        return "That is the list price, before your commitments".into();
    }
    "Nothing rules it out now, so consolidation may move there".into()
}
