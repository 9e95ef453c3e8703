//! A node's whole price, commitments, ceilings, `cost` and `history`.

use karpenter_capi_simulator::objects::documents;
use serde_json::{Value, json};

use super::{
    catalog::{import, look},
    dump::{Dump, cores, pod},
};
use crate::support::{Outcome, items, merged, project, read, run, text};

const CEILING: &str = "karpenter.cluster.x-k8s.io/max-price-per-hour";

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[track_caller]
fn assert_close(found: &Value, expected: f64) {
    assert!((number(found) - expected).abs() < 1e-5, "{found} is not {expected}");
}

fn ours(kind: &str, spec: Value) -> Value {
    let metadata = json!({"name": "c"});
    json!({"apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec})
}

fn on(command: &str, objects: &[Value]) -> Outcome {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    let arguments: Vec<_> = command.split(' ').chain(["-f", "-"]).collect();
    run(&arguments, list.to_string())
}

fn pending(count: usize) -> Value {
    let spec = json!({"replicas": count, "template": pod("1900m", "2Gi")});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec})
}

#[test]
fn a_price_includes_the_templates_disks_and_windows() {
    let cluster = documents(&read(project("examples/cluster.yaml"))).unwrap();
    let typed = |gib, sku| json!({"diskSizeGB": gib, "managedDisk": {"storageAccountType": sku}});
    let usual = json!({"diskSizeGB": 128, "managedDisk": null, "diffDiskSettings": null});
    let cases = [
        (json!({}), "D8ds_v5", 19.71, [0.0, 0.0]),
        (json!({}), "D8d_v5", 5.89, [0.0, 0.0]),
        (json!({"osDisk": {"diffDiskSettings": {"option": "Local"}}}), "D8ds_v5", 0.0, [0.0, 0.0]),
        (
            json!({"osDisk": typed(30, "StandardSSD_LRS"), "dataDisks": [typed(256, "Premium_LRS")]}),
            "D8ds_v5",
            2.40 + 38.01,
            [0.0, 0.0],
        ),
        (json!({"osDisk": {"osType": "Windows"}}), "E8-4ds_v5", 19.71, [8.0 * 0.046, 8.0 * 0.02]),
    ];
    for (change, size, disks_per_month, licences) in cases {
        let mut objects = cluster.clone();
        for template in objects.iter_mut().filter(|it| it["kind"] == "AzureMachineTemplate") {
            let spec = &mut template["spec"]["template"]["spec"];
            *spec = merged(merged(spec.clone(), json!({"osDisk": usual})), change.clone());
        }
        let shown = on(&format!("catalog show {size} -o json"), &objects).json();
        assert_eq!((text(&shown["currency"]), items(&shown["offerings"]).len()), ("USD", 2));
        for (offering, licence) in items(&shown["offerings"]).iter().zip(licences) {
            assert_close(&offering["disksPerHour"], disks_per_month / 730.0);
            assert_close(&offering["licencePerHour"], licence);
            let whole = number(&offering["computePerHour"]) + disks_per_month / 730.0 + licence;
            assert_close(&json!(text(&offering["price"]).parse::<f64>().unwrap()), whole);
        }
    }
}

