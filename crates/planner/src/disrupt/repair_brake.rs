//! The brake on repair. When many nodes fail at once, the cause is likely a network partition or the
//! control plane, and replacing the nodes would only lose their pods.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    api::condition::INSTANCE_TERMINATING,
    model::{Text, keys},
    state::{
        fact::{Claim, NodeRow},
        index::Index,
    },
};

use super::health::{is_spot, is_unhealthy};

const MAX_UNHEALTHY_PERCENT: usize = 20;

#[derive(Clone, Copy, Debug, Default)]
struct Count {
    unhealthy: usize,
    all: usize,
}

impl Count {
    fn add(&mut self, is_unhealthy: bool) {
        self.all += 1;
        self.unhealthy += usize::from(is_unhealthy);
    }

    fn check(self, scope: BrakeScope) -> Option<TooManyUnhealthy> {
        let Self { unhealthy, all } = self;
        let is_too_many = unhealthy > (all * MAX_UNHEALTHY_PERCENT).div_ceil(100);
        is_too_many.then_some(TooManyUnhealthy { unhealthy, all, scope })
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
enum BrakeScope {
    #[error("the cluster")]
    Cluster,
    #[error("the cluster that are not spot")]
    NotSpot,
    #[error("NodePool {0}")]
    Pool(Text),
}

/// Why the brake holds.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "{unhealthy} of the {all} nodes of {scope} are unhealthy, more than {MAX_UNHEALTHY_PERCENT}%"
)]
pub struct TooManyUnhealthy {
    unhealthy: usize,
    all: usize,
    scope: BrakeScope,
}

/// How many nodes are unhealthy.
#[derive(Debug, Default)]
pub struct Brake {
    cluster: Count,
    not_spot: Count,
    pools: BTreeMap<Text, Count>,
}

impl Brake {
    pub fn of(index: &Index) -> Self {
        let mut brake = Self::default();
        for node in index.nodes.values() {
            if is_starting(node) || is_stale_twin(index, node) {
                continue;
            }
            match index.claim_of(node) {
                Some(claim) if !index.is_inherited(claim) => brake.add(index, claim, Some(node)),
                _ => {
                    brake.cluster.add(!node.is_ready);
                    brake.not_spot.add(!node.is_ready);
                }
            }
        }
        for claim in index.our_claims() {
            let has_lost_node =
                claim.status.node_name.is_some() && index.nodes_of(claim).is_empty();
            if has_lost_node && !claim.metadata.is_deleting() {
                brake.add(index, claim, None);
            }
        }
        brake
    }

    fn add(&mut self, index: &Index, claim: &Claim, node: Option<&NodeRow>) {
        if claim.status.conditions.is_true(INSTANCE_TERMINATING) {
            return;
        }
        let is_unhealthy = is_unhealthy(index, claim, node);
        self.cluster.add(is_unhealthy);
        if !is_spot(claim) {
            self.not_spot.add(is_unhealthy);
        }
        if let Some(pool) = claim.metadata.labels.get(keys::NODE_POOL) {
            self.pools.entry(pool.clone()).or_default().add(is_unhealthy);
        }
    }

    pub fn for_cluster(&self) -> Option<TooManyUnhealthy> {
        self.cluster.check(BrakeScope::Cluster)
    }

    /// A cloud may take back all spot VMs at once, so only the other nodes tell of a wider fault.
    pub(super) fn for_nodes_that_are_not_spot(&self) -> Option<TooManyUnhealthy> {
        self.not_spot.check(BrakeScope::NotSpot)
    }

    pub(super) fn for_pool_of(&self, claim: &Claim) -> Option<TooManyUnhealthy> {
        let pool = claim.metadata.labels.get(keys::NODE_POOL)?;
        self.pools.get(pool)?.check(BrakeScope::Pool(pool.clone()))
    }
}

fn is_starting(node: &NodeRow) -> bool {
    let labels = &node.metadata.labels;
    labels.contains(keys::NODE_CLAIM) && !labels.contains(keys::INITIALIZED)
}

/// Whether another Node with the same providerID is the live one.
fn is_stale_twin(index: &Index, node: &NodeRow) -> bool {
    let Some(id) = &node.provider_id else { return false };
    index.nodes_with(id).first().is_some_and(|live| live.metadata.name != node.metadata.name)
}
