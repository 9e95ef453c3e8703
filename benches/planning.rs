//! Time, memory and price of `karpenter-capi plan` on generated workloads:
//! `cargo bench --bench planning [-- SEED]`.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

const RUNS: usize = 5;
const ZONE: &str = "topology.kubernetes.io/zone";
const HOST: &str = "kubernetes.io/hostname";

/// Millicores and mebibytes.
type Amounts = [f64; 2];

#[derive(Clone, Copy)]
enum App {
    Service,
    Batch,
    Unique,
    ZoneSpread,
    HostSpread,
    OnePerHost,
    OneZone,
}

/// A name, its pods, the most replicas of one app, and the apps to draw from.
const WORKLOADS: [(&str, u32, u32, &[App]); 6] = [
    ("small", 200, 20, &[App::Service, App::Service, App::ZoneSpread, App::OnePerHost]),
    ("batch", 5_000, 300, &[App::Batch]),
    ("unique", 5_000, 1, &[App::Unique]),
    (
        "topology",
        10_000,
        100,
        &[App::Service, App::ZoneSpread, App::HostSpread, App::OnePerHost, App::OneZone],
    ),
    (
        "mixed",
        20_000,
        200,
        &[App::Service, App::Service, App::ZoneSpread, App::Batch, App::OnePerHost],
    ),
    (
        "huge",
        200_000,
        200,
        &[App::Service, App::Service, App::ZoneSpread, App::Batch, App::OnePerHost],
    ),
];

/// Each size's room for pods, and its price: three shapes, in generations that differ only in
/// price.
fn sizes() -> Vec<(Amounts, f64)> {
    let shapes = [(2048.0, 0.040), (4096.0, 0.046), (8192.0, 0.060)];
    let mut sizes = Vec::new();
    for age in (0..24).map(f64::from) {
        for cores in [2, 4, 8, 16, 32, 48, 64, 96, 128].map(f64::from) {
            for (memory, rate) in shapes {
                let allocatable =
                    [cores * 990.0 - 350.0, f64::floor(cores * memory * 0.92 - 1500.0)];
                let price = f64::round(cores * rate * (1.0 + age / 50.0) * 1e4) / 1e4;
                sizes.push((allocatable, price));
            }
        }
    }
    sizes
}

/// The cheapest fractional mix of sizes with room for `demand`. In two dimensions, it takes at most
/// two sizes.
fn lower_bound(sizes: &[(Amounts, f64)], [cpu, memory]: Amounts) -> f64 {
    let mut cheapest = f64::MAX;
    for (a, a_price) in sizes {
        cheapest = cheapest.min(a_price * f64::max(cpu / a[0], memory / a[1]));
        for (b, b_price) in sizes {
            let determinant = a[0] * b[1] - a[1] * b[0];
            let count_a = (cpu * b[1] - memory * b[0]) / determinant;
            let count_b = (memory * a[0] - cpu * a[1]) / determinant;
            if determinant > 0.0 && count_a >= 0.0 && count_b >= 0.0 {
                cheapest = cheapest.min(count_a * a_price + count_b * b_price);
            }
        }
    }
    cheapest
}

