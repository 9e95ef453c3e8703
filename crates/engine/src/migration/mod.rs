//! The steps with which the command `migrate` empties the nodes of MachineDeployments.
//!
//! All of the nodes are cordoned first, so that no pod moves onto one that is about to go. A few at a
//! time are then tainted, for which the controller launches room. Their pods leave one by one, each
//! only while all pods of its node have room on Ready nodes. Every step is stored on the Node or the
//! Machine, so the command can be stopped at any moment.

mod batch;
pub mod record;

use std::cell::OnceCell;

use jiff::Timestamp;
use karpenter_capi_core::{
    capi::machine::Machine,
    model::{
        Text, brief_list, keys,
        names::{NamespacedName, NodeName, Uid},
        taint::Taint,
    },
    state::{
        fact::NodeRow,
        index::Index,
        pod::PodRow,
        snapshot::{Policy, Purpose, Snapshot},
    },
};
use karpenter_capi_planner::{
    disrupt::{
        blocker::Blocker,
        displaced::{Baseline, Comeback, Lack, Members, MissingPods, baselines},
        protection::Protection,
    },
    plan::{PlacedOn, Plan, plan},
};

use self::{batch::pool_at, record::Record};
use crate::{
    node_patches::{tainting, untainting},
    protocol::Call,
    termination::{
        gate::{self, Denial, Facts, Request},
        handover::detaching,
    },
};

pub struct Situation<'a> {
    pub index: &'a Index,
    pub cluster: &'a str,
    pub policy: &'a Policy,
    pub now: Timestamp,
}

/// What to do now, and how to tell the operator.
pub struct Step {
    pub calls: Vec<Call>,
    pub message: String,
}

/// Why no step can be taken for now.
#[derive(Debug, thiserror::Error)]
pub enum Wait {
    #[error("the watches have not shown the last write yet")]
    Watch,
    #[error("the controller has yet to launch room for the pods of node {0}")]
    Launch(Text),
    #[error("the room for the pods of node {0} is not Ready yet")]
    Boot(Text),
    #[error("node {node} waits, as {blocker}")]
    Blocked { node: Text, blocker: Box<Blocker> },
    #[error("no further node can go now:{}", .0.iter().map(|it| format!("\n  {it}")).collect::<String>())]
    AllBlocked(Vec<String>),
    #[error("pod {0} runs on until its successor is Ready")]
    Successor(NamespacedName),
    #[error("the successor of pod {0} did not become Ready, so that pod stays")]
    SuccessorFailed(NamespacedName),
    #[error("pod {0} has not ended yet")]
    Ending(NamespacedName),
    #[error("{0}")]
    PodsNotBack(Box<MissingPods>),
    #[error("{0}")]
    Denied(Box<Denial>),
}

/// The pod that was last asked to go, until the watch shows what came of that.
enum Asked {
    Eviction(NamespacedName, Uid, Timestamp),
    /// The pod was seen to have left its ReplicaSet.
    Handover(NamespacedName, Uid),
}

pub struct Migration {
    /// How many nodes get room together.
    batch_size: usize,
    asked: Option<Asked>,
}

/// A refused eviction changes nothing that a watch could show, so it is tried again after this long.
const RETRY_SECONDS: i64 = 5;

pub fn is_marked(machine: &Machine) -> bool {
    machine.metadata.annotations.value(keys::DELETE_MACHINE) == Some(keys::MIGRATION_MARK)
}

fn step(calls: impl IntoIterator<Item = Call>, message: String) -> Result<Step, Wait> {
    Ok(Step { calls: calls.into_iter().collect(), message })
}

fn blocked(node: &NodeRow) -> impl Fn(Blocker) -> Wait {
    move |blocker| Wait::Blocked { node: node.metadata.name.clone(), blocker: blocker.into() }
}

