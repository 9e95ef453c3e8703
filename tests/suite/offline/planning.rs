//! One case for each rule of planning that the random clusters do not judge.

use serde_json::{Value, json};

use crate::support::{items, reference_data, run, text};

const CATALOG: &str = "
{apiVersion: karpenter.cluster.x-k8s.io/v1alpha1, kind: ClusterAPINodeClass, metadata: {name: c}, spec: {catalogRef: {name: c}}}
---
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: InstanceCatalog
metadata: {name: c}
spec:
  instanceTypes:
    - {name: small, capacity: {cpu: 2, memory: 8Gi}, volumeLimits: {disk.csi.azure.com: 2}, offerings: [{capacityType: on-demand, zones: [z-1, z-2, z-3], price: 0.1}]}
    - {name: medium, capacity: {cpu: 4, memory: 16Gi}, volumeLimits: {disk.csi.azure.com: 8}, offerings: [{capacityType: on-demand, zones: [z-1, z-2, z-3], price: 0.2}]}
    - name: large
      capacity: {cpu: 8, memory: 32Gi}
      offerings:
        - {capacityType: on-demand, zones: [z-1, z-2, z-3], price: 0.45}
        - {capacityType: reserved, zones: [z-1], price: 0.01, reservation: {id: r, count: 1}}
";

fn pool(name: &str, spec: &str, requirements: &str) -> String {
    let class = "{group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: c}";
    let template = format!("{{spec: {{nodeClassRef: {class}, requirements: [{requirements}]}}}}");
    format!(
        "{{apiVersion: karpenter.sh/v1, kind: NodePool, metadata: {{name: {name}}}, spec: \
         {{template: {template}, {spec}}}}}"
    )
}

const ON_DEMAND: &str = "{key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}";

fn workload(kind: &str, name: &str, own: &str, cpu: &str, pod: &str) -> String {
    let group = if kind == "Job" { "batch" } else { "apps" };
    let containers = format!("[{{name: c, resources: {{requests: {{cpu: {cpu}}}}}}}]");
    let template = format!(
        "{{metadata: {{labels: {{app: {name}}}}}, spec: {{containers: {containers}, {pod}}}}}"
    );
    format!(
        "{{apiVersion: {group}/v1, kind: {kind}, metadata: {{name: {name}}}, spec: {{template: \
         {template}, {own}}}}}"
    )
}

fn deployment(name: &str, replicas: u32, cpu: &str, pod: &str) -> String {
    workload("Deployment", name, &format!("replicas: {replicas}"), cpu, pod)
}

fn plan_with(flags: &[&str], documents: &[&str]) -> Value {
    run(
        &[&["plan", "-f", "-", "-o", "json"], flags].concat(),
        [&[CATALOG], documents].concat().join("\n---\n"),
    )
    .json()
}

/// Plans with one on-demand NodePool.
fn plan(documents: &[&str]) -> Value {
    plan_with(&[], &[&[pool("default", "", ON_DEMAND).as_str()], documents].concat())
}

/// Each claim's value of `field`, sorted.
fn all(plan: &Value, field: &str) -> Vec<String> {
    let mut values: Vec<_> =
        items(&plan["nodeClaims"]).iter().map(|claim| text(&claim[field]).to_string()).collect();
    values.sort();
    values
}

fn unplaced(plan: &Value) -> Vec<&str> {
    items(&plan["unschedulable"]).iter().map(|entry| text(&entry["pod"])).collect()
}

#[track_caller]
fn assert_reason(plan: &Value, parts: &[&str]) {
    let reason = text(&plan["unschedulable"][0]["reason"]);
    assert!(parts.iter().all(|part| reason.contains(part)), "{parts:?} in {reason:?}");
}

#[test]
fn at_equal_price_fewer_nodes_win_and_larger_sizes_stay_as_fallbacks() {
    for (replicas, nodes) in [(4, 1), (40, 10)] {
        let plan = plan(&[&deployment("web", replicas, "1", "")]);
        assert_eq!(all(&plan, "instanceType"), vec!["medium"; nodes]);
        assert_eq!(plan["nodeClaims"][0]["fallbackInstanceTypes"], json!(["large"]));
    }
}

