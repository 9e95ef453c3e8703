//! The rules of scheduling, checked the slow way, and a search of every plan.

use std::collections::BTreeSet;

use serde_json::Value;

use super::*;
use crate::support::{items, text};

impl Rule {
    fn holds(&self, labels: &Labels) -> bool {
        let value = labels.get(self.key);
        let number = |text: &String| text.parse::<i64>().unwrap();
        match self.operator {
            "In" => value.is_some_and(|value| self.values.contains(value)),
            "NotIn" => value.is_none_or(|value| !self.values.contains(value)),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => value.is_some_and(|value| number(value) > number(&self.values[0])),
            _ => value.is_some_and(|value| number(value) < number(&self.values[0])),
        }
    }
}

impl Term {
    fn selects(&self, owner: &Pod, other: &Pod) -> bool {
        other.app == self.app
            && match self.namespaces {
                Namespaces::Own => other.namespace == owner.namespace,
                Namespaces::Listed(namespace) => other.namespace == namespace,
                Namespaces::All => true,
                Namespaces::Labelled => other.namespace == "other",
            }
    }
}

impl Pod {
    fn selects(&self, node: &Node) -> bool {
        let all = |rules: &Vec<Rule>| rules.iter().all(|rule| rule.holds(&node.labels));
        all(&self.selector) && (self.terms.is_empty() || self.terms.iter().any(all))
    }

    pub fn follows_daemon(&self) -> bool {
        self.near.iter().any(|term| term.is_required && term.app.starts_with("daemon"))
    }

    fn bears(&self, node: &Node) -> bool {
        self.tolerates || node.taint.is_none_or(|effect| effect == "PreferNoSchedule")
    }
}

impl Volume {
    /// What the volume asks of a node, wherever other pods are.
    fn check(&self, node: &Node) -> Result<(), &'static str> {
        let has = |key, value: &str| node.labels.get(key).is_some_and(|it| it == value);
        match &self.binding {
            Binding::Anywhere | Binding::Waiting => {}
            Binding::Within(host) if self.medium == Medium::Local => {
                require(has(HOST, host), "local volume")?;
            }
            Binding::Within(zone) => require(has(ZONE, zone), "volume zone")?,
            Binding::Selected(host) => require(has(HOST, host), "selected node")?,
        }
        let needs_premium_storage = matches!(self.medium, Medium::Premium | Medium::Ultra);
        require(!(needs_premium_storage && has(PREMIUM, "false")), "disk type")
    }
}

impl Cluster {
    /// Every node that the pools could launch.
    pub fn offers(&self) -> Vec<Node> {
        let mut offers = Vec::new();
        for (pool, size) in
            self.pools.iter().flat_map(|pool| self.sizes.iter().map(move |size| (pool, size)))
        {
            if size.is_windows {
                continue;
            }
            let teams = if pool.teams.is_empty() {
                vec![None]
            } else {
                pool.teams.iter().map(Some).collect()
            };
            for ((zone, capacity_type, price), team) in
                size.offerings.iter().flat_map(|it| teams.iter().map(move |team| (it, *team)))
            {
                let mut labels = Labels::from([
                    (POOL, pool.name.clone()),
                    (SIZE, size.name.clone()),
                    (FAMILY, size.family.clone()),
                    (CORES, (size.capacity[0] / 1000).to_string()),
                    (ZONE, zone.clone()),
                    (CAPACITY, capacity_type.to_string()),
                ]);
                labels.extend(team.map(|team| (TEAM, team.clone())));
                labels.extend(size.has_premium_storage.map(|has| (PREMIUM, has.to_string())));
                let mut capacity = size.capacity;
                let mut price = *price;
                if self.overlaid.as_ref() == Some(&size.family) {
                    (capacity[3], price) = (1, price * 3 / 2);
                }
                let allocatable = sum([capacity, [-100, -256 - capacity[4], 0, 0, 0]]);
                let node = Node {
                    labels,
                    taint: pool.taint,
                    capacity,
                    allocatable,
                    disks: size.disks,
                    price,
                    is_new: true,
                    has_daemon_pods: true,
                };
                if pool.rules.iter().all(|rule| rule.holds(&node.labels)) {
                    offers.push(node);
                }
            }
        }
        offers
    }

