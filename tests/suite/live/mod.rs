//! The real program against a real control plane. Cluster API, the cloud and the kubelets are simulated.

mod commands;
mod consolidating;
mod failures;
mod lanes;
mod launching;
mod peers;
mod providers;
mod proxy;
mod real_managers;
mod refusals;
mod removing;
mod renewing;
mod repairing;
mod rig;
mod scheduler;
mod schemas;
mod steering;
mod upgrading;
mod upstream;
