//! The gangs that wait for nodes, as the planner sees them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;

use crate::{
    api::{
        gangs::{INSTANCE_TYPE_DETAIL, NODES_DETAIL, PROVISIONED, ZONE_DETAIL},
        kind::Kind,
    },
    model::{Text, keys, labels::Labels, names::NamespacedName},
    state::{gangs::GangName, index::Index, pod::PodRow, requests::has_started},
};

/// A position among the snapshot's gangs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GangId(pub u32);

#[derive(Clone, Debug)]
pub struct Gang {
    pub name: GangName,
    /// It gets nodes only if at least this many of its pods in the snapshot have a place.
    pub needed: usize,
    /// The label keys in which all of its nodes must agree.
    pub shared_keys: Vec<&'static str>,
    /// Their values, once some of its pods run or have been promised their room.
    pub settled_on: Option<Labels>,
    /// The Nodes on which its room was promised, if that is on record.
    pub booked_on: Option<Vec<Text>>,
    /// Whether nodes may be launched for those of its pods that do not exist yet.
    pub may_launch: bool,
    /// Why one of its pods can have no node at all.
    pub problem: Option<String>,
}

impl Gang {
    /// Whether it has been promised its room.
    pub fn is_booked(&self) -> bool {
        self.needed == 0 && !self.may_launch
    }
}

fn shared_keys(settings: &Labels, [zone, size]: [&str; 2]) -> Vec<&'static str> {
    let asked = [(zone, keys::ZONE), (size, keys::INSTANCE_TYPE)].into_iter();
    asked.filter(|(name, _)| settings.value(name) == Some("true")).map(|(_, key)| key).collect()
}

impl Index {
    /// The gangs of the pending pods, and those of the open requests if `with_requests`. The ones
    /// that come first under a limit are listed first.
    pub(super) fn waiting_gangs(
        &self,
        pending: &[(&NamespacedName, &PodRow)],
        with_requests: bool,
    ) -> Vec<Gang> {
        let mut names = BTreeSet::new();
        if !self.gangs.groups.is_empty() {
            let groups =
                pending.iter().filter_map(|(_, pod)| pod.membership.as_ref()?.group.clone());
            names.extend(groups.filter(|group| self.gangs.size(group) > 1));
        }
        if with_requests {
            let usable = self.open_requests().filter(|(_, it)| self.missing_pods(it).is_ok());
            names.extend(usable.map(|(key, _)| GangName::of_request(key)));
        }
        if names.is_empty() {
            return Vec::new();
        }
        let with_nodes: BTreeSet<_> = (self.claims.values())
            .filter(|claim| !claim.metadata.is_deleting())
            .filter_map(|claim| claim.metadata.annotations.value(keys::GANG))
            .collect();
        let mut gangs: Vec<_> = names.into_iter().filter_map(|name| self.gang(name)).collect();
        gangs.sort_by_cached_key(|(gang, priority, created)| {
            let has_begun = gang.needed < self.gangs.size(&gang.name)
                || with_nodes.contains(gang.name.to_string().as_str());
            // The booking with the narrowest promise has the fewest nodes to choose from.
            let promises =
                gang.is_booked().then(|| gang.settled_on.iter().flat_map(Labels::iter).count());
            (Reverse((promises, has_begun, *priority)), *created)
        });
        gangs.into_iter().map(|(gang, ..)| gang).collect()
    }

    /// The gang, with its priority and its time of creation.
    fn gang(&self, name: GangName) -> Option<(Gang, Option<i32>, Timestamp)> {
        let members = || self.members_of(&name).map(|(_, pod)| pod);
        let started = members().filter(|pod| has_started(pod)).count();
        let node = members().find_map(|pod| self.nodes.get(pod.node()?));
        let mut priority = members().map(|pod| pod.shape.priority).max();
        let mut gang = Gang {
            name: name.clone(),
            needed: self.gangs.size(&name).saturating_sub(started),
            shared_keys: Vec::new(),
            settled_on: node.map(|node| node.metadata.labels.clone()),
            booked_on: None,
            may_launch: true,
            problem: None,
        };
        if name.kind != Kind::ProvisioningRequest {
            let metadata = &self.gangs.groups.get(&name)?.metadata;
            gang.shared_keys =
                shared_keys(&metadata.annotations, [keys::SAME_ZONE, keys::SAME_INSTANCE_TYPE]);
            return Some((gang, priority, metadata.created()));
        }
        let request = self.gangs.requests.get(&name.key)?;
        let sets = self.missing_pods(request).ok()?;
        priority = priority.max(sets.iter().map(|(pod, _)| pod.shape.priority).max());
        gang.shared_keys = shared_keys(&request.spec.parameters, ["sameZone", "sameInstanceType"]);
        gang.may_launch = request.spec.may_launch();
        if request.status.conditions.is_true(PROVISIONED) {
            // The promise has been made, so whatever is left of the room is kept.
            gang.needed = 0;
            gang.may_launch = false;
            // Kueue may turn any detail into a node selector, also one that was not asked for.
            gang.shared_keys = vec![keys::ZONE, keys::INSTANCE_TYPE];
            let details = &request.status.provisioning_class_details;
            let promised = [(keys::ZONE, ZONE_DETAIL), (keys::INSTANCE_TYPE, INSTANCE_TYPE_DETAIL)];
            let promised =
                promised.into_iter().filter_map(|(key, it)| Some((key, details.get(it)?.clone())));
            gang.settled_on = Some(promised.collect());
            gang.booked_on =
                details.get(NODES_DETAIL).map(|it| it.split(',').map(Into::into).collect());
        }
        Some((gang, priority, request.metadata.created()))
    }

    /// Adds the gangs' other unbound members to `pending`, and returns each pod's gang.
    pub(super) fn add_members<'a>(
        &'a self,
        gangs: &[Gang],
        pending: &mut Vec<(&'a NamespacedName, &'a PodRow)>,
    ) -> BTreeMap<&'a NamespacedName, GangId> {
        let mut gang_of = BTreeMap::new();
        if gangs.is_empty() {
            return gang_of;
        }
        let mut listed: BTreeSet<_> = pending.iter().map(|(key, _)| *key).collect();
        for (id, gang) in (0..).map(GangId).zip(gangs) {
            for (key, pod) in self.members_of(&gang.name).filter(|(_, pod)| pod.is_unbound_member())
            {
                if listed.insert(key) {
                    pending.push((key, pod));
                }
                // A pod of a PodGroup that also consumes a request is counted for the request.
                if gang.name.kind == Kind::ProvisioningRequest || !gang_of.contains_key(key) {
                    gang_of.insert(key, id);
                }
            }
        }
        gang_of
    }
}