#[test]
fn a_heavier_pool_is_used_whatever_it_costs_until_its_limit() {
    let large = format!(
        "{ON_DEMAND}, {{key: node.kubernetes.io/instance-type, operator: In, values: [large]}}"
    );
    let pools =
        [pool("dear", "weight: 10, limits: {nodes: 2}", &large), pool("cheap", "", ON_DEMAND)];
    for (replicas, expected) in [(1, &["dear"][..]), (20, &["cheap", "dear", "dear"])] {
        assert_eq!(
            all(
                &plan_with(&[], &[&pools[0], &pools[1], &deployment("web", replicas, "1", "")]),
                "nodePool"
            ),
            expected
        );
    }
}

#[test]
fn a_binding_limit_serves_higher_priority_first() {
    let low = deployment("a-low", 30, "1", "priority: 1");
    let high = deployment("z-high", 12, "1", "priority: 9");
    let plan = plan_with(&[], &[&pool("default", "limits: {cpu: 16}", ON_DEMAND), &low, &high]);
    assert_eq!(
        (unplaced(&plan).len(), unplaced(&plan).iter().all(|pod| pod.contains("low"))),
        (26, true)
    );
    assert_reason(&plan, &["NodePool default", "limit on cpu"]);
}

#[test]
fn a_limit_on_nodes_makes_them_larger() {
    let plan = plan_with(
        &[],
        &[&pool("default", "limits: {nodes: 2}", ON_DEMAND), &deployment("web", 16, "1", "")],
    );
    assert_eq!(
        (all(&plan, "instanceType"), unplaced(&plan)),
        (vec!["large".to_string(); 2], vec![])
    );
}

#[test]
fn a_reservation_is_used_up_and_no_further() {
    let plan = plan_with(&[], &[&pool("default", "", ""), &deployment("web", 12, "1", "")]);
    assert_eq!(all(&plan, "capacityType"), ["on-demand", "reserved"]);
}

#[test]
fn preferences_cost_money_until_they_cannot_be_met() {
    let term =
        "{topologyKey: topology.kubernetes.io/zone, labelSelector: {matchLabels: {app: web}}}";
    let apart = format!(
        "affinity: {{podAntiAffinity: {{preferredDuringSchedulingIgnoredDuringExecution: \
         [{{weight: 1, podAffinityTerm: {term}}}]}}}}"
    );
    let documents = [pool("default", "", ON_DEMAND), deployment("web", 12, "100m", &apart)];
    let with_policy =
        |policy| plan_with(&["--preference-policy", policy], &[&documents[0], &documents[1]]);
    assert_eq!(all(&with_policy("Respect"), "zone"), ["z-1", "z-2", "z-3"]);
    assert_eq!(
        (all(&with_policy("Ignore"), "zone").len(), unplaced(&with_policy("Respect")).len()),
        (1, 0)
    );
}

#[test]
fn node_terms_are_tried_in_order_and_preferences_by_weight() {
    let term = |zone| {
        format!(
            "{{matchExpressions: [{{key: topology.kubernetes.io/zone, operator: In, values: \
             [{zone}]}}]}}"
        )
    };
    let [none, second, third] = ["z-9", "z-2", "z-3"].map(term);
    let cases = [
        format!(
            "requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{none}, \
             {third}, {second}]}}"
        ),
        format!(
            "preferredDuringSchedulingIgnoredDuringExecution: [{{weight: 1, preference: \
             {second}}}, {{weight: 9, preference: {none}}}, {{weight: 5, preference: {third}}}]"
        ),
    ];
    for affinity in cases {
        assert_eq!(
            all(
                &plan(&[&deployment(
                    "web",
                    1,
                    "1",
                    &format!("affinity: {{nodeAffinity: {{{affinity}}}}}")
                )]),
                "zone"
            ),
            ["z-3"]
        );
    }
}

#[test]
fn min_values_keep_nodes_small_enough_or_are_waived_on_request() {
    let flexible = pool(
        "default",
        "",
        &format!(
            "{ON_DEMAND}, {{key: node.kubernetes.io/instance-type, operator: Exists, minValues: 3}}"
        ),
    );
    assert_eq!(
        all(&plan_with(&[], &[&flexible, &deployment("web", 20, "1", "")]), "instanceType"),
        vec!["small"; 10]
    );
    let big = deployment("big", 1, "3", "");
    assert_reason(
        &plan_with(&[], &[&flexible, &big]),
        &["minValues 3", "node.kubernetes.io/instance-type"],
    );
    assert_eq!(
        all(&plan_with(&["--min-values-policy=BestEffort"], &[&flexible, &big]), "instanceType"),
        ["medium"]
    );
}

