//! Counting the replicas of a fleet. Each renews a Lease of its own as a heartbeat.

use std::{collections::BTreeSet, sync::Arc};

use karpenter_capi_core::{
    api::kind::{GroupKind, Source},
    capi::NotReady,
    model::{
        keys,
        names::{NamespacedName, digest},
    },
};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::{Options, observed_lease};
use crate::runtime::{
    Election,
    api::ApiClient,
    lease::LeaseLock,
    reflector::{self, Reflector},
};

pub struct Peers {
    client: Arc<ApiClient>,
    /// The value of the label that all heartbeat Leases of this fleet have.
    fleet_id: String,
    leases: Reflector,
    own_lease: NamespacedName,
    heartbeat: Option<AbortOnDropHandle<()>>,
    /// The expired Leases whose deletion has already been requested.
    expired: BTreeSet<NamespacedName>,
}

impl Peers {
    pub fn watch(
        client: &Arc<ApiClient>,
        election: &Election,
        options: &Options,
        replica_name: &str,
    ) -> Self {
        // Replicas that select other Clusters could not take a share of ours, so they count as
        // another fleet.
        let selection = json!([election.name, options.selector, options.watched_namespaces()]);
        let fleet_id = format!("{:016x}", digest(selection.to_string().as_bytes()));
        let namespace = election.namespace_on(&client.access);
        let source = Source::Management(GroupKind::lease());
        let selector = format!("{}={fleet_id}", keys::FLEET);
        Self {
            client: client.clone(),
            fleet_id,
            leases: Reflector::start(client, source, &namespace, &selector),
            own_lease: NamespacedName::new(
                &namespace,
                &format!("{}-{replica_name}", election.name),
            ),
            heartbeat: None,
            expired: BTreeSet::new(),
        }
    }

    fn start_heartbeat(&self, identity: &str) -> AbortOnDropHandle<()> {
        let mut lease = LeaseLock::new(&self.client, self.own_lease.clone(), identity)
            .with_label(keys::FLEET, &self.fleet_id);
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                lease.acquire().await;
                lease.renew_until_lost(|_| {}).await;
            }
        }))
    }

    /// Counts the live replicas, including this one, and deletes the Leases of dead ones. Returns
    /// `None` until the Leases have been listed, which is also when our own heartbeat starts.
    pub fn count(&mut self, identity: &str) -> Result<Option<usize>, NotReady> {
        let Some(leases) = reflector::read_all(std::slice::from_ref(&self.leases))? else {
            return Ok(None);
        };
        if self.heartbeat.is_none() {
            self.heartbeat = Some(self.start_heartbeat(identity));
        }
        let mut alive = 1;
        let mut expired = BTreeSet::new();
        for (key, entry) in leases {
            if key == self.own_lease {
                continue;
            }
            if observed_lease(&entry).holder().is_some() {
                alive += 1;
            } else {
                expired.insert(key);
            }
        }
        for key in expired.difference(&self.expired) {
            let lease = LeaseLock::new(&self.client, key.clone(), identity);
            tokio::spawn(async move { lease.delete().await });
        }
        self.expired = expired;
        Ok(Some(alive))
    }

    /// Stops the heartbeat and deletes its Lease, so that the others take over at once.
    pub async fn leave(self, identity: &str) {
        drop(self.heartbeat);
        LeaseLock::new(&self.client, self.own_lease, identity).delete().await;
    }
}
