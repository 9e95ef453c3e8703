//! Seeded mutations for the readers, and for the planner behind them.

mod checks;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::{
    model::generate::{Scale, cluster},
    support::scale,
};

#[test]
fn any_text_is_read_or_refused_as_a_value() {
    let parts = [
        "0",
        "1",
        "9",
        "007",
        "9223372036854775807",
        ".",
        "-",
        "+",
        "e",
        "E",
        "m",
        "n",
        "s",
        "h",
        "Ki",
        "Ei",
        "µs",
        " ",
    ];
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut text = || {
        (0..random.random_range(0..6))
            .map(|_| parts[random.random_range(0..parts.len())])
            .collect::<String>()
    };
    assert!((0..200_000).filter(|_| checks::value(&text())).count() > 10_000);
}

fn leaves<'a>(value: &'a mut Value, found: &mut Vec<&'a mut Value>) {
    match value {
        Value::Object(fields) => {
            for field in fields.values_mut() {
                leaves(field, found);
            }
        }
        Value::Array(items) => {
            for item in items {
                leaves(item, found);
            }
        }
        leaf => found.push(leaf),
    }
}

#[test]
fn a_manifest_with_extreme_values_is_planned_or_refused() {
    let extremes = [
        json!(0),
        json!(1),
        json!(u32::MAX),
        json!(i64::MAX),
        json!("8Ei"),
        json!("1n"),
        json!("0"),
        json!(""),
        json!(null),
    ];
    let seeds = scale("SEEDS", 250);
    let mut planned = 0;
    for seed in 0..seeds {
        let mut manifests = json!(cluster(seed, Scale::Full).manifests());
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut all = Vec::new();
        leaves(&mut manifests, &mut all);
        let is_amount = |leaf: &&mut Value| {
            leaf.is_number()
                || leaf.as_str().is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()))
        };
        all.retain(|leaf| is_amount(leaf) || random.random_bool(0.02));
        for _ in 0..random.random_range(1..6) {
            let at = random.random_range(0..all.len());
            let extreme = random.random_range(0..extremes.len());
            *all[at] = extremes[extreme].clone();
        }
        planned += u64::from(checks::manifest(manifests.to_string().as_bytes()));
    }
    assert!(planned > seeds / 10 && planned < seeds, "{planned} planned");
}
