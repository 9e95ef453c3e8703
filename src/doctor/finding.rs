//! One thing that a check has to say.

use karpenter_capi_core::capi::NotReady;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "status", rename_all = "camelCase")]
pub enum Verdict {
    Passed,
    NotChecked,
    Warning { fix: String },
    Failed { fix: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub message: String,
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl Finding {
    pub fn passed(message: impl ToString) -> Self {
        Self { message: message.to_string(), verdict: Verdict::Passed }
    }

    pub fn not_checked(why: impl ToString) -> Self {
        Self { message: why.to_string(), verdict: Verdict::NotChecked }
    }

    pub fn warning(message: impl ToString, fix: impl ToString) -> Self {
        Self { message: message.to_string(), verdict: Verdict::Warning { fix: fix.to_string() } }
    }

    pub fn failed(message: impl ToString, fix: impl ToString) -> Self {
        Self { message: message.to_string(), verdict: Verdict::Failed { fix: fix.to_string() } }
    }

    /// A failure from one of the controller's messages, which end in their fix after a semicolon.
    pub fn from_message(message: impl ToString) -> Self {
        let message = message.to_string();
        let (problem, fix) =
            message.rsplit_once("; ").unwrap_or((&message, "correct the object that it names"));
        Self::failed(problem, fix)
    }

    /// Prefixes the message with the object that it is about.
    pub fn about(self, subject: &str) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// Turns a failure into a warning if it is harmless.
    pub fn warning_if(self, is_harmless: bool) -> Self {
        match self.verdict {
            Verdict::Failed { fix } if is_harmless => Self::warning(self.message, fix),
            _ => self,
        }
    }

    pub fn is_failure(&self) -> bool {
        matches!(self.verdict, Verdict::Failed { .. })
    }

    pub fn fix(&self) -> Option<&str> {
        match &self.verdict {
            Verdict::Warning { fix } | Verdict::Failed { fix } => Some(fix),
            Verdict::Passed | Verdict::NotChecked => None,
        }
    }
}

impl From<&NotReady> for Finding {
    fn from(not_ready: &NotReady) -> Self {
        let fix = match not_ready.reason {
            "ControlPlaneUpgrading" => {
                return Self::warning(not_ready, "wait until the upgrade has finished");
            }
            "ControlPlaneNotInitialized" => {
                "wait for it; `clusterctl describe cluster` shows how far it is"
            }
            "ClusterPaused" => {
                let problem = Self::from_message(not_ready).message;
                return Self::failed(
                    format!("{problem}, so no node is launched or removed"),
                    "set its spec.paused to false, and remove any annotation \
                     cluster.x-k8s.io/paused",
                );
            }
            "ClusterDeleting" => {
                "name another Cluster with --cluster; this one takes no more Machines"
            }
            "CatalogNotFound" => {
                "apply it, or correct spec.catalogRef; `karpenter-capi catalog import` prints one"
            }
            "Unreachable" => "check the server's health and the network path to it",
            NotReady::SECRET_UNREADABLE => "grant get on that Secret, as config/rbac.yaml does",
            _ => return Self::from_message(not_ready),
        };
        Self::failed(not_ready, fix)
    }
}
