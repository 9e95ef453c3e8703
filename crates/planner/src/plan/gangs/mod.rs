//! All or nothing: a gang gets its nodes only if enough of its pods have a place to start.
//!
//! The search knows nothing of gangs. Plans are simply made with and without them, the first gang
//! first, so one that cannot start takes nothing from a limit.

mod placement;

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use karpenter_capi_core::{
    model::{counted, pod::ShapeKey, requirement::Requirements},
    state::snapshot::{Gang, GangId, PendingPod, Role, Snapshot, UnsupportedPod},
};

use self::placement::{
    Domain, Placement, domain_of, given_placement, has_choice, in_service, not_on, only_on,
    outside, within,
};
use super::{PlacedOn, Plan, Unschedulable, plan_each_pod};

/// How often a gang that must share a zone or a size is planned again, to find further ones.
const MAX_ROUNDS: usize = 12;

#[derive(Clone)]
enum Verdict {
    Launch(Placement),
    /// Only this pod gets a node, to see whether that has the right devices.
    Probe(usize),
    Hold(String),
}

struct Admission<'a> {
    snapshot: &'a Snapshot,
    /// The snapshot with the pods of the latest trial.
    trial: Snapshot,
    /// The pods of each gang, as indexes into the snapshot's.
    members: Vec<Vec<usize>>,
    verdicts: Vec<Verdict>,
    /// How many pods of each gang must have a place. A booking needs as many as it has been found to have.
    needed: Vec<usize>,
    in_service: Vec<Requirements>,
    /// The nodes that hold the bookings that have been placed so far.
    booked_nodes: BTreeSet<&'a str>,
    /// For each gang, the nodes that it must keep to or keep off, because of a booking.
    fences: Vec<Option<Vec<Requirements>>>,
}

impl<'a> Admission<'a> {
    fn new(snapshot: &'a Snapshot) -> Self {
        let mut members = vec![Vec::new(); snapshot.gangs.len()];
        for (at, pod) in snapshot.pods.iter().enumerate() {
            if let Some(GangId(gang)) = pod.gang {
                members[gang as usize].push(at);
            }
        }
        let verdicts =
            snapshot.gangs.iter().map(|it| Verdict::Launch(given_placement(it))).collect();
        let needed = snapshot.gangs.iter().map(|gang| gang.needed).collect();
        Self {
            snapshot,
            trial: snapshot.clone(),
            members,
            verdicts,
            needed,
            in_service: in_service(snapshot),
            booked_nodes: BTreeSet::new(),
            fences: vec![None; snapshot.gangs.len()],
        }
    }

    fn confined(&self, pod: usize, placement: &Placement) -> PendingPod {
        let mut pod = self.snapshot.pods[pod].clone();
        let Some(GangId(at)) = pod.gang else { return pod };
        let gang = &self.snapshot.gangs[at as usize];
        let mut placement = placement.clone();
        placement.extend(self.fences[at as usize].clone());
        if !gang.may_launch && pod.role == Role::Booked {
            placement.push(self.in_service.clone());
            placement.extend(gang.booked_on.as_ref().map(|it| only_on(it.iter().map(|it| &**it))));
        }
        for terms in placement {
            pod.volumes.get_or_insert_default().placement.push(terms);
        }
        pod
    }

    /// Plans with the present verdicts. Of pods that are alike, those of the first gang get a place first.
    fn plan(&mut self) -> Plan {
        let pods = &self.snapshot.pods;
        let is_plain = |at: &usize| pods[*at].gang.is_none() && pods[*at].role != Role::Movable;
        let mut kept: Vec<_> = (0..pods.len()).filter(is_plain).collect();
        let mut trial_pods: Vec<_> = kept.iter().map(|at| pods[*at].clone()).collect();
        for (members, verdict) in self.members.iter().zip(&self.verdicts) {
            let (members, placement) = match verdict {
                Verdict::Launch(placement) => (&members[..], placement),
                Verdict::Probe(pod) => (std::slice::from_ref(pod), &Vec::new()),
                Verdict::Hold(_) => continue,
            };
            kept.extend(members);
            trial_pods.extend(members.iter().map(|at| self.confined(*at, placement)));
        }
        self.trial.pods = trial_pods;
        let mut plan = plan_each_pod(&self.trial);
        let of_claims = plan.claims.iter_mut().flat_map(|claim| &mut claim.pods);
        let placed = plan.placements.iter_mut().map(|(pod, _)| pod);
        for pod in of_claims.chain(placed).chain(&mut plan.guesses) {
            *pod = kept[*pod];
        }
        plan
    }

