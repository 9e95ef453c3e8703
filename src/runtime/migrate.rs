//! Making the API calls of the `migrate` command, with the operator's credentials.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use karpenter_capi_core::{
    api::kind::{CAPI_GROUP, GroupKind, Source},
    capi::{NotReady, cluster::Cluster, inventory::Document, machine::Machine},
    model::{Text, brief_list, counted, keys},
    state::{fact::typed, index::Index, manifest::InputError, snapshot::Policy},
};
use karpenter_capi_engine::{
    Engine, Settings, Survey,
    migration::{Migration, Situation, Wait, is_marked, record::Record},
    protocol::{Action, ApiError, Call},
};
use kube::core::params::ListParams;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    access::endpoints::Connection,
    api::{ApiClients, Collection, local_error},
    driver::Driver,
    execute::execute,
    lease,
    permit::WritePermit,
};
use crate::{
    doctor::autoscaler::evidence_of_running,
    migrate::deployment::{Deployment, Scaling},
};

/// How long the watches get to show what the last round wrote.
const ROUND: Duration = Duration::from_millis(300);
const IDLE_ROUND: Duration = Duration::from_secs(1);
/// Most waits end by then, and are not worth a line.
const QUIET_WAIT: Duration = Duration::from_secs(3);
const AUTOSCALER_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const ROUND_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct List {
    items: Vec<Document>,
}

async fn list(
    clients: &ApiClients,
    kind: GroupKind,
    selector: &str,
) -> Result<Vec<Document>, ApiError> {
    let collection = clients.collection(&Source::Management(kind), "").await?;
    let text =
        clients.management.read(collection.list(&ListParams::default().labels(selector))?).await?;
    Ok(serde_json::from_str::<List>(&text).map_err(local_error)?.items)
}

/// Reads a cluster once, with the Machines that are not ours.
pub async fn survey(connection: Connection, policy: Policy) -> Result<Survey> {
    let mut driver = Driver::new(connection, Settings::new(policy), Arc::default(), None);
    let mut survey = driver.drive(Engine::survey).await?;
    if let Ok(cluster) = &survey.cluster {
        let selector = format!("{}={cluster}", keys::CLUSTER_NAME);
        // Without them, the Nodes' annotations still say which group each belongs to.
        for machine in
            list(&driver.clients, GroupKind::machine(), &selector).await.unwrap_or_default()
        {
            survey.index.inventory.insert(machine.into());
        }
    }
    Ok(survey)
}

pub struct Options {
    pub deployments: Vec<Text>,
    pub policy: Policy,
    pub batch_size: usize,
    pub ignores_autoscaler: bool,
}

pub struct Migrate<Progress> {
    driver: Driver,
    permit: Arc<WritePermit>,
    options: Options,
    progress: Progress,
    /// The last line that was printed about each subject.
    said: BTreeMap<Text, String>,
}

/// An error that asking again cannot end is fatal. Any other is for the next round.
fn unless_fatal(what: impl std::fmt::Display, error: &ApiError) -> Result<String> {
    let problem = format!("cannot {what}: {}", error.message);
    if matches!(error.code, Some(400 | 401 | 403 | 404 | 422)) {
        bail!(problem)
    } else {
        Ok(problem)
    }
}

impl<Progress: FnMut(&str)> Migrate<Progress> {
    pub fn new(connection: Connection, options: Options, progress: Progress) -> Self {
        let permit = Arc::new(WritePermit::default());
        let driver =
            Driver::new(connection, Settings::new(options.policy.clone()), permit.clone(), None);
        Self { driver, permit, options, progress, said: BTreeMap::new() }
    }

    fn say(&mut self, subject: &str, line: String) {
        if self.said.get(subject) != Some(&line) {
            (self.progress)(&line);
            self.said.insert(subject.into(), line);
        }
    }

    async fn read_index<T>(
        &mut self,
        mut read: impl FnMut(&Index, &str) -> T,
    ) -> Result<Result<T, NotReady>> {
        self.driver
            .drive(|engine| Some(engine.index_to_act_on()?.map(|(index, name)| read(index, name))))
            .await
    }

