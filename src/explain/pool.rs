//! What a NodePool can launch, and what holds it back.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    model::{brief_list, budget::DisruptionReason, quantity::Resources},
    state::{fact::Pool, pools::PoolView, snapshot::Snapshot},
};
use karpenter_capi_planner::{
    disrupt::{
        Horizon,
        budgets::{DisruptionBudgets, DisruptionState},
        candidates::stop_of,
    },
    plan::{Funnel, cheapest_nodes, offers_of},
};

use super::{Asking, Explanation, NotFound, status::ruled_out};

impl Asking<'_> {
    pub(super) fn pool(self, name: &str) -> Result<Explanation, NotFound> {
        let index = self.index;
        let pool = index
            .pools
            .get(name)
            .ok_or_else(|| NotFound::among("NodePool", name, index.pools.keys()))?;
        let usage = index.usage().remove(name).unwrap_or_default();
        let mut answer =
            Explanation { kind: "NodePool", name: name.into(), ..Explanation::default() };
        let limits = pool
            .spec
            .limits
            .iter()
            .map(|(it, limit)| format!("{} of {limit} {it}", usage.amount(it)));
        answer.notes.extend(
            (!pool.spec.limits.is_empty())
                .then(|| format!("Of spec.limits it uses {}.", brief_list(limits))),
        );
        answer.notes.extend(pool.spec.replicas.map(|count| {
            format!("It is static: it keeps {count} nodes, and does not grow for pods.")
        }));
        answer.notes.extend(self.budgets(pool));
        answer.notes.extend(
            ruled_out(index, self.now)
                .iter()
                .map(|it| format!("Ruled out: {}: {}.", it.offerings, it.reason)),
        );
        let class = match index.class_of_pool(pool) {
            Ok(class) => class,
            Err(why) => {
                return Ok(Explanation {
                    summary: format!("It can launch nothing: {why}."),
                    ..answer
                });
            }
        };
        let mut left_out = BTreeMap::<_, usize>::new();
        class
            .menus
            .iter()
            .flat_map(|menu| menu.left_out.values())
            .for_each(|why| *left_out.entry(*why).or_default() += 1);
        answer.notes.extend(
            left_out
                .iter()
                .map(|(why, count)| format!("Sizes that its templates leave out, {count}: {why}.")),
        );

        let snapshot = Snapshot {
            pools: vec![PoolView::of(pool, &class.menus, usage)],
            ..index.bare_snapshot(self.policy, self.now)
        };
        answer.node_pools = offers_of(&snapshot);
        answer.summary =
            match cheapest_nodes(snapshot, &Resources::default(), 1).map(|mut all| all.pop()) {
                Ok(Some(cheapest)) => format!(
                    "It can launch {} offerings, of which the cheapest is {} at {:.3} per hour.",
                    answer.node_pools.first().map_or(0, Funnel::left),
                    cheapest.offering,
                    cheapest.price.per_hour()
                ),
                unmet => format!("It can launch nothing: {}.", unmet.err().unwrap_or_default()),
            };
        answer.node_pools.iter_mut().for_each(|funnel| funnel.not_ready = None);
        Ok(answer)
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
        self.index.our_claims().find(|claim| {
            self.index.pool_of(claim).is_some_and(|it| it.metadata.name == pool.metadata.name)
        })?;
        let allowances = DisruptionBudgets::count(self.index, Horizon::Now, self.now, |_| {
            DisruptionState::Serving
        });
        let each = DisruptionReason::ALL
            .map(|reason| format!("{} as {reason:?}", allowances.left(Some(pool), reason)));
        Some(format!("Its budgets now let these many more nodes go: {}.", brief_list(each)))
    }
}
