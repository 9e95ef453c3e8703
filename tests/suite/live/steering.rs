//! Making the real scheduler follow a plan.

use std::time::Duration;

use serde_json::{Value, json};

use super::{lanes::*, rig::*};
use crate::support::{items, text};

const HOLD: &str = "karpenter.cluster.x-k8s.io/awaiting-pods";

fn needing(cpu: &str, more: Value) -> Value {
    merged(
        json!({
            "spec": {
                "containers": [
                    {
                        "name": "main",
                        "image": "example.com/app",
                        "resources": {"requests": {"cpu": cpu}},
                    },
                ],
            },
        }),
        more,
    )
}

/// Three nodes hold these only with all the small pods on one. Left alone, kube-scheduler spreads
/// them.
async fn start_with_tight_fit(rig: &mut Rig, flags: &[&str]) {
    let spec = merged(
        sized(&["Standard_D4s_v5"], "on-demand"),
        json!({"disruption": {"consolidateAfter": "Never"}}),
    );
    rig.apply([class(json!({})), pool("default", spec)]).await;
    for (app, replicas, cpu) in [("small", 8, "500m"), ("large", 2, "4")] {
        rig.apply([deployment(app, replicas, needing(cpu, json!({})))]).await;
        let were_refused = |pods: &Vec<Value>| {
            pods.iter()
                .filter(|pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable")
                .count()
                == replicas as usize
        };
        until("the pods to be refused", async || Some(rig.pods(app).await).filter(were_refused))
            .await;
    }
    rig.run(flags);
}

fn nominations(rig: &Rig) -> usize {
    rig.log().matches("did patch the status of Pod").count()
}

#[tokio::test]
async fn a_tight_plan_comes_true_and_no_node_is_held_for_more_than_half_a_minute() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let kubeconfig = rig.as_service_account().await;
    start_with_tight_fit(&mut rig, &[&kubeconfig]).await;
    rig.await_running("small", 8).await;
    rig.await_running("large", 2).await;
    assert!(
        rig.cloud().started.len() == 3 && nominations(&rig) >= 10,
        "{} VMs",
        rig.cloud().started.len()
    );

    // One node of the next batch comes at once, and the other not for an hour.
    rig.cloud().settings.concurrency = 0;
    let never = json!({
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "polite"},
        "value": 0,
        "preemptionPolicy": "Never",
    });
    let polite = needing("3", json!({"spec": {"priorityClassName": "polite"}}));
    rig.apply([
        never,
        deployment("first", 1, polite.clone()),
        deployment("second", 1, merged(polite, needing("3500m", json!({})))),
    ])
    .await;
    until("two more claims", async || (rig.list("KubeadmConfig").await.len() == 5).then_some(()))
        .await;
    let before = nominations(&rig);
    rig.cloud().settings.boot_time = Duration::from_secs(2)..Duration::from_secs(3);
    rig.cloud().settings.concurrency = 1;
    let node = until("a VM", async || rig.cloud().started.get(3).cloned()).await;
    rig.cloud().settings.boot_time = Duration::from_secs(3600)..Duration::from_secs(3601);
    let is_held = async || {
        items(&rig.get("Node", &node).await["spec"]["taints"])
            .iter()
            .any(|taint| taint["key"] == HOLD)
    };
    until("the node to be held", async || is_held().await.then_some(())).await;
    let claim = text(
        &rig.get("Node", &node).await["metadata"]["labels"]["karpenter.cluster.x-k8s.io/nodeclaim"],
    )
    .to_string();
    rig.await_reason("NodeClaim", &claim, "Initialized", "Initialized").await;
    let claim = rig.get("NodeClaim", &claim).await;
    let [registered, opened] = ["Registered", "Initialized"].map(|it| {
        text(&condition(&claim, it)["lastTransitionTime"]).parse::<jiff::Timestamp>().unwrap()
    });
    assert!(
        (20..=30).contains(&opened.duration_since(registered).as_secs()),
        "held from {registered} to {opened}"
    );
    assert_eq!(
        nominations(&rig),
        before,
        "kube-scheduler would never drop these pods' nominations"
    );
}

