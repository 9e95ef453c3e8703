//! For this crate's own tests, benchmarks and fuzz targets. It is no API, and changes without notice.

use std::time::Duration;

use karpenter_capi_core::{
    model::{
        duration::{Period, parse_go},
        quantity::Amount,
    },
    state::{
        manifest::{Loaded, Manifests, Selection, Setting},
        snapshot::{Policy, Purpose},
    },
};
use karpenter_capi_engine::metrics::{Metric, Per};
use karpenter_capi_planner::{
    disrupt::{Horizon, pipeline::Pipeline},
    plan::PlacedOn,
};
use serde_json::{Value, json};

use crate::report::Report;

pub use crate::cli::command;

pub fn crds() -> Vec<Value> {
    karpenter_capi_core::api::crds().iter().map(|crd| json!(crd)).collect()
}

/// Each metric's name without its prefix, its type, its labels as Markdown, and its help.
pub fn metric_table() -> Vec<[String; 4]> {
    let row = |metric: &Metric| {
        let definition = metric.definition();
        let shared: Vec<_> = match definition.per {
            Per::Cluster => Vec::new(),
            Per::Node => ["node_name", "managed"]
                .into_iter()
                .chain(karpenter_capi_engine::metrics::NODE_LABELS.map(|it| it.0))
                .collect(),
            Per::Pod | Per::WaitingPod => vec!["name", "namespace"],
        };
        let labels: Vec<_> =
            shared.iter().chain(definition.labels).map(|label| format!("`{label}`")).collect();
        let form = karpenter_capi_engine::metrics::type_of(definition.form);
        [definition.name.into(), form.into(), labels.join(", "), definition.help.into()]
    };
    Metric::ALL.iter().map(row).collect()
}

fn load(manifests: &[u8]) -> Result<Loaded, String> {
    let mut read = Manifests::default();
    read.read("input", manifests, Selection::Named)
        .and_then(|()| read.load(&Setting::default()))
        .map_err(|error| error.0)
}

/// Times several searches for a consolidation in one cluster, and says what they find.
pub fn time_decisions(manifests: &[u8], runs: usize) -> Result<(Vec<Duration>, String), String> {
    let pipeline = Pipeline {
        index: &load(manifests)?.index,
        policy: &Policy { leaves_slack: true, ..Policy::default() },
        horizon: Horizon::Eventually,
        now: jiff::Timestamp::UNIX_EPOCH,
    };
    let mut times = Vec::new();
    let mut found = String::new();
    for _ in 0..runs {
        let started = std::time::Instant::now();
        let shortlist = pipeline.shortlist(&pipeline.stored_budgets(), |candidates| {
            candidates.nodes.retain(|node| !node.is_empty);
        });
        let result = shortlist.simulation.map(|it| it.find_moves()).unwrap_or_default();
        found = result
            .moves
            .first()
            .map_or("no move".into(), |it| it.summary(karpenter_capi_core::model::price::DOLLAR));
        times.push(started.elapsed());
    }
    Ok((times, found))
}

/// What `plan -o json` prints, and under `order` each placement as `[pod, node name or claim index]`.
pub fn plan(manifests: &[u8]) -> Result<Value, String> {
    let loaded = load(manifests)?;
    let snapshot = loaded.index.snapshot(
        &Policy::default(),
        Purpose::Provisioning,
        jiff::Timestamp::UNIX_EPOCH,
    );
    let plan = karpenter_capi_planner::plan::plan(&snapshot);
    let mut report = json!(Report::new(&snapshot, &plan, loaded.index.currency(), loaded.warnings));
    let order = plan.placements.iter().map(|(pod, target)| match target {
        PlacedOn::Existing(node) => json!([snapshot.pods[*pod].name, snapshot.nodes[*node].name()]),
        PlacedOn::New(claim) => json!([snapshot.pods[*pod].name, claim]),
    });
    report["order"] = order.collect();
    Ok(report)
}

/// Whether the bytes are a manifest that `plan` would go on to work with.
pub fn reads_as_manifest(bytes: &[u8]) -> bool {
    Manifests::default().read("input", bytes, Selection::Named).is_ok()
}

/// In thousandths, and written out again.
pub fn quantity(text: &str) -> Option<(i64, String)> {
    text.parse().ok().map(|amount: Amount| (amount.0, amount.to_string()))
}

/// As Go's syntax has it, and as Karpenter's API does.
pub fn durations(text: &str) -> [Option<Duration>; 2] {
    [parse_go(text), text.parse::<Period>().ok().and_then(|period| period.length())]
}

/// The files of `crds/`, by name.
pub fn crd_files() -> Result<Vec<(String, String)>, String> {
    let file = |crd: &_| {
        let crd: Value = json!(crd);
        let group = crd["spec"]["group"].as_str();
        let plural = crd["spec"]["names"]["plural"].as_str();
        let yaml = serde_saphyr::to_string(&crd).map_err(|error| error.to_string())?;
        let header =
            "# Generated from crates/core/src/api. To update: UPDATE_EXPECT=1 cargo test crds\n";
        Ok((
            format!("{}_{}.yaml", group.unwrap_or_default(), plural.unwrap_or_default()),
            format!("{header}{yaml}"),
        ))
    };
    karpenter_capi_core::api::crds().iter().map(file).collect()
}
