//! A pod's constraints, from all its preferences down to only what it requires.

use std::rc::Rc;

use karpenter_capi_core::{
    model::{
        keys,
        pod::{Inclusion, PodTerm, Shape, Spread, WhenUnsatisfiable},
        requirement::{Expression, Operator, Requirement},
    },
    state::{
        fact::Daemon,
        snapshot::{MinValuesPolicy, PendingPod, PreferencePolicy, Snapshot},
    },
};

use super::{
    places::{Mask, Place, Places, SoftTaints},
    queries::{self, QueryId},
    rooms::Rooms,
    topology::{Counted, Origin, Rule, Test, Topology},
};

/// One set of constraints under which a pod may be placed.
#[derive(Clone)]
pub struct Stance<'a> {
    pub mask: Mask,
    pub rules: Vec<Rule<'a>>,
    pub waives_min_values: bool,
}

/// A spread that would count a new node outside `domains`, were one launched.
pub struct OpenSpread {
    pub tally: usize,
    pub domains: Rc<[usize]>,
}

pub struct StanceMaker<'a, 'b> {
    pub snapshot: &'a Snapshot,
    pub places: &'b Places<'a>,
    pub rooms: &'b Rooms<'a>,
    pub topology: &'b mut Topology<'a>,
    /// Offers that have not failed lately, and nodes that can take pods.
    pub usable: Mask,
    /// Offers that an earlier attempt at this plan launched.
    pub assumed: &'b [Place],
    pub open_spreads: Vec<OpenSpread>,
}

/// Why a pod cannot share a node with a DaemonSet's, if it cannot.
pub fn daemon_conflict(pod: &PendingPod, daemon: &Daemon, topology: &Topology) -> Option<String> {
    let repels = |shape: &Shape, other| {
        shape.anti_affinity.required.iter().any(|it| topology.queries.matches(&it.pods, other))
    };
    match pod
        .shape
        .host_ports
        .iter()
        .find(|own| daemon.shape.host_ports.iter().any(|port| port.clashes_with(own)))
    {
        Some(port) => Some(format!("host port {port}")),
        None => (repels(&pod.shape, &daemon.identity) || repels(&daemon.shape, &pod.identity))
            .then(|| "anti-affinity".into()),
    }
}

