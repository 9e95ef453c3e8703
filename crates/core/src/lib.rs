//! What karpenter-capi knows about a cluster: its API types, Cluster API's templates, the catalog of instance types, and
//! an index of the objects that it watches. Nothing here opens a connection or reads a clock.

pub mod api;
pub mod capi;
pub mod catalog;
pub mod devices;
pub mod model;
pub mod state;
