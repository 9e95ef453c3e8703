//! What happens to a cluster in a storm, or in the course of a day.

use std::time::Duration;

use jiff::SignedDuration;
use karpenter_capi_core::model::keys;
use rand::{RngExt, seq::IndexedRandom};
use serde_json::json;

use super::{
    World,
    acts::{Propagation, Restore},
    apps::{Owner, PodFailure},
    install::OWN_KINDS,
    machines::{LossSignal, Vm, VmState},
    operator::INSPECTION_INTERVAL,
    script::{DAY, HOUR, RunKind, SLOW_BOOT, pick},
    store::is_deleting,
};
use crate::{Shortfall, objects::name};

/// By this time the first nodes are up, unless faults have held them back.
const ONSET_DELAY: Duration = Duration::from_secs(150);
/// How long after the onset the faults end.
const STORM_DURATION: Duration = Duration::from_secs(1800);
/// How long after the end of the faults the users lift their protections.
const LIFT_DELAY: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scenario {
    UpAndDown,
    Consolidation,
    Drift,
    SellOut,
    SpotEviction,
    /// The cloud takes back every spot VM of one size.
    SpotWave,
    BrokenNode,
    /// Many nodes are cut off or stopped, and come back one by one.
    Partition,
    StaticPool,
    /// A user deletes a claim or a Node, which may have lost our finalizer. The Node may then be
    /// not Ready for a moment.
    DeletedNode,
    PrunedPool,
    RenamedPool,
    LostClaims,
    /// The cluster is restored from a backup that has neither the claims nor their Nodes.
    OldBackup,
    /// Our objects are restored by a tool that creates the objects anew, without their status.
    RestoredObjects,
    /// Our CRDs are deleted, and installed again later.
    DeletedCrds,
    /// The controller of another workload cluster is given this Cluster.
    SecondCluster,
    /// The Cluster is paused while a node drains or is broken.
    Pause,
    Move,
    DeletedCluster,
}

impl Scenario {
    pub const ALL: [Self; 20] = [
        Self::UpAndDown,
        Self::Consolidation,
        Self::Drift,
        Self::SellOut,
        Self::SpotEviction,
        Self::SpotWave,
        Self::BrokenNode,
        Self::Partition,
        Self::StaticPool,
        Self::DeletedNode,
        Self::PrunedPool,
        Self::RenamedPool,
        Self::LostClaims,
        Self::OldBackup,
        Self::RestoredObjects,
        Self::DeletedCrds,
        Self::SecondCluster,
        Self::Pause,
        Self::Move,
        Self::DeletedCluster,
    ];

    /// Whether every VM must outlive the scenario.
    pub(super) fn keeps_nodes(self) -> bool {
        self.replaces_own_objects() || matches!(self, Self::SecondCluster | Self::Move)
    }

    fn replaces_own_objects(self) -> bool {
        matches!(
            self,
            Self::LostClaims | Self::OldBackup | Self::RestoredObjects | Self::DeletedCrds
        )
    }

    /// Whether two scenarios can share a storm. Two that edit the Cluster, or two that replace our
    /// objects, would have no single meaning.
    pub(super) fn can_join(self, other: Self) -> bool {
        let edits_cluster =
            |scenario| matches!(scenario, Self::Pause | Self::Move | Self::DeletedCluster);
        !(edits_cluster(self) && edits_cluster(other)
            || self.replaces_own_objects() && other.replaces_own_objects())
    }
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl World {
    pub(super) fn plan(&mut self) {
        let faults_end = match self.script.run_kind {
            RunKind::Steady | RunKind::Scripted => return,
            RunKind::Changing => self.plan_day(),
            RunKind::Crash(scenario, _) => {
                let delay =
                    if scenario == Scenario::SellOut { Duration::ZERO } else { ONSET_DELAY };
                self.after(delay, move |world| world.begin(scenario));
                ONSET_DELAY + STORM_DURATION
            }
            RunKind::Storm(_) => self.plan_storm(),
        };
        self.after(faults_end, Self::end_faults);
        self.after(faults_end + LIFT_DELAY, Self::lift_protections);
        self.after(INSPECTION_INTERVAL, Self::inspect);
    }

    fn random_delay(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.random_range(range.start * 1000..range.end * 1000))
    }

