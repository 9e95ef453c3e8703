//! The placements made so far, and the one answer to "may this pod go there?".

use karpenter_capi_core::{
    model::{price::Price, quantity::Amount},
    state::snapshot::Attachment,
};
use rustc_hash::FxHashMap;

use super::problem::{
    GroupId, Problem,
    places::{Mask, Place},
    rooms::{Balance, Vector, fits},
    topology::{Rule, Scope, TallyId, Test},
};

/// A node: first those of the snapshot, in its order, then the planned ones.
pub type BinId = usize;

/// One pod of a group, under one of the group's stances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pod {
    pub group: GroupId,
    pub stance: usize,
}

#[derive(Clone)]
pub struct Bin<'a> {
    pub place: Place,
    pub load: Vector,
    /// Where all of its pods may go.
    pub mask: Mask,
    pub pods: u32,
    /// How many of them gave up on `minValues`.
    waivers: u32,
    /// Once per pod that mounts it.
    shared_volumes: Vec<&'a Attachment>,
    is_released: bool,
    is_closed: bool,
}

#[derive(Clone)]
pub struct Entry {
    pub pod: Pod,
    pub bin: BinId,
    mask_before: Mask,
}

#[derive(Clone)]
pub struct Ledger<'p, 'a> {
    pub problem: &'p Problem<'a>,
    bins: Vec<Bin<'a>>,
    /// Planned nodes before this one belong to an earlier plan.
    first_new: BinId,
    pub balance: Balance,
    /// In an order in which kube-scheduler would accept them.
    pub entries: Vec<Entry>,
    /// Per group, the pods that have no place yet.
    pub left: Vec<u32>,
    by_domain: Vec<Vec<u32>>,
    by_host: FxHashMap<(BinId, TallyId), u32>,
    totals: Vec<u32>,
}

impl<'p, 'a> Ledger<'p, 'a> {
    pub fn new(problem: &'p Problem<'a>) -> Self {
        let tallies = &problem.topology.tallies;
        let counters = tallies.iter().map(|tally| match &tally.scope {
            Scope::Domain { column, .. } => vec![0; column.values.len()],
            Scope::Host => Vec::new(),
        });
        let mut ledger = Self {
            problem,
            bins: Vec::new(),
            first_new: problem.places.nodes.len(),
            balance: problem.quotas.initial.clone(),
            entries: Vec::new(),
            left: problem.groups.iter().map(|group| group.pods.len() as u32).collect(),
            by_domain: counters.collect(),
            by_host: FxHashMap::default(),
            totals: vec![0; tallies.len()],
        };
        let first_node = problem.places.offers.len();
        (first_node..problem.places.len()).for_each(|place| ledger.push_bin(place));
        for (place, tally) in &problem.resident_marks {
            ledger.count(*tally, Some(place - first_node), *place, 1);
        }
        ledger
    }

    fn push_bin(&mut self, place: Place) {
        let (load, mask) = (
            Vector::from_elem(0, self.problem.rooms.dimensions.len()),
            self.problem.places.everywhere.clone(),
        );
        self.bins.push(Bin {
            place,
            load,
            mask,
            pods: 0,
            waivers: 0,
            shared_volumes: Vec::new(),
            is_released: false,
            is_closed: false,
        });
    }

