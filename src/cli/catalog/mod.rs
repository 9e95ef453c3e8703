//! `karpenter-capi catalog`.

mod browse;
mod import;

use std::process::ExitCode;

use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// List instance types with their prices, cheapest first.
    List(Box<browse::ListArguments>),
    /// Show everything that is known about one instance type.
    Show(browse::ShowArguments),
    /// Print an InstanceCatalog, which you can keep in Git, from your Azure subscription's sizes,
    /// prices and quotas.
    Import(import::Arguments),
}

pub fn run(command: &Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::List(arguments) => browse::list(arguments)?,
        Command::Show(arguments) => browse::show(arguments)?,
        Command::Import(arguments) => import::run(arguments)?,
    }
    Ok(ExitCode::SUCCESS)
}
