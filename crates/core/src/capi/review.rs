//! A blueprint's aspects one by one. Resolving it stops at the first obstacle, which would hide the others.

use super::{
    NotReady,
    azure::{self, cloud_provider::ConfigFile},
    blueprint::{check_secrets, machine_spec},
    cluster::Cluster,
    sources::Sources,
};
use crate::{api::node_class::NodeClassSpec, model::Text};

pub struct Review {
    /// Empty for the cluster's default one. `None` outside Azure.
    pub subnet: Option<Result<Text, NotReady>>,
    pub secrets: Result<(), NotReady>,
    pub cloud_configs: Vec<ConfigFile>,
}

impl Review {
    /// `None` without both templates.
    pub fn of<'a>(
        sources: &Sources<'a>,
        class: &NodeClassSpec,
        cluster: Cluster<'a>,
    ) -> Option<Self> {
        let (template, bootstrap) = sources.templates(cluster).ok()?;
        let machine = machine_spec(template, class);
        let network =
            cluster.infrastructure().ok().filter(|_| template.kind == azure::TEMPLATE_KIND);
        Some(Self {
            subnet: network.map(|network| {
                azure::check_subnet(machine, template, network).map(|()| machine.subnet())
            }),
            secrets: check_secrets(sources, cluster, bootstrap).map(drop),
            cloud_configs: ConfigFile::all_in(bootstrap, bootstrap.template_spec()),
        })
    }
}
