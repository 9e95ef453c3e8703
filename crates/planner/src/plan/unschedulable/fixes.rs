//! The changes that get a pod a node. Each is found by planning the pod with the change made.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use karpenter_capi_core::{
    model::{
        Text, brief_list, keys,
        names::{NamespacedName, PoolName},
        pod::Shape,
        quantity::Resources,
        requirement::{Expression, Requirement},
        taint::{Taint, Toleration, TolerationOperator},
    },
    state::{
        image_trials::ImageTrial,
        index::Index,
        pools::PoolView,
        snapshot::{PendingPod, Snapshot},
    },
};

use super::funnel::{Funnel, with_price};
use crate::plan::{PlacedOn, plan, standalone::placeholder};

const MAX_FIXES: usize = 4;

/// One change. The variants are in order, from what is most often meant to what is least.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    Wait,
    Tolerate(Vec<Taint>),
    RaiseLimit(Text),
    RaiseCeiling,
    RaiseQuota,
    /// This is a position among the image trials.
    DeclareImage(usize),
    WidenRequirement(Text),
    AllowSizeClasses,
    DropMinValues,
    AddLabel(Text, Text),
    LowerRequests,
    DropSelector(Text),
    DropNodeAffinity,
    DropSpreads,
    DropPodAffinities,
    DropHostPorts,
}

/// One pod in one pool.
struct Trials<'a> {
    /// It has only the pool, and only the pods that matter.
    base: Snapshot,
    pod: usize,
    pool: &'a PoolView,
    images: Vec<ImageTrial>,
    lowered_requests: Option<&'a Resources>,
}

struct Fix {
    changes: Vec<Change>,
    outcome: String,
}

/// The label and the value that a pool could add to meet a requirement.
fn custom_label((key, requirement): (&Text, &Requirement)) -> Option<(Text, Text)> {
    let is_custom =
        !keys::describes_machine(key) && !keys::is_restricted(key) && !key.contains(':');
    Some((key.clone(), requirement.listed().filter(|_| is_custom)?.first()?.clone()))
}

impl<'a> Trials<'a> {
    fn new(index: &Index, snapshot: &Snapshot, pool: &'a PoolView, pod: &PendingPod) -> Self {
        let base = Snapshot {
            pools: vec![pool.clone()],
            pods: vec![PendingPod { gang: None, ..pod.clone() }],
            gangs: Vec::new(),
            unsupported_pods: Vec::new(),
            ..snapshot.clone()
        };
        let images = index.image_trials(&pool.name).unwrap_or_default();
        Self { base, pod: 0, pool, images, lowered_requests: None }
    }

    fn shape(&self) -> &Shape {
        &self.base.pods[self.pod].shape
    }

    /// The changes that could matter, the likeliest first.
    fn candidates(&self) -> Vec<Change> {
        let Self { pool, base, .. } = self;
        let shape = self.shape();
        let limits = &base.launch_limits;
        let of_templates = pool.instance_type_sets.iter().flat_map(|set| &set.taints);
        let mut untolerated: BTreeSet<_> =
            pool.taints.iter().chain(of_templates).cloned().collect();
        untolerated.retain(|taint| taint.blocks_scheduling(&shape.tolerations));
        let has_pod_affinities =
            !shape.affinity.required.is_empty() || !shape.anti_affinity.required.is_empty();
        let single = [
            (!limits.shortages.is_empty(), Change::Wait),
            (!untolerated.is_empty(), Change::Tolerate(untolerated.into_iter().collect())),
            (!limits.ceilings.is_empty(), Change::RaiseCeiling),
            (!limits.remaining_quotas.is_empty(), Change::RaiseQuota),
            (!pool.requirements.contains(keys::SIZE_CLASS), Change::AllowSizeClasses),
            (!pool.min_values.is_empty(), Change::DropMinValues),
            (self.lowered_requests.is_some(), Change::LowerRequests),
            (!shape.required_terms.is_empty(), Change::DropNodeAffinity),
            (!shape.spreads.is_empty(), Change::DropSpreads),
            (has_pod_affinities, Change::DropPodAffinities),
            (!shape.host_ports.is_empty(), Change::DropHostPorts),
        ];
        let mut all: BTreeSet<_> = single.into_iter().filter(|it| it.0).map(|it| it.1).collect();
        all.extend(pool.limits.keys().cloned().map(Change::RaiseLimit));
        all.extend((0..self.images.len()).map(Change::DeclareImage));
        // The other requirements come from the pool's labels and name, and not from what a user wrote.
        let written = pool.requirements.keys().filter(|key| !pool.labels.contains(key));
        all.extend(written.cloned().map(Change::WidenRequirement));
        all.extend(shape.node_selector.keys().cloned().map(Change::DropSelector));
        for term in shape.alternatives().iter().take(1) {
            let labels = term.iter().filter_map(custom_label);
            all.extend(
                labels
                    .filter(|(key, _)| !pool.requirements.contains(key))
                    .map(|(key, value)| Change::AddLabel(key, value)),
            );
        }
        all.into_iter().collect()
    }

