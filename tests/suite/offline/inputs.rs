//! How `plan` reads files, and what it prints.

use serde_json::{Value, json};

use super::dump::{Dump, pod};
use crate::support::{items, merged, project, read, run};

fn example() -> String {
    format!(
        "{}---\n{}",
        read(project("examples/nodepool.yaml")),
        read(project("examples/workload.yaml"))
    )
}

fn claims(input: impl AsRef<[u8]>) -> Value {
    run(&["plan", "-f", "-", "-o", "json"], input).json()["nodeClaims"].take()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn files_as_people_save_them_give_the_same_plan() {
    let yaml = example();
    let documents: Vec<Value> = serde_saphyr::from_multiple(&yaml).unwrap();
    let variants = [
        format!("\u{feff}{yaml}").into_bytes(),
        utf16(&format!("\u{feff}{}", yaml.replace('\n', "\r\n")), u16::to_le_bytes),
        utf16(&format!("\u{feff}{yaml}"), u16::to_be_bytes),
        format!("---\n# nothing\n---\n{}\n...\n---\n", yaml.replace("---\n", "---\n\n---\n"))
            .into_bytes(),
        yaml.replacen("matchLabels: {app: web}", "matchLabels: &web {app: web}", 1)
            .replace("labels: {app: web}", "labels: {<<: *web}")
            .into_bytes(),
        yaml.replace("cpu: 900m", "cpu: 0.9")
            .replace("memory: 1Gi", "memory: 1073741824")
            .replace("name: web\nspec:", "name: web\n  labels:\nspec:")
            .into_bytes(),
        json!({"apiVersion": "v1", "kind": "List", "items": documents}).to_string().into_bytes(),
        yaml.replace("      containers:", "      hostNetwork: no\n      containers:")
            .replace("[D, E, F]", "[D, E, F, Y]")
            .into_bytes(),
        documents.iter().map(Value::to_string).collect::<Vec<_>>().join("\n").into_bytes(),
    ];
    let expected = claims(&yaml);
    assert!(expected[0]["pods"].is_array());
    for (at, variant) in variants.iter().enumerate() {
        assert_eq!(claims(variant), expected, "variant {at}");
    }
}

#[test]
fn an_encoding_that_would_have_to_be_guessed_is_refused() {
    let yaml = example();
    let without_byte_order_mark = utf16(&yaml, u16::to_le_bytes);
    let latin_1 = [b"# caf\xe9\n", yaml.as_bytes()].concat();
    for input in [without_byte_order_mark, latin_1] {
        run(&["plan", "-f", "-"], input).assert_exits(2, &["standard input", "not text in UTF-8"]);
    }
}

#[test]
fn bad_input_is_named_by_file_document_and_field() {
    let cases = [
        (
            "limits:",
            "limts:",
            &[
                "standard input: document 2 (NodePool default)",
                "spec.limts",
                "did you mean limits?",
            ][..],
        ),
        ("spec: {}", "spec: {kubelet: {maxPod: 3}}", &["document 1", "spec.kubelet.maxPod"]),
        (
            "operator: In",
            "operator: Within",
            &["spec.template.spec.requirements[0].operator", "Within"],
        ),
        ("values: [D, E, F]", "values: []", &["requirements[1].values"]),
        ("nodes: 100%", "nodes: 101%", &["spec.disruption.budgets[0]"]),
        ("karpenter.sh/v1\n", "karpenter.sh/v1beta1\n", &["apiVersion", "use karpenter.sh/v1"]),
        (
            "cpu: 900m",
            "cpu: 900 milli",
            &[
                "document 3 (Deployment web)",
                "containers[0].resources.requests.cpu",
                "such as 500m",
            ],
        ),
        ("maxSkew: 1", "maxSkew: 0", &["maxSkew"]),
        ("replicas: 12", "replicas: -1", &["spec.replicas"]),
        ("replicas: 12", "replicas: 2000000000", &["Deployment web", "limit of 1000000 pods"]),
        ("kind: DaemonSet\n", "", &["document 5", "kind"]),
        ("  replicas: 12", " replicas: [", &["not valid YAML", "line"]),
    ];
    for (old, new, parts) in cases {
        run(&["plan", "-f", "-"], example().replacen(old, new, 1)).assert_exits(2, parts);
    }
    run(&["plan", "-f", "/nonexistent.yaml"], "").assert_exits(2, &["/nonexistent.yaml"]);
    run(&["plan", "-f", "-", "--region", "atlantis"], "").assert_exits(2, &["westeurope"]);
}

#[test]
fn a_misspelt_workload_field_is_only_a_warning() {
    let outcome = run(
        &["plan", "-f", "-"],
        example().replacen("requests: {cpu: 900m", "request: {cpu: 900m", 1),
    );
    outcome.assert_exits(
        0,
        &["warning", "Deployment web", "containers[0].resources.request", "did you mean requests?"],
    );
}

#[test]
fn what_is_probably_skipped_by_mistake_is_a_warning() {
    for (old, new) in [("kind: Deployment", "kind: Deploymnet"), ("apps/v1", "extensions/v1beta1")]
    {
        run(&["plan", "-f", "-"], example().replacen(old, new, 1))
            .assert_exits(0, &["document 3", "a Deployment of apps/v1"]);
    }
    run(&["plan", "-f", "-"], "# nothing\n").assert_exits(0, &["holds no objects"]);
    assert_eq!(
        run(&["plan", "-f", "-"], "{apiVersion: v1, kind: ConfigMap, metadata: {name: a}}").stderr,
        ""
    );
}

#[test]
fn pods_that_no_scheduler_would_place_are_named_in_a_warning_and_get_no_node() {
    let bare = |patch: Value| {
        let named = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}});
        merged(merged(named, pod("1", "1Gi")), patch)
    };
    let deployment = |patch: Value| {
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web"},
            "spec": {"replicas": 2, "template": merged(pod("1", "1Gi"), patch)},
        })
    };
    let gated = json!({"spec": {"schedulingGates": [{"name": "example.com/quota"}]}});
    let pinned = json!({"spec": {"nodeName": "n1"}});
    let dumped = merged(bare(pinned.clone()), json!({"metadata": {"uid": "1"}}));
    let waits = |pods| {
        vec![format!("pods with a scheduling gate or a nominated node are not counted: {pods}")]
    };
    let is_lost = |pods| {
        vec![format!("pods with a nodeName that is not among the Nodes are not counted: {pods}")]
    };
    let cases = [
        (bare(gated.clone()), None, waits("default/web")),
        (deployment(gated), None, waits("default/web-0, default/web-1")),
        (bare(json!({"status": {"nominatedNodeName": "n1"}})), None, waits("default/web")),
        (bare(pinned.clone()), None, is_lost("default/web")),
        (deployment(pinned.clone()), None, is_lost("default/web-0, default/web-1")),
        (bare(pinned), Some("n1"), vec![]),
        (dumped.clone(), Some("n2"), is_lost("default/web")),
        // A dump of pods without any Node is no mistake.
        (dumped, None, vec![]),
    ];
    for (object, node, expected) in cases {
        let mut dump = Dump::new().with(object.clone());
        if let Some(node) = node {
            dump = dump.node(node, "small", Vec::new());
        }
        let plan = dump.run(&["plan", "-o", "json"]).json();
        assert_eq!(plan["warnings"], json!(expected), "{object}");
        assert!(items(&plan["nodeClaims"]).is_empty(), "{object}");
    }
}

