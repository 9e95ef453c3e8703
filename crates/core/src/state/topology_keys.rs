//! The labels by which storage drivers name a node's zone or region. A driver sets its own only once
//! it runs on a node, so they have to be foreseen for a node that is yet to be launched.

use std::collections::{BTreeMap, BTreeSet};

use super::index::Index;
use crate::{
    api::learned::TopologyKey,
    model::{Text, keys, labels::Labels},
};

const KNOWN: [(&str, &str); 8] = [
    ("topology.gke.io/zone", keys::ZONE),
    ("topology.ebs.csi.aws.com/zone", keys::ZONE),
    ("topology.cinder.csi.openstack.org/zone", keys::ZONE),
    ("topology.manila.csi.openstack.org/zone", keys::ZONE),
    ("topology.csi.vmware.com/k8s-zone", keys::ZONE),
    ("topology.csi.vmware.com/k8s-region", keys::REGION),
    ("csi.hetzner.cloud/location", keys::REGION),
    ("topology.diskplugin.csi.alibabacloud.com/zone", keys::ZONE),
];
/// This limit keeps the NodeClass small.
const MAX_LEARNED: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct TopologyKeys(Vec<TopologyKey>);

impl TopologyKeys {
    pub fn contains(&self, key: &str) -> bool {
        KNOWN.iter().any(|(known, _)| *known == key) || self.0.iter().any(|it| it.key == key)
    }

    /// The value that a driver will give `key`, on a node whose well-known labels `label` looks up.
    pub fn value<'a>(
        &'a self,
        key: &str,
        label: impl Fn(&str) -> Option<&'a str>,
    ) -> Option<&'a str> {
        match self.0.iter().find(|learned| learned.key == key) {
            Some(TopologyKey { same_as: Some(well_known), .. }) => label(well_known),
            Some(TopologyKey { by_zone, .. }) => by_zone.value(label(keys::ZONE)?),
            None => label(KNOWN.iter().find(|(known, _)| *known == key)?.1),
        }
    }
}

impl Index {
    pub fn topology_keys(&self) -> TopologyKeys {
        let classes = self.pools.values().map(|pool| &pool.spec.template.spec.node_class_ref.name);
        let learned = classes.filter_map(|class| self.learned(class));
        let by_key: BTreeMap<_, _> =
            learned.flat_map(|it| &it.topology_keys).map(|it| (&it.key, it)).collect();
        TopologyKeys(by_key.into_values().cloned().collect())
    }

    /// What is known of topology keys, brought up to date by the Nodes that have them now.
    pub(super) fn observe_topology_keys(&self) -> TopologyKeys {
        let storage = &self.storage;
        let of_volumes = storage.volumes.values().flat_map(|volume| &volume.terms);
        let of_classes = storage.classes.values().flat_map(|class| &class.terms);
        let mut in_use: BTreeSet<_> =
            of_volumes.chain(of_classes).flat_map(|it| it.keys()).collect();
        in_use.extend(storage.csi_nodes.values().flat_map(|node| &node.topology_keys));
        in_use
            .retain(|key| !keys::describes_machine(keys::canonical(key)) && *key != keys::HOSTNAME);

        let TopologyKeys(mut all) = self.topology_keys();
        for key in in_use.into_iter().take(MAX_LEARNED) {
            let nodes: Vec<_> = self
                .nodes
                .values()
                .map(|node| (&node.metadata.name, &node.metadata.labels))
                .filter(|(_, labels)| labels.contains(key))
                .collect();
            if nodes.is_empty() {
                continue;
            }
            let earlier = all.iter().position(|it| it.key == *key).map(|at| all.remove(at));
            all.extend(explain_key(key, &nodes, earlier.map(|it| it.by_zone).unwrap_or_default()));
        }
        all.sort_by(|a, b| a.key.cmp(&b.key));
        all.truncate(MAX_LEARNED);
        TopologyKeys(all)
    }
}

impl From<TopologyKeys> for Vec<TopologyKey> {
    fn from(TopologyKeys(learned): TopologyKeys) -> Self {
        learned
    }
}

/// Returns `None` for a key that follows from neither zone nor region, as a rack or a host does.
fn explain_key(key: &Text, nodes: &[(&Text, &Labels)], earlier: Labels) -> Option<TopologyKey> {
    for well_known in [keys::ZONE, keys::REGION] {
        let agreeing = nodes.iter().filter(|(_, labels)| labels.get(key) == labels.get(well_known));
        if agreeing.count() * 2 > nodes.len() {
            let same_as = Some(well_known.into());
            return Some(TopologyKey { key: key.clone(), same_as, by_zone: Labels::default() });
        }
    }
    let mut by_zone = Labels::default();
    for (name, labels) in nodes {
        let value = labels.get(key)?;
        let zone = labels.get(keys::ZONE)?;
        let names_host = value == *name || labels.get(keys::HOSTNAME) == Some(value);
        if names_host || by_zone.get(zone).is_some_and(|other| other != value) {
            return None;
        }
        by_zone.set(zone, value);
    }
    by_zone.underlay(&earlier);
    Some(TopologyKey { key: key.clone(), same_as: None, by_zone })
}
