//! The nodes of a pool that is deleted, renamed or scaled down go only once their pods have
//! somewhere to go.

use super::*;

const BOTH: [Propagation; 2] = [Propagation::Background, Propagation::Foreground];

/// Fails if the app's pods ever wait for a node.
fn run_without_a_gap(world: &mut World, app: &str, old: &[String]) {
    let replicas = world.ready_pods(app);
    let mut short_for = 0;
    for _ in 0..1800 {
        world.run_for(seconds(1)).unwrap();
        short_for = if world.ready_pods(app) < replicas { short_for + 1 } else { 0 };
        assert!(short_for < 5, "{app} is short of pods at {:?}", world.now());
    }
    assert_eq!(survivors(world, old), 0);
}

#[test]
fn a_renamed_pool_is_replaced_first() {
    for propagation in BOTH {
        for (spec, gap) in [(json!({}), 0), (json!({}), 10), (json!({"replicas": 3}), 0)] {
            let mut world = running(spec, [App::apart("web", 3)]);
            let old = world.vms();
            world.set_boot_time(minutes(3));
            world.rename_pool("default", "renamed", propagation, seconds(gap));
            run_without_a_gap(&mut world, "web", &old);
            assert_eq!((world.get("NodePool", "default"), world.tally("VMs")), (None, 6));
        }
    }
}

#[test]
fn a_second_rename_does_not_end_the_wait_for_evicted_pods() {
    let slow = App { start_time: minutes(4), ..App::apart("web", 3) };
    let mut world = running(budget("1"), [slow]);
    world.rename_pool("default", "second", Propagation::Background, Duration::ZERO);
    world.run_until(minutes(5), |world| world.tally("evictions") == 1).unwrap();
    world.run_for(seconds(20)).unwrap();
    world.rename_pool("second", "third", Propagation::Background, seconds(10));
    world.run_for(seconds(12)).unwrap();
    let pool = world.get("NodePool", "default").unwrap();
    let annotations = &pool["metadata"]["annotations"];
    assert!(annotations["karpenter.cluster.x-k8s.io/displaced"].is_string(), "{annotations}");
}

#[test]
fn a_pool_that_retires_waits_for_another_that_is_being_renamed() {
    let mut world = running(json!({}), [App::apart("web", 2)]);
    let old = world.vms();
    world.create(pool("spare"));
    world.set_boot_time(minutes(3));
    world.delete_pool("default", Propagation::Background);
    world.run_for(seconds(12)).unwrap();
    world.rename_pool("spare", "renamed", Propagation::Background, seconds(12));
    run_without_a_gap(&mut world, "web", &old);
}

#[test]
fn a_pool_that_is_renamed_during_a_partition_is_not_drained_at_once() {
    for propagation in BOTH {
        let mut world = running(json!({}), [App::apart("web", 3)]);
        let old = world.vms();
        world.change_app("web", |app| app.pod_failure = Some(PodFailure::Refused));
        for vm in &old {
            world.set_vm_state(vm, VmState::CutOff);
        }
        world.run_for(seconds(60)).unwrap();
        world.rename_pool("default", "renamed", propagation, Duration::ZERO);
        world.run_for(minutes(2)).unwrap();
        assert_said(&world, &["Not retired yet: it is not Ready"]);
        assert_eq!((world.tally("evictions"), survivors(&world, &old)), (0, 3));
        for vm in &old {
            world.recover(vm);
        }
        world.run_for(minutes(30)).unwrap();
        assert_eq!(world.ready_pods("web"), 2);
    }
}

#[test]
fn a_retiring_node_is_opened_again_while_broken_nodes_use_up_the_budget() {
    for propagation in BOTH {
        // Kubernetes leaves these pods on a node that is not Ready.
        let app = App { toleration: Toleration::Everything, ..App::apart("web", 3) };
        let mut world = running(json!({}), [app]);
        let old = world.vms();
        let is_tainted = |world: &World, node: &str| {
            let node = world.get("Node", node).unwrap();
            items(&node["spec"]["taints"]).iter().any(|it| it["key"] == "karpenter.sh/disrupted")
        };
        world.set_boot_time(minutes(3));
        world.rename_pool("default", "renamed", propagation, Duration::ZERO);
        world.run_until(minutes(1), |world| world.tally("VMs") == 4).unwrap();
        let (first, others): (Vec<_>, Vec<_>) = old.iter().partition(|it| is_tainted(&world, it));
        for vm in &others {
            world.set_vm_state(vm, VmState::CutOff);
        }
        world.run_for(minutes(30)).unwrap();
        assert!(!is_tainted(&world, first[0]));
        assert_said(&world, &["Not retired yet: spec.disruption.budgets has no room"]);
        for vm in &others {
            world.recover(vm);
        }
        world.settle().unwrap();
        assert_eq!((survivors(&world, &old), world.ready_pods("web")), (0, 3));
    }
}

#[test]
fn a_broken_node_of_a_deleted_pool_goes_by_repair() {
    for propagation in BOTH {
        let mut world = running(json!({}), [App::apart("web", 3)]);
        let old = world.vms();
        world.set_vm_state(&old[0], VmState::Broken);
        world.run_for(seconds(60)).unwrap();
        world.rename_pool("default", "renamed", propagation, Duration::ZERO);
        world.run_until(minutes(20), |world| world.get("NodePool", "default").is_none()).unwrap();
        world.settle().unwrap();
        assert_eq!((survivors(&world, &old), world.ready_pods("web")), (0, 3));
    }
}

