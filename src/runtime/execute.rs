//! Making the engine's calls. Apart from events, Leases and CRDs, nothing else writes.

use http::{HeaderValue, Method, header};
use karpenter_capi_core::{
    api::kind::{Kind, Source},
    model::brief_list,
    state::fact::Fact,
};
use karpenter_capi_engine::protocol::{Action, ApiError, Call, Reply};
use serde_json::{Value, json, value::RawValue};

use super::{
    api::{METADATA_ONLY, Servers, escaped, request, unanswered},
    tenure::{Right, Tenure},
    watch::Page,
};

pub const MANAGER: &str = "karpenter-capi";

pub async fn execute(servers: &Servers, tenure: &Tenure, call: &Call) -> Result<Reply, ApiError> {
    let outcome = match (attempt(servers, tenure, call, &call.action).await, &call.action) {
        (Err(ApiError { code: Some(409), .. }), Action::Create(_)) => {
            attempt(servers, tenure, call, &Action::Get).await
        }
        (outcome, _) => outcome,
    };
    outcome.map_err(|failure| {
        if matches!(call.source, Source::Confidential(_)) {
            without_values(failure)
        } else {
            failure
        }
    })
}

/// A refusal can quote the fields of a bootstrap config, so only their names are kept.
fn without_values(failure: ApiError) -> ApiError {
    let is_about_permission = failure.code == Some(403)
        && failure.message.contains(" cannot ")
        && failure.message.contains("User ");
    let Some(code) = failure.code.filter(|_| !is_about_permission) else { return failure };
    let fields = brief_list(failure.fields.iter().filter(|field| !field.is_empty()));
    let place = if fields.is_empty() { String::new() } else { format!(" for {fields}") };
    let message = format!(
        "the server answered {code}{place}; its words are withheld, as they may quote secrets"
    );
    ApiError { message, ..failure }
}

async fn attempt(
    servers: &Servers,
    tenure: &Tenure,
    call: &Call,
    action: &Action,
) -> Result<Reply, ApiError> {
    if call.source == Source::clusters() {
        return Ok(Reply::Object(Box::new(
            servers.management.read_cluster(servers.cluster()?).await?,
        )));
    }
    let collection = servers.collection(&call.source, call.key.namespace()).await?;
    let (name, write) = (call.key.name(), format!("fieldManager={MANAGER}"));
    let object = format!("{collection}/{}", escaped(name));
    // A field that the server would drop from a clone is an error, not a quietly different machine.
    let validation = if matches!(call.source, Source::Workload(_)) { "Ignore" } else { "Strict" };
    let (method, path, body): (_, _, Option<Value>) = match action {
        Action::Get => (Method::GET, object, None),
        Action::ListOnNode => (
            Method::GET,
            format!("{collection}?fieldSelector=spec.nodeName%3D{}", escaped(name)),
            None,
        ),
        Action::ListWarnings(uid) => {
            let selector = escaped(&format!("type=Warning,involvedObject.uid={uid}"));
            (Method::GET, format!("{collection}?fieldSelector={selector}"), None)
        }
        Action::Create(body) => (
            Method::POST,
            format!("{collection}?{write}&fieldValidation={validation}"),
            Some(body.clone()),
        ),
        Action::Patch(patch) => (Method::PATCH, format!("{object}?{write}"), Some(patch.clone())),
        Action::PatchStatus(patch) => {
            (Method::PATCH, format!("{object}/status?{write}"), Some(patch.clone()))
        }
        Action::Delete { uid, version, grace_seconds, .. } => {
            // In the foreground, the garbage collector would delete the VM before its node is drained.
            let options = json!({
                "propagationPolicy": "Background",
                "gracePeriodSeconds": grace_seconds,
                "preconditions": {"uid": uid, "resourceVersion": version},
            });
            (Method::DELETE, object, Some(options))
        }
        Action::Evict(uid, _) => {
            let metadata = json!({"name": name, "namespace": call.key.namespace()});
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": {"preconditions": {"uid": uid}}});
            (Method::POST, format!("{object}/eviction"), Some(eviction))
        }
    };
    let may_send = || match action {
        _ if method == Method::GET => Ok(()),
        Action::PatchStatus(_) if call.is_report() => tenure.grants(Right::Report),
        _ => tenure.grants(Right::Act),
    };
    let mut request = request(method.clone(), &path, body.as_ref())?;
    if matches!(call.source, Source::Confidential(_) | Source::Crds) {
        request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(METADATA_ONLY));
    }
    let text = servers.of(&call.source).send_if(request, may_send).await?;
    let unreadable = |_| unanswered("the server's answer is not JSON");
    Ok(match action {
        Action::Delete { .. } | Action::Evict(..) => Reply::Done,
        // The engine keeps no record of deleted pods, so a late reply must not carry one.
        Action::PatchStatus(_) if call.source == Kind::Pod.into() => Reply::Done,
        Action::ListOnNode | Action::ListWarnings(_) => Reply::Objects(
            serde_json::from_str::<Page>(&text).map_err(unreadable)?.facts(&call.source)?,
        ),
        _ => {
            let object: &RawValue = serde_json::from_str(&text).map_err(unreadable)?;
            Reply::Object(Box::new(Fact::read(&call.source, object).map_err(unanswered)?))
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_of_bootstrap_configs_keep_only_field_names() {
        let refusal = |code, message: &str| ApiError {
            code: Some(code),
            message: message.into(),
            fields: vec!["spec.files[0]".into()],
        };
        for code in [400, 403, 422, 500] {
            let kept = without_values(refusal(
                code,
                "admission webhook denied the request: Invalid value: \"hunter2\"",
            ))
            .message;
            assert!(kept.contains("spec.files[0]") && !kept.contains("hunter2"), "{kept}");
        }
        let permission = refusal(
            403,
            "kubeadmconfigs is forbidden: User \"u\" cannot create resource \"kubeadmconfigs\"",
        );
        assert_eq!(without_values(permission.clone()), permission);
    }
}
