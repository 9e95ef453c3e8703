//! Durations as Karpenter's API and as Go write them.

use std::{fmt, str::FromStr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Text,
    quantity::{decimal, scaled},
};

/// Reads Go's syntax, such as `1h30m` or `0.5s`. Negative and malformed durations give `None`.
pub fn parse_go(text: &str) -> Option<Duration> {
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let mut nanos = 0i64;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let (factor, power_of_ten) = match unit {
            "ns" => (1, 0),
            "us" | "µs" | "μs" => (1, 3),
            "ms" => (1, 6),
            "s" => (1, 9),
            "m" => (60, 9),
            "h" => (3600, 9),
            _ => return None,
        };
        let (mantissa, power) = decimal(number)?;
        nanos = nanos.saturating_add(scaled(mantissa * factor, power + power_of_ten));
        if tail.is_empty() {
            return Some(Duration::from_nanos(nanos.unsigned_abs()));
        }
        rest = tail;
    }
}

/// Returns `start + span`, saturating at the largest timestamp.
pub fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}

/// A duration in whole hours, minutes and seconds, or `Never`. The user's spelling is kept, because
/// a NodeClaim's spec is immutable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Text", into = "Text")]
pub struct Period {
    spelling: Text,
    length: Option<Duration>,
}

impl Period {
    pub fn hours(hours: u64) -> Self {
        Self {
            spelling: format!("{hours}h").into(),
            length: Some(Duration::from_secs(hours * 3600)),
        }
    }

    pub fn zero() -> Self {
        Self { spelling: "0s".into(), length: Some(Duration::ZERO) }
    }

    /// Returns `None` for `Never`.
    pub fn length(&self) -> Option<Duration> {
        self.length
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "Never" {
            return Ok(Self { spelling: text.into(), length: None });
        }
        let has_whole_units = text != "0"
            && !text.contains("ms")
            && text.bytes().all(|b| b.is_ascii_digit() || b"hms".contains(&b));
        match parse_go(text) {
            Some(length) if has_whole_units => {
                Ok(Self { spelling: text.into(), length: Some(length) })
            }
            _ => Err(format!(
                "{text:?} is not a duration; write it in whole hours, minutes or seconds, \
                 such as 720h or 1h30m"
            )),
        }
    }
}

impl TryFrom<Text> for Period {
    type Error = String;
    fn try_from(text: Text) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Period> for Text {
    fn from(period: Period) -> Self {
        period.spelling
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.spelling)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_go_durations() {
        for (text, millis) in
            [("0", 0), ("1h30m", 5_400_000), ("1.5s", 1500), ("+250ms", 250), ("2000µs", 2)]
        {
            assert_eq!(parse_go(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "5", "h", "-1h", "1d", "1h ", "1h5", "true"] {
            assert_eq!(parse_go(text), None, "{text}");
        }
    }

    #[test]
    fn periods_keep_their_spelling() {
        let period: Period = "168h0m0s".parse().unwrap();
        assert_eq!(
            (period.to_string().as_str(), period.length()),
            ("168h0m0s", Period::hours(168).length())
        );
        assert_eq!("Never".parse::<Period>().unwrap().length(), None);
        for text in ["30d", "1.5h", "10ms", "0", "never"] {
            assert!(text.parse::<Period>().is_err(), "{text}");
        }
    }
}
