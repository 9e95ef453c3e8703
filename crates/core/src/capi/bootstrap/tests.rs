use super::*;
use crate::capi::profile::tests::of_config;

fn kubeadm(arguments: Value) -> Value {
    json!({"joinConfiguration": {"nodeRegistration": {"kubeletExtraArgs": arguments}}})
}

#[test]
fn every_form_is_merged_into() {
    let arguments = [
        ("node-labels", "own=1,team=old"),
        ("register-with-taints", "a=b:NoSchedule"),
        ("max-pods", "50"),
    ];
    let map = json!(Labels::from_iter(arguments.map(|(name, value)| (name, value.into()))));
    let agent = json!({
        "nodeLabels": ["own=1", "team=old"],
        "nodeTaints": ["a=b:NoSchedule"],
        "kubeletArgs": ["max-pods=50"],
        "kubelet": {"extraArgs": ["--max-pods=50"]},
    });
    let templates = [
        ("KubeadmConfig", kubeadm(map.clone())),
        (
            "KubeadmConfig",
            kubeadm(json!(arguments.map(|(name, value)| json!({"name": name, "value": value})))),
        ),
        ("RKE2Config", json!({"agentConfig": agent})),
        ("KThreesConfig", json!({"agentConfig": agent})),
        ("EKSConfig", json!({"kubeletExtraArgs": map})),
        (
            "NodeadmConfig",
            json!({
                "kubelet": {
                    "config": {"maxPods": 50},
                    "flags": [
                        "--node-labels=own=1",
                        "--node-labels team=old",
                        "--register-with-taints=a=b:NoSchedule",
                    ],
                },
            }),
        ),
    ];
    let labels =
        serde_json::from_value(json!({"team": "new", "node-role.kubernetes.io/worker": ""}))
            .unwrap();
    let overrides =
        serde_json::from_value(json!({"evictionHard": {"memory.available": "1Gi"}})).unwrap();
    for (kind, template) in templates {
        let clone =
            ConfigSpec::new(&template, of_config(kind)).specialize(&labels, &[], &overrides);
        let spec = ConfigSpec::new(&clone, of_config(kind));
        assert_eq!(joined(&spec.labels(), '='), "own=1,team=new", "{clone}");
        assert_eq!(clone.to_string().matches("team").count(), 1, "{clone}");
        let taints: Vec<_> = spec.taints().iter().map(ToString::to_string).collect();
        assert_eq!(taints, ["a=b:NoSchedule", "karpenter.sh/unregistered:NoExecute"], "{clone}");
        assert_eq!(spec.argument(REGISTER_WITH_TAINTS).is_some(), spec.profile.taints.is_none());
        assert_eq!(spec.kubelet().max_pods, Some(50));
        assert_eq!(spec.kubelet().eviction_hard.value("memory.available"), Some("1Gi"));
        assert_eq!(spec.kubelet().eviction_hard.value("nodefs.available"), Some("10%"));
    }
}

#[test]
fn talos_gets_one_more_patch_without_the_taints_that_it_has() {
    let own = "machine:\n  kubelet:\n    extraConfig:\n      maxPods: 50\n      \
               registerWithTaints: [{key: a, effect: NoSchedule}]";
    let template = json!({"strategicPatches": [own]});
    let spec = ConfigSpec::new(&template, of_config("TalosConfig"));
    assert_eq!(spec.kubelet().max_pods, Some(50));
    let clone = spec.specialize(
        &Labels::from_iter([("team", "a".into())]),
        &spec.taints(),
        &Kubelet::default(),
    );
    let added = json!({
        "machine": {
            "nodeLabels": {"team": "a"},
            "kubelet": {"extraConfig": {"registerWithTaints": [Taint::unregistered()]}},
        },
    });
    assert_eq!(clone, json!({"strategicPatches": [own, added.to_string()]}));
}

#[test]
fn patch_files_count_in_name_order_and_arguments_replace_them() {
    let file =
        |name: &str, content: &str| json!({"path": format!("/patches/{name}"), "content": content});
    let mut template = kubeadm(json!({"system-reserved": "cpu=1"}));
    template["joinConfiguration"]["patches"] = json!({"directory": "/patches/"});
    template["files"] = json!([
        file(
            "kubeletconfiguration1+json.json",
            r#"[{"op": "add", "path": "/evictionHard/memory.available", "value": "5%"}]"#
        ),
        file(
            "kubeletconfiguration0+strategic.yaml",
            "maxPods: 30\nkubeReserved: {memory: 1Gi, cpu: 2}\n\
             systemReserved: {memory: 1Gi}\nevictionHard: {memory.available: 1Mi}"
        ),
        file("kube-apiserver.yaml", "maxPods: 1"),
        file("kubeletconfiguration2.yaml", "{{ broken"),
        json!({
            "path": "/patches/kubeletconfiguration3.yaml",
            "encoding": "base64",
            "content": "bWF4UG9kczogNDA=",
        }),
    ]);
    let expected = json!({
        "maxPods": 40,
        "kubeReserved": {"cpu": "2", "memory": "1Gi"},
        "systemReserved": {"cpu": "1"},
        "evictionHard": {"memory.available": "5%"},
    });
    assert_eq!(json!(ConfigSpec::new(&template, of_config("KubeadmConfig")).kubelet()), expected);
    let pinned = kubeadm(json!({"reserved-cpus": "0-1,4", "kube-reserved": "cpu=1"}));
    assert_eq!(
        json!(ConfigSpec::new(&pinned, of_config("KubeadmConfig")).kubelet()),
        json!({"systemReserved": {"cpu": "3"}})
    );
}
