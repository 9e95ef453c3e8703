//! What is kept of the controllers of pods: how many pods they want, and what an eviction does to
//! them.

use std::{fmt, hash::BuildHasher, sync::Arc, time::Duration};

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

pub use super::job_retries::Retries;
use super::{
    index::Index,
    job_retries::retries,
    pod::{Control, OwnerKind, PodRow},
};
use crate::{
    api::{
        controller::{ControllerStatus, Job, PodManagementPolicy, Replicated},
        kind::Kind,
        pod::PodTemplate,
    },
    capi::inventory::ReadFrom,
    model::{
        Text,
        labels::Selector,
        names::NamespacedName,
        pod::{Identity, Shape},
        quantity::Resources,
    },
};

/// Names the controller of some pods. Its fields are stored, so their names must not change.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    pub namespace: Text,
    pub name: Text,
    pub kind: OwnerKind,
}

impl Workload {
    /// Returns `None` for a pod that no controller would recreate on another node.
    pub fn of(pod: &PodRow) -> Option<Self> {
        if pod.belongs_to_node() || pod.handover.is_some() {
            return None;
        }
        let kind = match pod.control {
            Control::None => return None,
            Control::BuiltIn => pod.owner_kind,
            Control::Custom => OwnerKind::Other,
        };
        Some(Self { namespace: pod.identity.namespace.clone(), name: pod.owner.clone(), kind })
    }

    /// Returns `None` for a custom resource, which we cannot read.
    pub fn watched_kind(&self) -> Option<Kind> {
        match self.kind {
            OwnerKind::Deployment => Some(Kind::Deployment),
            OwnerKind::ReplicaSet => Some(Kind::ReplicaSet),
            OwnerKind::StatefulSet => Some(Kind::StatefulSet),
            OwnerKind::ReplicationController => Some(Kind::ReplicationController),
            OwnerKind::Job => Some(Kind::Job),
            OwnerKind::DaemonSet | OwnerKind::Node | OwnerKind::Other => None,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = self.watched_kind().map_or("controller", Kind::name);
        write!(f, "{kind} {}/{}", self.namespace, self.name)
    }
}

/// Why the API server refuses a controller's new pods.
#[derive(Clone, Debug, PartialEq)]
pub enum CreateFailure {
    Quota(Text),
    /// A webhook's words may quote the pod's secrets, so they are not kept.
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Controller {
    pub selector: Selector,
    /// How many pods it wants to be running now.
    pub wanted: u32,
    /// The requests of a pod that is made from its template.
    pub requests: Resources,
    /// A digest of its template's node selector, node affinity and tolerations.
    pub placement: u64,
    pub retries: Retries,
    pub create_failure: Option<CreateFailure>,
    /// The Deployment that owns it, if it is a ReplicaSet.
    pub deployment: Option<Text>,
    /// How long a pod must have been Ready to count as available.
    pub min_ready: Duration,
    /// The first ordinal of a StatefulSet that makes its pods in order, while they are not all
    /// Ready.
    pub waits_from: Option<u32>,
    /// Whether it is a Deployment that ends its old pods before it starts new ones.
    pub recreates: bool,
}

pub(super) fn template_requests(mut template: PodTemplate) -> Resources {
    template.spec.default_requests();
    crate::api::pod_requests::requests(&template.spec, &Default::default())
}

pub(super) fn template_placement(template: &PodTemplate) -> u64 {
    let Shape { node_selector, required_terms, tolerations, .. } =
        super::shape::shape(&Identity::default(), &template.spec, &Default::default());
    FxBuildHasher.hash_one((node_selector, required_terms, tolerations))
}

fn create_failure(status: &ControllerStatus) -> Option<CreateFailure> {
    let condition =
        status.conditions.iter().find(|it| it.type_ == "ReplicaFailure" && it.status == "True")?;
    let quota = condition
        .message
        .split_once("exceeded quota: ")
        .and_then(|(_, rest)| rest.split(',').next());
    Some(quota.map_or(CreateFailure::Other, |name| CreateFailure::Quota(name.into())))
}

impl Controller {
    pub fn of_replicas<S: Default>(
        object: Replicated<S>,
        selector: impl FnOnce(S) -> Selector,
    ) -> Self {
        let Replicated { metadata, spec, status } = object;
        let wanted = if metadata.is_deleting() { 0 } else { spec.replicas.unwrap_or(1) };
        let is_ordered = spec.pod_management_policy == Some(PodManagementPolicy::OrderedReady);
        Self {
            selector: spec.selector.map(selector).unwrap_or_default(),
            wanted,
            placement: template_placement(&spec.template),
            requests: template_requests(spec.template),
            retries: Retries::default(),
            create_failure: create_failure(&status),
            deployment: metadata
                .controller()
                .filter(|owner| owner.kind == "Deployment")
                .map(|owner| owner.name.clone()),
            min_ready: Duration::from_secs(spec.min_ready_seconds.into()),
            waits_from: (is_ordered && status.ready_replicas < wanted)
                .then_some(spec.ordinals.start),
            recreates: spec.strategy.recreates(),
        }
    }

