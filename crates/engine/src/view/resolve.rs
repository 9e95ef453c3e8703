//! Resolving each NodeClass to its blueprints, and watching whatever that needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        kind::{GroupKind, Kind, Source},
        learned::Learned,
        meta::Meta,
        node_class::NodeClassSpec,
    },
    capi::{NotReady, class::Resolution, inventory::Presence, needs::Needs},
    model::{Text, keys, names::ClassName},
    state::fact::Row,
};

use crate::{
    protocol::{ApiError, Effect, Outcome},
    view::{Change, View},
};

/// A NodeClass can name any number of kinds, so the watches are capped.
const MAX_WATCHES: usize = 64;

#[derive(Default)]
pub struct Resolving {
    /// Something that a NodeClass depends on has changed.
    is_due: bool,
    /// A pool or an overlay has changed, which leaves the NodeClasses as they are.
    have_pools_changed: bool,
    has_finished_once: bool,
    /// The Secrets that templates name. Only their existence is checked.
    secrets: BTreeSet<Text>,
    secrets_checked_at: BTreeMap<Text, Duration>,
}

/// What has to be read before the NodeClasses can be resolved.
#[derive(Default)]
pub struct Wanted {
    pub watch_changes: Vec<Effect>,
    pub new_secrets: Vec<Text>,
}

fn has_new_spec(old: Option<&Meta>, new: &Meta) -> bool {
    old.is_none_or(|old| {
        old.uid != new.uid
            || old.generation != new.generation
            || old.is_deleting() != new.is_deleting()
    })
}

impl View {
    /// Whether every watch has listed its objects or failed to, and the NodeClasses were resolved.
    pub fn has_synced(&self) -> bool {
        self.resolving.has_finished_once
    }

    /// Whether the resolved NodeClasses are out of date. Nothing that rests on them is decided then.
    pub fn is_resolving(&self) -> bool {
        self.resolving.is_due
    }

    pub fn resolve_again(&mut self) {
        self.resolving.is_due = true;
    }

    /// Notes whether the change deletes a pool, or outdates the NodeClasses or the overlays.
    pub fn note_change(&mut self, change: Change) {
        self.pool_renames.on_change(&self.index, change, self.now.uptime);
        let index = &self.index;
        let name = change.key.name();
        let Resolving { is_due, have_pools_changed, .. } = &mut self.resolving;
        match (change.source, change.new) {
            (_, Some(Row::Document(new))) => {
                let all = index.inventory.documents.get(&new.group_kind());
                *is_due |= all.and_then(|all| all.get(name)) != Some(new);
            }
            (_, Some(Row::Class(new))) => {
                *is_due |=
                    has_new_spec(index.classes.get(name).map(|it| &it.metadata), &new.metadata);
            }
            (_, Some(Row::Catalog(new))) => {
                *is_due |=
                    has_new_spec(index.catalogs.get(name).map(|it| &it.metadata), &new.metadata);
            }
            (_, Some(Row::Overlay(new))) => {
                let old = index.overlays.get(name).map(|old| &old.metadata);
                *have_pools_changed |= has_new_spec(old, &new.metadata);
            }
            (_, Some(Row::Pool(new))) => {
                let old = index.pools.get(name).map(|old| &old.metadata);
                // A deleted pool's finalizers say whether its nodes go with it.
                *have_pools_changed |=
                    new.metadata.is_deleting() || has_new_spec(old, &new.metadata);
            }
            (Source::Workload(Kind::NodePool | Kind::NodeOverlay), None) => {
                *have_pools_changed = true;
            }
            (Source::Workload(Kind::ClusterAPINodeClass | Kind::InstanceCatalog), None) => {
                *is_due = true;
            }
            (Source::Management(kind), None) => *is_due |= *kind != GroupKind::machine(),
            _ => {}
        }
    }

    /// Works out what the NodeClasses refer to now.
    pub fn update_wanted(&mut self) -> Wanted {
        let Some(cluster_name) = &self.cluster_name else { return Wanted::default() };
        // This comes first, since a template that can be read again may name Secrets to look up.
        let mut unreadable = BTreeMap::new();
        for (source, problem) in self.watches.problems() {
            if let Source::Management(kind) | Source::Infrastructure(kind) = source {
                unreadable.insert(kind.clone(), problem.clone());
            }
        }
        self.index.inventory.unreadable = unreadable;
        if cluster_name.is_err() {
            return Wanted::default();
        }
        let classes = self.index.classes.values().map(|class| &class.spec);
        let Needs { kinds, infrastructure_machines, secrets, .. } =
            Needs::of(classes, self.cluster().ok());
        let machines: BTreeSet<_> = self.launched_kinds().chain(infrastructure_machines).collect();
        let mut sources = vec![Source::machines()];
        sources.extend(kinds.into_iter().map(Source::Management));
        sources.extend(machines.into_iter().map(Source::Infrastructure));
        let watch_changes = self.watch_only(&sources);

        self.index.inventory.secrets.retain(|name, _| secrets.contains(name));
        self.resolving.secrets_checked_at.retain(|name, _| secrets.contains(name));
        let new_secrets = secrets.difference(&self.resolving.secrets).cloned().collect();
        self.resolving.secrets = secrets;
        Wanted { watch_changes, new_secrets }
    }

