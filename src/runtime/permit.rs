//! What this process may write, and until when.

use std::sync::{Mutex, MutexGuard, PoisonError};

use karpenter_capi_engine::protocol::ApiError;
use tokio::time::Instant;

use super::api::local_error;

#[derive(Clone, Copy)]
pub enum WriteScope {
    /// Events and the status of our own objects. A leader writes these even without the Cluster's
    /// Lease, so that it can tell users why it does nothing else.
    Reports,
    /// Every other write. It is allowed only while reports are allowed too.
    Changes,
}

/// Checked just before each write is sent, and extended each time that a Lease is renewed. A new
/// permit allows nothing.
#[derive(Default)]
pub struct WritePermit(Mutex<Deadlines>);

#[derive(Clone, Copy, Default)]
struct Deadlines {
    reports: Option<Instant>,
    changes: Option<Instant>,
}

impl WritePermit {
    fn deadlines(&self) -> MutexGuard<'_, Deadlines> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Allows the writes of one scope until the deadline. `None` forbids them at once.
    pub fn set(&self, scope: WriteScope, deadline: Option<Instant>) {
        match scope {
            WriteScope::Reports => self.deadlines().reports = deadline,
            WriteScope::Changes => self.deadlines().changes = deadline,
        }
    }

    pub fn set_all(&self, deadline: Option<Instant>) {
        *self.deadlines() = Deadlines { reports: deadline, changes: deadline };
    }

    pub fn check(&self, scope: WriteScope) -> Result<(), ApiError> {
        let Deadlines { reports, changes } = *self.deadlines();
        let is_ahead = |deadline: Option<Instant>| deadline.is_some_and(|at| Instant::now() < at);
        let is_allowed = match scope {
            WriteScope::Reports => is_ahead(reports),
            WriteScope::Changes => is_ahead(reports) && is_ahead(changes),
        };
        if !is_allowed {
            return Err(local_error("this controller could not renew its Lease"));
        }
        Ok(())
    }
}
