//! Giving up a launch that the provider has refused.

use std::time::Duration;

use karpenter_capi_core::{
    api::kind::{GroupKind, Source},
    capi::failure::{LaunchError, ProviderError},
    model::keys,
    state::fact::Row,
};

use super::{Cause, Pass};
use crate::{
    Step,
    learning::is_granted,
    protocol::{Action, ApiError, Call, Reply, Severity},
};

const EVENT_POLL: Duration = Duration::from_secs(10);

pub fn newest_first(outcome: &Result<Reply, ApiError>) -> Vec<String> {
    let Ok(Reply::Objects(facts)) = outcome else { return Vec::new() };
    let rows = facts.iter().filter_map(|fact| {
        if let Row::Warning(at, message) = &fact.row { Some((at, message)) } else { None }
    });
    let mut warnings: Vec<_> = rows.collect();
    warnings.sort();
    warnings.into_iter().rev().take(5).map(|(_, message)| message.clone()).collect()
}

impl Pass<'_> {
    pub(super) fn provider_trouble(&self) -> Option<ProviderError> {
        let (machine, profile) = self.engine.index.infrastructure_of(&self.claim)?;
        let warnings = self.engine.claims.get(&self.name).and_then(|memo| memo.warnings.as_ref());
        machine.report.trouble(profile, warnings.map_or(&[], |(warnings, _)| warnings))
    }

    /// Reads the Events, where the status alone does not tell.
    fn read_warnings(&mut self) -> Step {
        let (read_at, uptime) =
            (self.memo().warnings.as_ref().map(|(_, at)| *at), self.engine.now.uptime);
        let Some((machine, profile)) = self.engine.index.infrastructure_of(&self.claim) else {
            return Ok(());
        };
        let is_polled = profile.reports_in_events && !is_granted(&self.engine.index, &self.claim);
        let list = Action::ListWarnings(machine.metadata.uid.clone());
        let call = Call::new(Source::Management(GroupKind::event()), &machine.metadata.name, list);
        match read_at {
            None if machine.report.has_failed_silently(profile) => return Err(call.into()),
            Some(at) if is_polled && at + EVENT_POLL <= uptime => return Err(call.into()),
            None if is_polled => self.memo().warnings = Some((Vec::new(), uptime)),
            _ => {}
        }
        if is_polled {
            self.engine.agenda.wake(&self.subject, read_at.unwrap_or(uptime) + EVENT_POLL);
        }
        Ok(())
    }

    /// CAPZ retries a refused VM for ever, and may even call it ready. Once there is a Node, the VM is real.
    pub(super) fn check_refusal(&mut self) -> Step {
        if self.has_had_node() || self.engine.active_cluster().is_err() {
            return Ok(());
        }
        self.read_warnings()?;
        if let Some(ProviderError::Refused(refusal)) = self.provider_trouble() {
            return self.give_up(&refusal.message, Some(&refusal));
        }
        let has_got_through =
            is_granted(&self.engine.index, &self.claim) && self.memo().verdict.is_none();
        self.memo().refusal.take_if(|_| has_got_through);
        self.memo().refusal.clone().map_or(Ok(()), |why| self.give_up(&why, None))
    }

    fn give_up(&mut self, why: &str, own: Option<&LaunchError>) -> Step {
        let [size, zone, capacity_type] = [keys::INSTANCE_TYPE, keys::ZONE, keys::CAPACITY_TYPE]
            .map(|key| self.claim.metadata.labels.value(key));
        let place = zone.map(|zone| format!(" in zone {zone}")).unwrap_or_default();
        let message = format!(
            "{} {}{place} cannot be had: {why}",
            capacity_type.unwrap_or_default(),
            size.unwrap_or_default()
        );
        let (is_news, deletion) = self.condemn(Cause::InsufficientCapacity, &message)?;
        if is_news {
            self.memo().error_code = own.and_then(|refusal| refusal.rule.as_ref()?.code.clone());
            own.into_iter().for_each(|refusal| self.engine.note_refusal(&self.claim, refusal));
            self.tell(Severity::Warning, "InsufficientCapacityError", &message);
            for pod in std::mem::take(&mut self.memo().awaited_by) {
                if self.engine.index.pending.contains(&pod) {
                    self.engine.tell_pod(
                        &pod,
                        Severity::Warning,
                        "FailedScheduling",
                        format!("Planning again, as {message}"),
                    );
                }
            }
        }
        Err(deletion.into())
    }
}
