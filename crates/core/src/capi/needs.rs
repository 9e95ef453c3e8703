//! What the engine has to read before NodeClasses can be resolved.

use std::collections::BTreeSet;

use super::{cluster::Cluster, sources::Sources};
use crate::{
    api::{kind::GroupKind, node_class::NodeClassSpec},
    model::Text,
};

/// What must be watched or looked up to resolve some NodeClasses, as far as the inventory shows so
/// far.
#[derive(Debug, Default, PartialEq)]
pub struct Needs {
    pub kinds: BTreeSet<GroupKind>,
    pub infrastructure_machines: BTreeSet<GroupKind>,
    pub secrets: BTreeSet<Text>,
}

impl Needs {
    pub fn of<'a>(
        classes: impl Iterator<Item = &'a NodeClassSpec>,
        cluster: Option<Cluster>,
    ) -> Self {
        let kinds =
            [GroupKind::cluster(), GroupKind::machine_deployment(), GroupKind::machine_set()]
                .into();
        let mut needs = Self { kinds, ..Self::default() };
        let Some(cluster) = cluster else { return needs };
        needs.kinds.extend(cluster.infrastructure_ref().map(|reference| reference.kind));
        needs.kinds.extend(cluster.control_plane_ref().map(|reference| reference.kind));
        let valid = classes.filter(|class| class.validate().is_ok());
        let mut all: Vec<_> = valid.flat_map(|class| Sources::of_class(class, cluster)).collect();
        if all.is_empty() {
            // A first NodeClass would pick from these, and `init` checks them.
            all.extend(
                cluster.members(&GroupKind::machine_deployment()).map(Sources::of_deployment),
            );
        }
        for sources in all.into_iter().filter(Sources::is_supported) {
            needs.secrets.extend(sources.secrets(cluster));
            if let Some(template) = sources.infrastructure {
                needs.infrastructure_machines.insert(template.kind.of_clone());
                needs.kinds.insert(template.kind);
            }
            if let Some(template) = sources.bootstrap {
                needs.kinds.insert(template.kind);
            }
        }
        needs
    }
}
