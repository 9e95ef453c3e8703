//! Reducing a pod's spec to what scheduling needs.

use std::cmp::Reverse;

use crate::{
    api::pod::{
        AffinityTerm, Container, ContainerStatus, NodeTerm, PodAffinity, PodSpec, PodStatus,
        SpreadConstraint,
    },
    model::{
        pod::{
            HostPort, Identity, NODE_NAME_FIELD, NodeInclusionPolicy, PodQuery, PodTerm, PodTerms,
            Shape, Spread,
        },
        quantity::{Amount, CPU, HUGE_PAGES_PREFIX, MEMORY, PODS, Resources},
        requirement::{Expression, Operator, Requirements},
    },
};

/// During an in-place resize, a container's requests are the larger of what is desired and what is
/// allocated.
fn container_requests(container: &Container, statuses: &[ContainerStatus]) -> Resources {
    let mut requests = container.resources.requests.clone();
    if let Some(status) = statuses.iter().find(|status| status.name == container.name) {
        requests.raise_to(&status.resources.requests);
        requests.raise_to(&status.allocated_resources);
    }
    requests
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
        |container| container_requests(container, &status.init_container_statuses),
        |container| container_requests(container, &status.container_statuses),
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

pub fn node_term(term: &NodeTerm) -> Requirements {
    let mut requirements = Requirements::of(&term.match_expressions);
    for field in &term.match_fields {
        requirements.require(&Expression { key: NODE_NAME_FIELD.into(), ..field.clone() });
    }
    if requirements.is_empty() {
        // In Kubernetes an empty term matches no node.
        requirements.require(&Expression::among(NODE_NAME_FIELD, [""]));
    }
    requirements
}

fn heaviest_first<T, U>(
    items: &[T],
    weight: impl Fn(&T) -> i32,
    convert: impl Fn(&T) -> U,
) -> Vec<U> {
    let mut items: Vec<_> = items.iter().collect();
    items.sort_by_key(|item| Reverse(weight(item)));
    items.into_iter().map(convert).collect()
}

fn pod_terms(terms: &PodAffinity, identity: &Identity) -> PodTerms {
    let convert = |term: &AffinityTerm| {
        let mut selector = term.label_selector.clone();
        if let Some(selector) = &mut selector {
            selector.narrow(&term.match_label_keys, Operator::In, &identity.labels);
            selector.narrow(&term.mismatch_label_keys, Operator::NotIn, &identity.labels);
        }
        let is_own_namespace = term.namespaces.is_empty() && term.namespace_selector.is_none();
        let namespaces = if is_own_namespace {
            vec![identity.namespace.clone()]
        } else {
            term.namespaces.clone()
        };
        let pods =
            PodQuery { namespaces, namespace_selector: term.namespace_selector.clone(), selector };
        PodTerm { key: term.topology_key.clone(), pods }
    };
    PodTerms {
        required: terms.required.iter().map(convert).collect(),
        preferred: heaviest_first(
            &terms.preferred,
            |term| term.weight,
            |term| convert(&term.pod_affinity_term),
        ),
    }
}

pub fn spread(constraint: &SpreadConstraint, identity: &Identity) -> Spread {
    let mut selector = constraint.label_selector.clone();
    if let Some(selector) = &mut selector {
        selector.narrow(&constraint.match_label_keys, Operator::In, &identity.labels);
    }
    Spread {
        key: constraint.topology_key.clone(),
        max_skew: constraint.max_skew.get(),
        min_domains: constraint.min_domains.unwrap_or(1),
        selector,
        when_unsatisfiable: constraint.when_unsatisfiable,
        node_affinity_policy: constraint.node_affinity_policy.unwrap_or(NodeInclusionPolicy::Honor),
        node_taints_policy: constraint.node_taints_policy.unwrap_or(NodeInclusionPolicy::Ignore),
    }
}

fn host_ports(spec: &PodSpec) -> Vec<HostPort> {
    let long_running = spec
        .init_containers
        .iter()
        .filter(|container| container.is_sidecar())
        .chain(&spec.containers);
    let ports = long_running.flat_map(|container| &container.ports).map(|port| HostPort {
        address: Some(port.host_ip.clone())
            .filter(|ip| !["", "0.0.0.0", "::"].contains(&ip.as_str())),
        port: if spec.host_network && port.host_port == 0 {
            port.container_port
        } else {
            port.host_port
        },
        protocol: port.protocol,
    });
    ports.filter(|port| port.port != 0).collect()
}

pub fn shape(identity: &Identity, spec: &PodSpec, status: &PodStatus) -> Shape {
    let affinity = &spec.affinity;
    let mut preferred_terms = heaviest_first(
        &affinity.node_affinity.preferred,
        |term| term.weight,
        |term| node_term(&term.preference),
    );
    preferred_terms.retain(|term| !term.names(NODE_NAME_FIELD, ""));
    Shape {
        requests: requests(spec, status),
        priority: spec.priority.unwrap_or(0),
        tolerations: spec.tolerations.clone(),
        node_selector: Requirements::of_labels(&spec.node_selector),
        required_terms: affinity
            .node_affinity
            .required
            .node_selector_terms
            .iter()
            .map(node_term)
            .collect(),
        preferred_terms,
        spreads: spec
            .topology_spread_constraints
            .iter()
            .map(|constraint| spread(constraint, identity))
            .collect(),
        affinity: pod_terms(&affinity.pod_affinity, identity),
        anti_affinity: pod_terms(&affinity.pod_anti_affinity, identity),
        host_ports: host_ports(spec),
        uses_resource_claims: !spec.resource_claims.is_empty(),
    }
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
        ];
        for (spec, status, expected) in cases {
            let demand = requests(&from_value(spec.clone()).unwrap(), &from_value(status).unwrap());
            assert_eq!(demand.amount(CPU), Amount::units(expected), "{spec}");
        }
    }
}
