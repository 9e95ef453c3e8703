//! The controllers of Deployments, Jobs and DaemonSets. A StatefulSet, a ReplicaSet or a
//! ReplicationController is played as a Deployment.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use karpenter_capi_core::{
    api::{
        kind::Kind,
        meta::Owner,
        pod::{self as api, PodTemplate},
    },
    model::{
        Text,
        names::{NamespacedName, digest},
    },
    state::{fact::typed, manifest::Admission},
};
use serde_json::{Value, json};

use super::{
    pods::{Cluster, Ending, PodId, Template, TemplateId},
    rollout::{Replicas, Rollout},
    timeline::runs_for,
};
use crate::store::Store;

type WorkloadKey = (Kind, NamespacedName);

/// The pods of one template.
struct PodSet {
    template: Rc<Template>,
    /// The template as it was written.
    written: Value,
    wanted: usize,
    pods: BTreeSet<PodId>,
}

enum Goal {
    Replicas(Rollout),
    /// A Job. A bare pod is one too, but is not replaced.
    Completions {
        parallelism: usize,
        left: usize,
    },
    OnEachNode,
}

struct Workload {
    goal: Goal,
    /// The oldest comes first.
    sets: Vec<PodSet>,
}

/// The pods that a workload asks for, whether or not they run.
pub struct Demand {
    pub template: Rc<Template>,
    pub pods: usize,
    /// When they would have finished, had they never waited.
    pub until: Duration,
}

#[derive(Default)]
pub struct Workloads {
    all: BTreeMap<WorkloadKey, Workload>,
    owners: BTreeMap<TemplateId, WorkloadKey>,
    /// The workloads that have changed since they were reconciled.
    due: BTreeSet<WorkloadKey>,
    pub admission: Admission,
    pub demand: BTreeMap<WorkloadKey, Demand>,
    templates_made: TemplateId,
}

pub fn is_workload(kind: Kind) -> bool {
    Kind::POD_CONTROLLERS.contains(&kind) || matches!(kind, Kind::Pod | Kind::DaemonSet)
}

/// The fields of a workload that change when its pods run, and that a replay does not follow.
pub fn ignored_fields(object: &Value) -> impl Iterator<Item = &'static str> {
    let specs = [&object["spec"], &object["spec"]["template"]["spec"]];
    let fields = ["activeDeadlineSeconds", "resourceClaims", "schedulingGates"].into_iter();
    fields.filter(move |field| specs.iter().any(|spec| !spec[field].is_null()))
}

fn goal_of(kind: Kind, object: &Value) -> Goal {
    let spec = &object["spec"];
    let count = |field: &str| spec[field].as_u64().map(|count| count as usize);
    match kind {
        Kind::DaemonSet => Goal::OnEachNode,
        Kind::Pod => Goal::Completions { parallelism: 1, left: 1 },
        Kind::Job => {
            let parallelism = count("parallelism").unwrap_or(1);
            let left = count("completions").unwrap_or(parallelism);
            let parallelism = if spec["suspend"] == true { 0 } else { parallelism };
            Goal::Completions { parallelism, left }
        }
        _ => Goal::Replicas(Rollout::of(object)),
    }
}

impl Workloads {
    fn new_set(&mut self, (kind, key): &WorkloadKey, written: &Value) -> PodSet {
        self.templates_made += 1;
        let id = self.templates_made;
        let PodTemplate { mut metadata, mut spec } = typed(written).unwrap_or_default();
        self.admission.admit(key.namespace(), &mut spec);
        spec.volumes.clear();
        spec.node_name = Text::default();
        metadata.namespace = key.namespace().into();
        metadata.name = key.name().into();
        metadata.owner_references.clear();
        let mut owner_kind = *kind;
        if !matches!(kind, Kind::Job | Kind::DaemonSet | Kind::Pod) {
            owner_kind = Kind::ReplicaSet;
            metadata.name = format!("{}-{id}", key.name()).into();
            metadata.labels.set("pod-template-hash", id.to_string());
        }
        if *kind != Kind::Pod {
            let owner = Owner::new(&owner_kind.api_version(), owner_kind.name(), &metadata);
            metadata.owner_references.push(Owner { controller: Some(true), ..owner });
        }
        let skeleton = api::Pod { metadata, spec, ..api::Pod::default() };
        let template = Template::new(id, skeleton, runs_for(&written["metadata"]).ok().flatten());
        self.owners.insert(id, (*kind, key.clone()));
        PodSet {
            template: template.into(),
            written: written.clone(),
            wanted: 0,
            pods: BTreeSet::new(),
        }
    }

