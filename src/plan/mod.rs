//! The planner: from pending pods to the cheapest nodes that hold them. It is a pure function of its snapshot.
//!
//! `problem` turns the snapshot into integers and bit sets. `search` proposes placements, with `pack` for the bulk.
//! `ledger` alone decides whether a placement is allowed.

pub mod draft;
mod ledger;
mod output;
mod pack;
mod problem;
mod relocate;
mod search;
mod spare;
mod why;

pub use output::{Plan, PlannedClaim, Target};
pub use pack::Effort;
pub use relocate::{Floor, Relocation, Relocator, Stranded, with_relocator};
pub use spare::cheapest_nodes;

use self::{ledger::Ledger, problem::Problem};
use crate::state::snapshot::Snapshot;

pub fn plan(snapshot: &Snapshot) -> Plan {
    // A new node can add a domain to a spread that was not planned with it. Then plan again, knowing of that node.
    let mut assumed = Vec::new();
    loop {
        let problem = Problem::compile(snapshot, &assumed);
        let ledger = search::solve(Ledger::new(&problem), Effort::Thorough);
        let surprises = problem.offers_adding_domains(ledger.new_bins().map(|bin| ledger.bin(bin).place));
        if surprises.is_empty() {
            return output::write(&ledger);
        }
        assumed.extend(surprises);
    }
}
