//! What a consolidation must be worth. NodePool has no fields for this, so it is read from the
//! pool's annotations.

use std::time::Duration;

use karpenter_capi_core::{
    model::{FieldError, duration::parse_go, keys, price::Price},
    state::fact::Pool,
};

const DEFAULT_PERCENT: f64 = 10.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MinimumSaving {
    /// [`DEFAULT_PERCENT`], and more in a pool that is near its lowest possible price.
    Default,
    /// A percentage of the price of the nodes that are removed.
    Percent(f64),
    PerHour(Price),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thresholds {
    pub saving: MinimumSaving,
    /// How long ago a node must have been initialized.
    pub node_age: Duration,
}

impl MinimumSaving {
    fn parse(text: &str) -> Option<Self> {
        match text.strip_suffix('%') {
            Some(percent) => {
                percent.parse().ok().filter(|it| (0.0..=100.0).contains(it)).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::PerHour),
        }
    }

    pub fn of(self, removed: Price) -> Price {
        match self {
            Self::Default => Self::Percent(DEFAULT_PERCENT).of(removed),
            Self::Percent(percent) => Price((removed.0 as f64 * percent / 100.0) as i64),
            Self::PerHour(price) => price,
        }
    }
}

impl Thresholds {
    pub fn of(pool: &Pool) -> Result<Self, FieldError> {
        fn read<T>(
            pool: &Pool,
            key: &str,
            parse: fn(&str) -> Option<T>,
            example: &str,
        ) -> Result<Option<T>, FieldError> {
            let invalid = |text| {
                FieldError::new(
                    format!("metadata.annotations[{key}]"),
                    format!("{text:?} is not valid; write {example}"),
                )
            };
            pool.metadata
                .annotations
                .value(key)
                .map(|text| parse(text.trim()).ok_or_else(|| invalid(text)))
                .transpose()
        }
        let saving = read(
            pool,
            keys::MINIMUM_SAVING,
            MinimumSaving::parse,
            "a share such as 10%, or a price per hour such as 0.05",
        )?;
        let node_age = read(pool, keys::MINIMUM_NODE_AGE, parse_go, "a duration such as 30m")?;
        Ok(Self {
            saving: saving.unwrap_or(MinimumSaving::Default),
            node_age: node_age.unwrap_or(Duration::from_secs(60)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saving_is_a_share_or_a_price() {
        let least =
            |text| MinimumSaving::parse(text).map(|it| it.of("2".parse().unwrap()).to_string());
        let cases =
            [("10%", Some("0.2")), ("2.5%", Some("0.05")), ("0", Some("0")), ("0.3", Some("0.3"))];
        for (text, expected) in
            cases.into_iter().chain(["101%", "-1", "NaN%", "", "$1"].map(|text| (text, None)))
        {
            assert_eq!(least(text).as_deref(), expected, "{text}");
        }
    }
}
