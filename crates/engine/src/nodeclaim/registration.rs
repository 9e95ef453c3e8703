//! From a launched VM to a Node that pods may use: registration, the hold taint, and initialization.

use std::time::Duration;

use karpenter_capi_core::{
    api::{
        condition::{
            CONSISTENT_STATE_FOUND, ConditionUpdate, DRIFTED, INITIALIZED, LAUNCHED, REGISTERED,
        },
        kind::Kind,
        meta::{Meta, Owner},
    },
    capi::{NotReady, failure::ProviderError},
    model::{
        brief_list,
        duration::after,
        keys,
        labels::Labels,
        quantity::Amount,
        taint::{self, Effect, Taint},
    },
    state::fact::{Claim, NodeRow},
};
use karpenter_capi_planner::disrupt::cause::Cause;
use serde_json::json;

use crate::{
    claim_context::ClaimContext,
    events::{EventReason, warning},
    flow::{Flow, Yield, request, request_if},
    node_patches::untainting,
    nodeclaim::{
        launcher::{GiveUpKind, LaunchFlow, Launcher, give_up},
        timeouts,
    },
    outbox::Message,
    protocol::Call,
    provisioner::steering::{Steering, wants_steering},
};

/// The kubelet and the cloud controller manager know these labels better than we do.
const REPORTED_LABELS: [&str; 6] =
    [keys::ARCH, keys::OS, keys::WINDOWS_BUILD, keys::ZONE, keys::REGION, keys::INSTANCE_TYPE];
/// A network plugin that does not tolerate the hold taint cannot make its node Ready. After this
/// long it gets its chance.
const MAX_UNREADY_HOLD: Duration = Duration::from_secs(90);
/// A stage that takes longer than this is reported on the claim's pods.
const SLOW_STAGE: Duration = Duration::from_mins(5);
const MACHINE_DELAY: Duration = Duration::from_mins(1);

/// A stage of a launch that is not complete yet.
struct Stage {
    condition: &'static str,
    /// The condition that became true when this stage began.
    previous: &'static str,
    timeout: Option<Duration>,
    timeout_cause: Cause,
}

impl Launcher {
    fn wait_in(
        &mut self,
        cx: &mut ClaimContext,
        stage: &Stage,
        update: ConditionUpdate,
    ) -> LaunchFlow {
        let message = update.message.clone();
        if let Err(not_ready) = cx.view.active_cluster() {
            // The reason tells a later controller that the timeout was not running.
            let is_paused = not_ready.reason == NotReady::CLUSTER_PAUSED;
            let paused = ConditionUpdate::pending(not_ready.reason, &message);
            cx.set(stage.condition, if is_paused { paused } else { update });
            return Err(Yield::Wait.into());
        }
        let resumed = timeouts::resumed_at(cx, stage.condition)?;
        cx.set(stage.condition, update);
        let began =
            cx.status.conditions.true_since(stage.previous).unwrap_or(cx.now()).max(resumed);
        if let Some(timeout) = stage.timeout
            && timeouts::is_overdue(cx, after(began, timeout))
        {
            let goal = stage.condition.to_lowercase();
            let why = format!("not {goal} within {}s: {message}", timeout.as_secs());
            return give_up(GiveUpKind::TimedOut, stage.timeout_cause, why);
        }
        self.claims.entry(cx.name).problem =
            cx.has_reached(after(began, SLOW_STAGE)).then_some(message);
        Err(Yield::Wait.into())
    }

