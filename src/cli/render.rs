//! `karpenter-capi render`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, anyhow, bail};
use clap::Args;
use karpenter_capi_core::{
    api::catalog::CapacityType,
    capi::{blueprint::Blueprint, cluster::Cluster, render::Launch},
    catalog::{InstanceType, Offering, ProspectiveNode},
    model::{
        brief_list,
        names::{NamespacedName, Uid, machine_name, suffixed},
        taint,
    },
    state::{
        manifest::{InputError, Loaded, Setting},
        pools::PoolView,
    },
};
use serde_json::json;

use super::{ManifestFormat, files, print_manifest, tell};

/// Only a server can give the real ones.
const PLACEHOLDER_UID: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi render -f examples/cluster.yaml examples/nodepool.yaml --instance-type Standard_D8s_v5")]
pub struct Arguments {
    /// The cluster's templates, a NodeClass and a NodePool: files, folders, or - for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1.., required = true)]
    files: Vec<PathBuf>,
    /// The size, such as Standard_D8s_v5 [default: the template's own].
    #[arg(long, value_name = "SIZE")]
    instance_type: Option<String>,
    /// The zone as Nodes are labelled, such as westeurope-2 [default: the size's first].
    #[arg(long)]
    zone: Option<String>,
    /// on-demand, spot or reserved [default: on-demand, unless the size has only one].
    #[arg(long, value_name = "TYPE")]
    capacity_type: Option<CapacityType>,
    /// The NodePool to launch from [default: the first in the files].
    #[arg(long, value_name = "NAME")]
    node_pool: Option<String>,
    /// The Cluster, if the files hold several.
    #[arg(long, value_name = "NAMESPACE/NAME")]
    cluster: Option<NamespacedName>,
    /// The form of the output.
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: ManifestFormat,
}

impl Arguments {
    fn find_in<'a>(
        &self,
        blueprint: &'a Blueprint,
    ) -> anyhow::Result<(&'a Blueprint, &'a InstanceType, &'a Offering)> {
        let size = self
            .instance_type
            .as_deref()
            .or(blueprint.own_size())
            .context("name a size with --instance-type")?;
        if let Some(reason) = blueprint.menu.left_out.get(size) {
            bail!("{size} cannot boot {}: {reason}", blueprint.infrastructure.title());
        }
        let instance_types = &blueprint.menu.instance_types;
        let instance_type = instance_types.iter().find(|it| it.name == size).ok_or_else(|| {
            let similar = instance_types.iter().find(|it| it.name.eq_ignore_ascii_case(size));
            match (similar, instance_types.as_slice()) {
                (None, [only]) => anyhow!(
                    "{} has only the size {}; a NodeClass with a catalogRef has more",
                    blueprint.name(),
                    only.name
                ),
                _ => anyhow!(
                    "the catalog has no size {size} in this region{}",
                    similar.map_or(String::new(), |it| format!("; write {}", it.name))
                ),
            }
        })?;
        let mut types = instance_type.offerings.iter().map(|offering| offering.capacity_type);
        let only = types.next().filter(|first| types.all(|other| other == *first));
        let capacity_type = self.capacity_type.or(only).unwrap_or(CapacityType::OnDemand);
        let offered = || {
            instance_type
                .offerings
                .iter()
                .filter(|offering| offering.capacity_type == capacity_type)
        };
        offered()
            .next()
            .with_context(|| format!("{size} is not offered as {capacity_type} in this region"))?;
        let offering = offered().find(|offering| {
            self.zone.is_none() || offering.zone.as_deref() == self.zone.as_deref()
        });
        let offering = offering.with_context(|| {
            match brief_list(offered().filter_map(|offering| offering.zone.as_ref())) {
                zones if zones.is_empty() => {
                    format!("{size} runs outside every zone in this region; leave out --zone")
                }
                zones => format!(
                    "{size} is not offered in zone {}; choose from {zones}",
                    self.zone.as_deref().unwrap_or_default()
                ),
            }
        })?;
        Ok((blueprint, instance_type, offering))
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let mut manifests = files::read(&arguments.files)?;
    let first_pool = manifests.first_pool.take();
    let Loaded { mut index, cluster, warnings } =
        manifests.load(&Setting { cluster: arguments.cluster.clone(), region: None })?;
    let missing = |what: &str| InputError(format!("the files hold no {what}; add it with -f"));
    let cluster = cluster.ok_or_else(|| missing("Cluster"))?;
    index.offers.substitute = None;
    let name = arguments.node_pool.as_deref().or(first_pool.as_deref());
    let name = name.ok_or_else(|| missing("NodePool (`karpenter-capi init` prints one)"))?;
    let pool = index.pools.get(name).ok_or_else(|| missing(&format!("NodePool {name}")))?;
    let class = index
        .ready_class(&pool.spec.template.spec.node_class_ref)
        .map_err(|it| InputError(format!("NodePool {name}: {it}")))?;
    warnings.iter().for_each(|warning| tell("warning", warning));

    let found = class
        .blueprints
        .iter()
        .map(|blueprint| arguments.find_in(blueprint))
        .reduce(|first, next| first.or_else(|error| next.or(Err(error))));
    let (blueprint, instance_type, offering) =
        found.context("the NodeClass has no blueprint")??;
    let view = PoolView::of(pool, &[], Default::default());
    let mut given = blueprint.menu.labels.clone();
    given.overlay(&view.labels);
    let uid = Uid::from(PLACEHOLDER_UID);
    let mut launch = Launch {
        blueprint,
        name: machine_name(&cluster, name, &uid, blueprint.name_form()),
        claim: suffixed(name, 0).as_str().into(),
        claim_uid: uid.clone(),
        instance_type,
        offering,
        labels: ProspectiveNode { given: &given, instance_type, offering }.labels(),
        taints: view.taints,
    };
    launch.taints.extend(view.startup_taints);
    taint::merge(&mut launch.taints, &blueprint.menu.taints);
    launch.check_not_adoptable(Cluster::find(&index.inventory, &cluster)?)?;
    let mut machine = launch.machine();
    if machine["metadata"]["ownerReferences"][0]["uid"] == "" {
        machine["metadata"]["ownerReferences"][0]["uid"] = PLACEHOLDER_UID.into();
    }
    let items =
        [machine, launch.infrastructure(&uid), launch.bootstrap(&uid, launch.cloud_config())];
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    print_manifest(&list, arguments.output)?;
    Ok(ExitCode::SUCCESS)
}
