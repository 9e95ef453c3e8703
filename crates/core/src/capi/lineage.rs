//! What a node was cloned from, by content. Claims store it, so that a later change shows as drift.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::inventory::Document;
use crate::{
    api::node_class::NodeClassSpec,
    model::{
        Text,
        names::digest,
        path::FieldPath,
        traits::{Change, Traits},
    },
};

/// Raise this number with any change to how traits are taken. Records of another format are then
/// written afresh, not compared.
const FORMAT: u32 = 1;
/// The ends of the paths that CAPZ and Cluster API fill in when a template is applied.
const DEFAULTED: [&str; 7] = [
    "identity",
    ".cachingType",
    ".lun",
    ".privateIPConfigs",
    "diagnostics",
    "format",
    ".imagePullPolicy",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    format: u32,
    pub version: String,
    infrastructure: Template,
    bootstrap: Template,
    kubelet: Traits,
    #[serde(default, skip_serializing_if = "Traits::is_empty")]
    images: Traits,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Template {
    /// A digest of the object's UID and generation. It is `None` for a file that no API server has
    /// seen.
    edition: Option<Text>,
    fields: Traits,
}

#[derive(Debug, PartialEq)]
pub enum Difference<'a> {
    Version(Change<'a>),
    Class(Change<'a>),
    Infrastructure(Change<'a>),
    Bootstrap(Change<'a>),
}

impl Template {
    fn new(document: &Document, fields: Traits) -> Self {
        let metadata = &document.metadata;
        if metadata.uid.is_empty() {
            return Self { edition: None, fields };
        }
        let edition = digest(format!("{}/{}", metadata.uid, metadata.generation).as_bytes());
        Self { edition: Some(format!("{edition:x}").into()), fields }
    }

    /// If nobody has written the object, what differs is a new API version or default that came
    /// with an upgrade.
    fn changes_to<'a>(&'a self, new: &'a Self) -> impl Iterator<Item = Change<'a>> {
        let is_rewritten = new.edition.is_none() || new.edition != self.edition;
        let awaits_default = move |change: &Change| {
            new.edition.is_none()
                && change.new.is_none()
                && DEFAULTED.iter().any(|end| change.field.ends_with(end))
        };
        self.fields
            .changes_to(&new.fields)
            .filter(move |change| is_rewritten && !awaits_default(change))
    }
}

impl Lineage {
    /// `templates` are the infrastructure template and the bootstrap template, in that order.
    pub fn new(version: &str, templates: [(&Document, Traits); 2], class: &NodeClassSpec) -> Self {
        let [infrastructure, bootstrap] =
            templates.map(|(document, fields)| Template::new(document, fields));
        let mut kubelet = Traits::default();
        kubelet.show("spec.kubelet", &json!(class.kubelet));
        let mut images = Traits::default();
        for image in &class.images {
            images.show(&format!("spec.images[{}].image", image.architecture), &image.image);
        }
        Self { format: FORMAT, version: version.into(), infrastructure, bootstrap, kubelet, images }
    }

    /// A hash that is the same for all nodes that are made alike, whatever the templates' names and
    /// the version.
    pub fn recipe(&self) -> Text {
        let content =
            json!([self.infrastructure.fields, self.bootstrap.fields, self.kubelet, self.images]);
        format!("{:08x}", digest(content.to_string().as_bytes()) >> 32).into()
    }

    pub fn read(stored: &str) -> Option<Self> {
        serde_json::from_str(stored).ok().filter(|lineage: &Self| lineage.format == FORMAT)
    }

    pub fn stored(&self) -> Text {
        json!(self).to_string().into()
    }

    /// `unused` are the infrastructure template's fields that do not reach the node.
    pub(super) fn difference<'a>(
        &'a self,
        new: &'a Self,
        arch: &str,
        unused: &[&FieldPath],
    ) -> Option<Difference<'a>> {
        if self.version != new.version {
            let change =
                Change { field: "version", old: Some(&self.version), new: Some(&new.version) };
            return Some(Difference::Version(change));
        }
        if let Some(change) = self.kubelet.changes_to(&new.kubelet).next() {
            return Some(Difference::Class(change));
        }
        let image_field = format!("spec.images[{arch}]");
        let is_to_image = |change: &Change| change.field.starts_with(&image_field);
        if let Some(change) = self.images.changes_to(&new.images).find(is_to_image) {
            return Some(Difference::Class(change));
        }
        let applies = |change: &Change| !unused.iter().any(|field| field.holds(change.field));
        if let Some(change) = self.infrastructure.changes_to(&new.infrastructure).find(applies) {
            return Some(Difference::Infrastructure(change));
        }
        self.bootstrap.changes_to(&new.bootstrap).next().map(Difference::Bootstrap)
    }
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_STANDARD};
    use serde_json::Value;

    use super::*;
    use crate::{
        api::catalog::CapacityType,
        capi::{
            azure::drop_throwaway_key,
            bootstrap::ConfigSpec,
            infrastructure::{MachineSpec, SizeSource},
            profile::tests::{of_config, of_machine},
        },
    };

    fn lineage(uid: &str, [machine, config]: [&Value; 2]) -> Lineage {
        let object: Document = serde_json::from_value(json!({"metadata": {"uid": uid}})).unwrap();
        let machine = MachineSpec { spec: machine, profile: of_machine("AzureMachine") };
        let traits = [
            machine.traits(SizeSource::FromCatalog, drop_throwaway_key),
            ConfigSpec::new(config, of_config("KubeadmConfig")).traits(),
        ];
        Lineage::read(
            &Lineage::new("v1.34.3", traits.map(|it| (&object, it)), &NodeClassSpec::default())
                .stored(),
        )
        .unwrap()
    }

    fn changed_field(
        old: [&Value; 2],
        new: [&Value; 2],
        uid: &str,
        capacity_type: CapacityType,
    ) -> Option<String> {
        let spot = FieldPath::from("spotVMOptions");
        let unused = if capacity_type == CapacityType::Spot { vec![] } else { vec![&spot] };
        match lineage("old", old).difference(&lineage(uid, new), "amd64", &unused)? {
            Difference::Infrastructure(change) | Difference::Bootstrap(change) => {
                Some(change.field.into())
            }
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn only_what_reaches_the_node_counts() {
        let key = |letter: &str, comment| {
            let text =
                format!("ssh-rsa AAAAB3NzaC1yc2EAAAADAQABAAABAQ{}{comment}\n", letter.repeat(342));
            json!({"sshPublicKey": BASE64_STANDARD.encode(text)})
        };
        let spot = |price| json!({"spotVMOptions": {"maxPrice": price}});
        let machines = [
            (json!({"vmSize": "a", "failureDomain": "1"}), json!({"vmSize": "b"}), None),
            (
                json!({"osDisk": {"diskSizeGB": 30}}),
                json!({"osDisk": {"diskSizeGB": 64}}),
                Some("osDisk.diskSizeGB"),
            ),
            (key("a", ""), key("b", ""), None),
            (key("a", " me@work"), key("b", " me@work"), Some("sshPublicKey")),
            (
                json!({"systemAssignedIdentityRole": {"name": "a"}}),
                json!({"systemAssignedIdentityRole": {"name": "b"}}),
                None,
            ),
            (json!({}), json!({"unheardOf": {"a": 1}}), Some("unheardOf")),
            (spot("1"), spot("2"), None),
        ];
        let none = json!({});
        for (old, new, field) in machines {
            assert_eq!(
                changed_field([&old, &none], [&new, &none], "new", CapacityType::OnDemand)
                    .as_deref(),
                field
            );
        }
        assert!(
            changed_field([&spot("1"), &none], [&spot("2"), &none], "new", CapacityType::Spot)
                .is_some()
        );

        let arguments = |arguments| {
            json!({
                "joinConfiguration": {"nodeRegistration": {"kubeletExtraArgs": arguments}},
            })
        };
        let file = |secret| {
            json!({
                "files": [{"path": "/a", "contentFrom": {"secret": {"name": secret, "key": "k"}}}],
            })
        };
        let verbosity = Some("joinConfiguration.nodeRegistration.kubeletExtraArgs.v");
        let configs = [
            (arguments(json!({"v": "2"})), arguments(json!([{"name": "v", "value": "2"}])), None),
            (
                arguments(json!({"v": "2"})),
                arguments(json!([{"name": "v", "value": "4"}])),
                verbosity,
            ),
            (file("old-azure-json"), file("new-azure-json"), None),
            (file("old"), file("new"), Some("files[/a]")),
            (
                json!({"preKubeadmCommands": ["a", "b"]}),
                json!({"preKubeadmCommands": ["b", "a"]}),
                Some("preKubeadmCommands"),
            ),
        ];
        for (old, new, field) in configs {
            assert_eq!(
                changed_field([&none, &old], [&none, &new], "new", CapacityType::OnDemand)
                    .as_deref(),
                field
            );
        }
    }

    #[test]
    fn a_servers_defaults_are_no_change() {
        let bare = json!({});
        let defaulted = json!({"osDisk": {"cachingType": "None"}});
        let none = json!({});
        assert_eq!(
            changed_field([&bare, &none], [&defaulted, &none], "old", CapacityType::Spot),
            None
        );
        assert_eq!(
            changed_field([&defaulted, &none], [&bare, &none], "", CapacityType::Spot),
            None
        );
        assert!(
            changed_field([&defaulted, &none], [&bare, &none], "new", CapacityType::Spot).is_some()
        );
    }

    #[test]
    fn nothing_that_may_be_secret_is_stored() {
        let machine = json!({
            "vmExtensions": [{"protectedSettings": {"a": "hunter2"}}],
            "unheardOf": "hunter2",
        });
        let config = json!({
            "files": [{"path": "/a", "content": "hunter2"}],
            "users": [{"passwd": "hunter2"}],
            "mounts": [["hunter2"]],
            "preKubeadmCommands": ["hunter2"],
            "joinConfiguration": {
                "discovery": {"bootstrapToken": {"token": "hunter2"}},
                "nodeRegistration": {
                    "kubeletExtraArgs": {
                        "manifest-url-header": "hunter2",
                        "some-token": "hunter2",
                    },
                },
            },
        });
        assert!(!lineage("a", [&machine, &config]).stored().contains("hunter2"));
    }
}
