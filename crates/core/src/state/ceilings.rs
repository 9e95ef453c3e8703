//! Ceilings on the price per hour of a pool's nodes, or of all of ours.

use super::{fact::Claim, index::Index};
use crate::model::{keys, names::PoolName, price::Price};

#[derive(Clone, Debug, PartialEq)]
pub struct Ceiling {
    /// This is `None` for the Cluster's ceiling.
    pub pool: Option<PoolName>,
    pub limit: Price,
    /// As under `spec.limits`, a node that is being deleted no longer counts.
    pub spent: Price,
    /// The explanation for a pod that this ceiling keeps from getting a node.
    pub why: String,
}

impl Ceiling {
    pub fn applies_to(&self, pool: &str) -> bool {
        self.pool.as_deref().is_none_or(|own| own == pool)
    }
}

impl Index {
    pub fn ceilings(&self) -> Vec<Ceiling> {
        let key = keys::MAX_PRICE;
        let ceiling = |pool: Option<&PoolName>, limit: Price| {
            let whose = if pool.is_some() { "its" } else { "the Cluster's" };
            let why = format!(
                "another node would exceed {whose} ceiling of {limit} {} per hour ({key})",
                self.currency()
            );
            Ceiling { pool: pool.cloned(), limit, spent: Price(0), why }
        };
        let mut ceilings = Vec::new();
        for (name, pool) in self.our_pools() {
            let Some(written) = pool.metadata.annotations.value(key) else { continue };
            ceilings.push(match written.trim().parse() {
                Ok(limit) => ceiling(Some(name), limit),
                // A mistyped ceiling must not lift the limit.
                Err(problem) => Ceiling {
                    why: format!("its annotation {key} allows no node, as {problem}"),
                    ..ceiling(Some(name), Price(0))
                },
            });
        }
        let of_cluster = self.offers.classes.values().find_map(|class| class.caps.price);
        ceilings.extend(of_cluster.map(|limit| ceiling(None, limit)));
        if ceilings.is_empty() {
            return ceilings;
        }
        let is_staying = |claim: &Claim| !claim.metadata.is_deleting();
        for claim in self.our_claims().filter(|claim| is_staying(claim)) {
            let pool = claim.metadata.labels.value(keys::NODE_POOL).unwrap_or_default();
            let price = self.price(claim).unwrap_or_default();
            for ceiling in ceilings.iter_mut().filter(|it| it.applies_to(pool)) {
                ceiling.spent = ceiling.spent + price;
            }
        }
        ceilings
    }
}
