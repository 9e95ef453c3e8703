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

/// Device plugins report the others late, and take them back when they restart.
const MEASURED: [&str; 4] = [CPU, MEMORY, EPHEMERAL_STORAGE, PODS];
/// Keeps the NodeClass small.
const MAX_MEASUREMENTS: usize = 400;

fn lower(own: &mut Resources, other: &Resources) {
    other.iter().for_each(|(resource, amount)| {
        own.insert(resource.clone(), own.get(resource).map_or(*amount, |it| *it.min(amount)))
    });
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
        let [capacity, mut allocatable] = [&node.capacity, &node.allocatable].map(|reported| {
            let mut kept = reported.clone();
            kept.retain(|resource, amount| MEASURED.contains(&resource) && *amount > Amount::ZERO);
            kept
        });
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
    /// Nodes of one size differ a little. The smallest counts, so that a pod that fits the record fits the next node.
    pub fn note_measurement(&mut self, new: Measurement, estimate: &InstanceType) {
        let is_it = |it: &&mut Measurement| {
            (&it.instance_type, &it.recipe) == (&new.instance_type, &new.recipe)
        };
        if let Some(old) = self.measurements.iter_mut().find(is_it) {
            lower(&mut old.capacity, &new.capacity);
            lower(&mut old.allocatable, &new.allocatable);
        } else if new
            .allocatable
            .iter()
            .any(|(resource, amount)| estimate.allocatable.amount(resource) != *amount)
        {
            self.measurements.push(new);
            self.measurements.drain(..self.measurements.len().saturating_sub(MAX_MEASUREMENTS));
        }
    }
}

fn corrected(estimated: &InstanceTypes, measurements: &[&Measurement]) -> InstanceTypes {
    let by_name: BTreeMap<_, _> = measurements.iter().map(|it| (&it.instance_type, *it)).collect();
    let shape = |size: &InstanceType| [CPU, MEMORY].map(|resource| size.capacity.amount(resource));
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for size in estimated.instance_types.iter() {
        alike.entry(shape(size)).or_default().extend(by_name.get(&size.name));
    }
    let mut menu = estimated.clone();
    for size in Arc::make_mut(&mut menu.instance_types) {
        let peers: &[&Measurement] = alike.get(&shape(size)).map_or(&[], Vec::as_slice);
        match by_name.get(&size.name) {
            Some(own) => {
                size.capacity.overlay(&own.capacity);
                size.allocatable.overlay(&own.allocatable);
            }
            // One short size may be a wrong entry. Two are a wrong estimate, or a pod would try dozens alike in turn.
            None if peers.len() > 1 => {
                let mut roomiest = Resources::default();
                peers.iter().for_each(|peer| roomiest.raise_to(&peer.allocatable));
                roomiest.retain(|resource, _| [CPU, MEMORY].contains(&resource));
                lower(&mut size.allocatable, &roomiest);
            }
            None => {}
        }
    }
    menu
}

impl Resolution {
    pub fn corrected_by(mut self, learned: &Learned) -> Self {
        for (menu, blueprint) in self.menus.iter_mut().zip(&self.blueprints) {
            let recipe = blueprint.lineage.recipe();
            let own: Vec<_> =
                learned.measurements.iter().filter(|it| it.recipe == recipe).collect();
            *menu = if own.is_empty() {
                blueprint.menu.clone()
            } else {
                Arc::new(corrected(&blueprint.menu, &own))
            };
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
        let menu = InstanceTypes {
            instance_types: [("a", 1000), ("b", 1000), ("c", 1000), ("large", 2000)]
                .map(size)
                .to_vec()
                .into(),
            ..InstanceTypes::default()
        };
        let mut learned = Learned::default();
        let mut seen = |at: usize, mebibytes| {
            let (size, since) = (&menu.instance_types[at], stored_time(Timestamp::UNIX_EPOCH));
            let new = Measurement {
                instance_type: size.name.clone(),
                recipe: "".into(),
                capacity: size.capacity.clone(),
                allocatable: memory(mebibytes),
                since,
            };
            learned.note_measurement(new, size);
            let sizes =
                corrected(&menu, &learned.measurements.iter().collect::<Vec<_>>()).instance_types;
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