#[test]
fn a_node_that_has_outlived_its_pool_says_so() {
    let mut world = running(json!({}), [App::new("web", 1)]);
    world.kill_controller();
    world.erase("NodePool", "default");
    world.start_controller();
    world.run_for(minutes(5)).unwrap();
    assert_said(&world, &["event DisruptionBlocked", "Its NodePool default does not exist"]);
    assert_eq!(world.vms().len(), 1);
}

#[test]
fn a_static_pool_that_shrinks_is_replaced_first_where_another_pool_can_take_its_pods() {
    let mut world = running(json!({"replicas": 3}), [App::apart("web", 3)]);
    let old = world.vms();
    world.create(pool("elastic"));
    world.set_boot_time(minutes(3));
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 0}}));
    run_without_a_gap(&mut world, "web", &old);
}

#[test]
fn a_scale_down_that_is_taken_back_in_time_opens_its_node_again() {
    let mut world = running(json!({"replicas": 1}), [App::new("web", 1)]);
    let pods = world.pods("web");
    world.create(pool("elastic"));
    world.set_boot_time(minutes(3));
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 0}}));
    world.run_until(minutes(1), |world| world.tally("VMs") == 2).unwrap();
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 1}}));
    world.settle().unwrap();
    assert_eq!((world.pods("web"), world.vms().len()), (pods, 1));
}

#[test]
fn a_pool_that_nothing_can_replace_retires_within_its_budget() {
    for (propagation, has_other_pool) in BOTH.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let team = json!({"template": {"metadata": {"labels": {TEAM: "a"}}}});
        let mut world = running(team, [App { team: Some("a".into()), ..App::apart("web", 4) }]);
        if has_other_pool {
            world.create(pool("other"));
        }
        world.delete_pool("default", propagation);
        world.run_until(minutes(5), |world| world.get("NodePool", "default").is_none()).unwrap();
        assert_eq!((world.vms().len(), world.tally("evictions"), world.tally("VMs")), (0, 4, 4));
    }
}

#[test]
fn a_pool_waits_for_a_successor_that_is_not_ready_yet() {
    let mut world = running(json!({}), [App::new("web", 1)]);
    let old = world.vms();
    world.create(pool_with(
        "renamed",
        json!({"template": {"spec": {"nodeClassRef": {"name": "typo"}}}}),
    ));
    world.delete_pool("default", Propagation::Background);
    world.run_for(minutes(60)).unwrap();
    assert_eq!(world.tally("evictions"), 0);
    assert_said(&world, &["event DisruptionBlocked", "NodePool renamed might take it", "typo"]);
    world.patch(
        "NodePool",
        "renamed",
        &json!({"spec": {"template": {"spec": {"nodeClassRef": {"name": "default"}}}}}),
    );
    run_without_a_gap(&mut world, "web", &old);
}

#[test]
fn a_renamed_pool_stops_while_evicted_pods_are_not_back_and_heeds_protections() {
    for propagation in BOTH {
        let mut world = running(
            json!({}),
            [App::apart("web", 4), App { owner: Owner::Nobody, ..App::new("bare", 1) }],
        );
        world.change_app("web", |app| app.pod_failure = Some(PodFailure::Refused));
        world.rename_pool("default", "renamed", propagation, seconds(0));
        world.run_for(minutes(60)).unwrap();
        assert_eq!((world.ready_pods("web"), world.vms().len()), (3, 4));
        world.change_app("web", |app| app.pod_failure = None);
        world.run_for(minutes(60)).unwrap();
        assert_eq!(
            (world.ready_pods("web"), world.ready_pods("bare"), world.tally("evictions")),
            (4, 1, 3)
        );
        assert_said(&world, &["event DisruptionBlocked", "Not retired yet", "has no controller"]);
    }
}

#[test]
fn a_pool_that_is_deleted_in_the_foreground_lets_its_crd_go_and_keeps_its_nodes() {
    let mut world =
        running(json!({}), [App { annotation: Some(DO_NOT_DISRUPT), ..App::new("web", 1) }]);
    let pods = world.pods("web");
    world.delete_pool("default", Propagation::Foreground);
    world.run_for(minutes(1)).unwrap();
    assert_eq!(deleting_claims(&world), 1);
    world.delete_crds_for(&["NodePool"], minutes(1));
    world.run_for(minutes(10)).unwrap();
    assert_eq!((world.get("NodePool", "default"), world.pods("web")), (None, pods));
}

#[test]
fn a_deleted_pool_waits_for_nodes_that_a_restore_has_lost() {
    let mut world =
        running(json!({}), [App { annotation: Some(DO_NOT_DISRUPT), ..App::new("web", 1) }]);
    let vms = world.vms();
    world.delete_pool("default", Propagation::Background);
    world.run_for(minutes(1)).unwrap();
    world.restore(Restore::WithoutNodes { register_after: minutes(5) });
    world.run_for(minutes(4)).unwrap();
    assert_eq!((world.list("NodeClaim").len(), world.vms()), (1, vms));
}
