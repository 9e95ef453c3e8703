//! Numbers the pod selectors of affinity terms and topology spreads, and finds those that a pod
//! matches. Topology counters refer to selectors by these numbers.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexSet;
use karpenter_capi_core::model::{
    Text, keys,
    labels::Labels,
    pod::{Identity, PodQuery, PodTerm, Shape, Spread},
    requirement::Operator,
};

pub type QueryId = usize;

/// Selects the pods that match every one of its parts.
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

pub struct QueryIndex<'a> {
    all: IndexSet<Query>,
    /// Each query is filed under a label that its pods must have, so a pod is tested against few.
    by_label: HashMap<(Text, Text), Vec<QueryId>>,
    /// The queries that require no particular label value. Every pod is tested against these.
    unindexed: Vec<QueryId>,
    namespaces: &'a BTreeMap<Text, Labels>,
}

impl<'a> QueryIndex<'a> {
    pub fn new(namespaces: &'a BTreeMap<Text, Labels>) -> Self {
        Self { all: IndexSet::new(), by_label: HashMap::new(), unindexed: Vec::new(), namespaces }
    }

    /// Equal queries get the same id.
    pub fn add(&mut self, query: Query) -> QueryId {
        let (id, is_new) = self.all.insert_full(query);
        if !is_new {
            return id;
        }
        let Some(selector) = self.all[id].first().and_then(|part| part.selector.as_ref()) else {
            return id;
        };
        let exact =
            selector.match_labels.iter().map(|(key, value)| (key, std::slice::from_ref(value)));
        let listed = selector
            .match_expressions
            .iter()
            .filter(|expression| expression.operator == Operator::In)
            .map(|expression| (&expression.key, &expression.values[..]));
        let filed_under = |key: &Text, value: &Text| {
            self.by_label.get(&(key.clone(), value.clone())).map_or(0, Vec::len)
        };
        let least_used = exact.chain(listed).min_by_key(|(key, values)| {
            values.iter().map(|value| filed_under(key, value)).sum::<usize>()
        });
        if let Some((key, values)) = least_used {
            for value in values {
                self.by_label.entry((key.clone(), value.clone())).or_default().push(id);
            }
        } else {
            self.unindexed.push(id);
        }
        id
    }

    /// Adds the queries of a pod's affinity, anti-affinity and topology spreads.
    pub fn add_all_of(&mut self, shape: &Shape, namespace: &Text) {
        let terms = [
            &shape.affinity.preferred,
            &shape.anti_affinity.required,
            &shape.anti_affinity.preferred,
        ];
        for term in terms.into_iter().flatten() {
            self.add(of_term(term));
        }
        if !shape.affinity.required.is_empty() {
            self.add(of_required_affinity(shape));
        }
        for spread in &shape.spreads {
            self.add(of_spread(spread, namespace));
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

    /// The queries that select the pod, in ascending order.
    pub fn matched_by(&self, pod: &Identity) -> Vec<QueryId> {
        if self.all.is_empty() {
            return Vec::new();
        }
        let indexed = pod
            .labels
            .iter()
            .filter_map(|(key, value)| self.by_label.get(&(key.clone(), value.clone())))
            .flatten();
        let candidates = indexed.chain(&self.unindexed).copied();
        let mut matched: Vec<_> = candidates
            .filter(|id| self.all[*id].iter().all(|part| self.matches(part, pod)))
            .collect();
        matched.sort_unstable();
        matched.dedup();
        matched
    }
}
