//! The terms on which a management cluster serves a workload cluster: caps, and what its NodeClasses may name.

use super::{
    NotReady,
    cluster::Cluster,
    inventory::{Document, Reference},
    sources::Sources,
};
use crate::{
    api::{kind::GroupKind, node_class::NodeClassSpec},
    catalog::listing::Listing,
    model::keys,
};

/// Who writes the workload cluster's NodeClasses and NodeClaims.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trust {
    /// Whoever runs the management cluster.
    #[default]
    Operator,
    /// Someone who must not reach beyond this one cluster.
    Tenant,
}

/// The most that a Cluster's Machines of ours may come to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Caps {
    pub nodes: Option<i64>,
    pub cpus: Option<i64>,
}

impl<'a> Cluster<'a> {
    pub fn caps(&self) -> Result<Caps, NotReady> {
        let read = |key| {
            let Some(value) = self.document.metadata.annotations.value(key) else {
                return Ok(None);
            };
            value.trim().parse::<u32>().map(|most| Some(most.into())).map_err(|_| {
                let problem = format!(
                    "annotation {key} of Cluster {} is {value:?}; write a whole number",
                    self.title()
                );
                NotReady::new("InvalidCap", problem)
            })
        };
        Ok(Caps { nodes: read(keys::MAX_NODES)?, cpus: read(keys::MAX_CPUS)? })
    }

    /// Fails if a tenant's NodeClass would put values of its own into a machine, or set its own vCPU counts.
    pub(super) fn permit(
        &self,
        class: &NodeClassSpec,
        listing: Option<&Listing>,
    ) -> Result<(), NotReady> {
        let caps = self.caps()?;
        if self.inventory.trust == Trust::Operator {
            return Ok(());
        }
        let mut offerings =
            listing.iter().flat_map(|it| &it.sizes).flat_map(|it| &it.size.offerings);
        let uses = [
            ("images", class.images.iter().any(|it| !it.image.is_null())),
            ("infrastructureProfile", class.infrastructure_profile.is_some()),
            ("bootstrapProfile", class.bootstrap_profile.is_some()),
            (
                "capacityReservations",
                !class.capacity_reservations.is_empty()
                    || offerings.any(|it| it.reservation.is_some()),
            ),
            ("catalogRef", class.catalog_ref.is_some() && caps.cpus.is_some()),
        ];
        let allowed = self.document.metadata.annotations.value(keys::ALLOW).unwrap_or_default();
        let is_allowed = |field: &str| allowed.split(',').any(|it| it.trim() == field);
        let Some((field, _)) =
            uses.into_iter().find(|(field, is_used)| *is_used && !is_allowed(field))
        else {
            return Ok(());
        };
        let message = format!(
            "spec.{field} is not allowed in this cluster; do without, or have {field} added to the annotation {} of \
             Cluster {}",
            keys::ALLOW,
            self.title()
        );
        Err(NotReady::new("NotAllowed", message))
    }

    /// A tenant gets the same answer for another's template as for none, so it cannot find out which exist.
    pub(super) fn template(&self, reference: &Reference) -> Result<&'a Document, NotReady> {
        let found = self.inventory.get(reference, "TemplateNotFound");
        let backs_deployment = || {
            let mut deployed =
                self.members(&GroupKind::machine_deployment()).map(Sources::of_deployment);
            deployed.any(|it| {
                [it.infrastructure, it.bootstrap].iter().flatten().any(|own| own == reference)
            })
        };
        if self.inventory.trust == Trust::Operator || backs_deployment() {
            return found;
        }
        self.inventory.readable(&reference.kind)?;
        found.ok().filter(|it| it.metadata.labels.get(keys::LENT_TO) == Some(self.name())).ok_or_else(|| {
            let message = format!(
                "{} {} is no template of Cluster {}; name one that a MachineDeployment of it uses, or have it \
                 labelled {}={} in the management cluster",
                reference.kind.kind,
                reference.name,
                self.title(),
                keys::LENT_TO,
                self.name()
            );
            NotReady::new("TemplateNotAllowed", message)
        })
    }
}
