//! A dry run makes the same plans and searches for moves. They end in the log and in metrics.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::model::{
    names::{PoolName, digest},
    price::Price,
    quantity::PODS,
};
use karpenter_capi_planner::{
    disrupt::{Horizon, Move, statics::StaticPool},
    plan::{Plan, PlannedClaim},
};

use crate::{
    metrics::{Meter, Metric},
    outbox::Outbox,
    task::PlannerTask,
    view::View,
};

const SEARCH_INTERVAL: Duration = Duration::from_secs(30);

/// What would be done now for one purpose.
#[derive(Default)]
struct Intent {
    launches: Vec<(PoolName, Price)>,
    removals: Vec<(PoolName, Price)>,
    /// Digests of the lines that were logged. Nothing comes of a decision, so it is made again and
    /// again.
    logged: BTreeSet<u64>,
}

fn describe(claim: &PlannedClaim) -> String {
    format!(
        "{} in NodePool {} at {:.3} per hour, for {} pods",
        claim.offering,
        claim.pool,
        claim.price.per_hour(),
        claim.requests.amount(PODS)
    )
}

impl Intent {
    /// Logs whatever the last decision did not say already.
    fn replace(
        &mut self,
        launches: &[PlannedClaim],
        removals: Vec<(PoolName, Price)>,
        remarks: BTreeSet<String>,
    ) {
        let mut described: Vec<_> = launches.iter().map(describe).collect();
        described.sort();
        let launching = described
            .chunk_by(PartialEq::eq)
            .map(|alike| format!("would launch {} × {}", alike.len(), alike[0]));
        let mut logged = BTreeSet::new();
        for line in launching.chain(remarks) {
            let line_digest = digest(line.as_bytes());
            if !self.logged.contains(&line_digest) {
                tracing::info!(dry_run = true, "{line}");
            }
            logged.insert(line_digest);
        }
        let launches = launches.iter().map(|claim| (claim.pool.clone(), claim.price)).collect();
        *self = Self { launches, removals, logged };
    }
}

#[derive(Default)]
pub struct DryRun {
    for_pods: Intent,
    for_replicas: Intent,
    for_moves: Intent,
    next_search: Duration,
    is_searching: bool,
}

impl DryRun {
    pub fn run(&mut self, view: &View, out: &mut Outbox) {
        if !view.index.has_demand() && view.index.buffers.is_empty() {
            self.for_pods = Intent::default();
        }
        if self.next_search <= view.now.uptime && !self.is_searching {
            self.next_search = view.now.uptime + SEARCH_INTERVAL;
            if view.settings.policy.gates.static_capacity {
                self.scale_static_pools(view);
            }
            self.search_for_moves(view, out);
        }
    }

    fn scale_static_pools(&mut self, view: &View) {
        let index = &view.index;
        let mut launches = Vec::new();
        let mut removals = Vec::new();
        let mut remarks = BTreeSet::new();
        for (name, pool) in index.our_pools() {
            let Some(pool) = StaticPool::of(index, pool, |_| false) else { continue };
            if pool.missing() > 0 {
                match pool.new_nodes(view.bare_snapshot(), pool.missing()) {
                    Ok(nodes) => launches.extend(nodes),
                    Err(why) => {
                        remarks.insert(format!("NodePool {name} cannot reach its replicas: {why}"));
                    }
                }
            }
            for surplus in pool.surplus(view.now.wall) {
                let Some(claim) = index.claims.get(&surplus) else { continue };
                // The node is counted even if its price is unknown.
                removals.push((name.clone(), index.price(claim).unwrap_or_default()));
                remarks.insert(format!(
                    "would remove NodeClaim {surplus}, which is beyond spec.replicas"
                ));
            }
        }
        self.for_replicas.replace(&launches, removals, remarks);
    }

    /// Nobody writes the conditions that end a waiting period, so those are taken to have passed.
    /// Budgets' schedules still count.
    fn search_for_moves(&mut self, view: &View, out: &mut Outbox) {
        let budgets = view.pipeline(Horizon::Now).stored_budgets();
        match view.pipeline(Horizon::Eventually).shortlist(&budgets, |_| {}).simulation {
            Some(simulation) if view.sees_all_protections().is_ok() => {
                self.is_searching = true;
                out.start(view, PlannerTask::FindMoves(simulation));
            }
            _ => self.for_moves = Intent::default(),
        }
    }

    pub fn on_plan(&mut self, plan: &Plan) {
        let mut reasons = BTreeSet::new();
        let mut remarks = BTreeSet::new();
        for (pod, why) in &plan.unplaced {
            if reasons.insert(why.to_string()) {
                remarks.insert(format!("no node can be launched for pod {pod}: {why}"));
            }
        }
        self.for_pods.replace(&plan.claims, Vec::new(), remarks);
    }

    pub fn on_moves(&mut self, moves: &[Move], currency: &str) {
        self.is_searching = false;
        let launches: Vec<_> = moves.iter().flat_map(|it| it.plan.claims.clone()).collect();
        let nodes = moves.iter().flat_map(|it| &it.nodes);
        let removals = nodes.map(|node| (node.pool_name(), node.price)).collect();
        let remarks = moves
            .iter()
            .map(|it| format!("would disrupt as {}: {}", it.reason, it.summary(currency)));
        self.for_moves.replace(&launches, removals, remarks.collect());
    }

    pub fn add_gauges(&self, meter: &mut Meter) {
        for intent in [&self.for_pods, &self.for_replicas, &self.for_moves] {
            for (action, nodes) in [("launch", &intent.launches), ("remove", &intent.removals)] {
                for (pool, price) in nodes {
                    meter.count(Metric::DryRunNodes, &[pool, action]);
                    meter.add(Metric::DryRunPrice, &[pool, action], price.per_hour());
                }
            }
        }
    }
}
