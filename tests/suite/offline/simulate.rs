//! `simulate`: what it counts, and what the controller makes of slow boots.

use serde_json::{Value, json};

use crate::support::{Outcome, items, merged, run, text};

const ZONE: &str = "topology.kubernetes.io/zone";

/// Each size costs 0.05 an hour for each CPU, and keeps nothing for itself.
fn catalog(cpus: &[u32]) -> Value {
    let size = |cpus: &u32| {
        let price = (0.05 * f64::from(*cpus)).to_string();
        let zones = ["test-1", "test-2", "test-3"];
        json!({
            "name": format!("size-{cpus}"),
            "capacity": {"cpu": cpus, "memory": format!("{}Gi", cpus * 4)},
            "offerings": [{"capacityType": "on-demand", "price": price, "zones": zones}],
        })
    };
    json!({
        "apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1",
        "kind": "InstanceCatalog",
        "metadata": {"name": "sizes"},
        "spec": {"instanceTypes": cpus.iter().map(size).collect::<Vec<_>>()},
    })
}

fn pool(spec: Value) -> Value {
    let class =
        json!({"group": "karpenter.cluster.x-k8s.io", "kind": "ClusterAPINodeClass", "name": "a"});
    let template = json!({"template": {"spec": {"nodeClassRef": class, "requirements": []}}});
    json!({
        "apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "default"},
        "spec": merged(template, spec),
    })
}

fn setup(cpus: &[u32]) -> Vec<Value> {
    let class = json!({
        "apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1", "kind": "ClusterAPINodeClass",
        "metadata": {"name": "a"}, "spec": {"catalogRef": {"name": "sizes"}},
    });
    vec![catalog(cpus), class, pool(json!({}))]
}

fn deployment(name: &str, replicas: u32, cpu: &str) -> Value {
    let container = json!({"name": "main", "resources": {"requests": {"cpu": cpu}}});
    let template =
        json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}});
    json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
        "spec": {"replicas": replicas, "template": template},
    })
}

fn with_template(object: Value, template: Value) -> Value {
    merged(object, json!({"spec": {"template": template}}))
}

fn spread_over_zones(deployment: Value) -> Value {
    let spread = json!({
        "topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": deployment["metadata"]["name"]}},
    });
    with_template(deployment, json!({"spec": {"topologySpreadConstraints": [spread]}}))
}

fn job(name: &str, seconds: u32) -> Value {
    let runs_for = json!({"annotations": {"bench.example.com/runs-for": seconds.to_string()}});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"replicas": null}});
    with_template(merged(deployment(name, 1, "4"), job), json!({"metadata": runs_for}))
}

fn at(second: u32, object: Value) -> Value {
    json!({"at": second, "apply": object})
}

fn timeline(seconds: u32, setup: Vec<Value>, steps: Vec<Value>) -> Value {
    json!({"seconds": seconds, "setup": setup, "steps": steps})
}

fn simulate(timeline: &Value, flags: &[&str]) -> Outcome {
    run(&[&["simulate", "--timeline", "-"], flags].concat(), timeline.to_string())
}

