//! Keeping a static pool at its `replicas`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::{
        condition::{DRIFTED, INITIALIZED},
        kind::Kind,
    },
    model::{
        keys,
        names::{ClaimName, PoolName},
    },
    state::fact::{Claim, Pool},
};
use karpenter_capi_planner::{
    disrupt::{candidates::expiry, statics::StaticPool},
    plan::draft,
};

use super::{
    Engine,
    protocol::{Event, ReconcileKey, Severity},
};

const RETRY: Duration = Duration::from_secs(30);
/// After `clusterctl move`, the watch may show the Cluster well before the Machines that came with it.
const AFTER_MOVE: Duration = Duration::from_secs(60);

impl Engine {
    /// The outdated claims that already have a replacement in the pool, each with whether that is initialized. It
    /// outlasts a move that is called off, or the old node would go as surplus, past budgets and protections.
    pub(super) fn stand_ins(&self, pool: &Pool) -> BTreeMap<ClaimName, bool> {
        let is_outdated = |claim: &&Arc<Claim>| {
            claim.status.conditions.is_true(DRIFTED)
                || expiry(claim).is_some_and(|end| end <= self.now.wall)
        };
        let own = self.index.our_claims().filter(|claim| {
            !claim.metadata.is_deleting()
                && claim.metadata.labels.get(keys::NODE_POOL) == Some(&pool.metadata.name)
        });
        own.flat_map(|new| {
            let outdated = self.replaced_by(new).filter(is_outdated);
            outdated.map(|old| {
                ((&old.metadata.name).into(), new.status.conditions.is_true(INITIALIZED))
            })
        })
        .collect()
    }

    /// Those of the claims that it was launched to replace that are still there.
    pub(super) fn replaced_by<'a>(
        &'a self,
        new: &'a Claim,
    ) -> impl Iterator<Item = &'a Arc<Claim>> {
        let names = new.metadata.annotations.value(keys::REPLACES).unwrap_or_default();
        names.split(", ").filter_map(|name| self.index.claims.get(name))
    }

    /// `None` unless the pool is static and may be scaled now.
    fn roster<'a>(&'a self, pool: &'a Pool) -> Option<StaticPool<'a>> {
        if pool.spec.replicas.is_none()
            || !self.settings.policy.gates.static_capacity
            || self.active_cluster().is_err()
        {
            return None;
        }
        let is_in_doubt = |claim: &Arc<Claim>| {
            claim.metadata.labels.get(keys::NODE_POOL) == Some(&pool.metadata.name)
                && claim.metadata.is_deleting()
                && self.index.machine_of(claim).is_some()
                && !self.is_meant_to_go(claim)
        };
        // If the claim was deleted by mistake, its node stays.
        if self.index.our_claims().any(is_in_doubt) {
            return None;
        }
        let stand_ins = self.stand_ins(pool);
        StaticPool::of(&self.index, pool, |claim| {
            let name = claim.metadata.name.as_str();
            let is_overdue = self.claims.get(name).is_some_and(|memo| memo.is_overdue);
            self.is_replaced(claim)
                || stand_ins.contains_key(name)
                || is_overdue && !claim.status.conditions.is_true(INITIALIZED)
        })
    }

    /// It is judged afresh in every pass, so a node is surplus only for as long as the facts say so.
    pub(super) fn is_surplus(&mut self, claim: &Claim) -> bool {
        let Some(pool) = self.index.pool_of(claim).filter(|pool| pool.spec.replicas.is_some())
        else {
            return false;
        };
        let name = PoolName::from(&pool.metadata.name);
        if !self.tallies.surplus.contains_key(&name) {
            let surplus =
                self.roster(pool).map(|roster| roster.surplus(self.now.wall)).unwrap_or_default();
            self.tallies.surplus.insert(name.clone(), surplus.into_iter().collect());
        }
        self.tallies
            .surplus
            .get(&name)
            .is_some_and(|surplus| surplus.contains(claim.metadata.name.as_str()))
    }

    pub(super) fn scale_static_pool(&mut self, name: &PoolName, pool: &Pool) {
        let Some(roster) = self.roster(pool) else { return };
        let (missing, surplus) = (roster.missing(), roster.surplus(self.now.wall));
        if let Some(due) = self
            .moved_at
            .map(|at| at + AFTER_MOVE)
            .filter(|due| missing > 0 && self.now.uptime < *due)
        {
            return self.agenda.wake(&ReconcileKey::Pool(name.clone()), due);
        }
        let new_nodes = if missing > 0 {
            roster.new_nodes(self.bare_snapshot(), missing)
        } else {
            Ok(Vec::new())
        };
        if !surplus.is_empty() || roster.unclaimed_nodes() > 0 {
            // Which nodes cost least to lose changes with their pods, and a Node without a claim wakes no pool.
            self.wake_in(&ReconcileKey::Pool(name.clone()), RETRY);
        }
        for claim in surplus {
            self.agenda.mark(ReconcileKey::Claim(claim));
        }
        for planned in new_nodes.iter().flatten() {
            let claim = draft::spare(pool, &self.name_claim(name), planned);
            self.enter_draft(claim);
        }
        if let Err(why) = new_nodes {
            let message = format!(
                "spec.replicas asks for {missing} more, but no node can be launched: {why}"
            );
            self.tell(Event::on(
                Kind::NodePool,
                &pool.metadata,
                Severity::Warning,
                "FailedScaling",
                message,
            ));
            self.wake_in(&ReconcileKey::Pool(name.clone()), RETRY);
        }
    }
}
