//! Giving memory back to the system.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

const RELEASE_INTERVAL: Duration = Duration::from_secs(10);

/// Memory that one thread allocates and another frees stays with the first thread, until that
/// thread allocates again or calls this function.
pub fn release_unused() {
    thread_local!(static LAST_RELEASE: Cell<Instant> = Cell::new(Instant::now()));
    if LAST_RELEASE.get().elapsed() >= RELEASE_INTERVAL {
        LAST_RELEASE.set(Instant::now());
        mimalloc::collect(true);
    }
}
