//! The production engine against the simulated world, in virtual time.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a test fails by panicking"
)]

mod days;
mod scenarios;
mod storms;
mod support;
mod traces;

// The program uses this allocator too. Simulated runs spend much of their time allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
