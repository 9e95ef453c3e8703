//! Reading and cloning a bootstrap config template by its profile.

mod entries;
mod kubelet_config;

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::{Value, json};

use self::entries::{joined, pairs};
use super::{
    azure::CLOUD_CONFIG_SUFFIX,
    inventory::{items, text},
};
use crate::{
    api::{
        node_class::Kubelet,
        profile::{BootstrapProfile, Slot},
    },
    model::{
        Text, keys,
        labels::Labels,
        path::{FieldPath, merge},
        taint::{self, Taint},
        traits::Traits,
    },
};

const NODE_LABELS: &str = "node-labels";
const REGISTER_WITH_TAINTS: &str = "register-with-taints";

/// A template's `spec.template.spec`.
pub struct ConfigSpec<'a> {
    spec: &'a Value,
    profile: &'a BootstrapProfile,
    /// What the profile's paths are in: the spec, or the sum of its patches.
    settings: Cow<'a, Value>,
}

/// One value per name: a list where the name is repeated.
fn gathered<'a>(
    named: impl Iterator<Item = (&'a str, Value)>,
) -> impl Iterator<Item = (&'a str, Value)> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    named.for_each(|(name, value)| all.entry(name).or_default().push(value));
    all.into_iter().map(|(name, mut values)| {
        (name, if values.len() == 1 { values.remove(0) } else { values.into() })
    })
}

/// A kubelet exits if it is told to register a Kubernetes label outside this set.
fn kubelet_may_set(key: &str) -> bool {
    !keys::in_domain(key, "kubernetes.io") && !keys::in_domain(key, "k8s.io")
        || keys::in_domain(key, "node.kubernetes.io")
        || keys::in_domain(key, "kubelet.kubernetes.io")
}

/// The Secrets that files and passwords are read from.
pub fn secrets(spec: &Value) -> impl Iterator<Item = Text> {
    let files = items(&spec["files"]).iter().map(|file| &file["contentFrom"]);
    let passwords = items(&spec["users"]).iter().map(|user| &user["passwdFrom"]);
    files.chain(passwords).filter_map(|source| text(&source["secret"]["name"])).map(Text::from)
}

/// Makes every file that is read from Secret `old` come from `key` of Secret `new`.
pub fn redirect_secret(spec: &mut Value, old: &str, new: &str, key: &str) {
    for file in spec.get_mut("files").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(secret) =
            file.pointer_mut("/contentFrom/secret").filter(|secret| secret["name"] == old)
        {
            *secret = json!({"name": new, "key": key});
        }
    }
}

impl<'a> ConfigSpec<'a> {
    pub fn new(spec: &'a Value, profile: &'a BootstrapProfile) -> Self {
        let sum = |field: &FieldPath| {
            let patches =
                items(field.get(spec)).iter().filter_map(text).flat_map(kubelet_config::documents);
            let mut sum = json!({});
            patches.filter(Value::is_object).for_each(|patch| merge(&mut sum, &patch));
            Cow::Owned(sum)
        };
        Self {
            spec,
            profile,
            settings: profile.patches_field.as_ref().map_or(Cow::Borrowed(spec), sum),
        }
    }

    pub fn takes_arguments(&self) -> bool {
        self.profile.kubelet_arguments.is_some()
    }

    /// If not, a node is open to any pod from when it joins until it is registered.
    pub fn takes_taints(&self) -> bool {
        self.takes_arguments() || self.profile.taints.is_some()
    }

