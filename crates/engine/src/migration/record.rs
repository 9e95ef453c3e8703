//! What a migration stores on a Node, and the patches that change it.

use karpenter_capi_core::{
    api::kind::Kind,
    model::{
        Text, keys,
        taint::{self, Taint},
    },
    state::fact::NodeRow,
};
use karpenter_capi_planner::disrupt::displaced::Baseline;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::protocol::Call;

/// The annotation `migration`, which is stored as JSON.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub machine_deployment: Text,
    /// Whether someone else had cordoned the node already.
    pub was_cordoned: bool,
    /// The workloads that have to come back. This is set once the node's drain has begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub displaced: Option<Vec<Baseline>>,
}

impl Record {
    pub fn of(node: &NodeRow) -> Option<Self> {
        serde_json::from_str(node.metadata.annotations.value(keys::MIGRATION)?).ok()
    }

    /// Stores the record, and cordons the node.
    pub(super) fn storing(&self, node: &NodeRow) -> Call {
        let mut taints = node.taints.clone();
        taint::merge(&mut taints, [&Taint::migrating()]);
        let patch = json!({
            "metadata": {"annotations": {keys::MIGRATION: json!(self).to_string()}},
            "spec": {"taints": taints, "unschedulable": true},
        });
        Call::patch(Kind::Node, &node.metadata, patch)
    }

    /// Leaves the node as it was before the migration.
    pub fn undoing(&self, node: &NodeRow) -> Call {
        let taints: Vec<_> = node
            .taints
            .iter()
            .filter(|taint| ![keys::DISRUPTED_TAINT, keys::MIGRATION].contains(&&*taint.key))
            .collect();
        let patch = json!({
            "metadata": {"annotations": {keys::MIGRATION: null}},
            "spec": {"taints": taints, "unschedulable": self.was_cordoned},
        });
        Call::patch(Kind::Node, &node.metadata, patch)
    }
}
