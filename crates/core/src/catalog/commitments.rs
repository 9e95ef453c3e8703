//! Azure's rules for applying reservations and savings plans to the VMs of one hour.
//!
//! The price of some nodes is not the sum of fixed prices: a covered node costs nothing more, and
//! removing it saves nothing unless another node takes its cover over.

use std::collections::BTreeMap;

use jiff::{Timestamp, civil::Date, tz::TimeZone};

use super::azure::Size;
use crate::{
    api::{
        catalog::CatalogSpec,
        commitments::{Holding, ReservedInstances, SavingsPlan, Term},
    },
    model::{
        FieldError, Text,
        price::{Percent, Price},
    },
};

/// A reservation's amount is in thousandths of a VM or of a vCPU, since a share may be a fraction.
const WHOLE: i64 = 1000;

/// What a size draws from a savings plan of each term, where that is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PlanRates {
    pub one_year: Option<Price>,
    pub three_years: Option<Price>,
}

/// An on-demand VM, as far as commitments care.
#[derive(Clone, Debug, PartialEq)]
pub struct Vm {
    pub size: Text,
    /// Its list price without disks and licence, which no commitment covers.
    pub compute: Price,
    pub plan_rates: PlanRates,
}

/// Which VMs a commitment covers. Azure applies commitments in the order of these variants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Size(Text),
    Series(Text),
    AnySize { term: Term, discount: Percent },
}

