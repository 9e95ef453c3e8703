//! Nodes that differ from what was planned, and pods that do not run on the nodes made for them.

use super::*;

/// It fills a node of two CPUs.
fn large(name: &str) -> App {
    let app = App::apart(name, 1);
    App { demand: [1800, app.demand[1]], ..app }
}

#[test]
fn a_static_pod_is_learned_from_one_node_and_remembered_after_a_restart() {
    let mut world = empty(|cloud| cloud.quirks.static_pod_cpu = Some(1000));
    world.deploy(large("web"));
    world.run_for(minutes(10)).unwrap();
    assert_eq!((world.ready_pods("web"), world.tally("VMs"), world.vms().len()), (1, 2, 1));

    world.change_app("web", |app| app.replicas = 0);
    world.run_until(minutes(10), |world| world.vms().is_empty()).unwrap();
    world.restart_controller();
    world.change_app("web", |app| app.replicas = 1);
    world.settle().unwrap();
    assert_eq!((world.ready_pods("web"), world.tally("VMs")), (1, 3));
}

#[test]
fn an_agents_taint_is_learned_and_named_and_pods_that_tolerate_it_run() {
    let mut world = empty(|cloud| cloud.quirks.taint = Some("example.com/agent"));
    world.deploy(large("web"));
    world.run_for(minutes(14)).unwrap();
    assert!(world.tally("VMs") <= 3 && world.vms().is_empty(), "{}", world.tally("VMs"));
    assert_said(&world, &["FailedScheduling", "example.com/agent"]);

    world.deploy(App { toleration: Toleration::Everything, ..large("tolerant") });
    world.run_until(minutes(2), |world| world.ready_pods("tolerant") == 1).unwrap();
}

