//! Metrics say what happened in the simulated world, and hold every series that the dashboard and
//! the alerts use.

use std::{
    collections::BTreeSet,
    io::Write,
    process::{Command, Stdio},
};

use karpenter_capi::{demo::install, testkit::metric_table};
use karpenter_capi_simulator::{RunKind, Scenario, objects::documents, play_scraped};
use serde_json::{Value, json};

use crate::support::{items, project, read, text};

/// The runtime adds these, or the simulated world lacks what they measure. `live/observing.rs` sees
/// them.
pub const ONLY_LIVE: [&str; 16] = [
    "commitments_unused_percent",
    "nodepools_limit",
    "nodes_total_pod_limits",
    "nodes_total_daemon_requests",
    "nodes_total_daemon_limits",
    "pods_startup_duration_seconds_count",
    "pods_provisioning_startup_duration_seconds_count",
    "build_info",
    "fleet_clusters",
    "cluster_state_synced",
    "cluster_state_unsynced_time_seconds",
    "cluster_state_node_count",
    "scheduler_unschedulable_pods_count",
    "deletion_age_seconds",
    "dry_run_nodes",
    "dry_run_price_per_hour",
];

/// Adds up the series of this name that have all of `labels`.
pub fn sum(scrape: &str, name: &str, labels: &[&str]) -> Option<f64> {
    let is_wanted = |line: &&str| {
        line.strip_prefix("karpenter_").and_then(|rest| rest.split(['{', ' ']).next()) == Some(name)
            && labels.iter().all(|label| line.contains(label))
    };
    scrape
        .lines()
        .filter(is_wanted)
        .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
        .reduce(|a, b| a + b)
}

/// Returns promtool's exit code and all of its output. conda-forge has no promtool, so the tests
/// cannot install it themselves.
pub fn promtool(arguments: &[&str], input: &str) -> (i32, String) {
    let program = install::program("promtool").expect("this test needs promtool on PATH");
    let mut command = Command::new(program);
    let mut child = command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), said)
}

/// Returns the name of each series, with its labels.
fn names_in(scrapes: &[String]) -> impl Iterator<Item = String> {
    let lines =
        scrapes.iter().flat_map(|scrape| scrape.lines()).filter(|line| !line.starts_with('#'));
    lines.map(|line| line.rsplit_once(' ').unwrap().0.to_string())
}

fn queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_str(&read(project("config/monitoring/dashboard.json"))).unwrap();
    let alerts = documents(&read(project("config/monitoring/alerts.yaml"))).unwrap().remove(0);
    let targets = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    targets.chain(items(&alerts["groups"][0]["rules"])).map(|it| text(&it["expr"]).into()).collect()
}