    /// Only the node's registration is shown: files, commands and the rest often hold secrets.
    pub fn traits(&self) -> Traits {
        let (mut rest, slot) = (self.spec.clone(), self.profile.kubelet_arguments.as_ref());
        let arguments = slot.and_then(|slot| Some((&slot.field, slot.field.take(&mut rest)?)));
        FieldPath::from("files").take(&mut rest);
        let mut traits = Traits::of(&rest, &self.profile.public_fields);
        if let Some((field, arguments)) = &arguments {
            for (name, values) in
                gathered(entries::read(arguments).map(|(name, value)| (name, value.into())))
            {
                let is_secret = ["token", "secret", "password", "header", "url"]
                    .iter()
                    .any(|word| name.contains(word));
                let keep = if is_secret { Traits::conceal } else { Traits::show };
                keep(&mut traits, &format!("{field}.{name}"), &values);
            }
        }
        let files = items(&self.spec["files"]).iter().map(|file| {
            let mut copy = file.clone();
            // This Secret is named after the infrastructure template, and so changes its name with it.
            let secret = copy.pointer_mut("/contentFrom/secret/name");
            secret
                .filter(|name| text(name).is_some_and(|it| it.ends_with(CLOUD_CONFIG_SUFFIX)))
                .map(Value::take);
            (text(&file["path"]).unwrap_or_default(), copy)
        });
        gathered(files).for_each(|(path, files)| traits.conceal(&format!("files[{path}]"), &files));
        traits
    }

    fn slot(&self, slot: &Option<Slot>) -> &Value {
        slot.as_ref().map_or(&Value::Null, |slot| slot.field.get(&self.settings))
    }

    fn arguments(&self, name: &'static str) -> impl Iterator<Item = &str> {
        let all = entries::read(self.slot(&self.profile.kubelet_arguments));
        all.filter(move |(own, value)| *own == name && !value.is_empty()).map(|(_, value)| value)
    }

    fn argument(&self, name: &'static str) -> Option<&str> {
        self.arguments(name).last()
    }

    pub fn labels(&self) -> Labels {
        let argued = self.arguments(NODE_LABELS).flat_map(|list| pairs(list, '='));
        entries::read(self.slot(&self.profile.labels))
            .chain(argued)
            .map(|(key, value)| (key, value.into()))
            .collect()
    }

    pub fn taints(&self) -> Vec<Taint> {
        let mut taints = entries::read_taints(self.slot(&self.profile.taints));
        let argued =
            self.arguments(REGISTER_WITH_TAINTS).flat_map(entries::split).flat_map(str::parse);
        taint::merge(&mut taints, &argued.collect::<Vec<Taint>>());
        taints
    }

    /// An argument replaces the whole of the setting in the configuration.
    pub fn kubelet(&self) -> Kubelet {
        let embedded = self
            .profile
            .kubelet_config_field
            .as_ref()
            .map(|field| field.get(&self.settings).clone());
        let mut config = embedded.unwrap_or_default();
        kubelet_config::add_files(
            &mut config,
            self.spec,
            ["config", "config-dir"].map(|name| self.argument(name)),
        );
        let mut kubelet = kubelet_config::read(&config);
        kubelet.max_pods =
            self.argument("max-pods").and_then(|pods| pods.parse().ok()).or(kubelet.max_pods);
        for (name, reserved) in [
            ("kube-reserved", &mut kubelet.kube_reserved),
            ("system-reserved", &mut kubelet.system_reserved),
        ] {
            if let Some(list) = self.argument(name) {
                *reserved = pairs(list, '=')
                    .filter_map(|(key, amount)| Some((key, amount.parse().ok()?)))
                    .collect();
            }
        }
        if let Some(list) = self.argument("eviction-hard") {
            kubelet.eviction_hard =
                pairs(list, '<').map(|(key, value)| (key, value.into())).collect();
        }
        if let Some(set) = self.argument("reserved-cpus").or(text(&config["reservedSystemCPUs"])) {
            kubelet_config::reserve_cpu_set(&mut kubelet, set);
        }
        kubelet
    }

