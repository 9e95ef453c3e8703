//! The compact picture of a cluster, built the same way from watches and from files.

pub mod buffer;
mod caps;
pub mod controller;
pub mod fact;
pub mod index;
pub mod lessons;
pub mod manifest;
pub mod measured;
pub mod pod;
pub mod pools;
pub mod progress;
pub mod restraints;
mod shape;
pub mod snapshot;
pub mod tenancy;
mod views;
mod volumes;
