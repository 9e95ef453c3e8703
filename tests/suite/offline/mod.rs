//! Tests that need no server.

mod inputs;
mod planning;
mod project;
mod properties;
mod readers;
mod templates;
