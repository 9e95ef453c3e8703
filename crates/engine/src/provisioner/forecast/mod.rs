//! Expecting pods before they come. Where a node takes minutes to boot, a pod that finds no room waits
//! that long, and a node that is launched for it alone is small and dear.
//!
//! Expected pods are copies of those that came lately. They exist only in plans.

pub mod ahead;
mod history;
mod swings;
mod trend;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::condition::{ConditionStatus, ConditionUpdate},
    api::node_pool::ConsolidationPolicy,
    model::{
        counted,
        duration::after,
        names::{NamespacedName, PoolName},
        pod::Shape,
        quantity::CPU,
    },
    state::{
        boot_times::SLOW_BOOT,
        index::Index,
        pod::PodRow,
        snapshot::{PendingPod, Role},
    },
};

use self::{
    history::{History, Model, cpu_of},
    trend::Load,
};
use crate::{
    outbox::Outbox,
    protocol::ReconcileKey,
    provisioner::steering::wants_steering,
    view::{Change, View},
};

/// No more pods are expected, however quickly the workloads grow.
const MAX_EXPECTED: usize = 1000;
/// Expected pods request at most this many times the CPU of as many usual ones.
const MAX_OVER_USUAL_CPU: f64 = 3.0;
/// Pods that have been pending for longer have had their slack.
const SLACK_WINDOW: Duration = Duration::from_secs(75);
/// This many pods that spread over zones find room in the gaps of any plan.
const SPREADING_WITHOUT_SLACK: usize = 20;
/// At most this share of the pods is expected to leave. With more, their going would empty no node.
const MAX_LEAVING: f64 = 0.25;
/// A fall is fast if it would take this share of the pods within one boot.
const FAST_FALL: f64 = 0.45;
/// The slack is at most these shares of the batch's pods, and of the CPU that they request.
const MAX_SLACK: f64 = 0.18;
const MAX_SLACK_CPU: f64 = 0.125;

/// The pods that are expected now.
#[derive(Default)]
struct Expected {
    /// The workloads will have grown by these pods after one boot.
    growth: Vec<PendingPod>,
    /// These pods will come while a new node boots. They make it larger, but get none of their own.
    /// They take the place of `growth` where they are more.
    arrivals: Vec<PendingPod>,
    /// A load that swings will be back at its recent peak with these pods, beyond those above.
    swing: Vec<PendingPod>,
    /// Room for pending pods that will find their planned place taken.
    slack: Vec<PendingPod>,
    /// These pods have left, and may well come back. No node is launched for them.
    rebound: Vec<PendingPod>,
    /// How many replicas will go within one boot.
    leaving: usize,
    is_shrinking: bool,
}

#[derive(Default)]
pub struct Forecast {
    history: History,
    /// This outlasts the nodes that showed it.
    boot_time: Duration,
    load: Load,
    expected: Expected,
    /// The pools in which the expected pods would run.
    pools: BTreeSet<PoolName>,
    next_update: Duration,
}

/// `count` pods that are spread evenly over the `models`, each of which comes with its weight.
fn copies(models: &[(Model, u32)], count: usize) -> Vec<PendingPod> {
    let total: u64 = models.iter().map(|(_, weight)| u64::from(*weight)).sum();
    let count = count.min(MAX_EXPECTED) as u64;
    let mut pods = Vec::new();
    let mut passed = 0;
    for (Model { identity, shape, .. }, weight) in models {
        passed += u64::from(*weight);
        let wanted = ((passed * count + total / 2) / total.max(1)) as usize;
        if wanted <= pods.len() {
            continue;
        }
        // Real pods come first wherever a limit binds.
        let shape = Arc::new(Shape { priority: i32::MIN, ..Shape::clone(shape) });
        let name = NamespacedName::new(&identity.namespace, "(expected)");
        let pod = PendingPod::new(name, identity.clone(), shape, Role::Expected);
        pods.resize(wanted, pod);
    }
    pods
}

/// Those of the `count` pods whose room would be given back if they never came. A service's pods
/// spread over the spare nodes, and a pool that removes only empty nodes then keeps those for good.
fn copies_at_little_risk(index: &Index, models: &[(Model, u32)], count: usize) -> Vec<PendingPod> {
    let is_given_back = |model: &Model| {
        let mut pools =
            index.pools.iter().filter(|(name, _)| model.pool.as_ref().is_none_or(|it| it == *name));
        pools.any(|(_, pool)| {
            let disruption = &pool.spec.disruption;
            let repacks = disruption.consolidation_policy != ConsolidationPolicy::WhenEmpty;
            disruption.consolidate_after.length().is_some() && (repacks || model.is_task)
        })
    };
    let total = |models: &[(Model, u32)]| models.iter().map(|it| it.1 as usize).sum::<usize>();
    let safe: Vec<_> = models.iter().filter(|(model, _)| is_given_back(model)).cloned().collect();
    copies(&safe, count * total(&safe) / total(models).max(1))
}

