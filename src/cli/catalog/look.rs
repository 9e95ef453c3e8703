//! `karpenter-capi catalog list` and `show`: the sizes as a NodeClass would launch them.

use std::{path::PathBuf, sync::Arc};

use anyhow::{anyhow, bail};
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
    cli::{ManifestFormat, files, plan::known_region, print, print_manifest, tell},
    report::sizes::{self, LeftOut, Size},
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Table,
    Json,
}

#[derive(Args)]
struct Origin {
    /// The region of the built-in Azure catalog [default: the Cluster's, else eastus].
    #[arg(long, value_parser = known_region)]
    region: Option<Text>,
    /// An InstanceCatalog; or a Cluster with its templates, and a NodeClass, to see what those can launch.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// The NodeClass, if the files hold several.
    #[arg(long, value_name = "NAME")]
    node_class: Option<String>,
    /// The Cluster, if the files hold several.
    #[arg(long, value_name = "NAMESPACE/NAME")]
    cluster: Option<NamespacedName>,
    /// The form of the output.
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi catalog show Standard_D8s_v5 --region westeurope")]
pub struct ShowArguments {
    /// The size, such as Standard_D8s_v5.
    size: String,
    #[command(flatten)]
    origin: Origin,
}

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi catalog list D8 --region westeurope
  karpenter-capi catalog list --left-out -f examples/cluster.yaml examples/nodepool.yaml")]
pub struct ListArguments {
    /// Only sizes whose name has this text, in any case.
    #[arg(default_value = "", hide_default_value = true)]
    name: String,
    /// List the sizes that cannot be launched instead, each with the reason.
    #[arg(long)]
    left_out: bool,
    #[command(flatten)]
    origin: Origin,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Args)]
#[command(next_help_heading = "Filters")]
#[group(conflicts_with = "left_out")]
struct Filter {
    /// The first letter of an Azure size, such as D.
    #[arg(long, value_name = "LETTER", value_delimiter = ',')]
    family: Vec<String>,
    /// amd64 or arm64.
    #[arg(long)]
    arch: Option<String>,
    /// The fewest vCPUs.
    #[arg(long, value_name = "N")]
    min_cpu: Option<Amount>,
    /// The most vCPUs.
    #[arg(long, value_name = "N")]
    max_cpu: Option<Amount>,
    /// The least nominal memory, such as 16Gi.
    #[arg(long, value_name = "QUANTITY")]
    min_memory: Option<Amount>,
    /// The most nominal memory.
    #[arg(long, value_name = "QUANTITY")]
    max_memory: Option<Amount>,
    /// Only sizes with a GPU.
    #[arg(long)]
    gpu: bool,
    /// A label that the size must have.
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// As Nodes are labelled, such as westeurope-2.
    #[arg(long)]
    zone: Option<String>,
    /// on-demand, spot or reserved.
    #[arg(long, value_name = "TYPE")]
    capacity_type: Option<CapacityType>,
    /// Per hour.
    #[arg(long, value_name = "PRICE")]
    max_price: Option<Price>,
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

impl Filter {
    fn admits_size(&self, size: &InstanceType) -> bool {
        let is_within = |amount, least: Option<Amount>, most: Option<Amount>| {
            least.is_none_or(|it| it <= amount) && most.is_none_or(|it| amount <= it)
        };
        let has = |key, wanted: &str| {
            size.labels.value(key).is_some_and(|own| own.eq_ignore_ascii_case(wanted))
        };
        is_within(size.capacity.amount(CPU), self.min_cpu, self.max_cpu)
            && is_within(sizes::nominal_memory(size), self.min_memory, self.max_memory)
            && (self.family.is_empty()
                || self.family.iter().any(|family| has(keys::SKU_FAMILY, family)))
            && self.arch.iter().all(|arch| has(keys::ARCH, arch))
            && self.label.iter().all(|(key, value)| has(key, value))
            && (!self.gpu || sizes::gpus(size) > 0)
    }

