//! Hourly prices as exact integers, and changes to them.

use std::{fmt, iter::Sum, ops::Add, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::quantity::{TextOrNumber, decimal, scaled};

/// The currency of the built-in prices, and of a catalog that names none.
pub const DOLLAR: &str = "USD";
const DECIMAL_PLACES: i64 = 9;
const ONE: i64 = 10i64.pow(DECIMAL_PLACES as u32);

/// Billionths of the catalog's currency per hour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Price(pub i64);

impl Price {
    const HOURS_PER_MONTH: f64 = 730.0;

    pub fn per_hour(self) -> f64 {
        self.0 as f64 / ONE as f64
    }

    pub fn per_month(self) -> f64 {
        self.per_hour() * Self::HOURS_PER_MONTH
    }

    pub fn of_hour(amount: f64) -> Self {
        Self((amount * ONE as f64).round() as i64)
    }

    /// The result has six decimal places, as Azure's own hourly prices do.
    pub fn of_month(amount: f64) -> Self {
        Self::of_hour((amount / Self::HOURS_PER_MONTH * 1e6).round() / 1e6)
    }

    /// The difference, or zero if `other` is more.
    /// This price, changed in the ratio by which a NodeOverlay has changed `listed` to `own`.
    pub fn scaled(self, own: Self, listed: Self) -> Self {
        let scaled = (i128::from(self.0) * i128::from(own.0)).checked_div(listed.0.into());
        Self(scaled.and_then(|it| it.try_into().ok()).unwrap_or(self.0))
    }

    pub fn less(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0).max(0))
    }
}

/// What a node's price consists of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PriceParts {
    pub compute: Price,
    pub disks: Price,
    pub licence: Price,
}

impl PriceParts {
    pub fn total(self) -> Price {
        self.compute + self.disks + self.licence
    }

    /// The parts of a price that a NodeOverlay has changed. The change falls on the compute first,
    /// unless it takes off just the licence, as Azure Hybrid Benefit does.
    pub fn with_total(self, total: Price) -> Self {
        if total == self.compute + self.disks {
            return Self { licence: Price(0), ..self };
        }
        let disks = self.disks.min(total);
        let licence = self.licence.min(total.less(disks));
        Self { compute: total.less(disks + licence), disks, licence }
    }
}

impl Sum for PriceParts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            compute: sum.compute + it.compute,
            disks: sum.disks + it.disks,
            licence: sum.licence + it.licence,
        })
    }
}

/// From 0% to 100%, in billionths of a percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Percent(i64);

impl Percent {
    pub fn of(self, amount: i64) -> i64 {
        (i128::from(amount) * i128::from(self.0) / i128::from(100 * ONE)) as i64
    }
}

impl FromStr for Percent {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().strip_suffix('%').and_then(|it| billionths(it.trim_end()));
        number.filter(|it| *it <= 100 * ONE).map(Self).ok_or_else(|| {
            format!("{text:?} is not a percentage; write one such as 50%, up to 100%")
        })
    }
}

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}%", Price(self.0))
    }
}

impl Add for Price {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sum for Price {
    fn sum<I: Iterator<Item = Self>>(prices: I) -> Self {
        prices.fold(Self(0), Add::add)
    }
}

fn billionths(text: &str) -> Option<i64> {
    decimal(text).map(|(mantissa, power)| scaled(mantissa, power + DECIMAL_PLACES))
}

impl FromStr for Price {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        billionths(text)
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a price; write one such as \"0.192\""))
    }
}

impl fmt::Display for Price {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = format!("{}.{:09}", self.0 / ONE, self.0 % ONE);
        f.write_str(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl Serialize for Price {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Price {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrNumber::new("a price such as \"0.192\""))
    }
}

/// What a NodeOverlay does to a price. Amounts and percentages are in billionths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PriceChange {
    Set(Price),
    Add(i64),
    Percent(i64),
}

impl PriceChange {
    pub fn parse_adjustment(text: &str) -> Result<Self, String> {
        Self::adjustment(text).ok_or_else(|| {
            format!("{text:?} is not an adjustment; write one such as +0.05 or -20%, down to -100%")
        })
    }

    fn adjustment(text: &str) -> Option<Self> {
        let sign = if text.starts_with('-') { -1 } else { 1 };
        let unsigned = text.strip_prefix(['+', '-'])?;
        let Some(digits) = unsigned.strip_suffix('%') else {
            return Some(Self::Add(sign * billionths(unsigned)?));
        };
        let percent = sign * billionths(digits)?;
        if percent < -100 * ONE {
            return None;
        }
        Some(Self::Percent(percent))
    }

    pub fn apply(self, price: Price) -> Price {
        let change = match self {
            Self::Set(price) => return price,
            Self::Add(amount) => i128::from(amount),
            Self::Percent(percent) => {
                i128::from(price.0) * i128::from(percent) / i128::from(100 * ONE)
            }
        };
        Price((i128::from(price.0) + change).clamp(0, i64::MAX.into()) as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjustments_never_go_below_zero() {
        for (adjustment, expected) in
            [("+0.05", "0.25"), ("-1", "0"), ("+45%", "0.29"), ("-100%", "0"), ("+9.8", "10")]
        {
            let change = PriceChange::parse_adjustment(adjustment).unwrap();
            assert_eq!(change.apply("0.2".parse().unwrap()).to_string(), expected, "{adjustment}");
        }
        for bad in ["5", "-101%", "+", "+%", "+1e3"] {
            assert!(PriceChange::parse_adjustment(bad).is_err(), "{bad}");
        }
    }
}
