//! Whether the Cluster takes Machines, and lets them be.

use karpenter_capi_core::{
    api::kind::GroupKind,
    capi::{NotReady, azure, blueprint::Blueprint, cluster::Cluster, render::Launch},
    catalog::ProspectiveNode,
    model::labels::Labels,
    state::pools::PoolView,
};

use super::{case::Case, finding::Finding};

/// What stands in the way of every NodeClass.
pub(super) fn obstacles(case: &Case, cluster: Cluster) -> Vec<NotReady> {
    // Files have no status.
    let state = if case.is_live() { cluster.accepts_machines() } else { cluster.active() };
    [state.err(), azure::region(cluster).err(), cluster.caps().err()]
        .into_iter()
        .flatten()
        .collect()
}

pub fn check(case: &Case) -> Vec<Finding> {
    let Some(cluster) = case.cluster() else {
        return case
            .survey
            .cluster
            .as_ref()
            .err()
            .filter(|_| case.is_live())
            .map(Finding::from)
            .into_iter()
            .collect();
    };
    let mut findings: Vec<_> = obstacles(case, cluster).iter().map(Finding::from).collect();
    let state = if case.is_live() { "takes Machines" } else { "is not paused" };
    let terms = if case.is_in_fleet() { ", and is checked as a fleet's tenant" } else { "" };
    findings.extend(
        findings
            .is_empty()
            .then(|| Finding::passed(format!("Cluster {} {state}{terms}", cluster.title()))),
    );
    findings
}

/// The controller's own check, on a launch of the blueprint's first offering.
fn adoption(cluster: Cluster, blueprint: &Blueprint, of_pool: &Labels) -> Option<NotReady> {
    let mut given = blueprint.menu.labels.clone();
    given.overlay(of_pool);
    let (instance_type, offering) =
        blueprint.menu.instance_types.iter().find_map(|it| Some((it, it.offerings.first()?)))?;
    let launch = Launch {
        blueprint,
        name: Default::default(),
        claim: Default::default(),
        claim_uid: Default::default(),
        instance_type,
        offering,
        labels: ProspectiveNode { given: &given, instance_type, offering }.labels(),
        taints: Vec::new(),
    };
    launch.check_not_adoptable(cluster).err()
}

pub fn check_adoption(case: &Case) -> Vec<Finding> {
    let Some(cluster) = case.cluster() else { return Vec::new() };
    if !case.is_live() && cluster.inventory.all(&GroupKind::machine_set()).next().is_none() {
        return vec![Finding::not_checked("the files hold no MachineSet")];
    }
    let (mut findings, mut was_tried) = (Vec::new(), false);
    for class in &case.classes {
        let pools = case.index().pools.values().filter(|pool| {
            let reference = &pool.spec.template.spec.node_class_ref;
            reference.is_ours() && class.name.as_ref() == Some(&reference.name)
        });
        let mut labels: Vec<_> =
            pools.map(|pool| PoolView::of(pool, &[], Default::default()).labels).collect();
        labels.extend(labels.is_empty().then(Labels::default));
        for blueprint in &class.resolution.blueprints {
            let obstacles = labels.iter().filter_map(|labels| adoption(cluster, blueprint, labels));
            findings
                .extend(obstacles.map(|it| {
                    Finding::from(&it).about(&format!("blueprint {}", blueprint.name()))
                }));
            was_tried = true;
        }
    }
    findings.extend(
        (was_tried && findings.is_empty())
            .then(|| Finding::passed("none would adopt a Machine of ours")),
    );
    findings
}
