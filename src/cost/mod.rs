//! Where a cluster's money goes, and what has changed its price. The JSON forms are released formats.

pub mod history;

use std::{cmp::Reverse, collections::BTreeMap, str::FromStr};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::catalog::CapacityType,
    model::{Text, keys, price::Price},
    state::{
        index::Index,
        price_list::ClusterVm,
        spend::{CommitmentUse, PricedVm, Spend},
    },
};
use serde::Serialize;

use crate::money::{Amount, Parts};

/// No pool, and no label's value, can have these names.
const NOT_OURS: &str = "(other nodes)";
const NO_POOL: &str = "(no pool)";
const NO_LABEL: &str = "(none)";
pub const IDLE: &str = "(idle)";

/// What the rows of a table are.
#[derive(Clone, PartialEq)]
pub enum Grouping {
    Namespace,
    Workload,
    Label(Text),
    Pool,
    Node,
}

impl FromStr for Grouping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(['=', ':']).unwrap_or((text, "")) {
            ("namespace", "") => Ok(Self::Namespace),
            ("workload", "") => Ok(Self::Workload),
            ("pool" | "nodepool", "") => Ok(Self::Pool),
            ("node", "") => Ok(Self::Node),
            ("label", key) if !key.is_empty() => Ok(Self::Label(key.into())),
            _ => Err("write namespace, workload, pool, node, or label=KEY"),
        }
    }
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    pub cluster: Option<Text>,
    pub time: Timestamp,
    pub currency: Text,
    pub price_per_hour: Amount,
    #[serde(flatten)]
    pub parts: Parts,
    pub idle_per_hour: Amount,
    pub spot_saving_per_hour: Amount,
    pub covered_per_hour: Amount,
    pub still_to_pay_per_hour: Amount,
    pub namespaces: Vec<Share>,
    pub workloads: Vec<Share>,
    /// By the values of the label that was asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<Share>,
    pub node_pools: Vec<Share>,
    pub nodes: Vec<NodeCost>,
    pub commitments: Vec<CommitmentCost>,
    /// The nodes that no catalog has a price for.
    pub unpriced_nodes: Vec<Text>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    pub name: String,
    pub price_per_hour: Amount,
    pub pods: usize,
    /// Only nodes and pools have an idle part. It is within their price.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_per_hour: Option<Amount>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeCost {
    #[serde(flatten)]
    pub share: Share,
    #[serde(flatten)]
    parts: Parts,
    node_pool: String,
    instance_type: Text,
    capacity_type: CapacityType,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CommitmentCost {
    pub name: Text,
    pub unused_percent: f64,
    pub unused_per_hour: Option<Amount>,
    pub expires: Option<Timestamp>,
}

impl From<&CommitmentUse> for CommitmentCost {
    fn from(usage: &CommitmentUse) -> Self {
        Self {
            name: usage.commitment.name.clone(),
            unused_percent: (usage.unused_share * 1000.0).round() / 10.0,
            unused_per_hour: usage.unused.map(Amount),
            expires: usage.commitment.expires,
        }
    }
}

#[derive(Default)]
struct Shares(BTreeMap<String, Share>);

impl Shares {
    fn add(&mut self, name: impl ToString, price: Price, pods: usize) -> &mut Share {
        let share = self.0.entry(name.to_string()).or_default();
        share.price_per_hour.0 = share.price_per_hour.0 + price;
        share.pods += pods;
        share
    }

    fn dearest_first(self) -> Vec<Share> {
        let mut shares: Vec<_> =
            self.0.into_iter().map(|(name, share)| Share { name, ..share }).collect();
        shares.sort_by_key(|share| Reverse(share.price_per_hour.0));
        shares
    }
}

fn node_name<'a>(vm: &'a ClusterVm) -> &'a Text {
    vm.node.as_ref().map_or(vm.name, |node| &node.metadata.name)
}

impl Cost {
    /// A pod without the label of `grouping` has that of its namespace.
    pub fn of(index: &Index, cluster: Option<Text>, grouping: &Grouping, now: Timestamp) -> Self {
        let spend = Spend::of(index, now);
        let [mut namespaces, mut workloads, mut labels, mut pools] = <[Shares; 4]>::default();
        let mut nodes = Vec::new();
        let mut all_idle = Price(0);
        for priced @ PricedVm { vm, price, .. } in &spend.priced {
            let mut pods = 0;
            let idle = spend.share_out(priced, |name, pod, share| {
                pods += 1;
                namespaces.add(name.namespace(), share, 1);
                workloads.add(index.workload_name(name, pod), share, 1);
                if let Grouping::Label(key) = grouping {
                    let of_namespace = || index.namespaces.get(name.namespace())?.value(key);
                    let value = pod.identity.labels.value(key).or_else(of_namespace);
                    labels.add(value.unwrap_or(NO_LABEL), share, 1);
                }
            });
            all_idle = all_idle + idle;
            let otherwise = if vm.claim.is_some() { NO_POOL } else { NOT_OURS };
            let pool = vm.labels.value(keys::NODE_POOL).unwrap_or(otherwise);
            let pool_idle =
                pools.add(pool, price.total(), pods).idle_per_hour.get_or_insert_default();
            pool_idle.0 = pool_idle.0 + idle;
            nodes.push(NodeCost {
                share: Share {
                    name: node_name(vm).to_string(),
                    price_per_hour: Amount(price.total()),
                    pods,
                    idle_per_hour: Some(Amount(idle)),
                },
                parts: (*price).into(),
                node_pool: pool.into(),
                instance_type: vm.size().cloned().unwrap_or_default(),
                capacity_type: vm.capacity_type,
            });
        }
        nodes.sort_by_key(|node| Reverse(node.share.price_per_hour.0));
        let total = spend.total();
        Self {
            cluster,
            time: Timestamp::from_second(now.as_second()).unwrap_or(now),
            currency: index.currency().into(),
            price_per_hour: Amount(total.total()),
            parts: total.into(),
            idle_per_hour: Amount(all_idle),
            spot_saving_per_hour: Amount(spend.spot_saving()),
            covered_per_hour: Amount(spend.covered),
            still_to_pay_per_hour: Amount(total.total().less(spend.covered)),
            namespaces: namespaces.dearest_first(),
            workloads: workloads.dearest_first(),
            labels: labels.dearest_first(),
            node_pools: pools.dearest_first(),
            nodes,
            commitments: spend.commitments.iter().map(Into::into).collect(),
            unpriced_nodes: spend.unpriced.iter().map(|vm| node_name(vm).clone()).collect(),
        }
    }

    /// The rows add up to the cluster's price.
    pub fn rows(&self, grouping: &Grouping) -> Vec<Share> {
        let idle =
            Share { name: IDLE.into(), price_per_hour: self.idle_per_hour, ..Share::default() };
        let with_idle = |shares: &[Share]| [shares, &[idle]].concat();
        match grouping {
            Grouping::Namespace => with_idle(&self.namespaces),
            Grouping::Workload => with_idle(&self.workloads),
            Grouping::Label(_) => with_idle(&self.labels),
            Grouping::Pool => self.node_pools.clone(),
            Grouping::Node => self.nodes.iter().map(|node| node.share.clone()).collect(),
        }
    }
}
