//! A node's whole life, while the controller is killed, its connections are cut, or a server
//! restarts.

use std::{
    sync::{
        Arc,
        atomic::{AtomicIsize, AtomicUsize, Ordering},
    },
    time::Duration,
};

use http::StatusCode;
use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{
    gate::{Gate, Handling, is_write},
    rig::*,
};
use crate::support::scale;

const NODES: usize = 2;
/// A rollout takes about a hundred starts of the controller when it is killed at each write.
const SETTLE_TIMEOUT: Duration = Duration::from_mins(10);

async fn prepare(setup: Setup) -> Rig {
    let rig = Rig::prepare(setup).await;
    let one_at_a_time =
        json!({"disruption": {"consolidateAfter": "Never", "budgets": [{"nodes": "1"}]}});
    rig.apply([class(json!({})), pool("default", one_at_a_time)]).await;
    rig
}

/// Waits for `count` claims that are Ready and current. No more than one may ever be draining.
async fn await_settled(rig: &Rig, count: usize) {
    let is_settled = |claim: &Value| {
        has_condition(claim, "Ready") && !has_condition(claim, "Drifted") && !is_deleting(claim)
    };
    until_within(SETTLE_TIMEOUT, &format!("{count} settled claims"), async || {
        let claims = rig.list("NodeClaim").await;
        let nodes = rig.list("Node").await;
        let machines = rig.list("Machine").await;
        let has_machine =
            |node: &&Value| machines.iter().any(|it| name(it) == name(node) && !is_deleting(it));
        assert!(
            nodes.iter().filter(|node| is_deleting(node)).filter(has_machine).count() <= 1,
            "the budget is broken"
        );
        (claims.len() == count && claims.iter().all(is_settled)).then_some(())
    })
    .await;
}

/// Launches nodes, replaces them for drift, and removes them with their NodePool. Each launch must
/// start exactly one VM.
async fn launch_replace_and_remove(rig: &Rig) {
    rig.apply([deployment("web", NODES as u32, solitary())]).await;
    await_settled(rig, NODES).await;
    rig.await_running("web", NODES).await;
    let first = rig.names("Machine").await;
    assert_eq!((first.len(), rig.cloud().started.len()), (NODES, NODES));
    rig.patch(
        "KubeadmConfigTemplate",
        "demo-workers",
        json!({"spec": {"template": {"spec": {"format": "ignition"}}}}),
    )
    .await;
    until("drift", async || {
        rig.list("NodeClaim").await.iter().any(|it| has_condition(it, "Drifted")).then_some(())
    })
    .await;
    await_settled(rig, NODES).await;
    rig.await_running("web", NODES).await;
    assert!(rig.names("Machine").await.iter().all(|machine| !first.contains(machine)));
    rig.delete("NodePool", "default").await;
    await_settled(rig, 0).await;
    rig.await_nothing_left().await;
    rig.await_gone("NodePool", "default").await;
    assert_eq!(rig.cloud().started.len(), 2 * NODES);
}

#[tokio::test]
async fn a_controller_that_is_killed_at_its_writes_leaks_and_doubles_nothing() {
    let rig = prepare(Setup::default()).await;
    let landed = Arc::new(Notify::new());
    let allowed = Arc::new(AtomicIsize::new(0));
    let held = landed.clone();
    let left = allowed.clone();
    // A process's last write lands, and it never hears of that.
    let gate = Gate::before(&rig.planes[0], move |request| {
        if !is_write(request) {
            return Handling::Pass;
        }
        match left.fetch_sub(1, Ordering::Relaxed) {
            1 => Handling::Hold(held.clone()),
            ..=0 => Handling::Hang,
            _ => Handling::Pass,
        }
    })
    .await;
    let kubeconfig = format!("--kubeconfig={}", gate.kubeconfig(&rig.planes[0]).display());
    // The simulator crashes the engine after every single write. Here each kill costs a new process.
    let writes_per_kill = scale("WRITES_PER_KILL", 5) as isize;
    let mut kills = 0;
    let kill_again_and_again = async {
        let mut attempts = 0;
        loop {
            // A move is called off unless one process gets as far as its replacement.
            let claims = rig.list("NodeClaim").await;
            let is_due = claims.len() == NODES
                && claims.iter().any(|it| has_condition(it, "Drifted") && !is_deleting(it));
            attempts += isize::from(is_due);
            let extra = if is_due { 4 * attempts } else { 0 };
            allowed.store(writes_per_kill + extra, Ordering::Relaxed);
            let controller = rig.start_controller(
                &[],
                "controller",
                &[&kubeconfig, "--batch-idle-duration=100ms"],
            );
            landed.notified().await;
            drop(controller);
            kills += 1;
        }
    };
    tokio::select! {
        () = launch_replace_and_remove(&rig) => {}
        () = kill_again_and_again => {}
    }
    assert!(kills * writes_per_kill > 50, "only {kills} kills");
}

#[tokio::test]
async fn cut_connections_and_restarts_of_both_servers_leak_and_double_nothing() {
    let mut rig = prepare(Setup { has_two_servers: true, ..Setup::default() }).await;
    let writes = Arc::new(AtomicUsize::new(0));
    let counted = writes.clone();
    let judge = move |request: &_| {
        if !is_write(request) {
            return Handling::Pass;
        }
        match counted.fetch_add(1, Ordering::Relaxed) % 7 {
            0 | 3 => Handling::CutAfter,
            1 => Handling::CutBefore,
            5 => Handling::Refuse(StatusCode::TOO_MANY_REQUESTS),
            _ => Handling::Pass,
        }
    };
    let gates = [
        Gate::before(&rig.planes[0], judge.clone()).await,
        Gate::before(&rig.planes[1], judge).await,
    ];
    let [workload, management] =
        [0, 1].map(|at| gates[at].kubeconfig(&rig.planes[at]).display().to_string());
    rig.run(&[
        &format!("--kubeconfig={workload}"),
        &format!("--cluster-api-kubeconfig={management}"),
    ]);
    launch_replace_and_remove(&rig).await;
    assert!(writes.load(Ordering::Relaxed) > 100);

    terminate(rig.controller.take().unwrap()).await;
    rig.run(&["--disable-leader-election=false"]);
    rig.cloud().settings.boot_time = Duration::from_secs(3)..Duration::from_secs(4);
    rig.scale("web", 0).await;
    rig.apply([pool("default", json!({}))]).await;
    for (server, vms) in [(0, 1), (1, 2)] {
        rig.scale("web", vms as u32).await;
        until("a VM to boot", async || (rig.cloud().running() == vms).then_some(())).await;
        rig.planes[server].restart_api_server().await.unwrap();
        rig.reconnect_simulator().await;
        rig.await_running("web", vms).await;
    }
    rig.scale("web", 0).await;
    rig.await_nothing_left().await;
    assert_eq!(rig.cloud().started.len(), 2 * NODES + 2);
}
