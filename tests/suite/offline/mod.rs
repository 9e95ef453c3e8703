//! Tests that need no server.

mod azure;
mod catalog;
mod disruption;
mod inputs;
mod planning;
mod project;
mod properties;
mod providers;
mod readers;
mod templates;
