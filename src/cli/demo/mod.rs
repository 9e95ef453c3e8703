//! `karpenter-capi demo`.

mod tour;

use std::{ops::Range, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, ValueEnum};
use karpenter_capi_core::{
    model::duration::parse_go,
    state::manifest::{InputError, Manifests, Selection, read_documents},
};
use karpenter_capi_simulator::Conditions;

use self::tour::Tour;
use super::{files, print, tell};
use crate::{
    demo::{
        bench::{Bench, Figures},
        plane::Plane,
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
    /// Afterwards, leave everything running until Ctrl-C, and print the kubeconfig.
    #[arg(long)]
    keep: bool,

    /// In place of the tour, run these NodePools, NodeClasses and workloads until they settle, and print their price.
    #[arg(long, value_name = "FILE", help_heading = "Measuring")]
    workload: Option<PathBuf>,

    /// The InstanceCatalog that the workload's NodeClass names. The simulated cloud has its sizes.
    #[arg(long, value_name = "FILE", requires = "workload", help_heading = "Measuring")]
    catalog: Option<PathBuf>,

    /// How long a node takes to become ready, at least and at most.
    #[arg(long, value_name = "MIN..MAX", default_value = "5s..25s", value_parser = span, requires = "workload", help_heading = "Measuring")]
    boot_time: Range<Duration>,

    /// How many nodes can be starting at once [default: any number].
    #[arg(long, value_name = "N", requires = "workload", help_heading = "Measuring")]
    boot_concurrency: Option<std::num::NonZeroUsize>,

    /// Once settled, delete every second Deployment and measure again.
    #[arg(long, requires = "workload", help_heading = "Measuring")]
    halve: bool,

    /// The form of the figures.
    #[arg(
        short,
        long,
        value_name = "FORMAT",
        default_value = "table",
        requires = "workload",
        help_heading = "Measuring"
    )]
    output: Format,

    /// Flags for `run`.
    #[arg(last = true, value_name = "FLAG")]
    flags: Vec<String>,
}

fn span(text: &str) -> Result<Range<Duration>, &'static str> {
    let range =
        text.split_once("..").and_then(|(least, most)| Some(parse_go(least)?..parse_go(most)?));
    range
        .filter(|range| !range.is_empty())
        .ok_or("write a shorter and a longer duration, such as 2m..6m")
}

/// Checks the files as `plan` does, before any server is started.
fn read_objects(paths: &[PathBuf]) -> Result<Vec<serde_json::Value>, InputError> {
    let (mut objects, mut manifests) = (Vec::new(), Manifests::default());
    for path in paths {
        let (name, bytes) = (path.display().to_string(), files::read_bytes(path)?);
        manifests.read(&name, &bytes, Selection::Named)?;
        read_documents(&name, &bytes, &mut |_, object| {
            objects.push(object);
            Ok(())
        })?;
    }
    let missing = || {
        InputError("the files hold no NodePool; add one, with its NodeClass, to --workload".into())
    };
    manifests.first_pool.map(|_| objects).ok_or_else(missing)
}

fn show(figures: &Figures, format: Format) -> Result<()> {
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
        rows.into_iter().filter_map(|(when, it)| Some((when, it?))).try_for_each(|(when, it)| {
            writeln!(
                out,
                "{when:11} {:8.0} {:8.3} {:6} {:9} {:8}",
                it.seconds, it.price_per_hour, it.nodes, it.launched, it.evicted
            )
        })
    })
}

/// It runs until it is dropped.
enum Played {
    Tour(Box<Tour>),
    Bench(Box<Bench>),
}

async fn play(arguments: &Arguments) -> Result<Played> {
    let Some(workload) = &arguments.workload else {
        let mut tour = Tour::start(&arguments.flags).await?;
        return tour.play().await.map(|()| Played::Tour(Box::new(tour)));
    };
    let objects =
        read_objects(&arguments.catalog.iter().chain([workload]).cloned().collect::<Vec<_>>())?;
    let concurrency = arguments.boot_concurrency.map_or(usize::MAX, usize::from);
    let cloud = Conditions {
        boot_time: arguments.boot_time.clone(),
        concurrency,
        seed: runtime::entropy(),
        ..Conditions::default()
    };
    tell(
        "note",
        "starting a control plane on loopback, and creating the pods; the cloud is simulated",
    );
    let mut bench = Bench::start(objects, cloud, &arguments.flags).await?;
    show(&bench.measure(arguments.halve, |line| tell("note", line)).await?, arguments.output)?;
    Ok(Played::Bench(Box::new(bench)))
}

fn invite(plane: &Plane, format: Format) -> Result<()> {
    let (kubeconfig, log) = (plane.kubeconfig(), plane.file("karpenter-capi.log"));
    let text = format!(
        "\nThe cluster stays up until Ctrl-C. In another terminal:\n\n  export KUBECONFIG={}\n  kubectl get deployments\n  kubectl get nodeclaims --watch\n  tail -f {}",
        kubeconfig.display(),
        log.display()
    );
    match format {
        Format::Table => print(|out| writeln!(out, "{text}"))?,
        Format::Json => tell("note", &text),
    }
    Ok(())
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    runtime::block_on(async {
        let mut stop = std::pin::pin!(runtime::stop_signal()?);
        let played = tokio::select! {
            biased;
            () = &mut stop => return Ok(ExitCode::from(130)),
            played = play(arguments) => played?,
        };
        if arguments.keep {
            let plane = match &played {
                Played::Tour(tour) => &tour.plane,
                Played::Bench(bench) => &bench.plane,
            };
            invite(plane, arguments.output)?;
            stop.await;
        }
        Ok(ExitCode::SUCCESS)
    })
}
