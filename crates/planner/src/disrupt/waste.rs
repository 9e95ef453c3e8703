//! How a pool's price compares with the lowest possible one for its pods.

use karpenter_capi_core::model::price::Price;

use crate::plan::PriceLowerBound;

/// How far above its lowest possible price a pool may be, and still count as near it.
const TOLERATED_WASTE: f64 = 0.07;
/// A pool that costs this many times its lowest possible price counts as far above it.
const FAR_ABOVE: f64 = 1.3;

#[derive(Clone, Copy, PartialEq)]
pub enum Waste {
    /// The last few percent take the most evictions, and kube-scheduler is likely to give them back.
    Little,
    Moderate,
    /// All of its nodes may be too large, so that none saves more than its share of the evictions.
    Much,
}

impl Waste {
    pub fn of(price: Price, PriceLowerBound { fractional, rounding }: PriceLowerBound) -> Self {
        let tolerated = fractional * TOLERATED_WASTE;
        if price.per_hour() <= fractional + tolerated + rounding.min(tolerated) {
            Self::Little
        } else if price.per_hour() > (fractional + rounding) * FAR_ABOVE {
            Self::Much
        } else {
            Self::Moderate
        }
    }
}
