//! Small clusters in which Kubernetes or a provider has the last word. Each `tests/cases/NAME.yaml`
//! says in its first comment what is right, and `NAME.json` says it in figures.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::{files_in, items, merged, project, read, run, text};

fn pods_of(claim: &Value, app: &str) -> usize {
    let prefix = format!("default/{app}-");
    items(&claim["pods"]).iter().filter(|pod| text(pod).starts_with(&prefix)).count()
}

/// Whether the plan meets one expectation. A pair of numbers is the least and the most.
fn meets(plan: &Value, key: &str, wanted: &Value) -> bool {
    let claims = items(&plan["nodeClaims"]);
    let all_among = |field: &str| claims.iter().all(|claim| items(wanted).contains(&claim[field]));
    let mut entries = wanted.as_object().into_iter().flatten();
    match key {
        "base" => true,
        "nodes" => (wanted[0].as_u64()..=wanted[1].as_u64()).contains(&Some(claims.len() as u64)),
        "unschedulable" => *wanted == items(&plan["unschedulable"]).len(),
        "onExisting" => {
            let nodes = items(&plan["existingNodes"]).iter();
            *wanted == nodes.map(|node| items(&node["pods"]).len()).sum::<usize>()
        }
        "removed" => {
            let moves = items(&plan["changes"]["moves"]).iter();
            let removed = moves.flat_map(|it| items(&it["removed"]));
            removed.filter(|node| !text(node).starts_with('(')).eq(items(wanted))
        }
        "maxPriceAfter" => plan["changes"]["pricePerHourAfter"].as_f64() <= wanted.as_f64(),
        "instanceTypes" => all_among("instanceType"),
        "zones" => all_among("zone"),
        "labels" => {
            let has = |(key, value): (&String, &Value)| {
                claims.iter().all(|claim| claim["labels"][key] == *value)
            };
            !claims.is_empty() && entries.all(has)
        }
        "maxPodsPerNode" => entries.all(|(app, most)| {
            claims.iter().all(|claim| Some(pods_of(claim, app) as u64) <= most.as_u64())
        }),
        "podsPerZone" => entries.all(|(app, counts)| {
            let mut by_zone = BTreeMap::<_, usize>::new();
            for claim in claims {
                *by_zone.entry(text(&claim["zone"])).or_default() += pods_of(claim, app);
            }
            let mut found: Vec<_> = by_zone.into_values().collect();
            found.sort_unstable();
            json!(found) == *counts
        }),
        "says" => plan.to_string().contains(text(wanted)),
        _ => panic!("no case can expect {key}"),
    }
}

/// Plans the input, and returns the expectations that the plan misses.
fn missed(input: &str, expected: &Value) -> Vec<String> {
    let base = project("tests/cases/base.yaml");
    let mut arguments = vec!["plan", "-o", "json", "-f", "-"];
    if expected["base"] != false {
        arguments.extend(["-f", &base]);
    }
    let plan = run(&arguments, input).json();
    let entries = expected.as_object().unwrap().iter();
    let unmet = entries.filter(|(key, wanted)| !meets(&plan, key, wanted));
    unmet.map(|(key, wanted)| format!("{key}: {wanted}")).collect()
}

fn case(name: &str) -> (String, Value) {
    let path = project(&format!("tests/cases/{name}"));
    (read(format!("{path}.yaml")), read(format!("{path}.json")).parse().unwrap())
}

#[test]
fn every_case_gets_its_right_plan() {
    let files = files_in(project("tests/cases"), "json");
    assert!(files.len() > 25);
    let mut failed = Vec::new();
    for file in files {
        let name = file.file_stem().unwrap().to_str().unwrap();
        let (input, expected) = case(name);
        failed.extend(missed(&input, &expected).iter().map(|it| format!("{name}: {it}")));
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
fn a_case_changed_in_one_place_gets_the_plan_that_is_right_then() {
    let premium = json!({"labels": {"karpenter.azure.com/sku-storage-premium-capable": "true"}});
    // Each row is a case, a text in it, the text's replacement, and how the expectations change.
    let sisters = [
        ("volume-premium", "Premium_LRS", "PremiumV2_LRS", premium.clone()),
        ("volume-premium", "skuName: Premium_LRS", "storageaccounttype: premium_zrs", premium),
        (
            "volume-premium",
            "Premium_LRS",
            "StandardSSD_LRS",
            json!({"labels": null, "instanceTypes": ["Standard_D2_v5"]}),
        ),
        (
            "volume-premium",
            "Premium_LRS",
            "UltraSSD_LRS",
            json!({"labels": null, "unschedulable": 1, "says": "ultraSSDEnabled"}),
        ),
        (
            "volume-once-pod",
            "ReadWriteOncePod",
            "ReadWriteMany",
            json!({"nodes": [1, 1], "unschedulable": 0}),
        ),
        ("pdb-from-git", "maxUnavailable: 1", "minAvailable: 50%", json!({})),
        ("pdb-from-git", "maxUnavailable: 1", "minAvailable: 51%", json!({"removed": []})),
        ("pdb-from-git", "maxUnavailable: 1", "maxUnavailable: 0", json!({"removed": []})),
        ("resize-infeasible", "Infeasible", "Deferred", json!({"nodes": [1, 1], "onExisting": 0})),
        ("input-hpa", "minReplicas: 4", "minReplicas: 2", json!({"nodes": [2, 2]})),
        ("input-rollout", "replicas: 3", "replicas: 010", json!({"nodes": [8, 8]})),
        (
            "input-rollout",
            "  template:\n    metadata:",
            "  workers:\n    metadata:",
            json!({"nodes": [0, 0], "says": "may run pods that are not counted"}),
        ),
        (
            "input-hpa",
            "kind: Deployment, name:",
            "kind: Database, name:",
            json!({"nodes": [1, 1], "says": "is scaled to 4 or more"}),
        ),
        ("input-rollout", "kind: Rollout", "kind: CloneSet", json!({})),
        ("min-values-consolidation", "minValues: 3", "minValues: 2", json!({"removed": ["n1"]})),
    ];
    let mut failed = Vec::new();
    for (name, old, new, change) in sisters {
        let (input, expected) = case(name);
        assert!(input.contains(old), "{name} has no {old}");
        let unmet = missed(&input.replace(old, new), &merged(expected, change));
        failed.extend(unmet.iter().map(|it| format!("{name} with {new}: {it}")));
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
fn a_disk_whose_type_can_change_needs_premium_storage() {
    let (input, expected) = case("volume-premium");
    let class = "storageClassName: premium";
    let input = input
        .replace("skuName: Premium_LRS", "skuName: Standard_LRS")
        .replace(class, &format!("{class}\n      volumeAttributesClassName: fast"));
    assert_eq!(missed(&input, &expected), [""; 0]);
}

#[test]
fn keda_scales_a_deployment_up_from_zero() {
    let (input, expected) = case("input-hpa");
    let input = input
        .replace("autoscaling/v2", "keda.sh/v1alpha1")
        .replace("HorizontalPodAutoscaler", "ScaledObject")
        .replace("minReplicas", "minReplicaCount")
        .replace("\n  selector:", "\n  replicas: 0\n  selector:");
    assert!(input.contains("replicas: 0"));
    assert_eq!(missed(&input, &expected), [""; 0]);
}
