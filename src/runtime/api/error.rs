//! Turning every way in which a request can fail into an `ApiError`.

use std::error::Error;

use karpenter_capi_engine::protocol::ApiError;
use kube::{client::AuthError, core::Status};

/// An `ApiError`, with the one case set apart that a smaller page size can cure.
pub enum RequestError {
    ResponseTooLarge,
    Other(ApiError),
}

impl From<ApiError> for RequestError {
    fn from(error: ApiError) -> Self {
        Self::Other(error)
    }
}

impl From<RequestError> for ApiError {
    fn from(error: RequestError) -> Self {
        match error {
            RequestError::ResponseTooLarge => local_error("an answer is longer than 32 MiB"),
            RequestError::Other(error) => error,
        }
    }
}

/// An error that has no status code, because no usable response arrived.
pub fn local_error(message: impl ToString) -> ApiError {
    ApiError { code: None, message: message.to_string(), fields: Vec::new(), retry_after: None }
}

pub fn status_error(status: Status) -> ApiError {
    let causes = status.details.into_iter().flat_map(|details| details.causes);
    ApiError {
        code: Some(status.code),
        message: status.message,
        // A cause's reason is one of a few fixed words, such as FieldValueTooLong.
        fields: causes
            .filter(|it| !it.field.is_empty())
            .map(|it| format!("{} ({})", it.field, it.reason))
            .collect(),
        retry_after: None,
    }
}

pub fn kube_error(error: kube::Error) -> ApiError {
    if let kube::Error::Api(status) = error {
        return status_error(*status);
    }
    let causes = || std::iter::successors(Some(&error as &dyn Error), |error| (*error).source());
    // What a credential plugin prints may be a token, so its output is left out.
    match causes().find_map(|cause| cause.downcast_ref()) {
        Some(AuthError::AuthExecRun { cmd, out }) => local_error(format!(
            "the credential plugin {cmd} failed ({}); run it by hand to see why",
            out.status
        )),
        Some(AuthError::AuthExecParse(_)) => {
            local_error("the credential plugin printed no ExecCredential")
        }
        Some(cause @ AuthError::AuthExecStart(_)) => local_error(cause),
        _ => local_error(causes().last().unwrap_or(&error)),
    }
}
