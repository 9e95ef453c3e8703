//! Leader election on a Lease. Only this process's monotonic clock judges expiry, so clocks need not agree.

use std::{
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Result, anyhow};
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use tokio::time::{Instant, sleep, timeout};

use crate::{engine::protocol::Failure, model::names::suffixed};

const DURATION_SECONDS: i32 = 15;
/// Shorter than the duration, so that a holder has stopped writing before another can start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub struct Election {
    pub name: String,
    /// `None` is the kubeconfig's.
    pub namespace: Option<String>,
}

struct Contest {
    leases: Api<Lease>,
    name: String,
    identity: String,
}

pub struct Tenure {
    contest: Option<Contest>,
    held_until: Mutex<Option<Instant>>,
}

/// Another holder's record, and when it was first seen like that.
type Rival = Option<(LeaseSpec, Instant)>;

impl Contest {
    /// Takes or renews the lease. Returns false while another holds it.
    async fn claim(&self, rival: &mut Rival) -> Result<bool, kube::Error> {
        let found = self.leases.get_opt(&self.name).await?;
        let exists = found.is_some();
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
        let mut lease = found.unwrap_or(Lease { metadata, spec: None });
        let (spec, now) = (lease.spec.get_or_insert_default(), MicroTime(jiff::Timestamp::now()));
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            let since = rival.take().filter(|(seen, _)| seen == spec).map_or_else(Instant::now, |(_, since)| since);
            let duration =
                Duration::from_secs(spec.lease_duration_seconds.unwrap_or(DURATION_SECONDS).unsigned_abs().into());
            if spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()) && since.elapsed() < duration {
                *rival = Some((spec.clone(), since));
                return Ok(false);
            }
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            (spec.holder_identity, spec.acquire_time) = (Some(self.identity.clone()), Some(now.clone()));
        }
        (spec.renew_time, spec.lease_duration_seconds) = (Some(now), Some(DURATION_SECONDS));
        let options = PostParams::default();
        match if exists {
            self.leases.replace(&self.name, &options, &lease).await
        } else {
            self.leases.create(&options, &lease).await
        } {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            written => written.map(|_| true),
        }
    }
}

impl Tenure {
    pub fn new(client: Client, election: Option<Election>) -> Self {
        let contest = election.map(|Election { name, namespace }| {
            let namespace = namespace.unwrap_or_else(|| client.default_namespace().into());
            let identity = suffixed(&std::env::var("HOSTNAME").unwrap_or("karpenter-capi".into()), super::entropy());
            Contest { leases: Api::namespaced(client, &namespace), name, identity }
        });
        Self { contest, held_until: Mutex::new(None) }
    }

    fn held_until(&self) -> std::sync::MutexGuard<'_, Option<Instant>> {
        self.held_until.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_held(&self) -> bool {
        self.contest.is_none() || self.held_until().is_some_and(|until| Instant::now() < until)
    }

    async fn try_once(&self, contest: &Contest, rival: &mut Rival) -> Result<bool, String> {
        let asked = Instant::now();
        let answer = timeout(RENEW_DEADLINE / 2, contest.claim(rival)).await.map_err(|_| "no answer".to_string())?;
        let is_ours = answer.map_err(|error| Failure::from(error).message)?;
        if is_ours || rival.is_some() {
            *self.held_until() = is_ours.then(|| asked + RENEW_DEADLINE);
        }
        Ok(is_ours)
    }

    pub async fn acquire(&self) {
        let Some(contest) = &self.contest else { return };
        let (mut rival, mut last) = (None, None);
        loop {
            let outcome = self.try_once(contest, &mut rival).await;
            match &outcome {
                Ok(true) => return tracing::info!(lease = contest.name, "became the leader"),
                _ if last.as_ref() == Some(&outcome) => {}
                Ok(false) => tracing::info!(lease = contest.name, "waiting: another controller holds the lease"),
                Err(why) => tracing::error!(
                    lease = contest.name,
                    "cannot take the lease, so nothing is launched or removed: {why}"
                ),
            }
            last = Some(outcome);
            sleep(RETRY).await;
        }
    }

    /// Returns once the lease is lost.
    pub async fn hold(&self) -> anyhow::Error {
        let Some(contest) = &self.contest else { return std::future::pending().await };
        loop {
            sleep(RETRY).await;
            let why = self.try_once(contest, &mut None).await.err();
            if !self.is_held() {
                return anyhow!(
                    "lost the lease {}: {}",
                    contest.name,
                    why.as_deref().unwrap_or("another controller took it")
                );
            }
        }
    }

    /// Lets the next controller start at once.
    pub async fn release(&self) {
        let Some(contest) = self.contest.as_ref().filter(|_| self.held_until().take().is_some()) else { return };
        let give_up = async {
            let mut lease = contest.leases.get(&contest.name).await?;
            if lease
                .spec
                .get_or_insert_default()
                .holder_identity
                .take_if(|holder| *holder == contest.identity)
                .is_some()
            {
                contest.leases.replace(&contest.name, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if !matches!(timeout(RETRY, give_up).await, Ok(Ok(()))) {
            tracing::warn!(lease = contest.name, "could not release the lease; it will expire");
        }
    }
}