#[test]
fn a_pod_that_no_node_takes_gets_three_launches_and_holds_nobody_up() {
    for restarts in [false, true] {
        let mut world = empty(|_| {});
        world.deploy(App { veto: Some(Veto::Filter), ..large("odd") });
        for _ in 0..8 {
            world.run_for(minutes(2)).unwrap();
            if restarts {
                world.restart_controller();
            }
        }
        let has_backed_off = |world: &World| learned(world)["stuckPods"][0]["misses"] == 3;
        world.run_until(minutes(10), has_backed_off).unwrap();
        world.run_until(minutes(5), |world| world.vms().is_empty()).unwrap();
        assert_eq!(world.tally("VMs"), 3);
        assert_said(&world, &["FailedScheduling", "kube-scheduler said: no node is available"]);

        let other =
            json!({"template": {"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}});
        world.create(pool_with("unrelated", other));
        world.run_for(seconds(30)).unwrap();
        assert_eq!(world.tally("VMs"), 3);

        world.deploy(large("web"));
        world.run_until(minutes(2), |world| world.ready_pods("web") == 1).unwrap();
        // After that, one node follows each back-off, and those grow to six hours.
        world.run_for(minutes(24 * 60)).unwrap();
        assert!(world.tally("VMs") <= 4 + 8, "{}", world.tally("VMs"));

        world.change_app("odd", |app| app.veto = None);
        world.run_until(minutes(6 * 60 + 5), |world| world.ready_pods("odd") == 1).unwrap();
        world.settle().unwrap();
        assert!(learned(&world)["stuckPods"].is_null());
    }
}

#[test]
fn a_node_that_never_initializes_times_out_however_often_the_controller_restarts() {
    let mut world = empty(|cloud| cloud.quirks.is_never_ready = true);
    world.deploy(large("web"));
    world.run_for(minutes(1)).unwrap();
    let first = world.vms();
    for _ in 0..6 {
        world.restart_controller();
        world.run_for(minutes(3)).unwrap();
    }
    assert_eq!(survivors(&world, &first), 1);
    world.run_for(minutes(3)).unwrap();
    assert_eq!(survivors(&world, &first), 0);
    assert_said(&world, &["StartTimedOut", "not Ready"]);

    world.run_for(minutes(50)).unwrap();
    assert_eq!((world.tally("VMs"), world.vms().len()), (3, 0));
}

#[test]
fn a_node_that_never_initializes_goes_soon_after_its_pods() {
    let mut world = empty(|cloud| cloud.quirks.is_never_ready = true);
    world.deploy(large("web"));
    world.run_for(minutes(3)).unwrap();
    assert_eq!(world.vms().len(), 1);
    world.change_app("web", |app| app.replicas = 0);
    world.run_until(minutes(6), |world| world.vms().is_empty()).unwrap();
    world.settle().unwrap();
}

#[test]
fn a_pod_that_cannot_be_bound_loses_its_node_and_gets_the_schedulers_words() {
    let mut world = empty(|_| {});
    world.deploy(App { veto: Some(Veto::Bind), ..large("odd") });
    world.run_for(minutes(12)).unwrap();
    assert_eq!((world.tally("VMs"), world.vms().len()), (1, 0));
    assert_said(&world, &["FailedScheduling", "could not be bound. kube-scheduler said: denied"]);
}

#[test]
fn pods_that_each_kubelet_rejects_get_three_launches_between_them() {
    let mut world = empty(|_| {});
    world.deploy(large("web"));
    for _ in 0..120 {
        world.run_for(seconds(5)).unwrap();
        for (pod, _) in world.pods("web") {
            world.reject_pod(&pod);
        }
    }
    assert_eq!((world.tally("VMs"), world.vms().len()), (3, 0));
    assert_said(&world, &["FailedScheduling", "failed its predecessor with Evicted"]);
}

#[test]
fn a_startup_taint_that_stays_stops_no_other_pool() {
    let mut world = World::scripted();
    let taints = [json!({"key": "example.com/starting", "effect": "NoSchedule"})];
    let template = json!({"metadata": {"labels": {TEAM: "a"}}, "spec": {"startupTaints": taints}});
    world.create(pool_with("stuck", json!({"template": template})));
    world.deploy(App { team: Some("a".into()), ..App::apart("web", 4) });
    world.run_for(minutes(22)).unwrap();
    assert_said(&world, &["StartTimedOut", "example.com/starting"]);
    assert!(learned(&world)["failingBlueprints"].is_null());
}

#[test]
fn one_odd_node_makes_no_other_dear() {
    let mut world = empty(|cloud| cloud.quirks.static_pod_cpu = Some(7000));
    let large_app = App { demand: [7000, large("").demand[1]], ..large("big") };
    world.deploy(large_app);
    world.run_until(minutes(1), |world| !world.list("Node")[1..].is_empty()).unwrap();
    world.cloud().quirks.static_pod_cpu = None;
    world.run_until(minutes(2), |world| world.ready_pods("big") == 1).unwrap();
}

#[test]
fn a_new_node_that_is_cut_off_is_left_to_its_timeout() {
    let mut world = empty(|cloud| cloud.quirks.is_never_ready = true);
    world.deploy(large("web"));
    world.run_for(minutes(1)).unwrap();
    world.set_vm_state(&world.vms()[0], VmState::CutOff);
    world.change_app("web", |app| app.replicas = 0);
    world.run_for(minutes(15)).unwrap();
    assert_eq!(world.vms().len(), 1);
    world.run_until(minutes(6), |world| world.vms().is_empty()).unwrap();
}

#[test]
fn a_node_whose_third_replacement_is_lost_waits_a_quarter_of_an_hour_for_the_next() {
    let mut world = running(json!({}), [large("web")]);
    let pods = world.pods("web");
    let old = world.claim_of(&node_of(&world, "web")).unwrap();
    let replacement = |world: &World| {
        let claims = world.list("NodeClaim");
        let live = claims.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null());
        live.map(|it| text(&it["metadata"]["name"]).to_string()).find(|name| *name != old)
    };
    world.set_boot_time(minutes(2));
    relabel(&mut world, "default");
    for _ in 0..3 {
        world.run_until(minutes(2), |world| replacement(world).is_some()).unwrap();
        world.run_for(seconds(30)).unwrap();
        world.delete("NodeClaim", &replacement(&world).unwrap());
    }
    let launched = world.tally("VMs");
    world.run_for(minutes(14)).unwrap();
    assert_eq!((replacement(&world), world.tally("VMs")), (None, launched));
    assert_eq!(world.pods("web"), pods);

    world.run_until(minutes(3), |world| replacement(world).is_some()).unwrap();
    world.settle().unwrap();
    assert!(world.get("NodeClaim", &old).is_none() && world.ready_pods("web") == 1);
}