#[test]
fn plans_use_a_commitment_up_to_its_amount_and_no_further() {
    let plan = |commitments: Value, pods| {
        let class = ours("ClusterAPINodeClass", json!({"catalogRef": {"name": "c"}}));
        let objects =
            [ours("InstanceCatalog", commitments), class, Dump::new().pool, pending(pods)];
        on("plan -o json", &objects).json()
    };
    let cpus_of = |plan: &Value, series: &str| -> u32 {
        let labels = items(&plan["nodeClaims"]).iter().map(|node| &node["labels"]);
        let own = labels.filter(|it| it["karpenter.azure.com/sku-series"] == series);
        own.map(|it| text(&it["karpenter.azure.com/sku-cpu"]).parse::<u32>().unwrap()).sum()
    };
    let reserved = |more: Value| {
        let entry =
            json!({"instanceType": "Standard_E8s_v5", "quantity": 4, "expires": "2999-06-01"});
        json!({"reservations": [merged(entry, more)]})
    };
    let cases = [
        (json!({}), 40, 32),
        (json!({}), 4, 8),
        (json!({"share": "50%"}), 40, 16),
        (json!({"expires": "2020-06-01"}), 40, 0),
        (json!({"starts": "2998-01-01T00:00:00Z"}), 40, 0),
    ];
    for (more, pods, expected) in cases {
        let plan = plan(reserved(more.clone()), pods);
        assert_eq!(cpus_of(&plan, "Es_v5"), expected, "{more} for {pods} pods");
        assert_close(&plan["coveredPerHour"], f64::from(expected) * 0.063);
        let left = number(&plan["pricePerHour"]) - number(&plan["coveredPerHour"]);
        assert_close(&plan["stillToPayPerHour"], left);
    }
    let fixed = plan(reserved(json!({"flexible": false})), 40);
    let sizes = items(&fixed["nodeClaims"]).iter().map(|node| &node["instanceType"]);
    assert_eq!(sizes.filter(|size| **size == "Standard_E8s_v5").count(), 4);
}

fn committed(dump: Dump, commitments: Value) -> Dump {
    Dump { catalog: commitments, ..dump }
}

#[test]
fn a_savings_plan_comes_before_spot_and_spot_before_list_prices() {
    let any_type = json!({"spec": {"template": {"spec": {"requirements": []}}}});
    let plans = json!({"savingsPlans": [{"perHour": "0.38", "discount": "50%"}]});
    let dump = committed(Dump::new().pool(any_type), plans).with(pending(16));
    let plan = dump.run(&["plan", "-o", "json"]).json();
    assert_close(&plan["coveredPerHour"], 0.76);
    assert_close(&plan["stillToPayPerHour"], 0.38);
}

#[test]
fn consolidation_minimizes_what_is_still_to_pay() {
    let reserved =
        |size, count| json!({"reservations": [{"instanceType": size, "quantity": count}]});
    let changes = |dump: Dump| dump.run(&["plan", "-o", "json"]).json()["changes"].take();

    // Pods move onto an unused reservation, although its size is dearer.
    let full = Dump::new().node("a", "large", cores(7));
    let moved = changes(committed(full, reserved("huge", 1)));
    assert_eq!(moved["moves"][0]["added"][0]["instanceType"], "huge", "{moved}");
    assert_close(&moved["moves"][0]["savingPerHour"], 0.38);

    let wasteful = || Dump::new().node("a", "huge", cores(1)).node("b", "huge", cores(1));
    let kept = changes(committed(wasteful(), reserved("huge", 2)));
    assert!(items(&kept["moves"]).is_empty(), "{kept}");
    let why = committed(wasteful(), reserved("huge", 2)).run(&["explain", "node", "a"]).stdout;
    assert!(why.contains("a commitment pays for it"), "{why}");

    // The other node takes the cover over, so one of the two goes and nothing is launched.
    let halved = changes(committed(wasteful(), reserved("huge", 1)));
    assert_close(&halved["pricePerHourAfter"], 1.0);
    assert_close(&halved["coveredPerHourAfter"], 1.0);

    let empty = changes(committed(Dump::new().node("a", "huge", vec![]), reserved("huge", 1)));
    assert_eq!(empty["moves"][0]["reason"], "Empty");
}

