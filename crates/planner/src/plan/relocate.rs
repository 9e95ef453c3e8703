//! Trying out the removal of nodes: where their pods would go, and which new nodes that takes.

use std::{collections::BTreeMap, fmt};

use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::{InstanceType, Offering},
    model::{keys, names::NamespacedName, price::Price, quantity::Resources},
    state::snapshot::{NodeView, Role, Snapshot},
};
use rustc_hash::FxHashSet;

use super::{
    Effort, Plan,
    ledger::{BinId, Ledger},
    output, pack,
    problem::{GroupId, Problem, places::Mask, rooms::fits},
    search::{self, rehearsal},
    why,
};

/// A cluster in which every waiting pod has its place. It is compiled once, for any number of trials.
#[derive(Clone)]
pub struct Relocator<'p, 'a> {
    base: Ledger<'p, 'a>,
    group_of: &'p [GroupId],
    pool_masks: &'p [Mask],
    /// The pods that are not bound to a node yet, but count on its room.
    guests: BTreeMap<BinId, Vec<usize>>,
    emptiest: Vec<BinId>,
}

/// One way to do without some nodes.
pub struct Relocation<'p, 'a> {
    ledger: Ledger<'p, 'a>,
    members: BTreeMap<GroupId, Vec<usize>>,
}

/// Prices per hour.
#[derive(Clone, Copy)]
pub struct Floor {
    /// With fractions of nodes, and no rules.
    pub fractional: f64,
    /// The smallest node in each zone: roughly what whole nodes add to that.
    pub rounding: f64,
}

/// A pod that would have nowhere to go.
#[derive(Clone, Debug)]
pub struct Stranded {
    pod: NamespacedName,
    why: String,
}

impl fmt::Display for Stranded {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "pod {} would have nowhere to go: {}", self.pod, self.why)
    }
}

pub fn with_relocator<T>(snapshot: &Snapshot, work: impl FnOnce(Relocator) -> T) -> T {
    let problem = Problem::compile(snapshot, &[]);
    let (mut start, mut group_of) = (Ledger::new(&problem), vec![0; snapshot.pods.len()]);
    for (id, group) in problem.groups.iter().enumerate() {
        for pod in group.pods.iter().map(|pod| *pod as usize) {
            group_of[pod] = id;
            start.left[id] -= u32::from(snapshot.pods[pod].role == Role::Movable);
        }
    }
    let (base, pool_masks) = (search::solve(start, Effort::Quick), problem.pool_masks());
    let mut relocator = Relocator {
        base,
        group_of: &group_of,
        pool_masks: &pool_masks,
        guests: BTreeMap::new(),
        emptiest: Vec::new(),
    };
    // Movable pods come last in their groups.
    let mut members: Vec<_> =
        problem.groups.iter().map(|group| group.pods.iter().map(|pod| *pod as usize)).collect();
    relocator.settle(|group| members[group].next());
    relocator.avoid(|node| !node.is_initialized || !node.is_ready);
    work(relocator)
}