    async fn read_deployment(&self, name: &str) -> Result<Deployment, ApiError> {
        let clients = &self.driver.clients;
        let collection =
            clients.collection(&Source::Management(GroupKind::machine_deployment()), "").await?;
        let text = clients.management.read(collection.get(name)?).await?;
        let object: Value = serde_json::from_str(&text).map_err(local_error)?;
        let cluster = clients.cluster()?.name();
        let selector = format!("{}={cluster},{}={name}", keys::CLUSTER_NAME, keys::DEPLOYMENT_NAME);
        let machines = list(clients, GroupKind::machine(), &selector).await?.into_iter();
        // Our own Machines, and any other that no MachineSet controls, are not the deployment's.
        let is_its =
            |it: &Document| it.metadata.controller().is_some_and(|it| it.kind == "MachineSet");
        Ok(Deployment {
            document: typed(&object).map_err(local_error)?,
            managed_fields: object["metadata"]["managedFields"].clone(),
            machines: machines.filter(is_its).map(Machine::from).collect(),
        })
    }

    /// Returns `None` if a server did not answer.
    async fn read_deployments(&mut self) -> Result<Option<Vec<Deployment>>> {
        let mut deployments = Vec::new();
        for name in self.options.deployments.clone() {
            match self.read_deployment(&name).await {
                Ok(deployment) => deployments.push(deployment),
                Err(error) => {
                    self.say("", unless_fatal(format!("read MachineDeployment {name}"), &error)?);
                    return Ok(None);
                }
            }
        }
        Ok(Some(deployments))
    }

    /// Returns the Cluster, if it has all of the MachineDeployments.
    async fn check_names(&mut self) -> Result<Document> {
        let find = |index: &Index, name: &str| {
            let cluster = Cluster::find(&index.inventory, name)?;
            let members = cluster.members(&GroupKind::machine_deployment());
            let names: Vec<_> = members.map(|it| it.metadata.name.clone()).collect();
            Ok::<_, NotReady>((cluster.document.clone(), names))
        };
        let (cluster, known) = self.read_index(find).await?.flatten()?;
        let Some(unknown) = self.options.deployments.iter().find(|name| !known.contains(name))
        else {
            return Ok(cluster);
        };
        let pools = list(&self.driver.clients, GroupKind::new(CAPI_GROUP, "MachinePool"), "").await;
        if pools.iter().flatten().any(|pool| pool.metadata.name == *unknown) {
            bail!(
                "{unknown} is a MachinePool, whose instance cannot be removed together with its count: \
                 the scale set would refill, or another instance would go. Cordon and drain its nodes \
                 with kubectl, and then scale it to zero"
            );
        }
        let problem = format!(
            "Cluster {} has no MachineDeployment {unknown}; it has {}",
            cluster.metadata.name,
            brief_list(known)
        );
        Err(InputError(problem).into())
    }

