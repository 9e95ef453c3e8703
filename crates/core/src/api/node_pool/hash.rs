//! The parts of a NodePool's template that a node keeps for life. A change to one is drift.

use std::collections::BTreeSet;

use jiff::SignedDuration;
use serde_json::json;

use super::{ClaimTemplate, NodePoolSpec};
use crate::model::{duration::Period, names::digest, taint::Taint, traits::Traits};

impl NodePoolSpec {
    /// A hash of what a node keeps for life. The order of lists and the spelling of durations do
    /// not count.
    pub fn template_hash(&self) -> String {
        let ClaimTemplate { metadata, spec } = &self.template;
        let seconds = |period: &Period| period.length().map(|length| length.as_secs());
        let canonical = json!([
            metadata.labels,
            metadata.annotations,
            sorted_taints(&spec.taints),
            sorted_taints(&spec.startup_taints),
            [&*spec.node_class_ref.group, &spec.node_class_ref.kind, &spec.node_class_ref.name],
            [seconds(&spec.expire_after), spec.termination_grace_period.as_ref().and_then(seconds)],
        ]);
        digest(canonical.to_string().as_bytes()).to_string()
    }

    /// What [`Self::template_hash`] covers, field by field.
    pub fn traits(&self) -> Traits {
        let ClaimTemplate { metadata, spec } = &self.template;
        let grace_period = spec.termination_grace_period.as_ref();
        let spec = json!({
            "taints": sorted_taints(&spec.taints).join(","),
            "startupTaints": sorted_taints(&spec.startup_taints).join(","),
            "nodeClassRef": {"name": spec.node_class_ref.name},
            "expireAfter": canonical_spelling(&spec.expire_after),
            "terminationGracePeriod": grace_period.map(canonical_spelling),
        });
        let mut traits = Traits::default();
        traits.show("metadata", &json!(metadata));
        traits.show("spec", &spec);
        traits
    }
}

fn sorted_taints(taints: &[Taint]) -> Vec<String> {
    let distinct: BTreeSet<_> = taints.iter().map(ToString::to_string).collect();
    distinct.into_iter().collect()
}

/// Spells equal durations alike: both `90m` and `1h30m0s` become `1h30m`.
fn canonical_spelling(period: &Period) -> String {
    match period.length().map(SignedDuration::try_from) {
        Some(Ok(length)) => format!("{length:#}").replace(' ', ""),
        _ => period.to_string(),
    }
}
