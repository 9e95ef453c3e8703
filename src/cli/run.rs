//! `karpenter-capi run`.

use std::{
    net::{IpAddr, Ipv4Addr},
    process::ExitCode,
};

use clap::{ArgAction, Args};
use karpenter_capi_core::{capi::terms::Trust, state::manifest::InputError};
use karpenter_capi_engine::Settings;

use super::{
    connection::ConnectionFlags, election::ElectionFlags, fleet::FleetFlags, logging::LogFlags,
    policy::PolicyFlags, provisioning::ProvisioningFlags,
};
use crate::runtime::{self, RateLimit, ServeOptions, fleet};

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi run --dry-run
  karpenter-capi run --kubeconfig workload.yaml --cluster-api-kubeconfig management.yaml
  karpenter-capi run --fleet --install-crds")]
pub struct Arguments {
    /// Make decisions, log them and export metrics, but write nothing to any cluster, not even
    /// events or Leases.
    #[arg(
        long,
        env,
        value_name = "BOOL",
        default_value = "false",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    dry_run: bool,
    #[command(flatten)]
    provisioning: ProvisioningFlags,

    /// The port that serves /healthz and /readyz.
    #[arg(long, env, value_name = "PORT", default_value = "8081")]
    health_probe_port: u16,
    /// The port that serves /metrics.
    #[arg(long, env, value_name = "PORT", default_value = "8080")]
    metrics_port: u16,
    /// Leave the metrics about individual nodes and pods out of /metrics.
    #[arg(
        long,
        env,
        value_name = "BOOL",
        default_value = "false",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    disable_cluster_state_observability: bool,
    /// The address that the health and metrics ports listen on [default: all addresses when running
    /// in a pod, otherwise 127.0.0.1].
    #[arg(long, env, value_name = "IP")]
    bind_address: Option<IpAddr>,
    /// The sustained number of requests per second that may be sent to each API server.
    #[arg(
        long,
        env,
        value_name = "N",
        default_value = "200",
        value_parser = clap::value_parser!(u32).range(1..)
    )]
    kube_client_qps: u32,
    /// The number of requests that may be sent in a burst, above the rate of --kube-client-qps.
    #[arg(long, env, value_name = "N", default_value = "300")]
    kube_client_burst: u32,
    #[command(flatten)]
    election: ElectionFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
    #[command(flatten)]
    fleet: FleetFlags,
    /// Install this controller's CRDs in workload clusters that lack them, and upgrade the CRDs
    /// that were installed this way.
    #[arg(
        long,
        env,
        help_heading = "Fleet",
        value_name = "BOOL",
        default_value = "false",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    install_crds: bool,
    /// Do not serve a cluster that has more than this many pods, Nodes and other watched objects,
    /// so that one cluster cannot use up all memory.
    #[arg(long, env, help_heading = "Fleet", value_name = "N", default_value = "500000")]
    max_objects_per_cluster: usize,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    logging: LogFlags,
    #[command(flatten)]
    _ignored: IgnoredFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Accepted for compatibility with upstream Karpenter, without effect")]
struct IgnoredFlags {
    #[arg(long, env, value_name = "BOOL", num_args = 0..=1)]
    enable_profiling: Option<Option<bool>>,
    #[arg(long, env, value_name = "BOOL", num_args = 0..=1)]
    disable_controller_warmup: Option<Option<bool>>,
    #[arg(long, env, value_name = "PATHS")]
    log_error_output_paths: Option<String>,
    #[arg(long, env, value_name = "BYTES", allow_negative_numbers = true)]
    memory_limit: Option<i64>,
    #[arg(long, env, value_name = "MILLICORES", allow_negative_numbers = true)]
    cpu_requests: Option<i64>,
    #[arg(long, env, value_name = "NAME")]
    karpenter_service: Option<String>,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let fleet = arguments.fleet.options(&arguments.connection)?.map(|options| fleet::Options {
        installs_crds: arguments.install_crds && !arguments.dry_run,
        max_objects: arguments.max_objects_per_cluster,
        ..options
    });
    if arguments.install_crds && fleet.is_none() {
        return Err(InputError("--install-crds needs --fleet".into()).into());
    }
    let settings = Settings {
        trust: if fleet.is_some() { Trust::Tenant } else { Trust::Operator },
        is_dry_run: arguments.dry_run,
        exports_objects: !arguments.disable_cluster_state_observability,
        ..arguments.provisioning.settings(arguments.policy.policy()?)
    };
    arguments.logging.start()?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), dry_run = arguments.dry_run, "starting");
    let address = arguments.bind_address.unwrap_or_else(default_bind_address);
    let serve_options = ServeOptions {
        health: (address, arguments.health_probe_port).into(),
        metrics: (address, arguments.metrics_port).into(),
        election: if arguments.dry_run { None } else { arguments.election.election() },
    };
    let rate_limit =
        RateLimit { per_second: arguments.kube_client_qps, burst: arguments.kube_client_burst };
    runtime::block_on(async {
        let endpoints = arguments.connection.endpoints();
        if let Some(options) = fleet {
            let management = endpoints.management().await?;
            fleet::run(management, rate_limit, settings, serve_options, options).await
        } else {
            let connection = endpoints.connect(rate_limit).await?;
            runtime::single::run(connection, settings, serve_options).await
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

fn default_bind_address() -> IpAddr {
    let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    IpAddr::V4(if is_in_pod { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST })
}
