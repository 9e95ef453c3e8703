//! Finds one node's devices for a pod's claims. Like kube-scheduler, it tries requests,
//! alternatives and devices in order, and backs up when it is stuck.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{
    Alternative, ClaimUsage, DemandedClaim, Device, DeviceCount, DeviceModel, DeviceSelector,
    selector::Match,
};
use crate::api::devices::DeviceConstraint;

/// A search that takes longer counts as failed. kube-scheduler gives up too, after some seconds.
const MAX_STEPS: usize = 20_000;

/// What one request has got. The numbers are positions among the node's devices.
#[derive(Clone)]
pub struct Pick<'a> {
    pub claim: &'a DemandedClaim,
    alternative: &'a Alternative,
    /// The free devices that would have done.
    pub candidates: Vec<usize>,
    pub taken: Vec<usize>,
}

impl Pick<'_> {
    /// Whether other pods have to do without the taken devices.
    pub fn is_exclusive(&self) -> bool {
        !self.alternative.has_admin_access && self.claim.usage != ClaimUsage::Follows
    }

    fn is_under(&self, claim: &DemandedClaim, constraint: &DeviceConstraint) -> bool {
        let name = self.alternative.name.as_str();
        let request = name.split_once('/').map_or(name, |(request, _)| request);
        let named = &constraint.requests;
        std::ptr::eq(self.claim, claim)
            && (named.is_empty() || named.iter().any(|it| it == name || it == request))
    }
}

#[derive(Clone)]
pub struct Allocation<'a> {
    pub picks: Vec<Pick<'a>>,
    /// Whether it holds only if the devices turn out to have attributes that were not seen yet.
    pub is_guess: bool,
}

impl Allocation<'_> {
    pub fn apply_to(&self, devices: &mut [Device]) {
        for pick in self.picks.iter().filter(|pick| pick.is_exclusive()) {
            for at in &pick.taken {
                devices[*at].is_allocated = true;
            }
        }
    }
}

/// It remembers each selector's answer for each model, so a thousand nodes cost as much as one.
#[derive(Default)]
pub struct Allocator {
    /// The values keep the keys' addresses in use.
    answers: FxHashMap<(*const DeviceSelector, *const DeviceModel), Answer>,
}

struct Answer {
    outcome: Result<Match, String>,
    _held: (Arc<DeviceSelector>, Arc<DeviceModel>),
}

impl Allocator {
    fn test(&mut self, selector: &Arc<DeviceSelector>, device: &Device) -> Result<Match, String> {
        let model = &device.model;
        let key = (Arc::as_ptr(selector), Arc::as_ptr(model));
        let answer = self.answers.entry(key).or_insert_with(|| Answer {
            outcome: selector.test(model, None),
            _held: (selector.clone(), model.clone()),
        });
        match answer.outcome.clone()? {
            Match::Unseen if !model.is_partly_known => selector.test(model, Some(&device.own)),
            answer => Ok(answer),
        }
    }

    fn test_all(&mut self, alternative: &Alternative, device: &Device) -> Result<Match, String> {
        let mut all = Match::Yes;
        for selector in &alternative.selectors {
            match self.test(selector, device)? {
                Match::No => return Ok(Match::No),
                Match::Unseen => all = Match::Unseen,
                Match::Yes => {}
            }
        }
        if device.model.is_partition {
            return Err(format!(
                "the devices of {} are partitionable (consumesCounters), which is not supported",
                device.model.driver
            ));
        }
        Ok(all)
    }

    /// Fails if a selector fails on one of the devices, as kube-scheduler then places the pod nowhere.
    pub fn allocate<'a>(
        &mut self,
        claims: impl Iterator<Item = &'a DemandedClaim>,
        devices: &[Device],
    ) -> Result<Option<Allocation<'a>>, String> {
        let mut requests = Vec::new();
        for claim in claims {
            for request in &claim.requests {
                let mut options = Vec::new();
                for alternative in request {
                    let answers = devices.iter().map(|device| self.test_all(alternative, device));
                    options.push((alternative, answers.collect::<Result<_, _>>()?));
                }
                requests.push((claim, options));
            }
        }
        let mut search = Search { devices, requests: &requests, picks: Vec::new(), steps: 0 };
        if !search.next_request() {
            return Ok(None);
        }
        let is_guess = search.is_guess();
        Ok(Some(Allocation { picks: search.picks, is_guess }))
    }
}

