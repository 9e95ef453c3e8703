//! What the controller would do to the nodes that a cluster already has.

use karpenter_capi_core::model::{Text, brief_list, price::Price};
use karpenter_capi_planner::disrupt::{
    Reason,
    preview::{Motive, Preview},
};
use serde::Serialize;

use super::as_number;

/// Part of the released JSON form of a report.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    drifted: Vec<Explained>,
    moves: Vec<Move>,
    blocked: Vec<Explained>,
    #[serde(serialize_with = "as_number")]
    price_per_hour_before: Price,
    #[serde(serialize_with = "as_number")]
    price_per_hour_after: Price,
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
    #[serde(serialize_with = "as_number")]
    price_per_hour: Price,
}

impl From<Preview> for Changes {
    fn from(Preview { drifted, steps, blocked, before, after, is_complete }: Preview) -> Self {
        let word = |reason: Reason| format!("{reason:?}");
        let moves = steps.into_iter().map(|step| Move {
            reason: if let Motive::Disruption(reason) = step.motive {
                word(reason)
            } else {
                "Scaling".into()
            },
            saving_per_hour: Price(
                step.price_removed.0 - step.added.iter().map(|(_, it)| it.price).sum::<Price>().0,
            )
            .per_hour(),
            removed: step.removed,
            pods_moved: step.pods,
            added: (step.added.into_iter())
                .map(|(name, node)| Added {
                    name,
                    instance_type: node.offering.instance_type,
                    zone: node.offering.zone.unwrap_or_default(),
                    price_per_hour: node.price,
                })
                .collect(),
        });
        Self {
            drifted: drifted
                .into_iter()
                .map(|(node, it)| Explained { node, reason: it.reason.into(), message: it.message })
                .collect(),
            moves: moves.collect(),
            blocked: blocked
                .into_iter()
                .map(|(node, (reason, message))| Explained { node, reason: word(reason), message })
                .collect(),
            price_per_hour_before: before,
            price_per_hour_after: after,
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
                let added = brief_list(
                    added.iter().map(|node| format!("{} {}", node.instance_type, node.name)),
                );
                let parts = [("remove", brief_list(removed)), ("add", added)]
                    .into_iter()
                    .filter(|(_, list)| !list.is_empty());
                let parts: Vec<_> = parts.map(|(verb, list)| format!("{verb} {list}")).collect();
                format!(
                    "{reason}: {}; {:+.3} per hour, {} moved",
                    parts.join("; "),
                    -saving_per_hour,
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

    pub fn summary(&self) -> String {
        let (before, after) =
            (self.price_per_hour_before.per_hour(), self.price_per_hour_after.per_hour());
        let when = if self.complete {
            "once the cluster has settled"
        } else {
            "where this preview stopped"
        };
        format!("All nodes of ours: {before:.3} per hour now, {after:.3} {when}")
    }
}
