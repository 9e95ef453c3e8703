//! An upgrade from an earlier release, with that release's own program and CRDs.

use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};

use super::rig::*;
use crate::support::{project, skip};

fn is_judged(claim: &Value) -> bool {
    claim["metadata"]["annotations"]["karpenter.cluster.x-k8s.io/lineage"].is_string()
}

#[tokio::test]
async fn nodes_of_an_earlier_release_are_kept_without_drift() {
    let Ok(earlier) = std::env::var("EARLIER_RELEASE") else {
        return skip("EARLIER_RELEASE is not set; see docs/testing.md");
    };
    let mut rig =
        Rig::prepare(Setup { own_crds: crds_in(format!("{earlier}/crds")), ..Setup::default() })
            .await;
    let pinned = [
        ("spot", "karpenter.sh/capacity-type", "spot"),
        ("old-series", "karpenter.azure.com/sku-version", "2"),
        ("plain", "karpenter.sh/capacity-type", "on-demand"),
    ];
    let template = json!({"spec": {"requirements": [{"key": "karpenter.azure.com/sku-family", "operator": "In", "values": ["D"]}]}});
    rig.apply([
        class(json!({"kubelet": {"maxPods": 50}})),
        pool("default", json!({"template": template, "disruption": {"consolidateAfter": "Never"}})),
    ])
    .await;
    rig.apply(pinned.map(|(app, key, value)| {
        deployment(app, 1, merged(solitary(), json!({"spec": {"nodeSelector": {key: value}}})))
    }))
    .await;
    let program = format!("{earlier}/target/debug/karpenter-capi");
    rig.controller =
        Some(rig.spawn_under(&["sh", "-c", r#"shift; exec "$0" "$@""#, &program], "earlier", &[]));
    let before: Vec<_> = rig.await_ready_claims(pinned.len()).await.iter().map(name).collect();

    rig.workload.install_crds(&crds_in(project("crds"))).await.unwrap();
    rig.run(&[]);
    rig.apply([deployment("later", 1, solitary())]).await;
    rig.await_running("later", 1).await;
    let after = until("every claim to be judged", async || {
        Some(rig.list("NodeClaim").await)
            .filter(|all| all.iter().all(|it| is_judged(it) || has_condition(it, "Drifted")))
    })
    .await;
    assert!(
        !after.iter().any(|claim| has_condition(claim, "Drifted") || is_deleting(claim)),
        "{after:#?}"
    );
    assert!(before.iter().all(|old| after.iter().any(|claim| name(claim) == *old)));
    assert_eq!(rig.cloud().started.len(), pinned.len() + 1);
}
