//! A blueprint without a catalog: its one size, as cluster-autoscaler's annotations or the template
//! describe it.

use std::str::FromStr;

use serde::Deserialize;

use super::{
    NotReady,
    infrastructure::MachineSpec,
    inventory::{Document, text},
    location::Location,
};
use crate::{
    api::catalog::{CapacityType, InstanceTypeSpec, OfferingSpec},
    model::{
        Text, keys,
        labels::{self, Labels},
        price::Price,
        quantity::{Amount, CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Resources},
        taint::Taint,
    },
};

const CAPACITY_PREFIX: &str = "capacity.cluster-autoscaler.kubernetes.io/";
const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";

/// cluster-autoscaler's annotations on a node group. The MachineDeployment's take precedence over
/// the infrastructure template's.
pub struct AutoscalerAnnotations<'a> {
    pub deployment: Option<&'a Document>,
    pub template: &'a Document,
}

/// A made-up price in a public cloud's proportions, so that a smaller node is a cheaper one.
fn nominal_price(capacity: &Resources) -> Price {
    let cost = |(resource, amount): (&Text, &Amount)| match resource.as_str() {
        CPU => amount.0.saturating_mul(30_000),
        MEMORY => (amount.whole_units() >> 20).saturating_mul(4_000),
        name if name.contains('/') => amount.0.saturating_mul(1_000_000),
        _ => 0,
    };
    capacity.iter().map(cost).map(Price).sum()
}

