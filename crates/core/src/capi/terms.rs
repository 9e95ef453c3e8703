//! The terms on which a management cluster serves a workload cluster: caps, and what its
//! NodeClasses may name.

use super::{
    NotReady,
    cluster::Cluster,
    inventory::{Document, Reference},
    sources::Sources,
};
use crate::{
    api::{kind::GroupKind, node_class::NodeClassSpec},
    catalog::listing::Listing,
    model::{keys, price::Price},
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

/// Upper limits on the total of the Machines that we launch in one Cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Caps {
    pub nodes: Option<i64>,
    pub cpus: Option<i64>,
    pub price: Option<Price>,
}

impl<'a> Cluster<'a> {
    pub fn caps(&self) -> Result<Caps, NotReady> {
        let key = keys::MAX_PRICE;
        let price = self.document.metadata.annotations.value(key).map(|it| it.trim().parse());
        let price = price.transpose().map_err(|problem| {
            let message = format!("annotation {key} of Cluster {}: {problem}", self.title());
            NotReady::new("InvalidCap", message)
        })?;
        Ok(Caps { nodes: self.cap(keys::MAX_NODES)?, cpus: self.cap(keys::MAX_CPUS)?, price })
    }

    fn cap(&self, key: &str) -> Result<Option<i64>, NotReady> {
        let Some(value) = self.document.metadata.annotations.value(key) else { return Ok(None) };
        let Ok(cap) = value.trim().parse::<u32>() else {
            let message = format!(
                "annotation {key} of Cluster {} is {value:?}; write a whole number",
                self.title()
            );
            return Err(NotReady::new("InvalidCap", message));
        };
        Ok(Some(cap.into()))
    }

    /// Fails if a tenant's NodeClass would put values of its own into a machine, or set its own
    /// vCPU counts.
    pub(super) fn check_allowed(
        &self,
        class: &NodeClassSpec,
        listing: Option<&Listing>,
    ) -> Result<(), NotReady> {
        let caps = self.caps()?;
        if self.inventory.trust == Trust::Operator {
            return Ok(());
        }
        let mut offerings = listing
            .iter()
            .flat_map(|listing| &listing.sizes)
            .flat_map(|listed| &listed.size.offerings);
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
            "spec.{field} is not allowed in this cluster; do without, or have {field} added to the \
             annotation {} of Cluster {}",
            keys::ALLOW,
            self.title()
        );
        Err(NotReady::new("NotAllowed", message))
    }

    /// A tenant gets the same answer for another tenant's template as for a missing one, so it
    /// cannot find out which exist.
    pub(super) fn template(&self, reference: &Reference) -> Result<&'a Document, NotReady> {
        let found = self.inventory.get(reference, "TemplateNotFound");
        if self.inventory.trust == Trust::Operator || self.has_deployment_with(reference) {
            return found;
        }
        self.inventory.readable(&reference.kind)?;
        if let Ok(template) = found
            && template.metadata.labels.get(keys::FOR_CLUSTER) == Some(self.name())
        {
            return Ok(template);
        }
        let message = format!(
            "{} {} is no template of Cluster {}; name one that a MachineDeployment of it uses, or \
             have it labelled {}={} in the management cluster",
            reference.kind.kind,
            reference.name,
            self.title(),
            keys::FOR_CLUSTER,
            self.name()
        );
        Err(NotReady::new("TemplateNotAllowed", message))
    }

    fn has_deployment_with(&self, template: &Reference) -> bool {
        self.members(&GroupKind::machine_deployment()).map(Sources::of_deployment).any(|sources| {
            sources.infrastructure.as_ref() == Some(template)
                || sources.bootstrap.as_ref() == Some(template)
        })
    }
}
