//! Orders of events that few storms have. Each asserts that its race took place.

use karpenter_capi_core::model::keys;

use super::*;

fn delay_request(world: &mut World, words: &str, delay: u64, crashes: bool) {
    world.delay_request(DelayedRequest { words: words.into(), delay: seconds(delay), crashes });
}

fn await_move(world: &mut World) {
    world
        .run_until(minutes(2), |world| {
            moving_claims(world) > 0 && world.vms().len() > world.pods("web").len()
        })
        .unwrap();
}

#[test]
fn moves_of_two_reasons_keep_to_the_tighter_budget() {
    let budgets = json!([{"nodes": "100%"}, {"nodes": "1", "reasons": ["Drifted"]}]);
    let mut world = running(json!({"disruption": {"budgets": budgets}}), [App::apart("web", 4)]);
    world.set_boot_time(seconds(14));
    relabel(&mut world, "default");
    world.change_app("web", |app| app.replicas = 2);
    let has_both = |world: &World| {
        let orders: Vec<_> = world
            .list("NodeClaim")
            .iter()
            .map(|it| it["metadata"]["annotations"][MOVE].to_string())
            .collect();
        ["Drifted", "Empty"].iter().all(|reason| orders.iter().any(|order| order.contains(reason)))
    };
    world.run_until(minutes(2), has_both).unwrap();
    world.settle().unwrap();
    assert_eq!(world.vms().len(), 2);
}

#[test]
fn a_move_of_the_cluster_that_one_watch_shows_late_loses_no_node() {
    for late in ["Cluster", "Machine", "AzureMachine"] {
        let mut world = running(json!({}), [App::apart("web", 2)]);
        let vms = world.vms();
        let uid = world.get("Cluster", "demo").unwrap()["metadata"]["uid"].clone();
        world.delay_watch(late, minutes(4));
        world.move_cluster();
        world.settle().unwrap();
        assert_ne!(world.get("Cluster", "demo").unwrap()["metadata"]["uid"], uid);
        assert_eq!(world.vms(), vms, "{late}");
    }
}

#[test]
fn the_children_of_a_lost_claim_are_the_rebuilt_claims() {
    let mut world = World::scripted();
    world.create(pool("default"));
    world.deploy(App::new("web", 1));
    world.set_boot_time(minutes(3));
    delay_request(&mut world, "create KubeadmConfig", 5, true);
    world.run_until(minutes(1), World::has_delayed_request).unwrap();
    world.restore(Restore::WithoutClaims);
    assert_eq!((world.list("AzureMachine").len(), world.list("KubeadmConfig").len()), (1, 0));
    let machine = text(&world.list("Machine")[0]["metadata"]["name"]).to_string();
    world.run_for(seconds(200)).unwrap();
    assert!(world.claim_of(&machine).is_some());
    world.settle().unwrap();
}

#[test]
fn a_pool_that_the_watch_shows_from_before_a_restore_costs_no_node() {
    let mut world = running(json!({}), [App::apart("web", 2)]);
    let vms = world.vms();
    world.delay_watch("NodePool", minutes(1));
    world.restore(Restore::Anew { keeps_owners: true });
    world.run_until(seconds(1), |world| deleting_claims(world) == 2).unwrap();
    world.settle().unwrap();
    assert_eq!((world.vms(), world.tally("VMs")), (vms, 2));
}

#[test]
fn a_pool_that_is_deleted_during_a_move_retires_by_its_budget() {
    for propagation in [Propagation::Background, Propagation::Foreground] {
        let mut world = running(budget("2"), [App::apart("web", 4)]);
        relabel(&mut world, "default");
        await_move(&mut world);
        world.patch("NodePool", "default", &json!({"spec": budget("1")}));
        world.delete_pool("default", propagation);
        world.run_until(minutes(10), |world| world.get("NodePool", "default").is_none()).unwrap();
        assert_eq!(world.vms(), [""; 0]);
    }
}

