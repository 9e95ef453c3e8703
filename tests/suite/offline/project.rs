//! What must hold of the repository itself.

use expect_test::expect_file;

use crate::support::{files_in, project, read};

#[test]
fn crds_match_the_rust_types() {
    let generated = karpenter_capi::testkit::crd_files().unwrap();
    for (name, content) in &generated {
        expect_file![project(&format!("crds/{name}"))].assert_eq(content);
    }
    assert_eq!(
        files_in(project("crds"), "yaml")
            .iter()
            .filter(|path| !path.ends_with("kustomization.yaml"))
            .count(),
        generated.len()
    );
}

#[test]
fn a_change_to_the_crds_raises_their_revision() {
    use sha2::Digest;
    let files = karpenter_capi::testkit::crd_files().unwrap();
    // A file's first line is a comment, which is no part of the CRD.
    let all: String =
        files.iter().map(|(_, content)| content.split_once('\n').unwrap().1).collect();
    let digest: String =
        sha2::Sha256::digest(all).iter().take(4).map(|byte| format!("{byte:02x}")).collect();
    let is_current = read(project("crates/core/src/api/mod.rs")).contains("CRD_REVISION: u32 = 3;");
    assert_eq!(
        (digest.as_str(), is_current),
        ("20f431f0", true),
        "raise CRD_REVISION, and then both values here"
    );
}

/// Cargo keeps the crates in order. Within a crate, a module may use only those that are listed
/// before it.
const LAYERS: [(&str, &[&str]); 3] = [
    ("crates/core/src", &["model", "api", "devices", "catalog", "capi", "state"]),
    ("crates/planner/src", &["plan", "disrupt"]),
    ("src", &["cost", "doctor", "explain", "migrate", "report", "runtime", "demo", "cli"]),
];

/// The top-level modules that a file names through `crate::`, alone or in braces.
fn modules_named(source: &str) -> Vec<String> {
    let word = |text: &str| {
        text.trim_start()
            .chars()
            .take_while(|c| c.is_alphanumeric() || *c == '_')
            .collect::<String>()
    };
    let mut named = Vec::new();
    for rest in source.split("crate::").skip(1) {
        let mut depth = 0;
        named.push(word(rest));
        for (at, character) in rest.char_indices().take_while(|_| rest.starts_with('{')) {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => named.push(word(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    named
}

#[test]
fn modules_depend_on_each_other_in_one_direction() {
    assert_eq!(
        modules_named("use crate::{a::{x, y}, b::z}; crate::c::f(d, e)"),
        ["", "a", "b", "c"]
    );
    for (folder, layers) in LAYERS {
        for (at, layer) in layers.iter().enumerate() {
            for file in files_in(project(&format!("{folder}/{layer}")), "rs") {
                let modules = modules_named(&read(&file));
                let above =
                    modules.iter().find(|module| layers[at + 1..].contains(&module.as_str()));
                assert_eq!(above, None, "{} uses a later module", file.display());
            }
        }
    }
}

#[test]
fn decisions_read_no_clock_and_no_file() {
    let pure = [
        "crates/core/src",
        "crates/planner/src",
        "crates/engine/src",
        "src/cost",
        "src/doctor",
        "src/explain",
        "src/migrate",
        "src/report",
    ];
    let impure = [
        "async ",
        "tokio",
        "kube::Client",
        "::now()",
        "Instant",
        "std::fs",
        "std::env",
        "std::net",
    ];
    for file in pure.iter().flat_map(|folder| files_in(project(folder), "rs")) {
        let source = read(&file);
        let found = impure.iter().find(|sign| source.contains(*sign));
        assert_eq!(found, None, "{} is not pure", file.display());
    }
}
