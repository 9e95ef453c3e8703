//! `karpenter-capi record`.

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::Args;
use karpenter_capi_core::model::duration::parse_go;
use karpenter_capi_simulator::replay::MAX_LENGTH;

use super::output::{print_data, print_message};
use crate::runtime::{self, access::endpoints::Endpoints, record::record};

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi record --duration 168h > week.json")]
pub struct Arguments {
    /// How long to record for.
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_length)]
    duration: Duration,
    /// The kubeconfig of the workload cluster [default: $KUBECONFIG, then the pod's ServiceAccount,
    /// then ~/.kube/config].
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context in that kubeconfig [default: its current-context].
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

fn parse_length(text: &str) -> Result<Duration, String> {
    let most = MAX_LENGTH.as_secs() / 3600;
    let length = parse_go(text).filter(|length| *length <= MAX_LENGTH);
    length.ok_or(format!("write a duration such as 30m or 24h, of at most {most}h"))
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let endpoints = Endpoints {
        kubeconfig: arguments.kubeconfig.clone(),
        context: arguments.context.clone(),
        ..Endpoints::default()
    };
    let report = |line: &str| print_message("note", line);
    let timeline = runtime::block_on(record(&endpoints, arguments.duration, report))?;
    print_data(|out| writeln!(out, "{timeline}"))?;
    Ok(ExitCode::SUCCESS)
}
