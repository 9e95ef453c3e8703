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
    capi::failure::LaunchError,
    catalog::{InstanceType, InstanceTypes, Offering},
    model::{
        Text,
        duration::{Period, after},
    },
};

const MINUTE: Duration = Duration::from_secs(60);
const USUAL_BACKOFF: Duration = Duration::from_secs(10 * 60);
const MAX_BACKOFF: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_PROBE_PAUSE: Duration = Duration::from_secs(30 * 60);
/// A failure that comes back within this time after its back-off doubles it.
const MEMORY: Duration = Duration::from_secs(6 * 60 * 60);
const FAILURES_THAT_STOP: i32 = 3;
/// Keeps the NodeClass small.
const MAX_SHORTAGES: usize = 200;

/// The vCPUs that our other claims have of a quota.
#[derive(Clone, Copy)]
pub struct HeldCpus {
    /// Those whose machine the cloud is known to have accepted.
    pub granted: i64,
    pub all: i64,
}

impl StoredBackoff {
    fn new(now: Timestamp) -> Self {
        Self {
            since: stored_time(now),
            until: stored_time(now),
            strikes: 0,
            message: String::new(),
        }
    }

    pub fn holds_at(&self, now: Timestamp) -> bool {
        now < self.until.0
    }

    /// The failures of one burst count once.
    fn strike(&mut self, [first, longest]: [Duration; 2], message: &str, now: Timestamp) {
        if !self.holds_at(now) {
            let wait = first.saturating_mul(1 << self.strikes.clamp(0, 16)).min(longest.max(first));
            (self.since, self.until) = (stored_time(now), stored_time(after(now, wait)));
            (self.strikes, self.message) = (self.strikes.saturating_add(1), message.into());
        }
    }
}

impl OfferingScope {
    /// For a cause that is unknown, only the size and capacity type that failed.
    fn of(
        rule: Option<&FailureRule>,
        ChosenOffering { menu, instance_type, offering, .. }: &ChosenOffering,
    ) -> Self {
        let rules_out = rule.map(|rule| rule.rules_out);
        let family =
            instance_type.quota.family.clone().filter(|_| rules_out == Some(FailureScope::Size));
        Self {
            instance_type: (rules_out != Some(FailureScope::Subnet))
                .then(|| instance_type.name.clone()),
            min_cpus: family.as_ref().map(|_| instance_type.quota.cpus),
            quota_family: family,
            zone: offering.zone.clone().filter(|_| rule.is_some_and(|rule| rule.this_zone_only)),
            capacity_type: rule
                .is_none_or(|rule| !rule.all_capacity_types)
                .then_some(offering.capacity_type),
            blueprint: (rules_out == Some(FailureScope::SizeFromTemplate))
                .then(|| menu.blueprint.clone()),
            subnet: (rules_out == Some(FailureScope::Subnet)).then(|| menu.subnet.clone()),
        }
    }

    pub fn covers(&self, menu: &InstanceTypes, size: &InstanceType, offering: &Offering) -> bool {
        let is_larger_kin = || {
            self.quota_family.is_some()
                && self.quota_family == size.quota.family
                && Some(size.quota.cpus) >= self.min_cpus
        };
        // A shortage of the open market does not touch what is reserved.
        let is_exempt = offering.capacity_type == CapacityType::Reserved
            && self.subnet.is_none()
            && self.blueprint.is_none();
        self.instance_type.as_ref().is_none_or(|name| *name == size.name || is_larger_kin())
            && self.zone.as_ref().is_none_or(|zone| offering.zone.as_ref() == Some(zone))
            && self.capacity_type.map_or(!is_exempt, |it| it == offering.capacity_type)
            && self.blueprint.as_ref().is_none_or(|name| *name == menu.blueprint)
            && self.subnet.as_ref().is_none_or(|name| *name == menu.subnet)
    }
}

impl FailingBlueprint {
    pub fn is_stopped(&self) -> bool {
        self.failures >= FAILURES_THAT_STOP
    }

    pub fn explanation(&self) -> String {
        format!(
            "launches from {} are stopped, as its last {} nodes failed to come up ({}); one at a time is tried until \
             one does, or the templates or the NodeClass change",
            self.name, self.failures, self.setback.message
        )
    }
}

fn find_or_add<T>(all: &mut Vec<T>, is_it: impl Fn(&T) -> bool, new: impl FnOnce() -> T) -> &mut T {
    let at = all.iter().position(is_it).unwrap_or_else(|| {
        all.push(new());
        all.len() - 1
    });
    &mut all[at]
}

/// The vCPUs that we can have of a quota that has just refused `asked` more. It is always less than was tried.
fn allowance(refusal: &LaunchError, holding: HeldCpus, asked: i64) -> i64 {
    match refusal.figures.filter(|it| it.limit.saturating_sub(it.used) < asked) {
        // Which of our machines the cloud has counted is unknown. If too many are taken for it, the next error says so.
        Some(figures) => (figures.limit - figures.used + holding.all.min(figures.used)).max(0),
        None => holding.granted,
    }
}

