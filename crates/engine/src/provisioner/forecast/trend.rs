//! From the recent changes in demand to a number of pods to expect.

use std::time::Duration;

/// Changes in demand are summed over intervals of this length.
pub const INTERVAL: Duration = Duration::from_secs(15);
/// Growth is measured over this many intervals, and over twice as many.
pub const LATEST: usize = 3;
/// Growth is lowered by this many standard deviations, so that chance alone buys little.
const CAUTION: f64 = 0.5;
/// At most this many pods are expected for each that has come within the last boot.
const MAX_LEVERAGE: f64 = 5.0;
/// Room is kept for at most this share of the pods that have come lately, which is within
/// `REBOUND_WINDOW` of a boot.
const REBOUND_SHARE: f64 = 0.3;
const REBOUND_WINDOW: f64 = 0.4;
/// A trickle brings at most this many pods in this many boots. Anything quicker is a ramp.
const MAX_TRICKLE: usize = 48;
const TRICKLE_BOOTS: usize = 3;
const MAX_EXPECTED_BY_TRICKLE: usize = 12;

/// What most of the pods that came lately are.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Load {
    /// Replicas of services.
    #[default]
    Services,
    /// Pods that run to an end. Their growth stops by itself, as the first of them finish.
    Tasks,
}

impl Load {
    /// The share of a boot that is bought ahead. The quickest nodes come well before the median, and
    /// whatever is bought is too much once the growth ends.
    fn lead(self) -> f64 {
        match self {
            Self::Services => 0.55,
            Self::Tasks => 0.35,
        }
    }

    /// A new node is sized for the pods that come within this share of its boot.
    fn fill_window(self) -> f64 {
        match self {
            Self::Services => 0.3,
            Self::Tasks => 0.4,
        }
    }

    /// The most that is expected, as a share of the pods that run or wait, and of their CPU. Tasks
    /// often start from none.
    pub fn max_share(self) -> f64 {
        match self {
            Self::Services => 0.5,
            Self::Tasks => 3.0,
        }
    }

    /// Nodes are launched for expected pods alone only once this share of them lacks room. A launch for
    /// each pod that the forecast adds would buy many small nodes.
    pub fn min_share_without_room(self) -> f64 {
        match self {
            Self::Services => 0.18,
            Self::Tasks => 0.45,
        }
    }
}

/// How the demand changed in one interval. A pod that only takes another's place counts for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Step {
    pub came: u32,
    pub went: u32,
}

pub fn intervals_in(span: Duration) -> usize {
    span.div_duration_f64(INTERVAL).ceil() as usize
}

fn came(steps: &[Step]) -> f64 {
    steps.iter().map(|step| f64::from(step.came)).sum()
}

fn went(steps: &[Step]) -> f64 {
    steps.iter().map(|step| f64::from(step.went)).sum()
}

fn latest(steps: &[Step], count: usize) -> &[Step] {
    &steps[..count.min(steps.len())]
}

/// One or two large steps are a burst, and no reason to expect another.
fn came_without_bursts(steps: &[Step]) -> f64 {
    let mut rises: Vec<_> = steps.iter().map(|step| f64::from(step.came)).collect();
    rises.sort_by(|a, b| b.total_cmp(a));
    let cap = 2.0 * rises.get(2).copied().unwrap_or(0.0);
    rises.iter().map(|rise| rise.min(cap)).sum()
}

/// The growth for each interval that the steps show beyond doubt.
fn sure_growth(steps: &[Step]) -> f64 {
    let came = came_without_bursts(steps);
    let noise = CAUTION * (came + went(steps)).sqrt();
    (came - went(steps) - noise).max(0.0) / steps.len().max(1) as f64
}

/// How many more pods there will be after one boot. The steps are in order, with the latest first.
pub fn growth(steps: &[Step], boot_time: Duration, load: Load) -> usize {
    let boot = intervals_in(boot_time);
    let newest = latest(steps, LATEST);
    let sure = sure_growth(newest).max(sure_growth(latest(steps, LATEST * 2)));
    // Once the growth slows or turns, what came before no longer counts.
    let rate = sure.min((came(newest) - went(newest)).max(0.0) / LATEST as f64);
    (rate * boot as f64 * load.lead()).min(came(latest(steps, boot)) * MAX_LEVERAGE) as usize
}

/// How many pods will come soon after a node is launched, however many others go.
pub fn arrivals(steps: &[Step], boot_time: Duration, load: Load) -> usize {
    let recent = latest(steps, LATEST * 2);
    let usual = came_without_bursts(recent) / recent.len().max(1) as f64;
    // Once pods stop coming, what came before no longer counts.
    let rate = usual.min(came(latest(steps, LATEST)) / LATEST as f64);
    (rate * intervals_in(boot_time) as f64 * load.fill_window()) as usize
}

