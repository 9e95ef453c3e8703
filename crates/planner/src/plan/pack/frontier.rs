//! The few offers of a set that no cheaper one outdoes.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::plan::problem::{
    Problem,
    places::{Mask, Place},
    rooms::{Balance, Vector, fits},
};

/// Added to every price, so that between equals fewer nodes win, and a free node is not worth infinitely much.
const NODE_SURCHARGE: f64 = 1e-6;

pub struct Kind {
    pub offer: Place,
    pub price: f64,
    /// What may be filled. Under `minValues` that is only what enough other sizes hold too.
    pub room: Vector,
}

/// Cheapest first.
pub type Frontier = Rc<[Kind]>;

pub struct Frontiers<'p, 'a> {
    problem: &'p Problem<'a>,
    pub balance: Balance,
    known: FxHashMap<Mask, Frontier>,
    suppliers: Vec<Mask>,
}

impl<'p, 'a> Frontiers<'p, 'a> {
    pub fn new(problem: &'p Problem<'a>, balance: Balance) -> Self {
        let supplying = |dimension: usize| {
            problem.places.mask_where(|place| problem.rooms.at(place)[dimension] > 0)
        };
        Self {
            problem,
            balance,
            known: FxHashMap::default(),
            suppliers: (0..problem.rooms.dimensions.len()).map(supplying).collect(),
        }
    }

    /// The offers of `mask` that have some of every resource in `demand`.
    pub fn supplying(&self, mask: &Mask, demand: &[i64]) -> Mask {
        let needed = self.suppliers.iter().zip(demand).filter(|(_, amount)| **amount > 0);
        needed.fold(mask.clone(), |mask, (suppliers, _)| self.problem.places.and(&mask, suppliers))
    }

    /// Under the quotas as they were at the start.
    pub fn of(&mut self, mask: &Mask) -> Frontier {
        self.known
            .entry(mask.clone())
            .or_insert_with(|| affordable(self.problem, mask, &self.balance))
            .clone()
    }
}

pub fn affordable(problem: &Problem, mask: &Mask, balance: &Balance) -> Frontier {
    let mut best: Vec<Place> = Vec::new();
    for offer in
        problem.places.offers_in(mask).filter(|offer| problem.quotas.affords(balance, *offer))
    {
        let room = problem.rooms.at(offer);
        if room.iter().all(|amount| *amount >= 0)
            && !best.iter().rev().any(|held| fits(room, problem.rooms.at(*held)))
        {
            best.retain(|held| {
                problem.price(*held) < problem.price(offer) || !fits(problem.rooms.at(*held), room)
            });
            best.push(offer);
        }
    }
    let kind = |offer: Place| Kind {
        offer,
        price: problem.price(offer).per_hour() + NODE_SURCHARGE,
        room: shared_room(problem, offer, mask),
    };
    best.into_iter().map(kind).collect()
}

fn shared_room(problem: &Problem, offer: Place, mask: &Mask) -> Vector {
    let own = problem.rooms.at(offer);
    let mut room = Vector::from_slice(own);
    for (key, wanted) in problem.min_values(offer) {
        let column = problem.places.column(key);
        let coverage = |other: Place| {
            let shares = problem.rooms.at(other).iter().zip(own).filter(|(_, own)| **own > 0);
            shares.map(|(other, own)| *other as f64 / *own as f64).fold(1.0, f64::min)
        };
        let mut others: Vec<_> =
            problem.alternatives(offer, mask, key).map(|other| (coverage(other), other)).collect();
        others.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut values = rustc_hash::FxHashSet::default();
        let distinct = others
            .iter()
            .filter(|(_, other)| column.domain(*other).is_some_and(|value| values.insert(value)));
        for (_, other) in distinct.take(*wanted) {
            room.iter_mut()
                .zip(problem.rooms.at(*other))
                .for_each(|(room, other)| *room = (*room).min(*other).max(0));
        }
    }
    room
}
