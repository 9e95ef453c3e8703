//! The command line. Exit codes: 0 done, 1 failed, 2 bad input.

mod catalog;
mod connection;
#[cfg(feature = "demo")]
mod demo;
mod doctor;
mod election;
mod explain;
mod files;
mod fleet;
mod init;
mod logging;
mod plan;
mod policy;
mod render;
mod run;
mod status;
mod uninstall;

use std::{
    io::{ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use karpenter_capi_core::state::manifest::InputError;

use crate::report::printable;

/// Karpenter for Cluster API clusters, Azure first.
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:
  karpenter-capi plan -f examples/     what would these workloads cost?
  karpenter-capi doctor                is this cluster ready?
  karpenter-capi run --dry-run         what would the controller do?
  karpenter-capi explain pod shop/web  why does this pod wait?

Linked onto your PATH as kubectl-karpenter, it is also `kubectl karpenter`."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the controller.
    Run(Box<run::Arguments>),
    /// Scale a workload up and down on a local control plane with a simulated cloud.
    #[cfg(feature = "demo")]
    Demo(demo::Arguments),
    /// Print a NodeClass and a NodePool for a cluster, to keep in Git.
    Init(init::Arguments),
    /// Check a cluster, or its files, for what would keep nodes from launching or working.
    Doctor(doctor::Arguments),
    /// Show pools, nodes, prices, and launches and removals under way.
    Status(status::Arguments),
    /// Say why a pod waits, why a node has its size or still exists, or what a pool can launch.
    Explain(explain::Arguments),
    /// Show which nodes some workloads need, and what they would cost.
    Plan(plan::Arguments),
    /// Print the Machine, infrastructure machine and bootstrap config that one launch would create.
    Render(render::Arguments),
    /// Look at sizes and prices, or import your subscription's.
    #[command(subcommand)]
    Catalog(catalog::Command),
    /// Take a cluster out of the autoscaler's hands, keeping its nodes or removing them.
    Uninstall(uninstall::Arguments),
    /// Print a shell's completions.
    #[command(after_help = "Examples:\n  source <(karpenter-capi completions bash)")]
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
}

pub fn command() -> clap::Command {
    Cli::command()
}

/// kubectl runs a plugin by its file's name, and usage lines should say what the user typed.
fn parse() -> Cli {
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let plugin = program.file_name().and_then(|name| name.to_str()?.strip_prefix("kubectl-"));
    let command = plugin
        .into_iter()
        .fold(command(), |it, name| it.bin_name(format!("kubectl {}", name.replace('_', "-"))));
    Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), env!("CARGO_PKG_NAME"), &mut script);
    // For bash it spells the hyphen in our name in two ways, so that no command's flags would be found.
    let script =
        String::from_utf8_lossy(&script).replace("karpenter__subcmd__capi", "karpenter__capi");
    print_data(|out| out.write_all(script.as_bytes())).map(|()| ExitCode::SUCCESS)
}

pub fn main() -> ExitCode {
    let outcome = match parse().command {
        Command::Run(arguments) => run::run(&arguments),
        #[cfg(feature = "demo")]
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Init(arguments) => init::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Explain(arguments) => explain::run(&arguments),
        Command::Completions { shell } => completions(shell),
        Command::Plan(arguments) => plan::run(&arguments),
        Command::Render(arguments) => render::run(&arguments),
        Command::Catalog(command) => catalog::run(&command),
        Command::Uninstall(arguments) => uninstall::run(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        tell("error", &format!("{error:#}"));
        ExitCode::from(if error.is::<InputError>() { 2 } else { 1 })
    })
}

fn tell(level: &str, message: &str) {
    // There is nowhere left to report a failure to write here.
    _ = writeln!(std::io::stderr(), "{level}: {}", printable(message));
}

#[derive(Clone, Copy, ValueEnum)]
enum ManifestFormat {
    Yaml,
    Json,
}

fn print_manifest(manifest: &impl serde::Serialize, format: ManifestFormat) -> anyhow::Result<()> {
    let text = match format {
        ManifestFormat::Yaml => serde_saphyr::to_string(manifest)?,
        ManifestFormat::Json => return print_json(manifest),
    };
    print_data(|out| out.write_all(text.as_bytes()))
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print_data(|out| {
        serde_json::to_writer_pretty(&mut *out, value)
            .map_err(Into::into)
            .and_then(|()| writeln!(out))
    })
}

/// Colour reaches only a terminal that wants it.
fn print(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> anyhow::Result<()> {
    print_to(anstream::stdout().lock(), write)
}

/// Byte for byte, for programs to read.
fn print_data(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> anyhow::Result<()> {
    print_to(std::io::stdout().lock(), write)
}

/// A reader that stops early, as `head` does, is no failure.
fn print_to(
    out: impl Write,
    write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
) -> anyhow::Result<()> {
    let mut out = std::io::BufWriter::new(out);
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write the output"))
        }
        _ => Ok(()),
    }
}
