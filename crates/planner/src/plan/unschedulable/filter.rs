//! Applies a pod's constraints to one NodePool's offers, one at a time, until no offer is left.
//!
//! The constraint that removes the last offer is reported as the reason why the pool cannot take
//! the pod. The pod's preferences are ignored, because they never keep it from a node.

use std::collections::BTreeSet;

use karpenter_capi_core::{
    catalog::azure::DiskTier,
    model::{
        Text, brief_list, keys,
        pod::NODE_NAME_FIELD,
        quantity::Amount,
        requirement::{Requirement, Requirements},
        taint::Toleration,
    },
    state::pools::PoolView,
};

use super::{OPT_IN_HINT, describe_left_out, pool};
use crate::plan::{
    ledger::{Ledger, RelaxedPod},
    problem::{
        PodClassId, Problem,
        capacity::{Dimension, fits},
        offers::is_opted_into,
        quotas::Quota,
        relaxation::daemon_conflict,
        targets::{SoftTaints, TargetId, TargetSet},
        topology::{RuleSource, TopologyRule},
    },
};

/// The constraints, in the order in which they are applied.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Constraint {
    Taints,
    NodeSelector,
    NodeAffinity,
    Volumes,
    Devices,
    DaemonSets,
    Requests,
    Topology,
    UnavailableOfferings,
    MinValues,
    Quotas,
}

type OfferTest<'l> = Box<dyn Fn(TargetId) -> bool + 'l>;

/// The offers that a constraint leaves are never listed, since a plan may have to explain thousands
/// of pods in hundreds of pools. It is enough to find one offer that passes.
pub struct OfferFilter<'l, 'p, 'a> {
    ledger: &'l Ledger<'p, 'a>,
    problem: &'p Problem<'a>,
    pod: RelaxedPod,
    pool: &'a PoolView,
    /// The pool's offers, cheapest first.
    offers: &'l [TargetId],
    /// The position of the first offer that meets every constraint in `passed`.
    first_left: usize,
    passed: Vec<(Constraint, OfferTest<'l>)>,
    /// The constraint that left no offer.
    pub failed: Option<Constraint>,
}

impl<'l, 'p, 'a> OfferFilter<'l, 'p, 'a> {
    pub fn new(
        ledger: &'l Ledger<'p, 'a>,
        class: PodClassId,
        pool: &'a PoolView,
        offers: &'l [TargetId],
    ) -> Self {
        let problem = ledger.problem;
        let pod = RelaxedPod::fully_relaxed(problem, class);
        Self { ledger, problem, pod, pool, offers, first_left: 0, passed: Vec::new(), failed: None }
    }

