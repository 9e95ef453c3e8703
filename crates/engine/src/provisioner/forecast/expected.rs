//! Which pods are expected, and the bounds on them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::{condition::INITIALIZED, node_pool::ConsolidationPolicy},
    model::{
        counted,
        duration::after,
        names::{NamespacedName, PoolName},
        pod::Shape,
        quantity::CPU,
    },
    state::{
        index::Index,
        pod::PodRow,
        snapshot::{PendingPod, Role},
    },
};

use super::{
    history::{History, Model, cpu_of},
    swings,
    trend::{self, Load},
};
use crate::{provisioner::steering::wants_steering, view::View};

/// No more pods are expected, however quickly the workloads grow.
const MAX_EXPECTED: usize = 1000;
/// Expected pods request at most this many times the CPU of as many usual ones.
const MAX_OVER_USUAL_CPU: f64 = 3.0;
/// Pods that have been waiting for their nodes for longer have had their slack.
const SLACK_WINDOW: Duration = Duration::from_secs(75);
/// This many pods that spread over zones find room in the gaps of any plan.
const SPREADING_WITHOUT_SLACK: usize = 20;
/// The slack is at most these shares of the batch's pods, and of the CPU that they request.
const MAX_SLACK: f64 = 0.18;
const MAX_SLACK_CPU: f64 = 0.125;
/// Chance evens out in a batch of more pods than this, which gets the smaller share of CPU.
const LARGE_BATCH: usize = 1000;
const MAX_SLACK_CPU_IF_LARGE: f64 = 0.105;

/// The pods that are expected now.
#[derive(Default)]
pub struct Expected {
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
    pub load: Load,
    /// The pools in which pods like these have run.
    pub pools: BTreeSet<PoolName>,
}

impl Expected {
    /// No growth is expected in the `full_pools`, where pods that exist wait for room under a limit.
    pub fn from(
        history: &History,
        view: &View,
        boot_time: Duration,
        full_pools: &BTreeSet<PoolName>,
    ) -> Self {
        let index = &view.index;
        let steps = history.steps();
        let changes = history.replica_changes();
        let mut models = history.models();
        let load = load_of(&models);
        let bounded = |count: usize| {
            let count = count.min((index.present_pods() as f64 * load.max_share()) as usize);
            if load == Load::Services { swings::up_to_last_peak(count, &changes) } else { count }
        };
        let growth = bounded(trend::growth(&steps, boot_time, load));
        let mut arrivals = bounded(trend::arrivals(&steps, boot_time, load));
        if growth == 0 && load == Load::Services {
            arrivals = arrivals.max(bounded(trend::trickle(&steps, boot_time)));
        }
        let pods = copies_at_little_risk(index, full_pools, &models, growth.max(arrivals));
        // Counts alone would let many small pods vouch for a few large ones.
        let most_cpu = present_cpu(index) * load.max_share();
        let usual_cpu = history.usual_cpu() * pods.len() as f64;
        let pods = within(pods, most_cpu.min(usual_cpu * MAX_OVER_USUAL_CPU));

        let mut expected = Self { load, slack: slack(view), ..Self::default() };
        if growth >= arrivals {
            expected.growth = pods;
        } else {
            expected.arrivals = pods;
        }
        expected.rebound = within(copies(&models, trend::rebound(&steps, boot_time)), most_cpu);
        let swing = swings::returning(&changes, boot_time).saturating_sub(growth.max(arrivals));
        if swing > 0 {
            let returned = history.returned_models();
            expected.swing = copies_at_little_risk(index, full_pools, &returned, swing);
            models.extend(returned);
        }
        if !expected.is_empty() {
            expected.pools = models.into_iter().filter_map(|(model, _)| model.pool).collect();
        }
        expected
    }

    pub fn is_empty(&self) -> bool {
        self.to_plan().chain(&self.rebound).next().is_none()
    }

    /// The pods that are planned together with the pending ones.
    pub fn to_plan(&self) -> impl Iterator<Item = &PendingPod> {
        self.growth.iter().chain(&self.arrivals).chain(&self.swing).chain(&self.slack)
    }

    pub fn to_keep_room_for(&self) -> impl Iterator<Item = &PendingPod> {
        self.growth.iter().chain(&self.swing).chain(&self.slack).chain(&self.rebound)
    }

    pub fn are_coming(&self) -> bool {
        !self.growth.is_empty() || !self.arrivals.is_empty()
    }

    /// Whether a node may be launched for expected pods alone.
    pub fn wants_nodes(&self) -> bool {
        !self.growth.is_empty() || !self.slack.is_empty()
    }

