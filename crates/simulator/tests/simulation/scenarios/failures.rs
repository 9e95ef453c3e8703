//! Nodes that break or are lost, alone and in numbers, and drains that must not be cut short.

use super::*;

/// Each pod has a pool of its own.
fn one_node_pools(count: usize, spec: Value) -> World {
    let mut world = World::scripted();
    for team in (0..count).map(|team| format!("team{team}")) {
        let labels = json!({"template": {"metadata": {"labels": {TEAM: team}}}});
        world.create(pool_with(&team, merged(merged(never_consolidated(), spec.clone()), labels)));
        world.deploy(App {
            team: Some(team.clone()),
            toleration: Toleration::Everything,
            ..App::new(&team, 1)
        });
    }
    world.run_for(minutes(5)).unwrap();
    assert_eq!(world.vms().len(), count);
    world
}

#[test]
fn many_failures_at_once_cost_no_vm_also_while_the_nodes_come_back_one_by_one() {
    for (vm_state, gap) in [(VmState::CutOff, 200), (VmState::Stopped, 30)] {
        let mut world = one_node_pools(10, json!({}));
        let vms = world.vms();
        for vm in &vms {
            world.set_vm_state(vm, vm_state);
            world.run_for(seconds(1)).unwrap();
        }
        world.run_for(minutes(60)).unwrap();
        assert_said(&world, &["event NodeRepairBlocked", "10 of the 11 nodes of the cluster"]);
        for vm in &vms {
            world.recover(vm);
            world.run_for(seconds(8)).unwrap();
            world.restart_controller();
            world.run_for(seconds(gap - 10)).unwrap();
        }
        world.settle().unwrap();
        assert_eq!((world.vms(), world.tally("VMs")), (vms, 10));
    }
}

#[test]
fn a_node_that_stays_broken_is_repaired_a_toleration_after_the_brake_has_lifted() {
    let mut world = one_node_pools(5, json!({}));
    let vms = world.vms();
    for vm in &vms {
        world.set_vm_state(vm, VmState::CutOff);
    }
    world.run_for(minutes(30)).unwrap();
    for vm in &vms[1..] {
        world.recover(vm);
    }
    world.run_for(seconds(590)).unwrap();
    assert_eq!(deleting_claims(&world), 0);
    world.run_until(minutes(2), |world| !world.vms().contains(&vms[0])).unwrap();
}

#[test]
fn every_sign_of_a_lost_vm_is_braked_and_one_alone_is_not() {
    for sign in [LossSignal::ProviderReports, LossSignal::ShutdownTaint, LossSignal::NodeDeleted] {
        let mut world = one_node_pools(5, json!({}));
        let vms = world.vms();
        world.set_vm_state(&vms[0], VmState::Gone(sign));
        world.run_until(minutes(3), |world| !world.vms().contains(&vms[0])).unwrap();
        for vm in &vms[1..] {
            world.set_vm_state(vm, VmState::Gone(sign));
        }
        world.run_for(minutes(30)).unwrap();
        assert_eq!((survivors(&world, &vms), deleting_claims(&world)), (4, 0), "{sign:?}");
        delete_claim_of(&mut world, &vms[1]);
        world.run_until(minutes(5), |world| !world.vms().contains(&vms[1])).unwrap();
    }
}

#[test]
fn lost_vms_are_replaced_though_they_are_most_of_a_small_pool() {
    for sign in [LossSignal::ProviderReports, LossSignal::ShutdownTaint, LossSignal::NodeDeleted] {
        let mut world = one_node_pools(8, json!({}));
        let labels = json!({"template": {"metadata": {"labels": {TEAM: "small"}}}});
        world.create(pool_with("small", labels));
        world.deploy(App { team: Some("small".into()), ..App::apart("web", 3) });
        world.run_for(minutes(5)).unwrap();
        let lost: Vec<_> = world.pods("web").into_iter().skip(1).map(|(_, node)| node).collect();
        for vm in &lost {
            world.set_vm_state(vm, VmState::Gone(sign));
        }
        world.run_until(minutes(5), |world| survivors(world, &lost) == 0).unwrap();
    }
}

#[test]
fn spot_nodes_that_were_deleted_are_not_braked_because_their_machines_are_gone_too() {
    let mut world = running(spot(), [App::apart("web", 4)]);
    let vms = world.vms();
    world.kill_controller();
    for vm in &vms {
        world.set_vm_state(vm, VmState::Gone(LossSignal::NodeDeleted));
    }
    world.run_for(seconds(5)).unwrap();
    for vm in &vms {
        world.delete("Machine", vm);
    }
    world.run_until(minutes(15), |world| world.list("Machine").is_empty()).unwrap();
    assert!(vms.iter().all(|vm| world.get("Node", vm).is_some()));
    world.start_controller();
    world
        .run_until(minutes(2), |world| vms.iter().all(|vm| world.get("Node", vm).is_none()))
        .unwrap();
}

#[test]
fn spot_vms_that_are_all_taken_back_are_replaced_at_once() {
    for sign in [LossSignal::ProviderReports, LossSignal::ShutdownTaint, LossSignal::NodeDeleted] {
        let mut world =
            running(spot(), [App { annotation: Some(DO_NOT_DISRUPT), ..App::apart("web", 8) }]);
        let vms = world.vms();
        for vm in &vms {
            world.set_vm_state(vm, VmState::Gone(sign));
        }
        world.run_until(seconds(3), |world| world.tally("VMs") == 16).unwrap();
        world
            .run_until(minutes(2), |world| {
                survivors(world, &vms) == 0 && world.ready_pods("web") == 8
            })
            .unwrap();
    }
}

