//! A blueprint without a catalog: its one size, as cluster-autoscaler's annotations or the template describe it.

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
        keys,
        labels::{self, Labels},
        price::Price,
        quantity::{Amount, CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Resources},
        taint::Taint,
    },
};

const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io/";
const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";

/// The MachineDeployment's annotations, over the infrastructure template's.
pub struct Description<'a> {
    pub deployment: Option<&'a Document>,
    pub template: &'a Document,
}

/// Made-up, but in a public cloud's proportions, so that a smaller node is a cheaper one.
fn nominal_price(capacity: &Resources) -> Price {
    let cost = |(resource, amount): (&crate::model::Text, &Amount)| match resource.as_str() {
        CPU => amount.0.saturating_mul(30_000),
        MEMORY => (amount.whole_units() >> 20).saturating_mul(4_000),
        name if name.contains('/') => amount.0.saturating_mul(1_000_000),
        _ => 0,
    };
    capacity.iter().map(cost).map(Price).sum()
}

impl Description<'_> {
    fn annotation(&self, key: &str) -> Option<(&Document, &str)> {
        let mut holders = self.deployment.into_iter().chain([self.template]);
        holders.find_map(|it| {
            Some((
                it,
                it.metadata.annotations.value(key).map(str::trim).filter(|it| !it.is_empty())?,
            ))
        })
    }

    fn parsed<T, E: ToString>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, NotReady> {
        let Some((holder, value)) = self.annotation(key) else { return Ok(None) };
        let invalid =
            |problem: E| format!("{}: annotation {key}: {}", holder.title(), problem.to_string());
        parse(value)
            .map(Some)
            .map_err(|problem| NotReady::new("InvalidAnnotation", invalid(problem)))
    }

    fn list<T, All: FromIterator<T> + Default>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<All, NotReady> {
        let parse_all = |list: &str| {
            list.split(',').map(str::trim).filter(|it| !it.is_empty()).map(&parse).collect()
        };
        self.parsed::<All, String>(&format!("{CAPACITY}{name}"), parse_all)
            .map(Option::unwrap_or_default)
    }

    pub fn labels(&self) -> Result<Labels, NotReady> {
        let mut all: Labels = self.list("labels", |entry| {
            let (key, value) = entry.split_once('=').unwrap_or((entry, ""));
            labels::check_key(key)
                .and(labels::check_value(value))
                .map(|()| (keys::canonical(key).to_string(), value.into()))
        })?;
        for (key, field) in [(keys::ARCH, "architecture"), (keys::OS, "operatingSystem")] {
            let reported =
                text(&self.template.status["nodeInfo"][field]).filter(|_| !all.contains(key));
            reported.into_iter().for_each(|value| all.set(key, value));
        }
        Ok(all)
    }

    pub fn taints(&self) -> Result<Vec<Taint>, NotReady> {
        self.list("taints", |entry| {
            let taint = Taint::from_str(entry)
                .map_err(|_| format!("{entry:?} is no taint; write key=value:NoSchedule"))?;
            labels::check_key(&taint.key).and(labels::check_value(&taint.value)).map(|()| taint)
        })
    }

    /// What the max-size annotation leaves beside the MachineDeployment's own replicas.
    pub fn most_machines(&self) -> Result<Option<i64>, NotReady> {
        let most = self.parsed(MAX_SIZE, |it| {
            it.parse::<u32>().map_err(|_| format!("{it:?} is no count; write one such as 10"))
        })?;
        let replicas = self.deployment.and_then(|it| it.spec["replicas"].as_i64()).unwrap_or(0);
        Ok(most.map(|most| i64::from(most).saturating_sub(replicas).max(0)))
    }

    fn capacity(&self, machine: MachineSpec) -> Result<Resources, NotReady> {
        let mut capacity =
            Resources::deserialize(&self.template.status["capacity"]).unwrap_or_default();
        let gpu =
            self.annotation(&format!("{CAPACITY}gpu-type")).map_or("nvidia.com/gpu", |(_, it)| it);
        let annotated = [
            ("cpu", CPU),
            ("memory", MEMORY),
            ("ephemeral-disk", EPHEMERAL_STORAGE),
            ("maxPods", PODS),
            ("gpu-count", gpu),
        ];
        for (name, resource) in annotated {
            let amount = self.parsed(&format!("{CAPACITY}{name}"), Amount::from_str)?;
            amount.into_iter().for_each(|amount| capacity.insert(resource, amount));
        }
        let numbered = |field| machine.field(field).as_i64().unwrap_or(0).max(0);
        let (cpus, memory) =
            (numbered(&machine.profile.cpu_field), numbered(&machine.profile.memory_field));
        capacity.underlay(&Resources::from_iter([
            (CPU, Amount::units(cpus)),
            (MEMORY, Amount::mebibytes(memory)),
        ]));
        capacity.retain(|_, amount| *amount > Amount::ZERO);
        if capacity.contains(CPU) && capacity.contains(MEMORY) {
            return Ok(capacity);
        }
        let message = format!(
            "the size of {} is unknown, as it has no status.capacity; annotate {} with {CAPACITY}cpu and \
             {CAPACITY}memory, or name an InstanceCatalog in the NodeClass's spec.catalogRef",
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
        let (mut labels, capacity) = (self.labels()?, self.capacity(machine)?);
        labels.retain(|key, _| keys::describes_machine(key) || key == keys::WINDOWS_BUILD);
        let holder = &self.deployment.unwrap_or(self.template).metadata.name;
        let named = labels
            .value(keys::INSTANCE_TYPE)
            .or(machine.size())
            .filter(|it| labels::check_value(it).is_ok());
        let name = named
            .unwrap_or(holder[..holder.floor_char_boundary(63)].trim_end_matches(['-', '.']))
            .into();
        let is_spot =
            machine.is_spot() || labels.remove(keys::CAPACITY_TYPE).is_some_and(|it| it == "spot");
        labels.retain(|key, _| {
            ![keys::ZONE, keys::CAPACITY_TYPE, keys::NODE_POOL, keys::NODE_CLASS].contains(&key)
        });
        let domains =
            location.failure_domains.iter().flatten().filter(|_| location.home.zone.is_none());
        let offering = OfferingSpec {
            capacity_type: if is_spot { CapacityType::Spot } else { CapacityType::OnDemand },
            zones: domains.map(|domain| location.zone_of(domain)).collect(),
            price: self
                .parsed(keys::PRICE, Price::from_str)?
                .unwrap_or_else(|| nominal_price(&capacity)),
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