#[test]
fn a_ceiling_holds_and_its_pods_say_so() {
    let capped =
        |price: &str| Dump::new().pool(json!({"metadata": {"annotations": {CEILING: price}}}));
    let plan = capped("1").node("a", "medium", cores(3)).with(pending(20));
    let plan = plan.run(&["plan", "-o", "json"]).json();
    assert!((0.7..=0.8).contains(&number(&plan["pricePerHour"])), "{plan}");
    let reason = text(&plan["unschedulable"][0]["reason"]);
    assert!(reason.contains("its ceiling of 1 USD per hour"), "{reason}");

    // A pool at its ceiling can still get cheaper.
    let plan = capped("1").node("a", "huge", cores(1)).run(&["plan", "-o", "json"]).json();
    assert_close(&plan["changes"]["pricePerHourAfter"], 0.1);

    let plan = capped("$5").with(pending(1)).run(&["plan", "-o", "json"]).json();
    let reason = text(&plan["unschedulable"][0]["reason"]);
    assert!(reason.contains(CEILING) && reason.contains("\"$5\" is not a price"), "{reason}");
}

#[test]
fn exports_of_commitments_rates_and_disks_are_imported() {
    let active =
        json!({"provisioningState": "Succeeded", "expiryDateTime": "2999-01-01T00:00:00.5Z"});
    let reservation = |more: Value| {
        let own =
            json!({"reservedResourceType": "VirtualMachines", "quantity": 2, "displayName": "r"});
        let sku = json!({"name": "standard_d8s_v5"});
        let properties = merged(active.clone(), own);
        merged(json!({"location": "westeurope", "sku": sku, "properties": properties}), more)
    };
    let reservations = json!({"value": [
        reservation(json!({"properties": {"instanceFlexibility": "Off"}})),
        reservation(json!({"location": "eastus"})),
        reservation(json!({"properties": {"reservedResourceType": "SqlDatabases"}})),
        reservation(json!({"properties": {"provisioningState": "Cancelled"}})),
        reservation(json!({"properties": {"expiryDateTime": "2020-01-01T00:00:00Z"}})),
    ]});
    let plan = |sku, currency| {
        let commitment = json!({"grain": "Hourly", "currencyCode": currency, "amount": 1.5});
        merged(
            active.clone(),
            json!({"sku": {"name": sku}, "term": "P3Y", "commitment": commitment}),
        )
    };
    let plans = json!([
        plan("Compute_Savings_Plan", "EUR"),
        plan("Compute_Savings_Plan", "USD"),
        plan("Database_Savings_Plan", "EUR"),
    ]);
    let price = |more: Value| {
        let row = json!({
            "armRegionName": "westeurope", "currencyCode": "EUR", "type": "Consumption",
            "serviceName": "Virtual Machines", "armSkuName": "Standard_D8s_v5",
        });
        merged(row, more)
    };
    let disk = |meter: &str, amount: f64| {
        price(json!({
            "serviceName": "Storage", "productName": "Premium SSD Managed Disks",
            "unitOfMeasure": "1/Month", "meterName": meter, "retailPrice": amount,
        }))
    };
    let prices = json!([
        price(
            json!({"retailPrice": 0.4, "savingsPlan": [{"term": "3 Years", "retailPrice": 0.2}]})
        ),
        price(json!({"retailPrice": 0.1, "skuName": "D8s v5 Spot"})),
        price(json!({"retailPrice": 0.75, "productName": "Virtual Machines Dsv5 Series Windows"})),
        disk("P10 LRS Disk", 14.6),
        disk("P10 LRS Disk Mount", 1.0),
    ]);
    let rate = json!({"evictionRate": "10-15"});
    let row =
        json!({"location": "westeurope", "sku": {"name": "standard_d8s_v5"}, "properties": rate});
    let inputs = [
        ("reservations", reservations.to_string()),
        ("savings-plans", plans.to_string()),
        ("prices", prices.to_string()),
        ("evictions", json!({"data": [row], "skip_token": null}).to_string()),
    ];
    let catalog = import(&inputs);
    catalog.assert_exits(0, &[
        "reservations: 1 taken, 1 left out as expired, 1 left out as for another region, 1 left out \
         as not active, 1 left out as not for VMs",
        "savings plans: 1 taken, 1 left out as in another currency",
    ]);
    for line in [
        r#"{name: "r", expires: "2999-01-01T00:00:00Z", flexible: false, instanceType: "Standard_D8s_v5", quantity: 2}"#,
        r#"perHour: "1.5", term: "P3Y"}"#,
        r#"evicted: 13, onDemand: "0.4", p3y: "0.2", spot: "0.1", win: "0.35""#,
    ] {
        assert!(catalog.stdout.contains(line), "{line} is not in {}", catalog.stdout);
    }
    let shown = look(&catalog, "show D8s_v5").json();
    assert_eq!(
        (&shown["currency"], &shown["offerings"][0]["price"]),
        (&json!("EUR"), &json!("0.42"))
    );

    let scope = json!({"resourceGroupId": "/subscriptions/a/resourceGroups/other"});
    let confined = reservation(json!({"id": "r", "properties": {"appliedScopeProperties": scope}}));
    import(&[("reservations", json!([confined, confined]).to_string())])
        .assert_exits(0, &["1 taken, 1 left out as listed twice", "pass --resource-group"]);

    let first_page = merged(reservations.clone(), json!({"nextLink": "https://example.com/2"}));
    let without_quantity = json!([reservation(json!({"properties": {"quantity": null}}))]);
    let errors = [
        ("reservations", plans.to_string(), "no row has reservedResourceType"),
        ("savings-plans", reservations.to_string(), "no row has commitment"),
        ("reservations", without_quantity.to_string(), "entry 1 has no usable quantity"),
        ("reservations", reservations.to_string()[..99].into(), "it is truncated"),
        ("reservations", first_page.to_string(), "the export is incomplete"),
        ("evictions", "[]".into(), "no row has an evictionRate in westeurope"),
    ];
    for (flag, content, cause) in errors {
        import(&[(flag, content)]).assert_exits(2, &["export-0.json", cause]);
    }
}

