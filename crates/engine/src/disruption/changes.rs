//! Which changes to the cluster are worth a new search for moves.

use karpenter_capi_core::{
    api::{
        condition::{CONSOLIDATABLE, DISRUPTION_REASON, DRIFTED, INITIALIZED},
        kind::Source,
    },
    model::keys,
    state::{
        fact::{Claim, NodeRow, Row},
        gangs::GangName,
        index::Index,
        pod::PodRow,
    },
};
use karpenter_capi_planner::disrupt::candidates::stop_of;

use crate::view::Change;

/// Whether the change could make a node removable that was not.
pub fn may_make_a_node_removable(index: &Index, change: Change) -> bool {
    let Change { source, key, new } = change;
    let name = key.name();
    let Some(new) = new else {
        // A static pool waits for a Machine that has no claim, so a Machine's end counts too.
        return source.is_in_workload_cluster() || *source == Source::machines();
    };
    match new {
        Row::Pod(new) => index.pods.get(key).is_none_or(|old| has_pod_changed(old, new)),
        Row::Node(new) => index.nodes.get(name).is_none_or(|old| has_node_changed(old, new)),
        Row::Claim(new) => index.claims.get(name).is_none_or(|old| has_claim_changed(old, new)),
        Row::Pool(new) => index.pools.get(name).is_none_or(|old| {
            old.metadata.annotations != new.metadata.annotations || stop_of(old) != stop_of(new)
        }),
        Row::Controller(kind, new) => {
            index.controllers.get(&(*kind, key.clone())).is_some_and(|old| {
                old.retries != new.retries
                    || old.requests != new.requests
                    || old.waits_from != new.waits_from
            })
        }
        Row::Buffer(new) => index.buffers.get(key).is_none_or(|old| old.spec != new.spec),
        Row::Pdb(new) => index.pdbs.get(key) != Some(new),
        Row::Daemon(new) => index.daemons.get(key) != Some(new),
        Row::Request(new) => index
            .gangs
            .requests
            .get(key)
            .is_none_or(|old| old.status.has_ended() != new.status.has_ended()),
        Row::PodGroup(kind, new) => {
            index.gangs.size(&GangName { kind: *kind, key: key.clone() })
                != new.spec.min_member as usize
        }
        Row::ResourceSlice(new) => index.devices.slices.get(name) != Some(new),
        Row::DeviceClass(_) | Row::ResourceClaimTemplate(_) | Row::ResourceClaim(_) => true,
        Row::VolumeClaim(_) | Row::Volume(_) | Row::StorageClass(_) | Row::CsiNode(_) => true,
        _ => false,
    }
}

fn has_pod_changed(old: &PodRow, new: &PodRow) -> bool {
    old.node() != new.node()
        || old.deleted != new.deleted
        || old.do_not_disrupt != new.do_not_disrupt
        || old.safe_to_evict != new.safe_to_evict
        || old.control != new.control
        || old.shape != new.shape
        || old.identity != new.identity
}

fn has_node_changed(old: &NodeRow, new: &NodeRow) -> bool {
    old.is_ready != new.is_ready
        || old.is_cordoned != new.is_cordoned
        || old.taints != new.taints
        || old.allocatable != new.allocatable
        || old.metadata.labels != new.metadata.labels
        || old.metadata.annotations != new.metadata.annotations
}

fn has_claim_changed(old: &Claim, new: &Claim) -> bool {
    let has_condition_changed =
        |type_| old.status.conditions.is_true(type_) != new.status.conditions.is_true(type_);
    let has_annotation_changed =
        |key| old.metadata.annotations.get(key) != new.metadata.annotations.get(key);
    old.metadata.is_deleting() != new.metadata.is_deleting()
        || [INITIALIZED, CONSOLIDATABLE, DRIFTED, DISRUPTION_REASON]
            .into_iter()
            .any(has_condition_changed)
        || [keys::DO_NOT_DISRUPT, keys::SCALE_DOWN_DISABLED].into_iter().any(has_annotation_changed)
}