    fn is_of(&self, gang: usize, pod: usize) -> bool {
        self.snapshot.pods[pod].gang == Some(GangId(gang as u32))
    }

    fn placed(&self, plan: &Plan, gang: usize) -> usize {
        plan.placements.iter().filter(|(pod, _)| self.is_of(gang, *pod)).count()
    }

    /// Whether every gang that is to be launched can start.
    fn is_whole(&self, plan: &Plan) -> bool {
        let mut placed = vec![0; self.verdicts.len()];
        for GangId(gang) in
            plan.placements.iter().filter_map(|(pod, _)| self.snapshot.pods[*pod].gang)
        {
            placed[gang as usize] += 1;
        }
        let mut all = self.needed.iter().zip(&self.verdicts).zip(placed);
        all.all(|((needed, verdict), placed)| {
            !matches!(verdict, Verdict::Launch(_)) || placed >= *needed
        })
    }

    /// The plan with the gang added, or why that does not work.
    fn try_with(&mut self, gang: usize, placement: Placement) -> Result<Plan, Refusal> {
        self.verdicts[gang] = Verdict::Launch(placement);
        let mut plan = self.plan();
        if self.is_whole(&plan) {
            return Ok(plan);
        }
        if let Some(&pod) = plan.guesses.iter().find(|pod| self.is_of(gang, **pod)) {
            // A look is worth a node only if the gang could start were the guess right.
            self.trial.trusts_guesses = true;
            plan = self.plan();
            self.trial.trusts_guesses = false;
            if self.is_whole(&plan) {
                return Err(Refusal::NeedsProbe(pod));
            }
        }
        let placed = self.placed(&plan, gang);
        let names: BTreeSet<_> =
            self.members[gang].iter().map(|it| &self.snapshot.pods[*it].name).collect();
        let unplaced = plan.unplaced.iter().find(|(pod, _)| names.contains(pod));
        Err(Refusal::Lacks(match unplaced {
            Some(_) if !self.snapshot.gangs[gang].may_launch => {
                format!("the nodes have room for {placed}")
            }
            Some((_, why)) => format!("{placed} could have a node. For the others: {why}"),
            None => "earlier gangs need the room".into(),
        }))
    }

    /// The zones or sizes that the plan uses for the gang, the most used first.
    fn domains_in(&self, plan: &Plan, gang: usize) -> Vec<Domain> {
        let mut counts = BTreeMap::<_, usize>::new();
        for (_, place) in plan.placements.iter().filter(|(pod, _)| self.is_of(gang, *pod)) {
            let labels = match *place {
                PlacedOn::Existing(node) => &self.snapshot.nodes[node].labels,
                PlacedOn::New(claim) => &plan.claims[claim].labels,
            };
            *counts.entry(domain_of(&self.snapshot.gangs[gang], labels)).or_default() += 1;
        }
        let mut domains: Vec<_> = counts.keys().cloned().collect();
        domains.sort_by_key(|domain| Reverse(counts.get(domain)));
        domains
    }

    /// Tries the zones and sizes that a free plan uses. If none takes the whole gang, they are ruled
    /// out, and the next free plan shows others.
    fn try_in_one_domain(&mut self, at: usize) -> Result<Plan, Refusal> {
        let gang = &self.snapshot.gangs[at];
        let mut elsewhere = given_placement(gang);
        let mut first_refusal = None;
        for _ in 0..MAX_ROUNDS {
            let free = match self.try_with(at, elsewhere.clone()) {
                Ok(plan) => plan,
                Err(refusal) => return Err(first_refusal.unwrap_or(refusal)),
            };
            let domains = self.domains_in(&free, at);
            let mut whole = Vec::new();
            for domain in &domains {
                let placement = [given_placement(gang), within(gang, domain)].concat();
                if domains.len() == 1 && domain.contains(&None) {
                    // Nodes outside all zones get a label that their offers lack.
                    return Ok(free);
                }
                match self.try_with(at, placement.clone()) {
                    Ok(plan) => whole.push((plan, placement)),
                    Err(refusal) => _ = first_refusal.get_or_insert(refusal),
                }
                elsewhere.push(outside(gang, domain));
            }
            if let Some((plan, placement)) = whole.into_iter().min_by_key(|(it, _)| it.to_pay()) {
                self.verdicts[at] = Verdict::Launch(placement);
                return Ok(plan);
            }
        }
        Err(first_refusal
            .unwrap_or_else(|| Refusal::Lacks("no one zone or size takes them".into())))
    }

