//! A wall clock that does not jump at once, since a wrong one would end timeouts and grace periods
//! early.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::model::duration::after;

use crate::protocol::Now;

const MAX_DRIFT: Duration = Duration::from_secs(10);
/// A jump is believed once it has lasted this long.
const JUMP_DELAY: Duration = Duration::from_secs(15 * 60);

#[derive(Default)]
pub struct Clock {
    believed: Option<Now>,
    doubted_since: Option<Duration>,
}

pub enum Reading {
    Steady(Timestamp),
    Jumped(Timestamp),
}

impl Clock {
    pub fn read(&mut self, now: Now) -> Reading {
        let expected = self
            .believed
            .map_or(now.wall, |last| after(last.wall, now.uptime.saturating_sub(last.uptime)));
        let has_jumped = now.wall.duration_since(expected).unsigned_abs() > MAX_DRIFT;
        if has_jumped && self.doubted_since.is_none() {
            tracing::warn!(from = %expected, to = %now.wall, "the clock jumped; going by the old one for 15 minutes");
        }
        if has_jumped && now.uptime < *self.doubted_since.get_or_insert(now.uptime) + JUMP_DELAY {
            return Reading::Steady(expected);
        }
        self.believed = Some(now);
        self.doubted_since = None;
        if has_jumped { Reading::Jumped(now.wall) } else { Reading::Steady(now.wall) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_is_believed_only_if_it_lasts() {
        let mut clock = Clock::default();
        let mut read = |uptime, wall| match clock.read(Now {
            uptime: Duration::from_secs(uptime),
            wall: Timestamp::from_second(wall).unwrap(),
        }) {
            Reading::Steady(wall) => (wall.as_second(), false),
            Reading::Jumped(wall) => (wall.as_second(), true),
        };
        assert_eq!([read(0, 5000), read(30, 5033)], [(5000, false), (5033, false)]);
        assert_eq!([read(60, 9000), read(90, 5093)], [(5063, false), (5093, false)]);
        assert_eq!(
            [read(100, 100), read(999, 999), read(1000, 1000)],
            [(5103, false), (6002, false), (1000, true)]
        );
    }
}
