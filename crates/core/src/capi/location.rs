//! Where one blueprint can put machines, and how Nodes' zones relate to Machines' failure domains.

use crate::{api::profile::ZoneNaming, model::Text};

/// The zones that Hetzner's cloud controller reports. In a newer location the zone is the location.
const HETZNER_ZONES: [&str; 6] =
    ["fsn1-dc14", "nbg1-dc3", "hel1-dc2", "ash-dc1", "hil-dc1", "sin-dc1"];

#[derive(Clone, Debug)]
pub struct Location {
    pub region: Option<Text>,
    /// With `None`, machines can go to any zone that the catalog lists. With an empty list, they go
    /// outside every zone.
    pub failure_domains: Option<Vec<Text>>,
    pub naming: ZoneNaming,
    /// Where the MachineDeployment's own machines go.
    pub default_placement: Placement,
    /// Whether the template works only in the default placement, as one with a zonal subnet does.
    pub is_pinned: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Placement {
    pub zone: Option<Text>,
    pub failure_domain: Option<Text>,
}

impl Location {
    pub fn on_azure(region: Option<Text>, failure_domains: Option<Vec<Text>>) -> Self {
        Self {
            region,
            failure_domains,
            naming: ZoneNaming::RegionAndDomain,
            default_placement: Placement::default(),
            is_pinned: false,
        }
    }

    pub fn zone_of(&self, domain: &Text) -> Text {
        match (self.naming, &self.region) {
            (ZoneNaming::RegionAndDomain, Some(region)) => format!("{region}-{domain}").into(),
            (ZoneNaming::DomainAndSuffix, _) => {
                let known = HETZNER_ZONES.iter().find(|zone| self.domain_of(zone) == domain);
                known.map_or_else(|| domain.clone(), |zone| (*zone).into())
            }
            _ => domain.clone(),
        }
    }

    pub fn domain_of<'a>(&self, zone: &'a str) -> &'a str {
        match (self.naming, zone.rsplit_once('-')) {
            (ZoneNaming::RegionAndDomain, Some((_, domain)))
            | (ZoneNaming::DomainAndSuffix, Some((domain, _))) => domain,
            _ => zone,
        }
    }

    /// The `spec.failureDomain` of a Machine in `zone`.
    pub fn failure_domain<'a>(&'a self, zone: Option<&'a Text>) -> Option<&'a str> {
        match zone {
            Some(zone) if self.default_placement.zone.as_ref() != Some(zone) => {
                Some(self.domain_of(zone))
            }
            _ => self.default_placement.failure_domain.as_deref(),
        }
    }

    fn lies_in(&self, zone: &str, domain: &Text) -> bool {
        self.domain_of(zone) == domain
            && (self.naming != ZoneNaming::RegionAndDomain
                || self.region.is_none()
                || self.zone_of(domain) == zone)
    }

    /// The zones that can be used among those that a catalog offers. `None` stands for no zone.
    pub fn zones(&self, offered: &[Text]) -> Vec<Option<Text>> {
        let default_zone = &self.default_placement.zone;
        if offered.is_empty()
            || self.failure_domains.as_ref().is_some_and(Vec::is_empty)
            || self.is_pinned && default_zone.is_none()
        {
            return vec![default_zone.clone()];
        }
        offered.iter().filter(|zone| self.allows(zone)).cloned().map(Some).collect()
    }

    fn allows(&self, zone: &Text) -> bool {
        if self.is_pinned {
            return self.default_placement.zone.as_ref() == Some(zone);
        }
        match &self.failure_domains {
            Some(domains) => domains.iter().any(|domain| self.lies_in(zone, domain)),
            None => true,
        }
    }
}
