//! The promises that hold when the engine takes a node of its own accord.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use karpenter_capi_core::{
    capi::inventory::{items, text},
    model::keys,
};
use serde_json::Value;

use super::{
    World,
    apps::Owner,
    audit::{node_of, require},
    pods::SIZED_ON_ADMISSION,
    scheduler::{Access, Host, PendingPod},
    script::HOUR,
    store::is_deleting,
};

const SEARCH_EFFORT: u32 = 20_000;

/// False only if it is proven that the pods do not fit.
fn may_fit(pods: &[PendingPod], hosts: &mut [Host], effort: &mut u32) -> bool {
    let Some((pod, rest)) = pods.split_first() else { return true };
    *effort += 1;
    *effort > SEARCH_EFFORT
        || (0..hosts.len()).any(|at| {
            hosts[at].has_room(pod) && {
                let before = hosts[at].clone();
                hosts[at].take(pod.id, pod.demand);
                let fits = may_fit(rest, hosts, effort);
                hosts[at] = before;
                fits
            }
        })
}

/// Schedules here are all of the form `0 HOUR * * *`, for three hours.
pub fn is_active(budget: &Value, at: Duration) -> bool {
    let from = text(&budget["schedule"])
        .and_then(|schedule| schedule.split(' ').nth(1)?.parse::<u64>().ok());
    from.is_none_or(|from| (from..from + 3).contains(&(at.as_secs() / HOUR.as_secs() % 24)))
}

impl World {
    pub(super) fn consolidates(&self, pool: &str) -> bool {
        self.store.find("NodePool", "", pool).is_some_and(|pool| {
            pool["spec"]["replicas"].is_null()
                && pool["spec"]["disruption"]["consolidateAfter"] != "Never"
        })
    }

    /// Whether a static pool has, or has just had, more nodes than it should.
    pub(super) fn may_be_surplus(&self, pool: &str) -> bool {
        let replicas = self
            .store
            .find("NodePool", "", pool)
            .and_then(|pool| pool["spec"]["replicas"].as_u64());
        let is_its = |claim: &&Rc<Value>| claim["metadata"]["labels"][keys::NODE_POOL] == pool;
        let claims = self.store.all("NodeClaim").filter(is_its);
        let is_standing = |claim: &&Rc<Value>| {
            let node = node_of(claim);
            !is_deleting(claim)
                || self.may_be_unseen(self.witness.ordered.get(node))
                || self.may_be_unseen(self.witness.touched.get(node))
                // The garbage collector deletes restored claims by mistake, and their nodes still count.
                || self.may_be_unseen(self.witness.claims_lost_at.as_ref())
        };
        replicas.is_some_and(|replicas| {
            claims.filter(is_standing).count() as u64 > replicas
                || self.may_be_unseen(self.witness.touched.get(pool))
        })
    }

    pub(super) fn audit_voluntary(&self, node: &str, pool: &str) -> Result<(), String> {
        let is_surplus = self.may_be_surplus(pool);
        let is_static = self
            .store
            .find("NodePool", "", pool)
            .is_some_and(|it| !it["spec"]["replicas"].is_null());
        let is_renewed =
            self.is_retired(pool) || self.is_outdated(node) && (is_surplus || !is_static);
        let mut reasons = Vec::from_iter(is_renewed.then_some("Drifted"));
        if self.consolidates(pool) {
            reasons.push("Underutilized");
            reasons.extend(self.workloads.on(node).next().is_none().then_some("Empty"));
        }
        // What was launched for a gang and never used goes back, even if its pool keeps empty nodes.
        let is_unused_by_gang = self.claim_on(node).is_some_and(|claim| {
            claim["metadata"]["annotations"][keys::GANG].is_string()
                && claim["status"]["lastPodEventTime"].is_null()
        });
        if is_unused_by_gang && self.workloads.on(node).next().is_none() {
            reasons.push("Empty");
        }
        // A pool that was lost a moment ago may still have been seen.
        let is_pool_unseen = self.may_be_unseen(self.witness.claims_lost_at.as_ref());
        require(
            is_surplus
                || is_pool_unseen
                || !reasons.is_empty()
                || self.is_outdated(node) && self.may_be_unseen(self.witness.refused_at.as_ref()),
            || "nothing was wrong with it".into(),
        )?;
        // A static pool is scaled down without regard to budgets. A replacement whose claim was lost counts as a surplus.
        let is_scaled_down = is_surplus
            && (self.witness.has_scaled_down
                || self.witness.claims_lost_at.is_some()
                || self.two_leaders_until > Duration::ZERO);
        if !is_scaled_down && !is_pool_unseen {
            self.audit_budget(node, pool, &reasons)?;
        }
        self.audit_protections(node, is_renewed || is_surplus)?;
        self.audit_room(node)
    }

