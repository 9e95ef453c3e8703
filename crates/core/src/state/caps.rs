//! How much of a Cluster's caps is taken. Machines are counted, since a tenant cannot hide those.

use super::{
    index::Index,
    launch_limits::{QuotaKey, RemainingQuota},
};
use crate::{
    capi::{machine::Machine, terms::Caps},
    catalog::azure::Size,
    model::keys,
};

fn remaining_under(
    cap: i64,
    used: i64,
    quota_key: QuotaKey,
    unit: &str,
    key: &str,
) -> RemainingQuota {
    let why = format!(
        "another node would exceed the {cap} {unit} that the Cluster's annotation {key} allows"
    );
    RemainingQuota { next_try: None, quota_key, left: cap.saturating_sub(used), why }
}

impl Index {
    fn cpus_of_instance_type(&self, name: &str) -> i64 {
        if let Some(size) = Size::named(name) {
            return size.quota().cpus;
        }
        let instance_type_sets =
            self.offers.classes.values().flat_map(|class| &class.instance_type_sets);
        let mut instance_types = instance_type_sets
            .flat_map(|instance_type_set| instance_type_set.instance_types.iter());
        instance_types.find(|it| it.name == name).map_or(0, |it| it.counted_cpus())
    }

    fn cpus_of_machine(&self, Machine { metadata, .. }: &Machine) -> i64 {
        let recorded = metadata.annotations.value(keys::CPUS).and_then(|cpus| cpus.parse().ok());
        let instance_type = metadata.labels.value(keys::INSTANCE_TYPE).unwrap_or_default();
        recorded.unwrap_or_else(|| self.cpus_of_instance_type(instance_type))
    }

    /// What the caps leave after the existing Machines and the `coming` ones, which are given by
    /// their vCPUs.
    pub fn remaining_quotas_under(
        &self,
        caps: Caps,
        coming: impl Iterator<Item = i64>,
    ) -> Vec<RemainingQuota> {
        let mut quotas = Vec::new();
        if caps == Caps::default() {
            return quotas;
        }
        let mut nodes = 0;
        let mut cpus = 0_i64;
        let existing = self.machines.values().map(|machine| self.cpus_of_machine(machine));
        for machine_cpus in existing.chain(coming) {
            nodes += 1;
            cpus = cpus.saturating_add(machine_cpus);
        }
        if let Some(cap) = caps.nodes {
            quotas.push(remaining_under(
                cap,
                nodes,
                QuotaKey::AllMachines,
                "nodes",
                keys::MAX_NODES,
            ));
        }
        if let Some(cap) = caps.cpus {
            quotas.push(remaining_under(cap, cpus, QuotaKey::AllCpus, "vCPUs", keys::MAX_CPUS));
        }
        quotas
    }

    /// What the caps leave for the planner, which also counts the claims that are yet to get their
    /// Machine.
    pub(super) fn remaining_caps(&self) -> Vec<RemainingQuota> {
        let mut all_caps = self.offers.classes.values().map(|class| class.caps);
        let caps = all_caps.find(|caps| *caps != Caps::default()).unwrap_or_default();
        let coming = self
            .our_claims()
            .filter(|claim| !claim.metadata.is_deleting() && self.machine_of(claim).is_none())
            .filter_map(|claim| claim.metadata.labels.value(keys::INSTANCE_TYPE))
            .map(|name| self.cpus_of_instance_type(name));
        self.remaining_quotas_under(caps, coming)
    }
}
