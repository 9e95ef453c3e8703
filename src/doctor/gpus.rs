//! Whether something would make a pool's GPUs usable. Without a device plugin, a Node never reports them.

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

use super::{case::Case, finding::Finding, pools};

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
fn keeps_off(Daemon { shape, .. }: &Daemon, node: &PlannedClaim) -> Option<String> {
    if let Some(taint) = node.taints.iter().find(|taint| taint.keeps_out(&shape.tolerations)) {
        return Some(format!("does not tolerate the taint {taint}"));
    }
    // Feature discovery sets these once the node is up.
    let comes_later = |key| {
        ["feature.node.kubernetes.io", "nvidia.com", "amd.com"]
            .iter()
            .any(|it| keys::in_domain(key, it))
    };
    let alternatives = shape.alternatives();
    let unmet = alternatives.iter().map(|alternative| {
        let mut known = alternative.iter().filter(|(key, _)| !comes_later(key));
        let (key, wanted) = known.find(|(key, wanted)| !wanted.admits(node.labels.value(key)))?;
        Some(wanted.describe(key))
    });
    Some(format!("needs {}", brief_list(unmet.collect::<Option<Vec<_>>>()?)))
}

fn judge(case: &Case, node: &PlannedClaim, resource: &str) -> Finding {
    let index = case.index();
    let mut own = index
        .nodes
        .values()
        .filter(|it| it.metadata.labels.value(keys::NODE_POOL) == Some(&node.pool));
    if let Some(running) = own.find(|it| it.allocatable.amount(resource) > Amount::ZERO) {
        return Finding::passed(format!("its Node {} reports {resource}", running.metadata.name));
    }
    let plugins = index
        .daemons
        .iter()
        .filter(|(key, it)| is_named(key, &it.identity, "deviceplugin", resource));
    // The operator makes its DaemonSets only once there is a GPU.
    let mut operators =
        index.pods.iter().filter(|(key, it)| is_named(key, &it.identity, "gpuoperator", resource));
    match plugins.map(|(key, daemon)| (keeps_off(daemon, node), key)).min() {
        Some((None, key)) => Finding::passed(format!("DaemonSet {key} provides {resource}")),
        Some((Some(why), key)) => Finding::failed(
            format!("its nodes would never report {resource}: the device plugin {key} {why}"),
            "change the DaemonSet's tolerations or node selector, or the pool's taints or labels",
        ),
        None if operators.next().is_some() => {
            Finding::passed(format!("a GPU operator provides {resource}"))
        }
        None => {
            let lack = if case.is_live() {
                "there is no device plugin"
            } else {
                "the files hold no device plugin"
            };
            Finding::failed(
                format!("it launches GPU nodes such as {}, and {lack} for {resource}", node.offering.instance_type),
                "install the vendor's device plugin or GPU operator, and have it tolerate the pool's taints",
            )
            .softened_if(!case.is_live())
        }
    }
}

/// A pool is for GPUs if pods ask for ones that it has, or if even its cheapest node has one.
fn judge_pool(case: &Case, pool: &PoolView, requested: &BTreeSet<&Text>) -> Vec<Finding> {
    let sizes = pool.menus.iter().flat_map(|menu| menu.instance_types.iter());
    let listed: BTreeSet<_> =
        sizes.flat_map(|size| size.capacity.keys()).filter(|it| it.contains("gpu")).collect();
    let launch = |resource: &Text| {
        pools::cheapest(case, pool, &[(resource.clone(), Amount::units(1))].into_iter().collect())
            .ok()
    };
    let judge_each = |resources: &BTreeSet<&Text>| -> Vec<_> {
        resources
            .iter()
            .filter_map(|resource| Some(judge(case, &launch(resource)?, resource)))
            .collect()
    };
    let of_requested = judge_each(&(&listed & requested));
    let has_gpu = |node: PlannedClaim| {
        listed.iter().any(|resource| node.allocatable.amount(resource) > Amount::ZERO)
    };
    if !of_requested.is_empty()
        || !pools::cheapest(case, pool, &Resources::default()).is_ok_and(has_gpu)
    {
        return of_requested;
    }
    // One vendor's plugin is enough while no pod asks for another's GPUs.
    let (served, unserved): (Vec<_>, Vec<_>) =
        judge_each(&listed).into_iter().partition(|it| it.fix().is_none());
    if served.is_empty() { unserved } else { served }
}

pub fn check(case: &Case) -> Vec<Finding> {
    if let Some(unseen) = pools::unseen(case) {
        return unseen;
    }
    let index = case.index();
    let pods = index.pods.iter().filter(|(_, pod)| pod.stage != Stage::Finished);
    let requested = pods.flat_map(|(_, pod)| pod.shape.requests.keys()).collect();
    let views: Vec<_> = index.pools.values().filter_map(|pool| pools::view(case, pool)).collect();
    let mut findings = Vec::new();
    for pool in &views {
        let title = format!("NodePool {}", pool.name);
        findings.extend(
            judge_pool(case, pool, &requested).into_iter().map(|finding| finding.about(&title)),
        );
    }
    findings.extend(findings.is_empty().then(|| match views.is_empty() {
        true => Finding::not_checked("no pool has sizes"),
        false => Finding::passed("no pool is for GPUs"),
    }));
    findings
}
