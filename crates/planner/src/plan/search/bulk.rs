//! Many pods at once: draft their domains, pack each domain's pods, then enter the result in the ledger.

use std::{cmp::Reverse, rc::Rc};

use rustc_hash::FxHashMap;

use super::{
    blend::{Seats, blend},
    relaxing,
};
use crate::plan::{
    ledger::{BinId, Ledger, Pod},
    pack::{self, Effort, Frontiers, Lot},
    problem::{
        GroupId, Problem,
        places::{Mask, Place},
        rooms::{dominant_share, fits},
        topology::{Scope, Test},
    },
};

#[derive(Clone, Copy)]
enum Destination {
    Bin(BinId),
    Lot(usize),
}

/// Places that a pod's rules cannot tell apart, such as one zone.
struct Cell {
    mask: Mask,
    /// Nodes that may have room, the next to try last.
    bins: Vec<BinId>,
    launch: Option<Launch>,
}

/// How a cell can grow.
struct Launch {
    offers: Mask,
    example: Place,
    /// The heaviest pool first, then the lowest price per pod.
    rank: (usize, u64),
    lot: Option<usize>,
}

/// A column and the places that count in it.
type Viewpoint = (usize, u32);

struct Draft<'p, 'a> {
    problem: &'p Problem<'a>,
    frontiers: Frontiers<'p, 'a>,
    /// The nodes that could take any pod at all.
    roomy: Vec<BinId>,
    splits: FxHashMap<(Mask, Vec<Viewpoint>), Rc<[Mask]>>,
    cells: FxHashMap<Pod, Vec<Cell>>,
    pods_in_cell: FxHashMap<Mask, u32>,
    lots: Vec<Lot>,
    steps: Vec<(Pod, Destination)>,
}

/// Returns whether any pod was placed.
pub fn place(ledger: &mut Ledger, groups: &[GroupId], effort: Effort) -> bool {
    let groups: Vec<_> = groups.iter().copied().filter(|group| ledger.left[*group] > 0).collect();
    if groups.is_empty() {
        return false;
    }
    let mut draft = Draft::new(ledger, &groups);
    relaxing(&mut ledger.clone(), &groups, |scratch, pod| draft.take_turn(scratch, pod));

    let (lots, into) = blend(ledger.problem, &draft.lots);
    let mut seats = vec![Seats::default(); lots.len()];
    draft
        .lots
        .iter()
        .zip(&into)
        .for_each(|(part, lot)| seats[*lot].is_blend |= part.count < lots[*lot].count);
    for load in pack::pack(ledger.problem, &lots, &mut draft.frontiers, effort) {
        let bin = ledger.open(load.offer);
        load.lots.into_iter().for_each(|(lot, count)| seats[lot].add(bin, count));
    }
    let before = ledger.entries.len();
    for (pod, destination) in draft.steps {
        match destination {
            Destination::Bin(bin) => _ = ledger.try_seat(pod, bin),
            Destination::Lot(lot) => seats[into[lot]].seat(ledger, pod),
        }
    }
    ledger.entries.len() > before
}

impl<'p, 'a> Draft<'p, 'a> {
    fn new(ledger: &Ledger<'p, 'a>, groups: &[GroupId]) -> Self {
        let problem = ledger.problem;
        let mut least = problem.groups[groups[0]].demand.clone();
        for group in groups {
            least
                .iter_mut()
                .zip(&problem.groups[*group].demand)
                .for_each(|(least, demand)| *least = (*least).min(*demand));
        }
        let has_room = |bin: &BinId| {
            let (bin, room) = (ledger.bin(*bin), problem.rooms.at(ledger.bin(*bin).place));
            bin.load.iter().zip(&least).zip(room).all(|((load, least), room)| *least <= room - load)
        };
        let roomy = ledger
            .existing_bins()
            .chain(ledger.new_bins())
            .filter(|bin| !ledger.is_closed(*bin))
            .filter(has_room)
            .collect();
        let (splits, cells, pods_in_cell, lots, steps) = Default::default();
        Self {
            problem,
            frontiers: Frontiers::new(problem, ledger.balance.clone()),
            roomy,
            splits,
            cells,
            pods_in_cell,
            lots,
            steps,
        }
    }

    fn split(&mut self, pod: Pod) -> Rc<[Mask]> {
        let (Problem { places, topology, .. }, group) =
            (self.problem, &self.problem.groups[pod.group]);
        let stance = &group.stances[pod.stance];
        let tallies =
            || stance.rules.iter().map(|rule| rule.tally).chain(group.marks.iter().copied());
        let viewpoints = tallies().filter_map(|tally| match &topology.tallies[tally].scope {
            Scope::Domain { column, eligible } => Some((column.id, eligible.id())),
            Scope::Host => None,
        });
        let key = (stance.mask.clone(), viewpoints.collect());
        self.splits
            .entry(key)
            .or_insert_with(|| topology.split(places, &stance.mask, tallies()).into())
            .clone()
    }

