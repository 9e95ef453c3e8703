//! Tests that need no server.

mod disruption;
mod inputs;
mod planning;
mod project;
mod properties;
mod readers;
mod templates;