    /// For how many expected pods that may be done. Slack must not buy nodes for a swing.
    pub fn most_on_own_nodes(&self) -> usize {
        if self.growth.is_empty() { self.slack.len() } else { usize::MAX }
    }

    /// Why pods are expected, if any are.
    pub fn reason(&self, boot_time: Duration) -> Option<String> {
        let Self { growth, arrivals, swing, slack, rebound, .. } = self;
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
        let seconds = boot_time.as_secs();
        (!parts.is_empty()).then(|| {
            format!(
                "a node takes about {seconds}s to boot, so the cluster wants room for {}",
                parts.join(", and ")
            )
        })
    }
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
fn copies_at_little_risk(
    index: &Index,
    full_pools: &BTreeSet<PoolName>,
    models: &[(Model, u32)],
    count: usize,
) -> Vec<PendingPod> {
    let is_safe = |model: &Model| {
        let mut pools =
            index.pools.iter().filter(|(name, _)| model.pool.as_ref().is_none_or(|it| it == *name));
        pools.any(|(name, pool)| {
            let repacks =
                pool.spec.disruption.consolidation_policy != ConsolidationPolicy::WhenEmpty;
            let gives_back =
                pool.spec.removes_unused_after().is_some() && (repacks || model.is_task);
            gives_back && !full_pools.contains(name)
        })
    };
    let total = |models: &[(Model, u32)]| models.iter().map(|it| it.1 as usize).sum::<usize>();
    let safe: Vec<_> = models.iter().filter(|(model, _)| is_safe(model)).cloned().collect();
    copies(&safe, count * total(&safe) / total(models).max(1))
}

/// Leaves out the largest pods, until the others request no more than `cpu`.
fn within(pods: Vec<PendingPod>, cpu: f64) -> Vec<PendingPod> {
    let mut requested: f64 = 0.0;
    let mut by_size: Vec<_> = (0..pods.len()).collect();
    by_size.sort_by_key(|at| pods[*at].shape.requests.amount(CPU));
    let fits = |at: &usize| {
        requested += cpu_of(&pods[*at].shape);
        requested <= cpu
    };
    let kept: BTreeSet<_> = by_size.into_iter().take_while(fits).collect();
    pods.into_iter().enumerate().filter(|(at, _)| kept.contains(at)).map(|(_, pod)| pod).collect()
}

/// What the pods that run or wait request, apart from those of DaemonSets.
pub fn present_cpu(index: &Index) -> f64 {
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

/// The first nodes of a batch take pods that were planned for others. Pods that spread over zones are
/// then the ones to be left over, and without some slack they would wait for a second boot.
fn slack(view: &View) -> Vec<PendingPod> {
    if !wants_steering(view) {
        return Vec::new();
    }
    let index = &view.index;
    let pending = index.pending.iter().filter_map(|name| index.pods.get(name).map(|it| (name, it)));
    let is_recent = |time| view.now.wall < after(time, SLACK_WINDOW);
    // Pods may be far older than their launches, as when the controller or their pool came later.
    let booting = index.our_claims().filter(|claim| {
        !claim.metadata.is_deleting() && !claim.status.conditions.is_true(INITIALIZED)
    });
    let is_round_new = booting.map(|claim| claim.metadata.created()).min().is_some_and(is_recent);
    let new = pending.filter(|(_, pod)| is_round_new || is_recent(pod.created));
    let (spreading, others): (Vec<_>, Vec<_>) =
        new.partition(|(_, pod)| pod.shape.must_spread_widely());
    let cpu = |pods: &[(_, &PodRow)]| pods.iter().map(|(_, pod)| cpu_of(&pod.shape)).sum::<f64>();
    let cpu_of_one = (cpu(&spreading) / spreading.len().max(1) as f64).max(1.0);
    let pods = spreading.len() + others.len();
    let share = if pods > LARGE_BATCH { MAX_SLACK_CPU_IF_LARGE } else { MAX_SLACK_CPU };
    let by_cpu = (cpu(&spreading) + cpu(&others)) * share / cpu_of_one;
    let most = (pods as f64 * MAX_SLACK).min(by_cpu);
    let count = (spreading.len().saturating_sub(SPREADING_WITHOUT_SLACK) / 2).min(most as usize);
    let models =
        spreading.into_iter().filter_map(|(name, pod)| Some((Model::of(index, name, pod)?, 1)));
    copies(&models.collect::<Vec<_>>(), count)
}
