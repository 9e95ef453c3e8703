//! The production engine in virtual time, while everything between it and its servers goes wrong.

use karpenter_capi_simulator::{RunKind, Sabotage, Scenario, play};

use crate::{days::play_all, support::scale};

pub fn storm(seed: u64) -> RunKind {
    RunKind::Storm(Scenario::ALL[seed as usize % Scenario::ALL.len()])
}

#[test]
fn a_crash_after_any_write_of_any_scenario_breaks_no_promise() {
    let mut runs = Vec::new();
    for (at, scenario) in (0..).zip(Scenario::ALL) {
        for seed in (0..scale("CRASH_ROUNDS", 1)).map(|round| round * 100 + at) {
            let writes = play(seed, RunKind::Crash(scenario, None), None).unwrap()["writes"];
            runs.extend((1..=writes).map(|write| (seed, RunKind::Crash(scenario, Some(write)))));
        }
    }
    assert_eq!(play_all(&runs)["fault: crash"], runs.len() as u64);
}

#[test]
fn storms_leak_nothing_double_nothing_keep_the_budgets_and_end_settled() {
    let first = scale("FIRST_STORM", 0);
    let count = scale("STORMS", 280);
    let total =
        play_all(&(first..first + count).map(|seed| (seed, storm(seed))).collect::<Vec<_>>());
    let faults =
        ["LostRequest", "LostReply", "LateLanding", "Conflict", "Throttled", "ServerError"];
    let faults = faults.into_iter().chain(["crash", "expired watch", "clock jump", "two leaders"]);
    let removals =
        ["Empty", "Underutilized", "Drifted", "NodePoolDeleted", "Unhealthy", "Lost", "ScaledDown"];
    let expected =
        faults.map(|it| format!("fault: {it}")).chain(removals.map(|it| format!("removed: {it}")));
    if count >= 280 {
        for what in expected {
            assert!(total.contains_key(&what), "no storm had: {what}");
        }
    }
}

#[test]
fn planted_faults_are_caught() {
    let planted = [
        (Sabotage::GenerateNames, Scenario::UpAndDown, "is doubled"),
        (Sabotage::StripFinalizers, Scenario::UpAndDown, "has served nobody"),
        (Sabotage::HidePause, Scenario::Move, "nothing was wrong with it"),
        (Sabotage::HideBudgets, Scenario::PrunedPool, "a budget allows"),
        (Sabotage::ForgetTemplates, Scenario::Consolidation, "never settles"),
    ];
    for (fault, scenario, finding) in planted {
        let is_caught = |seed| {
            play(seed, RunKind::Storm(scenario), Some(fault)).is_err_and(|it| it.contains(finding))
        };
        assert!((0..40).any(is_caught), "{fault:?} went unnoticed");
    }
}

#[test]
fn a_storm_always_plays_the_same() {
    for seed in 0..14 {
        assert_eq!(play(seed, storm(seed), None), play(seed, storm(seed), None));
    }
}
