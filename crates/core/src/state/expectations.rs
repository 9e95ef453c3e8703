//! What the next node of a pool will be like, by a vote among the latest ones.
//!
//! The three newest nodes that have a say vote on each deviation, so one odd node is outvoted. A node
//! that has not settled has no say on what it lacks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::Serialize;

use super::{fact::Claim, index::Index};
use crate::{
    api::{
        learned::{DaemonPod, Deviations, Observation},
        node_claim::NodeClassRef,
    },
    catalog::InstanceType,
    model::{
        Text,
        duration::after,
        keys,
        labels::Labels,
        quantity::{Amount, CPU, MEMORY, Resources},
        taint::Taint,
    },
};

pub(super) const VOTERS: usize = 3;
/// What keeps all pods from a pool also keeps new nodes from disproving it. So a node that has gone
/// testifies to that only for this long after it joined.
const TESTIMONY_LIFETIME: Duration = Duration::from_hours(1);

/// Static pods that request more than this would make every node dear, so two nodes must show them.
const MAX_LONE_CPU: Amount = Amount::units(2);
const MAX_LONE_MEMORY: Amount = Amount::mebibytes(4096);

/// How a new node is expected to differ from what its templates, its pool and the catalog say.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Expected {
    /// This takes the place of the template's static pods.
    pub static_pods: Option<Resources>,
    /// The DaemonSets that run whatever their selectors seem to say, with their requests.
    pub daemon_sets: BTreeMap<Text, Resources>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub resources: Resources,
    pub volume_limits: Resources,
}

/// The part of a node's requests that is taken from real nodes, and not from templates.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LearnedRequests {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub static_pods: Option<Resources>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub daemon_sets: BTreeMap<Text, Resources>,
}

impl LearnedRequests {
    pub fn is_empty(&self) -> bool {
        self.static_pods.is_none() && self.daemon_sets.is_empty()
    }
}

impl From<&Expected> for LearnedRequests {
    fn from(expected: &Expected) -> Self {
        Self {
            static_pods: expected.static_pods.clone(),
            daemon_sets: expected.daemon_sets.clone(),
        }
    }
}

impl fmt::Display for LearnedRequests {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let amounts =
            |it: &Resources| format!("{} cpu and {} memory", it.amount(CPU), it.amount(MEMORY));
        let static_pods =
            self.static_pods.iter().map(|it| format!("{} for static pods", amounts(it)));
        let daemon_sets = (self.daemon_sets.iter())
            .map(|(name, requests)| format!("{} for DaemonSet {name}", amounts(requests)));
        f.write_str(&static_pods.chain(daemon_sets).collect::<Vec<_>>().join(", "))
    }
}

/// What is expected of each size of one blueprint in one pool.
#[derive(Clone, Debug, Default)]
pub struct Expectations {
    by_size: BTreeMap<Text, Arc<Expected>>,
    /// For sizes of which no node was seen.
    plain: Option<Arc<Expected>>,
    accelerated: Option<Arc<Expected>>,
}

impl Expectations {
    pub fn of(&self, size: &InstanceType) -> Option<&Arc<Expected>> {
        if self.plain.is_none() && self.accelerated.is_none() && self.by_size.is_empty() {
            return None;
        }
        let general = if size.is_accelerated() { &self.accelerated } else { &self.plain };
        self.by_size.get(&size.name).or(general.as_ref())
    }
}

/// The outcome of a vote on one deviation.
struct Tally<'a, T> {
    /// What the nodes that have it show, the newest first.
    shown: Vec<&'a T>,
    lacking: usize,
}

