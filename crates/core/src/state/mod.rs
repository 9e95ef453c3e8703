//! The compact picture of a cluster, built the same way from watches and from files.

pub mod buffer;
mod caps;
pub mod controller;
pub mod fact;
pub mod index;
pub mod launch_limits;
pub mod learned;
pub mod manifest;
pub mod measured;
pub mod node_usage;
pub mod pod;
pub mod pools;
pub mod progress;
mod shape;
pub mod snapshot;
mod views;
mod volumes;
