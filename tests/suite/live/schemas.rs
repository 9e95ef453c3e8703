//! What a real API server makes of our CRDs.

use karpenter_capi::demo::plane::ControlPlane;
use serde_json::{Value, json};

use super::rig::{class, crds_in, merged, pool};
use crate::support::{project, reference_data};

fn with_template(spec: Value) -> Value {
    json!({"template": {"spec": spec}})
}

fn requiring(key: &str, operator: &str, values: Value, min_values: Option<u32>) -> Value {
    with_template(json!({
        "requirements": [
            {"key": key, "operator": operator, "values": values, "minValues": min_values},
        ],
    }))
}

/// Changes to a valid pool, and whether they leave it valid.
fn pool_cases() -> Vec<(Value, bool)> {
    let budget = |budget: Value| json!({"disruption": {"budgets": [budget]}});
    let labelled = |key: &str| json!({"template": {"metadata": {"labels": {key: "spot"}}}});
    vec![
        (with_template(json!({"expireAfter": "Never", "terminationGracePeriod": "1h30m"})), true),
        (with_template(json!({"expireAfter": "30d"})), false),
        (with_template(json!({"terminationGracePeriod": "Never"})), false),
        (with_template(json!({"nodeClassRef": {"group": "a/v1"}})), false),
        (with_template(json!({"nodeClassRef": {"name": ""}})), false),
        (with_template(json!({"requirements": null})), false),
        (with_template(json!({"taints": [{"key": "a", "effect": "Never"}]})), false),
        (with_template(json!({"taints": [{"key": "a b", "effect": "NoSchedule"}]})), false),
        (requiring("a", "Gte", json!(["0"]), Some(50)), true),
        (requiring("a", "Gt", json!(["-1"]), None), false),
        (requiring("a", "Lt", json!(["1", "2"]), None), false),
        (requiring("a", "In", json!([]), None), false),
        (requiring("a", "In", json!(["x"]), Some(2)), false),
        (requiring("a", "Exists", json!([]), Some(51)), false),
        (requiring("kubernetes.io/hostname", "Exists", json!([]), None), false),
        (requiring("karpenter.sh/nodepool", "Exists", json!([]), None), false),
        (requiring("node-role.kubernetes.io/x", "Exists", json!([]), None), true),
        (labelled("karpenter.sh/capacity-type"), true),
        (labelled("sub.karpenter.sh/x"), false),
        (
            budget(json!({
                "nodes": "0",
                "schedule": "@daily",
                "duration": "1h30m0s",
                "reasons": ["Empty"],
            })),
            true,
        ),
        (budget(json!({"nodes": "101%"})), false),
        (budget(json!({"schedule": "0 9 * * *"})), false),
        (budget(json!({"schedule": "0 9 * * *", "duration": "30s"})), false),
        (json!({"weight": 101}), false),
        (json!({"replicas": 2, "limits": {"cpu": null, "nodes": 3}}), true),
        (json!({"replicas": 2}), false),
        (json!({"replicas": 2, "limits": null, "weight": 1}), false),
    ]
}

async fn check_pools(crds: Vec<Value>) -> ControlPlane {
    let plane = ControlPlane::start_small().await.unwrap();
    plane.admin.install_crds(&crds).await.unwrap();
    for (at, (change, is_valid)) in pool_cases().into_iter().enumerate() {
        let outcome = plane.admin.create(&pool(&format!("case-{at}"), change.clone())).await;
        assert_eq!(outcome.is_ok(), is_valid, "{change}: {outcome:?}");
    }
    let stored = plane.admin.create(&pool("bare", json!({"disruption": null}))).await.unwrap();
    let defaults = json!({
        "consolidateAfter": "0s",
        "consolidationPolicy": "WhenEmptyOrUnderutilized",
        "budgets": [{"nodes": "10%"}],
    });
    assert_eq!(
        (&stored["spec"]["disruption"], &stored["spec"]["template"]["spec"]["expireAfter"]),
        (&defaults, &json!("720h"))
    );
    for change in [
        with_template(json!({"nodeClassRef": {"kind": "Other"}})),
        json!({"replicas": 1, "limits": null}),
    ] {
        assert!(
            plane.admin.patch("NodePool", "bare", json!({"spec": change})).await.is_err(),
            "{change}"
        );
    }
    let claim = json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {"name": "c"},
        "spec": stored["spec"]["template"]["spec"],
    });
    plane.admin.create(&claim).await.unwrap();
    assert!(
        plane.admin.patch("NodeClaim", "c", json!({"spec": {"expireAfter": "1h"}})).await.is_err()
    );
    plane
}

#[tokio::test]
async fn our_crds_validate_and_default() {
    let plane = check_pools(crds_in(project("crds"))).await;
    let reference = json!({"kind": "AzureMachineTemplate", "name": "a"});
    let both = json!({"infrastructureTemplateRef": reference, "bootstrapTemplateRef": reference});
    let cases = [
        (both.clone(), true),
        (json!({"infrastructureTemplateRef": reference}), false),
        (merged(both, json!({"scalableResourceSelector": {"matchLabels": {"a": "b"}}})), false),
        (json!({"kubelet": {"maxPods": 0}}), false),
        (json!({"version": "latest"}), false),
    ];
    for (spec, is_valid) in cases {
        assert_eq!(plane.admin.apply(&class(spec.clone())).await.is_ok(), is_valid, "{spec}");
    }
}

#[test]
fn plan_judges_pools_as_the_server_does() {
    for (change, is_valid) in pool_cases() {
        let outcome =
            karpenter_capi::testkit::plan(pool("p", change.clone()).to_string().as_bytes());
        assert_eq!(outcome.is_ok(), is_valid, "{change}: {outcome:?}");
    }
}

#[tokio::test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
async fn upstreams_crds_give_the_same_verdicts() {
    let reference = reference_data();
    check_pools(crds_in(format!("{reference}/upstream/crds/karpenter"))).await;
}
