//! What the controller would do to the nodes that a cluster already has.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    api::catalog::CapacityType,
    model::{Text, brief_list, names::NamespacedName, price::Price},
};
use karpenter_capi_planner::disrupt::{
    preview::{Preview, Step},
    risks::Risk,
};
use serde::Serialize;

use crate::money::{Amount, signed};

/// Part of the released JSON form of a report.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    pub risks: Vec<Risk>,
    drifted: Vec<Explained>,
    moves: Vec<Move>,
    blocked: Vec<Explained>,
    price_per_hour_before: Amount,
    price_per_hour_after: Amount,
    covered_per_hour_before: Amount,
    covered_per_hour_after: Amount,
    /// False if the preview stopped before the cluster had settled.
    complete: bool,
}

#[derive(Serialize)]
struct Explained {
    node: Text,
    reason: String,
    message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Move {
    reason: String,
    removed: Vec<Text>,
    added: Vec<Added>,
    pods_moved: usize,
    workloads: BTreeSet<NamespacedName>,
    /// Negative if the move costs more.
    saving_per_hour: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Added {
    name: Text,
    instance_type: Text,
    zone: Text,
    capacity_type: CapacityType,
    price_per_hour: Amount,
}

impl From<Step> for Move {
    fn from(step: Step) -> Self {
        let added = step.added.into_iter().map(|(name, node)| Added {
            name,
            instance_type: node.offering.instance_type,
            capacity_type: node.offering.capacity_type,
            zone: node.offering.zone.unwrap_or_default(),
            price_per_hour: Amount(node.price),
        });
        Self {
            reason: step.reason.as_str().into(),
            saving_per_hour: step.saving.per_hour(),
            removed: step.removed,
            pods_moved: step.pods,
            workloads: step.workloads,
            added: added.collect(),
        }
    }
}

impl From<Preview> for Changes {
    fn from(preview: Preview) -> Self {
        let Preview { risks, drifted, steps, blocked, before, after, is_complete, .. } = preview;
        let drifted = drifted.into_iter().map(|(node, drift)| Explained {
            node,
            reason: drift.reason.into(),
            message: drift.message,
        });
        let blocked = blocked.into_iter().map(|(node, (reason, blocker))| Explained {
            node,
            reason: reason.as_str().into(),
            message: blocker.to_string(),
        });
        Self {
            risks,
            drifted: drifted.collect(),
            moves: steps.into_iter().map(Move::from).collect(),
            blocked: blocked.collect(),
            price_per_hour_before: Amount(before),
            price_per_hour_after: Amount(after),
            covered_per_hour_before: Amount(preview.covered_before),
            covered_per_hour_after: Amount(preview.covered_after),
            complete: is_complete,
        }
    }
}

impl Move {
    fn line(&self) -> String {
        let added = brief_list(self.added.iter().map(|node| match node.capacity_type {
            CapacityType::OnDemand => format!("{} {}", node.instance_type, node.name),
            other => format!("{other} {} {}", node.instance_type, node.name),
        }));
        let parts = [("remove", brief_list(&self.removed)), ("add", added)];
        let parts = parts.into_iter().filter(|(_, list)| !list.is_empty());
        let parts: Vec<_> = parts.map(|(verb, list)| format!("{verb} {list}")).collect();
        let mut line = format!(
            "{}: {}; {} per hour, {} moved",
            self.reason,
            parts.join("; "),
            signed(Price::of_hour(0.0 - self.saving_per_hour)),
            super::counted(self.pods_moved, "pod")
        );
        if !self.workloads.is_empty() {
            line += &format!(" ({})", brief_list(&self.workloads));
        }
        line
    }
}

pub fn risk_line(risk: &Risk) -> String {
    format!("{} {}", risk.subject, risk.message)
}

impl Changes {
    /// By how much what is still to pay rises. This is negative if it falls.
    pub fn increase(&self) -> Price {
        let before = self.price_per_hour_before.0.0 - self.covered_per_hour_before.0.0;
        Price(self.price_per_hour_after.0.0 - self.covered_per_hour_after.0.0 - before)
    }

    /// Headings with their lines, the risks first. Empty ones are left out.
    pub fn sections(&self) -> Vec<(&'static str, Vec<String>)> {
        let explained = |all: &[Explained]| {
            all.iter().map(|it| format!("{} ({}): {}", it.node, it.reason, it.message)).collect()
        };
        let all: [(_, Vec<_>); 4] = [
            ("Risks", self.risks.iter().map(risk_line).collect()),
            ("Nodes that drift", explained(&self.drifted)),
            ("Moves, in order", self.moves.iter().map(Move::line).collect()),
            ("Nodes that cannot go", explained(&self.blocked)),
        ];
        all.into_iter().filter(|(_, lines)| !lines.is_empty()).collect()
    }

    pub fn summary(&self, currency: &str) -> String {
        let (before, after) = (self.price_per_hour_before, self.price_per_hour_after);
        let when = if self.complete {
            "once the cluster has settled"
        } else {
            "where this preview stopped"
        };
        let change = signed(Price(after.0.0 - before.0.0));
        let mut text = format!(
            "All nodes of ours: {before} {currency} per hour now, {after} {when} ({change})"
        );
        let (before, after) = (self.covered_per_hour_before, self.covered_per_hour_after);
        if before.0.max(after.0).0 > 0 {
            text += &format!(". Commitments cover {before} now, and {after} then");
        }
        text
    }
}
