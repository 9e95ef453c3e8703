//! The kinds of devices and gangs. Most clusters use none of them, so they are watched only once
//! another object shows that they matter.

use karpenter_capi_core::{api::kind::Kind, capi::NotReady, state::fact::Row};

use crate::{
    protocol::Effect,
    view::{Change, View},
};

impl View {
    /// Starts the watches that the change calls for.
    pub fn watch_on_demand(&mut self, change: Change) -> Vec<Effect> {
        let kinds = match change.new {
            Some(Row::DeviceClass(_)) => Kind::OF_DEVICES.to_vec(),
            Some(Row::Request(_)) => vec![Kind::PodTemplate],
            Some(Row::Pod(pod)) => pod.gangs().map(|gang| gang.kind).collect(),
            _ => Vec::new(),
        };
        kinds.into_iter().filter_map(|kind| self.watches.start(kind.into())).collect()
    }

    /// Whether such a watch has just started. A plan would take its objects to be missing.
    pub fn awaits_watch_on_demand(&self) -> bool {
        let mut kinds = Kind::ALL.iter().filter(|kind| kind.is_watched_on_demand());
        kinds.any(|kind| self.watches.awaits_answer(&(*kind).into()))
    }

    /// Fails if resource claims cannot be checked.
    pub fn sees_devices(&self) -> Result<(), NotReady> {
        let mut watched = Kind::OF_DEVICES.into_iter().filter(|it| self.watches.has(&(*it).into()));
        watched.try_for_each(|kind| self.sees(kind))
    }

    /// Fails if a device, a booking or a running gang could be overlooked. A kind that we have never
    /// been allowed to list holds up only a cluster whose pods use it.
    pub(super) fn sees_devices_and_gangs(&self) -> Result<(), NotReady> {
        if !self.index.devices.classes.is_empty() {
            self.sees_devices()?;
        }
        for kind in Kind::OF_GANGS {
            if self.watches.has_listed(&kind.into()) && kind == Kind::ProvisioningRequest
                || self.index.gangs.has_members_of(kind)
            {
                self.sees(kind)?;
            }
        }
        if self.index.open_requests().next().is_some() {
            self.sees(Kind::PodTemplate)?;
        }
        Ok(())
    }
}
