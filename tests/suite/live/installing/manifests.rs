//! What Helm and Kustomize make of `config/`, before any server sees it.

use std::collections::BTreeSet;

use karpenter_capi_simulator::objects::documents;
use serde_json::{Value, json};

use super::{
    super::{manual::blocks, rig::crds_in},
    shell::{IMAGE, Shell, for_cluster},
};
use crate::support::{items, merged, project, read, run, text};

fn the<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects
        .iter()
        .find(|object| object["kind"] == kind)
        .unwrap_or_else(|| panic!("there is no {kind}"))
}

fn pod(objects: &[Value]) -> &Value {
    &the(objects, "Deployment")["spec"]["template"]["spec"]
}

fn load(file: &str) -> Vec<Value> {
    documents(&read(project(file))).unwrap()
}

/// Each rule that the objects give their ServiceAccount, with the namespace in which it holds.
fn grants(objects: &[Value]) -> BTreeSet<(String, String)> {
    let account = &the(objects, "ServiceAccount")["metadata"];
    let subject = json!({
        "kind": "ServiceAccount",
        "name": account["name"],
        "namespace": account["namespace"],
    });
    let mut all = BTreeSet::new();
    for binding in objects.iter().filter(|object| text(&object["kind"]).ends_with("RoleBinding")) {
        assert_eq!(binding["subjects"], json!([subject]));
        let wanted = &binding["roleRef"];
        let namespace = &binding["metadata"]["namespace"];
        let role = objects.iter().find(|role| {
            [&role["kind"], &role["metadata"]["name"], &role["metadata"]["namespace"]]
                == [&wanted["kind"], &wanted["name"], namespace]
        });
        all.extend(
            items(&role.unwrap()["rules"])
                .iter()
                .map(|rule| (text(namespace).into(), rule.to_string())),
        );
    }
    all
}

/// The released permissions of a placement, for a Cluster in the namespace `team`.
fn released(placement: &str) -> BTreeSet<(String, String)> {
    let file = if placement == "fleet" { "config/fleet-rbac.yaml" } else { "config/rbac.yaml" };
    let mut objects =
        documents(&read(project(file)).replace("namespace: default", "namespace: team")).unwrap();
    let is_managements =
        |it: &Value| it["kind"] == "ServiceAccount" || it["metadata"]["name"] != "karpenter-capi";
    objects.retain(|object| placement != "management" || is_managements(object));
    grants(&objects)
}

/// Leaves out the names and the settings, which the two tools give in different ways.
fn comparable(mut pod: Value) -> Value {
    let container =
        merged(pod["containers"][0].take(), json!({"args": null, "env": null, "envFrom": null}));
    _ = pod.pointer_mut("/volumes/1/configMap/name").map(Value::take);
    merged(pod, json!({"serviceAccountName": null, "containers": [container]}))
}

#[tokio::test]
async fn the_chart_and_the_overlays_agree_and_grant_what_is_released() {
    let shell = Shell::with(&["helm", "kustomize"]);
    let options = ["network-policy", "service-monitor"];
    for (placement, namespace) in
        [("self-managed", "kube-system"), ("management", "team"), ("fleet", "karpenter-capi")]
    {
        let mut values = json!({
            "placement": placement,
            "networkPolicy": {"enabled": true},
            "serviceMonitor": {"enabled": true},
        });
        let mut more = json!({
            "components": options.map(|name| format!("config/kustomize/components/{name}")),
        });
        if placement != "fleet" {
            (values["cluster"], more) =
                ("team/prod-1".into(), for_cluster("team/prod-1", &options));
        }
        if placement == "management" {
            more["namespace"] = namespace.into();
        }
        let both = [
            shell.template("karpenter-capi", namespace, values).await,
            shell.kustomize(placement, more).await,
        ];
        shell.run(&format!("helm lint --strict config/chart -n {namespace} -f values.json")).await;
        for objects in &both {
            assert_eq!(grants(objects), released(placement), "{placement}");
            assert_eq!(
                pod(objects)["serviceAccountName"],
                the(objects, "ServiceAccount")["metadata"]["name"]
            );
            let crds = objects.iter().filter(|object| object["kind"] == super::CRD);
            let due =
                if placement == "self-managed" { crds_in(project("crds")) } else { Vec::new() };
            // Both tools write 1.0 as 1.
            let spec = |crd: &Value| crd["spec"].to_string().replace(".0", "");
            assert!(
                crds.map(spec).eq(due.iter().map(spec)),
                "{placement} has other CRDs than it should"
            );
        }
        let [chart, overlay] = &both;
        assert_eq!(comparable(pod(chart).clone()), comparable(pod(overlay).clone()), "{placement}");
        for kind in
            ["Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy", "ServiceMonitor"]
        {
            let [one, other] = [chart, overlay].map(|objects| {
                assert_eq!(the(objects, kind)["metadata"]["namespace"], namespace, "{kind}");
                merged(the(objects, kind)["spec"].clone(), json!({"template": {"spec": null}}))
            });
            assert_eq!(one, other, "{kind} of {placement}");
        }
        let labels = &the(chart, "Deployment")["spec"]["template"]["metadata"]["labels"];
        assert_eq!(the(chart, "ServiceMonitor")["spec"]["selector"]["matchLabels"], *labels);
        assert_eq!(pod(chart)["containers"][0]["securityContext"]["readOnlyRootFilesystem"], true);
        assert_eq!(pod(chart)["priorityClassName"], "system-cluster-critical");
    }
    shell.run("helm lint --strict config/pools-chart").await;
}

