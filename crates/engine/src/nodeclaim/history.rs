//! How a batch of launches moves, which decides when one has timed out. CAPZ asks for all VMs at once,
//! but a cloud that throttles, or another provider, may take them in turn.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use karpenter_capi_core::model::duration::after;

const MAX_ENTRIES: usize = 4096;

#[derive(Default)]
pub struct LaunchHistory {
    /// For each creation time, when a Machine that was created then last made progress.
    progress: BTreeMap<Timestamp, Timestamp>,
}

impl LaunchHistory {
    pub fn note_progress(&mut self, created: Timestamp, now: Timestamp) {
        let moved = self.progress.entry(created).or_insert(now);
        *moved = now.max(*moved);
        if self.progress.len() > MAX_ENTRIES {
            self.progress.pop_first();
        }
    }

    /// A launch is overdue only once the queue that it joined has stood still for `timeout`. Machines that came
    /// much later are not that queue, or a busy cluster would wait for a stuck one for ever.
    pub fn deadline(&self, started: Timestamp, timeout: Duration) -> Timestamp {
        let moved = self.progress.range(..=after(started, timeout)).map(|(_, moved)| *moved);
        after(moved.fold(started, Timestamp::max), timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_queue_that_a_launch_joined_extends_its_deadline() {
        let at = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        let mut history = LaunchHistory::default();
        let deadline =
            |history: &LaunchHistory| history.deadline(at(100), Duration::from_secs(20 * 60));
        history.note_progress(at(10), at(15));
        assert_eq!(deadline(&history), at(120));
        history.note_progress(at(101), at(118));
        assert_eq!(deadline(&history), at(138));
        history.note_progress(at(130), at(135));
        assert_eq!(deadline(&history), at(138));
    }
}
