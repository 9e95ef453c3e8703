//! A disruption goes on only while the pods that it has evicted come back.

use super::*;

fn stop(world: &World) -> String {
    let condition = condition(world, "NodePool", "default", "RolloutHealthy");
    if condition["reason"] == "EvictedPodsNotBack" {
        text(&condition["message"]).into()
    } else {
        String::new()
    }
}

#[test]
fn a_rollout_stops_after_one_node_says_why_and_resumes() {
    let troubles = [
        (Some(PodFailure::Refused), "refused by ResourceQuota tight"),
        (Some(PodFailure::Crashing), "is not Ready"),
        (None, "no scheduler has placed pod"),
    ];
    for (pod_failure, cause) in troubles {
        for owner in [Owner::ReplicaSet, Owner::StatefulSet, Owner::Job { backoff_limit: 100 }] {
            let mut world = running(json!({}), [App { owner, ..App::apart("web", 6) }]);
            let old = world.vms();
            world.change_app("web", |app| app.pod_failure = pod_failure);
            world.stall_scheduler(pod_failure.is_none());
            relabel(&mut world, "default");
            world.run_for(minutes(10)).unwrap();
            world.restart_controller();
            world.run_for(minutes(120)).unwrap();

            assert_eq!(
                (world.ready_pods("web"), survivors(&world, &old), world.vms().len()),
                (5, 5, 6),
                "{cause}"
            );
            let cause =
                if matches!((owner, pod_failure), (Owner::Job { .. }, Some(PodFailure::Refused))) {
                    "no new pod"
                } else {
                    cause
                };
            assert!(
                stop(&world).contains("default/web") && stop(&world).contains(cause),
                "{}",
                stop(&world)
            );
            assert_said(&world, &["event DisruptionBlocked on default:", "default/web", cause]);

            world.change_app("web", |app| app.pod_failure = None);
            world.stall_scheduler(false);
            world.settle().unwrap();
            assert_eq!(
                (world.ready_pods("web"), survivors(&world, &old), stop(&world)),
                (6, 0, String::new())
            );
            assert_eq!(world.tally("VMs"), 12, "the room that was kept is used");
        }
    }
}

#[test]
fn consolidation_and_expiry_stop_too() {
    let expiring = json!({"template": {"spec": {"expireAfter": "20m"}}});
    for (spec, filler) in [(json!({}), 6), (expiring, 0)] {
        let large = App { demand: [6000, 1000], ..App::apart("filler", filler) };
        let mut world = running(spec, [App::apart("web", 6), large]);
        world.change_app("web", |app| app.pod_failure = Some(PodFailure::Refused));
        world.change_app("filler", |app| app.replicas = 0);
        world.run_for(minutes(120)).unwrap();
        assert_eq!(world.ready_pods("web"), 5);
        assert!(stop(&world).contains("default/web"));
    }
}

#[test]
fn the_other_pools_of_a_workload_that_does_not_come_back_keep_its_nodes() {
    let mut world = running(json!({"limits": {"nodes": "2"}}), [App::apart("web", 4)]);
    world.create(pool("other"));
    world.patch("NodePool", "default", &json!({"spec": {"limits": null}}));
    world.run_for(minutes(5)).unwrap();
    world.change_app("web", |app| app.pod_failure = Some(PodFailure::Refused));
    relabel(&mut world, "default");
    world.run_for(minutes(5)).unwrap();
    relabel(&mut world, "other");
    world.run_for(minutes(60)).unwrap();
    assert_eq!(world.ready_pods("web"), 3);
}

#[test]
fn a_workload_that_was_broken_does_not_stall_a_rollout() {
    let mut world = running(
        json!({}),
        [App { pod_failure: Some(PodFailure::Crashing), ..App::apart("web", 3) }],
    );
    let old = world.vms();
    relabel(&mut world, "default");
    world.run_for(minutes(10)).unwrap();
    assert_eq!((survivors(&world, &old), world.writes(&["No further node"]).len()), (0, 0));
}

#[test]
fn a_workload_that_is_scaled_down_or_deleted_resumes_a_rollout() {
    let changes: [fn(&mut App); 2] = [|app| app.replicas = 0, |app| app.is_deleted = true];
    for change in changes {
        let mut world =
            running(never_consolidated(), [App::apart("web", 3), App::apart("other", 3)]);
        let old = world.vms();
        world.change_app("web", |app| app.pod_failure = Some(PodFailure::Refused));
        relabel(&mut world, "default");
        world.run_until(minutes(5), |world| !stop(world).is_empty()).unwrap();
        world.change_app("web", change);
        world.run_for(minutes(10)).unwrap();
        assert_eq!(
            (survivors(&world, &old), world.ready_pods("other"), stop(&world)),
            (0, 3, String::new())
        );
    }
}

#[test]
fn a_custom_controller_is_waited_for_and_in_the_end_taken_at_its_word() {
    let mut world = running(
        json!({}),
        [App { owner: Owner::Custom, ..App::apart("db", 3) }, App::apart("web", 3)],
    );
    let old = world.vms();
    world.change_app("db", |app| app.pod_failure = Some(PodFailure::Refused));
    relabel(&mut world, "default");
    world.run_for(minutes(50)).unwrap();
    assert_eq!(world.ready_pods("db"), 2);
    world.change_app("db", |app| app.is_deleted = true);
    world.run_for(minutes(15)).unwrap();
    assert_eq!(survivors(&world, &old), 0);
}

