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
    connection::ConnectionFlags,
    files,
    output::{Format, print, print_json, print_warnings},
    policy::PolicyFlags,
};
use crate::{
    explain::{Asking, Question},
    report,
};

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// Why the pod is pending.
    #[value(alias = "pods", alias = "po")]
    Pod,
    /// Why the node has its size, and why it still exists.
    #[value(alias = "nodes", alias = "no")]
    Node,
    /// How far the NodeClaim's launch has got, why it has its size, and why it still exists.
    #[value(alias = "nodeclaims")]
    Nodeclaim,
    /// What the NodePool can launch, and what holds it back.
    #[value(alias = "nodepools")]
    Nodepool,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi explain pod shop/web-5d9c7-x2k4p
  karpenter-capi explain node demo-default-8f3k2 -o json
  karpenter-capi explain nodepool default -f examples/cluster.yaml -f examples/nodepool.yaml")]
pub struct Arguments {
    /// The kind of object to explain.
    #[arg(ignore_case = true)]
    kind: Kind,
    /// The name of the object. For a pod, you can also write NAMESPACE/NAME.
    name: String,
    /// The namespace of the pod.
    #[arg(short, long, value_name = "NAMESPACE", default_value = "default")]
    namespace: String,
    /// Read these manifests in place of a live cluster. Each is a YAML or JSON file, a folder, or -
    /// for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The output format.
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
        let setting = Setting { cluster: arguments.connection.cluster.clone(), region: None };
        let loaded = files::read(&arguments.files)?.load(&setting)?;
        (loaded.index, loaded.warnings)
    };
    print_warnings(&warnings);
    let name = arguments.name.as_str();
    let (namespace, pod_name) = name.split_once('/').unwrap_or((&arguments.namespace, name));
    let pod = NamespacedName::new(namespace, pod_name);
    let now = jiff::Timestamp::now();
    let question = match arguments.kind {
        Kind::Pod => Question::Pod(&pod),
        Kind::Node => Question::Node(name),
        Kind::Nodeclaim => Question::Claim(name),
        Kind::Nodepool => Question::Pool(name),
    };
    let answer = Asking { index: &index, policy: &policy, now }
        .explain(question)
        .map_err(|error| InputError(error.to_string()))?;
    match arguments.output {
        Format::Text => {
            let text = report::explanation::render(&answer, now);
            print(|out| out.write_all(text.as_bytes()))?;
        }
        Format::Json => print_json(&answer)?,
    }
    Ok(ExitCode::SUCCESS)
}
