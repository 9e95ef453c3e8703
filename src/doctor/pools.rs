//! Whether there are pools and NodeClasses, and whether each pool can launch a node. The planner is asked.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    model::{brief_list, keys, quantity::Resources},
    state::{fact::Pool, launch_limits::LaunchLimits, pools::PoolView, snapshot::Snapshot},
};
use karpenter_capi_planner::plan::{PlannedClaim, cheapest_nodes};

use super::{case::Case, finding::Finding};

const INIT: &str = "apply what `karpenter-capi init` prints";

/// A pool with no limits and no nodes. `None` if it is not ours to launch from, or its NodeClass has no sizes.
pub(super) fn view(case: &Case, pool: &Pool) -> Option<PoolView> {
    let reference = &pool.spec.template.spec.node_class_ref;
    let named = case.classes.iter().find(|class| class.name.as_ref() == Some(&reference.name));
    // The stand-in is Azure's catalog, whatever the Cluster.
    let substitute = case.index().offers.substitute.as_ref().filter(|_| case.cluster().is_none());
    let menus = &named.map(|class| &class.resolution).or(substitute)?.menus;
    let mut view = PoolView {
        limits: Resources::default(),
        ..PoolView::of(pool, menus, Resources::default())
    };
    view.requirements
        .retain(|key, _| !case.is_region_assumed || ![keys::ZONE, keys::REGION].contains(&key));
    (reference.is_ours() && pool.spec.validate().is_ok() && !menus.is_empty()).then_some(view)
}

fn snapshot(case: &Case, pool: PoolView) -> Snapshot {
    Snapshot { pools: vec![pool], ..case.index().bare_snapshot(&case.policy, case.now) }
}

/// The cheapest node that holds `requests`, were no quota or reservation used up.
pub(super) fn cheapest(
    case: &Case,
    pool: &PoolView,
    requests: &Resources,
) -> Result<PlannedClaim, String> {
    let free = Snapshot {
        launch_limits: LaunchLimits::default(),
        reserved: BTreeMap::new(),
        ..snapshot(case, pool.clone())
    };
    cheapest_nodes(free, requests, 1)?
        .pop()
        .ok_or_else(|| "the planner finds no node for it".into())
}

fn judge_sizes(case: &Case, pool: &Pool, mut view: PoolView) -> Finding {
    let node = match cheapest(case, &view, &Resources::default()) {
        Ok(node) => node,
        Err(why) => {
            let fix = "loosen spec.template.spec.requirements; `karpenter-capi catalog list` shows the sizes";
            return Finding::failed(format!("no size satisfies it: {why}"), fix);
        }
    };
    // A static pool is meant to be full.
    if pool.spec.replicas.is_none() {
        (view.limits, view.usage) =
            (pool.spec.limits.clone(), case.index().usage().remove(&view.name).unwrap_or_default());
        if let Err(why) = cheapest_nodes(snapshot(case, view), &Resources::default(), 1) {
            return Finding::warning(
                format!("it cannot grow now: {why}"),
                "raise that limit, or allow more sizes",
            );
        }
    }
    Finding::passed(format!(
        "its cheapest node is {}, {}",
        node.offering.instance_type, node.offering.capacity_type
    ))
}

fn judge(case: &Case, pool: &Pool) -> Finding {
    let class = &pool.spec.template.spec.node_class_ref;
    if !class.is_ours() {
        return Finding::warning(
            format!(
                "it is ignored, as its {}.{} belongs to another provider",
                class.kind, class.group
            ),
            format!(
                "to have it served, name a {} of the group {} in nodeClassRef",
                keys::NODE_CLASS_KIND,
                keys::GROUP
            ),
        );
    }
    if pool.metadata.is_deleting() {
        return Finding::warning(
            "it is being deleted, so it launches nothing",
            "create it again once it is gone",
        );
    }
    if let Err(error) = pool.spec.validate().and(pool.spec.budgets().map(drop)) {
        return Finding::stating(error);
    }
    view(case, pool).map_or_else(
        || Finding::not_checked(format!("NodeClass {} gives it no sizes", class.name)),
        |view| judge_sizes(case, pool, view),
    )
}

/// Why the pools and NodeClasses that were read may not be all.
pub(super) fn unseen(case: &Case) -> Option<Vec<Finding>> {
    case.survey
        .workload
        .as_ref()
        .err()
        .map(|_| vec![Finding::not_checked("the workload cluster could not be read")])
}

fn none_of(case: &Case, kind: &str) -> Finding {
    match case.is_live() {
        true => Finding::failed(format!("there is no {kind}, so no node is launched"), INIT),
        false => Finding::warning(
            format!("the files hold no {kind}"),
            format!("add yours with -f, or {INIT}"),
        ),
    }
}

pub fn check(case: &Case) -> Vec<Finding> {
    unseen(case).unwrap_or_else(|| {
        let pools = &case.index().pools;
        let judged =
            pools.iter().map(|(name, pool)| judge(case, pool).about(&format!("NodePool {name}")));
        judged.chain(pools.is_empty().then(|| none_of(case, "NodePool"))).collect()
    })
}

pub fn check_classes(case: &Case) -> Vec<Finding> {
    let (index, mut findings) = (case.index(), Vec::new());
    if let Some(unseen) = unseen(case) {
        return unseen;
    }
    let names = brief_list(index.classes.keys());
    for (pool, class) in
        index.pools.iter().map(|(name, pool)| (name, &pool.spec.template.spec.node_class_ref))
    {
        let problem = format!("NodePool {pool} names NodeClass {}, which", class.name);
        findings.extend(match index.classes.get(&class.name) {
            _ if !class.is_ours() => None,
            Some(found) => found.metadata.is_deleting().then(|| {
                Finding::failed(
                    format!("{problem} is being deleted"),
                    "name another in nodeClassRef, or delete the pool",
                )
            }),
            // A change may be to a pool alone.
            None if index.classes.is_empty() && !case.is_live() => {
                Some(Finding::warning(format!("{problem} is not in the files"), "add it with -f"))
            }
            None if index.classes.is_empty() => {
                Some(Finding::failed(format!("{problem} does not exist"), INIT))
            }
            None => Some(Finding::failed(
                format!(
                    "{problem} {}",
                    if case.is_live() { "does not exist" } else { "is not in the files" }
                ),
                format!("create it, or set nodeClassRef.name to one of {names}"),
            )),
        });
    }
    findings.extend(findings.is_empty().then(|| match index.classes.is_empty() {
        true => none_of(case, keys::NODE_CLASS_KIND),
        false => Finding::passed(format!("found {names}")),
    }));
    findings
}