impl Learned {
    /// `holding` is asked for the quota family, or for `None` if all families count together.
    pub fn note_refusal(
        &mut self,
        refusal: &LaunchError,
        choice: &ChosenOffering,
        holding: impl Fn(Option<&Text>) -> HeldCpus,
        now: Timestamp,
    ) {
        let (rule, capacity_type, draw) =
            (refusal.rule.as_ref(), choice.offering.capacity_type, &choice.instance_type.quota);
        let first = rule.and_then(|it| {
            it.spot_backoff
                .as_ref()
                .filter(|_| capacity_type == CapacityType::Spot)
                .or(it.backoff.as_ref())
        });
        let waits = [
            first.and_then(Period::length).unwrap_or(USUAL_BACKOFF).max(Duration::from_secs(2)),
            MAX_BACKOFF,
        ];
        let family = match rule.map(|rule| rule.rules_out) {
            Some(FailureScope::TotalQuota) if draw.cpus > 0 => None,
            Some(FailureScope::FamilyQuota) if draw.family.is_some() => draw.family.clone(),
            _ => {
                return self.rule_out(
                    OfferingScope::of(rule, choice),
                    choice,
                    waits,
                    &refusal.message,
                    now,
                );
            }
        };
        let cpus = allowance(refusal, holding(family.as_ref()), draw.cpus);
        let is_it =
            |quota: &LearnedQuota| (quota.capacity_type, &quota.family) == (capacity_type, &family);
        let new = || LearnedQuota {
            capacity_type,
            family: family.clone(),
            cpus,
            setback: StoredBackoff::new(now),
        };
        let quota = find_or_add(&mut self.quotas, is_it, new);
        quota.cpus = if quota.setback.holds_at(now) { quota.cpus.min(cpus) } else { cpus };
        quota.setback.strike(waits, &refusal.message, now);
    }

    fn rule_out(
        &mut self,
        mut scope: OfferingScope,
        choice: &ChosenOffering,
        waits: [Duration; 2],
        message: &str,
        now: Timestamp,
    ) {
        if !scope.covers(choice.menu, choice.instance_type, choice.offering) {
            scope.capacity_type = Some(choice.offering.capacity_type);
        }
        let new = || UnavailableOffering { scope: scope.clone(), setback: StoredBackoff::new(now) };
        find_or_add(&mut self.shortages, |it| it.scope == scope, new)
            .setback
            .strike(waits, message, now);
        if self.shortages.len() > MAX_SHORTAGES {
            self.shortages.sort_by_key(|it| std::cmp::Reverse(it.setback.since.0));
            self.shortages.pop();
        }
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
            setback: StoredBackoff::new(now),
        };
        let failing = find_or_add(&mut self.failing_blueprints, |it| it.name == *name, new);
        let was_stopped = failing.is_stopped();
        failing.failures = failing.failures.saturating_add(1);
        if !was_stopped {
            // The first probe may go at once.
            failing.setback = StoredBackoff { message: why.into(), ..StoredBackoff::new(now) };
        } else if launched >= failing.setback.since.0 {
            failing.setback.strike([MINUTE, MAX_PROBE_PAUSE], why, now);
        }
    }

    /// A node has come up, so its templates work, and a shortage that has lapsed is really over.
    pub fn note_good_start(
        &mut self,
        ChosenOffering { menu, instance_type, offering, .. }: &ChosenOffering,
        now: Timestamp,
    ) {
        self.failing_blueprints.retain(|it| it.name != menu.blueprint);
        self.shortages.retain(|it| {
            it.setback.holds_at(now) || !it.scope.covers(menu, instance_type, offering)
        });
    }

    /// Drops what is too old to matter, and what was learned up to `forget_before`.
    pub fn prune(&mut self, forget_before: Option<Timestamp>, now: Timestamp) {
        let is_recent =
            |since: Timestamp| forget_before.is_none_or(|moment| moment < since || now < moment);
        let matters = |setback: &StoredBackoff| {
            is_recent(setback.since.0) && now < after(setback.until.0, MEMORY)
        };
        self.shortages.retain(|it| matters(&it.setback));
        self.quotas.retain(|it| matters(&it.setback));
        self.failing_blueprints
            .retain(|it| matters(&it.setback) || it.is_stopped() && is_recent(it.setback.since.0));
        self.measurements.retain(|it| is_recent(it.since.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capi::failure::QuotaFigures;

    fn at(minute: i64) -> Timestamp {
        Timestamp::from_second(minute * 60).unwrap()
    }

    #[test]
    fn a_backoff_doubles_only_when_the_failure_returns_after_it() {
        let mut setback = StoredBackoff::new(at(0));
        let mut until = |minute| {
            setback.strike([USUAL_BACKOFF, USUAL_BACKOFF * 3], "", at(minute));
            setback.until.0.as_second() / 60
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
            let refusal = LaunchError { message: String::new(), rule: None, figures };
            assert_eq!(allowance(&refusal, HeldCpus { granted, all }, 8), expected, "{figures:?}");
        }
    }

    #[test]
    fn three_failures_stop_a_blueprint_and_only_failed_probes_lengthen_the_pause() {
        let (mut learned, name) = (Learned::default(), Text::from("workers"));
        let mut fail = |edition: &str, launched, now| {
            learned.note_failed_start(&name, &edition.into(), at(launched), "", at(now));
            (
                learned.failing_blueprints[0].is_stopped(),
                learned.failing_blueprints[0].setback.until.0.as_second() / 60 - now,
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
