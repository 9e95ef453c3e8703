//! Kubernetes quantities as exact integers, and lists of them.

use std::{fmt, marker::PhantomData, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Text, map::SortedMap};

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const PODS: &str = "pods";
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";
pub const NODES: &str = "nodes";
pub const HUGE_PAGES_PREFIX: &str = "hugepages-";

/// Thousandths of a unit. Arithmetic saturates, index about 9 PB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Amount(pub i64);

impl Amount {
    pub const ZERO: Self = Self(0);

    pub const fn units(count: i64) -> Self {
        Self(count.saturating_mul(1000))
    }

    pub const fn mebibytes(count: i64) -> Self {
        Self::units(count.saturating_mul(1 << 20))
    }

    pub fn plus(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn minus(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    pub fn in_units(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    pub fn whole_units(self) -> i64 {
        self.0 / 1000
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("{0:?} is not a quantity; write one such as 500m, 2 or 4Gi")]
    Malformed(String),
    #[error("{0:?} is negative; write 0 or more")]
    Negative(String),
}

/// The powers of ten and of two that a suffix stands for.
fn scale_of(suffix: &str) -> Option<(i64, u32)> {
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
    if let Some(index) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        return Some((index as i64 * 3 - 9, 0));
    }
    if let Some(index) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        return Some((0, (index as u32 + 1) * 10));
    }
    Some((i64::from(suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?), 0))
}

/// Reads `digits[.digits]` as a mantissa and a power of ten. Digits that do not fit in the mantissa
/// round it up.
pub(super) fn decimal(number: &str) -> Option<(u128, i64)> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = whole.bytes().chain(fraction.bytes());
    if whole.len() + fraction.len() == 0 || !digits.clone().all(|b| b.is_ascii_digit()) {
        return None;
    }
    let mut mantissa = 0u128;
    let mut power = -(fraction.len() as i64);
    let mut is_truncated = false;
    for digit in digits.map(|b| u128::from(b - b'0')) {
        if mantissa < 10u128.pow(18) {
            mantissa = mantissa * 10 + digit;
        } else {
            power += 1;
            is_truncated |= digit != 0;
        }
    }
    Some((mantissa + u128::from(is_truncated), power))
}

/// `mantissa × 10^power`, rounded up and saturating.
pub(super) fn scaled(mantissa: u128, power: i64) -> i64 {
    let factor = 10u128.pow(power.unsigned_abs().min(38) as u32);
    let value =
        if power >= 0 { mantissa.saturating_mul(factor) } else { mantissa.div_ceil(factor) };
    i64::try_from(value).unwrap_or(i64::MAX)
}

impl FromStr for Amount {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let excerpt = || text.chars().take(40).collect();
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let suffix_start = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, suffix) = unsigned.split_at(suffix_start.unwrap_or(unsigned.len()));
        let malformed = || QuantityError::Malformed(excerpt());
        let (mantissa, power) = decimal(number).ok_or_else(malformed)?;
        let (power_of_ten, power_of_two) = scale_of(suffix).ok_or_else(malformed)?;
        if mantissa > 0 && text.starts_with('-') {
            return Err(QuantityError::Negative(excerpt()));
        }
        Ok(Self(scaled(mantissa << power_of_two, power + power_of_ten + 3)))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0 % 1000 != 0 {
            return write!(f, "{}m", self.0);
        }
        let units = self.whole_units();
        // Counts such as 1024 CPUs stay plain; only what can be bytes gets a binary suffix.
        if units >= 1 << 20 {
            for (shift, suffix) in [(40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")] {
                if units % (1 << shift) == 0 {
                    return write!(f, "{}{suffix}", units >> shift);
                }
            }
        }
        write!(f, "{units}")
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Deserializes a number that may also be written as a string.
pub(super) struct TextOrNumber<T> {
    expected: &'static str,
    value: PhantomData<T>,
}

impl<T> TextOrNumber<T> {
    /// `expected` describes the value in the error for any other type.
    pub(super) fn new(expected: &'static str) -> Self {
        Self { expected, value: PhantomData }
    }
}

impl<T: FromStr<Err: fmt::Display>> de::Visitor<'_> for TextOrNumber<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.trim().parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrNumber::new("a quantity such as 500m, 2 or 4Gi"))
    }
}

/// Amounts by resource name. A resource that is not listed is zero.
pub type Resources = SortedMap<Amount>;

impl Resources {
    pub fn amount(&self, resource: &str) -> Amount {
        self.get(resource).copied().unwrap_or_default()
    }

    /// The GPUs of all makers.
    pub fn gpus(&self) -> i64 {
        let of_gpus = self.iter().filter(|(resource, _)| resource.ends_with("/gpu"));
        of_gpus.map(|(_, amount)| amount.whole_units()).sum()
    }

    fn combine(&mut self, other: &Self, with: impl Fn(Amount, Amount) -> Amount) {
        for (resource, amount) in other.iter() {
            let current = self.entry(resource);
            *current = with(*current, *amount);
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, Amount::plus);
    }

    /// Subtracts, stopping at zero.
    pub fn deduct(&mut self, other: &Self) {
        self.combine(other, |current, taken| current.minus(taken).max(Amount::ZERO));
    }

    /// Keeps the larger amount of each resource.
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, Amount::max);
    }

    /// The first resource whose amount here is larger than in `available`.
    pub fn exceeding(&self, available: &Self) -> Option<&Text> {
        self.iter()
            .find(|(resource, amount)| **amount > available.amount(resource))
            .map(|(resource, _)| resource)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_spelling() {
        let cases = [
            ("0", 0),
            ("-0", 0),
            ("100m", 100),
            ("+1.5", 1500),
            (".5", 500),
            ("5.", 5000),
            ("1n", 1),
            ("0.0001", 1),
            ("1k", 1_000_000),
            ("1Ki", 1_024_000),
            ("1.5Gi", 1_610_612_736_000),
            ("129e6", 129_000_000_000),
            ("1E-2", 10),
            ("1E", i64::MAX),
            ("8Ei", i64::MAX),
            ("1e2000000000", i64::MAX),
            ("1e-2000000000", 1),
            ("1.0000000000000000000000001", 1001),
        ];
        for (text, milli) in cases {
            assert_eq!(text.parse(), Ok(Amount(milli)), "{text}");
        }
    }

    #[test]
    fn refuses_what_kubernetes_refuses() {
        for text in
            ["", ".", "Gi", "1GB", "1K", "1 Gi", "1.2.3", "1e", "1e1.5", "--1", "NaN", "1mi"]
        {
            assert!(matches!(text.parse::<Amount>(), Err(QuantityError::Malformed(_))), "{text}");
        }
        assert!(matches!("-1".parse::<Amount>(), Err(QuantityError::Negative(_))));
    }

    #[test]
    fn prints_what_it_reads() {
        for text in ["250m", "1024", "3412Mi", "16Gi", "1000000"] {
            assert_eq!(text.parse::<Amount>().unwrap().to_string(), text);
        }
    }
}
