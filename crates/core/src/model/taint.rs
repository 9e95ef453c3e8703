//! Taints and tolerations.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Text, keys};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taint {
    pub key: Text,
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub value: Text,
    pub effect: Effect,
    /// The time is kept so that rewriting a Node's list leaves other people's taints as they were.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_added: Option<Text>,
}

impl Taint {
    pub fn new(key: &str, effect: Effect) -> Self {
        Self { key: key.into(), value: Text::default(), effect, time_added: None }
    }

    pub fn disrupted() -> Self {
        Self::new(keys::DISRUPTED_TAINT, Effect::NoSchedule)
    }

    /// The taint that `spec.unschedulable` amounts to for kube-scheduler.
    pub fn cordoned() -> Self {
        Self::new("node.kubernetes.io/unschedulable", Effect::NoSchedule)
    }

    /// Some agents tolerate a cordon, but hardly any this effect. They then prefer other nodes.
    pub fn migrating() -> Self {
        Self::new(keys::MIGRATION, Effect::PreferNoSchedule)
    }

    pub fn unregistered() -> Self {
        Self::new(keys::UNREGISTERED_TAINT, Effect::NoExecute)
    }

    /// Whether both have the same key and effect. A Node can have only one such taint.
    pub fn collides_with(&self, other: &Self) -> bool {
        self.key == other.key && self.effect == other.effect
    }

    /// Whether this taint is removed in the normal course of starting a node.
    pub fn is_transient(&self) -> bool {
        match self.key.as_str() {
            "node.kubernetes.io/not-ready"
            | keys::UNREGISTERED_TAINT
            | keys::HOLD_TAINT
            | keys::CAPI_UNINITIALIZED_TAINT => true,
            "node.kubernetes.io/unreachable" | "node.cloudprovider.kubernetes.io/uninitialized" => {
                self.effect == Effect::NoSchedule
            }
            key => key.starts_with("readiness.k8s.io/"),
        }
    }

    /// Whether Kubernetes, the cloud controller, Cluster API or we set this taint, for a state of the
    /// node.
    pub fn reports_node_state(&self) -> bool {
        let domains = ["node.kubernetes.io", "node.cloudprovider.kubernetes.io", "karpenter.sh"];
        self.is_transient()
            || domains.contains(&keys::domain(&self.key))
            || keys::in_domain(&self.key, "cluster.x-k8s.io")
    }

    pub fn is_tolerated(&self, tolerations: &[Toleration]) -> bool {
        tolerations.iter().any(|toleration| toleration.tolerates(self))
    }

    /// Whether the taint stops a pod with these tolerations from being scheduled.
    pub fn blocks_scheduling(&self, tolerations: &[Toleration]) -> bool {
        self.effect != Effect::PreferNoSchedule && !self.is_tolerated(tolerations)
    }
}

/// Appends the taints whose key and effect are not there yet.
pub fn merge<'a>(into: &mut Vec<Taint>, taints: impl IntoIterator<Item = &'a Taint>) {
    for taint in taints {
        if !into.iter().any(|existing| existing.collides_with(taint)) {
            into.push(taint.clone());
        }
    }
}

impl std::str::FromStr for Taint {
    type Err = serde_json::Error;

    /// Reads `key=value:Effect`, as kubelets take it.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (pair, effect) = text.trim().rsplit_once(':').unwrap_or((text, ""));
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let effect = Effect::deserialize(serde_json::Value::from(effect))?;
        Ok(Self { value: value.into(), ..Self::new(key, effect) })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{:?}", self.key, self.value, self.effect)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize)]
pub enum TolerationOperator {
    #[default]
    #[serde(alias = "")]
    Equal,
    Exists,
    Gt,
    Lt,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize)]
pub enum ToleratedEffect {
    #[default]
    #[serde(rename = "")]
    Any,
    #[serde(untagged)]
    Only(Effect),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize)]
#[serde(default)]
pub struct Toleration {
    pub key: Text,
    pub operator: TolerationOperator,
    pub value: Text,
    pub effect: ToleratedEffect,
}

impl Toleration {
    fn tolerates(&self, taint: &Taint) -> bool {
        if self.effect != ToleratedEffect::Any && self.effect != ToleratedEffect::Only(taint.effect)
        {
            return false;
        }
        if !self.key.is_empty() && self.key != taint.key {
            return false;
        }
        let numbers = || taint.value.parse::<i64>().ok().zip(self.value.parse::<i64>().ok());
        match self.operator {
            TolerationOperator::Equal => self.value == taint.value,
            TolerationOperator::Exists => true,
            TolerationOperator::Gt => numbers().is_some_and(|(value, bound)| value > bound),
            TolerationOperator::Lt => numbers().is_some_and(|(value, bound)| value < bound),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tolerations_match_as_in_kubernetes() {
        let taint = Taint { value: "5".into(), ..Taint::new("sla", Effect::NoSchedule) };
        let cases = [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "sla", "value": "5", "effect": ""}), true),
            (json!({"key": "sla"}), false),
            (json!({"key": "other", "operator": "Exists"}), false),
            (json!({"key": "sla", "operator": "Exists", "effect": "NoExecute"}), false),
            (json!({"key": "sla", "operator": "Gt", "value": "4", "effect": "NoSchedule"}), true),
            (json!({"key": "sla", "operator": "Lt", "value": "5"}), false),
        ];
        for (toleration, expected) in cases {
            let parsed = serde_json::from_value(toleration.clone()).unwrap();
            assert_eq!(taint.is_tolerated(&[parsed]), expected, "{toleration}");
        }
    }
}
