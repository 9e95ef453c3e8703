//! From a claim to a Machine, its infrastructure machine and its bootstrap config, in that order.
//! No VM starts without the last of these.

use std::{sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, LAUNCHED},
        kind::{Kind, Source},
        meta::Meta,
        node_claim, requirement,
    },
    capi::{
        NotReady,
        class::Resolution,
        failure::ProviderError,
        machine::{self, Machine},
        render::{CloudConfig, Launch},
        terms::{Caps, Trust},
    },
    model::{
        duration::after,
        keys,
        labels::{self, Labels},
        names::machine_name,
        requirement::Requirements,
    },
    state::{
        fact::{Claim, Pool},
        index::is_owned_by,
        pools::{ChosenOffering, PoolView},
        snapshot::Snapshot,
    },
};
use karpenter_capi_planner::{
    disrupt::cause::Cause,
    plan::{
        cheapest_nodes,
        draft::{self, offering_annotations},
    },
};
use serde_json::json;

use crate::{
    claim_context::ClaimContext,
    events::{EventReason, warning},
    flow::{Flow, Yield, request},
    nodeclaim::{
        launcher::{GiveUpKind, LaunchFlow, LaunchStop, Launcher, give_up},
        timeouts,
    },
    protocol::{Action, Call},
    termination::departures::Departures,
};

/// Cluster API normally takes up a Machine within a second or two.
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(20);
/// This is time for an earlier controller's last request to land, and for the watch to show it.
const RESTORE_DELAY: Duration = Duration::from_secs(60);
const CAP_POLL: Duration = Duration::from_secs(10);

/// The annotations by which a claim names its Machine.
pub fn machine_annotations(machine: &Machine) -> Labels {
    let mut annotations = machine.metadata.annotations.clone();
    annotations.retain(|key, _| [keys::LINEAGE, keys::BLUEPRINT].contains(&key));
    annotations.set(keys::MACHINE, &machine.metadata.name);
    if let Some(kind) = &machine.infrastructure_kind {
        annotations.set(keys::INFRASTRUCTURE_KIND, kind.to_string());
    }
    annotations
}

/// The patch that makes the pool the claim's owner.
pub fn pool_ownership(claim: &Claim, pool: &Pool) -> Call {
    let owners = draft::bare(pool, "").metadata.owner_references;
    Call::patch(Kind::NodeClaim, &claim.metadata, json!({"metadata": {"ownerReferences": owners}}))
}

impl Launcher {
    /// Says why the launch stands still: on the claim now, and on its pods at the next plan.
    fn stall<T>(&mut self, cx: &mut ClaimContext, not_ready: NotReady) -> LaunchFlow<T> {
        cx.set(LAUNCHED, ConditionUpdate::pending(not_ready.reason, &not_ready.message));
        self.claims.entry(cx.name).problem = Some(not_ready.message);
        Err(Yield::Wait.into())
    }

    pub(super) fn launch(&mut self, cx: &mut ClaimContext, departures: &Departures) -> LaunchFlow {
        if cx.is_stored(LAUNCHED) {
            return self.check_for_launch_error(cx, departures);
        }
        if let Err(not_ready) = cx.view.active_cluster() {
            return self.stall(cx, not_ready);
        }
        self.check_for_launch_error(cx, departures)?;
        if let Some(machine) = cx.machine {
            link_to_machine(cx, machine)?;
            if machine.provider_id.is_some() {
                cx.status.provider_id.clone_from(&machine.provider_id);
                cx.status.image_id = describe_launch(cx).ok().and_then(|launch| launch.image_id());
                cx.set_true(LAUNCHED);
                self.claims.entry(cx.name).problem = None;
                tracing::debug!(nodeclaim = %cx.name, "launched");
                return Err(Yield::Wait.into());
            }
        }
        if self.claims.entry(cx.name).is_name_taken {
            let why = "another object has the name of its Machine";
            return give_up(GiveUpKind::Impossible, Cause::NameTaken, why);
        }
        self.check_timeout(cx)?;
        let flow = match cx.machine {
            Some(machine) => self.create_children(cx, machine),
            None => self.create_machine(cx),
        };
        if let Err(LaunchStop::Yield(Yield::Request(_)) | LaunchStop::GiveUp(_)) = flow
            && let Some(error) = cx.last_error.clone()
        {
            cx.set(LAUNCHED, ConditionUpdate::pending("LaunchFailed", error));
        }
        flow
    }

