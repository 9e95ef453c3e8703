//! Objects that have lost their owner, or that another provider left behind.

pub mod inherited;
pub mod orphans;
