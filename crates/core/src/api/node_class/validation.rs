//! Validation of a ClusterAPINodeClass, which may come from a file that no API server has checked.

use super::{Kubelet, NodeClassSpec, Threshold};
use crate::{
    api::kind::CAPI_GROUP,
    model::{FieldError, labels, names::is_dns_subdomain},
};

const RESERVABLE_RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];
const EVICTION_SIGNALS: [&str; 6] = [
    "memory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "pid.available",
];

impl NodeClassSpec {
    pub fn validate(&self) -> Result<(), FieldError> {
        self.validate_template_refs()?;
        self.validate_version()?;
        self.kubelet.validate()?;
        self.validate_images()?;
        self.validate_capacity_reservations()?;
        self.validate_failure_rules()
    }

    fn validate_template_refs(&self) -> Result<(), FieldError> {
        if self.infrastructure_template_ref.is_none() && self.bootstrap_template_ref.is_none() {
            return Ok(());
        }
        let references = [
            ("spec.infrastructureTemplateRef", &self.infrastructure_template_ref),
            ("spec.bootstrapTemplateRef", &self.bootstrap_template_ref),
        ];
        for (field, reference) in references {
            let Some(reference) = reference else {
                let problem = "is missing; the two template references go together";
                return Err(FieldError::new(field, problem));
            };
            let is_valid = reference.group_kind(CAPI_GROUP).group.ends_with(CAPI_GROUP)
                && reference.kind.ends_with("Template")
                && is_dns_subdomain(&reference.name);
            if !is_valid {
                let problem = "must name a Cluster API template by group, kind and name";
                return Err(FieldError::new(field, problem));
            }
        }
        if !self.scalable_resource_selector.is_empty() {
            let problem = "excludes the template references; keep one";
            return Err(FieldError::new("spec.scalableResourceSelector", problem));
        }
        Ok(())
    }

    fn validate_version(&self) -> Result<(), FieldError> {
        if let Some(version) = &self.version
            && !version.bytes().all(|b| b.is_ascii_alphanumeric() || b".+-".contains(&b))
        {
            let problem = "is not a version; write one such as v1.34.3";
            return Err(FieldError::new("spec.version", problem));
        }
        Ok(())
    }

    fn validate_images(&self) -> Result<(), FieldError> {
        for (index, image) in self.images.iter().enumerate() {
            if !image.hyper_v_generations.iter().all(|generation| matches!(generation, 1 | 2)) {
                let field = format!("spec.images[{index}].hyperVGenerations");
                return Err(FieldError::new(field, "use 1, 2 or both"));
            }
        }
        Ok(())
    }

    fn validate_capacity_reservations(&self) -> Result<(), FieldError> {
        for (index, reservation) in self.capacity_reservations.iter().enumerate() {
            if let Some(zone) = &reservation.zone
                && let Err(problem) = labels::check_value(zone)
            {
                let field = format!("spec.capacityReservations[{index}].zone");
                return Err(FieldError::new(field, problem));
            }
        }
        Ok(())
    }

    fn validate_failure_rules(&self) -> Result<(), FieldError> {
        let Some(profile) = &self.infrastructure_profile else { return Ok(()) };
        for (index, rule) in profile.failures.iter().enumerate() {
            if rule.code.iter().chain(&rule.says).all(String::is_empty) {
                let field = format!("spec.infrastructureProfile.failures[{index}]");
                return Err(FieldError::new(field, "would match every error; set code or says"));
            }
        }
        Ok(())
    }
}

impl Kubelet {
    fn validate(&self) -> Result<(), FieldError> {
        if self.max_pods.is_some_and(|pods| pods < 1) {
            return Err(FieldError::new("spec.kubelet.maxPods", "must be 1 or more"));
        }
        for resource in self.kube_reserved.keys() {
            check_kubelet_key("kubeReserved", resource, &RESERVABLE_RESOURCES)?;
        }
        for resource in self.system_reserved.keys() {
            check_kubelet_key("systemReserved", resource, &RESERVABLE_RESOURCES)?;
        }
        for (signal, threshold) in self.eviction_hard.iter() {
            check_kubelet_key("evictionHard", signal, &EVICTION_SIGNALS)?;
            if let Err(problem) = threshold.parse::<Threshold>() {
                let field = format!("spec.kubelet.evictionHard[{signal}]");
                return Err(FieldError::new(field, problem));
            }
        }
        Ok(())
    }
}

fn check_kubelet_key(field: &str, key: &str, known: &[&str]) -> Result<(), FieldError> {
    if known.contains(&key) {
        return Ok(());
    }
    Err(FieldError::new(
        format!("spec.kubelet.{field}[{key}]"),
        format!("is unknown; use {}", known.join(", ")),
    ))
}
