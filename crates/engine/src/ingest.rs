//! Taking in facts and replies.

use karpenter_capi_core::{
    api::kind::Source,
    capi::machine,
    model::names::NamespacedName,
    state::fact::{Fact, Row},
};

use super::{
    Engine,
    job::Finished,
    protocol::{Action, Call, Event, Failure, Input, Reply, Severity, Sight, Subject},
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
            Input::Finished(job) => self.take_result(*job),
        }
    }

    fn take_result(&mut self, finished: Finished) {
        self.count_finished(&finished);
        match finished {
            Finished::Provision(_, plan) if self.settings.is_dry_run => self.rehearsed_plan(&plan),
            Finished::Survey(_, ruling) if self.settings.is_dry_run => self.rehearsed_look(&ruling),
            Finished::Provision(snapshot, plan) => self.carry_out(&snapshot, &plan),
            Finished::Steer(snapshot, plan) => self.nominate(&snapshot, &plan),
            Finished::Survey(docket, ruling) => self.surveyed(&docket, ruling),
            Finished::Confirm(docket, outcome) => self.confirmed(&docket, outcome),
            Finished::Verify(docket, outcomes) => self.verified(&docket, outcomes),
        }
    }

    fn take_sight(&mut self, source: &Source, sight: Sight) {
        let Some(feed) = self.feeds.0.get_mut(source) else { return };
        match sight {
            Sight::ListStarted => feed.start_list(),
            Sight::Listed(mut facts) => {
                facts.retain(|fact| feed.accept_listed(&fact.key, fact.version));
                facts.into_iter().for_each(|fact| self.change(source, fact.key, Some(fact.row)));
            }
            Sight::ListFinished(version) => {
                let has_recovered = feed.problem.is_some() || !feed.has_listed();
                if feed.problem.is_some() {
                    tracing::info!(kind = %source, "can read again");
                }
                feed.finish_list(version).into_iter().for_each(|key| self.change(source, key, None));
                self.resolving.is_due |= has_recovered;
            }
            Sight::Changed(fact) => self.learn(source, *fact),
            Sight::Deleted(key, version) => {
                if feed.accept_deletion(source, &key, version, self.now.uptime) {
                    self.change(source, key, None);
                }
            }
            Sight::Unreadable(obstacle) => {
                if feed.problem.replace(obstacle.clone()).as_ref() != Some(&obstacle) {
                    tracing::error!(kind = %source, reason = obstacle.reason, "{obstacle}");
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
            let message =
                format!("{source} {} cannot be read, and is ignored until it is corrected: {error}", key.name());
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

    fn take_reply(&mut self, subject: &Subject, outcome: Result<Reply, Failure>) {
        let Some((call, took)) = self.agenda.finish(subject, outcome.is_ok(), self.now.uptime) else { return };
        self.count_call(subject, &call, &outcome, took);
        let code = outcome.as_ref().err().and_then(|failure| failure.code);
        if call.source == Source::Crds {
            self.crds.note_reply(call.key.name(), &outcome, self.now.uptime.saturating_sub(took));
        }
        let is_foreign = matches!(&outcome, Ok(Reply::Object(fact)) if !self.may_be_ours(&fact.row));
        let is_confirmed =
            if call.source == Source::clusters() { outcome.is_ok() } else { code == Some(404) || is_foreign };
        if call.action == Action::Get && is_confirmed {
            let confirmed = self.confirmed.entry(subject.clone()).or_default();
            // The Cluster is read last.
            confirmed.retain(|(source, _)| *source != Source::clusters());
            confirmed.insert((call.source.clone(), call.key.clone()));
        }
        match &outcome {
            Err(failure) if !is_routine(&call, code) => tracing::warn!("cannot {call}: {}", failure.message),
            Err(failure) => tracing::debug!("cannot {call}: {}", failure.message),
            Ok(_) => tracing::debug!("did {call}"),
        }
        match subject {
            Subject::Claim(name) => self.claim_heard(name, &call, &outcome),
            Subject::Eviction(pod) => self.eviction_heard(pod, &outcome),
            Subject::Secret(name) => self.secret_heard(name, &outcome),
            Subject::Nomination(pod) => self.nomination_heard(pod, &outcome),
            Subject::Buffer(key) => self.buffer_heard(key, &call, &outcome),
            _ => {}
        }
        if let (Ok(Reply::Object(fact)), false) = (outcome, is_foreign) {
            self.learn(&call.source, *fact);
        }
    }

    /// A claim can name any Machine, so one of another cluster or of a control plane never enters the index.
    fn may_be_ours(&self, row: &Row) -> bool {
        let cluster = self.cluster.as_ref().and_then(|found| found.as_deref().ok()).unwrap_or_default();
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
