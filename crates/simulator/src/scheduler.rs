//! A scheduler, and the disks that follow its pods. The scheduler shares no code with the planner.

use std::time::Duration;

use karpenter_capi_core::{
    capi::inventory::{items, text},
    model::keys,
};
use serde_json::{Value, json};

use super::{
    Step, World,
    apps::{App, Owner, Placement, TEAM, Toleration},
    pods::Pod,
};

pub const DISK_DRIVER: &str = "disk.csi.azure.com";

/// Whose pods a node's taints let in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    Open,
    /// The node has only our taint `disrupted`.
    Disrupted,
    Closed,
}

#[derive(Clone, Debug)]
pub struct Host {
    pub name: String,
    zone: String,
    team: Option<String>,
    pub access: Access,
    /// Whether the node has a `PreferNoSchedule` taint.
    is_avoided: bool,
    size: [i64; 2],
    /// CPU and memory, in thousandths.
    free: [i64; 2],
    /// The app of each pod on the node that is not terminating.
    apps: Vec<usize>,
}

/// A pod that looks for a node.
#[derive(Debug)]
pub struct PendingPod<'a> {
    pub id: usize,
    pub app: &'a App,
    pub demand: [i64; 2],
    pub disk_zone: Option<&'a String>,
}

impl Host {
    pub fn has_room(&self, PendingPod { id, app, demand, disk_zone }: &PendingPod) -> bool {
        let tolerates_taints = match app.toleration {
            Toleration::None => self.access == Access::Open,
            Toleration::OurTaint => self.access != Access::Closed,
            Toleration::Everything => true,
        };
        tolerates_taints
            && app.veto.is_none()
            && demand[0] <= self.free[0]
            && demand[1] <= self.free[1]
            && (app.team.is_none() || app.team == self.team)
            && disk_zone.is_none_or(|zone| *zone == self.zone)
            && !(app.placement == Placement::Apart && self.apps.contains(id))
    }

    pub fn take(&mut self, id: usize, demand: [i64; 2]) {
        self.free = [self.free[0] - demand[0], self.free[1] - demand[1]];
        self.apps.push(id);
    }
}

fn keeps_spread(hosts: &[Host], host: &Host, PendingPod { id, app, .. }: &PendingPod) -> bool {
    let eligible = || hosts.iter().filter(|other| app.team.is_none() || app.team == other.team);
    let count = |zone: &str| {
        eligible()
            .filter(|other| other.zone == zone)
            .flat_map(|other| &other.apps)
            .filter(|app| *app == id)
            .count()
    };
    let own = count(&host.zone);
    eligible().all(|other| other.zone == host.zone || own <= count(&other.zone))
}

impl World {
    pub(super) fn hosts(&self) -> Vec<Host> {
        let mut hosts = Vec::new();
        for (name, vm) in &self.cloud.vms {
            let Some(node) = self.store.find("Node", "", name) else { continue };
            let is_hard = |taint: &&Value| taint["effect"] != "PreferNoSchedule";
            let taints = items(&node["spec"]["taints"]);
            let hard: Vec<_> = taints.iter().filter(is_hard).collect();
            let access = match hard[..] {
                _ if node["spec"]["unschedulable"] == true => Access::Closed,
                [] => Access::Open,
                [only] if only["key"] == keys::DISRUPTED_TAINT => Access::Disrupted,
                _ => Access::Closed,
            };
            let label = |key| text(&node["metadata"]["labels"][key]).map(String::from);

            hosts.push(Host {
                name: name.clone(),
                zone: label(keys::ZONE).unwrap_or_default(),
                team: label(TEAM),
                access,
                is_avoided: hard.len() < taints.len(),
                size: vm.size,
                free: vm.size,
                apps: Vec::new(),
            });
        }
        for pod in self.workloads.pods.values() {
            let Some(node) = &pod.node else { continue };
            let Ok(at) = hosts.binary_search_by(|host| host.name.cmp(node)) else { continue };
            hosts[at].take(pod.app, pod.demand);
            if pod.ends_at.is_some() {
                hosts[at].apps.pop();
            }
        }
        hosts
    }

    pub(super) fn guest<'a>(&'a self, name: &str, pod: &Pod, demand: [i64; 2]) -> PendingPod<'a> {
        PendingPod {
            id: pod.app,
            app: self.workloads.app_of(pod),
            demand,
            disk_zone: self.workloads.disk_zones.get(name),
        }
    }

    /// Binds pending pods. A nominated pod goes first, to its node. Any other goes to the emptiest
    /// node.
    pub(super) fn bind_pods(&mut self) {
        let unbound = self.workloads.pods.iter().filter(|(_, pod)| pod.node.is_none());
        let mut unbound: Vec<_> = unbound.map(|(name, pod)| (name.clone(), pod.clone())).collect();
        unbound.sort_by_key(|(_, pod)| (pod.nominated.is_none(), pod.created));
        if self.workloads.is_scheduler_stalled {
            unbound.truncate(std::mem::take(&mut self.workloads.turns_while_stalled));
        }
        if unbound.is_empty() {
            return;
        }
        let mut hosts = self.hosts();
        for (name, pod) in unbound {
            let guest = self.guest(&name, &pod, pod.demand);
            let admits = |host: &Host| {
                host.has_room(&guest)
                    && (guest.app.placement != Placement::Spread
                        || keeps_spread(&hosts, host, &guest))
            };
            let score = |host: &Host| {
                let spare = [0, 1].map(|at| (host.free[at] - pod.demand[at]) * 100 / host.size[at]);
                (pod.nominated.as_ref() == Some(&host.name), !host.is_avoided, spare[0] + spare[1])
            };
            let best = (0..hosts.len())
                .filter(|at| admits(&hosts[*at]))
                .max_by_key(|at| score(&hosts[*at]));
            let has_disk = guest.app.owner == Owner::StatefulSet;
            let start_time = guest.app.start_time;
            match best {
                Some(at) => {
                    hosts[at].take(pod.app, pod.demand);
                    if has_disk {
                        self.attach_disk(&name, &hosts[at]);
                    }
                    self.write_pod(
                        &name,
                        Pod { node: Some(hosts[at].name.clone()), bound_at: self.clock, ..pod },
                    );
                    if start_time > Duration::ZERO {
                        self.schedule(start_time, Step::Reconcile);
                    }
                }
                None if pod.is_unschedulable => {}
                None => self.write_pod(&name, Pod { is_unschedulable: true, ..pod }),
            }
        }
    }

    /// The pod, its claim, its volume and their attachment have one name.
    fn attach_disk(&mut self, name: &str, host: &Host) {
        if self.workloads.disk_zones.insert(name.into(), host.zone.clone()).is_none() {
            let in_zone = json!({"key": keys::ZONE, "operator": "In", "values": [host.zone]});
            let required = json!({"nodeSelectorTerms": [{"matchExpressions": [in_zone]}]});
            let spec =
                json!({"csi": {"driver": DISK_DRIVER}, "nodeAffinity": {"required": required}});
            self.store.create(
                json!({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}),
            );
            let bound = json!({"spec": {"volumeName": name}, "status": {"phase": "Bound"}});
            self.edit_named("PersistentVolumeClaim", name, &bound);
        }
        let spec = json!({"nodeName": host.name, "source": {"persistentVolumeName": name}});
        self.store
            .create(json!({"kind": "VolumeAttachment", "metadata": {"name": name}, "spec": spec}));
    }
}