    fn plan_storm(&mut self) -> Duration {
        let boot =
            if self.cloud.settings.boot_time == SLOW_BOOT { SLOW_BOOT.end } else { Duration::ZERO };
        let onset = boot + self.random_delay(10..ONSET_DELAY.as_secs() * 2);
        let mut at = onset;
        for scenario in self.script.scenarios.clone() {
            let is_first_launch = scenario == Scenario::SellOut && self.random.random_bool(0.7);
            let delay = if is_first_launch { Duration::ZERO } else { at };
            self.after(delay, move |world| world.begin(scenario));
            at += self.random_delay(0..100);
        }
        if self.random.random_bool(0.35) {
            self.after(onset.saturating_sub(seconds(5)), Self::break_new_pods);
        }
        if self.random.random_bool(0.15) {
            let at = self.random_delay(0..(onset + ONSET_DELAY).as_secs());
            let overlap = self.random_delay(1..60);
            self.after(at, Self::start_second_leader);
            self.after(at + overlap, Self::end_first_leader);
        }
        if self.random.random_bool(0.25) {
            let at = self.random_delay(0..(onset + ONSET_DELAY).as_secs());
            let duration = self.random_delay(1..600);
            let skew = SignedDuration::from_mins(self.random.random_range(-600..600));
            self.after(at, move |world| world.set_clock_skew(skew));
            self.after(at + duration, |world| world.set_clock_skew(SignedDuration::ZERO));
        }
        onset + STORM_DURATION
    }

    fn plan_day(&mut self) -> Duration {
        let scale: fn(&mut Self) = Self::scale_random_app;
        // An action that is listed several times is picked that much more often.
        let actions = [
            scale,
            scale,
            scale,
            scale,
            scale,
            scale,
            Self::evict_spot_vm,
            Self::evict_spot_vm,
            Self::restart_controller,
            Self::restart_controller,
            Self::edit_template,
            Self::upgrade,
            Self::break_random_node,
            Self::protect_random_node,
            Self::sell_out,
            Self::keep_nodes_from_joining,
            Self::scale_static_pool,
            Self::break_new_pods,
            Self::partition,
        ];
        for _ in 0..5 {
            // Things happen in bursts, so that one thing happens while another is being dealt with.
            let mut at = self.random.random_range(Duration::ZERO..DAY - HOUR * 2);
            for _ in 0..self.random.random_range(1..6) {
                at += Duration::from_millis(pick(&mut self.random, [500, 20_000, 60_000, 400_000]));
                at += self.random_delay(0..10);
                let action = pick(&mut self.random, actions);
                self.after(at, action);
            }
        }
        DAY
    }

    fn begin(&mut self, scenario: Scenario) {
        self.count(&format!("scenario: {scenario:?}"));
        match scenario {
            Scenario::UpAndDown => {
                for id in 0..self.workloads.all.len() {
                    self.edit_app(id, |app| app.replicas = 0);
                }
            }
            Scenario::Consolidation => {
                let is_deleted = self.random.random_bool(0.3);
                self.edit_app(0, |app| {
                    app.replicas = 0;
                    app.is_deleted = is_deleted;
                });
            }
            Scenario::Drift => self.edit_template(),
            Scenario::SellOut => self.sell_out(),
            Scenario::SpotEviction => self.evict_spot_vm(),
            Scenario::SpotWave => self.evict_instance_type(),
            Scenario::BrokenNode => self.break_random_node(),
            Scenario::Partition => self.partition(),
            Scenario::StaticPool => {
                self.scale_static_pool();
                self.upgrade();
            }
            Scenario::DeletedNode => self.delete_random_node(),
            Scenario::PrunedPool => self.prune_pools(),
            Scenario::RenamedPool => {
                let Some(old) = self.choose_pool() else { return };
                let propagation = self.random_propagation();
                let gap = pick(&mut self.random, [0, 0, 5]);
                self.rename_pool(&old, &format!("{old}-new"), propagation, seconds(gap));
            }
            Scenario::LostClaims => self.restore(Restore::WithoutClaims),
            Scenario::OldBackup => {
                let delay = self.random_delay(1..300);
                self.restore(Restore::WithoutNodes { register_after: delay });
            }
            Scenario::RestoredObjects => {
                let keeps_owners = self.random.random_bool(0.5);
                self.restore(Restore::Anew { keeps_owners });
            }
            Scenario::DeletedCrds => {
                let all = OWN_KINDS.map(|kind| kind.name());
                let kinds = if self.random.random_bool(0.5) {
                    all.to_vec()
                } else {
                    vec![pick(&mut self.random, all)]
                };
                let delay = self.random_delay(1..400);
                self.delete_crds_for(&kinds, delay);
            }
            Scenario::SecondCluster => {
                let namespace = pick(&mut self.random, [None, Some("default"), Some("other")]);
                self.start_foreign_controller(namespace);
                self.after(STORM_DURATION / 2, Self::stop_foreign_controller);
            }
            Scenario::Pause => {
                let disrupt =
                    pick(&mut self.random, [Self::delete_random_node, Self::break_random_node]);
                disrupt(self);
                let delay = self.random_delay(5..200);
                let duration = self.random_delay(300..1200);
                self.after(delay, |world| world.pause(true));
                self.after(delay + duration, |world| world.pause(false));
            }
            Scenario::Move => self.move_cluster(),
            Scenario::DeletedCluster => self.delete_cluster(),
        }
    }