    fn try_gang(&mut self, at: usize) -> Result<Plan, Refusal> {
        let gang = &self.snapshot.gangs[at];
        let present = self.members[at].len();
        if present < gang.needed {
            let why = gang.problem.clone();
            return Err(Refusal::Lacks(
                why.unwrap_or_else(|| format!("only {present} of them exist")),
            ));
        }
        if has_choice(gang) && present > 0 {
            self.try_in_one_domain(at)
        } else {
            self.try_with(at, given_placement(gang))
        }
    }

    /// The search may hand a booked node to a gang that had other choices. That gang is then kept off
    /// the booked nodes.
    fn try_beside_bookings(&mut self, at: usize) -> Result<Plan, Refusal> {
        let sharing = self.try_gang(at);
        let placed = sharing.as_ref().ok().map(|plan| self.placed(plan, at));
        if self.booked_nodes.is_empty() || placed == Some(self.members[at].len()) {
            return sharing;
        }
        let verdict = self.verdicts[at].clone();
        self.fences[at] = Some(not_on(self.booked_nodes.iter().copied()));
        let apart = self.try_gang(at);
        if apart.as_ref().ok().map(|plan| self.placed(plan, at)) >= placed {
            return apart;
        }
        self.fences[at] = None;
        self.verdicts[at] = verdict;
        sharing
    }

    fn nodes_of(&self, plan: &Plan, at: usize) -> BTreeSet<&'a str> {
        let mut nodes = BTreeSet::new();
        for (pod, place) in &plan.placements {
            if let PlacedOn::Existing(node) = place
                && self.is_of(at, *pod)
            {
                nodes.extend(self.snapshot.nodes[*node].node.as_deref());
            }
        }
        nodes
    }

    /// Makes any further plan leave the bookings where this one has them.
    fn fence_bookings(&mut self, plan: &Plan) {
        let gangs = &self.snapshot.gangs;
        let (booked, others): (Vec<_>, Vec<_>) =
            (0..gangs.len()).partition(|at| gangs[*at].is_booked());
        for at in booked {
            self.settle_booking(plan, at);
        }
        for at in others {
            if !self.booked_nodes.is_empty()
                && self.nodes_of(plan, at).is_disjoint(&self.booked_nodes)
            {
                self.fences[at] = Some(not_on(self.booked_nodes.iter().copied()));
            }
        }
    }

    /// Ties a booking to the room that the plan has found for it.
    fn settle_booking(&mut self, plan: &Plan, at: usize) {
        let nodes = self.nodes_of(plan, at);
        self.needed[at] = self.placed(plan, at);
        // A pod that exists may still need a new node.
        if self.members[at].iter().all(|pod| self.snapshot.pods[*pod].role == Role::Booked) {
            self.fences[at] = Some(only_on(nodes.iter().copied()));
        }
        self.booked_nodes.extend(nodes);
    }

    /// What gangs have in common that fare alike. A queue often holds hundreds of copies of one job.
    fn likeness(&self, at: usize) -> Option<impl Ord + use<>> {
        let gang = &self.snapshot.gangs[at];
        let mut pods = BTreeMap::<_, usize>::new();
        for pod in self.members[at].iter().map(|pod| &self.snapshot.pods[*pod]) {
            if pod.volumes.is_some() || gang.problem.is_some() {
                return None;
            }
            let key =
                (ShapeKey::of(&pod.identity, &pod.shape), pod.devices.as_ref().map(Arc::as_ptr));
            *pods.entry(key).or_default() += 1;
        }
        Some((pods, gang.needed, gang.may_launch, gang.shared_keys.clone(), given_placement(gang)))
    }

    /// Settles every verdict, and returns the plan that goes with them.
    fn decide(&mut self) -> Plan {
        let gangs = &self.snapshot.gangs;
        if !gangs.iter().any(has_choice) {
            let plan = self.plan();
            let keeps_room = |at: usize| {
                !gangs[at].is_booked() || self.placed(&plan, at) == self.members[at].len()
            };
            if self.is_whole(&plan) && (0..gangs.len()).all(keeps_room) {
                return plan;
            }
        }
        self.verdicts.fill(Verdict::Hold(String::new()));
        let mut accepted = None;
        let mut refusals = BTreeMap::new();
        for (at, gang) in gangs.iter().enumerate() {
            let likeness = self.likeness(at);
            let known = likeness.as_ref().and_then(|it| refusals.get(it)).cloned();
            match known.map_or_else(|| self.try_beside_bookings(at), |why| Err(Refusal::Lacks(why)))
            {
                Ok(plan) => {
                    if gang.is_booked() {
                        self.settle_booking(&plan, at);
                    }
                    accepted = Some(plan);
                }
                Err(Refusal::NeedsProbe(pod)) => {
                    self.verdicts[at] = Verdict::Probe(pod);
                    let plan = self.plan();
                    if self.is_whole(&plan) {
                        accepted = Some(plan);
                    } else {
                        self.verdicts[at] =
                            Verdict::Hold(shortfall(gang, "earlier gangs need the room"));
                    }
                }
                Err(Refusal::Lacks(why)) => {
                    self.verdicts[at] = Verdict::Hold(shortfall(gang, &why));
                    refusals.extend(likeness.map(|it| (it, why)));
                }
            }
        }
        accepted.unwrap_or_else(|| self.plan())
    }
}

