//! Chooses the pods for one node, so that its resources run out together.
//!
//! The greedy packer supplies the option and the candidates. Mandatory pods go on first. Then come
//! the pods whose requests best match the shape of the free capacity, and last a few swaps.

use smallvec::SmallVec;

use super::{PackingItem, PodSetId, frontier::PackingOption};
use crate::plan::problem::{
    capacity::{ResourceVector, fits},
    topology::CounterId,
};

/// How much a pod's size counts beside its shape. Large pods go first, and small ones are kept for
/// the gaps.
const SIZE_WEIGHT: f32 = 0.05;
/// A pick takes the pods that would fit divided by this, so that later picks can correct its
/// course.
const PICK_DIVISOR: u32 = 4;
const MAX_SWAPS: usize = 6;
/// A swap must gain more than this, so that rounding errors do not count as gains.
const MIN_SWAP_GAIN: f64 = 1e-12;

/// A pod set that the node may take pods from.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub pod_set: PodSetId,
    pub available: u32,
    /// What one pod's requests cost at the current resource prices.
    pub value: f64,
    /// This is added to the candidate's score.
    pub bias: f32,
    /// Up to this many pods are taken before any others, and are never swapped out.
    pub mandatory: u32,
}

#[derive(Clone, Copy)]
struct PerNodeCount {
    count: u32,
    /// The highest count that the pods on the node allow.
    max: u32,
}

impl PerNodeCount {
    const EMPTY: Self = Self { count: 0, max: u32::MAX };
}

/// The per-node topology counts of the node that is being filled. One is reused for all nodes.
pub struct PerNodeCounts {
    by_counter: Vec<PerNodeCount>,
    /// The counters that need a reset before the next node.
    touched: Vec<CounterId>,
}

impl PerNodeCounts {
    pub fn new(counters: usize) -> Self {
        Self { by_counter: vec![PerNodeCount::EMPTY; counters], touched: Vec::new() }
    }

    fn reset(&mut self) {
        for counter in self.touched.drain(..) {
            self.by_counter[counter] = PerNodeCount::EMPTY;
        }
    }

    /// How many more of the item's pods are allowed, by their own rules and those of the others.
    fn allowance(&self, item: &PackingItem) -> u32 {
        let by_others = item.counters.iter().map(|counter| {
            let PerNodeCount { count, max } = self.by_counter[*counter];
            max.saturating_sub(count)
        });
        let by_own = item.limits.iter().map(|limit| {
            match limit.max.checked_sub(self.by_counter[limit.counter].count) {
                Some(remaining) if limit.counts_itself => remaining,
                Some(_) => u32::MAX,
                None => 0,
            }
        });
        by_others.chain(by_own).min().unwrap_or(u32::MAX)
    }

    fn add(&mut self, item: &PackingItem, change: i32) {
        for counter in &item.counters {
            let entry = &mut self.by_counter[*counter];
            entry.count = entry.count.saturating_add_signed(change);
            self.touched.push(*counter);
        }
        for limit in &item.limits {
            let entry = &mut self.by_counter[limit.counter];
            entry.max = entry.max.min(limit.max);
            self.touched.push(limit.counter);
        }
    }
}

/// One node and the pods that are chosen for it. Its methods take an index into `candidates`.
pub struct NodeFill<'f> {
    items: &'f [PackingItem<'f>],
    candidates: &'f [Candidate],
    counts: &'f mut PerNodeCounts,
    pub free: ResourceVector,
    /// How many pods are taken from each candidate.
    pub taken: Vec<u32>,
    /// Roughly how many candidates were looked at.
    pub work: usize,
}

impl<'f> NodeFill<'f> {
    /// Fills a node of `option`. `utilization` is how full each resource should end up.
    pub fn run(
        option: &PackingOption,
        items: &'f [PackingItem],
        candidates: &'f [Candidate],
        utilization: &[f64],
        counts: &'f mut PerNodeCounts,
    ) -> Self {
        counts.reset();
        let mut fill = Self {
            items,
            candidates,
            counts,
            free: option.capacity.clone(),
            taken: vec![0; candidates.len()],
            work: 0,
        };
        for (index, candidate) in candidates.iter().enumerate() {
            if candidate.mandatory > 0 {
                let count = fill.allowance(index).min(fill.fitting(index)).min(candidate.mandatory);
                fill.take(index, count as i32);
            }
        }
        fill.take_best_aligned(option, utilization);
        for _ in 0..MAX_SWAPS {
            if !fill.swap() {
                break;
            }
        }
        fill
    }

    fn item(&self, index: usize) -> &'f PackingItem<'f> {
        &self.items[self.candidates[index].pod_set]
    }

    /// How many more of the candidate's pods are both available and allowed by per-node rules.
    fn allowance(&self, index: usize) -> u32 {
        let available = self.candidates[index].available - self.taken[index];
        self.counts.allowance(self.item(index)).min(available)
    }

