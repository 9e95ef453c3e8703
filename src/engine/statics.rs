//! Keeping a static pool at its `replicas`.

use std::time::Duration;

use super::{
    Engine,
    claim::Cause,
    protocol::{Event, Severity, Subject},
};
use crate::{
    api::kind::Kind,
    disrupt::statics::Roster,
    model::names::PoolName,
    plan::draft,
    state::fact::{Claim, Pool},
};

const RETRY: Duration = Duration::from_secs(30);

impl Engine {
    pub(super) fn scale_static_pool(&mut self, name: &PoolName, pool: &Pool) {
        if pool.spec.replicas.is_none() || !self.settings.policy.gates.static_capacity || self.active_cluster().is_err()
        {
            return;
        }
        let bare = self.bare_snapshot();
        let is_doomed =
            |claim: &Claim| self.claims.get(claim.metadata.name.as_str()).is_some_and(|memo| memo.doom.is_some());
        let Some(roster) = Roster::of(&self.index, pool, |claim| self.is_replaced(claim) || is_doomed(claim)) else {
            return;
        };
        let (missing, surplus) = (roster.missing(), roster.surplus(self.now.wall));
        let new_nodes = if missing > 0 { roster.new_nodes(bare, missing) } else { Ok(Vec::new()) };
        for claim in surplus {
            self.claims.entry(claim.clone()).or_default().doom =
                Some((Cause::ScaledDown, "its pool has more nodes than spec.replicas"));
            self.agenda.mark(Subject::Claim(claim));
        }
        for planned in new_nodes.iter().flatten() {
            let claim = draft::spare(pool, &self.name_claim(name), planned);
            self.enter_draft(claim);
        }
        if let Err(why) = new_nodes {
            let message = format!("spec.replicas asks for {missing} more, but no node can be launched: {why}");
            self.tell(Event::on(Kind::NodePool, &pool.metadata, Severity::Warning, "FailedScaling", message));
            self.wake_in(&Subject::Pool(name.clone()), RETRY);
        }
    }
}
