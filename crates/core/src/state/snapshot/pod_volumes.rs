//! Where a pod's volumes let it run, and which attach limits they count against.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use super::{NEW_NODE_FIELD, NodeView};
use crate::{
    api::kind::Kind,
    catalog::azure::DiskTier,
    model::{
        Text, keys,
        names::NamespacedName,
        pod::NODE_NAME_FIELD,
        requirement::{Expression, Requirements},
    },
    state::{
        index::Index,
        pod::{PodRow, Stage},
        volumes::{Sharing, StorageClassRow, UnboundShare, VolumeClaimRow, Volumes},
    },
};

const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
/// The provisioners whose volumes lie on one node's own disks.
const LOCAL_PROVISIONERS: [&str; 5] = [
    NO_PROVISIONER,
    "rancher.io/local-path",
    "openebs.io/local",
    "local.csi.openebs.io",
    "topolvm.io",
];

type User<'a> = (&'a NamespacedName, &'a PodRow);

pub struct VolumeResolver<'a> {
    index: &'a Index,
    nodes: &'a [NodeView],
    /// The hostnames of the nodes whose local volumes remain.
    hostnames: BTreeSet<&'a str>,
    /// The pods that use each claim, the bound ones first. Finding them takes a pass over all pods.
    users: OnceCell<BTreeMap<NamespacedName, Vec<User<'a>>>>,
    /// For each class without a provisioner, the unbound claims that were given its free volumes.
    served: BTreeMap<&'a Text, Vec<NamespacedName>>,
}

fn only(key: &str, value: &str) -> Requirements {
    Requirements::of(&[Expression::among(key, [value])])
}

impl<'a> VolumeResolver<'a> {
    pub fn new(index: &'a Index, nodes: &'a [NodeView], hostnames: BTreeSet<&'a str>) -> Self {
        Self { index, nodes, hostnames, users: OnceCell::new(), served: BTreeMap::new() }
    }

    /// The error says why no node would do.
    pub fn resolve(&mut self, name: &NamespacedName, pod: &PodRow) -> Result<Volumes, String> {
        let storage = &self.index.storage;
        let mut volumes = Volumes::default();
        for claim_name in &pod.volume_claims {
            let key = NamespacedName::new(name.namespace(), claim_name);
            self.add_claim(&mut volumes, name, &key)
                .map_err(|problem| format!("PersistentVolumeClaim {claim_name} {problem}"))?;
            if let Some(attachment) = storage.attachment(key)
                && !volumes.attachments.contains(&attachment)
            {
                volumes.attachments.push(attachment);
            }
        }
        volumes.placement.retain(|terms| !terms.is_empty());

        let claims = pod.volume_claims.iter().map(|it| NamespacedName::new(name.namespace(), it));
        let tiers = claims.filter_map(|key| Some(storage.disk_tier(storage.claims.get(&key)?)));
        if let Some(tier) = tiers.max().filter(|tier| *tier > DiskTier::Standard) {
            self.check_no_wrong_node_is_open(pod, &volumes, tier)?;
            volumes.placement.push(vec![Requirements::of(&[tier.requirement()])]);
        }
        Ok(volumes)
    }

    fn users_of(&self, claim: &NamespacedName) -> &[User<'a>] {
        let all = self.users.get_or_init(|| {
            let mut all = BTreeMap::<_, Vec<User>>::new();
            for (name, pod) in self.index.pods.iter() {
                if pod.stage == Stage::Finished || pod.deleted.is_some() {
                    continue;
                }
                for claim in &pod.volume_claims {
                    let claim = NamespacedName::new(name.namespace(), claim);
                    all.entry(claim).or_default().push((name, pod));
                }
            }
            for users in all.values_mut() {
                users.sort_by_key(|(_, pod)| (pod.node().is_none(), !pod.wants_capacity()));
            }
            all
        });
        all.get(claim).map_or(&[], Vec::as_slice)
    }

    fn add_claim(
        &mut self,
        volumes: &mut Volumes,
        pod: &NamespacedName,
        key: &NamespacedName,
    ) -> Result<(), String> {
        let claim = self.index.storage.claims.get(key).ok_or("does not exist")?;
        if let Some(problem) = claim.problem {
            return Err(problem.into());
        }
        if claim.sharing == Sharing::OnePod
            && let Some((holder, _)) = self.users_of(key).first()
            && *holder != pod
        {
            return Err(format!("is ReadWriteOncePod, and pod {} has it", holder.name()));
        }
        match &claim.volume {
            Some(volume) => volumes.placement.push(self.terms_of_bound(volume)?),
            None => self.add_unbound(volumes, key, claim)?,
        }
        Ok(())
    }

    fn terms_of_bound(&self, name: &str) -> Result<Vec<Requirements>, String> {
        let Some(volume) = self.index.storage.volumes.get(name).filter(|it| !it.is_deleting) else {
            return Err(format!(
                "names PersistentVolume {name}, which is missing or being deleted"
            ));
        };
        let mut terms = volume.terms.clone();
        if !volume.is_node_local {
            return Ok(terms);
        }
        for term in &mut terms {
            // A local volume goes with its node, and the pod then gets a new one elsewhere.
            let hosts = term.get(keys::HOSTNAME).and_then(|hosts| hosts.listed());
            let is_staying = |host: &Text| self.hostnames.contains(host.as_str());
            if !hosts.is_some_and(|hosts| hosts.iter().any(is_staying)) {
                term.remove(keys::HOSTNAME);
            }
        }
        Ok(terms)
    }