    fn check_timeout(&self, cx: &mut ClaimContext) -> LaunchFlow {
        let created = cx.machine.map_or(&cx.claim.metadata, |machine| &machine.metadata).created();
        let mut started = created.max(timeouts::resumed_at(cx, LAUNCHED)?);
        // The provider has had the launch only since its bootstrap config was created. If that was
        // left to this process, the time without a controller is not the provider's fault.
        let infrastructure = cx.view.index.infrastructure_of(cx.claim);
        match infrastructure.filter(|_| cx.machine.is_some_and(|it| it.has_bootstrap_data)) {
            Some((it, _)) if !cx.has_bootstrap_config => {
                started = started.max(it.metadata.created());
            }
            _ => started = started.max(cx.view.activity.active_since().unwrap_or(started)),
        }
        let timeout = cx.timeouts().for_launch();
        if !timeouts::is_overdue(cx, self.history.deadline(started, timeout)) {
            return Ok(());
        }
        let last = cx.claim.status.conditions.get(LAUNCHED).map_or("", |it| &it.message);
        let why = format!("no machine came within {}s: {last}", timeout.as_secs());
        give_up(GiveUpKind::TimedOut, Cause::LaunchTimeout, why)
    }

    /// A planned claim that its pool no longer owns was restored. Under its old UID its Machine had
    /// another name, and a request for that Machine may still be on its way.
    fn wait_if_restored(&mut self, cx: &mut ClaimContext) -> LaunchFlow {
        let Some(pool) = cx.view.index.pool_of(cx.claim) else { return Ok(()) };
        if !cx.claim.metadata.annotations.contains(keys::POOL_HASH) || is_owned_by(cx.claim, pool) {
            return Ok(());
        }
        let uptime = cx.view.now.uptime;
        let due =
            *self.claims.entry(cx.name).found_restored_at.get_or_insert(uptime) + RESTORE_DELAY;
        if due <= uptime {
            return Ok(());
        }
        cx.out.queue.requeue_at(cx.key, due);
        let message =
            "it was restored, and waits a minute in case its Machine was already asked for";
        self.stall(cx, NotReady::new("Restored", message))
    }

    fn create_machine(&mut self, cx: &mut ClaimContext) -> LaunchFlow {
        let view = cx.view;
        let claim = cx.claim;
        if let Err(problem) = validate(claim) {
            return self.stall(cx, NotReady::new("InvalidNodeClaim", problem));
        }
        if let Some(machine) = claim.metadata.annotations.get(keys::MACHINE) {
            let message = format!("its Machine {machine} is gone");
            return self.stall(cx, NotReady::new("MachineNotFound", message));
        }
        if let Some(machine) = unlinked_machine(cx) {
            return Ok(link_to_machine(cx, machine)?);
        }
        self.wait_if_restored(cx)?;
        if view.is_resolving() {
            return Err(Yield::Wait.into());
        }
        let class = match view.index.ready_class(&claim.spec.node_class_ref) {
            Ok(class) => class,
            // Nothing would make a claim without a pool again, so it waits.
            Err(not_ready) if view.index.pool_of(claim).is_none() => {
                return self.stall(cx, not_ready);
            }
            Err(not_ready) => {
                return give_up(GiveUpKind::Impossible, Cause::ClassNotReady, not_ready);
            }
        };
        if ChosenOffering::of(claim, class).is_none()
            || !claim.metadata.labels.contains(keys::NODE_CLASS)
        {
            return choose_offering(cx, class);
        }
        let cluster = view.cluster()?;
        let launch = describe_launch(cx).or_else(|not_ready| self.stall(cx, not_ready))?;
        launch.check_not_adoptable(cluster).or_else(|not_ready| self.stall(cx, not_ready))?;

        // Deleting a Machine deletes whatever has its children's names, and a tenant has a say in
        // those names.
        if view.settings.trust == Trust::Tenant {
            let infrastructure = Source::Infrastructure(launch.blueprint.infrastructure_kind());
            let bootstrap = Source::Confidential(launch.blueprint.bootstrap_kind());
            view.live_reads.confirm(cx.key, infrastructure, &launch.name)?;
            view.live_reads.confirm(cx.key, bootstrap, &launch.name)?;
        }
        // A claim that is restored meanwhile has a new UID, and so gives its Machine another name.
        if let Some(earlier) = &self.claims.entry(cx.name).requested_machine
            && earlier.name() != &*launch.name
            && !view.index.machines.contains_key(earlier.name())
        {
            view.live_reads.confirm(cx.key, Source::machines(), earlier.name())?;
        }
        self.check_caps(cx, class.caps, launch.instance_type.counted_cpus())?;

        let mut machine = launch.machine();
        if let Some(namespace) = &view.index.undeletable_owner {
            machine["metadata"]["annotations"][keys::WORKLOAD_CLUSTER] = json!(namespace.uid);
        }
        let create = Call::new(Source::machines(), &launch.name, Action::Create(machine));
        self.claims.entry(cx.name).requested_machine = Some(create.key.clone());
        Err(create.into())
    }

