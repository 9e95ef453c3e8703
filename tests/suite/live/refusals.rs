//! Pods run in spite of what Azure refuses. Each scenario has sizes of its own.

use std::path::Path;

use karpenter_capi_simulator::{CloudSettings, Shortfall};
use serde_json::{Value, json};

use super::{lanes::*, rig::*};
use crate::support::{read, text};

const STRACE: &str = "/usr/bin/strace";

fn cloud() -> CloudSettings {
    let in_zone = |zone: &str| Shortfall::Allocation {
        size: "Standard_F2s_v2".into(),
        zone: Some(zone.into()),
    };
    let shortfalls = vec![
        Shortfall::FamilyQuota { family: "standardDASv5Family".into(), limit: 4 },
        in_zone("1"),
        in_zone("2"),
        Shortfall::Overconstrained { size: "Standard_E2s_v5".into(), zone: None },
        Shortfall::KeptVm("Standard_E2as_v5".into()),
        Shortfall::Sku("Standard_E2s_v4".into()),
    ];
    let short = json!({
        "name": "Standard_D4s_v4",
        "capacity": {"cpu": 4, "memory": "12Gi"},
        "offerings": [],
    });
    CloudSettings {
        shortfalls,
        sizes: vec![serde_json::from_value(short).unwrap()],
        ..CloudSettings::default()
    }
}

async fn labels(lane: &Lane<'_>, count: usize, key: &str) -> Vec<String> {
    let mut values: Vec<_> = lane
        .settled(count)
        .await
        .iter()
        .map(|it| text(&it["metadata"]["labels"][key]).to_string())
        .collect();
    values.sort();
    values
}

async fn a_family_quota_is_used_up_and_the_rest_goes_to_another_family(rig: &Rig) {
    let sizes = ["Standard_D2as_v5", "Standard_D2ds_v5"];
    let lane = Lane::open(rig, "quota", sized(&sizes, "on-demand"), 6, solitary()).await;
    // If a launch that was given up had got its quota after all, consolidation uses that once it is
    // free.
    let expected = [0, 0, 1, 1, 1, 1].map(|at| sizes[at]);
    until("the quota to be used", async || {
        (labels(&lane, 6, "node.kubernetes.io/instance-type").await == expected).then_some(())
    })
    .await;
    rig.await_event(
        "quota-",
        "FailedScheduling",
        "exceeding approved standardDASv5Family Cores quota",
    )
    .await;
}

async fn a_static_pod_that_no_template_shows_is_learned(rig: &Rig) {
    rig.cloud().settings.quirks.static_pod_cpu = Some(1000);
    let sizes = sized(&["Standard_D2s_v5", "Standard_D4s_v5"], "on-demand");
    let container = json!({"name": "c", "image": "c", "resources": {"requests": {"cpu": "1500m"}}});
    let lane =
        Lane::open(rig, "static", sizes, 1, json!({"spec": {"containers": [container]}})).await;
    assert_eq!(labels(&lane, 1, "node.kubernetes.io/instance-type").await, ["Standard_D4s_v5"]);
    assert!(rig.cloud().started.iter().filter(|vm| vm.starts_with("demo-static-")).count() <= 2);
}

async fn a_stock_out_leaves_the_other_zones(rig: &Rig) {
    let lane =
        Lane::open(rig, "zones", sized(&["Standard_F2s_v2"], "on-demand"), 4, solitary()).await;
    assert_eq!(labels(&lane, 4, "topology.kubernetes.io/zone").await, ["westeurope-3"; 4]);
}

async fn spot_falls_back_to_on_demand(rig: &Rig) {
    let requirements = [requiring("node.kubernetes.io/instance-type", &["Standard_E2s_v5"])];
    let lane = Lane::open(
        rig,
        "spot",
        json!({"template": {"spec": {"requirements": requirements}}}),
        1,
        solitary(),
    )
    .await;
    assert_eq!(labels(&lane, 1, "karpenter.sh/capacity-type").await, ["on-demand"]);
}

async fn a_failed_vm_that_capz_calls_ready_is_given_up_with_the_error_from_its_event(rig: &Rig) {
    let lane = Lane::open(
        rig,
        "kept",
        sized(&["Standard_E2as_v5", "Standard_E2ds_v5"], "on-demand"),
        1,
        solitary(),
    )
    .await;
    assert_eq!(size_of(&lane.settled(1).await[0]), "Standard_E2ds_v5");
    rig.await_event("kept-", "FailedScheduling", "AllocationFailed: Allocation failed.").await;
}