impl<'p, 'a> Relocator<'p, 'a> {
    fn snapshot(&self) -> &'a Snapshot {
        self.base.problem.snapshot
    }

    fn settle(&mut self, mut next_member: impl FnMut(GroupId) -> Option<usize>) {
        for entry in self.base.settle() {
            self.guests.entry(entry.bin).or_default().extend(next_member(entry.pod.group));
        }
    }

    /// Keeps relocated pods off these nodes.
    pub fn avoid(&mut self, is_avoided: impl Fn(&NodeView) -> bool) {
        let nodes = self.snapshot().nodes.iter().enumerate();
        nodes
            .filter(|(_, node)| node.is_leaving || is_avoided(node))
            .for_each(|(bin, _)| self.base.close(bin));
        let mut as_scheduled = self.base.clone();
        self.lift_placeholders(&mut as_scheduled);
        self.emptiest = rehearsal::emptiest(&as_scheduled);
    }

    fn is_placeholder(&self, pod: usize) -> bool {
        self.snapshot().pods[pod].role == Role::Placeholder
    }

    /// kube-scheduler does not see them, so an evicted pod may take their room. Returns those that were lifted.
    fn lift_placeholders(&self, ledger: &mut Ledger) -> Vec<usize> {
        let mut lifted = Vec::new();
        for (bin, guests) in self.guests.range(ledger.existing_bins()) {
            for pod in guests.iter().filter(|pod| self.is_placeholder(**pod)) {
                if !ledger.is_closed(*bin) {
                    ledger.lift(*bin, self.group_of[*pod]);
                    lifted.push(*pod);
                }
            }
        }
        lifted
    }

    /// The least that a pool's present pods could cost. `None` if the pool can launch nothing.
    pub fn floor(&self, pool: &str) -> Option<Floor> {
        let (problem, snapshot) = (self.base.problem, self.snapshot());
        let offers =
            &self.pool_masks[snapshot.pools.iter().position(|view| *view.name == *pool)?];
        let mut used = Resources::default();
        for node in
            snapshot.nodes.iter().filter(|node| node.labels.value(keys::NODE_POOL) == Some(pool))
        {
            used.add(&node.node_usage.used);
            used.deduct(&node.node_usage.used_by_daemons);
        }
        let zones: FxHashSet<_> =
            offers.bits().ones().map(|offer| &problem.places.offers[offer].offering.zone).collect();
        let rounding = problem.price(offers.bits().minimum()?).per_hour() * zones.len() as f64;
        Some(Floor {
            fractional: pack::floor(problem, offers, &problem.rooms.vector(&used)),
            rounding,
        })
    }

    /// A real pod that counts on room on the node.
    pub fn awaited_on(&self, node: usize) -> Option<&'a NamespacedName> {
        let mut guests = self.guests.get(&node)?.iter().map(|pod| &self.snapshot().pods[*pod]);
        guests.find(|pod| pod.role != Role::Placeholder).map(|pod| &pod.name)
    }

    fn pods_of(&self, node: usize) -> impl Iterator<Item = usize> {
        let bound = self.snapshot().movable.get(&node).map_or(0..0, |movable| movable.pods.clone());
        bound.chain(self.guests.get(&node).into_iter().flatten().copied())
    }

    /// Takes a node out for all later trials, if no pod needs it.
    pub fn drop_if_unused(&mut self, node: usize) -> bool {
        let is_stuck =
            self.snapshot().movable.get(&node).is_none_or(|movable| movable.stuck.is_some());
        let is_unused = !is_stuck && self.pods_of(node).next().is_none();
        if is_unused {
            self.base.remove(node, std::iter::empty());
        }
        is_unused
    }

    /// Makes later trials start from this one's outcome.
    pub fn accept(&mut self, Relocation { ledger, mut members }: Relocation<'p, 'a>) {
        let pods = &self.snapshot().pods;
        for (_, guests) in self
            .guests
            .range_mut(ledger.existing_bins())
            .filter(|(bin, _)| !ledger.is_closed(**bin))
        {
            guests.retain(|pod| pods[*pod].role != Role::Placeholder);
        }
        self.base = ledger;
        self.settle(|group| members.get_mut(&group)?.pop());
    }

    /// Each of `nodes` comes with its capacity, which its pool's limits get back.
    fn vacate(&self, nodes: &[(usize, &Resources)]) -> Result<Relocation<'p, 'a>, Stranded> {
        let (snapshot, mut ledger, mut members) =
            (self.snapshot(), self.base.clone(), BTreeMap::<_, Vec<_>>::new());
        for (node, capacity) in nodes {
            if let Some((pod, refusal)) =
                snapshot.movable.get(node).and_then(|movable| movable.stuck.as_ref())
            {
                return Err(Stranded { pod: pod.clone(), why: refusal.to_string() });
            }
            ledger.remove(
                *node,
                self.guests.get(node).into_iter().flatten().map(|pod| self.group_of[*pod]),
            );
            for pod in self.pods_of(*node) {
                ledger.left[self.group_of[pod]] += 1;
                members.entry(self.group_of[pod]).or_default().push(pod);
            }
            let own = snapshot.nodes[*node].labels.value(keys::NODE_POOL);
            if let Some(pool) = snapshot.pools.iter().position(|pool| Some(&*pool.name) == own) {
                ledger.problem.quotas.credit(&mut ledger.balance, pool, capacity);
            }
        }
        for pod in self.lift_placeholders(&mut ledger) {
            members.entry(self.group_of[pod]).or_default().push(pod);
        }
        Ok(Relocation { ledger, members })
    }

    fn check(
        &self,
        ledger: &Ledger,
        members: &BTreeMap<GroupId, Vec<usize>>,
    ) -> Result<(), Stranded> {
        let name = |pods: &[usize]| self.snapshot().pods[pods[0]].name.clone();
        if let Some((group, pods)) = members.iter().find(|(group, _)| ledger.left[**group] > 0) {
            return Err(Stranded {
                pod: name(pods),
                why: why::explain(ledger, *group, self.pool_masks).to_string(),
            });
        }
        let adds_domain = !ledger
            .problem
            .offers_adding_domains(ledger.new_bins().map(|bin| ledger.bin(bin).place))
            .is_empty();
        let spreads =
            |group: GroupId| ledger.problem.groups[group].sample.shape.must_spread_widely();
        match members.iter().find(|(group, _)| adds_domain && spreads(**group)) {
            Some((_, pods)) => Err(Stranded {
                pod: name(pods),
                why: "a new node would add a domain to its spread".into(),
            }),
            None => Ok(()),
        }
    }

    /// The cheapest way found that also holds when kube-scheduler places the pods. If the plan already costs
    /// `ceiling` or more, it is returned without a rehearsal.
    pub fn relocate(
        &self,
        nodes: &[(usize, &Resources)],
        effort: Effort,
        ceiling: Price,
    ) -> Result<Relocation<'p, 'a>, Stranded> {
        let Relocation { ledger: start, members } = self.vacate(nodes)?;
        let mut ledger = search::solve(start.clone(), effort);
        self.check(&ledger, &members)?;
        if ledger.price() < ceiling {
            let placeholders = members.values().flatten().filter(|pod| self.is_placeholder(**pod));
            let unseen: Vec<_> = placeholders.map(|pod| self.group_of[*pod]).collect();
            ledger = rehearsal::rehearse(&start, ledger, &self.emptiest, &unseen);
            self.check(&ledger, &members)?;
        }
        Ok(Relocation { ledger, members })
    }

    /// Any way to do without new nodes or, if none is found, one with them.
    pub fn verify(&self, nodes: &[(usize, &Resources)]) -> Result<Relocation<'p, 'a>, Stranded> {
        let mut scheduled = self.vacate(nodes)?;
        rehearsal::schedule(&mut scheduled.ledger, &self.emptiest);
        if scheduled.ledger.left.iter().all(|left| *left == 0) {
            return Ok(scheduled);
        }
        self.relocate(nodes, Effort::Quick, Price(0))
    }
}

