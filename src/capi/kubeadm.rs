//! What is particular to the kubeadm bootstrap provider.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    azure::CLOUD_CONFIG_SUFFIX,
    inventory::{items, text},
};
use crate::{
    api::node_class::Kubelet,
    model::{
        Text, keys,
        labels::Labels,
        map::SortedMap,
        quantity::Resources,
        taint::{self, Effect, Taint},
        traits::Traits,
    },
};

pub const TEMPLATE_KIND: &str = "KubeadmConfigTemplate";
const NODE_LABELS: &str = "node-labels";
const REGISTER_WITH_TAINTS: &str = "register-with-taints";

/// The spec of a KubeadmConfig.
#[derive(Clone, Copy)]
pub struct ConfigSpec<'a>(pub &'a Value);

fn pairs(list: &str, separator: char) -> impl Iterator<Item = (&str, &str)> {
    let entries = list.trim_matches(['"', '\'']).split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(move |entry| entry.split_once(separator).unwrap_or((entry, "")))
}

fn joined<V: std::fmt::Display>(entries: &SortedMap<V>, separator: char) -> String {
    entries.iter().map(|(key, value)| format!("{key}{separator}{value}")).collect::<Vec<_>>().join(",")
}

/// One value per name: a list where the name is repeated.
fn gathered<'a>(named: impl Iterator<Item = (&'a str, Value)>) -> impl Iterator<Item = (&'a str, Value)> {
    let mut all = std::collections::BTreeMap::<_, Vec<_>>::new();
    named.for_each(|(name, value)| all.entry(name).or_default().push(value));
    all.into_iter().map(|(name, mut values)| (name, if values.len() == 1 { values.remove(0) } else { values.into() }))
}

fn fields(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    value.as_object().into_iter().flatten().map(|(name, field)| (name.as_str(), field))
}

