//! Reading what `doctor` checks.
//!
//! Nothing is stored on a server. Apart from reads, the only requests are self-subject reviews.

mod probe;

use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use karpenter_capi_core::{
    api::kind::{GroupKind, Kind},
    model::names::NamespacedName,
    state::snapshot::Policy,
};
use karpenter_capi_engine::Settings;
use tokio::time::timeout;

use self::probe::ServerProbe;
use super::{
    Election, RateLimit,
    access::endpoints::{Connection, Endpoints},
    api::Collection,
    lease,
};
use crate::doctor::{
    Inspection, Reading, Side,
    case::ClusterState,
    controller::Leases,
    crds::{self, Definition},
    permissions::{AccessReview, Permission, Usage},
    servers::Contacts,
};

/// Listing a large cluster takes many requests, so it gets this multiple of the request timeout.
const REQUESTS_PER_SURVEY: u32 = 12;

/// What `doctor` is asked to check in a live cluster.
pub struct Inspector {
    pub endpoints: Endpoints,
    pub policy: Policy,
    /// The user whose permissions are checked in the workload cluster, if not our own.
    pub workload_user: Option<String>,
    /// The user whose permissions are checked in the management cluster, if not our own.
    pub management_user: Option<String>,
    pub election: Option<Election>,
    pub request_timeout: Duration,
}

/// A probe of each server that can be used.
struct Probes {
    workload: Option<ServerProbe>,
    management: Option<ServerProbe>,
}

impl Probes {
    fn of(&self, side: Side) -> Option<&ServerProbe> {
        if side == Side::Workload { self.workload.as_ref() } else { self.management.as_ref() }
    }

    async fn crds(&self, case: Option<&ClusterState>) -> Vec<Definition> {
        let mut management_kinds: Vec<GroupKind> = crds::core_kinds().into();
        if let Some(case) = case {
            management_kinds.extend(case.provider_kinds().into_iter().map(|(_, kind)| kind));
        }
        let own = async {
            let Some(probe) = &self.workload else { return Vec::new() };
            join_all(crds::own_kinds().into_iter().map(|kind| probe.own_crd(kind))).await
        };
        let management = async {
            let Some(probe) = &self.management else { return Vec::new() };
            join_all(management_kinds.iter().map(|kind| probe.management_crd(kind))).await
        };
        let (mut all, management) = tokio::join!(own, management);
        all.extend(management);
        all
    }

    /// Adds to the case what the controller itself never reads.
    async fn complete(&self, case: &mut ClusterState) {
        let Some(workload) = &self.workload else { return };
        case.server_version = Some(workload.version.clone());
        let secrets = join_all(case.wanted_secrets().into_iter().filter_map(|(side, key)| {
            let probe = self.of(side)?;
            Some(async move { (key.clone(), probe.secret(&key).await) })
        }));
        let kind = Kind::InstanceCatalog;
        let all_catalogs = Collection::new(kind.group(), kind.version(), "", kind.plural());
        let catalogs = join_all(case.index().catalogs.keys().map(async |name| {
            match workload.metadata(&all_catalogs, name).await {
                Reading::Found(metadata) => Some((name.clone(), metadata)),
                _ => None,
            }
        }));
        let config_maps = Collection::new("", "v1", "kube-system", "configmaps");
        let status = workload.metadata(&config_maps, "cluster-autoscaler-status");
        let (secrets, catalogs, status) = tokio::join!(secrets, catalogs, status);
        case.secrets = secrets.into_iter().collect();
        case.catalog_metadata = catalogs.into_iter().flatten().collect();
        case.autoscaler_status = Some(status);
    }

    async fn leases(
        &self,
        election_lease: Option<&NamespacedName>,
        cluster_lease: Option<&NamespacedName>,
    ) -> Option<Leases> {
        let management = self.management.as_ref()?;
        let read_election = async {
            match (&self.workload, election_lease) {
                (Some(workload), Some(key)) => workload.lease_state(key).await,
                _ => Reading::Absent,
            }
        };
        let read_cluster = OptionFuture::from(cluster_lease.map(|key| management.lease_state(key)));
        let (of_election, cluster_state) = tokio::join!(read_election, read_cluster);
        Some(Leases { of_cluster: cluster_lease.cloned().zip(cluster_state), of_election })
    }
}

impl Inspector {
    /// Puts a timeout on loading credentials, since a credential plugin can hang.
    async fn load_credentials<T>(
        &self,
        load: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let Ok(outcome) = timeout(self.request_timeout, load).await else {
            let seconds = self.request_timeout.as_secs();
            anyhow::bail!("no credentials came within {seconds}s; see --request-timeout");
        };
        outcome
    }

