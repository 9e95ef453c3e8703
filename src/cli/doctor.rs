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
    Format, connection::ConnectionFlags, election::ElectionFlags, files, plan::known_region,
    policy::PolicyFlags, print, print_json, tell,
};
use crate::{
    doctor::{Diagnosis, Entry, case::Case, finding::Verdict},
    report::{counted, printable},
    runtime::{self, inspect::Inquiry},
};

const EXAMPLES: &str = "\
Exits with 1 if a check fails. Warnings leave it at 0.

Examples:
  karpenter-capi doctor
  karpenter-capi doctor --kubeconfig prod.kubeconfig --cluster-api-kubeconfig management.kubeconfig
  karpenter-capi doctor --as system:serviceaccount:kube-system:karpenter-capi
  karpenter-capi doctor -f clusters/prod/ -o json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Check files in place of a live cluster: YAML or JSON, a folder, or - for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// The Azure region to check pools against when the files hold no Cluster.
    #[arg(long, value_parser = known_region, requires = "files")]
    region: Option<Text>,
    /// How to print the findings.
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Check this user's permissions, such as the controller's, in place of your own.
    #[arg(long = "as", value_name = "USER", conflicts_with = "files", value_parser = user)]
    user: Option<String>,
    /// Likewise in the management cluster [default: that of --as].
    #[arg(long, value_name = "USER", conflicts_with = "files", value_parser = user)]
    cluster_api_as: Option<String>,
    /// How long to wait for each answer of a server or a credential plugin.
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = patience)]
    request_timeout: Duration,
    #[command(flatten)]
    election: ElectionFlags,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

fn user(text: &str) -> Result<String, &'static str> {
    let is_name = !text.trim().is_empty() && !text.contains(char::is_control);
    is_name.then(|| text.into()).ok_or("write a user, such as system:serviceaccount:NAMESPACE:NAME")
}

fn patience(text: &str) -> Result<Duration, &'static str> {
    parse_go(text)
        .filter(|span| (1..=3600).contains(&span.as_secs()))
        .ok_or("write from 1s to 1h, such as 30s")
}

impl Arguments {
    fn diagnose(&self) -> anyhow::Result<Diagnosis> {
        let policy = self.policy.policy()?;
        if !self.files.is_empty() {
            let setting =
                Setting { cluster: self.connection.cluster.clone(), region: self.region.clone() };
            let (case, warnings) = Case::of_files(
                files::read(&self.files)?,
                &setting,
                policy,
                jiff::Timestamp::now(),
            )?;
            warnings.iter().for_each(|warning| tell("warning", warning));
            return Ok(Diagnosis::of_files(&case));
        }
        let inquiry = Inquiry {
            endpoints: self.connection.endpoints(),
            policy,
            workload_user: self.user.clone(),
            management_user: self.cluster_api_as.clone().or(self.user.clone()),
            election: self.election.election(),
            patience: self.request_timeout,
        };
        Ok(Diagnosis::of_servers(&runtime::block_on(async { Ok(inquiry.inspect().await) })?))
    }
}

fn write_text(out: &mut dyn Write, diagnosis: &Diagnosis) -> io::Result<()> {
    const STATUS_WIDTH: usize = "not checked".len();
    let Diagnosis { findings, failures, warnings, not_checked } = diagnosis;
    let width = findings.iter().map(|entry| entry.check.len()).max().unwrap_or(0);
    let (margin, bold) = (" ".repeat(STATUS_WIDTH + width + 4), Style::new().bold());
    let shown = |text: &str| printable(text).replace('\n', &format!("\n{margin}"));
    for (at, Entry { check, finding }) in findings.iter().enumerate() {
        let (status, style) = match finding.verdict {
            Verdict::Passed => ("ok", AnsiColor::Green.on_default()),
            Verdict::NotChecked => ("not checked", Style::new().dimmed()),
            Verdict::Warning { .. } => ("warning", AnsiColor::Yellow.on_default()),
            Verdict::Failed { .. } => ("FAILED", AnsiColor::Red.on_default().bold()),
        };
        writeln!(
            out,
            "{style}{status:STATUS_WIDTH$}{style:#}  {check:width$}  {}",
            shown(&finding.message)
        )?;
        // Findings in a row that one change fixes get it once.
        let next = findings
            .get(at + 1)
            .filter(|next| next.check == *check)
            .and_then(|next| next.finding.fix());
        if let Some(fix) = finding.fix().filter(|fix| Some(*fix) != next) {
            writeln!(out, "{margin}{bold}fix:{bold:#} {}", shown(fix))?;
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
    Ok(ExitCode::from(u8::from(diagnosis.failures > 0)))
}
