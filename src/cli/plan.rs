//! `karpenter-capi plan`.

use std::{path::PathBuf, process::ExitCode, time::Instant};

use clap::{Args, ValueEnum};
use karpenter_capi_core::{
    catalog::azure,
    model::{Text, keys, names::NamespacedName},
    state::{
        index::Index,
        manifest::{Deletion, InputError, Manifests, Setting},
        snapshot::{NodeView, Policy, Purpose},
    },
};
use karpenter_capi_planner::{
    disrupt::{preview::preview, risks::RiskKind},
    plan,
};

use super::{
    connection::ConnectionFlags,
    exit_code, files,
    objects::parse_kind,
    output::{print, print_data, print_json, print_message, print_warnings},
    policy::PolicyFlags,
};
use crate::report::{self, Report, counted, preview::Changes};

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
    Html,
}

#[derive(Clone, Copy, ValueEnum)]
enum PlanFormat {
    Table,
    Json,
    Html,
    /// For a comment on a pull request.
    Markdown,
}

#[derive(Clone, Copy, ValueEnum)]
enum Failure {
    /// A pod would have no node, or keeps a node from being replaced for lack of one.
    Stranded,
    /// A workload moves from on-demand to spot nodes.
    Spot,
    /// A workload with one replica is restarted.
    Restart,
    /// A limit or a ceiling is below what is in use.
    Limit,
    /// The bill rises.
    Price,
}

impl Failure {
    fn is_in(self, report: &Report) -> bool {
        let changes = report.changes.as_ref();
        let has = |kind| changes.iter().flat_map(|it| &it.risks).any(|risk| risk.kind == kind);
        match self {
            Self::Stranded => !report.unschedulable.is_empty() || has(RiskKind::Stranded),
            Self::Spot => has(RiskKind::MovedToSpot),
            Self::Restart => has(RiskKind::SingleReplicaRestarted),
            Self::Limit => has(RiskKind::LimitBelowUse),
            Self::Price => changes.map_or(report.still_to_pay_per_hour.0, Changes::increase).0 > 0,
        }
    }
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi plan -f examples/nodepool.yaml examples/workload.yaml --region westeurope
  karpenter-capi plan --live -f new-pool.yaml
  karpenter-capi plan --live --delete nodepool/old -o markdown --fail-on stranded,spot
  karpenter-capi plan -f manifests/ -o html > plan.html")]
pub struct Arguments {
    /// The manifests to plan for. Each is a YAML or JSON file, a folder, or - for standard input.
    #[arg(
        short = 'f',
        long = "filename",
        value_name = "FILE",
        num_args = 1..,
        required_unless_present = "live"
    )]
    files: Vec<PathBuf>,
    /// Plan for the live cluster, as it would be with the files applied. Nothing is written.
    #[arg(long, conflicts_with = "region")]
    live: bool,
    /// The Azure region whose prices are used, if the files hold no Cluster [default: the region of
    /// the Nodes, or else eastus].
    #[arg(long, value_parser = parse_known_region)]
    region: Option<Text>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: PlanFormat,
    /// The namespace of the objects that name none.
    #[arg(short, long, value_name = "NAMESPACE", default_value = "default")]
    namespace: Text,
    /// Plan as if these objects were deleted. Each is KIND/NAME or KIND/NAMESPACE/NAME.
    #[arg(long, value_name = "OBJECT", num_args = 1..)]
    delete: Vec<String>,
    /// Exit with code 1 if any pod cannot be scheduled, now or once its node is replaced.
    #[arg(long)]
    fail_on_unschedulable: bool,
    /// Exit with code 1 if the plan shows any of these, separated by commas.
    #[arg(long, value_name = "RISKS", value_delimiter = ',')]
    fail_on: Vec<Failure>,
    #[command(flatten)]
    policy: PolicyFlags,
    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn parse_known_region(text: &str) -> Result<Text, String> {
    let region = azure::region_name(text);
    if !azure::regions().any(|known| known == region) {
        let known: Vec<_> = azure::regions().collect();
        return Err(format!("the built-in catalog has only these regions: {}", known.join(", ")));
    }
    Ok(region)
}

