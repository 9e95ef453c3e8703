//! What is kept of the controllers of pods: how many pods they want, and what an eviction does to them.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    index::Index,
    pod::{Control, OwnerKind, PodRow},
    shape,
};
use crate::{
    api::{
        controller::{
            ControllerStatus, ExitCodeOperator, ExitCodes, FailureAction, FailureRule, Job,
            PodManagementPolicy, Replicated,
        },
        kind::Kind,
        pod::PodTemplate,
    },
    capi::inventory::Origin,
    model::{Text, labels::Selector, names::NamespacedName, pod::Shape, quantity::Resources},
};

const DEFAULT_BACKOFF_LIMIT: u32 = 6;
/// How a container exits on SIGKILL and on SIGTERM.
const EVICTION_EXIT_CODES: [i32; 2] = [137, 143];

/// The controller of some pods. Its form is stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Workload {
    pub namespace: Text,
    pub name: Text,
    pub kind: OwnerKind,
}

impl Workload {
    /// `None` for a pod that nothing makes again on another node.
    pub fn of(pod: &PodRow) -> Option<Self> {
        let kind = match pod.control {
            _ if pod.belongs_to_node() => return None,
            Control::None => return None,
            Control::BuiltIn => pod.owner_kind,
            Control::Custom => OwnerKind::Other,
        };
        Some(Self { namespace: pod.identity.namespace.clone(), name: pod.owner.clone(), kind })
    }

    /// `None` for a custom resource, which we cannot read.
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
        write!(
            f,
            "{} {}/{}",
            self.watched_kind().map_or("controller", Kind::name),
            self.namespace,
            self.name
        )
    }
}

/// How many more of a Job's pods can be evicted before the Job fails.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Retries {
    /// `None` is no limit.
    pub left: Option<u32>,
    /// How often each index of an indexed Job may fail.
    pub per_index: Option<u32>,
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
    /// Those of a pod that is made from its template.
    pub requests: Resources,
    pub retries: Retries,
    pub create_failure: Option<CreateFailure>,
    /// Of a ReplicaSet.
    pub deployment: Option<Text>,
    /// How long a pod must have been Ready to count as available.
    pub min_ready: Duration,
    /// The first ordinal of a StatefulSet that makes its pods in order, while they are not all Ready.
    pub waits_from: Option<u32>,
}

fn template_requests(mut template: PodTemplate) -> Resources {
    template.spec.default_requests();
    shape::requests(&template.spec, &Default::default())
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

fn may_match(codes: &ExitCodes) -> bool {
    let is_listed = codes.operator == ExitCodeOperator::In;
    EVICTION_EXIT_CODES.iter().any(|code| codes.values.contains(code) == is_listed)
}

/// The first rule that matches decides. Which exit code an evicted pod will have is not known, so the worst counts.
fn action_on_eviction(rules: &[FailureRule]) -> FailureAction {
    let mut worst = FailureAction::Ignore;
    for rule in rules {
        if rule
            .on_pod_conditions
            .iter()
            .any(|it| it.type_ == "DisruptionTarget" && it.status != "False")
        {
            return worst.max(rule.action);
        }
        if rule.on_exit_codes.as_ref().is_some_and(may_match) {
            worst = worst.max(rule.action);
        }
    }
    worst.max(FailureAction::Count)
}

fn retries(Job { spec, status, .. }: &Job) -> Retries {
    let default =
        if spec.backoff_limit_per_index.is_some() { u32::MAX } else { DEFAULT_BACKOFF_LIMIT };
    let failed = status.failed.saturating_add(status.uncounted_terminated_pods.failed.len() as u32);
    match action_on_eviction(&spec.pod_failure_policy.rules) {
        FailureAction::Ignore => Retries::default(),
        FailureAction::Count => Retries {
            left: Some(spec.backoff_limit.unwrap_or(default).saturating_sub(failed)),
            per_index: spec.backoff_limit_per_index,
        },
        // A Job with a failed index ends as Failed too.
        FailureAction::FailIndex | FailureAction::FailJob => {
            Retries { left: Some(0), per_index: None }
        }
    }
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
            requests: template_requests(spec.template),
            retries: Retries::default(),
            create_failure: create_failure(&status),
            deployment: metadata
                .controller()
                .filter(|it| it.kind == "Deployment")
                .map(|it| it.name.clone()),
            min_ready: Duration::from_secs(spec.min_ready_seconds.into()),
            waits_from: (is_ordered && status.ready_replicas < wanted)
                .then_some(spec.ordinals.start),
        }
    }

    pub fn of_job(job: Job) -> Self {
        let ends = ["Complete", "Failed", "FailureTarget", "SuccessCriteriaMet"];
        let has_ended = job
            .status
            .conditions
            .iter()
            .any(|it| ends.contains(&it.type_.as_str()) && it.status == "True");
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
    /// `None` if it is gone, is a custom resource, or is a ReplicaSet that has been scaled to zero.
    pub fn controller(&self, workload: &Workload) -> Option<&Controller> {
        let find = |kind, name| {
            self.controllers.get(&(kind, NamespacedName::new(&workload.namespace, name)))
        };
        let kind = workload.watched_kind()?;
        find(kind, &workload.name).or_else(|| {
            // A dump may lack the ReplicaSet, whose name is the Deployment's and a hash. The Deployment stands in.
            let (deployment, _) = workload.name.rsplit_once('-')?;
            let may_lack_it = kind == Kind::ReplicaSet && self.inventory.origin == Origin::Files;
            if may_lack_it { find(kind, deployment) } else { None }
        })
    }

    /// Whoever says how many pods like this one are wanted. A Deployment moves that number between its ReplicaSets.
    pub fn workload_of(&self, pod: &PodRow) -> Option<Workload> {
        let own = Workload::of(pod)?;
        Some(match self.controller(&own).and_then(|controller| controller.deployment.clone()) {
            Some(name) => Workload { name, kind: OwnerKind::Deployment, ..own },
            None => own,
        })
    }

    /// The earlier pod of its StatefulSet that must be Ready before this one would be made again.
    pub fn awaited_predecessor(
        &self,
        key: &NamespacedName,
        pod: &PodRow,
    ) -> Option<NamespacedName> {
        let workload = Workload::of(pod).filter(|_| pod.owner_kind == OwnerKind::StatefulSet)?;
        let first = self.controller(&workload)?.waits_from?;
        let own: u32 = key.name().rsplit_once('-')?.1.parse().ok()?;
        let set = NamespacedName::new(&workload.namespace, &workload.name);
        let mut earlier = (first..own).map(|ordinal| NamespacedName::indexed(&set, ordinal.into()));
        earlier.find(|key| !self.pods.get(key).is_some_and(|pod| pod.is_placed() && pod.is_ready))
    }

    /// The pod that would take this one's place. It is made from the template, whatever this one was resized to.
    pub fn successor_shape(&self, pod: &PodRow) -> Arc<Shape> {
        let controller = Workload::of(pod).and_then(|workload| self.controller(&workload));
        let Some(controller) = controller.filter(|_| !pod.is_sized_on_admission) else {
            return pod.shape.clone();
        };
        if controller
            .requests
            .iter()
            .all(|(resource, amount)| *amount <= pod.shape.requests.amount(resource))
        {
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
        let on_exit = |operator, code| json!({"action": "FailJob", "onExitCodes": {"operator": operator, "values": [code]}});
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
