//! `karpenter-capi migrate`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail};
use clap::{ArgGroup, Args, ValueEnum};
use karpenter_capi_core::{
    capi::{NotReady, cluster::Cluster},
    model::{
        Text,
        duration::parse_go,
        names::{NamespacedName, is_dns_subdomain},
    },
    state::{
        manifest::{InputError, Loaded, Manifests, Selection, Setting},
        snapshot::Policy,
    },
};

use super::{
    connection::ConnectionFlags,
    files,
    output::{print, print_data, print_json, print_message, print_warnings},
    plan::parse_known_region,
    policy::PolicyFlags,
};
use crate::{
    migrate::{Estimate, proposal::Proposal},
    report::{self, printable},
    runtime::{
        self, RateLimit,
        migrate::{Migrate, Options},
    },
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Html,
    Json,
    /// Only the proposed NodeClasses and NodePools.
    Yaml,
}

#[derive(Args)]
#[command(group(ArgGroup::new("action").conflicts_with_all(["files", "live", "region", "output"])))]
#[command(
    after_help = "Without --retire or --undo, it writes nothing, and needs nothing to be installed.

Examples:
  karpenter-capi migrate
  karpenter-capi migrate -f dump.yaml templates.yaml -o html > savings.html
  karpenter-capi migrate -o yaml > pools.yaml
  karpenter-capi migrate --retire my-cluster-md-0"
)]
pub struct Arguments {
    /// Read these manifests in place of a live cluster. Each is a YAML or JSON file, a folder, or -
    /// for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// Read the live cluster, as it would be with the files applied. Use it to try your own pools.
    #[arg(long, conflicts_with = "region")]
    live: bool,
    /// The Azure region whose prices are used, if the files hold no Cluster [default: the region of
    /// the Nodes, or else eastus].
    #[arg(long, value_parser = parse_known_region, requires = "files")]
    region: Option<Text>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Move the pods of these MachineDeployments to the NodePools, and scale them to zero. You can
    /// stop it at any time, and run it again to go on.
    #[arg(long, group = "action", value_name = "MACHINEDEPLOYMENT", num_args = 1.., value_parser = parse_deployment)]
    retire: Vec<Text>,
    /// Uncordon the nodes of these MachineDeployments, and scale them back to what they had.
    #[arg(long, group = "action", value_name = "MACHINEDEPLOYMENT", num_args = 1.., value_parser = parse_deployment)]
    undo: Vec<Text>,
    /// For how many nodes room is launched together. They are drained one after another.
    #[arg(long, value_name = "COUNT", default_value = "5", value_parser = clap::value_parser!(u16).range(1..))]
    batch_size: u16,
    /// Stop with exit code 1 if it has not finished after this long [default: no limit].
    #[arg(long, requires = "action", value_name = "DURATION", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// Go on although cluster-autoscaler runs, because it serves another cluster.
    #[arg(long, requires = "action")]
    ignore_autoscaler: bool,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

/// Takes a name alone, or after its kind, as kubectl prints it.
pub fn parse_deployment(text: &str) -> Result<Text, &'static str> {
    let (kind, name) = text.split_once('/').unwrap_or(("md", text));
    let kind = kind.split('.').next().unwrap_or_default().to_ascii_lowercase();
    let kinds = ["md", "machinedeployment", "mp", "machinepool"];
    if !kinds.contains(&kind.trim_end_matches('s')) || !is_dns_subdomain(name) {
        return Err("write a MachineDeployment's name, and choose its namespace with --cluster");
    }
    Ok(name.into())
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    parse_go(text).ok_or("write a duration such as 30m or 2h")
}

fn read(arguments: &Arguments, policy: &Policy) -> Result<Loaded> {
    let mut setting =
        Setting { cluster: arguments.connection.cluster.clone(), region: arguments.region.clone() };
    if !arguments.live && !arguments.files.is_empty() {
        return Ok(files::read(&arguments.files)?.load(&setting)?);
    }
    let read = async {
        let connection = arguments.connection.endpoints().connect(RateLimit::default()).await?;
        runtime::migrate::survey(connection, policy.clone()).await
    };
    let survey = runtime::block_on(read).context("cannot read the live cluster")?;
    // Our CRDs need not be installed. Anything else that is unreadable may hide pods or nodes.
    let unreadable = survey.unreadable.iter().filter(|it| it.reason != NotReady::CRD_NOT_FOUND);
    let mut warnings: Vec<_> = unreadable.map(ToString::to_string).collect();
    if survey.index.nodes.is_empty() || survey.index.pods.count() == 0 && !warnings.is_empty() {
        bail!("cannot read the nodes and pods of the live cluster: {}", warnings.join("; "));
    }
    match &survey.cluster {
        Ok(name) => {
            setting.cluster = Some(NamespacedName::new(&survey.index.inventory.namespace, name));
        }
        Err(why) => warnings.push(format!("the templates are not known, as {why}")),
    }
    let loaded =
        files::read_into(Manifests::over(survey.index), &arguments.files)?.load(&setting)?;
    Ok(Loaded { warnings: [warnings, loaded.warnings].concat(), ..loaded })
}

