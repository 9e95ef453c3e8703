//! What goes wrong between an engine and its servers. Each seed has its own mix, so that one fault
//! hides no other.

use std::{collections::BTreeMap, time::Duration};

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use super::scripted::DelayedRequest;

const WATCH_LAG: Duration = Duration::from_millis(30);
/// The longest single delay of a request, a watch or a restart.
pub const MAX_DELAY: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug)]
pub enum RequestFault {
    LostRequest,
    LostReply,
    /// The request takes effect after its sender has given up on it.
    LateLanding,
    /// Someone else writes the object first.
    Conflict,
    Throttled,
    /// The request may or may not have taken effect.
    ServerError,
}

pub struct Faults {
    pub random: ChaCha8Rng,
    request_faults: Vec<RequestFault>,
    /// Each rate is a probability, per request or per watch event.
    request_fault_rate: f64,
    lag_rate: f64,
    expiry_rate: f64,
    crash_rate: f64,
    pub crash_at_write: Option<u64>,
    /// The delays that a scripted test has asked for, by kind.
    pub watch_lags: BTreeMap<String, Duration>,
    pub delayed_request: Option<DelayedRequest>,
}

impl Faults {
    pub fn none(seed: u64) -> Self {
        let random = ChaCha8Rng::seed_from_u64(!seed);
        Self {
            random,
            request_faults: Vec::new(),
            request_fault_rate: 0.0,
            lag_rate: 0.0,
            expiry_rate: 0.0,
            crash_rate: 0.0,
            crash_at_write: None,
            watch_lags: BTreeMap::new(),
            delayed_request: None,
        }
    }

    /// A random mix of faults at random rates.
    pub fn mixed(seed: u64) -> Self {
        use RequestFault::*;
        let mut random = Self::none(seed).random;
        let mut request_faults =
            vec![LostRequest, LostReply, LateLanding, Conflict, Throttled, ServerError];
        request_faults.retain(|_| random.random_bool(0.6));
        let mut rate_below =
            |max: f64| if random.random_bool(0.7) { random.random_range(0.0..max) } else { 0.0 };
        let request_fault_rate = rate_below(0.3);
        let lag_rate = rate_below(0.3);
        let expiry_rate = rate_below(0.05);
        let crash_rate = rate_below(0.05);
        Self {
            random,
            request_faults,
            request_fault_rate,
            lag_rate,
            expiry_rate,
            crash_rate,
            ..Self::none(seed)
        }
    }

    pub fn stop(&mut self) {
        *self = Self { crash_at_write: self.crash_at_write, ..Self::none(self.random.random()) };
    }

    /// A random delay of up to [`MAX_DELAY`]. Most are short.
    pub fn delay(&mut self) -> Duration {
        MAX_DELAY.mul_f64(self.random.random::<f64>().powi(3))
    }

    /// Whether a watch or a request can be late at all.
    pub fn has_delays(&self) -> bool {
        self.request_fault_rate + self.lag_rate + self.expiry_rate + self.crash_rate > 0.0
    }

    pub fn lag(&mut self, kind: &str) -> Duration {
        let usual = self.watch_lags.get(kind).copied().unwrap_or(WATCH_LAG);
        if self.random.random_bool(self.lag_rate) { usual + self.delay() } else { usual }
    }

    /// Decides whether a watch expires now. If so, returns how long it takes to list again.
    pub fn expiry(&mut self) -> Option<Duration> {
        if self.random.random_bool(self.expiry_rate) { Some(self.delay()) } else { None }
    }

    pub fn request_fault(&mut self) -> Option<RequestFault> {
        if !self.random.random_bool(self.request_fault_rate) {
            return None;
        }
        self.request_faults.choose(&mut self.random).copied()
    }

    pub fn crashes_after(&mut self, write: u64) -> bool {
        self.crash_at_write == Some(write) || self.random.random_bool(self.crash_rate)
    }
}