    async fn connect(&self) -> (Contacts, Probes) {
        let connect_workload = async {
            let access = self.load_credentials(self.endpoints.workload()).await;
            ServerProbe::connect(access, self.request_timeout).await
        };
        let connect_management = async {
            let access = self.load_credentials(self.endpoints.separate_management()).await;
            Some(ServerProbe::connect(access.transpose()?, self.request_timeout).await)
        };
        let ((workload_contact, workload), separate_management) =
            tokio::join!(connect_workload, connect_management);
        let (management_contact, management) = match separate_management {
            Some((contact, probe)) => (Some(contact), probe),
            None => (None, workload.clone()),
        };
        let contacts = Contacts { workload: workload_contact, management: management_contact };
        (contacts, Probes { workload, management })
    }

    /// Returns `None` if either server cannot be used.
    async fn read_case(&self, probes: &Probes) -> Option<Result<ClusterState, String>> {
        let connection = Connection {
            workload: probes.workload.as_ref()?.access(),
            management: probes.management.as_ref()?.access(),
            cluster: self.endpoints.cluster.clone(),
            rate_limit: RateLimit::default(),
        };
        let survey_timeout = self.request_timeout.saturating_mul(REQUESTS_PER_SURVEY);
        let survey = super::survey(connection, Settings::new(self.policy.clone()));
        let survey = match timeout(survey_timeout, survey).await {
            Ok(Ok(survey)) => survey,
            Ok(Err(error)) => return Some(Err(format!("{error:#}"))),
            Err(_) => {
                let seconds = survey_timeout.as_secs();
                let problem = format!("reading it took over {seconds}s; raise --request-timeout");
                return Some(Err(problem));
            }
        };
        let mut case = ClusterState::new(survey, self.policy.clone(), jiff::Timestamp::now());
        probes.complete(&mut case).await;
        Some(Ok(case))
    }

    fn user(&self, side: Side) -> Option<&str> {
        if side == Side::Workload {
            self.workload_user.as_deref()
        } else {
            self.management_user.as_deref()
        }
    }

    /// Unless a flag says otherwise, a controller in a pod keeps its leader election Lease in the
    /// namespace of its ServiceAccount.
    fn election_lease(&self, workload: &ServerProbe) -> Option<NamespacedName> {
        let election = self.election.as_ref()?;
        if election.namespace.is_none()
            && let Some(user) = self.user(Side::Workload).or(workload.user.as_deref())
            && let Some(account) = user.strip_prefix("system:serviceaccount:")
            && let Some(namespace) = account.split(':').next()
        {
            return Some(NamespacedName::new(namespace, &election.name));
        }
        Some(NamespacedName::new(&election.namespace_on(&workload.access()), &election.name))
    }

    async fn audit(&self, probes: &Probes, side: Side, usage: &Usage<'_>) -> Option<AccessReview> {
        let probe = probes.of(side)?;
        let needed: Vec<Permission> = usage
            .needed()
            .into_iter()
            .filter(|permission| permission.target.side == side)
            .collect();
        Some(AccessReview {
            side,
            user: self.user(side).or(probe.user.as_deref()).unwrap_or("this user").into(),
            asked: needed.len(),
            denied: probe.denied(needed, self.user(side)).await,
            is_partial: side == Side::Management && usage.cluster_lease.is_none(),
        })
    }

    pub async fn inspect(self) -> Inspection {
        let (contacts, probes) = self.connect().await;
        let outcome = self.read_case(&probes).await;
        let case = outcome.as_ref().and_then(|outcome| outcome.as_ref().ok());
        let cluster = case
            .and_then(ClusterState::cluster)
            .map(|cluster| cluster.document.metadata.namespaced_name());
        let cluster_lease =
            cluster.as_ref().or(self.endpoints.cluster.as_ref()).map(lease::key_for);
        let election = probes.workload.as_ref().and_then(|workload| self.election_lease(workload));
        let definitions = probes.crds(case).await;
        let usage = Usage {
            policy: &self.policy,
            case,
            definitions: &definitions,
            election: election.as_ref(),
            cluster_lease: cluster_lease.as_ref(),
        };
        let audits =
            [Side::Workload, Side::Management].map(|side| self.audit(&probes, side, &usage));
        let leases = probes.leases(election.as_ref(), cluster_lease.as_ref());
        let (audits, leases) = tokio::join!(join_all(audits), leases);
        Inspection {
            contacts,
            audits: audits.into_iter().flatten().collect(),
            definitions,
            case: outcome,
            leases,
        }
    }
}
