//! Applies a NodePool's own requirements to its NodeClass's offerings, one at a time.
//!
//! This explains a pool that can launch nothing for any pod, and gives the first steps of a funnel.

use std::collections::BTreeSet;

use karpenter_capi_core::{catalog::ProspectiveNode, model::brief_list, state::pools::PoolView};

use super::{OPT_IN_HINT, describe_left_out};
use crate::plan::problem::offers::{given_labels, is_decided_by_machine, is_opted_into};

pub struct RequirementSteps {
    /// How many offerings there are before any requirement.
    pub offerings: usize,
    /// Each requirement, with how many offerings it leaves.
    pub steps: Vec<(String, usize)>,
    /// Why the pool has no offers. This is meaningful only if the caller knows that it has none.
    pub why_empty: String,
}

pub fn apply_requirements(pool: &PoolView) -> RequirementSteps {
    let labels: Vec<_> =
        pool.instance_type_sets.iter().map(|offered| given_labels(pool, offered)).collect();
    let mut left = Vec::new();
    for (offered, given) in pool.instance_type_sets.iter().zip(&labels) {
        for instance_type in offered.instance_types.iter() {
            for offering in instance_type.offerings.iter() {
                left.push(ProspectiveNode { given, instance_type, offering });
            }
        }
    }
    let offerings = left.len();
    let mut steps = Vec::new();
    for (key, requirement) in pool.requirements.iter() {
        let is_open =
            pool.instance_type_sets.iter().all(|offered| !is_decided_by_machine(key, offered));
        let values: BTreeSet<_> = left.iter().filter_map(|node| node.label(key)).collect();
        left.retain(|node| match node.label(key) {
            // The planner chooses an open label's value, so any possible value will do.
            None if is_open => requirement.admits(None) || requirement.example().is_some(),
            value => requirement.admits(value),
        });
        steps.push((requirement.describe(key), left.len()));
        if left.is_empty() {
            let detail = if let Some(left_out) = describe_left_out(pool, key, requirement) {
                left_out
            } else if values.is_empty() {
                "none has that label".into()
            } else {
                format!("they have {}", brief_list(values))
            };
            let why_empty = format!(
                "it requires {}, which no size that meets its other requirements has; {detail}",
                requirement.describe(key)
            );
            return RequirementSteps { offerings, steps, why_empty };
        }
    }
    let why_empty = if left.iter().any(|node| is_opted_into(pool, node.instance_type)) {
        "it allows only reserved capacity, and the feature gate ReservedCapacity is off".into()
    } else {
        format!("it matches no ordinary size, and {OPT_IN_HINT}")
    };
    RequirementSteps { offerings, steps, why_empty }
}
