//! From a claim to a Machine, its infrastructure machine and, last, its bootstrap config, which commits the launch.

use std::{sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::{
        condition::{ConditionUpdate, LAUNCHED},
        kind::{Kind, Source},
        requirement,
    },
    capi::{
        NotReady,
        class::Resolution,
        failure::ProviderError,
        machine::{self, Machine},
        render::{CloudConfig, Launch},
        terms::{Caps, Trust},
    },
    model::{keys, labels, names::machine_name, requirement::Requirements},
    state::{
        index::is_owned_by,
        pools::{ChosenOffering, PoolView},
        snapshot::Snapshot,
    },
};
use karpenter_capi_planner::plan::{
    cheapest_nodes,
    draft::{self, recorded_choice},
};
use serde_json::json;

use super::{Cause, Pass, record_of};
use crate::{
    Engine, Halt, Step, make,
    protocol::{Action, Call, Severity},
};

/// Cluster API normally takes up a Machine within a second or two.
const PICK_UP_TIMEOUT: Duration = Duration::from_secs(20);
/// Time for an earlier controller's last request to land, and for the watch to show it.
const LANDING_TIMEOUT: Duration = Duration::from_secs(60);
const CAP_POLL: Duration = Duration::from_secs(10);

impl Pass<'_> {
    /// Says why the launch stands still, on the claim and, at the next round, on its pods.
    fn stall<T>(&mut self, reason: &str, message: &str) -> Step<T> {
        self.set(LAUNCHED, ConditionUpdate::pending(reason, message));
        self.memo().trouble = Some(message.into());
        Err(Halt::Wait)
    }

    pub(super) fn launch(&mut self) -> Step {
        let provider_id = self.machine.as_ref().and_then(|machine| machine.provider_id.clone());
        if self.claim.status.conditions.is_true(LAUNCHED) {
            return self.check_refusal();
        }
        if let Err(NotReady { reason, message }) = self.engine.active_cluster() {
            return self.stall(reason, &message);
        }
        self.check_refusal()?;
        if let Some(machine) = self.machine.clone() {
            self.record(&machine)?;
        }
        if provider_id.is_some() {
            self.status.provider_id = provider_id;
            self.status.image_id = self.with_launch(|launch| launch.image_id()).ok().flatten();
            self.set(LAUNCHED, ConditionUpdate::holds(LAUNCHED));
            self.memo().trouble = None;
            tracing::debug!(nodeclaim = %self.name, "launched");
            return Err(Halt::Wait);
        }
        if self.memo().name_is_taken {
            return self.delete(Cause::NameTaken, "another object has the name of its Machine");
        }
        self.check_overdue()?;
        let failure = self.memo().failure.clone();
        let step = match self.machine.clone() {
            Some(machine) => self.complete(&machine),
            None => self.create_machine(),
        };
        if let (Err(Halt::Call(_)), Some(failure)) = (&step, failure) {
            self.set(LAUNCHED, ConditionUpdate::pending("LaunchFailed", failure));
        }
        step
    }

    fn check_overdue(&mut self) -> Step {
        let created = self
            .machine
            .as_ref()
            .map_or(self.claim.metadata.created(), |machine| machine.metadata.created());
        let (started, timeout) = (
            created.max(self.engine.active_since.unwrap_or(created)),
            self.engine.timeouts(&self.claim).for_launch(),
        );
        if !self.has_reached(self.engine.launches.deadline(started, timeout)) {
            return Ok(());
        }
        let last =
            self.claim.status.conditions.get(LAUNCHED).map_or("", |condition| &condition.message);
        let why = format!("no machine came within {}s: {last}", timeout.as_secs());
        self.time_out(Cause::LaunchTimeout, &why)
    }

    pub(super) fn time_out(&mut self, cause: Cause, why: &str) -> Step {
        let (is_news, deletion) = self.condemn(cause, why)?;
        if is_news {
            self.tell(Severity::Warning, "StartTimedOut", why);
            self.engine.note_start(&self.claim, Some(why.into()));
        }
        Err(deletion.into())
    }

    /// Before any child exists, the claim must say where to look for them.
    fn record(&mut self, machine: &Machine) -> Step {
        let (claim, index) = (&self.claim.metadata, &self.engine.index);
        if claim.annotations.get(keys::MACHINE) != Some(&machine.metadata.name) {
            return Err(Call::annotate(Kind::NodeClaim, claim, record_of(machine)).into());
        }
        // A claim that comes back from a backup has a new UID, and so has its pool.
        let is_restored = machine.metadata.labels.value(keys::NODE_CLAIM_UID) != Some(&claim.uid);
        let pool = index.pool_of(&self.claim).filter(|pool| !pool.metadata.is_deleting());
        let pool = pool.filter(|pool| is_restored && !is_owned_by(&self.claim, pool));
        let owned = |pool| json!({"metadata": {"ownerReferences": draft::bare(pool, "").metadata.owner_references}});
        make(pool.map(|pool| Call::patch(Kind::NodeClaim, claim, owned(pool))))
    }

    /// The Machine of a claim that was backed up before it could name it.
    fn forgotten_machine(&self) -> Option<Arc<Machine>> {
        let (index, labels) = (&self.engine.index, &self.claim.metadata.labels);
        let mut named = index
            .machines_by_claim
            .get(&self.name)
            .iter()
            .filter_map(|name| index.machines.get(name));
        let is_it = |it: &&Arc<Machine>| {
            !it.metadata.is_deleting()
                && keys::RECORDED_ON_MACHINE
                    .iter()
                    .all(|key| it.metadata.labels.get(key) == labels.get(key))
        };
        named.find(is_it).cloned()
    }

    /// A planned claim that its pool no longer owns was restored. Under its old UID, its Machine had another name.
    fn await_earlier_order(&mut self) -> Step {
        let (pool, uptime) = (self.engine.index.pool_of(&self.claim), self.engine.now.uptime);
        let is_planned = self.claim.metadata.annotations.contains(keys::POOL_HASH);
        if !is_planned || pool.is_none_or(|pool| is_owned_by(&self.claim, pool)) {
            return Ok(());
        }
        let due = *self.memo().found_restored_at.get_or_insert(uptime) + LANDING_TIMEOUT;
        if due <= uptime {
            return Ok(());
        }
        self.engine.agenda.wake(&self.subject, due);
        self.stall(
            "Restored",
            "it was restored, and waits a minute in case its Machine was already asked for",
        )
    }

    fn with_launch<T>(&self, use_it: impl FnOnce(&Launch) -> T) -> Result<T, NotReady> {
        let (claim, cluster) = (&*self.claim, self.engine.cluster()?);
        let class = self.engine.index.ready_class(&claim.spec.node_class_ref)?;
        let gone = || {
            NotReady::new(
                NotReady::OFFERING_NOT_FOUND,
                "its size, zone or blueprint is no longer on offer",
            )
        };
        let ChosenOffering { blueprint, instance_type, offering, .. } =
            ChosenOffering::of(claim, class).ok_or_else(gone)?;
        let pool = claim.metadata.labels.value(keys::NODE_POOL).unwrap_or(&self.name);
        let own_name = self.machine.as_ref().map(|machine| (&machine.metadata.name).into());
        let blueprint = &class.blueprints[blueprint];
        let launch = Launch {
            blueprint,
            name: own_name.unwrap_or_else(|| {
                machine_name(cluster.name(), pool, &claim.metadata.uid, blueprint.name_form())
            }),
            claim: self.name.clone(),
            claim_uid: claim.metadata.uid.clone(),
            instance_type,
            offering,
            labels: claim.metadata.labels.clone(),
            taints: claim.spec.taints.iter().chain(&claim.spec.startup_taints).cloned().collect(),
        };
        launch.check_syntax().map(|()| use_it(&launch))
    }

    fn create_machine(&mut self) -> Step {
        let spec = &self.claim.spec;
        let valid = karpenter_capi_core::api::node_claim::validate_taints(
            &spec.taints,
            &spec.startup_taints,
            "spec",
        )
        .map_err(|error| error.to_string());
        if let Err(problem) = valid.and_then(|()| {
            labels::check_value(&self.name)
                .map_err(|_| "metadata.name: use at most 63 characters".into())
        }) {
            return self.stall("InvalidNodeClaim", &problem);
        }
        if let Some(machine) = self.claim.metadata.annotations.get(keys::MACHINE) {
            return self.stall("MachineNotFound", &format!("its Machine {machine} is gone"));
        }
        if let Some(machine) = self.forgotten_machine() {
            return self.record(&machine);
        }
        self.await_earlier_order()?;
        if self.engine.resolving.is_due {
            return Err(Halt::Wait);
        }
        let spec = &self.claim.spec;
        let class = match self.engine.index.ready_class(&spec.node_class_ref) {
            Ok(class) => class.clone(),
            Err(not_ready) if self.engine.index.pool_of(&self.claim).is_none() => {
                return self.stall(not_ready.reason, &not_ready.message);
            }
            Err(not_ready) => return self.delete(Cause::ClassNotReady, &not_ready.message),
        };
        if ChosenOffering::of(&self.claim, &class).is_none()
            || !self.claim.metadata.labels.contains(keys::NODE_CLASS)
        {
            return self.choose_offering(&class);
        }
        let cluster = self.engine.cluster()?;
        let order = |launch: &Launch| {
            let mut machine = launch.machine();
            if let Some(namespace) = &self.engine.index.lasting_owner {
                machine["metadata"]["annotations"][keys::WORKLOAD_CLUSTER] = json!(namespace.uid);
            }
            let create = Call::new(Source::machines(), &launch.name, Action::Create(machine));
            let children = [
                Source::Infrastructure(launch.blueprint.infrastructure_kind()),
                Source::Confidential(launch.blueprint.bootstrap_kind()),
            ];
            launch
                .check_not_adoptable(cluster)
                .map(|()| (create, children, launch.instance_type.counted_cpus()))
        };
        let (create, children, cpus) = match self.with_launch(order).flatten() {
            Ok(order) => order,
            Err(NotReady { reason, message }) => return self.stall(reason, &message),
        };
        // Deleting a Machine deletes whatever has its children's names, and a tenant has a say in those.
        for child in children.into_iter().filter(|_| self.engine.settings.trust == Trust::Tenant) {
            self.engine.confirm(&self.subject, child, create.key.name())?;
        }
        // A claim that is restored meanwhile has a new UID, and so would give its Machine another name.
        let earlier = self.memo().ordered_as.clone().filter(|earlier| *earlier != create.key);
        if let Some(earlier) =
            earlier.filter(|it| !self.engine.index.machines.contains_key(it.name()))
        {
            self.engine.confirm(&self.subject, Source::machines(), earlier.name())?;
        }
        self.stay_within(class.caps, cpus)?;
        self.memo().ordered_as = Some(create.key.clone());
        Err(create.into())
    }

    /// The planner keeps to the caps too, but anyone can write a claim.
    fn stay_within(&mut self, caps: Caps, cpus: i64) -> Step {
        let Engine { index, claims, .. } = &*self.engine;
        let others = claims.iter().filter(|(name, _)| {
            **name != self.name && index.machines_by_claim.get(name).is_empty()
        });
        let remaining_quotas = index.remaining_quotas_under(
            caps,
            others.filter_map(|(_, memo)| memo.ordered_cpus).chain([cpus]),
        );
        if let Some(exceeded) =
            remaining_quotas.into_iter().find(|remaining_quota| remaining_quota.left < 0)
        {
            self.engine.wake_in(&self.subject, CAP_POLL);
            return self.stall("CapReached", &exceeded.why);
        }
        self.memo().ordered_cpus = Some(cpus);
        Ok(())
    }

    /// For a claim that a user wrote: the cheapest offering that meets it, as if it were a pool with one pod.
    fn choose_offering(&mut self, class: &Resolution) -> Step {
        let spec = &self.claim.spec;
        let mut labels = self.claim.metadata.labels.clone();
        labels.set(keys::NODE_CLASS, &*spec.node_class_ref.name);
        let requirements =
            requirement::combine(&spec.requirements).and(&Requirements::of_labels(&labels));
        let pool = PoolView {
            name: (&*self.name).into(),
            labels,
            requirements,
            menus: class.menus.clone(),
            ..PoolView::default()
        };
        let snapshot =
            Snapshot { pools: vec![pool], daemons: Vec::new(), ..self.engine.bare_snapshot() };
        let planned = match cheapest_nodes(snapshot, &self.claim.spec.resources.requests, 1)
            .map(|mut all| all.pop())
        {
            Ok(Some(planned)) => planned,
            unmet => {
                let why = format!("NodeClaim {}: {}", self.name, unmet.err().unwrap_or_default());
                self.tell(Severity::Warning, "InsufficientCapacityError", &why);
                return self.delete(Cause::InsufficientCapacity, &why);
            }
        };
        let patch = json!({"metadata": {"labels": planned.labels, "annotations": recorded_choice(&planned)}});
        Err(Call::patch(Kind::NodeClaim, &self.claim.metadata, patch).into())
    }

    /// Adds whichever child is missing.
    fn complete(&mut self, machine: &Machine) -> Step {
        let (name, uid) = (machine.metadata.name.as_str(), &machine.metadata.uid);
        if machine.says_paused {
            // Unpausing a Cluster does not wake its pending Machines, but any change to one does.
            let unpaused = self
                .engine
                .active_since
                .map(|since| since.as_second().to_string())
                .unwrap_or_default();
            if machine.metadata.annotations.value(keys::WOKEN) != Some(&unpaused) {
                return Err(Call::annotate(
                    Source::machines(),
                    &machine.metadata,
                    json!({keys::WOKEN: unpaused}),
                )
                .into());
            }
        }
        if !machine.metadata.has_finalizer(machine::FINALIZER) {
            let message = format!(
                "Cluster API has not taken up Machine {name}; check that its controller runs"
            );
            if self.has_reached(karpenter_capi_core::model::duration::after(
                machine.metadata.created(),
                PICK_UP_TIMEOUT,
            )) {
                return self.stall("MachineNotAdopted", &message);
            }
            return Err(Halt::Wait);
        }
        let Some(kind) = machine.infrastructure_kind.clone() else {
            return self.stall("LaunchFailed", "its Machine has no infrastructureRef");
        };
        let source = Source::Infrastructure(kind);
        self.engine
            .feeds
            .current(&source)
            .or_else(|not_ready| self.stall(not_ready.reason, &not_ready.message))?;
        let infrastructure = self.engine.index.infrastructure.get(name).cloned();
        let is_committed = machine.has_bootstrap_data || self.memo().is_committed;
        let child = match &infrastructure {
            None if is_committed => return Err(Halt::Wait),
            None if self.with_launch(|launch| launch.is_recorded_on(&machine.metadata))
                == Ok(false) =>
            {
                return self.delete(
                    Cause::InsufficientCapacity,
                    "its size has changed since its Machine was made",
                );
            }
            None => self.with_launch(|launch| {
                Call::new(source, name, Action::Create(launch.infrastructure(uid)))
            }),
            Some(infrastructure) if !is_committed => self.with_launch(|launch| {
                let config =
                    launch.bootstrap(uid, CloudConfig::of_infrastructure(&infrastructure.metadata));
                Call::new(
                    Source::Confidential(launch.blueprint.bootstrap_kind()),
                    name,
                    Action::Create(config),
                )
            }),
            Some(_) => {
                if let Some(ProviderError::Retrying(message)) = self.provider_trouble() {
                    return self.stall("ProviderRetrying", &message);
                }
                self.memo().trouble = None;
                let awaited =
                    if machine.has_bootstrap_data { "its VM" } else { "its bootstrap data" };
                self.set(
                    LAUNCHED,
                    ConditionUpdate::pending(
                        "Provisioning",
                        format!("Machine {name} is waiting for {awaited}"),
                    ),
                );
                return Err(Halt::Wait);
            }
        };
        match child {
            Ok(call) => Err(call.into()),
            Err(not_ready) if not_ready.reason == NotReady::OFFERING_NOT_FOUND => {
                self.delete(Cause::InsufficientCapacity, &not_ready.message)
            }
            Err(NotReady { reason, message }) => self.stall(reason, &message),
        }
    }
}