    /// Applies the constraints. The error describes the one that left no offer.
    pub fn run(&mut self) -> Result<(), String> {
        if self.offers.is_empty() {
            return Err(pool::apply_requirements(self.pool).why_empty);
        }
        let ledger = self.ledger;
        let Problem { targets, free, topology, quotas, classes, .. } = self.problem;
        let sample = classes[self.pod.class].sample;
        let shape = &sample.shape;
        let constraints = self.pod.constraints(self.problem);
        let requests = ledger.requests_with(self.pod.class, None);

        let tolerated = targets.tolerated_by(&shape.tolerations, SoftTaints::Ignore);
        let is_tolerated = move |offer| tolerated.contains(offer);
        self.keep(Constraint::Taints, is_tolerated, |this| {
            this.describe_taints(&shape.tolerations)
        })?;

        self.keep_meeting(Constraint::NodeSelector, std::slice::from_ref(&shape.node_selector))?;
        self.keep_meeting(Constraint::NodeAffinity, &shape.required_terms)?;
        if let Some(windows) = &self.problem.windows
            && let Some(closed) = windows.closed_to(shape, targets)
        {
            let is_open = |offer| !closed.contains(offer);
            self.keep(Constraint::NodeAffinity, is_open, |_| {
                format!("its nodes run Windows, and the pod does not select {}: windows", keys::OS)
            })?;
        }
        for terms in sample.volumes.iter().flat_map(|volumes| &volumes.placement) {
            self.keep_meeting(Constraint::Volumes, terms)?;
        }

        if let Some((id, demand)) = classes[self.pod.class].demand.zip(sample.devices.as_ref()) {
            let possible = &free.devices.targets_of(id).possible;
            self.keep(
                Constraint::Devices,
                |offer| possible.contains(offer),
                |this| {
                    let error = this.remaining().find_map(|offer| free.devices.error(id, offer));
                    error.cloned().unwrap_or_else(|| format!("no size is known to have {demand}"))
                },
            )?;
        }

        for (daemon, runs_on) in &free.daemons {
            let Some(conflict) = daemon_conflict(sample, daemon, topology) else { continue };
            let namespace = &daemon.identity.namespace;
            let lacks_daemon = |offer| !runs_on.contains(offer);
            self.keep(Constraint::DaemonSets, lacks_daemon, |_| {
                format!("the pod cannot share a node with a DaemonSet in {namespace}: {conflict}")
            })?;
        }

        let needed = requests.clone();
        let is_large_enough = move |offer| fits(&needed, free.at(offer));
        self.keep(Constraint::Requests, is_large_enough, |this| this.describe_requests(&requests))?;

        for rule in &constraints.rules {
            let satisfies = |offer| ledger.satisfies(rule, None, offer);
            self.keep(Constraint::Topology, satisfies, |_| describe_rule(rule))?;
        }

        // Everything else that narrows `allowed` has been applied by now.
        let allowed = &constraints.allowed;
        let is_allowed = |offer| allowed.contains(offer);
        self.keep(Constraint::UnavailableOfferings, is_allowed, Self::describe_unavailable)?;

        if !self.pool.min_values.is_empty() {
            let flexible = ledger.meeting_min_values(self.pod, targets.all_offers.clone());
            let is_flexible = move |offer| flexible.contains(offer);
            self.keep(Constraint::MinValues, is_flexible, |this| {
                this.describe_min_values(allowed, &requests)
            })?;
        }

        let is_affordable = |offer| quotas.affords(&ledger.balance, offer);
        self.keep(Constraint::Quotas, is_affordable, Self::describe_quota)
    }

    /// The offers that passed every constraint but the one that failed, if any did.
    pub fn remaining(&self) -> impl Iterator<Item = TargetId> {
        let offers = self.offers[self.first_left..].iter().copied();
        offers.filter(|offer| self.has_passed(*offer))
    }

    /// Each constraint that was applied, with the offers that it left.
    pub fn steps(&self) -> Vec<(Constraint, Vec<TargetId>)> {
        let mut left = self.offers.to_vec();
        let mut steps = Vec::new();
        for (constraint, passes) in &self.passed {
            left.retain(|offer| passes(*offer));
            steps.push((*constraint, left.clone()));
        }
        steps.extend(self.failed.map(|constraint| (constraint, Vec::new())));
        steps
    }

    /// Whether a failed run ended for lack of the cloud's capacity or quota.
    pub fn ended_in_shortage(&self) -> bool {
        match self.failed {
            Some(Constraint::UnavailableOfferings) => true,
            Some(Constraint::Quotas) => matches!(self.blocking_quota(), Some(Quota::Cloud(_))),
            _ => false,
        }
    }

    fn has_passed(&self, offer: TargetId) -> bool {
        self.passed.iter().all(|(_, passes)| passes(offer))
    }

    /// Keeps the offers that pass. If none does, `describe` gives the error.
    fn keep(
        &mut self,
        constraint: Constraint,
        passes: impl Fn(TargetId) -> bool + 'l,
        describe: impl FnOnce(&Self) -> String,
    ) -> Result<(), String> {
        let mut offers = self.offers[self.first_left..].iter();
        let Some(skipped) = offers.position(|offer| passes(*offer) && self.has_passed(*offer))
        else {
            self.failed = Some(constraint);
            return Err(describe(self));
        };
        self.first_left += skipped;
        self.passed.push((constraint, Box::new(passes)));
        Ok(())
    }

