//! `karpenter-capi uninstall`.

use std::process::ExitCode;

use clap::{ArgGroup, Args};

use super::{connection::ConnectionFlags, output::print};
use crate::{
    report::printable,
    runtime::{self, RateLimit, uninstall::Uninstall},
};

#[derive(Args)]
#[command(group(ArgGroup::new("nodes").required(true)))]
#[command(after_help = "Examples:
  karpenter-capi uninstall --keep-nodes
  karpenter-capi uninstall --remove-nodes")]
pub struct Arguments {
    /// Leave the nodes running as plain Machines. Stop the controller first.
    #[arg(long, group = "nodes")]
    keep_nodes: bool,
    /// Delete all NodePools, NodeClaims and NodeClasses that this controller manages, and wait
    /// while it drains their nodes.
    #[arg(long, group = "nodes")]
    remove_nodes: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    runtime::block_on(async {
        let connection = arguments.connection.endpoints().connect(RateLimit::default()).await?;
        let uninstall = Uninstall::new(connection, print_progress);
        if arguments.keep_nodes {
            uninstall.keep_nodes().await
        } else {
            uninstall.remove_nodes().await
        }
    })?;
    print_progress(if arguments.keep_nodes {
        "Done. The nodes keep running, and the NodePools and the CRDs can be deleted."
    } else {
        "Done. The nodes are gone, and the controller and the CRDs can be deleted."
    });
    Ok(ExitCode::SUCCESS)
}

fn print_progress(line: &str) {
    // A failure to print must not stop an uninstall halfway.
    _ = print(|out| writeln!(out, "{}", printable(line)));
}
