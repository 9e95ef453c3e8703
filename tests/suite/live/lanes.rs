//! Several scenarios on one control plane, each with a pool and pods of its own.

use karpenter_capi_simulator::objects::has_condition;
use serde_json::{Value, json};

use super::rig::*;
use crate::support::text;

pub struct Lane<'a> {
    pub rig: &'a Rig,
    pub name: &'static str,
}

pub fn requiring(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

pub fn sized(sizes: &[&str], capacity_type: &str) -> Value {
    let requirements = [
        requiring("node.kubernetes.io/instance-type", sizes),
        requiring("karpenter.sh/capacity-type", &[capacity_type]),
    ];
    json!({"template": {"spec": {"requirements": requirements}}})
}

pub fn node_of(claim: &Value) -> String {
    text(&claim["status"]["nodeName"]).into()
}

pub fn size_of(claim: &Value) -> &str {
    text(&claim["metadata"]["labels"]["node.kubernetes.io/instance-type"])
}

impl<'a> Lane<'a> {
    /// Returns once its pods run.
    pub async fn open(
        rig: &'a Rig,
        name: &'static str,
        spec: Value,
        replicas: u32,
        template: Value,
    ) -> Self {
        let any_age = json!({"metadata": {"annotations": {"karpenter.cluster.x-k8s.io/minimum-node-age": "0s"}}});
        let template = merged(
            template,
            json!({"spec": {"nodeSelector": {"karpenter.sh/nodepool": name}, "terminationGracePeriodSeconds": 1}}),
        );
        rig.apply([deployment(name, replicas, template)]).await;
        // So that they are planned in one batch, however slow the scheduler is.
        rig.await_unschedulable(name, replicas as usize).await;
        rig.apply([merged(pool(name, spec), any_age)]).await;
        rig.await_running(name, replicas as usize).await;
        Self { rig, name }
    }

    pub async fn claims(&self) -> Vec<Value> {
        self.rig
            .workload
            .list("NodeClaim", &format!("karpenter.sh/nodepool={}", self.name))
            .await
            .unwrap()
    }

    /// Waits for `count` claims at rest, none of them among `old`. Meanwhile `check` sees each state.
    pub async fn await_claims(
        &self,
        count: usize,
        old: &[Value],
        mut check: impl FnMut(&[Value]),
    ) -> Vec<Value> {
        let is_new = |claim: &Value| old.iter().all(|old| name(old) != name(claim));
        let is_at_rest = |claim: &Value| {
            has_condition(claim, "Ready")
                && !is_deleting(claim)
                && !has_condition(claim, "DisruptionReason")
        };
        until(&format!("{count} new claims in {}", self.name), async || {
            let claims = self.claims().await;
            check(&claims);
            Some(claims).filter(|all| {
                all.len() == count && all.iter().all(|it| is_new(it) && is_at_rest(it))
            })
        })
        .await
    }

    pub async fn settled(&self, count: usize) -> Vec<Value> {
        self.await_claims(count, &[], |_| {}).await
    }

    /// As [`Self::await_claims`], and no old node drains while a new one is still starting.
    pub async fn await_replaced_first(&self, count: usize, old: &[Value]) -> Vec<Value> {
        self.await_claims(count, old, |claims| {
            for leaving in claims.iter().filter(|claim| is_deleting(claim)) {
                let order: Value = serde_json::from_str(text(
                    &leaving["metadata"]["annotations"]["karpenter.cluster.x-k8s.io/move"],
                ))
                .unwrap();
                let is_up = |wanted: &Value| {
                    claims.iter().any(|it| *wanted == name(it) && has_condition(it, "Initialized"))
                };
                assert!(
                    order["replacements"].as_array().unwrap().iter().all(is_up),
                    "{} drains too early",
                    name(leaving)
                );
            }
        })
        .await
    }

    pub async fn edit_pool(&self, spec: Value) {
        self.rig.patch("NodePool", self.name, json!({"spec": spec})).await;
    }
}
