//! Random clusters through the planner and the judge.

use std::collections::BTreeSet;

use serde_json::json;

use crate::{
    model::{
        Cluster, Feature,
        generate::{Scale, cluster},
        judge::World,
    },
    support::{items, scale, text},
};

/// Keeps a failing cluster for `karpenter-capi plan -f`, and returns the file.
fn saved(seed: u64, cluster: &Cluster) -> String {
    let file = format!("{}/seed-{seed}.json", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&file, json!(cluster.manifests()).to_string()).unwrap();
    file
}

#[test]
fn random_plans_break_no_rule_and_leave_no_pod_that_fits() {
    let mut placed = 0;
    let mut reasons = String::new();
    let mut clusters_with = Feature::ALL.map(|feature| (feature, 0));
    let seeds = scale("SEEDS", 300);
    for seed in 0..seeds {
        let cluster = cluster(seed, Scale::Full);
        let plan = cluster.plan();
        let world = World::follow(&cluster, &plan)
            .unwrap_or_else(|broken| panic!("{}: {broken}", saved(seed, &cluster)));
        for (feature, count) in &mut clusters_with {
            *count += u64::from(world.has_placed(*feature));
        }
        placed += items(&plan["order"]).len() as u64;
        for reason in items(&plan["unschedulable"]).iter().map(|entry| text(&entry["reason"])) {
            assert!(
                !reason.contains("it has room") && !reason.ends_with(": "),
                "seed {seed}: {reason}"
            );
            reasons += reason;
        }
    }
    assert!(placed > seeds * 8, "the clusters are too hard to show much: {placed} pods placed");
    println!("clusters in which such a pod is placed: {clusters_with:?}");
    assert!(clusters_with.iter().all(|(_, count)| count * 50 > seeds), "{clusters_with:?}");
    let kinds = [
        "taint",
        "topology spread",
        "pod's affinity",
        "anti-affinity",
        "limit on cpu",
        "limit on nodes",
        "minValues",
        "host port",
        "volume",
        "gpu",
    ];
    assert_eq!(
        kinds.into_iter().filter(|kind| !reasons.contains(kind)).collect::<Vec<_>>(),
        [""; 0],
        "never a reason"
    );
}

#[test]
fn tiny_plans_are_as_good_as_brute_force() {
    let mut compared = 0;
    for seed in 0..scale("SEEDS", 300) {
        let cluster = cluster(seed, Scale::Tiny);
        let planned = World::follow(&cluster, &cluster.plan())
            .unwrap_or_else(|broken| panic!("{}: {broken}", saved(seed, &cluster)))
            .score();
        // A node in such a domain changes a spread from the moment that it exists. The best plan
        // then depends on the order of boots, which no plan can choose.
        if World::new(&cluster).has_domain_out_of_reach() {
            continue;
        }
        compared += 1;
        let mut best = (usize::MAX, 0, 0, 0);
        World::new(&cluster).search(&mut best, &mut BTreeSet::new());
        assert_eq!(
            planned,
            best,
            "{}: (urgent pods left, other pods left, price, nodes)",
            saved(seed, &cluster)
        );
    }
    assert!(compared * 10 > scale("SEEDS", 300) * 7, "only {compared} plans were compared");
}

#[test]
fn the_order_of_documents_does_not_change_the_plan() {
    for seed in 0..50 {
        let cluster = cluster(seed, Scale::Full);
        let reversed: Vec<_> = cluster.manifests().into_iter().rev().collect();
        assert_eq!(
            cluster.plan(),
            karpenter_capi::testkit::plan(json!(reversed).to_string().as_bytes()).unwrap(),
            "seed {seed}"
        );
    }
}

#[test]
fn the_judge_catches_spoiled_plans() {
    let mut unseen = BTreeSet::from([
        "resources",
        "attach limit",
        "host port",
        "node affinity",
        "taint",
        "volume zone",
        "disk type",
        "local volume",
        "selected node",
        "shared claim",
        "affinity to a DaemonSet",
        "spread",
        "anti-affinity",
    ]);
    for seed in 0..400 {
        let cluster = cluster(seed, Scale::Full);
        let sound = cluster.plan();
        let mut plan = sound.clone();
        for step in plan["order"].as_array_mut().unwrap().iter_mut().filter(|step| step[1].is_u64())
        {
            step[1] = 0.into();
        }
        let mut spoiled = vec![plan];
        // Some rules are broken only by a pod that leaves an existing node, or leaves the others.
        if let Some(last) = items(&sound["order"]).len().checked_sub(1)
            && !items(&sound["nodeClaims"]).is_empty()
        {
            for step in [0, last / 2, last] {
                let mut plan = sound.clone();
                plan["order"][step][1] = 0.into();
                spoiled.push(plan);
            }
        }
        for plan in spoiled {
            let broken = World::follow(&cluster, &plan).err().unwrap_or_default();
            unseen.retain(|rule| !broken.ends_with(&format!("breaks: {rule}")));
        }
        if unseen.is_empty() {
            return;
        }
    }
    panic!("never caught: {unseen:?}");
}
