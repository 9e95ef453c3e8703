//! What a user who watched the cluster would remember. The audit judges by this, and never by the engine's reasons.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

use super::machines::Fate;

/// Why a node may go, as it was when the engine first acted on it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Excuse {
    /// None: budgets and every protection hold.
    Voluntary,
    /// The user has deleted its claim, its Node or its Cluster.
    Ordered,
    /// Its VM has had notice, is lost or has been broken for long enough, or it never came into service.
    Failed,
}

pub struct Taking {
    pub excuse: Excuse,
    pub at: Duration,
    /// When its claim was found to be back, as after a restore.
    pub undone_at: Option<Duration>,
}

/// A Ready pod that a voluntary drain has taken, and that has not come back.
pub struct Debt {
    pub app: usize,
    pub node: String,
    pub pool: String,
}

#[derive(Default)]
pub struct Witness {
    pub takings: BTreeMap<String, Taking>,
    pub debts: Vec<Debt>,
    /// The nodes that the user has asked to go, and when.
    pub ordered: BTreeMap<String, Duration>,
    /// When the user last changed a node, by its name, or a pool.
    pub touched: BTreeMap<String, Duration>,
    /// Each node's spells of not answering, with how it ended up.
    pub outages: BTreeMap<String, (Range<Duration>, Fate)>,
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
    pub pauses: Spells,
    pub mass_failures: Spells,
    pub idle_since: BTreeMap<String, Duration>,
}

/// The times in which something held. The last may not have ended.
#[derive(Default)]
pub struct Spells(pub Vec<Range<Duration>>);

impl Spells {
    pub fn note(&mut self, holds: bool, now: Duration) {
        match self.0.last_mut().filter(|last| last.end == Duration::MAX) {
            Some(open) if !holds => open.end = now,
            None if holds => self.0.push(now..Duration::MAX),
            _ => {}
        }
    }

    /// Those that have lasted long enough for a controller to have seen them.
    pub fn seen(&self, now: Duration, news: Duration) -> impl Iterator<Item = Range<Duration>> {
        self.0
            .iter()
            .map(move |spell| spell.start..spell.end.min(now))
            .filter(move |it| it.start + news < it.end)
    }
}

impl Witness {
    /// Replicas are alike, so the pod that is back is taken to be the one that settles a node, if there is one.
    pub fn note_ready(&mut self, app: usize) {
        let owed_by = |node: &str| self.debts.iter().filter(|debt| debt.node == node).count();
        let own = (0..self.debts.len()).filter(|at| self.debts[*at].app == app);
        if let Some(paid) = own.min_by_key(|at| owed_by(&self.debts[*at].node)) {
            self.debts.remove(paid);
        }
    }

    pub fn note_fate(&mut self, node: &str, was: Fate, fate: Fate, now: Duration) {
        match self.outages.get_mut(node).filter(|_| !was.answers()) {
            Some((spell, _)) if fate.answers() => spell.end = now,
            Some((_, latest)) => *latest = fate,
            None if fate.answers() => {}
            None => _ = self.outages.insert(node.into(), (now..Duration::MAX, fate)),
        }
        self.touched.insert(node.into(), now);
        if matches!(fate, Fate::Gone(_)) {
            self.refused_at = Some(now);
        }
    }

    pub fn note_end_of(&mut self, node: &str, pool: String, now: Duration) {
        self.ended.push((pool, now));
        self.idle_since.remove(node);
    }
}
