//! From a launched machine to a Node that pods may use.

use std::{sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::{
        condition::{
            CONSISTENT_STATE_FOUND, ConditionUpdate, DRIFTED, INITIALIZED, LAUNCHED, REGISTERED,
        },
        kind::Kind,
        meta::Owner,
    },
    model::{
        Text, brief_list,
        duration::after,
        keys,
        quantity::Amount,
        taint::{self, Effect, Taint},
    },
    state::fact::NodeRow,
};
use serde_json::json;

use super::{Cause, Pass, moving::untainting};
use crate::{
    Halt, Step, make,
    protocol::{Call, Severity},
};

/// The kubelet and the cloud controller know these better than we do.
const REPORTED: [&str; 6] =
    [keys::ARCH, keys::OS, keys::WINDOWS_BUILD, keys::ZONE, keys::REGION, keys::INSTANCE_TYPE];
/// A network plugin that does not tolerate the holding taint could not make its node Ready. It gets its chance then.
const UNREADY_HOLD: Duration = Duration::from_secs(90);
/// A stage that takes longer than this is reported on the claim's pods.
const SLOW: Duration = Duration::from_secs(5 * 60);

impl Pass<'_> {
    /// Waits for `stage`, which began when `previous` was reached, unless it has taken longer than `timeout`.
    fn await_stage(
        &mut self,
        stage: &str,
        verdict: ConditionUpdate,
        previous: &str,
        timeout: Option<Duration>,
        cause: Cause,
    ) -> Step {
        let message = verdict.message.clone();
        self.set(stage, verdict);
        let Some(active_since) = self.engine.active_since else { return Err(Halt::Wait) };
        let began = self
            .status
            .conditions
            .true_since(previous)
            .unwrap_or(self.engine.now.wall)
            .max(active_since);
        if let Some(timeout) = timeout.filter(|timeout| self.has_reached(after(began, *timeout))) {
            return self.time_out(
                cause,
                &format!("not {} within {}s: {message}", stage.to_lowercase(), timeout.as_secs()),
            );
        }
        self.memo().trouble = self.has_reached(after(began, SLOW)).then_some(message);
        Err(Halt::Wait)
    }

    pub(super) fn register(&mut self) -> Step {
        if self.claim.status.conditions.is_true(REGISTERED) {
            let Some(node) = self.node.clone() else { return Ok(()) };
            self.status.node_name = Some((&node.metadata.name).into());
            return self.own(&node);
        }
        let timeout = Some(self.engine.timeouts(&self.claim).for_registration());
        let id = self.claim.status.provider_id.clone().unwrap_or_default();
        let node = match self.engine.index.own_nodes(&self.claim).as_slice() {
            [only] => only.clone(),
            [live, stale, ..] if live.is_ready && !stale.is_ready => live.clone(),
            [] => {
                let verdict = ConditionUpdate::pending(
                    "NodeNotFound",
                    format!("no Node has joined with providerID {id}"),
                );
                return self.await_stage(
                    REGISTERED,
                    verdict,
                    LAUNCHED,
                    timeout,
                    Cause::RegistrationTimeout,
                );
            }
            several => {
                let names = brief_list(several.iter().map(|node| &node.metadata.name));
                let verdict = ConditionUpdate::fails(
                    "MultipleNodesFound",
                    format!("Nodes {names} all have providerID {id}; delete the stale ones"),
                );
                return self.await_stage(
                    REGISTERED,
                    verdict,
                    LAUNCHED,
                    None,
                    Cause::RegistrationTimeout,
                );
            }
        };
        self.own(&node)?;
        if self.status.capacity.is_empty() {
            (self.status.capacity, self.status.allocatable) =
                (node.capacity.clone(), node.allocatable.clone());
        }
        self.status.node_name = Some((&node.metadata.name).into());
        self.set(REGISTERED, ConditionUpdate::holds(REGISTERED));
        if !std::mem::replace(&mut self.memo().has_registered, true) {
            self.engine.note_start(&self.claim, None);
        }
        Ok(())
    }

    fn own(&mut self, node: &Arc<NodeRow>) -> Step {
        let lasting = self.engine.index.lasting_owner.as_ref().map(|owner| &owner.uid);
        let owns = |uid| node.metadata.owner_references.iter().any(|owner| &owner.uid == uid);
        let is_owned = node.metadata.has_finalizer(keys::TERMINATION_FINALIZER)
            && lasting.is_none_or(|lasting| owns(lasting) && owns(&self.claim.metadata.uid));
        make((!is_owned && !node.metadata.is_deleting()).then(|| self.adopt(node)))
    }

    /// One write gives the Node everything, so that it is never open to pods without its labels and taints.
    fn adopt(&mut self, node: &Arc<NodeRow>) -> Call {
        let claim = self.claim.clone();
        let mut finalizers = node.metadata.finalizers.clone();
        finalizers.extend(
            (!node.metadata.has_finalizer(keys::TERMINATION_FINALIZER))
                .then(|| Text::from(keys::TERMINATION_FINALIZER)),
        );
        let mut owners = node.metadata.owner_references.clone();
        owners.retain(|owner| !keys::NODE_OWNERS.contains(&owner.kind.as_str()));
        // Only beside an owner that cannot go, or losing the claim would make the garbage collector delete the Node.
        if let Some(lasting) = self.engine.index.lasting_owner.clone() {
            owners.extend([
                Owner::new(&Kind::NodeClaim.api_version(), "NodeClaim", &claim.metadata),
                lasting,
            ]);
        }
        let mut patch = json!({"metadata": {"finalizers": finalizers, "ownerReferences": owners}});
        if node.metadata.labels.contains(keys::REGISTERED) {
            return Call::patch(Kind::Node, &node.metadata, patch);
        }

        let mut labels = claim.metadata.labels.clone();
        let is_reported = |key: &str| REPORTED.contains(&key) && node.metadata.labels.contains(key);
        labels.retain(|key, _| !is_reported(key) && !keys::is_tracking(key));
        labels.set(keys::NODE_CLAIM, &claim.metadata.name);
        labels.set(keys::REGISTERED, "true");
        let mut annotations = claim.metadata.annotations.clone();
        annotations.retain(|key, _| keys::domain(key) != keys::GROUP && !keys::is_tracking(key));
        let mut taints = node.taints.clone();
        taints.retain(|taint| taint.key != keys::UNREGISTERED_TAINT);
        let was_closed = taints.len() < node.taints.len();
        if node.metadata.labels.value(keys::DO_NOT_SYNC_TAINTS) != Some("true") {
            // A Node that came as we configured it came with the startup taints too. One that is gone has done its job.
            let is_as_configured = was_closed && node.metadata.labels.contains(keys::NODE_CLAIM);
            taint::merge(
                &mut taints,
                claim
                    .spec
                    .taints
                    .iter()
                    .chain(claim.spec.startup_taints.iter().filter(|_| !is_as_configured)),
            );
        }
        if was_closed
            && self.engine.wants_steering()
            && !claim.metadata.annotations.contains(keys::REPLACES)
        {
            taints.push(Taint::new(keys::HOLD_TAINT, Effect::NoSchedule));
        }
        if !was_closed {
            let message = format!(
                "Node {} joined without the taint {}, so pods may have come early",
                node.metadata.name,
                keys::UNREGISTERED_TAINT
            );
            self.tell(Severity::Warning, "UnregisteredTaintMissing", message);
        }
        patch["metadata"]["labels"] = json!(labels);
        patch["metadata"]["annotations"] = json!(annotations);
        patch["spec"] = json!({"taints": taints});
        Call::patch(Kind::Node, &node.metadata, patch)
    }

    /// Lifts the taint that holds a new node closed, once steering has had its time.
    pub(super) fn open(&mut self) -> Step {
        let Some(node) = self.node.clone().filter(|node| node.has_taint(keys::HOLD_TAINT)) else {
            self.engine.steering.forget(&self.name);
            return Ok(());
        };
        let now = self.engine.now;
        let registered = self.status.conditions.true_since(REGISTERED).unwrap_or(now.wall);
        let may_open = if node.is_ready {
            let ready = node
                .condition("Ready")
                .and_then(|it| it.last_transition_time.as_ref())
                .map(|time| time.0);
            let waited = Duration::try_from(
                now.wall.duration_since(ready.unwrap_or(registered).max(registered)),
            );
            // A hold that began before this process did is over.
            now.uptime
                .checked_sub(waited.unwrap_or_default())
                .is_none_or(|since| self.engine.steering.hold(&self.name, since))
        } else {
            self.has_reached(after(registered, UNREADY_HOLD))
        };
        make(untainting(&node, keys::HOLD_TAINT).filter(|_| may_open))
    }

    fn uninitialized(&self, node: &NodeRow) -> Option<ConditionUpdate> {
        let (name, spec) = (&node.metadata.name, &self.claim.spec);
        let startup = node
            .taints
            .iter()
            .find(|taint| spec.startup_taints.iter().any(|startup| startup.collides_with(taint)));
        let missing = spec.resources.requests.iter().find(|(it, amount)| {
            **amount > Amount::ZERO && node.allocatable.amount(it) == Amount::ZERO
        });
        let own_id = self.machine.as_ref().and_then(|machine| machine.provider_id.as_ref());
        let (reason, message) = if !node.is_ready {
            ("NodeNotReady", format!("Node {name} is not Ready"))
        } else if let Some(taint) = startup {
            ("StartupTaintsExist", format!("Node {name} still has the startup taint {taint}"))
        } else if let Some(taint) = node.taints.iter().find(|taint| taint.is_transient()) {
            let mismatch = own_id.filter(|id| {
                taint.key == keys::CAPI_UNINITIALIZED_TAINT && **id != node.provider_id_as_written
            });
            let hint = mismatch.map(|id| {
                format!(", which Cluster API will not lift: it expects exactly providerID {id}")
            });
            (
                "KnownEphemeralTaintsExist",
                format!("Node {name} still has the taint {taint}{}", hint.unwrap_or_default()),
            )
        } else {
            (
                "ResourceNotRegistered",
                format!("Node {name} reports no {}; check that its device plugin runs", missing?.0),
            )
        };
        Some(ConditionUpdate::pending(reason, message))
    }

    pub(super) fn initialize(&mut self) -> Step {
        let Some(node) = self.node.clone() else { return Err(Halt::Wait) };
        if !self.claim.status.conditions.is_true(INITIALIZED) {
            if !node.metadata.labels.contains(keys::INITIALIZED) {
                if let Some(verdict) = self.uninitialized(&node) {
                    let timeout = self.engine.timeouts(&self.claim).for_initialization();
                    return self.await_stage(
                        INITIALIZED,
                        verdict,
                        REGISTERED,
                        timeout,
                        Cause::InitializationTimeout,
                    );
                }
                tracing::info!(nodeclaim = %self.name, node = %node.metadata.name, "node is ready for pods");
                return Err(Call::patch(
                    Kind::Node,
                    &node.metadata,
                    json!({"metadata": {"labels": {keys::INITIALIZED: "true"}}}),
                )
                .into());
            }
            self.set(INITIALIZED, ConditionUpdate::holds(INITIALIZED));
            self.engine.note_good_start(&self.claim);
            if let Some(pool) = self
                .claim
                .metadata
                .labels
                .value(keys::NODE_POOL)
                .filter(|_| !self.status.conditions.is_true(DRIFTED))
            {
                self.engine.disruption.setbacks.forgive(pool);
            }
            self.memo().trouble = None;
        }
        let promised = self
            .claim
            .spec
            .resources
            .requests
            .keys()
            .map(|resource| (resource, self.status.capacity.amount(resource)));
        let short = promised
            .into_iter()
            .find(|(resource, promised)| node.capacity.amount(resource).0 < promised.0 / 10 * 9);
        let verdict = match short.map(|(resource, promised)| {
            format!("expected {promised} {resource}, found {}", node.capacity.amount(resource))
        }) {
            Some(message) => {
                self.tell(Severity::Warning, "FailedConsistencyCheck", &message);
                ConditionUpdate::fails("ConsistencyCheckFailed", message)
            }
            None => ConditionUpdate::holds(CONSISTENT_STATE_FOUND),
        };
        self.set(CONSISTENT_STATE_FOUND, verdict);
        Ok(())
    }
}
