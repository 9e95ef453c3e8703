//! Each cause, and each reason to refuse it, on a cluster of three nodes of which the first is at stake.

use std::collections::BTreeSet;

use json_patch::merge;
use karpenter_capi_core::{
    api::kind::GroupKind,
    state::{controller::Workload, fact::Fact, pod::OwnerKind},
};
use karpenter_capi_planner::disrupt::{Horizon, budgets::DisruptionState, displaced::Lack};
use serde_json::{Value, json};

use super::*;

const NOW: &str = "2026-01-01T12:00:00Z";
const EARLIER: &str = "2026-01-01T11:00:00Z";

struct Case {
    objects: Vec<Value>,
    findings: Findings,
    confirmed: BTreeSet<(Source, NamespacedName)>,
    cluster: Result<&'static str, NotReady>,
    protections: Result<(), NotReady>,
}

fn missing_pods() -> MissingPods {
    let workload =
        Workload { namespace: "default".into(), name: "web".into(), kind: OwnerKind::Deployment };
    MissingPods { workload, pods: 1, node: "b".into(), cause: Lack::Refused }
}

fn source_of(kind: &str) -> Source {
    match kind {
        "Machine" => Source::machines(),
        "Cluster" => Source::clusters(),
        "AzureMachine" => {
            Source::Infrastructure(GroupKind::new("infrastructure.cluster.x-k8s.io", kind))
        }
        _ => Source::Workload(*Kind::ALL.iter().find(|known| known.name() == kind).unwrap()),
    }
}

fn holding(type_: &str, reason: &str) -> Value {
    json!({"type": type_, "status": "True", "reason": reason, "lastTransitionTime": EARLIER})
}

/// A claim, its Machine, its infrastructure machine and its Node, all of one name.
fn node(name: &str) -> [Value; 4] {
    let class = json!({"group": keys::GROUP, "kind": keys::NODE_CLASS_KIND, "name": "default"});
    let labels = json!({keys::NODE_POOL: "pool", keys::NODE_CLAIM: name, keys::NODE_CLAIM_UID: name, keys::INITIALIZED: "true"});
    let metadata = json!({"name": name, "uid": name, "labels": labels, "finalizers": [keys::TERMINATION_FINALIZER]});
    let reference = json!({"apiGroup": "infrastructure.cluster.x-k8s.io", "kind": "AzureMachine", "name": name});
    let mut claim = json!({
        "kind": "NodeClaim", "metadata": metadata, "spec": {"nodeClassRef": class, "requirements": []},
        "status": {"providerID": name, "nodeName": name, "conditions": [holding(INITIALIZED, "")]},
    });
    claim["metadata"]["annotations"] = json!({keys::MACHINE: name});
    claim["metadata"]["ownerReferences"] = json!([{"kind": "NodePool", "uid": "pool"}]);
    let machine = json!({"providerID": name, "infrastructureRef": reference, "bootstrap": {"dataSecretName": "data"}});
    [
        claim,
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": metadata, "spec": machine}),
        json!({"apiVersion": "infrastructure.cluster.x-k8s.io/v1beta1", "kind": "AzureMachine", "metadata": metadata}),
        json!({"kind": "Node", "metadata": metadata, "spec": {"providerID": name}, "status": {"conditions": [holding("Ready", "")]}}),
    ]
}

