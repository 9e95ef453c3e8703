//! What the controller would do to the nodes that a cluster already has.

use karpenter_capi_core::api::catalog::CapacityType;
use karpenter_capi_core::model::{Text, brief_list};
use karpenter_capi_planner::disrupt::preview::{Preview, Step};
use serde::Serialize;

use crate::money::Amount;

/// Part of the released JSON form of a report.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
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
            added: added.collect(),
        }
    }
}

impl From<Preview> for Changes {
    fn from(preview: Preview) -> Self {
        let Preview { drifted, steps, blocked, before, after, is_complete, .. } = preview;
        let drifted = drifted.into_iter().map(|(node, drift)| Explained {
            node,
            reason: drift.reason.into(),
            message: drift.message,
        });
        let blocked = blocked.into_iter().map(|(node, (reason, blocker))| Explained {
            node,
            reason: reason.to_string(),
            message: blocker.to_string(),
        });
        Self {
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

impl Changes {
    /// Headings with their lines. Empty ones are left out.
    pub fn sections(&self) -> Vec<(&'static str, Vec<String>)> {
        let explained = |all: &[Explained]| {
            all.iter().map(|it| format!("{} ({}): {}", it.node, it.reason, it.message)).collect()
        };
        let moves = self.moves.iter().map(
            |Move { reason, removed, added, pods_moved, saving_per_hour }| {
                let added = brief_list(added.iter().map(|node| match node.capacity_type {
                    CapacityType::OnDemand => format!("{} {}", node.instance_type, node.name),
                    other => format!("{other} {} {}", node.instance_type, node.name),
                }));
                let parts = [("remove", brief_list(removed)), ("add", added)]
                    .into_iter()
                    .filter(|(_, list)| !list.is_empty());
                let parts: Vec<_> = parts.map(|(verb, list)| format!("{verb} {list}")).collect();
                format!(
                    "{reason}: {}; {:+.3} per hour, {} moved",
                    parts.join("; "),
                    // A plain negation would print "-0.000" for a move that changes nothing.
                    0.0 - saving_per_hour,
                    super::counted(*pods_moved, "pod")
                )
            },
        );
        let all: [(_, Vec<_>); 3] = [
            ("Nodes that drift", explained(&self.drifted)),
            ("Moves, in order", moves.collect()),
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
        let mut text =
            format!("All nodes of ours: {before} {currency} per hour now, {after} {when}");
        let (before, after) = (self.covered_per_hour_before, self.covered_per_hour_after);
        if before.0.max(after.0).0 > 0 {
            text += &format!(". Commitments cover {before} now, and {after} then");
        }
        text
    }
}