#[tokio::test]
async fn a_daemon_pod_that_the_scheduler_comes_to_late_still_has_its_room() {
    let mut rig = Rig::prepare(Setup::default()).await;
    let spec = merged(sized(&["Standard_D4s_v5"], "on-demand"), json!({"limits": {"cpu": 4}}));
    // The gate stands for a long queue in kube-scheduler.
    let late = json!({
        "spec": {"schedulingGates": [{"name": "late"}], "tolerations": [{"operator": "Exists"}]},
    });
    let mut daemon = deployment("agent", 1, needing("1", late));
    daemon["kind"] = "DaemonSet".into();
    daemon["spec"].as_object_mut().unwrap().remove("replicas");
    rig.apply([class(json!({})), pool("default", spec), daemon]).await;
    for (app, cpu) in [("small", "500m"), ("large", "1")] {
        rig.apply([deployment(app, 30, needing(cpu, json!({})))]).await;
        rig.await_unschedulable(app, 30).await;
    }
    rig.run(&[]);
    let node = until("a VM", async || rig.cloud().started.first().cloned()).await;
    let on_node =
        async |app| rig.pods(app).await.iter().filter(|it| it["spec"]["nodeName"] == node).count();
    until("three CPUs to be taken", async || {
        (on_node("small").await + 2 * on_node("large").await >= 6).then_some(())
    })
    .await;
    // This pod is behind all the others in the queue, and would fit if the room were not kept.
    rig.apply([deployment("last", 1, needing("500m", json!({})))]).await;
    rig.await_unschedulable("last", 1).await;

    for pod in rig.pods("agent").await {
        rig.patch("Pod", &name(&pod), json!({"spec": {"schedulingGates": null}})).await;
    }
    until("the daemon to run", async || (on_node("agent").await == 1).then_some(())).await;
}

#[tokio::test]
async fn with_steering_off_nothing_is_held_or_nominated_and_a_preempting_pod_gets_no_node() {
    let mut rig = Rig::prepare(Setup::default()).await;
    start_with_tight_fit(&mut rig, &["--pod-steering=false"]).await;
    rig.await_running("small", 8).await;
    rig.await_running("large", 2).await;
    assert!(nominations(&rig) == 0 && !rig.log().contains("opening new nodes"));

    // Its victim lingers, as the node's kubelet is out.
    rig.run(&[]);
    let node = text(&rig.pods("large").await[0]["spec"]["nodeName"]).to_string();
    rig.scale("small", 0).await;
    rig.await_running("small", 0).await;
    rig.patch("Node", &node, json!({"metadata": {"labels": {"wanted": "yes"}}})).await;
    rig.workload
        .patch_status(
            "Node",
            &node,
            json!({"conditions": [{"type": "Ready", "status": "Unknown"}]}),
        )
        .await
        .unwrap();
    let urgent = needing(
        "4",
        json!({
            "spec": {
                "priorityClassName": "system-cluster-critical",
                "nodeSelector": {"wanted": "yes"},
            },
        }),
    );
    rig.apply([deployment("urgent", 1, urgent)]).await;
    until("a preemption", async || {
        (rig.pods("urgent").await.first()?["status"]["nominatedNodeName"] == node).then_some(())
    })
    .await;
    rig.apply([deployment("witness", 1, json!({"spec": {"nodeSelector": {"nowhere": "yes"}}}))])
        .await;
    rig.await_event("witness", "FailedScheduling", "nowhere").await;
    assert_eq!(rig.pods("urgent").await[0]["status"]["nominatedNodeName"], node);
    assert!(
        !rig.events("FailedScheduling")
            .await
            .iter()
            .any(|event| text(&event["involvedObject"]["name"]).starts_with("urgent"))
    );
}
