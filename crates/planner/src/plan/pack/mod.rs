//! Vector bin packing with prices. It proposes nodes; the ledger has the last word.

mod fill;
mod frontier;
mod greedy;
mod improve;
mod lp;
mod market;

pub use frontier::Frontiers;
pub use improve::Effort;
use indexmap::IndexSet;

use self::frontier::Frontier;
use super::{
    ledger::Pod,
    problem::{
        Problem,
        places::{Mask, Place},
        rooms::Vector,
        topology::{TallyId, Test},
    },
};

/// Equal pods that may go on any of the same offers.
pub struct Lot {
    pub pod: Pod,
    pub count: u32,
    pub offers: Mask,
    pub demand: Vector,
}

/// One node, and how many pods of each lot it holds.
#[derive(Clone)]
pub struct Load {
    pub offer: Place,
    pub lots: Vec<(usize, u32)>,
    /// What its pods would cost in a perfect packing.
    worth: f64,
}

/// The lots that have one set of offers. Classes with fewer offers have lower numbers.
struct Class {
    offers: Mask,
    kinds: Frontier,
    /// The same for classes whose kinds differ only in labels, such as one per zone.
    family: usize,
}

/// A ceiling on the pods that a host tally counts on one node.
struct Cap {
    tally: TallyId,
    most: u32,
    counts_itself: bool,
}

/// A lot, as the packer needs it.
struct Item<'p> {
    demand: &'p [i64],
    class: usize,
    /// Its rank by class, and then by falling size.
    order: usize,
    marks: Vec<TallyId>,
    caps: Vec<Cap>,
    most_per_node: Option<u32>,
}

fn item<'p>(problem: &Problem, Lot { pod, demand, .. }: &'p Lot, class: usize) -> Item<'p> {
    let (group, topology) = (&problem.groups[pod.group], &problem.topology);
    let marks: Vec<_> =
        group.marks.iter().copied().filter(|tally| topology.is_per_host(*tally)).collect();
    let caps: Vec<_> = (group.stances[pod.stance]
        .rules
        .iter()
        .filter(|rule| topology.is_per_host(rule.tally)))
    .map(|rule| {
        let before = if let Test::Near { slack, .. } = rule.test { slack } else { 0 };
        let counts_itself = marks.contains(&rule.tally);
        Cap { tally: rule.tally, most: before.saturating_add(counts_itself.into()), counts_itself }
    })
    .collect();
    let most_per_node = caps.iter().filter(|cap| cap.counts_itself).map(|cap| cap.most).min();
    Item { demand, class, order: 0, marks, caps, most_per_node }
}

/// A price that no packing of `demand` onto `offers` can beat: fractions of nodes, and no rules.
pub fn floor(problem: &Problem, offers: &Mask, demand: &[i64]) -> f64 {
    let mut frontiers = Frontiers::new(problem, problem.quotas.unlimited());
    let demand = demand.iter().map(|amount| *amount as f64).chain([0.0]).collect();
    market::Market::new(0, frontiers.of(offers), demand).mix.price
}

pub fn pack(
    problem: &Problem,
    lots: &[Lot],
    frontiers: &mut Frontiers,
    effort: Effort,
) -> Vec<Load> {
    let mut masks: IndexSet<_> = lots.iter().map(|lot| &lot.offers).collect();
    masks.sort_by_cached_key(|mask| mask.bits().count_ones(..));
    let mut families = IndexSet::new();
    let class = |offers: &&Mask| {
        let kinds = frontiers.of(offers);
        let terms: Vec<_> =
            kinds.iter().map(|kind| (problem.price(kind.offer), kind.room.clone())).collect();
        Class { offers: (*offers).clone(), kinds, family: families.insert_full(terms).0 }
    };
    let classes: Vec<_> = masks.iter().map(class).collect();
    let mut items: Vec<_> = lots
        .iter()
        .map(|lot| item(problem, lot, masks.get_index_of(&lot.offers).unwrap_or(0)))
        .collect();

    let size = |item: &Item| {
        let kinds = &classes[item.class].kinds;
        kinds.get(kinds.len() / 2).map_or(0.0, |typical| {
            super::problem::rooms::dominant_share(item.demand, &typical.room)
        })
    };
    let mut ranking: Vec<_> = (0..items.len()).collect();
    ranking.sort_by_cached_key(|lot| {
        (items[*lot].class, std::cmp::Reverse(size(&items[*lot]).to_bits()))
    });
    ranking.into_iter().enumerate().for_each(|(order, lot)| items[lot].order = order);

    let mut packer = greedy::Packer::new(problem, &items, &classes, frontiers.balance.clone());
    let loads = packer.pack(&lots.iter().map(|lot| lot.count).enumerate().collect::<Vec<_>>());
    improve::improve(&mut packer, loads, effort)
}
