//! The gate's rules for the nodes of a MachineDeployment, which only the command `migrate` retires.

use karpenter_capi_core::{
    api::kind::{Kind, Source},
    capi::machine::Machine,
    model::{keys, names::NamespacedName},
    state::fact::NodeRow,
};
use karpenter_capi_planner::disrupt::protection;
use serde_json::json;

use super::{Denial, Facts, Permit, require, unprotected};
use crate::protocol::{Action, Call};

impl Facts<'_> {
    fn check_migrated_node(&self, node: &NodeRow) -> Result<(), Denial> {
        self.protections.clone().map_err(Denial::CannotObserve)?;
        require(node.is_being_migrated() && node.is_cordoned, Denial::NodeOpen)?;
        if let Some(why) = &self.findings.pods_not_back {
            return Err(Denial::PodsNotBack(why.clone()));
        }
        unprotected(protection::against_migration(self.index, node, self.now()).into_iter().next())
    }

    pub(super) fn check_migrated_pod(
        &self,
        node: &NodeRow,
        key: &NamespacedName,
    ) -> Result<Call, Denial> {
        self.check_migrated_node(node)?;
        require(self.findings.has_room, Denial::NoRoom)?;
        let mut pods = self.index.pods_on(&node.metadata.name);
        let (_, pod) = pods.find(|(own, _)| *own == key).ok_or(Denial::CauseLapsed)?;
        require(pod.is_placed() && !pod.belongs_to_node(), Denial::CauseLapsed)?;
        let needs_successor = pod.handover.is_some() || self.index.starts_before_evict(pod);
        require(!needs_successor, Denial::AwaitsSuccessors)?;
        let action = Action::Evict(pod.uid.clone(), Permit(()));
        Ok(Call { source: Kind::Pod.into(), key: key.clone(), action })
    }

    pub(super) fn check_migrated_machine(&self, machine: &Machine) -> Result<Call, Denial> {
        if let Some(name) = &machine.node {
            let node = self.index.nodes.get(name).ok_or(Denial::CauseLapsed)?;
            self.check_migrated_node(node)?;
            let mut pods = self.index.pods_on(name);
            let has_pods = pods.any(|(_, it)| it.is_drainable(self.now()) && !it.belongs_to_node());
            require(!has_pods, Denial::NotDrained)?;
        }
        let mark = json!({keys::DELETE_MACHINE: keys::MIGRATION_MARK});
        Ok(Call::annotate(Source::machines(), &machine.metadata, mark))
    }
}
