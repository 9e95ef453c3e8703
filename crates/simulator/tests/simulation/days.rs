//! Simulated days, with the production engine in virtual time.

use std::sync::Mutex;

use karpenter_capi_simulator::{RunKind, Sabotage, Tally, play};

use crate::support::scale;

/// Prints every write if `STORY=1`.
pub fn log_writes_if_asked() {
    if scale("STORY", 0) > 0 {
        _ = tracing_subscriber::fmt()
            .without_time()
            .with_ansi(false)
            .with_target(false)
            .with_max_level(tracing::Level::DEBUG)
            .try_init();
    }
}

/// Plays the runs on every core, and adds up their tallies.
pub fn play_all(runs: &[(u64, RunKind)]) -> Tally {
    log_writes_if_asked();
    let left = Mutex::new(runs.iter());
    let outcome = Mutex::new((Tally::new(), Vec::new()));
    let work = || {
        for (seed, run_kind) in std::iter::from_fn(|| left.lock().unwrap().next()) {
            let played = play(*seed, *run_kind, None);
            let (total, broken) = &mut *outcome.lock().unwrap();
            match played {
                Ok(tally) => {
                    for (what, count) in tally {
                        *total.entry(what).or_default() += count;
                    }
                }
                Err(promise) => broken.push(promise),
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let (total, broken) = outcome.into_inner().unwrap();
    println!("{} runs: {total:#?}", runs.len());
    assert!(broken.is_empty(), "{broken:#?}");
    total
}

fn play_days(run_kind: RunKind, days: u64) -> Tally {
    let first = scale("FIRST_DAY", 0);
    play_all(&(first..first + scale("DAYS", days)).map(|seed| (seed, run_kind)).collect::<Vec<_>>())
}

#[test]
fn changing_days_break_no_promise_and_end_settled() {
    let total = play_days(RunKind::Changing, 24);
    let removals = [
        "Empty",
        "Underutilized",
        "Drifted",
        "Expired",
        "Unhealthy",
        "Interrupted",
        "Lost",
        "ScaledDown",
    ];
    if scale("DAYS", 24) >= 24 {
        for removal in removals {
            assert!(
                total.contains_key(&format!("removed: {removal}")),
                "no day had a node {removal}"
            );
        }
    }
}

#[test]
fn a_steady_day_gets_no_write_and_no_event() {
    assert!(play_days(RunKind::Steady, 10).contains_key("VMs"));
}

#[test]
fn the_audit_notices_each_kind_of_broken_promise() {
    let faults = [
        (Sabotage::HideBudgets, "a budget allows"),
        (Sabotage::HideProtections, "protection"),
        (Sabotage::InflateNodes, "nowhere to go"),
    ];
    for (fault, finding) in faults {
        let is_noticed = |seed| {
            play(seed, RunKind::Changing, Some(fault)).is_err_and(|broken| broken.contains(finding))
        };
        assert!((0..30).any(is_noticed), "{fault:?} went unnoticed");
    }
}

#[test]
fn a_seed_always_plays_the_same() {
    assert_eq!(play(3, RunKind::Changing, None), play(3, RunKind::Changing, None));
}
