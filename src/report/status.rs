//! The status of one cluster, or of a fleet, for the terminal.

use std::collections::BTreeMap;

use jiff::Timestamp;
use karpenter_capi_core::model::{Text, brief_list, names::NamespacedName, price::Price};

use super::{
    counted,
    style::{BAD, columns, styled},
};
use crate::{
    explain::{
        age,
        status::{Fullness, NodeStatus, Status},
    },
    money::total_by_currency,
};

pub(super) fn since(start: Timestamp, end: Timestamp) -> String {
    age(end.duration_since(start).as_secs().max(0).unsigned_abs())
}

fn table<T, const N: usize>(
    headers: [&str; N],
    items: &[T],
    row: impl Fn(&T) -> [String; N],
) -> Option<String> {
    if items.is_empty() { None } else { Some(columns(headers, items.iter().map(row))) }
}

fn percent(share: u32) -> String {
    format!("{share}%")
}

fn gpus(Fullness { gpus, gpus_requested, .. }: Fullness) -> String {
    if gpus == 0 { String::new() } else { format!("{gpus_requested}/{gpus}") }
}

fn price(per_hour: f64) -> String {
    format!("{per_hour:.3}")
}

fn pools_table(status: &Status) -> Option<String> {
    let headers = ["NODEPOOL", " NODES", " CPU", " MEMORY", " GPUS", " PRICE/H", "LIMITS", "STATE"];
    table(headers, &status.node_pools, |pool| {
        let limits = pool
            .limits
            .iter()
            .map(|(resource, limit)| format!("{}/{limit} {resource}", pool.usage.amount(resource)));
        [
            pool.name.to_string(),
            pool.nodes.to_string(),
            percent(pool.fullness.cpu_percent),
            percent(pool.fullness.memory_percent),
            gpus(pool.fullness),
            price(pool.price_per_hour),
            brief_list(limits),
            pool.problem.clone().unwrap_or(match pool.window_opens_at {
                Some(at) => format!("Ready, window opens at {at}"),
                None => "Ready".into(),
            }),
        ]
    })
}

fn nodes_table(status: &Status, now: Timestamp) -> Option<String> {
    let headers = [
        "NODE", "NODEPOOL", "SIZE", "ZONE", "CAPACITY", " PODS", " CPU", " MEMORY", " GPUS",
        " PRICE/H", " AGE", "STATE",
    ];
    table(headers, &status.nodes, |node| {
        let readiness = if node.ready { "Ready" } else { "NotReady" };
        let cordon = if node.cordoned { ",SchedulingDisabled" } else { "" };
        let drift = if node.drifted { ",Drifted" } else { "" };
        [
            node.name.to_string(),
            node.node_pool.to_string(),
            node.instance_type.to_string(),
            node.zone.to_string(),
            node.capacity_type.to_string(),
            node.pods.to_string(),
            percent(node.fullness.cpu_percent),
            percent(node.fullness.memory_percent),
            gpus(node.fullness),
            node.price_per_hour.map_or("unknown".into(), price),
            since(node.created_at, now),
            format!("{readiness}{cordon}{drift}"),
        ]
    })
}

fn drifted_table(status: &Status) -> Option<String> {
    let row = |node: &NodeStatus| Some([node.name.to_string(), node.waits_because.clone()?]);
    let rows: Vec<_> = status.nodes.iter().filter_map(row).collect();
    table(["DRIFTED", "STILL THERE BECAUSE"], &rows, Clone::clone)
}

fn launches_table(status: &Status, now: Timestamp) -> Option<String> {
    table(["LAUNCHING", "OFFERING", "STAGE", " AGE", "WAITS FOR"], &status.launches, |launch| {
        [
            launch.node_claim.to_string(),
            launch.offering.clone(),
            launch.stage.as_str().into(),
            since(launch.created_at, now),
            launch.cloud_error.as_ref().unwrap_or(&launch.waits_for).clone(),
        ]
    })
}

fn ahead_table(status: &Status) -> Option<String> {
    let mut rows = Vec::new();
    for pool in &status.node_pools {
        rows.extend(pool.expected_pods.clone().map(|why| [format!("nodepool/{}", pool.name), why]));
    }
    for launch in &status.launches {
        let row = |why: &Text| [format!("nodeclaim/{}", launch.node_claim), why.to_string()];
        rows.extend(launch.bought_ahead.as_ref().map(row));
    }
    table(["AHEAD OF PODS", "REASON"], &rows, Clone::clone)
}

fn disruptions_table(status: &Status, now: Timestamp) -> Option<String> {
    table(["LEAVING", "OFFERING", "REASON", " FOR", "DETAIL"], &status.disruptions, |disruption| {
        [
            disruption.node_claim.to_string(),
            disruption.offering.clone(),
            disruption.reason.to_string(),
            disruption.since.map(|start| since(start, now)).unwrap_or_default(),
            disruption.detail.clone(),
        ]
    })
}

fn ruled_out_table(status: &Status, now: Timestamp) -> Option<String> {
    table(["RULED OUT", " NEXT TRY", "REASON"], &status.ruled_out, |entry| {
        let next_try = entry.until.map(|end| since(now, end)).unwrap_or_default();
        [entry.offerings.clone(), next_try, entry.reason.clone()]
    })
}

pub fn render(status: &Status, now: Timestamp) -> String {
    let mut parts = Vec::new();
    if let Some(why) = &status.problem {
        parts.push(styled(BAD, &format!("Nothing is launched or removed: {why}")));
    } else if status.node_pools.is_empty() {
        parts.push("There is no NodePool; `karpenter-capi init` prints one.".into());
    }
    let tables = [
        pools_table(status),
        nodes_table(status, now),
        drifted_table(status),
        launches_table(status, now),
        ahead_table(status),
        disruptions_table(status, now),
        ruled_out_table(status, now),
    ];
    parts.extend(tables.into_iter().flatten());
    // The price is that of all NodeClaims, with or without a Node.
    let launches = if status.launches.is_empty() { "" } else { " with the launches" };
    parts.push(format!(
        "{} of ours at {} {} per hour{launches}, {}, {}",
        counted(status.nodes.len(), "node"),
        price(status.price_per_hour),
        status.currency,
        counted(status.other_nodes, "other node"),
        counted(status.pending_pods, "pending pod")
    ));
    parts.join("\n\n") + "\n"
}

pub fn render_fleet(fleet: &BTreeMap<NamespacedName, Status>) -> String {
    if fleet.is_empty() {
        return "No Cluster matches --cluster-selector.\n".into();
    }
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
    let rows = fleet.iter().map(|(name, status)| {
        let pool_problem = || {
            status.node_pools.iter().find_map(|pool| {
                Some(format!("NodePool {}: {}", pool.name, pool.problem.as_ref()?))
            })
        };
        [
            name.to_string(),
            status.node_pools.len().to_string(),
            status.nodes.len().to_string(),
            price(status.price_per_hour),
            status.pending_pods.to_string(),
            status.launches.len().to_string(),
            status.disruptions.len().to_string(),
            status.ruled_out.len().to_string(),
            status.problem.clone().or_else(pool_problem).unwrap_or("Ready".into()),
        ]
    });
    let prices = fleet.values().map(|it| (&*it.currency, Price::of_hour(it.price_per_hour)));
    let total = total_by_currency(prices.filter(|(currency, _)| !currency.is_empty()));
    let summary = format!("{} at {total} per hour\n", counted(fleet.len(), "cluster"));
    format!("{}\n\n{summary}", columns(headers, rows))
}