/// Leaves out the largest pods, until the others request no more than `cpu`.
fn within(mut pods: Vec<PendingPod>, cpu: f64) -> Vec<PendingPod> {
    let mut requested: f64 = pods.iter().map(|pod| cpu_of(&pod.shape)).sum();
    while requested > cpu
        && let Some(largest) = (0..pods.len()).max_by_key(|at| pods[*at].shape.requests.amount(CPU))
    {
        requested -= cpu_of(&pods.remove(largest).shape);
    }
    pods
}

/// What the pods that run or wait request, apart from those of DaemonSets.
fn present_cpu(index: &Index) -> f64 {
    let usages = index.nodes.keys().map(|node| index.node_usage(node));
    let bound = usages.map(|it| it.used.amount(CPU).minus(it.used_by_daemons.amount(CPU)).0 as f64);
    let pending = index.pending.iter().filter_map(|name| index.pods.get(name));
    bound.chain(pending.map(|pod| cpu_of(&pod.shape))).sum()
}

fn load_of(models: &[(Model, u32)]) -> Load {
    let weight = |(model, weight): &(Model, u32)| {
        if model.is_task { i64::from(*weight) } else { -i64::from(*weight) }
    };
    if models.iter().map(weight).sum::<i64>() > 0 { Load::Tasks } else { Load::Services }
}

impl Forecast {
    pub fn on_change(&mut self, view: &View, change: Change) {
        // The first list shows how things already were.
        if view.has_synced() {
            self.history.on_change(&view.index, change);
        }
    }

    pub fn next_alarm(&self, view: &View) -> Option<Duration> {
        let is_at_rest =
            self.history.is_empty() && view.index.pending.is_empty() && !self.expects_pods();
        (!is_at_rest).then_some(self.next_update)
    }

    /// Returns whether any pods are expected, or were until now.
    pub fn update(&mut self, view: &View, out: &mut Outbox) -> bool {
        let uptime = view.now.uptime;
        if uptime < self.next_update {
            return false;
        }
        self.next_update = uptime + trend::INTERVAL;
        let had_pods = self.expects_pods();
        self.expected = Expected::default();
        if self.next_alarm(view).is_some() {
            self.look_ahead(view);
        }
        let is_news = had_pods || self.expects_pods();
        for pool in self.pools.iter().filter(|_| is_news) {
            out.queue.enqueue(ReconcileKey::Pool(pool.clone()));
        }
        if self.history.is_empty() && !self.expects_pods() {
            self.pools.clear();
        }
        is_news
    }

    fn look_ahead(&mut self, view: &View) {
        if let Some(boot_time) = view.index.boot_time(None, view.now.wall) {
            self.boot_time = boot_time;
        }
        self.history.close_interval(view, self.boot_time);
        if self.boot_time < SLOW_BOOT {
            return;
        }
        let changes = self.history.replica_changes();
        let present = view.index.reschedulable_pods() + view.index.pending.len();
        let fall = trend::fall(&changes, self.boot_time);
        self.expected.leaving = fall.min(present as f64 * MAX_LEAVING) as usize;
        self.expected.is_shrinking = fall > present as f64 * FAST_FALL;
        if view.settings.buys_ahead {
            self.expect_pods(view, &changes, present);
        }
    }

    /// `changes` are those of the replicas of services, and `present` pods run or wait now.
    fn expect_pods(&mut self, view: &View, changes: &[i64], present: usize) {
        let steps = self.history.steps();
        let models = self.history.models();
        let load = load_of(&models);
        self.load = load;
        let bounded = |count: usize| {
            let count = count.min((present as f64 * load.max_share()) as usize);
            if load == Load::Services { swings::up_to_last_peak(count, changes) } else { count }
        };
        let growth = bounded(trend::growth(&steps, self.boot_time, load));
        let arrivals = bounded(trend::arrivals(&steps, self.boot_time, load));
        let pods = copies_at_little_risk(&view.index, &models, growth.max(arrivals));
        // Counts alone would let many small pods vouch for a few large ones.
        let most_cpu = present_cpu(&view.index) * load.max_share();
        let usual_cpu = self.history.usual_cpu() * pods.len() as f64;
        let pods = within(pods, most_cpu.min(usual_cpu * MAX_OVER_USUAL_CPU));
        if growth >= arrivals {
            self.expected.growth = pods;
        } else {
            self.expected.arrivals = pods;
        }
        let swing = swings::returning(changes, self.boot_time).saturating_sub(growth.max(arrivals));
        if swing > 0 {
            let models = self.history.returned_models();
            self.expected.swing = copies_at_little_risk(&view.index, &models, swing);
            self.pools.extend(models.into_iter().filter_map(|(model, _)| model.pool));
        }
        self.expected.slack = slack(view);
        let rebound = copies(&models, trend::rebound(&steps, self.boot_time));
        self.expected.rebound = within(rebound, most_cpu);
        if self.expects_pods() {
            self.pools.extend(models.into_iter().filter_map(|(model, _)| model.pool));
        }
    }