#[test]
fn a_spot_size_that_is_often_taken_back_loses_to_one_that_is_a_little_dearer() {
    for (rate, expected) in [(3, "Standard_D4s_v5"), (25, "Standard_D4as_v5")] {
        let sizes = json!([
            {"name": "Standard_D4s_v5", "spot": "0.040", "evicted": rate},
            {"name": "Standard_D4as_v5", "spot": "0.044", "evicted": 3},
        ]);
        let catalog =
            ours("InstanceCatalog", json!({"azure": {"region": "eastus", "sizes": sizes}}));
        let class = ours("ClusterAPINodeClass", json!({"catalogRef": {"name": "c"}}));
        let any_type = json!({"spec": {"template": {"spec": {"requirements": []}}}});
        let pool = Dump::new().pool(any_type).pool;
        let plan = on("plan -o json", &[catalog, class, pool, pending(1)]).json();
        assert_eq!(plan["nodeClaims"][0]["instanceType"], expected);
        // The charge decides, and is no part of the price.
        assert!([0.040, 0.044].contains(&number(&plan["computePerHour"])), "{plan}");
    }
}

fn foreign_node(name: &str, size: &str, labels: Value) -> Value {
    let own = json!({"node.kubernetes.io/instance-type": size, "topology.kubernetes.io/region": "eastus"});
    let allocatable = json!({"cpu": 4, "memory": "16Gi", "pods": 110});
    let metadata = json!({"name": name, "labels": merged(own, labels)});
    json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": allocatable}})
}

