//! Karpenter for Cluster API clusters. This crate is a program: its Rust items are not an API.

mod cli;
mod cost;
#[cfg(feature = "demo")]
#[doc(hidden)]
pub mod demo;
mod doctor;
mod explain;
mod migrate;
mod money;
mod report;
mod runtime;
#[doc(hidden)]
pub mod testkit;

#[doc(hidden)]
pub use cli::main;
