//! Rewrites the built-in Azure catalog from `sizes.csv`, `prices.csv` and `regions.csv` (see
//! `docs/catalog.md`).

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
    path::Path,
};

use anyhow::{Context, Result};

type Row = BTreeMap<String, String>;

const SOURCES: &str = "\
# Facts from DarrenJohns/djtools-azure-vm-sku-locator, Azure/azqr, Azure/cyclecloud-scalelib and
# Azure/terraform-azurerm-avm-utl-regions (MIT); Azure/karpenter-provider-azure, kaito-project/kaito and
# skypilot-org/skypilot (Apache-2.0); and MicrosoftDocs/azure-compute-docs (CC-BY-4.0).
# Written by examples/generate_catalog.rs.
";

const COLUMNS: [&str; 10] = [
    "name",
    "quota_family",
    "quota_vcpus",
    "vcpus",
    "memory_mib",
    "gpu_count",
    "gpu_share",
    "gpu_manufacturer",
    "max_data_disks",
    "ephemeral_os_disk_max_gib",
];

/// A size gets the letter if the column has the word.
const FEATURES: [(&str, &str, char); 7] = [
    ("arch", "arm64", 'r'),
    ("premium_io", "true", 'p'),
    ("accelerated_networking", "true", 'a'),
    ("ephemeral_os_disk", "true", 'e'),
    ("encryption_at_host", "true", 'h'),
    ("hyperv_generations", "1", '1'),
    ("hyperv_generations", "2", '2'),
];

fn read(folder: &Path, file: &str) -> Result<Vec<Row>> {
    let rows = csv::Reader::from_path(folder.join(file))
        .and_then(|reader| reader.into_deserialize().collect());
    rows.with_context(|| format!("cannot read {file}"))
}

fn cell<'a>(row: &'a Row, column: &str) -> Result<&'a str> {
    row.get(column).map(String::as_str).with_context(|| format!("column {column} is missing"))
}

fn size_table(sizes: &[Row]) -> Result<String> {
    let mut table = format!("{SOURCES}# {} features\n", COLUMNS.join(" "));
    for size in sizes {
        for column in COLUMNS {
            let value = cell(size, column)?.replace(' ', "");
            write!(table, "{} ", if value.is_empty() { "-" } else { &value })?;
        }
        table.push('+');
        for (column, word, letter) in FEATURES {
            if cell(size, column)?.contains(word) {
                table.push(letter);
            }
        }
        table.push('\n');
    }
    Ok(table)
}

/// The sources lack many prices of these series, in which a price is proportional to the vCPUs.
const LINEAR_SERIES: [&str; 4] =
    ["standardDASv5Family", "standardDADSv5Family", "standardEASv5Family", "standardEADSv5Family"];

/// Makes up the missing rows of the linear series, from a size that the region offers.
fn missing_prices(sizes: &[Row], prices: &[Row]) -> Result<Vec<Row>> {
    let mut listed = BTreeSet::new();
    for row in prices {
        listed.insert((cell(row, "region")?, cell(row, "size")?));
    }
    let mut made = Vec::new();
    for series in LINEAR_SERIES {
        let mut cpus = BTreeMap::new();
        for size in sizes {
            if cell(size, "quota_family")?.eq_ignore_ascii_case(series) {
                cpus.insert(cell(size, "name")?, cell(size, "quota_vcpus")?.parse::<f64>()?);
            }
        }
        for model in prices {
            let Some(model_cpus) = cpus.get(cell(model, "size")?) else { continue };
            if cell(model, "offered")? == "false" {
                continue;
            }
            for (&name, own_cpus) in &cpus {
                if !listed.insert((cell(model, "region")?, name)) {
                    continue;
                }
                let mut row = model.clone();
                row.insert("size".into(), name.into());
                for column in ["on_demand_usd_h", "spot_usd_h"] {
                    let Ok(price) = cell(model, column)?.parse::<f64>() else { continue };
                    let scaled = (price * own_cpus / model_cpus * 1e6).round() / 1e6;
                    row.insert(column.into(), scaled.to_string());
                }
                made.push(row);
            }
        }
    }
    Ok(made)
}

fn price_table(sizes: &[Row], regions: &[Row], prices: &[Row]) -> Result<String> {
    let mut offered = BTreeMap::new();
    let mut newest = "";
    for row in prices {
        if cell(row, "offered")? != "false" {
            offered.insert((cell(row, "region")?, cell(row, "size")?), row);
            newest = newest.max(cell(row, "on_demand_date")?);
        }
    }
    let mut table = format!(
        "{SOURCES}# The date of the newest price. Then, per region: its name, its number of zones, and for each line of\n\
         # sizes.txt the Linux price in USD per hour, as ON_DEMAND[/SPOT], or - where the size is not offered.\n{newest}\n"
    );
    for region in regions {
        let name = cell(region, "region")?;
        let zones = cell(region, "zones")?;
        write!(table, "{name} {}", if zones.is_empty() { "0" } else { zones })?;
        for size in sizes {
            let Some(row) = offered.get(&(name, cell(size, "name")?)) else {
                table.push_str(" -");
                continue;
            };
            write!(table, " {}", cell(row, "on_demand_usd_h")?.trim_start_matches('0'))?;
            let spot = cell(row, "spot_usd_h")?.trim_start_matches('0');
            if !spot.is_empty() && cell(size, "spot_capable")? == "true" {
                write!(table, "/{spot}")?;
            }
        }
        table.push('\n');
    }
    Ok(table)
}

fn main() -> Result<()> {
    let folder =
        std::env::args_os().nth(1).context("usage: generate_catalog FOLDER_WITH_CSV_FILES")?;
    let folder = Path::new(&folder);
    let sizes = read(folder, "sizes.csv")?;
    let regions = read(folder, "regions.csv")?;
    let mut prices = read(folder, "prices.csv")?;
    prices.extend(missing_prices(&sizes, &prices)?);
    let target = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/core/src/catalog/azure");
    fs::write(target.join("sizes.txt"), size_table(&sizes)?)?;
    fs::write(target.join("prices.txt"), price_table(&sizes, &regions, &prices)?)?;
    Ok(())
}