    /// Returns `None` if there is no such object.
    async fn get(
        &self,
        source: &Source,
        collection: Collection,
        name: &str,
    ) -> Result<Option<Value>, ApiError> {
        match self.driver.clients.of(source).read(collection.get(name)?).await {
            Ok(text) => serde_json::from_str(&text).map_err(local_error),
            Err(ApiError { code: Some(404), .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Cordoning the nodes with no controller to launch others would leave new pods pending.
    async fn check_controller(&mut self, cluster: &Document) -> Result<()> {
        let (usable, unusable) = self.read_index(|index, _| index.pool_views()).await??;
        let is_static =
            |index: &Index, _: &str| index.our_pools().any(|(_, it)| it.spec.replicas.is_some());
        if usable.is_empty() && !self.read_index(is_static).await?? {
            let reasons = unusable.iter().map(|(name, why)| format!("; NodePool {name}: {why}"));
            bail!(
                "no NodePool can launch a node; `migrate -o yaml` proposes some{}",
                reasons.collect::<String>()
            );
        }
        let key = lease::key_for(&cluster.metadata.namespaced_name());
        let found =
            self.get(&Source::clusters(), Collection::leases(key.namespace()), key.name()).await;
        let found =
            found.map_err(|error| anyhow!("cannot read the Lease {key}: {}", error.message))?;
        let spec =
            found.and_then(|it| serde_json::from_value::<Lease>(it).ok()?.spec).unwrap_or_default();
        let age =
            spec.renew_time.as_ref().map(|at| Timestamp::now().duration_since(at.0).unsigned_abs());
        // This allows for clocks that differ.
        if lease::holder_of(&spec).is_none()
            || age.is_none_or(|age| age > 4 * lease::LEASE_DURATION)
        {
            bail!(
                "no controller renews the Lease {key}, so nothing would launch the room; start it"
            );
        }
        Ok(())
    }

    async fn check_no_autoscaler(&mut self) -> Result<()> {
        let config_maps = Collection::new("", "v1", "kube-system", "configmaps");
        let status = match self.get(&Source::Crds, config_maps, "cluster-autoscaler-status").await {
            Ok(status) => status,
            Err(error) => {
                return unless_fatal("see whether cluster-autoscaler runs", &error).map(drop);
            }
        };
        let metadata = status.as_ref().map(|it| &it["metadata"]);
        let evidence = self
            .read_index(|index, _| evidence_of_running(index, metadata, Timestamp::now()))
            .await?;
        if let Ok(Some(evidence)) = evidence {
            bail!(
                "cluster-autoscaler runs ({evidence}), and would scale the nodes back up; stop it, or \
                 pass --ignore-autoscaler if it serves another cluster"
            );
        }
        Ok(())
    }

    /// Returns whether all of the calls have landed.
    async fn execute(&mut self, calls: &[Call]) -> Result<bool> {
        let mut have_landed = true;
        for call in calls {
            self.permit.set_all(Some(Instant::now() + ROUND_TIMEOUT));
            let Err(error) = execute(&self.driver.clients, &self.permit, call).await else {
                continue;
            };
            have_landed = false;
            if !call.is_routine(&error) {
                self.say("", unless_fatal(call, &error)?);
            } else if error.code == Some(429) {
                self.say("", format!("cannot {call} yet: {}", error.message));
            }
        }
        Ok(have_landed)
    }

    async fn scale(&mut self, deployment: &Deployment, patch: Value) -> Result<bool> {
        let (name, from, to) =
            (deployment.name(), deployment.replicas(), patch["spec"]["replicas"].clone());
        let source = Source::Management(GroupKind::machine_deployment());
        let has_landed = self.execute(&[Call::new(source, name, Action::Patch(patch))]).await?;
        if has_landed {
            self.say(name, format!("scaled MachineDeployment {name} from {from} to {to}"));
        }
        Ok(has_landed)
    }

    /// Returns whether the MachineDeployment has no Machine left. `lowest` is its lowest count so far.
    async fn shrink(
        &mut self,
        deployment: &Deployment,
        cluster: &Document,
        lowest: &mut usize,
    ) -> Result<bool> {
        let name = deployment.name();
        deployment.check().map_err(|problem| anyhow!(problem))?;
        if deployment.replicas() > *lowest {
            bail!(
                "{} has raised spec.replicas of MachineDeployment {name} from {lowest} to {}; keep it \
                 from doing that",
                brief_list(deployment.managers()),
                deployment.replicas()
            );
        }
        *lowest = deployment.replicas();
        match deployment.next_scaling(cluster) {
            Scaling::Done => return Ok(true),
            Scaling::Nothing => {}
            Scaling::Lower(patch) => *lowest -= usize::from(self.scale(deployment, patch).await?),
            Scaling::Commit(advice) => self.say(name, format!("for you to do: {advice}")),
        }
        Ok(false)
    }

    /// Empties the MachineDeployments, and returns once their last Machine is gone.
    pub async fn retire(&mut self) -> Result<()> {
        let mut cluster = self.check_names().await?;
        self.check_controller(&cluster).await?;
        let mut migration = Migration::new(self.options.batch_size);
        let mut lowest = vec![usize::MAX; self.options.deployments.len()];
        let mut next_autoscaler_check = Instant::now();
        let mut last_step = Instant::now();
        loop {
            self.driver
                .drive_for(if last_step.elapsed() < QUIET_WAIT { ROUND } else { IDLE_ROUND })
                .await?;
            if !self.options.ignores_autoscaler && next_autoscaler_check <= Instant::now() {
                self.check_no_autoscaler().await?;
                next_autoscaler_check = Instant::now() + AUTOSCALER_CHECK_INTERVAL;
            }
            let find = |index: &Index, name: &str| {
                Ok(Cluster::find(&index.inventory, name)?.document.clone())
            };
            match self.read_index(find).await?.flatten() {
                Ok(current) => cluster = current,
                Err(why) if why.reason == NotReady::CLUSTER_PAUSED => return Err(why.into()),
                Err(why) => {
                    self.say("", format!("waiting: {why}"));
                    continue;
                }
            }
            let Some(deployments) = self.read_deployments().await? else { continue };
            let mut is_done = true;
            for (deployment, lowest) in deployments.iter().zip(&mut lowest) {
                is_done &= self.shrink(deployment, &cluster, lowest).await?;
            }
            if is_done {
                return Ok(());
            }

            let machines = deployments.iter().flat_map(Deployment::live_machines);
            let to_empty: Vec<_> = machines.filter(|machine| !is_marked(machine)).collect();
            if to_empty.is_empty() {
                self.say("", "every node is empty; waiting for the Machines to go".into());
                continue;
            }
            let policy = self.options.policy.clone();
            let decide = |index: &Index, cluster: &str| {
                migration.next(
                    &Situation { index, cluster, policy: &policy, now: Timestamp::now() },
                    &to_empty,
                )
            };
            let left = counted(to_empty.len(), "node");
            match self.read_index(decide).await? {
                Ok(Ok(step)) => {
                    if self.execute(&step.calls).await? {
                        self.say("", format!("[{left} left] {}", step.message));
                    }
                    last_step = Instant::now();
                }
                Ok(Err(wait @ Wait::SuccessorFailed(_))) => return Err(wait.into()),
                Ok(Err(Wait::Watch)) | Err(_) => {}
                Ok(Err(wait)) if last_step.elapsed() > QUIET_WAIT => {
                    self.say("", format!("[{left} left] waiting: {wait}"));
                }
                Ok(Err(_)) => {}
            }
        }
    }

    /// The calls that unmark the Machines and, once that is done, open their nodes again.
    async fn calls_to_reopen(&mut self, deployment: &Deployment) -> Result<Vec<Call>> {
        let marked = deployment.live_machines().filter(|machine| is_marked(machine));
        let unmark = |it: &Machine| {
            Call::annotate(Source::machines(), &it.metadata, json!({keys::DELETE_MACHINE: null}))
        };
        let calls: Vec<_> = marked.map(unmark).collect();
        if !calls.is_empty() {
            return Ok(calls);
        }
        let reopen = |engine: &mut Engine| {
            let (index, _) = engine.outlook()?;
            let nodes =
                deployment.live_machines().filter_map(|it| index.nodes.get(it.node.as_ref()?));
            Some(nodes.filter_map(|node| Some(Record::of(node)?.undoing(node))).collect())
        };
        self.driver.drive(reopen).await
    }

    /// Opens the nodes that are left, and scales the MachineDeployments back up.
    pub async fn undo(&mut self) -> Result<()> {
        let cluster = self.check_names().await?;
        for name in self.options.deployments.clone() {
            loop {
                self.driver.drive_for(ROUND).await?;
                let deployment =
                    self.read_deployment(&name).await.map_err(|error| anyhow!(error.message));
                let deployment =
                    deployment.with_context(|| format!("cannot read MachineDeployment {name}"))?;
                // Without its mark, the Machine that is due to go might be one that still has pods.
                if deployment.live_machines().count() > deployment.replicas() {
                    self.say(&name, format!("waiting for Cluster API to scale {name} down"));
                    continue;
                }
                let calls = self.calls_to_reopen(&deployment).await?;
                if !calls.is_empty() {
                    self.execute(&calls).await?;
                    continue;
                }
                if let Some(holder) = deployment.holder(&cluster) {
                    let field = deployment.field(&holder);
                    self.say(
                        &name,
                        format!("for you to do: revert any commit that has lowered {field}, which is {} now", deployment.replicas()),
                    );
                } else if let Some(before) = deployment.replicas_before() {
                    let patch = deployment.scaling_to(before.max(deployment.replicas()), None);
                    self.scale(&deployment, patch).await?;
                    continue;
                }
                break;
            }
        }
        Ok(())
    }
}
