//! `az vm list-usage`: the vCPU quotas.

use std::collections::BTreeSet;

use super::{
    Export, Remarks,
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
    remarks: &mut Remarks,
) -> Result<Vec<Quota>, String> {
    export.check_complete(remarks);
    let (mut quotas, mut unknown) = (Vec::new(), families.clone());
    for row in export.rows("limit", "az vm list-usage")? {
        let name = text(field(row, "name"), "value");
        let (capacity_type, family) = match quota_family(name).as_str() {
            "cores" => (CapacityType::OnDemand, None),
            "lowprioritycores" => (CapacityType::Spot, None),
            family if unknown.remove(family) => (CapacityType::OnDemand, Some(name.into())),
            _ => continue,
        };
        let [Some(limit), Some(used)] = ["limit", "currentValue"].map(|it| number(field(row, it)))
        else {
            return Err(format!(
                "{}: {name}: limit and currentValue must be numbers of 0 or more",
                export.file
            ));
        };
        quotas.push(Quota { capacity_type, family, limit: limit as i64, used: used as i64 });
    }
    quotas.sort_by_key(|quota| (quota.family.as_deref().map(quota_family), quota.capacity_type));
    if quotas.iter().all(|quota| quota.family.is_some()) {
        remarks.warnings.push(format!(
            "{}: the export is incomplete: it lacks the regional total, cores",
            export.file
        ));
    }
    let note = format!(
        "quota families that the export lacks, and that are taken to have no limit: {}",
        unknown.len()
    );
    remarks.notes.extend((!unknown.is_empty()).then_some(note));
    Ok(quotas)
}