    /// `object` has its namespace.
    pub fn apply(&mut self, key: WorkloadKey, object: &Value, store: &mut Store, now: Duration) {
        let kind = key.0;
        let written = if kind == Kind::Pod { object } else { &object["spec"]["template"] };
        let goal = goal_of(kind, object);
        let mut sets = Vec::new();
        if let Some(old) = self.all.remove(&key) {
            sets = old.sets;
            if let (Goal::Replicas(old), Goal::Replicas(new)) = (old.goal, &goal)
                && old.replicas != new.replicas
            {
                share_out(&mut sets, |_| 0, |replicas| new.scale(replicas));
            }
        }
        // A paused Deployment scales, and keeps the template that it has.
        let kept = sets.len().checked_sub(1).filter(|_| object["spec"]["paused"] == true);
        let current = match kept.or_else(|| sets.iter().position(|set| set.written == *written)) {
            Some(at) => sets.remove(at),
            None => self.new_set(&key, written),
        };
        self.note_demand(&key, &goal, &current.template, now);
        sets.push(current);
        match kind {
            Kind::Pod => {}
            Kind::Job | Kind::DaemonSet => store.replace(object.clone()),
            _ => {
                let mut deployment = json!({"kind": "Deployment", "metadata": object["metadata"]});
                deployment["spec"] =
                    json!({"replicas": object["spec"]["replicas"], "template": written});
                store.replace(deployment);
            }
        }
        self.due.insert(key.clone());
        self.all.insert(key, Workload { goal, sets });
    }

    fn note_demand(
        &mut self,
        key: &WorkloadKey,
        goal: &Goal,
        template: &Rc<Template>,
        now: Duration,
    ) {
        let (pods, until) = match *goal {
            Goal::OnEachNode => return,
            Goal::Replicas(rollout) => (rollout.replicas, Duration::MAX),
            Goal::Completions { parallelism, left } => {
                let rounds = u32::try_from(left.div_ceil(parallelism.max(1))).unwrap_or(u32::MAX);
                let length =
                    template.runs_for.map_or(Duration::MAX, |it| it.saturating_mul(rounds));
                (parallelism.min(left), now.saturating_add(length))
            }
        };
        self.demand.insert(key.clone(), Demand { template: template.clone(), pods, until });
    }

    pub fn delete(&mut self, key: &WorkloadKey, cluster: &mut Cluster, store: &mut Store) {
        self.demand.remove(key);
        self.remove(key, cluster, store);
    }

    fn remove(&mut self, key: &WorkloadKey, cluster: &mut Cluster, store: &mut Store) {
        let Some(workload) = self.all.remove(key) else { return };
        let kind = if let Goal::Replicas(_) = workload.goal { Kind::Deployment } else { key.0 };
        _ = store.delete(kind.name(), &key.1, None, None);
        for set in workload.sets {
            self.remove_set(set, cluster, store);
        }
    }

    fn remove_set(&mut self, set: PodSet, cluster: &mut Cluster, store: &mut Store) {
        self.owners.remove(&set.template.id);
        if let Some(key) = replica_set_key(&set.template) {
            _ = store.delete("ReplicaSet", &key, None, None);
        }
        for pod in set.pods {
            cluster.remove(pod, Ending::Deleted);
        }
    }

    pub fn on_pod_started(&mut self, template: &Template) {
        self.due.extend(self.owners.get(&template.id).cloned());
    }

    pub fn on_pod_gone(&mut self, id: PodId, template: &Template, ending: Ending) {
        let Some(key) = self.owners.get(&template.id) else { return };
        let Some(workload) = self.all.get_mut(key) else { return };
        for set in &mut workload.sets {
            set.pods.remove(&id);
        }
        if let Goal::Completions { left, .. } = &mut workload.goal
            && (ending == Ending::Succeeded || key.0 == Kind::Pod)
        {
            *left = left.saturating_sub(1);
        }
        self.due.insert(key.clone());
    }

    pub fn on_node_changed(&mut self) {
        let first = (Kind::DaemonSet, NamespacedName::new("", ""));
        let keys = self.all.range(first..).map(|(key, _)| key);
        self.due.extend(keys.take_while(|key| key.0 == Kind::DaemonSet).cloned());
    }

