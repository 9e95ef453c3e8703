//! `karpenter-capi simulate`.

use std::{collections::BTreeSet, ops::Range, path::PathBuf, process::ExitCode, time::Duration};

use clap::Args;
use karpenter_capi_core::{
    model::Text,
    state::manifest::{InputError, Selection, read_documents},
};
use karpenter_capi_engine::protocol::Event;
use karpenter_capi_simulator::{
    objects::name,
    replay::{Options, Timeline, check_object, replay},
};
use serde_json::Value;

use super::{
    demo::parse_duration_range,
    files,
    output::{print, print_data, print_json, print_message, print_warnings},
    plan::{Format, parse_known_region},
    policy::PolicyFlags,
    provisioning::ProvisioningFlags,
};
use crate::report::simulation::Simulation;

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi simulate --timeline week.json
  karpenter-capi simulate --timeline week.json -f pools.yaml --compare new-pools.yaml
  karpenter-capi simulate --timeline week.json -o html > week.html")]
pub struct Arguments {
    /// What happens to the workloads over time, as `record` prints it, or - for standard input.
    #[arg(long, value_name = "FILE")]
    timeline: PathBuf,
    /// Manifests to add to the timeline's setup. If they hold NodePools, the timeline's own NodePools
    /// are left out.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// Play the timeline a second time, with these manifests in place of those of -f.
    #[arg(long, value_name = "FILE", num_args = 1..)]
    compare: Vec<PathBuf>,
    /// A file with an InstanceCatalog. NodeClasses that name no catalog use it too.
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    /// The Azure region whose built-in prices are used, if there is no InstanceCatalog [default: the
    /// timeline's region, or else eastus].
    #[arg(long, value_parser = parse_known_region)]
    region: Option<Text>,
    /// The shortest and the longest time that a node takes to become ready, or one time for all.
    #[arg(long, value_name = "MIN..MAX", default_value = "2m..6m", value_parser = parse_duration_range)]
    boot_time: Range<Duration>,
    /// Chooses the boot times, and the scheduler's picks among equal nodes. The same seed gives the
    /// same result.
    #[arg(long, value_name = "N", default_value = "1")]
    seed: u64,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    /// Write the controller's events to standard error, each with its time.
    #[arg(long)]
    events: bool,
    #[command(flatten)]
    provisioning: ProvisioningFlags,
    #[command(flatten)]
    policy: PolicyFlags,
}

fn read_objects(
    paths: &[PathBuf],
    warnings: &mut BTreeSet<String>,
) -> Result<Vec<Value>, InputError> {
    let mut objects = Vec::new();
    for path in paths {
        let before = objects.len();
        files::visit(std::slice::from_ref(path), |file, bytes, selection| {
            read_documents(file, bytes, &mut |position, object| {
                if selection == Selection::Named || object.get("kind").is_some() {
                    check_object(&format!("{file}: {position}"), &object, warnings)?;
                    objects.push(object);
                }
                Ok(())
            })
        })?;
        // The run would otherwise look like one with the pools that were meant.
        if objects.len() == before {
            let file = files::name_of(path);
            return Err(InputError(format!(
                "{file}: it holds no Kubernetes object; check the file"
            )));
        }
    }
    Ok(objects)
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let path = &arguments.timeline;
    let mut timeline = Timeline::read(&files::name_of(path), &files::read_bytes(path)?)?;
    let catalogs = read_objects(arguments.catalog.as_slice(), &mut timeline.warnings)?;
    let catalog = catalogs.iter().find(|object| object["kind"] == "InstanceCatalog").map(name);
    if let (Some(path), None) = (&arguments.catalog, catalog) {
        let file = files::name_of(path);
        return Err(InputError(format!("{file}: --catalog needs an InstanceCatalog")).into());
    }
    let settings = arguments.provisioning.settings(arguments.policy.policy()?);
    let recorded_region = timeline.region.as_deref().and_then(|it| parse_known_region(it).ok());
    let region = arguments.region.clone().or(recorded_region);
    let mut options_with = |paths: &[PathBuf]| -> Result<Options, InputError> {
        let objects = [catalogs.clone(), read_objects(paths, &mut timeline.warnings)?].concat();
        Ok(Options {
            objects,
            catalog: catalog.map(Into::into),
            region: region.clone(),
            boot_time: arguments.boot_time.clone(),
            seed: arguments.seed,
            settings: settings.clone(),
        })
    };
    let first = options_with(&arguments.files)?;
    let second = options_with(&arguments.compare)?;
    let mut report_event = |at: Duration, event: &Event| {
        if arguments.events {
            let Event { reason, key, message, .. } = event;
            let object = key.to_string();
            let line = format!("{reason} {}: {message}", object.trim_start_matches('/'));
            print_message(&format!("{}s", at.as_secs()), &line);
        }
    };
    let mut simulation = Simulation::new(replay(&timeline, &first, &mut report_event)?);
    if !arguments.compare.is_empty() {
        simulation.compared = Some(replay(&timeline, &second, &mut report_event)?);
    }
    print_warnings(&simulation.warnings());
    match arguments.output {
        Format::Table => print(|out| out.write_all(simulation.table().as_bytes()))?,
        Format::Html => print_data(|out| out.write_all(simulation.html().as_bytes()))?,
        Format::Json => print_json(&simulation)?,
    }
    Ok(ExitCode::SUCCESS)
}