#[test]
fn counts_match_the_world_and_every_series_is_exported() {
    let mut series = BTreeSet::new();
    for (seed, scenario) in (0..).zip(Scenario::ALL) {
        let (tally, scrapes) = play_scraped(seed, RunKind::Crash(scenario, None)).unwrap();
        let last = scrapes.last().unwrap();
        let world = |what: &str| tally.get(what).map_or(0.0, |count| *count as f64);
        for reason in ["Empty", "Underutilized", "Drifted", "Expired"] {
            let counted = sum(
                last,
                "nodeclaims_disrupted_total",
                &[&format!("reason=\"{}\"", reason.to_lowercase())],
            );
            assert_eq!(
                counted.unwrap_or(0.0),
                world(&format!("removed: {reason}")),
                "{scenario:?}: {reason}"
            );
        }
        if scenario == Scenario::UpAndDown {
            let counts = [
                "nodeclaims_created",
                "nodes_created",
                "nodes_drained",
                "nodes_terminated",
                "nodeclaims_terminated",
            ];
            assert_eq!(
                counts.map(|it| sum(last, &format!("{it}_total"), &[])),
                [Some(world("VMs")); 5],
                "{last}"
            );
            assert_eq!(
                (
                    sum(last, "nodepools_cost_total", &[]),
                    sum(last, "nodes_allocatable", &["managed=\"true\""])
                ),
                (Some(0.0), None)
            );
        }
        series.extend(names_in(&scrapes));
    }
    let has = |series: &BTreeSet<String>, name: &str| {
        let names = ["", "_count"].map(|suffix| format!("karpenter_{name}{suffix}"));
        ONLY_LIVE.iter().any(|it| [name, &format!("{name}_count")].contains(it))
            || series.iter().any(|it| names.iter().any(|name| it.split('{').next() == Some(name)))
    };
    let mut missing: Vec<_> = metric_table().into_iter().map(|[name, ..]| name).collect();
    for seed in 0..20 {
        missing.retain(|name| !has(&series, name));
        if !missing.is_empty() {
            series.extend(names_in(&play_scraped(seed, RunKind::Changing).unwrap().1));
        }
    }
    assert_eq!(missing, [""; 0]);

    for query in queries() {
        let words: Vec<_> = query.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
        let names: Vec<_> =
            words.iter().filter_map(|word| word.strip_prefix("karpenter_")).collect();
        assert!(!names.is_empty() && names.iter().all(|name| has(&series, name)), "{query}");
        let own = metric_table()
            .into_iter()
            .filter(|[name, ..]| names.iter().any(|used| used.starts_with(name)));
        let known = own.map(|[_, _, labels, _]| labels).collect::<String>() + "`cluster` `le`";
        let grouped = query
            .split("by (")
            .skip(1)
            .flat_map(|rest| rest.split(')').next().unwrap().split(", "));
        for label in grouped {
            assert!(known.contains(&format!("`{label}`")), "{query} has no label {label}");
        }
    }
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_queries_and_each_alert_fires_only_when_it_should() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, content: Value| {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
        folder.path().join(name).display().to_string()
    };
    let rules: Vec<_> = (0..)
        .zip(queries())
        .map(|(at, expr)| json!({"record": format!("query:{at}"), "expr": expr}))
        .collect();
    let queries = write("queries", json!({"groups": [{"name": "all", "rules": rules}]}));
    let checked = promtool(&["check", "rules", &queries], "");
    assert_eq!(checked.0, 0, "{}", checked.1);

    // Each series when all is well, and when it makes one alert fire.
    let cases = [
        ("KarpenterDown", "build_info", "1+0x60", "_x60"),
        ("KarpenterNotInCharge", "cluster_active{cluster='a'}", "1+0x60", "0+0x60"),
        ("KarpenterNotInCharge", "cluster_state_synced{cluster='a'}", "1+0x60", ""),
        ("KarpenterClustersNotServed", "fleet_clusters", "1+0x60", "2+0x60"),
        ("KarpenterPodsUnschedulable", "scheduler_unschedulable_pods_count", "0+0x60", "1+0x60"),
        ("KarpenterNodePoolNotReady", "nodepools_ready{nodepool='p'}", "1+0x60", "0+0x60"),
        ("KarpenterNodePoolNearLimit", "nodepools_usage{nodepool='p'}", "80+0x60", "95+0x60"),
        ("KarpenterNodePoolNearLimit", "nodepools_limit{nodepool='p'}", "100+0x60", ""),
        ("KarpenterLaunchesFailing", "nodeclaims_launch_failures_total", "9+0x60", "0+1x60"),
        ("KarpenterDeletionStuck", "deletion_age_seconds", "60+0x60", "3000+60x60"),
    ];
    let test = |firing: Option<&str>| {
        let input = cases.map(|(alert, name, well, ill)| {
            json!({
                "series": format!("karpenter_{name}"),
                "values": if firing == Some(alert) && !ill.is_empty() { ill } else { well },
            })
        });
        let expected: Vec<_> = firing
            .iter()
            .map(|alert| json!({"labels": format!("{{alertname='{alert}'}}"), "value": 1}))
            .collect();
        let check = json!({
            "expr": "count by (alertname) (ALERTS{alertstate='firing'})",
            "eval_time": "55m",
            "exp_samples": expected,
        });
        json!({"interval": "1m", "input_series": input, "promql_expr_test": [check]})
    };
    let alerts: BTreeSet<_> = cases.iter().map(|case| case.0).collect();
    let file = project("config/monitoring/alerts.yaml");
    assert_eq!(alerts.len(), read(&file).matches("- alert:").count());
    let tests: Vec<_> = alerts.into_iter().map(Some).chain([None]).map(test).collect();
    let tested = promtool(
        &["test", "rules", &write("tests", json!({"rule_files": [file], "tests": tests}))],
        "",
    );
    assert_eq!(tested.0, 0, "{}", tested.1);
}