    pub fn are_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn reconcile(&mut self, cluster: &mut Cluster, store: &mut Store) {
        for key in std::mem::take(&mut self.due) {
            let Some(Workload { goal, sets }) = self.all.get_mut(&key) else { continue };
            let newest = sets.len().saturating_sub(1);
            let outdated: Vec<_> = match *goal {
                Goal::Completions { left: 0, .. } => {
                    self.remove(&key, cluster, store);
                    continue;
                }
                Goal::Completions { parallelism, left } => {
                    sets[newest].wanted = parallelism.min(left);
                    resize(sets, newest, cluster);
                    sets.drain(..newest).collect()
                }
                Goal::OnEachNode => {
                    run_on_each_node(&mut sets[newest], cluster);
                    sets.drain(..newest).collect()
                }
                Goal::Replicas(rollout) => {
                    let running = |set: &PodSet| set.pods.difference(&cluster.pending).count();
                    if share_out(sets, running, |replicas| rollout.advance(replicas)) {
                        self.due.insert(key.clone());
                    }
                    for at in 0..sets.len() {
                        publish_replica_set(&key.1, &sets[at], store);
                        resize(sets, at, cluster);
                    }
                    sets.extract_if(..newest, |set| set.wanted == 0).collect()
                }
            };
            for set in outdated {
                self.remove_set(set, cluster, store);
            }
        }
    }
}

/// Lets `decide` change how many pods each set wants. Returns whether it did.
fn share_out(
    sets: &mut [PodSet],
    available: impl Fn(&PodSet) -> usize,
    decide: impl FnOnce(&mut [Replicas]),
) -> bool {
    let before: Vec<_> =
        sets.iter().map(|set| Replicas { wanted: set.wanted, available: available(set) }).collect();
    let mut after = before.clone();
    decide(&mut after);
    for (set, replicas) in sets.iter_mut().zip(&after) {
        set.wanted = replicas.wanted;
    }
    before != after
}

fn replica_set_key(template: &Template) -> Option<NamespacedName> {
    let owner = template.owner().filter(|owner| owner.kind == "ReplicaSet")?;
    Some(NamespacedName::new(&template.identity.namespace, &owner.name))
}

fn publish_replica_set(deployment: &NamespacedName, set: &PodSet, store: &mut Store) {
    let Some(key) = replica_set_key(&set.template) else { return };
    if store.get("ReplicaSet", &key).is_ok_and(|it| it["spec"]["replicas"] == set.wanted) {
        return;
    }
    let owner = json!({"kind": "Deployment", "name": deployment.name(), "controller": true});
    let selector = json!({"matchLabels": set.template.identity.labels});
    store.replace(json!({
        "kind": "ReplicaSet",
        "metadata": {"namespace": key.namespace(), "name": key.name(), "ownerReferences": [owner]},
        "spec": {"replicas": set.wanted, "selector": selector, "template": set.written},
    }));
}

/// Creates or deletes pods until `sets[at]` has as many as it wants.
fn resize(sets: &mut [PodSet], at: usize, cluster: &mut Cluster) {
    let PodSet { template, wanted, pods, .. } = &mut sets[at];
    while pods.len() < *wanted {
        pods.insert(cluster.create(template));
    }
    let surplus = pods.len() - *wanted;
    if surplus == 0 {
        return;
    }
    let running = |id: &PodId| cluster.pods.get(id)?.running.as_ref();
    let mut related = BTreeMap::<&Text, usize>::new();
    for (node, _) in sets.iter().flat_map(|set| &set.pods).filter_map(running) {
        *related.entry(node).or_default() += 1;
    }
    // Pending pods go first, then the cheapest to delete, then those that share a node with most others,
    // and then the youngest. Ages of the same power of two count as equal, and the UID decides.
    let mut ranked: Vec<_> = sets[at].pods.iter().copied().collect();
    ranked.sort_by_cached_key(|id| {
        let rank = running(id).map(|(node, since)| {
            let age = cluster.now.saturating_sub(*since).as_nanos();
            let cost = cluster.pods.get(id).and_then(|pod| pod.deletion_cost).unwrap_or(0);
            (cost, Reverse(related.get(node).copied()), age.checked_ilog2())
        });
        (rank, digest(&id.to_le_bytes()))
    });
    for id in &ranked[..surplus] {
        sets[at].pods.remove(id);
        cluster.remove(*id, Ending::Deleted);
    }
}

fn run_on_each_node(set: &mut PodSet, cluster: &mut Cluster) {
    let template = &set.template;
    let placed = cluster.placed.get(&template.id);
    let mut nodes = Vec::new();
    for (name, host) in &cluster.hosts {
        if placed.is_some_and(|placed| placed.by_node.contains_key(name)) {
            continue;
        }
        let mut used = host.used.clone();
        used.add(&template.shape.requests);
        if template.selects(host)
            && template.tolerates(host)
            && used.exceeding(&host.allocatable).is_none()
        {
            nodes.push(name.clone());
        }
    }
    for node in nodes {
        let pod = cluster.create(template);
        cluster.bind(pod, &node);
        set.pods.insert(pod);
    }
}