/// How many pods a new node is sized for where they come too seldom to count as [`arrivals`]. Each
/// would otherwise get a tiny node. They are as many as have lately come since any went.
pub fn trickle(steps: &[Step], boot_time: Duration) -> usize {
    let window = intervals_in(boot_time) * TRICKLE_BOOTS;
    let recent = latest(steps, window);
    let rising = latest(recent, recent.iter().take_while(|step| step.went == 0).count());
    let pods = came_without_bursts(rising) as usize;
    let lasted = rising.iter().rposition(|step| step.came > 0).unwrap_or(0);
    if pods * window > MAX_TRICKLE * lasted { 0 } else { pods.min(MAX_EXPECTED_BY_TRICKLE) }
}

/// How many more replicas will go within one boot. `changes` has the latest interval first.
pub fn fall(changes: &[i64], boot_time: Duration) -> f64 {
    let rate = -changes.iter().take(LATEST).sum::<i64>() as f64 / LATEST as f64;
    rate.max(0.0) * intervals_in(boot_time) as f64
}

/// How many pods may well come back within one boot, where pods both come and go.
pub fn rebound(steps: &[Step], boot_time: Duration) -> usize {
    let boot = intervals_in(boot_time);
    let fallen_within = |count| went(latest(steps, count)) - came(latest(steps, count));
    let below_peak = (0..=boot).map(fallen_within).fold(0.0, f64::max);
    let chance = went(latest(steps, boot)).sqrt();
    let arrivals = came(latest(steps, (boot as f64 * REBOUND_WINDOW) as usize));
    (below_peak + chance).min(arrivals * REBOUND_SHARE) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    type Steps = &'static [(u32, u32)];

    #[test]
    fn only_growth_that_goes_on_is_expected_to_continue() {
        // The pods that came and went in each interval, the latest first. Then, for boots of four
        // minutes: the growth of services and of tasks, the arrivals, and the rebound.
        let cases: [(&str, Steps, [usize; 4]); 9] = [
            ("nothing", &[], [0, 0, 0, 0]),
            ("one burst", &[(300, 0), (0, 0), (0, 0), (0, 0)], [0, 0, 0, 0]),
            ("a burst in two parts", &[(100, 0), (200, 0), (0, 0), (0, 0)], [0, 0, 0, 0]),
            ("a burst in a trickle", &[(300, 0), (1, 0), (1, 0), (0, 0)], [8, 5, 4, 0]),
            ("a ramp", &[(10, 0); 8], [82, 52, 48, 0]),
            (
                "a ramp that has stopped",
                &[(0, 0), (0, 0), (0, 0), (10, 0), (10, 0), (10, 0)],
                [0, 0, 0, 0],
            ),
            (
                "a ramp that has turned",
                &[(0, 20), (10, 0), (10, 0), (10, 0), (10, 0)],
                [0, 0, 32, 12],
            ),
            ("a decline", &[(0, 10); 8], [0, 0, 0, 0]),
            ("steady turnover", &[(4, 4); 16], [0, 0, 19, 7]),
        ];
        for (name, steps, expected) in cases {
            let steps: Vec<_> = steps.iter().map(|&(came, went)| Step { came, went }).collect();
            let boot = Duration::from_mins(4);
            let [services, tasks] =
                [Load::Services, Load::Tasks].map(|load| growth(&steps, boot, load));
            let found =
                [services, tasks, arrivals(&steps, boot, Load::Services), rebound(&steps, boot)];
            assert_eq!(found, expected, "{name}");
        }
    }

    #[test]
    fn a_trickle_is_a_few_pods_now_and_then_with_none_going() {
        // Every two minutes, the latest first.
        let cases: [(&str, Steps, usize); 8] = [
            ("two steps", &[(2, 0), (2, 0)], 0),
            ("three steps", &[(2, 0), (2, 0), (2, 0)], 6),
            ("a long trickle", &[(1, 0); 20], 6),
            ("after a burst", &[(1, 0), (1, 0), (1, 0), (300, 0)], 5),
            ("a brisk one", &[(5, 0); 6], 12),
            ("a ramp", &[(20, 0); 6], 0),
            ("the start of a ramp", &[(12, 0); 3], 0),
            ("up and down", &[(2, 0), (2, 0), (0, 2), (2, 0), (2, 0)], 0),
        ];
        for (name, rises, expected) in cases {
            let mut steps = Vec::new();
            for &(came, went) in rises {
                steps.push(Step { came, went });
                steps.extend([Step::default(); 7]);
            }
            assert_eq!(trickle(&steps, Duration::from_mins(4)), expected, "{name}");
        }
    }
}
