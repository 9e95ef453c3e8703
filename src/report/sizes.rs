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

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size<'a> {
    #[serde(skip)]
    size: &'a InstanceType,
    name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    blueprint: &'a str,
    capacity: &'a Resources,
    allocatable: &'a Resources,
    quota_family: Option<&'a str>,
    labels: &'a Labels,
    offerings: Vec<Priced<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Priced<'a> {
    capacity_type: CapacityType,
    zones: Vec<&'a str>,
    price: Price,
}

#[derive(Serialize)]
pub struct LeftOut<'a> {
    pub name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    blueprint: &'a str,
    pub reason: &'a str,
}

impl<'a> LeftOut<'a> {
    pub fn all_of(menu: &'a InstanceTypes) -> impl Iterator<Item = Self> {
        menu.left_out.iter().map(|(name, reason)| Self { name, blueprint: &menu.blueprint, reason })
    }
}

/// As the provider advertises it, where that is known.
pub fn nominal_memory(size: &InstanceType) -> Amount {
    let advertised =
        size.labels.value("karpenter.azure.com/sku-memory").and_then(|it| it.parse().ok());
    advertised.map_or(size.capacity.amount(MEMORY), Amount::mebibytes)
}

pub fn gpus(size: &InstanceType) -> i64 {
    size.capacity
        .iter()
        .filter(|(resource, _)| resource.ends_with("/gpu"))
        .map(|(_, it)| it.whole_units())
        .sum()
}

impl<'a> Size<'a> {
    /// `None` if it has no offering that is wanted.
    pub fn of(
        menu: &'a InstanceTypes,
        size: &'a InstanceType,
        is_wanted: impl Fn(&Offering) -> bool,
    ) -> Option<Self> {
        let wanted: Vec<_> = size.offerings.iter().filter(|offering| is_wanted(offering)).collect();
        let alike =
            wanted.chunk_by(|a, b| (a.capacity_type, a.price) == (b.capacity_type, b.price));
        let offerings = alike.map(|all| {
            let zones = all.iter().filter_map(|it| it.zone.as_deref()).collect();
            Priced { capacity_type: all[0].capacity_type, zones, price: all[0].price }
        });
        let InstanceType { name, capacity, allocatable, labels, quota, .. } = size;
        let (blueprint, quota_family) = (&menu.blueprint, quota.family.as_deref());
        let offerings: Vec<_> = offerings.collect();
        (!offerings.is_empty()).then_some(Self {
            size,
            name,
            blueprint,
            capacity,
            allocatable,
            quota_family,
            labels,
            offerings,
        })
    }

    fn price(&self, capacity_type: CapacityType) -> Option<Price> {
        self.offerings
            .iter()
            .filter(|it| it.capacity_type == capacity_type)
            .map(|it| it.price)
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
    let (mut table, rows) = (Table::new(), rows.collect::<Vec<_>>());
    let first = usize::from(rows.iter().all(|row| row[0] == rows[0][0]));
    table
        .load_style(presets::NOTHING)
        .set_header(&header[first..])
        .add_rows(rows.iter().map(|row| &row[first..]));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    printable(&table.trim_fmt()) + "\n"
}

pub fn table(sizes: &[Size]) -> String {
    let rows = sizes.iter().map(|it| {
        let price = |capacity_type| {
            listed(it.price(capacity_type).map(|price| format!("{:.4}", price.per_hour())))
        };
        let zones: BTreeSet<_> = it.offerings.iter().flat_map(|offering| &offering.zones).collect();
        [
            it.blueprint.into(),
            it.name.into(),
            it.capacity.amount(CPU).to_string(),
            format!("{:.1}Gi", nominal_memory(it.size).whole_units() as f64 / f64::from(1 << 30))
                .replace(".0G", "G"),
            gpus(it.size).to_string(),
            listed(it.labels.value(keys::ARCH)),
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
        sizes.iter().map(|it| [it.blueprint, it.name, it.reason].map(Into::into)),
    )
}

pub fn details(size: &Size) -> String {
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
    lines.extend(size.offerings.iter().map(|it| {
        format!("  {:9}  {} per hour  {}", it.capacity_type.as_str(), it.price, listed(&it.zones))
    }));
    lines.push("Labels:".into());
    lines.extend(size.labels.iter().map(|(key, value)| format!("  {key}={value}")));
    printable(&lines.join("\n")) + "\n"
}
