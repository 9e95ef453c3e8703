//! The compact picture of a cluster, built the same way from watches and from files.

pub mod buffer;
pub mod fact;
pub mod index;
mod intern;
pub mod manifest;
pub mod pod;
pub mod pools;
mod shape;
pub mod snapshot;
pub mod tenancy;
mod views;
mod volumes;
