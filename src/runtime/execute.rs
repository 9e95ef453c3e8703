//! Making the engine's API calls. The only other writes are those of events, Leases and CRDs.

use http::Method;
use karpenter_capi_core::{
    api::kind::{Kind, Source},
    model::brief_list,
    state::fact::Fact,
};
use karpenter_capi_engine::protocol::{Action, ApiError, Call, Reply};
use kube::core::params::{DeleteParams, Patch, Preconditions, ValidationDirective};
use serde_json::{json, value::RawValue};

use super::{
    api::{ApiClients, Collection, Request, local_error, metadata_only},
    permit::{WritePermit, WriteScope},
    watch::Page,
};

/// Makes one call. If an object that is to be created already exists, the reply is that object.
pub async fn execute(
    clients: &ApiClients,
    permit: &WritePermit,
    call: &Call,
) -> Result<Reply, ApiError> {
    let mut outcome = attempt(clients, permit, call, &call.action).await;
    let is_conflict = matches!(outcome, Err(ApiError { code: Some(409), .. }));
    if is_conflict && matches!(call.action, Action::Create(_)) {
        outcome = attempt(clients, permit, call, &Action::Get).await;
    }
    if matches!(call.source, Source::Confidential(_)) {
        return outcome.map_err(redact);
    }
    outcome
}

/// A server's error can quote the fields of a bootstrap config, so only their names are kept.
fn redact(error: ApiError) -> ApiError {
    let Some(code) = error.code else { return error };
    // An RBAC denial quotes no field, and says which permission to grant. Only its wording tells it
    // apart from an admission webhook's denial.
    if code == 403 && error.message.contains(" cannot ") && error.message.contains("User ") {
        return error;
    }
    let fields = brief_list(&error.fields);
    let place = if fields.is_empty() { String::new() } else { format!(" for {fields}") };
    let message = format!(
        "the server answered {code}{place}; its words are withheld, as they may quote secrets"
    );
    ApiError { message, ..error }
}

async fn attempt(
    clients: &ApiClients,
    permit: &WritePermit,
    call: &Call,
    action: &Action,
) -> Result<Reply, ApiError> {
    if call.source == Source::clusters() {
        let cluster = clients.management.read_cluster(clients.cluster()?).await?;
        return Ok(Reply::Object(Box::new(cluster)));
    }
    let collection = clients.collection(&call.source, call.key.namespace()).await?;
    let mut request = build_request(&collection, call, action)?;
    if matches!(call.source, Source::Confidential(_) | Source::Crds) {
        request = metadata_only(request);
    }
    let client = clients.of(&call.source);
    let text = if request.method() == Method::GET {
        client.read(request).await?
    } else {
        let is_report = matches!(action, Action::PatchStatus(_)) && call.is_report();
        let scope = if is_report { WriteScope::Reports } else { WriteScope::Changes };
        client.send_if(request, || permit.check(scope)).await?
    };
    parse_reply(&call.source, action, &text)
}

fn build_request(
    collection: &Collection,
    call: &Call,
    action: &Action,
) -> Result<Request, ApiError> {
    let name = call.key.name();
    match action {
        Action::Get => collection.get(name),
        Action::ListOnNode => collection.list_by_fields(&format!("spec.nodeName={name}")),
        Action::ListWarnings(uid) => {
            collection.list_by_fields(&format!("type=Warning,involvedObject.uid={uid}"))
        }
        Action::Create(object) => {
            // If the server dropped a field from a cloned template, the machine would quietly
            // differ from it. Strict validation makes that an error.
            let validation = match call.source {
                Source::Workload(_) => ValidationDirective::Ignore,
                _ => ValidationDirective::Strict,
            };
            collection.create_validated(object, &validation)
        }
        Action::Patch(patch) => collection.patch(name, &Patch::Merge(patch)),
        Action::PatchStatus(patch) => collection.patch_status(name, &Patch::Merge(patch)),
        Action::Delete { uid, version, grace_seconds, .. } => {
            let params = DeleteParams {
                grace_period_seconds: grace_seconds
                    .map(|seconds| u32::try_from(seconds).unwrap_or(u32::MAX)),
                preconditions: Some(Preconditions {
                    uid: Some(uid.to_string()),
                    resource_version: version.map(|version| version.0.to_string()),
                }),
                // With foreground deletion, the garbage collector would delete the VM before its
                // node is drained.
                ..DeleteParams::background()
            };
            collection.delete(name, &params)
        }
        Action::Evict(uid, _) => {
            let eviction = json!({
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": name, "namespace": call.key.namespace()},
                "deleteOptions": {"preconditions": {"uid": uid}},
            });
            collection.evict(name, &eviction)
        }
    }
}

fn parse_reply(source: &Source, action: &Action, text: &str) -> Result<Reply, ApiError> {
    let not_json = |_| local_error("the server's answer is not JSON");
    match action {
        Action::Delete { .. } | Action::Evict(..) => Ok(Reply::Done),
        // The engine keeps no record of deleted pods, so a late reply must not bring one back.
        Action::PatchStatus(_) if *source == Kind::Pod.into() => Ok(Reply::Done),
        Action::ListOnNode | Action::ListWarnings(_) => {
            let page: Page = serde_json::from_str(text).map_err(not_json)?;
            Ok(Reply::Objects(page.facts(source)?))
        }
        Action::Get | Action::Create(_) | Action::Patch(_) | Action::PatchStatus(_) => {
            let object: &RawValue = serde_json::from_str(text).map_err(not_json)?;
            let fact = Fact::read(source, object).map_err(local_error)?;
            Ok(Reply::Object(Box::new(fact)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_about_bootstrap_configs_keep_only_field_names() {
        let error = |code, message: &str| ApiError {
            code: Some(code),
            message: message.into(),
            fields: vec!["spec.files[0]".into()],
            retry_after: None,
        };
        for code in [400, 403, 422, 500] {
            let denial = "admission webhook denied the request: Invalid value: \"hunter2\"";
            let kept = redact(error(code, denial)).message;
            assert!(kept.contains("spec.files[0]") && !kept.contains("hunter2"), "{kept}");
        }
        let permission = error(
            403,
            "kubeadmconfigs is forbidden: User \"u\" cannot create resource \"kubeadmconfigs\"",
        );
        assert_eq!(redact(permission.clone()), permission);
    }
}
