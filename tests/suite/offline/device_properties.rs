//! Random clusters with claims and gangs, judged by brute force. The judge reads no manifest, and
//! shares no code with the planner.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::{
    claims::*,
    support::{items, merged, text},
};

#[derive(Clone, Copy, Debug)]
struct Card {
    gibibytes: u32,
    bus: u8,
}

struct Size {
    cpus: u32,
    cards: Vec<Card>,
}

#[derive(Clone, Copy, Debug)]
struct Wish {
    /// `None` asks for all cards that are large enough.
    count: Option<u32>,
    gibibytes: u32,
}

/// A Deployment. Each pod needs one CPU, and the cards of one of its wishes.
#[derive(Debug)]
struct App {
    replicas: usize,
    wishes: Vec<Wish>,
    on_one_bus: bool,
    min_member: Option<usize>,
    in_one_zone: bool,
}

fn random_size(random: &mut ChaCha8Rng) -> Size {
    let count = random.random_range(1..7);
    let card =
        |_| Card { gibibytes: 16 << random.random_range(0..3), bus: random.random_range(0..2) };
    Size { cards: (0..count).map(card).collect(), cpus: random.random_range(2..9) }
}

fn random_app(random: &mut ChaCha8Rng) -> App {
    let alternatives = if random.random_bool(0.2) { 2 } else { 1 };
    let wish = |_| Wish {
        count: (!random.random_bool(0.15)).then(|| random.random_range(1..4)),
        gibibytes: 16 << random.random_range(0..3),
    };
    let wishes = (0..alternatives).map(wish).collect();
    let replicas = random.random_range(2..7);
    let min_member = random.random_bool(0.4).then(|| random.random_range(2..=replicas));
    let in_one_zone = min_member.is_some() && random.random_bool(0.5);
    App { replicas, wishes, on_one_bus: random.random_bool(0.2), min_member, in_one_zone }
}

fn size_manifest((at, Size { cpus, cards }): (usize, &Size)) -> Value {
    let device = |card: &Card| {
        let attributes = json!({"type": {"string": "gpu"}, "bus": {"int": card.bus}});
        let capacity = json!({"memory": format!("{}Gi", card.gibibytes)});
        json!({"driver": "gpu.nvidia.com", "count": 1, "attributes": attributes, "capacity": capacity})
    };
    size(&at.to_string(), *cpus, cards.iter().map(device).collect())
}

fn app_manifests((at, app): (usize, &App)) -> Vec<Value> {
    let name = format!("app{at}");
    let request = |wish: &Wish| {
        let large =
            selectors(&format!("$C.memory.compareTo(quantity('{}Gi')) >= 0", wish.gibibytes));
        let mode = if wish.count.is_some() { "ExactCount" } else { "All" };
        json!({"deviceClassName": "gpu", "allocationMode": mode, "count": wish.count, "selectors": large})
    };
    let named = |(at, wish)| merged(request(wish), json!({"name": format!("wish{at}")}));
    let mut claim = match &app.wishes[..] {
        [only] => gpus(request(only)),
        several => {
            let options: Vec<_> = several.iter().enumerate().map(named).collect();
            json!({"requests": [{"name": "gpu", "firstAvailable": options}]})
        }
    };
    if app.on_one_bus {
        claim["constraints"] = json!([{"matchAttribute": "gpu.nvidia.com/bus"}]);
    }
    let mut objects = vec![template(&name, claim)];
    let mut pod = claiming(&name);
    if let Some(min_member) = app.min_member {
        let spec = json!({"minMember": min_member});
        let mut group = object("scheduling.x-k8s.io/v1alpha1", "PodGroup", &name, spec);
        group["metadata"]["annotations"]["karpenter.cluster.x-k8s.io/same-zone"] =
            app.in_one_zone.to_string().into();
        pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = name.clone().into();
        objects.push(group);
    }
    objects.push(workload(&name, app.replicas, pod));
    objects
}

