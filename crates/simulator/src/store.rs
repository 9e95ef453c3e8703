//! Objects with versions, merge patches, preconditions and finalizers, as an API server keeps them.

use std::{collections::BTreeMap, rc::Rc};

use jiff::Timestamp;
use json_patch::merge;
use karpenter_capi_core::{
    api::{condition::stored_time, meta::Version},
    capi::inventory::{items, text},
    model::{Text, names::NamespacedName},
};
use karpenter_capi_engine::protocol::{Action, ApiError, Call};
use serde_json::{Value, json};

use crate::kind_of;

#[derive(Default)]
pub struct Store {
    kinds: BTreeMap<Text, BTreeMap<NamespacedName, Rc<Value>>>,
    pub version: u64,
    pub now: Timestamp,
    may_have_garbage: bool,
    /// The changes that have not been sent down the watches yet.
    pub changes: Vec<Change>,
}

pub struct Change {
    pub kind: Text,
    pub key: NamespacedName,
    pub version: Version,
    /// `None` if the object is gone.
    pub object: Option<Rc<Value>>,
}

pub fn api_error(code: u16, message: &str) -> ApiError {
    ApiError { code: Some(code), message: message.into(), fields: Vec::new(), retry_after: None }
}

pub fn key_of(object: &Value) -> NamespacedName {
    let field = |field: &str| text(&object["metadata"][field]).unwrap_or_default();
    NamespacedName::new(field("namespace"), field("name"))
}

/// The Cluster's objects are all in the namespace `default`.
pub fn key_of_call(Call { source, key, .. }: &Call) -> NamespacedName {
    if source.is_in_workload_cluster() {
        key.clone()
    } else {
        NamespacedName::new("default", key.name())
    }
}

fn kind_name(object: &Value) -> &str {
    text(&object["kind"]).unwrap_or_default()
}

pub fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

const FOREGROUND: &str = "foregroundDeletion";

fn is_deleted_in_foreground(object: &Value) -> bool {
    items(&object["metadata"]["finalizers"]).iter().any(|finalizer| finalizer == FOREGROUND)
}

impl Store {
    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Rc<Value>> {
        self.kinds.get(kind).into_iter().flat_map(BTreeMap::values)
    }

    pub fn find(&self, kind: &str, namespace: &str, name: &str) -> Option<Rc<Value>> {
        self.kinds.get(kind)?.get(&NamespacedName::new(namespace, name)).cloned()
    }

    /// Whether an object exists, for a kind that is not namespaced.
    pub fn has(&self, kind: &str, name: &str) -> bool {
        self.find(kind, "", name).is_some()
    }

    pub fn get(&self, kind: &str, key: &NamespacedName) -> Result<&Rc<Value>, ApiError> {
        self.kinds.get(kind).and_then(|all| all.get(key)).ok_or_else(|| api_error(404, "not found"))
    }

    /// Writes without checking any precondition. A deleted object goes once its last finalizer has.
    pub fn put(&mut self, mut object: Value) -> Rc<Value> {
        let kind = Text::from(kind_name(&object));
        let key = key_of(&object);
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let is_gone = is_deleting(&object) && items(&object["metadata"]["finalizers"]).is_empty();
        let object = Rc::new(object);
        let all = self.kinds.entry(kind.clone()).or_default();
        let old = if is_gone { all.remove(&key) } else { all.insert(key.clone(), object.clone()) };
        let has_new_owners = old.is_none_or(|old| {
            old["metadata"]["ownerReferences"] != object["metadata"]["ownerReferences"]
        });
        self.may_have_garbage |= kind != "Pod" && (is_gone || has_new_owners);
        let stored = if is_gone { None } else { Some(object.clone()) };
        self.changes.push(Change { kind, key, version: Version(self.version), object: stored });
        object
    }

    /// Creates the object. If its name is taken, returns the object that has the name instead.
    pub fn create(&mut self, mut object: Value) -> Rc<Value> {
        if let Ok(existing) = self.get(kind_name(&object), &key_of(&object)) {
            return existing.clone();
        }
        let generated = json!({
            "uid": format!("uid-{}", self.version),
            "generation": 1,
            "creationTimestamp": stored_time(self.now),
        });
        merge(&mut object["metadata"], &generated);
        self.put(object)
    }

    /// Creates the object, or gives its namesake its labels, annotations and all other fields but the
    /// status.
    pub fn replace(&mut self, mut object: Value) {
        let Ok(old) = self.get(kind_name(&object), &key_of(&object)) else {
            self.create(object);
            return;
        };
        let mut metadata = old["metadata"].clone();
        for field in ["labels", "annotations"] {
            if let Some(new) = object["metadata"].get(field) {
                merge(&mut metadata, &json!({field: new}));
            }
        }
        let generation = metadata["generation"].as_i64().unwrap_or(0);
        metadata["generation"] = (generation + i64::from(object["spec"] != old["spec"])).into();
        object["metadata"] = metadata;
        if let Some(status) = old.get("status") {
            object["status"] = status.clone();
        }
        self.put(object);
    }