#[test]
fn a_restore_while_a_machine_is_being_created_doubles_nothing() {
    for crashes in [false, true] {
        let mut world = World::scripted();
        world.create(pool("default"));
        world.deploy(App::new("web", 1));
        delay_request(&mut world, "create Machine", 10, crashes);
        world.run_until(minutes(1), World::has_delayed_request).unwrap();
        world.restore(Restore::Anew { keeps_owners: false });
        assert_eq!((world.list("NodeClaim").len(), world.list("Machine").len()), (1, 0));
        world.settle().unwrap();
        assert_eq!((world.tally("VMs"), world.ready_pods("web")), (1, 1));
    }
}

#[test]
fn a_pod_whose_nomination_outlives_its_node_gets_another() {
    let mut world = World::scripted();
    world.create(pool("default"));
    world.deploy(App::new("web", 1));
    world.deploy(App { demand: [1000, 1000], ..App::new("other", 1) });
    world.run_for(seconds(1)).unwrap();
    let nominated =
        |world: &World| text(&world.list("Pod")[0]["status"]["nominatedNodeName"]).to_string();
    world.stall_scheduler(true);
    world.run_until(minutes(1), |world| !nominated(world).is_empty()).unwrap();
    let node = nominated(&world);
    world.kill_controller();
    world.delete("Machine", &node);
    world.run_for(seconds(5)).unwrap();
    world.start_controller();
    world.run_until(minutes(2), |world| world.get("Node", &node).is_none()).unwrap();
    assert_eq!(nominated(&world), node);
    world.stall_scheduler(false);
    world.settle().unwrap();
    assert_eq!([world.ready_pods("web"), world.ready_pods("other")], [1, 1]);
}

#[test]
fn a_cluster_that_is_deleted_during_a_move_leaves_no_claim() {
    let mut world = running(json!({}), [App::apart("web", 2)]);
    relabel(&mut world, "default");
    await_move(&mut world);
    world.delete_cluster();
    world.run_until(minutes(5), |world| world.list("NodeClaim").is_empty()).unwrap();
    assert_eq!((world.vms().len(), world.list("Node").len()), (0, 1));
}

#[test]
fn a_static_node_whose_move_is_called_off_is_not_taken_for_surplus() {
    for scales_down in [false, true] {
        let mut world = running(json!({"replicas": 2}), [App::apart("web", 2)]);
        let pods = world.pods("web");
        relabel(&mut world, "default");
        await_move(&mut world);
        world.change_app("web", |app| app.annotation = Some(DO_NOT_DISRUPT));
        world.run_until(seconds(10), |world| !world.writes(&["is called off"]).is_empty()).unwrap();
        if scales_down {
            world.patch("NodePool", "default", &json!({"spec": {"replicas": 1}}));
        }
        world.run_for(minutes(60)).unwrap();
        assert_eq!(world.pods("web"), pods);
        world.change_app("web", |app| (app.annotation, app.replicas) = (None, 1));
        world.settle().unwrap();
    }
}

#[test]
fn a_static_pool_that_has_not_seen_its_own_deletion_deletes_no_second_node() {
    let mut world = empty(|cloud| cloud.boot_time = minutes(2)..minutes(6));
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 2}}));
    world.run_until(minutes(1), |world| world.list("Machine").len() == 2).unwrap();
    world.run_for(seconds(30)).unwrap();
    let machines = world.list("Machine");
    world.delay_watch("NodeClaim", seconds(20));
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 1}}));
    world.run_until(seconds(10), |world| deleting_claims(world) == 1).unwrap();
    // The VM of the deleted claim comes first, which makes the other claim the cheaper one to lose.
    let claims = world.list("NodeClaim");
    let deleted = claims.iter().find(|it| it["metadata"]["deletionTimestamp"].is_string()).unwrap();
    let is_its = |it: &&std::rc::Rc<Value>| {
        it["metadata"]["labels"][keys::NODE_CLAIM] == deleted["metadata"]["name"]
    };
    let machine = objects::name(machines.iter().find(is_its).unwrap());
    world.patch("Machine", machine, &json!({"spec": {"providerID": "azure:///first"}}));
    world.patch("NodePool", "default", &json!({"metadata": {"labels": {"touched": "yes"}}}));
    world.run_for(minutes(10)).unwrap();
    assert_eq!((world.tally("VMs"), world.vms().len()), (2, 1));
}