    fn expects_pods(&self) -> bool {
        self.pods_to_plan().chain(&self.expected.rebound).next().is_some()
    }

    /// A pod that had to wait for its node has not shown its pool in any other way.
    pub fn on_launch(&mut self, pool: &PoolName) {
        self.pools.insert(pool.clone());
    }

    /// The pool's condition `ExpectingPods`, if it has one.
    pub fn condition_of(&self, pool: &PoolName) -> Option<ConditionUpdate> {
        let reason = self.reason().filter(|_| self.pools.contains(pool))?;
        Some(ConditionUpdate::new(ConditionStatus::True, "SlowBoot", reason))
    }

    /// The pods that are planned together with the pending ones.
    pub fn pods_to_plan(&self) -> impl Iterator<Item = &PendingPod> {
        let Expected { growth, arrivals, swing, slack, .. } = &self.expected;
        growth.iter().chain(arrivals).chain(swing).chain(slack)
    }

    /// Whether a node may be launched for expected pods alone.
    pub fn wants_nodes(&self) -> bool {
        !self.expected.growth.is_empty() || !self.expected.slack.is_empty()
    }

    /// Whether boots are slow, and there are more pods than there were a moment ago.
    pub fn is_growing(&self) -> bool {
        self.boot_time >= SLOW_BOOT && self.history.net_change(trend::LATEST) > 0
    }

    pub fn pods_to_keep_room_for(&self) -> impl Iterator<Item = &PendingPod> {
        let Expected { growth, swing, slack, rebound, .. } = &self.expected;
        growth.iter().chain(swing).chain(slack).chain(rebound)
    }

    pub fn is_shrinking(&self) -> bool {
        self.expected.is_shrinking
    }

    pub fn leaving(&self) -> usize {
        self.expected.leaving
    }

    pub fn boot_time(&self) -> Duration {
        self.boot_time
    }

    pub fn steady_for(&self, uptime: Duration) -> Duration {
        uptime.saturating_sub(self.history.changed_at)
    }

    /// Why pods are expected, if any are.
    pub fn reason(&self) -> Option<String> {
        let Expected { growth, arrivals, swing, slack, rebound, .. } = &self.expected;
        let parts = [
            (growth, "by the workloads' recent growth"),
            (arrivals, "by the recent arrivals, on any node that is launched"),
            (swing, "as the replicas keep returning to a recent peak"),
            (slack, "as slack for a batch whose nodes will come at different times"),
            (rebound, "as pods keep coming and going"),
        ];
        let parts = parts.into_iter().filter(|(pods, _)| !pods.is_empty());
        let parts: Vec<_> =
            parts.map(|(pods, why)| format!("{} {why}", counted(pods.len(), "pod"))).collect();
        let seconds = self.boot_time.as_secs();
        (!parts.is_empty()).then(|| {
            format!(
                "a node takes about {seconds}s to boot, so room is wanted for {}",
                parts.join(", and ")
            )
        })
    }
}

/// The first nodes of a batch take pods that were planned for others. Pods that spread over zones are
/// then the ones to be left over, and without some slack they would wait for a second boot.
fn slack(view: &View) -> Vec<PendingPod> {
    if !wants_steering(view) {
        return Vec::new();
    }
    let index = &view.index;
    let is_new = |pod: &&PodRow| view.now.wall < after(pod.created, SLACK_WINDOW);
    let pending = index.pending.iter().filter_map(|name| index.pods.get(name)).filter(is_new);
    let (spreading, others): (Vec<_>, Vec<_>) =
        pending.partition(|it| it.shape.must_spread_widely());
    let cpu = |pods: &[&PodRow]| pods.iter().map(|pod| cpu_of(&pod.shape)).sum::<f64>();
    let cpu_of_one = (cpu(&spreading) / spreading.len().max(1) as f64).max(1.0);
    let by_cpu = (cpu(&spreading) + cpu(&others)) * MAX_SLACK_CPU / cpu_of_one;
    let most = ((spreading.len() + others.len()) as f64 * MAX_SLACK).min(by_cpu);
    let count = (spreading.len().saturating_sub(SPREADING_WITHOUT_SLACK) / 2).min(most as usize);
    let models = spreading.into_iter().filter_map(|pod| Some((Model::of(index, pod)?, 1)));
    copies(&models.collect::<Vec<_>>(), count)
}
