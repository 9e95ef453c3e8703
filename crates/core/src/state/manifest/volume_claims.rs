//! Makes the PersistentVolumeClaims and StorageClasses that a cluster would have for pods in files.

use crate::{
    api::{
        pod::Pod,
        storage::{ClaimSpec, StorageClass, VolumeClaim},
    },
    catalog::azure::DISK_DRIVER,
    model::{Text, names::NamespacedName},
    state::volumes::Storage,
};

/// Creates the claims that controllers would create for a pod's volumes.
#[derive(Default)]
pub struct VolumeClaimMaker {
    /// The StorageClasses that the created claims name.
    class_names: Vec<Text>,
}

impl VolumeClaimMaker {
    /// Creates the claim unless it exists, and returns its name.
    pub fn ensure(
        &mut self,
        storage: &mut Storage,
        namespace: &str,
        name: String,
        spec: &ClaimSpec,
    ) -> Text {
        storage.claims.entry(NamespacedName::new(namespace, &name)).or_insert_with(|| {
            if let Some(class) = &spec.storage_class_name
                && !class.is_empty()
                && !self.class_names.contains(class)
            {
                self.class_names.push(class.clone());
            }
            VolumeClaim { spec: spec.clone(), ..VolumeClaim::default() }.into()
        });
        name.into()
    }

    /// Returns the names of a pod's claims, and creates those of its ephemeral volumes.
    pub fn for_pod(&mut self, storage: &mut Storage, key: &NamespacedName, pod: &Pod) -> Vec<Text> {
        let mut names = Vec::new();
        for volume in &pod.spec.volumes {
            if let Some(source) = &volume.persistent_volume_claim {
                names.push(source.claim_name.clone());
            } else if let Some(source) = &volume.ephemeral {
                let name = format!("{}-{}", key.name(), volume.name);
                let spec = &source.volume_claim_template.spec;
                names.push(self.ensure(storage, key.namespace(), name, spec));
            }
        }
        names
    }

    /// An application's manifests leave StorageClasses to the cluster. If the files have none, they
    /// are taken to be Azure's, whose disks wait for their first consumer.
    pub fn assume_classes(self, storage: &mut Storage, warnings: &mut Vec<String>) {
        if !storage.classes.is_empty() {
            return;
        }
        let needs_default =
            storage.claims.values().any(|claim| claim.class.is_none() && claim.volume.is_none());
        let mut assume = |name: Text, is_default: bool| {
            let mut class = StorageClass {
                provisioner: DISK_DRIVER.into(),
                volume_binding_mode: "WaitForFirstConsumer".into(),
                ..StorageClass::default()
            };
            let annotations = &mut class.metadata.annotations;
            annotations.set("storageclass.kubernetes.io/is-default-class", is_default.to_string());
            warnings.push(format!(
                "the files hold no StorageClass; {name} is taken to be Azure disks in any zone"
            ));
            storage.classes.insert(name, class.into());
        };
        for name in self.class_names {
            assume(name, false);
        }
        if needs_default {
            assume("(default)".into(), true);
        }
    }
}
