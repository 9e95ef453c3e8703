//! What goes wrong between an engine and its servers. Each seed has its own mix, so that one fault hides no other.

use std::{collections::BTreeMap, time::Duration};

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use super::scripted::Snag;

const WATCH_LAG: Duration = Duration::from_millis(30);
/// The most that a call, a watch or a restart is held up at once.
pub const MAX_DELAY: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    LostRequest,
    LostReply,
    /// It lands after its sender has given up on it.
    LateLanding,
    /// Someone else writes the object first.
    Conflict,
    Throttled,
    /// It may have landed or not.
    ServerError,
}

pub struct Faults {
    pub random: ChaCha8Rng,
    mishaps: Vec<Mishap>,
    /// How likely each is, per call or per change.
    mishap_rate: f64,
    lag_rate: f64,
    expiry_rate: f64,
    crash_rate: f64,
    pub crash_at_write: Option<u64>,
    /// Those that a script has asked for.
    pub watch_lags: BTreeMap<String, Duration>,
    pub snag: Option<Snag>,
}

impl Faults {
    pub fn none(seed: u64) -> Self {
        let random = ChaCha8Rng::seed_from_u64(!seed);
        Self {
            random,
            mishaps: Vec::new(),
            mishap_rate: 0.0,
            lag_rate: 0.0,
            expiry_rate: 0.0,
            crash_rate: 0.0,
            crash_at_write: None,
            watch_lags: BTreeMap::new(),
            snag: None,
        }
    }

    pub fn some(seed: u64) -> Self {
        use Mishap::*;
        let mut random = Self::none(seed).random;
        let mut mishaps =
            vec![LostRequest, LostReply, LateLanding, Conflict, Throttled, ServerError];
        mishaps.retain(|_| random.random_bool(0.6));
        let [mishap_rate, lag_rate, expiry_rate, crash_rate] = [0.3, 0.3, 0.05, 0.05]
            .map(|most| if random.random_bool(0.7) { random.random_range(0.0..most) } else { 0.0 });
        Self { random, mishaps, mishap_rate, lag_rate, expiry_rate, crash_rate, ..Self::none(seed) }
    }

    pub fn cease(&mut self) {
        *self = Self { crash_at_write: self.crash_at_write, ..Self::none(self.random.random()) };
    }

    /// Mostly short.
    pub fn delay(&mut self) -> Duration {
        MAX_DELAY.mul_f64(self.random.random::<f64>().powi(3))
    }

    /// Whether a watch can be late or a call can land late at all.
    pub fn has_delays(&self) -> bool {
        self.mishap_rate + self.lag_rate + self.expiry_rate + self.crash_rate > 0.0
    }

    pub fn lag(&mut self, kind: &str) -> Duration {
        self.watch_lags.get(kind).copied().unwrap_or(WATCH_LAG)
            + if self.random.random_bool(self.lag_rate) { self.delay() } else { Duration::ZERO }
    }

    /// How long a watch that ends here takes to list again.
    pub fn expiry(&mut self) -> Option<Duration> {
        self.random.random_bool(self.expiry_rate).then(|| self.delay())
    }

    pub fn mishap(&mut self) -> Option<Mishap> {
        self.random
            .random_bool(self.mishap_rate)
            .then(|| self.mishaps.choose(&mut self.random).copied())?
    }

    pub fn crashes_after(&mut self, write: u64) -> bool {
        self.crash_at_write == Some(write) || self.random.random_bool(self.crash_rate)
    }
}
