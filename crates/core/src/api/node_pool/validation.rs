//! Validation of a NodePool, which may come from a file that no API server has checked.

use super::{BudgetSpec, ClaimTemplate, NodePoolSpec};
use crate::{
    api::{
        node_claim::{NodeClassRef, validate_taints},
        requirement::{self, ParentKind},
    },
    model::{
        FieldError,
        budget::{Budget, Window},
        duration::Period,
        keys, labels,
        quantity::NODES,
    },
};

/// This is twice the nodes that Kubernetes supports, so a larger number is a typing error.
const MAX_REPLICAS: i64 = 10_000;

impl NodePoolSpec {
    /// Checks everything but the disruption budgets, which [`Self::budgets`] checks.
    pub fn validate(&self) -> Result<(), FieldError> {
        self.template.validate()?;
        self.validate_weight_and_replicas()?;
        let spec = &self.template.spec;
        let field = "spec.template.spec.requirements";
        requirement::validate(&spec.requirements, field, ParentKind::NodePool)?;
        validate_taints(&spec.taints, &spec.startup_taints, "spec.template.spec")
    }

    fn validate_weight_and_replicas(&self) -> Result<(), FieldError> {
        if self.weight.is_some_and(|weight| !(1..=100).contains(&weight)) {
            return Err(FieldError::new("spec.weight", "must be from 1 to 100"));
        }
        let Some(replicas) = self.replicas else { return Ok(()) };
        if replicas < 0 {
            return Err(FieldError::new("spec.replicas", "must be 0 or more"));
        }
        let limit = self.limits.get(NODES).map_or(i64::MAX, |limit| limit.whole_units());
        if replicas.min(limit) > MAX_REPLICAS {
            let problem = format!("must be at most {MAX_REPLICAS}; lower it, or set limits.nodes");
            return Err(FieldError::new("spec.replicas", problem));
        }
        if self.weight.is_some() {
            return Err(FieldError::new("spec.weight", "cannot be combined with replicas"));
        }
        if self.limits.keys().any(|resource| resource != NODES) {
            return Err(FieldError::new("spec.limits", "with replicas, may limit only nodes"));
        }
        Ok(())
    }

    /// Parses the disruption budgets.
    pub fn budgets(&self) -> Result<Vec<Budget>, FieldError> {
        let mut budgets = Vec::new();
        for (index, spec) in self.disruption.budgets.iter().enumerate() {
            let error =
                |problem| FieldError::new(format!("spec.disruption.budgets[{index}]"), problem);
            budgets.push(spec.parse().map_err(error)?);
        }
        Ok(budgets)
    }
}

impl ClaimTemplate {
    /// Checks everything but the requirements and taints.
    fn validate(&self) -> Result<(), FieldError> {
        for (key, value) in self.metadata.labels.iter() {
            let error =
                |problem| FieldError::new(format!("spec.template.metadata.labels[{key}]"), problem);
            labels::check_label(key, value).map_err(error)?;
            if keys::is_restricted(key) {
                return Err(error("this label is restricted; remove it".into()));
            }
        }
        let NodeClassRef { group, kind, name } = &self.spec.node_class_ref;
        if group.is_empty() || group.contains('/') || kind.is_empty() || name.is_empty() {
            let problem = "needs a group without a version, a kind and a name";
            return Err(FieldError::new("spec.template.spec.nodeClassRef", problem));
        }
        if self.metadata.labels.len() > 100 {
            let problem = "may hold at most 100 labels";
            return Err(FieldError::new("spec.template.metadata.labels", problem));
        }
        if let Some(grace_period) = &self.spec.termination_grace_period
            && grace_period.length().is_none()
        {
            let problem = "cannot be Never; leave it out instead";
            return Err(FieldError::new("spec.template.spec.terminationGracePeriod", problem));
        }
        Ok(())
    }
}

impl BudgetSpec {
    fn parse(&self) -> Result<Budget, String> {
        let duration = self.duration.as_ref().and_then(Period::length);
        if duration.is_some_and(|duration| duration.as_secs() % 60 != 0) {
            return Err("duration must be whole minutes".into());
        }
        let window = match (&self.schedule, duration) {
            (Some(schedule), Some(duration)) => Some(Window::new(schedule, duration)?),
            (None, None) => None,
            _ => return Err("schedule and duration go together; set both or neither".into()),
        };
        Ok(Budget { nodes: self.nodes.parse()?, reasons: self.reasons.clone(), window })
    }
}