/// Adds the proposed pools to a cluster that has none, and returns them.
fn with_pools(loaded: Loaded, region: Option<Text>) -> Result<(Loaded, Option<String>)> {
    let Loaded { index, cluster, mut warnings } = loaded;
    if !index.pools.is_empty() {
        return Ok((Loaded { index, cluster, warnings }, None));
    }
    let found = cluster.as_ref().and_then(|name| Cluster::find(&index.inventory, name).ok());
    let proposals: Vec<_> = Proposal::all(&index, found).iter().map(Proposal::to_yaml).collect();
    let yaml = proposals.join("---\n");
    let setting =
        Setting { cluster: found.map(|it| it.document.metadata.namespaced_name()), region };
    let mut manifests = Manifests::over(index);
    manifests.read("the proposed pools", yaml.as_bytes(), Selection::Named)?;
    let loaded = manifests.load(&setting)?;
    let new: Vec<_> = loaded.warnings.iter().filter(|it| !warnings.contains(it)).cloned().collect();
    warnings.extend(new);
    Ok((Loaded { warnings, ..loaded }, Some(yaml)))
}

fn estimate(arguments: &Arguments, policy: &Policy) -> Result<()> {
    let (loaded, proposed_pools) = with_pools(read(arguments, policy)?, arguments.region.clone())?;
    if arguments.output == Format::Yaml {
        print_warnings(&loaded.warnings);
        let problem =
            "the input has NodePools already, so none are proposed; `init --from` writes one more";
        let pools = proposed_pools.ok_or(InputError(problem.into()))?;
        return print_data(|out| out.write_all(pools.as_bytes()));
    }
    let has_pods = loaded.index.pods.count() > 0;
    let mut estimate = Estimate::of(loaded.index, loaded.cluster, policy, jiff::Timestamp::now());
    if estimate.workers.is_empty() {
        bail!(InputError("there is no worker to migrate: no Node outside the control plane and the NodePools, and no MachineDeployment with replicas".into()));
    }
    if !has_pods && !arguments.files.is_empty() && !arguments.live {
        bail!(InputError(
            "the files hold no pods or workloads; add the output of `kubectl get pods -A -o yaml`"
                .into()
        ));
    }
    estimate.proposed_pools = proposed_pools;
    estimate.warnings.splice(..0, loaded.warnings);
    print_warnings(&estimate.warnings);
    match arguments.output {
        Format::Html => {
            print_data(|out| out.write_all(report::migration::html(&estimate).as_bytes()))
        }
        Format::Json => print_json(&estimate),
        Format::Table | Format::Yaml => {
            print(|out| out.write_all(report::migration::table(&estimate).as_bytes()))
        }
    }
}

fn print_progress(line: &str) {
    let time = jiff::Timestamp::now().strftime("%H:%M:%S");
    // A failure to print must not stop a migration halfway.
    _ = print(|out| writeln!(out, "{time} {}", printable(line)));
}

async fn act(arguments: &Arguments, policy: Policy) -> Result<()> {
    let stop = runtime::stop_signal()?;
    let connection = arguments.connection.endpoints().connect(RateLimit::default()).await?;
    let mut deployments = [&arguments.retire[..], &arguments.undo].concat();
    deployments.sort();
    deployments.dedup();
    let options = Options {
        deployments,
        policy: Policy { leaves_slack: true, ..policy },
        batch_size: arguments.batch_size.into(),
        ignores_autoscaler: arguments.ignore_autoscaler,
    };
    let mut migrate = Migrate::new(connection, options, print_progress);
    let work = async {
        if arguments.undo.is_empty() { migrate.retire().await } else { migrate.undo().await }
    };
    let why = tokio::select! {
        outcome = work => return outcome,
        () = stop => "it was stopped",
        () = tokio::time::sleep(arguments.timeout.unwrap_or(Duration::MAX)) => "--timeout has passed",
    };
    print_message(
        "note",
        "the nodes that are left stay cordoned; run --retire to go on, or --undo. The controller \
         ends any start-before-evict that is under way",
    );
    bail!("it has not finished, as {why}")
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let policy = arguments.policy.policy()?;
    if arguments.retire.is_empty() && arguments.undo.is_empty() {
        estimate(arguments, &policy)?;
        return Ok(ExitCode::SUCCESS);
    }
    runtime::block_on(act(arguments, policy))?;
    print_progress(if arguments.undo.is_empty() {
        "Done. Keep each MachineDeployment, as new nodes may be cloned from its templates."
    } else {
        "Done. The nodes take pods again, and consolidation moves pods back where they fit."
    });
    Ok(ExitCode::SUCCESS)
}