#[test]
fn a_static_node_whose_move_needs_more_room_is_not_taken_for_surplus() {
    let mut world = running(json!({"replicas": 2}), [App::apart("web", 2)]);
    world.create(pool("elastic"));
    relabel(&mut world, "default");
    await_move(&mut world);
    // The newcomer takes the replacement as soon as it opens.
    world.patch("NodePool", "elastic", &json!({"spec": {"limits": {"nodes": "0"}}}));
    world.change_app("web", |app| app.replicas = 3);
    world.run_until(minutes(1), |world| world.ready_pods("web") == 3).unwrap();
    world.patch("NodePool", "elastic", &json!({"spec": {"limits": null}}));
    world.settle().unwrap();
    assert_said(&world, &["as room was taken meanwhile"]);
    assert_eq!(world.writes(&["Retiring the node"]), [""; 0]);
}

#[test]
fn a_move_that_was_undone_is_not_repeated_while_nothing_changes() {
    // Admission makes each successor larger than the pod that it follows, which no move can know.
    let app = App {
        demand: [6000, 1000],
        shrinks_to: Some(200),
        annotation: Some(("vpaUpdates", "")),
        ..App::new("jvm", 1)
    };
    let mut world = running(json!({}), [app]);
    world.run_for(minutes(24 * 60)).unwrap();
    assert_said(&world, &["was undone by new nodes"]);
    assert_eq!((world.tally("evictions"), world.ready_pods("jvm")), (1, 1));
}

#[test]
fn a_stand_in_that_is_renewed_in_its_turn_leaves_no_surplus() {
    let mut world = running(json!({"replicas": 1}), [App::new("web", 1)]);
    relabel(&mut world, "default");
    await_move(&mut world);
    world.change_app("web", |app| app.annotation = Some(DO_NOT_DISRUPT));
    world.run_for(minutes(10)).unwrap();
    relabel(&mut world, "default");
    world.run_for(minutes(30)).unwrap();
    assert_eq!(
        (world.tally("VMs"), world.vms().len(), world.tally("removed: ScaledDown")),
        (3, 2, 0)
    );
}

#[test]
fn a_claim_that_is_restored_from_a_drain_brings_neither_its_deadline_nor_its_closed_node() {
    let mut world = running(
        grace_period("10m"),
        [App { annotation: Some(DO_NOT_DISRUPT), ..App::new("web", 1) }],
    );
    let pods = world.pods("web");
    let node = node_of(&world, "web");
    for restore in [Restore::Anew { keeps_owners: false }, Restore::WithoutClaims] {
        delete_claim_of(&mut world, &node);
        world.run_for(minutes(2)).unwrap();
        assert_eq!((deleting_claims(&world), &world.pods("web")), (1, &pods));
        world.restore(restore);
        world.run_for(minutes(20)).unwrap();
    }
    let claim = world.get("NodeClaim", &world.claim_of(&node).unwrap()).unwrap();
    assert!(
        claim["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"]
            .is_null()
    );
    assert_eq!((deleting_claims(&world), world.pods("web")), (0, pods));
}

#[test]
fn a_machine_that_lands_after_its_claim_is_gone_gets_no_vm() {
    let mut world = World::scripted();
    delay_request(&mut world, "create Machine", 20, true);
    world.create(pool_with("default", json!({"replicas": 1})));
    world.run_until(minutes(1), World::has_delayed_request).unwrap();
    let claim = text(&world.list("NodeClaim")[0]["metadata"]["name"]).to_string();
    world.erase("NodeClaim", &claim);
    world.run_until(minutes(1), |world| world.list("Machine").len() == 2).unwrap();
    world.settle().unwrap();
    assert_eq!((world.tally("VMs"), world.list("Machine").len()), (1, 1));
}