impl<'a, T: PartialEq> Tally<'a, T> {
    /// `observations` has the newest first.
    fn of(
        observations: &[&'a Observation],
        read: impl Fn(&'a Deviations) -> Option<&'a T>,
    ) -> Self {
        let ballots = observations.iter().map(|it| (read(&it.deviations), it.is_settled));
        let cast = ballots.filter(|(value, is_settled)| value.is_some() || *is_settled);
        let (shown, lacking): (Vec<_>, Vec<_>) =
            cast.take(VOTERS).map(|(value, _)| value).partition(Option::is_some);
        Self { shown: shown.into_iter().flatten().collect(), lacking: lacking.len() }
    }

    fn shown_twice(&self) -> Option<&'a T> {
        let count = |value: &T| self.shown.iter().filter(|other| **other == value).count();
        self.shown.iter().copied().find(|value| count(value) > 1)
    }

    /// The usual value, if most nodes have one.
    fn majority(&self) -> Option<&'a T> {
        if self.shown.len() <= self.lacking {
            return None;
        }
        self.shown_twice().or(self.shown.first().copied())
    }
}

/// Whether the newest nodes of a size show that an undersized one was the exception.
pub(super) fn is_outvoted_as_undersized(all: &[Observation], recipe: &str, size: &str) -> bool {
    let mut own: Vec<_> =
        all.iter().filter(|it| it.recipe == recipe && it.instance_type == size).collect();
    own.sort_by_key(|it| std::cmp::Reverse(it.since.0));
    own.truncate(VOTERS);
    own.iter().filter(|it| it.is_undersized).count() * 2 <= own.len()
}

fn keys_in<'a, I: Iterator<Item = &'a Text>>(
    observations: &[&'a Observation],
    keys: impl Fn(&'a Deviations) -> I,
) -> BTreeSet<&'a Text> {
    observations.iter().flat_map(|it| keys(&it.deviations)).collect()
}

fn vote_on_amounts(
    observations: &[&Observation],
    read: fn(&Deviations) -> &Resources,
) -> Resources {
    let mut amounts = Resources::default();
    for name in keys_in(observations, |it| read(it).keys()) {
        if let Some(amount) = Tally::of(observations, |it| read(it).get(name)).majority() {
            amounts.insert(name.clone(), *amount);
        }
    }
    amounts
}

struct Vote<'a> {
    index: &'a Index,
    now: Timestamp,
}

impl Vote<'_> {
    fn has_lapsed(&self, observation: &Observation) -> bool {
        !self.index.nodes.contains_key(observation.node.as_str())
            && after(observation.since.0, TESTIMONY_LIFETIME) < self.now
    }

    fn static_pods(&self, observations: &[&Observation]) -> Option<Resources> {
        let mut witnesses = observations.iter().filter(|it| it.deviations.static_pods.is_some());
        if let (Some(only), None) = (witnesses.next(), witnesses.next()) {
            let is_modest = |requests: &Resources| {
                requests.amount(CPU) <= MAX_LONE_CPU && requests.amount(MEMORY) <= MAX_LONE_MEMORY
            };
            // A kubelet shows its static pods as it registers, so a newer node need not have settled.
            let is_contradicted = observations.iter().any(|it| it.since.0 > only.since.0);
            let is_credible = !self.has_lapsed(only) && !is_contradicted;
            if !is_credible || !only.deviations.static_pods.as_ref().is_some_and(is_modest) {
                return None;
            }
        }
        Tally::of(observations, |it| it.static_pods.as_ref()).majority().cloned()
    }

    /// What the nodes of a pool have in common, whatever their size.
    fn common_traits(&self, observations: &[&Observation]) -> Expected {
        let mut expected =
            Expected { static_pods: self.static_pods(observations), ..Expected::default() };
        for daemon in self.index.daemons.values() {
            let tally = Tally::of(observations, |it| it.daemon_sets.get(&daemon.name));
            if let Some(DaemonPod { template, requests }) = tally.majority()
                && *template == daemon.template_digest()
            {
                expected.daemon_sets.insert(daemon.name.clone(), requests.clone());
            }
        }
        // People label and taint single nodes by hand, so it takes two to show that an agent does.
        for key in keys_in(observations, |it| it.labels.keys()) {
            if let Some(value) = Tally::of(observations, |it| it.labels.get(key)).shown_twice() {
                expected.labels.set(key, value);
            }
        }
        let current: Vec<_> =
            observations.iter().copied().filter(|it| !self.has_lapsed(it)).collect();
        for taint in keys_in(&current, |it| it.taints.iter()) {
            let tally = Tally::of(&current, |it| it.taints.iter().find(|own| *own == taint));
            // A taint can close the whole pool, so every voter must have it.
            if tally.lacking == 0 && tally.shown_twice().is_some() {
                expected.taints.extend(taint.parse::<Taint>());
            }
        }
        expected
    }

    /// `of_blueprint` are the observations of all pools, and `own` those of the pool.
    fn expectations(&self, of_blueprint: &[&Observation], own: &[&Observation]) -> Expectations {
        let general = |is_accelerated: bool| {
            let mut alike = own.to_vec();
            alike.retain(|it| it.is_accelerated == is_accelerated);
            if !alike.is_empty() {
                return self.common_traits(&alike);
            }
            // Agents treat pools and GPUs differently, but static pods come with the image.
            Expected { static_pods: self.static_pods(of_blueprint), ..Expected::default() }
        };
        let plain = general(false);
        let accelerated = general(true);
        let mut of_size = BTreeMap::<_, Vec<_>>::new();
        for observation in own {
            of_size.entry(&observation.instance_type).or_default().push(*observation);
        }
        let mut by_size = BTreeMap::new();
        for (size, observations) in of_size {
            let common = match observations[..] {
                [only] if only.is_accelerated => accelerated.clone(),
                [_] => plain.clone(),
                _ => self.common_traits(&observations),
            };
            let expected = Expected {
                resources: vote_on_amounts(&observations, |it| &it.resources),
                volume_limits: vote_on_amounts(&observations, |it| &it.volume_limits),
                ..common
            };
            by_size.insert(size.clone(), Arc::new(expected));
        }
        let if_any =
            |expected: Expected| (expected != Expected::default()).then(|| expected.into());
        Expectations { by_size, plain: if_any(plain), accelerated: if_any(accelerated) }
    }
}

