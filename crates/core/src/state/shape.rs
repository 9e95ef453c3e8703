//! Reducing a pod's spec to what scheduling needs.

use std::cmp::Reverse;

use crate::{
    api::{
        pod::{AffinityTerm, NodeTerm, PodAffinity, PodSpec, PodStatus, SpreadConstraint},
        pod_requests::requests,
    },
    model::{
        keys,
        pod::{
            HostPort, Identity, NODE_NAME_FIELD, NodeInclusionPolicy, PodQuery, PodTerm, PodTerms,
            Shape, Spread,
        },
        requirement::{Expression, Operator, Requirements},
    },
};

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
    let mut node_selector = Requirements::of_labels(&spec.node_selector);
    if let Some(os) = &spec.os.name {
        // kube-scheduler ignores the field, but a kubelet of another system rejects the pod.
        node_selector.require(&Expression::among(keys::OS, [os.clone()]));
    }
    Shape {
        requests: requests(spec, status),
        priority: spec.priority.unwrap_or(0),
        tolerations: spec.tolerations.clone(),
        node_selector,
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
        resource_claims: spec.resource_claims.clone(),
    }
}