impl Scope {
    /// How much of a commitment's amount covers the whole VM. This is `None` if none does.
    pub fn draw(&self, vm: &Vm) -> Option<i64> {
        let draw = match self {
            Self::Size(size) => (*size == vm.size).then_some(WHOLE)?,
            Self::Series(series) => {
                let (own, ratio) = Size::named(&vm.size)?.flexibility()?;
                (own == series).then_some(ratio * WHOLE)?
            }
            Self::AnySize { term, discount } => {
                let rate = match term {
                    Term::P1Y => vm.plan_rates.one_year,
                    Term::P3Y => vm.plan_rates.three_years,
                };
                rate.map_or(vm.compute.0 - discount.of(vm.compute.0), |it| it.0.min(vm.compute.0))
            }
        };
        (draw > 0).then_some(draw)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Commitment {
    pub name: Text,
    pub scope: Scope,
    /// This cluster's share. For a savings plan it is a [`Price`].
    pub amount: i64,
    pub starts: Option<Timestamp>,
    pub expires: Option<Timestamp>,
}

fn moment(text: Option<&str>, field: &str) -> Result<Option<Timestamp>, FieldError> {
    let Some(text) = text.map(str::trim) else { return Ok(None) };
    let start_of_day = || Ok(text.parse::<Date>()?.to_zoned(TimeZone::UTC)?.timestamp());
    text.parse().or_else(|_: jiff::Error| start_of_day()).map(Some).map_err(|_: jiff::Error| {
        FieldError::new(field, format!("{text:?} is not a date; write one such as 2027-06-01"))
    })
}

fn percent(text: Option<&str>, field: &str) -> Result<Option<Percent>, FieldError> {
    text.map(str::parse).transpose().map_err(|problem| FieldError::new(field, problem))
}

impl Commitment {
    fn new(held: &Holding, title: String, scope: Scope, amount: i64) -> Result<Self, FieldError> {
        Ok(Self {
            name: held.name.clone().unwrap_or(title.into()),
            scope,
            amount: percent(held.share.as_deref(), "share")?.map_or(amount, |it| it.of(amount)),
            starts: moment(held.starts.as_deref(), "starts")?,
            expires: moment(held.expires.as_deref(), "expires")?,
        })
    }

    fn of_reservation(spec: &CatalogSpec, entry: &ReservedInstances) -> Result<Self, FieldError> {
        let ReservedInstances { instance_type, quantity, flexible, holding } = entry;
        let size = Size::named(instance_type);
        if size.is_none() && !spec.lists(instance_type) {
            let problem = format!(
                "{instance_type} is no size of Azure's or of this catalog; spell it as `catalog \
                 list` does"
            );
            return Err(FieldError::new("instanceType", problem));
        }
        let (scope, ratio) = match size.and_then(Size::flexibility) {
            Some((series, ratio)) if *flexible != Some(false) => {
                (Scope::Series(series.clone()), ratio)
            }
            _ => (Scope::Size(instance_type.clone()), 1),
        };
        let title = format!("{quantity} of {instance_type}");
        Self::new(holding, title, scope, i64::from(*quantity) * ratio * WHOLE)
    }

    fn of_plan(plan: &SavingsPlan) -> Result<Self, FieldError> {
        let discount = percent(plan.discount.as_deref(), "discount")?.unwrap_or_default();
        let scope = Scope::AnySize { term: plan.term, discount };
        let title = format!("savings plan of {} per hour", plan.per_hour);
        Self::new(&plan.holding, title, scope, plan.per_hour.0)
    }

    /// Each entry stands by itself, so a mistake in one costs only that one's cover.
    pub fn each_of(spec: &CatalogSpec) -> impl Iterator<Item = Result<Self, FieldError>> {
        let within = |list: &str, at: usize, FieldError { field, problem }| {
            FieldError::new(format!("spec.{list}[{at}].{field}"), problem)
        };
        let reservations = spec.reservations.iter().enumerate().map(move |(at, entry)| {
            Self::of_reservation(spec, entry).map_err(|it| within("reservations", at, it))
        });
        let plans = spec.savings_plans.iter().enumerate().map(move |(at, plan)| {
            Self::of_plan(plan).map_err(|it| within("savingsPlans", at, it))
        });
        reservations.chain(plans)
    }

    pub fn is_in_force(&self, now: Timestamp) -> bool {
        self.starts.is_none_or(|start| start <= now) && self.expires.is_none_or(|end| now < end)
    }
}

/// Some commitments, and the on-demand VMs that draw on them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cover {
    /// The amounts, in Azure's order.
    pub amounts: Vec<(Scope, i64)>,
    /// How many VMs there are of each size.
    vms: BTreeMap<Text, (Vm, u32)>,
}

/// How the VMs of one hour use the commitments.
pub struct Coverage {
    /// What is left of each of the amounts.
    pub left: Vec<i64>,
    /// The part of the list prices that is covered, for all VMs of each size together.
    pub by_size: BTreeMap<Text, Price>,
}

impl Coverage {
    pub fn covered(&self) -> Price {
        self.by_size.values().copied().sum()
    }
}

impl Cover {
    /// Commitments of the same scope add up.
    pub fn of<'c>(commitments: impl IntoIterator<Item = &'c Commitment>) -> Self {
        let mut amounts = BTreeMap::<_, i64>::new();
        for Commitment { scope, amount, .. } in commitments {
            let sum = amounts.entry(scope.clone()).or_default();
            *sum = sum.saturating_add(*amount);
        }
        Self { amounts: amounts.into_iter().collect(), vms: BTreeMap::new() }
    }

    pub fn add(&mut self, vm: &Vm) {
        self.vms.entry(vm.size.clone()).or_insert_with(|| (vm.clone(), 0)).1 += 1;
    }

    pub fn remove(&mut self, size: &str) {
        if let Some((_, count)) = self.vms.get_mut(size) {
            *count = count.saturating_sub(1);
        }
    }

