//! Where one blueprint can put machines, and how Nodes' zones relate to Machines' failure domains.

use crate::{api::profile::ZoneNaming, model::Text};

#[derive(Clone, Debug)]
pub struct Location {
    pub region: Option<Text>,
    /// `None` is wherever the catalog says. An empty list is outside every zone.
    pub failure_domains: Option<Vec<Text>>,
    pub naming: ZoneNaming,
    /// Where the MachineDeployment's own machines go.
    pub home: Home,
    /// Whether the template works only there.
    pub is_pinned: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Home {
    pub zone: Option<Text>,
    pub failure_domain: Option<Text>,
}

impl Location {
    pub fn on_azure(region: Option<Text>, failure_domains: Option<Vec<Text>>) -> Self {
        Self {
            region,
            failure_domains,
            naming: ZoneNaming::RegionAndDomain,
            home: Home::default(),
            is_pinned: false,
        }
    }

    pub fn zone_of(&self, domain: &Text) -> Text {
        match (self.naming, &self.region) {
            (ZoneNaming::RegionAndDomain, Some(region)) => format!("{region}-{domain}").into(),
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

    /// What a Machine in `zone` says.
    pub fn failure_domain<'a>(&'a self, zone: Option<&'a Text>) -> Option<&'a str> {
        match zone.filter(|zone| self.home.zone.as_ref() != Some(zone)) {
            Some(zone) => Some(self.domain_of(zone)),
            None => self.home.failure_domain.as_deref(),
        }
    }

    fn lies_in(&self, zone: &str, domain: &Text) -> bool {
        self.domain_of(zone) == domain
            && (self.naming != ZoneNaming::RegionAndDomain
                || self.region.is_none()
                || self.zone_of(domain) == zone)
    }

    /// Of a catalog's zones, those that can be used.
    pub fn zones(&self, offered: &[Text]) -> Vec<Option<Text>> {
        let home = &self.home.zone;
        if offered.is_empty()
            || self.failure_domains.as_ref().is_some_and(Vec::is_empty)
            || self.is_pinned && home.is_none()
        {
            return vec![home.clone()];
        }
        let is_ours = |zone: &&Text| match &self.failure_domains {
            _ if self.is_pinned => home.as_ref() == Some(zone),
            Some(domains) => domains.iter().any(|domain| self.lies_in(zone, domain)),
            None => true,
        };
        offered.iter().filter(is_ours).cloned().map(Some).collect()
    }
}
