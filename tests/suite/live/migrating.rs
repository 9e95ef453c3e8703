//! From a fixed MachineDeployment to NodePools, as the manual tells it.

use std::{path::Path, time::Duration};

use karpenter_capi::demo::{process::Process, setup::is_running};
use karpenter_capi_core::model::keys;
use karpenter_capi_simulator::objects::{documents, has_condition};
use serde_json::{Value, json};

use super::{
    handing_over::{at_least_one, starting_first},
    rig::*,
};
use crate::support::{PROGRAM, items, project, text};

const APPS: [&str; 4] = ["web", "db", "single", "plain"];

pub struct Fixed<'a> {
    pub deployment: &'a str,
    pub nodes: usize,
}

async fn old_nodes(rig: &Rig) -> Vec<Value> {
    let mut nodes = rig.list("Node").await;
    nodes.retain(|it| {
        it["metadata"]["labels"][keys::NODE_POOL].is_null() && name(it) != "control-plane"
    });
    nodes
}

/// The pods that kube-scheduler has at some time found no node for.
async fn pods_that_waited(rig: &Rig) -> Vec<Value> {
    let mut events = rig.list("Event").await;
    events.retain(|it| it["reason"] == "FailedScheduling");
    events
}

impl Fixed<'_> {
    async fn replicas(&self, rig: &Rig) -> usize {
        rig.get("MachineDeployment", self.deployment).await["spec"]["replicas"].as_u64().unwrap()
            as usize
    }

    async fn await_open_nodes(&self, rig: &Rig) {
        let is_open =
            |it: &Value| has_condition(it, "Ready") && items(&it["spec"]["taints"]).is_empty();
        until("the MachineDeployment's nodes", async || {
            let nodes = old_nodes(rig).await;
            (nodes.len() == self.nodes && nodes.iter().all(is_open)).then_some(())
        })
        .await;
    }

    fn replicas_of(&self, app: &str) -> usize {
        match app {
            "web" => 2 * self.nodes,
            "db" => 3,
            _ => 1,
        }
    }

    /// Fills the MachineDeployment with a StatefulSet, budgets and single replicas.
    pub async fn fill(&self, rig: &Rig) {
        rig.patch("MachineDeployment", self.deployment, json!({"spec": {"replicas": self.nodes}}))
            .await;
        self.await_open_nodes(rig).await;
        let scratch = json!({"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}});
        // As Calico's pods do, this one tolerates a cordon.
        let tolerations =
            ["NoSchedule", "NoExecute"].map(|it| json!({"operator": "Exists", "effect": it}));
        let agent =
            json!({"spec": {"tolerations": tolerations, "nodeSelector": {keys::OS: "linux"}}});
        let one_at_a_time = |app| merged(pdb(app), json!({"spec": {"maxUnavailable": 1}}));
        rig.apply([
            deployment("web", self.replicas_of("web") as u32, json!({})),
            merged(deployment("db", 3, json!({})), json!({"kind": "StatefulSet"})),
            deployment("single", 1, starting_first()),
            deployment("plain", 1, merged(scratch, agent)),
            one_at_a_time("web"),
            one_at_a_time("db"),
            at_least_one("single"),
        ])
        .await;
        for app in APPS {
            rig.await_running(app, self.replicas_of(app)).await;
        }
    }

    fn start_retiring(&self, rig: &Rig) -> Process {
        let kubeconfig = format!("--kubeconfig={}", rig.planes[0].kubeconfig().display());
        let arguments = ["migrate", "--retire", self.deployment, "--batch-size=3", &kubeconfig];
        Process::start(Path::new(PROGRAM), arguments, rig.planes[0].file("migrate.log")).unwrap()
    }

    /// Kills the command once on the way. Returns what it printed after that.
    pub async fn retire(&self, rig: &Rig) -> String {
        let old: Vec<_> = old_nodes(rig).await.iter().map(name).collect();
        let first_pods: Vec<_> =
            rig.list("Pod").await.iter().map(|it| it["metadata"]["uid"].clone()).collect();
        let mut command = self.start_retiring(rig);
        let mut was_killed = false;
        let timeout = Duration::from_secs(120 + 30 * self.nodes as u64);
        let status = until_within(timeout, "the migration", async || {
            let pods = rig.list("Pod").await;
            let is_serving = |pod: &&Value| is_running(pod) && has_condition(pod, "Ready");
            for (app, may_be_down) in [("web", 1), ("db", 1), ("single", 0)] {
                let serving = pods
                    .iter()
                    .filter(is_serving)
                    .filter(|it| it["metadata"]["labels"]["app"] == app);
                assert!(
                    serving.count() + may_be_down >= self.replicas_of(app),
                    "{app}: {}",
                    command.log()
                );
            }
            for pod in pods.iter().filter(|pod| !first_pods.contains(&pod["metadata"]["uid"])) {
                assert!(!old.iter().any(|it| pod["spec"]["nodeName"] == *it), "{pod}");
            }
            if !was_killed && command.log().matches("moving pod").count() >= 4 {
                was_killed = true;
                command = self.start_retiring(rig);
            }
            command.exit_status()
        })
        .await;
        assert!(status.success() && was_killed, "{}", command.log());
        assert_eq!((self.replicas(rig).await, old_nodes(rig).await.len()), (0, 0));
        assert_eq!(pods_that_waited(rig).await, [Value::Null; 0]);
        for app in APPS {
            rig.await_running(app, self.replicas_of(app)).await;
        }
        command.log()
    }
}

/// Returns the proposed pools, after reading the cluster with rights to nothing else.
async fn estimate_with_nothing_installed(rig: &Rig) -> String {
    let reader = documents(
        "{apiVersion: v1, kind: ServiceAccount, metadata: {name: reader, namespace: default}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: reader},
 rules: [{apiGroups: ['*'], resources: ['*'], verbs: [get, list, watch]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: reader},
 roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: reader},
 subjects: [{kind: ServiceAccount, name: reader, namespace: default}]}",
    );
    let kubeconfig = rig.planes[0].as_service_account(&reader.unwrap()).await.unwrap();
    let outcome =
        ask(rig, &["migrate", "-ojson", &format!("--kubeconfig={}", kubeconfig.display())]).await;
    let estimate = outcome.json();
    assert_eq!(outcome.stderr, "");
    let [before, after] =
        ["Before", "After"].map(|it| estimate[format!("pricePerHour{it}")].as_f64().unwrap());
    assert!(0.0 < after && after < before / 2.0, "{estimate:#}");
    let workers = &estimate["workers"][0];
    assert_eq!(json!([workers["name"], workers["nodes"]]), json!(["demo-workers", 4]));
    assert_eq!(estimate["losingProtection"][0]["workload"], "default/plain");
    assert_eq!(estimate["blocking"], json!([]));
    text(&estimate["proposedPools"]).into()
}

