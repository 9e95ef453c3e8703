//! What a pool's own requirements leave of its NodeClass's offerings.

use std::collections::BTreeSet;

use karpenter_capi_core::{catalog::ProspectiveNode, model::brief_list, state::pools::PoolView};

use super::{OPT_IN, names_size};
use crate::plan::problem::offers::{given_labels, is_decided_by_machine, is_opted_into};

pub struct Narrowing {
    pub offerings: usize,
    /// Each requirement, and how many offerings it leaves.
    pub steps: Vec<(String, usize)>,
    /// Why the pool offers nothing to any pod, if that is so.
    pub why_empty: String,
}

pub fn narrow(pool: &PoolView) -> Narrowing {
    let givens: Vec<_> = pool.menus.iter().map(|menu| (menu, given_labels(pool, menu))).collect();
    let mut left: Vec<_> = (givens.iter())
        .flat_map(|(menu, given)| {
            menu.instance_types.iter().map(move |instance_type| (*menu, given, instance_type))
        })
        .flat_map(|(menu, given, instance_type)| {
            instance_type
                .offerings
                .iter()
                .map(move |offering| (menu, ProspectiveNode { given, instance_type, offering }))
        })
        .collect();
    let (offerings, mut steps) = (left.len(), Vec::new());
    for (key, requirement) in pool.requirements.iter() {
        let is_open = pool.menus.iter().all(|menu| !is_decided_by_machine(key, menu));
        let admits = |node: &ProspectiveNode| match node.label(key) {
            None if is_open => requirement.admits(None) || requirement.example().is_some(),
            value => requirement.admits(value),
        };
        let values: BTreeSet<_> = left.iter().filter_map(|(_, node)| node.label(key)).collect();
        left.retain(|(_, node)| admits(node));
        steps.push((requirement.describe(key), left.len()));
        if left.is_empty() {
            let mut left_out = pool.menus.iter().flat_map(|menu| &menu.left_out);
            let offered = if let Some((size, why)) =
                left_out.find(|(size, _)| names_size(key, requirement, size))
            {
                format!("{size} is left out: {why}")
            } else if values.is_empty() {
                "none has that label".into()
            } else {
                format!("they have {}", brief_list(values))
            };
            let why_empty = format!(
                "it requires {}, which no size that meets its other requirements has; {offered}",
                requirement.describe(key)
            );
            return Narrowing { offerings, steps, why_empty };
        }
    }
    let why_empty = match left.iter().any(|(_, node)| is_opted_into(pool, node.instance_type)) {
        true => {
            "it allows only reserved capacity, and the feature gate ReservedCapacity is off".into()
        }
        false => format!("it matches no ordinary size, and {OPT_IN}"),
    };
    Narrowing { offerings, steps, why_empty }
}
