//! Builds a pod's constraints at each level of relaxation.
//!
//! Like Karpenter's `Preferences.Relax`, the planner first treats a pod's preferences as
//! requirements, and drops them one at a time while the pod fits nowhere. Here all the levels are
//! built in advance, so relaxing a pod during the search only increments an index.

use std::rc::Rc;

use karpenter_capi_core::{
    model::{
        keys,
        pod::{Identity, NodeInclusionPolicy, PodTerm, Shape, Spread, WhenUnsatisfiable},
        requirement::{Expression, Operator, Requirement},
    },
    state::{
        fact::Daemon,
        snapshot::{MinValuesPolicy, PendingPod, PreferencePolicy, Snapshot},
    },
};

use super::{
    capacity::{FreeCapacity, fits},
    classes::{PodClass, unbound_shares},
    pod_queries::{self, Query, QueryId},
    targets::{SoftTaints, TargetId, TargetSet, Targets},
    topology::{CountTest, CountedPods, CounterId, RuleSource, Topology, TopologyRule},
    windows::Windows,
};

/// One set of constraints under which a pod may be placed.
#[derive(Clone)]
pub struct RelaxationLevel<'a> {
    /// The targets that pass every constraint that does not depend on other pending pods.
    pub allowed: TargetSet,
    pub rules: Vec<TopologyRule<'a>>,
    /// Whether the pod accepts a node that misses its pool's `minValues`.
    pub waives_min_values: bool,
}

/// A spread that counts nodes which its own pods cannot use. A new node outside `domains` would add
/// a domain to it.
pub struct OpenSpread {
    pub counter: CounterId,
    pub domains: Rc<[usize]>,
}

/// A constraint that a pod can do without.
enum Preference<'a> {
    /// Preferred pod affinity or anti-affinity, or a `ScheduleAnyway` spread.
    Topology(TopologyRule<'a>),
    /// A preferred node affinity term. Only the heaviest term that is not yet dropped applies.
    NodeAffinity(TargetSet),
    /// The targets without a `PreferNoSchedule` taint that the pod does not tolerate.
    NoSoftTaints(TargetSet),
}

pub struct LevelBuilder<'a, 'b> {
    pub snapshot: &'a Snapshot,
    pub targets: &'b Targets<'a>,
    pub free: &'b FreeCapacity<'a>,
    pub topology: &'b mut Topology<'a>,
    /// The offers that have not failed to launch lately, and the nodes that can take pods.
    pub usable: TargetSet,
    /// The usable offers that no limit or quota rules out from the start.
    pub launchable: TargetSet,
    /// The sets of targets that are tried before all others are.
    pub trusted: Vec<TargetSet>,
    pub windows: Option<Windows>,
    /// The offers that an earlier attempt at this plan launched.
    pub assumed_launched: &'b [TargetId],
    pub open_spreads: Vec<OpenSpread>,
}

/// Why a pod cannot share a node with a DaemonSet's pod, if it cannot.
pub fn daemon_conflict(pod: &PendingPod, daemon: &Daemon, topology: &Topology) -> Option<String> {
    for own in &pod.shape.host_ports {
        if daemon.shape.host_ports.iter().any(|port| port.conflicts_with(own)) {
            return Some(format!("host port {own}"));
        }
    }
    let excludes = |shape: &Shape, other: &Identity| {
        shape.anti_affinity.required.iter().any(|term| topology.queries.matches(&term.pods, other))
    };
    if excludes(&pod.shape, &daemon.identity) || excludes(&daemon.shape, &pod.identity) {
        return Some("anti-affinity".into());
    }
    None
}

fn is_required(spread: &Spread) -> bool {
    spread.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule
}