    fn choose_node(&mut self, is_eligible: impl Fn(&Vm) -> bool) -> Option<String> {
        let eligible = self.running_nodes().filter(|(_, vm)| is_eligible(vm));
        let names: Vec<_> = eligible.map(|(name, _)| name.clone()).collect();
        names.choose(&mut self.random).cloned()
    }

    /// The VMs that run and have a Node.
    fn running_nodes(&self) -> impl Iterator<Item = (&String, &Vm)> {
        self.cloud
            .vms
            .iter()
            .filter(|(name, vm)| vm.vm_state == VmState::Running && self.store.has("Node", name))
    }

    fn choose_pool(&mut self) -> Option<String> {
        let all: Vec<_> = self
            .store
            .all("NodePool")
            .filter(|pool| !is_deleting(pool))
            .map(|pool| name(pool).to_string())
            .collect();
        all.choose(&mut self.random).cloned()
    }

    fn random_propagation(&mut self) -> Propagation {
        pick(
            &mut self.random,
            [Propagation::Background, Propagation::Background, Propagation::Foreground],
        )
    }

    fn random_sign(&mut self) -> LossSignal {
        pick(
            &mut self.random,
            [LossSignal::ProviderReports, LossSignal::ShutdownTaint, LossSignal::NodeDeleted],
        )
    }

    fn scale_random_app(&mut self) {
        let id = self.random.random_range(0..self.workloads.all.len());
        let replicas = self.random.random_range(0..10);
        self.edit_app(id, |app| app.replicas = replicas);
    }

    fn upgrade(&mut self) {
        let version =
            json!({"spec": {"template": {"spec": {"version": format!("v1.34.{}", self.serial)}}}});
        self.edit_all("MachineDeployment", &version);
        self.witness.edited_at = Some(self.clock);
    }

    fn evict_spot_vm(&mut self) {
        let node = self.choose_node(|vm| vm.request.is_spot);
        let notice = pick(&mut self.random, [0, 30]);
        let Some(node) = node else { return };
        if notice > 0 {
            self.set_vm_state(&node, VmState::Interrupted);
        }
        let sign = self.random_sign();
        self.after(seconds(notice), move |world| world.set_vm_state(&node, VmState::Gone(sign)));
    }

    fn evict_instance_type(&mut self) {
        let Some(first) = self.choose_node(|vm| vm.request.is_spot) else { return };
        let vms = &self.cloud.vms;
        let size = &vms[&first].request.size;
        let evicted: Vec<_> = vms
            .iter()
            .filter(|(_, vm)| vm.has_booted && vm.request.is_spot && vm.request.size == *size)
            .map(|(name, _)| name.clone())
            .collect();
        let sign = self.random_sign();
        for node in evicted {
            let delay = self.random_delay(0..5);
            self.after(delay, move |world| world.set_vm_state(&node, VmState::Gone(sign)));
        }
    }

    fn break_random_node(&mut self) {
        if let Some(node) = self.choose_node(|_| true) {
            self.set_vm_state(&node, VmState::Broken);
        }
    }

    fn partition(&mut self) {
        let share = pick(&mut self.random, [0.5, 1.0]);
        let is_stopped = self.random.random_bool(0.3);
        let mut duration = self.random_delay(200..1200);
        let nodes: Vec<_> =
            self.running_nodes().map(|(name, vm)| (name.clone(), vm.request.is_spot)).collect();
        for (node, is_spot) in nodes {
            if self.random.random_bool(share) {
                let vm_state =
                    if is_stopped && !is_spot { VmState::Stopped } else { VmState::CutOff };
                self.set_vm_state(&node, vm_state);
                duration += self.random_delay(1..12);
                self.after(duration, move |world| world.recover(&node));
            }
        }
    }

