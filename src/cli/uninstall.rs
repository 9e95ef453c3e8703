//! `karpenter-capi uninstall`.

use std::process::ExitCode;

use clap::{ArgGroup, Args};

use super::{connection::ConnectionFlags, print};
use crate::{
    report::printable,
    runtime::{self, Rate, uninstall::Uninstall},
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
    /// Delete every NodePool, NodeClaim and NodeClass of ours, and wait while the controller drains the nodes.
    #[arg(long, group = "nodes")]
    remove_nodes: bool,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let say = |line: &str| _ = print(|out| writeln!(out, "{}", printable(line)));
    runtime::block_on(async {
        let uninstall =
            Uninstall::new(arguments.connection.endpoints().connect(Rate::default()).await?, say);
        if arguments.keep_nodes {
            uninstall.keep_nodes().await
        } else {
            uninstall.remove_nodes().await
        }
    })?;
    say(match arguments.keep_nodes {
        true => "Done. The nodes keep running, and the NodePools and the CRDs can be deleted.",
        false => "Done. The nodes are gone, and the controller and the CRDs can be deleted.",
    });
    Ok(ExitCode::SUCCESS)
}