impl<'a, 'b> LevelBuilder<'a, 'b> {
    /// The pod's levels, strictest first. The last one has only what the pod requires.
    pub fn levels(&mut self, class: &PodClass<'a>) -> Vec<RelaxationLevel<'a>> {
        let targets = self.targets;
        let pod = class.sample;
        let shape = &*pod.shape;
        let tolerated = targets.tolerated_by(&shape.tolerations, SoftTaints::Ignore);
        let compatible = targets.and(&self.compatible_targets(pod), &tolerated);
        let beside_daemon = self.targets_beside_daemon(shape, &compatible);
        let required_targets = beside_daemon.clone().unwrap_or(compatible);
        let mut required_rules = self.required_rules(class, &required_targets);
        if beside_daemon.is_some() {
            required_rules.retain(|rule| !matches!(rule.source, RuleSource::Affinity(_)));
        }
        let mut preferences = match self.snapshot.policy.preferences {
            PreferencePolicy::Respect => self.preferences(class, &required_targets),
            PreferencePolicy::Ignore => Vec::new(),
        };
        // Soft taints are avoided under either policy, and that is the last preference to go.
        let without_soft_taints = targets.tolerated_by(&shape.tolerations, SoftTaints::Avoid);
        if without_soft_taints != tolerated {
            preferences.push(Preference::NoSoftTaints(without_soft_taints));
        }

        let node_affinity_steps = self.node_affinity_steps(shape);
        let mut levels = Vec::new();
        for dropped in 0..=preferences.len() {
            let mut allowed = required_targets.clone();
            let mut rules = required_rules.clone();
            let mut has_node_term = false;
            for preference in &preferences[dropped..] {
                match preference {
                    Preference::Topology(rule) => rules.push(rule.clone()),
                    Preference::NodeAffinity(_) if has_node_term => {}
                    Preference::NodeAffinity(preferred) => {
                        allowed = targets.and(&allowed, preferred);
                        has_node_term = true;
                    }
                    Preference::NoSoftTaints(preferred) => {
                        allowed = targets.and(&allowed, preferred);
                    }
                }
            }
            levels.extend(node_affinity_steps.iter().map(|step| RelaxationLevel {
                allowed: targets.and(&allowed, step),
                rules: rules.clone(),
                waives_min_values: false,
            }));
        }

        if let Some(guessed) = self.guessed_targets(class) {
            let known = [targets.without(&targets.all, guessed)];
            levels =
                levels.into_iter().flat_map(|level| self.trusted_first(level, &known)).collect();
        }
        if !self.trusted.is_empty() {
            levels = levels
                .into_iter()
                .flat_map(|level| self.trusted_first(level, &self.trusted))
                .collect();
        }
        let has_min_values = self.snapshot.pools.iter().any(|pool| !pool.min_values.is_empty());
        if has_min_values && self.snapshot.policy.min_values == MinValuesPolicy::BestEffort {
            levels = levels
                .into_iter()
                .flat_map(|it| [it.clone(), RelaxationLevel { waives_min_values: true, ..it }])
                .collect();
        }
        levels
    }

    fn guessed_targets(&self, class: &PodClass) -> Option<&'b TargetSet> {
        Some(&self.free.devices.targets_of(class.demand?).guessed).filter(|it| !it.is_empty())
    }

