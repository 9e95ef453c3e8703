//! Turns the objects that were read from files into the index of one cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{InputError, Manifests, changes, expand};
use crate::{
    api::{
        kind::{GroupKind, Kind},
        node_class::NodeClassSpec,
    },
    capi::{
        class::Resolution,
        cluster::Cluster,
        inventory::{Presence, ReadFrom, text},
    },
    catalog::azure,
    model::{Text, brief_list, keys, names::NamespacedName},
    state::{index::Index, pod::Stage},
};

pub const DEFAULT_REGION: &str = "eastus";

/// How to read the files as one cluster.
#[derive(Clone, Default)]
pub struct Setting {
    pub cluster: Option<NamespacedName>,
    pub region: Option<Text>,
}

pub struct Loaded {
    pub index: Index,
    pub cluster: Option<Text>,
    pub warnings: Vec<String>,
}

impl Manifests {
    /// Makes the workloads' pods and resolves the NodeClasses.
    pub fn load(mut self, setting: &Setting) -> Result<Loaded, InputError> {
        let cluster = self.choose_cluster(setting.cluster.as_ref())?;
        let deletes_class = self.deletions.iter().any(|it| it.kind == Kind::ClusterAPINodeClass);
        changes::apply(&mut self)?;
        self.check_class_references(deletes_class)?;
        expand::expand(&mut self)?;
        self.resolve_classes(cluster.as_deref(), setting);
        self.index.resolve_overlays();
        self.index.learn_from_nodes(Timestamp::MAX);
        process_budgets(&mut self.index);
        self.warnings.extend(self.skipped.warnings());
        self.warn_of_ignored_objects();
        Ok(Loaded { index: self.index, cluster, warnings: self.warnings })
    }

    /// Fills the inventory with the objects in the chosen Cluster's namespace.
    fn choose_cluster(
        &mut self,
        wanted: Option<&NamespacedName>,
    ) -> Result<Option<Text>, InputError> {
        let clusters =
            self.documents.iter().filter(|document| document.group_kind() == GroupKind::cluster());
        let mut names: Vec<_> =
            clusters.map(|cluster| cluster.metadata.namespaced_name()).collect();
        names.sort();
        names.dedup();
        let inventory = &mut self.index.inventory;
        inventory.origin = ReadFrom::Files;
        let cluster = match (wanted, names.as_slice()) {
            (Some(wanted), _) if names.contains(wanted) => wanted,
            (Some(wanted), _) => {
                return Err(InputError(format!("the files hold no Cluster {wanted}")));
            }
            (None, []) => return Ok(None),
            (None, [only]) => only,
            (None, _) => {
                return Err(InputError(format!(
                    "the files hold Clusters {}; pick one with --cluster",
                    brief_list(&names)
                )));
            }
        };
        let namespace = cluster.namespace();
        inventory.namespace = namespace.into();
        let mut elsewhere = Vec::new();
        for document in self.documents.drain(..) {
            if document.metadata.namespace == namespace {
                inventory.insert(document.into());
            } else {
                elsewhere.push(document);
            }
        }
        // A change that lacks its namespace would otherwise look like no change at all.
        for document in elsewhere.iter().filter(|document| document.metadata.uid.is_empty()) {
            let has_live_namesake = inventory.all(&document.group_kind()).any(|other| {
                other.metadata.name == document.metadata.name && !other.metadata.uid.is_empty()
            });
            if has_live_namesake {
                self.warnings.push(format!(
                    "{} is ignored: set its metadata.namespace to the Cluster's, {namespace}",
                    document.title()
                ));
            }
        }
        for secret in self.secrets.keys().filter(|secret| secret.namespace() == namespace) {
            inventory.secrets.insert(secret.name().into(), Presence::Present);
        }
        Ok(Some(cluster.name().into()))
    }

    /// Where the input has a running cluster's NodeClasses, a pool that lacks its own would launch
    /// nothing. Planning it on the built-in catalog would show a saving instead.
    fn check_class_references(&self, deletes_class: bool) -> Result<(), InputError> {
        let index = &self.index;
        let has_live_class = index.classes.values().any(|class| !class.metadata.uid.is_empty());
        for (name, pool) in index.our_pools().filter(|(_, pool)| !pool.metadata.is_deleting()) {
            let class = &pool.spec.template.spec.node_class_ref;
            let is_changed = deletes_class || has_live_class && pool.metadata.uid.is_empty();
            if is_changed && !index.classes.contains_key(&class.name) {
                return Err(InputError(format!(
                    "NodePool {name}: spec.template.spec.nodeClassRef: {} {} would not exist, so the \
                     pool could launch nothing; add it, or correct the name",
                    class.kind, class.name
                )));
            }
        }
        Ok(())
    }