#[test]
fn bombs_are_refused() {
    let laughs: String =
        (1..30).map(|n| format!("a{n}: &a{n} [*a{m}, *a{m}, *a{m}, *a{m}]\n", m = n - 1)).collect();
    for bomb in [
        format!("a0: &a0 [x]\n{laughs}"),
        "[".repeat(100_000),
        format!("a: {}", "{a: ".repeat(5000)),
        "- ".repeat(5000),
    ] {
        run(&["plan", "-f", "-"], bomb).assert_exits(2, &["standard input"]);
    }
}

#[test]
fn a_folder_is_read_whole_and_pods_left_over_can_fail_the_command() {
    let table = run(&["plan", "-f", &project("examples"), "--fail-on-unschedulable"], "");
    assert!(
        table.code == 0
            && table.stdout.contains("westeurope-2")
            && table.stdout.contains("for 32 pods"),
        "{table:?}"
    );
    let too_big = example().replace("cpu: 900m", "cpu: 900");
    assert!(
        run(&["plan", "-f", "-"], &too_big)
            .stdout
            .contains("default/web-9\n      NodePool default: the pod needs 900 cpu")
    );
    assert_eq!(
        [
            run(&["plan", "-f", "-"], &too_big).code,
            run(&["plan", "-f", "-", "--fail-on-unschedulable"], &too_big).code
        ],
        [0, 1]
    );
}

#[test]
fn names_stay_text_in_the_page_and_the_terminal() {
    let hostile = example().replacen("name: web\n", "name: \"<script>\\e[2J\"\n", 1);
    let page = run(&["plan", "-f", "-", "-o", "html"], &hostile).stdout;
    assert!(page.contains("default/&lt;script&gt;") && page.contains("default/worker-19"));
    assert!(!page.contains("<script") && !page.contains("http"));
    let table = run(&["plan", "-f", "-"], hostile.replace("cpu: 900m", "cpu: 900")).stdout;
    assert!(table.contains("<script>") && !table.contains('\u{1b}'));
}