#[tokio::test]
async fn two_clusters_of_one_namespace_share_no_object() {
    let shell = Shell::with(&["helm", "kustomize"]);
    let mut seen = BTreeSet::new();
    let page = read(project("docs/installing.md"));
    for cluster in ["prod", "test"] {
        let documented = blocks(&page, "yaml")[0]
            .replace("prod", cluster)
            .replace("karpenter-capi/config", "config");
        let values = json!({"placement": "management", "cluster": format!("team-a/{cluster}")});
        let overlay =
            shell.kustomize("management", documents(&documented).unwrap().remove(0)).await;
        for objects in [shell.template(cluster, "team-a", values).await, overlay] {
            assert_eq!(
                pod(&objects)["volumes"][0]["secret"]["secretName"],
                format!("{cluster}-kubeconfig")
            );
            assert_eq!(
                the(&objects, "Service")["spec"]["selector"]["app.kubernetes.io/instance"],
                cluster
            );
            assert!(
                grants(&objects)
                    .iter()
                    .all(|(namespace, _)| ["", "team-a"].contains(&namespace.as_str()))
            );
            assert!(
                objects
                    .iter()
                    .all(|it| seen.insert(format!("{} {}", it["kind"], it["metadata"]["name"])))
            );
        }
    }
}

#[tokio::test]
async fn values_stay_text() {
    let hostile = "a: \"b\"\n---\nkind: Secret # {{ .Release.Name }} $(HOME) <no value> é\\";
    let texts = json!({hostile: hostile});
    let rule = json!({"apiGroups": [hostile]});
    let values = json!({
        "placement": "fleet",
        "fleet": {"clusterSelector": hostile, "namespaces": ["1e3"]},
        "image": {"repository": "{{x}}#", "tag": "1.10"},
        "imagePullSecrets": [{"name": hostile}],
        "env": [{"name": "A", "value": hostile}],
        "priorityClassName": "null",
        "rbac": {"extraRules": [rule]},
        "podLabels": merged(texts.clone(), json!({"app.kubernetes.io/name": "other"})),
        "podAnnotations": texts,
        "nodeSelector": texts,
        "tolerations": [texts],
        "serviceMonitor": {"enabled": true, "labels": texts},
        "networkPolicy": {"enabled": true, "metricsFrom": [texts], "apiServers": [texts]},
    });
    let objects = Shell::with(&["helm"]).template("007", "123", values).await;
    let all = json!(objects).to_string();
    let quoted = json!(hostile).to_string();
    assert_eq!(all.matches(&quoted).count(), 17, "{all}");
    assert!(objects.iter().all(|object| object["kind"] != "Secret"));
    let deployment = the(&objects, "Deployment");
    let container = &pod(&objects)["containers"][0];
    assert!(
        items(&container["args"])
            .contains(&format!("--cluster-selector={}", hostile.replace('$', "$$")).into())
    );
    assert_eq!([&container["image"], &pod(&objects)["priorityClassName"]], ["{{x}}#:1.10", "null"]);
    assert_eq!(deployment["metadata"]["namespace"], "123");
    let labels = &deployment["spec"]["template"]["metadata"]["labels"];
    assert_eq!(
        [&labels["app.kubernetes.io/name"], &labels["app.kubernetes.io/instance"]],
        ["karpenter-capi", "007"]
    );
    assert!(grants(&objects).contains(&("1e3".into(), rule.to_string())));
}

