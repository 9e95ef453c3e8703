//! The planning settings that `run`, `plan`, `explain` and `doctor` share.

use std::path::Path;

use clap::{ArgAction, Args, ValueEnum};
use karpenter_capi_core::{
    api::pod::SpreadConstraint,
    state::{
        fact::typed,
        manifest::{InputError, read_documents},
        snapshot::{Gates, MinValuesPolicy, Policy, PreferencePolicy},
    },
};
use serde::Deserialize;

use super::{files, output::print_message};

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "PascalCase")]
enum Preferences {
    Respect,
    Ignore,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "PascalCase")]
enum MinValues {
    Strict,
    BestEffort,
}

#[derive(Args)]
#[command(next_help_heading = "Planning")]
pub struct PolicyFlags {
    /// Whether nodes are launched to satisfy preferred affinities and ScheduleAnyway topology
    /// spread constraints.
    #[arg(long, env, value_name = "POLICY", default_value = "Respect", ignore_case = true)]
    preference_policy: Preferences,
    /// Whether a node may be launched even though it cannot meet its NodePool's minValues.
    #[arg(long, env, value_name = "POLICY", default_value = "Strict", ignore_case = true)]
    min_values_policy: MinValues,
    /// This flag of upstream's has no effect. Pods with resource claims get nodes whatever it says.
    #[arg(
        long,
        env,
        value_name = "BOOL",
        default_value = "true",
        action = ArgAction::Set,
        num_args = 0..=1,
        default_missing_value = "true"
    )]
    ignore_dra_requests: bool,
    /// Your kube-scheduler's podTopologySpread.defaultConstraints, as YAML or JSON, or as the path
    /// of a file that holds them.
    #[arg(long, env, value_name = "CONFIG")]
    scheduler_config: Option<String>,

    /// Turn features on or off with Name=true or Name=false, separated by commas. By default,
    /// SpotToSpotConsolidation is off, and ReservedCapacity, NodeOverlay, NodeRepair,
    /// StaticCapacity and CapacityBuffer are on.
    #[arg(long, env, value_name = "GATES", default_value = "", value_parser = parse_gates)]
    feature_gates: Gates,
}

/// An unknown name is no error, since upstream Karpenter has further gates and ignores such names.
fn parse_gates(text: &str) -> Result<Gates, String> {
    let mut gates = Gates::default();
    for entry in text.split(',').filter(|entry| !entry.trim().is_empty()) {
        let parsed = entry
            .split_once('=')
            .and_then(|(name, value)| Some((name.trim(), value.trim().parse().ok()?)));
        let Some((name, is_on)) = parsed else {
            return Err(format!("{entry:?} is not Name=true or Name=false"));
        };
        match name {
            "ReservedCapacity" => gates.reserved_capacity = is_on,
            "NodeOverlay" => gates.node_overlay = is_on,
            "NodeRepair" => gates.node_repair = is_on,
            "StaticCapacity" => gates.static_capacity = is_on,
            "CapacityBuffer" => gates.capacity_buffer = is_on,
            "SpotToSpotConsolidation" => gates.spot_to_spot_consolidation = is_on,
            _ => print_message(
                "warning",
                &format!(
                    "the feature gate {name:?} is unknown and is ignored; --help lists the gates"
                ),
            ),
        }
    }
    Ok(gates)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct SchedulerConfig {
    pod_topology_spread: SpreadDefaults,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct SpreadDefaults {
    default_constraints: Vec<serde_json::Map<String, serde_json::Value>>,
}

fn default_spreads(config: &str) -> Result<Vec<SpreadConstraint>, InputError> {
    const FIELDS: [&str; 7] = [
        "topologyKey",
        "maxSkew",
        "whenUnsatisfiable",
        "minDomains",
        "nodeAffinityPolicy",
        "nodeTaintsPolicy",
        "matchLabelKeys",
    ];
    let path = Path::new(config);
    let bytes = if path.is_file() { files::read_bytes(path)? } else { config.into() };
    let invalid = |problem: String| InputError(format!("--scheduler-config: {problem}"));
    let mut spreads = Vec::new();
    read_documents("--scheduler-config", &bytes, &mut |_, document| {
        let config: SchedulerConfig =
            typed(&document).map_err(|error| invalid(error.to_string()))?;
        let constraints = config.pod_topology_spread.default_constraints;
        for (position, constraint) in constraints.iter().enumerate() {
            let place = format!("podTopologySpread.defaultConstraints[{position}]");
            if let Some(field) = constraint.keys().find(|field| !FIELDS.contains(&field.as_str())) {
                return Err(invalid(format!(
                    "{place}.{field}: unknown field; use {}",
                    FIELDS.join(", ")
                )));
            }
            spreads.push(typed(constraint).map_err(|error| invalid(format!("{place}: {error}")))?);
        }
        Ok(())
    })?;
    Ok(spreads)
}

impl PolicyFlags {
    pub fn policy(&self) -> Result<Policy, InputError> {
        Ok(Policy {
            preferences: match self.preference_policy {
                Preferences::Respect => PreferencePolicy::Respect,
                Preferences::Ignore => PreferencePolicy::Ignore,
            },
            min_values: match self.min_values_policy {
                MinValues::Strict => MinValuesPolicy::Strict,
                MinValues::BestEffort => MinValuesPolicy::BestEffort,
            },
            default_spreads: match &self.scheduler_config {
                Some(config) => default_spreads(config)?,
                None => Vec::new(),
            },
            gates: self.feature_gates,
            leaves_slack: false,
        })
    }
}
