//! Shows that a refactoring has changed nothing that the engine does. See "Refactoring" in
//! `docs/testing.md`.

use std::path::Path;

use karpenter_capi_simulator::{RunKind, trace};

use crate::{days::log_writes_if_asked, storms::storm, support::scale};

/// Each line names a run and has a digest of everything that the engine did in it.
fn all_traces() -> Vec<String> {
    let storms = (0..scale("STORMS", 600)).map(|seed| (seed, storm(seed)));
    let days = (0..scale("DAYS", 30)).map(|seed| (seed, RunKind::Changing));
    let line = |(seed, run_kind)| format!("{seed} {run_kind:?} {:016x}", trace(seed, run_kind));
    storms.chain(days).map(line).collect()
}

#[test]
#[ignore = "needs TRACES, the file that it records into or compares with"]
fn traces_are_as_recorded() {
    log_writes_if_asked();
    let file = std::env::var("TRACES").expect("set TRACES to the name of a file");
    let traces = all_traces();
    if !Path::new(&file).exists() {
        std::fs::write(&file, traces.join("\n")).unwrap();
        println!("recorded {} traces in {file}; run this again after your change", traces.len());
        return;
    }
    let recorded = std::fs::read_to_string(&file).unwrap();
    let changed: Vec<_> =
        traces.iter().filter(|trace| !recorded.lines().any(|line| line == *trace)).collect();
    assert!(changed.is_empty(), "{} of {} runs differ: {changed:#?}", changed.len(), traces.len());
}
