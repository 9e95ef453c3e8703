//! Answers to "why?", and a cluster's status. Each reason comes from the code that decides; this only asks and words it.
//!
//! The JSON forms are released formats: fields may be added, never changed.

mod claim;
mod drifted;
mod pod;
mod pool;
pub mod status;
mod stay;

pub use claim::{Launch, Size};
use jiff::Timestamp;
use karpenter_capi_core::{
    model::{brief_list, names::NamespacedName},
    state::{index::Index, snapshot::Policy},
};
use karpenter_capi_planner::plan::Funnel;
use serde::Serialize;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub kind: &'static str,
    pub name: String,
    pub summary: String,
    pub currency: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<Launch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<Size>,
    /// Why a node still exists.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stays: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub node_pools: Vec<Funnel>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("there is no {kind} {name}{hint}")]
pub struct NotFound {
    kind: &'static str,
    name: String,
    hint: String,
}

impl NotFound {
    fn among(
        kind: &'static str,
        name: impl ToString,
        all: impl Iterator<Item = impl ToString>,
    ) -> Self {
        let name = name.to_string();
        let is_close = |other: &String| {
            other.contains(&name) || strsim::normalized_levenshtein(other, &name) > 0.6
        };
        let close = brief_list(all.map(|other| other.to_string()).filter(is_close));
        Self {
            kind,
            name,
            hint: if close.is_empty() { close } else { format!("; did you mean {close}?") },
        }
    }
}

pub enum Question<'a> {
    Pod(&'a NamespacedName),
    Node(&'a str),
    Claim(&'a str),
    Pool(&'a str),
}

#[derive(Clone, Copy)]
pub struct Asking<'a> {
    pub index: &'a Index,
    pub policy: &'a Policy,
    pub now: Timestamp,
}

impl Asking<'_> {
    pub fn explain(self, question: Question) -> Result<Explanation, NotFound> {
        let answer = match question {
            Question::Pod(key) => self.pod(key),
            Question::Node(name) => self.node(name),
            Question::Claim(name) => self.claim(name),
            Question::Pool(name) => self.pool(name),
        };
        Ok(Explanation { currency: self.index.currency().into(), ..answer? })
    }

    fn seconds_since(self, moment: Timestamp) -> u64 {
        self.now.duration_since(moment).as_secs().max(0).unsigned_abs()
    }
}

/// As kubectl shows an age.
pub fn age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
