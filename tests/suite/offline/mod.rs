//! Tests that need no server.

mod azure;
mod cases;
mod catalog;
mod devices;
mod disruption;
mod doctor;
mod dump;
mod examples;
mod explaining;
mod gangs;
mod hard_plans;
mod inputs;
mod migrating;
mod money;
mod packaging;
mod planning;
mod previews;
mod project;
mod properties;
mod providers;
mod readers;
mod reference;
mod simulate;
mod templates;
mod terminal;
mod trust;