impl Index {
    /// One entry for each of the NodeClass's sets of instance types, or none if nothing is known.
    pub fn expectations(
        &self,
        pool: &str,
        class: &NodeClassRef,
        now: Timestamp,
    ) -> Vec<Expectations> {
        let (Some(learned), Ok(resolution)) = (self.learned(&class.name), self.resolution(class))
        else {
            return Vec::new();
        };
        if learned.observations.is_empty() {
            return Vec::new();
        }
        let vote = Vote { index: self, now };
        let for_blueprint = |at: usize| {
            let recipe = resolution.recipe(at);
            let all: Vec<_> =
                learned.observations.iter().filter(|it| it.recipe == recipe).collect();
            let own: Vec<_> = all.iter().copied().filter(|it| it.node_pool == pool).collect();
            vote.expectations(&all, &own)
        };
        (0..resolution.instance_type_sets.len()).map(for_blueprint).collect()
    }

    /// What a node like the claim's would be planned with now. A claim does not record what had
    /// been learned when it was planned.
    pub fn learned_requests(&self, claim: &Claim, now: Timestamp) -> Option<LearnedRequests> {
        let pool = claim.metadata.labels.value(keys::NODE_POOL)?;
        let chosen = self.chosen_offering(claim)?;
        let all = self.expectations(pool, &claim.spec.node_class_ref, now);
        let expected = all.get(chosen.blueprint)?.of(chosen.instance_type)?;
        Some(LearnedRequests::from(&**expected)).filter(|it| !it.is_empty())
    }

    /// The extended resources that nodes like the claim's have reported.
    pub(super) fn reported_resources(&self, claim: &Claim, recipe: &str) -> Resources {
        let labels = &claim.metadata.labels;
        let learned = self.learned(&claim.spec.node_class_ref.name);
        let alike = learned.into_iter().flat_map(|learned| &learned.observations).filter(|it| {
            it.recipe == recipe
                && labels.get(keys::NODE_POOL) == Some(&it.node_pool)
                && labels.get(keys::INSTANCE_TYPE) == Some(&it.instance_type)
        });
        vote_on_amounts(&alike.collect::<Vec<_>>(), |it| &it.resources)
    }
}