    /// The planner keeps to a tenant's caps too, but anyone can write a claim.
    fn check_caps(&mut self, cx: &mut ClaimContext, caps: Caps, cpus: i64) -> LaunchFlow {
        let index = &cx.view.index;
        let requested = self
            .claims
            .iter()
            .filter(|(name, _)| *name != cx.name && index.machines_by_claim.get(name).is_empty())
            .filter_map(|(_, state)| state.requested_cpus);
        let quotas = index.remaining_quotas_under(caps, requested.chain([cpus]));
        if let Some(exceeded) = quotas.into_iter().find(|quota| quota.left < 0) {
            cx.out.requeue_after(cx.view, cx.key, CAP_POLL);
            return self.stall(cx, NotReady::new("CapReached", exceeded.why));
        }
        self.claims.entry(cx.name).requested_cpus = Some(cpus);
        Ok(())
    }

    /// Cluster API has to own the Machine before it has children, or its deletion would leave them.
    fn wait_for_cluster_api(&mut self, cx: &mut ClaimContext, machine: &Machine) -> LaunchFlow {
        let metadata = &machine.metadata;
        if machine.is_paused {
            // Unpausing a Cluster does not wake its pending Machines, but any change to one does.
            let active_since = cx.view.activity.active_since();
            let unpaused = active_since.map(|it| it.as_second().to_string()).unwrap_or_default();
            if metadata.annotations.value(keys::WOKEN) != Some(&unpaused) {
                request(Call::annotate(
                    Source::machines(),
                    metadata,
                    json!({keys::WOKEN: unpaused}),
                ))?;
            }
        }
        if metadata.has_finalizer(machine::FINALIZER) {
            return Ok(());
        }
        if !cx.has_reached(after(metadata.created(), ADOPTION_TIMEOUT)) {
            return Err(Yield::Wait.into());
        }
        let message = format!(
            "Cluster API has not taken up Machine {}; check that its controller runs",
            metadata.name
        );
        self.stall(cx, NotReady::new("MachineNotAdopted", message))
    }

    /// Creates the infrastructure machine, then the bootstrap config, and then waits for the VM.
    fn create_children(&mut self, cx: &mut ClaimContext, machine: &Machine) -> LaunchFlow {
        self.wait_for_cluster_api(cx, machine)?;
        let Meta { name, uid, .. } = &machine.metadata;
        let Some(kind) = machine.infrastructure_kind.clone() else {
            return self
                .stall(cx, NotReady::new("LaunchFailed", "its Machine has no infrastructureRef"));
        };
        let source = Source::Infrastructure(kind);
        cx.view.sees(source.clone()).or_else(|not_ready| self.stall(cx, not_ready))?;
        let infrastructure = cx.view.index.infrastructure.get(name.as_str());
        if machine.has_bootstrap_data || cx.has_bootstrap_config {
            if infrastructure.is_some() {
                self.report_wait_for_vm(cx, machine)?;
            }
            return Err(Yield::Wait.into());
        }
        let launch = match describe_launch(cx) {
            Ok(launch) => launch,
            Err(not_ready) if not_ready.reason == NotReady::OFFERING_NOT_FOUND => {
                return give_up(GiveUpKind::Impossible, Cause::InsufficientCapacity, not_ready);
            }
            Err(not_ready) => return self.stall(cx, not_ready),
        };
        let Some(infrastructure) = infrastructure else {
            if !launch.is_recorded_on(&machine.metadata) {
                let why = "its size has changed since its Machine was made";
                return give_up(GiveUpKind::Impossible, Cause::InsufficientCapacity, why);
            }
            return Err(Call::new(source, name, Action::Create(launch.infrastructure(uid))).into());
        };
        let config =
            launch.bootstrap(uid, CloudConfig::of_infrastructure(&infrastructure.metadata));
        let source = Source::Confidential(launch.blueprint.bootstrap_kind());
        Err(Call::new(source, name, Action::Create(config)).into())
    }

    fn report_wait_for_vm(&mut self, cx: &mut ClaimContext, machine: &Machine) -> LaunchFlow {
        if let Some(ProviderError::Retrying(message)) = self.provider_error(cx) {
            return self.stall(cx, NotReady::new("ProviderRetrying", message));
        }
        self.claims.entry(cx.name).problem = None;
        let awaited = if machine.has_bootstrap_data { "its VM" } else { "its bootstrap data" };
        let message = format!("Machine {} is waiting for {awaited}", machine.metadata.name);
        cx.set(LAUNCHED, ConditionUpdate::pending("Provisioning", message));
        Ok(())
    }
}