    pub(super) fn register(&mut self, cx: &mut ClaimContext) -> LaunchFlow {
        if cx.is_stored(REGISTERED) {
            if let Some(node) = cx.node {
                cx.status.node_name = Some((&node.metadata.name).into());
                adopt(cx, node)?;
            }
            return Ok(());
        }
        let mut stage = Stage {
            condition: REGISTERED,
            previous: LAUNCHED,
            timeout: Some(cx.timeouts().for_registration()),
            timeout_cause: Cause::RegistrationTimeout,
        };
        let id = cx.claim.status.provider_id.clone().unwrap_or_default();
        let nodes = cx.view.index.own_nodes(cx.claim);
        let node = match nodes.as_slice() {
            [only] => only,
            [live, stale, ..] if live.is_ready && !stale.is_ready => live,
            [] => {
                let mut message = format!("no Node has joined with providerID {id}");
                if let Some(ProviderError::Retrying(error)) = self.provider_error(cx) {
                    message += &format!("; the provider reports {error}");
                }
                return self.wait_in(cx, &stage, ConditionUpdate::pending("NodeNotFound", message));
            }
            several => {
                let names = brief_list(several.iter().map(|node| &node.metadata.name));
                let message =
                    format!("Nodes {names} all have providerID {id}; delete the stale ones");
                stage.timeout = None;
                return self.wait_in(
                    cx,
                    &stage,
                    ConditionUpdate::fails("MultipleNodesFound", message),
                );
            }
        };
        adopt(cx, node)?;
        if cx.status.capacity.is_empty() {
            cx.status.capacity = node.capacity.clone();
            cx.status.allocatable = node.allocatable.clone();
        }
        cx.status.node_name = Some((&node.metadata.name).into());
        cx.set_true(REGISTERED);
        let state = self.claims.entry(cx.name);
        if !state.has_registered {
            state.has_registered = true;
            cx.out.post(Message::NodeRegistered(cx.claim.clone()));
        }
        Ok(())
    }

    pub(super) fn initialize(&mut self, cx: &mut ClaimContext) -> LaunchFlow {
        let node = cx.node.ok_or(Yield::Wait)?;
        if !cx.is_stored(INITIALIZED) {
            if !node.metadata.labels.contains(keys::INITIALIZED) {
                return self.label_once_usable(cx, node);
            }
            cx.set_true(INITIALIZED);
            let is_drifted = cx.status.conditions.is_true(DRIFTED);
            cx.out.post(Message::NodeInitialized { claim: cx.claim.clone(), is_drifted });
            self.claims.entry(cx.name).problem = None;
        }
        check_consistency(cx, node);
        Ok(())
    }

    fn label_once_usable(&mut self, cx: &mut ClaimContext, node: &NodeRow) -> LaunchFlow {
        if let Some(unmet) = why_unusable(cx, node) {
            let index = &cx.view.index;
            // The default must not take away a node that works for some pods.
            let is_kept = cx.timeouts().initialization.is_none()
                && index.node_usage(&node.metadata.name).reschedulable > 0;
            let stage = Stage {
                condition: INITIALIZED,
                previous: REGISTERED,
                timeout: index.initialization_timeout(cx.claim).filter(|_| !is_kept),
                timeout_cause: Cause::InitializationTimeout,
            };
            return self.wait_in(cx, &stage, unmet);
        }
        tracing::info!(nodeclaim = %cx.name, node = %node.metadata.name, "node is ready for pods");
        let patch = json!({"metadata": {"labels": {keys::INITIALIZED: "true"}}});
        Err(Call::patch(Kind::Node, &node.metadata, patch).into())
    }
}

/// Gives the Node our finalizer and owners and, the first time, its labels and taints. One write
/// does all of it, so that the Node is never open to pods without them.
fn adopt(cx: &mut ClaimContext, node: &NodeRow) -> Flow {
    let metadata = &node.metadata;
    let claim = &cx.claim.metadata;
    let undeletable_owner = cx.view.index.undeletable_owner.as_ref();
    let has_owner = |uid| metadata.owner_references.iter().any(|owner| &owner.uid == uid);
    let has_finalizer = metadata.has_finalizer(keys::TERMINATION_FINALIZER);
    let has_owners = undeletable_owner.is_none_or(|it| has_owner(&it.uid) && has_owner(&claim.uid));
    if (has_finalizer && has_owners) || metadata.is_deleting() {
        return Ok(());
    }
    let mut finalizers = metadata.finalizers.clone();
    if !has_finalizer {
        finalizers.push(keys::TERMINATION_FINALIZER.into());
    }
    let mut owners = metadata.owner_references.clone();
    owners.retain(|owner| !keys::NODE_OWNERS.contains(&owner.kind.as_str()));
    // The claim is an owner only beside one that cannot go. Otherwise losing the claim would make
    // the garbage collector delete the Node.
    if let Some(undeletable_owner) = undeletable_owner {
        owners.push(Owner::new(&Kind::NodeClaim.api_version(), "NodeClaim", claim));
        owners.push(undeletable_owner.clone());
    }
    let mut patch = json!({"metadata": {"finalizers": finalizers, "ownerReferences": owners}});
    if !metadata.labels.contains(keys::REGISTERED) {
        let mut annotations = claim.annotations.clone();
        annotations.retain(|key, _| keys::domain(key) != keys::GROUP && !keys::is_tracking(key));
        patch["metadata"]["labels"] = json!(labels_at_registration(claim, node));
        patch["metadata"]["annotations"] = json!(annotations);
        patch["spec"] = json!({"taints": taints_at_registration(cx, node)});
    }
    request(Call::patch(Kind::Node, metadata, patch))
}

