//! Whether something would make a pool's GPUs usable. Without a device plugin, a Node never reports
//! them.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    model::{
        Text, brief_list, keys,
        names::NamespacedName,
        pod::Identity,
        quantity::{Amount, Resources},
    },
    state::{fact::Daemon, pod::Stage, pools::PoolView},
};
use karpenter_capi_planner::plan::PlannedClaim;

use super::{case::ClusterState, finding::Finding, pools};

const VENDORS: [&str; 3] = ["nvidia", "amd", "intel"];

/// Whether an object's name or labels say that it is `what`, and are not another vendor's.
fn is_named(key: &NamespacedName, identity: &Identity, what: &str, resource: &str) -> bool {
    let words = identity
        .labels
        .iter()
        .fold(key.to_string(), |words, (_, value)| format!("{words} {value}"));
    let vendor = VENDORS.into_iter().find(|vendor| words.contains(vendor));
    words.replace('-', "").contains(what)
        && vendor.map_or(words.contains("gpu"), |vendor| resource.contains(vendor))
}

/// Why a DaemonSet would have no pod on the node.
fn why_not_scheduled(Daemon { shape, .. }: &Daemon, node: &PlannedClaim) -> Option<String> {
    if let Some(taint) =
        node.taints.iter().find(|taint| taint.blocks_scheduling(&shape.tolerations))
    {
        return Some(format!("does not tolerate the taint {taint}"));
    }
    // Feature discovery sets these labels once the node is up.
    let is_set_later = |key| {
        ["feature.node.kubernetes.io", "nvidia.com", "amd.com"]
            .iter()
            .any(|domain| keys::in_domain(key, domain))
    };
    let alternatives = shape.alternatives();
    let unmet = alternatives.iter().map(|alternative| {
        let mut known = alternative.iter().filter(|(key, _)| !is_set_later(key));
        let (key, wanted) = known.find(|(key, wanted)| !wanted.admits(node.labels.value(key)))?;
        Some(wanted.describe(key))
    });
    Some(format!("needs {}", brief_list(unmet.collect::<Option<Vec<_>>>()?)))
}

fn diagnose(case: &ClusterState, node: &PlannedClaim, resource: &str) -> Finding {
    let index = case.index();
    let mut pool_nodes = index
        .nodes
        .values()
        .filter(|other| other.metadata.labels.value(keys::NODE_POOL) == Some(&node.pool));
    if let Some(running) =
        pool_nodes.find(|other| other.allocatable.amount(resource) > Amount::ZERO)
    {
        return Finding::passed(format!("its Node {} reports {resource}", running.metadata.name));
    }
    let vendor = resource.split('/').next().unwrap_or(resource);
    let device_class = index.devices.classes.keys().find(|name| name.ends_with(vendor));
    let plugins = index
        .daemons
        .iter()
        .filter(|(key, daemon)| is_named(key, &daemon.identity, "deviceplugin", resource));
    // The operator makes its DaemonSets only once there is a GPU.
    let mut operators = index
        .pods
        .iter()
        .filter(|(key, pod)| is_named(key, &pod.identity, "gpuoperator", resource));
    match plugins.map(|(key, daemon)| (why_not_scheduled(daemon, node), key)).min() {
        Some((None, key)) => Finding::passed(format!("DaemonSet {key} provides {resource}")),
        Some((Some(why), key)) => Finding::failed(
            format!("its nodes would never report {resource}: the device plugin {key} {why}"),
            "change the DaemonSet's tolerations or node selector, or the pool's taints or labels",
        ),
        None if operators.next().is_some() => {
            Finding::passed(format!("a GPU operator provides {resource}"))
        }
        None => {
            if let Some(class) = device_class {
                return Finding::passed(format!("pods claim its GPUs through DeviceClass {class}"));
            }
            let lack = if case.is_live() {
                "there is no device plugin"
            } else {
                "the files hold no device plugin"
            };
            let example = &node.offering.instance_type;
            let problem =
                format!("it launches GPU nodes such as {example}, and {lack} for {resource}");
            let fix = "install the vendor's device plugin or GPU operator, and have it tolerate \
                       the pool's taints";
            Finding::failed(problem, fix).warning_if(!case.is_live())
        }
    }
}

/// A pool is for GPUs if pods ask for ones that it has, or if even its cheapest node has one.
fn diagnose_pool(
    case: &ClusterState,
    pool: &PoolView,
    requested: &BTreeSet<&Text>,
) -> Vec<Finding> {
    let sizes = pool
        .instance_type_sets
        .iter()
        .flat_map(|instance_type_set| instance_type_set.instance_types.iter());
    let listed: BTreeSet<_> =
        sizes.flat_map(|size| size.capacity.keys()).filter(|name| name.contains("gpu")).collect();
    let launch = |resource: &Text| {
        let one_gpu = [(resource.clone(), Amount::units(1))].into_iter().collect();
        pools::cheapest(case, pool, &one_gpu).ok()
    };
    let diagnose_each = |resources: &BTreeSet<&Text>| -> Vec<_> {
        resources
            .iter()
            .filter_map(|resource| Some(diagnose(case, &launch(resource)?, resource)))
            .collect()
    };
    let for_requested = diagnose_each(&(&listed & requested));
    let has_gpu = |node: PlannedClaim| {
        listed.iter().any(|resource| node.allocatable.amount(resource) > Amount::ZERO)
    };
    if !for_requested.is_empty()
        || !pools::cheapest(case, pool, &Resources::default()).is_ok_and(has_gpu)
    {
        return for_requested;
    }
    // One vendor's plugin is enough while no pod asks for another's GPUs.
    let (served, unserved): (Vec<_>, Vec<_>) =
        diagnose_each(&listed).into_iter().partition(|finding| finding.fix().is_none());
    if served.is_empty() { unserved } else { served }
}

pub fn check(case: &ClusterState) -> Vec<Finding> {
    if let Some(finding) = pools::workload_unreadable(case) {
        return vec![finding];
    }
    let index = case.index();
    let pods = index.pods.iter().filter(|(_, pod)| pod.stage != Stage::Finished);
    let requested = pods.flat_map(|(_, pod)| pod.shape.requests.keys()).collect();
    let views: Vec<_> = index.pools.values().filter_map(|pool| pools::view(case, pool)).collect();
    let mut findings = Vec::new();
    for pool in &views {
        let title = format!("NodePool {}", pool.name);
        findings.extend(
            diagnose_pool(case, pool, &requested).into_iter().map(|finding| finding.about(&title)),
        );
    }
    if views.is_empty() {
        findings.push(Finding::not_checked("no pool has sizes"));
    } else if findings.is_empty() {
        findings.push(Finding::passed("no pool is for GPUs"));
    }
    findings
}