    fn admits_offering(&self, offering: &Offering) -> bool {
        (self.zone.is_none() || self.zone.as_deref() == offering.zone.as_deref())
            && self.capacity_type.is_none_or(|it| it == offering.capacity_type)
            && self.max_price.is_none_or(|most| offering.price <= most)
    }
}

impl Origin {
    fn resolve(&self) -> anyhow::Result<Arc<Resolution>> {
        let setting = Setting { cluster: self.cluster.clone(), region: self.region.clone() };
        let Loaded { index, cluster, .. } = files::read(&self.files)?.load(&setting)?;
        let (classes, catalogs) = (&index.offers.classes, |name: &str| index.catalog(name));
        let choose = |what: &str, names: String| {
            InputError(format!("the files hold several {what}: {names}"))
        };
        let resolution = match (&self.node_class, classes.values().next()) {
            (Some(name), _) => classes
                .get(name.as_str())
                .ok_or_else(|| InputError(format!("the files hold no NodeClass {name}")))?
                .clone(),
            _ if classes.len() > 1 => {
                bail!(choose("NodeClasses; pick one with --node-class", brief_list(classes.keys())))
            }
            (None, Some(only)) => only.clone(),
            _ if index.catalogs.len() > 1 => {
                bail!(choose("InstanceCatalogs; pass one", brief_list(index.catalogs.keys())))
            }
            (None, None) => {
                let catalog_ref =
                    index.catalogs.keys().next().map(|name| CatalogRef { name: name.clone() });
                let class = NodeClassSpec { catalog_ref, ..NodeClassSpec::default() };
                Arc::new(match cluster {
                    Some(name) => {
                        Resolution::of(&class, Cluster::find(&index.inventory, &name)?, &catalogs)
                    }
                    None => Resolution::without_templates(
                        &class,
                        self.region.as_deref().unwrap_or("eastus"),
                        &catalogs,
                    ),
                })
            }
        };
        let has_sizes = resolution.menus.iter().any(|menu| !menu.instance_types.is_empty());
        if let Some(not_ready) = resolution.not_ready.as_ref().filter(|_| !has_sizes) {
            bail!(InputError(not_ready.message.clone()));
        }
        resolution
            .status
            .catalog
            .iter()
            .for_each(|catalog| tell("note", &format!("catalog: {catalog}")));
        Ok(resolution)
    }

    fn print<T: serde::Serialize>(
        &self,
        value: &T,
        table: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        match self.output {
            Format::Json => print_manifest(value, ManifestFormat::Json),
            Format::Table => print(|out| out.write_all(table(value).as_bytes())),
        }
    }
}

pub fn list(
    ListArguments { name, left_out, origin, filter }: &ListArguments,
) -> anyhow::Result<()> {
    let (resolution, is_named) =
        (origin.resolve()?, |size: &str| size.to_lowercase().contains(&name.to_lowercase()));
    if *left_out {
        let all: Vec<_> = resolution
            .menus
            .iter()
            .flat_map(|menu| LeftOut::all_of(menu))
            .filter(|it| is_named(it.name))
            .collect();
        return origin.print(&all, |all| sizes::left_out_table(all));
    }
    let all = resolution
        .menus
        .iter()
        .flat_map(|menu| menu.instance_types.iter().map(move |size| (menu, size)));
    let wanted = all.filter(|(_, size)| is_named(&size.name) && filter.admits_size(size));
    let mut all: Vec<_> = wanted
        .filter_map(|(menu, size)| Size::of(menu, size, |it| filter.admits_offering(it)))
        .collect();
    all.sort_by_key(Size::usual_price);
    if all.is_empty() {
        tell("note", "no size matches; --left-out lists those that cannot be launched");
    }
    origin.print(&all, |all| sizes::table(all))
}

pub fn show(ShowArguments { size, origin }: &ShowArguments) -> anyhow::Result<()> {
    let resolution = origin.resolve()?;
    let is_it = |name: &str| {
        name.eq_ignore_ascii_case(size) || name.eq_ignore_ascii_case(&format!("Standard_{size}"))
    };
    let mut all = resolution
        .menus
        .iter()
        .flat_map(|menu| menu.instance_types.iter().map(move |size| (menu, size)));
    let found =
        all.find(|(_, it)| is_it(&it.name)).and_then(|(menu, size)| Size::of(menu, size, |_| true));
    let found = found.ok_or_else(|| {
        match resolution
            .menus
            .iter()
            .flat_map(|menu| LeftOut::all_of(menu))
            .find(|it| is_it(it.name))
        {
            Some(LeftOut { name, reason, .. }) => anyhow!("{name} cannot be launched: {reason}"),
            None => {
                anyhow!("the catalog has no size {size}; `catalog list` shows those that it has")
            }
        }
    })?;
    origin.print(&found, sizes::details)
}
