//! Prices as reports show them.

use std::{collections::BTreeMap, fmt};

use karpenter_capi_core::model::price::{Price, PriceParts};
use serde::{Serialize, Serializer};

/// A price per hour that is a number in JSON, and has three decimal places in text.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Amount(pub Price);

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0.per_hour())
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.3}", self.0.per_hour())
    }
}

/// A change in price with its sign. One that rounds to nothing has none.
pub fn signed(change: Price) -> String {
    match change.per_hour() {
        amount if amount.abs() < 0.0005 => Amount::default().to_string(),
        amount => format!("{amount:+.3}"),
    }
}

/// These fields stand beside a `pricePerHour`, and add up to it.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Parts {
    #[serde(rename = "computePerHour")]
    pub compute: Amount,
    #[serde(rename = "disksPerHour")]
    pub disks: Amount,
    #[serde(rename = "licencePerHour")]
    pub licence: Amount,
}

impl From<PriceParts> for Parts {
    fn from(PriceParts { compute, disks, licence }: PriceParts) -> Self {
        Self { compute: Amount(compute), disks: Amount(disks), licence: Amount(licence) }
    }
}

impl Parts {
    /// Such as `0.096 for compute, 0.027 for disks`. This is `None` if all of it is compute.
    pub fn describe(self) -> Option<String> {
        let others = [(self.disks, "disks"), (self.licence, "Windows")];
        let others = others.into_iter().filter(|(amount, _)| amount.0.0 > 0);
        let others: Vec<_> = others.map(|(amount, what)| format!("{amount} for {what}")).collect();
        (!others.is_empty()).then(|| format!("{} for compute, {}", self.compute, others.join(", ")))
    }
}

/// Currencies are never added to each other.
pub fn totals<'a>(prices: impl Iterator<Item = (&'a str, Price)>) -> BTreeMap<&'a str, Amount> {
    let mut totals = BTreeMap::<_, Amount>::new();
    for (currency, price) in prices {
        let total = totals.entry(currency).or_default();
        total.0 = total.0 + price;
    }
    totals
}

/// Such as `2.500 EUR and 1.000 USD`.
pub fn total_by_currency<'a>(prices: impl Iterator<Item = (&'a str, Price)>) -> String {
    let totals = totals(prices).into_iter().map(|(currency, total)| format!("{total} {currency}"));
    let totals: Vec<_> = totals.collect();
    if totals.is_empty() { Amount::default().to_string() } else { totals.join(" and ") }
}
