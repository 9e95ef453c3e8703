//! The API server: it answers the controller's calls, and reports each change to whoever watches.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    api::{
        kind::{Kind, Source},
        meta::Version,
    },
    capi::inventory::text,
    model::{keys, names::NamespacedName},
    state::fact::{Fact, Row},
};
use karpenter_capi_engine::protocol::{Action, Call, Input, Outcome, Reply, WatchEvent};

use super::{
    budgets::Budgets,
    pods::{Cluster, Ending, PodEvent, PodId},
};
use crate::{
    kind_of,
    store::{Store, api_error},
};

#[derive(Default)]
pub struct Server {
    /// Every object but pods and PodDisruptionBudgets, which change too often to be kept as JSON.
    pub store: Store,
    pub cluster: Cluster,
    pub budgets: Budgets,
    /// What is on its way to the controller.
    pub inputs: Vec<Input>,
    /// The sources that the controller watches, by kind.
    watched: BTreeMap<String, Source>,
    pub evictions: u64,
}

impl Server {
    pub fn watch(&mut self, source: Source) {
        let kind = kind_of(&source);
        let version = Version(self.store.version);
        let fact = |key: &NamespacedName, row| Fact { key: key.clone(), version, row };
        let facts = match source {
            Source::Workload(Kind::Pod) => self.pod_facts(self.cluster.pods.keys()),
            Source::Workload(Kind::PodDisruptionBudget) => {
                self.budgets.all().map(|(key, it)| fact(key, Row::Pdb(it.clone()))).collect()
            }
            _ => self.store.all(kind).flat_map(|it| Fact::read(&source, &**it)).collect(),
        };
        self.watched.insert(kind.into(), source.clone());
        let events =
            [WatchEvent::ListStarted, WatchEvent::Listed(facts), WatchEvent::ListFinished(version)];
        self.inputs.extend(events.map(|event| Input::Watch(source.clone(), event)));
    }

    pub fn unwatch(&mut self, source: &Source) {
        self.watched.remove(kind_of(source));
    }

    pub fn source_of(&self, kind: &str) -> Option<Source> {
        self.watched.get(kind).cloned()
    }

    /// Reports a change to an object that is not in the store. `None` says that it is gone.
    pub fn report(&mut self, kind: Kind, key: NamespacedName, row: Option<Row>) {
        self.store.version += 1;
        let version = Version(self.store.version);
        let event = match row {
            Some(row) => WatchEvent::Changed(Box::new(Fact { key, version, row })),
            None => WatchEvent::Deleted(key, version),
        };
        if self.watched.contains_key(kind.name()) {
            self.inputs.push(Input::Watch(kind.into(), event));
        }
    }

    fn pod_facts<'a>(&self, ids: impl Iterator<Item = &'a PodId>) -> Vec<Fact> {
        let version = Version(self.store.version);
        let pods = ids.filter_map(|id| self.cluster.pods.get_key_value(id));
        pods.map(|(id, pod)| Fact { key: pod.key.clone(), version, row: Row::Pod(pod.row(*id)) })
            .collect()
    }

    pub fn serve(&mut self, call: &Call) -> Outcome {
        match call.action {
            Action::ListWarnings(_) => Ok(Reply::Objects(Vec::new())),
            Action::ListOnNode => {
                let host = self.cluster.hosts.get(call.key.name());
                Ok(Reply::Objects(self.pod_facts(host.into_iter().flat_map(|host| &host.pods))))
            }
            _ if call.source == Kind::Pod.into() => self.serve_pod(call),
            _ => {
                let Some(object) = self.store.serve(call)? else { return Ok(Reply::Done) };
                let fact = Fact::read_strictly(&call.source, &*object);
                Ok(Reply::Object(fact.map_err(|error| api_error(500, &error.to_string()))?.into()))
            }
        }
    }

    fn serve_pod(&mut self, call: &Call) -> Outcome {
        let cluster = &mut self.cluster;
        let not_found = || api_error(404, "not found");
        let id = *cluster.ids.get(&call.key).ok_or_else(not_found)?;
        let pod = cluster.pods.get_mut(&id).ok_or_else(not_found)?;
        match &call.action {
            Action::PatchStatus(patch) if patch["status"].is_null() => {
                let Some(cost) = patch["metadata"]["annotations"].get(keys::POD_DELETION_COST)
                else {
                    return Err(api_error(409, "the object has changed"));
                };
                pod.deletion_cost = text(cost).and_then(|cost| cost.parse().ok());
                cluster.events.push(PodEvent::Changed(id));
            }
            Action::PatchStatus(_) if pod.running.is_some() => {
                return Err(api_error(409, "the object has changed"));
            }
            Action::PatchStatus(patch) => {
                pod.nominated = text(&patch["status"]["nominatedNodeName"]).map(Into::into);
                cluster.events.push(PodEvent::Changed(id));
            }
            Action::Evict(..) => {
                if !self.budgets.allow_evicting(&pod.template.clone(), cluster) {
                    return Err(api_error(429, "it would violate the pod's disruption budget"));
                }
                self.evictions += 1;
                cluster.remove(id, Ending::Deleted);
            }
            Action::Delete { .. } => cluster.remove(id, Ending::Deleted),
            _ => {}
        }
        Ok(Reply::Done)
    }
}
