//! `karpenter-capi demo`.

mod tour;

use std::{ops::Range, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, ValueEnum};
use karpenter_capi_core::{
    model::duration::parse_go,
    state::manifest::{InputError, Manifests, Selection, read_documents},
};
use karpenter_capi_simulator::CloudSettings;

use self::tour::Tour;
use super::{
    files,
    output::{print, print_message},
};
use crate::{
    demo::{
        bench::{Bench, Figures},
        plane::ControlPlane,
    },
    runtime,
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi demo
  karpenter-capi demo --keep")]
pub struct Arguments {
    /// When the demo ends, print the path of its kubeconfig and leave the cluster running until you
    /// press Ctrl-C.
    #[arg(long)]
    keep: bool,

    /// Skip the tour. Run the NodePools, NodeClasses and workloads in this file until the nodes
    /// stop changing, and print their price.
    #[arg(long, value_name = "FILE", help_heading = "Measuring")]
    workload: Option<PathBuf>,

    /// A file with the InstanceCatalog that the workload's NodeClass names. The simulated cloud
    /// offers its instance types.
    #[arg(long, value_name = "FILE", requires = "workload", help_heading = "Measuring")]
    catalog: Option<PathBuf>,

    /// The shortest and the longest time that a simulated node takes to become ready.
    #[arg(
        long,
        value_name = "MIN..MAX",
        default_value = "5s..25s",
        value_parser = parse_duration_range,
        requires = "workload",
        help_heading = "Measuring"
    )]
    boot_time: Range<Duration>,

    /// How many nodes can be starting at once [default: any number].
    #[arg(long, value_name = "N", requires = "workload", help_heading = "Measuring")]
    boot_concurrency: Option<std::num::NonZeroUsize>,

    /// Once the nodes have stopped changing, delete every second Deployment and measure again.
    #[arg(long, requires = "workload", help_heading = "Measuring")]
    halve: bool,

    /// The output format of the measurements.
    #[arg(
        short,
        long,
        value_name = "FORMAT",
        default_value = "table",
        requires = "workload",
        help_heading = "Measuring"
    )]
    output: Format,

    /// Flags to pass on to `karpenter-capi run`.
    #[arg(last = true, value_name = "FLAG")]
    flags: Vec<String>,
}

pub fn parse_duration_range(text: &str) -> Result<Range<Duration>, &'static str> {
    let (min, max) = text.split_once("..").unwrap_or((text, text));
    match parse_go(min).zip(parse_go(max)) {
        // A range must not be empty.
        Some((min, max)) if min <= max => Ok(min..max.max(min + Duration::from_nanos(1))),
        _ => Err("write one duration, or MIN..MAX with MIN up to MAX, such as 3m or 2m..6m"),
    }
}

/// Checks the files as `plan` does, before any server is started.
fn read_objects(paths: &[PathBuf]) -> Result<Vec<serde_json::Value>, InputError> {
    let mut objects = Vec::new();
    let mut manifests = Manifests::default();
    for path in paths {
        let name = path.display().to_string();
        let bytes = files::read_bytes(path)?;
        manifests.read(&name, &bytes, Selection::Named)?;
        read_documents(&name, &bytes, &mut |_, object| {
            objects.push(object);
            Ok(())
        })?;
    }
    if manifests.first_pool.is_none() {
        let problem = "the files hold no NodePool; add one, with its NodeClass, to --workload";
        return Err(InputError(problem.into()));
    }
    Ok(objects)
}

fn print_figures(figures: &Figures, format: Format) -> Result<()> {
    print(|out| {
        if format == Format::Json {
            return writeln!(out, "{:#}", serde_json::json!(figures));
        }
        writeln!(out, "WHEN         SECONDS  PRICE/H  NODES  LAUNCHED  EVICTED")?;
        let rows = [
            ("all running", Some(figures.all_running)),
            ("settled", Some(figures.settled)),
            ("halved", figures.halved),
        ];
        for (when, row) in rows {
            let Some(row) = row else { continue };
            writeln!(
                out,
                "{when:11} {:8.0} {:8.3} {:6} {:9} {:8}",
                row.seconds, row.price_per_hour, row.nodes, row.launched, row.evicted
            )?;
        }
        Ok(())
    })
}

/// A demo that has ended. Its control plane keeps running until this is dropped.
enum FinishedDemo {
    Tour(Box<Tour>),
    Bench(Box<Bench>),
}

async fn play(arguments: &Arguments) -> Result<FinishedDemo> {
    let Some(workload) = &arguments.workload else {
        let mut tour = Tour::start(&arguments.flags).await?;
        tour.play().await?;
        return Ok(FinishedDemo::Tour(Box::new(tour)));
    };
    let paths: Vec<_> = arguments.catalog.iter().chain([workload]).cloned().collect();
    let objects = read_objects(&paths)?;
    let concurrency = arguments.boot_concurrency.map_or(usize::MAX, usize::from);
    let cloud = CloudSettings {
        boot_time: arguments.boot_time.clone(),
        concurrency,
        seed: runtime::entropy(),
        ..CloudSettings::default()
    };
    print_message(
        "note",
        "starting a control plane on loopback, and creating the pods; the cloud is simulated",
    );
    let mut bench = Bench::start(objects, cloud, &arguments.flags).await?;
    let figures = bench.measure(arguments.halve, |line| print_message("note", line)).await?;
    print_figures(&figures, arguments.output)?;
    Ok(FinishedDemo::Bench(Box::new(bench)))
}

fn print_instructions(plane: &ControlPlane, format: Format) -> Result<()> {
    let kubeconfig = plane.kubeconfig();
    let log = plane.file("karpenter-capi.log");
    let text = format!(
        "
The cluster stays up until Ctrl-C. In another terminal:

  export KUBECONFIG={}
  kubectl get deployments
  kubectl get nodeclaims --watch
  tail -f {}",
        kubeconfig.display(),
        log.display()
    );
    match format {
        Format::Table => print(|out| writeln!(out, "{text}"))?,
        Format::Json => print_message("note", &text),
    }
    Ok(())
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    runtime::block_on(async {
        let mut stop = std::pin::pin!(runtime::stop_signal()?);
        let demo = tokio::select! {
            biased;
            () = &mut stop => return Ok(ExitCode::from(130)),
            demo = play(arguments) => demo?,
        };
        if arguments.keep {
            let plane = match &demo {
                FinishedDemo::Tour(tour) => &tour.plane,
                FinishedDemo::Bench(bench) => &bench.plane,
            };
            print_instructions(plane, arguments.output)?;
            stop.await;
        }
        Ok(ExitCode::SUCCESS)
    })
}