    /// How many more of the candidate's pods the free capacity holds.
    fn fitting(&self, index: usize) -> u32 {
        let counts = self
            .free
            .iter()
            .zip(self.item(index).requests)
            .filter_map(|(free, requested)| free.checked_div(*requested));
        counts.min().unwrap_or(0).clamp(0, i32::MAX.into()) as u32
    }

    /// A negative `count` puts pods back.
    fn take(&mut self, index: usize, count: i32) {
        if count == 0 {
            return;
        }
        let item = self.item(index);
        for (free, requested) in self.free.iter_mut().zip(item.requests) {
            *free -= requested * i64::from(count);
        }
        self.taken[index] = self.taken[index].saturating_add_signed(count);
        self.counts.add(item, count);
    }

    /// Keeps taking the pods whose requests, as a vector, point most nearly the same way as the
    /// capacity that is still to be filled. Both are measured in shares of the node.
    fn take_best_aligned(&mut self, option: &PackingOption, utilization: &[f64]) {
        let width = option.capacity.len();
        let scale: SmallVec<[f32; 4]> =
            option.capacity.iter().map(|amount| 1.0 / (*amount).max(1) as f32).collect();
        // `directions` holds a unit vector for each candidate.
        let mut directions = Vec::with_capacity(width * self.candidates.len());
        let mut sizes = Vec::new();
        for index in 0..self.candidates.len() {
            let requests = self.item(index).requests.iter();
            let shares = requests.zip(&scale).map(|(requested, scale)| *requested as f32 * scale);
            let size = length(shares.clone());
            directions.extend(shares.map(|share| share / size));
            sizes.push((index, size));
        }
        let largest = sizes.iter().map(|(_, size)| *size).fold(0.0, f32::max);
        // From here on, each candidate that may still fit is paired with a bonus to its score.
        let mut remaining = sizes;
        for (index, size) in &mut remaining {
            *size = SIZE_WEIGHT * *size / largest + self.candidates[*index].bias;
        }

        loop {
            let wanted = self.wanted_direction(&scale, utilization);
            self.work += remaining.len();
            let mut best_score = f32::MIN;
            let mut best = None;
            remaining.retain(|(index, bonus)| {
                let direction = &directions[index * width..][..width];
                let score = bonus + direction.iter().zip(&wanted).map(|(a, b)| a * b).sum::<f32>();
                // Checking the fit is the slow part, so it is done only for a new best score.
                if score <= best_score {
                    return true;
                }
                let can_take =
                    fits(self.item(*index).requests, &self.free) && self.allowance(*index) > 0;
                if can_take {
                    best_score = score;
                    best = Some(*index);
                }
                can_take
            });
            let Some(index) = best else { return };
            let count = (self.fitting(index) / PICK_DIVISOR).clamp(1, self.allowance(index));
            self.take(index, count as i32);
        }
    }

    /// A unit vector along what is still to be filled. A resource that has reached its
    /// `utilization` keeps a small weight.
    #[inline]
    fn wanted_direction(&self, scale: &[f32], utilization: &[f64]) -> SmallVec<[f32; 4]> {
        let free_shares = self.free.iter().zip(scale).map(|(free, scale)| *free as f32 * scale);
        let mut direction: SmallVec<[f32; 4]> = free_shares
            .zip(utilization)
            .map(|(share, utilization)| {
                let utilization = *utilization as f32;
                (share - (1.0 - utilization)).max(0.1 * share * utilization)
            })
            .collect();
        let length = length(direction.iter().copied());
        for part in &mut direction {
            *part /= length;
        }
        direction
    }

    /// Makes the one exchange of a pod, or addition of a pod, that gains most value. Returns
    /// whether there was one.
    fn swap(&mut self) -> bool {
        let indexes = 0..self.candidates.len();
        let addable: Vec<_> = indexes.clone().filter(|index| self.allowance(*index) > 0).collect();
        let removable =
            indexes.filter(|index| self.taken[*index] > self.candidates[*index].mandatory);
        let mut best_gain = MIN_SWAP_GAIN;
        let mut best = None;
        for removed in removable.map(Some).chain([None]) {
            let mut free = self.free.clone();
            let mut lost = 0.0;
            if let Some(removed) = removed {
                for (free, requested) in free.iter_mut().zip(self.item(removed).requests) {
                    *free += requested;
                }
                lost = self.candidates[removed].value;
            }
            self.work += addable.len() / 2;
            for &added in &addable {
                let gain = self.candidates[added].value - lost;
                if gain > best_gain && fits(self.item(added).requests, &free) {
                    best_gain = gain;
                    best = Some((removed, added));
                }
            }
        }
        let Some((removed, added)) = best else { return false };
        if let Some(removed) = removed {
            self.take(removed, -1);
        }
        self.take(added, 1);
        true
    }
}

/// The Euclidean length of a vector. It is never zero, so it is safe to divide by.
#[inline]
fn length(parts: impl Iterator<Item = f32>) -> f32 {
    parts.map(|part| part * part).sum::<f32>().sqrt().max(f32::MIN_POSITIVE)
}