    fn protect_random_node(&mut self) {
        let node = self.choose_node(|_| true);
        let key = pick(&mut self.random, [keys::DO_NOT_DISRUPT, keys::SCALE_DOWN_DISABLED]);
        if let Some(node) = node {
            self.patch("Node", &node, &json!({"metadata": {"annotations": {key: "true"}}}));
        }
    }

    fn delete_random_node(&mut self) {
        let Some(node) = self.choose_node(|_| true) else { return };
        let by_claim = self.random.random_bool(0.5);
        if by_claim && self.random.random_bool(0.5) {
            self.patch("Node", &node, &json!({"metadata": {"finalizers": []}}));
        }
        match self.claim_on(&node).map(|claim| name(claim).to_string()) {
            Some(claim) if by_claim => self.delete("NodeClaim", &claim),
            _ => self.delete("Node", &node),
        }
        if self.random.random_bool(0.5) {
            let delay = self.random_delay(2..60);
            let duration = self.random_delay(1..8);
            self.after(delay, move |world| {
                if world.cloud.vms.get(&node).is_some_and(|vm| vm.vm_state == VmState::Running) {
                    world.set_vm_state(&node, VmState::CutOff);
                    world.after(duration, move |world| world.recover(&node));
                }
            });
        }
    }

    fn prune_pools(&mut self) {
        let propagation = self.random_propagation();
        let takes_all = self.random.random_bool(0.4);
        while let Some(pool) = self.choose_pool() {
            self.delete_pool(&pool, propagation);
            if !takes_all {
                return;
            }
        }
        self.delete(keys::NODE_CLASS_KIND, "default");
    }

    fn sell_out(&mut self) {
        let sizes =
            self.cloud.settings.sizes.sample(&mut self.random, 3).map(|size| size.name.to_string());
        let mut shortfalls: Vec<_> = sizes.map(Shortfall::Sku).collect();
        let size = self.cloud.settings.sizes[0].name.to_string();
        let limit = self.random.random_range(0..48);
        shortfalls.push(match self.random.random_range(0..7) {
            0 => Shortfall::RegionalQuota(limit),
            1 => Shortfall::SpotQuota(limit),
            2 => Shortfall::FamilyQuota { family: "standardDSv5Family".into(), limit },
            3 => Shortfall::Subnet(limit as usize / 4),
            4 => Shortfall::KeptVm(size),
            5 => Shortfall::Unlisted(size),
            _ => Shortfall::Allocation { size, zone: Some("1".into()) },
        });
        self.cloud.settings.shortfalls = shortfalls;
    }

    fn keep_nodes_from_joining(&mut self) {
        self.cloud.settings.nodes_join = false;
        self.after(HOUR, |world| world.cloud.settings.nodes_join = true);
    }

    fn scale_static_pool(&mut self) {
        let replicas = self.random.random_range(0..4);
        self.patch("NodePool", "static", &json!({"spec": {"replicas": replicas}}));
    }

    /// For a while new pods are refused or crash, or no scheduler runs.
    fn break_new_pods(&mut self) {
        let duration = self.random_delay(200..1200);
        let pod_failure =
            pick(&mut self.random, [Some(PodFailure::Refused), Some(PodFailure::Crashing), None]);
        match pod_failure {
            Some(pod_failure) => self.count(&format!("trouble: {pod_failure:?}")),
            None => self.count("trouble: NoScheduler"),
        }
        self.stall_scheduler(pod_failure.is_none());
        for app in 0..self.workloads.all.len() {
            if pod_failure.is_some()
                && self.workloads.all[app].app.owner != Owner::DaemonSet
                && self.random.random_bool(0.8)
            {
                self.edit_app(app, |app| app.pod_failure = pod_failure);
            }
        }
        self.after(duration, Self::repair_new_pods);
    }

    fn repair_new_pods(&mut self) {
        self.stall_scheduler(false);
        for app in 0..self.workloads.all.len() {
            if self.workloads.all[app].app.pod_failure.is_some() {
                self.edit_app(app, |app| app.pod_failure = None);
            }
        }
    }

    /// Ends the faults only. What the engine has learned, and its back-offs, must end by
    /// themselves.
    fn end_faults(&mut self) {
        self.faults.stop();
        self.cloud.settings.shortfalls.clear();
    }
}
