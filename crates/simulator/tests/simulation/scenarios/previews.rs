//! On random clusters and changes, the preview of `plan` agrees with what the controller then does.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    api::kind::Kind,
    model::keys,
    state::{
        manifest::{Manifests, Selection, Setting},
        snapshot::Policy,
    },
};
use karpenter_capi_planner::disrupt::{
    preview::{Preview, preview},
    risks::RiskKind,
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::support::scale;

const KINDS: [Kind; 7] = [
    Kind::InstanceCatalog,
    Kind::ClusterAPINodeClass,
    Kind::NodePool,
    Kind::NodeClaim,
    Kind::Node,
    Kind::Pod,
    Kind::PodDisruptionBudget,
];
const TEMPLATES: [&str; 5] = [
    "Cluster",
    "AzureCluster",
    "MachineDeployment",
    "AzureMachineTemplate",
    "KubeadmConfigTemplate",
];

fn preview_of(world: &World) -> Preview {
    let mut objects: Vec<_> =
        TEMPLATES.iter().flat_map(|kind| world.list(kind)).map(|it| Value::clone(&it)).collect();
    for kind in KINDS {
        let with_version =
            |it: &Value| merged(it.clone(), json!({"apiVersion": kind.api_version()}));
        objects.extend(world.list(kind.name()).iter().map(|it| with_version(it)));
    }
    let dump = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    let mut manifests = Manifests::default();
    manifests.read("dump", dump.as_bytes(), Selection::Named).unwrap();
    let index = manifests.load(&Setting::default()).unwrap().index;
    preview(index, &Policy { leaves_slack: true, ..Policy::default() }, wall_at(world.now()))
        .unwrap()
}

fn requiring(key: &str, value: &str) -> Value {
    json!({"template": {"spec": {"requirements": [{"key": key, "operator": "In", "values": [value]}]}}})
}

fn random_app(random: &mut ChaCha8Rng, number: usize) -> App {
    let mut app = App::new(&format!("app{number}"), random.random_range(1..12));
    app.demand[0] = [100, 500, 1500, 3000][random.random_range(0..4)];
    app.placement = [Placement::Anywhere, Placement::Anywhere, Placement::Spread, Placement::Apart]
        [random.random_range(0..4)];
    app.annotation = random.random_bool(0.1).then_some(DO_NOT_DISRUPT);
    app
}

fn change(world: &mut World, random: &mut ChaCha8Rng) {
    let mut edit = |spec| world.patch("NodePool", "default", &json!({"spec": spec}));
    match random.random_range(0..6) {
        0 => {}
        1 => edit(spot()),
        2 => edit(requiring(
            keys::INSTANCE_TYPE,
            ["size-2-8", "size-8-64"][random.random_range(0..2)],
        )),
        3 => relabel(world, "default"),
        4 => world.change_app("app0", |app| app.replicas = 0),
        _ => {
            world.create(pool_with("other", budget("100%")));
            world.delete("NodePool", "default");
        }
    }
    world.run_for(Duration::from_millis(500)).unwrap();
}

fn apps_on_spot(world: &World) -> BTreeSet<String> {
    let is_spot = |pod: &Value| {
        let node = world.get("Node", text(&pod["spec"]["nodeName"])).unwrap_or_default();
        node["metadata"]["labels"][keys::CAPACITY_TYPE] == "spot"
    };
    let pods = world.list("Pod");
    pods.iter()
        .filter(|pod| is_spot(pod))
        .map(|pod| text(&pod["metadata"]["ownerReferences"][0]["name"]).into())
        .collect()
}

#[test]
fn a_preview_agrees_with_what_the_controller_then_does() {
    let mut errors = Vec::new();
    for seed in 0..scale("PREVIEWS", 24) {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let apps: Vec<_> =
            (0..random.random_range(2..6)).map(|it| random_app(random, it)).collect();
        let mut world =
            running(merged(requiring(keys::CAPACITY_TYPE, "on-demand"), budget("30%")), apps);
        world.run_for(minutes(90)).unwrap();
        change(&mut world, random);
        let expected = preview_of(&world);
        world.run_for(minutes(180)).unwrap();

        let is_there = |node: &str| world.get("Node", node).is_some();
        for (node, _) in &expected.drifted {
            assert_eq!(is_there(node), expected.blocked.contains_key(node), "seed {seed}: {node}");
        }
        assert!(expected.blocked.keys().all(|node| is_there(node)), "seed {seed}");
        let to_spot = expected.risks.iter().filter(|risk| risk.kind == RiskKind::MovedToSpot);
        let to_spot: BTreeSet<_> =
            to_spot.map(|risk| risk.subject.replace("default/", "")).collect();
        // kube-scheduler may put a pod on an on-demand node that cannot go.
        let on_spot = apps_on_spot(&world);
        assert!(on_spot.is_subset(&to_spot), "seed {seed}");
        assert!(on_spot == to_spot || !expected.blocked.is_empty(), "seed {seed}");
        let actual = preview_of(&world).before.per_hour();
        errors.push((actual / expected.after.per_hour() - 1.0).abs());
    }
    let mean = errors.iter().sum::<f64>() / errors.len() as f64;
    let worst = errors.iter().copied().fold(0.0, f64::max);
    println!("the price differs by {mean:.3} in the mean, and by {worst:.3} at worst");
    assert!(mean < 0.03, "{errors:.2?}");
}