fn figures(timeline: &Value, flags: &[&str]) -> Value {
    simulate(timeline, &[&["-o", "json"], flags].concat()).json()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn highest_price(figures: &Value) -> f64 {
    items(&figures["samples"]).iter().map(|it| number(&it["pricePerHour"])).fold(0.0, f64::max)
}

/// How many times each field is of what it is without a feature, over three sets of boot times.
fn ratios<const N: usize>(played: &Value, without: &str, fields: [&str; N]) -> [f64; N] {
    let [on, off] = [&[][..], &[without]].map(|flags| {
        ["1", "2", "3"].map(|seed| figures(played, &[flags, &["--seed", seed]].concat()))
    });
    let sum = |runs: &[Value], field: &str| runs.iter().map(|it| number(&it[field])).sum::<f64>();
    fields.map(|field| sum(&on, field) / sum(&off, field))
}

#[test]
fn a_job_pays_for_its_boot_its_run_and_its_deletion() {
    let played = timeline(3600, setup(&[4]), vec![at(0, job("build", 1200))]);
    let found = figures(&played, &["--boot-time=180s..181s"]);
    let counts = ["launched", "jobsDone", "evicted", "lostJobMinutes", "pendingPodMinutes"];
    assert_eq!(counts.map(|field| number(&found[field])), [1.0, 1.0, 0.0, 0.0, 3.0], "{found}");
    // CAPZ's own steps are part of the boot. An empty node waits 15 s, and takes 50 to 60 s to delete.
    let billed_seconds = number(&found["bill"]) / 0.2 * 3600.0;
    assert!((1440.0..1475.0).contains(&billed_seconds), "{billed_seconds}");
    assert!((number(&found["billOverFloor"]) - billed_seconds / 1200.0).abs() < 0.01, "{found}");
    assert_eq!(found, figures(&played, &["--boot-time=180s..181s"]));
    assert_eq!(figures(&played, &["--boot-time=7m"])["pendingPodMinutes"], 7);
}

#[test]
fn a_budget_stops_evictions_and_a_deleted_job_loses_its_work() {
    let drift = pool(json!({"template": {"metadata": {"labels": {"new": "yes"}}}}));
    let mut steps = vec![at(0, deployment("web", 2, "1")), at(600, drift)];
    assert_eq!(figures(&timeline(1800, setup(&[4]), steps.clone()), &[])["evicted"], 2);
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"},
        "spec": {"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}},
    });
    steps.extend([at(0, budget), at(0, job("build", 5000))]);
    steps.push(json!({"at": 555, "delete": job("build", 0)}));
    let found = figures(&timeline(1800, setup(&[4]), steps), &["--boot-time=180s..181s"]);
    assert_eq!([&found["evicted"], &found["lostJobMinutes"]], [0, 6], "{found}");
}

#[test]
fn two_sets_of_pools_are_compared_and_pods_that_never_ran_are_named() {
    let file = format!("{}/no-room.json", env!("CARGO_TARGET_TMPDIR"));
    let other = merged(pool(json!({"limits": {"cpu": 4}})), json!({"metadata": {"name": "small"}}));
    std::fs::write(&file, other.to_string()).unwrap();
    let played = timeline(900, setup(&[4]), vec![at(0, deployment("web", 3, "3"))]);
    let found = figures(&played, &["--compare", &file]);
    assert_eq!([&found["launched"], &found["compared"]["launched"]], [3, 1]);
    assert!(items(&found["warnings"]).is_empty());
    let warning = text(&found["compared"]["warnings"][0]);
    assert!(warning.starts_with("2 pods never ran") && warning.contains("limit"), "{warning}");
    let page = simulate(&played, &["--compare", &file, "-o", "html"]).stdout;
    assert_eq!(page.matches("<polyline").count(), 7);
    assert!(simulate(&played, &["--compare", &file]).stdout.contains("COMPARED"));
}

#[test]
fn a_bad_timeline_is_refused_with_the_place_and_the_fix() {
    let good = timeline(60, setup(&[4]), vec![]);
    let with_step = |step: Value| merged(good.clone(), json!({"steps": [step]}));
    let annotated = json!({"metadata": {"annotations": {"bench.example.com/runs-for": "5m"}}});
    let misplaced = json!({"metadata": {"annotations": {"bench.example.com/runs-for": "5"}}});
    let cases = [
        (json!([1]), "not a timeline"),
        (merged(good.clone(), json!({"seconds": 1e9})), "seconds must be from 1 to"),
        (merged(good.clone(), json!({"setup": []})), "no NodePool"),
        (merged(good.clone(), json!({"setup": setup(&[4])[1..]})), "add it with --catalog"),
        (with_step(json!({"at": 1})), "steps[0]: give the step either apply or delete"),
        (with_step(json!({"at": -1, "apply": job("a", 1)})), "steps[0]: at must be"),
        (with_step(at(1, json!(3))), "steps[0].apply: it is not a Kubernetes object"),
        (with_step(at(1, deployment("web", 1, "lots"))), "steps[0].apply (Deployment web)"),
        (with_step(at(1, deployment("web", 9_000_000, "1"))), "spec.replicas: is above"),
        (with_step(at(1, with_template(job("a", 1), annotated))), "not a number of seconds"),
        (with_step(at(1, json!({"kind": "List", "items": []}))), "it is a list"),
        (with_step(at(1, merged(deployment("a", 1, "1"), misplaced))), "move it to spec.template"),
    ];
    for (played, message) in cases {
        simulate(&played, &[]).assert_exits(2, &[message]);
    }
    let file = format!("{}/no-objects.yaml", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&file, "# nothing yet\n---\n").unwrap();
    for flag in ["-f", "--compare"] {
        simulate(&good, &[flag, &file]).assert_exits(2, &["no-objects.yaml: it holds no"]);
    }
}

