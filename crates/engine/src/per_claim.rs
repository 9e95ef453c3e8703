//! A component's state for each NodeClaim.

use std::collections::BTreeMap;

use karpenter_capi_core::{
    model::names::{ClaimName, Uid},
    state::fact::Claim,
};

/// The state belongs to a claim's UID, and is looked up by the claim's name. A claim that is
/// created again under the same name, as by a restore, starts with fresh state.
#[derive(Default)]
pub struct PerClaim<T>(BTreeMap<ClaimName, (Uid, T)>);

impl<T: Default> PerClaim<T> {
    /// Call this with each new version of a claim, before it enters the index. If the name belonged
    /// to another UID, it returns that claim's state.
    pub fn observe(&mut self, claim: &Claim) -> Option<T> {
        let (uid, state) = self.0.entry((&claim.metadata.name).into()).or_default();
        // A draft has no UID until the API server has created it.
        let is_another_claim = !uid.is_empty() && *uid != claim.metadata.uid;
        uid.clone_from(&claim.metadata.uid);
        is_another_claim.then(|| std::mem::take(state))
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.0.get(name).map(|(_, state)| state)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut T> {
        self.0.get_mut(name).map(|(_, state)| state)
    }

    pub fn entry(&mut self, name: &ClaimName) -> &mut T {
        &mut self.0.entry(name.clone()).or_default().1
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ClaimName, &T)> {
        self.0.iter().map(|(name, (_, state))| (name, state))
    }

    pub fn remove(&mut self, name: &str) -> Option<T> {
        self.0.remove(name).map(|(_, state)| state)
    }
}

#[cfg(test)]
mod tests {
    use karpenter_capi_core::api::{
        meta::Meta,
        node_claim::{NodeClaimSpec, NodeClassRef},
    };

    use super::*;

    #[test]
    fn state_follows_a_draft_to_its_uid_and_does_not_pass_to_a_namesake() {
        let claim = |uid: &str| Claim {
            metadata: Meta { name: "a".into(), uid: uid.into(), ..Meta::default() },
            spec: NodeClaimSpec::new(NodeClassRef::ours("default")),
            status: Default::default(),
        };
        let mut states = PerClaim::<u32>::default();
        assert_eq!(states.observe(&claim("")), None);
        *states.entry(&"a".into()) = 7;
        assert_eq!((states.observe(&claim("first")), states.get("a")), (None, Some(&7)));
        assert_eq!((states.observe(&claim("second")), states.get("a")), (Some(7), Some(&0)));
    }
}
