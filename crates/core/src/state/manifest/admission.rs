//! The defaults that an API server gives a new pod.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{
    api::{
        pod::{PodSpec, PodStatus},
        pod_requests::containers_requests,
        workload::{LimitRange, PriorityClass, RuntimeClass},
    },
    model::{FieldError, Text, names::NamespacedName},
    state::fact::typed,
};

#[derive(Default)]
pub struct Admission {
    limit_ranges: BTreeMap<NamespacedName, LimitRange>,
    runtimes: BTreeMap<Text, RuntimeClass>,
    priorities: BTreeMap<Text, PriorityClass>,
}

impl Admission {
    pub fn add(&mut self, kind: &str, object: &Value) -> Result<(), FieldError> {
        match kind {
            "LimitRange" => {
                let range: LimitRange = typed(object)?;
                self.limit_ranges.insert(range.metadata.namespaced_name(), range);
            }
            "RuntimeClass" => {
                let class: RuntimeClass = typed(object)?;
                self.runtimes.insert(class.metadata.name.clone(), class);
            }
            _ => {
                let class: PriorityClass = typed(object)?;
                self.priorities.insert(class.metadata.name.clone(), class);
            }
        }
        Ok(())
    }

    pub fn admit(&self, namespace: &str, spec: &mut PodSpec) {
        spec.default_requests();
        let mut pod_limits = spec.resources.limits.clone();
        if !pod_limits.is_empty() {
            let requested = containers_requests(spec, &PodStatus::default());
            pod_limits.retain(|resource, _| !requested.contains(resource));
            spec.resources.requests.underlay(&pod_limits);
        }
        let ranges =
            self.limit_ranges.values().filter(|range| range.metadata.namespace == namespace);
        let items = ranges.flat_map(|range| &range.spec.limits);
        for item in items.filter(|item| item.subject == "Container") {
            for container in spec.all_containers() {
                for defaults in [&item.default_request, &item.default, &item.max, &item.min] {
                    container.resources.requests.underlay(defaults);
                }
            }
        }
        if let Some(runtime) = self.runtimes.get(&spec.runtime_class_name) {
            spec.overhead.underlay(&runtime.overhead.pod_fixed);
            spec.node_selector.underlay(&runtime.scheduling.node_selector);
            spec.tolerations.extend_from_slice(&runtime.scheduling.tolerations);
        }
        if spec.priority.is_none() {
            spec.priority = self.priority_of(&spec.priority_class_name);
        }
    }

    fn priority_of(&self, class_name: &str) -> Option<i32> {
        match class_name {
            "system-node-critical" => Some(2_000_001_000),
            "system-cluster-critical" => Some(2_000_000_000),
            "" => {
                let defaults = self.priorities.values().filter(|class| class.global_default);
                defaults.map(|class| class.value).min()
            }
            name => self.priorities.get(name).map(|class| class.value),
        }
    }
}
