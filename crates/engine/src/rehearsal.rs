//! A dry run: the same batches, plans and looks for moves, which end in the log and in metrics.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::model::{
    names::{PoolName, digest},
    price::Price,
    quantity::PODS,
};
use karpenter_capi_planner::{
    disrupt::{
        Horizon,
        candidates::Candidates,
        simulation::{DisruptionSimulation, SimulationResult, shortlist},
        statics::StaticPool,
    },
    plan::{Plan, PlannedClaim},
};

use super::{
    Engine,
    job::PlannerTask,
    metrics::{Meter, Metric},
    protocol::ReconcileKey,
};

const LOOK_INTERVAL: Duration = Duration::from_secs(30);

/// What would be done now for one purpose.
#[derive(Default)]
struct Intent {
    launches: Vec<(PoolName, Price)>,
    removals: Vec<(PoolName, Price)>,
    /// Digests of its log lines. Nothing comes of a decision, so it is made again and again.
    said: BTreeSet<u64>,
}

impl Intent {
    fn adopt(
        &mut self,
        launches: &[PlannedClaim],
        removals: Vec<(PoolName, Price)>,
        remarks: BTreeSet<String>,
    ) {
        let describe = |claim: &PlannedClaim| {
            let (offering, price, pods) =
                (&claim.offering, claim.price.per_hour(), claim.requests.amount(PODS));
            format!("{offering} in NodePool {} at {price:.3} per hour, for {pods} pods", claim.pool)
        };
        let mut all: Vec<_> = launches.iter().map(describe).collect();
        all.sort();
        let launching = all
            .chunk_by(PartialEq::eq)
            .map(|alike| format!("would launch {} × {}", alike.len(), alike[0]));
        let mut said = BTreeSet::new();
        for line in launching.chain(remarks) {
            said.insert(digest(line.as_bytes()));
            if !self.said.contains(&digest(line.as_bytes())) {
                tracing::info!(dry_run = true, "{line}");
            }
        }
        *self = Self {
            launches: launches.iter().map(|it| (it.pool.clone(), it.price)).collect(),
            removals,
            said,
        };
    }
}

#[derive(Default)]
pub struct Rehearsal {
    for_pods: Intent,
    for_replicas: Intent,
    for_moves: Intent,
    look_at: Duration,
    is_looking: bool,
}

impl Engine {
    pub(super) fn rehearse(&mut self) {
        for subject in self.agenda.take_due(self.now.uptime) {
            if let ReconcileKey::Secret(_) = subject {
                self.attend(&subject);
            }
        }
        self.close_batch();
        if self.index.pending.is_empty() && self.index.buffers.is_empty() {
            self.rehearsal.for_pods = Intent::default();
        }
        if self.rehearsal.look_at <= self.now.uptime && !self.rehearsal.is_looking {
            self.rehearsal.look_at = self.now.uptime + LOOK_INTERVAL;
            self.rehearse_replicas();
            self.rehearse_look();
        }
    }

    fn rehearse_replicas(&mut self) {
        let pools = self.index.our_pools().filter(|_| self.settings.policy.gates.static_capacity);
        let (mut launches, mut removals, mut remarks) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (name, roster) in pools
            .filter_map(|(name, pool)| Some((name, StaticPool::of(&self.index, pool, |_| false)?)))
        {
            match (roster.missing() > 0)
                .then(|| roster.new_nodes(self.bare_snapshot(), roster.missing()))
            {
                Some(Ok(nodes)) => launches.extend(nodes),
                Some(Err(why)) => {
                    _ = remarks.insert(format!("NodePool {name} cannot reach its replicas: {why}"))
                }
                None => {}
            }
            for claim in roster
                .surplus(self.now.wall)
                .iter()
                .filter_map(|claim| self.index.claims.get(claim))
            {
                removals.push((name.clone(), self.index.price(claim)));
                remarks.insert(format!(
                    "would remove NodeClaim {}, which is beyond spec.replicas",
                    claim.metadata.name
                ));
            }
        }
        self.rehearsal.for_replicas.adopt(&launches, removals, remarks);
    }

    /// Nobody writes the conditions that say that a wait is over, so waits are taken to pass.
    fn rehearse_look(&mut self) {
        let (policy, now, allowances) = (&self.settings.policy, self.now.wall, self.allowances());
        let mut census = Candidates::take(&self.index, policy.gates, Horizon::Eventually, now);
        shortlist(&mut census, &allowances, &self.index, now);
        if census.candidates.is_empty() || self.sees_all_protections().is_err() {
            return self.rehearsal.for_moves = Intent::default();
        }
        self.rehearsal.is_looking = true;
        self.start(PlannerTask::Survey(DisruptionSimulation::new(
            census,
            allowances,
            &self.index,
            policy,
            now,
        )));
    }

    pub(super) fn rehearsed_plan(&mut self, plan: &Plan) {
        self.batch.finish(plan.unplaced.len());
        let mut reasons = BTreeSet::new();
        let first_of_each = plan.unplaced.iter().filter(|(_, why)| reasons.insert(why.to_string()));
        let remarks = first_of_each
            .map(|(pod, why)| format!("no node can be launched for pod {pod}: {why}"))
            .collect();
        self.rehearsal.for_pods.adopt(&plan.claims, Vec::new(), remarks);
    }

    pub(super) fn rehearsed_look(&mut self, SimulationResult { moves, .. }: &SimulationResult) {
        self.rehearsal.is_looking = false;
        let launches: Vec<_> = moves.iter().flat_map(|it| it.plan.claims.clone()).collect();
        let removals = moves
            .iter()
            .flat_map(|it| &it.nodes)
            .map(|node| (node.pool_name(), node.price))
            .collect();
        let remarks = moves
            .iter()
            .map(|it| format!("would disrupt as {:?}: {}", it.reason, it.summary()))
            .collect();
        self.rehearsal.for_moves.adopt(&launches, removals, remarks);
    }

    pub(super) fn read_rehearsal(&self, meter: &mut Meter) {
        let Rehearsal { for_pods, for_replicas, for_moves, .. } = &self.rehearsal;
        for intent in [for_pods, for_replicas, for_moves] {
            for (action, nodes) in [("launch", &intent.launches), ("remove", &intent.removals)] {
                for (pool, price) in nodes {
                    meter.count(Metric::DryRunNodes, &[pool, action]);
                    meter.add(Metric::DryRunPrice, &[pool, action], price.per_hour());
                }
            }
        }
    }
}