#[test]
fn buying_ahead_shortens_the_waits_of_a_ramp_and_costs_little_when_that_stops_dead() {
    let mut steps = vec![at(0, deployment("web", 100, "1"))];
    steps.extend((1..=48).map(|step| at(600 + step * 10, deployment("web", 100 + step * 2, "1"))));
    let played = timeline(2400, setup(&[2, 4, 8, 16, 32]), steps);
    // No forecast helps the pods of the first five of the ramp's eight minutes.
    let found = ratios(&played, "--buy-ahead=false", ["pendingPodMinutes", "launched", "bill"]);
    let [waiting, launched, bill] = found;
    assert!(waiting < 0.9 && launched < 0.65 && bill < 1.06, "{found:?}");
}

#[test]
fn a_ramp_is_bought_ahead_also_where_each_node_holds_few_of_its_pods() {
    let mut steps = vec![at(0, deployment("web", 100, "1"))];
    steps.extend((1..=48).map(|step| at(600 + step * 10, deployment("web", 100 + step * 4, "1"))));
    let played = timeline(1800, setup(&[2]), steps);
    let [waiting] = ratios(&played, "--buy-ahead=false", ["pendingPodMinutes"]);
    assert!(waiting < 0.85, "{waiting}");
}

#[test]
fn a_node_that_is_large_for_its_cluster_is_launched_only_if_it_is_clearly_cheaper() {
    // Two nodes of 32 CPUs cost 3.2.
    for (price, launched) in [("3.1", 2), ("2.9", 1)] {
        let mut objects = setup(&[32, 64]);
        objects[0]["spec"]["instanceTypes"][1]["offerings"][0]["price"] = price.into();
        let played = timeline(120, objects, vec![at(0, deployment("web", 64, "1"))]);
        assert_eq!(figures(&played, &[])["launched"], launched, "at {price}");
    }
}

#[test]
fn a_wrong_forecast_costs_little() {
    // The replicas at each step of 15 s.
    let sawtooth: Vec<_> = (0..120).map(|step| 10 + step % 12 * 8).collect();
    let steep_ramp = (0..=6).map(|step| 10 + step * 20).collect();
    for (name, replicas) in [("sawtooth", sawtooth), ("steep ramp", steep_ramp)] {
        let mut steps = vec![at(0, deployment("web", 10, "500m"))];
        let scaled = (0..).zip(replicas);
        steps.extend(scaled.map(|(step, it)| at(600 + step * 15, deployment("web", it, "500m"))));
        let played = timeline(3600, setup(&[2, 4, 8, 16, 32]), steps);
        let [bill, waiting] = ratios(&played, "--buy-ahead=false", ["bill", "pendingPodMinutes"]);
        assert!(
            bill < 1.12 && waiting < 1.02,
            "{name}: {bill} of the bill, {waiting} of the waits"
        );
    }
}

#[test]
fn a_burst_of_jobs_that_stops_dead_costs_little_more() {
    let mut steps = vec![at(0, deployment("web", 2, "1"))];
    steps.extend((0..24).map(|step| at(600 + step * 5, job(&format!("job{step}"), 300))));
    let played = timeline(2400, setup(&[4, 8, 16, 32]), steps);
    let [bill] = ratios(&played, "--buy-ahead=false", ["bill"]);
    assert!(bill < 1.15, "{bill}");
}