    fn make(&self, change: &Change, trial: &mut Snapshot) {
        let pool = &mut trial.pools[0];
        let limits = &mut trial.launch_limits;
        let shape = Arc::make_mut(&mut trial.pods[self.pod].shape);
        match change {
            Change::Wait => limits.shortages.clear(),
            Change::Tolerate(taints) => {
                shape.tolerations.extend(taints.iter().map(|taint| Toleration {
                    key: taint.key.clone(),
                    operator: TolerationOperator::Exists,
                    ..Toleration::default()
                }));
            }
            Change::RaiseLimit(resource) => _ = pool.limits.remove(resource),
            Change::RaiseCeiling => limits.ceilings.clear(),
            Change::RaiseQuota => limits.remaining_quotas.clear(),
            Change::DeclareImage(at) => {
                pool.instance_type_sets.clone_from(&self.images[*at].instance_type_sets);
                pool.expectations.clear();
            }
            Change::WidenRequirement(key) => {
                pool.requirements.remove(key);
                pool.min_values.retain(|(other, _)| other != key);
            }
            Change::AllowSizeClasses => {
                let sizes =
                    pool.instance_type_sets.iter().flat_map(|set| set.instance_types.iter());
                let classes: BTreeSet<_> =
                    sizes.filter_map(|it| it.labels.get(keys::SIZE_CLASS)).cloned().collect();
                if !classes.is_empty() {
                    pool.requirements.require(&Expression::among(keys::SIZE_CLASS, classes));
                }
            }
            Change::DropMinValues => pool.min_values.clear(),
            Change::AddLabel(key, value) => {
                pool.labels.set(key, value);
                pool.requirements.require(&Expression::among(key, [value.clone()]));
            }
            Change::LowerRequests => {
                shape.requests.overlay(self.lowered_requests.unwrap_or(&Resources::default()));
            }
            Change::DropSelector(key) => _ = shape.node_selector.remove(key),
            Change::DropNodeAffinity => shape.required_terms.clear(),
            Change::DropSpreads => shape.spreads.clear(),
            Change::DropPodAffinities => {
                shape.affinity.required.clear();
                shape.anti_affinity.required.clear();
            }
            Change::DropHostPorts => shape.host_ports.clear(),
        }
    }

    fn describe(&self, change: &Change) -> String {
        let pool = self.pool;
        match change {
            Change::Wait => "wait for the next try, which `status` shows".into(),
            Change::Tolerate(taints) => {
                format!("give the pod a toleration for {}", brief_list(taints))
            }
            Change::RaiseLimit(resource) => {
                format!(
                    "raise the pool's spec.limits.{resource} from {}",
                    pool.limits.amount(resource)
                )
            }
            Change::RaiseCeiling => {
                format!("raise the ceiling in the annotation {}", keys::MAX_PRICE)
            }
            Change::RaiseQuota => {
                "raise that quota or cap, or mend what has stopped the launches".into()
            }
            Change::DeclareImage(at) => self.images[*at].advice.clone(),
            Change::WidenRequirement(key) => {
                let requirement = pool.requirements.get(key).map(|it| it.describe(key));
                format!("widen the pool's requirement {}", requirement.unwrap_or_default())
            }
            Change::AllowSizeClasses => {
                format!("allow that kind of size with a requirement on {}", keys::SIZE_CLASS)
            }
            Change::DropMinValues => "lower the pool's minValues".into(),
            Change::AddLabel(key, value) => {
                format!("add the label {key}: {value} to the pool's spec.template")
            }
            Change::LowerRequests => {
                let lowered = self.lowered_requests.into_iter().flat_map(Resources::iter);
                let amounts = lowered.map(|(name, amount)| format!("{amount} {name}"));
                format!("lower the pod's requests to at most {}", brief_list(amounts))
            }
            Change::DropSelector(key) => format!("remove {key} from the pod's nodeSelector"),
            Change::DropNodeAffinity => "loosen the pod's node affinity".into(),
            Change::DropSpreads => "loosen the pod's topology spread".into(),
            Change::DropPodAffinities => "loosen the pod's affinity or anti-affinity".into(),
            Change::DropHostPorts => "change the pod's host ports".into(),
        }
    }

