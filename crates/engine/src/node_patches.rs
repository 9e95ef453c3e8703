//! The patches that close a Node to pods, and open it again. Each is `None` if nothing would change.

use karpenter_capi_core::{
    api::kind::Kind,
    model::{
        keys,
        taint::{self, Taint},
    },
    state::fact::NodeRow,
};
use serde_json::{Value, json};

use crate::protocol::Call;

/// The value that we give the label which keeps load balancers off a draining Node.
const DRAINING: &str = "karpenter";

fn with_taint(node: &NodeRow, added: &Taint) -> Vec<Taint> {
    let mut taints = node.taints.clone();
    taint::merge(&mut taints, [added]);
    taints
}

pub fn tainting(node: &NodeRow, added: &Taint) -> Option<Call> {
    let taints = with_taint(node, added);
    if taints == node.taints {
        return None;
    }
    Some(Call::patch(Kind::Node, &node.metadata, json!({"spec": {"taints": taints}})))
}

pub fn untainting(node: &NodeRow, key: &str) -> Option<Call> {
    if !node.has_taint(key) {
        return None;
    }
    let taints: Vec<_> = node.taints.iter().filter(|taint| taint.key != key).collect();
    Some(Call::patch(Kind::Node, &node.metadata, json!({"spec": {"taints": taints}})))
}

/// Prepares a node for its drain: takes it out of load balancers, taints it and cordons it. Our
/// taint alone would let a pod that tolerates it land here after the drain.
pub fn cordoning(node: &NodeRow) -> Option<Call> {
    let taints = with_taint(node, &Taint::disrupted());
    let is_excluded = node.metadata.labels.contains(keys::EXCLUDE_FROM_LOAD_BALANCERS);
    if taints == node.taints && is_excluded && node.is_cordoned {
        return None;
    }
    let patch = json!({
        "metadata": {"labels": {keys::EXCLUDE_FROM_LOAD_BALANCERS: DRAINING}},
        "spec": {"taints": taints, "unschedulable": true},
    });
    Some(Call::patch(Kind::Node, &node.metadata, patch))
}

/// Undoes what [`tainting`] and [`cordoning`] have done.
pub fn reopening(node: &NodeRow) -> Option<Value> {
    let taints: Vec<_> = node.taints.iter().filter(|it| it.key != keys::DISRUPTED_TAINT).collect();
    let mut patch = json!({"spec": {"taints": taints}});
    if node.metadata.labels.value(keys::EXCLUDE_FROM_LOAD_BALANCERS) == Some(DRAINING) {
        patch["metadata"]["labels"] = json!({keys::EXCLUDE_FROM_LOAD_BALANCERS: null});
        patch["spec"]["unschedulable"] = Value::Null;
        return Some(patch);
    }
    node.has_taint(keys::DISRUPTED_TAINT).then_some(patch)
}

/// Leaves a Node working without us. A Node that is deleted keeps our finalizer, or its pods would
/// go with it undrained.
pub fn freeing(node: &NodeRow) -> Option<Call> {
    let mut free = node.clone();
    free.metadata.owner_references.retain(|it| !keys::NODE_OWNERS.contains(&it.kind.as_str()));
    let mut reopened = None;
    if !node.metadata.is_deleting() {
        free.metadata.finalizers.retain(|finalizer| finalizer != keys::TERMINATION_FINALIZER);
        free.taints.retain(|taint| ![keys::HOLD_TAINT, keys::SURPLUS_TAINT].contains(&&*taint.key));
        reopened = reopening(&free);
    }
    if free == *node && reopened.is_none() {
        return None;
    }
    let mut patch = reopened.unwrap_or_else(|| json!({"spec": {"taints": free.taints}}));
    patch["metadata"]["finalizers"] = json!(free.metadata.finalizers);
    patch["metadata"]["ownerReferences"] = json!(free.metadata.owner_references);
    Some(Call::patch(Kind::Node, &node.metadata, patch))
}
