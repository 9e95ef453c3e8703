//! The command line. It exits with 0 on success, 1 on a failure and 2 on bad input.

mod catalog;
mod connection;
mod cost;
#[cfg(feature = "demo")]
mod demo;
mod doctor;
mod election;
mod explain;
mod files;
mod fleet;
mod history;
mod init;
mod logging;
mod migrate;
mod objects;
mod output;
mod plan;
mod policy;
mod provisioning;
#[cfg(feature = "demo")]
mod record;
mod render;
mod run;
#[cfg(feature = "demo")]
mod simulate;
mod status;
mod uninstall;

use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use karpenter_capi_core::state::manifest::InputError;

use self::output::{print_data, print_message};

/// Karpenter for Cluster API clusters, Azure first.
#[derive(Parser)]
#[command(
    version,
    after_help = "Examples:
  karpenter-capi migrate               what would this cluster save?
  karpenter-capi plan -f examples/     what would these workloads cost?
  karpenter-capi doctor                is this cluster ready?
  karpenter-capi run --dry-run         what would the controller do?
  karpenter-capi explain pod shop/web  why does this pod wait?

To run it as `kubectl karpenter`, link it onto your PATH under the name kubectl-karpenter."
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
    /// Show what moving from fixed MachineDeployments would save, or move their pods without an
    /// outage.
    Migrate(Box<migrate::Arguments>),
    /// Print a NodeClass and a NodePool for a cluster, which you can keep in Git.
    Init(init::Arguments),
    /// Check a cluster, or its manifests, for problems that would keep nodes from launching or
    /// working.
    Doctor(doctor::Arguments),
    /// Show NodePools, nodes and prices, and the launches and removals that are under way.
    Status(status::Arguments),
    /// Explain why a pod is pending, why a node has its size or still exists, or what a NodePool
    /// can launch.
    Explain(explain::Arguments),
    /// Show what the nodes cost, and each namespace's, workload's or pool's share of that.
    Cost(cost::Arguments),
    /// List launches and removals, with their causes and what they did to the price.
    History(history::Arguments),
    /// Show which nodes some workloads need, and what they would cost.
    Plan(plan::Arguments),
    /// Show what a timeline of workloads would cost, and how long its pods would wait.
    #[cfg(feature = "demo")]
    Simulate(Box<simulate::Arguments>),
    /// Follow a live cluster's workloads, and print them as a timeline for `simulate`.
    #[cfg(feature = "demo")]
    Record(record::Arguments),
    /// Print the Machine, infrastructure machine and bootstrap config that one launch would create.
    Render(render::Arguments),
    /// Look up instance types and prices, or import those of your subscription.
    #[command(subcommand)]
    Catalog(catalog::Command),
    /// Stop autoscaling a cluster, and either keep its nodes or remove them.
    Uninstall(uninstall::Arguments),
    /// Print a completion script for a shell.
    #[command(after_help = "Examples:\n  source <(karpenter-capi completions bash)")]
    Completions {
        /// The shell to print the script for.
        shell: clap_complete::Shell,
    },
}

pub fn command() -> clap::Command {
    Cli::command()
}

/// When kubectl runs this program as a plugin, the usage lines say `kubectl NAME`, as the user
/// typed.
fn parse() -> Cli {
    let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let plugin = program.file_name().and_then(|name| name.to_str()?.strip_prefix("kubectl-"));
    let mut command = command();
    if let Some(name) = plugin {
        command = command.bin_name(format!("kubectl {}", name.replace('_', "-")));
    }
    Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), env!("CARGO_PKG_NAME"), &mut script);
    // For bash, the generator spells the hyphen in our name in two ways. Unless that is mended,
    // the flags of subcommands are never completed.
    let script =
        String::from_utf8_lossy(&script).replace("karpenter__subcmd__capi", "karpenter__capi");
    print_data(|out| out.write_all(script.as_bytes()))?;
    Ok(ExitCode::SUCCESS)
}

pub fn main() -> ExitCode {
    let outcome = match parse().command {
        Command::Run(arguments) => run::run(&arguments),
        #[cfg(feature = "demo")]
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Migrate(arguments) => migrate::run(&arguments),
        Command::Init(arguments) => init::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Explain(arguments) => explain::run(&arguments),
        Command::Cost(arguments) => cost::run(&arguments),
        Command::History(arguments) => history::run(&arguments),
        Command::Completions { shell } => completions(shell),
        Command::Plan(arguments) => plan::run(&arguments),
        #[cfg(feature = "demo")]
        Command::Simulate(arguments) => simulate::run(&arguments),
        #[cfg(feature = "demo")]
        Command::Record(arguments) => record::run(&arguments),
        Command::Render(arguments) => render::run(&arguments),
        Command::Catalog(command) => catalog::run(&command),
        Command::Uninstall(arguments) => uninstall::run(&arguments),
    };
    match outcome {
        Ok(code) => code,
        Err(error) => {
            print_message("error", &format!("{error:#}"));
            ExitCode::from(if error.is::<InputError>() { 2 } else { 1 })
        }
    }
}

fn exit_code(has_failed: bool) -> ExitCode {
    if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
