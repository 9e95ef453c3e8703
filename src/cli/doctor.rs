//! `karpenter-capi doctor`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use clap::Args;
use karpenter_capi_core::{
    model::{Text, duration::parse_go},
    state::manifest::Setting,
};

use super::{
    connection::ConnectionFlags,
    election::ElectionFlags,
    exit_code, files,
    output::{Format, print, print_json, print_warnings},
    plan::parse_known_region,
    policy::PolicyFlags,
};
use crate::{
    doctor::{Diagnosis, Entry, case::ClusterState, finding::Verdict},
    report::{counted, printable},
    runtime::{self, inspect::Inspector},
};

const EXAMPLES: &str = "\
The exit code is 1 if a check fails, and 0 if there are only warnings.

Examples:
  karpenter-capi doctor
  karpenter-capi doctor --kubeconfig prod.kubeconfig --cluster-api-kubeconfig management.kubeconfig
  karpenter-capi doctor --as system:serviceaccount:kube-system:karpenter-capi
  karpenter-capi doctor -f clusters/prod/ -o json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Check these manifests in place of a live cluster. Each is a YAML or JSON file, a folder, or
    /// - for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// The Azure region to check NodePools against, if the files hold no Cluster.
    #[arg(long, value_parser = parse_known_region, requires = "files")]
    region: Option<Text>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Check the permissions of this user, such as the controller's ServiceAccount, in place of
    /// your own.
    #[arg(long = "as", value_name = "USER", conflicts_with = "files", value_parser = parse_user)]
    user: Option<String>,
    /// Check the permissions of this user in the management cluster [default: the value of --as].
    #[arg(long, value_name = "USER", conflicts_with = "files", value_parser = parse_user)]
    cluster_api_as: Option<String>,
    /// How long to wait for each response from an API server or a credential plugin.
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_timeout)]
    request_timeout: Duration,
    #[command(flatten)]
    election: ElectionFlags,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

fn parse_user(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() || text.contains(char::is_control) {
        return Err("write a user, such as system:serviceaccount:NAMESPACE:NAME");
    }
    Ok(text.into())
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    match parse_go(text) {
        Some(timeout) if (1..=3600).contains(&timeout.as_secs()) => Ok(timeout),
        _ => Err("write a duration from 1s to 1h, such as 30s"),
    }
}

impl Arguments {
    fn diagnose(&self) -> anyhow::Result<Diagnosis> {
        let policy = self.policy.policy()?;
        if !self.files.is_empty() {
            let setting =
                Setting { cluster: self.connection.cluster.clone(), region: self.region.clone() };
            let manifests = files::read(&self.files)?;
            let (case, warnings) =
                ClusterState::of_files(manifests, &setting, policy, jiff::Timestamp::now())?;
            print_warnings(&warnings);
            return Ok(Diagnosis::of_files(&case));
        }
        let inspector = Inspector {
            endpoints: self.connection.endpoints(),
            policy,
            workload_user: self.user.clone(),
            management_user: self.cluster_api_as.clone().or(self.user.clone()),
            election: self.election.election(),
            request_timeout: self.request_timeout,
        };
        let inspection = runtime::block_on(async { Ok(inspector.inspect().await) })?;
        Ok(Diagnosis::of_servers(&inspection))
    }
}

fn write_text(out: &mut dyn Write, diagnosis: &Diagnosis) -> io::Result<()> {
    const STATUS_WIDTH: usize = "not checked".len();
    let Diagnosis { findings, failures, warnings, not_checked } = diagnosis;
    let width = findings.iter().map(|entry| entry.check.len()).max().unwrap_or(0);
    let margin = " ".repeat(STATUS_WIDTH + width + 4);
    let bold = Style::new().bold();
    let indented = |text: &str| printable(text).replace('\n', &format!("\n{margin}"));
    for (position, Entry { check, finding }) in findings.iter().enumerate() {
        let (status, style) = match finding.verdict {
            Verdict::Passed => ("ok", AnsiColor::Green.on_default()),
            Verdict::NotChecked => ("not checked", Style::new().dimmed()),
            Verdict::Warning { .. } => ("warning", AnsiColor::Yellow.on_default()),
            Verdict::Failed { .. } => ("FAILED", AnsiColor::Red.on_default().bold()),
        };
        writeln!(
            out,
            "{style}{status:STATUS_WIDTH$}{style:#}  {check:width$}  {}",
            indented(&finding.message)
        )?;
        // If consecutive findings have the same fix, it is printed only after the last of them.
        let next_fix = findings
            .get(position + 1)
            .filter(|next| next.check == *check)
            .and_then(|next| next.finding.fix());
        if let Some(fix) = finding.fix()
            && Some(fix) != next_fix
        {
            writeln!(out, "{margin}{bold}fix:{bold:#} {}", indented(fix))?;
        }
    }
    writeln!(
        out,
        "\n{}, {}, {not_checked} not checked",
        counted(*failures, "failure"),
        counted(*warnings, "warning")
    )
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let diagnosis = arguments.diagnose()?;
    match arguments.output {
        Format::Text => print(|out| write_text(out, &diagnosis))?,
        Format::Json => print_json(&diagnosis)?,
    }
    Ok(exit_code(diagnosis.failures > 0))
}
