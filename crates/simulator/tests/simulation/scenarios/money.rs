//! Commitments, ceilings, the risks of spot, and the history of launches and removals.

use karpenter_capi_core::model::keys;

use super::*;

fn sizes(world: &World) -> Vec<String> {
    let claims = world.list("NodeClaim");
    claims.iter().map(|it| text(&it["metadata"]["labels"][keys::INSTANCE_TYPE]).into()).collect()
}

fn price(world: &World) -> f64 {
    let claims = world.list("NodeClaim");
    let prices = claims.iter().map(|it| text(&it["metadata"]["annotations"][keys::PRICE]));
    prices.map(|price| price.parse::<f64>().unwrap()).sum()
}

/// Three pods with a node each, of Azure's sizes and at its prices.
fn on_azure(pool: Value) -> World {
    let mut world = empty(|_| {});
    world.patch("InstanceCatalog", "own", &json!({"spec": {"instanceTypes": null}}));
    world.patch("NodePool", "default", &json!({"spec": pool}));
    world.run_for(seconds(10)).unwrap();
    world.deploy(App::apart("web", 3));
    world.run_for(minutes(5)).unwrap();
    world
}

fn history(world: &World) -> Vec<Value> {
    items(&world.get("ClusterAPINodeClass", "default").unwrap()["status"]["history"]).to_vec()
}

#[test]
fn pods_move_onto_a_reservation_and_off_it_when_it_expires() {
    let mut world = on_azure(json!({}));
    let cheapest = sizes(&world);
    let expires = wall_at(world.now() + minutes(26 * 60)).to_string();
    let reserved = "Standard_E4s_v5";
    let entry =
        json!({"instanceType": reserved, "quantity": 2, "flexible": false, "expires": expires});
    world.patch("InstanceCatalog", "own", &json!({"spec": {"reservations": [entry]}}));

    world.run_for(minutes(110)).unwrap();
    assert_eq!(sizes(&world).iter().filter(|size| *size == reserved).count(), 2);
    assert_eq!((world.tally("VMs"), world.tally("removed: Drifted")), (5, 0));
    assert!(world.writes(&["CommitmentExpiring"]).is_empty());
    world.run_for(minutes(20)).unwrap();
    assert_said(&world, &["CommitmentExpiring", "2 of Standard_E4s_v5", "USD more per hour"]);

    world.run_for(minutes(23 * 60)).unwrap();
    assert_eq!(world.tally("VMs"), 5);
    world.run_for(minutes(120)).unwrap();
    assert_eq!(sizes(&world), cheapest);
}

#[test]
fn the_ceilings_of_a_pool_and_of_the_cluster_hold_until_they_are_raised() {
    for (kind, name, whose) in
        [("NodePool", "default", "its"), ("Cluster", "demo", "the Cluster's")]
    {
        let ceiling = |price| json!({"metadata": {"annotations": {keys::MAX_PRICE: price}}});
        let mut world = empty(|_| {});
        world.patch(kind, name, &ceiling("0.5"));
        world.deploy(App::apart("web", 3));
        for replicas in [3, 12] {
            world.change_app("web", |app| app.replicas = replicas);
            world.run_for(minutes(5)).unwrap();
        }
        let each = price(&world) / world.vms().len() as f64;
        assert!(price(&world) <= 0.5 && price(&world) + each > 0.5, "{}", price(&world));
        assert_said(&world, &[&format!("would exceed {whose} ceiling of 0.5 USD per hour")]);
        world.patch(kind, name, &ceiling("50"));
        world.run_until(minutes(3), |world| world.ready_pods("web") == 12).unwrap();
    }
}

/// For a day, the cloud takes back all VMs of the cheapest size every hour. Returns how many pods were
/// interrupted, and the mean price.
fn day_of_interruptions(world: &mut World, size: &str, forgets: bool) -> (usize, f64) {
    let (mut interrupted, mut bill) = (0, 0.0);
    for _ in 0..24 {
        for vm in world.vms() {
            let node = world.get("Node", &vm).unwrap();
            if node["metadata"]["labels"][keys::INSTANCE_TYPE] == size {
                world.set_vm_state(&vm, VmState::Gone(LossSignal::ProviderReports));
                interrupted += 1;
            }
        }
        if forgets {
            // Without the record, the planner does as it would without learning.
            world.change_app("web", |app| app.replicas = 0);
            world.run_for(minutes(5)).unwrap();
            let annotations = json!({keys::FORGET_BEFORE: wall_at(world.now()).to_string()});
            let patch = json!({"metadata": {"annotations": annotations}});
            world.patch("ClusterAPINodeClass", "default", &patch);
            world.run_for(seconds(5)).unwrap();
            world.change_app("web", |app| app.replicas = 3);
        }
        world.run_for(minutes(60)).unwrap();
        bill += price(world);
    }
    (interrupted, bill / 24.0)
}

#[test]
fn a_spot_size_that_keeps_being_taken_back_is_avoided_and_recovers() {
    let start = || on_azure(spot());
    let mut world = start();
    let cheapest = sizes(&world).remove(0);
    let (blind, blind_price) = day_of_interruptions(&mut start(), &cheapest, true);
    let (interrupted, price) = day_of_interruptions(&mut world, &cheapest, false);
    println!(
        "{interrupted} pods at {price:.4} per hour, and without learning {blind} at {blind_price:.4}"
    );
    assert!(interrupted * 5 <= blind && price < blind_price * 1.15);

    world.change_app("web", |app| app.replicas = 0);
    world.run_for(minutes(3 * 24 * 60)).unwrap();
    world.change_app("web", |app| app.replicas = 1);
    world.run_for(minutes(3)).unwrap();
    assert_eq!(sizes(&world), [cheapest]);
}

#[test]
fn the_history_outlasts_its_nodes_and_a_restart_and_rests_with_the_cluster() {
    let mut world = running(json!({}), [App::apart("web", 3)]);
    let launched = price(&world);
    world.kill_controller();
    world.start_controller();
    world.run_for(minutes(1)).unwrap();
    relabel(&mut world, "default");
    world.run_for(minutes(30)).unwrap();
    world.change_app("web", |app| app.replicas = 0);
    world.settle().unwrap();

    let history = history(&world);
    let nodes = |action: &str, cause: &str| -> u64 {
        let own = history.iter().filter(|it| it["action"] == action && it["cause"] == cause);
        own.map(|it| it["nodes"].as_u64().unwrap()).sum()
    };
    let causes = [
        ("Launched", "provisioned"),
        ("Launched", "drifted"),
        ("Removed", "drifted"),
        ("Removed", "empty"),
    ];
    assert_eq!(causes.map(|(action, cause)| nodes(action, cause)), [3; 4], "{history:#?}");
    assert!((text(&history[0]["pricePerHour"]).parse::<f64>().unwrap() - launched).abs() < 1e-9);
    for entry in history.iter().filter(|it| it["cause"] != "empty") {
        assert_eq!(entry["workloads"], json!(["default/web"]), "{entry}");
    }
}

#[test]
fn a_mistyped_commitment_stops_no_launch() {
    let mut world = on_azure(json!({}));
    let entry = json!({"instanceType": "Standard_E8s_V5", "quantity": 1});
    world.patch("InstanceCatalog", "own", &json!({"spec": {"reservations": [entry]}}));
    world.deploy(App::apart("more", 5));
    world.run_for(minutes(5)).unwrap();
    assert_eq!(world.ready_pods("more"), 5);
    assert_eq!(condition(&world, "InstanceCatalog", "own", "Ready")["reason"], "CommitmentInvalid");
}