impl<'a> Relocation<'_, 'a> {
    /// Of the new nodes.
    pub fn price(&self) -> Price {
        self.ledger.price()
    }

    pub fn launches(&self) -> impl Iterator<Item = (&'a InstanceType, &'a Offering)> {
        let offers = self
            .ledger
            .new_bins()
            .map(|bin| &self.ledger.problem.places.offers[self.ledger.bin(bin).place]);
        offers.map(|offer| (offer.instance_type, offer.offering))
    }

    /// The fewest spot sizes that one of the new spot nodes could be while it costs less than `margin` more.
    pub fn fewest_spot_sizes(&self, margin: Price) -> usize {
        let (ledger, Problem { places, rooms, .. }) = (&self.ledger, self.ledger.problem);
        let is_spot =
            |offer: usize| places.offers[offer].offering.capacity_type == CapacityType::Spot;
        let counts =
            ledger.new_bins().map(|bin| ledger.bin(bin)).filter(|bin| is_spot(bin.place)).map(
                |bin| {
                    let ceiling = places.offers[bin.place].price + margin;
                    let cheap = places
                        .offers_in(&bin.mask)
                        .take_while(|offer| places.offers[*offer].price < ceiling);
                    let fitting =
                        cheap.filter(|offer| is_spot(*offer) && fits(&bin.load, rooms.at(*offer)));
                    fitting
                        .map(|offer| &places.offers[offer].instance_type.name)
                        .collect::<FxHashSet<_>>()
                        .len()
                },
            );
        counts.min().unwrap_or(usize::MAX)
    }

    pub fn plan(&self) -> Plan {
        let mut members = self.members.clone();
        output::placements(&self.ledger, |group| members.get_mut(&group)?.pop())
    }
}