    /// The arguments that lay the NodeClass's settings over the template's.
    fn overrides(
        &self,
        over: &Kubelet,
    ) -> impl Iterator<Item = (&'static str, Option<String>)> + use<> {
        let own = self.kubelet();
        let mut merged = own.overridden_by(over);
        if own.eviction_hard.is_empty() {
            // Naming one signal turns off the kubelet's defaults for all the others.
            let defaults = "memory.available<100Mi,nodefs.available<10%,nodefs.inodesFree<5%,imagefs.available<15%";
            merged
                .eviction_hard
                .underlay(&pairs(defaults, '<').map(|(key, value)| (key, value.into())).collect());
        }
        let all = [
            ("max-pods", over.max_pods.map(|pods| pods.to_string())),
            (
                "kube-reserved",
                (!over.kube_reserved.is_empty()).then(|| joined(&merged.kube_reserved, '=')),
            ),
            (
                "system-reserved",
                (!over.system_reserved.is_empty()).then(|| joined(&merged.system_reserved, '=')),
            ),
            (
                "eviction-hard",
                (!over.eviction_hard.is_empty()).then(|| joined(&merged.eviction_hard, '<')),
            ),
        ];
        all.into_iter().filter(|(_, value)| value.is_some())
    }

    /// Adds labels, taints and the NodeClass's kubelet settings to what the template already has.
    pub fn specialize(&self, labels: &Labels, taints: &[Taint], over: &Kubelet) -> Value {
        let (profile, own_taints) = (self.profile, self.taints());
        let mut all_labels = self.labels();
        all_labels.retain(|key, _| !keys::describes_machine(key));
        // The cloud controller sets the instance type, as it does the zone.
        for (key, value) in
            labels.iter().filter(|(key, _)| kubelet_may_set(key) && *key != keys::INSTANCE_TYPE)
        {
            all_labels.insert(key.clone(), value.clone());
        }
        let mut all_taints = taints.to_vec();
        taint::merge(&mut all_taints, own_taints.iter().chain([&Taint::unregistered()]));

        let mut spec = json!(self.spec.as_object().cloned().unwrap_or_default());
        let Some(patches) = &profile.patches_field else {
            self.write(&mut spec, &all_labels, &all_taints, over);
            return spec;
        };
        // A patch's list is appended to the earlier ones, and a Node with a taint twice is refused.
        all_taints.retain(|taint| own_taints.iter().all(|own| !own.collides_with(taint)));
        let mut patch = json!({});
        self.write(&mut patch, &all_labels, &all_taints, over);
        *patches.slot(&mut spec) = items(patches.get(self.spec))
            .iter()
            .cloned()
            .chain([patch.to_string().into()])
            .collect();
        spec
    }

    fn write(&self, settings: &mut Value, labels: &Labels, taints: &[Taint], over: &Kubelet) {
        let profile = self.profile;
        if let Some(Slot { field, form }) = &profile.labels {
            let slot = field.slot(settings);
            slot.take();
            labels.iter().for_each(|(key, value)| entries::write(slot, *form, key, Some(value)));
        }
        if let Some(Slot { field, form }) = &profile.taints {
            *field.slot(settings) = entries::taints_as(*form, taints);
        }
        let Some(Slot { field, form }) = &profile.kubelet_arguments else { return };
        // An argument would override its slot, which now holds its entries.
        let listed_taints = || taints.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
        let registration = [
            (NODE_LABELS, profile.labels.is_none().then(|| joined(labels, '='))),
            (REGISTER_WITH_TAINTS, profile.taints.is_none().then(listed_taints)),
        ];
        for (name, value) in registration.into_iter().chain(self.overrides(over)) {
            if value.is_some() || !field.get(settings).is_null() {
                entries::write(field.slot(settings), *form, name, value.as_deref());
            }
        }
    }
}

