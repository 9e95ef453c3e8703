//! `karpenter-capi catalog`.

mod import;
mod look;

use std::process::ExitCode;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// List sizes with their prices, cheapest first.
    List(Box<look::ListArguments>),
    /// Show all that is known of one size.
    Show(look::ShowArguments),
    /// Print an InstanceCatalog from your subscription's exports, to keep in Git.
    Import(import::Arguments),
}

pub fn run(command: &Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::List(arguments) => look::list(arguments),
        Command::Show(arguments) => look::show(arguments),
        Command::Import(arguments) => import::run(arguments),
    }
    .map(|()| ExitCode::SUCCESS)
}