    pub fn bin(&self, bin: BinId) -> &Bin<'a> {
        &self.bins[bin]
    }

    pub fn existing_bins(&self) -> std::ops::Range<BinId> {
        0..self.problem.places.nodes.len()
    }

    pub fn new_bins(&self) -> impl DoubleEndedIterator<Item = BinId> {
        (self.first_new..self.bins.len()).filter(|bin| !self.bins[*bin].is_released)
    }

    pub fn price(&self) -> Price {
        self.new_bins().map(|bin| self.problem.price(self.bins[bin].place)).sum()
    }

    fn count(&mut self, tally: TallyId, bin: Option<BinId>, place: Place, change: i32) {
        let counter = match (&self.problem.topology.tallies[tally].scope, bin) {
            (Scope::Host, Some(bin)) => self.by_host.entry((bin, tally)).or_default(),
            (Scope::Host, None) => {
                self.totals[tally] = self.totals[tally].saturating_add_signed(change);
                return;
            }
            (Scope::Domain { column, eligible }, _) => {
                match column.domain(place).filter(|_| eligible.contains(place)) {
                    Some(domain) => &mut self.by_domain[tally][domain],
                    None => return,
                }
            }
        };
        *counter = counter.saturating_add_signed(change);
        self.totals[tally] = self.totals[tally].saturating_add_signed(change);
    }

    /// `bin` is `None` for a node that is not open yet.
    pub fn obeys(&self, rule: &Rule, bin: Option<BinId>, place: Place) -> bool {
        let count = match &self.problem.topology.tallies[rule.tally].scope {
            Scope::Host => {
                bin.and_then(|bin| self.by_host.get(&(bin, rule.tally))).copied().unwrap_or(0)
            }
            Scope::Domain { column, .. } => match column.domain(place) {
                Some(domain) => self.by_domain[rule.tally][domain],
                None => return matches!(rule.test, Test::Zero),
            },
        };
        match &rule.test {
            Test::Zero => count == 0,
            Test::Some { unless_first } => {
                count > 0
                    || unless_first
                        .as_ref()
                        .is_some_and(|all| all.iter().all(|tally| self.totals[*tally] == 0))
            }
            Test::Near { slack, domains } => {
                let emptiest = domains
                    .iter()
                    .map(|domain| self.by_domain[rule.tally][*domain])
                    .min()
                    .unwrap_or(0);
                count <= emptiest.saturating_add(*slack)
            }
        }
    }

    pub fn obeys_all(&self, pod: Pod, bin: Option<BinId>, place: Place) -> bool {
        self.problem.groups[pod.group].stances[pod.stance]
            .rules
            .iter()
            .all(|rule| self.obeys(rule, bin, place))
    }

    fn attaches(&self, bin: BinId, volume: &Attachment) -> bool {
        let Bin { place, shared_volumes, .. } = &self.bins[bin];
        shared_volumes.contains(&volume)
            || self
                .problem
                .places
                .node_at(*place)
                .is_some_and(|node| node.attachments.contains(volume))
    }

    /// What `bin`, or a new node, would hold with one more pod of `group`.
    pub fn load_with(&self, group: GroupId, bin: Option<BinId>) -> Vector {
        let group = &self.problem.groups[group];
        let mut load = group.demand.clone();
        if let Some(bin) = bin {
            load.iter_mut()
                .zip(&self.bins[bin].load)
                .for_each(|(sum, held)| *sum = sum.saturating_add(*held));
        }
        for (dimension, _) in group
            .shared_volumes
            .iter()
            .filter(|(_, volume)| bin.is_none_or(|bin| !self.attaches(bin, volume)))
        {
            load[*dimension] += Amount::units(1).0;
        }
        load
    }

    fn mask_with(&self, pod: Pod, bin: Option<BinId>) -> Mask {
        let own = &self.problem.groups[pod.group].stances[pod.stance].mask;
        bin.map_or_else(|| own.clone(), |bin| self.problem.places.and(own, &self.bins[bin].mask))
    }

    /// Whether a planned node would still have as many sizes to fall back on as its pool demands.
    pub fn keeps_minimums(&self, pod: Pod, bin: Option<BinId>, offer: Place) -> bool {
        self.problem.min_values(offer).is_empty()
            || self.problem.groups[pod.group].stances[pod.stance].waives_min_values
                && bin.is_none_or(|bin| self.bins[bin].waivers > 0 || self.bins[bin].pods == 0)
            || self
                .problem
                .missed_minimum(offer, &self.mask_with(pod, bin), &self.load_with(pod.group, bin))
                .is_none()
    }

    /// `offers`, less those that would miss their pool's `minValues` as a new node for the pod.
    pub fn keeping_minimums(&self, pod: Pod, offers: Mask) -> Mask {
        let too_narrow = |site: &&Mask| {
            site.bits().minimum().is_some_and(|any| !self.keeps_minimums(pod, None, any))
        };
        self.problem
            .sites
            .iter()
            .filter(too_narrow)
            .fold(offers, |rest, site| self.problem.places.without(&rest, site))
    }

    /// Whether the pod may join `bin` as it is.
    pub fn admits(&self, pod: Pod, bin: BinId) -> bool {
        let Bin { place, is_closed, .. } = self.bins[bin];
        !is_closed
            && self.problem.groups[pod.group].stances[pod.stance].mask.contains(place)
            && fits(&self.load_with(pod.group, Some(bin)), self.problem.rooms.at(place))
            && self.obeys_all(pod, Some(bin), place)
            && (self.existing_bins().contains(&bin) || self.keeps_minimums(pod, Some(bin), place))
    }

    /// The offers in `site`, cheapest first, that `bin` could become, or a new node could be, so as to take the pod.
    pub fn offers_taking(
        &self,
        pod: Pod,
        bin: Option<BinId>,
        site: &Mask,
    ) -> impl Iterator<Item = Place> + use<'_, 'p, 'a> {
        let Problem { places, rooms, quotas, .. } = self.problem;
        let (mask, load) =
            (places.and(&self.mask_with(pod, bin), site), self.load_with(pod.group, bin));
        // What holds for one offer of a site holds for all.
        let allowed = mask
            .bits()
            .minimum()
            .is_some_and(|any| self.obeys_all(pod, bin, any) && self.keeps_minimums(pod, bin, any));
        let replacing = bin.map(|bin| self.bins[bin].place);
        (0..if allowed { places.offers.len() } else { 0 }).filter(move |offer| {
            mask.contains(*offer)
                && fits(&load, rooms.at(*offer))
                && quotas.blocking(&self.balance, *offer, replacing).is_none()
        })
    }

    /// The caller has checked the quotas.
    pub fn open(&mut self, offer: Place) -> BinId {
        self.problem.quotas.charge(&mut self.balance, offer);
        self.push_bin(offer);
        self.bins.len() - 1
    }

    /// The caller has checked that `offer` holds the bin's pods, and that no rule can tell it from the old one.
    pub fn resize(&mut self, bin: BinId, offer: Place) {
        self.problem.quotas.refund(&mut self.balance, self.bins[bin].place);
        self.problem.quotas.charge(&mut self.balance, offer);
        self.bins[bin].place = offer;
    }

    /// Gives up an empty planned node.
    pub fn release(&mut self, bin: BinId) {
        self.problem.quotas.refund(&mut self.balance, self.bins[bin].place);
        self.bins[bin].is_released = true;
        if bin + 1 == self.bins.len() {
            self.bins.pop();
        }
    }

    pub fn try_seat(&mut self, pod: Pod, bin: BinId) -> bool {
        if self.left[pod.group] == 0 || !self.admits(pod, bin) {
            return false;
        }
        let group = &self.problem.groups[pod.group];
        let (load, mask) = (self.load_with(pod.group, Some(bin)), self.mask_with(pod, Some(bin)));
        let seated = &mut self.bins[bin];
        self.entries.push(Entry {
            pod,
            bin,
            mask_before: std::mem::replace(&mut seated.mask, mask),
        });
        seated.load = load;
        seated.pods += 1;
        seated.waivers += u32::from(group.stances[pod.stance].waives_min_values);
        seated.shared_volumes.extend(group.shared_volumes.iter().map(|(_, volume)| *volume));
        let place = seated.place;
        group.marks.iter().for_each(|tally| self.count(*tally, Some(bin), place, 1));
        self.left[pod.group] -= 1;
        true
    }

    /// Takes back the latest placement.
    pub fn unseat(&mut self) {
        let Some(Entry { pod, bin, mask_before }) = self.entries.pop() else { return };
        let group = &self.problem.groups[pod.group];
        let seated = &mut self.bins[bin];
        seated.mask = mask_before;
        seated.pods -= 1;
        seated.waivers -= u32::from(group.stances[pod.stance].waives_min_values);
        seated.shared_volumes.truncate(seated.shared_volumes.len() - group.shared_volumes.len());
        seated.load.iter_mut().zip(&group.demand).for_each(|(load, demand)| *load -= demand);
        let place = seated.place;
        for (dimension, volume) in &group.shared_volumes {
            self.bins[bin].load[*dimension] -=
                if self.attaches(bin, volume) { 0 } else { Amount::units(1).0 };
        }
        group.marks.iter().for_each(|tally| self.count(*tally, Some(bin), place, -1));
        self.left[pod.group] += 1;
    }

    /// Takes what has been placed as given, and starts a new plan with no pods. Returns the placements.
    pub fn settle(&mut self) -> Vec<Entry> {
        self.first_new = self.bins.len();
        self.left.fill(0);
        std::mem::take(&mut self.entries)
    }

    /// No further pod may join.
    pub fn close(&mut self, bin: BinId) {
        self.bins[bin].is_closed = true;
    }

    pub fn is_closed(&self, bin: BinId) -> bool {
        self.bins[bin].is_closed
    }

    /// Takes an existing node away. Its bound pods, and the `guests` that an earlier plan gave it, stop counting.
    pub fn remove(&mut self, bin: BinId, guests: impl Iterator<Item = GroupId>) {
        let (problem, place) = (self.problem, self.bins[bin].place);
        let first = problem.resident_marks.partition_point(|(at, _)| *at < place);
        let bound = problem.resident_marks[first..]
            .iter()
            .take_while(|(at, _)| *at == place)
            .map(|(_, tally)| tally);
        for tally in bound.chain(guests.flat_map(|group| &problem.groups[group].marks)) {
            self.count(*tally, Some(bin), place, -1);
        }
        self.close(bin);
    }

    /// Takes back one pod that an earlier plan gave the bin, so that it needs a place again.
    pub fn lift(&mut self, bin: BinId, group: GroupId) {
        let (lifted, place) = (&self.problem.groups[group], self.bins[bin].place);
        self.bins[bin].pods -= 1;
        self.bins[bin]
            .load
            .iter_mut()
            .zip(&lifted.demand)
            .for_each(|(load, demand)| *load -= demand);
        lifted.marks.iter().for_each(|tally| self.count(*tally, Some(bin), place, -1));
        self.left[group] += 1;
    }

    /// For drafts: counts a pod in the domains of `place`, on some node that is not chosen yet.
    pub fn pencil_in(&mut self, group: GroupId, place: Place) {
        self.problem.groups[group]
            .marks
            .iter()
            .for_each(|tally| self.count(*tally, None, place, 1));
        self.left[group] -= 1;
    }
}