    fn add_unbound(
        &mut self,
        volumes: &mut Volumes,
        key: &NamespacedName,
        claim: &'a VolumeClaimRow,
    ) -> Result<(), String> {
        let storage = &self.index.storage;
        let name = storage.class_name(claim).ok_or("is unbound and has no StorageClass")?;
        let Some(class) = storage.classes.get(name) else {
            return Err(format!("names StorageClass {name}, which does not exist"));
        };
        if !class.waits_for_first_consumer {
            return Err(format!(
                "is unbound, and StorageClass {name} binds volumes immediately; wait for its volume"
            ));
        }
        if let Some(node) = &claim.selected_node {
            if !self.index.nodes.contains_key(node) {
                return Err(format!(
                    "is being provisioned for node {node}, which is gone; remove its annotation \
                     volume.kubernetes.io/selected-node"
                ));
            }
            volumes.placement.push(vec![only(NODE_NAME_FIELD, node)]);
        }
        volumes.placement.push(class.terms.clone());
        if class.driver == NO_PROVISIONER {
            volumes.placement.push(self.places_with_free_volume(name, key, claim));
        }
        if let Some(topology_key) = future_topology_key(class, claim)
            && self.users_of(key).len() > 1
        {
            volumes.unbound_shares.push(UnboundShare {
                kind: Kind::PersistentVolumeClaim,
                claim: key.clone(),
                key: topology_key,
            });
        }
        Ok(())
    }

    /// A node that has been there for a while has shown all its volumes. A new one may bring more.
    fn places_with_free_volume(
        &mut self,
        class: &'a Text,
        key: &NamespacedName,
        claim: &VolumeClaimRow,
    ) -> Vec<Requirements> {
        let served = self.served.entry(class).or_default();
        let turn = served.iter().position(|other| other == key).unwrap_or(served.len());
        if turn == served.len() {
            served.push(key.clone());
        }
        let suitable = self.index.storage.volumes.values().filter(|volume| {
            volume.class == *class && volume.size >= claim.size && !volume.is_deleting
        });
        let kept_for_it = suitable.clone().filter(|volume| volume.claim.as_ref() == Some(key));
        // Each earlier claim takes one of the free volumes.
        let free = suitable.filter(|volume| volume.claim.is_none()).skip(turn);
        let mut terms = vec![only(NEW_NODE_FIELD, "true")];
        for volume in kept_for_it.chain(free) {
            if volume.terms.is_empty() {
                return Vec::new();
            }
            terms.extend_from_slice(&volume.terms);
        }
        terms
    }

    /// kube-scheduler knows nothing of disk types. It would put an evicted pod on any node with room,
    /// where its disk would then never attach.
    fn check_no_wrong_node_is_open(
        &self,
        pod: &PodRow,
        volumes: &Volumes,
        tier: DiskTier,
    ) -> Result<(), String> {
        if pod.node().is_none() {
            return Ok(());
        }
        let shape = &pod.shape;
        let takes_pod = |node: &NodeView| {
            let admits = |terms: &[Requirements]| terms.iter().any(|it| it.admit(&node.labels));
            let mut used = node.node_usage.used.clone();
            used.add(&shape.requests);
            used.exceeding(&node.allocatable).is_none()
                && !node.taints.iter().any(|taint| taint.blocks_scheduling(&shape.tolerations))
                && admits(&shape.alternatives())
                && volumes.placement.iter().all(|terms| admits(terms))
        };
        let own = self.nodes.iter().find(|node| node.node.as_ref() == pod.node());
        // The pod of a node that is going anyway needs a new one all the same.
        if own.is_some_and(|own| own.is_leaving && !own.is_movable) {
            return Ok(());
        }
        let wrong = self.nodes.iter().find(|node| {
            node.disk_tier.is_some_and(|highest| highest < tier)
                && node.node.as_ref() != pod.node()
                && !node.is_leaving
                && takes_pod(node)
        });
        let Some(node) = wrong else { return Ok(()) };
        Err(format!(
            "kube-scheduler could put it on node {}, which cannot attach its {} disk; keep it off \
             such nodes with a node selector, such as {}: \"true\"",
            node.name(),
            tier.as_str(),
            keys::SKU_PREMIUM_STORAGE
        ))
    }
}

/// The key of the domain that an unbound claim's volume will be tied to, if it will be to any.
fn future_topology_key(class: &StorageClassRow, claim: &VolumeClaimRow) -> Option<&'static str> {
    if LOCAL_PROVISIONERS.contains(&class.driver.as_str()) {
        return Some(keys::HOSTNAME);
    }
    let is_zone_redundant = class.sku.as_ref().is_some_and(|sku| sku.ends_with("_zrs"));
    let is_file_share =
        ["file", "nfs", "efs", "smb", "blob"].iter().any(|it| class.driver.contains(it));
    (claim.sharing != Sharing::ManyNodes && !is_zone_redundant && !is_file_share)
        .then_some(keys::ZONE)
}
