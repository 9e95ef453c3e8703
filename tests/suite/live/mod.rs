//! The real program against a real control plane. Cluster API, the cloud and the kubelets are simulated.

mod commands;
mod failures;
mod launching;
mod proxy;
mod real_managers;
mod removing;
mod rig;
mod scheduler;
mod schemas;
mod upstream;
