//! What an infrastructure machine's status says has gone wrong, and what that rules out.

use serde_json::Value;

use super::inventory::{items, text};
use crate::{
    api::profile::{FailureRule, InfrastructureProfile},
    model::Text,
};

const MAX_KEPT_BYTES: usize = 4096;
const MAX_SHOWN_BYTES: usize = 700;

/// The parts of an infrastructure machine's status that read alike for every provider.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InfrastructureStatus {
    /// The most specific error comes first.
    errors: Vec<String>,
    /// The provider has given up.
    is_terminal: bool,
    state: Option<Text>,
    /// The cloud has taken the request, and so has granted its quota.
    pub is_accepted_by_cloud: bool,
    /// The VM is gone, or never was. The provider may still be deleting its disks and interfaces.
    pub is_vm_deleted: bool,
    /// After one failed poll CAPZ calls a VM ready that is still being created, and looks no more.
    pub is_forgotten: bool,
}

/// The limit and the usage that one of Azure's quota errors states.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuotaFigures {
    pub limit: i64,
    pub used: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LaunchError {
    pub message: String,
    /// The rule is `None` for a cause that the profile does not know.
    pub rule: Option<FailureRule>,
    pub figures: Option<QuotaFigures>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProviderError {
    /// Waiting will not produce a working machine.
    Refused(LaunchError),
    /// The VM runs, and reports that it could not join the cluster.
    BootstrapFailed(String),
    /// The provider is retrying, or what has failed is not vital. A Node may yet come.
    Retrying(String),
}

fn on_one_line(message: &str) -> String {
    let words = message.split_whitespace().filter(|word| !word.starts_with("-----"));
    let mut line = words.collect::<Vec<_>>().join(" ");
    line.truncate(line.floor_char_boundary(MAX_KEPT_BYTES));
    line
}

/// The Azure SDK's errors quote the request and the whole response. Only the code and the message
/// matter.
fn summarize(error: &str) -> String {
    let mut summary = azure_code_and_message(error).unwrap_or_else(|| error.into());
    summary.truncate(summary.floor_char_boundary(MAX_SHOWN_BYTES));
    summary
}

fn azure_code_and_message(error: &str) -> Option<String> {
    let (_, from_code) = error.split_once("ERROR CODE: ")?;
    let code = from_code.split(' ').next()?;
    let (_, from_message) = error.split_once("\"message\":")?;
    let mut strings = serde_json::Deserializer::from_str(from_message).into_iter::<String>();
    let message = strings.next()?.ok()?;
    Some(on_one_line(&format!("{code}: {message}")))
}

fn number_after(error: &str, label: &str) -> Option<i64> {
    let (_, rest) = error.split_once(label)?;
    let digits = rest.trim_start().split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok()
}

fn quota_figures(error: &str) -> Option<QuotaFigures> {
    Some(QuotaFigures {
        limit: number_after(error, "Current Limit:")?,
        used: number_after(error, "Current Usage:")?,
    })
}

/// An extension runs only on a VM that was allocated, so its failure says nothing about capacity.
fn extension_error(error: &str) -> Option<ProviderError> {
    if !error.contains("ERROR CODE: VMExtension") && !error.contains("Code=\"VMExtension") {
        return None;
    }
    // CAPZ's own extension waits for the bootstrap to succeed. Any other is the user's.
    let is_bootstrap = ["CAPZ.Linux.Bootstrapping", "CAPZ.Windows.Bootstrapping"]
        .iter()
        .any(|name| error.contains(name));
    Some(if is_bootstrap {
        ProviderError::BootstrapFailed(summarize(error))
    } else {
        ProviderError::Retrying(summarize(error))
    })
}

fn matches(rule: &FailureRule, error: &str) -> bool {
    let has_word = |code: &String| {
        error.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == code)
    };
    let lower = error.to_lowercase();
    rule.code.as_ref().is_none_or(has_word)
        && rule.says.iter().all(|part| lower.contains(&part.to_lowercase()))
}

impl InfrastructureStatus {
    pub fn read(status: &Value) -> Self {
        // Each API version reports the other version's fields in a part of its own.
        let v1beta2 = &status["v1beta2"];
        let v1beta1 = &status["deprecated"]["v1beta1"];
        let conditions =
            || [status, v1beta2, v1beta1].into_iter().flat_map(|part| items(&part["conditions"]));
        let is_error = |condition: &&Value| {
            let reason = text(&condition["reason"]).unwrap_or_default();
            condition["status"] == "False"
                && (condition["severity"] == "Error"
                    || reason.contains("Fail")
                    || reason.contains("Error"))
        };
        let mut failed: Vec<_> = conditions().filter(is_error).collect();
        failed.sort_by_key(|condition| condition["type"] == "Ready");
        let condition_messages = failed.into_iter().filter_map(|condition| {
            match (text(&condition["reason"]), text(&condition["message"])) {
                (None | Some("Failed"), message) => message.map(String::from),
                (Some(reason), Some(message)) => Some(format!("{reason}: {message}")),
                (Some(reason), None) => Some(reason.into()),
            }
        });
        let failure_messages = [status, v1beta1]
            .into_iter()
            .filter_map(|part| text(&part["failureMessage"]))
            .map(String::from);
        let state =
            text(&status["vmState"]).or_else(|| text(&status["instanceState"])).map(Text::from);
        let has_vm_reason =
            |reason| conditions().any(|it| it["type"] == "VMRunning" && it["reason"] == reason);
        Self {
            errors: condition_messages
                .chain(failure_messages)
                .map(|error| on_one_line(&error))
                .collect(),
            is_terminal: [status, v1beta1]
                .iter()
                .any(|part| text(&part["failureReason"]).is_some()),
            is_accepted_by_cloud: state.is_some() || has_vm_reason("Creating"),
            is_vm_deleted: has_vm_reason("Deleted"),
            is_forgotten: status["ready"] == true && state.as_deref() == Some("Creating"),
            state,
        }
    }

