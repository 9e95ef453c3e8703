//! A pool is renamed by deleting it and applying another, in either order. In between, it looks as
//! if no pool could take its pods.

use std::time::Duration;

use karpenter_capi_core::{
    api::kind::Kind,
    state::{fact::Row, index::Index},
};

use super::Change;

/// How long whatever has deleted a pool gets to apply its successor, or to delete our CRDs too.
pub const RETIREMENT_DELAY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct PoolRenames {
    /// The uptime at which a pool was last seen to be deleted.
    last_deletion: Option<Duration>,
}

impl PoolRenames {
    pub(super) fn on_change(&mut self, index: &Index, change: Change, uptime: Duration) {
        if !change.is_of(Kind::NodePool) {
            return;
        }
        let old = index.pools.get(change.key.name());
        let was_deleted = old.is_some_and(|pool| pool.metadata.is_deleting());
        let is_deleted = match change.new {
            Some(Row::Pool(pool)) => pool.metadata.is_deleting(),
            _ => old.is_some(),
        };
        if is_deleted && !was_deleted {
            self.last_deletion = Some(uptime);
        }
    }

    /// If a pool has just been deleted, this is the uptime until which its successor is awaited.
    pub fn awaited_until(&self, uptime: Duration) -> Option<Duration> {
        let until = self.last_deletion? + RETIREMENT_DELAY;
        (uptime < until).then_some(until)
    }
}