impl Migration {
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, asked: None }
    }

    /// `machines` are those that are neither marked nor deleted. There is at least one.
    pub fn next(&mut self, at: &Situation, machines: &[&Machine]) -> Result<Step, Wait> {
        let mut nodes = Vec::new();
        let mut cordons = Vec::new();
        let mut lost = Vec::new();
        for &machine in machines {
            let name = &machine.metadata.name;
            let Some(node_name) = &machine.node else {
                let call = at.authorize(Request::MigratedMachine(machine))?;
                return step([call], format!("Machine {name} has no node, and can go"));
            };
            let Some(node) = at.index.nodes.get(node_name) else {
                lost.push(format!(
                    "Machine {name}: its Node {node_name} is gone; delete the Machine"
                ));
                continue;
            };
            match Record::of(node) {
                Some(record) if node.is_cordoned => nodes.push((machine, &**node, record)),
                Some(record) => cordons.push(record.storing(node)),
                None => cordons.push(first_record(machine, node).storing(node)),
            }
        }
        if !cordons.is_empty() {
            return step(cordons, "cordoning the nodes, so that no pod moves onto them".into());
        }

        let (batch, others): (Vec<_>, Vec<_>) =
            nodes.into_iter().partition(|(_, node, _)| node.is_being_migrated());
        for (machine, node, record) in &batch {
            if let Some(displaced) = &record.displaced {
                return self.drain(at, machine, node, displaced);
            }
        }
        if !batch.is_empty() {
            return at.begin_drain(batch.into_iter().map(|(_, node, record)| (node, record)));
        }
        let others: Vec<_> = others.into_iter().map(|(_, node, _)| node).collect();
        let next = at.choose(&others, self.batch_size);
        if next.chosen.is_empty() {
            let line = |(node, why): &(&NodeRow, _)| format!("{}: {why}", node.metadata.name);
            return Err(Wait::AllBlocked(next.blocked.iter().map(line).chain(lost).collect()));
        }
        let names = brief_list(next.chosen.iter().map(|node| &node.metadata.name));
        let taints = next.chosen.iter().filter_map(|node| tainting(node, &Taint::disrupted()));
        step(taints, format!("asking the controller for room for the pods of {names}"))
    }

    /// Goes on only once the last pod that was asked to go has gone, or may be asked again.
    fn await_last_pod(&mut self, at: &Situation, node: &NodeRow) -> Result<(), Wait> {
        let running = |key, uid: &Uid| {
            at.index.pods.get(key).filter(|pod| pod.uid == *uid && pod.is_placed())
        };
        if let Some((key, _)) = at.index.handovers_on(&node.metadata.name).next() {
            self.asked =
                at.index.pods.get(key).map(|it| Asked::Handover(key.clone(), it.uid.clone()));
            return Err(Wait::Successor(key.clone()));
        }
        match &self.asked {
            Some(Asked::Eviction(key, uid, since))
                if running(key, uid).is_some()
                    && at.now.duration_since(*since).as_secs() < RETRY_SECONDS =>
            {
                Err(Wait::Watch)
            }
            Some(Asked::Handover(key, uid)) if running(key, uid).is_some() => {
                Err(Wait::SuccessorFailed(key.clone()))
            }
            _ => Ok(()),
        }
    }

    fn drain(
        &mut self,
        at: &Situation,
        machine: &Machine,
        node: &NodeRow,
        displaced: &[Baseline],
    ) -> Result<Step, Wait> {
        self.await_last_pod(at, node)?;
        let name = &node.metadata.name;
        let missing = at.missing_pods(name.into(), displaced);
        // A successor that has no node yet would race the next one for the room.
        if let Some(unplaced) = missing.iter().find(|it| !matches!(it.cause, Lack::NotReady(_))) {
            return Err(Wait::PodsNotBack(unplaced.clone().into()));
        }
        let mut pods: Vec<_> = at.index.pods_on(name).collect();
        pods.retain(|(_, pod)| pod.is_drainable(at.now) && !pod.belongs_to_node());
        pods.sort_by_cached_key(|(_, pod)| (pod.drain_group(), pod.shape.eviction_order()));
        // A workload gives up its next pod only once its last successor is Ready.
        let may_go = |pod: &PodRow| {
            let workload = at.index.workload_of(pod);
            pod.is_placed() && missing.iter().all(|it| Some(&it.workload) != workload.as_ref())
        };
        let Some(&(key, pod)) = pods.iter().find(|(_, pod)| may_go(pod)) else {
            if let Some(first) = missing.into_iter().next() {
                return Err(Wait::PodsNotBack(first.into()));
            }
            if let Some(&(key, _)) = pods.first() {
                return Err(Wait::Ending(key.clone()));
            }
            let call = at.authorize(Request::MigratedMachine(machine))?;
            return step([call], format!("node {name} is empty, and its pods run elsewhere"));
        };

        let workload = at.index.workload_of(pod);
        let is_successor =
            |it: &Baseline| Some(&it.workload) == workload.as_ref() && it.newest < pod.created;
        if displaced.iter().any(is_successor) && pod.tolerates(&Taint::cordoned()) {
            // It has landed here again, and so might each further one.
            return Err(blocked(node)(Protection::ToleratesCordon(key.clone()).into()));
        }
        at.check_unprotected(node).map_err(blocked(node))?;
        Rooms::plan(at).check(at, node)?;
        let call = match at.index.new_handover(pod, at.now) {
            Some(handover) => detaching(key, pod, &handover),
            None => at.authorize(Request::MigratedPod(node, key))?,
        };
        self.asked = Some(Asked::Eviction(key.clone(), pod.uid.clone(), at.now));
        step([call], format!("moving pod {key} off node {name}"))
    }
}

