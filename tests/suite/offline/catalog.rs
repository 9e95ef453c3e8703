//! `catalog list`, `show` and `import`.

use serde_json::{Value, json};

use crate::{
    fixtures::solitary_pods,
    support::{Outcome, files_in, items, merged, project, read, reference_data, run, text},
};

/// Each input is a flag and the content of its file.
pub fn import(inputs: &[(&str, String)]) -> Outcome {
    let folder = std::env::temp_dir().join(format!(
        "karpenter-capi-{}-{:?}",
        std::process::id(),
        std::thread::current().id()
    ));
    std::fs::create_dir_all(&folder).unwrap();
    let mut arguments = ["catalog", "import", "--region", "West Europe"].map(String::from).to_vec();
    for (at, (flag, content)) in inputs.iter().enumerate() {
        let file = folder.join(format!("export-{at}.json"));
        std::fs::write(&file, content).unwrap();
        arguments.extend([format!("--{flag}"), file.display().to_string()]);
    }
    let outcome = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>(), "");
    std::fs::remove_dir_all(folder).unwrap();
    outcome
}

pub fn look(catalog: &Outcome, command: &str) -> Outcome {
    catalog.assert_exits(0, &[]);
    run(
        &["catalog"]
            .into_iter()
            .chain(command.split(' '))
            .chain(["-f", "-", "-o", "json"])
            .collect::<Vec<_>>(),
        &catalog.stdout,
    )
}

fn sku(name: &str, capabilities: Value, more: Value) -> Value {
    let listed: Vec<_> = capabilities
        .as_object()
        .unwrap()
        .iter()
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();
    let places = json!([{"location": "WestEurope", "zones": ["3", "1", "2"]}]);
    merged(
        json!({
            "resourceType": "virtualMachines",
            "name": name,
            "locations": ["WestEurope"],
            "locationInfo": places,
            "capabilities": listed,
        }),
        more,
    )
}

fn price(price: f64, more: Value) -> Value {
    let row = json!({
        "currencyCode": "USD",
        "retailPrice": price,
        "armRegionName": "westeurope",
        "effectiveStartDate": "2020-01-01T00:00:00Z",
        "productName": "Dsv5 Series Linux",
        "skuName": "D4s v5",
        "serviceName": "Virtual Machines",
        "unitOfMeasure": "1 Hour",
        "type": "Consumption",
        "isPrimaryMeterRegion": false,
        "armSkuName": "Standard_D4s_v5",
    });
    merged(row, more)
}

fn page(rows: &[Value], skip: Option<u32>) -> (&'static str, String) {
    (
        "prices",
        json!({
            "Items": rows,
            "NextPageLink": skip.map(|skip| format!("https://example.com/?$skip={skip}")),
        })
        .to_string(),
    )
}

#[test]
fn list_filters_and_show_explains() {
    let list = run(
        &[
            "catalog",
            "list",
            "--region=westeurope",
            "--family=d,e",
            "--arch=arm64",
            "--min-cpu=4",
            "--max-cpu=4",
            "--min-memory=16Gi",
            "--max-memory=16Gi",
            "--capacity-type=spot",
            "-o=json",
        ],
        "",
    )
    .json();
    assert!(
        items(&list).len() > 1
            && items(&list).iter().all(|it| text(&it["name"]).starts_with("Standard_D4p")
                && items(&it["offerings"]).len() == 1),
        "{list:#}"
    );
    let table = run(&["catalog", "list", "t4", "--gpu", "--max-cpu=4"], "").stdout;
    assert_eq!(
        table.lines().map(|line| line.split(' ').next().unwrap()).collect::<Vec<_>>(),
        ["SIZE", "Standard_NC4as_T4_v3"]
    );
    assert!(
        run(&["catalog", "show", "d4s_v5"], "").stdout.contains("Quota family: standarddsv5family")
    );
    run(&["catalog", "show", "Standard_B1s"], "").assert_exits(1, &["minimum"]);
    run(&["catalog", "show", "nonesuch"], "").assert_exits(1, &["no size nonesuch"]);
}

