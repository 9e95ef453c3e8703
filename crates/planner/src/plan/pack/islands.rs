//! Pods that have no NodePool in common can never share a node. Each *island* of pools is therefore
//! packed by itself, with resource prices and an effort of its own.

use std::collections::BTreeSet;

use crate::plan::problem::{Problem, targets::TargetSet};

/// A number for each set of offers. Sets that are linked through common pools get the same, and
/// the numbers rise in the order of the sets.
pub fn of<'s>(problem: &Problem, sets: impl Iterator<Item = &'s TargetSet>) -> Vec<usize> {
    let targets = &problem.targets;
    let mut island_of_pool = vec![None; problem.snapshot.pools.len()];
    let mut islands = Vec::new();
    for set in sets {
        let mut has_pool = vec![false; island_of_pool.len()];
        for offer in targets.offers_in(set) {
            has_pool[targets.offers[offer].pool] = true;
        }
        let own_pools = island_of_pool.iter().zip(&has_pool).filter(|(_, has)| **has);
        let linked: BTreeSet<usize> = own_pools.filter_map(|(island, _)| *island).collect();
        let merged = linked.first().copied().unwrap_or(islands.len());
        for (island, has) in island_of_pool.iter_mut().zip(has_pool) {
            if has || island.is_some_and(|it| linked.contains(&it)) {
                *island = Some(merged);
            }
        }
        for island in islands.iter_mut().filter(|island| linked.contains(island)) {
            *island = merged;
        }
        islands.push(merged);
    }
    islands
}
