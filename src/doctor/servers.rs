//! Whether each API server answers, and accepts the credentials.

use karpenter_capi_engine::protocol::ApiError;

use super::{Side, finding::Finding};

pub struct ServerInfo {
    pub version: String,
    /// `None` from a server that is too old to say.
    pub user: Option<String>,
}

pub enum Contact {
    /// No client could be made from the kubeconfig or flags.
    Unconfigured(String),
    Tried {
        address: String,
        answer: Result<ServerInfo, ApiError>,
    },
}

pub struct Contacts {
    pub workload: Contact,
    /// `None` if the workload cluster manages itself.
    pub management: Option<Contact>,
}

impl Contact {
    pub fn greeting(&self) -> Option<&ServerInfo> {
        match self {
            Self::Tried { answer, .. } => answer.as_ref().ok(),
            Self::Unconfigured(_) => None,
        }
    }

    fn diagnose(&self, side: Side) -> Finding {
        let flag = if side == Side::Workload { "--kubeconfig" } else { "--cluster-api-kubeconfig" };
        let (address, answer) = match self {
            Self::Unconfigured(why) => {
                return Finding::failed(why, format!("give {flag} a file that works with kubectl"));
            }
            Self::Tried { address, answer } => (address, answer),
        };
        let server = format!("the {side} API server {address}");
        match answer {
            Ok(ServerInfo { version, user }) => Finding::passed(format!(
                "{server} is {version}, and accepts {}",
                user.as_deref().unwrap_or("us")
            )),
            Err(ApiError { code: Some(401), .. }) => Finding::failed(
                format!("{server} refuses our credentials"),
                format!("renew those in {flag}"),
            ),
            Err(ApiError { code: Some(403), message, .. }) => Finding::failed(
                format!("{server} does not know who we are: {message}"),
                format!("give the current context of {flag} a user with credentials"),
            ),
            Err(ApiError { message, .. }) if message.contains("certificate") => Finding::failed(
                format!("{server} is not trusted: {message}"),
                format!("correct certificate-authority-data or tls-server-name in {flag}"),
            ),
            Err(ApiError { message, .. }) => Finding::failed(
                format!("{server} is unreachable: {message}"),
                format!(
                    "check the address in {flag}; a private cluster needs a route or a proxy-url \
                     from here"
                ),
            ),
        }
    }
}

pub fn check(Contacts { workload, management }: &Contacts) -> Vec<Finding> {
    let mut findings = vec![workload.diagnose(Side::Workload)];
    if let Some(management) = management {
        findings.push(management.diagnose(Side::Management));
    }
    findings
}
