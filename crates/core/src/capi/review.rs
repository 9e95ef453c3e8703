//! Checks each part of a blueprint by itself. Resolving a blueprint stops at the first problem,
//! which would hide the others.

use super::{
    NotReady,
    azure::{self, cloud_provider::ConfigFile},
    blueprint::machine_spec,
    cluster::Cluster,
    secrets::check_secrets,
    sources::Sources,
};
use crate::{api::node_class::NodeClassSpec, model::Text};

pub struct Review {
    /// The subnet's name, which is empty for the cluster's default subnet. It is `None` outside
    /// Azure.
    pub subnet: Option<Result<Text, NotReady>>,
    pub secrets: Result<(), NotReady>,
    pub cloud_configs: Vec<ConfigFile>,
}

impl Review {
    /// Returns `None` unless both templates are found.
    pub fn of<'a>(
        sources: &Sources<'a>,
        class: &NodeClassSpec,
        cluster: Cluster<'a>,
    ) -> Option<Self> {
        let (template, bootstrap) = sources.templates(cluster).ok()?;
        let machine = machine_spec(template, class);
        let mut subnet = None;
        if template.kind == azure::TEMPLATE_KIND
            && let Ok(infrastructure) = cluster.infrastructure()
        {
            let checked = azure::check_subnet(machine, template, infrastructure);
            subnet = Some(checked.map(|()| machine.subnet()));
        }
        Some(Self {
            subnet,
            secrets: check_secrets(sources, cluster, bootstrap).map(|_| ()),
            cloud_configs: ConfigFile::all_in(bootstrap, bootstrap.template_spec()),
        })
    }
}
