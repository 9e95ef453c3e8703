//! `karpenter-capi explain`.

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, ValueEnum};
use karpenter_capi_core::{
    model::names::NamespacedName,
    state::{
        manifest::{InputError, Setting},
        snapshot::Policy,
    },
};

use super::{
    Format, connection::ConnectionFlags, files, policy::PolicyFlags, print, print_json, tell,
};
use crate::{
    explain::{Asking, Question},
    report,
};

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// Why it waits.
    #[value(alias = "pods", alias = "po")]
    Pod,
    /// Why it has its size, and why it still exists.
    #[value(alias = "nodes", alias = "no")]
    Node,
    /// Likewise, or how far its launch has got.
    #[value(alias = "nodeclaims")]
    Nodeclaim,
    /// What it can launch, and what holds it back.
    #[value(alias = "nodepools")]
    Nodepool,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi explain pod shop/web-5d9c7-x2k4p
  karpenter-capi explain node demo-default-8f3k2 -o json
  karpenter-capi explain nodepool default -f examples/cluster.yaml -f examples/nodepool.yaml")]
pub struct Arguments {
    /// What to explain.
    #[arg(ignore_case = true)]
    kind: Kind,
    /// Its name. A pod's may be NAMESPACE/NAME.
    name: String,
    /// A pod's namespace.
    #[arg(short, long, value_name = "NAMESPACE", default_value = "default")]
    namespace: String,
    /// Read these files, folders or - as `plan` does, and no cluster.
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The form of the output.
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let policy = Policy { leaves_slack: arguments.files.is_empty(), ..arguments.policy.policy()? };
    let (index, warnings) = if arguments.files.is_empty() {
        let survey = arguments.connection.survey(policy.clone())?;
        survey.workload?;
        (survey.index, survey.unreadable.iter().map(ToString::to_string).collect())
    } else {
        let loaded = files::read(&arguments.files)?
            .load(&Setting { cluster: arguments.connection.cluster.clone(), region: None })?;
        (loaded.index, loaded.warnings)
    };
    warnings.iter().for_each(|warning: &String| tell("warning", warning));
    let name = arguments.name.as_str();
    let (namespace, pod) = name.split_once('/').unwrap_or((&arguments.namespace, name));
    let (pod, now) = (NamespacedName::new(namespace, pod), jiff::Timestamp::now());
    let question = match arguments.kind {
        Kind::Pod => Question::Pod(&pod),
        Kind::Node => Question::Node(name),
        Kind::Nodeclaim => Question::Claim(name),
        Kind::Nodepool => Question::Pool(name),
    };
    let answer = Asking { index: &index, policy: &policy, now }
        .explain(question)
        .map_err(|it| InputError(it.to_string()))?;
    match arguments.output {
        Format::Text => {
            print(|out| out.write_all(report::explanation::render(&answer, now).as_bytes()))?
        }
        Format::Json => print_json(&answer)?,
    }
    Ok(ExitCode::SUCCESS)
}
