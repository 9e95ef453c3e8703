//! A dry run, `explain`, `status` and `/metrics`, beside a cluster that scales.

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use karpenter_capi::demo::{
    process::{Process, fetch, free_ports},
    setup::kubeconfig_secret,
};
use karpenter_capi_simulator::Shortfall;
use serde_json::{Value, json};

use super::{
    gate::{Gate, Handling},
    lanes::sized,
    rig::*,
};
use crate::{
    metrics::{ONLY_LIVE, promtool, sum},
    support::{PROGRAM, items, read, text},
};

const SIZES: [&str; 2] = ["Standard_D2as_v5", "Standard_D2ds_v5"];

async fn await_answer(rig: &Rig, arguments: &[&str], parts: &[&str]) {
    until(&format!("{arguments:?} to say {parts:?}"), async || {
        let answer = ask(rig, arguments).await.stdout;
        parts.iter().all(|part| answer.contains(part)).then_some(())
    })
    .await;
}

async fn await_sum(port: u16, name: &str, labels: &[&str], expected: f64) -> String {
    until(&format!("{name} {labels:?} to be {expected}"), async || {
        let scrape = fetch(port, "/metrics").await.split_once("\r\n\r\n")?.1.to_string();
        (sum(&scrape, name, labels) == Some(expected)).then_some(scrape)
    })
    .await
}

/// Returns what they export.
async fn dry_runs_decide_and_write_nothing(rig: &Rig) -> String {
    let writes = Arc::new(Mutex::new(Vec::new()));
    let seen = writes.clone();
    let gate = Gate::before(&rig.planes[0], move |request| {
        if request.method != http::Method::GET {
            seen.lock().unwrap().push(request.uri.to_string());
        }
        Handling::Pass
    })
    .await;
    let kubeconfig = gate.kubeconfig(&rig.planes[0]);
    rig.apply([kubeconfig_secret("demo", &read(&kubeconfig))]).await;
    rig.patch(
        "Cluster",
        "demo",
        json!({"metadata": {"labels": {"karpenter.cluster.x-k8s.io/enabled": "true"}}}),
    )
    .await;
    let mut exported = String::new();
    for mode in [&["--disable-cluster-state-observability"][..], &["--fleet", "--install-crds"]] {
        let [port] = free_ports().unwrap();
        let own =
            [format!("--kubeconfig={}", kubeconfig.display()), format!("--metrics-port={port}")];
        let usual = [&own[0], &own[1], "--dry-run", "--disable-leader-election=false"];
        let controller = rig.start_controller(&[], "dry", &[&usual, mode].concat());
        logged(&controller, &["would launch", SIZES[0]]).await;
        let scrape =
            await_sum(port, "dry_run_nodes", &["action=\"launch\"", "nodepool=\"default\""], 2.0)
                .await;
        assert_eq!(
            sum(&scrape, "pods_state", &["cluster=\"default/demo\""]),
            mode.contains(&"--fleet").then_some(2.0)
        );
        exported += &scrape;
        terminate(controller).await;
    }
    await_answer(rig, &["status", "--fleet"], &["default/demo", "Ready", "1 cluster at 0.000"])
        .await;
    assert_eq!(*writes.lock().unwrap(), [""; 0]);
    rig.apply([kubeconfig_secret("demo", &read(rig.planes[0].kubeconfig()))]).await;
    exported
}

/// Two nodes run, on half of a reservation.
async fn the_money_can_be_followed(rig: &Rig, price: f64) {
    let cost = ask(rig, &["cost", "-ojson"]).await.json();
    assert_eq!(cost["nodePools"][0]["pricePerHour"], price, "{cost:#}");
    assert_eq!(cost["coveredPerHour"], cost["computePerHour"], "{cost:#}");
    assert_eq!(cost["workloads"][0]["name"], "default/web", "{cost:#}");
    await_answer(rig, &["cost", "--fleet", "-ocsv"], &["default/demo,default,2,"]).await;
    let launches = ["provisioned", "Standard_D2s_v5", "default/web", "insufficient_capacity"];
    await_answer(rig, &["history", "--since=1h"], &launches).await;
    rig.await_event("ours", "CommitmentExpiring", "1 of Standard_D8s_v5").await;

    let ceiling = json!({"karpenter.cluster.x-k8s.io/max-price-per-hour": price.to_string()});
    rig.patch("NodePool", "default", json!({"metadata": {"annotations": ceiling}})).await;
    rig.apply([deployment("large", 1, solitary())]).await;
    rig.await_unschedulable("large", 1).await;
    let pod = name(&rig.pods("large").await[0]);
    rig.await_event(&pod, "FailedScheduling", "would exceed its ceiling").await;
    rig.scale("large", 0).await;
    rig.await_gone("Pod", &pod).await;
}

