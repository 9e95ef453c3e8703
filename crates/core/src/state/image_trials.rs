//! What a NodeClass would offer if it said more about its image.

use std::sync::Arc;

use super::index::Index;
use crate::{
    api::node_class::{DiskController, Image, NodeClassSpec},
    capi::{class::Resolution, cluster::Cluster},
    catalog::InstanceTypes,
};

pub struct ImageTrial {
    /// The change to the NodeClass, as advice.
    pub advice: String,
    pub instance_type_sets: Vec<Arc<InstanceTypes>>,
}

fn declaring(class: &NodeClassSpec, controllers: &[DiskController]) -> NodeClassSpec {
    let mut image = class.image_for("amd64").cloned().unwrap_or(Image {
        architecture: "amd64".into(),
        image: serde_json::Value::Null,
        hyper_v_generations: Vec::new(),
        disk_controllers: Vec::new(),
    });
    image.hyper_v_generations = vec![2];
    if !controllers.is_empty() {
        image.disk_controllers = controllers.to_vec();
    }
    let others = class.images.iter().filter(|other| other.architecture != image.architecture);
    NodeClassSpec { images: others.cloned().chain([image.clone()]).collect(), ..class.clone() }
}

impl Index {
    /// The trials for a pool on Azure, with the one that claims least first.
    pub fn image_trials(&self, pool: &str) -> Option<Vec<ImageTrial>> {
        let reference = &self.pools.get(pool)?.spec.template.spec.node_class_ref;
        let class = &self.classes.get(&reference.name)?.spec;
        let resolution = self.resolution(reference).ok().filter(|it| it.region.is_some())?;
        let (_, cluster) = resolution.status.cluster.as_ref()?.split_once('/')?;
        let cluster = Cluster::find(&self.inventory, cluster).ok()?;
        let trial = |controllers: &[DiskController], what: &str, fields: &str| {
            let changed = declaring(class, controllers);
            ImageTrial {
                advice: format!(
                    "use an image of Hyper-V generation 2{what}, and say so in NodeClass {} with \
                     `images: [{{architecture: amd64, hyperVGenerations: [2]{fields}}}]`",
                    reference.name
                ),
                instance_type_sets: Resolution::of(&changed, cluster, &|name| self.catalog(name))
                    .instance_type_sets,
            }
        };
        let both = [DiskController::Scsi, DiskController::Nvme];
        Some(vec![
            trial(&[], "", ""),
            trial(&both, " that supports NVMe", ", diskControllers: [SCSI, NVMe]"),
        ])
    }
}
