//! NodeClaims that the Go provider left behind. A MachineSet owns their Machines, so we only ever let go of them.

use karpenter_capi_core::{api::kind::Kind, model::keys, state::fact::Claim};
use serde_json::json;

use super::{
    Engine, Step, make,
    protocol::{Call, Event, Severity},
};

impl Engine {
    pub(super) fn attend_inherited(&mut self, claim: &Claim) -> Step {
        let (metadata, nodes) = (&claim.metadata, self.index.nodes_of(claim));
        // Until the Machines have been read, a claim of ours that lost its annotation would look the same.
        self.active_cluster()?;
        for node in
            nodes.iter().filter(|node| metadata.is_deleting() || node.metadata.is_deleting())
        {
            // With its owner gone, the garbage collector would delete a working Node.
            let (mut owners, mut finalizers) =
                (node.metadata.owner_references.clone(), node.metadata.finalizers.clone());
            owners.retain(|owner| owner.uid != metadata.uid);
            finalizers.retain(|finalizer| finalizer != keys::TERMINATION_FINALIZER);
            let is_held = owners.len() + finalizers.len()
                < node.metadata.owner_references.len() + node.metadata.finalizers.len();
            let patch = json!({"metadata": {"ownerReferences": owners, "finalizers": finalizers}});
            make(is_held.then(|| Call::patch(Kind::Node, &node.metadata, patch)))?;
        }
        if metadata.is_deleting() {
            let is_held = metadata.has_finalizer(keys::TERMINATION_FINALIZER);
            return make(is_held.then(|| {
                Call::remove_finalizer(Kind::NodeClaim, metadata, keys::TERMINATION_FINALIZER)
            }));
        }
        if metadata.labels.contains(keys::INHERITED) {
            return Ok(());
        }
        let message = "Its Machine belongs to a MachineSet, so its node is left alone. Deleting this NodeClaim keeps \
                       the node; scale the MachineDeployment down to retire it";
        self.tell(Event::on(Kind::NodeClaim, metadata, Severity::Normal, "Inherited", message));
        Err(Call::patch(
            Kind::NodeClaim,
            metadata,
            json!({"metadata": {"labels": {keys::INHERITED: "true"}}}),
        )
        .into())
    }
}