/// Checks what each command shows at each step, and returns the last scrape of the metrics.
async fn observe_a_launch_and_a_removal() -> String {
    let mut rig = Rig::prepare(Setup::default()).await;
    let expires = jiff::Timestamp::now() + Duration::from_hours(3);
    let reservation = json!({"instanceType": "Standard_D8s_v5", "quantity": 1, "expires": expires});
    rig.apply([
        catalog("ours", json!({"reservations": [reservation]})),
        class(json!({"catalogRef": {"name": "ours"}})),
        pool("default", sized(&SIZES, "on-demand")),
        deployment("web", 2, solitary()),
    ])
    .await;
    let mut exported = dry_runs_decide_and_write_nothing(&rig).await;
    let pod = name(&rig.pods("web").await[0]);
    await_answer(
        &rig,
        &["explain", "pod", &pod],
        &["The next round launches on-demand Standard_D2as_v5"],
    )
    .await;
    let kubeconfig = format!("--kubeconfig={}", rig.planes[0].kubeconfig().display());
    let watch = Process::start(
        Path::new(PROGRAM),
        ["status", "-w", "-ojson", &kubeconfig],
        rig.planes[0].file("watch"),
    )
    .unwrap();

    rig.cloud().settings.shortfalls =
        vec![Shortfall::Sku(SIZES[0].into()), Shortfall::Sku(SIZES[1].into())];
    let [port] = free_ports().unwrap();
    rig.run(&[&format!("--metrics-port={port}")]);
    await_answer(
        &rig,
        &["explain", "pod", &pod],
        &["0  left after launches that failed lately", "SkuNotAvailable"],
    )
    .await;
    await_answer(&rig, &["status"], &["RULED OUT", SIZES[1], "SkuNotAvailable", "2 pending pods"])
        .await;
    assert!(
        sum(
            &fetch(port, "/metrics").await,
            "nodeclaims_launch_failures_total",
            &["error=\"SkuNotAvailable\""]
        ) >= Some(2.0)
    );

    rig.cloud().settings.boot_time = Duration::from_secs(8)..Duration::from_secs(9);
    rig.apply([pool("default", sized(&["Standard_D2s_v5"], "on-demand")), pdb("web")]).await;
    await_answer(
        &rig,
        &["explain", "pod", &pod],
        &["It waits for NodeClaim default-", "Machine demo-default-"],
    )
    .await;
    rig.await_running("web", 2).await;
    let claim = rig.await_ready_claims(2).await.remove(0);
    let status = ask(&rig, &["status", "-ojson"]).await.json();
    let price: f64 =
        text(&claim["metadata"]["annotations"]["karpenter.cluster.x-k8s.io/price-per-hour"])
            .parse()
            .unwrap();
    assert_eq!(
        (items(&status["nodes"]).len(), &status["nodePools"][0]["pricePerHour"]),
        (2, &json!(2.0 * price)),
        "{status:#}"
    );
    the_money_can_be_followed(&rig, 2.0 * price).await;
    await_sum(port, "commitments_unused_percent", &[], 50.0).await;
    await_sum(port, "nodepools_cost_total", &[], 2.0 * price).await;
    await_sum(port, "pods_state", &["phase=\"Running\"", "instance_type=\"Standard_D2s_v5\""], 2.0)
        .await;
    let agent = json!({
        "name": "agent",
        "image": "example.com/agent",
        "resources": {"limits": {"cpu": "100m"}},
    });
    let template = json!({"spec": {"template": {"spec": {"containers": [agent]}}}});
    rig.apply([merged(example("workload", "DaemonSet"), template)]).await;
    await_sum(
        port,
        "nodes_total_daemon_limits",
        &["managed=\"true\"", "resource_type=\"cpu\""],
        0.2,
    )
    .await;
    await_answer(&rig, &["explain", "node", "control-plane"], &["did not launch it"]).await;

    let node = text(&claim["status"]["nodeName"]);
    rig.patch("Node", node, json!({"spec": {"unschedulable": true}})).await;
    await_answer(&rig, &["status"], &["Ready,SchedulingDisabled"]).await;

    rig.delete("NodeClaim", &name(&claim)).await;
    await_answer(
        &rig,
        &["explain", "node", node],
        &["planned for 1 pod", "PodDisruptionBudget default/web allows no eviction"],
    )
    .await;
    let age = until("a deletion's age", async || {
        Some(fetch(port, "/metrics").await)
            .filter(|it| sum(it, "deletion_age_seconds", &[]).is_some())
    });
    let scrape = age.await.split_once("\r\n\r\n").unwrap().1.to_string();
    exported += &scrape;
    for name in ONLY_LIVE {
        assert!(sum(&exported, name, &[]).is_some(), "{name} is missing");
    }

    let states: Vec<Value> = watch.log().lines().flat_map(serde_json::from_str).collect();
    assert!(states.windows(2).all(|pair| pair[0] != pair[1]));
    for list in ["ruledOut", "launches", "nodes", "disruptions"] {
        assert!(
            states.iter().any(|state| !items(&state[list]).is_empty()),
            "--watch showed no {list}"
        );
    }
    rig.patch("Cluster", "demo", json!({"spec": {"paused": true}})).await;
    let paused = ask(&rig, &["status"]).await;
    assert!(paused.code == 1 && paused.stdout.contains("paused"), "{paused:?}");
    scrape
}

#[tokio::test]
async fn every_step_of_a_launch_and_a_removal_can_be_seen() {
    observe_a_launch_and_a_removal().await;
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn promtool_accepts_a_live_scrape() {
    // Fail before the long run if promtool is missing.
    promtool(&["--version"], "");
    let scrape = observe_a_launch_and_a_removal().await;
    // Upstream's names break two of Prometheus's conventions.
    let (_, remarks) = promtool(&["check", "metrics"], &scrape);
    assert!(
        remarks
            .lines()
            .all(|line| line.contains("\"_count\" suffix") || line.contains("\"_total\" suffix")),
        "{remarks}"
    );
}
