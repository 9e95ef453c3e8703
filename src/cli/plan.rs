//! `karpenter-capi plan`.

use std::{path::PathBuf, process::ExitCode, time::Instant};

use clap::{Args, ValueEnum};
use karpenter_capi_core::{
    catalog::azure,
    model::{Text, names::NamespacedName},
    state::{
        manifest::{Manifests, Setting},
        snapshot::{Policy, Purpose},
    },
};
use karpenter_capi_planner::{disrupt::preview::preview, plan};

use super::{
    connection::ConnectionFlags, files, policy::PolicyFlags, print, print_data, print_json, tell,
};
use crate::report::{self, Report};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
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
    /// YAML or JSON to read: a file, a folder, or - for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1.., required_unless_present = "live")]
    files: Vec<PathBuf>,
    /// Plan for the live cluster, as it would be with the files applied. Nothing is written.
    #[arg(long, conflicts_with = "region")]
    live: bool,
    /// The Azure region to price pools in when the files hold no Cluster [default: the Nodes', else eastus].
    #[arg(long, value_parser = known_region)]
    region: Option<Text>,
    /// The form of the output.
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Exit with 1 if any pod cannot be placed.
    #[arg(long)]
    fail_on_unschedulable: bool,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn known_region(text: &str) -> Result<Text, String> {
    let region = azure::region_name(text);
    let known = azure::regions().any(|known| known == region);
    known.then_some(region).ok_or_else(|| {
        format!("the built-in catalog has {}", azure::regions().collect::<Vec<_>>().join(", "))
    })
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let policy = Policy { leaves_slack: arguments.live, ..arguments.policy.policy()? };
    let mut setting =
        Setting { cluster: arguments.connection.cluster.clone(), region: arguments.region.clone() };
    let (started, index, warnings) = if arguments.live {
        let survey = arguments.connection.survey(policy.clone())?;
        survey.workload?;
        let unreadable: Vec<_> = survey.unreadable.iter().map(ToString::to_string).collect();
        if arguments.files.is_empty() {
            (Instant::now(), survey.index, unreadable)
        } else {
            setting.cluster =
                Some(NamespacedName::new(&survey.index.inventory.namespace, &survey.cluster?));
            let (manifests, started) = (
                files::read_into(Manifests::over(survey.index), &arguments.files)?,
                Instant::now(),
            );
            let loaded = manifests.load(&setting)?;
            (started, loaded.index, [unreadable, loaded.warnings].concat())
        }
    } else {
        let (manifests, started) = (files::read(&arguments.files)?, Instant::now());
        let loaded = manifests.load(&setting)?;
        (started, loaded.index, loaded.warnings)
    };
    let now = jiff::Timestamp::now();
    let snapshot = index.snapshot(&policy, Purpose::Provisioning, now);
    let plan = plan::plan(&snapshot);
    let mut report = Report::new(&snapshot, &plan, warnings);
    report.planning_seconds = started.elapsed().as_secs_f64();

    report.changes = preview(index, &Policy { leaves_slack: true, ..policy }, now).map(Into::into);
    report.warnings.iter().for_each(|warning| tell("warning", warning));
    match arguments.output {
        Format::Table => print(|out| out.write_all(report::table::render(&report).as_bytes()))?,
        Format::Html => print_data(|out| out.write_all(report::html::render(&report).as_bytes()))?,
        Format::Json => print_json(&report)?,
    }
    Ok(ExitCode::from(u8::from(
        arguments.fail_on_unschedulable && !report.unschedulable.is_empty(),
    )))
}
