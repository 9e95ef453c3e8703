//! Whether the Cluster accepts new Machines, and whether a MachineSet would adopt ours.

use karpenter_capi_core::{
    api::kind::GroupKind,
    capi::{NotReady, azure, blueprint::Blueprint, cluster::Cluster, render::Launch},
    catalog::ProspectiveNode,
    model::labels::Labels,
    state::pools::PoolView,
};

use super::{case::ClusterState, finding::Finding, placeholders};

/// The problems of the Cluster that keep every NodeClass from launching.
pub(super) fn problems(case: &ClusterState, cluster: Cluster) -> Vec<NotReady> {
    // Files have no status.
    let state = if case.is_live() { cluster.accepts_machines() } else { cluster.active() };
    [state.err(), azure::region(cluster).err(), cluster.caps().err()]
        .into_iter()
        .flatten()
        .collect()
}

pub fn check(case: &ClusterState) -> Vec<Finding> {
    let Some(cluster) = case.cluster() else {
        return match &case.survey.cluster {
            Err(not_ready) if case.is_live() => vec![Finding::from(not_ready)],
            _ => Vec::new(),
        };
    };
    let mut findings: Vec<_> = problems(case, cluster).iter().map(Finding::from).collect();
    findings.extend(placeholders::check(case));
    let state = if case.is_live() { "is ready for new Machines" } else { "is not paused" };
    let terms = if case.is_in_fleet() { ", and is checked as a fleet's tenant" } else { "" };
    if findings.is_empty() {
        findings.push(Finding::passed(format!("Cluster {} {state}{terms}", cluster.title())));
    }
    findings
}

/// Runs the controller's own check for adoption on a launch of the blueprint's first offering.
fn adoption_problem(
    cluster: Cluster,
    blueprint: &Blueprint,
    pool_labels: &Labels,
) -> Option<NotReady> {
    let mut given = blueprint.instance_type_set.labels.clone();
    given.overlay(pool_labels);
    let (instance_type, offering) = blueprint
        .instance_type_set
        .instance_types
        .iter()
        .find_map(|size| Some((size, size.offerings.first()?)))?;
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

pub fn check_adoption(case: &ClusterState) -> Vec<Finding> {
    let Some(cluster) = case.cluster() else { return Vec::new() };
    if !case.is_live() && cluster.inventory.all(&GroupKind::machine_set()).next().is_none() {
        return vec![Finding::not_checked("the files hold no MachineSet")];
    }
    let mut findings = Vec::new();
    let mut has_blueprint = false;
    for class in &case.classes {
        let pools = case.index().pools.values().filter(|pool| {
            let reference = &pool.spec.template.spec.node_class_ref;
            reference.is_ours() && class.name.as_ref() == Some(&reference.name)
        });
        let mut labels: Vec<_> =
            pools.map(|pool| PoolView::of(pool, &[], Default::default()).labels).collect();
        if labels.is_empty() {
            labels.push(Labels::default());
        }
        for blueprint in &class.resolution.blueprints {
            has_blueprint = true;
            for pool_labels in &labels {
                if let Some(not_ready) = adoption_problem(cluster, blueprint, pool_labels) {
                    let subject = format!("blueprint {}", blueprint.name());
                    findings.push(Finding::from(&not_ready).about(&subject));
                }
            }
        }
    }
    if has_blueprint && findings.is_empty() {
        findings.push(Finding::passed("no MachineSet would adopt a Machine of ours"));
    }
    findings
}
