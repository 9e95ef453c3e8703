//! How a failed or a good launch changes what a NodeClass has learned.

use std::time::Duration;

use jiff::Timestamp;

use super::pools::ChosenOffering;
use crate::{
    api::{
        catalog::CapacityType,
        condition::stored_time,
        learned::{
            FailingBlueprint, Learned, LearnedQuota, OfferingScope, StoredBackoff,
            UnavailableOffering,
        },
        profile::{FailureRule, FailureScope},
    },
    capi::failure::{LaunchError, QuotaFigures},
    catalog::{InstanceType, InstanceTypes, Offering},
    model::{
        Text,
        duration::{Period, after},
    },
};

const DEFAULT_BACKOFF: Duration = Duration::from_secs(10 * 60);
const MIN_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(24 * 60 * 60);
/// This outlasts the timeouts of the next launch, so that a third one goes to a third size.
const SUSPICION: Duration = Duration::from_hours(1);
const MIN_PROBE_DELAY: Duration = Duration::from_secs(60);
const MAX_PROBE_DELAY: Duration = Duration::from_secs(30 * 60);
/// A failure that comes back within this time after its back-off has ended doubles the back-off.
const BACKOFF_RESET_DELAY: Duration = Duration::from_secs(6 * 60 * 60);
/// Launches from a blueprint stop when this many of its nodes in a row have failed to come up.
const MAX_FAILED_STARTS: i32 = 3;
/// This limit keeps the NodeClass small.
const MAX_UNAVAILABLE_OFFERINGS: usize = 200;

/// The vCPUs that our other claims use of a quota.
#[derive(Clone, Copy)]
pub struct HeldCpus {
    /// The vCPUs of the machines that the cloud is known to have accepted.
    pub granted: i64,
    pub all: i64,
}

impl StoredBackoff {
    pub(super) fn new(now: Timestamp) -> Self {
        Self {
            since: stored_time(now),
            until: stored_time(now),
            strikes: 0,
            message: String::new(),
        }
    }

    pub fn is_active(&self, now: Timestamp) -> bool {
        now < self.until.0
    }

    /// Starts a back-off of `initial`, doubled for each earlier failure up to `max`. Failures
    /// during a back-off are ignored, so that a burst counts once.
    pub(super) fn record_failure(
        &mut self,
        initial: Duration,
        max: Duration,
        message: &str,
        now: Timestamp,
    ) {
        if self.is_active(now) {
            return;
        }
        let delay = initial.saturating_mul(1 << self.strikes.clamp(0, 16)).min(max.max(initial));
        self.since = stored_time(now);
        self.until = stored_time(after(now, delay));
        self.strikes = self.strikes.saturating_add(1);
        self.message = message.into();
    }
}

impl OfferingScope {
    /// What a failure rules out. If its cause is unknown, that is only the instance type and
    /// capacity type that failed.
    fn of(rule: Option<&FailureRule>, chosen: &ChosenOffering) -> Self {
        let ChosenOffering { instance_type_set, instance_type, offering, .. } = chosen;
        let mut scope = Self {
            instance_type: Some(instance_type.name.clone()),
            capacity_type: Some(offering.capacity_type),
            ..Self::default()
        };
        let Some(rule) = rule else { return scope };
        if rule.this_zone_only
            || (rule.this_zone_only_if_unknown && instance_type_set.are_zones_assumed)
        {
            scope.zone = offering.zone.clone();
        }
        if rule.all_capacity_types {
            scope.capacity_type = None;
        }
        match rule.rules_out {
            FailureScope::Size => {
                if let Some(family) = &instance_type.quota.family {
                    scope.quota_family = Some(family.clone());
                    scope.min_cpus = Some(instance_type.quota.cpus);
                }
            }
            FailureScope::SizeFromTemplate => {
                scope.blueprint = Some(instance_type_set.blueprint.clone());
            }
            FailureScope::Subnet => {
                scope.instance_type = None;
                scope.subnet = Some(instance_type_set.subnet.clone());
            }
            _ => {}
        }
        scope
    }