fn labels_at_registration(claim: &Meta, node: &NodeRow) -> Labels {
    let is_reported =
        |key: &str| REPORTED_LABELS.contains(&key) && node.metadata.labels.contains(key);
    let mut labels = claim.labels.clone();
    labels.retain(|key, _| !is_reported(key) && !keys::is_tracking(key));
    labels.set(keys::NODE_CLAIM, &claim.name);
    labels.set(keys::REGISTERED, "true");
    labels
}

fn taints_at_registration(cx: &mut ClaimContext, node: &NodeRow) -> Vec<Taint> {
    let Claim { metadata, spec, .. } = cx.claim.as_ref();
    let came_tainted = node.has_taint(keys::UNREGISTERED_TAINT);
    let mut taints = node.taints.clone();
    taints.retain(|taint| taint.key != keys::UNREGISTERED_TAINT);
    if node.metadata.labels.value(keys::DO_NOT_SYNC_TAINTS) != Some("true") {
        taint::merge(&mut taints, &spec.taints);
        // A Node that came as we configured it came with the startup taints too. If one of those is
        // gone, it has done its job.
        if !came_tainted || !node.metadata.labels.contains(keys::NODE_CLAIM) {
            taint::merge(&mut taints, &spec.startup_taints);
        }
    }
    if !came_tainted {
        let message = format!(
            "Node {} joined without the taint {}, so pods may have come early",
            node.metadata.name,
            keys::UNREGISTERED_TAINT
        );
        cx.emit(warning(EventReason::UnregisteredTaintMissing, message));
    } else if wants_steering(cx.view) && !metadata.annotations.contains(keys::REPLACES) {
        taints.push(Taint::new(keys::HOLD_TAINT, Effect::NoSchedule));
    }
    taints
}

/// Removes the taint that keeps pods off a new node, once steering has released the node.
pub fn remove_hold_taint(cx: &mut ClaimContext, steering: &Steering) -> Flow {
    let Some(node) = cx.node.filter(|node| node.has_taint(keys::HOLD_TAINT)) else {
        if steering.knows(cx.name) {
            cx.out.post(Message::NodeOpened(cx.name.clone()));
        }
        return Ok(());
    };
    let registered = cx.status.conditions.true_since(REGISTERED).unwrap_or(cx.now());
    if !node.is_ready {
        if !cx.has_reached(after(registered, MAX_UNREADY_HOLD)) {
            return Ok(());
        }
    } else if !steering.is_released(cx.name) {
        let ready = node.condition("Ready").and_then(|it| it.last_transition_time.as_ref());
        let usable = ready.map_or(registered, |time| time.0.max(registered));
        let waited = Duration::try_from(cx.now().duration_since(usable)).unwrap_or_default();
        // A hold that began before this process did is over.
        if let Some(since) = cx.view.now.uptime.checked_sub(waited) {
            cx.out.post(Message::NodeHeld { claim: cx.name.clone(), since });
            return Ok(());
        }
    }
    request_if(untainting(node, keys::HOLD_TAINT))
}