impl<'a> ConfigSpec<'a> {
    /// The ends of the paths that Cluster API fills in when a template is applied.
    pub const DEFAULTED: &'static [&'static str] = &["format", ".imagePullPolicy"];

    /// Only the node's registration is shown: files, commands and the rest often hold secrets.
    pub fn traits(self) -> Traits {
        const REGISTRATION: &str = "joinConfiguration.nodeRegistration";
        let mut traits = Traits::default();
        for (field, value) in fields(self.0).filter(|(field, _)| !["files", "joinConfiguration"].contains(field)) {
            traits.conceal(field, value);
        }
        for (field, value) in fields(&self.0["joinConfiguration"]).filter(|(field, _)| *field != "nodeRegistration") {
            traits.conceal(&format!("joinConfiguration.{field}"), value);
        }
        for (field, value) in fields(self.registration()).filter(|(field, _)| *field != "kubeletExtraArgs") {
            traits.show(&format!("{REGISTRATION}.{field}"), value);
        }
        let arguments = &self.registration()["kubeletExtraArgs"];
        let listed = items(arguments).iter().filter_map(|it| Some((text(&it["name"])?, &it["value"])));
        for (name, values) in gathered(fields(arguments).chain(listed).map(|(name, value)| (name, value.clone()))) {
            let is_secret = ["token", "secret", "password", "header", "url"].iter().any(|word| name.contains(word));
            let keep = if is_secret { Traits::conceal } else { Traits::show };
            keep(&mut traits, &format!("{REGISTRATION}.kubeletExtraArgs.{name}"), &values);
        }
        let files = items(&self.0["files"]).iter().map(|file| {
            let mut copy = file.clone();
            // This Secret is named after the infrastructure template, and so changes its name with it.
            let secret = copy.pointer_mut("/contentFrom/secret/name");
            secret.filter(|name| text(name).is_some_and(|it| it.ends_with(CLOUD_CONFIG_SUFFIX))).map(Value::take);
            (text(&file["path"]).unwrap_or_default(), copy)
        });
        gathered(files).for_each(|(path, files)| traits.conceal(&format!("files[{path}]"), &files));
        traits
    }

    fn registration(self) -> &'a Value {
        &self.0["joinConfiguration"]["nodeRegistration"]
    }

    /// The arguments are a map in v1beta1 and a list in v1beta2.
    fn argument(self, name: &str) -> &'a str {
        let arguments = &self.registration()["kubeletExtraArgs"];
        let listed = items(arguments).iter().find(|argument| argument["name"] == name);
        text(listed.map_or(&arguments[name], |argument| &argument["value"])).unwrap_or_default()
    }

    pub fn labels(self) -> Labels {
        pairs(self.argument(NODE_LABELS), '=').map(|(key, value)| (key, value.into())).collect()
    }

    pub fn taints(self) -> Vec<Taint> {
        let mut taints: Vec<_> = items(&self.registration()["taints"]).iter().flat_map(Taint::deserialize).collect();
        for (pair, effect) in pairs(self.argument(REGISTER_WITH_TAINTS), ':') {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            if let Ok(effect) = Effect::deserialize(Value::from(effect)) {
                taint::merge(&mut taints, [&Taint { value: value.into(), ..Taint::new(key, effect) }]);
            }
        }
        taints
    }

    pub fn kubelet(self) -> Kubelet {
        let reserved = |name| -> Resources {
            pairs(self.argument(name), '=').filter_map(|(key, amount)| Some((key, amount.parse().ok()?))).collect()
        };
        Kubelet {
            max_pods: self.argument("max-pods").parse().ok(),
            kube_reserved: reserved("kube-reserved"),
            system_reserved: reserved("system-reserved"),
            eviction_hard: pairs(self.argument("eviction-hard"), '<').map(|(key, value)| (key, value.into())).collect(),
        }
    }

    /// The Secrets that files and passwords are read from.
    pub fn secrets(self) -> impl Iterator<Item = Text> + 'a {
        let files = items(&self.0["files"]).iter().map(|file| &file["contentFrom"]);
        let passwords = items(&self.0["users"]).iter().map(|user| &user["passwdFrom"]);
        files.chain(passwords).filter_map(|source| text(&source["secret"]["name"])).map(Text::from)
    }
}

/// A kubelet exits if it is told to register a Kubernetes label outside this set.
fn kubelet_may_set(key: &str) -> bool {
    !keys::in_domain(key, "kubernetes.io") && !keys::in_domain(key, "k8s.io")
        || keys::in_domain(key, "node.kubernetes.io")
        || keys::in_domain(key, "kubelet.kubernetes.io")
}

#[derive(Clone, Copy)]
pub enum ArgumentForm {
    Map,
    List,
}

fn object_at<'a>(value: &'a mut Value, key: &str) -> &'a mut Value {
    if !value[key].is_object() {
        value[key] = json!({});
    }
    &mut value[key]
}

fn set_argument(arguments: &mut Value, name: &str, value: Option<String>) {
    match arguments {
        Value::Array(list) => {
            list.retain(|argument| argument["name"] != name);
            list.extend(value.map(|value| json!({"name": name, "value": value})));
        }
        Value::Object(map) => {
            map.remove(name);
            map.extend(value.map(|value| (name.into(), value.into())));
        }
        _ => {}
    }
}