#[derive(Clone)]
enum Refusal {
    NeedsProbe(usize),
    Lacks(String),
}

fn shortfall(gang: &Gang, why: &str) -> String {
    let shared: Vec<_> = gang.shared_keys.iter().map(|key| format!(" of one {key}")).collect();
    let nodes =
        if shared.is_empty() { String::new() } else { format!(" on nodes{}", shared.join(" and")) };
    format!("{} needs {} together{nodes}, and {why}", gang.name, counted(gang.needed, "pod"))
}

pub(super) fn plan(snapshot: &Snapshot) -> Plan {
    let mut admission = Admission::new(snapshot);
    let mut plan = admission.decide();
    for (at, (members, verdict)) in admission.members.iter().zip(admission.verdicts).enumerate() {
        let (why, probe) = match verdict {
            Verdict::Launch(_) => continue,
            Verdict::Probe(pod) => {
                let why =
                    "one node is launched first, to see whether its size has the right devices";
                (shortfall(&snapshot.gangs[at], why), Some(pod))
            }
            Verdict::Hold(why) => (why, None),
        };
        let refusal = Arc::new(Unschedulable::Refused(UnsupportedPod::Gang(why.clone())));
        let left_out = members.iter().filter(|pod| Some(**pod) != probe);
        plan.unplaced
            .extend(left_out.map(|pod| (snapshot.pods[*pod].name.clone(), refusal.clone())));
        plan.held_gangs.push((GangId(at as u32), why));
    }
    plan.unplaced.sort_by(|(a, _), (b, _)| a.cmp(b));
    plan
}

/// The snapshot in which the pods of gangs that cannot start fit nowhere, so they keep no node alive.
pub(super) fn with_verdicts(snapshot: &Snapshot) -> Cow<'_, Snapshot> {
    if snapshot.gangs.is_empty() {
        return Cow::Borrowed(snapshot);
    }
    let mut admission = Admission::new(snapshot);
    let plan = admission.decide();
    admission.fence_bookings(&plan);
    let nowhere = vec![only_on([])];
    let mut pods = snapshot.pods.clone();
    for (members, verdict) in admission.members.iter().zip(&admission.verdicts) {
        for &pod in members {
            pods[pod] = match verdict {
                Verdict::Launch(placement) => admission.confined(pod, placement),
                Verdict::Probe(probe) if *probe == pod => continue,
                Verdict::Probe(_) | Verdict::Hold(_) => admission.confined(pod, &nowhere),
            };
        }
    }
    Cow::Owned(Snapshot { pods, ..admission.trial })
}
