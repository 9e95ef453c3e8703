//! Reading and cloning a bootstrap config template by its profile.

mod entries;
mod kubelet_config;
mod static_pods;
mod talos;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, collections::BTreeMap};

use json_patch::merge;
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
        path::FieldPath,
        quantity::Resources,
        taint::{self, Taint},
        traits::Traits,
    },
};

const NODE_LABELS: &str = "node-labels";
const REGISTER_WITH_TAINTS: &str = "register-with-taints";
const LINUX_EVICTION_HARD: &str = "memory.available<100Mi,nodefs.available<10%,\
                                   nodefs.inodesFree<5%,imagefs.available<15%,imagefs.inodesFree<5%";
const WINDOWS_EVICTION_HARD: &str =
    "memory.available<500Mi,nodefs.available<10%,imagefs.available<15%";
/// A KubeadmConfig of v1beta2 takes no longer value for an argument.
const MAX_ARGUMENT_BYTES: usize = 1024;
/// A kubelet argument whose name has one of these words may hold a secret.
const SECRET_WORDS: [&str; 5] = ["token", "secret", "password", "header", "url"];

/// A template's `spec.template.spec`.
pub struct ConfigSpec<'a> {
    spec: &'a Value,
    profile: &'a BootstrapProfile,
    /// The object that the profile's paths lead into: the spec, or all of its patches merged.
    settings: Cow<'a, Value>,
}

/// Gives each name one value, which is a list if the name is repeated.
fn group_by_name<'a>(
    named: impl Iterator<Item = (&'a str, Value)>,
) -> impl Iterator<Item = (&'a str, Value)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in named {
        groups.entry(name).or_default().push(value);
    }
    groups.into_iter().map(|(name, mut values)| {
        let value = if values.len() == 1 { values.remove(0) } else { values.into() };
        (name, value)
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
        if let Some(secret) = file.pointer_mut("/contentFrom/secret")
            && secret["name"] == old
        {
            *secret = json!({"name": new, "key": key});
        }
    }
}

impl<'a> ConfigSpec<'a> {
    pub fn new(spec: &'a Value, profile: &'a BootstrapProfile) -> Self {
        let Some(field) = &profile.patches_field else {
            return Self { spec, profile, settings: Cow::Borrowed(spec) };
        };
        let patches =
            items(field.get(spec)).iter().filter_map(text).flat_map(kubelet_config::documents);
        let mut merged = json!({});
        for patch in patches.filter(Value::is_object) {
            merge(&mut merged, &talos::as_machine_config(patch));
        }
        Self { spec, profile, settings: Cow::Owned(merged) }
    }

    pub fn takes_arguments(&self) -> bool {
        self.profile.kubelet_arguments.is_some()
    }

    /// Whether taints can be set at boot. Without them, any pod can land on a node between its
    /// joining and its registration.
    pub fn takes_taints(&self) -> bool {
        self.takes_arguments() || self.profile.taints.is_some()
    }

    /// The fields whose change drifts a node. Only the node's registration is stored in the clear,
    /// since files, commands and the rest often hold secrets.
    pub fn traits(&self) -> Traits {
        let mut rest = self.spec.clone();
        let slot = self.profile.kubelet_arguments.as_ref();
        let arguments = slot.and_then(|slot| Some((&slot.field, slot.field.take(&mut rest)?)));
        FieldPath::from("files").take(&mut rest);
        let mut traits = Traits::of(&rest, &self.profile.public_fields);
        if let Some((field, arguments)) = &arguments {
            let arguments = entries::read(arguments).map(|(name, value)| (name, value.into()));
            for (name, values) in group_by_name(arguments) {
                let path = format!("{field}.{name}");
                if SECRET_WORDS.iter().any(|word| name.contains(word)) {
                    traits.conceal(&path, &values);
                } else {
                    traits.show(&path, &values);
                }
            }
        }
        let files = items(&self.spec["files"]).iter().map(|file| {
            let mut copy = file.clone();
            // This Secret is named after the infrastructure template, and so changes its name with
            // it.
            if let Some(name) = copy.pointer_mut("/contentFrom/secret/name")
                && text(name).is_some_and(|name| name.ends_with(CLOUD_CONFIG_SUFFIX))
            {
                *name = Value::Null;
            }
            (text(&file["path"]).unwrap_or_default(), copy)
        });
        for (path, files) in group_by_name(files) {
            traits.conceal(&format!("files[{path}]"), &files);
        }
        traits
    }

    fn slot(&self, slot: &Option<Slot>) -> &Value {
        slot.as_ref().map_or(&Value::Null, |slot| slot.field.get(&self.settings))
    }

    fn arguments(&self, name: &'static str) -> impl Iterator<Item = &str> {
        let all = entries::read(self.slot(&self.profile.kubelet_arguments));
        all.filter(move |(key, value)| *key == name && !value.is_empty()).map(|(_, value)| value)
    }

    fn argument(&self, name: &'static str) -> Option<&str> {
        self.arguments(name).last()
    }

    pub fn labels(&self) -> Labels {
        let from_arguments = self.arguments(NODE_LABELS).flat_map(|list| pairs(list, '='));
        entries::read(self.slot(&self.profile.labels))
            .chain(from_arguments)
            .map(|(key, value)| (key, value.into()))
            .collect()
    }

    pub fn taints(&self) -> Vec<Taint> {
        let mut taints = entries::read_taints(self.slot(&self.profile.taints));
        let from_arguments =
            self.arguments(REGISTER_WITH_TAINTS).flat_map(entries::split).flat_map(str::parse);
        taint::merge(&mut taints, &from_arguments.collect::<Vec<Taint>>());
        taints
    }

