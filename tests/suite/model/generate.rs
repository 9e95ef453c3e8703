//! Seeded clusters that use every kind of constraint.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Small enough for brute force, and without the preferences and weights that make a dearer
    /// plan right.
    Tiny,
    Full,
}

struct Dice {
    random: ChaCha8Rng,
    scale: Scale,
}

impl Dice {
    fn chance(&mut self, percent: u32) -> bool {
        self.random.random_range(0..100) < percent
    }

    fn full_only(&mut self, percent: u32) -> bool {
        self.scale == Scale::Full && self.chance(percent)
    }

    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.random.random_range(0..from.len())]
    }

    fn word(&mut self, from: &[&str]) -> String {
        self.pick(from).into()
    }

    fn maybe<T>(&mut self, percent: u32, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(percent).then(|| make(self))
    }

    fn several<T>(
        &mut self,
        counts: &[usize],
        mut make: impl FnMut(&mut Self, usize) -> T,
    ) -> Vec<T> {
        (0..self.pick(counts)).map(|at| make(self, at)).collect()
    }

    fn zones(&self) -> &'static [&'static str] {
        if self.scale == Scale::Tiny { &["z-1", "z-2"] } else { &["z-1", "z-2", "z-3"] }
    }

    fn size(&mut self, at: usize) -> Size {
        let cores = self.pick(&[2, 2, 4, 4, 8, 16]);
        let (family, per_core) = self.pick(&[("c", 2048), ("g", 4096), ("m", 8192)]);
        let gpus = self.maybe(20, |dice| dice.pick(&[1, 2])).unwrap_or(0);
        let price = cores * (30 + per_core / 256) + gpus * 300 + self.pick(&[0, 0, 4, 10]);
        let mut offerings = Vec::new();
        for zone in self.zones() {
            offerings.extend(self.maybe(85, |dice| {
                (zone.to_string(), "on-demand", price + dice.pick(&[0, 0, 0, 6]))
            }));
            offerings.extend(self.maybe(25, |_| (zone.to_string(), "spot", price / 4 * 2)));
        }
        let capacity = [
            cores * 1000,
            cores * per_core,
            self.pick(&[4, 10, 30]),
            gpus,
            self.pick(&[0, 0, 512]),
        ];
        Size {
            name: format!("s{at}"),
            family: family.into(),
            capacity,
            disks: self.pick(&[1, 2, 8]),
            is_windows: false,
            has_premium_storage: self.pick(&[None, Some(true), Some(false), Some(false)]),
            offerings,
        }
    }

    fn rule(&mut self, with_team: bool) -> Rule {
        let zones = self.zones();
        let keys = [
            (ZONE, zones),
            (FAMILY, &["c", "g", "m"]),
            (CAPACITY, &["on-demand", "spot"]),
            (CORES, &["2", "4"]),
            (TEAM, &["a", "b"]),
        ];
        let (key, values) = self.pick(&keys[..if with_team { 5 } else { 4 }]);
        let operator = match key {
            CORES => self.pick(&["Gt", "Lt", "NotIn"]),
            TEAM => self.pick(&["In", "In", "NotIn", "Exists", "DoesNotExist"]),
            _ => self.pick(&["In", "In", "NotIn"]),
        };
        let count = match operator {
            "Exists" | "DoesNotExist" => 0,
            "In" => 2,
            _ => 1,
        };
        Rule { key, operator, values: (0..count).map(|_| self.word(values)).collect() }
    }

    fn pool(&mut self, at: usize) -> Pool {
        let soft = if self.scale == Scale::Tiny { "NoExecute" } else { "PreferNoSchedule" };
        Pool {
            name: format!("p{at}"),
            weight: self.full_only(30).then(|| self.pick(&[10, 50])),
            rules: self.several(&[0, 0, 1], |dice, _| dice.rule(false)),
            teams: self
                .pick(&[&[][..], &[], &["a"], &["a", "b"]])
                .iter()
                .map(ToString::to_string)
                .collect(),
            min_families: self.full_only(12).then_some(2),
            taint: self.maybe(25, |dice| dice.pick(&["NoSchedule", soft])),
            max_cores: self.maybe(20, |dice| dice.pick(&[4, 8, 20, 50])),
            max_nodes: self.maybe(15, |dice| dice.pick(&[1, 2, 5])),
        }
    }

    fn app(&mut self, own: &str) -> String {
        if self.chance(65) { own.into() } else { self.word(&["a0", "a1", "a2"]) }
    }

    fn term(&mut self, own: &str) -> Term {
        let namespaces = self.pick(&[0, 0, 0, 1, 2, 3]);
        Term {
            key: self.pick(&[HOST, HOST, ZONE, ZONE, TEAM]),
            app: self.app(own),
            namespaces: [
                Namespaces::Own,
                Namespaces::Listed("other"),
                Namespaces::All,
                Namespaces::Labelled,
            ][namespaces]
                .clone(),
            is_required: !self.full_only(30),
        }
    }

    /// A required term is for the same node. The planner does not yet follow kube-scheduler where
    /// it is for a wider domain.
    fn term_for_daemon(&mut self) -> Term {
        let term = Term { app: self.word(&["daemon0", "daemon0", "daemon1"]), ..self.term("") };
        if term.is_required { Term { key: HOST, ..term } } else { term }
    }

    /// Where some disk is Premium, the planner prefers sizes that attach it, even dearer ones.
    fn disk(&mut self) -> Medium {
        if !self.full_only(30) {
            return Medium::Standard;
        }
        self.pick(&[Medium::Premium, Medium::Ultra])
    }

    fn spread(&mut self, own: &str, key: &'static str) -> Spread {
        let is_required = !self.full_only(25);
        let app = self.app(own);
        let max_skew = self.pick(&[1, 1, 2]);
        let min_domains = self.maybe(15, |dice| dice.pick(&[2, 3, 4]));
        Spread {
            key,
            app,
            max_skew,
            min_domains: if is_required && key != HOST { min_domains } else { None },
            by_version: self.chance(20),
            honors_affinity: !self.full_only(25),
            honors_taints: self.chance(30),
            is_required,
        }
    }

    fn pod(&mut self, app: String) -> Pod {
        let gpus = i64::from(self.chance(8));
        let keys = [self.pick(&[ZONE, ZONE, CAPACITY, TEAM]), HOST];
        let spread_keys: Vec<_> = keys.into_iter().filter(|_| self.chance(25)).collect();
        let term_counts: &[usize] =
            if self.scale == Scale::Tiny { &[0, 0, 0, 1] } else { &[0, 0, 0, 0, 1, 2] };
        Pod {
            namespace: self.pick(&["default", "default", "default", "other"]),
            name: String::new(),
            version: String::new(),
            main: [
                self.pick(&[100, 500, 900, 1500, 3000]),
                self.pick(&[128, 1024, 3000, 9000]),
                1,
                gpus,
                self.maybe(5, |_| 256).unwrap_or(0),
            ],
            sidecar: self.maybe(15, |_| 200).unwrap_or(0),
            init: self.maybe(15, |_| 1700).unwrap_or(0),
            infeasible_cpu: None,
            is_urgent: self.chance(20),
            tolerates: self.chance(50),
            selector: self
                .maybe(15, |dice| dice.rule(true))
                .filter(|rule| rule.operator == "In")
                .into_iter()
                .map(|rule| Rule { values: rule.values[..1].to_vec(), ..rule })
                .collect(),
            terms: self.several(term_counts, |dice, _| {
                dice.several(&[1, 1, 2], |dice, _| dice.rule(true))
            }),
            preferred: self.full_only(20).then(|| self.rule(true)).into_iter().collect(),
            spreads: spread_keys.into_iter().map(|key| self.spread(&app, key)).collect(),
            near: self.several(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 2], |dice, _| dice.term(&app)),
            away: self.several(&[0, 0, 0, 1], |dice, _| dice.term(&app)),
            port: self.maybe(12, |dice| {
                (dice.pick(&[80, 443]), dice.pick(&[None, Some("10.0.0.1"), Some("10.0.0.2")]))
            }),
            volumes: Vec::new(),
            app,
        }
    }

    fn replicas(&mut self, app: usize, counts: &[usize], prefix: &str) -> Vec<Pod> {
        let mut template = self.pod(format!("a{app}"));
        if self.chance(15) {
            template.near = self.several(&[1, 1, 1, 2], |dice, _| dice.term_for_daemon());
        }
        let own_disks = self.pick(&[0, 0, 0, 0, 1, 2]);
        let shares_disk = self.chance(8);
        let medium = self.disk();
        self.several(counts, |dice, at| {
            let name = format!("{prefix}{app}-{at}");
            let zones = dice.zones();
            let binding = dice.maybe(50, |dice| Binding::Within(dice.word(zones)));
            let own = (0..own_disks).map(|disk| Volume {
                name: format!("{name}-disk{disk}"),
                medium,
                binding: binding.clone().unwrap_or_default(),
                is_for_one_pod: false,
            });
            let shared = shares_disk.then(|| Volume {
                name: format!("shared-{}", template.namespace),
                ..Volume::default()
            });
            Pod {
                volumes: own.chain(shared).collect(),
                version: dice.word(&["1", "1", "2"]),
                name,
                ..template.clone()
            }
        })
    }

    /// Gives some pending pods claims that tie them to one node, or to each other.
    fn tie_down(&mut self, pods: &mut [Pod], nodes: &[Node]) {
        let hosts: Vec<_> = nodes.iter().map(|node| node.labels[HOST].as_str()).collect();
        for pod in pods.iter_mut() {
            let (medium, binding) = if !hosts.is_empty() && self.chance(5) {
                (Medium::Local, Binding::Within(self.word(&hosts)))
            } else if !hosts.is_empty() && self.chance(5) {
                (self.disk(), Binding::Selected(self.word(&[&hosts[..], &["gone"]].concat())))
            } else {
                continue;
            };
            let name = format!("{}-tied", pod.name);
            pod.volumes.push(Volume { name, medium, binding, is_for_one_pod: false });
        }
        for at in 0..self.pick(&[0, 0, 0, 1, 1, 2]) {
            let medium = if self.chance(50) { Medium::Local } else { self.disk() };
            let is_selected = !hosts.is_empty() && self.chance(15);
            let binding =
                if is_selected { Binding::Selected(self.word(&hosts)) } else { Binding::Waiting };
            let claim =
                Volume { name: format!("unbound{at}"), medium, binding, is_for_one_pod: false };
            let percent = if self.scale == Scale::Tiny { 70 } else { 25 };
            for pod in pods.iter_mut().filter(|pod| pod.namespace == "default") {
                pod.volumes.extend(self.maybe(percent, |_| claim.clone()));
            }
        }
    }

    fn daemon(&mut self, at: usize) -> Pod {
        Pod {
            namespace: "default",
            name: format!("daemon{at}"),
            app: format!("daemon{at}"),
            main: [self.pick(&[100, 400]), 200, 1, 0, 0],
            tolerates: self.chance(70),
            terms: self.maybe(50, |dice| vec![dice.rule(true)]).into_iter().collect(),
            port: (self.chance(10) && at == 0).then_some((443, None)),
            ..Pod::default()
        }
    }

    fn node(&mut self, at: usize) -> Node {
        let zones = self.zones();
        let mut labels =
            Labels::from([(HOST, format!("node{at}")), (FAMILY, self.word(&["c", "g"]))]);
        labels.extend(self.maybe(85, |dice| (ZONE, dice.word(zones))));
        labels.extend(self.maybe(30, |dice| (TEAM, dice.word(&["a", "b", "c"]))));
        labels.extend(self.maybe(40, |_| (POOL, "p0".into())));
        labels.extend(self.maybe(60, |dice| (PREMIUM, dice.word(&["true", "false"]))));
        let capacity = [self.pick(&[2000, 4000]), 16_384, 10, 0, 0];
        Node {
            labels,
            taint: self.maybe(20, |_| "NoSchedule"),
            capacity,
            allocatable: capacity,
            disks: 2,
            price: 0,
            is_new: false,
            has_daemon_pods: self.chance(60),
        }
    }
}