#[test]
fn a_claim_that_was_never_created_does_not_hold_up_the_deletion_of_the_crds() {
    let mut world = running(json!({}), [App::apart("web", 1)]);
    world.change_app("web", |app| app.replicas = 2);
    delay_request(&mut world, "create NodeClaim", 1, false);
    world.run_until(minutes(1), World::has_delayed_request).unwrap();
    world.delete_crds_for(&["ClusterAPINodeClass", "NodeClaim", "NodePool"], minutes(60));
    world.run_for(minutes(5)).unwrap();
    assert_eq!(world.list("CustomResourceDefinition").len(), 0);
    assert_eq!(world.ready_pods("web"), 1);
}

#[test]
fn a_claim_that_is_deleted_before_it_says_initialized_counts_against_the_budget() {
    let guarded = App { max_unavailable: Some(0), ..App::apart("db", 1) };
    let mut world = running(budget("1"), [App { demand: [1500, 1000], ..guarded }]);
    let node = node_of(&world, "db");
    let claim = world.claim_of(&node).unwrap();
    world.kill_controller();
    let mut conditions =
        items(&world.get("NodeClaim", &claim).unwrap()["status"]["conditions"]).to_vec();
    conditions.retain(|condition| condition["type"] != "Initialized");
    world.patch("NodeClaim", &claim, &json!({"status": {"conditions": conditions}}));
    delete_claim_of(&mut world, &node);
    world.start_controller();
    world.run_for(minutes(1)).unwrap();
    assert_eq!(condition(&world, "NodeClaim", &claim, "Initialized")["status"], "True");
}

#[test]
fn a_pool_that_is_deleted_during_a_move_of_the_cluster_takes_no_late_watch_for_lost_vms() {
    let mut world = running(budget("1"), [App::apart("web", 3)]);
    world.delay_watch("AzureMachine", seconds(40));
    world.move_cluster();
    world.run_for(seconds(1)).unwrap();
    world.rename_pool("default", "new", Propagation::Foreground, Duration::ZERO);
    world.settle().unwrap();
    assert_eq!((world.ready_pods("web"), world.tally("evictions")), (3, 3));
}

#[test]
fn a_static_pool_waits_for_the_machines_that_moved_with_its_cluster() {
    let mut world = running(json!({"replicas": 2}), []);
    world.move_cluster();
    world.run_until(minutes(5), |world| world.get("Cluster", "demo").is_none()).unwrap();
    world.delay_watch("Machine", seconds(40));
    world.restore(Restore::WithoutNodes { register_after: minutes(10) });
    world.settle().unwrap();
    assert_eq!(world.tally("VMs"), 2);
}

#[test]
fn a_pod_that_tolerates_our_taint_does_not_land_on_a_node_that_is_drained() {
    let mut world = running(json!({}), [App::new("web", 1)]);
    let node = node_of(&world, "web");
    delay_request(&mut world, "delete Machine", 10, false);
    delete_claim_of(&mut world, &node);
    world.run_until(minutes(2), World::has_delayed_request).unwrap();
    world.deploy(App {
        toleration: Toleration::OurTaint,
        placement: Placement::Apart,
        ..App::new("late", 2)
    });
    world.run_for(seconds(5)).unwrap();
    assert!(world.pods("late").iter().all(|(_, own)| *own != node));
    world.settle().unwrap();
}

#[test]
fn a_node_that_is_tainted_already_does_not_wait_for_its_own_place_in_the_budget() {
    let mut world = running(budget("1"), [App::apart("web", 2)]);
    let node = node_of(&world, "web");
    world.kill_controller();
    delete_claim_of(&mut world, &node);
    let taint = json!({"key": "karpenter.sh/disrupted", "effect": "NoSchedule"});
    world.patch("Node", &node, &json!({"spec": {"taints": [taint]}}));
    world.rename_pool("default", "new", Propagation::Foreground, Duration::ZERO);
    world.start_controller();
    world.settle().unwrap();
    assert!(world.get("NodePool", "default").is_none());
    assert_eq!(world.ready_pods("web"), 2);
}