impl Case {
    fn new() -> Self {
        let class = json!({"group": keys::GROUP, "kind": keys::NODE_CLASS_KIND, "name": "default"});
        let spec = json!({
            "disruption": {"consolidateAfter": "0s", "budgets": [{"nodes": "1"}]},
            "template": {"spec": {"nodeClassRef": class, "requirements": []}},
        });
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "controller": true});
        let metadata =
            json!({"name": "a", "uid": "a", "labels": {"app": "web"}, "ownerReferences": [owner]});
        let mut objects = ["a", "b", "c"].map(node).concat();
        objects.push(
            json!({"kind": "NodePool", "metadata": {"name": "pool", "uid": "pool"}, "spec": spec}),
        );
        objects.push(json!({"kind": "Pod", "metadata": metadata, "spec": {"nodeName": "a"}, "status": {"conditions": [holding("Ready", "")]}}));
        let timing =
            Timing { now: NOW.parse().unwrap(), noticed: EARLIER.parse().ok(), resumed: None };
        let findings = Findings { timing, ..Findings::default() };
        Self {
            objects,
            findings,
            confirmed: BTreeSet::new(),
            cluster: Ok("demo"),
            protections: Ok(()),
        }
    }

    fn edit_named(mut self, kind: &str, name: &str, patch: Value) -> Self {
        let object =
            self.objects.iter_mut().find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
        merge(object.unwrap(), &patch);
        self
    }

    fn edit(self, kind: &str, patch: Value) -> Self {
        self.edit_named(kind, if kind == "NodePool" { "pool" } else { "a" }, patch)
    }

    fn annotate(self, kind: &str, key: &str, value: &str) -> Self {
        self.edit(kind, json!({"metadata": {"annotations": {key: value}}}))
    }

    fn delete(self, kind: &str) -> Self {
        self.edit(kind, json!({"metadata": {"deletionTimestamp": NOW}}))
    }

    fn without(mut self, kind: &str) -> Self {
        self.objects.retain(|it| it["kind"] != kind || it["metadata"]["name"] != "a");
        self
    }

    fn confirm(mut self, kinds: &[&str]) -> Self {
        for kind in kinds {
            self.confirmed.insert((
                source_of(kind),
                NamespacedName::new("", if *kind == "Cluster" { "demo" } else { "a" }),
            ));
        }
        self
    }

    fn find(mut self, change: impl FnOnce(&mut Findings)) -> Self {
        change(&mut self.findings);
        self
    }

    fn unready(self, name: &str, since: &str) -> Self {
        let condition = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": since});
        self.edit_named("Node", name, json!({"status": {"conditions": [condition]}}))
    }

    fn taint(self, key: &str) -> Self {
        self.edit("Node", json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}))
    }

    fn spot(self) -> Self {
        self.edit("NodeClaim", json!({"metadata": {"labels": {keys::CAPACITY_TYPE: "spot"}}}))
    }

    fn conditions(self, conditions: &[(&str, &str)]) -> Self {
        let all: Vec<_> = conditions.iter().map(|(type_, reason)| holding(type_, reason)).collect();
        self.edit("NodeClaim", json!({"status": {"conditions": all}}))
    }

    fn pdb(mut self, allowed: u32) -> Self {
        let spec = json!({"selector": {"matchLabels": {"app": "web"}}});
        let status = json!({"disruptionsAllowed": allowed});
        self.objects
            .push(json!({"kind": "PodDisruptionBudget", "metadata": {"name": "web"}, "spec": spec, "status": status}));
        self
    }

    fn tolerating(self, toleration: Value) -> Self {
        self.edit("Pod", json!({"spec": {"tolerations": [toleration]}}))
    }

    /// A move has chosen it, closed it and found room for its pods.
    fn moving() -> Self {
        let chosen = Self::new()
            .annotate("NodeClaim", keys::MOVE, "{}")
            .conditions(&[(INITIALIZED, ""), ("Drifted", "")]);
        chosen.taint(keys::DISRUPTED_TAINT).find(|it| it.has_room = true)
    }

    fn retiring(reason: &str) -> Self {
        let chosen = Self::new().conditions(&[(INITIALIZED, ""), ("DisruptionReason", reason)]);
        chosen.taint(keys::DISRUPTED_TAINT).find(|it| it.has_room = true)
    }

    fn launching() -> Self {
        let claim = json!({"status": {"conditions": [], "nodeName": null}});
        Self::new()
            .edit("NodeClaim", claim)
            .edit("Node", json!({"metadata": {"labels": {keys::INITIALIZED: null}}}))
    }

    fn draining(self) -> Self {
        self.delete("NodeClaim").taint(keys::DISRUPTED_TAINT).find(|it| it.may_drain = true)
    }

    /// The call, or the name of the reason to refuse.
    fn ask(
        &self,
        request: impl for<'a> Fn(&'a Index, &'a NamespacedName) -> Request<'a>,
    ) -> String {
        let mut index = Index::default();
        for object in &self.objects {
            let fact =
                Fact::read_strictly(&source_of(object["kind"].as_str().unwrap()), object).unwrap();
            index.put(fact.key, fact.row);
        }
        let standing = |claim: &Claim| {
            if claim.metadata.name == "a" {
                DisruptionState::Disrupted
            } else {
                DisruptionState::Serving
            }
        };
        let facts = Facts {
            index: &index,
            gates: Gates::default(),
            cluster: self.cluster.clone(),
            protections: self.protections.clone(),
            confirmed: &self.confirmed,
            budgets: &DisruptionBudgets::count(
                &index,
                Horizon::Now,
                self.findings.timing.now,
                standing,
            ),
            brake: &OnceCell::new(),
            findings: self.findings.clone(),
        };
        match authorize(&facts, request(&index, &NamespacedName::new("", "a"))) {
            Ok(Call { action: Action::Delete { grace_seconds: Some(seconds), .. }, .. }) => {
                format!("delete in {seconds}s")
            }
            Ok(call) => call.to_string().split(' ').next().unwrap().into(),
            Err(Denial::Unconfirmed(source, _)) => format!("read {source}"),
            Err(Denial::Protected(protection)) => {
                format!("{protection:?}").split(['(', ' ']).next().unwrap().into()
            }
            Err(denial) => format!("{denial:?}").split('(').next().unwrap().into(),
        }
    }
}

