//! The compact picture of a cluster, built the same way from watches and from files.

pub mod boot_times;
pub mod buffer;
mod caps;
mod chosen_offering;
pub mod controller;
mod daemons;
pub mod expectations;
pub mod fact;
pub mod index;
mod job_retries;
pub mod launch_limits;
pub mod learned;
pub mod manifest;
pub mod measured;
pub mod node_usage;
mod observations;
pub mod pod;
pub mod pools;
pub mod progress;
mod rows;
mod shape;
pub mod snapshot;
pub mod stuck_pods;
pub mod topology_keys;
mod volumes;
