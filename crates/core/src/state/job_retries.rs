//! What an eviction costs a Job, by its back-off limits and its pod failure policy.

use crate::api::controller::{ExitCodeOperator, ExitCodes, FailureAction, FailureRule, Job};

const DEFAULT_BACKOFF_LIMIT: u32 = 6;
/// How a container exits on SIGKILL and on SIGTERM.
const EVICTION_EXIT_CODES: [i32; 2] = [137, 143];

/// How many more of a Job's pods can be evicted before the Job fails.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Retries {
    /// `None` means that there is no limit.
    pub left: Option<u32>,
    /// How often each index of an indexed Job may fail.
    pub per_index: Option<u32>,
}

fn may_match_eviction(codes: &ExitCodes) -> bool {
    let is_listed = codes.operator == ExitCodeOperator::In;
    EVICTION_EXIT_CODES.iter().any(|code| codes.values.contains(code) == is_listed)
}

/// The first rule that matches decides. Which exit code an evicted pod will have is not known, so
/// the worst counts.
fn action_on_eviction(rules: &[FailureRule]) -> FailureAction {
    let mut worst = FailureAction::Ignore;
    for rule in rules {
        let matches_eviction = rule
            .on_pod_conditions
            .iter()
            .any(|pattern| pattern.type_ == "DisruptionTarget" && pattern.status != "False");
        if matches_eviction {
            return worst.max(rule.action);
        }
        if rule.on_exit_codes.as_ref().is_some_and(may_match_eviction) {
            worst = worst.max(rule.action);
        }
    }
    worst.max(FailureAction::Count)
}

pub(super) fn retries(Job { spec, status, .. }: &Job) -> Retries {
    let default =
        if spec.backoff_limit_per_index.is_some() { u32::MAX } else { DEFAULT_BACKOFF_LIMIT };
    let failed = status.failed.saturating_add(status.uncounted_terminated_pods.failed.len() as u32);
    match action_on_eviction(&spec.pod_failure_policy.rules) {
        FailureAction::Ignore => Retries::default(),
        FailureAction::Count => Retries {
            left: Some(spec.backoff_limit.unwrap_or(default).saturating_sub(failed)),
            per_index: spec.backoff_limit_per_index,
        },
        // A Job with a failed index ends as Failed too.
        FailureAction::FailIndex | FailureAction::FailJob => {
            Retries { left: Some(0), per_index: None }
        }
    }
}