    /// No more nodes of a pool are out than its budgets allow. A node is out until the pods that it had are back.
    fn audit_budget(&self, node: &str, pool: &str, reasons: &[&str]) -> Result<(), String> {
        let (witness, Some(object)) = (&self.witness, self.store.find("NodePool", "", pool)) else {
            return Ok(());
        };
        if self.cloud.vms.get(node).is_some_and(|vm| !vm.vm_state.answers())
            || self.may_be_unseen(witness.touched.get(node))
            || !self.has_served(node)
        {
            return Ok(());
        }
        let own = || self.cloud.vms.iter().filter(|(_, vm)| vm.pool == pool);
        let mut out = BTreeSet::from([node]);
        for (name, vm) in own().filter(|(name, _)| self.has_served(name)) {
            let removal = witness.removals.get(name).filter(|removal| removal.undone_at.is_none());
            let is_draining = removal.is_some_and(|removal| {
                self.workloads.on(name).next().is_some()
                    || self.clock < removal.at + Duration::from_secs(4)
            });
            let is_unseen = self.may_be_unseen(witness.touched.get(name))
                || self.may_be_unseen(witness.ordered.get(name));
            if !is_unseen
                && (is_draining && vm.vm_state.answers()
                    || removal.is_none() && !vm.vm_state.answers())
            {
                out.insert(name);
            }
        }
        out.extend(
            witness
                .evicted_pods
                .iter()
                .filter(|evicted_pod| evicted_pod.pool == pool)
                .map(|evicted_pod| evicted_pod.node.as_str()),
        );
        let just_ended =
            witness.ended.iter().filter(|(own, at)| own == pool && self.may_be_unseen(Some(at)));
        let nodes = own()
            .filter(|(name, vm)| self.has_served(name) || vm.unregistered_at.is_some())
            .count()
            + just_ended.count();
        let allows = |budget: &Value| {
            let figure = text(&budget["nodes"]).unwrap_or_default();
            let number: usize = figure.trim_end_matches('%').parse().unwrap_or_default();
            if figure.ends_with('%') { (nodes * number).div_ceil(100) } else { number }
        };
        let allowed_for = |reason: &&str| {
            let budgets = items(&object["spec"]["disruption"]["budgets"]).iter().filter(|budget| {
                let only = items(&budget["reasons"]);
                (only.is_empty() || only.iter().any(|it| it == reason))
                    && is_active(budget, self.clock)
                    && is_active(budget, self.clock.saturating_sub(self.propagation_delay))
            });
            budgets.map(allows).min().unwrap_or(nodes)
        };
        let allowed = reasons.iter().map(allowed_for).max().unwrap_or(nodes);
        // What two leaders have taken together stays out after one of them has ended, and stops the other.
        require(out.len() <= allowed << u8::from(self.has_two_leaders()), || {
            format!(
                "that makes {out:?} of {nodes} nodes whose pods are not back, and a budget allows {allowed}"
            )
        })
    }

    fn audit_protections(&self, node: &str, may_have_deadline: bool) -> Result<(), String> {
        let annotations = self
            .store
            .find("Node", "", node)
            .map(|it| it["metadata"]["annotations"].clone())
            .unwrap_or_default();
        let is_protected = [keys::DO_NOT_DISRUPT, keys::SCALE_DOWN_DISABLED]
            .iter()
            .any(|key| annotations[key] == "true");
        require(!is_protected || self.may_be_unseen(self.witness.touched.get(node)), || {
            "its Node has a protection".into()
        })?;
        if may_have_deadline
            && self
                .claim_on(node)
                .is_some_and(|it| it["spec"]["terminationGracePeriod"].is_string())
        {
            return Ok(());
        }
        for (name, pod) in self.workloads.on(node) {
            let together =
                self.workloads.on(node).filter(|(_, other)| other.app == pod.app).count();
            let is_protected = self.is_protected(pod, together)
                || self.workloads.app_of(pod).max_unavailable == Some(0);
            require(
                !is_protected
                    || self.is_newly_protected(pod)
                    || self.may_be_unseen(Some(&pod.bound_at)),
                || format!("pod {name} has a protection"),
            )?;
        }
        Ok(())
    }

    /// Each successor that some pool can take must fit on a node that is open now.
    fn audit_room(&self, node: &str) -> Result<(), String> {
        // Room is shared, so whatever has just changed unseen may have taken it.
        let has_changed = self.witness.touched.values().any(|at| self.may_be_unseen(Some(at)))
            || self.witness.ordered.values().any(|at| self.may_be_unseen(Some(at)))
            || self
                .workloads
                .all
                .iter()
                .any(|workload| self.may_be_unseen(workload.edited_at.as_ref()));
        if has_changed || self.has_two_leaders() || self.clock < self.pods_are_late_until {
            return Ok(());
        }
        let mut pods = Vec::new();
        for (name, pod) in self.workloads.on(node) {
            let app = self.workloads.app_of(pod);
            if app.owner != Owner::Nobody && self.has_pool_for(app) {
                pods.push(self.guest(
                    name,
                    pod,
                    if app.has_annotation(SIZED_ON_ADMISSION) { pod.demand } else { app.demand },
                ));
            }
        }
        pods.sort_by_key(|pod| (std::cmp::Reverse(pod.demand), pod.id));
        let mut hosts = self.hosts();
        hosts.retain(|host| host.name != node && host.access == Access::Open);
        require(may_fit(&pods, &mut hosts.clone(), &mut 0), || {
            let pods: Vec<_> = pods.iter().map(|pod| (&pod.app.name, pod.demand)).collect();
            format!("its pods have nowhere to go: {pods:?} on {hosts:?}")
        })
    }
}
