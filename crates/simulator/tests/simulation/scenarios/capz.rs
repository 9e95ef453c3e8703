//! Launches at CAPZ's real pace, with the failures that `tools/capz-rig` shows of the real
//! controller.

use super::*;

fn slow(set_up: impl FnOnce(&mut CloudSettings)) -> World {
    let mut world = empty(set_up);
    world.set_boot_time(minutes(3));
    world
}

fn add_to_template(world: &mut World, spec: Value) {
    let name = text(&world.list("AzureMachineTemplate")[0]["metadata"]["name"]).to_string();
    world.patch("AzureMachineTemplate", &name, &json!({"spec": {"template": {"spec": spec}}}));
}

/// The size that a small pod gets when nothing goes wrong.
fn cheapest_size() -> String {
    let world = running(json!({}), [App::new("web", 1)]);
    text(&world.list("AzureMachine")[0]["spec"]["vmSize"]).into()
}

#[test]
fn forty_vms_boot_at_once() {
    let mut world = slow(|_| {});
    world.deploy(App::apart("web", 40));
    world.run_until(minutes(1), |world| world.vms().len() == 40).unwrap();
    world.run_until(minutes(4), |world| world.ready_pods("web") == 40).unwrap();
}

#[test]
fn a_full_subnet_costs_no_launch_that_got_an_address() {
    let mut world = slow(|cloud| cloud.shortfalls.push(Shortfall::Subnet(4)));
    world.deploy(App::apart("web", 9));
    world.run_for(minutes(4)).unwrap();
    assert_eq!((world.ready_pods("web"), world.tally("VMs")), (4, 4));
    assert_said(&world, &["FailedScheduling", "SubnetIsFull"]);
}

#[test]
fn a_size_that_the_subscription_lacks_is_tried_once_a_day() {
    let size = cheapest_size();
    let mut world = slow(|cloud| cloud.shortfalls.push(Shortfall::Unlisted(size.clone())));
    world.deploy(App::apart("web", 1));
    world.run_for(minutes(20 * 60)).unwrap();
    assert_eq!(world.ready_pods("web"), 1);
    assert_eq!(world.writes(&["InsufficientCapacityError", "not found in location"]).len(), 1);
}

#[test]
fn a_failed_allocation_is_found_behind_an_extensions_error_and_behind_a_failed_poll() {
    let size = cheapest_size();
    for has_extension in [true, false] {
        let mut world = slow(|cloud| {
            cloud.shortfalls.push(Shortfall::KeptVm(size.clone()));
            cloud.polls_fail = !has_extension;
        });
        add_to_template(&mut world, json!({"disableVMBootstrapExtension": !has_extension}));
        world.deploy(App::apart("web", 1));
        world.run_until(minutes(9), |world| world.ready_pods("web") == 1).unwrap();
        assert_said(&world, &["InsufficientCapacityError", "AllocationFailed"]);
    }
}

#[test]
fn a_failed_bootstrap_extension_is_named_and_is_no_shortage() {
    let mut world = slow(|cloud| cloud.nodes_join = false);
    add_to_template(&mut world, json!({"disableVMBootstrapExtension": false}));
    world.deploy(App::apart("web", 1));
    world.run_for(minutes(5)).unwrap();
    assert_said(&world, &["StartTimedOut", "CAPZ.Linux.Bootstrapping"]);
    assert!(learned(&world)["shortages"].is_null());
}

#[test]
fn a_users_failed_extension_is_named_and_costs_no_vm_before_the_timeout() {
    let mut world = slow(|cloud| cloud.extensions_fail = true);
    add_to_template(&mut world, json!({"vmExtensions": [{"name": "monitor"}]}));
    world.deploy(App::apart("web", 1));
    world.run_for(minutes(15)).unwrap();
    assert_eq!((world.tally("VMs"), world.vms().len()), (1, 1));
    assert_said(&world, &["FailedScheduling", "monitor"]);
    assert!(learned(&world)["shortages"].is_null());
}
