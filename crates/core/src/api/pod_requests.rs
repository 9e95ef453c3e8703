//! What a pod requests as a whole, as kube-scheduler adds it up.

use super::pod::{Container, ContainerStatus, PodSpec, PodStatus};
use crate::model::quantity::{Amount, CPU, HUGE_PAGES_PREFIX, MEMORY, PODS, Resources};

/// During an in-place resize, a container's requests are the larger of what is desired and what is
/// allocated. What the kubelet has refused as infeasible does not count.
fn container_requests(
    container: &Container,
    statuses: &[ContainerStatus],
    pod: &PodStatus,
) -> Resources {
    let desired = container.resources.requests.clone();
    let Some(status) = statuses.iter().find(|status| status.name == container.name) else {
        return desired;
    };
    let mut held = status.resources.requests.clone();
    held.raise_to(&status.allocated_resources);
    if pod.is_resize_infeasible() {
        held.underlay(&desired);
    } else {
        held.raise_to(&desired);
    }
    held
}

/// The most that a pod needs at any time. That is the sum of the containers that run together, or
/// an init container and the sidecars before it if that is more.
fn peak(
    spec: &PodSpec,
    of_init: impl Fn(&Container) -> Resources,
    of_main: impl Fn(&Container) -> Resources,
) -> Resources {
    let mut running = Resources::default();
    let mut starting = Resources::default();
    for container in &spec.init_containers {
        let mut amounts = of_init(container);
        amounts.add(&running);
        starting.raise_to(&amounts);
        if container.is_sidecar() {
            running = amounts;
        }
    }
    for container in &spec.containers {
        running.add(&of_main(container));
    }
    running.raise_to(&starting);
    running
}

pub fn containers_requests(spec: &PodSpec, status: &PodStatus) -> Resources {
    peak(
        spec,
        |container| container_requests(container, &status.init_container_statuses, status),
        |container| container_requests(container, &status.container_statuses, status),
    )
}

pub fn limits(spec: &PodSpec) -> Resources {
    let limits_of = |container: &Container| container.resources.limits.clone();
    let mut limits = peak(spec, limits_of, limits_of);
    limits.overlay(&spec.resources.limits);
    limits
}

pub fn requests(spec: &PodSpec, status: &PodStatus) -> Resources {
    let mut requests = containers_requests(spec, status);
    let mut pod_level = spec.resources.requests.clone();
    pod_level.retain(|resource, _| {
        resource == CPU || resource == MEMORY || resource.starts_with(HUGE_PAGES_PREFIX)
    });
    requests.overlay(&pod_level);
    requests.add(&spec.overhead);
    requests.insert(PODS, Amount::units(1));
    requests.retain(|_, amount| *amount > Amount::ZERO);
    requests
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn cpu(amount: u32) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": amount}}})
    }

    #[test]
    fn demand_is_kubernetes_own() {
        let sidecar = json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": 2}}});
        let resizing = |reason| {
            let pending = json!({"type": "PodResizePending", "status": "True", "reason": reason});
            json!({"containerStatuses": [cpu(2)], "conditions": [pending]})
        };
        let cases = [
            (json!({"containers": [cpu(1), cpu(2)]}), json!({}), 3),
            (json!({"containers": [cpu(1)], "initContainers": [cpu(4), cpu(3)]}), json!({}), 4),
            (
                json!({"containers": [cpu(1)], "initContainers": [cpu(4), sidecar, cpu(3)]}),
                json!({}),
                5,
            ),
            (json!({"containers": [cpu(4)], "initContainers": [cpu(5), sidecar]}), json!({}), 6),
            (
                json!({
                    "containers": [cpu(1)],
                    "resources": {"requests": {"cpu": 7}},
                    "overhead": {"cpu": 1},
                }),
                json!({}),
                8,
            ),
            (json!({"containers": [cpu(1)]}), json!({"containerStatuses": [cpu(9)]}), 9),
            (json!({"containers": [cpu(12)]}), resizing("Deferred"), 12),
            (json!({"containers": [cpu(12)]}), resizing("Infeasible"), 2),
        ];
        for (spec, status, expected) in cases {
            let demand = requests(&from_value(spec.clone()).unwrap(), &from_value(status).unwrap());
            assert_eq!(demand.amount(CPU), Amount::units(expected), "{spec}");
        }
    }
}