/// Adds labels, taints and the NodeClass's kubelet settings to what the template already has.
pub fn specialize(
    spec: Map<String, Value>,
    form: ArgumentForm,
    labels: &Labels,
    taints: &[Taint],
    over: &Kubelet,
) -> Value {
    let mut spec = Value::Object(spec);
    let template = ConfigSpec(&spec);
    let mut all_labels = template.labels();
    all_labels.retain(|key, _| !keys::describes_machine(key));
    // The cloud controller sets the instance type, as it does the zone.
    for (key, value) in labels.iter().filter(|(key, _)| kubelet_may_set(key) && *key != keys::INSTANCE_TYPE) {
        all_labels.insert(key.clone(), value.clone());
    }
    let mut all_taints = taints.to_vec();
    taint::merge(&mut all_taints, template.taints().iter().chain([&Taint::unregistered()]));

    let mut merged = template.kubelet().overridden_by(over);
    if template.argument("eviction-hard").is_empty() {
        // Naming one signal turns off the kubelet's defaults for all the others.
        let defaults = "memory.available<100Mi,nodefs.available<10%,nodefs.inodesFree<5%,imagefs.available<15%";
        merged.eviction_hard.underlay(&pairs(defaults, '<').map(|(key, value)| (key, value.into())).collect());
    }
    let overrides = [
        ("max-pods", over.max_pods.map(|pods| pods.to_string())),
        ("kube-reserved", (!over.kube_reserved.is_empty()).then(|| joined(&merged.kube_reserved, '='))),
        ("system-reserved", (!over.system_reserved.is_empty()).then(|| joined(&merged.system_reserved, '='))),
        ("eviction-hard", (!over.eviction_hard.is_empty()).then(|| joined(&merged.eviction_hard, '<'))),
    ];

    let registration = object_at(object_at(&mut spec, "joinConfiguration"), "nodeRegistration");
    registration["taints"] = json!(all_taints);
    let arguments = &mut registration["kubeletExtraArgs"];
    if !arguments.is_array() && !arguments.is_object() {
        *arguments = match form {
            ArgumentForm::Map => json!({}),
            ArgumentForm::List => json!([]),
        };
    }
    set_argument(arguments, NODE_LABELS, Some(joined(&all_labels, '=')));
    // The argument would override the list, which now holds its taints.
    set_argument(arguments, REGISTER_WITH_TAINTS, None);
    for (name, value) in overrides.into_iter().filter(|(_, value)| value.is_some()) {
        set_argument(arguments, name, value);
    }
    spec
}

/// Makes every file that is read from Secret `old` come from `key` of Secret `new`.
pub fn redirect_secret(spec: &mut Value, old: &str, new: &str, key: &str) {
    for file in spec.get_mut("files").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(secret) = file.pointer_mut("/contentFrom/secret").filter(|secret| secret["name"] == old) {
            *secret = json!({"name": new, "key": key});
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_argument_forms_are_merged_into() {
        let arguments =
            [("node-labels", "own=1,team=old"), ("register-with-taints", "a=b:NoSchedule"), ("max-pods", "50")];
        let forms = [
            json!(Labels::from_iter(arguments.map(|(name, value)| (name, value.into())))),
            json!(arguments.map(|(name, value)| json!({"name": name, "value": value}))),
        ];
        let labels = serde_json::from_value(json!({"team": "new", "node-role.kubernetes.io/worker": ""})).unwrap();
        let over = serde_json::from_value(json!({"evictionHard": {"memory.available": "1Gi"}})).unwrap();
        for arguments in forms {
            let template = json!({"joinConfiguration": {"nodeRegistration": {"kubeletExtraArgs": arguments}}});
            let spec = specialize(template.as_object().unwrap().clone(), ArgumentForm::List, &labels, &[], &over);
            let spec = ConfigSpec(&spec);
            assert_eq!(spec.argument(NODE_LABELS), "own=1,team=new");
            assert_eq!(spec.argument(REGISTER_WITH_TAINTS), "");
            let taints: Vec<_> = spec.taints().iter().map(ToString::to_string).collect();
            assert_eq!(taints, ["a=b:NoSchedule", "karpenter.sh/unregistered:NoExecute"]);
            assert_eq!(spec.kubelet().max_pods, Some(50));
            assert_eq!(spec.kubelet().eviction_hard.value("memory.available"), Some("1Gi"));
            assert_eq!(spec.kubelet().eviction_hard.value("nodefs.available"), Some("10%"));
        }
    }
}