    pub fn covers(
        &self,
        instance_type_set: &InstanceTypes,
        size: &InstanceType,
        offering: &Offering,
    ) -> bool {
        let is_larger_in_family = || {
            self.quota_family.is_some()
                && self.quota_family == size.quota.family
                && Some(size.quota.cpus) >= self.min_cpus
        };
        // A lack of unreserved capacity does not affect reservations.
        let is_exempt = offering.capacity_type == CapacityType::Reserved
            && self.subnet.is_none()
            && self.blueprint.is_none();
        self.instance_type.as_ref().is_none_or(|name| *name == size.name || is_larger_in_family())
            && self.zone.as_ref().is_none_or(|zone| offering.zone.as_ref() == Some(zone))
            && self.capacity_type.map_or(!is_exempt, |it| it == offering.capacity_type)
            && self.blueprint.as_ref().is_none_or(|name| *name == instance_type_set.blueprint)
            && self.subnet.as_ref().is_none_or(|name| *name == instance_type_set.subnet)
    }
}

impl FailingBlueprint {
    pub fn is_stopped(&self) -> bool {
        self.failures >= MAX_FAILED_STARTS
    }

    pub fn explanation(&self) -> String {
        format!(
            "launches from {} are stopped, as its last {} nodes failed to come up ({}); one at a \
             time is tried until one does, or the templates or the NodeClass change",
            self.name, self.failures, self.backoff.message
        )
    }
}

pub(super) fn find_or_add<T>(
    all: &mut Vec<T>,
    is_match: impl Fn(&T) -> bool,
    new: impl FnOnce() -> T,
) -> &mut T {
    let position = all.iter().position(is_match).unwrap_or(all.len());
    if position == all.len() {
        all.push(new());
    }
    &mut all[position]
}

fn keep_newest(all: &mut Vec<UnavailableOffering>) {
    if all.len() > MAX_UNAVAILABLE_OFFERINGS {
        all.sort_by_key(|it| std::cmp::Reverse(it.backoff.since.0));
        all.pop();
    }
}

/// The vCPUs that we can have of a quota that has just refused `requested` more. The result is
/// always less than was tried.
fn usable_cpus(error: &LaunchError, held: HeldCpus, requested: i64) -> i64 {
    match error.figures {
        // It is unknown which of our machines the cloud has counted. If this assumes too many, the
        // next error corrects it.
        Some(QuotaFigures { limit, used }) if limit.saturating_sub(used) < requested => {
            (limit - used + held.all.min(used)).max(0)
        }
        _ => held.granted,
    }
}

fn initial_backoff(rule: Option<&FailureRule>, capacity_type: CapacityType) -> Duration {
    let period = rule.and_then(|rule| match &rule.spot_backoff {
        Some(period) if capacity_type == CapacityType::Spot => Some(period),
        _ => rule.backoff.as_ref(),
    });
    period.and_then(Period::length).unwrap_or(DEFAULT_BACKOFF).max(MIN_BACKOFF)
}

impl Learned {
    /// Records a launch that the provider has refused. `held_cpus` is called with the quota family,
    /// or with `None` if all families count together.
    pub fn note_launch_error(
        &mut self,
        error: &LaunchError,
        chosen: &ChosenOffering,
        held_cpus: impl Fn(Option<&Text>) -> HeldCpus,
        now: Timestamp,
    ) {
        let rule = error.rule.as_ref();
        let capacity_type = chosen.offering.capacity_type;
        let draw = &chosen.instance_type.quota;
        let family = match rule.map(|rule| rule.rules_out) {
            Some(FailureScope::TotalQuota) if draw.cpus > 0 => None,
            Some(FailureScope::FamilyQuota) if draw.family.is_some() => draw.family.clone(),
            _ => {
                self.mark_unavailable(error, chosen, now);
                return;
            }
        };
        let cpus = usable_cpus(error, held_cpus(family.as_ref()), draw.cpus);
        let is_match =
            |quota: &LearnedQuota| quota.capacity_type == capacity_type && quota.family == family;
        let new = || LearnedQuota {
            capacity_type,
            family: family.clone(),
            cpus,
            backoff: StoredBackoff::new(now),
        };
        let quota = find_or_add(&mut self.quotas, is_match, new);
        quota.cpus = if quota.backoff.is_active(now) { quota.cpus.min(cpus) } else { cpus };
        let backoff = initial_backoff(rule, capacity_type);
        quota.backoff.record_failure(backoff, MAX_BACKOFF, &error.message, now);
    }

