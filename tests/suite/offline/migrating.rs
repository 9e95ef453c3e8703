//! What `migrate` and `init` make of a cluster on fixed MachineDeployments.

use karpenter_capi_core::{
    model::keys,
    state::manifest::{Manifests, Selection, Setting},
};
use karpenter_capi_engine::migration::record::Record;
use karpenter_capi_simulator::objects::documents;
use serde_json::{Value, json};

use super::dump::pod;
use crate::support::{Outcome, items, merged, project, read, run, text};

#[derive(Clone)]
pub struct Fixed(pub Vec<Value>);

impl Fixed {
    /// The example's Cluster, without its MachineDeployment.
    pub fn new() -> Self {
        let mut objects = documents(&read(project("examples/cluster.yaml"))).unwrap();
        objects.truncate(2);
        Self(objects)
    }

    pub fn with(mut self, object: Value) -> Self {
        self.0.push(object);
        self
    }

    /// Adds the MachineDeployment `demo-NAME`, with these changes to its two templates.
    pub fn group(mut self, name: &str, vm: Value, bootstrap: Value) -> Self {
        let example =
            read(project("examples/cluster.yaml")).replace("demo-workers", &format!("demo-{name}"));
        let [_, _, deployment, machine, config] = documents(&example).unwrap().try_into().unwrap();
        let changed =
            |template, spec| merged(template, json!({"spec": {"template": {"spec": spec}}}));
        self.0.extend([deployment, changed(machine, vm), changed(config, bootstrap)]);
        self
    }

    fn node(mut self, name: &str, size: &str, metadata: Value, pods: Vec<Value>) -> Self {
        let labels =
            json!({keys::INSTANCE_TYPE: size, keys::REGION: "westeurope", keys::HOSTNAME: name});
        let status = json!({
            "capacity": {"cpu": 4, "memory": "15Gi", "pods": 110},
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        let metadata = merged(json!({"name": name, "labels": labels}), metadata);
        self.0.push(
            json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}),
        );
        for (at, patch) in pods.into_iter().enumerate() {
            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "controller": true});
            let running = json!({
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": format!("{name}-{at}"), "ownerReferences": [owner]},
                "spec": {"nodeName": name},
                "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
            });
            self.0.push(merged(merged(running, pod("250m", "256Mi")), patch));
        }
        self
    }

    pub fn run(&self, command: &[&str]) -> Outcome {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": self.0});
        run(&[command, &["-f", "-"]].concat(), list.to_string())
    }

    fn estimate(&self) -> Value {
        self.run(&["migrate", "-ojson"]).json()
    }
}

const SIZE: &str = "Standard_D4s_v5";

fn five_workers(pods: &[Value]) -> Fixed {
    let mut fixed = Fixed::new().group("a", json!({}), json!({}));
    for at in 0..5 {
        let own = if at == 0 { pods.to_vec() } else { vec![json!({})] };
        fixed = fixed.node(&format!("demo-a-x-{at}"), SIZE, json!({}), own);
    }
    fixed = fixed.node("control", SIZE, json!({"labels": {keys::CONTROL_PLANE_ROLE: ""}}), vec![]);
    let taints = json!([{"key": keys::CONTROL_PLANE_ROLE, "effect": "NoSchedule"}]);
    fixed.0.last_mut().unwrap()["spec"] = json!({"taints": taints});
    fixed
}

fn prices(estimate: &Value) -> [f64; 2] {
    ["Before", "After"].map(|it| estimate[format!("pricePerHour{it}")].as_f64().unwrap())
}

#[test]
fn workers_are_priced_with_their_disks_and_compared_with_a_plan_for_their_pods() {
    let fixed = five_workers(&[json!({})]);
    let estimate = fixed.estimate();
    let [before, after] = prices(&estimate);

    // The same pods, pending, under the proposed pools. And one node of the old size.
    let mut planned = Fixed::new().group("a", json!({}), json!({}));
    planned.0.extend(documents(text(&estimate["proposedPools"])).unwrap());
    let plan = |replicas: u32, selector: Value| {
        let template = merged(pod("250m", "256Mi"), json!({"spec": {"nodeSelector": selector}}));
        let spec = json!({"replicas": replicas, "template": template});
        let web = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec});
        planned.clone().with(web).run(&["plan", "-ojson"]).json()["pricePerHour"].as_f64().unwrap()
    };
    assert_eq!(after, plan(5, json!({})));
    assert!(
        (before - 5.0 * plan(1, json!({keys::INSTANCE_TYPE: SIZE}))).abs() < 1e-9,
        "{estimate:#}"
    );
    assert_eq!(json!([estimate["pods"], estimate["workers"][0]["name"]]), json!([5, "demo-a"]));

    assert!(fixed.run(&["migrate"]).stdout.contains("You would save"));
    assert!(fixed.run(&["migrate", "-ohtml"]).stdout.contains("MachineDeployment/demo-a"));
    fixed.run(&["plan"]).assert_exits(0, &["5 nodes", "`karpenter-capi migrate`"]);
    Fixed::new().run(&["migrate"]).assert_exits(2, &["no worker"]);
}