impl<'a> StanceMaker<'a, '_> {
    /// Strictest first. The last has only what the pod requires.
    pub fn stances(&mut self, pod: &'a PendingPod, matched: &[QueryId]) -> Vec<Stance<'a>> {
        let (places, shape) = (self.places, &*pod.shape);
        let prefers = self.snapshot.policy.preferences == PreferencePolicy::Respect;
        let kept = |length: usize| if prefers { length } else { 0 };

        let mut required = self.topology.imposed(places, shape, matched);
        required.extend(self.together(
            &shape.affinity.required,
            queries::of_required_affinity(shape),
            matched,
        ));
        required.extend(
            shape.anti_affinity.required.iter().map(|term| self.apart(term)).collect::<Vec<_>>(),
        );
        let (hard, soft): (Vec<_>, Vec<_>) = shape
            .spreads
            .iter()
            .partition(|spread| spread.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule);
        required.extend(self.spreads(pod, &hard, matched));

        // In the order in which they are given up.
        let mut wishes: Vec<Wish> = Vec::new();
        for term in &shape.affinity.preferred[..kept(shape.affinity.preferred.len())] {
            let rules = self.together(std::slice::from_ref(term), queries::of_term(term), matched);
            wishes.extend(rules.into_iter().map(Wish::Rule));
        }
        for term in &shape.anti_affinity.preferred[..kept(shape.anti_affinity.preferred.len())] {
            wishes.push(Wish::Rule(self.apart(term)));
        }
        let node_terms = &shape.preferred_terms[..kept(shape.preferred_terms.len())];
        wishes.extend(node_terms.iter().map(|term| Wish::NodeTerm(places.meeting_all(term))));
        for spread in &soft[..kept(soft.len())] {
            wishes.extend(self.spreads(pod, &[spread], matched).into_iter().map(Wish::Rule));
        }
        let [avoiding, tolerating] = [SoftTaints::Avoid, SoftTaints::Ignore]
            .map(|it| places.tolerating(&shape.tolerations, it));
        wishes.extend((avoiding != tolerating).then_some(Wish::Untainted(avoiding)));

        let allowed = places.and(&self.allowed(pod), &tolerating);
        let term_masks = self.term_masks(shape);
        let mut stances = Vec::new();
        for given_up in 0..=wishes.len() {
            let (mut mask, mut rules) = (allowed.clone(), required.clone());
            let mut heaviest_term = true;
            for wish in &wishes[given_up..] {
                match wish {
                    Wish::Rule(rule) => rules.push(rule.clone()),
                    Wish::NodeTerm(wanted) if std::mem::take(&mut heaviest_term) => {
                        mask = places.and(&mask, wanted)
                    }
                    Wish::NodeTerm(_) => {}
                    Wish::Untainted(wanted) => mask = places.and(&mask, wanted),
                }
            }
            let stance = |terms| Stance {
                mask: places.and(&mask, terms),
                rules: rules.clone(),
                waives_min_values: false,
            };
            stances.extend(term_masks.iter().map(stance));
        }
        let has_minimums = self.snapshot.pools.iter().any(|pool| !pool.min_values.is_empty());
        if has_minimums && self.snapshot.policy.min_values == MinValuesPolicy::BestEffort {
            stances = stances
                .into_iter()
                .flat_map(|it| [it.clone(), Stance { waives_min_values: true, ..it }])
                .collect();
        }
        stances
    }

    fn allowed(&self, pod: &PendingPod) -> Mask {
        let places = self.places;
        let mut mask = places.and(&self.usable, &places.meeting_all(&pod.shape.node_selector));
        for alternatives in pod.volumes.iter().flat_map(|volumes| &volumes.placement) {
            mask = places.and(&mask, &places.meeting_any(alternatives));
        }
        for (daemon, runs) in &self.rooms.daemons {
            if daemon_conflict(pod, daemon, self.topology).is_some() {
                mask = places.without(&mask, runs);
            }
        }
        mask
    }

    /// New nodes meet the earliest required term that can be met. A node that exists may meet any.
    fn term_masks(&self, shape: &Shape) -> Vec<Mask> {
        let (places, terms) = (self.places, &shape.required_terms);
        let any = places.meeting_any(terms);
        // A spread counts the domains of all terms, so holding to one would leave pods stuck.
        let first_few = if shape.spreads.is_empty() { 1..terms.len() } else { 0..0 };
        let narrower = first_few.map(|count| {
            places.or(&places.meeting_any(&terms[..count]), &places.and(&any, &places.all_nodes))
        });
        narrower.chain([any.clone()]).collect()
    }

    fn apart(&mut self, term: &'a PodTerm) -> Rule<'a> {
        let counted = Counted::Matching(self.topology.queries.add(queries::of_term(term)));
        let tally = self.topology.tally(self.places, counted, &term.key, &self.places.everywhere);
        Rule { tally, test: Test::Zero, origin: Origin::AntiAffinity(term) }
    }

    fn together(
        &mut self,
        terms: &'a [PodTerm],
        query: queries::Query,
        matched: &[QueryId],
    ) -> Vec<Rule<'a>> {
        if terms.is_empty() {
            return Vec::new();
        }
        let (places, query) = (self.places, self.topology.queries.add(query));
        let tally = |term: &PodTerm| {
            self.topology.tally(places, Counted::Matching(query), &term.key, &places.everywhere)
        };
        let tallies: Rc<[_]> = terms.iter().map(tally).collect();
        let test = Test::Some { unless_first: matched.contains(&query).then(|| tallies.clone()) };
        let rule = |(term, tally): (_, &usize)| Rule {
            tally: *tally,
            test: test.clone(),
            origin: Origin::Affinity(term),
        };
        terms.iter().zip(tallies.iter()).map(rule).collect()
    }

    /// Constraints that hold together: a node counts for one of them only if it has the keys of all.
    fn spreads(
        &mut self,
        pod: &PendingPod,
        spreads: &[&'a Spread],
        matched: &[QueryId],
    ) -> Vec<Rule<'a>> {
        let (places, shape) = (self.places, &pod.shape);
        let labelled = spreads.iter().filter(|spread| spread.key != keys::HOSTNAME).fold(
            places.everywhere.clone(),
            |mask, spread| {
                let exists = Expression {
                    key: spread.key.clone(),
                    operator: Operator::Exists,
                    values: Vec::new(),
                };
                places.and(&mask, &places.meeting(&spread.key, &Requirement::from(&exists)))
            },
        );
        let mut rules = Vec::new();
        for spread in spreads {
            let selected = places.selected_by(shape);
            let mut eligible = labelled.clone();
            if spread.node_affinity_policy == Inclusion::Honor {
                eligible = places.and(&eligible, &selected);
            }
            if spread.node_taints_policy == Inclusion::Honor {
                eligible = places
                    .and(&eligible, &places.tolerating(&shape.tolerations, SoftTaints::Ignore));
            }
            let query =
                self.topology.queries.add(queries::of_spread(spread, &pod.identity.namespace));
            let tally =
                self.topology.tally(places, Counted::Matching(query), &spread.key, &eligible);
            let mut domains = Rc::from([]);
            if spread.key != keys::HOSTNAME {
                let mut possible =
                    places.or(&places.and(&selected, &self.usable), &places.all_nodes);
                if !self.assumed.is_empty() {
                    possible = places.or(&possible, &places.mask_of(self.assumed.iter().copied()));
                }
                domains = self
                    .topology
                    .domains(&places.column(&spread.key), &places.and(&possible, &eligible));
                if spread.node_affinity_policy == Inclusion::Ignore {
                    self.open_spreads.push(OpenSpread { tally, domains: domains.clone() });
                }
            }
            if domains.len() < spread.min_domains as usize {
                domains = Rc::from([]);
            }
            let slack = spread.max_skew - u32::from(matched.contains(&query));
            rules.push(Rule {
                tally,
                test: Test::Near { slack, domains },
                origin: Origin::Spread(spread),
            });
        }
        rules
    }
}

enum Wish<'a> {
    Rule(Rule<'a>),
    /// Of these, only the heaviest that is left counts.
    NodeTerm(Mask),
    Untainted(Mask),
}