    fn mark_unavailable(&mut self, error: &LaunchError, chosen: &ChosenOffering, now: Timestamp) {
        let rule = error.rule.as_ref();
        let capacity_type = chosen.offering.capacity_type;
        let mut scope = OfferingScope::of(rule, chosen);
        // A scope for all capacity types leaves out reservations, but must cover what has failed.
        if !scope.covers(chosen.instance_type_set, chosen.instance_type, chosen.offering) {
            scope.capacity_type = Some(capacity_type);
        }
        if rule.is_some_and(|rule| rule.this_zone_only_if_unknown) {
            self.widen_to_all_zones(&mut scope, chosen, now);
        }
        let new = || UnavailableOffering { scope: scope.clone(), backoff: StoredBackoff::new(now) };
        let unavailable = find_or_add(&mut self.shortages, |it| it.scope == scope, new);
        let backoff = initial_backoff(rule, capacity_type);
        unavailable.backoff.record_failure(backoff, MAX_BACKOFF, &error.message, now);
        keep_newest(&mut self.shortages);
    }

    /// Once a size has been refused in each of its zones, one entry takes the place of theirs.
    fn widen_to_all_zones(
        &mut self,
        scope: &mut OfferingScope,
        chosen: &ChosenOffering,
        now: Timestamp,
    ) {
        let in_zone = |zone: &Option<Text>| OfferingScope { zone: zone.clone(), ..scope.clone() };
        let is_refused_in = |zone: &Option<Text>| {
            let mut active = self.shortages.iter().filter(|it| it.backoff.is_active(now));
            *zone == scope.zone
                || active.any(|it| it.scope == in_zone(zone) || it.scope == in_zone(&None))
        };
        let offerings = chosen.instance_type.offerings.iter();
        let mut alike = offerings.filter(|it| it.capacity_type == chosen.offering.capacity_type);
        if alike.all(|offering| is_refused_in(&offering.zone)) {
            self.shortages
                .retain(|it| it.scope.zone.is_none() || it.scope != in_zone(&it.scope.zone));
            scope.zone = None;
        }
    }

    /// A launch has come to nothing, and nothing says whether its size or its zone is to blame.
    pub fn note_suspect(&mut self, chosen: &ChosenOffering, why: &str, now: Timestamp) {
        let scope = OfferingScope {
            zone: chosen.offering.zone.clone(),
            blueprint: Some(chosen.instance_type_set.blueprint.clone()),
            ..OfferingScope::of(None, chosen)
        };
        let new = || UnavailableOffering { scope: scope.clone(), backoff: StoredBackoff::new(now) };
        let suspect = find_or_add(&mut self.suspects, |it| it.scope == scope, new);
        suspect.backoff.record_failure(SUSPICION, MAX_BACKOFF, why, now);
        keep_newest(&mut self.suspects);
    }

    /// A node of this blueprint, whose claim was made at `launched`, has been given up.
    pub fn note_failed_start(
        &mut self,
        name: &Text,
        edition: &Text,
        launched: Timestamp,
        why: &str,
        now: Timestamp,
    ) {
        self.failing_blueprints.retain(|it| it.name != *name || it.edition == *edition);
        let new = || FailingBlueprint {
            name: name.clone(),
            edition: edition.clone(),
            failures: 0,
            backoff: StoredBackoff::new(now),
        };
        let failing = find_or_add(&mut self.failing_blueprints, |it| it.name == *name, new);
        let was_stopped = failing.is_stopped();
        failing.failures = failing.failures.saturating_add(1);
        if !was_stopped {
            // The first probe may go at once.
            failing.backoff = StoredBackoff { message: why.into(), ..StoredBackoff::new(now) };
        } else if launched >= failing.backoff.since.0 {
            failing.backoff.record_failure(MIN_PROBE_DELAY, MAX_PROBE_DELAY, why, now);
        }
    }

