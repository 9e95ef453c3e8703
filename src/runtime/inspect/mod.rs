//! Reading what `doctor` checks. Nothing is stored on a server: the only requests that are not reads are reviews.

mod probe;

use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use karpenter_capi_core::{
    api::kind::{GroupKind, Kind},
    model::names::NamespacedName,
    state::snapshot::Policy,
};
use karpenter_capi_engine::Settings;
use serde_json::Value;
use tokio::time::timeout;

use self::probe::Probe;
use super::{
    Election, Rate,
    access::endpoints::{Connection, Endpoints},
    api::{METADATA_ONLY, escaped},
    lease,
};
use crate::doctor::{
    Inspection, Reading, Side,
    case::Case,
    controller::Leases,
    crds::{self, Definition},
    permissions::{Audit, Permission, Usage},
    servers::{Contact, Contacts},
};

/// Listing a large cluster takes many requests.
const REQUESTS_PER_SURVEY: u32 = 12;

pub struct Inquiry {
    pub endpoints: Endpoints,
    pub policy: Policy,
    /// Whose permissions to ask about in each cluster, if not our own.
    pub workload_user: Option<String>,
    pub management_user: Option<String>,
    pub election: Option<Election>,
    /// For one request.
    pub patience: Duration,
}

/// The servers that can be used.
struct Probes {
    workload: Option<Probe>,
    management: Option<Probe>,
}

impl Probes {
    fn of(&self, side: Side) -> Option<&Probe> {
        if side == Side::Workload { self.workload.as_ref() } else { self.management.as_ref() }
    }

    async fn definitions(&self, case: Option<&Case>) -> Vec<Definition> {
        let mut managed: Vec<GroupKind> = crds::core_kinds().into();
        managed.extend(case.iter().flat_map(|case| case.provider_kinds()).map(|(_, kind)| kind));
        let own = self
            .workload
            .iter()
            .flat_map(|it| crds::own_kinds().into_iter().map(|kind| it.own_definition(kind)));
        let managed = self
            .management
            .iter()
            .flat_map(|it| managed.iter().map(|kind| it.managed_definition(kind)));
        let (mut all, managed) = tokio::join!(join_all(own), join_all(managed));
        all.extend(managed);
        all
    }

    /// Adds what the controller itself never reads.
    async fn complete(&self, case: &mut Case) {
        let Some(workload) = &self.workload else { return };
        case.server_version = Some(workload.version.clone());
        let secrets = join_all(case.wanted_secrets().into_iter().filter_map(|(side, key)| {
            let probe = self.of(side)?;
            Some(async move { (key.clone(), probe.secret(&key).await) })
        }));
        let metadata = async |path: &str| match workload.read(path, Some(METADATA_ONLY)).await {
            Reading::Found(mut object) => {
                Reading::Found(object.get_mut("metadata").map(Value::take).unwrap_or_default())
            }
            other => other,
        };
        let catalogs = join_all(case.index().catalogs.keys().map(async |name| {
            let kind = Kind::InstanceCatalog;
            match metadata(&format!(
                "/apis/{}/{}/{}",
                kind.api_version(),
                kind.plural(),
                escaped(name)
            ))
            .await
            {
                Reading::Found(metadata) => Some((name.clone(), metadata)),
                _ => None,
            }
        }));
        let status =
            metadata("/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status");
        let (secrets, catalogs, status) = tokio::join!(secrets, catalogs, status);
        case.secrets = secrets.into_iter().collect();
        case.catalog_metadata = catalogs.into_iter().flatten().collect();
        case.autoscaler_status = Some(status);
    }

    async fn leases(
        &self,
        election: Option<&NamespacedName>,
        of_cluster: Option<&NamespacedName>,
    ) -> Option<Leases> {
        let (workload, management) = (self.workload.as_ref(), self.management.as_ref()?);
        let (of_election, held) = tokio::join!(
            OptionFuture::from(workload.zip(election).map(|(probe, key)| probe.tenancy(key))),
            OptionFuture::from(of_cluster.map(|key| management.tenancy(key))),
        );
        Some(Leases {
            of_cluster: of_cluster.cloned().zip(held),
            of_election: of_election.unwrap_or(Reading::Absent),
        })
    }
}

