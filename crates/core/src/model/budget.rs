//! Disruption budgets: how many of a pool's nodes may be disrupted at a given moment.

use std::{str::FromStr, time::Duration};

use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use jiff::{Timestamp, tz::TimeZone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::duration::after;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum DisruptionReason {
    Underutilized,
    Empty,
    Drifted,
}

impl std::fmt::Display for DisruptionReason {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(match self {
            Self::Empty => "Empty",
            Self::Drifted => "Drifted",
            Self::Underutilized => "Underutilized",
        })
    }
}

impl DisruptionReason {
    pub const ALL: [Self; 3] = [Self::Underutilized, Self::Empty, Self::Drifted];
}

/// The `nodes` field of a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BudgetNodes {
    Count(usize),
    Percent(usize),
}

impl FromStr for BudgetNodes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(digits) = text.strip_suffix('%') {
            if let Ok(percent @ 0..=100) = digits.parse() {
                return Ok(Self::Percent(percent));
            }
        } else if let Ok(count) = text.parse() {
            return Ok(Self::Count(count));
        }
        Err(format!("{text:?} is neither a count nor a percentage up to 100%"))
    }
}

/// When a budget is active: for `duration` from each time that `schedule` names, in UTC.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    schedule: Cron,
    duration: Duration,
}

impl Window {
    pub fn new(schedule: &str, duration: Duration) -> Result<Self, String> {
        let pattern = if schedule == "@midnight" { "@daily" } else { schedule };
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            .sloppy_ranges(true);
        match parser.build().parse(pattern) {
            Ok(schedule) => Ok(Self { schedule, duration }),
            Err(_) => Err(format!(
                "{schedule:?} is not a cron schedule; write the minute (0-59), hour (0-23), day, \
                 month and weekday in UTC, with no time zone, such as \"0 9 * * 1-5\""
            )),
        }
    }

    fn is_active(&self, now: Timestamp) -> bool {
        self.active_until(now).is_some()
    }

    /// When the earliest of the periods that cover `now` ends.
    fn active_until(&self, now: Timestamp) -> Option<Timestamp> {
        let earliest = now
            .checked_sub(self.duration)
            .unwrap_or(Timestamp::UNIX_EPOCH)
            .max(Timestamp::UNIX_EPOCH);
        let start = self.schedule.find_next_occurrence(&earliest.to_zoned(TimeZone::UTC), false);
        let start = start.ok()?.timestamp();
        (start <= now).then(|| after(start, self.duration))
    }
}

/// One entry of a NodePool's `spec.disruption.budgets`, parsed.
#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub nodes: BudgetNodes,
    /// An empty list means every reason.
    pub reasons: Vec<DisruptionReason>,
    /// A budget without a window is always active.
    pub window: Option<Window>,
}

impl Budget {
    pub fn applies_to(&self, reason: DisruptionReason) -> bool {
        self.reasons.is_empty() || self.reasons.contains(&reason)
    }

    pub fn allows_none(&self) -> bool {
        matches!(self.nodes, BudgetNodes::Count(0) | BudgetNodes::Percent(0))
    }
}

/// How many periods of a schedule are followed. That is a week of one that begins each minute.
const MAX_PERIODS: usize = 10_080;

/// The first moment from `now` on at which a node may go for `reason`, if there is one.
pub fn next_opening(
    budgets: &[Budget],
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<Timestamp> {
    let closing = budgets.iter().filter(|it| it.applies_to(reason) && it.allows_none());
    let windows: Vec<_> = closing.map(|it| it.window.as_ref()).collect::<Option<_>>()?;
    let mut moment = now;
    for _ in 0..MAX_PERIODS {
        match windows.iter().filter_map(|window| window.active_until(moment)).max() {
            Some(end) => moment = end,
            None => return Some(moment),
        }
    }
    None
}

/// What [`allowed`] returns where no budget applies.
pub const UNLIMITED: usize = usize::MAX;

/// How many of `nodes` may be disrupted at once for `reason`.
pub fn allowed<'a>(
    budgets: impl IntoIterator<Item = &'a Budget>,
    reason: DisruptionReason,
    nodes: usize,
    now: Timestamp,
) -> usize {
    budgets
        .into_iter()
        .filter(|budget| budget.applies_to(reason))
        .filter(|budget| budget.window.as_ref().is_none_or(|window| window.is_active(now)))
        .map(|budget| match budget.nodes {
            BudgetNodes::Count(count) => count,
            BudgetNodes::Percent(percent) => (nodes * percent).div_ceil(100),
        })
        .min()
        .unwrap_or(UNLIMITED)
}

#[cfg(test)]
mod tests {
    use super::{DisruptionReason::*, *};

    #[test]
    fn the_smallest_active_budget_for_the_reason_wins() {
        let office_hours = Window::new("0 9 * * 1-5", Duration::from_secs(8 * 3600)).ok();
        let budgets = [
            Budget { nodes: BudgetNodes::Percent(10), reasons: vec![], window: None },
            Budget { nodes: BudgetNodes::Count(0), reasons: vec![Empty], window: office_hours },
        ];
        let cases = [
            ("2026-01-05T08:59:59Z", Empty, 2),
            ("2026-01-05T09:00:00Z", Empty, 0),
            ("2026-01-05T16:59:59.5Z", Empty, 0),
            ("2026-01-05T17:00:00Z", Empty, 2),
            ("2026-01-05T12:00:00Z", Drifted, 2),
            ("2026-01-04T12:00:00Z", Empty, 2),
        ];
        for (now, reason, expected) in cases {
            assert_eq!(
                allowed(&budgets, reason, 11, now.parse().unwrap()),
                expected,
                "{now} {reason:?}"
            );
        }
        assert_eq!(allowed(&[], Empty, 11, Timestamp::UNIX_EPOCH), UNLIMITED);
    }

    #[test]
    fn a_window_opens_once_no_budget_of_zero_is_active() {
        let closed = |schedule, hours: u64| Budget {
            nodes: BudgetNodes::Count(0),
            reasons: vec![Drifted],
            window: Window::new(schedule, Duration::from_hours(hours)).ok(),
        };
        let always = Budget { window: None, ..closed("@daily", 1) };
        let cases = [
            (vec![], Some("2026-01-05T12:00:00Z")),
            (vec![closed("0 9 * * 1-5", 8)], Some("2026-01-05T17:00:00Z")),
            (vec![closed("0 0 * * 1-5", 24)], Some("2026-01-10T00:00:00Z")),
            (vec![closed("0 9 * * *", 8), closed("0 16 * * *", 4)], Some("2026-01-05T20:00:00Z")),
            (vec![closed("@daily", 24)], None),
            (vec![always], None),
        ];
        let now = "2026-01-05T12:00:00Z".parse().unwrap();
        for (budgets, expected) in cases {
            let opens = next_opening(&budgets, Drifted, now).map(|at| at.to_string());
            assert_eq!(opens.as_deref(), expected, "{budgets:?}");
            assert_eq!(next_opening(&budgets, Empty, now), Some(now));
        }
    }

    #[test]
    fn schedules_have_five_fields() {
        let parses = |schedule| Window::new(schedule, Duration::ZERO).is_ok();
        assert!(parses("@midnight") && parses("@annually") && parses("5/10 * * * SUN"));
        assert!(!parses("0 0 9 * * *") && !parses("61 * * * *"));
    }
}
