//! All or nothing: a gang gets its nodes only if enough of its pods have a place to start.
//!
//! The search knows nothing of gangs. Plans are simply made with and without them, the first gang
//! first, so one that cannot start takes nothing from a limit.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use karpenter_capi_core::{
    model::{
        Text, counted, keys,
        labels::Labels,
        pod::{NODE_NAME_FIELD, ShapeKey},
        requirement::{Expression, Operator, Requirements},
    },
    state::snapshot::{Gang, GangId, PendingPod, Role, Snapshot, UnsupportedPod},
};

use super::{PlacedOn, Plan, Unschedulable, plan_each_pod, problem::targets::UNNAMED};

/// How often a gang that must share a zone or a size is planned again, to find further ones.
const MAX_ROUNDS: usize = 12;

/// The values of a gang's shared keys on one node.
type Domain = Vec<Option<Text>>;
/// A node must meet one term of each entry.
type Placement = Vec<Vec<Requirements>>;

#[derive(Clone)]
enum Verdict {
    Launch(Placement),
    /// Only this pod gets a node, to see whether that has the right devices.
    Probe(usize),
    Hold(String),
}

fn on_label(key: &str, value: Option<&Text>, [listed, absent]: [Operator; 2]) -> Expression {
    let operator = if value.is_some() { listed } else { absent };
    Expression { operator, ..Expression::among(key, value.cloned()) }
}

fn within(gang: &Gang, domain: &Domain) -> Placement {
    let pairs = gang.shared_keys.iter().zip(domain);
    let terms = pairs
        .map(|(key, value)| on_label(key, value.as_ref(), [Operator::In, Operator::DoesNotExist]));
    terms.map(|it| vec![Requirements::of(&[it])]).collect()
}

fn outside(gang: &Gang, domain: &Domain) -> Vec<Requirements> {
    let pairs = gang.shared_keys.iter().zip(domain);
    let terms = pairs
        .map(|(key, value)| on_label(key, value.as_ref(), [Operator::NotIn, Operator::Exists]));
    terms.map(|it| Requirements::of(&[it])).collect()
}

fn domain_of(gang: &Gang, labels: &Labels) -> Domain {
    // Azure gives the nodes outside all zones a fault domain as their zone, which no plan can choose.
    let is_chosen = |key: &str, value: &Text| key != keys::ZONE || value.parse::<u8>().is_err();
    gang.shared_keys
        .iter()
        .map(|key| labels.get(key).filter(|it| is_chosen(key, it)).cloned())
        .collect()
}

/// Where the gang's pods may go, before any zone or size is tried.
fn given_placement(gang: &Gang) -> Placement {
    let mut placement = Vec::new();
    if let Some(labels) = &gang.settled_on {
        let pinned = within(gang, &domain_of(gang, labels));
        placement
            .extend(pinned.into_iter().filter(|terms| terms.iter().all(|it| it.admit(labels))));
    }
    if !gang.may_launch {
        let named = on_label(NODE_NAME_FIELD, Some(&UNNAMED.into()), [Operator::NotIn; 2]);
        placement.push(vec![Requirements::of(&[named])]);
    }
    placement
}

fn has_choice(gang: &Gang) -> bool {
    !gang.shared_keys.is_empty() && gang.settled_on.is_none()
}

fn confined(pod: &PendingPod, placement: &Placement) -> PendingPod {
    let mut pod = pod.clone();
    if !placement.is_empty() {
        pod.volumes.get_or_insert_default().placement.extend_from_slice(placement);
    }
    pod
}

struct Admission<'a> {
    snapshot: &'a Snapshot,
    /// The snapshot with the pods of the latest trial.
    trial: Snapshot,
    /// The pods of each gang, as indexes into the snapshot's.
    members: Vec<Vec<usize>>,
    verdicts: Vec<Verdict>,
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
        Self { snapshot, trial: snapshot.clone(), members, verdicts }
    }

    /// Plans with the present verdicts. Of pods that are alike, those of the first gang get a place first.
    fn plan(&mut self) -> Plan {
        let pods = &self.snapshot.pods;
        let is_plain = |at: &usize| pods[*at].gang.is_none() && pods[*at].role != Role::Movable;
        let mut kept: Vec<_> = (0..pods.len()).filter(is_plain).collect();
        self.trial.pods = kept.iter().map(|at| pods[*at].clone()).collect();
        for (members, verdict) in self.members.iter().zip(&self.verdicts) {
            let (members, placement) = match verdict {
                Verdict::Launch(placement) => (&members[..], placement),
                Verdict::Probe(pod) => (std::slice::from_ref(pod), &Vec::new()),
                Verdict::Hold(_) => continue,
            };
            kept.extend(members);
            self.trial.pods.extend(members.iter().map(|at| confined(&pods[*at], placement)));
        }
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

    /// Whether every gang that is to be launched can start.
    fn is_whole(&self, plan: &Plan) -> bool {
        let mut placed = vec![0; self.verdicts.len()];
        for GangId(gang) in
            plan.placements.iter().filter_map(|(pod, _)| self.snapshot.pods[*pod].gang)
        {
            placed[gang as usize] += 1;
        }
        let mut all = self.snapshot.gangs.iter().zip(&self.verdicts).zip(placed);
        all.all(|((gang, verdict), placed)| {
            !matches!(verdict, Verdict::Launch(_)) || placed >= gang.needed
        })
    }

    /// The plan with the gang added, or why that does not work.
    fn try_with(&mut self, gang: usize, placement: Placement) -> Result<Plan, Refusal> {
        self.verdicts[gang] = Verdict::Launch(placement);
        let plan = self.plan();
        if self.is_whole(&plan) {
            return Ok(plan);
        }
        if let Some(pod) = plan.guesses.iter().find(|pod| self.is_of(gang, **pod)) {
            return Err(Refusal::NeedsProbe(*pod));
        }
        let placed = plan.placements.iter().filter(|(pod, _)| self.is_of(gang, *pod)).count();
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
        Some((pods, gang.needed, gang.shared_keys.clone(), given_placement(gang)))
    }

    /// Settles every verdict, and returns the plan that goes with them.
    fn decide(&mut self) -> Plan {
        let gangs = &self.snapshot.gangs;
        if !gangs.iter().any(has_choice) {
            let plan = self.plan();
            if self.is_whole(&plan) {
                return plan;
            }
        }
        self.verdicts.fill(Verdict::Hold(String::new()));
        let mut accepted = None;
        let mut refusals = BTreeMap::new();
        for (at, gang) in gangs.iter().enumerate() {
            let likeness = self.likeness(at);
            let known = likeness.as_ref().and_then(|it| refusals.get(it)).cloned();
            match known.map_or_else(|| self.try_gang(at), |why| Err(Refusal::Lacks(why))) {
                Ok(plan) => accepted = Some(plan),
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
    admission.decide();
    let Admission { mut trial, members, verdicts, .. } = admission;
    let nowhere = vec![vec![Requirements::of(&[Expression::among(NODE_NAME_FIELD, [""])])]];
    trial.pods.clone_from(&snapshot.pods);
    for (members, verdict) in members.iter().zip(&verdicts) {
        for &pod in members {
            trial.pods[pod] = match verdict {
                Verdict::Launch(placement) => confined(&snapshot.pods[pod], placement),
                Verdict::Probe(probe) if *probe == pod => continue,
                Verdict::Probe(_) | Verdict::Hold(_) => confined(&snapshot.pods[pod], &nowhere),
            };
        }
    }
    Cow::Owned(trial)
}
