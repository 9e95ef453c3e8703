//! Which nodes to launch for pending pods, and which nodes to remove or replace. Both are pure functions of the index.

pub mod disrupt;
pub mod plan;
