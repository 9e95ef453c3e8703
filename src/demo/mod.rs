//! A real control plane on loopback, and a simulated Cluster API, cloud and kubelets to play
//! against it.

pub mod admin;
pub mod bench;
pub mod install;
pub mod live;
pub mod plane;
pub mod process;
pub mod setup;