impl Inquiry {
    async fn contact(&self) -> (Contacts, Probes) {
        let late = || {
            anyhow::anyhow!(
                "no credentials came within {}s; see --request-timeout",
                self.patience.as_secs()
            )
        };
        let workload = async {
            let access = timeout(self.patience, self.endpoints.workload())
                .await
                .unwrap_or_else(|_| Err(late()));
            Probe::greet(access, self.patience).await
        };
        let management = async {
            let access = timeout(self.patience, self.endpoints.management.access())
                .await
                .unwrap_or_else(|_| Err(late()));
            Some(Probe::greet(access.transpose()?, self.patience).await)
        };
        let ((contact, workload), apart) = tokio::join!(workload, management);
        let (other, management): (Option<Contact>, _) = apart.unzip();
        let management = management.unwrap_or_else(|| workload.clone());
        (Contacts { workload: contact, management: other }, Probes { workload, management })
    }

    async fn read_case(&self, probes: &Probes) -> Option<Result<Case, String>> {
        let (workload, management) =
            (probes.workload.as_ref()?.access(), probes.management.as_ref()?.access());
        let connection = Connection {
            workload,
            management,
            cluster: self.endpoints.cluster.clone(),
            rate: Rate::default(),
        };
        let patience = self.patience.saturating_mul(REQUESTS_PER_SURVEY);
        let survey =
            match timeout(patience, super::survey(connection, Settings::new(self.policy.clone())))
                .await
            {
                Ok(Ok(survey)) => survey,
                Ok(Err(error)) => return Some(Err(format!("{error:#}"))),
                Err(_) => {
                    return Some(Err(format!(
                        "reading it took over {}s; raise --request-timeout",
                        patience.as_secs()
                    )));
                }
            };
        let mut case = Case::new(survey, self.policy.clone(), jiff::Timestamp::now());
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

    /// A controller in a pod keeps that Lease in its ServiceAccount's namespace.
    fn election_lease(&self, workload: &Probe) -> Option<NamespacedName> {
        let election = self.election.as_ref()?;
        let account = self
            .user(Side::Workload)
            .or(workload.user.as_deref())
            .filter(|_| election.namespace.is_none());
        let home =
            account.and_then(|user| user.strip_prefix("system:serviceaccount:")?.split(':').next());
        let namespace = home.map_or_else(|| election.namespace_on(&workload.access()), Into::into);
        Some(NamespacedName::new(&namespace, &election.name))
    }

    async fn audit(&self, probes: &Probes, side: Side, usage: &Usage<'_>) -> Option<Audit> {
        let probe = probes.of(side)?;
        let needed: Vec<Permission> =
            usage.needed().into_iter().filter(|it| it.target.side == side).collect();
        Some(Audit {
            side,
            user: self.user(side).or(probe.user.as_deref()).unwrap_or("this user").into(),
            asked: needed.len(),
            denied: probe.denied(needed, self.user(side)).await,
            is_partial: side == Side::Management && usage.cluster_lease.is_none(),
        })
    }

    pub async fn inspect(self) -> Inspection {
        let (contacts, probes) = self.contact().await;
        let case = self.read_case(&probes).await;
        let read = case.iter().flatten().next();
        let cluster =
            read.and_then(Case::cluster).map(|cluster| cluster.document.metadata.namespaced_name());
        let cluster_lease =
            cluster.as_ref().or(self.endpoints.cluster.as_ref()).map(lease::key_for);
        let election = probes.workload.as_ref().and_then(|workload| self.election_lease(workload));
        let definitions = probes.definitions(read).await;
        let (election, cluster_lease) = (election.as_ref(), cluster_lease.as_ref());
        let usage = Usage {
            policy: &self.policy,
            case: read,
            definitions: &definitions,
            election,
            cluster_lease,
        };
        let audits = join_all(
            [Side::Workload, Side::Management].map(|side| self.audit(&probes, side, &usage)),
        );
        let (audits, leases) = tokio::join!(audits, probes.leases(election, cluster_lease));
        Inspection {
            contacts,
            audits: audits.into_iter().flatten().collect(),
            definitions,
            case,
            leases,
        }
    }
}
