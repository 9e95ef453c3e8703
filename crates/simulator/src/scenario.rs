//! What happens to a cluster in a storm, or in the course of a day.

use std::time::Duration;

use jiff::SignedDuration;
use karpenter_capi_core::{capi::inventory::text, model::keys};
use rand::{RngExt, seq::IndexedRandom};
use serde_json::json;

use super::{
    World,
    acts::{Propagation, Restore},
    apps::{Owner, Trouble},
    install::OWN_KINDS,
    machines::{Fate, Sign, Vm},
    script::{DAY, HOUR, SLOW_BOOT, Weather, pick},
    store::is_deleting,
};
use crate::{Shortfall, objects::name};

/// By then the first nodes are up, unless faults have held them back.
const ONSET: Duration = Duration::from_secs(150);
/// From the onset until faults and troubles end, and from then until the users lift their protections.
const STORM: Duration = Duration::from_secs(1800);
const LIFT: Duration = Duration::from_secs(300);
const INSPECTION: Duration = Duration::from_secs(15 * 60);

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
    /// A user deletes a claim or a Node, which may have lost our finalizer. It may then be not Ready for a moment.
    DeletedNode,
    PrunedPool,
    RenamedPool,
    LostClaims,
    /// From a backup that has neither the claims nor their Nodes.
    OldBackup,
    /// By a tool that creates the objects anew, without their status.
    RestoredObjects,
    /// And installed again later.
    DeletedCrds,
    /// The controller of another workload cluster is given this Cluster.
    SecondCluster,
    /// While a node drains, or is broken.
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

    /// Whether every VM must outlive it.
    pub(super) fn keeps_nodes(self) -> bool {
        self.replaces_own_objects() || matches!(self, Self::SecondCluster | Self::Move)
    }

    fn replaces_own_objects(self) -> bool {
        matches!(
            self,
            Self::LostClaims | Self::OldBackup | Self::RestoredObjects | Self::DeletedCrds
        )
    }

    /// Two that edit the Cluster, or two that replace our objects, would have no single meaning.
    pub(super) fn can_join(self, other: Self) -> bool {
        let edits_cluster = |it| matches!(it, Self::Pause | Self::Move | Self::DeletedCluster);
        !(edits_cluster(self) && edits_cluster(other)
            || self.replaces_own_objects() && other.replaces_own_objects())
    }
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl World {
    pub(super) fn plan(&mut self) {
        let calm = match self.script.weather {
            Weather::Steady | Weather::Scripted => return,
            Weather::Changing => self.plan_day(),
            Weather::Crash(scenario, _) => {
                self.after(
                    if scenario == Scenario::SellOut { Duration::ZERO } else { ONSET },
                    move |it| it.begin(scenario),
                );
                ONSET + STORM
            }
            Weather::Storm(_) => self.plan_storm(),
        };
        self.after(calm, Self::calm);
        self.after(calm + LIFT, Self::lift_protections);
        self.after(INSPECTION, Self::inspect);
    }

    fn some_seconds(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.random_range(range.start * 1000..range.end * 1000))
    }

    fn plan_storm(&mut self) -> Duration {
        let boot = if self.cloud.conditions.boot_time == SLOW_BOOT {
            SLOW_BOOT.end
        } else {
            Duration::ZERO
        };
        let onset = boot + self.some_seconds(10..ONSET.as_secs() * 2);
        let mut at = onset;
        for scenario in self.script.scenarios.clone() {
            let is_first_launch = scenario == Scenario::SellOut && self.random.random_bool(0.7);
            self.after(if is_first_launch { Duration::ZERO } else { at }, move |it| {
                it.begin(scenario)
            });
            at += self.some_seconds(0..100);
        }
        if self.random.random_bool(0.35) {
            self.after(onset.saturating_sub(seconds(5)), Self::trouble_successors);
        }
        if self.random.random_bool(0.15) {
            let (at, overlap) =
                (self.some_seconds(0..(onset + ONSET).as_secs()), self.some_seconds(1..60));
            self.after(at, Self::start_second_leader);
            self.after(at + overlap, Self::end_first_leader);
        }
        if self.random.random_bool(0.25) {
            let (at, lasts) =
                (self.some_seconds(0..(onset + ONSET).as_secs()), self.some_seconds(1..600));
            let skew = SignedDuration::from_mins(self.random.random_range(-600..600));
            self.after(at, move |it| it.set_clock(skew));
            self.after(at + lasts, |it| it.set_clock(SignedDuration::ZERO));
        }
        onset + STORM
    }

    fn plan_day(&mut self) -> Duration {
        let [scale, evict, restart]: [fn(&mut Self); 3] =
            [Self::scale_some_app, Self::evict_spot_vm, Self::restart_controller];
        let menu = [
            scale,
            scale,
            scale,
            scale,
            scale,
            scale,
            evict,
            evict,
            restart,
            restart,
            Self::edit_template,
            Self::upgrade,
            Self::break_some_node,
            Self::protect_some_node,
            Self::sell_out,
            Self::keep_nodes_from_joining,
            Self::scale_static_pool,
            Self::trouble_successors,
            Self::partition,
        ];
        for _ in 0..5 {
            // In bursts, so that one thing happens while another is being dealt with.
            let mut at = self.random.random_range(Duration::ZERO..DAY - HOUR * 2);
            for _ in 0..self.random.random_range(1..6) {
                at += Duration::from_millis(pick(&mut self.random, [500, 20_000, 60_000, 400_000]))
                    + self.some_seconds(0..10);
                let happening = pick(&mut self.random, menu);
                self.after(at, happening);
            }
        }
        DAY
    }

    fn begin(&mut self, scenario: Scenario) {
        self.count(&format!("scenario: {scenario:?}"));
        match scenario {
            Scenario::UpAndDown => (0..self.workloads.all.len())
                .for_each(|app| self.edit_app(app, |it| it.replicas = 0)),
            Scenario::Consolidation => {
                let is_deleted = self.random.random_bool(0.3);
                self.edit_app(0, |app| (app.replicas, app.is_deleted) = (0, is_deleted));
            }
            Scenario::Drift => self.edit_template(),
            Scenario::SellOut => self.sell_out(),
            Scenario::SpotEviction => self.evict_spot_vm(),
            Scenario::SpotWave => self.take_back_size(),
            Scenario::BrokenNode => self.break_some_node(),
            Scenario::Partition => self.partition(),
            Scenario::StaticPool => {
                self.scale_static_pool();
                self.upgrade();
            }
            Scenario::DeletedNode => self.delete_some_node(),
            Scenario::PrunedPool => self.prune(),
            Scenario::RenamedPool => {
                let Some(old) = self.some_pool() else { return };
                let (propagation, gap) =
                    (self.some_propagation(), pick(&mut self.random, [0, 0, 5]));
                self.rename_pool(&old, &format!("{old}-new"), propagation, seconds(gap));
            }
            Scenario::LostClaims => self.restore(Restore::WithoutClaims),
            Scenario::OldBackup => {
                let delay = self.some_seconds(1..300);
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
                let delay = self.some_seconds(1..400);
                self.delete_crds_for(&kinds, delay);
            }
            Scenario::SecondCluster => {
                let namespace = pick(&mut self.random, [None, Some("default"), Some("other")]);
                self.start_stranger(namespace);
                self.after(STORM / 2, Self::end_stranger);
            }
            Scenario::Pause => {
                pick(&mut self.random, [Self::delete_some_node, Self::break_some_node])(self);
                let (delay, lasts) = (self.some_seconds(5..200), self.some_seconds(300..1200));
                self.after(delay, |it| it.pause(true));
                self.after(delay + lasts, |it| it.pause(false));
            }
            Scenario::Move => self.move_cluster(),
            Scenario::DeletedCluster => self.delete_cluster(),
        }
    }

    fn some_node(&mut self, is_meant: impl Fn(&Vm) -> bool) -> Option<String> {
        let serving = self
            .cloud
            .vms
            .iter()
            .filter(|(name, vm)| vm.fate == Fate::Running && self.store.has("Node", name));
        let all: Vec<_> =
            serving.filter(|(_, vm)| is_meant(vm)).map(|(name, _)| name.clone()).collect();
        all.choose(&mut self.random).cloned()
    }

    fn some_pool(&mut self) -> Option<String> {
        let all: Vec<_> = self
            .store
            .all("NodePool")
            .filter(|it| !is_deleting(it))
            .map(|it| name(it).to_string())
            .collect();
        all.choose(&mut self.random).cloned()
    }

    fn some_propagation(&mut self) -> Propagation {
        pick(
            &mut self.random,
            [Propagation::Background, Propagation::Background, Propagation::Foreground],
        )
    }

    fn some_sign(&mut self) -> Sign {
        pick(&mut self.random, [Sign::ProviderReports, Sign::ShutdownTaint, Sign::NodeDeleted])
    }

    fn scale_some_app(&mut self) {
        let (app, replicas) = (
            self.random.random_range(0..self.workloads.all.len()),
            self.random.random_range(0..10),
        );
        self.edit_app(app, |app| app.replicas = replicas);
    }

    fn upgrade(&mut self) {
        let version =
            json!({"spec": {"template": {"spec": {"version": format!("v1.34.{}", self.serial)}}}});
        self.edit("MachineDeployment", &version, |_| true);
        self.witness.edited_at = Some(self.clock);
    }

    fn evict_spot_vm(&mut self) {
        let (Some(node), notice) =
            (self.some_node(|vm| vm.order.is_spot), pick(&mut self.random, [0, 30]))
        else {
            return;
        };
        if notice > 0 {
            self.seal_fate(&node, Fate::Doomed);
        }
        let sign = self.some_sign();
        self.after(seconds(notice), move |it| _ = it.seal_fate(&node, Fate::Gone(sign)));
    }

    fn take_back_size(&mut self) {
        let Some(order) =
            self.some_node(|vm| vm.order.is_spot).map(|node| self.cloud.vms[&node].order.clone())
        else {
            return;
        };
        let alike = self
            .cloud
            .vms
            .iter()
            .filter(|(_, vm)| vm.has_booted && vm.order.is_spot && vm.order.size == order.size);
        let (alike, sign): (Vec<_>, _) =
            (alike.map(|(name, _)| name.clone()).collect(), self.some_sign());
        for node in alike {
            let delay = self.some_seconds(0..5);
            self.after(delay, move |it| _ = it.seal_fate(&node, Fate::Gone(sign)));
        }
    }

    fn break_some_node(&mut self) {
        if let Some(node) = self.some_node(|_| true) {
            self.seal_fate(&node, Fate::Broken);
        }
    }

    fn partition(&mut self) {
        let (share, is_stopped) =
            (pick(&mut self.random, [0.5, 1.0]), self.random.random_bool(0.3));
        let mut lasts = self.some_seconds(200..1200);
        let serving = self
            .cloud
            .vms
            .iter()
            .filter(|(name, vm)| vm.fate == Fate::Running && self.store.has("Node", name));
        for (node, is_spot) in
            serving.map(|(name, vm)| (name.clone(), vm.order.is_spot)).collect::<Vec<_>>()
        {
            if self.random.random_bool(share) {
                self.seal_fate(
                    &node,
                    if is_stopped && !is_spot { Fate::Stopped } else { Fate::CutOff },
                );
                lasts += self.some_seconds(1..12);
                self.after(lasts, move |it| it.recover(&node));
            }
        }
    }

    fn protect_some_node(&mut self) {
        let (Some(node), key) = (
            self.some_node(|_| true),
            pick(&mut self.random, [keys::DO_NOT_DISRUPT, keys::SCALE_DOWN_DISABLED]),
        ) else {
            return;
        };
        self.patch("Node", &node, &json!({"metadata": {"annotations": {key: "true"}}}));
    }

    fn delete_some_node(&mut self) {
        let Some(node) = self.some_node(|_| true) else { return };
        let by_claim = self.random.random_bool(0.5);
        if by_claim && self.random.random_bool(0.5) {
            self.patch("Node", &node, &json!({"metadata": {"finalizers": []}}));
        }
        match self.claim_on(&node).map(|claim| name(claim).to_string()) {
            Some(claim) if by_claim => self.delete("NodeClaim", &claim),
            _ => self.delete("Node", &node),
        }
        if self.random.random_bool(0.5) {
            let (delay, lasts, again) =
                (self.some_seconds(2..60), self.some_seconds(1..8), node.clone());
            self.after(delay, move |it| {
                if it.cloud.vms.get(&node).is_some_and(|vm| vm.fate == Fate::Running) {
                    it.seal_fate(&node, Fate::CutOff);
                    it.after(lasts, move |it| it.recover(&again));
                }
            });
        }
    }

    fn prune(&mut self) {
        let (propagation, takes_all) = (self.some_propagation(), self.random.random_bool(0.4));
        while let Some(pool) = self.some_pool() {
            self.delete_pool(&pool, propagation);
            if !takes_all {
                return;
            }
        }
        self.delete(keys::NODE_CLASS_KIND, "default");
    }

    fn sell_out(&mut self) {
        let sizes = self
            .cloud
            .conditions
            .sizes
            .sample(&mut self.random, 3)
            .map(|size| size.name.to_string());
        let mut shortfalls: Vec<_> = sizes.map(Shortfall::Sku).collect();
        let (size, limit) =
            (self.cloud.conditions.sizes[0].name.to_string(), self.random.random_range(0..48));
        shortfalls.push(match self.random.random_range(0..5) {
            0 => Shortfall::RegionalQuota(limit),
            1 => Shortfall::SpotQuota(limit),
            2 => Shortfall::FamilyQuota { family: "standardDSv5Family".into(), limit },
            3 => Shortfall::Subnet(limit as usize / 4),
            _ => Shortfall::Allocation { size, zone: Some("1".into()) },
        });
        self.cloud.conditions.shortfalls = shortfalls;
    }

    fn keep_nodes_from_joining(&mut self) {
        self.cloud.conditions.nodes_join = false;
        self.after(HOUR, |it| it.cloud.conditions.nodes_join = true);
    }

    fn scale_static_pool(&mut self) {
        let replicas = self.random.random_range(0..4);
        self.patch("NodePool", "static", &json!({"spec": {"replicas": replicas}}));
    }

    /// For a while new pods are refused or crash, or no scheduler runs.
    fn trouble_successors(&mut self) {
        let (lasts, trouble) = (
            self.some_seconds(200..1200),
            pick(&mut self.random, [Some(Trouble::Refused), Some(Trouble::Crashing), None]),
        );
        self.count(&format!(
            "trouble: {}",
            trouble.map_or("NoScheduler".into(), |it| format!("{it:?}"))
        ));
        self.stall_scheduler(trouble.is_none());
        for app in 0..self.workloads.all.len() {
            if trouble.is_some()
                && self.workloads.all[app].app.owner != Owner::DaemonSet
                && self.random.random_bool(0.8)
            {
                self.edit_app(app, |app| app.trouble = trouble);
            }
        }
        self.after(lasts, Self::end_troubles);
    }

    fn end_troubles(&mut self) {
        self.stall_scheduler(false);
        for app in 0..self.workloads.all.len() {
            if self.workloads.all[app].app.trouble.is_some() {
                self.edit_app(app, |app| app.trouble = None);
            }
        }
    }

    /// What the engine has learned, and what it backs off from, must end by itself.
    fn calm(&mut self) {
        self.faults.cease();
        self.cloud.conditions.shortfalls.clear();
    }

    /// The users let everything go that they had protected, and give up the workloads that have no pool any more.
    fn lift_protections(&mut self) {
        let none = json!({"metadata": {"annotations": {keys::DO_NOT_DISRUPT: null, keys::SCALE_DOWN_DISABLED: null}}});
        self.edit("Node", &none, |_| true);
        for id in 0..self.workloads.all.len() {
            let is_stranded =
                self.script.is_cluster_deleted || !self.has_pool_for(&self.workloads.all[id].app);
            self.edit_app(id, |app| {
                app.annotation = matches!(app.owner, Owner::Nobody | Owner::Job { .. })
                    .then_some((keys::SAFE_TO_EVICT, "true"));
                app.most_unavailable = None;
                app.is_deleted |= is_stranded && app.owner != Owner::DaemonSet;
            });
        }
        self.script.lifted_at = Some(self.clock);
    }

    /// The users delete the static pools that have nothing to launch from, and the nodes whose pool they have given up.
    fn delete_leftovers(&mut self) {
        if OWN_KINDS.iter().any(|kind| self.is_crd_deleted(kind.name())) {
            return;
        }
        let has_class =
            self.get(keys::NODE_CLASS_KIND, "default").is_some_and(|class| !is_deleting(&class));
        for pool in self.list("NodePool").iter().filter(|pool| !is_deleting(pool)) {
            if self.script.is_cluster_deleted || !has_class {
                self.delete("NodePool", name(pool));
            }
        }
        for claim in self.list("NodeClaim").iter().filter(|claim| !is_deleting(claim)) {
            let pool = text(&claim["metadata"]["labels"][keys::NODE_POOL]).unwrap_or_default();
            // Nodes that were kept through a loss of our objects say so in an event.
            if !self.store.has("NodePool", pool) && self.witness.claims_lost_at.is_some() {
                self.delete("NodeClaim", name(claim));
            }
        }
    }

    /// The operator deletes a node that is really lost where the manual says that the brake keeps it.
    fn inspect(&mut self) {
        let lost = self.cloud.vms.iter().filter(|(_, vm)| {
            matches!(vm.fate, Fate::Broken | Fate::Gone(_))
                && vm.since + HOUR < self.clock
                && self.is_held_by_brake(&vm.pool)
        });
        let lost = lost.map(|(node, _)| node.clone()).chain(self.nodes_held_without_vm());
        let claims: Vec<_> =
            lost.filter_map(|node| Some(name(self.claim_on(&node)?).to_string())).collect();
        for claim in claims {
            self.count("brake: left to the operator");
            self.delete("NodeClaim", &claim);
        }
        if self.script.lifted_at.is_some() {
            self.delete_leftovers();
        }
        if let Err(broken) = self.audit_idleness() {
            self.broken_promise = Some(broken);
        }
        self.after(INSPECTION, Self::inspect);
    }
}