    pub fn of_job(job: Job) -> Self {
        let final_conditions = ["Complete", "Failed", "FailureTarget", "SuccessCriteriaMet"];
        let has_ended = job
            .status
            .conditions
            .iter()
            .any(|it| final_conditions.contains(&it.type_.as_str()) && it.status == "True");
        if has_ended || job.spec.suspend || job.metadata.is_deleting() {
            return Self::default();
        }
        let to_complete = match job.spec.completions {
            Some(completions) => completions.saturating_sub(job.status.succeeded),
            // A work queue starts no further pod once one has succeeded.
            None if job.status.succeeded > 0 => 0,
            None => u32::MAX,
        };
        Self {
            wanted: job.spec.parallelism.unwrap_or(1).min(to_complete),
            retries: retries(&job),
            requests: template_requests(job.spec.template),
            ..Self::default()
        }
    }
}

impl Index {
    /// Returns `None` if the controller is gone, is a custom resource, or is a ReplicaSet that has
    /// been scaled to zero.
    pub fn controller(&self, workload: &Workload) -> Option<&Controller> {
        let find = |kind, name| {
            self.controllers.get(&(kind, NamespacedName::new(&workload.namespace, name)))
        };
        let kind = workload.watched_kind()?;
        if let Some(controller) = find(kind, &workload.name) {
            return Some(controller);
        }
        if kind != Kind::ReplicaSet || self.inventory.origin != ReadFrom::Files {
            return None;
        }
        // A dump may lack the ReplicaSet, whose name is the Deployment's and a hash. The Deployment
        // stands in for it.
        let (deployment, _) = workload.name.rsplit_once('-')?;
        find(kind, deployment)
    }

    /// The workload that says how many pods like this one are wanted. That is the Deployment if
    /// there is one, since it moves that number between its ReplicaSets.
    pub fn workload_of(&self, pod: &PodRow) -> Option<Workload> {
        let owner = Workload::of(pod)?;
        match self.controller(&owner).and_then(|controller| controller.deployment.clone()) {
            Some(name) => Some(Workload { name, kind: OwnerKind::Deployment, ..owner }),
            None => Some(owner),
        }
    }

    /// The earlier pod of its StatefulSet that must be Ready before this one would be made again.
    pub fn awaited_predecessor(
        &self,
        key: &NamespacedName,
        pod: &PodRow,
    ) -> Option<NamespacedName> {
        if pod.owner_kind != OwnerKind::StatefulSet {
            return None;
        }
        let workload = Workload::of(pod)?;
        let first = self.controller(&workload)?.waits_from?;
        let (_, suffix) = key.name().rsplit_once('-')?;
        let own_ordinal: u32 = suffix.parse().ok()?;
        let set = NamespacedName::new(&workload.namespace, &workload.name);
        let mut earlier =
            (first..own_ordinal).map(|ordinal| NamespacedName::indexed(&set, ordinal.into()));
        earlier.find(|key| !self.pods.get(key).is_some_and(|pod| pod.is_placed() && pod.is_ready))
    }

