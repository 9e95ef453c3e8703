//! `karpenter-capi history`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::Args;
use jiff::Timestamp;
use karpenter_capi_core::{
    model::duration::{Period, after},
    state::manifest::InputError,
};

use super::{
    connection::ConnectionFlags,
    output::{Format, print, print_json},
};
use crate::{cost::history::History, report};

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi history --since 24h
  karpenter-capi history --nodepool gpu -o json")]
pub struct Arguments {
    /// Show only what is newer than this, such as 90m or 48h [default: all that is recorded].
    #[arg(long, value_name = "DURATION", value_parser = parse_age)]
    since: Option<Duration>,
    /// Show only this pool's nodes.
    #[arg(long, value_name = "NAME")]
    nodepool: Option<String>,
    /// Read these manifests in place of a live cluster. They must hold the NodeClasses with their
    /// status.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    connection: ConnectionFlags,
}

fn parse_age(text: &str) -> Result<Duration, &'static str> {
    let period = text.parse::<Period>().ok();
    period.as_ref().and_then(Period::length).ok_or("write a duration such as 90m or 48h")
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let (index, _) = arguments.connection.read_nodes(&arguments.files)?;
    if !arguments.files.is_empty() && index.classes.is_empty() {
        let problem = "the files hold no NodeClass; add the output of `kubectl get clusterapinodeclasses -o json`";
        return Err(InputError(problem.into()).into());
    }
    let now = Timestamp::now();
    let history = History::of(&index, |entry| {
        arguments.since.is_none_or(|age| now <= after(entry.time.0, age))
            && arguments.nodepool.as_ref().is_none_or(|pool| entry.node_pool == pool)
    });
    match arguments.output {
        Format::Text => print(|out| out.write_all(report::history::render(&history).as_bytes()))?,
        Format::Json => print_json(&history)?,
    }
    Ok(ExitCode::SUCCESS)
}
