//! Acquiring and renewing a Lease.
//!
//! Expiry is judged only by this process's monotonic clock, so the holders' clocks need not agree.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference},
};
use karpenter_capi_core::{
    capi::inventory::Document,
    model::{
        keys,
        names::{NamespacedName, suffixed},
    },
};
use karpenter_capi_engine::protocol::ApiError;
use kube::core::params::DeleteParams;
use tokio::time::{Instant, sleep};

use super::api::{ApiClient, Collection, MANAGER, Request, local_error};

/// How long others wait after the last renewal before they take the Lease over.
pub const LEASE_DURATION: Duration = Duration::from_secs(15);
/// How long the holder may write after a renewal. It is shorter than the Lease's duration, so that
/// one holder has stopped writing before the next can start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
pub const RENEW_INTERVAL: Duration = Duration::from_secs(3);
pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A holder identity that no other process has.
pub fn unique_identity() -> String {
    suffixed(&std::env::var("HOSTNAME").unwrap_or(MANAGER.into()), super::entropy())
}

/// Names the Lease that a controller must hold to serve a Cluster, alone or as part of a fleet.
pub fn key_for(cluster: &NamespacedName) -> NamespacedName {
    NamespacedName::new(cluster.namespace(), &format!("{}-{MANAGER}", cluster.name()))
}

