//! The deletions that are under way, and saying so when one takes long.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use karpenter_capi_core::{
    api::{kind::Kind, meta::Meta},
    model::Text,
    state::{
        fact::Claim,
        index::{Index, claim_label},
    },
};
use karpenter_capi_planner::disrupt::protection;

use crate::{
    events::{EventReason, warning},
    nodeclaim::launcher::Launcher,
    outbox::Outbox,
    status::{DeletedKind, Deletion},
    view::View,
};

/// A deletion is reported once it has taken this long, and again after each such time.
const REPORT_INTERVAL: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Deletions {
    all: Arc<[Deletion]>,
    /// How many whole intervals each deletion had lasted at the last review.
    intervals: BTreeMap<(DeletedKind, Text), u64>,
}

fn find_deletions(index: &Index) -> Arc<[Deletion]> {
    let has_claim = |machine: &Meta| {
        claim_label(&machine.labels).is_some_and(|it| index.claims.contains_key(&it))
    };
    let claims = index.our_claims().map(|claim| (DeletedKind::NodeClaim, &claim.metadata));
    let machines = index.machines.values().map(|machine| &machine.metadata);
    let orphans =
        machines.filter(|machine| !has_claim(machine)).map(|it| (DeletedKind::Machine, it));
    claims
        .chain(orphans)
        .filter_map(|(kind, it)| {
            Some(Deletion { kind, name: it.name.clone(), since: it.deleted()? })
        })
        .collect()
}

impl Deletions {
    pub fn all(&self) -> Arc<[Deletion]> {
        self.all.clone()
    }

    pub fn review(&mut self, view: &View, out: &mut Outbox, launcher: &Launcher) {
        self.all = find_deletions(&view.index);
        if !view.is_acting() {
            return;
        }
        let earlier = std::mem::take(&mut self.intervals);
        for Deletion { kind, name, since } in self.all.iter() {
            let age = Duration::try_from(view.now.wall.duration_since(*since)).unwrap_or_default();
            let intervals = age.as_secs() / REPORT_INTERVAL.as_secs();
            let key = (*kind, name.clone());
            let is_due = intervals > earlier.get(&key).copied().unwrap_or(0);
            self.intervals.insert(key, intervals);
            if !is_due {
                continue;
            }
            let lasted = format!("has been deleting for {} minutes", age.as_secs() / 60);
            if *kind == DeletedKind::Machine {
                tracing::warn!(machine = %name, "a Machine without a NodeClaim {lasted}; its conditions say why");
            } else if let Some(claim) = view.index.claims.get(name.as_str()) {
                let message = format!("It {lasted}: {}", waits_for(view, launcher, claim));
                out.emit(
                    view,
                    warning(EventReason::DeletionStuck, message)
                        .on(Kind::NodeClaim, &claim.metadata),
                );
            }
        }
    }
}

fn waits_for(view: &View, launcher: &Launcher, claim: &Claim) -> String {
    if let Err(not_ready) = view.active_cluster() {
        return not_ready.message;
    }
    match launcher.last_error(&claim.metadata.name) {
        Some(error) => error.into(),
        None => protection::deletion_waits_for(&view.index, claim, view.now.wall),
    }
}
