//! `karpenter-capi catalog import`.

use std::path::{Path, PathBuf};

use clap::Args;
use karpenter_capi_core::{
    api::kind::Kind,
    catalog::azure::{
        import::{Export, Exports, import},
        region_name,
    },
    model::{Text, names::is_dns_subdomain},
    state::manifest::{InputError, as_text},
};
use serde_json::{Value, json};

use crate::cli::{ManifestFormat, files, print_data, print_manifest, tell};

/// `kubectl apply` keeps a copy of the object in an annotation, and all annotations together may be this large.
const LARGEST_APPLIED: usize = 256 << 10;

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi catalog import --region westeurope --skus skus.json --usage usage.json > catalog.yaml")]
pub struct Arguments {
    /// The Azure region, such as westeurope.
    #[arg(long, value_parser = region)]
    region: Text,
    /// The output of `az vm list-skus --location REGION --all -o json` [default: the built-in sizes, in every zone].
    #[arg(long, value_name = "FILE")]
    skus: Option<PathBuf>,
    /// Pages of the Retail Prices API [default: the built-in prices].
    #[arg(long, value_name = "FILE", num_args = 1..)]
    prices: Vec<PathBuf>,
    /// The output of `az vm list-usage --location REGION -o json` [default: no quota].
    #[arg(long, value_name = "FILE")]
    usage: Option<PathBuf>,
    /// The InstanceCatalog's name [default: the region].
    #[arg(long, value_parser = object_name)]
    name: Option<String>,
    /// The form of the output.
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: ManifestFormat,
}

fn region(text: &str) -> Result<Text, &'static str> {
    let is_plain = |region: &Text| {
        (1..=50).contains(&region.len()) && region.bytes().all(|b| b.is_ascii_alphanumeric())
    };
    Some(region_name(text)).filter(is_plain).ok_or("write a region such as westeurope")
}

fn object_name(text: &str) -> Result<String, &'static str> {
    is_dns_subdomain(text)
        .then(|| text.into())
        .ok_or("use lower-case letters, digits, dashes and dots")
}

fn read(path: &Path) -> Result<Export, InputError> {
    Export::read(&path.display().to_string(), &as_text(&files::read_bytes(path)?))
        .map_err(InputError)
}

/// One line per size and quota, so that a new export makes a diff that can be read. JSON is YAML too.
fn as_yaml(catalog: &Value) -> String {
    let lines = |list: &Value, indent: &str| -> String {
        let entries =
            list.as_array().into_iter().flatten().filter_map(Value::as_object).map(|entry| {
                let mut fields: Vec<_> = entry.iter().collect();
                fields.sort_by_key(|(field, _)| *field != "name");
                fields
                    .iter()
                    .map(|(field, value)| format!("{field}: {value}"))
                    .collect::<Vec<_>>()
                    .join(", ")
            });
        entries.map(|entry| format!("{indent}- {{{entry}}}\n")).collect()
    };
    let (spec, version) = (&catalog["spec"], Kind::InstanceCatalog.api_version());
    let (name, region, sizes) = (
        &catalog["metadata"]["name"],
        &spec["azure"]["region"],
        lines(&spec["azure"]["sizes"], "      "),
    );
    let quotas = if spec["quotas"].is_array() {
        format!("  quotas:\n{}", lines(&spec["quotas"], "    "))
    } else {
        String::new()
    };
    format!(
        "apiVersion: {version}\nkind: InstanceCatalog\nmetadata:\n  name: {name}\nspec:\n{quotas}  azure:\n    region: {region}\n    sizes:\n{sizes}"
    )
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let exports = Exports {
        skus: arguments.skus.as_deref().map(read).transpose()?,
        prices: arguments.prices.iter().map(|path| read(path)).collect::<Result<_, _>>()?,
        usage: arguments.usage.as_deref().map(read).transpose()?,
    };
    let (spec, remarks) =
        import(&arguments.region, &exports, jiff::Timestamp::now()).map_err(InputError)?;
    remarks.warnings.iter().for_each(|warning| tell("warning", warning));
    remarks.notes.iter().for_each(|note| tell("note", note));
    let name = arguments.name.as_deref().unwrap_or(&arguments.region);
    let catalog = json!({"apiVersion": Kind::InstanceCatalog.api_version(), "kind": "InstanceCatalog", "metadata": {"name": name}, "spec": spec});
    if catalog.to_string().len() + 1024 > LARGEST_APPLIED {
        tell(
            "warning",
            "the catalog is too large for a plain kubectl apply; use --server-side, as Flux does",
        );
    }
    match arguments.output {
        ManifestFormat::Yaml => print_data(|out| out.write_all(as_yaml(&catalog).as_bytes())),
        ManifestFormat::Json => print_manifest(&catalog, ManifestFormat::Json),
    }
}
