//! The commands that look at a live cluster, and `demo`.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use karpenter_capi::demo::install;
use serde_json::json;

use super::rig::*;
use crate::support::{PROGRAM, items, project, read, run};

#[tokio::test]
async fn init_and_plan_read_a_live_cluster_and_write_nothing() {
    let rig = Rig::prepare(Setup::default()).await;
    let kubeconfig = format!("--kubeconfig={}", rig.planes[0].kubeconfig().display());
    let init = run(&["init", &kubeconfig], "");
    assert!(init.stdout.contains("\"demo-workers\"") && init.stderr.is_empty(), "{init:?}");
    rig.workload.apply_yaml(&init.stdout).await.unwrap();
    rig.apply([deployment("web", 3, json!({}))]).await;
    let before = rig.get("NodePool", "default").await;
    let plan = until("three planned pods", async || {
        Some(run(&["plan", "--live", "-o", "json", &kubeconfig], "").json())
            .filter(|plan| items(&plan["nodeClaims"][0]["pods"]).len() == 3)
    })
    .await;
    assert!(plan["pricePerHour"].as_f64() > Some(0.0));
    assert_eq!(
        (rig.get("NodePool", "default").await, rig.list("NodeClaim").await),
        (before, vec![])
    );

    rig.apply([merged(example("cluster", "Cluster"), json!({"metadata": {"name": "second"}}))])
        .await;
    run(&["run", &kubeconfig, "--health-probe-port=0", "--metrics-port=0"], "")
        .assert_exits(1, &["default/demo, default/second", "--cluster"]);
    assert_eq!(run(&["init", &kubeconfig, "--cluster=default/demo"], "").stdout, init.stdout);
    run(&["plan", "--live"], "").assert_exits(1, &["--kubeconfig"]);
}

fn command_with_servers() -> Command {
    let programs = ["etcd", "kube-apiserver"]
        .map(|name| install::program(name).unwrap().parent().unwrap().to_owned());
    let mut command = Command::new(PROGRAM);
    command.env_clear().env("PATH", std::env::join_paths(programs).unwrap());
    command
}

#[test]
fn the_demo_measures_a_workload() {
    let file = format!("{}/measured.yaml", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(
        &file,
        ["nodepool", "workload"]
            .map(|name| read(project(&format!("examples/{name}.yaml"))))
            .join("\n---\n"),
    )
    .unwrap();
    let output = command_with_servers()
        .args(["demo", "--workload", &file, "--boot-time=1s..2s", "-o", "json"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let figures: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let [first, settled] = [&figures["allRunning"], &figures["settled"]];
    assert!(
        first["pricePerHour"].as_f64() > Some(0.0) && first["nodes"].as_u64() > Some(0),
        "{figures}"
    );
    assert!(first["launched"] == first["nodes"] && first["evicted"] == 0, "{figures}");
    assert!(settled["seconds"].as_f64() >= first["seconds"].as_f64(), "{figures}");
    run(&["demo", "--workload", &project("examples/workload.yaml")], "")
        .assert_exits(2, &["no NodePool"]);
}

#[test]
fn the_demo_plays_through_and_an_interrupt_leaves_nothing_behind() {
    let mut demo =
        command_with_servers().args(["demo", "--keep"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines().map(Result::unwrap);
    let told: Vec<_> = lines.by_ref().take_while(|line| !line.contains("stays up")).collect();
    let kubeconfig = lines.find_map(|line| Some(line.split_once("KUBECONFIG=")?.1.to_string()));
    let of_demo = || {
        let folder =
            kubeconfig.as_ref().map_or("no folder", |path| path.trim_end_matches("kubeconfig"));
        let listing = Command::new("ps").args(["-A", "-ww", "-o", "args"]).output().unwrap().stdout;
        String::from_utf8_lossy(&listing).lines().filter(|line| line.contains(folder)).count()
    };
    let while_up = of_demo();
    Command::new("sh").args(["-c", &format!("kill -INT {}", demo.id())]).status().unwrap();
    let status = demo.wait().unwrap();
    assert!(
        status.success() && told.iter().any(|line| line.contains("Every pod ran")),
        "{told:#?}"
    );
    assert_eq!(
        (while_up, of_demo(), std::path::Path::new(kubeconfig.as_ref().unwrap()).exists()),
        (5, 0, false)
    );
}