impl AutoscalerAnnotations<'_> {
    /// An annotation's value, and the object that has it. A blank value counts as none.
    fn annotation(&self, key: &str) -> Option<(&Document, &str)> {
        for object in self.deployment.into_iter().chain([self.template]) {
            let value = object.metadata.annotations.value(key).unwrap_or_default().trim();
            if !value.is_empty() {
                return Some((object, value));
            }
        }
        None
    }

    fn parsed<T, E: ToString>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, NotReady> {
        let Some((object, value)) = self.annotation(key) else { return Ok(None) };
        parse(value).map(Some).map_err(|problem| {
            let message = format!("{}: annotation {key}: {}", object.title(), problem.to_string());
            NotReady::new("InvalidAnnotation", message)
        })
    }

    fn list<T, All: FromIterator<T> + Default>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<All, NotReady> {
        let parse_all = |list: &str| {
            list.split(',').map(str::trim).filter(|it| !it.is_empty()).map(&parse).collect()
        };
        self.parsed::<All, String>(&format!("{CAPACITY_PREFIX}{name}"), parse_all)
            .map(Option::unwrap_or_default)
    }

    pub fn labels(&self) -> Result<Labels, NotReady> {
        let mut all: Labels = self.list("labels", |entry| {
            let (key, value) = entry.split_once('=').unwrap_or((entry, ""));
            labels::check_key(key)?;
            labels::check_value(value)?;
            Ok((keys::canonical(key).to_string(), value.into()))
        })?;
        for (key, field) in [(keys::ARCH, "architecture"), (keys::OS, "operatingSystem")] {
            if !all.contains(key)
                && let Some(reported) = text(&self.template.status["nodeInfo"][field])
            {
                all.set(key, reported);
            }
        }
        Ok(all)
    }

    pub fn taints(&self) -> Result<Vec<Taint>, NotReady> {
        self.list("taints", |entry| {
            let taint = Taint::from_str(entry)
                .map_err(|_| format!("{entry:?} is no taint; write key=value:NoSchedule"))?;
            labels::check_key(&taint.key)?;
            labels::check_value(&taint.value)?;
            Ok(taint)
        })
    }

    /// What the max-size annotation leaves beside the MachineDeployment's own replicas.
    pub fn max_machines(&self) -> Result<Option<i64>, NotReady> {
        let max_size = self.parsed(MAX_SIZE, |text| {
            text.parse::<u32>().map_err(|_| format!("{text:?} is no count; write one such as 10"))
        })?;
        let replicas = self.deployment.and_then(|it| it.spec["replicas"].as_i64()).unwrap_or(0);
        Ok(max_size.map(|max_size| i64::from(max_size).saturating_sub(replicas).max(0)))
    }

    fn capacity(&self, machine: MachineSpec) -> Result<Resources, NotReady> {
        let mut capacity =
            Resources::deserialize(&self.template.status["capacity"]).unwrap_or_default();
        let gpu = match self.annotation(&format!("{CAPACITY_PREFIX}gpu-type")) {
            Some((_, resource)) => resource,
            None => "nvidia.com/gpu",
        };
        let annotated = [
            ("cpu", CPU),
            ("memory", MEMORY),
            ("ephemeral-disk", EPHEMERAL_STORAGE),
            ("maxPods", PODS),
            ("gpu-count", gpu),
        ];
        for (name, resource) in annotated {
            let key = format!("{CAPACITY_PREFIX}{name}");
            if let Some(amount) = self.parsed(&key, Amount::from_str)? {
                capacity.insert(resource, amount);
            }
        }
        let number_in = |field| machine.field(field).as_i64().unwrap_or(0).max(0);
        let cpus = number_in(&machine.profile.cpu_field);
        let memory = number_in(&machine.profile.memory_field);
        capacity.underlay(&Resources::from_iter([
            (CPU, Amount::units(cpus)),
            (MEMORY, Amount::mebibytes(memory)),
        ]));
        capacity.retain(|_, amount| *amount > Amount::ZERO);
        if capacity.contains(CPU) && capacity.contains(MEMORY) {
            return Ok(capacity);
        }
        let message = format!(
            "the size of {} is unknown, as it has no status.capacity; annotate {} with \
             {CAPACITY_PREFIX}cpu and {CAPACITY_PREFIX}memory, or name an InstanceCatalog in the \
             NodeClass's spec.catalogRef",
            self.template.title(),
            self.deployment.unwrap_or(self.template).title()
        );
        Err(NotReady::new("CapacityUnknown", message))
    }

    pub fn size(
        &self,
        machine: MachineSpec,
        location: &Location,
    ) -> Result<InstanceTypeSpec, NotReady> {
        let mut labels = self.labels()?;
        let capacity = self.capacity(machine)?;
        labels.retain(|key, _| keys::describes_machine(key) || key == keys::WINDOWS_BUILD);
        let name = match labels.value(keys::INSTANCE_TYPE).or(machine.size()) {
            Some(name) if labels::check_value(name).is_ok() => name.into(),
            // The name becomes a label value, which has at most 63 characters.
            _ => {
                let name = &self.deployment.unwrap_or(self.template).metadata.name;
                name[..name.floor_char_boundary(63)].trim_end_matches(['-', '.']).into()
            }
        };
        let is_spot = machine.is_spot() || labels.value(keys::CAPACITY_TYPE) == Some("spot");
        labels.retain(|key, _| {
            ![keys::ZONE, keys::CAPACITY_TYPE, keys::NODE_POOL, keys::NODE_CLASS].contains(&key)
        });
        let mut zones = Vec::new();
        if location.default_placement.zone.is_none() {
            zones.extend(location.failure_domains.iter().flatten().map(|it| location.zone_of(it)));
        }
        let price = self.parsed(keys::PRICE, Price::from_str)?;
        let offering = OfferingSpec {
            capacity_type: if is_spot { CapacityType::Spot } else { CapacityType::OnDemand },
            zones,
            price: price.unwrap_or_else(|| nominal_price(&capacity)),
            reservation: None,
        };
        let volume_limits = self.list("csi-driver", |entry| {
            let limit = entry
                .split_once('=')
                .and_then(|(driver, limit)| Some((driver.to_string(), limit.parse().ok()?)));
            limit.ok_or_else(|| {
                format!("{entry:?} is no limit; write one such as ebs.csi.aws.com=25")
            })
        })?;
        Ok(InstanceTypeSpec {
            name,
            labels,
            capacity,
            volume_limits,
            offerings: vec![offering],
            ..InstanceTypeSpec::default()
        })
    }
}