/// Whether each pod can have cards of its own. `taken` has a bit for each card.
fn can_allocate(pods: &[&App], cards: &[Card], taken: u32) -> bool {
    let Some((app, rest)) = pods.split_first() else { return true };
    let among = |set: u32| cards.iter().enumerate().filter(move |(at, _)| set & (1 << at) != 0);
    let meets = |set: u32, wish: &Wish| {
        let large = cards.iter().filter(|card| card.gibibytes >= wish.gibibytes).count() as u32;
        let buses: BTreeSet<_> = among(set).map(|(_, card)| card.bus).collect();
        set.count_ones() == wish.count.unwrap_or(large)
            && among(set).all(|(_, card)| card.gibibytes >= wish.gibibytes)
            && (!app.on_one_bus || buses.len() == 1)
    };
    let mut free = (1..1 << cards.len()).filter(|set| set & taken == 0);
    free.any(|set| {
        app.wishes.iter().any(|it| meets(set, it)) && can_allocate(rest, cards, taken | set)
    })
}

fn app_of(pod: &Value) -> usize {
    text(pod).split(|it: char| !it.is_ascii_digit()).find_map(|it| it.parse().ok()).unwrap()
}

fn judge(sizes: &[Size], apps: &[App], limit: Option<u32>, plan: &Value) -> Result<(), String> {
    let mut zones = vec![Vec::new(); apps.len()];
    let mut cpus = 0;
    for node in items(&plan["nodeClaims"]) {
        let size = &sizes[text(&node["instanceType"]).parse::<usize>().unwrap()];
        let on_node: Vec<_> = items(&node["pods"]).iter().map(app_of).collect();
        let pods: Vec<_> = on_node.iter().map(|at| &apps[*at]).collect();
        if pods.is_empty()
            || pods.len() > size.cpus as usize
            || !can_allocate(&pods, &size.cards, 0)
        {
            return Err(format!("{pods:?} do not fit on {:?}", size.cards));
        }
        cpus += size.cpus;
        for at in on_node {
            zones[at].push(text(&node["zone"]));
        }
    }
    if limit.is_some_and(|limit| cpus > limit) {
        return Err(format!("{cpus} CPUs are over the limit"));
    }
    for (at, (app, zones)) in apps.iter().zip(zones).enumerate() {
        let fits = sizes.iter().any(|size| can_allocate(&[app], &size.cards, 0));
        if limit.is_none() && fits && zones.len() != app.replicas {
            return Err(format!("only {} pods of {app:?} have a node", zones.len()));
        }
        if (1..app.min_member.unwrap_or(0)).contains(&zones.len()) {
            return Err(format!("a part of gang app{at} has nodes"));
        }
        if app.in_one_zone && zones.iter().any(|zone| *zone != zones[0]) {
            return Err(format!("gang app{at} is in several zones"));
        }
    }
    Ok(())
}

#[test]
fn no_card_is_given_twice_and_no_gang_is_launched_in_part() {
    let seeds = std::env::var("DEVICE_SEEDS").map_or(100, |count| count.parse().unwrap());
    let mut nodes = 0;
    // In 267, a claim for large cards can spoil every set of cards on one bus. In 1151, two claims
    // want sets of different sizes, and a node has only one set.
    for seed in (0..seeds).chain([267, 1151]) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let sizes: Vec<_> =
            (0..random.random_range(1..4)).map(|_| random_size(&mut random)).collect();
        let apps: Vec<_> =
            (0..random.random_range(1..5)).map(|_| random_app(&mut random)).collect();
        let limit = random.random_bool(0.5).then(|| random.random_range(4..40));
        let spec = limit.map_or(json!({}), |cpus| json!({"limits": {"cpu": cpus}}));
        let plan = plan(&[
            pool_of(sizes.iter().enumerate().map(size_manifest).collect(), spec),
            vec![gpu_class()],
            apps.iter().enumerate().flat_map(app_manifests).collect(),
        ]);
        judge(&sizes, &apps, limit, &plan)
            .unwrap_or_else(|why| panic!("seed {seed}: {why}\n{plan}"));
        nodes += items(&plan["nodeClaims"]).len() as u64;
    }
    assert!(nodes > seeds, "only {nodes} nodes were planned");
}
