//! Random clusters, and a plain judge of plans for them. It shares no code with the planner.

pub mod generate;
pub mod judge;
pub mod manifests;

use std::collections::BTreeMap;

pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const HOST: &str = "kubernetes.io/hostname";
pub const CAPACITY: &str = "karpenter.sh/capacity-type";
pub const SIZE: &str = "node.kubernetes.io/instance-type";
pub const POOL: &str = "karpenter.sh/nodepool";
pub const FAMILY: &str = "example.com/family";
pub const CORES: &str = "example.com/cores";
/// A label that no size has, and that a pool may leave to its pods' choice.
pub const TEAM: &str = "example.com/team";
/// Whether a size attaches Premium and Ultra disks. One that does not say is taken to.
pub const PREMIUM: &str = "karpenter.azure.com/sku-storage-premium-capable";
pub const DRIVER: &str = "disk.csi.azure.com";

pub type Labels = BTreeMap<&'static str, String>;

/// Millicores, mebibytes, pods, GPUs and mebibytes of huge pages.
pub type Amounts = [i64; 5];

pub fn sum(all: impl IntoIterator<Item = Amounts>) -> Amounts {
    all.into_iter().fold([0; 5], |total, one| std::array::from_fn(|at| total[at] + one[at]))
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub key: &'static str,
    pub operator: &'static str,
    pub values: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Size {
    pub name: String,
    pub family: String,
    pub capacity: Amounts,
    pub disks: usize,
    /// No pod selects Windows, so none may be planned onto such a size.
    pub is_windows: bool,
    pub has_premium_storage: Option<bool>,
    /// Zone, capacity type and price in thousandths.
    pub offerings: Vec<(String, &'static str, i64)>,
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub name: String,
    pub weight: Option<i32>,
    pub rules: Vec<Rule>,
    pub teams: Vec<String>,
    pub min_families: Option<usize>,
    /// The effect of the pool's taint, if it has one.
    pub taint: Option<&'static str>,
    pub max_cores: Option<i64>,
    pub max_nodes: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Namespaces {
    Own,
    Listed(&'static str),
    All,
    /// Only the namespace `other` has the label.
    Labelled,
}

#[derive(Clone, Debug)]
pub struct Term {
    pub key: &'static str,
    pub app: String,
    pub namespaces: Namespaces,
    pub is_required: bool,
}

#[derive(Clone, Debug)]
pub struct Spread {
    pub key: &'static str,
    pub app: String,
    pub max_skew: usize,
    pub min_domains: Option<usize>,
    pub by_version: bool,
    pub honors_affinity: bool,
    pub honors_taints: bool,
    pub is_required: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Medium {
    #[default]
    Standard,
    Premium,
    Ultra,
    /// A node's own disk, which is not attached.
    Local,
}

impl Medium {
    /// The label that ties a new volume to the node that it was provisioned for.
    pub fn topology_key(self) -> &'static str {
        if self == Self::Local { HOST } else { ZONE }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Binding {
    #[default]
    Anywhere,
    /// The claim is bound to a volume in this zone, or on this host if it is local.
    Within(String),
    /// The claim is unbound, and kube-scheduler has chosen this node for it.
    Selected(String),
    /// The claim is unbound, and waits for its first consumer.
    Waiting,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volume {
    pub name: String,
    pub medium: Medium,
    pub binding: Binding,
    /// The claim is ReadWriteOncePod.
    pub is_for_one_pod: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub namespace: &'static str,
    pub name: String,
    pub app: String,
    pub version: String,
    pub main: Amounts,
    /// The sidecar's request, in millicores.
    pub sidecar: i64,
    pub init: i64,
    /// The millicores that a resize asks for in vain. The pod keeps what it had.
    pub infeasible_cpu: Option<i64>,
    pub is_urgent: bool,
    pub tolerates: bool,
    pub selector: Vec<Rule>,
    pub terms: Vec<Vec<Rule>>,
    pub preferred: Vec<Rule>,
    pub spreads: Vec<Spread>,
    pub near: Vec<Term>,
    pub away: Vec<Term>,
    /// A port, and the address that it is bound to.
    pub port: Option<(u16, Option<&'static str>)>,
    pub volumes: Vec<Volume>,
}

impl Pod {
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn demand(&self) -> Amounts {
        let mut demand = self.main;
        demand[0] = self.main[0].max(self.init) + self.sidecar;
        demand
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub labels: Labels,
    pub taint: Option<&'static str>,
    pub capacity: Amounts,
    pub allocatable: Amounts,
    pub disks: usize,
    /// The price in thousandths. A node that already exists costs nothing more.
    pub price: i64,
    pub is_new: bool,
    /// Whether the DaemonSets' pods are there. They need their room even if they are not yet.
    pub has_daemon_pods: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub sizes: Vec<Size>,
    pub pools: Vec<Pool>,
    /// A family that costs 50% more and has one more GPU.
    pub overlaid: Option<String>,
    pub daemons: Vec<Pod>,
    pub nodes: Vec<Node>,
    pub bound: Vec<(Pod, usize)>,
    pub pending: Vec<Pod>,
}

/// The rarer things that a pod can have. The tests check that plans do place such pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    PremiumDisk,
    UltraDisk,
    LocalVolume,
    SelectedNode,
    SharedUnboundDisk,
    SharedUnboundLocalVolume,
    DaemonAffinity,
}

impl Feature {
    pub const ALL: [Self; 7] = [
        Self::PremiumDisk,
        Self::UltraDisk,
        Self::LocalVolume,
        Self::SelectedNode,
        Self::SharedUnboundDisk,
        Self::SharedUnboundLocalVolume,
        Self::DaemonAffinity,
    ];
}