    pub fn daemons_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Pod> {
        self.daemons.iter().filter(|daemon| daemon.selects(node) && daemon.bears(node))
    }

    pub fn daemon_pods_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Pod> {
        self.daemons_on(node).filter(|_| node.has_daemon_pods)
    }

    fn check_limits(&self, nodes: &[Node], new: &Node) -> Result<(), &'static str> {
        let pool = self.pool_of(new);
        let members =
            nodes.iter().chain([new]).filter(|it| it.labels.get(POOL) == Some(&pool.name));
        require(pool.max_nodes.is_none_or(|max| members.clone().count() <= max), "limit on nodes")?;
        let millicores: i64 = members.map(|it| it.capacity[0]).sum();
        require(pool.max_cores.is_none_or(|most| millicores <= most * 1000), "limit on cpu")
    }

    fn pool_of(&self, node: &Node) -> &Pool {
        self.pools.iter().find(|pool| pool.name == node.labels[POOL]).unwrap()
    }
}

/// A cluster with some planned nodes and placed pods.
pub struct World<'a> {
    cluster: &'a Cluster,
    offers: Vec<Node>,
    pub nodes: Vec<Node>,
    pub placed: Vec<(&'a Pod, usize)>,
}

fn require(holds: bool, broken: &'static str) -> Result<(), &'static str> {
    holds.then_some(()).ok_or(broken)
}

impl<'a> World<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        let placed = cluster.bound.iter().map(|(pod, node)| (pod, *node)).collect();
        Self { cluster, offers: cluster.offers(), nodes: cluster.nodes.clone(), placed }
    }

    fn open(&mut self, mut node: Node) -> Result<(), &'static str> {
        self.cluster.check_limits(&self.nodes, &node)?;
        node.labels.insert(HOST, format!("new{}", self.nodes.len()));
        self.nodes.push(node);
        Ok(())
    }

    fn holds(&self, node: &Node, pods: &[&Pod]) -> Result<(), &'static str> {
        let daemons: Vec<_> = self.cluster.daemons_on(node).collect();
        let used = sum(pods.iter().chain(&daemons).map(|pod| pod.demand()));
        let newest = pods.last().unwrap();
        require(
            (0..5).all(|at| {
                used[at] <= node.allocatable[at] || !node.is_new && newest.demand()[at] == 0
            }),
            "resources",
        )?;
        let volumes = |pods: &[&Pod]| {
            pods.iter()
                .flat_map(|pod| &pod.volumes)
                .filter(|it| it.medium != Medium::Local)
                .map(|it| it.name.clone())
                .collect::<BTreeSet<_>>()
                .len()
        };
        require(volumes(pods) <= node.disks.max(volumes(&pods[..pods.len() - 1])), "attach limit")?;
        let clashes = |other: &&Pod| {
            newest
                .port
                .zip(other.port)
                .is_some_and(|(a, b)| a.0 == b.0 && a.1.zip(b.1).is_none_or(|(a, b)| a == b))
        };
        require(!pods[..pods.len() - 1].iter().chain(&daemons).any(clashes), "host port")?;
        require(newest.selects(node), "node affinity")?;
        require(newest.bears(node), "taint")?;
        newest.volumes.iter().try_for_each(|volume| volume.check(node))
    }

    fn pods_on(&self, node: usize) -> Vec<&'a Pod> {
        self.placed.iter().filter(|(_, at)| *at == node).map(|(pod, _)| *pod).collect()
    }

    fn offers_in_reach(&self, pod: &Pod) -> impl Iterator<Item = &Node> {
        self.offers.iter().filter(move |offer| {
            let existing = &self.cluster.nodes;
            let is_wanted = |daemon: &Pod| {
                pod.near.iter().filter(|it| it.is_required).all(|it| it.selects(pod, daemon))
            };
            self.holds(offer, &[pod]).is_ok()
                && self.cluster.check_limits(existing, offer).is_ok()
                && (!pod.follows_daemon() || self.cluster.daemons_on(offer).any(is_wanted))
        })
    }

    /// Whether a pod that can be launched for spreads over a domain in which only others can.
    pub fn has_domain_out_of_reach(&self) -> bool {
        self.cluster.pending.iter().any(|pod| {
            pod.spreads.iter().any(|spread| {
                let reached: BTreeSet<_> =
                    self.offers_in_reach(pod).map(|it| it.labels.get(spread.key)).collect();
                let mut selected = self.offers.iter().filter(|offer| pod.selects(offer));
                !reached.is_empty()
                    && selected.any(|it| !reached.contains(&it.labels.get(spread.key)))
            })
        })
    }

    fn check_spread(&self, pod: &Pod, node: &Node, spread: &Spread) -> Result<(), &'static str> {
        let own = node.labels.get(spread.key).ok_or("spread key")?;
        let is_eligible = |node: &Node| {
            pod.spreads
                .iter()
                .filter(|it| it.is_required && it.key != HOST)
                .all(|it| node.labels.contains_key(it.key))
                && (!spread.honors_affinity || pod.selects(node))
                && (!spread.honors_taints || pod.bears(node))
        };
        let matches = |other: &Pod| {
            other.namespace == pod.namespace
                && other.app == spread.app
                && (!spread.by_version || other.version == pod.version)
        };
        let count = |domain: &String| {
            let is_in =
                |node: &Node| is_eligible(node) && node.labels.get(spread.key) == Some(domain);
            self.placed
                .iter()
                .filter(|(other, at)| matches(other) && is_in(&self.nodes[*at]))
                .count()
        };
        // A domain that could have a node for the pod counts as empty, as does the next host.
        let possible = self.nodes.iter().chain(self.offers_in_reach(pod));
        let domains: BTreeSet<_> = possible
            .filter(|node| is_eligible(node))
            .filter_map(|node| node.labels.get(spread.key))
            .collect();
        let is_short = spread.key == HOST || domains.len() < spread.min_domains.unwrap_or(1);
        let least = if is_short { 0 } else { domains.into_iter().map(count).min().unwrap() };
        require(count(own) + usize::from(matches(pod)) <= least + spread.max_skew, "spread")
    }

    pub fn admits(&self, pod: &Pod, at: usize) -> Result<(), &'static str> {
        let node = &self.nodes[at];
        self.holds(node, &[self.pods_on(at), vec![pod]].concat())?;
        let is_in_use = |claim| self.placed.iter().any(|(other, _)| other.volumes.contains(claim));
        require(!pod.volumes.iter().any(|it| it.is_for_one_pod && is_in_use(it)), "claim in use")?;
        for claim in pod.volumes.iter().filter(|it| it.binding == Binding::Waiting) {
            // A disk that was made for a node outside the zones attaches only to such nodes.
            let place = |at: usize| self.nodes[at].labels.get(claim.medium.topology_key());
            let first = self.placed.iter().find(|(other, _)| other.volumes.contains(claim));
            require(first.is_none_or(|(_, there)| place(*there) == place(at)), "shared claim")?;
        }
        for spread in pod.spreads.iter().filter(|spread| spread.is_required) {
            self.check_spread(pod, node, spread)?;
        }
        let is_near = |key, other: usize| {
            node.labels
                .get(key)
                .is_some_and(|value| self.nodes[other].labels.get(key) == Some(value))
        };
        for (other, there) in &self.placed {
            let repels = |owner: &Pod, target| {
                owner.away.iter().any(|it| {
                    it.is_required && it.selects(owner, target) && is_near(it.key, *there)
                })
            };
            require(!repels(pod, other), "anti-affinity")?;
            require(!repels(other, pod), "another pod's anti-affinity")?;
        }
        let near: Vec<_> = pod.near.iter().filter(|term| term.is_required).collect();
        let friends = || {
            let daemons = self.nodes.iter().enumerate().flat_map(|(at, node)| {
                self.cluster.daemon_pods_on(node).map(move |daemon| (daemon, at))
            });
            (self.placed.iter().copied().chain(daemons))
                .filter(|(other, _)| near.iter().all(|term| term.selects(pod, other)))
                .map(|(_, at)| at)
        };
        let is_first = near.iter().all(|term| {
            term.selects(pod, pod)
                && friends().all(|at| !self.nodes[at].labels.contains_key(term.key))
        });
        let is_met = |term: &&Term| {
            node.labels.contains_key(term.key)
                && (is_first || friends().any(|at| is_near(term.key, at)))
        };
        let broken = if pod.follows_daemon() { "affinity to a DaemonSet" } else { "affinity" };
        require(near.iter().all(is_met), broken)
    }

    fn check_min_values(&self, at: usize) -> Result<(), &'static str> {
        let node = &self.nodes[at];
        let pods = self.pods_on(at);
        let holds_all =
            |offer: &&Node| (1..=pods.len()).all(|count| self.holds(offer, &pods[..count]).is_ok());
        let own = self.offers.iter().filter(|offer| offer.labels[POOL] == node.labels[POOL]);
        let families = || {
            own.filter(holds_all).map(|offer| &offer.labels[FAMILY]).collect::<BTreeSet<_>>().len()
        };
        require(
            self.cluster.pool_of(node).min_families.is_none_or(|least| families() >= least),
            "minValues",
        )
    }

    /// Plays a plan, and fails at the first rule that it breaks.
    pub fn follow(cluster: &'a Cluster, plan: &Value) -> Result<Self, String> {
        let mut world = Self::new(cluster);
        for claim in items(&plan["nodeClaims"]) {
            let named = [
                (POOL, "nodePool"),
                (SIZE, "instanceType"),
                (ZONE, "zone"),
                (CAPACITY, "capacityType"),
            ];
            let is_it = |offer: &&Node| {
                named.iter().all(|(key, field)| claim[field] == offer.labels[key].as_str())
                    && claim["labels"][TEAM].as_str() == offer.labels.get(TEAM).map(String::as_str)
            };
            let offer = world.offers.iter().find(is_it).ok_or("a claim is not on offer")?.clone();
            require(
                (claim["pricePerHour"].as_f64().unwrap() * 1000.0 - offer.price as f64).abs()
                    < 1e-6,
                "price",
            )?;
            require(!items(&claim["pods"]).is_empty(), "empty claim")?;
            world.open(offer)?;
        }
        let mut left: Vec<_> = cluster.pending.iter().collect();
        for step in items(&plan["order"]) {
            let pod = left.remove(
                left.iter().position(|pod| step[0] == pod.id()).ok_or("a pod is placed twice")?,
            );
            let existing =
                || cluster.nodes.iter().position(|node| step[1] == node.labels[HOST]).unwrap();
            let at = step[1]
                .as_u64()
                .map_or_else(existing, |claim| cluster.nodes.len() + claim as usize);
            world.admits(pod, at).map_err(|broken| format!("{step} breaks: {broken}"))?;
            world.placed.push((pod, at));
        }
        for at in cluster.nodes.len()..world.nodes.len() {
            world.check_min_values(at)?;
        }
        let reported: BTreeSet<_> = items(&plan["unschedulable"])
            .iter()
            .map(|entry| text(&entry["pod"]).to_string())
            .collect();
        require(
            reported == left.iter().map(|pod| pod.id()).collect(),
            "the list of unschedulable pods",
        )?;
        // An ignored affinity makes a spread depend on nodes that a plan considered and dropped.
        for pod in
            left.into_iter().filter(|pod| pod.spreads.iter().all(|spread| spread.honors_affinity))
        {
            let mut fits = false;
            world.each_placement(pod, &mut |world| {
                let node = &world.nodes[world.placed.last().unwrap().1];
                fits |= !node.is_new || world.cluster.pool_of(node).min_families.is_none();
            });
            require(!fits, "a pod is left out")
                .map_err(|broken| format!("{broken} though it fits: {}", pod.id()))?;
        }
        Ok(world)
    }

    fn each_placement(&mut self, pod: &'a Pod, visit: &mut dyn FnMut(&mut Self)) {
        let mut try_on = |world: &mut Self, at: usize| {
            if world.admits(pod, at).is_ok() {
                world.placed.push((pod, at));
                visit(world);
                world.placed.pop();
            }
        };
        for at in 0..self.nodes.len() {
            try_on(self, at);
        }
        for offer in 0..self.offers.len() {
            if self.holds(&self.offers[offer], &[pod]).is_ok()
                && self.open(self.offers[offer].clone()).is_ok()
            {
                try_on(self, self.nodes.len() - 1);
                self.nodes.pop();
            }
        }
    }

    /// Whether the plan has placed a pod with the feature.
    pub fn has_placed(&self, feature: Feature) -> bool {
        let pods = || self.placed[self.cluster.bound.len()..].iter().map(|(pod, _)| *pod);
        let volumes = || pods().flat_map(|pod| &pod.volumes);
        let is_local = |volume: &Volume| volume.medium == Medium::Local;
        let is_shared = |volume: &Volume| {
            volume.binding == Binding::Waiting && volumes().filter(|it| *it == volume).count() > 1
        };
        match feature {
            Feature::PremiumDisk => volumes().any(|it| it.medium == Medium::Premium),
            Feature::UltraDisk => volumes().any(|it| it.medium == Medium::Ultra),
            Feature::LocalVolume => {
                volumes().any(|it| is_local(it) && matches!(it.binding, Binding::Within(_)))
            }
            Feature::SelectedNode => volumes().any(|it| matches!(it.binding, Binding::Selected(_))),
            Feature::SharedUnboundDisk => volumes().any(|it| !is_local(it) && is_shared(it)),
            Feature::SharedUnboundLocalVolume => volumes().any(|it| is_local(it) && is_shared(it)),
            Feature::DaemonAffinity => pods().any(Pod::follows_daemon),
        }
    }

    /// Less is better: urgent pods left, other pods left, price, nodes.
    pub fn score(&self) -> (usize, usize, i64, usize) {
        let left = self
            .cluster
            .pending
            .iter()
            .filter(|pod| !self.placed.iter().any(|(placed, _)| std::ptr::eq(*placed, *pod)));
        let (urgent, other): (Vec<_>, Vec<_>) = left.partition(|pod| pod.is_urgent);
        (
            urgent.len(),
            other.len(),
            self.nodes.iter().map(|node| node.price).sum(),
            self.nodes.len(),
        )
    }

    /// Lowers `best` to the best score of any order of any placements.
    pub fn search(
        &mut self,
        best: &mut (usize, usize, i64, usize),
        seen: &mut BTreeSet<Vec<(String, Vec<String>)>>,
    ) {
        let now = self.score();
        *best = now.min(*best);
        let describe = |(at, node): (usize, &Node)| {
            let labels: Vec<_> = node
                .labels
                .iter()
                .filter(|(key, _)| **key != HOST || !node.is_new)
                .map(|(_, value)| value.as_str())
                .collect();
            (
                labels.join(","),
                self.pods_on(at)
                    .iter()
                    .map(|pod| pod.id())
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .collect(),
            )
        };
        let mut state: Vec<_> = self.nodes.iter().enumerate().map(describe).collect();
        state.sort();
        if (0, 0, now.2, now.3) >= *best || !seen.insert(state) {
            return;
        }
        for pod in &self.cluster.pending {
            if !self.placed.iter().any(|(placed, _)| std::ptr::eq(*placed, pod)) {
                self.each_placement(pod, &mut |world| world.search(best, seen));
            }
        }
    }
}