fn first_record(machine: &Machine, node: &NodeRow) -> Record {
    let deployment = machine.metadata.labels.get(keys::DEPLOYMENT_NAME);
    Record {
        machine_deployment: deployment.cloned().unwrap_or_default(),
        was_cordoned: node.is_cordoned,
        displaced: None,
    }
}

/// The plan that the controller makes too, with the pods of the tainted nodes in it.
struct Rooms {
    snapshot: Snapshot,
    plan: Plan,
}

impl Rooms {
    fn plan(at: &Situation) -> Self {
        let snapshot = at.index.snapshot(at.policy, Purpose::Provisioning, at.now);
        Self { plan: plan(&snapshot), snapshot }
    }

    /// Returns the places of the node's pods, if they are all on Ready nodes.
    fn check(&self, at: &Situation, node: &NodeRow) -> Result<Vec<PlacedOn>, Wait> {
        let Self { snapshot, plan } = self;
        let name = &node.metadata.name;
        let is_own = |key: &NamespacedName| {
            at.index.pods.get(key).and_then(PodRow::node).is_some_and(|own| **own == **name)
        };
        if let Some((pod, why)) = plan.unplaced.iter().find(|(key, _)| is_own(key)) {
            let why = format!("pod {pod} would have nowhere to go: {why}");
            return Err(blocked(node)(Blocker::CannotLaunch(why)));
        }
        let own = plan.placements.iter().filter(|(pod, _)| is_own(&snapshot.pods[*pod].name));
        let places: Vec<_> = own.map(|(_, place)| *place).collect();
        for place in &places {
            let PlacedOn::Existing(target) = *place else { return Err(Wait::Launch(name.clone())) };
            let target = &snapshot.nodes[target];
            if !target.is_initialized || !target.is_ready {
                return Err(Wait::Boot(name.clone()));
            }
        }
        Ok(places)
    }
}

impl Situation<'_> {
    /// Callers have found room for the pod, and have seen the earlier pods come back.
    fn authorize(&self, request: Request) -> Result<Call, Wait> {
        let brake = OnceCell::new();
        let mut facts = Facts::of_command(self.index, self.cluster, &brake);
        facts.findings.has_room = true;
        facts.findings.timing.now = self.now;
        gate::authorize(&facts, request).map_err(|denial| Wait::Denied(denial.into()))
    }

    fn missing_pods(&self, node: NodeName, displaced: &[Baseline]) -> Vec<MissingPods> {
        let members = Members::of(self.index, displaced.iter().map(|it| it.workload.clone()));
        let mut missing = Vec::new();
        for before in displaced {
            if let Comeback::Lacking { pods, cause } = members.comeback(before, &node) {
                let workload = before.workload.clone();
                missing.push(MissingPods { workload, pods, node: node.clone(), cause });
            }
        }
        missing
    }

    /// Begins the drain of the first node of the batch whose pods have room.
    fn begin_drain<'n>(
        &self,
        batch: impl Iterator<Item = (&'n NodeRow, Record)>,
    ) -> Result<Step, Wait> {
        let rooms = Rooms::plan(self);
        let mut first_wait = None;
        for (node, record) in batch {
            let name = &node.metadata.name;
            let room = rooms.check(self, node);
            let places = room.iter().flatten();
            let mut pools = places.filter_map(|it| pool_at(&rooms.snapshot, &rooms.plan, *it));
            let is_allowed = self
                .check_unprotected(node)
                .and_then(|()| pools.try_for_each(|pool| self.check_budget(&pool)));
            // The room for a node that cannot go would be paid for meanwhile.
            if let Err(blocker) = is_allowed {
                let message = format!("node {name} is put off, as {blocker}");
                return step(untainting(node, keys::DISRUPTED_TAINT), message);
            }
            if let Err(wait) = room {
                first_wait.get_or_insert(wait);
                continue;
            }
            let displaced = Some(baselines(self.index, name, |_| true));
            let call = Record { displaced, ..record }.storing(node);
            return step([call], format!("draining node {name}"));
        }
        Err(first_wait.unwrap_or(Wait::Watch))
    }
}