#[tokio::test]
async fn every_setting_is_a_flag_that_run_accepts() {
    let spread =
        json!({"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"});
    let settings = json!({
        "batchIdleDuration": "500ms",
        "batchMaxDuration": "1m30s",
        "buyAhead": false,
        "featureGates": "NodeRepair=false,NodeOverlay=true",
        "kubeClientBurst": 0,
        "kubeClientQps": 50,
        "logLevel": "debug",
        "maxObjectsPerCluster": 2_000_000,
        "minValuesPolicy": "BestEffort",
        "podSteering": false,
        "preferencePolicy": "Ignore",
        "schedulerConfig": {"podTopologySpread": {"defaultConstraints": [spread]}},
    });
    let schema: Value =
        serde_json::from_str(&read(project("config/chart/values.schema.json"))).unwrap();
    let names = |map: &Value| map.as_object().unwrap().keys().cloned().collect::<BTreeSet<_>>();
    assert_eq!(names(&settings), names(&schema["properties"]["settings"]["properties"]));
    let objects = Shell::with(&["helm"])
        .template("a", "b", json!({"placement": "fleet", "settings": settings}))
        .await;
    let arguments: Vec<_> =
        items(&pod(&objects)["containers"][0]["args"]).iter().map(text).collect();
    assert!(
        arguments.contains(&"--max-objects-per-cluster=2000000")
            && arguments.contains(&"--pod-steering=false")
    );
    run(&arguments, "").assert_exits(1, &["no cluster to connect to"]);
}

#[tokio::test]
async fn bad_values_are_refused_by_name() {
    let shell = Shell::with(&["helm"]);
    let cases = [
        (json!({"image": {"repository": ""}}), "image.repository is not set; build"),
        (json!({"image": {"repository": "example.com:5000/a:1"}}), "move that to image.tag"),
        (json!({"cluster": "prod"}), "NAMESPACE/NAME"),
        (json!({"placement": "hub"}), "self-managed"),
        (json!({"placement": "fleet"}), "cluster is not for placement=fleet"),
        (json!({"fleet": {"namespaces": ["a"]}}), "need placement=fleet"),
        (json!({"placement": "management"}), "install with --namespace team"),
        (json!({"management": {"kubeconfigSecret": "a"}}), "needs placement=management"),
        (json!({"replica": 3}), "replica"),
        (json!({"settings": {"batchMaxDuration": "10"}}), "batchMaxDuration"),
        (json!({"settings": {"disableLeaderElection": true}}), "disableLeaderElection"),
    ];
    for (values, complaint) in cases {
        shell.set_values(merged(json!({"cluster": "team/prod"}), values));
        shell
            .attempt("helm template a config/chart -f values.json")
            .await
            .assert_exits(1, &[complaint]);
    }
    shell.set_values(json!({"cluster": "team/prod"}));
    let without_links =
        "cp -R config/chart/ copy && rm copy/definitions && helm template a ./copy -f values.json";
    shell.attempt(without_links).await.assert_exits(1, &["set installCRDs=false"]);
    shell.run("helm template a ./copy -f values.json --set installCRDs=false").await;
}

#[tokio::test]
async fn the_examples_for_kustomize_flux_and_argo_cd_build() {
    let shell = Shell::with(&["helm", "kustomize"]);
    let image = format!("{IMAGE}:{}", env!("CARGO_PKG_VERSION"));
    let build = async |example| {
        documents(&shell.run(&format!("kustomize build examples/{example}")).await).unwrap()
    };
    let private = build("private-cluster").await;
    let fleet = build("fleet").await;
    let ways_out = items(&the(&private, "NetworkPolicy")["spec"]["egress"]);
    assert!(
        ways_out
            .iter()
            .all(|rule| rule["ports"][0]["port"] == 53 || rule["to"][0]["ipBlock"].is_object())
    );

    let flux = the(&load("examples/flux/karpenter-capi.yaml"), "Kustomization")["spec"].clone();
    let flux =
        shell.kustomize("", json!({"resources": [flux["path"]], "images": flux["images"]})).await;
    assert_eq!(
        the(&flux, super::CRD)["metadata"]["annotations"]["kustomize.toolkit.fluxcd.io/prune"],
        "disabled"
    );

    let argo = load("examples/argo-cd/karpenter-capi.yaml")[0]["spec"].clone();
    assert_eq!(argo["source"]["path"], "config/chart");
    let values = argo["source"]["helm"]["valuesObject"].clone();
    let argo =
        shell.template("karpenter-capi", text(&argo["destination"]["namespace"]), values).await;
    for (objects, file) in
        [(private, "rbac"), (flux, "rbac"), (fleet, "fleet-rbac"), (argo, "fleet-rbac")]
    {
        assert_eq!(pod(&objects)["containers"][0]["image"], image);
        assert_eq!(grants(&objects), grants(&load(&format!("config/{file}.yaml"))));
    }
}
