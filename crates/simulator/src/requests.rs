//! The engines' requests to the API servers, and the faults that they meet on the way.

use karpenter_capi_core::api::kind::Kind;
use karpenter_capi_engine::protocol::{Action, ApiError, Call, Input, ReconcileKey, Reply};
use rand::RngExt;
use serde_json::json;

use super::{
    Sabotage, Step, World,
    controllers::ControllerId,
    faults::RequestFault,
    kind_of,
    store::{api_error, key_of_call},
    watches::RECONCILE_DELAY,
};

/// This is over ten times the writes that a scenario takes for each node.
const MAX_WRITES_PER_NODE: u64 = 1000;

impl World {
    /// Serves a request from another workload cluster's controller. That controller may write to
    /// its own cluster, as long as it adopts none of our Machines.
    pub(super) fn serve_foreign(&mut self, id: ControllerId, key: ReconcileKey, call: &Call) {
        let is_in_other_cluster = call.source.is_in_workload_cluster();
        if call.is_write() && (!is_in_other_cluster || kind_of(&call.source) == "NodeClaim") {
            self.violation = Some(format!("another cluster's controller tried to {call}"));
        }
        if is_in_other_cluster {
            std::mem::swap(&mut self.store, &mut self.other_cluster);
        }
        let outcome = self.execute(call);
        if is_in_other_cluster {
            std::mem::swap(&mut self.store, &mut self.other_cluster);
        }
        self.schedule(RECONCILE_DELAY, Step::Input(id, Input::Reply(key, outcome)));
    }

    /// Sends a request on its way, and decides whether a fault strikes it.
    pub(super) fn dispatch(&mut self, id: ControllerId, key: ReconcileKey, call: Call) {
        if call.is_write() {
            self.note_write(call.to_string());
        }
        let delay = self.latency();
        if let Some(delayed_request) = self.take_delayed_request(&call) {
            if delayed_request.crashes {
                self.restart_controller();
            }
            self.schedule(delayed_request.delay, Step::Call(id, Some(key), call));
            return;
        }
        let Some(fault) = self.faults.request_fault() else {
            self.schedule(delay, Step::Call(id, Some(key), call));
            return;
        };
        self.count(&format!("fault: {fault:?}"));
        tracing::debug!(second = self.clock.as_secs(), "{fault:?}: {call}");
        let long_delay = delay + self.faults.delay();
        let (arrives_in, fails_in, code) = match fault {
            RequestFault::Conflict => {
                let annotations = json!({"touched": self.serial.to_string()});
                let touch = json!({"metadata": {"annotations": annotations}});
                _ = self.store.patch(kind_of(&call.source), &key_of_call(&call), &touch);
                self.schedule(delay, Step::Call(id, Some(key), call));
                return;
            }
            RequestFault::LostRequest => (None, long_delay, None),
            RequestFault::LostReply => (Some(delay), long_delay, None),
            RequestFault::LateLanding => (Some(long_delay), delay, None),
            RequestFault::Throttled => (None, delay, Some(429)),
            RequestFault::ServerError => {
                let takes_effect = self.faults.random.random_bool(0.5);
                (takes_effect.then_some(delay), delay * 2, Some(500))
            }
        };
        if let Some(delay) = arrives_in {
            self.schedule(delay, Step::Call(id, None, call));
        }
        let error = ApiError { code, ..api_error(0, "something went wrong") };
        self.schedule(fails_in, Step::Input(id, Input::Reply(key, Err(error))));
    }

    /// Audits and executes a request that has reached its server. `reply_to` is `None` if nobody
    /// waits for the response.
    pub(super) fn serve(
        &mut self,
        id: ControllerId,
        reply_to: Option<ReconcileKey>,
        mut call: Call,
    ) -> Result<(), String> {
        if let Some(sabotage) = self.sabotage {
            self.tamper(sabotage, &mut call, reply_to.is_none());
        }
        self.audit_call(&call)?;
        let outcome = self.execute(&call);
        let delay = self.latency();
        if let Some(key) = reply_to {
            self.schedule(delay, Step::Input(id, Input::Reply(key, outcome)));
        }
        if !call.is_write() {
            return Ok(());
        }
        self.count("writes");
        let writes = self.tally["writes"];
        // No pod needs more than one node, and a few nodes have no pod.
        let max_nodes = self.workloads.pods.len() as u64 + 5;
        if !self.script.scenarios.is_empty() && writes > MAX_WRITES_PER_NODE * max_nodes {
            return Err(format!("it never settles: {call}"));
        }
        if self.controllers.contains_key(&id) && self.faults.crashes_after(writes) {
            self.count("fault: crash");
            tracing::debug!(second = self.clock.as_secs(), "crash after {call}");
            self.kill_controller();
            let downtime = self.faults.delay();
            self.after(downtime, Self::start_controller);
        }
        Ok(())
    }

    fn tamper(&mut self, sabotage: Sabotage, call: &mut Call, is_unanswered: bool) {
        match (sabotage, kind_of(&call.source), &mut call.action) {
            (Sabotage::GenerateNames, "Machine", Action::Create(machine)) if is_unanswered => {
                machine["metadata"]["name"] = format!("generated-{}", self.serial).into();
            }
            (Sabotage::StripFinalizers, "Machine", Action::Delete { .. }) => {
                let patch = json!({"metadata": {"finalizers": []}});
                _ = self.store.patch("Machine", &key_of_call(call), &patch);
            }
            _ => {}
        }
    }

    fn execute(&mut self, call: &Call) -> Result<Reply, ApiError> {
        let Call { source, action, .. } = call;
        let kind = kind_of(source);
        let is_pod = *source == Kind::Pod.into();
        let key = key_of_call(call);
        let object = match action {
            Action::ListOnNode => {
                let pods = self.store.all(kind).filter(|pod| pod["spec"]["nodeName"] == key.name());
                return pods
                    .map(|pod| self.fact(source, pod))
                    .collect::<Result<_, _>>()
                    .map(Reply::Objects);
            }
            Action::ListWarnings(_) => {
                let event = |message| json!({"kind": "Event", "metadata": {"name": "e"}, "message": message});
                let events = self.cloud.warning(key.name()).map(event);
                let facts = events.iter().map(|event| self.fact(source, event));
                return facts.collect::<Result<_, _>>().map(Reply::Objects);
            }
            Action::Evict(uid, _) => return self.evict(key.name(), uid).map(|()| Reply::Done),
            Action::Delete { uid, grace_seconds, .. } if is_pod => {
                if self.pod_with_uid(key.name(), uid).is_none() {
                    return Err(api_error(404, "not found"));
                }
                self.delete_pod(key.name(), *grace_seconds);
                return Ok(Reply::Done);
            }
            Action::Create(_) if self.is_crd_deleted(kind) => {
                return Err(api_error(405, "its CRD is being deleted"));
            }
            _ => self.store.serve(call)?,
        };
        let Some(object) = object else { return Ok(Reply::Done) };
        if is_pod {
            self.note_nomination(key.name(), &object);
            return Ok(Reply::Done);
        }
        self.fact(source, &object).map(|fact| Reply::Object(Box::new(fact)))
    }
}
