//! Taking in facts and replies.

use karpenter_capi_core::{
    api::kind::Source,
    capi::machine,
    model::names::NamespacedName,
    state::fact::{Fact, Row},
};

use super::{
    Engine,
    job::PlannerResult,
    protocol::{Action, ApiError, Call, Event, Input, ReconcileKey, Reply, Severity, WatchEvent},
};

impl Engine {
    pub(super) fn take_in(&mut self, input: Input) {
        match input {
            Input::Leading => self.is_leading = true,
            Input::Lease(lease) => {
                self.resolving.is_due |= lease != self.lease;
                self.lease = lease;
            }
            Input::Cluster(found) => {
                if let Ok(cluster) = &found {
                    self.index.inventory.namespace = cluster.namespace().into();
                }
                self.cluster = Some(found.map(|cluster| cluster.name().into()));
                self.resolving.is_due = true;
            }
            Input::Watch(source, sight) => self.take_sight(&source, sight),
            Input::Reply(subject, outcome) => self.take_reply(&subject, outcome),
            Input::PlannerResult(job) => self.take_result(*job),
        }
    }

    fn take_result(&mut self, finished: PlannerResult) {
        self.count_finished(&finished);
        match finished {
            PlannerResult::Provision(_, plan) if self.settings.is_dry_run => {
                self.rehearsed_plan(&plan)
            }
            PlannerResult::Survey(_, result) if self.settings.is_dry_run => {
                self.rehearsed_look(&result)
            }
            PlannerResult::Provision(snapshot, plan) => self.carry_out(&snapshot, &plan),
            PlannerResult::Steer(snapshot, plan) => self.nominate(&snapshot, &plan),
            PlannerResult::Survey(simulation, result) => self.surveyed(&simulation, result),
            PlannerResult::Confirm(simulation, outcome) => self.confirmed(&simulation, outcome),
            PlannerResult::Verify(simulation, outcomes) => self.verified(&simulation, outcomes),
        }
    }

    fn take_sight(&mut self, source: &Source, sight: WatchEvent) {
        let Some(feed) = self.feeds.0.get_mut(source) else { return };
        match sight {
            WatchEvent::ListStarted => feed.start_list(),
            WatchEvent::Listed(mut facts) => {
                facts.retain(|fact| feed.accept_listed(&fact.key, fact.version));
                facts.into_iter().for_each(|fact| self.change(source, fact.key, Some(fact.row)));
            }
            WatchEvent::ListFinished(version) => {
                let has_recovered = feed.problem.is_some() || !feed.has_listed();
                if feed.problem.is_some() {
                    tracing::info!(kind = %source, "can read again");
                }
                feed.finish_list(version)
                    .into_iter()
                    .for_each(|key| self.change(source, key, None));
                self.resolving.is_due |= has_recovered;
            }
            WatchEvent::Changed(fact) => self.learn(source, *fact),
            WatchEvent::Deleted(key, version) => {
                if feed.accept_deletion(source, &key, version, self.now.uptime) {
                    self.change(source, key, None);
                }
            }
            WatchEvent::Unreadable(not_ready) => {
                if feed.problem.replace(not_ready.clone()).as_ref() != Some(&not_ready) {
                    tracing::error!(kind = %source, reason = not_ready.reason, "{not_ready}");
                    self.resolving.is_due = true;
                }
            }
        }
    }

    fn learn(&mut self, source: &Source, fact: Fact) {
        if self.feeds.0.get_mut(source).is_some_and(|feed| feed.accept(&fact.key, fact.version)) {
            self.change(source, fact.key, Some(fact.row));
        }
    }

    /// `None` removes the object.
    pub(super) fn change(&mut self, source: &Source, key: NamespacedName, row: Option<Row>) {
        let row = row.filter(|row| self.may_be_ours(row));
        if let Some(Row::Malformed(metadata, error)) = &row {
            let message = format!(
                "{source} {} cannot be read, and is ignored until it is corrected: {error}",
                key.name()
            );
            match source {
                Source::Workload(kind) if self.is_leading => {
                    self.tell(Event::on(*kind, metadata, Severity::Warning, "Unreadable", message));
                }
                _ => tracing::warn!("{message}"),
            }
            return;
        }
        self.count_change(source, &key, row.as_ref());
        self.forget_namesake(key.name(), row.as_ref());
        self.weigh(source, &key, row.as_ref());
        self.note_for_returns(source, &key, row.as_ref());
        if self.is_stirring(source, &key, row.as_ref()) {
            self.stir();
        }
        // Once for what the object was linked to, and once for what it is linked to now.
        self.mark_linked(source, &key);
        match row {
            Some(row) => self.index.put(key.clone(), row),
            None => self.index.remove(source, &key),
        }
        self.mark_linked(source, &key);
    }

    fn take_reply(&mut self, subject: &ReconcileKey, outcome: Result<Reply, ApiError>) {
        let Some((call, took)) = self.agenda.finish(subject, outcome.is_ok(), self.now.uptime)
        else {
            return;
        };
        self.count_call(subject, &call, &outcome, took);
        let code = outcome.as_ref().err().and_then(|failure| failure.code);
        if call.source == Source::Crds {
            self.crds.note_reply(call.key.name(), &outcome, self.now.uptime.saturating_sub(took));
        }
        let is_foreign =
            matches!(&outcome, Ok(Reply::Object(fact)) if !self.may_be_ours(&fact.row));
        let is_confirmed = if call.source == Source::clusters() {
            outcome.is_ok()
        } else {
            code == Some(404) || is_foreign
        };
        if call.action == Action::Get && is_confirmed {
            let confirmed = self.confirmed.entry(subject.clone()).or_default();
            // The Cluster is read last.
            confirmed.retain(|(source, _)| *source != Source::clusters());
            confirmed.insert((call.source.clone(), call.key.clone()));
        }
        match &outcome {
            Err(failure) if !is_routine(&call, code) => {
                tracing::warn!("cannot {call}: {}", failure.message)
            }
            Err(failure) => tracing::debug!("cannot {call}: {}", failure.message),
            Ok(_) => tracing::debug!("did {call}"),
        }
        match subject {
            ReconcileKey::Claim(name) => self.claim_heard(name, &call, &outcome),
            ReconcileKey::Eviction(pod) => self.eviction_heard(pod, &outcome),
            ReconcileKey::Secret(name) => self.secret_heard(name, &outcome),
            ReconcileKey::Nomination(pod) => self.nomination_heard(pod, &outcome),
            ReconcileKey::Buffer(key) => self.buffer_heard(key, &call, &outcome),
            _ => {}
        }
        if let (Ok(Reply::Object(fact)), false) = (outcome, is_foreign) {
            self.learn(&call.source, *fact);
        }
    }

    /// A claim can name any Machine, so one of another cluster or of a control plane never enters the index.
    fn may_be_ours(&self, row: &Row) -> bool {
        let cluster =
            self.cluster.as_ref().and_then(|found| found.as_deref().ok()).unwrap_or_default();
        match row {
            Row::Machine(it) => machine::is_ours(&it.metadata, cluster),
            Row::Infrastructure(it) => machine::is_ours(&it.metadata, cluster),
            _ => true,
        }
    }
}

/// Whether a failure only shows that the object has changed or gone, or that a disruption budget is at work.
pub(super) fn is_routine(call: &Call, code: Option<u16>) -> bool {
    match call.action {
        Action::Create(_) => false,
        Action::Evict(..) => matches!(code, Some(404 | 409 | 429)),
        _ => matches!(code, Some(404 | 409)),
    }
}
