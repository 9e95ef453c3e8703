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
        world.deploy(App { is_turned_down: true, ..large("odd") });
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

        world.deploy(large("web"));
        world.run_until(minutes(2), |world| world.ready_pods("web") == 1).unwrap();
        // After that, one node follows each back-off, and those grow to six hours.
        world.run_for(minutes(24 * 60)).unwrap();
        assert!(world.tally("VMs") <= 4 + 8, "{}", world.tally("VMs"));

        world.change_app("odd", |app| app.is_turned_down = false);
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
