//! Reading and cloning an infrastructure machine template by its profile.

use json_patch::merge;
use serde_json::{Value, json};

use super::inventory::text;
use crate::{
    api::{
        catalog::CapacityType,
        profile::{InfrastructureProfile, Setting},
    },
    catalog::{InstanceType, Offering},
    model::{
        Text,
        path::FieldPath,
        quantity::{CPU, MEMORY},
        traits::Traits,
    },
};

/// Whether a clone gets a size and capacity type from a catalog, or keeps the template's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SizeSource {
    FromCatalog,
    AsInTemplate,
}

/// A template's `spec.template.spec`.
#[derive(Clone, Copy)]
pub struct MachineSpec<'a> {
    pub spec: &'a Value,
    pub profile: &'a InfrastructureProfile,
}

impl<'a> MachineSpec<'a> {
    pub fn field(self, path: &Option<FieldPath>) -> &'a Value {
        path.as_ref().map_or(&Value::Null, |path| path.get(self.spec))
    }

    pub fn size(self) -> Option<&'a str> {
        text(self.field(&self.profile.size_field))
    }

    pub fn can_be_sized(self) -> bool {
        self.profile.size_field.is_some()
            || self.profile.cpu_field.is_some() && self.profile.memory_field.is_some()
    }

    pub fn supports(self, capacity_type: CapacityType) -> bool {
        match capacity_type {
            CapacityType::OnDemand => true,
            CapacityType::Spot => !self.profile.spot.is_empty(),
            CapacityType::Reserved => self.profile.reservation_field.is_some(),
        }
    }

    pub fn is_spot(self) -> bool {
        self.profile.spot.iter().any(|Setting { field, value }| {
            let current = field.get(self.spec);
            current == value || current.is_object() && value.is_object()
        })
    }

    /// Without a size, the disk is as large as the image: 30 GiB for CAPZ's own.
    pub fn disk_gib(self) -> i64 {
        self.field(&self.profile.disk_field).as_i64().filter(|gib| *gib > 0).unwrap_or(30)
    }

    /// The subnet is empty if the template leaves the choice to the cluster.
    pub fn subnet(self) -> Text {
        for field in &self.profile.subnet_fields {
            match field.get(self.spec) {
                Value::String(name) if !name.is_empty() => return name.into(),
                reference @ Value::Object(fields) if !fields.is_empty() => {
                    return reference.to_string().into();
                }
                _ => {}
            }
        }
        Text::default()
    }

    /// The part of the template that all of its clones have in common.
    fn common(self, sizes: SizeSource) -> Value {
        let profile = self.profile;
        let mut spec = json!(self.spec.as_object().cloned().unwrap_or_default());
        if sizes == SizeSource::FromCatalog {
            let chosen_per_launch = [
                &profile.size_field,
                &profile.cpu_field,
                &profile.memory_field,
                &profile.reservation_field,
            ];
            for field in chosen_per_launch.into_iter().flatten().chain(&profile.replaced_fields) {
                field.take(&mut spec);
            }
        }
        let per_machine = ["providerID", "failureDomain"].map(FieldPath::from);
        for field in per_machine.iter().chain(&profile.dropped_fields) {
            field.take(&mut spec);
        }
        spec
    }

    /// The fields whose change drifts a node. `normalize` removes the values that should not count.
    pub fn traits(self, sizes: SizeSource, normalize: impl FnOnce(&mut Value)) -> Traits {
        let mut spec = self.common(sizes);
        if sizes == SizeSource::FromCatalog {
            for Setting { field, value } in &self.profile.spot {
                match (field.slot(&mut spec), value) {
                    (Value::Object(current), Value::Object(set_at_launch)) => {
                        current.retain(|name, _| !set_at_launch.contains_key(name));
                    }
                    (current, _) => *current = Value::Null,
                }
            }
        }
        normalize(&mut spec);
        Traits::of(&spec, &self.profile.public_fields)
    }

    /// Makes one machine's spec. `image` is the NodeClass's image for the instance type's
    /// architecture, or null.
    pub fn specialize(
        self,
        sizes: SizeSource,
        instance_type: &InstanceType,
        offering: &Offering,
        image: &Value,
    ) -> Value {
        let profile = self.profile;
        let mut spec = self.common(sizes);
        let mut values = vec![(&profile.image_field, image.clone())];
        if sizes == SizeSource::FromCatalog {
            let cpus = instance_type.capacity.amount(CPU).whole_units().max(1);
            let bytes = instance_type.capacity.amount(MEMORY).whole_units().unsigned_abs();
            // vSphere takes only multiples of 4 MiB.
            let mebibytes = (bytes >> 20).next_multiple_of(4);
            values.extend([
                (&profile.size_field, json!(instance_type.name)),
                (&profile.cpu_field, json!(cpus)),
                (&profile.memory_field, json!(mebibytes)),
                (&profile.reservation_field, json!(offering.reservation.as_ref().map(|it| &it.id))),
            ]);
            // A spot machine gets the profile's first spot setting. Every other one is removed.
            for (position, Setting { field, value }) in profile.spot.iter().enumerate() {
                if position == 0 && offering.capacity_type == CapacityType::Spot {
                    merge(field.slot(&mut spec), value);
                } else {
                    field.take(&mut spec);
                }
            }
        }
        for (field, value) in values {
            if let Some(field) = field
                && !value.is_null()
            {
                *field.slot(&mut spec) = value;
            }
        }
        spec
    }
}
