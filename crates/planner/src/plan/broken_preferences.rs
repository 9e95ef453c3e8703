//! A move need not buy a pod what it does without today. So a pod that is being moved loses the
//! preferred affinities and spreads that its present node already breaks.

use std::collections::BTreeMap;

use super::{
    ledger::{Ledger, NodeId},
    problem::{PodClass, PodClassId, Problem, topology::CounterId},
};

/// Such pods get classes of their own, since their replicas may well be spread as they like.
pub fn drop_broken_preferences(problem: &mut Problem) {
    let snapshot = problem.snapshot;
    let mut node_of = BTreeMap::new();
    let has_preferences = |class: &PodClass| class.levels[0].rules.len() > required_rules(class);
    if !problem.classes.iter().any(has_preferences) {
        return;
    }
    for (node, movable) in &snapshot.movable {
        node_of.extend(movable.pods.clone().map(|pod| (pod, *node)));
    }
    let mut ledger = Ledger::new(problem);
    let mut broken_by_pod = BTreeMap::<_, Vec<u32>>::new();
    for (id, class) in problem.classes.iter().enumerate().filter(|(_, it)| has_preferences(it)) {
        for &pod in &class.pods {
            let Some(&node) = node_of.get(&(pod as usize)) else { continue };
            let broken = broken_on(&mut ledger, id, node);
            if !broken.is_empty() {
                broken_by_pod.entry((id, broken)).or_default().push(pod);
            }
        }
    }
    for ((id, broken), pods) in broken_by_pod {
        let original = &mut problem.classes[id];
        original.pods.retain(|pod| pods.binary_search(pod).is_err());
        let mut class = original.clone();
        class.pods = pods;
        let required = required_rules(&class);
        for level in &mut class.levels {
            let preferred = level.rules.split_off(required);
            level
                .rules
                .extend(preferred.into_iter().filter(|rule| !broken.contains(&rule.counter)));
        }
        problem.classes.push(class);
    }
}

/// At every level, this many required rules come before the preferred ones.
fn required_rules(class: &PodClass) -> usize {
    class.levels[class.last_level()].rules.len()
}

/// The counters of the preferred rules that would keep a pod of `class` off the node that it is on.
fn broken_on(ledger: &mut Ledger, id: PodClassId, node: NodeId) -> Vec<CounterId> {
    let class = &ledger.problem.classes[id];
    let target = ledger.node(node).target;
    ledger.count_pod(id, Some(node), target, -1);
    let preferred = &class.levels[0].rules[required_rules(class)..];
    let broken = preferred.iter().filter(|rule| !ledger.satisfies(rule, Some(node), target));
    let counters = broken.map(|rule| rule.counter).collect();
    ledger.count_pod(id, Some(node), target, 1);
    counters
}