#[cfg(test)]
mod tests {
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
        let agent = json!({"nodeLabels": ["own=1", "team=old"], "nodeTaints": ["a=b:NoSchedule"], "kubeletArgs": ["max-pods=50"], "kubelet": {"extraArgs": ["--max-pods=50"]}});
        let templates = [
            ("KubeadmConfig", kubeadm(map.clone())),
            (
                "KubeadmConfig",
                kubeadm(json!(
                    arguments.map(|(name, value)| json!({"name": name, "value": value}))
                )),
            ),
            ("RKE2Config", json!({"agentConfig": agent})),
            ("KThreesConfig", json!({"agentConfig": agent})),
            ("EKSConfig", json!({"kubeletExtraArgs": map})),
            (
                "NodeadmConfig",
                json!({"kubelet": {"config": {"maxPods": 50}, "flags": ["--node-labels=own=1", "--node-labels team=old", "--register-with-taints=a=b:NoSchedule"]}}),
            ),
        ];
        let labels =
            serde_json::from_value(json!({"team": "new", "node-role.kubernetes.io/worker": ""}))
                .unwrap();
        let over =
            serde_json::from_value(json!({"evictionHard": {"memory.available": "1Gi"}})).unwrap();
        for (kind, template) in templates {
            let clone = ConfigSpec::new(&template, of_config(kind)).specialize(&labels, &[], &over);
            let spec = ConfigSpec::new(&clone, of_config(kind));
            assert_eq!(joined(&spec.labels(), '='), "own=1,team=new", "{clone}");
            assert_eq!(clone.to_string().matches("team").count(), 1, "{clone}");
            let taints: Vec<_> = spec.taints().iter().map(ToString::to_string).collect();
            assert_eq!(
                taints,
                ["a=b:NoSchedule", "karpenter.sh/unregistered:NoExecute"],
                "{clone}"
            );
            assert_eq!(
                spec.argument(REGISTER_WITH_TAINTS).is_some(),
                spec.profile.taints.is_none()
            );
            assert_eq!(spec.kubelet().max_pods, Some(50));
            assert_eq!(spec.kubelet().eviction_hard.value("memory.available"), Some("1Gi"));
            assert_eq!(spec.kubelet().eviction_hard.value("nodefs.available"), Some("10%"));
        }
    }

    #[test]
    fn talos_gets_one_more_patch_without_the_taints_that_it_has() {
        let own = "machine:\n  kubelet:\n    extraConfig:\n      maxPods: 50\n      registerWithTaints: [{key: a, effect: NoSchedule}]";
        let template = json!({"strategicPatches": [own]});
        let spec = ConfigSpec::new(&template, of_config("TalosConfig"));
        assert_eq!(spec.kubelet().max_pods, Some(50));
        let clone = spec.specialize(
            &Labels::from_iter([("team", "a".into())]),
            &spec.taints(),
            &Kubelet::default(),
        );
        let added = json!({"machine": {"nodeLabels": {"team": "a"}, "kubelet": {"extraConfig": {"registerWithTaints": [Taint::unregistered()]}}}});
        assert_eq!(clone, json!({"strategicPatches": [own, added.to_string()]}));
    }

    #[test]
    fn patch_files_count_in_name_order_and_arguments_replace_them() {
        let file = |name: &str, content: &str| json!({"path": format!("/patches/{name}"), "content": content});
        let mut template = kubeadm(json!({"system-reserved": "cpu=1"}));
        template["joinConfiguration"]["patches"] = json!({"directory": "/patches/"});
        template["files"] = json!([
            file(
                "kubeletconfiguration1+json.json",
                r#"[{"op": "add", "path": "/evictionHard/memory.available", "value": "5%"}]"#
            ),
            file(
                "kubeletconfiguration0+strategic.yaml",
                "maxPods: 30\nkubeReserved: {memory: 1Gi, cpu: 2}\nsystemReserved: {memory: 1Gi}\nevictionHard: {memory.available: 1Mi}"
            ),
            file("kube-apiserver.yaml", "maxPods: 1"),
            file("kubeletconfiguration2.yaml", "{{ broken"),
            json!({"path": "/patches/kubeletconfiguration3.yaml", "encoding": "base64", "content": "bWF4UG9kczogNDA="}),
        ]);
        let expected = json!({"maxPods": 40, "kubeReserved": {"cpu": "2", "memory": "1Gi"}, "systemReserved": {"cpu": "1"}, "evictionHard": {"memory.available": "5%"}});
        assert_eq!(
            json!(ConfigSpec::new(&template, of_config("KubeadmConfig")).kubelet()),
            expected
        );
        let pinned = kubeadm(json!({"reserved-cpus": "0-1,4", "kube-reserved": "cpu=1"}));
        assert_eq!(
            json!(ConfigSpec::new(&pinned, of_config("KubeadmConfig")).kubelet()),
            json!({"systemReserved": {"cpu": "3"}})
        );
    }
}