    /// Keeps the offers whose labels meet one of the `terms`.
    fn keep_meeting(
        &mut self,
        constraint: Constraint,
        terms: &[Requirements],
    ) -> Result<(), String> {
        let pod = self.problem.classes[self.pod.class].sample;
        let subject = match constraint {
            Constraint::Volumes if pod.gang.is_some() => "the pod, with its gang and its claims,",
            Constraint::Volumes if !pod.shape.resource_claims.is_empty() => "a claim of the pod",
            Constraint::Volumes => "a volume of the pod",
            _ => "the pod",
        };
        let meeting = self.problem.targets.meeting_any(terms);
        let meets = move |offer| meeting.contains(offer);
        self.keep(constraint, meets, |this| {
            let unmet: Vec<_> = terms.iter().filter_map(|term| this.describe_term(term)).collect();
            format!("{subject} needs {}", unmet.join(", or else "))
        })
    }

    fn describe_taints(&self, tolerations: &[Toleration]) -> String {
        let targets = &self.problem.targets;
        let untolerated: BTreeSet<_> = self
            .remaining()
            .flat_map(|offer| &targets.templates[targets.offers[offer].template].taints)
            .filter(|taint| taint.blocks_scheduling(tolerations))
            .collect();
        if !untolerated.is_empty() {
            return format!("the pod does not tolerate the taint {}", brief_list(untolerated));
        }
        let late: BTreeSet<_> = self
            .remaining()
            .flat_map(|offer| targets.offers[offer].late_taints())
            .filter(|taint| taint.blocks_scheduling(tolerations))
            .collect();
        format!(
            "the pod does not tolerate the taint {}, which the pool's last nodes got after they joined",
            brief_list(late)
        )
    }

    /// Describes the first of the term's requirements after which no offer is left.
    fn describe_term(&self, term: &Requirements) -> Option<String> {
        let targets = &self.problem.targets;
        let mut offers: Vec<_> = self.remaining().collect();
        for (key, requirement) in term.iter() {
            let meeting = targets.meeting(key, requirement);
            let left: Vec<_> = offers.iter().copied().filter(|it| meeting.contains(*it)).collect();
            if left.is_empty() {
                return Some(self.describe_requirement(key, requirement, &offers));
            }
            offers = left;
        }
        None
    }

    /// Describes a requirement that none of the `offers` meets.
    fn describe_requirement(
        &self,
        key: &Text,
        requirement: &Requirement,
        offers: &[TargetId],
    ) -> String {
        if key == DiskTier::FIELD {
            return if requirement.admits(Some(DiskTier::Premium.as_str())) {
                "a size with premium storage, and the pool offers none".into()
            } else {
                "a VM that takes ultra disks: a size with premium storage, and a template with \
                 additionalCapabilities.ultraSSDEnabled"
                    .into()
            };
        }
        let wanted = requirement.describe(key);
        if key == NODE_NAME_FIELD || key == keys::HOSTNAME {
            return format!(
                "a particular node ({}), which no new one can be",
                wanted.replace("field:", "matchFields ")
            );
        }
        if let Some(left_out) = describe_left_out(self.pool, key, requirement) {
            return format!("{wanted}, but {left_out}");
        }
        let mut instance_types =
            self.pool.instance_type_sets.iter().flat_map(|offered| offered.instance_types.iter());
        let needs_opt_in = instance_types.any(|instance_type| {
            !is_opted_into(self.pool, instance_type)
                && instance_type.labels.contains(key)
                && requirement.admits(instance_type.labels.value(key))
        });
        if needs_opt_in && !self.pool.requirements.contains(key) {
            return format!("{wanted}, but {OPT_IN_HINT}");
        }
        let column = self.problem.targets.label_column(key);
        let values: BTreeSet<_> = offers
            .iter()
            .filter_map(|offer| Some(&column.values[column.domain(*offer)?]))
            .collect();
        if values.is_empty() {
            format!("{wanted}, but the pool's nodes have no such label")
        } else {
            format!("{wanted}, but the pool offers {}", brief_list(values))
        }
    }