pub fn cluster(seed: u64, scale: Scale) -> Cluster {
    let dice = &mut Dice { random: ChaCha8Rng::seed_from_u64(seed), scale };
    let is_tiny = scale == Scale::Tiny;
    let mut cluster = Cluster {
        sizes: dice.several(if is_tiny { &[2, 3] } else { &[3, 6, 12] }, Dice::size),
        pools: dice.several(if is_tiny { &[1, 1, 2] } else { &[1, 2, 3] }, Dice::pool),
        overlaid: dice.maybe(15, |dice| dice.word(&["c", "g", "m"])),
        daemons: dice.several(&[0, 1, 2], Dice::daemon),
        nodes: dice.several(if is_tiny { &[0, 0, 1] } else { &[0, 1, 4] }, Dice::node),
        ..Cluster::default()
    };
    if dice.chance(20) {
        let mut twin =
            Size { name: "windows".into(), is_windows: true, ..cluster.sizes[0].clone() };
        for (_, _, price) in &mut twin.offerings {
            *price -= 2;
        }
        cluster.sizes.push(twin);
    }
    for node in 0..cluster.nodes.len() {
        let app = dice.pick(&[0, 1, 2]);
        let pods = dice.replicas(app, &[0, 1, 2], &format!("bound{node}-"));
        for mut pod in pods {
            if dice.chance(20) {
                let name = format!("{}-own", pod.name);
                pod.volumes.push(Volume { name, is_for_one_pod: true, ..Volume::default() });
            }
            let infeasible_cpu = dice.maybe(20, |_| 64_000);
            let pod = Pod { main: [400, 512, 1, 0, 0], init: 0, infeasible_cpu, ..pod };
            cluster.bound.push((pod, node));
        }
    }
    let counts: &[usize] = if is_tiny { &[1, 1, 2, 3] } else { &[1, 2, 3, 5, 9, 14] };
    cluster.pending = dice
        .several(if is_tiny { &[2, 3] } else { &[2, 3, 6] }, |dice, app| {
            dice.replicas(app, counts, "pod")
        })
        .concat();
    cluster.pending.truncate(if is_tiny { 4 } else { usize::MAX });
    dice.tie_down(&mut cluster.pending, &cluster.nodes);
    // A surge pod wants the claim that a running pod holds.
    for (holder, _) in &cluster.bound {
        let claim = holder.volumes.iter().find(|it| it.is_for_one_pod);
        let surge = cluster.pending.iter_mut().rfind(|pod| pod.namespace == holder.namespace);
        if let Some((claim, surge)) = claim.zip(surge) {
            surge.volumes.push(claim.clone());
        }
    }
    cluster
}
