//! Karpenter for Cluster API clusters. This crate is a program: its Rust items are not an API.

mod api;
mod capi;
mod catalog;
mod cli;
mod model;
mod plan;
mod report;
mod state;

#[doc(hidden)]
pub use cli::main;