#[test]
fn a_stateful_sets_disks_count_against_the_size() {
    let set = workload(
        "StatefulSet",
        "db",
        "replicas: 6, volumeClaimTemplates: [{metadata: {name: data}, spec: {}}]",
        "100m",
        "",
    );
    let plan = plan(&[&set]);
    assert_eq!(all(&plan, "instanceType"), ["medium"]);
    assert!(text(&plan["warnings"][0]).contains("StorageClass"));
}

#[test]
fn default_spreads_apply_to_pods_without_their_own() {
    let config = "podTopologySpread: {defaultConstraints: [{topologyKey: \
        topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}]}";
    let plan = plan_with(
        &["--scheduler-config", config],
        &[&pool("default", "", ON_DEMAND), &deployment("web", 3, "100m", "")],
    );
    assert_eq!(all(&plan, "zone"), ["z-1", "z-2", "z-3"]);
    run(&["plan", "-f", "-", "--scheduler-config", "podTopologySpred: {}"], "")
        .assert_exits(2, &["podTopologySpred"]);
}

#[test]
fn the_heaviest_overlay_wins_and_a_conflicting_one_is_dropped_whole() {
    let overlay = |name, spec| {
        format!(
            "{{apiVersion: karpenter.sh/v1alpha1, kind: NodeOverlay, metadata: {{name: {name}}}, \
             spec: {{requirements: [], {spec}}}}}"
        )
    };
    let overlays = [
        overlay("a", "weight: 5, price: '9', capacity: {example.com/x: 1}"),
        overlay("b", "weight: 5, priceAdjustment: '-50%'"),
        overlay("c", "price: '7'"),
    ];
    let plan = plan(&[&overlays[0], &overlays[1], &overlays[2], &deployment("web", 1, "1", "")]);
    assert_eq!(
        (&plan["pricePerHour"], &plan["nodeClaims"][0]["allocatable"]["example.com/x"]),
        (&json!(0.05), &Value::Null)
    );
    assert!(text(&plan["warnings"][0]).contains("NodeOverlay a"));
}

#[test]
fn admission_defaults_are_applied() {
    let bare = |extra: &str| {
        format!(
            "{{apiVersion: v1, kind: Pod, metadata: {{name: p}}, spec: {{containers: [{{name: \
             c}}], {extra}}}}}"
        )
    };
    let range = "{apiVersion: v1, kind: LimitRange, metadata: {name: r}, spec: {limits: [{type: \
        Container, default: {cpu: 3}}]}}";
    let runtime = "{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: kata}, \
        handler: kata, overhead: {podFixed: {cpu: 2}}}";
    let cases = [
        (vec![range], "", "3"),
        (vec![range, runtime], "runtimeClassName: kata", "5"),
        (vec![], "resources: {limits: {cpu: 6}}", "6"),
    ];
    for (others, extra, cpu) in cases {
        let planned = plan(&[&[bare(extra).as_str()], &others[..]].concat());
        assert_eq!(planned["nodeClaims"][0]["requests"]["cpu"], cpu);
    }
}

