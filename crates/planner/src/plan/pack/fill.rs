//! Filling one node so that its resources run out together.

use smallvec::SmallVec;

use super::{Item, frontier::Kind};
use crate::plan::problem::rooms::{Vector, fits};

/// How much a pod's size counts beside its fit. Large pods go first, and small ones are kept for the gaps.
const SIZE_WEIGHT: f32 = 0.05;
/// A pick takes at most this fraction of the pods that would fit, so that later picks can correct its course.
const STRIDE: u32 = 4;
const MAX_SWAPS: usize = 6;

/// A lot that the node may draw on.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub lot: usize,
    pub available: u32,
    pub worth: f64,
    /// Added to its score.
    pub bias: f32,
    /// Taken before anything else, up to this many.
    pub due: u32,
}

/// Per host tally: the pods counted on the node, and the most that its pods allow.
pub struct HostCounts {
    counts: Vec<(u32, u32)>,
    touched: Vec<usize>,
}

impl HostCounts {
    pub fn new(tallies: usize) -> Self {
        Self { counts: vec![(0, u32::MAX); tallies], touched: Vec::new() }
    }

    fn reset(&mut self) {
        self.touched.drain(..).for_each(|tally| self.counts[tally] = (0, u32::MAX));
    }

    fn allowance(&self, item: &Item) -> u32 {
        let under_others = item
            .marks
            .iter()
            .map(|tally| self.counts[*tally].1.saturating_sub(self.counts[*tally].0));
        let under_own =
            item.caps.iter().map(|cap| match cap.most.checked_sub(self.counts[cap.tally].0) {
                Some(left) if cap.counts_itself => left,
                Some(_) => u32::MAX,
                None => 0,
            });
        under_others.chain(under_own).min().unwrap_or(u32::MAX)
    }

    fn add(&mut self, item: &Item, change: i32) {
        for tally in &item.marks {
            self.counts[*tally].0 = self.counts[*tally].0.saturating_add_signed(change);
            self.touched.push(*tally);
        }
        for cap in &item.caps {
            self.counts[cap.tally].1 = self.counts[cap.tally].1.min(cap.most);
            self.touched.push(cap.tally);
        }
    }
}

pub struct Filling<'f> {
    items: &'f [Item<'f>],
    candidates: &'f [Candidate],
    hosts: &'f mut HostCounts,
    pub free: Vector,
    /// By candidate.
    pub taken: Vec<u32>,
    pub effort: usize,
}

impl<'f> Filling<'f> {
    /// `utilization` is how full each resource should end up.
    pub fn of(
        kind: &Kind,
        items: &'f [Item],
        candidates: &'f [Candidate],
        utilization: &[f64],
        hosts: &'f mut HostCounts,
    ) -> Self {
        hosts.reset();
        let mut filling = Self {
            items,
            candidates,
            hosts,
            free: kind.room.clone(),
            taken: vec![0; candidates.len()],
            effort: 0,
        };
        for (at, candidate) in
            candidates.iter().enumerate().filter(|(_, candidate)| candidate.due > 0)
        {
            filling
                .take(at, filling.allowance(at).min(filling.fitting(at)).min(candidate.due) as i32);
        }
        filling.steer(kind, utilization);
        for _ in 0..MAX_SWAPS {
            if !filling.swap() {
                break;
            }
        }
        filling
    }

    fn item(&self, at: usize) -> &'f Item<'f> {
        &self.items[self.candidates[at].lot]
    }

    fn allowance(&self, at: usize) -> u32 {
        self.hosts.allowance(self.item(at)).min(self.candidates[at].available - self.taken[at])
    }

    fn fitting(&self, at: usize) -> u32 {
        let counts = self
            .free
            .iter()
            .zip(self.item(at).demand)
            .filter_map(|(free, demand)| free.checked_div(*demand));
        counts.min().unwrap_or(0).clamp(0, i32::MAX.into()) as u32
    }

    fn take(&mut self, at: usize, count: i32) {
        if count != 0 {
            let item = self.item(at);
            self.free
                .iter_mut()
                .zip(item.demand)
                .for_each(|(free, demand)| *free -= demand * i64::from(count));
            self.taken[at] = self.taken[at].saturating_add_signed(count);
            self.hosts.add(item, count);
        }
    }

    /// Keeps adding the pods whose shape points most nearly along the room that is left.
    fn steer(&mut self, kind: &Kind, utilization: &[f64]) {
        let width = kind.room.len();
        let scale: SmallVec<[f32; 4]> =
            kind.room.iter().map(|room| 1.0 / (*room).max(1) as f32).collect();
        let (mut directions, mut open) =
            (Vec::with_capacity(width * self.candidates.len()), Vec::new());
        for at in 0..self.candidates.len() {
            let shares = self
                .item(at)
                .demand
                .iter()
                .zip(&scale)
                .map(|(demand, scale)| *demand as f32 * scale);
            let size = shares
                .clone()
                .map(|share| share * share)
                .sum::<f32>()
                .sqrt()
                .max(f32::MIN_POSITIVE);
            directions.extend(shares.map(|share| share / size));
            open.push((at, size));
        }
        let largest = open.iter().map(|(_, size)| *size).fold(0.0, f32::max);
        open.iter_mut().for_each(|(at, bonus)| {
            *bonus = SIZE_WEIGHT * *bonus / largest + self.candidates[*at].bias
        });

        loop {
            let wanted = self.free.iter().zip(&scale).zip(utilization).map(
                |((free, scale), utilization)| {
                    let share = *free as f32 * scale;
                    (share - (1.0 - *utilization as f32)).max(0.1 * share * *utilization as f32)
                },
            );
            let mut heading: SmallVec<[f32; 4]> = wanted.collect();
            let length =
                heading.iter().map(|part| part * part).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
            heading.iter_mut().for_each(|part| *part /= length);

            self.effort += open.len();
            let mut best = (f32::MIN, None);
            open.retain(|(at, bonus)| {
                let score = bonus
                    + directions[at * width..][..width]
                        .iter()
                        .zip(&heading)
                        .map(|(a, b)| a * b)
                        .sum::<f32>();
                if score <= best.0 {
                    return true;
                }
                let is_possible =
                    fits(self.item(*at).demand, &self.free) && self.allowance(*at) > 0;
                if is_possible {
                    best = (score, Some(*at));
                }
                is_possible
            });
            let Some(at) = best.1 else { return };
            self.take(at, (self.fitting(at) / STRIDE).clamp(1, self.allowance(at)) as i32);
        }
    }

    /// Makes the one exchange of a pod, or addition of one, that gains most.
    fn swap(&mut self) -> bool {
        let incoming: Vec<_> =
            (0..self.candidates.len()).filter(|at| self.allowance(*at) > 0).collect();
        let outgoing =
            (0..self.candidates.len()).filter(|at| self.taken[*at] > self.candidates[*at].due);
        let mut best = (1e-12, None);
        for out in outgoing.map(Some).chain([None]) {
            let mut free = self.free.clone();
            out.iter().for_each(|out| {
                free.iter_mut()
                    .zip(self.item(*out).demand)
                    .for_each(|(free, demand)| *free += demand)
            });
            let lost = out.map_or(0.0, |out| self.candidates[out].worth);
            self.effort += incoming.len() / 2;
            for at in &incoming {
                let gain = self.candidates[*at].worth - lost;
                if gain > best.0 && fits(self.item(*at).demand, &free) {
                    best = (gain, Some((out, *at)));
                }
            }
        }
        let Some((out, at)) = best.1 else { return false };
        out.into_iter().for_each(|out| self.take(out, -1));
        self.take(at, 1);
        true
    }
}