    fn describe_requests(&self, requests: &[i64]) -> String {
        let free = &self.problem.free;
        let mut requested = Vec::new();
        let mut too_large = Vec::new();
        for (index, (dimension, &amount)) in free.dimensions.iter().zip(requests).enumerate() {
            let wanted = match dimension {
                Dimension::Resource(name) => format!("{} {name}", Amount(amount)),
                Dimension::Devices(_) => format!("{} of its devices", Amount(amount)),
                Dimension::Volumes(driver) => {
                    format!("{} attached volumes of {driver}", Amount(amount))
                }
            };
            let most = self.remaining().map(|offer| free.at(offer)[index]).max().unwrap_or(0);
            if most < amount {
                too_large.push(if most <= 0 {
                    format!("{wanted}, and no size has any free")
                } else {
                    format!("{wanted}, and the largest size has {} free", Amount(most))
                });
            }
            if amount > 0 {
                requested.push(wanted);
            }
        }
        if too_large.is_empty() {
            format!("no one size has all of {} free", brief_list(requested))
        } else {
            format!("the pod needs {}", too_large.join(", and "))
        }
    }

    fn describe_unavailable(&self) -> String {
        let Problem { snapshot, targets, .. } = self.problem;
        let failure = self
            .remaining()
            .find_map(|offer| targets.why_unavailable(snapshot, &targets.offers[offer]));
        match failure {
            Some(failure) => format!("every size that fits failed to launch lately: {failure}"),
            // Nothing else narrows what a pod is allowed.
            None => "its nodes do not run the DaemonSet that the pod's affinity needs".into(),
        }
    }

    fn describe_min_values(&self, allowed: &TargetSet, requests: &[i64]) -> String {
        let unmet = self
            .remaining()
            .find_map(|offer| self.problem.unmet_min_values(offer, allowed, requests));
        let Some((key, wanted)) = unmet else { return String::new() };
        format!("too few sizes fit the pod for minValues {wanted} of {key}")
    }

    fn blocking_quota(&self) -> Option<&'p Quota> {
        self.remaining()
            .find_map(|offer| self.problem.quotas.blocking(&self.ledger.balance, offer, None))
    }

    fn describe_quota(&self) -> String {
        match self.blocking_quota() {
            Some(Quota::PoolLimit { resource, .. }) => format!(
                "another node would exceed its limit on {resource} (spec.limits: {})",
                self.pool.limits.amount(resource)
            ),
            Some(Quota::Reservation { id, .. }) => {
                format!("its capacity reservation {id} is used up")
            }
            Some(Quota::Cloud(index)) => {
                self.problem.snapshot.launch_limits.remaining_quotas[*index].why.clone()
            }
            Some(Quota::Ceiling(index)) => {
                self.problem.snapshot.launch_limits.ceilings[*index].why.clone()
            }
            // The same node can always be had without cover.
            Some(Quota::Commitment(_)) | None => String::new(),
        }
    }
}

fn describe_rule(rule: &TopologyRule) -> String {
    match rule.source {
        RuleSource::Spread(spread) => format!(
            "the pod's topology spread over {} (maxSkew {}, minDomains {}) allows no domain that \
             the pool can supply",
            spread.key, spread.max_skew, spread.min_domains
        ),
        RuleSource::Affinity(term) => format!(
            "the pod's affinity needs {} in its {}, and no new node can have that",
            term.pods, term.key
        ),
        RuleSource::AntiAffinity(term) => format!(
            "the pod's anti-affinity to {} rules out every {} that the pool can supply",
            term.pods, term.key
        ),
        RuleSource::InverseAntiAffinity(term) => format!(
            "other pods' anti-affinity to {} rules out every {} that the pool can supply",
            term.pods, term.key
        ),
        RuleSource::UnboundShare(share) => format!(
            "another pod decides the {} of {} {}, and this one cannot go there",
            share.key,
            share.kind.name(),
            share.claim.name()
        ),
        RuleSource::Guess(demand) => format!(
            "one node is launched first, to see whether its size has {demand}; this pod waits for that"
        ),
        RuleSource::HostPort(port) => format!("host port {port} is taken"),
    }
}