#[test]
fn a_dump_is_not_counted_twice() {
    let owned = |kind, name, owner_kind, owner, rest: &str| {
        let group = if kind == "Pod" { "v1" } else { "apps/v1" };
        let owners = format!(
            "[{{apiVersion: apps/v1, kind: {owner_kind}, name: {owner}, uid: u, controller: true}}]"
        );
        format!(
            "{{apiVersion: {group}, kind: {kind}, metadata: {{name: {name}, ownerReferences: \
             {owners}}}, spec: {{{rest}}}}}"
        )
    };
    let containers = "containers: [{name: c, resources: {requests: {cpu: 1}}}]";
    let plan = plan(&[
        "{apiVersion: v1, kind: Node, metadata: {name: old}, status: {allocatable: {cpu: 2, pods: \
         9}}}",
        &deployment("web", 3, "1", ""),
        &owned(
            "ReplicaSet",
            "web-5d",
            "Deployment",
            "web",
            &format!("replicas: 3, template: {{spec: {{{containers}}}}}"),
        ),
        &owned("Pod", "web-5d-x", "ReplicaSet", "web-5d", &format!("nodeName: old, {containers}")),
        &workload("Job", "once", "parallelism: 5, completions: 1", "1", ""),
        &workload("Job", "later", "suspend: true", "1", ""),
    ]);
    let new = items(&plan["nodeClaims"][0]["pods"]).iter();
    let mut pods: Vec<_> = new.chain(items(&plan["existingNodes"][0]["pods"])).map(text).collect();
    pods.sort();
    assert_eq!(
        (pods, all(&plan, "instanceType")),
        (vec!["default/once-0", "default/web-0", "default/web-1"], vec!["small".into()])
    );
}

#[test]
fn a_reason_names_what_is_at_fault() {
    let by_name = "affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: \
        {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [n]}]}]}}}";
    let cases = [
        ("64", "", &["64 cpu", "8 free"][..]),
        ("1", "nodeSelector: {team: blue}", &["team In [blue]", "no such label"]),
        (
            "1",
            "nodeSelector: {topology.kubernetes.io/zone: z-9}",
            &["topology.kubernetes.io/zone", "z-1, z-2, z-3"],
        ),
        ("1", by_name, &["matchFields"]),
        ("1", "resourceClaims: [{name: gpu}]", &["resource claim gpu", "set resourceClaimName"]),
        (
            "1",
            "volumes: [{name: v, persistentVolumeClaim: {claimName: gone}}]",
            &["PersistentVolumeClaim gone does not exist"],
        ),
    ];
    for (cpu, spec, parts) in cases {
        assert_reason(&plan(&[&deployment("web", 1, cpu, spec)]), parts);
    }
    let web = deployment("web", 1, "1", "");
    assert_reason(&plan_with(&[], &[&web]), &["no NodePool"]);
    assert_reason(
        &plan_with(&[], &[&web, &pool("fixed", "replicas: 2", "")]),
        &["NodePool fixed", "static"],
    );
    let nowhere = pool("p", "", "{key: kubernetes.io/arch, operator: In, values: [riscv]}");
    assert_reason(&plan_with(&[], &[&web, &nowhere]), &["kubernetes.io/arch In [riscv]", "amd64"]);
}

#[test]
fn surprising_azure_sizes_are_opt_in() {
    let chosen = |requirements| {
        let documents = [
            pool("p", "", requirements),
            deployment("web", 1, "1", "nodeSelector: {karpenter.azure.com/sku-family: B}"),
        ];
        run(
            &["plan", "-f", "-", "-o", "json", "--region", "West Europe"],
            documents.join("\n---\n"),
        )
        .json()
    };
    assert_reason(&chosen(""), &["sku-family In [B]", "size-class"]);
    for asking in [
        "{key: karpenter.azure.com/sku-family, operator: In, values: [B, D]}",
        "{key: karpenter.cluster.x-k8s.io/size-class, operator: In, values: [burstable]}",
    ] {
        assert!(all(&chosen(asking), "instanceType")[0].starts_with("Standard_B"));
    }
}

#[test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
fn every_upstream_manifest_plans() {
    let reference = reference_data();
    let folder = format!("{reference}/upstream/manifests");
    let fallback = format!("{folder}/azure-general-purpose.yaml");
    let web = deployment("probe", 3, "1", "tolerations: [{operator: Exists}]");
    for file in crate::support::files_in(&folder, "yaml") {
        let plan = run(
            &["plan", "-o", "json", "-f", &fallback, "-f", file.to_str().unwrap(), "-f", "-"],
            &web,
        )
        .json();
        assert!(
            !unplaced(&plan).iter().any(|pod| pod.contains("probe")),
            "{}: {plan}",
            file.display()
        );
        assert!(
            items(&plan["unschedulable"])
                .iter()
                .all(|entry| text(&entry["reason"]).contains("NodePool")),
            "{plan}"
        );
        assert!(
            items(&plan["warnings"])
                .iter()
                .any(|warning| text(warning).contains("built-in Azure catalog"))
        );
    }
}