#[test]
fn small_pods_do_not_vouch_for_large_ones() {
    let grown = |name, from: u32, by: u32, cpu| {
        (0..6).map(move |step| at(600 + step * 15, deployment(name, from + step * by, cpu)))
    };
    let small = at(0, deployment("small", 120, "20m"));
    let one_burst = grown("small", 123, 3, "20m").chain([at(600, deployment("large", 4, "30"))]);
    let cases: [Vec<_>; 2] = [one_burst.collect(), grown("large", 1, 1, "15").collect()];
    for (steps, most) in cases.into_iter().zip([1.05, 1.6]) {
        let played = timeline(900, setup(&[4, 16, 32]), [vec![small.clone()], steps].concat());
        let [ahead, plain] = ["--buy-ahead=true", "--buy-ahead=false"]
            .map(|flag| highest_price(&figures(&played, &[flag, "--boot-time=4m"])));
        assert!(ahead < plain * most, "{ahead} against {plain}");
    }
}

#[test]
fn a_scale_up_that_is_mostly_undone_keeps_only_one_spare_launch() {
    let steps = [(0, 1), (600, 13), (650, 2)].map(|(it, n)| at(it, deployment("web", n, "3")));
    let found = figures(&timeline(810, setup(&[4]), steps.into()), &["--boot-time=4m"]);
    let last = items(&found["samples"]).last().unwrap();
    assert_eq!([&found["launched"], &last["nodes"], &last["pendingPods"]], [13, 3, 1]);
}

#[test]
fn a_load_that_falls_empties_nodes_with_fewer_evictions() {
    let mut steps = Vec::new();
    let rise = (0..=12).map(|step| (600 + step * 60, 12 + step));
    let fall = (1..=12).map(|step| (2100 + step * 30, 24 - step));
    for (second, replicas) in [(0, 12)].into_iter().chain(rise).chain(fall) {
        let scaled = |app| at(second + app, deployment(&format!("app{app}"), replicas, "1"));
        steps.extend((0..8).map(scaled));
    }
    let played = timeline(4200, setup(&[4, 8, 16]), steps);
    let [evicted, bill] = ratios(&played, "--pod-steering=false", ["evicted", "bill"]);
    assert!(evicted < 0.7 && bill < 1.0, "{evicted} of the evictions, {bill} of the bill");
}

#[test]
fn a_batch_with_spreads_runs_after_one_round_of_uneven_boots() {
    let mut steps = Vec::new();
    for app in 0..24 {
        let name = format!("app{app}");
        let mut object = deployment(&name, 12 + app, ["250m", "500m", "1", "2"][app as usize % 4]);
        // The pods that spread come last in kube-scheduler's queue.
        if app >= 15 {
            object = spread_over_zones(object);
        }
        steps.push(at(0, object));
    }
    let objects = setup(&[4, 8, 16, 32, 64]);
    let at_once = timeline(510, objects.clone(), steps.clone());
    // Here the pods have waited for two minutes before any node may be launched.
    let closed = [&objects[..2], &[pool(json!({"limits": {"cpu": 0}}))]].concat();
    let late = timeline(630, closed, [steps, vec![at(120, pool(json!({})))]].concat());
    for (played, seed) in
        [&at_once, &late].into_iter().flat_map(|it| ["1", "2", "3"].map(|seed| (it, seed)))
    {
        let found = figures(played, &["--seed", seed]);
        let last = items(&found["samples"]).last().unwrap();
        let ratio = number(&last["pricePerHour"]) / number(&last["floorPerHour"]);
        assert!(last["pendingPods"] == 0 && ratio < 1.15, "seed {seed}: {last}");
    }
}

#[test]
fn no_room_is_bought_ahead_that_the_pool_would_never_give_back() {
    let mut steps = vec![at(0, deployment("web", 10, "1"))];
    steps.extend((1..=9).map(|step| at(600 + step * 10, deployment("web", 10 + step * 13, "1"))));
    let highest_prices = |policy: &str| {
        let mut setup = setup(&[2, 4, 8, 16, 32]);
        setup[2] =
            pool(json!({"disruption": {"consolidationPolicy": policy, "consolidateAfter": "0s"}}));
        let played = timeline(1200, setup, steps.clone());
        ["--buy-ahead=true", "--buy-ahead=false"].map(|it| highest_price(&figures(&played, &[it])))
    };
    let [ahead, plain] = highest_prices("WhenEmpty");
    assert!(ahead <= plain * 1.02, "{ahead} against {plain}");
    let [ahead, plain] = highest_prices("WhenEmptyOrUnderutilized");
    assert!(ahead > plain * 1.1, "{ahead} against {plain}");
}