    fn is_in(&self, states: &[String]) -> bool {
        self.state.as_ref().is_some_and(|current| states.iter().any(|state| state == current))
    }

    pub fn is_lost(&self, profile: &InfrastructureProfile) -> bool {
        self.is_in(&profile.lost_states)
    }

    /// CAPZ clears its error when it finds the VM that failed, or replaces it with that of an
    /// extension which it cannot install there. Only an Event has the cause then.
    pub fn has_failed_silently(&self, profile: &InfrastructureProfile) -> bool {
        let error = self.provider_error(profile, &[]);
        self.is_in(&profile.failed_states)
            && matches!(error, Some(ProviderError::Refused(LaunchError { rule: None, .. })))
    }

    /// `warnings` are the machine's Events, newest first.
    pub fn provider_error(
        &self,
        profile: &InfrastructureProfile,
        warnings: &[String],
    ) -> Option<ProviderError> {
        let errors: Vec<_> =
            self.errors.iter().cloned().chain(warnings.iter().map(|it| on_one_line(it))).collect();
        if let Some(error) = errors.iter().find_map(|error| extension_error(error)) {
            return Some(error);
        }
        for error in &errors {
            if let Some(rule) = profile.failures.iter().find(|rule| matches(rule, error)) {
                return Some(ProviderError::Refused(LaunchError {
                    message: summarize(error),
                    rule: Some(rule.clone()),
                    figures: quota_figures(error),
                }));
            }
        }
        let message = errors.first().map(|error| summarize(error));
        if !self.is_terminal && !self.is_in(&profile.failed_states) && !self.is_lost(profile) {
            return message.map(ProviderError::Retrying);
        }
        let message = message.unwrap_or_else(|| {
            format!("the machine's state is {}", self.state.as_deref().unwrap_or("failed"))
        });
        Some(ProviderError::Refused(LaunchError { message, rule: None, figures: None }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{api::profile::FailureScope, capi::profile::tests::of_machine};

    fn error_of(kind: &str, status: Value) -> Option<ProviderError> {
        InfrastructureStatus::read(&status).provider_error(of_machine(kind), &[])
    }

    #[test]
    fn only_known_and_final_errors_are_refusals() {
        let failing = |reason, message| {
            json!({
                "conditions": [
                    {"type": "A", "status": "False", "reason": reason, "message": message},
                ],
            })
        };
        let cases = [
            (
                "AzureMachine",
                failing("Failed", "ERROR CODE: ZonalAllocationFailed"),
                Some(Some((FailureScope::Size, true))),
            ),
            (
                "AzureMachine",
                failing("Failed", "Code=\"AllocationFailed\""),
                Some(Some((FailureScope::Size, false))),
            ),
            (
                "AzureMachine",
                failing("Failed", "OperationNotAllowed: a disk is being updated"),
                None,
            ),
            ("AzureMachine", failing("Failed", "NotAnAllocationFailed"), None),
            ("AzureMachine", json!({"ready": true, "vmState": "Failed"}), Some(None)),
            (
                "AWSMachine",
                failing("InstanceProvisionFailed", "api error InsufficientInstanceCapacity: no"),
                Some(Some((FailureScope::Size, true))),
            ),
            (
                "HCloudMachine",
                failing("ServerCreateFailed", "limit reached (resource_limit_exceeded)"),
                Some(Some((FailureScope::TotalQuota, false))),
            ),
            (
                "OpenStackMachine",
                json!({"deprecated": {"v1beta1": {"failureReason": "CreateError"}}}),
                Some(None),
            ),
        ];
        let only_this_template = Some(Some((FailureScope::SizeFromTemplate, false)));
        let azure_texts = [
            "ERROR CODE: SpotPriceGreaterThanProvidedMaxPrice",
            "ERROR CODE: AzureSpotIsNotSupportedForThisVMSize",
            "The requested VM size Standard_X is not available in the current region.",
            "The VM size 'X' is not supported for creation of VMs with 'TrustedLaunch' security type",
            "resource sku with name 'X' and category 'virtualMachines' not found in location 'y'",
        ];
        let of_azure =
            azure_texts.map(|text| ("AzureMachine", failing("Failed", text), only_this_template));
        let of_others = [
            ("OpenStackMachine", "InstanceStateError", "in ERROR state", FailureScope::Size),
            ("VSphereMachine", "TaskFailure", "no room", FailureScope::SizeFromTemplate),
            ("VSphereMachine", "TaskFailed", "", FailureScope::SizeFromTemplate),
            ("HCloudMachine", "CreateFailed", "(invalid_input)", FailureScope::SizeFromTemplate),
        ];
        let of_others = of_others.map(|(kind, reason, text, scope)| {
            (kind, failing(reason, text), Some(Some((scope, true))))
        });
        for (kind, status, expected) in cases.into_iter().chain(of_azure).chain(of_others) {
            let outcome = match error_of(kind, status.clone()).unwrap() {
                ProviderError::Refused(error) => {
                    Some(error.rule.map(|rule| (rule.rules_out, rule.this_zone_only)))
                }
                ProviderError::Retrying(_) | ProviderError::BootstrapFailed(_) => None,
            };
            assert_eq!(outcome, expected, "{status}");
        }
        assert_eq!(
            error_of("AzureMachine", failing("Creating", "virtualmachine creating or updating")),
            None
        );
    }
}
