//! What this process may write, and until when.

use std::sync::{Mutex, PoisonError};

use karpenter_capi_engine::protocol::ApiError;
use tokio::time::Instant;

use super::api::unanswered;

#[derive(Clone, Copy)]
pub enum Right {
    /// Events and the status of our own objects, which must go on to say why the Cluster's Lease is not held.
    Report,
    /// Every other write.
    Act,
}

/// Nothing, until it is extended.
#[derive(Default)]
pub struct Tenure(Mutex<[Option<Instant>; 2]>);

impl Tenure {
    /// `None` ends it.
    pub fn set(&self, right: Right, until: Option<Instant>) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)[right as usize] = until;
    }

    pub fn set_all(&self, until: Option<Instant>) {
        [Right::Report, Right::Act].into_iter().for_each(|right| self.set(right, until));
    }

    /// Each right needs the lesser ones too.
    pub fn grants(&self, right: Right) -> Result<(), ApiError> {
        let ends = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_held =
            ends[..=right as usize].iter().all(|end| end.is_some_and(|end| Instant::now() < end));
        is_held.then_some(()).ok_or_else(|| unanswered("this controller could not renew its Lease"))
    }
}