    fn launch(&mut self, ledger: &Ledger, pod: Pod, cell: &Mask) -> Option<Launch> {
        let (problem, demand) = (self.problem, &self.problem.groups[pod.group].demand);
        problem.tiers.iter().enumerate().find_map(|(tier, weighted)| {
            let mut offers = self.frontiers.supplying(&problem.places.and(cell, weighted), demand);
            if problem.snapshot.pools.iter().any(|pool| !pool.min_values.is_empty()) {
                offers = ledger.keeping_minimums(pod, offers);
            }
            let frontier = self.frontiers.of(&offers);
            let fitting = frontier.iter().filter(|kind| fits(demand, problem.rooms.at(kind.offer)));
            let rates = fitting.map(|kind| {
                (
                    (kind.price * dominant_share(demand, problem.rooms.at(kind.offer))).to_bits(),
                    kind.offer,
                )
            });
            let (rate, example) = rates.min()?;
            Some(Launch { offers, example, rank: (tier, rate), lot: None })
        })
    }

    fn cells(&mut self, ledger: &Ledger, pod: Pod) -> Vec<Cell> {
        let masks = self.split(pod);
        let cell = |mask: &Mask| {
            let bins = self
                .roomy
                .iter()
                .rev()
                .copied()
                .filter(|bin| mask.contains(ledger.bin(*bin).place))
                .collect();
            Cell { mask: mask.clone(), bins, launch: self.launch(ledger, pod, mask) }
        };
        let mut cells: Vec<_> = masks.iter().map(cell).collect();
        // Between equals, join other pods rather than open a node alone, and otherwise even the cells out.
        cells.sort_by_key(|cell| {
            let pods = self.pods_in_cell.get(&cell.mask).copied().unwrap_or(0);
            (
                Reverse(cell.launch.is_some()),
                cell.launch.as_ref().map(|launch| launch.rank),
                pods == 0,
                pods,
            )
        });
        cells
    }

    fn take_turn(&mut self, ledger: &mut Ledger, pod: Pod) {
        let mut cells = self.cells.remove(&pod).unwrap_or_else(|| self.cells(ledger, pod));
        let (topology, rules) =
            (&self.problem.topology, &self.problem.groups[pod.group].stances[pod.stance].rules);
        // The first of a flock decides where all go, so it must not pick a domain that cannot grow.
        let leads_flock =
            rules.iter().any(|rule| matches!(rule.test, Test::Some { unless_first: Some(_) }));
        while ledger.left[pod.group] > 0 {
            let is_open = |ledger: &Ledger, cell: &Cell| {
                let Some(place) = cell
                    .launch
                    .as_ref()
                    .map(|it| it.example)
                    .or_else(|| cell.mask.bits().minimum())
                else {
                    return false;
                };
                rules
                    .iter()
                    .all(|rule| topology.is_per_host(rule.tally) || ledger.obeys(rule, None, place))
            };
            let growing =
                cells.iter().position(|cell| cell.launch.is_some() && is_open(ledger, cell));
            let mut seated = false;
            for cell in cells.iter_mut().filter(|cell| !cell.bins.is_empty()) {
                if leads_flock && growing.is_some() && cell.launch.is_none()
                    || !is_open(ledger, cell)
                {
                    continue;
                }
                while let Some(bin) = cell.bins.last().copied().filter(|_| !seated) {
                    seated = ledger.try_seat(pod, bin);
                    if seated {
                        self.steps.push((pod, Destination::Bin(bin)));
                    } else {
                        cell.bins.pop();
                    }
                }
            }
            if seated {
                continue;
            }
            let Some(Cell { mask, launch: Some(launch), .. }) = growing.map(|at| &mut cells[at])
            else {
                break;
            };
            let lot = *launch.lot.get_or_insert_with(|| {
                self.lots.push(Lot {
                    pod,
                    count: 0,
                    offers: launch.offers.clone(),
                    demand: self.problem.groups[pod.group].demand.clone(),
                });
                self.lots.len() - 1
            });
            self.lots[lot].count += 1;
            *self.pods_in_cell.entry(mask.clone()).or_default() += 1;
            self.steps.push((pod, Destination::Lot(lot)));
            ledger.pencil_in(pod.group, launch.example);
        }
        if ledger.left[pod.group] > 0 {
            self.cells.insert(pod, cells);
        }
    }
}