/// A request's claim, and each of its alternatives with the answer for each device.
type TestedRequest<'a> = (&'a DemandedClaim, Vec<(&'a Alternative, Vec<Match>)>);

struct Search<'a, 's> {
    devices: &'s [Device],
    requests: &'s [TestedRequest<'a>],
    picks: Vec<Pick<'a>>,
    steps: usize,
}

fn attribute_of(constraint: &DeviceConstraint) -> &str {
    let name = constraint.match_attribute.as_ref().or(constraint.distinct_attribute.as_ref());
    name.map_or("", |name| name)
}

impl Search<'_, '_> {
    fn next_request(&mut self) -> bool {
        let Some((claim, options)) = self.requests.get(self.picks.len()) else { return true };
        for (alternative, answers) in options {
            let mut candidates: Vec<_> =
                (0..self.devices.len()).filter(|at| answers[*at] != Match::No).collect();
            let count = match alternative.count {
                DeviceCount::Exactly(count) => count,
                DeviceCount::All => candidates.len().max(1),
            };
            candidates.retain(|at| alternative.has_admin_access || !self.devices[*at].is_allocated);
            self.picks.push(Pick { claim, alternative, candidates, taken: Vec::new() });
            if self.next_device(count, 0) {
                return true;
            }
            self.picks.pop();
        }
        false
    }

    /// Takes `missing` more devices for the last request, from its candidate `first` on.
    fn next_device(&mut self, missing: usize, first: usize) -> bool {
        if missing == 0 {
            return self.next_request();
        }
        let last = self.picks.len() - 1;
        for position in first..(self.picks[last].candidates.len() + 1).saturating_sub(missing) {
            self.steps += 1;
            if self.steps > MAX_STEPS {
                return false;
            }
            let at = self.picks[last].candidates[position];
            if !self.may_take(&self.picks[last], at) {
                continue;
            }
            self.picks[last].taken.push(at);
            if self.next_device(missing - 1, position + 1) {
                return true;
            }
            self.picks[last].taken.pop();
        }
        false
    }

    fn may_take(&self, pick: &Pick, at: usize) -> bool {
        let has_it =
            |other: &Pick| !other.alternative.has_admin_access && other.taken.contains(&at);
        if !pick.alternative.has_admin_access && self.picks.iter().any(has_it) {
            return false;
        }
        let device = &self.devices[at];
        let mut constraints =
            pick.claim.constraints.iter().filter(|it| pick.is_under(pick.claim, it));
        constraints.all(|constraint| {
            let name = attribute_of(constraint);
            let Some(value) = device.attribute(name) else { return device.model.is_partly_known };
            let picks = self.picks.iter().filter(|other| other.is_under(pick.claim, constraint));
            let taken = picks.flat_map(|other| &other.taken);
            let mut others = taken.filter_map(|other| self.devices[*other].attribute(name));
            others.all(|other| (other == value) == constraint.match_attribute.is_some())
        })
    }

    fn is_guess(&self) -> bool {
        self.picks.iter().zip(self.requests).any(|(pick, (claim, options))| {
            let chosen = options.iter().find(|(it, _)| std::ptr::eq(*it, pick.alternative));
            let is_unseen = |at: usize| {
                let mut constraints =
                    claim.constraints.iter().filter(|it| pick.is_under(claim, it));
                chosen.is_some_and(|(_, answers)| answers[at] == Match::Unseen)
                    || constraints.any(|it| self.devices[at].attribute(attribute_of(it)).is_none())
            };
            pick.taken.iter().any(|at| is_unseen(*at))
        })
    }
}
