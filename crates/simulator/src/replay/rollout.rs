//! How a Deployment shares its replicas among its ReplicaSets.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Replicas {
    pub wanted: usize,
    pub available: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rollout {
    pub replicas: usize,
    max_surge: usize,
    max_unavailable: usize,
}

/// A number of pods, or a percentage of `replicas`, in hundredths of a pod.
fn hundredths(written: &Value, replicas: usize) -> usize {
    if let Some(count) = written.as_u64() {
        return count.min(u32::MAX.into()) as usize * 100;
    }
    let percent = written.as_str().and_then(|it| it.strip_suffix('%')?.parse::<u16>().ok());
    replicas * usize::from(percent.unwrap_or(25))
}

impl Rollout {
    /// A StatefulSet replaces one pod at a time, and never has more pods than its replicas.
    pub fn of(object: &Value) -> Self {
        let spec = &object["spec"];
        let replicas = spec["replicas"].as_u64().unwrap_or(1) as usize;
        if object["kind"] != "Deployment" {
            return Self { replicas, max_surge: 0, max_unavailable: 1 };
        }
        if spec["strategy"]["type"] == "Recreate" {
            return Self { replicas, max_surge: 0, max_unavailable: replicas };
        }
        let rolling = &spec["strategy"]["rollingUpdate"];
        let max_surge = hundredths(&rolling["maxSurge"], replicas).div_ceil(100);
        let max_unavailable = hundredths(&rolling["maxUnavailable"], replicas) / 100;
        let least = usize::from(max_surge == 0);
        Self { replicas, max_surge, max_unavailable: max_unavailable.max(least).min(replicas) }
    }

    /// Follows a change of `replicas`. The ReplicaSets are in the order of their age, oldest first.
    pub fn scale(self, sets: &mut [Replicas]) {
        let total: usize = sets.iter().map(|set| set.wanted).sum();
        let mut active: Vec<_> = sets.iter_mut().filter(|set| set.wanted > 0).collect();
        let has_surge = active.len() > 1 && self.replicas > 0;
        let allowed = self.replicas + if has_surge { self.max_surge } else { 0 };
        // Each keeps its share, and the largest takes what rounding leaves.
        active.sort_by_key(|set| set.wanted);
        let Some((largest, others)) = active.split_last_mut() else { return };
        let mut left = allowed;
        for set in others {
            set.wanted = ((set.wanted * allowed + total / 2) / total).min(left);
            left -= set.wanted;
        }
        largest.wanted = left;
    }

    /// Takes one step towards having only the last of the ReplicaSets.
    pub fn advance(self, sets: &mut [Replicas]) {
        let total: usize = sets.iter().map(|set| set.wanted).sum();
        let available: usize = sets.iter().map(|set| set.available.min(set.wanted)).sum();
        let Some((new, old)) = sets.split_last_mut() else { return };
        let room = (self.replicas + self.max_surge).saturating_sub(total);
        let wanted = (new.wanted + room).min(self.replicas);
        if wanted != new.wanted {
            new.wanted = wanted;
            return;
        }
        let min_available = self.replicas - self.max_unavailable;
        let starting = new.wanted.saturating_sub(new.available);
        let mut may_go = total.saturating_sub(min_available + starting);
        if may_go == 0 {
            return;
        }
        // Pods that are not available cost nothing to lose, so they go first.
        for set in old.iter_mut() {
            let fewer = set.wanted.saturating_sub(set.available).min(may_go);
            set.wanted -= fewer;
            may_go -= fewer;
        }
        let mut spare = available.saturating_sub(min_available);
        for set in old {
            let fewer = set.wanted.min(spare);
            set.wanted -= fewer;
            spare -= fewer;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sets(counts: &[(usize, usize)]) -> Vec<Replicas> {
        counts.iter().map(|&(wanted, available)| Replicas { wanted, available }).collect()
    }

    fn deployment(replicas: usize) -> Rollout {
        Rollout::of(&json!({"kind": "Deployment", "spec": {"replicas": replicas}}))
    }

    #[test]
    fn a_rollout_keeps_within_its_surge_and_its_unavailability() {
        let cases = [
            ([(10, 10), (0, 0)], [10, 3]),
            ([(10, 10), (3, 0)], [8, 3]),
            ([(8, 8), (3, 0)], [8, 5]),
            ([(8, 8), (5, 0)], [8, 5]),
            ([(8, 8), (5, 5)], [3, 5]),
            ([(10, 4), (3, 0)], [8, 3]),
            ([(0, 0), (12, 12)], [0, 10]),
        ];
        for (before, after) in cases {
            let mut all = sets(&before);
            deployment(10).advance(&mut all);
            assert_eq!([all[0].wanted, all[1].wanted], after, "{before:?}");
        }
    }

    #[test]
    fn scaling_in_a_rollout_keeps_the_shares() {
        let cases = [
            ([(10, 0), (0, 0)], 20, [20, 0]),
            ([(8, 0), (5, 0)], 20, [15, 10]),
            ([(8, 0), (5, 0)], 0, [0, 0]),
        ];
        for (before, replicas, after) in cases {
            let mut all = sets(&before);
            deployment(replicas).scale(&mut all);
            assert_eq!([all[0].wanted, all[1].wanted], after, "{before:?}");
        }
    }
}
