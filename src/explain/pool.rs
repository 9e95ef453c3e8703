//! What a NodePool can launch, and what holds it back.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    model::{
        brief_list,
        budget::{DisruptionReason, UNLIMITED},
        counted,
        quantity::Resources,
    },
    state::{fact::Pool, pools::PoolView, snapshot::Snapshot},
};
use karpenter_capi_planner::{
    disrupt::{Horizon, candidates::stop_of, pipeline::Pipeline, statics::is_in_pool},
    plan::{Funnel, cheapest_nodes, fixes_for_pool, pool_funnels},
};

use super::{
    Asking, Explanation, NotFound,
    status::{expected_pods, ruled_out},
};

impl Asking<'_> {
    pub(super) fn pool(self, name: &str) -> Result<Explanation, NotFound> {
        let index = self.index;
        let Some(pool) = index.pools.get(name) else {
            return Err(NotFound::among("NodePool", name, index.pools.keys()));
        };
        let usage = index.usage().remove(name).unwrap_or_default();
        let mut answer = Explanation {
            kind: "NodePool",
            name: name.into(),
            notes: self.notes_on(pool, &usage),
            ..Explanation::default()
        };
        let class = match index.class_of_pool(pool) {
            Ok(class) => class,
            Err(why) => {
                answer.summary = format!("It can launch nothing: {why}.");
                return Ok(answer);
            }
        };
        let mut left_out = BTreeMap::<_, usize>::new();
        for why in class
            .instance_type_sets
            .iter()
            .flat_map(|instance_type_set| instance_type_set.left_out.values())
        {
            *left_out.entry(*why).or_default() += 1;
        }
        for (why, count) in left_out {
            answer.notes.push(format!(
                "Its templates leave out {} for this reason: {why}.",
                counted(count, "size")
            ));
        }

        let pools = vec![PoolView::of(pool, &class.instance_type_sets, usage)];
        let snapshot = Snapshot { pools, ..index.bare_snapshot(self.policy, self.now) };
        answer.node_pools = pool_funnels(&snapshot);
        let cheapest = cheapest_nodes(snapshot.clone(), &Resources::default(), 1);
        if cheapest.is_err()
            && let Some(funnel) = answer.node_pools.first_mut()
        {
            funnel.fixes = fixes_for_pool(index, &snapshot);
        }
        answer.summary = match cheapest.map(|mut all| all.pop()) {
            Ok(Some(cheapest)) => format!(
                "It can launch {} offerings, of which the cheapest is {} at {:.3} per hour.",
                answer.node_pools.first().map_or(0, Funnel::left),
                cheapest.offering,
                cheapest.price.per_hour()
            ),
            unmet => format!("It can launch nothing: {}.", unmet.err().unwrap_or_default()),
        };
        // The summary has said it already.
        for funnel in &mut answer.node_pools {
            funnel.why_empty = None;
        }
        Ok(answer)
    }

    fn notes_on(self, pool: &Pool, usage: &Resources) -> Vec<String> {
        let mut notes = Vec::new();
        if !pool.spec.limits.is_empty() {
            let limits = pool.spec.limits.iter();
            let used = limits.map(|(resource, limit)| {
                format!("{} of {limit} {resource}", usage.amount(resource))
            });
            notes.push(format!("Of spec.limits it uses {}.", brief_list(used)));
        }
        if let Some(count) = pool.spec.replicas {
            notes
                .push(format!("It is static: it keeps {count} nodes, and does not grow for pods."));
        }
        notes.extend(expected_pods(pool).map(|why| format!("It expects pods: {why}.")));
        notes.extend(self.budgets(pool));
        for ruled_out in ruled_out(self.index, self.now) {
            notes.push(format!("Ruled out: {}: {}.", ruled_out.offerings, ruled_out.reason));
        }
        notes
    }

    fn budgets(self, pool: &Pool) -> Option<String> {
        if let Some(why) = stop_of(pool) {
            return Some(format!("{why}."));
        }
        if let Err(error) = pool.spec.budgets() {
            return Some(format!(
                "None of its nodes is removed until its budgets are valid: {error}."
            ));
        }
        if !self.index.our_claims().any(|claim| is_in_pool(claim, pool)) {
            return None;
        }
        let pipeline = Pipeline {
            index: self.index,
            policy: self.policy,
            horizon: Horizon::Now,
            now: self.now,
        };
        let budgets = pipeline.stored_budgets();
        let left = DisruptionReason::ALL.map(|reason| match budgets.allowed(Some(pool), reason) {
            UNLIMITED => format!("any number as {reason}"),
            _ => format!("{} as {reason}", budgets.left(Some(pool), reason)),
        });
        Some(format!(
            "Its disruption budgets now allow this many more nodes to go: {}.",
            brief_list(left)
        ))
    }
}
