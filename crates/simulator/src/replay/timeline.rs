//! The file that says what happens to a cluster's workloads over time.

use std::{collections::BTreeSet, time::Duration};

use karpenter_capi_core::{
    api::kind::{GroupKind, Kind},
    capi::inventory::text,
    model::{FieldError, names::NamespacedName},
    state::{
        fact::typed,
        manifest::{InputError, MAX_FILE_BYTES, Manifests, decode_text},
    },
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

/// A pod with this annotation succeeds once it has run for that many seconds.
pub const RUNS_FOR: &str = "bench.example.com/runs-for";
pub const MAX_LENGTH: Duration = Duration::from_hours(35 * 24);
/// No workload may ask for more pods, so that a typing error cannot take all memory.
const MAX_REPLICAS: u64 = 100_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with seconds, setup and steps")]
struct File<'a> {
    seconds: f64,
    region: Option<String>,
    #[serde(default)]
    setup: Vec<Value>,
    #[serde(borrow)]
    steps: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with at, and with apply or delete")]
struct WrittenStep {
    at: f64,
    apply: Option<Value>,
    delete: Option<Value>,
}

pub enum Change {
    Apply(Value),
    Delete(Value),
}

pub struct Step {
    pub at: Duration,
    /// The step as it was written. As trees of values, a week's steps would take gigabytes.
    written: Box<RawValue>,
}

impl Step {
    pub fn change(&self) -> Option<Change> {
        let WrittenStep { apply, delete, .. } = serde_json::from_str(self.written.get()).ok()?;
        apply.map(Change::Apply).or(delete.map(Change::Delete))
    }
}

pub struct Timeline {
    pub length: Duration,
    /// The region of the cluster that was recorded.
    pub region: Option<String>,
    /// The objects that exist from the start.
    pub setup: Vec<Value>,
    /// The steps are in the order of their times.
    pub steps: Vec<Step>,
    pub warnings: BTreeSet<String>,
}

pub fn group_kind(object: &Value) -> GroupKind {
    let field = |name: &str| text(&object[name]).unwrap_or_default();
    GroupKind::from_api_version(field("apiVersion"), field("kind"))
}

/// The object's name, in the namespace `default` if it needs one and has none.
pub fn key_of(object: &Value) -> NamespacedName {
    let metadata = &object["metadata"];
    let is_namespaced = Kind::find(&group_kind(object)).is_none_or(Kind::is_namespaced);
    let namespace = text(&metadata["namespace"]).unwrap_or("default");
    let name = text(&metadata["name"]).or(text(&metadata["generateName"])).unwrap_or_default();
    NamespacedName::new(if is_namespaced { namespace } else { "" }, name)
}

pub fn runs_for(pod_metadata: &Value) -> Result<Option<Duration>, FieldError> {
    let Some(written) = text(&pod_metadata["annotations"][RUNS_FOR]) else { return Ok(None) };
    match written.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()) {
        // Pods that ended at once would follow each other without time passing.
        Some(span) => Ok(Some(span.clamp(Duration::from_secs(1), MAX_LENGTH))),
        None => Err(FieldError::new(RUNS_FOR, format!("{written:?} is not a number of seconds"))),
    }
}

/// Checks an object as `plan` does, and for what only a simulation needs.
pub fn check_object(
    place: &str,
    object: &Value,
    warnings: &mut BTreeSet<String>,
) -> Result<(), InputError> {
    let title = format!("{place} ({} {})", group_kind(object).kind, key_of(object).name());
    let invalid = |error: FieldError| InputError(format!("{title}: {error}"));
    if !object.is_object() {
        return Err(InputError(format!("{place}: it is not a Kubernetes object")));
    }
    if object["items"].is_array() {
        return Err(InputError(format!("{place}: it is a list; give each of its items by itself")));
    }
    for warning in Manifests::check(&title, object.clone()).map_err(invalid)? {
        // Thousands of steps may have the same mistake.
        let problem = warning.strip_prefix(&title).unwrap_or(&warning);
        if !warnings.iter().any(|known| known.ends_with(problem)) {
            warnings.insert(warning);
        }
    }
    if object["kind"] != "Pod"
        && !object["metadata"]["annotations"][RUNS_FOR].is_null()
        && object["spec"]["template"]["metadata"]["annotations"][RUNS_FOR].is_null()
    {
        let problem = "is read from pods; move it to spec.template.metadata.annotations";
        return Err(invalid(FieldError::new(RUNS_FOR, problem)));
    }
    runs_for(&object["metadata"]).map_err(invalid)?;
    runs_for(&object["spec"]["template"]["metadata"]).map_err(invalid)?;
    for field in ["replicas", "parallelism"] {
        if object["spec"][field].as_u64() > Some(MAX_REPLICAS) {
            let problem = format!("is above the limit of {MAX_REPLICAS}; lower it");
            return Err(invalid(FieldError::new(format!("spec.{field}"), problem)));
        }
    }
    Ok(())
}

fn read_step(
    place: &str,
    written: &RawValue,
    warnings: &mut BTreeSet<String>,
) -> Result<Step, InputError> {
    let invalid = |problem: &str| InputError(format!("{place}: {problem}"));
    let WrittenStep { at, apply, delete } =
        typed(written).map_err(|error| invalid(&error.to_string()))?;
    match (apply, delete) {
        (Some(object), None) => check_object(&format!("{place}.apply"), &object, warnings)?,
        (None, Some(object)) => {
            let fields = [&object["apiVersion"], &object["kind"], &object["metadata"]["name"]];
            if !fields.into_iter().all(Value::is_string) {
                return Err(invalid("delete needs an apiVersion, a kind and a metadata.name"));
            }
        }
        _ => return Err(invalid("give the step either apply or delete")),
    }
    let at = Duration::try_from_secs_f64(at)
        .map_err(|_| invalid("at must be the number of seconds since the start"))?;
    Ok(Step { at, written: written.to_owned() })
}

impl Timeline {
    pub fn read(file: &str, bytes: &[u8]) -> Result<Self, InputError> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(InputError::too_large(file));
        }
        let text = decode_text(file, bytes)?;
        let File { seconds, region, setup, steps: written } =
            serde_json::from_str(&text).map_err(|error| {
                InputError(format!("{file}: it is not a timeline in JSON: {error}"))
            })?;
        let length = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        if length < Duration::from_secs(1) || length > MAX_LENGTH {
            let most = MAX_LENGTH.as_secs();
            return Err(InputError(format!("{file}: seconds must be from 1 to {most}")));
        }
        let mut warnings = BTreeSet::new();
        for (at, object) in setup.iter().enumerate() {
            check_object(&format!("{file}: setup[{at}]"), object, &mut warnings)?;
        }
        let mut steps = Vec::new();
        for (at, step) in written.into_iter().enumerate() {
            steps.push(read_step(&format!("{file}: steps[{at}]"), step, &mut warnings)?);
        }
        steps.sort_by_key(|step| step.at);
        if steps.last().is_some_and(|step| step.at > length) {
            warnings.insert(format!("{file}: the steps after second {seconds} are not played"));
        }
        Ok(Self { length, region, setup, steps, warnings })
    }
}