    /// The template's kubelet settings. An argument replaces the whole of the same setting in the
    /// KubeletConfiguration.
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
            self.argument("config"),
            self.argument("config-dir"),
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

    /// What the template's static pods request together.
    pub fn static_pods(&self) -> Resources {
        static_pods::requests(self.spec, &self.settings)
    }

    /// The arguments that lay the NodeClass's settings over the template's.
    fn override_arguments(
        &self,
        overrides: &Kubelet,
        labels: &Labels,
    ) -> Vec<(&'static str, String)> {
        let from_template = self.kubelet();
        let mut merged = from_template.overridden_by(overrides);
        if from_template.eviction_hard.is_empty() {
            // Naming one signal turns off the kubelet's defaults for all the others.
            let is_windows = labels.is_windows();
            let defaults = if is_windows { WINDOWS_EVICTION_HARD } else { LINUX_EVICTION_HARD };
            let defaults = pairs(defaults, '<').map(|(key, value)| (key, value.into()));
            merged.eviction_hard.underlay(&defaults.collect());
        }
        let mut arguments = Vec::new();
        if let Some(max_pods) = overrides.max_pods {
            arguments.push(("max-pods", max_pods.to_string()));
        }
        if !overrides.kube_reserved.is_empty() {
            arguments.push(("kube-reserved", joined(&merged.kube_reserved, '=')));
        }
        if !overrides.system_reserved.is_empty() {
            arguments.push(("system-reserved", joined(&merged.system_reserved, '=')));
        }
        if !overrides.eviction_hard.is_empty() {
            arguments.push(("eviction-hard", joined(&merged.eviction_hard, '<')));
        }
        arguments
    }

    /// The labels that the kubelet registers its Node with. Those that an argument has no room for
    /// follow at registration, before any pod can come.
    fn labels_at_boot(&self, labels: &Labels) -> Labels {
        let mut chosen = self.labels();
        chosen.retain(|key, value| {
            let is_own_place = [keys::ZONE, keys::REGION].contains(&key)
                && labels.get(key).is_none_or(|planned| planned == value);
            !keys::describes_machine(key) || is_own_place
        });
        // The cloud controller sets the instance type, as it does the zone.
        let mut wanted: Vec<_> = labels
            .iter()
            .filter(|(key, _)| kubelet_may_set(key) && *key != keys::INSTANCE_TYPE)
            .collect();
        // A Node is found by its claim's label, and a template's value must not stay in force.
        wanted.sort_by_key(|(key, _)| (*key != keys::NODE_CLAIM, !chosen.contains(key)));
        let is_limited = self.profile.labels.is_none();
        for (key, value) in wanted {
            chosen.insert(key.clone(), value.clone());
            if is_limited
                && key != keys::NODE_CLAIM
                && joined(&chosen, '=').len() > MAX_ARGUMENT_BYTES
            {
                chosen.remove(key);
            }
        }
        chosen
    }

    /// Adds labels, taints and the NodeClass's kubelet settings to what the template already has.
    pub fn specialize(&self, labels: &Labels, taints: &[Taint], overrides: &Kubelet) -> Value {
        let all_labels = self.labels_at_boot(labels);
        let arguments = self.override_arguments(overrides, labels);
        let template_taints = self.taints();
        let mut all_taints = taints.to_vec();
        taint::merge(&mut all_taints, template_taints.iter().chain([&Taint::unregistered()]));

        let mut spec = json!(self.spec.as_object().cloned().unwrap_or_default());
        let Some(patches_field) = &self.profile.patches_field else {
            self.write(&mut spec, &all_labels, &all_taints, &arguments);
            return spec;
        };
        // A patch's list is appended to the earlier ones, and a Node with a taint twice is refused.
        all_taints.retain(|taint| !template_taints.iter().any(|other| other.collides_with(taint)));
        let mut patch = json!({});
        self.write(&mut patch, &all_labels, &all_taints, &arguments);
        let mut patches = items(patches_field.get(self.spec)).to_vec();
        if talos::has_own_documents(self.spec, &patches) {
            patches.extend(talos::as_documents(&patch).map(|it| it.to_string().into()));
        } else {
            patches.push(patch.to_string().into());
        }
        *patches_field.slot(&mut spec) = patches.into();
        spec
    }

    fn write(
        &self,
        settings: &mut Value,
        labels: &Labels,
        taints: &[Taint],
        arguments: &[(&str, String)],
    ) {
        let profile = self.profile;
        if let Some(Slot { field, form }) = &profile.labels {
            let slot = field.slot(settings);
            *slot = Value::Null;
            for (key, value) in labels.iter() {
                entries::write(slot, *form, key, Some(value));
            }
        }
        if let Some(Slot { field, form }) = &profile.taints {
            *field.slot(settings) = entries::taints_as(*form, taints);
        }
        let Some(Slot { field, form }) = &profile.kubelet_arguments else { return };
        let mut set_argument = |name: &str, value: Option<&str>| {
            if value.is_some() || !field.get(settings).is_null() {
                entries::write(field.slot(settings), *form, name, value);
            }
        };
        // Where labels or taints have a field of their own, the argument is removed. It would
        // override that field, which now holds the argument's entries too.
        if profile.labels.is_some() {
            set_argument(NODE_LABELS, None);
        } else {
            set_argument(NODE_LABELS, Some(&joined(labels, '=')));
        }
        if profile.taints.is_some() {
            set_argument(REGISTER_WITH_TAINTS, None);
        } else {
            let taints: Vec<_> = taints.iter().map(ToString::to_string).collect();
            set_argument(REGISTER_WITH_TAINTS, Some(&taints.join(",")));
        }
        for (name, value) in arguments {
            set_argument(name, Some(value));
        }
    }
}