#[test]
fn every_step_takes_effect_or_gets_a_warning() {
    let web = || deployment("web", 1, "1");
    let played =
        |step: Value| figures(&timeline(3600, setup(&[4, 16]), vec![at(0, web()), step]), &[]);
    let delete = |object: Value| json!({"at": 900, "delete": object});
    let unchanged = number(&played(at(900, web()))["bill"]);
    let paused = merged(deployment("web", 1, "8"), json!({"spec": {"paused": true}}));
    assert_eq!(played(at(900, paused))["bill"], unchanged);
    assert!(number(&played(delete(pool(json!({}))))["bill"]) < unchanged / 2.0);

    let deadline = merged(job("a", 60), json!({"spec": {"activeDeadlineSeconds": 5}}));
    let cases = [
        (delete(deployment("wbe", 1, "1")), "deletes Deployment wbe, which does not exist"),
        (at(900, deadline), "activeDeadlineSeconds is not simulated"),
    ];
    for (step, warning) in cases {
        assert!(played(step)["warnings"].to_string().contains(warning), "{warning}");
    }
    let huge = deployment("huge", 3, "99");
    let found = figures(&timeline(1800, setup(&[4]), vec![at(0, huge.clone()), delete(huge)]), &[]);
    assert!(text(&found["warnings"][0]).starts_with("3 pods never ran"), "{found}");
}

#[test]
fn a_misspelled_field_or_limit_gets_one_warning() {
    let misspelled = |name| merged(deployment(name, 1, "1"), json!({"spec": {"replica": 5}}));
    let mut objects = setup(&[4]);
    objects[2]["spec"]["limits"] = json!({"cpus": 2});
    let found =
        figures(&timeline(60, objects, vec![at(0, misspelled("a")), at(1, misspelled("b"))]), &[]);
    let warnings: Vec<_> = items(&found["warnings"]).iter().map(text).collect();
    assert_eq!(warnings.len(), 2, "{warnings:?}");
    for part in ["did you mean replicas?", "spec.limits.cpus limits nothing"] {
        assert!(warnings.iter().any(|it| it.contains(part)), "{warnings:?}");
    }
}

#[test]
fn a_file_without_objects_is_refused_also_beside_one_that_has_some() {
    let folder = tempfile::tempdir().unwrap();
    let [full, empty] = ["full.json", "empty.yaml"].map(|name| folder.path().join(name));
    std::fs::write(&full, pool(json!({})).to_string()).unwrap();
    std::fs::write(&empty, "# The pools go here.\n").unwrap();
    let flags = ["-f", full.to_str().unwrap(), empty.to_str().unwrap()];
    simulate(&timeline(60, setup(&[4]), vec![at(0, deployment("web", 1, "1"))]), &flags)
        .assert_exits(2, &["empty.yaml: it holds no Kubernetes object"]);
}

#[test]
fn the_scheduler_takes_its_time_over_thousands_of_pods() {
    let waiting = |replicas: u32| {
        let played = timeline(600, setup(&[64]), vec![at(0, deployment("web", replicas, "500m"))]);
        number(&figures(&played, &["--boot-time=4m"])["pendingPodMinutes"]) * 60.0
            / f64::from(replicas)
    };
    // At 100 pods a second, the last of 3,000 is bound 30 s after the first.
    let extra_seconds = waiting(3000) - waiting(100);
    assert!((12.0..25.0).contains(&extra_seconds), "{extra_seconds}");
}

#[test]
fn an_empty_node_that_is_kept_for_a_swing_is_not_replaced() {
    let mut steps = vec![at(0, deployment("base", 32, "1"))];
    for (second, replicas) in [(600, 32), (1000, 24), (1060, 32), (1120, 0)] {
        steps.push(at(second, deployment("web", replicas, "1")));
    }
    let found = figures(&timeline(3000, setup(&[4, 32]), steps), &["--boot-time=4m"]);
    assert_eq!(found["launched"], 2);
    assert_eq!(items(&found["samples"]).last().unwrap()["nodes"], 1);
}

