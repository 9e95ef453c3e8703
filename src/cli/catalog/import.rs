//! `karpenter-capi catalog import`.

use std::path::{Path, PathBuf};

use clap::Args;
use karpenter_capi_core::{
    api::kind::Kind,
    catalog::azure::{
        import::{Export, Exports, import},
        region_name,
    },
    model::{Text, names::is_dns_subdomain, price::Percent},
    state::manifest::{InputError, decode_text},
};
use serde_json::{Value, json};

use crate::cli::{
    files,
    output::{ManifestFormat, print_data, print_json, print_message, print_warnings},
};

/// `kubectl apply` keeps a copy of the object in an annotation, and all annotations together may be
/// only this large.
const MAX_APPLIED_BYTES: usize = 256 << 10;

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi catalog import --region westeurope --skus skus.json --usage usage.json \
> catalog.yaml")]
pub struct Arguments {
    /// The Azure region, such as westeurope.
    #[arg(long, value_parser = parse_region)]
    region: Text,
    /// A file with the output of `az vm list-skus --location REGION --all -o json` [default: the
    /// built-in sizes, in every zone].
    #[arg(long, value_name = "FILE")]
    skus: Option<PathBuf>,
    /// Files with pages from the Azure Retail Prices API [default: the built-in prices].
    #[arg(long, value_name = "FILE", num_args = 1..)]
    prices: Vec<PathBuf>,
    /// A file with the output of `az vm list-usage --location REGION -o json` [default: no quotas].
    #[arg(long, value_name = "FILE")]
    usage: Option<PathBuf>,
    /// A file with the output of `az reservations list -o json` [default: no reservations].
    #[arg(long, value_name = "FILE")]
    reservations: Option<PathBuf>,
    /// A file with the output of `az billing-benefits savings-plan list -o json` [default: no
    /// savings plans].
    #[arg(long, value_name = "FILE")]
    savings_plans: Option<PathBuf>,
    /// How much of each commitment this cluster may use, such as 50% [default: all of it].
    #[arg(long, value_name = "PERCENT")]
    share: Option<Percent>,
    /// The ID of the cluster's subscription. Commitments for other subscriptions are left out.
    #[arg(long, value_name = "ID")]
    subscription: Option<String>,
    /// The resource group of the cluster's VMs. Commitments for other groups are left out.
    #[arg(long, value_name = "NAME")]
    resource_group: Option<String>,
    /// A file with spot eviction rates from `az graph query` [default: no rates].
    #[arg(long, value_name = "FILE")]
    evictions: Option<PathBuf>,
    /// The name of the InstanceCatalog [default: the name of the region].
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: ManifestFormat,
}

fn parse_region(text: &str) -> Result<Text, &'static str> {
    let region = region_name(text);
    if !(1..=50).contains(&region.len()) || !region.bytes().all(|it| it.is_ascii_alphanumeric()) {
        return Err("write a region such as westeurope");
    }
    Ok(region)
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    if !is_dns_subdomain(text) {
        return Err("use lower-case letters, digits, dashes and dots");
    }
    Ok(text.into())
}

fn read(path: &Path) -> Result<Export, InputError> {
    let name = path.display().to_string();
    let bytes = files::read_bytes(path)?;
    Export::read(&name, &decode_text(&name, &bytes)?).map_err(InputError)
}

/// Writes each object of a list on a line of its own, with its name first. The values are written
/// as JSON, which is valid YAML.
fn yaml_list(list: &Value, indent: &str) -> String {
    let mut yaml = String::new();
    for entry in list.as_array().into_iter().flatten().filter_map(Value::as_object) {
        let mut fields: Vec<_> = entry.iter().collect();
        fields.sort_by_key(|(field, _)| *field != "name");
        let fields: Vec<_> =
            fields.iter().map(|(field, value)| format!("{field}: {value}")).collect();
        yaml += &format!("{indent}- {{{}}}\n", fields.join(", "));
    }
    yaml
}

/// Gives each size, quota and commitment one line, so that a new export makes a readable diff.
fn as_yaml(catalog: &Value) -> String {
    let version = Kind::InstanceCatalog.api_version();
    let name = &catalog["metadata"]["name"];
    let spec = &catalog["spec"];
    let mut yaml =
        format!("apiVersion: {version}\nkind: InstanceCatalog\nmetadata:\n  name: {name}\nspec:\n");
    yaml += &format!("  currency: {}\n", spec["currency"]);
    for list in ["reservations", "savingsPlans", "quotas"] {
        if spec[list].is_array() {
            yaml += &format!("  {list}:\n{}", yaml_list(&spec[list], "    "));
        }
    }
    yaml += &format!("  azure:\n    region: {}\n", spec["azure"]["region"]);
    if let Some(disks) = spec["azure"]["disksPerMonth"].as_object() {
        yaml += "    disksPerMonth:\n";
        for (tier, price) in disks {
            yaml += &format!("      {}: {price}\n", json!(tier));
        }
    }
    yaml += "    sizes:\n";
    yaml += &yaml_list(&spec["azure"]["sizes"], "      ");
    yaml
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let exports = Exports {
        skus: arguments.skus.as_deref().map(read).transpose()?,
        prices: arguments.prices.iter().map(|path| read(path)).collect::<Result<_, _>>()?,
        usage: arguments.usage.as_deref().map(read).transpose()?,
        evictions: arguments.evictions.as_deref().map(read).transpose()?,
        reservations: arguments.reservations.as_deref().map(read).transpose()?,
        savings_plans: arguments.savings_plans.as_deref().map(read).transpose()?,
        subscription: arguments.subscription.clone(),
        resource_group: arguments.resource_group.clone(),
        share: arguments.share,
    };
    let (spec, remarks) =
        import(&arguments.region, &exports, jiff::Timestamp::now()).map_err(InputError)?;
    print_warnings(&remarks.warnings);
    for note in &remarks.notes {
        print_message("note", note);
    }
    let name = arguments.name.as_deref().unwrap_or(&arguments.region);
    let catalog = json!({
        "apiVersion": Kind::InstanceCatalog.api_version(),
        "kind": "InstanceCatalog",
        "metadata": {"name": name},
        "spec": spec,
    });
    if catalog.to_string().len() + 1024 > MAX_APPLIED_BYTES {
        print_message(
            "warning",
            "the catalog is too large for a plain kubectl apply; use --server-side, as Flux does",
        );
    }
    match arguments.output {
        ManifestFormat::Yaml => print_data(|out| out.write_all(as_yaml(&catalog).as_bytes())),
        ManifestFormat::Json => print_json(&catalog),
    }
}