#[track_caller]
fn check_claims(cause: Cause, cases: impl IntoIterator<Item = (Case, &'static str)>) {
    for (row, (case, expected)) in cases.into_iter().enumerate() {
        assert_eq!(
            case.ask(|index, _| Request::Claim(&index.claims["a"], cause)),
            expected,
            "{cause:?}, row {row}"
        );
    }
}

#[track_caller]
fn check(
    request: impl for<'a> Fn(&'a Index, &'a NamespacedName) -> Request<'a>,
    cases: impl IntoIterator<Item = (Case, &'static str)>,
) {
    for (row, (case, expected)) in cases.into_iter().enumerate() {
        assert_eq!(case.ask(&request), expected, "row {row}");
    }
}

fn paused() -> NotReady {
    NotReady::new("ClusterPaused", "")
}

#[test]
fn a_move_needs_its_reason_room_the_budget_and_no_protection() {
    let job =
        json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "unseen", "controller": true}]);
    let bare = || Case::moving().edit("Pod", json!({"metadata": {"ownerReferences": null}}));
    for reason in [Reason::Underutilized, Reason::Drifted, Reason::Expired] {
        check_claims(
            Cause::Voluntary(reason),
            [
                (Case::moving(), "delete"),
                (Case { cluster: Err(paused()), ..Case::moving() }, "CannotObserve"),
                (Case { protections: Err(paused()), ..Case::moving() }, "CannotObserve"),
                (Case::moving().delete("NodePool"), "CauseLapsed"),
                (Case::moving().taint("other"), "NodeOpen"),
                (Case::moving().find(|it| it.has_room = false), "NoRoom"),
                (Case::moving().find(|it| it.pods_not_back = Some(missing_pods())), "PodsNotBack"),
                (Case::moving().unready("b", NOW), "OverBudget"),
                (Case::moving().annotate("Node", keys::DO_NOT_DISRUPT, "true"), "NodeAnnotation"),
                (
                    Case::moving().annotate("Node", keys::SCALE_DOWN_DISABLED, "true"),
                    "NodeAnnotation",
                ),
                (Case::moving().annotate("Pod", keys::DO_NOT_DISRUPT, "true"), "DoNotDisrupt"),
                (Case::moving().annotate("Pod", keys::SAFE_TO_EVICT, "false"), "NotSafeToEvict"),
                (
                    Case::moving().annotate("Pod", keys::SAFE_TO_EVICT, "on-completion"),
                    "UntilCompletion",
                ),
                (
                    Case::moving().edit("Pod", json!({"metadata": {"ownerReferences": job}})),
                    "WouldFailJob",
                ),
                (bare(), "NoController"),
                (bare().annotate("Pod", keys::SAFE_TO_EVICT, "true"), "delete"),
                (Case::moving().pdb(0), "Pdb"),
                (Case::moving().pdb(0).tolerating(json!({"operator": "Exists"})), "Pdb"),
                (Case::moving().pdb(1), "delete"),
            ],
        );
    }
    let with_deadline =
        || bare().edit("NodeClaim", json!({"spec": {"terminationGracePeriod": "1h"}}));
    check_claims(Cause::Voluntary(Reason::Underutilized), [(with_deadline(), "NoController")]);
    let undrifted = Case::moving().conditions(&[(INITIALIZED, "")]);
    check_claims(
        Cause::Voluntary(Reason::Drifted),
        [(with_deadline(), "delete"), (undrifted, "CauseLapsed")],
    );
    check_claims(
        Cause::Voluntary(Reason::Empty),
        [(Case::moving(), "CauseLapsed"), (Case::moving().without("Pod"), "delete")],
    );
}