#[test]
fn restrictions_zones_and_unknown_sizes_come_from_the_sku_export() {
    let zonal = |zones: Value| {
        json!({
            "restrictions": [
                {"type": "Zone", "values": ["westeurope"], "restrictionInfo": {"zones": zones}},
            ],
        })
    };
    let future = json!({
        "vCPUs": "8",
        "vCPUsAvailable": "4",
        "MemoryGB": "7.5",
        "CpuArchitectureType": "Arm64",
        "GPUs": "1",
    });
    let rows = json!({
        "value": [
            sku("Standard_D4s_v5", json!({"LowPriorityCapable": "False"}), zonal(json!(["1", "4"]))),
            sku("Standard_D8s_v5", json!({}), zonal(json!(["1", "2", "3"]))),
            sku("Standard_D16s_v5", json!({}), json!({"restrictions": [{"type": "Location", "values": ["WestEurope"]}]})),
            sku("Standard_D32s_v5", json!({}), json!({"locations": ["eastus"]})),
            sku("Standard_D48s_v5", json!({}), json!({"resourceType": "disks"})),
            sku("Standard_NP10s", json!({"GPUs": "1"}), json!({})),
            sku("Standard_NX8-4ps_B9_v9", future, json!({"family": "Standard NXv9 Family"})),
            sku("Standard_Unpriced", json!({"vCPUs": "2", "MemoryGB": "4"}), json!({})),
        ],
    });
    let catalog = import(&[
        ("skus", rows.to_string()),
        page(&[price(1.0, json!({"armSkuName": "Standard_NX8-4ps_B9_v9"}))], None),
    ]);
    catalog.assert_exits(
        0,
        &[
            "restricted for this subscription: Standard_D16s_v5",
            "lack of a price: Standard_Unpriced",
        ],
    );
    assert_eq!(items(&look(&catalog, "list").json()).len(), 4);
    let offerings = look(&catalog, "show D4s_v5").json()["offerings"].take();
    assert_eq!(
        (items(&offerings).len(), &offerings[0]["zones"]),
        (1, &json!(["westeurope-2", "westeurope-3"]))
    );
    assert_eq!(look(&catalog, "show D8s_v5").json()["offerings"][0]["zones"], json!([]));
    let future = look(&catalog, "list --gpu").json();
    let label = |key: &str| future[0]["labels"][format!("karpenter.azure.com/sku-{key}")].clone();
    assert_eq!(
        json!([
            items(&future).len(),
            label("cpu"),
            label("memory"),
            label("series"),
            future[0]["quotaFamily"]
        ]),
        json!([1, "4", "7680", "NXps_v9", "standardnxv9family"])
    );
}

#[test]
fn only_the_current_linux_price_counts() {
    let traps = [
        json!({"productName": "Virtual Machines Dsv5 Series Windows"}),
        json!({"productName": "Dsv5 Series Win"}),
        json!({"productName": "Dsv5 Series Cloud Services"}),
        json!({"productName": "Dsv5 Series DedicatedHost"}),
        json!({"skuName": "D4s v5 Low Priority"}),
        json!({"type": "Reservation"}),
        json!({"type": "DevTestConsumption"}),
        json!({"serviceName": "Storage"}),
        json!({"armRegionName": "eastus"}),
        json!({"retailPrice": 0}),
        json!({"effectiveEndDate": "2021-01-01T00:00:00Z"}),
        json!({"effectiveStartDate": "2999-01-01T00:00:00Z"}),
        json!({"effectiveStartDate": "2019-01-01T00:00:00Z"}),
    ];
    let mut rows: Vec<_> = traps.into_iter().map(|trap| price(0.001, trap)).collect();
    rows.extend([price(0.5, json!({})), price(0.25, json!({"skuName": "D4s v5 Spot"}))]);
    let offerings = look(&import(&[page(&rows, None)]), "show D4s_v5").json()["offerings"].take();
    assert_eq!([0, 1].map(|at| &offerings[at]["computePerHour"]), [0.5, 0.25]);

    let euros = price(0.4, json!({"currencyCode": "EUR"}));
    assert_eq!(
        items(&look(&import(&[page(std::slice::from_ref(&euros), None)]), "list").json()).len(),
        1
    );
    import(&[page(&[euros, price(0.5, json!({}))], None)]).assert_exits(2, &["EUR, USD"]);
}

#[test]
fn an_export_that_is_cut_short_or_of_the_wrong_kind_is_named() {
    let row = [price(0.5, json!({}))];
    let first = page(&row, Some(1));
    let second = page(&row, Some(2));
    let last = page(&row, None);
    assert!(!import(&[last.clone(), first.clone(), second.clone()]).stderr.contains("warning"));
    import(&[first.clone(), second.clone()])
        .assert_exits(0, &["export-1.json: the export is incomplete"]);
    import(&[second, last.clone()]).assert_exits(0, &["incomplete: 1 earlier rows"]);
    import(&[("prices", first.1[..100].into())])
        .assert_exits(2, &["export-0.json: it is truncated"]);
    import(&[("usage", String::new())]).assert_exits(2, &["it is empty"]);
    import(&[("usage", last.1)]).assert_exits(2, &["az vm list-usage"]);
    import(&[("skus", "Name  Zones".into())]).assert_exits(2, &["-o json"]);
    let elsewhere = json!([sku("Standard_D4s_v5", json!({}), json!({"locations": ["eastus"]}))]);
    import(&[("skus", elsewhere.to_string())])
        .assert_exits(2, &["no size in westeurope, only in eastus"]);
}