    /// The kinds of infrastructure machine that claims have, whatever the templates say now.
    fn launched_kinds(&self) -> impl Iterator<Item = GroupKind> {
        self.index
            .our_claims()
            .filter_map(|claim| claim.metadata.annotations.get(keys::INFRASTRUCTURE_KIND))
            .map(|kind| GroupKind::parse(kind))
            .filter(GroupKind::is_infrastructure_machine)
    }

    /// A kind that can be read stays watched. Those are few, whereas a NodeClass can name any number
    /// of kinds that do not exist.
    fn watch_only(&mut self, wanted: &[Source]) -> Vec<Effect> {
        let mut effects = Vec::new();
        if self.cluster().is_ok() {
            effects = self
                .watches
                .stop_unlisted(|it| !it.is_in_workload_cluster() && !wanted.contains(it));
        }
        for source in wanted {
            if self.watches.count() < MAX_WATCHES {
                effects.extend(self.watches.start(source.clone()));
            }
        }
        effects
    }

    /// Resolves the NodeClasses once all that they refer to has been read, so that no status
    /// flickers meanwhile. Returns whether it did.
    pub fn try_to_resolve(&mut self) -> bool {
        let known_secrets = &self.index.inventory.secrets;
        let has_read_all = self.cluster_name.is_some()
            && self.watches.have_all_answered()
            && self.resolving.secrets.iter().all(|name| known_secrets.contains_key(name));
        if !has_read_all {
            return false;
        }
        self.resolving.is_due = false;
        self.resolving.has_finished_once = true;
        self.resolving.have_pools_changed = true;
        let mut resolved = BTreeMap::new();
        for (name, class) in &self.index.classes {
            let new = self.resolve_class(name, &class.spec);
            let old = self.index.offers.classes.get(name);
            match &new.not_ready {
                not_ready if old.is_some_and(|old| old.not_ready == *not_ready) => {}
                Some(why) => {
                    tracing::warn!(nodeclass = %name, reason = why.reason, "not ready: {why}");
                }
                None => {
                    tracing::info!(nodeclass = %name, blueprints = new.blueprints.len(), "ready");
                }
            }
            resolved.insert(name.clone(), Arc::new(new));
        }
        self.index.offers.classes = resolved;
        true
    }

    fn resolve_class(&self, name: &ClassName, spec: &NodeClassSpec) -> Resolution {
        let find_catalog = |name: &str| {
            self.sees(Kind::InstanceCatalog)?;
            self.index.catalog(name)
        };
        let mut resolution = match self.cluster() {
            Ok(cluster) => Resolution::of(spec, cluster, &find_catalog),
            Err(not_ready) => not_ready.into(),
        };
        if resolution.not_ready.is_none() {
            resolution.not_ready = self.sees_all_for_launch(&resolution).err();
        }
        match self.index.learned(name) {
            Some(learned) => resolution.corrected_by(learned),
            None => resolution,
        }
    }

    fn sees_all_for_launch(&self, resolution: &Resolution) -> Result<(), NotReady> {
        self.sees_workload()?;
        for blueprint in &resolution.blueprints {
            self.sees(Source::Infrastructure(blueprint.infrastructure_kind()))?;
        }
        self.sees(Source::machines())?;
        self.sees(Kind::DaemonSet)
    }

    /// Applies the overlays again if a pool or an overlay has changed. Returns whether it did.
    pub fn apply_pool_changes(&mut self) -> bool {
        if !std::mem::take(&mut self.resolving.have_pools_changed) {
            return false;
        }
        self.index.resolve_overlays();
        true
    }

    /// Replaces what launches have shown about a NodeClass. Returns whether that changed anything.
    pub fn set_learned(&mut self, class: &ClassName, new: Learned) -> bool {
        let Some(old) = self.index.learned(class) else { return false };
        if new == *old {
            return false;
        }
        if new.measurements != old.measurements
            && let Some(resolution) = self.index.offers.classes.get_mut(class)
        {
            *resolution = Arc::new(Resolution::clone(resolution).corrected_by(&new));
        }
        self.index.learned.insert(class.clone(), new);
        true
    }

    pub fn needs_secret(&self, name: &Text) -> bool {
        self.resolving.secrets.contains(name)
    }

    pub fn secret_checked_at(&self, name: &Text) -> Option<Duration> {
        self.resolving.secrets_checked_at.get(name).copied()
    }

    pub fn on_secret_reply(&mut self, name: &Text, outcome: &Outcome) {
        self.resolving.secrets_checked_at.insert(name.clone(), self.now.uptime);
        let known = self.index.inventory.secrets.get(name);
        let presence = match outcome {
            Ok(_) => Presence::Present,
            Err(ApiError { code: Some(404), .. }) => Presence::Absent,
            // One lost answer is no reason to doubt the last one.
            Err(ApiError { code: None | Some(429 | 500..), .. }) if known.is_some() => return,
            Err(error) => Presence::Unknown(error.message.clone()),
        };
        self.resolving.is_due |= known != Some(&presence);
        self.index.inventory.secrets.insert(name.clone(), presence);
    }
}
