//! How long nodes take from their claim until they can run pods. The claims' conditions record it,
//! so a restart forgets nothing.

use std::time::Duration;

use jiff::Timestamp;

use super::{fact::Claim, index::Index};
use crate::{api::condition::INITIALIZED, model::keys};

/// Where nodes boot quicker than this, a pod that has to wait for one loses little. Nothing is then
/// bought ahead, and a replacement is taken to cost nothing.
pub const SLOW_BOOT: Duration = Duration::from_secs(75);
/// A boot that takes longer has met trouble, and says nothing about the next one.
const LONGEST_BOOT: Duration = Duration::from_mins(15);
/// Until a node has come, one that is not quick is expected to take as long as Azure's do.
const ASSUMED_BOOT: Duration = Duration::from_mins(4);
const ASSUME_AFTER: Duration = Duration::from_secs(45);
const BOOTS_KEPT: usize = 20;

fn age(claim: &Claim, at: Timestamp) -> Option<Duration> {
    let created = claim.metadata.creation_timestamp.as_ref()?.0;
    Duration::try_from(at.duration_since(created)).ok().filter(|it| *it <= LONGEST_BOOT)
}

impl Index {
    /// The median boot of the latest nodes, of one blueprint or of all. Returns `None` if no claim
    /// shows any.
    pub fn boot_time(&self, blueprint: Option<&str>, now: Timestamp) -> Option<Duration> {
        let mut boots = Vec::new();
        let mut longest_wait = Duration::ZERO;
        for claim in self.our_claims() {
            let annotations = &claim.metadata.annotations;
            if blueprint.is_some_and(|name| annotations.value(keys::BLUEPRINT) != Some(name)) {
                continue;
            }
            match claim.status.conditions.true_since(INITIALIZED) {
                // A claim that was rebuilt for a running node has seen no boot.
                Some(at) if annotations.contains(keys::PLANNED_PODS) => {
                    boots.extend(age(claim, at).map(|took| (claim.metadata.created(), took)));
                }
                None if !claim.metadata.is_deleting() && self.machine_of(claim).is_some() => {
                    longest_wait = longest_wait.max(age(claim, now).unwrap_or_default());
                }
                _ => {}
            }
        }
        boots.sort_unstable();
        let mut latest: Vec<_> = boots.iter().rev().take(BOOTS_KEPT).map(|(_, it)| *it).collect();
        latest.sort_unstable();
        let assumed = (longest_wait >= ASSUME_AFTER).then_some(ASSUMED_BOOT);
        latest.get(latest.len() / 2).copied().or(assumed)
    }
}
