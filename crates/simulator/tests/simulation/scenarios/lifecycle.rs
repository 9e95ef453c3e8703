//! Launching and removing nodes while nothing else goes wrong.

use super::*;

#[test]
fn each_of_two_hundred_nodes_gets_one_machine_and_one_vm() {
    let world = running(never_consolidated(), [App::apart("web", 200)]);
    let counts = [world.ready_pods("web"), world.list("Machine").len(), world.vms().len()];
    assert_eq!((counts, world.tally("VMs")), ([200; 3], 200));
    assert!(world.writes(&["delete NodeClaim"]).is_empty());
}

#[test]
fn a_grace_period_overrides_every_protection_but_not_before_its_time() {
    let guarded =
        App { annotation: Some(DO_NOT_DISRUPT), max_unavailable: Some(0), ..App::new("web", 1) };
    let mut world = running(grace_period("1m"), [guarded]);
    let pods = world.pods("web");
    let node = node_of(&world, "web");
    delete_claim_of(&mut world, &node);
    // The pod is deleted in time for its own grace period of 10 s.
    world.run_for(seconds(49)).unwrap();
    assert_eq!(world.pods("web"), pods);
    world.run_for(seconds(3)).unwrap();
    assert_said(&world, &["event Disrupted", "terminationGracePeriod"]);
    world.settle().unwrap();
    assert_eq!((survivors(&world, &[node]), world.ready_pods("web")), (0, 1));
}

#[test]
fn a_deleted_pool_drains_one_node_at_a_time_and_goes_last() {
    for propagation in [Propagation::Background, Propagation::Foreground] {
        let mut world = running(merged(budget("1"), never_consolidated()), [App::apart("web", 3)]);
        world.delete_pool("default", propagation);
        let mut max_draining = 0;
        while world.get("NodePool", "default").is_some() {
            assert!(world.now() < minutes(15), "{propagation:?}: the pool stays");
            world.run_for(seconds(1)).unwrap();
            let claims = world.list("NodeClaim");
            let draining = claims.iter().filter(|claim| {
                condition(&world, "NodeClaim", objects::name(claim), "Drained")["reason"]
                    == "Draining"
            });
            max_draining = max_draining.max(draining.count());
        }
        assert_eq!((max_draining, world.list("NodeClaim").len(), world.vms().len()), (1, 0, 0));
    }
}

#[test]
fn an_empty_node_stays_while_it_is_protected() {
    let mut world = running(json!({}), [App::new("web", 1)]);
    let node = node_of(&world, "web");
    let annotated = |value| json!({"metadata": {"annotations": {DO_NOT_DISRUPT.0: value}}});
    world.patch("Node", &node, &annotated(Some("true")));
    world.change_app("web", |app| app.replicas = 0);
    world.run_for(minutes(30)).unwrap();
    assert_said(&world, &["event DisruptionBlocked", &node, "do-not-disrupt"]);
    assert_eq!(world.vms().len(), 1);
    world.patch("Node", &node, &annotated(None));
    world.run_until(minutes(5), |world| world.vms().is_empty()).unwrap();
}

#[test]
fn a_machine_or_vm_that_someone_else_deletes_is_replaced() {
    for kind in ["Machine", "AzureMachine"] {
        let mut world = running(json!({}), [App::new("web", 1)]);
        let node = node_of(&world, "web");
        let claim = world.claim_of(&node).unwrap();
        world.delete(kind, &node);
        world.run_until(minutes(5), |world| world.get("NodeClaim", &claim).is_none()).unwrap();
        world.settle().unwrap();
        assert_ne!(node_of(&world, "web"), node);
        assert_eq!([world.get("Node", &node), world.get("Machine", &node)], [None, None]);
        assert_eq!(world.vms().len(), 1);
    }
}

#[test]
fn lost_claims_are_rebuilt_and_their_nodes_then_judged_as_any_other() {
    let mut world = running(never_consolidated(), [App::apart("web", 2)]);
    let [(survivor, kept), (_, broken)] = world.pods("web").try_into().unwrap();
    let claims = [&kept, &broken].map(|node| world.claim_of(node).unwrap());
    let labels =
        json!({"cluster.x-k8s.io/cluster-name": "demo", "karpenter.sh/nodepool": "default"});
    world.create(json!({
        "kind": "Machine",
        "metadata": {"namespace": "default", "name": "theirs", "labels": labels},
        "spec": {
            "clusterName": "demo",
            "infrastructureRef": {"kind": "AzureMachine", "name": "theirs"},
        },
    }));
    world.kill_controller();
    world.set_vm_state(&broken, VmState::Broken);
    world.run_for(minutes(30)).unwrap();
    world.restore(Restore::WithoutClaims);
    world.start_controller();

    // The toleration counts from the rebuilding of the claim, however long the node has been broken.
    world.run_for(minutes(9)).unwrap();
    assert_eq!(condition(&world, "NodeClaim", &claims[0], "Ready")["status"], "True");
    assert_eq!(condition(&world, "NodeClaim", &claims[1], "Registered")["status"], "True");
    assert!(world.writes(&["delete Machine"]).is_empty());
    let is_gone = |world: &World, node: &str| {
        world.get("Machine", node).is_none() && world.get("Node", node).is_none()
    };
    world.run_until(minutes(5), |world| is_gone(world, &broken)).unwrap();
    assert!(world.pods("web").contains(&(survivor, kept.clone())));
    assert!(world.get("Machine", "theirs").unwrap()["metadata"]["deletionTimestamp"].is_null());

    world.delete("NodeClaim", &claims[0]);
    world.run_until(minutes(5), |world| is_gone(world, &kept)).unwrap();
}