async fn nothing_is_touched_while_it_is_unsafe(rig: &mut Rig) {
    const RETIRE: [&str; 3] = ["migrate", "--retire", "md/demo-workers"];
    ask(rig, &RETIRE).await.assert_exits(1, &["no controller renews"]);
    rig.run(&[]);
    logged(rig.controller.as_ref().unwrap(), &["status of NodePool"]).await;
    ask(rig, &["migrate", "--retire", "other"]).await.assert_exits(2, &["it has demo-workers"]);
    ask(rig, &["migrate", "--context=other"]).await.assert_exits(1, &["no context \"other\""]);

    let now = jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M:%S +0000 UTC").to_string();
    let metadata = json!({
        "name": "cluster-autoscaler-status",
        "namespace": "kube-system",
        "annotations": {"cluster-autoscaler.kubernetes.io/last-updated": now},
    });
    rig.apply([json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})]).await;
    ask(rig, &RETIRE).await.assert_exits(1, &["cluster-autoscaler runs"]);
    rig.delete("ConfigMap", "kube-system/cluster-autoscaler-status").await;

    rig.patch("Cluster", "demo", json!({"spec": {"paused": true}})).await;
    ask(rig, &RETIRE).await.assert_exits(1, &["is paused"]);
    rig.patch("Cluster", "demo", json!({"spec": {"paused": false}})).await;
    assert!(old_nodes(rig).await.iter().all(|node| node["spec"]["unschedulable"].is_null()));
}

/// Flux holds the count of two empty nodes.
async fn a_held_count_waits_for_a_commit_and_can_be_undone(rig: &Rig, fixed: &Fixed<'_>) {
    let path = rig.management.path("MachineDeployment", fixed.deployment).await.unwrap();
    let commit = async |replicas: usize| {
        let object = example("cluster", "MachineDeployment");
        let object = merged(object, json!({"spec": {"replicas": replicas}}));
        let path = format!("{path}?fieldManager=kustomize-controller&force=true");
        rig.management.send(http::Method::PATCH, &path, &object).await.unwrap();
    };
    commit(fixed.nodes).await;
    fixed.await_open_nodes(rig).await;
    let command = fixed.start_retiring(rig);
    logged(&command, &["which Flux holds, from 2 to 0"]).await;
    assert_eq!(fixed.replicas(rig).await, 2);
    drop(command);

    ask(rig, &["migrate", "--undo", fixed.deployment]).await.assert_exits(0, &[]);
    fixed.await_open_nodes(rig).await;
    let left = json!([rig.list("Machine").await, old_nodes(rig).await].map(|all| {
        all.iter().map(|it| it["metadata"]["annotations"].clone()).collect::<Vec<_>>()
    }));
    assert!(
        ![keys::DELETE_MACHINE, keys::MIGRATION].iter().any(|it| left.to_string().contains(it))
    );
}

#[tokio::test]
async fn a_fixed_cluster_is_priced_and_emptied_and_no_pod_waits_for_a_vm() {
    let mut rig = Rig::prepare(Setup { own_crds: Vec::new(), ..Setup::default() }).await;
    rig.simulator.as_mut().unwrap().scale_deployments(&rig.management);
    let fixed = Fixed { deployment: "demo-workers", nodes: 4 };
    fixed.fill(&rig).await;
    let pools = estimate_with_nothing_installed(&rig).await;
    rig.workload.install_crds(&crds_in(project("crds"))).await.unwrap();
    rig.workload.apply_yaml(&pools).await.unwrap();
    nothing_is_touched_while_it_is_unsafe(&mut rig).await;

    rig.cloud().settings.boot_time = Duration::from_secs(4)..Duration::from_secs(5);
    let log = fixed.retire(&rig).await;
    assert!(log.contains("from 1 to 0"), "{log}");

    rig.cloud().settings.boot_time = Duration::ZERO..Duration::from_millis(1);
    let undone = ask(&rig, &["migrate", "--undo", "demo-workers"]).await;
    assert!(undone.stdout.contains("from 0 to 4"), "{undone:?}");
    a_held_count_waits_for_a_commit_and_can_be_undone(&rig, &Fixed { nodes: 2, ..fixed }).await;
}
