//! Losing our own objects loses no node, and another cluster's are never touched.

use super::*;

#[test]
fn deleting_our_crds_keeps_every_vm_and_pod_for_a_later_install() {
    let all = ["ClusterAPINodeClass", "NodeClaim", "NodePool"];
    for kinds in [&all[..], &all[..1], &all[1..2], &all[2..]] {
        for is_stopped in [false, true] {
            let mut world = running(budget("100%"), [App::apart("web", 3)]);
            let vms = world.vms();
            let pods = world.pods("web");
            if is_stopped {
                world.kill_controller();
            }
            world.delete_crds_for(kinds, minutes(20));
            if is_stopped {
                world.run_for(minutes(5)).unwrap();
                world.start_controller();
            }
            world.run_for(minutes(1)).unwrap();
            assert_eq!(
                world.list("CustomResourceDefinition").len(),
                3 - kinds.len(),
                "{kinds:?} hang"
            );
            world.run_for(minutes(20)).unwrap();
            world.settle().unwrap();
            assert_eq!(
                (world.vms(), world.pods("web"), world.tally("VMs")),
                (vms, pods, 3),
                "{kinds:?}"
            );

            // They are the pool's again.
            world.delete_pool("default", Propagation::Background);
            world.run_until(minutes(5), |world| world.vms().is_empty()).unwrap();
        }
    }
}

#[test]
fn a_pool_that_is_pruned_just_before_the_crds_keeps_its_nodes() {
    for propagation in [Propagation::Background, Propagation::Foreground] {
        let mut world = running(budget("100%"), [App::apart("web", 3)]);
        let vms = world.vms();
        let pods = world.pods("web");
        world.delete_pool("default", propagation);
        world.run_for(seconds(5)).unwrap();
        world.delete_crds_for(&["ClusterAPINodeClass", "NodeClaim", "NodePool"], minutes(60));
        world.run_for(minutes(30)).unwrap();
        assert_eq!(
            (world.vms(), world.pods("web"), world.list("CustomResourceDefinition").len()),
            (vms, pods, 0)
        );
    }
}

#[test]
fn a_pool_that_vanishes_past_our_finalizer_keeps_its_nodes() {
    let mut world = running(json!({}), [App::apart("web", 3)]);
    let vms = world.vms();
    let pods = world.pods("web");
    world.erase("NodePool", "default");
    world.settle().unwrap();
    assert_eq!((world.vms(), world.pods("web")), (vms, pods));
    assert_said(&world, &["event NodeKept", "its NodePool was lost"]);
}

#[test]
fn a_static_pool_neither_grows_nor_shrinks_while_its_claims_are_rebuilt() {
    let restores = [
        Restore::WithoutClaims,
        Restore::Anew { keeps_owners: true },
        Restore::Anew { keeps_owners: false },
    ];
    for restore in restores {
        let mut world = running(
            json!({"replicas": 3}),
            [App { annotation: Some(DO_NOT_DISRUPT), ..App::apart("web", 3) }],
        );
        let vms = world.vms();
        let pods = world.pods("web");
        world.kill_controller();
        world.restore(restore);
        world.start_controller();
        world.settle().unwrap();
        assert_eq!(
            (world.vms(), world.pods("web"), world.tally("VMs")),
            (vms, pods, 3),
            "{restore:?}"
        );
    }
}

#[test]
fn a_surplus_among_rebuilt_claims_is_chosen_by_their_nodes() {
    let mut world = running(
        json!({"replicas": 4}),
        [App { annotation: Some(DO_NOT_DISRUPT), ..App::apart("web", 2) }],
    );
    let pods = world.pods("web");
    world.kill_controller();
    world.restore(Restore::WithoutClaims);
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 2}}));
    world.start_controller();
    world.settle().unwrap();
    assert_eq!((world.pods("web"), world.vms().len(), world.tally("VMs")), (pods, 2, 4));
}

#[test]
fn the_controller_of_another_cluster_touches_nothing_and_says_why() {
    for namespace in [Some("other"), Some("default"), None] {
        for is_stamped in [true, false] {
            let mut world = running(json!({}), [App::apart("web", 2)]);
            let vms = world.vms();
            if !is_stamped {
                for machine in &vms {
                    let unstamped =
                        json!({"karpenter.cluster.x-k8s.io/workload-cluster-uid": null});
                    world.patch(
                        "Machine",
                        machine,
                        &json!({"metadata": {"annotations": unstamped}}),
                    );
                }
            }
            world.start_foreign_controller(namespace);
            world.run_for(minutes(60)).unwrap();
            assert_eq!(world.vms(), vms);
            let class = world.get_in_other_cluster("ClusterAPINodeClass", "default").unwrap();
            assert!(
                items(&class["status"]["conditions"])
                    .iter()
                    .any(|it| it["reason"] == "WrongCluster"),
                "{class}"
            );
        }
    }
}

#[test]
fn a_claim_that_is_made_anew_does_not_inherit_a_pending_deletion() {
    let mut world = running(json!({"replicas": 2}), []);
    world.delay_request(DelayedRequest {
        words: "delete NodeClaim".into(),
        delay: seconds(10),
        crashes: false,
    });
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 1}}));
    world.run_until(minutes(1), World::has_delayed_request).unwrap();
    let vms = world.vms();
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 2}}));
    world.restore(Restore::Anew { keeps_owners: false });
    world.settle().unwrap();
    assert_eq!((world.vms(), world.tally("VMs")), (vms, 2));
}

#[test]
fn a_machine_whose_claims_name_is_taken_gets_another_and_outlasts_a_blip() {
    let mut world = running(never_consolidated(), [App::new("web", 1)]);
    let pods = world.pods("web");
    let node = node_of(&world, "web");
    let claim = world.claim_of(&node).unwrap();
    let class = json!({"group": "example.com", "kind": "OtherNodeClass", "name": "other"});
    world.erase("NodeClaim", &claim);
    world.create(json!({
        "kind": "NodeClaim",
        "metadata": {"name": claim},
        "spec": {"nodeClassRef": class, "requirements": []},
    }));
    world.run_for(minutes(2)).unwrap();
    world.set_vm_state(&node, VmState::CutOff);
    world.run_for(minutes(2)).unwrap();
    world.recover(&node);
    world.run_for(minutes(20)).unwrap();
    assert_eq!(world.pods("web"), pods);
    assert!(world.claim_of(&node).is_some_and(|new| new != claim));
    world.set_vm_state(&node, VmState::Broken);
    world.run_until(minutes(13), |world| !world.vms().contains(&node)).unwrap();
}
