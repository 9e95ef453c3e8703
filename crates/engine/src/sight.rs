//! Whether what the engine sees is enough to act on.

use karpenter_capi_core::{
    api::kind::{Kind, Source},
    capi::{NotReady, cluster::Cluster},
    model::names::NamespacedName,
    state::index::Index,
};

use super::{
    Engine, Step, identity, make,
    protocol::{Action, Call, LeaseState, ReconcileKey},
};

const ESSENTIAL: [Kind; 5] =
    [Kind::NodePool, Kind::NodeClaim, Kind::ClusterAPINodeClass, Kind::Pod, Kind::Node];

impl Engine {
    /// Goes on only once a live read has been made for the subject, and has shown what `confirmed` records.
    pub(super) fn confirm(&self, subject: &ReconcileKey, source: Source, name: &str) -> Step {
        make(
            (!self.is_confirmed(subject, source.clone(), name))
                .then(|| Call::new(source, name, Action::Get)),
        )
    }

    pub(super) fn is_confirmed(&self, subject: &ReconcileKey, source: Source, name: &str) -> bool {
        self.confirmed
            .get(subject)
            .is_some_and(|all| all.contains(&(source, NamespacedName::new("", name))))
    }

    /// Absence from a cache proves nothing.
    pub(super) fn confirm_absent(
        &self,
        subject: &ReconcileKey,
        source: impl Into<Source>,
        name: &str,
    ) -> Step {
        let source = source.into();
        let is_managed = !source.is_in_workload_cluster();
        self.confirm(subject, source, name)?;
        if is_managed { self.confirm_not_moving(subject) } else { Ok(()) }
    }

    /// `clusterctl move` pauses the Cluster and then deletes its Machines, and the watches may show the second first.
    pub(super) fn confirm_not_moving(&self, subject: &ReconcileKey) -> Step {
        self.confirm(subject, Source::clusters(), self.active_cluster()?.name())
    }

    pub(super) fn sees_workload(&self) -> Result<(), NotReady> {
        ESSENTIAL.into_iter().try_for_each(|kind| self.feeds.current(&kind.into()))
    }

    pub(super) fn cluster(&self) -> Result<Cluster<'_>, NotReady> {
        let name = self
            .cluster
            .as_ref()
            .ok_or_else(|| NotReady::new("Syncing", "the Cluster has not been found yet"))?;
        self.feeds.current(&Source::clusters()).or_else(|unread| name.clone().and(Err(unread)))?;
        let cluster = Cluster::find(&self.index.inventory, name.as_ref().map_err(Clone::clone)?)?;
        match (&self.mismatch, &self.lease) {
            (Some(not_ready), _)
            | (_, LeaseState::OutOfReach(not_ready) | LeaseState::Denied(not_ready)) => {
                Err(not_ready.clone())
            }
            (None, LeaseState::Held) => Ok(cluster),
        }
    }

    /// For `uninstall`, which must also work once some of our CRDs are gone. `None` until every watch has been tried.
    pub fn remains(&self) -> Option<Result<(&Index, &str), NotReady>> {
        let look = || {
            for kind in ESSENTIAL {
                self.feeds.current_or_uninstalled(kind)?;
            }
            let cluster = self.cluster()?;
            self.feeds.current(&Source::machines())?;
            cluster.active().map(|()| (&self.index, cluster.name().as_str()))
        };
        self.resolving.has_finished_once.then(look)
    }

    /// Fails while either cluster is out of sight, or the Cluster is paused or moving. Then nothing may be removed.
    pub(super) fn active_cluster(&self) -> Result<Cluster<'_>, NotReady> {
        self.sees_workload()?;
        let cluster = self.cluster()?;
        self.feeds.current(&Source::machines())?;
        cluster.active().map(|()| cluster)
    }

    pub(super) fn check_identity(&mut self) {
        let Some(Ok(name)) = &self.cluster else { return };
        if !self.feeds.are_settled() || self.feeds.current(&Kind::Node.into()).is_err() {
            return;
        }
        let mismatch = identity::check(&self.index, name).err();
        if mismatch != self.mismatch {
            if let Some(mismatch) = &mismatch {
                tracing::error!(
                    reason = mismatch.reason,
                    "nothing is launched or removed: {mismatch}"
                );
            }
            (self.mismatch, self.resolving.is_due) = (mismatch, true);
        }
    }

    /// No grace period or toleration runs from now until the engine is active again.
    pub(super) fn note_interruption(&mut self) {
        self.is_interrupted = true;
        for (name, claim) in
            self.index.claims.iter().filter(|(_, claim)| claim.metadata.is_deleting())
        {
            self.claims.entry(name.clone()).or_default().grace.pause(claim, self.now.wall);
        }
    }

    pub(super) fn note_activity(&mut self) {
        // A move gives the Cluster a new UID, and its pause may have passed unseen.
        let active =
            self.active_cluster().ok().map(|cluster| cluster.document.metadata.uid.clone());
        let has_changed =
            active != self.active_uid || active.is_some() != self.active_since.is_some();
        if !self.is_interrupted && (active.is_none() || has_changed && self.active_uid.is_some()) {
            self.note_interruption();
        }
        if active.is_some() && std::mem::take(&mut self.is_interrupted) {
            self.resumed_at = Some(self.now.wall);
        }
        if let Some(uid) = &active
            && self.last_uid.replace(uid.clone()).is_some_and(|last| last != *uid)
        {
            self.moved_at = Some(self.now.uptime);
        }
        if has_changed {
            (self.active_since, self.active_uid) =
                (active.is_some().then_some(self.now.wall), active);
            self.confirmed.clear();
            self.mark_everything();
        }
    }
}