#[test]
fn prices_are_those_of_the_recorded_region_and_an_assumed_one_is_named() {
    let played = timeline(600, vec![pool(json!({}))], vec![at(0, deployment("web", 8, "1"))]);
    let assumed = figures(&played, &[]);
    let recorded = figures(&merged(played.clone(), json!({"region": "westeurope"})), &[]);
    assert!(assumed["warnings"].to_string().contains("those of eastus"), "{assumed}");
    assert_eq!(recorded, figures(&played, &["--region=westeurope"]));
    assert_ne!(recorded["bill"], assumed["bill"]);
}

#[test]
fn a_load_that_jumps_up_and_down_gets_nodes_that_stay_whenever_it_jumps() {
    for phase in [45, 60, 113, 120, 300] {
        let jump = |step: u32| at(step * phase, deployment("web", 20 + step % 2 * 40, "1"));
        let played = timeline(3600, setup(&[16]), (0..3600 / phase).map(jump).collect());
        let found = figures(&played, &["--boot-time=4m"]);
        let mut late = items(&found["samples"]).iter().filter(|it| number(&it["second"]) > 1800.0);
        assert!(late.all(|it| it["pendingPods"] == 0), "phases of {phase}s");
        assert!(number(&found["launched"]) <= 9.0, "phases of {phase}s: {}", found["launched"]);
    }
}

#[test]
fn nodes_that_were_bought_ahead_give_way_to_a_pod_that_a_limit_keeps_out() {
    let mut objects = setup(&[4, 8, 32]);
    objects[2]["spec"]["limits"] = json!({"cpu": 100});
    let mut steps = vec![at(0, deployment("web", 20, "1"))];
    steps.extend((1..=10).map(|step| at(600 + step * 15, deployment("web", 20 + step * 4, "1"))));
    steps.push(at(760, deployment("large", 1, "30")));
    let events = simulate(&timeline(1200, objects, steps), &["--boot-time=4m", "--events"]).stderr;
    let first = |reason: &str| {
        let line = events.lines().find(|it| it.contains(&format!("{reason} default/large")));
        line.and_then(|it| it.split_once("s:")?.0.parse::<u32>().ok())
    };
    // The spare nodes wait 30 s, and take a minute to delete.
    assert!(first("FailedScheduling").is_some(), "no limit was in the way: {events}");
    assert!(first("Nominated").is_some_and(|second| second < 890), "{events}");
}

#[test]
fn pods_that_trickle_in_share_their_nodes() {
    // The agent makes small nodes dearer for each pod.
    let agent = json!({"kind": "DaemonSet", "spec": {"replicas": null}});
    let objects = [setup(&[2, 4, 8, 16]), vec![merged(deployment("agent", 1, "500m"), agent)]];
    let steps = (0..30).map(|step| at(step * 120, deployment("web", 30 + 2 * step, "1")));
    let played = timeline(4200, objects.concat(), steps.collect());
    let fields = ["launched", "bill", "pendingPodMinutes"];
    let [launched, bill, waiting] = ratios(&played, "--buy-ahead=false", fields);
    assert!(launched < 0.5 && bill < 1.0 && waiting < 0.8, "{launched}, {bill}, {waiting}");
}

#[test]
fn spreading_pods_get_no_small_nodes_that_hold_only_their_average() {
    // Two average pods fit into 2 CPUs, and two of the larger ones do not.
    let apps = [deployment("web", 18, "1100m"), deployment("side", 4, "250m")];
    let steps = apps.map(|it| at(0, spread_over_zones(it))).to_vec();
    let found = figures(&timeline(300, setup(&[2, 10]), steps), &["--boot-time", "10s"]);
    assert_eq!(found["launched"], 3, "{found}");
}

#[test]
fn the_slack_of_a_batch_buys_no_nodes_for_a_swing() {
    let web = |replicas| spread_over_zones(deployment("web", replicas, "1"));
    let mut objects = setup(&[8]);
    objects[2] = pool(json!({"disruption": {"budgets": [{"nodes": "100%"}]}}));
    let steps = vec![at(0, web(30)), at(300, web(100)), at(600, web(0)), at(800, web(22))];
    let found = figures(&timeline(1100, objects, steps), &["--boot-time", "100s"]);
    let samples = items(&found["samples"]).iter().filter(|it| number(&it["second"]) > 800.0);
    assert_eq!(samples.map(|it| it["nodes"].as_u64()).max(), Some(Some(3)), "{found}");
}