async fn a_size_with_less_memory_than_stated_is_launched_once(rig: &Rig) {
    let mut hungry = solitary();
    hungry["spec"]["containers"][0]["resources"] = json!({"requests": {"memory": "14Gi"}});
    let lane = Lane::open(
        rig,
        "memory",
        sized(&["Standard_D4s_v4", "Standard_D8s_v4"], "on-demand"),
        1,
        hungry,
    )
    .await;
    assert_eq!(size_of(&lane.settled(1).await[0]), "Standard_D8s_v4");
}

async fn a_pod_with_no_other_size_hears_azures_words(rig: &Rig) {
    let pod = json!({"spec": {"nodeSelector": {"karpenter.sh/nodepool": "stuck"}}});
    rig.apply([
        pool("stuck", sized(&["Standard_E2s_v4"], "on-demand")),
        deployment("stuck", 1, pod),
    ])
    .await;
    rig.await_event(
        "stuck-",
        "FailedScheduling",
        "failed to launch lately: SkuNotAvailable: Following SKUs",
    )
    .await;
}

/// Every address that the traced controller has connected or sent to.
fn assert_only_reached(trace: &str, server: &str) {
    let port = server.rsplit(':').next().unwrap();
    let allowed = format!("sin_port=htons({port}), sin_addr=inet_addr(\"127.0.0.1\")");
    let addressed: Vec<_> = trace.lines().filter(|line| line.contains("sa_family=")).collect();
    assert!(
        !addressed.is_empty() && addressed.iter().all(|line| line.contains(&allowed)),
        "{addressed:#?}"
    );
    assert_eq!(trace.matches("execve(").count(), 1, "it ran a program");
}

#[tokio::test]
async fn pods_run_whatever_azure_refuses() {
    run_into_every_refusal(false).await;
}

#[tokio::test]
#[ignore = "needs strace"]
async fn strace_shows_that_only_the_api_server_is_reached() {
    assert!(Path::new(STRACE).exists(), "this test needs {STRACE}");
    run_into_every_refusal(true).await;
}

async fn run_into_every_refusal(is_traced: bool) {
    let mut rig = Rig::prepare(Setup { cloud: cloud(), ..Setup::default() }).await;
    rig.apply([class(json!({}))]).await;
    let account = rig.as_service_account().await;
    let trace = rig.planes[0].file("trace").display().to_string();
    let tracer = [
        STRACE,
        "-D",
        "-f",
        "--seccomp-bpf",
        "-s0",
        "--trace=connect,sendto,sendmsg,sendmmsg,execve",
        "-o",
        &trace,
    ];
    rig.controller =
        Some(rig.spawn_under(if is_traced { &tracer } else { &[] }, "traced", &[&account]));
    tokio::join!(
        a_family_quota_is_used_up_and_the_rest_goes_to_another_family(&rig),
        a_stock_out_leaves_the_other_zones(&rig),
        spot_falls_back_to_on_demand(&rig),
        a_failed_vm_that_capz_calls_ready_is_given_up_with_the_error_from_its_event(&rig),
        a_size_with_less_memory_than_stated_is_launched_once(&rig),
        a_pod_with_no_other_size_hears_azures_words(&rig),
    );
    if is_traced {
        assert_only_reached(&read(&trace), &rig.planes[0].url);
    }

    // A new process knows what the last one learned.
    let refused = rig.cloud().refused.len();
    rig.run(&[&account]);
    let lanes = [("quota", 7), ("zones", 6), ("spot", 2), ("kept", 2), ("memory", 2)];
    for (lane, replicas) in lanes {
        rig.scale(lane, replicas).await;
    }
    for (lane, replicas) in lanes {
        rig.await_running(lane, replicas as usize).await;
    }
    assert_eq!(rig.cloud().refused.len(), refused);
    assert_eq!(rig.cloud().started.iter().filter(|vm| vm.starts_with("demo-memory-")).count(), 3);

    for (lane, _) in lanes {
        rig.scale(lane, 0).await;
    }
    rig.cloud().settings.shortfalls.clear();
    let now: Value = jiff::Timestamp::now().to_string().into();
    rig.patch(
        "ClusterAPINodeClass",
        "default",
        json!({"metadata": {"annotations": {"karpenter.cluster.x-k8s.io/forget-before": now}}}),
    )
    .await;
    rig.await_running("stuck", 1).await;
    rig.scale("stuck", 0).await;
    rig.await_nothing_left().await;
    a_static_pod_that_no_template_shows_is_learned(&rig).await;
}