/// The condition `Initialized` of a node that pods cannot use yet.
fn why_unusable(cx: &ClaimContext, node: &NodeRow) -> Option<ConditionUpdate> {
    let name = &node.metadata.name;
    let spec = &cx.claim.spec;
    if !node.is_ready {
        return Some(ConditionUpdate::pending("NodeNotReady", format!("Node {name} is not Ready")));
    }
    let is_startup = |taint: &&Taint| spec.startup_taints.iter().any(|it| it.collides_with(taint));
    if let Some(taint) = node.taints.iter().find(is_startup) {
        let message = format!("Node {name} still has the startup taint {taint}");
        return Some(ConditionUpdate::pending("StartupTaintsExist", message));
    }
    if let Some(taint) = node.taints.iter().find(|taint| taint.is_transient()) {
        let mut message = format!("Node {name} still has the taint {taint}");
        if taint.key == keys::CAPI_UNINITIALIZED_TAINT
            && let Some(id) = cx.machine.and_then(|machine| machine.provider_id.as_ref())
            && *id != node.provider_id_as_written
        {
            message +=
                &format!(", which Cluster API will not lift: it expects exactly providerID {id}");
        }
        return Some(ConditionUpdate::pending("KnownEphemeralTaintsExist", message));
    }
    let published = cx.view.index.devices.drivers_on(name);
    let drivers = cx.claim.metadata.annotations.value(keys::REQUESTED_DRIVERS).unwrap_or_default();
    let is_missing = |driver: &&str| !driver.is_empty() && published.iter().all(|it| it != driver);
    if let Some(driver) = drivers.split(',').map(str::trim).find(is_missing) {
        let message = format!(
            "Node {name} has no ResourceSlices of {driver}; check that this DRA driver runs on it"
        );
        return Some(ConditionUpdate::pending("DRADriverPoolsNotPublished", message));
    }
    let (missing, _) = spec.resources.requests.iter().find(|(resource, requested)| {
        **requested > Amount::ZERO
            && node.allocatable.amount(resource) == Amount::ZERO
            && !is_served_by_devices(cx, node, resource)
    })?;
    let message = format!("Node {name} reports no {missing}; check that its device plugin runs");
    Some(ConditionUpdate::pending("ResourceNotRegistered", message))
}

/// A Node does not report an extended resource that it has through a DeviceClass.
fn is_served_by_devices(cx: &ClaimContext, node: &NodeRow, resource: &str) -> bool {
    let devices = &cx.view.index.devices;
    devices.class_serving(resource).is_some() && !devices.drivers_on(&node.metadata.name).is_empty()
}

/// Warns if the node has lost its Machine, or has less than 90% of a resource that the claim expected.
fn check_consistency(cx: &mut ClaimContext, node: &NodeRow) {
    let Some(message) = lost_machine(cx).or_else(|| lacking_resource(cx, node)) else {
        cx.set_true(CONSISTENT_STATE_FOUND);
        return;
    };
    cx.emit(warning(EventReason::FailedConsistencyCheck, &message));
    cx.set(CONSISTENT_STATE_FOUND, ConditionUpdate::fails("ConsistencyCheckFailed", message));
}

/// The node works, and is not replaced: deleting its claim would no longer delete its VM.
fn lost_machine(cx: &mut ClaimContext) -> Option<String> {
    let name =
        cx.claim.metadata.annotations.value(keys::MACHINE).filter(|_| cx.machine.is_none())?;
    // After `clusterctl move` the Machines may show up late.
    let settled = after(cx.view.activity.active_since()?, MACHINE_DELAY);
    cx.has_reached(settled).then(|| {
        format!(
            "its Machine {name} is gone, so nothing can delete its VM; restore the Machine, or \
             delete the NodeClaim to drain the node, and then delete the VM yourself"
        )
    })
}

fn lacking_resource(cx: &ClaimContext, node: &NodeRow) -> Option<String> {
    cx.claim.spec.resources.requests.keys().find_map(|resource| {
        let expected = cx.status.capacity.amount(resource);
        let found = node.capacity.amount(resource);
        (found.0 < expected.0 / 10 * 9 && !is_served_by_devices(cx, node, resource))
            .then(|| format!("expected {expected} {resource}, found {found}"))
    })
}