#[test]
fn a_retirement_needs_its_cause_and_room() {
    let deleted = || {
        Case::retiring("NodePoolDeleted")
            .delete("NodePool")
            .find(|it| it.is_pool_deletion_meant = true)
    };
    check_claims(
        Cause::PoolDeleted,
        [
            (deleted(), "delete"),
            (deleted().find(|it| it.is_pool_deletion_meant = false), "CauseLapsed"),
            (
                deleted().edit("NodePool", json!({"metadata": {"finalizers": ["orphan"]}})),
                "CauseLapsed",
            ),
            (deleted().find(|it| it.has_room = false), "NoRoom"),
            (deleted().unready("b", NOW), "OverBudget"),
            (deleted().unready("a", NOW), "LeftToRepair"),
            (deleted().unready("a", EARLIER).unready("b", EARLIER), "LeftToRepair"),
            (deleted().unready("a", NOW).without("Pod"), "delete"),
            (deleted().annotate("Pod", keys::SAFE_TO_EVICT, "false"), "NotSafeToEvict"),
            (deleted().without("Node"), "read Node"),
        ],
    );
    let surplus = || Case::retiring("ScaledDown").find(|it| it.is_surplus = true);
    check_claims(
        Cause::ScaledDown,
        [
            (surplus().unready("b", NOW), "delete"),
            (surplus().find(|it| it.is_surplus = false), "CauseLapsed"),
            (surplus().find(|it| it.pods_not_back = Some(missing_pods())), "PodsNotBack"),
            (surplus().annotate("Pod", keys::DO_NOT_DISRUPT, "true"), "DoNotDisrupt"),
        ],
    );
}

#[test]
fn a_failure_must_hold_now_and_be_the_nodes_own() {
    let stopped =
        || Case::new().unready("a", NOW).taint("node.cloudprovider.kubernetes.io/shutdown");
    let vm_deleted = || {
        Case::new()
            .unready("a", NOW)
            .edit("AzureMachine", json!({"status": {"vmState": "Deleted"}}))
    };
    let now = NOW.parse().ok();
    check_claims(
        Cause::Unhealthy,
        [
            (Case::new(), "NotBroken"),
            (Case::new().unready("a", NOW), "NotBroken"),
            (Case::new().unready("a", EARLIER), "delete"),
            (Case::new().unready("a", EARLIER).unready("b", NOW), "NotBroken"),
            (Case::new().unready("a", EARLIER).find(|it| it.timing.resumed = now), "NotBroken"),
            (Case::new().unready("a", EARLIER).find(|it| it.timing.noticed = now), "NotBroken"),
            (stopped(), "delete"),
            (stopped().unready("b", NOW), "NotBroken"),
            (stopped().spot().find(|it| it.timing.noticed = now), "delete"),
            (stopped().spot().unready("b", NOW).unready("c", NOW), "NotBroken"),
            (vm_deleted().unready("b", NOW), "NotBroken"),
            (vm_deleted().spot().unready("b", NOW).unready("c", NOW), "delete"),
        ],
    );
    let noticed = || Case::new().taint("aks-node-termination-handler/preempt");
    check_claims(Cause::Interrupted, [(noticed().spot(), "delete"), (noticed(), "NotBroken")]);
    check_claims(
        Cause::GarbageCollected,
        [
            (Case::new().without("Node"), "read Node"),
            (Case::new().without("Node").confirm(&["Node"]), "delete"),
            (Case::new().without("Machine"), "NotBroken"),
            (
                Case::new().without("Machine").unready("a", NOW).confirm(&["Machine"]),
                "read Cluster",
            ),
            (Case::new().without("AzureMachine"), "read AzureMachine"),
            (Case::new().without("AzureMachine").confirm(&["AzureMachine", "Cluster"]), "delete"),
            (Case::launching().without("Node").without("Machine"), "read Machine"),
        ],
    );
}