#[test]
fn shares_follow_requests_and_add_up_for_any_node_whose_size_is_known() {
    let bound = |namespace: &str, team: &str, node: &str, requests: Value| {
        let metadata = json!({"name": node, "namespace": namespace, "labels": {"team": team}});
        let head = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
        merged(merged(head, requests), json!({"spec": {"nodeName": node}}))
    };
    let objects = [
        foreign_node("a", "Standard_D4s_v5", json!({})),
        foreign_node("b", "Standard_D4s_v5", json!({"cluster.x-k8s.io/interruptible": ""})),
        foreign_node("c", "m5.large", json!({})),
        bound("shop", "1.10", "a", pod("2", "4Gi")),
        // These requests are more than the node has.
        bound("batch", "=1+1<b>", "b", pod("8", "32Gi")),
    ];
    let cost = on("cost -o json", &objects).json();
    let [on_demand, spot] = [0, 1].map(|at| number(&cost["nodes"][at]["pricePerHour"]));
    assert_close(&json!(on_demand), 0.192 + 0.027);
    assert_close(&cost["pricePerHour"], on_demand + spot);
    assert_close(&cost["spotSavingPerHour"], on_demand - spot);
    assert_close(&cost["idlePerHour"], on_demand * 0.625);
    let share = |name| items(&cost["namespaces"]).iter().find(|it| it["name"] == name).unwrap();
    assert_close(&share("shop")["pricePerHour"], on_demand * 0.375);
    assert_close(&share("batch")["pricePerHour"], spot);
    assert_eq!(cost["unpricedNodes"], json!(["c"]));

    for by in ["namespace", "workload", "label=team", "pool", "node"] {
        let csv = on(&format!("cost --by {by} -o csv"), &objects).stdout;
        let prices = csv.lines().skip(1).map(|row| row.split(',').nth(3).unwrap().parse::<f64>());
        assert_close(&cost["pricePerHour"], prices.map(Result::unwrap).sum());
    }
    let csv = on("cost --by label=team -o csv", &objects).stdout;
    assert!(csv.contains(",'=1+1<b>,") && csv.contains(",'1.10,"), "{csv}");
    let page = on("cost --by label=team -o html", &objects).stdout;
    assert!(page.contains("=1+1&lt;b&gt;") && page.contains("Prices are in USD"), "{page}");

    let plans = json!({"savingsPlans": [{"perHour": "0.5"}]});
    let cost =
        on("cost -o json", &[&objects[..], &[ours("InstanceCatalog", plans)]].concat()).json();
    assert_close(&cost["coveredPerHour"], 0.192);
    assert_close(&cost["commitments"][0]["unusedPerHour"], 0.5 - 0.192);
    on("cost", &[pending(1)]).assert_exits(2, &["the files hold no Node"]);
}