/// The holder that a Lease names, whether or not the Lease has expired.
pub fn holder_of(spec: &LeaseSpec) -> Option<&str> {
    spec.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

/// A Lease's `spec`, and when this process first saw it like that.
#[derive(Clone)]
pub struct ObservedLease {
    pub spec: LeaseSpec,
    pub observed_at: Instant,
}

impl ObservedLease {
    /// Returns `None` if the Lease has been released or has expired.
    pub fn holder(&self) -> Option<&str> {
        let seconds = self.spec.lease_duration_seconds.and_then(|it| u64::try_from(it).ok());
        if self.observed_at.elapsed() >= seconds.map_or(LEASE_DURATION, Duration::from_secs) {
            return None;
        }
        holder_of(&self.spec)
    }
}

/// The result of one attempt to acquire or renew a Lease.
#[derive(Debug, PartialEq)]
pub enum LeaseOutcome {
    /// This process holds the Lease, and may write until the given deadline.
    HeldUntil(Instant),
    /// This process does not hold the Lease. The text names the holder, for the log.
    HeldByOther(String),
}

/// One candidate's handle on one Lease.
pub struct LeaseLock {
    client: Arc<ApiClient>,
    pub key: NamespacedName,
    identity: String,
    /// A label that the Lease gets when we acquire it, as a key and a value.
    label: Option<(String, String)>,
    /// The owner that the Lease gets when we acquire it.
    owner: Option<OwnerReference>,
    /// The Lease as we last saw it while it was not ours.
    pub observed: Option<ObservedLease>,
    /// The Lease as we last wrote it, so that a renewal takes only one request.
    written: Option<Lease>,
}

impl LeaseLock {
    pub fn new(client: &Arc<ApiClient>, key: NamespacedName, identity: &str) -> Self {
        Self {
            client: client.clone(),
            key,
            identity: identity.into(),
            label: None,
            owner: None,
            observed: None,
            written: None,
        }
    }

    pub fn with_label(self, key: &str, value: &str) -> Self {
        Self { label: Some((key.into(), value.into())), ..self }
    }

    /// The Cluster owns its Lease, so that the Lease is deleted with it.
    pub fn for_cluster(client: &Arc<ApiClient>, cluster: &Document, identity: &str) -> Self {
        let owner = OwnerReference {
            api_version: cluster.api_version.to_string(),
            kind: "Cluster".into(),
            name: cluster.metadata.name.to_string(),
            uid: cluster.metadata.uid.to_string(),
            ..OwnerReference::default()
        };
        let lock = Self::new(client, key_for(&cluster.metadata.namespaced_name()), identity);
        Self { owner: Some(owner), ..lock.with_label(keys::MANAGED_BY, MANAGER) }
    }

    fn leases(&self) -> Collection {
        Collection::leases(self.key.namespace())
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        lease.spec.as_ref().and_then(holder_of) == Some(&self.identity)
    }

    async fn send(&self, request: Request) -> Result<Lease, ApiError> {
        let text = self.client.send_now(request, REQUEST_TIMEOUT).await?;
        serde_json::from_str(&text).map_err(local_error)
    }

    async fn read(&self) -> Result<Option<Lease>, ApiError> {
        match self.send(self.leases().get(self.key.name())?).await {
            Ok(lease) => Ok(Some(lease)),
            Err(ApiError { code: Some(404), .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Edits a Lease that is not ours so that it names us as its holder.
    fn take_over(&self, lease: &mut Lease, now: MicroTime) {
        let ObjectMeta { labels, owner_references, uid, .. } = &mut lease.metadata;
        if let Some((key, value)) = self.label.clone() {
            labels.get_or_insert_default().insert(key, value);
        }
        // Some servers let only those who may delete a Lease change its owners.
        if let Some(owner) = self.owner.clone().filter(|_| uid.is_none()) {
            *owner_references = Some(vec![owner]);
        }
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.identity.clone());
        spec.acquire_time = Some(now);
        spec.lease_transitions =
            Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
    }

    /// Creates the Lease, or replaces `existing`. The server refuses with 409 if someone else has
    /// written the Lease in the meantime.
    async fn write(&mut self, existing: Option<Lease>) -> Result<LeaseOutcome, ApiError> {
        let started = Instant::now();
        let now = MicroTime(jiff::Timestamp::now());
        let exists = existing.is_some();
        let mut lease = existing.unwrap_or_default();
        if !self.is_ours(&lease) {
            self.take_over(&mut lease, now.clone());
        }
        lease.metadata.name = Some(self.key.name().into());
        let spec = lease.spec.get_or_insert_default();
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(LEASE_DURATION.as_secs() as i32);
        let request = if exists {
            self.leases().replace(self.key.name(), &lease)?
        } else {
            self.leases().create(&lease)?
        };
        self.written = Some(self.send(request).await?);
        self.observed = None;
        Ok(LeaseOutcome::HeldUntil(started + RENEW_DEADLINE))
    }

    /// If the Lease was deleted or has had another holder since we last wrote it, this returns
    /// `HeldByOther` once, even if the Lease is free by now. The caller so learns of the gap.
    pub async fn try_acquire_or_renew(&mut self) -> Result<LeaseOutcome, ApiError> {
        if let Some(written) = self.written.clone() {
            match self.write(Some(written)).await {
                Err(ApiError { code: Some(404 | 409), .. }) => {}
                outcome => return outcome,
            }
        }
        let found = self.read().await?;
        if !found.as_ref().is_some_and(|lease| self.is_ours(lease)) {
            // Deleting a Lease does not stop its holder at once. So if the Lease is gone, the last
            // observation counts until it expires.
            if let Some(lease) = &found {
                self.observe(lease.spec.clone().unwrap_or_default());
            }
            let was_ours = self.written.take().is_some();
            let holder = self.observed.as_ref().and_then(ObservedLease::holder);
            if was_ours || holder.is_some() {
                return Ok(LeaseOutcome::HeldByOther(holder.unwrap_or("nobody").into()));
            }
        }
        match self.write(found).await {
            Err(ApiError { code: Some(409), .. }) if self.written.is_none() => {
                Ok(LeaseOutcome::HeldByOther("another".into()))
            }
            outcome => outcome,
        }
    }

    fn observe(&mut self, spec: LeaseSpec) {
        if self.observed.as_ref().is_none_or(|observed| observed.spec != spec) {
            self.observed = Some(ObservedLease { spec, observed_at: Instant::now() });
        }
    }

    /// Waits until the Lease is ours, and returns the first deadline for writes.
    pub async fn acquire(&mut self) -> Instant {
        let mut last_outcome = None;
        loop {
            let outcome = self.try_acquire_or_renew().await;
            match &outcome {
                Ok(LeaseOutcome::HeldUntil(deadline)) => return *deadline,
                _ if last_outcome.as_ref() == Some(&outcome) => {}
                Ok(LeaseOutcome::HeldByOther(holder)) => tracing::info!(
                    lease = %self.key,
                    holder,
                    "waiting: another controller holds the lease"
                ),
                Err(error) => tracing::error!(
                    lease = %self.key,
                    "cannot take the lease, so nothing is launched or removed: {}",
                    error.message
                ),
            }
            last_outcome = Some(outcome);
            sleep(RETRY_INTERVAL).await;
        }
    }

    /// Renews the Lease until it is lost. `set_deadline` gets each new deadline for writes, and
    /// `None` on the loss. An outage is no loss: it only lets the last deadline pass.
    pub async fn renew_until_lost(&mut self, set_deadline: impl Fn(Option<Instant>)) {
        let mut is_failing = false;
        loop {
            sleep(if is_failing { RETRY_INTERVAL } else { RENEW_INTERVAL }).await;
            let outcome = self.try_acquire_or_renew().await;
            match &outcome {
                Ok(LeaseOutcome::HeldUntil(deadline)) => set_deadline(Some(*deadline)),
                Ok(LeaseOutcome::HeldByOther(holder)) => {
                    set_deadline(None);
                    tracing::warn!(lease = %self.key, holder, "lost the lease");
                    return;
                }
                Err(_) if is_failing => {}
                Err(error) => tracing::warn!(
                    lease = %self.key,
                    "cannot renew the lease; writes stop until it is renewed: {}",
                    error.message
                ),
            }
            is_failing = outcome.is_err();
        }
    }

    /// Gives the Lease up, so that the next controller need not wait for it to expire.
    pub async fn release(&mut self) {
        if self.written.take().is_none() {
            return;
        }
        if let Err(error) = self.clear_holder().await
            && error.code != Some(404)
        {
            tracing::warn!(lease = %self.key, "could not release the lease; it will expire");
        }
    }

    async fn clear_holder(&self) -> Result<(), ApiError> {
        if let Some(mut lease) = self.read().await?
            && self.is_ours(&lease)
        {
            lease.spec.get_or_insert_default().holder_identity = None;
            self.send(self.leases().replace(self.key.name(), &lease)?).await?;
        }
        Ok(())
    }

    /// Deletes the Lease, whoever holds it. This is only for Leases that serve as heartbeats.
    pub async fn delete(&self) {
        if let Ok(request) = self.leases().delete(self.key.name(), &DeleteParams::default()) {
            _ = self.client.send_now(request, REQUEST_TIMEOUT).await;
        }
    }
}
