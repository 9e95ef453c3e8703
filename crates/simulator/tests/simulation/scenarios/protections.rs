//! What cannot come back, or must not go, is not taken.

use super::*;

/// The app sits on a large node that is wasteful, and then drifted or expired too.
fn tempted(app: App, spec: Value) -> (World, String) {
    let spec = merged(spec, json!({"template": {"spec": {"expireAfter": "1h"}}}));
    let mut world = running(spec, [App { demand: [6000, 1000], ..App::new("filler", 1) }]);
    let name = app.name.clone();
    let node = node_of(&world, "filler");
    world.deploy(app);
    world.run_until(seconds(10), |world| world.ready_pods(&name) > 0).unwrap();
    world.change_app("filler", |app| app.replicas = 0);
    (world, node)
}

fn outlasts_every_reason(world: &mut World) {
    world.run_for(minutes(10)).unwrap();
    relabel(world, "default");
    world.run_for(minutes(70)).unwrap();
    assert_eq!((world.tally("VMs"), world.tally("evictions"), world.vms().len()), (1, 0, 1));
}

#[test]
fn a_pod_that_could_not_come_back_or_is_annotated_keeps_its_node_until_that_is_lifted() {
    let app = || App::new("precious", 1);
    let cases = [
        (App { owner: Owner::Nobody, ..app() }, "has no controller"),
        (
            App { owner: Owner::Job { backoff_limit: 0 }, ..app() },
            "would fail Job default/precious",
        ),
        (App { owner: Owner::Job { backoff_limit: 1 }, replicas: 2, ..app() }, "would fail Job"),
        (App { annotation: Some((SAFE_TO_EVICT, "false")), ..app() }, "safe-to-evict: \"false\""),
        (App { annotation: Some((SAFE_TO_EVICT, "on-completion")), ..app() }, "on-completion"),
    ];
    for (app, why) in cases {
        let (mut world, node) = tempted(app, json!({}));
        outlasts_every_reason(&mut world);
        assert_said(&world, &["event DisruptionBlocked", &node, why, "\"true\"", "to let it go"]);
        world.change_app("precious", |app| app.annotation = Some((SAFE_TO_EVICT, "true")));
        world.run_until(minutes(5), |world| !world.vms().contains(&node)).unwrap();
    }
}

#[test]
fn scale_down_disabled_keeps_a_node() {
    let key = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
    let (mut world, node) = tempted(App::new("web", 1), json!({}));
    world.patch("Node", &node, &json!({"metadata": {"annotations": {key: "true"}}}));
    outlasts_every_reason(&mut world);
    assert_said(&world, &["event DisruptionBlocked", key, "remove that"]);
    world.patch("Node", &node, &json!({"metadata": {"annotations": {key: null}}}));
    world.run_until(minutes(5), |world| !world.vms().contains(&node)).unwrap();
}

#[test]
fn a_job_is_moved_for_as_long_as_it_has_retries() {
    let mut world = running(
        budget("100%"),
        [App { owner: Owner::Job { backoff_limit: 2 }, ..App::apart("batch", 4) }],
    );
    let old = world.vms();
    relabel(&mut world, "default");
    world.run_for(minutes(60)).unwrap();
    assert_eq!(
        (world.tally("evictions"), survivors(&world, &old), world.ready_pods("batch")),
        (2, 2, 4)
    );
    assert_eq!(world.tally("VMs"), 6);
}

#[test]
fn a_grace_period_overrides_them_for_drift_as_it_does_do_not_disrupt() {
    let (mut world, node) =
        tempted(App { owner: Owner::Nobody, ..App::new("bare", 1) }, grace_period("10m"));
    relabel(&mut world, "default");
    world.run_for(minutes(9)).unwrap();
    assert_eq!((world.ready_pods("bare"), deleting_claims(&world)), (1, 1));
    world.run_until(minutes(5), |world| !world.vms().contains(&node)).unwrap();
}

#[test]
fn deleting_a_node_by_hand_evicts_a_pod_without_a_controller_and_launches_nothing_for_it() {
    let mut world = running(json!({}), [App { owner: Owner::Nobody, ..App::new("bare", 1) }]);
    let node = node_of(&world, "bare");
    world.delete("Node", &node);
    world.settle().unwrap();
    assert_eq!((world.tally("evictions"), world.tally("VMs"), world.vms().len()), (1, 1, 0));
}

#[test]
fn a_budget_protects_a_pod_whatever_it_tolerates() {
    for toleration in [Toleration::OurTaint, Toleration::Everything] {
        let (mut world, node) =
            tempted(App { toleration, max_unavailable: Some(0), ..App::new("db", 1) }, json!({}));
        outlasts_every_reason(&mut world);
        assert_said(&world, &["event DisruptionBlocked", "PodDisruptionBudget default/db"]);
        delete_claim_of(&mut world, &node);
        world.run_for(minutes(30)).unwrap();
        assert_eq!(node_of(&world, "db"), node);
        assert_said(&world, &["event FailedDraining", "udget"]);
    }
}

#[test]
fn a_pod_that_tolerates_our_taint_is_evicted_once_and_does_not_land_there_again() {
    for toleration in [Toleration::OurTaint, Toleration::Everything] {
        let (mut world, node) =
            tempted(App { toleration, max_unavailable: Some(1), ..App::new("db", 1) }, json!({}));
        world.run_until(minutes(10), |world| !world.vms().contains(&node)).unwrap();
        world.run_for(minutes(1)).unwrap();
        assert_eq!((world.tally("evictions"), world.ready_pods("db")), (1, 1));
        assert!(
            world.pods("db")[0].0.ends_with("00003"),
            "{:?} is not the first successor",
            world.pods("db")
        );
    }
}

#[test]
fn tolerant_pods_that_their_budget_cannot_spare_together_keep_their_node() {
    let app =
        App { toleration: Toleration::Everything, max_unavailable: Some(1), ..App::new("db", 2) };
    let (mut world, _) = tempted(app, json!({}));
    outlasts_every_reason(&mut world);
    assert_said(&world, &["event DisruptionBlocked", "must leave together"]);
}
