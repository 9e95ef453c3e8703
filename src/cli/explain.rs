//! `karpenter-capi explain`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;
use karpenter_capi_core::{
    api::kind::Kind,
    model::names::NamespacedName,
    state::{
        manifest::{InputError, Setting},
        snapshot::Policy,
    },
};

use super::{
    connection::ConnectionFlags,
    files,
    objects::parse_kind,
    output::{Format, print, print_json, print_warnings},
    policy::PolicyFlags,
};
use crate::{
    explain::{Asking, Question},
    report,
};

const KINDS: [Kind; 4] = [Kind::Pod, Kind::Node, Kind::NodeClaim, Kind::NodePool];

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi explain pod shop/web-5d9c7-x2k4p
  karpenter-capi explain node/demo-default-8f3k2 -o json
  karpenter-capi explain nodepool default -f examples/cluster.yaml examples/nodepool.yaml")]
pub struct Arguments {
    /// What to explain, as KIND NAME or KIND/NAME. The kinds are pod, node, nodeclaim and nodepool.
    /// A pod's name can be NAMESPACE/NAME.
    #[arg(value_name = "OBJECT", num_args = 0..=2)]
    object: Vec<String>,
    /// The namespace of the pod [default: that of the kubeconfig's context, or else default].
    #[arg(short, long, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// Read these manifests in place of a live cluster. Each is a YAML or JSON file, a folder, or -
    /// for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

/// The object that is asked about, and the files.
fn split(arguments: &Arguments) -> Result<(Kind, String, Vec<PathBuf>), InputError> {
    let mut words = arguments.object.clone();
    let mut files = arguments.files.clone();
    // In `-f a b pod web`, the words after the files are taken for files too.
    let is_object =
        |word: &str| parse_kind(word.split('/').next().unwrap_or_default(), &KINDS).is_ok();
    if !words.first().is_some_and(|word| is_object(word))
        && let Some(at) =
            files.iter().rposition(|it| it.to_str().is_some_and(is_object) && !it.is_file())
    {
        let has_name = !words.is_empty() || files[at].components().count() > 1;
        let end = if has_name { at + 1 } else { (at + 2).min(files.len()) };
        words.splice(..0, files.drain(at..end).map(|it| it.display().to_string()));
    }
    let usage =
        || InputError("name what to explain, such as `pod shop/web` or `nodepool/default`".into());
    let (kind, name) = match &words[..] {
        [both] => both.split_once('/').ok_or_else(usage)?,
        [kind, name] => (kind.as_str(), name.as_str()),
        _ => return Err(usage()),
    };
    Ok((parse_kind(kind, &KINDS).map_err(InputError)?, name.into(), files))
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let (kind, name, files) = split(arguments)?;
    let policy = Policy { leaves_slack: files.is_empty(), ..arguments.policy.policy()? };
    let (index, warnings) = if files.is_empty() {
        let survey = arguments.connection.survey(policy.clone())?;
        survey.workload?;
        (survey.index, survey.unreadable.iter().map(ToString::to_string).collect())
    } else {
        let setting = Setting { cluster: arguments.connection.cluster.clone(), region: None };
        let loaded = files::read(&files)?.load(&setting)?;
        (loaded.index, loaded.warnings)
    };
    print_warnings(&warnings);
    let name = name.as_str();
    let pod = match (name.split_once('/'), &arguments.namespace) {
        (Some((namespace, name)), _) => NamespacedName::new(namespace, name),
        (None, Some(namespace)) => NamespacedName::new(namespace, name),
        (None, None) => {
            let of_context = files.is_empty().then(|| arguments.connection.namespace()).flatten();
            let in_context = of_context.map(|namespace| NamespacedName::new(&namespace, name));
            let found = in_context.filter(|key| index.pods.contains_key(key));
            found.unwrap_or_else(|| NamespacedName::new("default", name))
        }
    };
    let now = jiff::Timestamp::now();
    let question = match kind {
        Kind::Pod => Question::Pod(&pod),
        Kind::Node => Question::Node(name),
        Kind::NodeClaim => Question::Claim(name),
        _ => Question::Pool(name),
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
