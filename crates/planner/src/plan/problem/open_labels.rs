//! Chooses values for the labels that a NodePool leaves open.
//!
//! A requirement such as `team In [a, b]` names a label that neither the pool's template nor the
//! instance type sets, so the planner picks its value. Each combination of values multiplies the
//! pool's offers, so only the values that can matter to a pod are tried.

use std::collections::{BTreeMap, BTreeSet};

use karpenter_capi_core::{
    model::{
        Text,
        labels::{self, Labels},
        pod::Shape,
        requirement::{Requirement, Requirements},
    },
    state::snapshot::PendingPod,
};

const MAX_LABEL_COMBINATIONS: usize = 64;

/// What pods ask of node labels.
#[derive(Default)]
pub struct LabelDemand {
    /// Each set of requirements that would satisfy some pod or volume.
    terms: BTreeSet<Requirements>,
    topology_keys: BTreeSet<Text>,
}

/// A value for an open label. `None` leaves the label off.
type LabelValue = Option<Text>;

impl LabelDemand {
    /// Collects the constraints of `shapes`, and the volume topology of `pods`.
    pub fn of<'a>(shapes: impl Iterator<Item = &'a Shape>, pods: &[PendingPod]) -> Self {
        let mut demand = Self::default();
        for shape in shapes {
            for required in shape.alternatives() {
                for preferred in &shape.preferred_terms {
                    demand.terms.insert(required.and(preferred));
                }
                demand.terms.insert(required);
            }
            for affinity in [&shape.affinity, &shape.anti_affinity] {
                for term in affinity.required.iter().chain(&affinity.preferred) {
                    demand.topology_keys.insert(term.key.clone());
                }
            }
            demand.topology_keys.extend(shape.spreads.iter().map(|spread| spread.key.clone()));
        }
        for volumes in pods.iter().flat_map(|pod| &pod.volumes) {
            demand.terms.extend(volumes.placement.iter().flatten().cloned());
        }
        demand
    }

    /// The values worth trying for a label, out of those that the pool allows.
    fn values_to_try(&self, key: &str, allowed: &Requirement) -> Vec<LabelValue> {
        let asked: Vec<_> = self.terms.iter().filter_map(|term| term.get(key)).collect();
        let default = if allowed.admits(None) { None } else { allowed.example() };
        let mut values = vec![default];
        if let Some(listed) = allowed.listed() {
            if !asked.is_empty() || self.topology_keys.contains(key) {
                values.extend(listed.iter().cloned().map(Some));
            }
        } else {
            for wanted in asked {
                let mut both = allowed.clone();
                both.intersect(wanted);
                if let Some(listed) = both.listed() {
                    values.extend(listed.iter().cloned().map(Some));
                } else if let Some(example) = both.example() {
                    values.push(Some(example));
                }
            }
        }
        let mut seen = BTreeSet::new();
        values.retain(|value| {
            allowed.admits(value.as_deref())
                && value.as_ref().is_none_or(|value| labels::check_value(value).is_ok())
                && seen.insert(value.clone())
        });
        values
    }

    /// Every combination of the open labels' values. If those are too many, only the combinations
    /// that some pod asks for.
    pub fn label_sets(&self, open: &[(&Text, &Requirement)]) -> Vec<Labels> {
        let values_by_key: BTreeMap<_, _> =
            open.iter().map(|(key, allowed)| (*key, self.values_to_try(key, allowed))).collect();
        let all = combinations(&values_by_key, |_, values| values.to_vec());
        if all.len() <= MAX_LABEL_COMBINATIONS {
            return all;
        }
        let unconstrained = Requirements::default();
        let mut asked = BTreeSet::new();
        for term in [&unconstrained].into_iter().chain(&self.terms) {
            asked.extend(combinations(&values_by_key, |key, values| {
                let admitted = values.iter().filter(|value| {
                    term.get(key).is_none_or(|wanted| wanted.admits(value.as_deref()))
                });
                // One value satisfies the term, but a topology key needs all of its domains.
                let count = if self.topology_keys.contains(key) { usize::MAX } else { 1 };
                admitted.take(count).cloned().collect()
            }));
        }
        asked.into_iter().collect()
    }
}

/// The Cartesian product of the values that `select` keeps for each key. It is cut off at one more
/// than `MAX_LABEL_COMBINATIONS`, so that the caller can tell that there were too many.
fn combinations(
    values_by_key: &BTreeMap<&Text, Vec<LabelValue>>,
    select: impl Fn(&Text, &[LabelValue]) -> Vec<LabelValue>,
) -> Vec<Labels> {
    let mut sets = vec![Labels::default()];
    for (key, values) in values_by_key {
        let selected = select(key, values);
        let extended = sets.iter().flat_map(|set| {
            selected.iter().map(move |value| {
                let mut set = set.clone();
                if let Some(value) = value {
                    set.set(key, value);
                }
                set
            })
        });
        sets = extended.take(MAX_LABEL_COMBINATIONS + 1).collect();
    }
    sets
}