#[test]
fn a_draining_spot_node_that_is_not_ready_for_a_moment_keeps_its_protected_pod() {
    for kind in ["NodeClaim", "Node"] {
        let mut world =
            running(spot(), [App { annotation: Some(DO_NOT_DISRUPT), ..App::new("precious", 1) }]);
        let pods = world.pods("precious");
        let node = node_of(&world, "precious");
        world.delete(
            kind,
            &if kind == "Node" { node.clone() } else { world.claim_of(&node).unwrap() },
        );
        world.run_for(seconds(30)).unwrap();
        world.set_vm_state(&node, VmState::CutOff);
        world.run_for(seconds(2)).unwrap();
        world.recover(&node);
        world.run_for(minutes(30)).unwrap();
        assert_eq!(world.pods("precious"), pods);
    }
}

#[test]
fn a_node_that_has_lost_our_finalizer_is_drained_all_the_same() {
    for pause in [0, 60] {
        let mut world = running(json!({}), [App { max_unavailable: Some(0), ..App::new("db", 1) }]);
        let pods = world.pods("db");
        let node = node_of(&world, "db");
        world.patch("Node", &node, &json!({"metadata": {"finalizers": []}}));
        if pause > 0 {
            world.run_for(seconds(pause)).unwrap();
            assert_eq!(
                world.get("Node", &node).unwrap()["metadata"]["finalizers"],
                json!(["karpenter.sh/termination"])
            );
        }
        delete_claim_of(&mut world, &node);
        world.run_for(minutes(30)).unwrap();
        assert_eq!(world.pods("db"), pods);
        world.change_app("db", |app| app.max_unavailable = None);
        world.settle().unwrap();
        assert_eq!((world.tally("evictions"), world.vms().contains(&node)), (1, false));
    }
}

#[test]
fn a_grace_period_does_not_run_during_a_pause() {
    for restarts in [false, true] {
        let mut world = running(
            grace_period("10m"),
            [App { annotation: Some(DO_NOT_DISRUPT), ..App::new("precious", 1) }],
        );
        let pods = world.pods("precious");
        let node = node_of(&world, "precious");
        delete_claim_of(&mut world, &node);
        world.run_for(minutes(4)).unwrap();
        world.pause(true);
        world.run_for(minutes(60)).unwrap();
        world.pause(false);
        if restarts {
            world.restart_controller();
        }
        world.run_for(seconds(340)).unwrap();
        assert_eq!(world.pods("precious"), pods);
        world.run_until(seconds(30), |world| world.pods("precious") != pods).unwrap();
    }
}

#[test]
fn a_grace_period_starts_with_the_drain_and_not_while_no_controller_runs() {
    let mut world = running(
        grace_period("10m"),
        [App { annotation: Some(DO_NOT_DISRUPT), ..App::new("precious", 1) }],
    );
    let pods = world.pods("precious");
    let node = node_of(&world, "precious");
    world.kill_controller();
    delete_claim_of(&mut world, &node);
    world.run_for(minutes(60)).unwrap();
    world.start_controller();
    world.run_for(minutes(9)).unwrap();
    assert_eq!(world.pods("precious"), pods);
}

#[test]
fn a_toleration_does_not_run_during_a_pause() {
    for restarts in [false, true] {
        let mut world = one_node_pools(1, json!({}));
        let vms = world.vms();
        world.pause(true);
        world.set_vm_state(&vms[0], VmState::Broken);
        world.run_for(minutes(60)).unwrap();
        world.pause(false);
        if restarts {
            world.restart_controller();
        }
        world.run_for(seconds(590)).unwrap();
        assert_eq!(deleting_claims(&world), 0);
        world.run_until(minutes(3), |world| survivors(world, &vms) == 0).unwrap();
    }
}

#[test]
fn a_stale_node_with_the_same_provider_id_does_not_get_the_vm_repaired() {
    let mut world = running(json!({}), [App::new("web", 1)]);
    let vms = world.vms();
    let live = world.get("Node", &node_of(&world, "web")).unwrap();
    let dead =
        json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": "2025-01-01T00:00:00Z"});
    let twin = json!({
        "metadata": {"name": "a-stale-twin", "resourceVersion": null},
        "status": {"conditions": [dead]},
    });
    world.create(merged(Value::clone(&live), twin));
    world.run_for(minutes(30)).unwrap();
    world.delete("Node", "a-stale-twin");
    world.settle().unwrap();
    assert_eq!((world.vms(), world.get("Node", "a-stale-twin")), (vms, None));
}

#[test]
fn a_toleration_starts_again_for_a_claim_that_is_rebuilt_after_a_pause() {
    let mut world = running(never_consolidated(), [App::apart("web", 6)]);
    let node = node_of(&world, "web");
    world.pause(true);
    world.run_for(seconds(5)).unwrap();
    world.restore(Restore::WithoutClaims);
    world.run_for(seconds(5)).unwrap();
    world.set_vm_state(&node, VmState::Broken);
    world.run_for(minutes(9)).unwrap();
    world.kill_controller();
    world.pause(false);
    world.start_controller();
    world.run_for(minutes(9)).unwrap();
    assert!(world.vms().contains(&node));
    world.run_until(minutes(5), |world| !world.vms().contains(&node)).unwrap();
}
