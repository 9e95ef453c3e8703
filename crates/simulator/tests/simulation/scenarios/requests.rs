//! ProvisioningRequests under limits, stock-outs, quota errors and crashes.

use karpenter_capi_core::model::keys;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const SIZES: [&str; 2] = ["Standard_D2s_v5", "Standard_D2as_v5"];
const VALID_MINUTES: u64 = 20;

/// Each of the request's pods needs a node of its own.
fn ask(world: &mut World, name: &str, count: usize, same_zone: bool) {
    let metadata = json!({"namespace": "default", "name": name});
    let container = json!({"name": "c", "resources": {"requests": {"cpu": "1500m"}}});
    let template = json!({"spec": {"containers": [container]}});
    world.create(json!({"kind": "PodTemplate", "metadata": metadata, "template": template}));
    let spec = json!({
        "provisioningClassName": "best-effort-atomic-scale-up.autoscaling.x-k8s.io",
        "parameters": {"ValidUntilSeconds": (VALID_MINUTES * 60).to_string(), "sameZone": same_zone.to_string()},
        "podSets": [{"podTemplateRef": {"name": name}, "count": count}],
    });
    world.create(json!({"kind": "ProvisioningRequest", "metadata": metadata, "spec": spec}));
}

fn troubled_world(random: &mut ChaCha8Rng) -> World {
    let mut world = empty(|cloud| {
        cloud.boot_time = seconds(30)..minutes(3);
        for (size, family) in SIZES.into_iter().zip(["standardDSv5Family", "standardDASv5Family"]) {
            let limit = random.random_range(0..20);
            cloud.shortfalls.push(Shortfall::FamilyQuota { family: family.into(), limit });
            for zone in ["1", "2", "3"].into_iter().filter(|_| random.random_bool(0.3)) {
                cloud
                    .shortfalls
                    .push(Shortfall::Allocation { size: size.into(), zone: Some(zone.into()) });
            }
        }
    });
    world.patch("InstanceCatalog", "own", &json!({"spec": {"instanceTypes": null}}));
    let requirements = json!([
        {"key": keys::INSTANCE_TYPE, "operator": "In", "values": SIZES},
        {"key": keys::CAPACITY_TYPE, "operator": "In", "values": ["on-demand"]},
    ]);
    let spec = json!({"limits": {"cpu": random.random_range(6..40)}, "template": {"spec": {"requirements": requirements}}});
    world.patch("NodePool", "default", &json!({"spec": merged(spec, never_consolidated())}));
    world
}

#[test]
fn a_request_is_provisioned_whole_or_its_nodes_are_given_back() {
    let seeds = std::env::var("REQUEST_STORMS").map_or(30, |count| count.parse().unwrap());
    let (mut provisioned, mut failed) = (0, 0);
    // In 55, one booking is promised a size and the other a zone, and a node suits both.
    for seed in (0..seeds).chain([55]) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut world = troubled_world(&mut random);
        let requests =
            ["a", "b"].map(|name| (name, random.random_range(2..8), random.random_bool(0.5)));
        for (name, count, same_zone) in requests {
            ask(&mut world, name, count, same_zone);
        }
        let is = |world: &World, name, type_| {
            condition(world, "ProvisioningRequest", name, type_)["status"] == "True"
        };
        // The requests wait, and are booked for ten minutes. The last nodes then need time to go.
        for _ in 0..(VALID_MINUTES + 10 + 20) * 3 {
            world.run_for(seconds(20)).unwrap_or_else(|why| panic!("seed {seed}: {why}"));
            if random.random_bool(0.03) {
                world.restart_controller();
            }
            let booked = requests.iter().filter(|(name, ..)| {
                is(&world, name, "Provisioned") && !is(&world, name, "BookingExpired")
            });
            let mut nodes = world.list("Node");
            nodes.retain(|it| {
                it["metadata"]["labels"][keys::INITIALIZED] == "true"
                    && it["metadata"]["deletionTimestamp"].is_null()
            });
            assert!(nodes.len() >= booked.clone().map(|it| it.1).sum(), "seed {seed}");
            for (name, count, _) in booked.filter(|(.., same_zone)| *same_zone) {
                let request = world.get("ProvisioningRequest", name).unwrap();
                let zone = &request["status"]["provisioningClassDetails"]["zone"];
                let in_zone =
                    nodes.iter().filter(|it| it["metadata"]["labels"][keys::ZONE] == *zone);
                assert!(in_zone.count() >= *count, "seed {seed}: {request}");
            }
        }
        assert_eq!(world.vms(), [""; 0], "seed {seed}");
        for (name, ..) in requests {
            assert_ne!(
                is(&world, name, "Failed"),
                is(&world, name, "BookingExpired"),
                "seed {seed}"
            );
            provisioned += u64::from(is(&world, name, "Provisioned"));
            failed += u64::from(is(&world, name, "Failed"));
        }
    }
    assert!(
        provisioned > seeds / 3 && failed > seeds / 3,
        "{provisioned} provisioned, {failed} failed"
    );
}

#[test]
fn booked_room_is_promised_to_no_other_request() {
    let mut world = empty(|_| {});
    let requirements = json!([{"key": keys::INSTANCE_TYPE, "operator": "In", "values": SIZES}]);
    world.patch("InstanceCatalog", "own", &json!({"spec": {"instanceTypes": null}}));
    world.patch(
        "NodePool",
        "default",
        &json!({"spec": {"template": {"spec": {"requirements": requirements}}}}),
    );
    let status = |world: &World, name| {
        condition(world, "ProvisioningRequest", name, "Provisioned")["status"].clone()
    };
    ask(&mut world, "booked", 2, false);
    world.run_for(minutes(9)).unwrap();
    assert_eq!(status(&world, "booked"), "True");

    let spec = json!({
        "provisioningClassName": "check-capacity.autoscaling.x-k8s.io",
        "podSets": [{"podTemplateRef": {"name": "booked"}, "count": 2}],
    });
    let metadata = json!({"namespace": "default", "name": "check"});
    world.create(json!({"kind": "ProvisioningRequest", "metadata": metadata, "spec": spec}));
    ask(&mut world, "next", 1, false);
    world.run_for(seconds(20)).unwrap();
    assert_eq!(status(&world, "check"), "False");
    assert_eq!(world.list("NodeClaim").len(), 3);
}
