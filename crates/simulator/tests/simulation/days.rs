//! Simulated days, with the production engine in virtual time.

use std::sync::Mutex;

use karpenter_capi_simulator::{Sabotage, Tally, Weather, play};

use crate::support::scale;

/// Prints every write if `STORY=1`.
pub fn tell_story() {
    if scale("STORY", 0) > 0 {
        _ = tracing_subscriber::fmt()
            .without_time()
            .with_ansi(false)
            .with_target(false)
            .with_max_level(tracing::Level::DEBUG)
            .try_init();
    }
}

/// On every core.
pub fn play_all(runs: &[(u64, Weather)]) -> Tally {
    tell_story();
    let (left, outcome) = (Mutex::new(runs.iter()), Mutex::new((Tally::new(), Vec::new())));
    let work = || {
        for (seed, weather) in std::iter::from_fn(|| left.lock().unwrap().next()) {
            let played = play(*seed, *weather, None);
            let (total, broken) = &mut *outcome.lock().unwrap();
            match played {
                Ok(tally) => tally
                    .into_iter()
                    .for_each(|(what, count)| *total.entry(what).or_default() += count),
                Err(promise) => broken.push(promise),
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| _ = scope.spawn(work))
    });
    let (total, broken) = outcome.into_inner().unwrap();
    println!("{} runs: {total:#?}", runs.len());
    assert!(broken.is_empty(), "{broken:#?}");
    total
}

fn play_days(weather: Weather, days: u64) -> Tally {
    let first = scale("FIRST_DAY", 0);
    play_all(&(first..first + scale("DAYS", days)).map(|seed| (seed, weather)).collect::<Vec<_>>())
}

#[test]
fn changing_days_break_no_promise_and_end_settled() {
    let total = play_days(Weather::Changing, 40);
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
    for removal in removals.iter().filter(|_| scale("DAYS", 40) >= 40) {
        assert!(total.contains_key(&format!("removed: {removal}")), "no day had a node {removal}");
    }
}

#[test]
fn a_steady_day_gets_no_write_and_no_event() {
    assert!(play_days(Weather::Steady, 10).contains_key("VMs"));
}

#[test]
fn the_audit_notices_each_kind_of_broken_promise() {
    let lies = [
        (Sabotage::HideBudgets, "a budget allows"),
        (Sabotage::HideProtections, "protection"),
        (Sabotage::InflateNodes, "nowhere to go"),
    ];
    for (lie, finding) in lies {
        let is_noticed = |seed| {
            play(seed, Weather::Changing, Some(lie)).is_err_and(|broken| broken.contains(finding))
        };
        assert!((0..30).any(is_noticed), "{lie:?} went unnoticed");
    }
}

#[test]
fn a_seed_always_plays_the_same() {
    assert_eq!(play(3, Weather::Changing, None), play(3, Weather::Changing, None));
}