#[test]
fn no_saving_rests_on_a_pod_that_would_not_run_or_on_an_unknown_price() {
    let [all, _] = prices(&five_workers(&[json!({})]).estimate());
    let pinned = json!({"spec": {"nodeSelector": {keys::HOSTNAME: "demo-a-x-0"}}});
    let estimate = five_workers(&[pinned]).estimate();
    assert_eq!(estimate["keptWorkers"][0]["node"], "demo-a-x-0");
    assert!((prices(&estimate)[1] - all / 5.0).abs() < 1e-9, "{estimate:#}");

    let of_pool =
        json!({"annotations": {keys::OWNER_KIND: "MachinePool", keys::OWNER_NAME: "set"}});
    let mixed = five_workers(&[]).node("odd", "Homemade", json!({}), vec![json!({})]).node(
        "vm",
        SIZE,
        of_pool,
        vec![],
    );
    mixed.run(&["migrate"]).assert_exits(0, &["no price is known for Homemade"]);
    let estimate = mixed.estimate();
    let kinds: Vec<_> = items(&estimate["workers"])
        .iter()
        .map(|it| (text(&it["kind"]), it["pricePerHour"].is_number()))
        .collect();
    assert_eq!(kinds, [("MachineDeployment", true), ("MachinePool", true), ("Other", false)]);
}

#[test]
fn pods_that_block_lose_a_protection_or_are_expendable_are_listed() {
    let custom = json!([{"apiVersion": "a.io/v1", "kind": "Db", "name": "db", "controller": true}]);
    let volume =
        |source: Value| json!({"spec": {"volumes": [merged(json!({"name": "v"}), source)]}});
    let annotated = |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
    let cases = [
        (json!({}), None),
        (json!({"metadata": {"ownerReferences": null}}), Some("blocking")),
        (annotated(keys::SAFE_TO_EVICT, "false"), Some("blocking")),
        (json!({"spec": {"tolerations": [{"operator": "Exists"}]}}), Some("blocking")),
        (json!({"metadata": {"ownerReferences": custom}}), Some("losingProtection")),
        (json!({"metadata": {"namespace": "kube-system"}}), Some("losingProtection")),
        (volume(json!({"hostPath": {"path": "/a"}})), Some("losingProtection")),
        (volume(json!({"emptyDir": {}})), Some("losingProtection")),
        (volume(json!({"emptyDir": {"medium": "Memory"}})), None),
        (
            merged(volume(json!({"emptyDir": {}})), annotated(keys::SAFE_TO_EVICT_VOLUMES, "a,v")),
            None,
        ),
        (json!({"spec": {"priority": -11}}), Some("expendable")),
        (json!({"spec": {"priority": -10}}), None),
    ];
    let estimate = five_workers(&cases.clone().map(|(patch, _)| patch)).estimate();
    for (at, (patch, expected)) in cases.into_iter().enumerate() {
        let is_it = |remark: &Value| text(&remark["pod"]).ends_with(&format!("/demo-a-x-0-{at}"));
        let lists = ["blocking", "losingProtection", "expendable"].into_iter();
        let found: Vec<_> =
            lists.filter(|list| items(&estimate[*list]).iter().any(is_it)).collect();
        assert_eq!(found, Vec::from_iter(expected), "{patch}");
    }
}

fn requirements(yaml: &str) -> Vec<Value> {
    let pools = documents(yaml).unwrap().into_iter().filter(|it| it["kind"] == "NodePool");
    let summary = |pool: Value| {
        let values =
            items(&pool["spec"]["template"]["spec"]["requirements"]).iter().map(|it| &it["values"]);
        json!([pool["metadata"]["name"], values.take(2).collect::<Vec<_>>()])
    };
    pools.map(summary).collect()
}

#[test]
fn groups_that_differ_only_in_size_zone_or_spot_become_one_pool() {
    let taints = json!({"joinConfiguration": {"nodeRegistration": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}});
    let fixed = five_workers(&[json!({})])
        .group("b", json!({"vmSize": "Standard_L8s_v3", "failureDomain": "2"}), json!({}))
        .group("cheap", json!({"spotVMOptions": {}}), json!({}))
        .group("gpu", json!({"vmSize": "Standard_NC24ads_A100_v4"}), json!({}))
        .group("tainted", json!({}), taints);
    let gpu = json!(["gpu", [["on-demand"], ["A100"]]]);
    assert_eq!(
        requirements(&fixed.run(&["migrate", "-oyaml"]).stdout),
        [
            json!(["a", [["spot", "on-demand"], ["D", "E", "F", "L"]]]),
            gpu.clone(),
            json!(["tainted", [["on-demand"], ["D", "E", "F"]]]),
        ]
    );
    assert_eq!(fixed.estimate()["risks"][0]["kind"], "movedToSpot");

    let init = |from| fixed.run(&["init", "--from", from]).stdout;
    assert_eq!(requirements(&init("demo-cheap")), [json!(["cheap", [["spot"], ["D", "E", "F"]]])]);
    assert_eq!(requirements(&init("machinedeployment/demo-gpu")), [gpu]);
    let mut with_pool = fixed.clone();
    with_pool.0.extend(documents(&init("demo-gpu")).unwrap());
    let summary = with_pool.run(&["explain", "nodepool/gpu"]).stdout;
    assert!(summary.contains("cheapest is on-demand Standard_NC24ads_A100_v4"), "{summary}");
}

#[test]
fn a_migration_and_a_handover_are_read_as_they_were_stored() {
    let mut manifests = Manifests::default();
    let stored = read(project("tests/stored/format-5-under-way.yaml"));
    manifests.read("stored", stored.as_bytes(), Selection::Named).unwrap();
    let index = manifests.load(&Setting::default()).unwrap().index;
    let record = Record::of(&index.nodes["old"]).unwrap();
    assert_eq!(
        (record.machine_deployment.as_str(), record.displaced.unwrap().len()),
        ("demo-workers", 1)
    );
    let (_, handover) = index.handovers_on("old").next().unwrap();
    assert_eq!((handover.replica_set.as_str(), handover.ready), ("single-6d4cf56db6", 1));
}
