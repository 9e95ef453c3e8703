//! `karpenter-capi catalog list` and `show`, which print instance types as a NodeClass sees them.

use std::{path::PathBuf, sync::Arc};

use anyhow::bail;
use clap::{Args, ValueEnum};
use karpenter_capi_core::{
    api::{
        catalog::CapacityType,
        node_class::{CatalogRef, NodeClassSpec},
    },
    capi::{class::Resolution, cluster::Cluster},
    catalog::{InstanceType, Offering},
    model::{
        Text, brief_list, keys,
        names::NamespacedName,
        price::Price,
        quantity::{Amount, CPU},
    },
    state::manifest::{InputError, Loaded, Setting},
};

use crate::{
    cli::{
        files,
        output::{print, print_json, print_message},
        plan::parse_known_region,
    },
    report::sizes::{self, LeftOut, Size},
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
}

#[derive(Args)]
struct CommonFlags {
    /// The region whose built-in Azure catalog is shown [default: the Cluster's region, or else
    /// eastus].
    #[arg(long, value_parser = parse_known_region)]
    region: Option<Text>,
    /// Read an InstanceCatalog from these files. If they hold a Cluster with its templates and a
    /// NodeClass, show what that NodeClass can launch.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// The NodeClass to use, if the files hold several.
    #[arg(long, value_name = "NAME")]
    node_class: Option<String>,
    /// The Cluster to use, if the files hold several.
    #[arg(long, value_name = "NAMESPACE/NAME")]
    cluster: Option<NamespacedName>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi catalog show Standard_D8s_v5 --region westeurope")]
pub struct ShowArguments {
    /// The instance type, such as Standard_D8s_v5.
    size: String,
    #[command(flatten)]
    common: CommonFlags,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi catalog list D8 --region westeurope
  karpenter-capi catalog list --left-out -f examples/cluster.yaml examples/nodepool.yaml")]
pub struct ListArguments {
    /// List only instance types whose name contains this text, in upper or lower case.
    #[arg(default_value = "", hide_default_value = true)]
    name: String,
    /// List the instance types that cannot be launched, each with the reason.
    #[arg(long)]
    left_out: bool,
    #[command(flatten)]
    common: CommonFlags,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Args)]
#[command(next_help_heading = "Filters")]
#[group(conflicts_with = "left_out")]
struct Filter {
    /// List only these Azure families. A family is the first letter of a size, such as D.
    #[arg(long, value_name = "LETTER", value_delimiter = ',')]
    family: Vec<String>,
    /// List only this architecture, which is amd64 or arm64.
    #[arg(long)]
    arch: Option<String>,
    /// List only instance types with at least this many vCPUs.
    #[arg(long, value_name = "N")]
    min_cpu: Option<Amount>,
    /// List only instance types with at most this many vCPUs.
    #[arg(long, value_name = "N")]
    max_cpu: Option<Amount>,
    /// List only instance types with at least this much nominal memory, such as 16Gi.
    #[arg(long, value_name = "QUANTITY")]
    min_memory: Option<Amount>,
    /// List only instance types with at most this much nominal memory.
    #[arg(long, value_name = "QUANTITY")]
    max_memory: Option<Amount>,
    /// List only instance types that have a GPU.
    #[arg(long)]
    gpu: bool,
    /// List only instance types that have this label.
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// List only offerings in this zone, written as in a Node's label, such as westeurope-2.
    #[arg(long)]
    zone: Option<String>,
    /// List only offerings of this capacity type, which is on-demand, spot or reserved.
    #[arg(long, value_name = "TYPE")]
    capacity_type: Option<CapacityType>,
    /// List only offerings that cost at most this much per hour.
    #[arg(long, value_name = "PRICE")]
    max_price: Option<Price>,
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

impl Filter {
    fn admits_size(&self, size: &InstanceType) -> bool {
        let is_within = |amount, min: Option<Amount>, max: Option<Amount>| {
            min.is_none_or(|min| min <= amount) && max.is_none_or(|max| amount <= max)
        };
        let has_label = |key, wanted: &str| {
            size.labels.value(key).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
        };
        is_within(size.capacity.amount(CPU), self.min_cpu, self.max_cpu)
            && is_within(sizes::nominal_memory(size), self.min_memory, self.max_memory)
            && (self.family.is_empty()
                || self.family.iter().any(|family| has_label(keys::SKU_FAMILY, family)))
            && self.arch.as_ref().is_none_or(|arch| has_label(keys::ARCH, arch))
            && self.label.iter().all(|(key, value)| has_label(key, value))
            && (!self.gpu || size.capacity.gpus() > 0)
    }