    /// What the pod gets with these changes made, if anything.
    fn outcome(&self, changes: &[Change]) -> Option<String> {
        let mut trial = self.base.clone();
        for change in changes {
            self.make(change, &mut trial);
        }
        let plan = plan(&trial);
        Some(match plan.placements.iter().find(|(pod, _)| *pod == self.pod)?.1 {
            PlacedOn::New(at) => with_price(&plan.claims[at].offering, plan.claims[at].price),
            PlacedOn::Existing(at) => format!("room on node {}", trial.nodes[at].name()),
        })
    }

    /// Changes that work together, of which none can be left out.
    fn smallest_combination(&self, mut changes: Vec<Change>) -> Option<Fix> {
        let mut outcome = self.outcome(&changes)?;
        for at in (0..changes.len()).rev() {
            let change = changes.remove(at);
            match self.outcome(&changes) {
                Some(without) => outcome = without,
                None => changes.insert(at, change),
            }
        }
        Some(Fix { changes, outcome }).filter(|fix| !fix.changes.is_empty())
    }

    fn find(&self) -> Vec<Fix> {
        let candidates = self.candidates();
        let mut fixes: Vec<Fix> = Vec::new();
        for change in &candidates {
            let is_image = |change: &Change| matches!(change, Change::DeclareImage(_));
            let is_implied = is_image(change) && fixes.iter().any(|fix| is_image(&fix.changes[0]));
            let changes = vec![change.clone()];
            if !is_implied
                && fixes.len() < MAX_FIXES
                && let Some(outcome) = self.outcome(&changes)
            {
                fixes.push(Fix { changes, outcome });
            }
        }
        // Several changes that give the pod what it asks for beat one that has it ask for less.
        let asks_for_less = |change: &Change| *change >= Change::LowerRequests;
        if fixes.iter().all(|fix| asks_for_less(&fix.changes[0])) {
            let mut granting = candidates.clone();
            granting.retain(|change| !asks_for_less(change));
            fixes.splice(..0, self.smallest_combination(granting));
        }
        if fixes.is_empty() {
            fixes.extend(self.smallest_combination(candidates));
        }
        fixes
    }

    fn sentence(&self, fix: &Fix) -> String {
        let changes: Vec<_> = fix.changes.iter().map(|change| self.describe(change)).collect();
        format!("{}: it then gets {}", changes.join(", and "), fix.outcome)
    }
}

/// Gives each funnel of an unplaced pod its fixes, and puts the pool that comes nearest first.
pub fn add_fixes(index: &Index, snapshot: &Snapshot, pod: &NamespacedName, funnels: &mut [Funnel]) {
    let Some(position) = snapshot.pods.iter().position(|it| it.name == *pod) else { return };
    let mut ranks = BTreeMap::<PoolName, _>::new();
    for funnel in funnels.iter_mut() {
        let Some(pool) = snapshot.pools.iter().find(|it| it.name == funnel.name) else { continue };
        let mut trials = Trials::new(index, snapshot, pool, &snapshot.pods[position]);
        trials.lowered_requests = funnel.lowered_requests.as_ref();
        // If the pod gets a node when it is alone, the other pending pods are what stands in its way.
        if trials.outcome(&[]).is_some() {
            trials.base.pods.clone_from(&snapshot.pods);
            trials.pod = position;
        }
        let fixes = trials.find();
        if let Some(Fix { changes, .. }) = fixes.first() {
            ranks.insert(funnel.name.clone(), (changes.last().cloned(), changes.len()));
        }
        funnel.fixes = fixes.iter().map(|fix| trials.sentence(fix)).collect();
    }
    funnels.sort_by_cached_key(|it| (!ranks.contains_key(&it.name), ranks.get(&it.name).cloned()));
}

/// The fixes for the snapshot's only pool, which can launch no node at all.
pub fn fixes_for_pool(index: &Index, snapshot: &Snapshot) -> Vec<String> {
    let Some(pool) = snapshot.pools.first() else { return Vec::new() };
    let trials = Trials::new(index, snapshot, pool, &placeholder(snapshot, &Resources::default()));
    trials.find().iter().map(|fix| trials.sentence(fix)).collect()
}
