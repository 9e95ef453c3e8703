//! The status of one cluster, or of a fleet, for the terminal.

use std::collections::BTreeMap;

use jiff::Timestamp;
use karpenter_capi_core::model::{brief_list, names::NamespacedName};

use super::{
    counted,
    style::{BAD, columns, styled},
};
use crate::explain::{age, status::Status};

pub(super) fn since(start: Timestamp, end: Timestamp) -> String {
    age(end.duration_since(start).as_secs().max(0).unsigned_abs())
}

fn table<T, const N: usize>(
    headers: [&str; N],
    items: &[T],
    row: impl Fn(&T) -> [String; N],
) -> Option<String> {
    (!items.is_empty()).then(|| columns(headers, items.iter().map(row)))
}

pub fn render(status: &Status, now: Timestamp) -> String {
    let (percent, price) = (|share: u32| format!("{share}%"), |price: f64| format!("{price:.3}"));
    let pools = table(
        ["NODEPOOL", " NODES", " CPU", " MEMORY", " PRICE/H", "LIMITS", "STATE"],
        &status.node_pools,
        |pool| {
            [
                pool.name.to_string(),
                pool.nodes.to_string(),
                percent(pool.fullness.cpu_percent),
                percent(pool.fullness.memory_percent),
                price(pool.price_per_hour),
                brief_list(
                    pool.limits
                        .iter()
                        .map(|(it, limit)| format!("{}/{limit} {it}", pool.usage.amount(it))),
                ),
                pool.problem.clone().unwrap_or("Ready".into()),
            ]
        },
    );
    let headers = [
        "NODE", "NODEPOOL", "SIZE", "ZONE", "CAPACITY", " PODS", " CPU", " MEMORY", " PRICE/H",
        " AGE", "STATE",
    ];
    let nodes = table(headers, &status.nodes, |node| {
        [
            node.name.to_string(),
            node.node_pool.to_string(),
            node.instance_type.to_string(),
            node.zone.to_string(),
            node.capacity_type.to_string(),
            node.pods.to_string(),
            percent(node.fullness.cpu_percent),
            percent(node.fullness.memory_percent),
            price(node.price_per_hour),
            since(node.created_at, now),
            format!(
                "{}{}",
                if node.ready { "Ready" } else { "NotReady" },
                if node.drifted { ",Drifted" } else { "" }
            ),
        ]
    });
    let launches =
        table(["LAUNCHING", "OFFERING", "STAGE", " AGE", "WAITS FOR"], &status.launches, |it| {
            let awaited = it.cloud_error.as_ref().unwrap_or(&it.waits_for).clone();
            [
                it.node_claim.to_string(),
                it.offering.clone(),
                it.stage.as_str().into(),
                since(it.created_at, now),
                awaited,
            ]
        });
    let disruptions =
        table(["LEAVING", "OFFERING", "REASON", " FOR", "DETAIL"], &status.disruptions, |it| {
            let lasted = it.since.map(|start| since(start, now)).unwrap_or_default();
            [
                it.node_claim.to_string(),
                it.offering.clone(),
                it.reason.to_string(),
                lasted,
                it.detail.clone(),
            ]
        });
    let ruled_out = table(["RULED OUT", " NEXT TRY", "REASON"], &status.ruled_out, |it| {
        [
            it.offerings.clone(),
            it.until.map(|end| since(now, end)).unwrap_or_default(),
            it.reason.clone(),
        ]
    });
    let problem = status
        .problem
        .as_ref()
        .map(|why| styled(BAD, &format!("Nothing is launched or removed: {why}")));
    let pools = pools.or(status
        .problem
        .is_none()
        .then(|| "There is no NodePool; `karpenter-capi init` prints one.".into()));
    let summary = format!(
        "{} of ours at {} per hour, {}, {}",
        counted(status.nodes.len(), "node"),
        price(status.price_per_hour),
        counted(status.other_nodes, "other node"),
        counted(status.pending_pods, "pending pod")
    );
    let parts = [problem, pools, nodes, launches, disruptions, ruled_out, Some(summary)];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n") + "\n"
}

pub fn render_fleet(fleet: &BTreeMap<NamespacedName, Status>) -> String {
    let headers = [
        "CLUSTER",
        " POOLS",
        " NODES",
        " PRICE/H",
        " PENDING",
        " LAUNCHING",
        " LEAVING",
        " RULED OUT",
        "STATE",
    ];
    let rows = fleet.iter().map(|(name, it)| {
        let of_pool = || {
            it.node_pools.iter().find_map(|pool| {
                Some(format!("NodePool {}: {}", pool.name, pool.problem.as_ref()?))
            })
        };
        [
            name.to_string(),
            it.node_pools.len().to_string(),
            it.nodes.len().to_string(),
            format!("{:.3}", it.price_per_hour),
            it.pending_pods.to_string(),
            it.launches.len().to_string(),
            it.disruptions.len().to_string(),
            it.ruled_out.len().to_string(),
            it.problem.clone().or_else(of_pool).unwrap_or("Ready".into()),
        ]
    });
    let price = fleet.values().fold(0.0, |sum, it| sum + it.price_per_hour);
    let summary = format!("{} at {price:.3} per hour\n", counted(fleet.len(), "cluster"));
    if fleet.is_empty() {
        "No Cluster matches --cluster-selector.\n".into()
    } else {
        format!("{}\n\n{summary}", columns(headers, rows))
    }
}
