//! Reads the vCPU quotas from the output of `az vm list-usage`.

use std::collections::BTreeSet;

use super::{
    Diagnostics, Export,
    export::{field, number, text},
};
use crate::{
    api::catalog::{CapacityType, Quota},
    catalog::quota_family,
    model::Text,
};

pub fn read(
    export: &Export,
    families: &BTreeSet<Text>,
    diagnostics: &mut Diagnostics,
) -> Result<Vec<Quota>, String> {
    export.warn_if_incomplete(diagnostics);
    let mut quotas = Vec::new();
    let mut missing_families = families.clone();
    for row in export.rows("limit", "az vm list-usage")? {
        let name = text(field(row, "name"), "value");
        let normalized = quota_family(name);
        let (capacity_type, family) = if normalized == "cores" {
            (CapacityType::OnDemand, None)
        } else if normalized == "lowprioritycores" {
            (CapacityType::Spot, None)
        } else if missing_families.remove(&normalized) {
            (CapacityType::OnDemand, Some(name.into()))
        } else {
            continue;
        };
        let limit = number(field(row, "limit"));
        let used = number(field(row, "currentValue"));
        let (Some(limit), Some(used)) = (limit, used) else {
            return Err(format!(
                "{}: {name}: limit and currentValue must be numbers of 0 or more",
                export.file
            ));
        };
        quotas.push(Quota { capacity_type, family, limit: limit as i64, used: used as i64 });
    }
    quotas.sort_by_key(|quota| (quota.family.as_deref().map(quota_family), quota.capacity_type));
    if quotas.iter().all(|quota| quota.family.is_some()) {
        diagnostics.warnings.push(format!(
            "{}: the export is incomplete: it lacks the regional total, cores",
            export.file
        ));
    }
    if !missing_families.is_empty() {
        diagnostics.notes.push(format!(
            "quota families that the export lacks, and that are taken to have no limit: {}",
            missing_families.len()
        ));
    }
    Ok(quotas)
}