impl Arguments {
    fn deletion(&self, object: &str) -> Result<Deletion, InputError> {
        let invalid = |problem| InputError(format!("--delete {object}: {problem}"));
        let (kind, name) =
            object.split_once('/').ok_or_else(|| invalid("write KIND/NAME".into()))?;
        let kind = parse_kind(kind, &Deletion::KINDS).map_err(invalid)?;
        let (namespace, name) = name.split_once('/').unwrap_or((&self.namespace, name));
        let namespace = if kind.is_namespaced() { namespace } else { "" };
        Ok(Deletion { kind, name: NamespacedName::new(namespace, name) })
    }

    /// Lays the files and the deletions over `manifests`.
    fn apply_to(&self, mut manifests: Manifests) -> Result<Manifests, InputError> {
        manifests.namespace = Some(self.namespace.clone());
        manifests.deletions =
            self.delete.iter().map(|it| self.deletion(it)).collect::<Result<_, _>>()?;
        files::read_into(manifests, &self.files)
    }
}

/// The cluster to plan for.
struct PlanInput {
    index: Index,
    warnings: Vec<String>,
    /// When the reading of files and servers ended. The reported planning time starts here.
    started: Instant,
}

impl PlanInput {
    fn load(manifests: Manifests, setting: &Setting) -> anyhow::Result<Self> {
        let started = Instant::now();
        let loaded = manifests.load(setting)?;
        Ok(Self { index: loaded.index, warnings: loaded.warnings, started })
    }

    fn read(arguments: &Arguments, policy: &Policy) -> anyhow::Result<Self> {
        let mut setting = Setting {
            cluster: arguments.connection.cluster.clone(),
            region: arguments.region.clone(),
        };
        if !arguments.live {
            return Self::load(arguments.apply_to(Manifests::default())?, &setting);
        }
        let survey = arguments.connection.survey(policy.clone())?;
        survey.workload?;
        let unreadable: Vec<_> = survey.unreadable.iter().map(ToString::to_string).collect();
        if arguments.files.is_empty() && arguments.delete.is_empty() {
            return Ok(Self { index: survey.index, warnings: unreadable, started: Instant::now() });
        }
        setting.cluster =
            Some(NamespacedName::new(&survey.index.inventory.namespace, &survey.cluster?));
        let manifests = arguments.apply_to(Manifests::over(survey.index))?;
        let input = Self::load(manifests, &setting)?;
        Ok(Self { warnings: [unreadable, input.warnings].concat(), ..input })
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let policy = Policy { leaves_slack: arguments.live, ..arguments.policy.policy()? };
    let PlanInput { index, warnings, started } = PlanInput::read(arguments, &policy)?;
    let now = jiff::Timestamp::now();
    let snapshot = index.snapshot(&policy, Purpose::Provisioning, now);
    let plan = plan::plan(&snapshot);
    let currency = index.currency().to_owned();
    let mut report = Report::new(&snapshot, &plan, &currency, warnings);
    report.planning_seconds = started.elapsed().as_secs_f64();

    let is_worker = |node: &NodeView| {
        node.claim.is_none()
            && node.node_usage.reschedulable > 0
            && !node.labels.contains(keys::CONTROL_PLANE_ROLE)
    };
    let workers = snapshot.nodes.iter().filter(|node| is_worker(node)).count();
    report.changes = preview(index, &Policy { leaves_slack: true, ..policy }, now).map(Into::into);
    print_warnings(&report.warnings);
    if workers > 0 {
        let note = format!(
            "the pods on {} of other groups stay where they are; `karpenter-capi migrate` shows what \
             moving them would save",
            counted(workers, "node")
        );
        print_message("note", &note);
    }
    let write = |text: String| print_data(|out| out.write_all(text.as_bytes()));
    match arguments.output {
        PlanFormat::Table => print(|out| out.write_all(report::table::render(&report).as_bytes()))?,
        PlanFormat::Html => write(report::html::render(&report))?,
        PlanFormat::Markdown => write(report::markdown::render(&report))?,
        PlanFormat::Json => print_json(&report)?,
    }
    let mut failures = arguments
        .fail_on
        .iter()
        .copied()
        .chain(arguments.fail_on_unschedulable.then_some(Failure::Stranded));
    Ok(exit_code(failures.any(|failure| failure.is_in(&report))))
}