#[test]
fn a_deletion_by_someone_else_is_followed_only_if_it_is_there() {
    let deleted_unready = || Case::new().unready("a", EARLIER).delete("Node");
    check_claims(
        Cause::NodeDeleted,
        [
            (Case::new().delete("Node"), "delete"),
            (Case::new(), "NotBroken"),
            (deleted_unready(), "delete"),
            (deleted_unready().unready("b", NOW), "NotBroken"),
        ],
    );
    check_claims(
        Cause::MachineDeleted,
        [
            (Case::new(), "CauseLapsed"),
            (Case::new().delete("Machine"), "read Cluster"),
            (Case::new().delete("Machine").confirm(&["Cluster"]), "delete"),
        ],
    );
}

#[test]
fn a_launch_is_given_up_only_if_its_node_never_served() {
    use Cause::*;
    for cause in [
        NameTaken,
        ClassNotReady,
        InsufficientCapacity,
        LaunchTimeout,
        BootstrapFailed,
        RegistrationTimeout,
        InitializationTimeout,
        ExpiredUnused,
    ] {
        check_claims(
            cause,
            [
                (Case::launching(), "delete"),
                (Case::launching().without("Node"), "delete"),
                (Case::new(), "InService"),
                (Case::new().conditions(&[]), "InService"),
                (Case::launching().annotate("Pod", keys::SAFE_TO_EVICT, "false"), "NotSafeToEvict"),
            ],
        );
    }
}

#[test]
fn a_node_is_unneeded_only_if_it_never_served_and_has_no_pod() {
    check_claims(
        Cause::Unneeded,
        [
            (Case::launching().without("Pod"), "delete"),
            (Case::launching(), "InService"),
            (Case::launching().delete("Pod"), "InService"),
            (Case::launching().without("Pod").unready("a", NOW), "InService"),
            (Case::launching().without("Node"), "CauseLapsed"),
            (Case::new().without("Pod"), "InService"),
        ],
    );
}

#[test]
fn a_launch_is_cancelled_only_while_it_has_no_node() {
    let booting = || Case::launching().without("Node");
    check_claims(
        Cause::Cancelled,
        [
            (booting(), "delete"),
            (booting().annotate("NodeClaim", keys::DO_NOT_DISRUPT, "true"), "NodeAnnotation"),
            (Case::launching().without("Pod"), "InService"),
            (Case::new().without("Node"), "InService"),
        ],
    );
}

#[test]
fn a_voluntary_drain_waits_while_others_have_just_used_the_retries_of_a_job() {
    let with_retries = |mut case: Case, left: usize| {
        let job =
            json!({"kind": "Job", "metadata": {"name": "train"}, "spec": {"backoffLimit": 6}});
        let owner =
            json!({"apiVersion": "batch/v1", "kind": "Job", "name": "train", "controller": true});
        case.objects.push(job);
        let job = Workload { namespace: "".into(), name: "train".into(), kind: OwnerKind::Job };
        case.findings.job_retries_left.insert(job, left);
        case.edit("Pod", json!({"metadata": {"ownerReferences": [owner]}})).draining()
    };
    check(
        |index, pod| Request::Pod(&index.claims["a"], pod, PodRemoval::Evict),
        [
            (with_retries(Case::moving(), 0), "JobRetriesUsed"),
            (with_retries(Case::moving(), 1), "evict"),
            (with_retries(Case::new(), 0), "evict"),
        ],
    );
}