    pub fn apply(&self) -> Coverage {
        // For each size, how many VMs are not covered yet. Cover may be partial.
        let mut open: Vec<_> =
            self.vms.values().map(|(vm, count)| (vm, f64::from(*count), *count)).collect();
        let mut left = Vec::new();
        for (scope, amount) in &self.amounts {
            let mut takers: Vec<_> = open
                .iter_mut()
                .filter_map(|(vm, uncovered, _)| Some((scope.draw(vm)? as f64, &**vm, uncovered)))
                .collect();
            // The usage with the largest discount goes first.
            let worth = |draw: f64, vm: &Vm| vm.compute.0 as f64 / draw;
            takers.sort_by(|a, b| worth(b.0, b.1).total_cmp(&worth(a.0, a.1)));
            let mut amount = *amount as f64;
            for (draw, _, uncovered) in takers {
                let taken = uncovered.min(amount / draw);
                *uncovered -= taken;
                amount = (amount - taken * draw).max(0.0);
            }
            left.push(amount.round() as i64);
        }
        let covered = |(vm, uncovered, count): (&Vm, f64, u32)| {
            let price = vm.compute.0 as f64 * (f64::from(count) - uncovered);
            (vm.size.clone(), Price(price.round() as i64))
        };
        Coverage { left, by_size: open.into_iter().map(covered).collect() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A vCPU costs 0.05, and in a three-year plan half of that for D sizes and 0.04 for others.
    fn vm(name: &str) -> Vm {
        let size = format!("Standard_{name}");
        let cpus = Size::named(&size).unwrap().quota().cpus;
        let rate = if name.starts_with('D') { 25_000_000 } else { 40_000_000 };
        let plan_rates = PlanRates { one_year: None, three_years: Some(Price(cpus * rate)) };
        Vm { size: size.into(), compute: Price(cpus * 50_000_000), plan_rates }
    }

    fn commitments(spec: Value) -> Result<Vec<Commitment>, FieldError> {
        Commitment::each_of(&serde_json::from_value(spec).unwrap()).collect()
    }

    #[test]
    fn commitments_cover_what_azure_would() {
        let d8 = |more: Value| {
            let mut entry = json!({"instanceType": "Standard_D8s_v5", "quantity": 2});
            entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            json!({"reservations": [entry]})
        };
        let plan = |entry: Value| json!({"savingsPlans": [entry]});
        let mut both = d8(json!({}));
        both["savingsPlans"] = json!([{"perHour": "0.2", "term": "P3Y"}]);
        let cases: [(Value, &[&str], &str); 11] = [
            (d8(json!({})), &["D8s_v5"], "0.4"),
            (d8(json!({})), &["D2s_v5", "D4s_v5", "D32s_v5"], "0.8"),
            (d8(json!({})), &["D8_v5", "D8ds_v5", "D8s_v4", "E8s_v5"], "0"),
            (d8(json!({"flexible": false})), &["D16s_v5", "D8s_v5"], "0.4"),
            (d8(json!({"share": "25%"})), &["D8s_v5"], "0.2"),
            // A constrained size counts as its parent.
            (d8(json!({"instanceType": "Standard_E8s_v5"})), &["E16-4s_v5", "E8s_v5"], "0.8"),
            (plan(json!({"perHour": "0.2"})), &["D8s_v5"], "0.2"),
            (plan(json!({"perHour": "0.3", "discount": "25%"})), &["D16s_v5"], "0.4"),
            (plan(json!({"perHour": "0.36", "term": "P3Y"})), &["E8s_v5", "D8s_v5"], "0.6"),
            (plan(json!({"perHour": "9"})), &["D8s_v5"], "0.4"),
            (both, &["D16s_v5", "E8s_v5"], "1.05"),
        ];
        for (spec, sizes, expected) in cases {
            let mut cover = Cover::of(&commitments(spec.clone()).unwrap());
            for size in sizes {
                cover.add(&vm(size));
            }
            assert_eq!(cover.apply().covered().to_string(), expected, "{spec} {sizes:?}");
        }
    }

    #[test]
    fn a_bad_entry_is_named_with_its_field() {
        let cases = [
            (json!({"instanceType": "D8s_v5", "quantity": 1}), "[0].instanceType: D8s_v5 is no"),
            (json!({"expires": "June"}), "[0].expires: \"June\" is not a date"),
            (json!({"share": "150%"}), "[0].share: \"150%\" is not a percentage"),
        ];
        for (more, expected) in cases {
            let mut entry = json!({"instanceType": "Standard_D8s_v5", "quantity": 1});
            entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            let error = commitments(json!({"reservations": [entry]})).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
