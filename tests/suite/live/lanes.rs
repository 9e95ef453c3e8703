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
    /// Creates the lane's NodePool and Deployment, and returns once the pods run.
    pub async fn open(
        rig: &'a Rig,
        name: &'static str,
        spec: Value,
        replicas: u32,
        template: Value,
    ) -> Self {
        let any_age = json!({
            "metadata": {"annotations": {"karpenter.cluster.x-k8s.io/minimum-node-age": "0s"}},
        });
        let template = merged(
            template,
            json!({
                "spec": {
                    "nodeSelector": {"karpenter.sh/nodepool": name},
                    "terminationGracePeriodSeconds": 1,
                },
            }),
        );
        rig.apply([deployment(name, replicas, template)]).await;
        // This wait gets the pods planned in one batch, however slow the scheduler is.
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

    /// Waits for `count` settled claims, none of which is among `old`. Meanwhile `check` sees each
    /// state of the lane's claims.
    pub async fn await_claims(
        &self,
        count: usize,
        old: &[Value],
        mut check: impl FnMut(&[Value]),
    ) -> Vec<Value> {
        self.watch_claims(count, old, |own, _| check(own)).await
    }

    pub async fn settled(&self, count: usize) -> Vec<Value> {
        self.await_claims(count, &[], |_| {}).await
    }

    /// Waits like [`Self::await_claims`], and fails if an old node drains before its replacements
    /// are initialized.
    pub async fn await_replaced_first(&self, count: usize, old: &[Value]) -> Vec<Value> {
        // One move can span several lanes, so a replacement may belong to another NodePool.
        self.watch_claims(count, old, |own, all| {
            let is_initialized = |wanted: &Value| {
                all.iter()
                    .any(|claim| *wanted == name(claim) && has_condition(claim, "Initialized"))
            };
            for leaving in own.iter().filter(|claim| is_deleting(claim)) {
                let stored = &leaving["metadata"]["annotations"]["karpenter.cluster.x-k8s.io/move"];
                let stored: Value = serde_json::from_str(text(stored)).unwrap();
                assert!(
                    stored["replacements"].as_array().unwrap().iter().all(is_initialized),
                    "{} drains too early",
                    name(leaving)
                );
            }
        })
        .await
    }

    /// Gives `check` the lane's claims and the whole cluster's, both from the same list.
    async fn watch_claims(
        &self,
        count: usize,
        old: &[Value],
        mut check: impl FnMut(&[Value], &[Value]),
    ) -> Vec<Value> {
        let is_own =
            |claim: &&Value| claim["metadata"]["labels"]["karpenter.sh/nodepool"] == self.name;
        let is_new = |claim: &Value| old.iter().all(|old| name(old) != name(claim));
        let is_settled = |claim: &Value| {
            has_condition(claim, "Ready")
                && !is_deleting(claim)
                && !has_condition(claim, "DisruptionReason")
        };
        watch_until(&format!("{count} new claims in {}", self.name), async || {
            let all = self.rig.list("NodeClaim").await;
            let own: Vec<_> = all.iter().filter(is_own).cloned().collect();
            check(&own, &all);
            let is_done =
                own.len() == count && own.iter().all(|claim| is_new(claim) && is_settled(claim));
            is_done.then_some(own)
        })
        .await
    }

    pub async fn edit_pool(&self, spec: Value) {
        self.rig.patch("NodePool", self.name, json!({"spec": spec})).await;
    }
}
