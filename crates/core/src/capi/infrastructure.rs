//! Reading and cloning an infrastructure machine template by its profile.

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
        path::{FieldPath, merge},
        quantity::{CPU, MEMORY},
        traits::Traits,
    },
};

/// Whether a clone gets a size and capacity type from a catalog, or keeps the template's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizes {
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

    pub fn can_be(self, capacity_type: CapacityType) -> bool {
        match capacity_type {
            CapacityType::OnDemand => true,
            CapacityType::Spot => !self.profile.spot.is_empty(),
            CapacityType::Reserved => self.profile.reservation_field.is_some(),
        }
    }

    pub fn is_spot(self) -> bool {
        self.profile.spot.iter().any(|Setting { field, value }| {
            let own = field.get(self.spec);
            own == value || own.is_object() && value.is_object()
        })
    }

    /// Without a size, the disk is as large as the image: 30 GiB for CAPZ's own.
    pub fn disk_gib(self) -> i64 {
        self.field(&self.profile.disk_field).as_i64().filter(|gib| *gib > 0).unwrap_or(30)
    }

    /// Empty if the template leaves it to the cluster.
    pub fn subnet(self) -> Text {
        let mut named = self.profile.subnet_fields.iter().map(|field| field.get(self.spec));
        match named.find(|it| text(it).is_some() || it.as_object().is_some_and(|it| !it.is_empty()))
        {
            Some(Value::String(name)) => name.into(),
            reference => reference.map(Value::to_string).unwrap_or_default().into(),
        }
    }

    /// What every clone has of the template.
    fn common(self, sizes: Sizes) -> Value {
        let (profile, mut spec) =
            (self.profile, json!(self.spec.as_object().cloned().unwrap_or_default()));
        let chosen = [
            &profile.size_field,
            &profile.cpu_field,
            &profile.memory_field,
            &profile.reservation_field,
        ];
        let chosen = chosen
            .into_iter()
            .flatten()
            .chain(&profile.replaced_fields)
            .filter(|_| sizes == Sizes::FromCatalog);
        let individual = ["providerID", "failureDomain"].map(FieldPath::from);
        chosen
            .chain(&individual)
            .chain(&profile.dropped_fields)
            .for_each(|field| drop(field.take(&mut spec)));
        spec
    }

    /// What a change of drifts a node.
    pub fn traits(self, sizes: Sizes, tidy: impl FnOnce(&mut Value)) -> Traits {
        let mut spec = self.common(sizes);
        for Setting { field, value } in
            self.profile.spot.iter().filter(|_| sizes == Sizes::FromCatalog)
        {
            match (field.slot(&mut spec), value) {
                (Value::Object(own), Value::Object(ours)) => {
                    own.retain(|name, _| !ours.contains_key(name))
                }
                (own, _) => drop(own.take()),
            }
        }
        tidy(&mut spec);
        Traits::of(&spec, &self.profile.public_fields)
    }

    /// One machine's spec. `image` is the NodeClass's for the size's architecture, or null.
    pub fn specialize(
        self,
        sizes: Sizes,
        size: &InstanceType,
        offering: &Offering,
        image: &Value,
    ) -> Value {
        let (profile, mut spec) = (self.profile, self.common(sizes));
        let mut values = vec![(&profile.image_field, image.clone())];
        if sizes == Sizes::FromCatalog {
            // vSphere takes only multiples of 4 MiB.
            let mebibytes = (size.capacity.amount(MEMORY).whole_units().unsigned_abs() >> 20)
                .next_multiple_of(4);
            values.extend([
                (&profile.size_field, json!(size.name)),
                (&profile.cpu_field, json!(size.capacity.amount(CPU).whole_units().max(1))),
                (&profile.memory_field, json!(mebibytes)),
                (&profile.reservation_field, json!(offering.reservation.as_ref().map(|it| &it.id))),
            ]);
            for (at, Setting { field, value }) in profile.spot.iter().enumerate() {
                match (at, offering.capacity_type) {
                    (0, CapacityType::Spot) => merge(field.slot(&mut spec), value),
                    _ => drop(field.take(&mut spec)),
                }
            }
        }
        for (field, value) in values.into_iter().filter(|(_, value)| !value.is_null()) {
            field.iter().for_each(|field| field.slot(&mut spec).clone_from(&value));
        }
        spec
    }
}