#[test]
fn a_pod_is_evicted_only_from_a_closed_node_and_deleted_only_by_force_of_facts() {
    let (all, ours) = (
        json!({"operator": "Exists"}),
        json!({"key": keys::DISRUPTED_TAINT, "operator": "Exists"}),
    );
    let draining = || Case::new().draining();
    check(
        |index, pod| Request::Pod(&index.claims["a"], pod, PodRemoval::Evict),
        [
            (draining(), "evict"),
            (Case::moving(), "NotMeant"),
            (draining().find(|it| it.may_drain = false), "NotMeant"),
            (draining().edit("Pod", json!({"spec": {"nodeName": "b"}})), "CauseLapsed"),
            (draining().taint("other"), "NodeOpen"),
            (draining().tolerating(ours.clone()), "NodeOpen"),
            (
                draining().tolerating(ours).edit("Node", json!({"spec": {"unschedulable": true}})),
                "evict",
            ),
            (
                draining()
                    .tolerating(all.clone())
                    .edit("Node", json!({"spec": {"unschedulable": true}})),
                "NodeOpen",
            ),
            (draining().tolerating(all).without("Node").confirm(&["Node"]), "evict"),
            (draining().annotate("Pod", keys::DO_NOT_DISRUPT, "true"), "DoNotDisrupt"),
            (draining().annotate("Pod", keys::SAFE_TO_EVICT, "false"), "evict"),
            (
                Case::moving().draining().annotate("Pod", keys::SAFE_TO_EVICT, "false"),
                "NotSafeToEvict",
            ),
        ],
    );
    let due = |deadline: &str| draining().find(|it| it.deadline = deadline.parse().ok());
    check(
        |index, pod| Request::Pod(&index.claims["a"], pod, PodRemoval::Delete),
        [
            (draining(), "NoForce"),
            (due("2026-01-01T12:00:31Z"), "NoForce"),
            (due("2026-01-01T12:00:20Z"), "delete in 20s"),
            (draining().unready("a", EARLIER), "delete in 1s"),
            (draining().unready("a", EARLIER).unready("b", NOW), "NoForce"),
            (draining().spot().unready("a", NOW).delete("Node"), "NoForce"),
        ],
    );
    let gone = || draining().unready("a", NOW).without("Machine");
    check(
        |index, pod| Request::Pod(&index.claims["a"], pod, PodRemoval::ForceDelete),
        [
            (due(EARLIER), "NoForce"),
            (gone(), "read Machine"),
            (gone().confirm(&["Machine", "Cluster"]), "delete in 0s"),
        ],
    );
}

#[test]
fn a_machine_and_a_node_go_only_after_the_drain() {
    let listed = || Case::new().draining().find(|it| it.was_listed_empty = true);
    check(
        |index, _| Request::Machine(&index.claims["a"], &index.machines["a"]),
        [
            (listed().without("Pod"), "delete"),
            (listed(), "NotDrained"),
            (Case::new().draining().without("Pod"), "NotDrained"),
            (Case::new().without("Pod"), "NotMeant"),
            (listed().without("Node"), "read Node"),
            (listed().without("Node").confirm(&["Node"]), "delete"),
        ],
    );
    check(
        |index, _| Request::Machine(&index.claims["a"], &index.machines["b"]),
        [(listed().without("Pod"), "CauseLapsed")],
    );
    let tolerant = || listed().tolerating(json!({"operator": "Exists"}));
    let ended = || listed().without("Machine").conditions(&[(INSTANCE_TERMINATING, "")]);
    check(
        |index, _| Request::Node(&index.claims["a"], &index.nodes["a"]),
        [
            (listed(), "NotDrained"),
            (tolerant(), "delete"),
            (tolerant().delete("Node"), "patch"),
            (tolerant().pdb(0), "Pdb"),
            (tolerant().annotate("Pod", keys::DO_NOT_DISRUPT, "true"), "DoNotDisrupt"),
            (ended(), "read Machine"),
            (ended().confirm(&["Machine", "Cluster"]), "delete"),
        ],
    );
}

#[test]
fn what_has_no_claim_goes_only_if_nothing_runs_behind_it() {
    let never_started = json!({"spec": {"providerID": null, "bootstrap": null}});
    let orphan =
        || Case::new().without("NodeClaim").without("Node").edit("Machine", never_started.clone());
    check(
        |index, _| Request::OrphanedMachine(&index.machines["a"]),
        [
            (Case::new().without("NodeClaim").unready("a", EARLIER), "InService"),
            (Case::new().without("Node").edit("Machine", never_started.clone()), "CauseLapsed"),
            (orphan(), "read NodeClaim"),
            (orphan().confirm(&["NodeClaim", "Cluster"]), "delete"),
        ],
    );
    check(
        |index, _| Request::AbandonedNode(&index.nodes["a"]),
        [
            (Case::new(), "CauseLapsed"),
            (Case::new().delete("Node"), "InService"),
            (Case::new().delete("Node").without("NodeClaim"), "InService"),
            (Case::new().delete("Node").without("NodeClaim").without("Machine"), "patch"),
        ],
    );
    check(
        |index, _| Request::Uninstall(Kind::NodePool, &index.pools["pool"].metadata),
        [(Case::new(), "delete")],
    );
    check(
        |index, _| Request::Uninstall(Kind::Node, &index.nodes["a"].metadata),
        [(Case::new(), "CauseLapsed")],
    );
}