#[test]
fn a_healthy_rollout_uses_its_whole_budget_even_if_pods_start_slowly() {
    for spec in [budget("3"), merged(budget("3"), json!({"replicas": 6}))] {
        let mut world = running(spec, [App { start_time: seconds(40), ..App::apart("web", 6) }]);
        let old = world.vms();
        world.set_boot_time(seconds(20));
        relabel(&mut world, "default");
        world.run_until(minutes(3), |world| world.ready_pods("web") == 3).unwrap();
        world
            .run_until(minutes(5), |world| {
                survivors(world, &old) == 0 && world.ready_pods("web") == 6
            })
            .unwrap();
    }
}

#[test]
fn a_move_makes_room_for_the_successor_of_a_pod_that_was_shrunk_in_place() {
    let mut world = running(
        json!({}),
        [App { demand: [3000, 1000], shrinks_to: Some(200), ..App::new("jvm", 1) }],
    );
    world.run_for(minutes(30)).unwrap();
    assert_eq!((world.tally("VMs"), world.tally("evictions")), (1, 0));
    relabel(&mut world, "default");
    world.settle().unwrap();
    assert_eq!((world.tally("VMs"), world.tally("evictions"), world.ready_pods("jvm")), (2, 1, 1));
}

#[test]
fn room_that_untried_pods_are_about_to_take_is_not_spare() {
    let mut world = running(json!({}), [App::apart("web", 2)]);
    world.stall_scheduler(true);
    world.change_app("web", |app| app.replicas = 0);
    world.deploy(App::apart("next", 2));
    world.run_for(minutes(10)).unwrap();
    world.stall_scheduler(false);
    world.settle().unwrap();
    assert_eq!((world.ready_pods("next"), world.tally("VMs")), (2, 2));
}

#[test]
fn a_stop_that_format_2_stored_holds() {
    let mut world = running(json!({}), [App::apart("web", 3)]);
    let old = world.vms();
    world.change_app("web", |app| (app.replicas, app.pod_failure) = (4, Some(PodFailure::Refused)));
    // It is as that format has it. Never edit it.
    let stored = r#"{"default-gone":{"node":"gone","room":[],"isRetirement":false,"workloads":[{"namespace":"default",
        "name":"web","kind":"ReplicaSet","ready":4,"readyElsewhere":3,"unready":0,"newest":"2026-01-01T00:00:00Z","asNew":4}]}}"#;
    let annotations = json!({"karpenter.cluster.x-k8s.io/displaced": stored});
    world.patch("NodePool", "default", &json!({"metadata": {"annotations": annotations}}));
    relabel(&mut world, "default");
    world.run_for(minutes(30)).unwrap();
    assert!(stop(&world).contains("since node gone was drained"), "{}", stop(&world));
    assert_eq!(survivors(&world, &old), 3);
}

#[test]
fn successors_that_are_ready_only_between_their_crashes_stop_a_rollout() {
    let mut world = running(json!({}), [App::apart("web", 4)]);
    let old = world.vms();
    world.change_app("web", |app| app.pod_failure = Some(PodFailure::Looping));
    relabel(&mut world, "default");
    world.run_until(minutes(5), |world| !stop(world).is_empty()).unwrap();
    for _ in 0..1200 {
        world.run_for(seconds(1)).unwrap();
        assert!(
            survivors(&world, &old) == 3 && stop(&world).contains("is not Ready"),
            "at {:?}",
            world.now()
        );
    }
    world.change_app("web", |app| app.pod_failure = None);
    world.settle().unwrap();
    assert_eq!(survivors(&world, &old), 0);
}

#[test]
fn a_stop_outlasts_the_deletion_of_our_crds() {
    for spec in [json!({}), json!({"replicas": 3})] {
        let mut world = running(spec, [App::apart("web", 3)]);
        world.change_app("web", |app| app.pod_failure = Some(PodFailure::Refused));
        relabel(&mut world, "default");
        world.run_until(minutes(5), |world| !stop(world).is_empty()).unwrap();
        world.delete_crds_for(&["NodePool", "NodeClaim", "ClusterAPINodeClass"], minutes(1));
        world.run_for(minutes(30)).unwrap();
        assert!(world.ready_pods("web") == 2 && !stop(&world).is_empty());
    }
}

#[test]
fn a_custom_controller_whose_other_pods_go_too_holds_nothing_up() {
    let mut world = running(json!({}), [App { owner: Owner::Custom, ..App::apart("db", 3) }]);
    world.change_app("db", |app| app.pod_failure = Some(PodFailure::Refused));
    relabel(&mut world, "default");
    world.run_until(minutes(5), |world| !stop(world).is_empty()).unwrap();
    world.change_app("db", |app| app.is_deleted = true);
    world.run_until(minutes(1), |world| stop(world).is_empty()).unwrap();
}

#[test]
fn a_custom_controller_whose_other_pods_are_lost_with_their_nodes_is_still_waited_for() {
    let mut world = running(json!({}), [App { owner: Owner::Custom, ..App::apart("db", 2) }]);
    world.change_app("db", |app| app.pod_failure = Some(PodFailure::Refused));
    relabel(&mut world, "default");
    world.run_until(minutes(5), |world| !stop(world).is_empty()).unwrap();
    world.set_vm_state(&node_of(&world, "db"), VmState::CutOff);
    world.run_until(minutes(7), |world| world.pods("db").is_empty()).unwrap();
    world.run_for(minutes(1)).unwrap();
    assert!(!stop(&world).is_empty());
}
