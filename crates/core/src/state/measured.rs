//! Correcting estimated sizes by what real Nodes report.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use super::fact::NodeRow;
use crate::{
    api::{
        condition::stored_time,
        learned::{Learned, Measurement},
    },
    capi::class::Resolution,
    catalog::{InstanceType, InstanceTypes},
    model::{
        Text,
        quantity::{Amount, CPU, EPHEMERAL_STORAGE, HUGE_PAGES_PREFIX, MEMORY, PODS, Resources},
    },
};

/// Only these resources are measured. Device plugins report theirs late, and take them back when
/// they restart.
const MEASURED: [&str; 4] = [CPU, MEMORY, EPHEMERAL_STORAGE, PODS];
/// This limit keeps the NodeClass small.
const MAX_MEASUREMENTS: usize = 400;

/// Lowers each amount to that in `limits`, and adds the resources that are missing.
fn lower_to(resources: &mut Resources, limits: &Resources) {
    for (resource, limit) in limits.iter() {
        let lowest = resources.get(resource).map_or(limit, |amount| amount.min(limit));
        resources.insert(resource.clone(), *lowest);
    }
}

fn measured_part(reported: &Resources) -> Resources {
    let mut kept = reported.clone();
    kept.retain(|resource, amount| MEASURED.contains(&resource) && *amount > Amount::ZERO);
    kept
}

/// Whether `allocatable` falls further short of the estimate than nodes of one size differ.
pub(super) fn is_undersized(allocatable: &Resources, estimate: &InstanceType) -> bool {
    let is_short = |(resource, amount): (&Text, &Amount)| {
        amount.0 < estimate.allocatable.amount(resource).0 / 100 * 95
    };
    measured_part(allocatable).iter().any(is_short)
}

impl Measurement {
    /// `added` is what overlays say the node has beyond its size.
    pub fn of(
        size: &InstanceType,
        recipe: Text,
        node: &NodeRow,
        added: &Resources,
        now: Timestamp,
    ) -> Self {
        let capacity = measured_part(&node.capacity);
        let mut allocatable = measured_part(&node.allocatable);
        // The planner takes an overlay's huge pages out of the memory itself.
        for pages in added.keys().filter(|it| it.starts_with(HUGE_PAGES_PREFIX)) {
            allocatable.add(&Resources::from_iter([(MEMORY, node.capacity.amount(pages))]));
        }
        Self {
            instance_type: size.name.clone(),
            recipe,
            capacity,
            allocatable,
            since: stored_time(now),
        }
    }
}

impl Learned {
    /// Nodes of one size differ a little. The smallest counts, so that a pod that fits the record
    /// fits the next node.
    pub fn note_measurement(&mut self, new: Measurement, estimate: &InstanceType) {
        let existing = self
            .measurements
            .iter_mut()
            .find(|old| old.instance_type == new.instance_type && old.recipe == new.recipe);
        if let Some(old) = existing {
            lower_to(&mut old.capacity, &new.capacity);
            lower_to(&mut old.allocatable, &new.allocatable);
            return;
        }
        let matches_estimate = new
            .allocatable
            .iter()
            .all(|(resource, amount)| estimate.allocatable.amount(resource) == *amount);
        if !matches_estimate {
            self.measurements.push(new);
            self.measurements.drain(..self.measurements.len().saturating_sub(MAX_MEASUREMENTS));
        }
    }
}

fn corrected(estimated: &InstanceTypes, measurements: &[&Measurement]) -> InstanceTypes {
    let by_name: BTreeMap<_, _> = measurements.iter().map(|it| (&it.instance_type, *it)).collect();
    let cpu_and_memory =
        |size: &InstanceType| [CPU, MEMORY].map(|resource| size.capacity.amount(resource));
    let mut by_cpu_and_memory = BTreeMap::<_, Vec<_>>::new();
    for size in estimated.instance_types.iter() {
        by_cpu_and_memory.entry(cpu_and_memory(size)).or_default().extend(by_name.get(&size.name));
    }
    let mut instance_type_set = estimated.clone();
    for size in Arc::make_mut(&mut instance_type_set.instance_types) {
        let peers: &[&Measurement] =
            by_cpu_and_memory.get(&cpu_and_memory(size)).map_or(&[], Vec::as_slice);
        match by_name.get(&size.name) {
            Some(measured) => {
                size.capacity.overlay(&measured.capacity);
                size.allocatable.overlay(&measured.allocatable);
            }
            // One size that falls short may be a wrong entry in the catalog. Two mean that the
            // estimate is wrong for all sizes with this CPU and memory. Without this correction, a
            // pod would try dozens of them in turn.
            None if peers.len() > 1 => {
                let mut largest = Resources::default();
                for peer in peers {
                    largest.raise_to(&peer.allocatable);
                }
                largest.retain(|resource, _| [CPU, MEMORY].contains(&resource));
                lower_to(&mut size.allocatable, &largest);
            }
            None => {}
        }
        // A node from before the addresses were counted reports more pods than it can run.
        if let Some(max_pods) = estimated.max_pods {
            let limit = Resources::from_iter([(PODS, Amount::units(max_pods.into()))]);
            lower_to(&mut size.allocatable, &limit);
        }
    }
    instance_type_set
}

impl Resolution {
    pub fn corrected_by(mut self, learned: &Learned) -> Self {
        for at in 0..self.instance_type_sets.len() {
            let recipe = self.recipe(at);
            let measured: Vec<_> =
                learned.measurements.iter().filter(|it| it.recipe == recipe).collect();
            if !measured.is_empty() {
                self.instance_type_sets[at] = Arc::new(corrected(self.estimates(at), &measured));
            } else if let Some(blueprint) = self.blueprints.get(at) {
                self.instance_type_sets[at] = blueprint.instance_type_set.clone();
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_follows_its_smallest_node_and_its_likes_follow_two() {
        let memory = |mebibytes| Resources::from_iter([(MEMORY, Amount::mebibytes(mebibytes))]);
        let size = |(name, nominal): (&str, i64)| InstanceType {
            name: name.into(),
            capacity: memory(nominal),
            allocatable: memory(nominal - 100),
            ..InstanceType::default()
        };
        let instance_type_set = InstanceTypes {
            instance_types: [("a", 1000), ("b", 1000), ("c", 1000), ("large", 2000)]
                .map(size)
                .to_vec()
                .into(),
            ..InstanceTypes::default()
        };
        let mut learned = Learned::default();
        let mut seen = |at: usize, mebibytes| {
            let size = &instance_type_set.instance_types[at];
            let since = stored_time(Timestamp::UNIX_EPOCH);
            let new = Measurement {
                instance_type: size.name.clone(),
                recipe: "".into(),
                capacity: size.capacity.clone(),
                allocatable: memory(mebibytes),
                since,
            };
            learned.note_measurement(new, size);
            let sizes =
                corrected(&instance_type_set, &learned.measurements.iter().collect::<Vec<_>>())
                    .instance_types;
            sizes
                .iter()
                .map(|it| it.allocatable.amount(MEMORY).whole_units() >> 20)
                .collect::<Vec<_>>()
        };
        assert_eq!(seen(0, 950), [950, 900, 900, 1900]);
        assert_eq!(seen(0, 700), [700, 900, 900, 1900]);
        assert_eq!(seen(0, 800), [700, 900, 900, 1900]);
        assert_eq!(seen(1, 750), [700, 750, 750, 1900]);
    }
}
