//! How a reconciler says that it has to stop.
//!
//! A reconciler runs from the top each time, and stops at the first step that is not done yet. It
//! does so by returning a [`Yield`] as an error, so `?` reads as "go on only once this is done".

use karpenter_capi_core::capi::NotReady;

use crate::protocol::Call;

/// Why a reconciler goes no further for now.
pub enum Yield {
    /// This call has to be made first. Its reply starts the reconciler again.
    Request(Box<Call>),
    /// A watch event or an alarm has to come first.
    Wait,
    /// The reconciler has posted a message, and runs again as soon as that is delivered.
    Again,
}

pub type Flow<T = ()> = Result<T, Yield>;

impl From<Call> for Yield {
    fn from(call: Call) -> Self {
        Self::Request(Box::new(call))
    }
}

impl From<NotReady> for Yield {
    /// Every object is reconciled again when the cause of a `NotReady` goes away.
    fn from(_: NotReady) -> Self {
        Self::Wait
    }
}

/// Stops to make the call.
pub fn request<T>(call: Call) -> Flow<T> {
    Err(call.into())
}

/// Stops to make the call if there is one, and otherwise goes on.
pub fn request_if(call: Option<Call>) -> Flow {
    call.map_or(Ok(()), request)
}