#[test]
fn a_move_that_the_deletion_of_our_crds_overtakes_drains_nothing() {
    let mut world = running(json!({}), [App::new("web", 1)]);
    let node = node_of(&world, "web");
    delay_request(&mut world, "list the pods of Node", 1, false);
    relabel(&mut world, "default");
    world.run_until(minutes(5), World::has_delayed_request).unwrap();
    world.delay_watch("NodeClaim", seconds(5));
    world.delete_crds_for(&["NodeClaim"], minutes(5));
    world.run_for(minutes(2)).unwrap();
    assert_said(&world, &["delete NodeClaim"]);
    assert_eq!((node_of(&world, "web"), world.tally("evictions")), (node, 0));
}

#[test]
fn a_static_pool_that_grew_during_a_move_of_the_cluster_grows_before_it_is_renewed() {
    let mut world = running(json!({"replicas": 2}), []);
    world.set_boot_time(seconds(10));
    world.move_cluster();
    world.patch("NodePool", "default", &json!({"spec": {"replicas": 3}}));
    relabel(&mut world, "default");
    world.run_until(minutes(5), |world| deleting_claims(world) > 0).unwrap();
    assert_eq!(world.vms().len(), 4);
    world.settle().unwrap();
}

#[test]
fn a_late_watch_of_jobs_does_not_let_two_drains_use_the_same_retry() {
    let job = App { owner: Owner::Job { backoff_limit: 1 }, ..App::apart("train", 2) };
    let mut world = running(merged(budget("100%"), grace_period("1h")), [job]);
    relabel(&mut world, "default");
    world.run_until(minutes(5), |world| deleting_claims(world) == 2).unwrap();
    world.delay_watch("Job", seconds(40));
    world.run_for(minutes(10)).unwrap();
    assert_eq!(world.tally("evictions"), 1);
}

#[test]
fn a_controller_that_starts_during_a_move_of_the_cluster_waits_for_its_machines() {
    let mut world = running(json!({"replicas": 2}), []);
    world.kill_controller();
    world.pause(true);
    world.start_controller();
    world.run_for(seconds(30)).unwrap();
    world.move_cluster();
    world.run_until(minutes(5), |world| world.get("Cluster", "demo").is_none()).unwrap();
    world.delay_watch("Machine", seconds(40));
    world.restore(Restore::WithoutNodes { register_after: minutes(10) });
    world.settle().unwrap();
    assert_eq!(world.tally("VMs"), 2);
}

#[test]
fn a_launch_undoes_a_move_only_if_it_uses_up_what_the_whole_move_saved() {
    let of_team = |team: &str, name: &str, cpu| App {
        team: Some(team.into()),
        demand: [cpu, 1000],
        ..App::new(name, 1)
    };
    let team_pool = |team: &str, size: &str| {
        let size =
            json!({"key": "node.kubernetes.io/instance-type", "operator": "In", "values": [size]});
        let on_demand =
            json!({"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]});
        let spec = json!({"requirements": [size, on_demand]});
        let template = json!({"metadata": {"labels": {TEAM: team}}, "spec": spec});
        merged(budget("100%"), json!({"template": template}))
    };
    for (shrinking, is_undone) in [(&["a"][..], true), (&["a", "b"], false)] {
        let mut world = World::scripted();
        // Each team has two nodes, which become one when its second app is deleted.
        for (team, size, cpu) in [("a", "size-2-4", 700), ("b", "size-8-16", 3000)] {
            world.create(pool_with(team, team_pool(team, size)));
            for app in ["first", "second", "third"] {
                world.deploy(of_team(team, &format!("{team}-{app}"), cpu));
                world.run_for(minutes(10)).unwrap();
            }
        }
        assert_eq!(world.vms().len(), 4);
        for team in shrinking {
            world.change_app(&format!("{team}-second"), |app| app.replicas = 0);
        }
        world.run_until(minutes(5), |world| world.vms().len() == 4 - shrinking.len()).unwrap();
        world.deploy(of_team("a", "filler", 1500));
        world.run_for(minutes(5)).unwrap();
        assert_eq!(!world.writes(&["was undone"]).is_empty(), is_undone, "{shrinking:?}");
    }
}