    fn admits_offering(&self, offering: &Offering) -> bool {
        (self.zone.is_none() || self.zone.as_deref() == offering.zone.as_deref())
            && self.capacity_type.is_none_or(|wanted| wanted == offering.capacity_type)
            && self.max_price.is_none_or(|max| offering.price() <= max)
    }
}

impl CommonFlags {
    /// Picks the NodeClass in the files. If they hold none, it makes up one that allows everything.
    fn choose_class(&self, loaded: &Loaded) -> anyhow::Result<Arc<Resolution>> {
        let Loaded { index, cluster, .. } = loaded;
        let classes = &index.offers.classes;
        if let Some(name) = &self.node_class {
            let Some(class) = classes.get(name.as_str()) else {
                bail!(InputError(format!("the files hold no NodeClass {name}")));
            };
            return Ok(class.clone());
        }
        if classes.len() > 1 {
            let names = brief_list(classes.keys());
            bail!(InputError(format!(
                "the files hold several NodeClasses ({names}); pick one with --node-class"
            )));
        }
        if let Some(only) = classes.values().next() {
            return Ok(only.clone());
        }
        if index.catalogs.len() > 1 {
            let names = brief_list(index.catalogs.keys());
            bail!(InputError(format!(
                "the files hold several InstanceCatalogs ({names}); pass only one"
            )));
        }
        let catalog_ref =
            index.catalogs.keys().next().map(|name| CatalogRef { name: name.clone() });
        let class = NodeClassSpec { catalog_ref, ..NodeClassSpec::default() };
        let catalogs = |name: &str| index.catalog(name);
        let resolution = if let Some(name) = cluster {
            Resolution::of(&class, Cluster::find(&index.inventory, name)?, &catalogs)
        } else {
            let region = self.region.as_deref().unwrap_or("eastus");
            Resolution::without_templates(&class, region, &catalogs)
        };
        Ok(Arc::new(resolution))
    }

    /// Also returns the currency of the prices.
    fn resolve(&self) -> anyhow::Result<(Arc<Resolution>, String)> {
        let setting = Setting { cluster: self.cluster.clone(), region: self.region.clone() };
        let loaded = files::read(&self.files)?.load(&setting)?;
        let resolution = self.choose_class(&loaded)?;
        let currency = loaded.index.currency();
        let has_sizes = resolution
            .instance_type_sets
            .iter()
            .any(|instance_type_set| !instance_type_set.instance_types.is_empty());
        if !has_sizes && let Some(not_ready) = &resolution.not_ready {
            bail!(InputError(not_ready.message.clone()));
        }
        if let Some(catalog) = &resolution.status.catalog {
            print_message("note", &format!("catalog: {catalog}, in {currency}"));
        }
        Ok((resolution, currency.into()))
    }

    fn print<T: serde::Serialize>(
        &self,
        value: &T,
        table: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        match self.output {
            Format::Json => print_json(value),
            Format::Table => print(|out| out.write_all(table(value).as_bytes())),
        }
    }
}

pub fn list(arguments: &ListArguments) -> anyhow::Result<()> {
    let ListArguments { name, left_out, common, filter } = arguments;
    let (resolution, currency) = common.resolve()?;
    let matches_name = |size: &str| size.to_lowercase().contains(&name.to_lowercase());
    if *left_out {
        let rows: Vec<_> = resolution
            .instance_type_sets
            .iter()
            .flat_map(|instance_type_set| LeftOut::all_of(instance_type_set))
            .filter(|row| matches_name(row.name))
            .collect();
        return common.print(&rows, |rows| sizes::left_out_table(rows));
    }
    let mut rows: Vec<_> = resolution
        .instance_type_sets
        .iter()
        .flat_map(|instance_type_set| {
            instance_type_set.instance_types.iter().map(move |size| (instance_type_set, size))
        })
        .filter(|(_, size)| matches_name(&size.name) && filter.admits_size(size))
        .filter_map(|(instance_type_set, size)| {
            Size::of(instance_type_set, size, &currency, |it| filter.admits_offering(it))
        })
        .collect();
    rows.sort_by_key(Size::usual_price);
    if rows.is_empty() {
        print_message(
            "note",
            "no size matches; --help shows how to write each filter, and --left-out lists the sizes \
             that cannot be launched",
        );
    }
    common.print(&rows, |rows| sizes::table(rows))
}

pub fn show(ShowArguments { size, common }: &ShowArguments) -> anyhow::Result<()> {
    let (resolution, currency) = common.resolve()?;
    let matches_name = |name: &str| {
        name.eq_ignore_ascii_case(size) || name.eq_ignore_ascii_case(&format!("Standard_{size}"))
    };
    let found = resolution
        .instance_type_sets
        .iter()
        .flat_map(|instance_type_set| {
            instance_type_set.instance_types.iter().map(move |size| (instance_type_set, size))
        })
        .find(|(_, size)| matches_name(&size.name))
        .and_then(|(instance_type_set, size)| {
            Size::of(instance_type_set, size, &currency, |_| true)
        });
    if let Some(found) = found {
        return common.print(&found, sizes::details);
    }
    let mut left_out = resolution
        .instance_type_sets
        .iter()
        .flat_map(|instance_type_set| LeftOut::all_of(instance_type_set));
    if let Some(LeftOut { name, reason, .. }) = left_out.find(|row| matches_name(row.name)) {
        bail!("{name} cannot be launched: {reason}");
    }
    bail!("the catalog has no size {size}; `catalog list` shows those that it has")
}
