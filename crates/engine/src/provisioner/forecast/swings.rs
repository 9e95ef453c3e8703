//! What the peaks and troughs of the last half hour or so say about a load that swings.
//!
//! Each function takes the changes in replicas for each interval, with the latest first.

use std::time::Duration;

use super::trend::intervals_in;

/// Changes are remembered for this many boots.
pub const BOOTS_REMEMBERED: u32 = 8;
/// A node that is removed and launched again within this many boots has saved little.
const BOOTS_HELD: u32 = 3;

/// The replicas before each interval, as their difference from now. The present comes first.
fn levels(changes: &[i64]) -> impl Iterator<Item = i64> {
    let earlier = changes.iter().scan(0, |level, change| {
        *level -= change;
        Some(*level)
    });
    std::iter::once(0).chain(earlier)
}

/// The most by which a level is below one that comes before it in this order.
fn deepest_fall<'a>(levels: impl Iterator<Item = &'a i64>) -> i64 {
    let falls = levels.scan(i64::MIN, |peak, level| {
        *peak = *level.max(peak);
        Some(*peak - level)
    });
    falls.max().unwrap_or(0)
}

/// How many replicas are likely to come back soon. A load that has fallen and risen again is taken to
/// return to its recent peak, but by no more than it did before.
pub fn returning(changes: &[i64], boot_time: Duration) -> usize {
    let levels: Vec<_> = levels(changes).collect();
    let highest = |levels: &[i64]| levels.iter().copied().max().unwrap_or(0);
    // A trough lies between the highest peak and a lower one, on either side of it.
    let top = (0..levels.len()).max_by_key(|at| levels[*at]).unwrap_or(0);
    let deepest_trough =
        deepest_fall(levels[..top].iter()).max(deepest_fall(levels[top..].iter().rev()));
    let held = intervals_in(boot_time * BOOTS_HELD);
    let below_peak = highest(&levels[..levels.len().min(held)]);
    below_peak.min(deepest_trough) as usize
}

/// Lowers `growth` to what is left up to an earlier peak, if the load fell far from there.
pub fn up_to_last_peak(growth: usize, changes: &[i64]) -> usize {
    let mut lowest_since = 0;
    let mut peak = None;
    for level in levels(changes) {
        lowest_since = level.min(lowest_since);
        if level >= 0 && (level - lowest_since) as usize * 2 >= growth {
            peak = peak.max(Some(level as usize));
        }
    }
    peak.map_or(growth, |peak| growth.min(peak))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The changes that lead through these numbers of replicas, each of which lasts a minute.
    fn changes(replicas: &[i64]) -> Vec<i64> {
        replicas.windows(2).rev().flat_map(|pair| [0, 0, 0, pair[1] - pair[0]]).collect()
    }

    #[test]
    fn only_a_load_that_has_come_back_before_is_held_and_capped_at_its_peak() {
        // The replicas in each minute. Then, for boots of two minutes: how many return, and what
        // becomes of a growth by 100.
        let cases: [(&str, &[i64], [usize; 2]); 8] = [
            ("nothing", &[], [0, 100]),
            ("a ramp", &[10, 40, 70, 100], [0, 100]),
            ("one peak", &[10, 100, 10], [0, 90]),
            ("on the way to a second peak", &[10, 100, 10, 70], [30, 30]),
            ("after a second peak", &[10, 100, 10, 100, 10], [90, 90]),
            ("long after it", &[10, 100, 10, 100, 10, 10, 10, 10, 10, 10, 10], [0, 90]),
            ("beyond the old peak", &[10, 100, 10, 110], [0, 100]),
            ("a fall after a ripple", &[100, 95, 100, 40], [5, 60]),
        ];
        for (name, replicas, expected) in cases {
            let changes = changes(replicas);
            let found =
                [returning(&changes, Duration::from_mins(2)), up_to_last_peak(100, &changes)];
            assert_eq!(found, expected, "{name}");
        }
    }
}
