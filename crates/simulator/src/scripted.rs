//! The world as a test drives it: apply objects, break something, run, assert. The audit watches
//! all the while.

use std::{rc::Rc, time::Duration};

use karpenter_capi_engine::protocol::Call;
use serde_json::Value;

use super::{App, RunKind, Sabotage, Step, World};
use crate::{CloudSettings, objects::name};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Delays the next request whose description contains `words`. If `crashes` is set, the controller
/// also crashes as it sends the request.
pub struct DelayedRequest {
    pub words: String,
    pub delay: Duration,
    pub crashes: bool,
}

impl World {
    /// A Cluster, a NodeClass named `default` and a running controller, with no pool and no fault.
    pub fn scripted() -> Self {
        Self { trace: Some(Vec::new()), ..Self::new(0, RunKind::Scripted, None) }
    }

    /// Runs for a span of virtual time. The error is the first promise that was broken.
    pub fn run_for(&mut self, span: Duration) -> Result<(), String> {
        self.publish();
        self.script.length = self.clock + span;
        self.schedule(span, Step::Reconcile);
        self.run().map_err(|violation| format!("at {}s: {violation}", self.clock.as_secs()))
    }

    /// Fails if `holds` has not come true within `timeout`.
    pub fn run_until(
        &mut self,
        timeout: Duration,
        holds: impl Fn(&Self) -> bool,
    ) -> Result<(), String> {
        let end = self.clock + timeout;
        while !holds(self) {
            if self.clock >= end {
                return Err(format!(
                    "at {}s: it has not happened; the last write was {}",
                    end.as_secs(),
                    self.last_write.1
                ));
            }
            self.run_for(POLL_INTERVAL)?;
        }
        Ok(())
    }

    /// Runs until nothing has been written for an hour, and checks that all is in order then.
    pub fn settle(&mut self) -> Result<(), String> {
        self.publish();
        self.script.lifted_at = Some(self.clock);
        self.script.length = self.clock + super::script::RECOVERY_TIMEOUT;
        let outcome = self.run().and_then(|()| self.audit_end());
        self.script.lifted_at = None;
        outcome
    }

    pub fn now(&self) -> Duration {
        self.clock
    }

    pub fn list(&self, kind: &str) -> Vec<Rc<Value>> {
        self.store.all(kind).cloned().collect()
    }

    /// Gets an object from the workload cluster of the controller that [`Self::start_foreign_controller`] has
    /// started.
    pub fn get_in_other_cluster(&self, kind: &str, name: &str) -> Option<Rc<Value>> {
        self.other_cluster.find(kind, "", name)
    }

    /// Removes an object despite its finalizers, as if it had been lost.
    pub fn erase(&mut self, kind: &str, name: &str) {
        if let Some(object) = self.get(kind, name) {
            self.store.erase(&object);
        }
    }

    pub fn deploy(&mut self, app: App) {
        self.add_app(app);
    }

    fn app_named(&self, name: &str) -> Option<usize> {
        self.workloads.all.iter().position(|workload| workload.app.name == name)
    }

    pub fn change_app(&mut self, name: &str, change: impl FnOnce(&mut App)) {
        if let Some(id) = self.app_named(name) {
            self.edit_app(id, change);
        }
    }

    pub fn ready_pods(&self, app: &str) -> usize {
        self.app_named(app).map_or(0, |id| self.workloads.ready(id))
    }

    /// The names of an app's pods that are bound and not terminating, each with its node.
    pub fn pods(&self, app: &str) -> Vec<(String, String)> {
        let own = self
            .workloads
            .pods
            .iter()
            .filter(|(_, pod)| Some(pod.app) == self.app_named(app) && pod.ends_at.is_none());
        own.filter_map(|(name, pod)| Some((name.clone(), pod.node.clone()?))).collect()
    }

    /// The names of the VMs, which are also those of their Machines and Nodes.
    pub fn vms(&self) -> Vec<String> {
        self.cloud.vms.keys().cloned().collect()
    }

    pub fn claim_of(&self, node: &str) -> Option<String> {
        self.claim_on(node).map(|claim| name(claim).into())
    }

    /// How often something has happened, such as `evictions` or `VMs`.
    pub fn tally(&self, what: &str) -> u64 {
        self.tally.get(what).copied().unwrap_or(0)
    }

    /// The controllers' writes and events that contain all of `parts`.
    pub fn writes(&self, parts: &[&str]) -> Vec<String> {
        self.trace
            .iter()
            .flatten()
            .filter(|line| parts.iter().all(|part| line.contains(part)))
            .cloned()
            .collect()
    }

    pub fn set_boot_time(&mut self, boot_time: Duration) {
        self.cloud.settings.boot_time = boot_time..boot_time + POLL_INTERVAL;
    }

    pub fn cloud(&mut self) -> &mut CloudSettings {
        &mut self.cloud.settings
    }

    pub fn plant(&mut self, fault: Sabotage) {
        self.sabotage = Some(fault);
    }

    /// From now on, changes to this kind take `lag` to reach the controllers.
    pub fn delay_watch(&mut self, kind: &str, lag: Duration) {
        self.faults.watch_lags.insert(kind.into(), lag);
        self.propagation_delay = self.propagation_delay.max(lag + POLL_INTERVAL * 20);
    }

    pub fn delay_request(&mut self, delayed_request: DelayedRequest) {
        self.propagation_delay =
            self.propagation_delay.max(delayed_request.delay + POLL_INTERVAL * 20);
        self.faults.delayed_request = Some(delayed_request);
    }

    /// Whether the call that [`Self::delayed_request`] waits for has been made.
    pub fn has_delayed_request(&self) -> bool {
        self.faults.delayed_request.is_none()
    }

    pub(super) fn take_delayed_request(&mut self, call: &Call) -> Option<DelayedRequest> {
        self.faults
            .delayed_request
            .take_if(|delayed_request| call.to_string().contains(&delayed_request.words))
    }
}
