//! Deletions that are under way, and saying so when one takes long.

use std::time::Duration;

use jiff::Timestamp;
use karpenter_capi_core::{
    api::kind::Kind,
    model::Text,
    state::{fact::Claim, index::claim_label},
};
use karpenter_capi_planner::disrupt::protection;

use super::{
    Engine,
    protocol::{Event, Severity},
};

/// A deletion is reported once it has taken this long, and again after each such time.
const PATIENCE: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Debug)]
pub struct Deletion {
    pub kind: &'static str,
    pub name: Text,
    pub since: Timestamp,
}

impl Engine {
    fn hindrance(&self, claim: &Claim) -> String {
        let failure =
            self.claims.get(claim.metadata.name.as_str()).and_then(|memo| memo.failure.clone());
        let not_ready = self.active_cluster().err().map(|not_ready| not_ready.message);
        not_ready
            .or(failure)
            .unwrap_or_else(|| protection::hindrance(&self.index, claim, self.now.wall))
    }

    pub(super) fn review_deletions(&mut self) {
        let index = &self.index;
        let claims = index.our_claims().map(|claim| ("NodeClaim", &claim.metadata));
        let machines = index.machines.values().map(|machine| ("Machine", &machine.metadata));
        let unclaimed = machines.filter(|(_, it)| {
            claim_label(&it.labels).is_none_or(|claim| !index.claims.contains_key(&claim))
        });
        let all = claims.chain(unclaimed);
        let all = all.filter_map(|(kind, it)| {
            Some(Deletion { kind, name: it.name.clone(), since: it.deleted()? })
        });
        self.deletions = all.collect();
        if !self.is_acting() {
            return;
        }
        let mut reported = std::mem::take(&mut self.reported_deletions);
        for Deletion { kind, name, since } in self.deletions.clone().iter() {
            let age = Duration::try_from(self.now.wall.duration_since(*since)).unwrap_or_default();
            let (key, periods) = ((*kind, name.clone()), age.as_secs() / PATIENCE.as_secs());
            let is_news = periods > reported.remove(&key).unwrap_or(0);
            self.reported_deletions.insert(key, periods);
            let lasted = format!("has been deleting for {} minutes", age.as_secs() / 60);
            match self.index.claims.get(name.as_str()).filter(|_| *kind == "NodeClaim").cloned() {
                _ if !is_news => {}
                Some(claim) => {
                    let message = format!("It {lasted}: {}", self.hindrance(&claim));
                    self.tell(Event::on(
                        Kind::NodeClaim,
                        &claim.metadata,
                        Severity::Warning,
                        "DeletionStuck",
                        message,
                    ));
                }
                None => {
                    tracing::warn!(machine = %name, "a Machine without a NodeClaim {lasted}; its conditions say why")
                }
            }
        }
    }
}