fn validate(claim: &Claim) -> Result<(), String> {
    node_claim::validate_taints(&claim.spec.taints, &claim.spec.startup_taints, "spec")
        .map_err(|error| error.to_string())?;
    labels::check_value(&claim.metadata.name)
        .map_err(|_| "metadata.name: use at most 63 characters".into())
}

/// The claim has to name its Machine before any child exists, so that they can always be found.
fn link_to_machine(cx: &ClaimContext, machine: &Machine) -> Flow {
    let claim = &cx.claim.metadata;
    if claim.annotations.get(keys::MACHINE) != Some(&machine.metadata.name) {
        return request(cx.annotate(machine_annotations(machine)));
    }
    // A claim that comes back from a backup has a new UID, and so has its pool.
    let is_restored = machine.metadata.labels.value(keys::NODE_CLAIM_UID) != Some(&claim.uid);
    if is_restored
        && let Some(pool) = cx.view.index.pool_of(cx.claim)
        && !pool.metadata.is_deleting()
        && !is_owned_by(cx.claim, pool)
    {
        return request(pool_ownership(cx.claim, pool));
    }
    Ok(())
}

/// The Machine of a claim that was backed up before it could name its Machine.
fn unlinked_machine<'a>(cx: &ClaimContext<'a>) -> Option<&'a Arc<Machine>> {
    let index = &cx.view.index;
    let labels = &cx.claim.metadata.labels;
    let mut named =
        index.machines_by_claim.get(cx.name).iter().filter_map(|it| index.machines.get(it));
    named.find(|machine| {
        !machine.metadata.is_deleting()
            && keys::RECORDED_ON_MACHINE
                .iter()
                .all(|key| machine.metadata.labels.get(key) == labels.get(key))
    })
}

/// All that is needed to render the claim's Machine and its children.
fn describe_launch<'a>(cx: &ClaimContext<'a>) -> Result<Launch<'a>, NotReady> {
    let claim = cx.claim;
    let cluster = cx.view.cluster()?;
    let class = cx.view.index.ready_class(&claim.spec.node_class_ref)?;
    let Some(ChosenOffering { blueprint, instance_type, offering, .. }) =
        ChosenOffering::of(claim, class)
    else {
        let message = "its size, zone or blueprint is no longer on offer";
        return Err(NotReady::new(NotReady::OFFERING_NOT_FOUND, message));
    };
    let blueprint = &class.blueprints[blueprint];
    let pool = claim.metadata.labels.value(keys::NODE_POOL).unwrap_or(cx.name);
    let name = match cx.machine {
        Some(machine) => (&machine.metadata.name).into(),
        None => machine_name(cluster.name(), pool, &claim.metadata.uid, blueprint.name_form()),
    };
    let launch = Launch {
        blueprint,
        name,
        claim: cx.name.clone(),
        claim_uid: claim.metadata.uid.clone(),
        instance_type,
        offering,
        labels: claim.metadata.labels.clone(),
        taints: claim.spec.taints.iter().chain(&claim.spec.startup_taints).cloned().collect(),
    };
    launch.check_syntax()?;
    Ok(launch)
}

/// A claim that a user wrote gets the cheapest offering that meets it, as if it were a pool with one
/// pending pod.
fn choose_offering(cx: &mut ClaimContext, class: &Resolution) -> LaunchFlow {
    let spec = &cx.claim.spec;
    let mut labels = cx.claim.metadata.labels.clone();
    labels.set(keys::NODE_CLASS, &*spec.node_class_ref.name);
    let requirements =
        requirement::combine(&spec.requirements).and(&Requirements::of_labels(&labels));
    let pool = PoolView {
        name: (&**cx.name).into(),
        labels,
        requirements,
        instance_type_sets: class.instance_type_sets.clone(),
        ..PoolView::default()
    };
    let snapshot = Snapshot { pools: vec![pool], daemons: Vec::new(), ..cx.view.bare_snapshot() };
    let planned = cheapest_nodes(snapshot, &spec.resources.requests, 1);
    let Some(node) = planned.as_ref().ok().and_then(|nodes| nodes.last()) else {
        let why = format!("NodeClaim {}: {}", cx.name, planned.err().unwrap_or_default());
        cx.emit(warning(EventReason::InsufficientCapacityError, &why));
        return give_up(GiveUpKind::Impossible, Cause::InsufficientCapacity, why);
    };
    let patch =
        json!({"metadata": {"labels": node.labels, "annotations": offering_annotations(node)}});
    Err(Call::patch(Kind::NodeClaim, &cx.claim.metadata, patch).into())
}
