//! `karpenter-capi cost`.

use std::{
    collections::BTreeMap, io, ops::ControlFlow, path::PathBuf, process::ExitCode, sync::Arc,
};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use jiff::Timestamp;
use karpenter_capi_core::{
    capi::terms::Trust,
    model::{keys, names::NamespacedName},
    state::manifest::InputError,
};
use karpenter_capi_engine::Settings;
use serde_json::json;

use super::{
    connection::ConnectionFlags,
    exit_code,
    fleet::FleetFlags,
    output::{print, print_data, print_json, print_message, print_warnings},
};
use crate::{
    cost::{Cost, Grouping},
    money, report,
    runtime::{self, fleet, follow},
};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Csv,
    Html,
    Json,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi cost
  karpenter-capi cost --by label=team -o csv > teams.csv
  karpenter-capi cost -f dump.json -o html > cost.html
  karpenter-capi cost --fleet -o json")]
pub struct Arguments {
    /// Read these manifests in place of a live cluster. Each is a YAML or JSON file, a folder, or -
    /// for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// What the rows are: namespace, workload, pool, node, or label=KEY.
    #[arg(long, value_name = "WHAT", default_value = "namespace")]
    by: Grouping,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    #[command(flatten)]
    connection: ConnectionFlags,
    #[command(flatten)]
    fleet: FleetFlags,
}

fn read_fleet(
    arguments: &Arguments,
    options: fleet::Options,
) -> Result<BTreeMap<NamespacedName, Result<Cost, String>>> {
    let settings = Settings { trust: Trust::Tenant, ..Settings::new(Default::default()) };
    let grouping = arguments.by.clone();
    let read: follow::Reader<_> = Arc::new(move |index, not_ready| match not_ready {
        Some(not_ready) if index.nodes.is_empty() => Err(not_ready.message),
        _ => Ok(Cost::of(index, None, &grouping, Timestamp::now())),
    });
    let costs = runtime::block_on(async {
        let management = arguments.connection.endpoints().management().await?;
        follow::fleet(management, settings, options, read, Err, ControlFlow::Break).await
    });
    costs.context("cannot read the fleet")
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let fleet = arguments.fleet.options(&arguments.connection)?;
    let is_fleet = fleet.is_some();
    let mut costs = Vec::new();
    let mut unreadable = BTreeMap::new();
    if let Some(options) = fleet {
        if !arguments.files.is_empty() {
            return Err(InputError("--fleet reads live clusters; leave -f out".into()).into());
        }
        for (name, outcome) in read_fleet(arguments, options)? {
            match outcome {
                Ok(cost) => costs.push(Cost { cluster: Some(name.to_string().into()), ..cost }),
                Err(problem) => {
                    print_message("warning", &format!("Cluster {name} is left out: {problem}"));
                    unreadable.insert(name.to_string(), problem);
                }
            }
        }
        if costs.is_empty() && unreadable.is_empty() {
            print_message(
                "note",
                &format!("no Cluster is selected; label each {}=true", keys::ENABLED),
            );
        }
    } else {
        let (index, cluster) = arguments.connection.read_nodes(&arguments.files)?;
        if !arguments.files.is_empty() && index.vms().next().is_none() {
            let problem = "the files hold no Node; add the output of `kubectl get nodes,pods -A -o \
                           json`, or use `plan` to price workloads that do not run yet";
            return Err(InputError(problem.into()).into());
        }
        print_warnings(&index.catalog_problems());
        let has_pools =
            index.nodes.values().any(|it| it.metadata.labels.contains(keys::NODE_CLASS));
        if has_pools && index.classes.is_empty() && index.catalogs.is_empty() {
            let note = "the input holds no NodeClass or InstanceCatalog, so these are built-in prices \
                        without commitments";
            print_message("note", note);
        }
        costs.push(Cost::of(&index, cluster, &arguments.by, Timestamp::now()));
    }

    let by = &arguments.by;
    match (arguments.output, &costs[..]) {
        (Format::Table, _) => {
            print(|out| out.write_all(report::cost::table(&costs, by).as_bytes()))
        }
        (Format::Html, _) => {
            print_data(|out| out.write_all(report::cost::html(&costs, by).as_bytes()))
        }
        (Format::Csv, _) => print_data(|out| {
            let mut text = Vec::new();
            report::cost::write_csv(&mut text, &costs, by).map_err(io::Error::from)?;
            out.write_all(&text)
        }),
        (Format::Json, [only]) if !is_fleet => print_json(only),
        (Format::Json, _) => print_json(&json!({
            "pricePerHourByCurrency": money::totals(report::cost::prices(&costs)),
            "clusters": costs,
            "unreadable": unreadable,
        })),
    }?;
    Ok(exit_code(!unreadable.is_empty()))
}
