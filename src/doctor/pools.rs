//! Whether there are pools and NodeClasses, and whether the planner finds a node that each pool can
//! launch.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    api::learned::MissKind,
    model::{brief_list, keys, quantity::Resources},
    state::{fact::Pool, launch_limits::LaunchLimits, pools::PoolView, snapshot::Snapshot},
};
use karpenter_capi_planner::{
    disrupt::thresholds::Thresholds,
    plan::{PlannedClaim, cheapest_nodes, fixes_for_pool},
};

use super::{case::ClusterState, finding::Finding, mistakes, rollouts};

const INIT_FIX: &str = "apply what `karpenter-capi init` prints";

/// A pool with no limits and no nodes. `None` if it is not ours to launch from, or its NodeClass
/// has no sizes.
pub(super) fn view(case: &ClusterState, pool: &Pool) -> Option<PoolView> {
    let reference = &pool.spec.template.spec.node_class_ref;
    let named = case.classes.iter().find(|class| class.name.as_ref() == Some(&reference.name));
    // The substitute is always Azure's catalog, so it is used only where there is no Cluster.
    let substitute =
        if case.cluster().is_none() { case.index().offers.substitute.as_ref() } else { None };
    let instance_type_sets =
        &named.map(|class| &class.resolution).or(substitute)?.instance_type_sets;
    let mut view = PoolView {
        limits: Resources::default(),
        ..PoolView::of(pool, instance_type_sets, Resources::default())
    };
    if case.is_region_assumed {
        view.requirements.retain(|key, _| ![keys::ZONE, keys::REGION].contains(&key));
    }
    (reference.is_ours() && pool.spec.validate().is_ok() && !instance_type_sets.is_empty())
        .then_some(view)
}

fn snapshot(case: &ClusterState, pool: PoolView) -> Snapshot {
    Snapshot { pools: vec![pool], ..case.index().bare_snapshot(&case.policy, case.now) }
}

fn unlimited(case: &ClusterState, pool: &PoolView) -> Snapshot {
    Snapshot {
        launch_limits: LaunchLimits::default(),
        reserved: BTreeMap::new(),
        ..snapshot(case, pool.clone())
    }
}

fn first_fix(case: &ClusterState, snapshot: &Snapshot) -> String {
    let fixes = fixes_for_pool(case.index(), snapshot);
    let otherwise = "no change to the pool alone helps; check its NodeClass and the DaemonSets";
    fixes.into_iter().next().unwrap_or(otherwise.into())
}

/// The cheapest node that holds `requests`, if no quota or reservation were used up.
pub(super) fn cheapest(
    case: &ClusterState,
    pool: &PoolView,
    requests: &Resources,
) -> Result<PlannedClaim, String> {
    cheapest_nodes(unlimited(case, pool), requests, 1)?
        .pop()
        .ok_or_else(|| "the planner finds no node for it".into())
}

fn diagnose_sizes(case: &ClusterState, pool: &Pool, mut view: PoolView) -> Finding {
    let node = match cheapest(case, &view, &Resources::default()) {
        Ok(node) => node,
        Err(why) => {
            let fix = first_fix(case, &unlimited(case, &view));
            return Finding::failed(format!("no size satisfies it: {why}"), fix);
        }
    };
    // A static pool is meant to be full.
    if pool.spec.replicas.is_none() {
        view.limits = pool.spec.limits.clone();
        view.usage = case.index().usage().remove(&view.name).unwrap_or_default();
        let limited = snapshot(case, view);
        if let Err(why) = cheapest_nodes(limited.clone(), &Resources::default(), 1) {
            return Finding::warning(
                format!("it cannot grow now: {why}"),
                first_fix(case, &limited),
            );
        }
    }
    Finding::passed(format!(
        "its cheapest node is {}, {}",
        node.offering.instance_type, node.offering.capacity_type
    ))
}

fn diagnose(case: &ClusterState, pool: &Pool) -> Finding {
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
    if let Err(error) = pool.spec.validate().and_then(|()| pool.spec.budgets()) {
        return Finding::from_message(error);
    }
    if let Err(error) = Thresholds::of(pool) {
        return Finding::warning(
            format!("only its empty nodes are consolidated: {error}"),
            "correct or remove that annotation",
        );
    }
    match view(case, pool) {
        Some(view) => diagnose_sizes(case, pool, view),
        None => Finding::not_checked(format!("NodeClass {} gives it no sizes", class.name)),
    }
}

/// Says so if the workload cluster could not be read, in which case objects may be missing.
pub(super) fn workload_unreadable(case: &ClusterState) -> Option<Finding> {
    match case.survey.workload {
        Ok(()) => None,
        Err(_) => Some(Finding::not_checked("the workload cluster could not be read")),
    }
}

