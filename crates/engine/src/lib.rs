//! Every decision for one cluster: inputs go in, and effects come out. The engine reads no clock and
//! opens no connection, so the simulator can run it in virtual time.
//!
//! [`Engine`] owns the components and calls them in a fixed order. Each component keeps its own
//! state, reads the cluster through a shared `View`, and acts through an `Outbox`. One component may
//! ask another a question, but changes it only by posting a `Message`. Whatever a component keeps in
//! memory alone is safe to lose.

mod claim_context;
mod crd_deletion;
mod disruption;
mod dry_run;
mod engine;
mod events;
mod flow;
pub mod metrics;
pub mod migration;
mod node_patches;
mod nodeclaim;
mod nodeclass;
mod nodepool;
mod outbox;
mod per_claim;
mod pod_writes;
pub mod protocol;
mod provisioner;
mod queue;
mod recovery;
mod related;
mod settings;
mod status;
pub mod task;
mod termination;
pub mod uninstall;
mod view;

pub use self::{
    engine::Engine,
    settings::Settings,
    status::{ClusterMatch, DeletedKind, Deletion, EngineStatus, Survey},
};
