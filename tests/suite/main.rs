//! One binary for all tests that use the program from outside, since each binary links the whole
//! crate.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod claims;
mod fixtures;
#[cfg(feature = "demo")]
mod live;
#[cfg(feature = "demo")]
mod metrics;
mod model;
mod offline;
mod support;

// The program uses this allocator too. Simulated runs spend much of their time allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