fn quantities([cpu, memory]: Amounts) -> Value {
    json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")})
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn pool(sizes: &[(Amounts, f64)]) -> Vec<Value> {
    let types = sizes.iter().enumerate().map(|(index, (allocatable, price))| {
        let zones = ["z-1", "z-2", "z-3"];
        json!({
            "name": format!("s{index}"),
            "capacity": quantities(*allocatable),
            "overhead": {"memory": 0},
            "offerings": [{"capacityType": "on-demand", "zones": zones, "price": price}],
        })
    });
    let ours = "karpenter.cluster.x-k8s.io/v1alpha1";
    let class = "ClusterAPINodeClass";
    let class_ref = json!({"group": "karpenter.cluster.x-k8s.io", "kind": class, "name": "x"});
    let template = json!({"spec": {"requirements": [], "nodeClassRef": class_ref}});
    vec![
        object(ours, "InstanceCatalog", "x", json!({"instanceTypes": types.collect::<Value>()})),
        object(ours, class, "x", json!({"catalogRef": {"name": "x"}})),
        object("karpenter.sh/v1", "NodePool", "x", json!({"template": template})),
    ]
}

fn deployment(app: App, name: &str, replicas: u32, random: &mut ChaCha8Rng) -> (Value, Amounts) {
    let mut pick = |from: &[f64]| from[random.random_range(0..from.len())];
    let demand = match app {
        App::Batch => {
            let cpu = pick(&[500.0, 1000.0, 2000.0, 4000.0]);
            [cpu, cpu * pick(&[1.0, 2.0, 6.0, 10.0])]
        }
        App::Unique => {
            [random.random_range(50..3000), random.random_range(64..12_000)].map(f64::from)
        }
        _ => [pick(&[200.0, 300.0, 600.0, 1200.0]), pick(&[256.0, 768.0, 1536.0, 4096.0])],
    };
    let selector = json!({"matchLabels": {"app": name}});
    let spread = |key, skew| {
        json!([{
            "topologyKey": key,
            "maxSkew": skew,
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": selector,
        }])
    };
    let term = |key| {
        let term = json!({"topologyKey": key, "labelSelector": selector});
        json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]})
    };
    let mut spec = match app {
        App::ZoneSpread => json!({"topologySpreadConstraints": spread(ZONE, 1)}),
        App::HostSpread => json!({"topologySpreadConstraints": spread(HOST, 2)}),
        App::OnePerHost => json!({"affinity": {"podAntiAffinity": term(HOST)}}),
        App::OneZone => json!({"affinity": {"podAffinity": term(ZONE)}}),
        _ => json!({}),
    };
    spec["containers"] = json!([{"name": "main", "resources": {"requests": quantities(demand)}}]);
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": spec});
    let spec = json!({"replicas": replicas, "template": template});
    (object("apps/v1", "Deployment", name, spec), demand)
}

/// The plan, and the process's peak memory in MiB where the system tells it.
fn plan(input: &str) -> Result<(Value, Option<u64>)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_karpenter-capi"));
    let mut child = command
        .args(["plan", "-f", "-", "-o", "json"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    child.stdin.take().context("no input")?.write_all(input.as_bytes())?;
    let mut output = BufReader::new(child.stdout.take().context("no output")?);
    // At its first byte the plan is complete, and a large one keeps the process alive until it is
    // read.
    output.fill_buf()?;
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<u64>().ok()
    });
    let plan = serde_json::from_reader(output)?;
    ensure!(child.wait()?.success());
    Ok((plan, peak.map(|kib| kib / 1024)))
}

fn main() -> Result<()> {
    let seed = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1);
    let sizes = sizes();
    println!("workload      pods  nodes  price/bound  median ms  peak MiB");
    for (name, pods, max_replicas, apps) in WORKLOADS {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut objects = pool(&sizes);
        let mut total = [0.0; 2];
        let mut left = pods;
        while left > 0 {
            let app = apps[random.random_range(0..apps.len())];
            let max_replicas = if matches!(app, App::OnePerHost) { 5 } else { max_replicas };
            let replicas = random.random_range(1..=max_replicas).min(left);
            let (object, demand) =
                deployment(app, &format!("app{}", objects.len()), replicas, &mut random);
            objects.push(object);
            total = [0, 1].map(|at| total[at] + demand[at] * f64::from(replicas));
            left -= replicas;
        }
        let input = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
        let mut runs = (0..RUNS).map(|_| plan(&input)).collect::<Result<Vec<_>>>()?;
        let seconds = |plan: &Value| plan["planningSeconds"].as_f64().unwrap_or(f64::NAN);
        runs.sort_by(|a, b| seconds(&a.0).total_cmp(&seconds(&b.0)));
        let (plan, peak) = &runs[RUNS / 2];
        ensure!(plan["unschedulable"] == json!([]), "{name} left pods over");
        let ratio = plan["pricePerHour"].as_f64().unwrap_or(f64::NAN) / lower_bound(&sizes, total);
        let nodes = plan["nodeClaims"].as_array().map_or(0, Vec::len);
        let peak = peak.map_or("-".into(), |mib| mib.to_string());
        println!(
            "{name:10} {pods:7} {nodes:6} {ratio:12.3} {:10.0} {peak:>9}",
            seconds(plan) * 1000.0
        );
    }
    Ok(())
}
