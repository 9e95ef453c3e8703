//! What scheduling needs to know about a pod. Replicas share one `Shape` and one `Identity`.

use std::{
    cmp::Reverse,
    fmt,
    hash::{Hash, Hasher},
};

use serde::Deserialize;

use super::{
    Text, keys,
    labels::{Labels, Selector},
    quantity::{CPU, MEMORY, Resources},
    requirement::Requirements,
    taint::Toleration,
};

/// The parts of a pod's spec that decide where it can run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The requests include the pod's overhead and one unit of `pods`.
    pub requests: Resources,
    pub priority: i32,
    pub tolerations: Vec<Toleration>,
    pub node_selector: Requirements,
    /// The terms of required node affinity, of which one must hold. An empty list allows any node.
    pub required_terms: Vec<Requirements>,
    /// The terms of preferred node affinity. Every list of preferences has the highest weight
    /// first.
    pub preferred_terms: Vec<Requirements>,
    pub spreads: Vec<Spread>,
    pub affinity: PodTerms,
    pub anti_affinity: PodTerms,
    pub host_ports: Vec<HostPort>,
    pub resource_claims: Vec<PodResourceClaim>,
}

/// An entry of `spec.resourceClaims`. It names a claim that pods may share, or a template from which
/// each pod gets its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodResourceClaim {
    pub name: Text,
    pub resource_claim_name: Option<Text>,
    pub resource_claim_template_name: Option<Text>,
}

/// The key under which a `matchFields` term on `metadata.name` is kept. No label can have it.
pub const NODE_NAME_FIELD: &str = "field:metadata.name";

/// A rank in [`Shape::eviction_order`], in which sizes count only by their power of two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Difficulty {
    priority: i32,
    is_constrained: bool,
    size_log2: Option<u32>,
}

impl Shape {
    /// The sort key for evicting a node's pods. Pods that are hard to place go first, while there
    /// is most room: by priority, then those with scheduling constraints, then the largest.
    pub fn eviction_order(&self) -> impl Ord + use<> {
        Reverse((self.difficulty(), self.size()))
    }

    pub fn difficulty(&self) -> Difficulty {
        let is_constrained = !(self.node_selector.is_empty()
            && self.required_terms.is_empty()
            && self.spreads.is_empty()
            && self.affinity.required.is_empty()
            && self.anti_affinity.required.is_empty()
            && self.host_ports.is_empty());
        Difficulty {
            priority: self.priority,
            is_constrained,
            size_log2: self.size().checked_ilog2(),
        }
    }

    fn size(&self) -> i64 {
        const BYTES_PER_CPU: i64 = 4 << 30;
        let memory_as_cpu = self.requests.amount(MEMORY).0 / BYTES_PER_CPU;
        self.requests.amount(CPU).0.saturating_add(memory_as_cpu)
    }

    /// Whether the pod must be spread over domains that are wider than nodes, such as zones.
    pub fn must_spread_widely(&self) -> bool {
        self.spreads.iter().any(|spread| {
            spread.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule
                && spread.key != keys::HOSTNAME
        })
    }

    /// Whether the pod's own words say that it runs on Windows.
    pub fn names_windows(&self) -> bool {
        self.alternatives().iter().any(|term| {
            let names_build = term.get(keys::WINDOWS_BUILD).is_some_and(|it| !it.admits(None));
            let rules_out_linux = term.get(keys::OS).is_some_and(|it| !it.admits(Some("linux")));
            names_build || rules_out_linux || term.names(keys::OS, "windows")
        })
    }

    /// The label keys that its node selector and required node affinity test.
    pub fn selected_keys(&self) -> impl Iterator<Item = &Text> {
        self.required_terms.iter().chain([&self.node_selector]).flat_map(Requirements::keys)
    }

    /// Whether other pods' places decide where it may run.
    pub fn depends_on_other_pods(&self) -> bool {
        self.spreads.iter().any(|it| it.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule)
            || !self.affinity.required.is_empty()
            || !self.anti_affinity.required.is_empty()
            || !self.host_ports.is_empty()
    }

    /// The node selector joined with each required term.
    pub fn alternatives(&self) -> Vec<Requirements> {
        if self.required_terms.is_empty() {
            return vec![self.node_selector.clone()];
        }
        self.required_terms.iter().map(|term| self.node_selector.and(term)).collect()
    }
}

/// What other pods' selectors see.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    pub namespace: Text,
    pub labels: Labels,
}

/// A hash of a namespace and a shape. It is only a hint: nothing breaks if a release computes it
/// differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ShapeKey(pub u64);

impl ShapeKey {
    pub fn of(identity: &Identity, shape: &Shape) -> Self {
        let mut hasher = std::hash::DefaultHasher::new();
        (&identity.namespace, shape).hash(&mut hasher);
        Self(hasher.finish())
    }

    /// Writes pod counts as `KEY:COUNT,KEY:COUNT`, with the keys in hexadecimal.
    pub fn write_counts(counts: impl IntoIterator<Item = (Self, u32)>) -> String {
        counts
            .into_iter()
            .map(|(key, count)| format!("{:x}:{count}", key.0))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// Reads what `write_counts` wrote, and skips malformed entries.
    pub fn read_counts(text: &str) -> Vec<(Self, u32)> {
        let parse = |entry: &str| {
            let (key, count) = entry.split_once(':')?;
            Some((Self(u64::from_str_radix(key, 16).ok()?), count.parse().ok()?))
        };
        text.split(',').filter_map(parse).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum WhenUnsatisfiable {
    DoNotSchedule,
    ScheduleAnyway,
}

/// A topology spread constraint's `nodeAffinityPolicy` or `nodeTaintsPolicy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum NodeInclusionPolicy {
    Honor,
    Ignore,
}

/// A topology spread constraint, with its defaults and `matchLabelKeys` applied.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub key: Text,
    pub max_skew: u32,
    pub min_domains: u32,
    /// `None` selects no pod.
    pub selector: Option<Selector>,
    pub when_unsatisfiable: WhenUnsatisfiable,
    pub node_affinity_policy: NodeInclusionPolicy,
    pub node_taints_policy: NodeInclusionPolicy,
}

/// The terms of a pod's affinity or anti-affinity to other pods.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodTerms {
    pub required: Vec<PodTerm>,
    pub preferred: Vec<PodTerm>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodTerm {
    /// The topology key.
    pub key: Text,
    pub pods: PodQuery,
}

/// Selects pods by namespace and label.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodQuery {
    pub namespaces: Vec<Text>,
    pub namespace_selector: Option<Selector>,
    /// `None` selects no pod.
    pub selector: Option<Selector>,
}

impl PodQuery {
    pub fn matches(&self, pod: &Identity, namespace_labels: &Labels) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
            && (self.namespaces.contains(&pod.namespace)
                || self
                    .namespace_selector
                    .as_ref()
                    .is_some_and(|selector| selector.matches(namespace_labels)))
    }
}

impl fmt::Display for PodQuery {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.selector {
            Some(selector) => write!(f, "pods with {selector}"),
            None => f.write_str("no pods, as it has no labelSelector"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    /// `None` means every address of the node.
    pub address: Option<Text>,
    pub port: u16,
    pub protocol: Protocol,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let protocol = match self.protocol {
            Protocol::Tcp => "TCP",
            Protocol::Udp => "UDP",
            Protocol::Sctp => "SCTP",
        };
        write!(f, "{}/{protocol}", self.port)
    }
}
