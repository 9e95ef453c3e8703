//! Spread, affinity, anti-affinity and host ports, all as tests on counts of pods.

use std::rc::Rc;

use indexmap::IndexSet;
use karpenter_capi_core::model::{
    Text, keys,
    pod::{HostPort, PodTerm, Shape, Spread},
};
use rustc_hash::FxHashMap;

use super::{
    places::{Column, Mask, Place, Places},
    queries::{self, Queries, QueryId},
};

pub type TallyId = usize;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Counted {
    Matching(QueryId),
    /// Pods whose required anti-affinity keeps the query's pods away.
    Repelling(QueryId),
    Listening(HostPort),
}

pub enum Scope {
    Host,
    /// Only pods on `eligible` places count.
    Domain {
        column: Rc<Column>,
        eligible: Mask,
    },
}

/// A count of pods per node, or per value of a label.
pub struct Tally {
    pub counted: Counted,
    pub scope: Scope,
}

#[derive(Clone)]
pub enum Test {
    Zero,
    /// At least one; or none anywhere in `unless_first`, for a pod that matches its own terms.
    Some {
        unless_first: Option<Rc<[TallyId]>>,
    },
    /// At most `slack` more than the emptiest of `domains`. Without domains, the emptiest holds none.
    Near {
        slack: u32,
        domains: Rc<[usize]>,
    },
}

/// What a rule was made from, for messages.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Spread(&'a Spread),
    Affinity(&'a PodTerm),
    AntiAffinity(&'a PodTerm),
    OthersAntiAffinity(&'a PodTerm),
    HostPort(&'a HostPort),
}

#[derive(Clone)]
pub struct Rule<'a> {
    pub tally: TallyId,
    pub test: Test,
    pub origin: Origin<'a>,
}

pub struct Topology<'a> {
    pub queries: Queries<'a>,
    pub tallies: Vec<Tally>,
    numbers: FxHashMap<(Counted, Option<(usize, u32)>), TallyId>,
    matching: FxHashMap<QueryId, Vec<TallyId>>,
    /// The required anti-affinity terms of all pods, bound or pending, by query.
    repellents: FxHashMap<QueryId, Vec<&'a PodTerm>>,
    ports: IndexSet<&'a HostPort>,
    domain_lists: FxHashMap<(usize, u32), Rc<[usize]>>,
}

impl<'a> Topology<'a> {
    pub fn new(queries: Queries<'a>) -> Self {
        let (numbers, matching, repellents, ports, domain_lists) = Default::default();
        Self { queries, tallies: Vec::new(), numbers, matching, repellents, ports, domain_lists }
    }

    /// Notes what a pod keeps away from itself. Call it for every pod before asking for any rule.
    pub fn note_defences(&mut self, shape: &'a Shape) {
        for term in &shape.anti_affinity.required {
            let terms =
                self.repellents.entry(self.queries.add(queries::of_term(term))).or_default();
            if !terms.iter().any(|known| known.key == term.key) {
                terms.push(term);
            }
        }
        self.ports.extend(&shape.host_ports);
    }

    fn scope_key(places: &Places, key: &str, eligible: &Mask) -> Option<(usize, u32)> {
        (key != keys::HOSTNAME).then(|| (places.column(key).id, eligible.id()))
    }

    pub fn tally(
        &mut self,
        places: &Places,
        counted: Counted,
        key: &str,
        eligible: &Mask,
    ) -> TallyId {
        let scope_key = Self::scope_key(places, key, eligible);
        *self.numbers.entry((counted.clone(), scope_key)).or_insert_with(|| {
            if let Counted::Matching(query) = counted {
                self.matching.entry(query).or_default().push(self.tallies.len());
            }
            let scope = scope_key.map_or(Scope::Host, |_| Scope::Domain {
                column: places.column(key),
                eligible: eligible.clone(),
            });
            self.tallies.push(Tally { counted, scope });
            self.tallies.len() - 1
        })
    }

    /// The values of `key` that occur among `places`.
    pub fn domains(&mut self, column: &Column, among: &Mask) -> Rc<[usize]> {
        let list = || {
            among
                .bits()
                .ones()
                .filter_map(|place| column.domain(place))
                .collect::<IndexSet<_>>()
                .into_iter()
                .collect()
        };
        self.domain_lists.entry((column.id, among.id())).or_insert_with(list).clone()
    }

    /// The rules that other pods' anti-affinity and ports put on a pod.
    pub fn imposed(
        &mut self,
        places: &Places,
        shape: &'a Shape,
        matched: &[QueryId],
    ) -> Vec<Rule<'a>> {
        let mut wanted: Vec<(Counted, Text, Origin)> = Vec::new();
        for query in matched {
            let terms = self.repellents.get(query).into_iter().flatten();
            wanted.extend(terms.map(|term| {
                (Counted::Repelling(*query), term.key.clone(), Origin::OthersAntiAffinity(term))
            }));
        }
        for own in &shape.host_ports {
            let clashing = self.ports.iter().filter(|port| port.clashes_with(own));
            wanted.extend(clashing.map(|port| {
                (Counted::Listening((*port).clone()), keys::HOSTNAME.into(), Origin::HostPort(own))
            }));
        }
        let rule = |(counted, key, origin): (_, Text, _)| Rule {
            tally: self.tally(places, counted, &key, &places.everywhere),
            test: Test::Zero,
            origin,
        };
        wanted.into_iter().map(rule).collect()
    }

    /// The tallies that a pod adds to. Call it once all rules are made.
    pub fn marks(&mut self, places: &Places, shape: &Shape, matched: &[QueryId]) -> Vec<TallyId> {
        let mut marks: Vec<_> = matched
            .iter()
            .filter_map(|query| self.matching.get(query))
            .flatten()
            .copied()
            .collect();
        for term in &shape.anti_affinity.required {
            let counted = Counted::Repelling(self.queries.add(queries::of_term(term)));
            marks.extend(
                self.numbers
                    .get(&(counted, Self::scope_key(places, &term.key, &places.everywhere))),
            );
        }
        marks.extend(
            shape
                .host_ports
                .iter()
                .filter_map(|port| self.numbers.get(&(Counted::Listening(port.clone()), None))),
        );
        marks.sort_unstable();
        marks.dedup();
        marks
    }

    pub fn is_per_host(&self, tally: TallyId) -> bool {
        matches!(self.tallies[tally].scope, Scope::Host)
    }

    /// Splits `mask` into sets of places that are interchangeable as far as `tallies` can tell.
    pub fn split(
        &self,
        places: &Places,
        mask: &Mask,
        tallies: impl Iterator<Item = TallyId>,
    ) -> Vec<Mask> {
        let (mut columns, mut eligibilities) = (indexmap::IndexMap::new(), IndexSet::new());
        for tally in tallies {
            if let Scope::Domain { column, eligible } = &self.tallies[tally].scope {
                columns.insert(column.id, column);
                eligibilities.insert(eligible);
            }
        }
        places.partition(mask, |place: Place| {
            let membership =
                eligibilities.iter().map(|eligible| eligible.contains(place).then_some(0));
            columns
                .values()
                .map(|column| column.domain(place))
                .chain(membership)
                .collect::<smallvec::SmallVec<[_; 4]>>()
        })
    }
}
