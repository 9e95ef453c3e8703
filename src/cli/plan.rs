//! `karpenter-capi plan`.

use std::{path::PathBuf, process::ExitCode, time::Instant};

use clap::{Args, ValueEnum};
use karpenter_capi_core::{
    catalog::azure,
    model::{Text, names::NamespacedName},
    state::{
        index::Index,
        manifest::{Manifests, Setting},
        snapshot::{Policy, Purpose},
    },
};
use karpenter_capi_planner::{disrupt::preview::preview, plan};

use super::{
    connection::ConnectionFlags,
    exit_code, files,
    output::{print, print_data, print_json, print_warnings},
    policy::PolicyFlags,
};
use crate::report::{self, Report};

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Html,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi plan -f examples/nodepool.yaml examples/workload.yaml --region westeurope
  karpenter-capi plan --live -f new-pool.yaml
  karpenter-capi plan -f manifests/ -o html > plan.html")]
pub struct Arguments {
    /// The manifests to plan for. Each is a YAML or JSON file, a folder, or - for standard input.
    #[arg(
        short = 'f',
        long = "filename",
        value_name = "FILE",
        num_args = 1..,
        required_unless_present = "live"
    )]
    files: Vec<PathBuf>,
    /// Plan for the live cluster, as it would be with the files applied. Nothing is written.
    #[arg(long, conflicts_with = "region")]
    live: bool,
    /// The Azure region whose prices are used, if the files hold no Cluster [default: the region of
    /// the Nodes, or else eastus].
    #[arg(long, value_parser = parse_known_region)]
    region: Option<Text>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Exit with code 1 if any pod cannot be scheduled.
    #[arg(long)]
    fail_on_unschedulable: bool,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn parse_known_region(text: &str) -> Result<Text, String> {
    let region = azure::region_name(text);
    if !azure::regions().any(|known| known == region) {
        let known: Vec<_> = azure::regions().collect();
        return Err(format!("the built-in catalog has only these regions: {}", known.join(", ")));
    }
    Ok(region)
}

/// The cluster to plan for.
struct PlanInput {
    index: Index,
    warnings: Vec<String>,
    /// When the reading of files and servers ended. The reported planning time starts here.
    started: Instant,
}

impl PlanInput {
    fn load(manifests: Manifests, setting: &Setting) -> anyhow::Result<Self> {
        let started = Instant::now();
        let loaded = manifests.load(setting)?;
        Ok(Self { index: loaded.index, warnings: loaded.warnings, started })
    }

    fn read(arguments: &Arguments, policy: &Policy) -> anyhow::Result<Self> {
        let mut setting = Setting {
            cluster: arguments.connection.cluster.clone(),
            region: arguments.region.clone(),
        };
        if !arguments.live {
            return Self::load(files::read(&arguments.files)?, &setting);
        }
        let survey = arguments.connection.survey(policy.clone())?;
        survey.workload?;
        let unreadable: Vec<_> = survey.unreadable.iter().map(ToString::to_string).collect();
        if arguments.files.is_empty() {
            return Ok(Self { index: survey.index, warnings: unreadable, started: Instant::now() });
        }
        setting.cluster =
            Some(NamespacedName::new(&survey.index.inventory.namespace, &survey.cluster?));
        let manifests = files::read_into(Manifests::over(survey.index), &arguments.files)?;
        let input = Self::load(manifests, &setting)?;
        Ok(Self { warnings: [unreadable, input.warnings].concat(), ..input })
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let policy = Policy { leaves_slack: arguments.live, ..arguments.policy.policy()? };
    let PlanInput { index, warnings, started } = PlanInput::read(arguments, &policy)?;
    let now = jiff::Timestamp::now();
    let snapshot = index.snapshot(&policy, Purpose::Provisioning, now);
    let plan = plan::plan(&snapshot);
    let currency = index.currency().to_owned();
    let mut report = Report::new(&snapshot, &plan, &currency, warnings);
    report.planning_seconds = started.elapsed().as_secs_f64();

    report.changes = preview(index, &Policy { leaves_slack: true, ..policy }, now).map(Into::into);
    print_warnings(&report.warnings);
    match arguments.output {
        Format::Table => print(|out| out.write_all(report::table::render(&report).as_bytes()))?,
        Format::Html => print_data(|out| out.write_all(report::html::render(&report).as_bytes()))?,
        Format::Json => print_json(&report)?,
    }
    Ok(exit_code(arguments.fail_on_unschedulable && !report.unschedulable.is_empty()))
}