    /// The pod that would take this one's place. It is made from the template, whatever this one
    /// was resized to.
    pub fn successor_shape(&self, pod: &PodRow) -> Arc<Shape> {
        if pod.is_sized_on_admission {
            return pod.shape.clone();
        }
        let Some(controller) = Workload::of(pod).and_then(|workload| self.controller(&workload))
        else {
            return pod.shape.clone();
        };
        let covers_template = controller
            .requests
            .iter()
            .all(|(resource, amount)| *amount <= pod.shape.requests.amount(resource));
        if covers_template {
            return pod.shape.clone();
        }
        let mut shape = Shape::clone(&pod.shape);
        shape.requests.raise_to(&controller.requests);
        Arc::new(shape)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn job(spec: Value, status: Value) -> Controller {
        Controller::of_job(from_value(json!({"spec": spec, "status": status})).unwrap())
    }

    #[test]
    fn a_job_has_the_retries_that_its_limits_and_its_failure_policy_leave() {
        let on_eviction =
            |action| json!({"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]});
        let on_exit = |operator, code| {
            json!({
                "action": "FailJob",
                "onExitCodes": {"operator": operator, "values": [code]},
            })
        };
        let ruled = |rules| json!({"backoffLimit": 2, "podFailurePolicy": {"rules": rules}});
        let cases = [
            (json!({}), json!({}), Some(6)),
            (json!({"backoffLimit": 0}), json!({}), Some(0)),
            (
                json!({"backoffLimit": 3}),
                json!({"failed": 2, "uncountedTerminatedPods": {"failed": ["a"]}}),
                Some(0),
            ),
            (json!({"backoffLimitPerIndex": 1}), json!({}), Some(u32::MAX)),
            (ruled(json!([on_eviction("Ignore")])), json!({"failed": 2}), None),
            (ruled(json!([on_eviction("FailJob")])), json!({}), Some(0)),
            (ruled(json!([on_exit("In", 42)])), json!({}), Some(2)),
            (ruled(json!([on_exit("In", 42), on_eviction("Ignore")])), json!({}), None),
            (ruled(json!([on_exit("NotIn", 42), on_eviction("Ignore")])), json!({}), Some(0)),
            (ruled(json!([on_eviction("Ignore"), on_exit("In", 143)])), json!({}), None),
        ];
        for (spec, status, left) in cases {
            assert_eq!(job(spec.clone(), status).retries.left, left, "{spec}");
        }
    }

    #[test]
    fn a_job_wants_the_pods_that_it_has_work_for() {
        let cases = [
            (json!({}), json!({}), 1),
            (json!({"parallelism": 4, "completions": 10}), json!({"succeeded": 7}), 3),
            (json!({"parallelism": 4}), json!({"succeeded": 1}), 0),
            (json!({"parallelism": 4, "suspend": true}), json!({}), 0),
            (json!({}), json!({"conditions": [{"type": "Failed", "status": "True"}]}), 0),
        ];
        for (spec, status, wanted) in cases {
            assert_eq!(job(spec.clone(), status).wanted, wanted, "{spec}");
        }
    }

    #[test]
    fn of_a_refusal_only_a_quotas_name_is_kept() {
        let failure = |message: &str| {
            let condition = json!({"type": "ReplicaFailure", "status": "True", "message": message});
            create_failure(&from_value(json!({"conditions": [condition]})).unwrap())
        };
        let quota = "pods \"web-x\" is forbidden: exceeded quota: team, requested: pods=1";
        assert_eq!(failure(quota), Some(CreateFailure::Quota("team".into())));
        assert_eq!(
            failure("webhook denied the request: password hunter2"),
            Some(CreateFailure::Other)
        );
    }
}