    fn resolve_classes(&mut self, cluster: Option<&str>, setting: &Setting) {
        let Self { index, warnings, .. } = self;
        let cluster = cluster.and_then(|name| Cluster::find(&index.inventory, name).ok());
        let chosen_region = setting.region.clone().or_else(|| infer_region(index, cluster));
        let region = chosen_region.as_deref().unwrap_or(DEFAULT_REGION);
        let hint = if chosen_region.is_none() { "; choose another with --region" } else { "" };
        let built_in = format!("it is planned on the built-in Azure catalog for {region}{hint}");

        let catalogs = |name: &str| index.catalog(name);
        let mut classes = BTreeMap::new();
        for (name, class) in &index.classes {
            let resolution = match cluster {
                Some(cluster) => Resolution::of(&class.spec, cluster, &catalogs),
                None => Resolution::without_templates(&class.spec, region, &catalogs)
                    .only_sizes_like(&running_sizes(index, name), &class.spec),
            };
            let resolution = resolution.corrected_by(&class.status.learned);
            let kind = keys::NODE_CLASS_KIND;
            for blueprint in &resolution.status.blueprints {
                for warning in &blueprint.warnings {
                    warnings.push(format!("{kind} {name}: {}: {warning}", blueprint.name));
                }
            }
            if cluster.is_none() && class.spec.catalog_ref.is_none() {
                warnings.push(format!("{kind} {name}: the files hold no Cluster, so {built_in}"));
            }
            classes.insert(name.clone(), Arc::new(resolution));
        }
        let mut needs_substitute = false;
        for (name, pool) in &index.pools {
            let template = &pool.spec.template.spec;
            let class = &template.node_class_ref;
            if !class.is_ours() || !classes.contains_key(&class.name) {
                let state =
                    if class.is_ours() { "is not in the files" } else { "is another provider's" };
                warnings.push(format!(
                    "NodePool {name}: {} {} {state}, so {built_in}",
                    class.kind, class.name
                ));
                needs_substitute = true;
            }
            let required_keys = template.requirements.iter().map(|requirement| &requirement.key);
            let foreign: Vec<_> =
                required_keys.filter(|key| keys::is_from_another_provider(key)).collect();
            if !foreign.is_empty() {
                warnings.push(format!(
                    "NodePool {name}: no Azure size has {}, so any size is taken to match",
                    brief_list(foreign)
                ));
            }
        }
        let substitute = needs_substitute
            .then(|| Resolution::without_templates(&NodeClassSpec::default(), region, &catalogs));
        index.offers.classes = classes;
        index.offers.substitute = substitute.map(Arc::new);
    }

    fn warn_of_ignored_objects(&mut self) {
        for (key, buffer) in &self.index.buffers {
            if let Err(why) = self.index.resolve_buffer(buffer) {
                self.warnings.push(format!("CapacityBuffer {key} is ignored: {why}"));
            }
        }
        for (key, request) in self.index.open_requests() {
            if let Err(why) = self.index.missing_pods(request) {
                self.warnings.push(format!("ProvisioningRequest {key} is ignored: {why}"));
            }
        }
        for (name, catalog) in &self.index.catalogs {
            let spec = &catalog.spec;
            let has_commitments = !spec.reservations.is_empty() || !spec.savings_plans.is_empty();
            if has_commitments && !self.index.catalogs_in_use().any(|it| std::ptr::eq(it, spec)) {
                self.warnings.push(format!(
                    "InstanceCatalog {name}: its commitments are ignored, as no NodeClass names it \
                     in spec.catalogRef"
                ));
            }
        }
        for (dropped, winner) in &self.index.offers.overlays.conflicts {
            self.warnings.push(format!(
                "NodeOverlay {dropped} is ignored: it conflicts with {winner}, which has the same \
                 weight"
            ));
        }
    }
}

/// The Azure sizes of a NodeClass's nodes.
fn running_sizes(index: &Index, class: &str) -> Vec<&'static azure::Size> {
    let own = index.our_claims().filter(|claim| *claim.spec.node_class_ref.name == *class);
    let joined = own.filter(|claim| claim.status.node_name.is_some());
    let names: BTreeSet<_> =
        joined.filter_map(|claim| claim.metadata.labels.value(keys::INSTANCE_TYPE)).collect();
    names.into_iter().filter_map(azure::Size::named).collect()
}

/// Gives each PodDisruptionBudget that has no status the one that it would get.
fn process_budgets(index: &mut Index) {
    for (key, pdb) in &mut index.pdbs {
        let Some(selector) = pdb.selector.as_ref().filter(|_| pdb.unprocessed.is_some()) else {
            continue;
        };
        let mut expected = 0;
        let mut healthy = 0;
        for (_, pod) in index.pods.in_namespace(key.namespace()) {
            let is_live = pod.stage != Stage::Finished && pod.deleted.is_none();
            if is_live && selector.matches(&pod.identity.labels) {
                expected += 1;
                healthy += usize::from(pod.is_ready);
            }
        }
        pdb.process(expected, healthy);
    }
}

/// The Azure region of the Cluster or else of its Nodes, if the built-in catalog has that region.
fn infer_region(index: &Index, cluster: Option<Cluster>) -> Option<Text> {
    let infrastructure = cluster.and_then(|cluster| cluster.infrastructure().ok());
    let of_cluster = infrastructure.and_then(|document| text(&document.spec["location"]));
    let of_nodes = index.nodes.values().find_map(|node| node.metadata.labels.value(keys::REGION));
    let region = azure::region_name(of_cluster.or(of_nodes)?);
    azure::regions().any(|known| known == region).then_some(region)
}