#[test]
fn a_fraction_of_a_fixed_reservation_is_used_and_an_overlay_leaves_disks_to_pay() {
    let pool = |sizes: &[&str]| {
        let sizes =
            json!({"key": "node.kubernetes.io/instance-type", "operator": "In", "values": sizes});
        let on_demand =
            json!({"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]});
        let spec = json!({"template": {"spec": {"requirements": [sizes, on_demand]}}});
        let mut objects = crate::claims::pool_of(Vec::new(), spec);
        objects[1]["spec"] = json!({"catalogRef": {"name": "c"}});
        let reservation = json!({"instanceType": "Standard_D8s_v5", "quantity": 3, "share": "60%", "flexible": false});
        objects.push(ours("InstanceCatalog", json!({"reservations": [reservation]})));
        objects
    };
    let plan = |objects: Vec<Value>, pods| {
        on("plan -o json", &[objects, vec![pending(pods)]].concat()).json()
    };
    let wide = plan(pool(&["Standard_D8s_v5", "Standard_D8als_v6"]), 8);
    assert_eq!(crate::claims::outcome(&wide).0, "Standard_D8s_v5 Standard_D8s_v5");

    let spec = json!({"requirements": [], "priceAdjustment": "-20%"});
    let overlay = crate::claims::object("karpenter.sh/v1alpha1", "NodeOverlay", "o", spec);
    let discounted = plan([pool(&["Standard_D8s_v5"]), vec![overlay]].concat(), 1);
    assert_close(
        &discounted["coveredPerHour"],
        number(&discounted["nodeClaims"][0]["computePerHour"]),
    );
}

#[test]
fn prices_in_two_currencies_are_never_added() {
    let mut objects =
        crate::claims::pool_of(vec![crate::claims::size("yen", 2, json!([]))], json!({}));
    objects[1]["spec"]["currency"] = "JPY".into();
    let mut in_dollars = crate::claims::pool_of(Vec::new(), json!({"weight": 10}));
    in_dollars[0]["metadata"]["name"] = "q".into();
    in_dollars[0]["spec"]["template"]["spec"]["nodeClassRef"]["name"] = "d".into();
    in_dollars[1]["metadata"]["name"] = "d".into();
    let mut too_large = pending(1);
    too_large["metadata"]["name"] = "large".into();
    too_large["spec"]["template"] = pod("4", "2Gi");
    let plan =
        on("plan -o json", &[objects, in_dollars, vec![pending(1), too_large]].concat()).json();
    assert_eq!(
        (text(&plan["currency"]), crate::claims::outcome(&plan)),
        ("JPY", ("yen".into(), 1))
    );
    assert!(plan["unschedulable"].to_string().contains("has prices in USD"), "{plan}");
}

#[test]
fn a_gpu_that_is_held_through_a_claim_is_charged_to_the_claims_pods() {
    let object = |version: &str, kind: &str, name: &str, rest: Value| {
        merged(json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}}), rest)
    };
    let labels = json!({
        "node.kubernetes.io/instance-type": "Standard_NC64as_T4_v3",
        "topology.kubernetes.io/region": "eastus",
    });
    let allocatable = json!({"cpu": "64", "memory": "400Gi", "pods": "110"});
    let node = json!({"metadata": {"labels": labels}, "status": {"allocatable": allocatable}});
    let slice = json!({"spec": {
        "driver": "gpu.nvidia.com", "nodeName": "n", "pool": {"name": "n", "resourceSliceCount": 1},
        "devices": (["0", "1", "2", "3"].map(|name| json!({"name": name}))),
    }});
    let claim = |name, metadata: Value, devices: &[&str]| {
        let result = |device| json!({"driver": "gpu.nvidia.com", "pool": "n", "device": device});
        let results: Vec<_> = devices.iter().map(result).collect();
        let status = json!({"allocation": {"devices": {"results": results}}});
        let rest = json!({"metadata": metadata, "spec": {}, "status": status});
        object("resource.k8s.io/v1", "ResourceClaim", name, rest)
    };
    let user = |name, claim: Value| {
        let spec =
            json!({"nodeName": "n", "containers": [{"name": "a"}], "resourceClaims": [claim]});
        object("v1", "Pod", name, json!({"spec": spec, "status": {"phase": "Running"}}))
    };
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": "alone", "controller": true});
    let generated = json!({
        "ownerReferences": [owner], "annotations": {"resource.kubernetes.io/pod-claim-name": "gpu"},
    });
    let objects = [
        object("v1", "Node", "n", node),
        object("resource.k8s.io/v1", "ResourceSlice", "n", slice),
        claim("alone-gpu", generated, &["0", "1"]),
        claim("shared", json!({}), &["2"]),
        user("alone", json!({"name": "gpu", "resourceClaimTemplateName": "two"})),
        user("first", json!({"name": "gpu", "resourceClaimName": "shared"})),
        user("second", json!({"name": "gpu", "resourceClaimName": "shared"})),
    ];
    let cost = on("cost -o json", &objects).json();
    let whole = number(&cost["pricePerHour"]);
    for (name, share) in [("default/alone", 0.4), ("default/first", 0.1), ("default/second", 0.1)] {
        let row = items(&cost["workloads"]).iter().find(|it| it["name"] == name).unwrap();
        assert_close(&row["pricePerHour"], whole * share);
    }
    assert_close(&cost["idlePerHour"], whole * 0.4);
}