fn missing_kind(case: &ClusterState, kind: &str) -> Finding {
    if case.is_live() {
        Finding::failed(format!("there is no {kind}, so no node is launched"), INIT_FIX)
    } else {
        Finding::warning(
            format!("the files hold no {kind}"),
            format!("add yours with -f, or {INIT_FIX}"),
        )
    }
}

pub fn check(case: &ClusterState) -> Vec<Finding> {
    if let Some(finding) = workload_unreadable(case) {
        return vec![finding];
    }
    let pools = &case.index().pools;
    let mut findings = Vec::new();
    if pools.is_empty() {
        findings.push(missing_kind(case, "NodePool"));
    }
    for (name, pool) in pools {
        let mut own = mistakes::of_pool(case, pool);
        let general = diagnose(case, pool);
        if own.is_empty() || general.fix().is_some() {
            // A pool that can launch nothing needs no warning about the same values.
            own.retain(|it| it.is_failure() || !general.is_failure());
            own.push(general);
        }
        findings.extend(own.into_iter().map(|it| it.about(&format!("NodePool {name}"))));
    }
    findings.extend(mistakes::of_reservations(case));
    findings.extend(mistakes::unfinished_migration(case));
    findings.extend(rollouts::check(case));
    findings.extend(claims_without_pool(case));
    findings.extend(stuck_pods(case));
    findings
}

/// One finding for each workload whose pods did not run on the nodes that were made for them.
fn stuck_pods(case: &ClusterState) -> Vec<Finding> {
    let index = case.index();
    let mut by_workload = BTreeMap::new();
    for (name, pod) in index.pending.iter().filter_map(|name| index.pods.get_key_value(name)) {
        if let Some((_, record)) = index.stuck_record(name, pod).filter(|(_, it)| it.covers(pod)) {
            by_workload.entry(&record.workload).or_insert_with(|| {
                let fix = if record.cause == MissKind::Rejected {
                    "remove that cause; a change to the workload, its NodePool or the templates \
                     ends the wait"
                } else {
                    "remove that cause, and then delete the pod to have it tried again at once"
                };
                Finding::warning(record.explanation(), fix).about(&format!("Pod {name}"))
            });
        }
    }
    by_workload.into_values().collect()
}

fn claims_without_pool(case: &ClusterState) -> Vec<Finding> {
    let index = case.index();
    let mut by_pool = BTreeMap::<_, Vec<_>>::new();
    for claim in index.our_claims().filter(|claim| !claim.metadata.is_deleting()) {
        if let Some(pool) = index.missing_pool_of(claim) {
            by_pool.entry(pool).or_default().push(&claim.metadata.name);
        }
    }
    let finding = |(pool, claims)| {
        Finding::warning(
            format!(
                "NodePool {pool} does not exist, so its nodes stay even if they are empty: {}",
                brief_list(claims)
            ),
            "apply that pool again, or delete those NodeClaims",
        )
    };
    by_pool.into_iter().map(finding).collect()
}

pub fn check_classes(case: &ClusterState) -> Vec<Finding> {
    if let Some(finding) = workload_unreadable(case) {
        return vec![finding];
    }
    let index = case.index();
    let names = brief_list(index.classes.keys());
    let mut findings = Vec::new();
    for (name, pool) in &index.pools {
        let reference = &pool.spec.template.spec.node_class_ref;
        if !reference.is_ours() {
            continue;
        }
        let subject = format!("NodePool {name} names NodeClass {}, which", reference.name);
        if let Some(class) = index.classes.get(&reference.name) {
            if class.metadata.is_deleting() {
                let fix = "name another in nodeClassRef, or delete the pool";
                findings.push(Finding::failed(format!("{subject} is being deleted"), fix));
            }
            continue;
        }
        let absence = if case.is_live() { "does not exist" } else { "is not in the files" };
        let problem = format!("{subject} {absence}");
        findings.push(if !index.classes.is_empty() {
            Finding::failed(
                problem,
                format!("create it, or set nodeClassRef.name to one of {names}"),
            )
        } else if case.is_live() {
            Finding::failed(problem, INIT_FIX)
        } else {
            // The files may be a change to a pool alone.
            Finding::warning(problem, "add it with -f")
        });
    }
    if !findings.is_empty() {
        return findings;
    }
    if index.classes.is_empty() {
        return vec![missing_kind(case, keys::NODE_CLASS_KIND)];
    }
    vec![Finding::passed(format!("found {names}"))]
}
