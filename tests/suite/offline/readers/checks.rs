//! What must hold of any input. The fuzz targets run these too.

use karpenter_capi::testkit;

/// Returns whether the text is a quantity or a duration.
pub fn value(text: &str) -> bool {
    let quantity = testkit::quantity(text);
    if let Some((amount, written)) = &quantity {
        assert!(*amount >= 0, "{text:?}");
        assert_eq!(
            testkit::quantity(written).map(|(again, _)| again),
            Some(*amount),
            "{text:?} is written {written:?}"
        );
        let plain = text.parse::<f64>().ok().filter(|number| *number < 1e9);
        assert!(
            plain.is_none_or(|number| (number * 1000.0 - *amount as f64).abs() <= 1.001),
            "{text:?} is {amount}"
        );
    }
    let [go, period] = testkit::durations(text);
    assert!(period.is_none() || period == go, "{text:?}");
    quantity.is_some() || go.is_some()
}

/// Returns whether the bytes were planned. Otherwise they must be refused with their place.
pub fn manifest(bytes: &[u8]) -> bool {
    // Many replicas are valid and only slow.
    let is_large = |word: &[u8]| word.len() > 3 && word.iter().all(u8::is_ascii_digit);
    let lines = || bytes.split(|byte| *byte == b'\n');
    let counts = |line: &&[u8]| line.windows(8).any(|it| it == b"replicas" || it == b"allelism");
    if lines().filter(counts).any(|line| line.split(|byte| !byte.is_ascii_digit()).any(is_large)) {
        return testkit::reads_as_manifest(bytes);
    }
    let outcome = testkit::plan(bytes);
    assert!(
        outcome
            .as_ref()
            .err()
            .is_none_or(|error| error.starts_with("input: ") || error.contains("Cluster")),
        "{outcome:?}"
    );
    outcome.is_ok()
}
