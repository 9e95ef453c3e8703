//! How much of a Cluster's caps is taken. Machines are counted, since a tenant cannot hide those.

use super::{
    fact::Claim,
    index::Index,
    launch_limits::{QuotaKey, RemainingQuota},
};
use crate::{
    capi::{machine::Machine, terms::Caps},
    catalog::azure::Size,
    model::keys,
};

impl Index {
    fn cpus_of_size(&self, size: &str) -> i64 {
        let mut listed = self
            .offers
            .classes
            .values()
            .flat_map(|it| &it.menus)
            .flat_map(|it| it.instance_types.iter());
        let known = Size::named(size).map(|size| size.quota().cpus);
        known.or_else(|| Some(listed.find(|it| it.name == size)?.counted_cpus())).unwrap_or(0)
    }

    fn cpus_of_machine(&self, Machine { metadata, .. }: &Machine) -> i64 {
        let recorded = metadata.annotations.value(keys::CPUS).and_then(|cpus| cpus.parse().ok());
        recorded.unwrap_or_else(|| {
            self.cpus_of_size(metadata.labels.value(keys::INSTANCE_TYPE).unwrap_or_default())
        })
    }

    /// What the caps leave, after the Machines and after further ones of `coming` vCPUs each.
    pub fn remaining_quotas_under(
        &self,
        Caps { nodes, cpus }: Caps,
        coming: impl Iterator<Item = i64>,
    ) -> Vec<RemainingQuota> {
        if nodes.or(cpus).is_none() {
            return Vec::new();
        }
        let all = self.machines.values().map(|machine| self.cpus_of_machine(machine)).chain(coming);
        let (count, sum) =
            all.fold((0, 0), |(count, sum), cpus| (count + 1, cpus.saturating_add(sum)));
        let caps = [
            (nodes, count, QuotaKey::AllMachines, "nodes", keys::MAX_NODES),
            (cpus, sum, QuotaKey::AllCpus, "vCPUs", keys::MAX_CPUS),
        ];
        let remaining_quotas = caps.into_iter().filter_map(|(most, taken, quota_key, unit, key)| {
            let why =
                format!("another node would exceed the {} {unit} that the Cluster's annotation {key} allows", most?);
            Some(RemainingQuota { quota_key, left: most?.saturating_sub(taken), why })
        });
        remaining_quotas.collect()
    }

    /// For the planner, which also counts the claims that are yet to get their Machine.
    pub(super) fn cap_rations(&self) -> Vec<RemainingQuota> {
        let caps = self
            .offers
            .classes
            .values()
            .map(|class| class.caps)
            .find(|caps| *caps != Caps::default());
        let is_coming =
            |claim: &Claim| !claim.metadata.is_deleting() && self.machine_of(claim).is_none();
        let coming = self.our_claims().filter(|claim| is_coming(claim));
        let sizes = coming.filter_map(|claim| claim.metadata.labels.value(keys::INSTANCE_TYPE));
        self.remaining_quotas_under(
            caps.unwrap_or_default(),
            sizes.map(|size| self.cpus_of_size(size)),
        )
    }
}
