//! The pod selectors in play, and which of them a pod matches.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexSet;
use karpenter_capi_core::model::{
    Text, keys,
    labels::Labels,
    pod::{Identity, PodQuery, PodTerm, Shape, Spread},
    requirement::Operator,
};

pub type QueryId = usize;

/// Pods that match every one of the parts.
pub type Query = Vec<PodQuery>;

pub fn of_spread(spread: &Spread, namespace: &Text) -> Query {
    vec![PodQuery {
        namespaces: vec![namespace.clone()],
        namespace_selector: None,
        selector: spread.selector.clone(),
    }]
}

pub fn of_term(term: &PodTerm) -> Query {
    vec![term.pods.clone()]
}

/// kube-scheduler counts a pod towards required affinity only if it matches all the terms.
pub fn of_required_affinity(shape: &Shape) -> Query {
    shape.affinity.required.iter().map(|term| term.pods.clone()).collect()
}

pub struct Queries<'a> {
    all: IndexSet<Query>,
    /// Queries under a label that every matching pod must have, so that a pod is tested against few.
    by_label: HashMap<(Text, Text), Vec<QueryId>>,
    unanchored: Vec<QueryId>,
    namespaces: &'a BTreeMap<Text, Labels>,
}

impl<'a> Queries<'a> {
    pub fn new(namespaces: &'a BTreeMap<Text, Labels>) -> Self {
        Self { all: IndexSet::new(), by_label: HashMap::new(), unanchored: Vec::new(), namespaces }
    }

    pub fn add(&mut self, query: Query) -> QueryId {
        let (id, is_new) = self.all.insert_full(query);
        let Some(selector) =
            self.all[id].first().and_then(|part| part.selector.as_ref()).filter(|_| is_new)
        else {
            return id;
        };
        let exact =
            selector.match_labels.iter().map(|(key, value)| (key, std::slice::from_ref(value)));
        let listed = selector
            .match_expressions
            .iter()
            .filter(|it| it.operator == Operator::In)
            .map(|it| (&it.key, &it.values[..]));
        let crowd = |key: &Text, value: &Text| {
            self.by_label.get(&(key.clone(), value.clone())).map_or(0, Vec::len)
        };
        match exact
            .chain(listed)
            .min_by_key(|(key, values)| values.iter().map(|value| crowd(key, value)).sum::<usize>())
        {
            Some((key, values)) => {
                values.iter().for_each(|value| {
                    self.by_label.entry((key.clone(), value.clone())).or_default().push(id)
                });
            }
            None => self.unanchored.push(id),
        }
        id
    }

    pub fn add_all_of(&mut self, shape: &Shape, namespace: &Text) {
        let terms = [
            &shape.affinity.preferred,
            &shape.anti_affinity.required,
            &shape.anti_affinity.preferred,
        ];
        let affinity = Some(of_required_affinity(shape)).filter(|query| !query.is_empty());
        let spreads = shape.spreads.iter().map(|spread| of_spread(spread, namespace));
        for query in terms.into_iter().flatten().map(of_term).chain(affinity).chain(spreads) {
            self.add(query);
        }
    }

    pub fn matches(&self, part: &PodQuery, pod: &Identity) -> bool {
        if part.namespace_selector.is_none() {
            return part.matches(pod, &Labels::default());
        }
        let mut labels = self.namespaces.get(&pod.namespace).cloned().unwrap_or_default();
        labels.set(keys::NAMESPACE_NAME, &pod.namespace);
        part.matches(pod, &labels)
    }

    /// In ascending order.
    pub fn matched_by(&self, pod: &Identity) -> Vec<QueryId> {
        if self.all.is_empty() {
            return Vec::new();
        }
        let anchored = pod
            .labels
            .iter()
            .filter_map(|(key, value)| self.by_label.get(&(key.clone(), value.clone())))
            .flatten();
        let candidates = anchored.chain(&self.unanchored).copied();
        let mut matched: Vec<_> = candidates
            .filter(|id| self.all[*id].iter().all(|part| self.matches(part, pod)))
            .collect();
        matched.sort_unstable();
        matched.dedup();
        matched
    }
}