    fn trusted_first(
        &self,
        level: RelaxationLevel<'a>,
        trusted: &[TargetSet],
    ) -> Vec<RelaxationLevel<'a>> {
        let narrowed = |trusted: &TargetSet| RelaxationLevel {
            allowed: self.targets.and(&level.allowed, trusted),
            ..level.clone()
        };
        let mut levels: Vec<_> = trusted.iter().map(narrowed).collect();
        levels.push(level);
        levels.dedup_by(|a, b| a.allowed == b.allowed);
        levels
    }

    /// If a DaemonSet's pods meet the pod's required affinity, any node that runs one will do. This
    /// is `None` unless such a node can be launched for the pod.
    fn targets_beside_daemon(&self, shape: &Shape, allowed: &TargetSet) -> Option<TargetSet> {
        let targets = self.targets;
        let terms = &shape.affinity.required;
        let is_wanted = |pod: &Identity| {
            !terms.is_empty()
                && terms.iter().all(|term| self.topology.queries.matches(&term.pods, pod))
        };
        let daemons = self.free.daemons.iter().filter(|(daemon, _)| is_wanted(&daemon.identity));
        let runs_on = daemons.map(|(_, set)| set.clone()).reduce(|a, b| targets.or(&a, &b))?;
        let mut beside = targets.set_of(allowed.bits().ones().filter(|target| {
            match targets.node_at(*target).filter(|node| !node.is_new) {
                Some(node) => node.node_usage.bound_pods.iter().any(|pod| is_wanted(&pod.identity)),
                None => runs_on.contains(*target),
            }
        }));
        // A node without a term's topology key is in no domain, not even with its own pods.
        for term in terms {
            let column = targets.label_column(&term.key);
            beside = targets.and(&beside, &targets.set_where(|it| column.domain(it).is_some()));
        }
        let can_launch =
            targets.offers_in(&targets.and(&beside, &targets.selected_by(shape))).next().is_some();
        can_launch.then_some(beside)
    }

    /// `allowed` are the targets that the pod may use, apart from its node affinity.
    fn required_rules(
        &mut self,
        class: &PodClass<'a>,
        allowed: &TargetSet,
    ) -> Vec<TopologyRule<'a>> {
        let matched_queries = &class.matched_queries;
        let shape = &*class.sample.shape;
        let mut rules = self.topology.rules_from_other_pods(self.targets, shape, matched_queries);
        let query = pod_queries::of_required_affinity(shape);
        rules.extend(self.affinity_rules(&shape.affinity.required, query, matched_queries));
        for term in &shape.anti_affinity.required {
            rules.push(self.anti_affinity_rule(term));
        }
        let spreads: Vec<_> = shape.spreads.iter().filter(|spread| is_required(spread)).collect();
        rules.extend(self.spread_rules(class, &spreads, allowed));
        if let Some(guessed) = self.guessed_targets(class)
            && let Some(demand) = class.sample.devices.as_deref()
        {
            rules.push(self.topology.rule_of_guess(self.targets, demand, guessed));
        }
        for share in unbound_shares(class.sample) {
            // Without zones, there is nothing to tie the volume to.
            if !self.targets.label_column(share.key).values.is_empty() {
                rules.push(self.topology.rule_of_share(self.targets, share));
            }
        }
        rules
    }

    /// The preferences in the pod's spec, in the order in which they are dropped.
    fn preferences(&mut self, class: &PodClass<'a>, allowed: &TargetSet) -> Vec<Preference<'a>> {
        let matched_queries = &class.matched_queries;
        let shape = &*class.sample.shape;
        let mut preferences = Vec::new();
        for term in &shape.affinity.preferred {
            let query = pod_queries::of_term(term);
            let rules = self.affinity_rules(std::slice::from_ref(term), query, matched_queries);
            preferences.extend(rules.into_iter().map(Preference::Topology));
        }
        for term in &shape.anti_affinity.preferred {
            preferences.push(Preference::Topology(self.anti_affinity_rule(term)));
        }
        for term in &shape.preferred_terms {
            preferences.push(Preference::NodeAffinity(self.targets.meeting_all(term)));
        }
        for spread in shape.spreads.iter().filter(|spread| !is_required(spread)) {
            let rules = self.spread_rules(class, &[spread], allowed);
            preferences.extend(rules.into_iter().map(Preference::Topology));
        }
        preferences
    }

    /// The usable targets that suit the pod's node selector, operating system, volumes and claims, and that
    /// run no DaemonSet that conflicts with the pod.
    fn compatible_targets(&self, pod: &PendingPod) -> TargetSet {
        let targets = self.targets;
        let mut allowed = targets.and(&self.usable, &targets.meeting_all(&pod.shape.node_selector));
        if let Some(windows) = &self.windows
            && let Some(closed) = windows.closed_to(&pod.shape, targets)
        {
            allowed = targets.without(&allowed, closed);
        }
        if pod.needs_untried_node {
            let has_been_tried = |it| targets.node_at(it).is_some_and(|node| node.has_been_tried);
            allowed = targets.without(&allowed, &targets.set_where(has_been_tried));
        }
        for terms in pod.volumes.iter().flat_map(|volumes| &volumes.placement) {
            allowed = targets.and(&allowed, &targets.meeting_any(terms));
        }
        if let Some(demand) = self.free.devices.demand_of(pod) {
            allowed = targets.and(&allowed, &self.free.devices.targets_of(demand).possible);
        }
        for (daemon, runs_on) in &self.free.daemons {
            if daemon_conflict(pod, daemon, self.topology).is_some() {
                allowed = targets.without(&allowed, runs_on);
            }
        }
        allowed
    }

    /// The targets that the required node affinity allows, widening by one term at each step. So a
    /// new node meets the earliest term that can be met. An existing node may meet any term.
    fn node_affinity_steps(&self, shape: &Shape) -> Vec<TargetSet> {
        let targets = self.targets;
        let terms = &shape.required_terms;
        let any_term = targets.meeting_any(terms);
        let mut steps = Vec::new();
        // A spread counts the domains of all terms, so holding to one term would leave pods stuck.
        if shape.spreads.is_empty() {
            for count in 1..terms.len() {
                let first_terms = targets.meeting_any(&terms[..count]);
                steps.push(targets.or(&first_terms, &targets.and(&any_term, &targets.all_nodes)));
            }
        }
        steps.push(any_term);
        steps
    }

    fn anti_affinity_rule(&mut self, term: &'a PodTerm) -> TopologyRule<'a> {
        let pods = CountedPods::Matching(self.topology.queries.add(pod_queries::of_term(term)));
        let counter = self.topology.counter(self.targets, pods, &term.key, &self.targets.all);
        TopologyRule { counter, test: CountTest::Zero, source: RuleSource::AntiAffinity(term) }
    }

    /// One rule for each term. All of them count the pods that `query` selects.
    fn affinity_rules(
        &mut self,
        terms: &'a [PodTerm],
        query: Query,
        matched_queries: &[QueryId],
    ) -> Vec<TopologyRule<'a>> {
        if terms.is_empty() {
            return Vec::new();
        }
        let targets = self.targets;
        let query = self.topology.queries.add(query);
        let counter_for = |term: &PodTerm| {
            self.topology.counter(targets, CountedPods::Matching(query), &term.key, &targets.all)
        };
        let counters: Rc<[_]> = terms.iter().map(counter_for).collect();
        let selects_itself = matched_queries.contains(&query);
        let test =
            CountTest::AtLeastOne { unless_all_zero: selects_itself.then(|| counters.clone()) };
        terms
            .iter()
            .zip(counters.iter())
            .map(|(term, counter)| TopologyRule {
                counter: *counter,
                test: test.clone(),
                source: RuleSource::Affinity(term),
            })
            .collect()
    }

    /// One rule for each spread. As in kube-scheduler, a node counts for one of the `spreads` only
    /// if it has the topology keys of all of them.
    fn spread_rules(
        &mut self,
        class: &PodClass,
        spreads: &[&'a Spread],
        allowed: &TargetSet,
    ) -> Vec<TopologyRule<'a>> {
        let targets = self.targets;
        let PodClass { sample: pod, matched_queries, .. } = class;
        let shape = &pod.shape;
        let mut with_all_keys = targets.all.clone();
        for spread in spreads.iter().filter(|spread| spread.key != keys::HOSTNAME) {
            let exists = Expression {
                key: spread.key.clone(),
                operator: Operator::Exists,
                values: Vec::new(),
            };
            let with_key = targets.meeting(&spread.key, &Requirement::from(&exists));
            with_all_keys = targets.and(&with_all_keys, &with_key);
        }
        let mut rules = Vec::new();
        for spread in spreads {
            let selected = targets.selected_by(shape);
            let mut eligible = with_all_keys.clone();
            if spread.node_affinity_policy == NodeInclusionPolicy::Honor {
                eligible = targets.and(&eligible, &selected);
            }
            if spread.node_taints_policy == NodeInclusionPolicy::Honor {
                let tolerated = targets.tolerated_by(&shape.tolerations, SoftTaints::Ignore);
                eligible = targets.and(&eligible, &tolerated);
            }
            let query =
                self.topology.queries.add(pod_queries::of_spread(spread, &pod.identity.namespace));
            let pods = CountedPods::Matching(query);
            let counter = self.topology.counter(targets, pods, &spread.key, &eligible);

            let mut domains = Rc::from([]);
            if spread.key != keys::HOSTNAME {
                domains =
                    self.spread_domains(spread, class, &targets.and(allowed, &selected), &eligible);
                let column = targets.label_column(&spread.key);
                if self.topology.domains(&column, &eligible).len() > domains.len() {
                    self.open_spreads.push(OpenSpread { counter, domains: domains.clone() });
                }
            }
            // With fewer domains than `minDomains`, kube-scheduler takes the lowest count as zero.
            if domains.len() < spread.min_domains as usize {
                domains = Rc::from([]);
            }
            // A pod that its own spread selects uses up one of `maxSkew` itself.
            let max_excess = spread.max_skew - u32::from(matched_queries.contains(&query));
            rules.push(TopologyRule {
                counter,
                test: CountTest::Skew { max_excess, domains },
                source: RuleSource::Spread(spread),
            });
        }
        rules
    }

    /// The eligible domains that have a node, or in which one could be launched for the pod.
    /// kube-scheduler knows no domain without a node, so one that is out of reach holds up no pod.
    fn spread_domains(
        &mut self,
        spread: &Spread,
        class: &PodClass,
        allowed: &TargetSet,
        eligible: &TargetSet,
    ) -> Rc<[usize]> {
        let targets = self.targets;
        let column = targets.label_column(&spread.key);
        let mut nodes = targets.all_nodes.clone();
        if !self.assumed_launched.is_empty() {
            nodes = targets.or(&nodes, &targets.set_of(self.assumed_launched.iter().copied()));
        }
        let with_nodes = self.topology.domains(&column, &targets.and(&nodes, eligible));
        let offers = targets.and(&targets.and(allowed, &self.launchable), eligible);
        let requests = class.requests_alone();
        let has_room = |domain: usize| {
            // The dearest offers are the likeliest to be large enough.
            let mut dearest_first = offers.bits().ones().rev();
            dearest_first
                .any(|it| column.domain(it) == Some(domain) && fits(&requests, self.free.at(it)))
        };
        let launchable = self.topology.domains(&column, &offers);
        let new =
            launchable.iter().filter(|domain| !with_nodes.contains(domain) && has_room(**domain));
        with_nodes.iter().chain(new).copied().collect()
    }
}
