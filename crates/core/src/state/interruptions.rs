//! How likely a spot offering is to be taken back, by what has happened to our own nodes.

use jiff::Timestamp;

use super::{fact::Claim, index::Index, learned::find_or_add, pools::capacity_type};
use crate::{
    api::{
        catalog::CapacityType,
        condition::stored_time,
        learned::{Interruptions, Learned},
    },
    model::{Text, keys},
};

/// What losing all of an offering's nodes once adds to its risk, in hundredths of a percent.
const RISK_OF_ONE_LOSS: u32 = 1500;
const MAX_RISK: u32 = 10_000;
const HALF_LIFE_HOURS: f64 = 6.0;
/// A size is often short in several zones at once.
const OTHER_ZONE_DIVISOR: u32 = 3;
const MAX_RECORDS: usize = 200;

impl Interruptions {
    /// It falls in steps of an hour, so that it is no reason to plan again all the time.
    pub fn risk_at(&self, now: Timestamp) -> u32 {
        let hours = now.duration_since(self.last.0).as_hours().max(0) as f64;
        (f64::from(self.risk) * 0.5f64.powf(hours / HALF_LIFE_HOURS)) as u32
    }
}

/// The learned risks of one moment, each with its size and zone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpotRisks(Vec<(Text, Option<Text>, u32)>);

impl SpotRisks {
    /// In hundredths of a percent.
    pub fn of(&self, size: &str, zone: Option<&Text>) -> u32 {
        let of_size = self.0.iter().filter(|(other, ..)| other == size);
        let risks =
            of_size.map(
                |(_, other, risk)| {
                    if other.as_ref() == zone { *risk } else { risk / OTHER_ZONE_DIVISOR }
                },
            );
        risks.fold(0, u32::saturating_add).min(MAX_RISK)
    }
}

impl Index {
    pub(super) fn spot_risks(&self, now: Timestamp) -> SpotRisks {
        let learned = self.classes.keys().filter_map(|class| self.learned(class));
        let records = learned.flat_map(|it| &it.interruptions);
        SpotRisks(
            records
                .map(|it| (it.instance_type.clone(), it.zone.clone(), it.risk_at(now)))
                .collect(),
        )
    }

    /// What the claim's NodeClass has learned once the cloud has taken its spot VM back.
    pub fn after_interruption(&self, claim: &Claim, now: Timestamp) -> Option<Learned> {
        let offering = |claim: &Claim| {
            let [size, zone] = [keys::INSTANCE_TYPE, keys::ZONE]
                .map(|key| claim.metadata.labels.get(key).cloned());
            (capacity_type(claim) == CapacityType::Spot).then_some((size?, zone))
        };
        let lost = offering(claim)?;
        // One loss among a hundred nodes says little, and the loss of the only one says much.
        let alike = self.our_claims().filter(|other| offering(other).as_ref() == Some(&lost));
        let nodes = u32::try_from(alike.count()).unwrap_or(u32::MAX).max(1);
        let mut learned = self.learned(&claim.spec.node_class_ref.name)?.clone();
        let (instance_type, zone) = lost;
        let last = stored_time(now);
        let record = find_or_add(
            &mut learned.interruptions,
            |it| it.instance_type == instance_type && it.zone == zone,
            || Interruptions {
                instance_type: instance_type.clone(),
                zone: zone.clone(),
                risk: 0,
                last: last.clone(),
            },
        );
        record.risk = record.risk_at(now).saturating_add(RISK_OF_ONE_LOSS / nodes).min(MAX_RISK);
        record.last = last;
        if learned.interruptions.len() > MAX_RECORDS {
            learned.interruptions.sort_by_key(|it| std::cmp::Reverse(it.risk_at(now)));
            learned.interruptions.pop();
        }
        Some(learned)
    }
}
