//! What a user who watched the cluster would remember. The audit judges by this, and never by the
//! engine's reasons.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use super::machines::VmState;

/// Why a node may go, as it was when the engine first acted on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RemovalCause {
    /// Nothing forces the node to go, so budgets and every protection apply.
    Voluntary,
    /// The user has deleted the node's claim, its Node or its Cluster.
    Ordered,
    /// The node's VM has had an interruption notice, is lost or has been broken for long enough, or
    /// it never came into service.
    Failed,
}

pub struct Removal {
    pub removal_cause: RemovalCause,
    pub at: Duration,
    /// When the node's claim was found to be back, as after a restore.
    pub undone_at: Option<Duration>,
}

/// A Ready pod that a voluntary drain has taken, and that has not come back.
pub struct EvictedPod {
    pub app: usize,
    pub node: String,
    pub pool: String,
}

#[derive(Default)]
pub struct Witness {
    pub removals: BTreeMap<String, Removal>,
    pub evicted_pods: Vec<EvictedPod>,
    /// The nodes that the user has asked to go, and when.
    pub ordered: BTreeMap<String, Duration>,
    /// When the user last changed a node, by its name, or a pool.
    pub touched: BTreeMap<String, Duration>,
    /// Each node's latest outage, with the state that its VM was last in during it.
    pub outages: BTreeMap<String, (Range<Duration>, VmState)>,
    /// The pools of the VMs that have gone, and when each went.
    pub ended: Vec<(String, Duration)>,
    /// The UIDs of the pools that the user has deleted.
    pub deleted_pools: BTreeSet<String>,
    /// When something that nodes are made from was last edited.
    pub edited_at: Option<Duration>,
    /// When the cloud last refused a launch, or took a VM back.
    pub refused_at: Option<Duration>,
    /// When claims were last lost, with what was recorded on them.
    pub claims_lost_at: Option<Duration>,
    pub has_scaled_down: bool,
    pub pauses: Periods,
    pub mass_failures: Periods,
    pub idle_since: BTreeMap<String, Duration>,
}

/// The periods in which a condition held. The last ends at `Duration::MAX` while it still holds.
#[derive(Default)]
pub struct Periods(pub Vec<Range<Duration>>);

impl Periods {
    pub fn note(&mut self, holds: bool, now: Duration) {
        if let Some(last) = self.0.last_mut()
            && last.end == Duration::MAX
        {
            if !holds {
                last.end = now;
            }
        } else if holds {
            self.0.push(now..Duration::MAX);
        }
    }

    /// The periods that have lasted longer than `delay`, so that a controller has seen them.
    pub fn seen(&self, now: Duration, delay: Duration) -> impl Iterator<Item = Range<Duration>> {
        self.0
            .iter()
            .map(move |period| period.start..period.end.min(now))
            .filter(move |period| period.start + delay < period.end)
    }
}

impl Witness {
    /// Notes that an evicted pod is back. Replicas are alike, so it is credited to the node that
    /// waits for the fewest pods.
    pub fn note_ready(&mut self, app: usize) {
        let awaited_by = |node: &str| {
            self.evicted_pods.iter().filter(|evicted_pod| evicted_pod.node == node).count()
        };
        let of_app =
            (0..self.evicted_pods.len()).filter(|index| self.evicted_pods[*index].app == app);
        if let Some(index) = of_app.min_by_key(|index| awaited_by(&self.evicted_pods[*index].node))
        {
            self.evicted_pods.remove(index);
        }
    }

    pub fn note_vm_state(&mut self, node: &str, was: VmState, vm_state: VmState, now: Duration) {
        if !was.answers()
            && let Some((outage, latest)) = self.outages.get_mut(node)
        {
            if vm_state.answers() {
                outage.end = now;
            } else {
                *latest = vm_state;
            }
        } else if !vm_state.answers() {
            self.outages.insert(node.into(), (now..Duration::MAX, vm_state));
        }
        self.touched.insert(node.into(), now);
        if matches!(vm_state, VmState::Gone(_)) {
            self.refused_at = Some(now);
        }
    }

    pub fn note_vm_deleted(&mut self, node: &str, pool: String, now: Duration) {
        self.ended.push((pool, now));
        self.idle_since.remove(node);
    }
}
