//! Objects with versions, merge patches, preconditions and finalizers, as an API server keeps them.

use std::{collections::BTreeMap, rc::Rc};

use jiff::Timestamp;
use karpenter_capi_core::{
    api::{condition::stored_time, meta::Version},
    capi::inventory::{items, text},
    model::{Text, names::NamespacedName},
};
use karpenter_capi_engine::protocol::ApiError;
use serde_json::{Value, json};

#[derive(Default)]
pub struct Store {
    kinds: BTreeMap<Text, BTreeMap<NamespacedName, Rc<Value>>>,
    pub version: u64,
    pub now: Timestamp,
    may_have_garbage: bool,
    /// Since they were last taken. `None` is a deletion.
    pub changes: Vec<(Text, NamespacedName, Version, Option<Rc<Value>>)>,
}

pub fn refusal(code: u16, message: &str) -> ApiError {
    ApiError { code: Some(code), message: message.into(), fields: Vec::new() }
}

pub fn key_of(object: &Value) -> NamespacedName {
    let [namespace, name] =
        ["namespace", "name"].map(|field| text(&object["metadata"][field]).unwrap_or_default());
    NamespacedName::new(namespace, name)
}

pub fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

const FOREGROUND: &str = "foregroundDeletion";

fn is_deleted_in_foreground(object: &Value) -> bool {
    items(&object["metadata"]["finalizers"]).iter().any(|finalizer| finalizer == FOREGROUND)
}

fn merge(object: &mut Value, patch: &Value) {
    let Value::Object(changes) = patch else { return object.clone_from(patch) };
    if !object.is_object() {
        *object = json!({});
    }
    for (field, change) in changes {
        match (change, object.as_object_mut()) {
            (Value::Null, Some(fields)) => drop(fields.remove(field)),
            _ => merge(&mut object[field], change),
        }
    }
}

impl Store {
    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Rc<Value>> {
        self.kinds.get(kind).into_iter().flat_map(BTreeMap::values)
    }

    pub fn find(&self, kind: &str, namespace: &str, name: &str) -> Option<Rc<Value>> {
        self.kinds.get(kind)?.get(&NamespacedName::new(namespace, name)).cloned()
    }

    /// For a kind that is not namespaced.
    pub fn has(&self, kind: &str, name: &str) -> bool {
        self.find(kind, "", name).is_some()
    }

    pub fn get(&self, kind: &str, key: &NamespacedName) -> Result<&Rc<Value>, ApiError> {
        self.kinds.get(kind).and_then(|all| all.get(key)).ok_or_else(|| refusal(404, "not found"))
    }

    /// Writes without a question. A deleted object goes once its last finalizer has.
    pub fn put(&mut self, mut object: Value) -> Rc<Value> {
        let (kind, key) = (Text::from(text(&object["kind"]).unwrap_or_default()), key_of(&object));
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let is_gone = is_deleting(&object) && items(&object["metadata"]["finalizers"]).is_empty();
        let (object, all) = (Rc::new(object), self.kinds.entry(kind.clone()).or_default());
        let old = if is_gone { all.remove(&key) } else { all.insert(key.clone(), object.clone()) };
        let has_new_owners = old.is_none_or(|old| {
            old["metadata"]["ownerReferences"] != object["metadata"]["ownerReferences"]
        });
        self.may_have_garbage |= kind != "Pod" && (is_gone || has_new_owners);
        self.changes.push((kind, key, Version(self.version), (!is_gone).then(|| object.clone())));
        object
    }

    /// If the name is taken, the object that has it.
    pub fn create(&mut self, mut object: Value) -> Rc<Value> {
        if let Ok(existing) = self.get(text(&object["kind"]).unwrap_or_default(), &key_of(&object))
        {
            return existing.clone();
        }
        let born = json!({"uid": format!("uid-{}", self.version), "generation": 1, "creationTimestamp": stored_time(self.now)});
        merge(&mut object["metadata"], &born);
        self.put(object)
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
            return Err(refusal(409, "the object has changed"));
        }
        let mut new = Value::clone(old);
        merge(&mut new, patch);
        if new["spec"] != old["spec"] {
            new["metadata"]["generation"] =
                (old["metadata"]["generation"].as_i64().unwrap_or(0) + 1).into();
        }
        Ok(if new == **old { old.clone() } else { self.put(new) })
    }

    /// For the world's own controllers, whose view is never stale.
    pub fn edit(&mut self, object: &Value, patch: Value) {
        _ = self.patch(text(&object["kind"]).unwrap_or_default(), &key_of(object), &patch);
    }

    pub fn remove(&mut self, object: &Value) {
        _ = self.delete(text(&object["kind"]).unwrap_or_default(), &key_of(object), None, None);
    }

    /// Whatever finalizers it has.
    pub fn erase(&mut self, object: &Value) {
        self.edit(
            object,
            json!({"metadata": {"finalizers": [], "deletionTimestamp": stored_time(self.now)}}),
        );
    }

    /// Deletes what has lost all its owners, or has one that is deleted in the foreground. Pods' owners are not modelled.
    pub fn collect_garbage(&mut self) {
        if !std::mem::take(&mut self.may_have_garbage) {
            return;
        }
        let is_there = |owner: &Value| {
            let mut all = self.all(text(&owner["kind"]).unwrap_or_default());
            all.any(|it| it["metadata"]["uid"] == owner["uid"] && !is_deleted_in_foreground(it))
        };
        let owned = ["NodeClaim", "Node", "Machine", "AzureMachine", "KubeadmConfig"]
            .into_iter()
            .flat_map(|it| self.all(it));
        let garbage = owned.filter(|object| {
            let owners = items(&object["metadata"]["ownerReferences"]);
            !owners.is_empty() && !owners.iter().any(is_there)
        });
        garbage.cloned().collect::<Vec<_>>().iter().for_each(|object| self.remove(object));
        for pool in self
            .all("NodePool")
            .filter(|pool| is_deleted_in_foreground(pool))
            .cloned()
            .collect::<Vec<_>>()
        {
            let is_its = |claim: &Rc<Value>| {
                claim["metadata"]["ownerReferences"][0]["uid"] == pool["metadata"]["uid"]
            };
            if !self.all("NodeClaim").any(is_its) {
                let others: Vec<_> = items(&pool["metadata"]["finalizers"])
                    .iter()
                    .filter(|it| *it != FOREGROUND)
                    .collect();
                self.edit(&pool, json!({"metadata": {"finalizers": others}}));
            }
        }
    }

    pub fn remove_in_foreground(&mut self, object: &Value) {
        let finalizers: Vec<_> = items(&object["metadata"]["finalizers"])
            .iter()
            .cloned()
            .chain([FOREGROUND.into()])
            .collect();
        self.edit(object, json!({"metadata": {"finalizers": finalizers, "deletionTimestamp": stored_time(self.now)}}));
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
            || version.is_some_and(|it| metadata["resourceVersion"] != json!(it))
        {
            return Err(refusal(409, "a precondition failed"));
        }
        if metadata["deletionTimestamp"].is_null() {
            self.patch(
                kind,
                key,
                &json!({"metadata": {"deletionTimestamp": stored_time(self.now)}}),
            )?;
        }
        Ok(())
    }
}