#[test]
fn the_planner_stays_within_the_imported_quota() {
    let quota =
        |name, used, limit| json!({"name": {"value": name}, "currentValue": used, "limit": limit});
    let usage = json!([
        quota("cores", "4", "20"),
        quota("lowPriorityCores", "0", "4"),
        quota("Standard DASv5 Family", "2", "8"),
        quota("standardDSv5Family", "0", "0"),
        quota("availabilitySets", "0", "0")
    ]);
    let catalog = import(&[("usage", usage.to_string())]).stdout;
    let pair = read(project("examples/nodepool.yaml"))
        .replace("spec: {}", "spec: {catalogRef: {name: westeurope}}")
        .replace("[on-demand]", "[on-demand, spot]")
        .replace(
            "sku-family\n          operator: In\n          values: [D, E, F]",
            "sku-series\n          operator: In\n          values: [Das_v5, Ds_v5, Dds_v5]",
        );
    let files =
        [read(project("examples/cluster.yaml")), catalog, pair, solitary_pods(12)].join("\n---\n");
    let plan = run(&["plan", "-f", "-", "-o", "json"], &files).json();
    let count = |capacity_type: &str, size: &str| {
        items(&plan["nodeClaims"])
            .iter()
            .filter(|it| {
                it["capacityType"] == capacity_type && text(&it["instanceType"]).contains(size)
            })
            .count()
    };
    assert_eq!(
        [
            count("spot", "D2"),
            count("on-demand", "D2as_v5"),
            count("on-demand", "D2ds_v5"),
            count("on-demand", "D2s_v5")
        ],
        [2, 3, 5, 0]
    );
    assert!(
        text(&plan["unschedulable"][1]["reason"]).contains("quota in InstanceCatalog westeurope"),
        "{plan:#}"
    );
    run(&["render", "-f", "-"], files.replace("location: westeurope", "location: eastus"))
        .assert_exits(2, &["region westeurope"]);
}

#[test]
fn a_whole_region_with_something_to_say_of_every_size_fits_in_kubectls_annotation() {
    let all = run(&["catalog", "list", "--region=westeurope", "-o=json"], "").json();
    let facts = json!({
        "EphemeralOSDiskSupported": "True",
        "CachedDiskBytes": "1999000000000",
        "DiskControllerTypes": "SCSI,NVMe",
    });
    let names = items(&all).iter().map(|size| text(&size["name"]));
    let catalog = import(&[(
        "skus",
        names.map(|name| sku(name, facts.clone(), json!({}))).collect::<Value>().to_string(),
    )]);
    assert!(
        !catalog.stderr.contains("too large") && catalog.stdout.len() < 230 << 10,
        "{} bytes: {}",
        catalog.stdout.len(),
        catalog.stderr
    );
    assert_eq!(items(&look(&catalog, "list").json()).len(), items(&all).len());
}

#[test]
#[ignore = "needs upstream files in KARPENTER_CAPI_REFERENCE"]
fn every_real_export_imports_and_agrees_with_the_built_in_facts() {
    let reference = reference_data();
    for file in files_in(format!("{reference}/azure/samples"), "json") {
        let name = file.file_name().unwrap().to_str().unwrap();
        let flag =
            ["skus", "prices", "usage"].into_iter().find(|flag| name.contains(flag)).unwrap();
        let mut regions =
            ["northeurope", "southcentralus", "francecentral", "westeurope"].into_iter();
        let region = regions.find(|region| name.contains(region)).unwrap_or("eastus");
        let catalog = run(
            &[
                "catalog",
                "import",
                "--region",
                region,
                &format!("--{flag}"),
                file.to_str().unwrap(),
            ],
            "",
        );
        assert!(!items(&look(&catalog, "list").json()).is_empty(), "{name}");
        assert_eq!(
            catalog.stderr.contains("incomplete"),
            ["page1", "page2", "items-2026"].iter().any(|it| name.contains(it)),
            "{name}"
        );
        let disagreeing: Vec<_> = catalog
            .stdout
            .lines()
            .filter(|line| {
                ["SCSI", "NVMe", "SNP", "TDX", "TrustedLaunch"].iter().any(|it| line.contains(it))
            })
            .collect();
        assert_eq!(disagreeing, [""; 0], "{name}");
    }
}