    /// Serves a call that creates, reads, patches or deletes one object. A deletion returns none.
    pub fn serve(&mut self, call: &Call) -> Result<Option<Rc<Value>>, ApiError> {
        let kind = kind_of(&call.source);
        let key = key_of_call(call);
        match &call.action {
            Action::Get => Ok(Some(self.get(kind, &key)?.clone())),
            Action::Create(body) => Ok(Some(self.create(body.clone()))),
            Action::Patch(patch) | Action::PatchStatus(patch) => {
                self.patch(kind, &key, patch).map(Some)
            }
            Action::Delete { uid, version, .. } => {
                self.delete(kind, &key, Some(uid), *version).map(|()| None)
            }
            Action::Evict(..) | Action::ListOnNode | Action::ListWarnings(_) => {
                Err(api_error(405, "the store cannot do that"))
            }
        }
    }

    pub fn patch(
        &mut self,
        kind: &str,
        key: &NamespacedName,
        patch: &Value,
    ) -> Result<Rc<Value>, ApiError> {
        let old = self.get(kind, key)?;
        let expected = &patch["metadata"]["resourceVersion"];
        if !expected.is_null() && *expected != old["metadata"]["resourceVersion"] {
            return Err(api_error(409, "the object has changed"));
        }
        let uid = &patch["metadata"]["uid"];
        if !uid.is_null() && *uid != old["metadata"]["uid"] {
            return Err(api_error(422, "metadata.uid: field is immutable"));
        }
        let mut new = Value::clone(old);
        merge(&mut new, patch);
        if new["spec"] != old["spec"] {
            new["metadata"]["generation"] =
                (old["metadata"]["generation"].as_i64().unwrap_or(0) + 1).into();
        }
        Ok(if new == **old { old.clone() } else { self.put(new) })
    }

    /// Patches an object for one of the simulated controllers, whose view is never stale.
    pub fn edit(&mut self, object: &Value, patch: Value) {
        _ = self.patch(kind_name(object), &key_of(object), &patch);
    }

    pub fn remove(&mut self, object: &Value) {
        _ = self.delete(kind_name(object), &key_of(object), None, None);
    }

    /// Removes an object despite its finalizers.
    pub fn erase(&mut self, object: &Value) {
        let metadata = json!({"finalizers": [], "deletionTimestamp": stored_time(self.now)});
        self.edit(object, json!({"metadata": metadata}));
    }

    /// Deletes what has lost all its owners, or has one that is deleted in the foreground. Pods'
    /// owners are not modelled.
    pub fn collect_garbage(&mut self) {
        if !std::mem::take(&mut self.may_have_garbage) {
            return;
        }
        let kinds = ["NodeClaim", "Node", "Machine", "AzureMachine", "KubeadmConfig"];
        let dependents = kinds.into_iter().flat_map(|kind| self.all(kind));
        let garbage: Vec<_> =
            dependents.filter(|object| self.is_garbage(object)).cloned().collect();
        for object in garbage {
            self.remove(&object);
        }
        let pools: Vec<_> =
            self.all("NodePool").filter(|pool| is_deleted_in_foreground(pool)).cloned().collect();
        for pool in pools {
            let is_dependent = |claim: &Rc<Value>| {
                claim["metadata"]["ownerReferences"][0]["uid"] == pool["metadata"]["uid"]
            };
            if !self.all("NodeClaim").any(is_dependent) {
                let mut finalizers = items(&pool["metadata"]["finalizers"]).to_vec();
                finalizers.retain(|finalizer| finalizer != FOREGROUND);
                self.edit(&pool, json!({"metadata": {"finalizers": finalizers}}));
            }
        }
    }

    fn is_garbage(&self, object: &Value) -> bool {
        let has_live_owner = |reference: &Value| {
            self.all(kind_name(reference)).any(|owner| {
                owner["metadata"]["uid"] == reference["uid"] && !is_deleted_in_foreground(owner)
            })
        };
        let references = items(&object["metadata"]["ownerReferences"]);
        !references.is_empty() && !references.iter().any(has_live_owner)
    }

    pub fn remove_in_foreground(&mut self, object: &Value) {
        let mut finalizers = items(&object["metadata"]["finalizers"]).to_vec();
        finalizers.push(FOREGROUND.into());
        let metadata =
            json!({"finalizers": finalizers, "deletionTimestamp": stored_time(self.now)});
        self.edit(object, json!({"metadata": metadata}));
        self.may_have_garbage = true;
    }

    pub fn delete(
        &mut self,
        kind: &str,
        key: &NamespacedName,
        uid: Option<&str>,
        version: Option<Version>,
    ) -> Result<(), ApiError> {
        let metadata = &self.get(kind, key)?["metadata"];
        if uid.is_some_and(|uid| metadata["uid"] != uid)
            || version.is_some_and(|version| metadata["resourceVersion"] != json!(version))
        {
            return Err(api_error(409, "a precondition failed"));
        }
        if metadata["deletionTimestamp"].is_null() {
            let patch = json!({"metadata": {"deletionTimestamp": stored_time(self.now)}});
            self.patch(kind, key, &patch)?;
        }
        Ok(())
    }
}