    /// A node has come up, so its templates work, and its offering is really available again if its
    /// back-off has ended.
    pub fn note_good_start(
        &mut self,
        ChosenOffering { instance_type_set, instance_type, offering, .. }: &ChosenOffering,
        now: Timestamp,
    ) {
        self.failing_blueprints.retain(|it| it.name != instance_type_set.blueprint);
        self.suspects.retain(|it| !it.scope.covers(instance_type_set, instance_type, offering));
        self.shortages.retain(|it| {
            it.backoff.is_active(now)
                || !it.scope.covers(instance_type_set, instance_type, offering)
        });
    }

    /// Drops what is too old to matter, and what was learned up to `forget_before`.
    pub fn prune(&mut self, forget_before: Option<Timestamp>, now: Timestamp) {
        let is_recent =
            |since: Timestamp| forget_before.is_none_or(|moment| moment < since || now < moment);
        let matters = |backoff: &StoredBackoff| {
            is_recent(backoff.since.0) && now < after(backoff.until.0, BACKOFF_RESET_DELAY)
        };
        self.shortages.retain(|it| matters(&it.backoff));
        self.quotas.retain(|it| matters(&it.backoff));
        self.failing_blueprints
            .retain(|it| matters(&it.backoff) || it.is_stopped() && is_recent(it.backoff.since.0));
        self.measurements.retain(|it| is_recent(it.since.0));
        self.devices.retain(|it| is_recent(it.since.0));
        self.suspects.retain(|it| matters(&it.backoff));
        self.stuck_pods.retain(|it| is_recent(it.backoff.since.0));
        self.interruptions.retain(|it| is_recent(it.last.0) && it.risk_at(now) > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(minute: i64) -> Timestamp {
        Timestamp::from_second(minute * 60).unwrap()
    }

    #[test]
    fn a_backoff_doubles_only_when_the_failure_returns_after_it() {
        let mut backoff = StoredBackoff::new(at(0));
        let mut until = |minute| {
            backoff.record_failure(DEFAULT_BACKOFF, DEFAULT_BACKOFF * 3, "", at(minute));
            backoff.until.0.as_second() / 60
        };
        assert_eq!([0, 5, 10, 29, 30, 60].map(&mut until), [10, 10, 30, 30, 60, 90]);
    }

    #[test]
    fn a_quota_leaves_us_what_others_do_not_use_and_never_what_was_refused() {
        let cases = [
            (Some((16, 16)), (8, 72), 16),
            (Some((100, 96)), (16, 16), 20),
            (Some((0, 0)), (0, 40), 0),
            (Some((10, 40)), (0, 8), 0),
            (Some((100, 0)), (16, 40), 16),
            (None, (16, 40), 16),
        ];
        for (figures, (granted, all), expected) in cases {
            let figures = figures.map(|(limit, used)| QuotaFigures { limit, used });
            let error = LaunchError { message: String::new(), rule: None, figures };
            assert_eq!(usable_cpus(&error, HeldCpus { granted, all }, 8), expected, "{figures:?}");
        }
    }

    #[test]
    fn three_failures_stop_a_blueprint_and_only_failed_probes_lengthen_the_pause() {
        let mut learned = Learned::default();
        let name = Text::from("workers");
        let mut fail = |edition: &str, launched, now| {
            learned.note_failed_start(&name, &edition.into(), at(launched), "", at(now));
            (
                learned.failing_blueprints[0].is_stopped(),
                learned.failing_blueprints[0].backoff.until.0.as_second() / 60 - now,
            )
        };
        let outcomes = [
            ("a", 0, 15),
            ("a", 0, 15),
            ("a", 0, 15),
            ("a", 0, 16),
            ("a", 16, 31),
            ("a", 32, 47),
            ("b", 50, 65),
        ];
        let expected =
            [(false, 0), (false, 0), (true, 0), (true, -1), (true, 1), (true, 2), (false, 0)];
        assert_eq!(outcomes.map(|(edition, launched, now)| fail(edition, launched, now)), expected);
    }
}
