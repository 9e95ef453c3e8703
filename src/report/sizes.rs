//! Sizes for the terminal and as JSON, which is a released format.

use std::collections::BTreeSet;

use comfy_table::{Table, presets};
use karpenter_capi_core::{
    api::catalog::CapacityType,
    catalog::{InstanceType, InstanceTypes, Offering},
    model::{
        keys,
        labels::Labels,
        price::Price,
        quantity::{Amount, CPU, MEMORY, Resources},
    },
};
use serde::Serialize;

use super::printable;
use crate::money::Parts;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size<'a> {
    #[serde(skip)]
    instance_type: &'a InstanceType,
    name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    blueprint: &'a str,
    capacity: &'a Resources,
    allocatable: &'a Resources,
    quota_family: Option<&'a str>,
    labels: &'a Labels,
    currency: &'a str,
    offerings: Vec<Priced<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Priced<'a> {
    capacity_type: CapacityType,
    zones: Vec<&'a str>,
    price: Price,
    #[serde(flatten)]
    parts: Parts,
}

#[derive(Serialize)]
pub struct LeftOut<'a> {
    pub name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    blueprint: &'a str,
    pub reason: &'a str,
}

impl<'a> LeftOut<'a> {
    pub fn all_of(instance_types: &'a InstanceTypes) -> impl Iterator<Item = Self> {
        instance_types.left_out.iter().map(|(name, reason)| Self {
            name,
            blueprint: &instance_types.blueprint,
            reason,
        })
    }
}

/// The memory that the provider advertises, or the capacity where that is not known.
pub fn nominal_memory(size: &InstanceType) -> Amount {
    let advertised = size
        .labels
        .value("karpenter.azure.com/sku-memory")
        .and_then(|mebibytes| mebibytes.parse().ok());
    advertised.map_or(size.capacity.amount(MEMORY), Amount::mebibytes)
}

impl<'a> Size<'a> {
    /// Returns `None` if the instance type has no offering that is wanted.
    pub fn of(
        instance_types: &'a InstanceTypes,
        size: &'a InstanceType,
        currency: &'a str,
        is_wanted: impl Fn(&Offering) -> bool,
    ) -> Option<Self> {
        let wanted: Vec<_> = size.offerings.iter().filter(|offering| is_wanted(offering)).collect();
        if wanted.is_empty() {
            return None;
        }
        let same_price =
            wanted.chunk_by(|a, b| (a.capacity_type, a.parts) == (b.capacity_type, b.parts));
        let offerings = same_price.map(|group| Priced {
            capacity_type: group[0].capacity_type,
            zones: group.iter().filter_map(|offering| offering.zone.as_deref()).collect(),
            price: group[0].price(),
            parts: group[0].parts.into(),
        });
        Some(Self {
            instance_type: size,
            name: &size.name,
            blueprint: &instance_types.blueprint,
            capacity: &size.capacity,
            allocatable: &size.allocatable,
            quota_family: size.quota.family.as_deref(),
            labels: &size.labels,
            currency,
            offerings: offerings.collect(),
        })
    }

    fn price(&self, capacity_type: CapacityType) -> Option<Price> {
        self.offerings
            .iter()
            .filter(|offering| offering.capacity_type == capacity_type)
            .map(|offering| offering.price)
            .min()
    }

    pub fn usual_price(&self) -> Option<Price> {
        self.price(CapacityType::OnDemand).or(self.price(CapacityType::Spot))
    }
}

fn listed(words: impl IntoIterator<Item = impl ToString>) -> String {
    let words: Vec<_> = words.into_iter().map(|word| word.to_string()).collect();
    if words.is_empty() { "-".into() } else { words.join(",") }
}

/// The first column names the blueprint, and is shown only if there are several.
fn render<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    let rows: Vec<_> = rows.collect();
    let first = usize::from(rows.iter().all(|row| row[0] == rows[0][0]));
    table
        .load_style(presets::NOTHING)
        .set_header(&header[first..])
        .add_rows(rows.iter().map(|row| &row[first..]));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    printable(&table.trim_fmt()) + "\n"
}

pub fn table(sizes: &[Size]) -> String {
    let rows = sizes.iter().map(|size| {
        let price = |capacity_type| {
            listed(size.price(capacity_type).map(|price| format!("{:.4}", price.per_hour())))
        };
        let zones: BTreeSet<_> =
            size.offerings.iter().flat_map(|offering| &offering.zones).collect();
        let gibibytes =
            nominal_memory(size.instance_type).whole_units() as f64 / f64::from(1 << 30);
        [
            size.blueprint.into(),
            size.name.into(),
            size.capacity.amount(CPU).to_string(),
            format!("{gibibytes:.1}Gi").replace(".0G", "G"),
            size.instance_type.capacity.gpus().to_string(),
            listed(size.labels.value(keys::ARCH)),
            price(CapacityType::OnDemand),
            price(CapacityType::Spot),
            listed(zones),
        ]
    });
    render(
        ["BLUEPRINT", "SIZE", "CPU", "MEMORY", "GPU", "ARCH", "ON-DEMAND/H", "SPOT/H", "ZONES"],
        rows,
    )
}

pub fn left_out_table(sizes: &[LeftOut]) -> String {
    render(
        ["BLUEPRINT", "SIZE", "REASON"],
        sizes.iter().map(|size| [size.blueprint, size.name, size.reason].map(Into::into)),
    )
}

pub fn details(size: &Size) -> String {
    let currency = size.currency;
    let amounts = |all: &Resources| {
        all.iter().map(|(name, amount)| format!("{name} {amount}")).collect::<Vec<_>>().join(", ")
    };
    let mut lines = vec![
        size.name.to_string(),
        format!("Capacity:     {}", amounts(size.capacity)),
        format!("Allocatable:  {}", amounts(size.allocatable)),
        format!("Quota family: {}", listed(size.quota_family)),
        "Offerings:".into(),
    ];
    lines.extend(size.offerings.iter().map(|offering| {
        format!(
            "  {:9}  {} {currency} per hour{}  {}",
            offering.capacity_type.as_str(),
            offering.price,
            offering.parts.describe().map(|parts| format!(" ({parts})")).unwrap_or_default(),
            listed(&offering.zones)
        )
    }));
    lines.push("Labels:".into());
    lines.extend(size.labels.iter().map(|(key, value)| format!("  {key}={value}")));
    printable(&lines.join("\n")) + "\n"
}
