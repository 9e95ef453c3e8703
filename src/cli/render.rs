//! `karpenter-capi render`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, bail};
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

use super::{
    files,
    output::{ManifestFormat, print_manifest, print_warnings},
};

/// Stands in for the UIDs, which only an API server can assign.
const PLACEHOLDER_UID: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Args)]
#[command(after_help = "Examples:
  karpenter-capi render -f examples/cluster.yaml examples/nodepool.yaml \
--instance-type Standard_D8s_v5")]
pub struct Arguments {
    /// The manifests of the cluster's templates, a NodeClass and a NodePool. Each is a file, a
    /// folder, or - for standard input.
    #[arg(short = 'f', long = "filename", value_name = "FILE", num_args = 1.., required = true)]
    files: Vec<PathBuf>,
    /// The instance type, such as Standard_D8s_v5 [default: the one in the template].
    #[arg(long, value_name = "SIZE")]
    instance_type: Option<String>,
    /// The zone, written as in a Node's label, such as westeurope-2 [default: the instance type's
    /// first zone].
    #[arg(long)]
    zone: Option<String>,
    /// The capacity type, which is on-demand, spot or reserved [default: on-demand, unless the
    /// instance type is offered as only one other].
    #[arg(long, value_name = "TYPE")]
    capacity_type: Option<CapacityType>,
    /// The NodePool to launch from [default: the first in the files].
    #[arg(long, value_name = "NAME")]
    node_pool: Option<String>,
    /// The Cluster to use, if the files hold several.
    #[arg(long, value_name = "NAMESPACE/NAME")]
    cluster: Option<NamespacedName>,
    /// The output format.
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: ManifestFormat,
}

/// What one launch is made from.
type Choice<'a> = (&'a Blueprint, &'a InstanceType, &'a Offering);

impl Arguments {
    fn find_instance_type<'a>(&self, blueprint: &'a Blueprint) -> anyhow::Result<&'a InstanceType> {
        let Some(size) = self.instance_type.as_deref().or(blueprint.template_size()) else {
            bail!("name a size with --instance-type");
        };
        if let Some(reason) = blueprint.instance_type_set.left_out.get(size) {
            bail!("{size} cannot boot {}: {reason}", blueprint.infrastructure.title());
        }
        let instance_types = &blueprint.instance_type_set.instance_types;
        if let Some(found) = instance_types.iter().find(|it| it.name == size) {
            return Ok(found);
        }
        if let Some(similar) = instance_types.iter().find(|it| it.name.eq_ignore_ascii_case(size)) {
            bail!("the catalog has no size {size} in this region; write {}", similar.name);
        }
        if let [only] = instance_types.as_slice() {
            bail!(
                "{} has only the size {}; a NodeClass with a catalogRef has more",
                blueprint.name(),
                only.name
            );
        }
        bail!("the catalog has no size {size} in this region")
    }

    fn find_offering<'a>(&self, instance_type: &'a InstanceType) -> anyhow::Result<&'a Offering> {
        let size = &instance_type.name;
        let capacity_type = self
            .capacity_type
            .or(only_capacity_type(instance_type))
            .unwrap_or(CapacityType::OnDemand);
        let offerings: Vec<_> = instance_type
            .offerings
            .iter()
            .filter(|offering| offering.capacity_type == capacity_type)
            .collect();
        let Some(first) = offerings.first() else {
            bail!("{size} is not offered as {capacity_type} in this region");
        };
        let Some(zone) = self.zone.as_deref() else { return Ok(first) };
        if let Some(found) = offerings.iter().find(|it| it.zone.as_deref() == Some(zone)) {
            return Ok(found);
        }
        let zones = brief_list(offerings.iter().filter_map(|offering| offering.zone.as_ref()));
        if zones.is_empty() {
            bail!("{size} runs outside every zone in this region; leave out --zone");
        }
        bail!("{size} is not offered in zone {zone}; choose from {zones}")
    }

    fn find_in<'a>(&self, blueprint: &'a Blueprint) -> anyhow::Result<Choice<'a>> {
        let instance_type = self.find_instance_type(blueprint)?;
        Ok((blueprint, instance_type, self.find_offering(instance_type)?))
    }
}

fn only_capacity_type(instance_type: &InstanceType) -> Option<CapacityType> {
    let (first, others) = instance_type.offerings.split_first()?;
    let is_only = others.iter().all(|other| other.capacity_type == first.capacity_type);
    is_only.then_some(first.capacity_type)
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
        .map_err(|error| InputError(format!("NodePool {name}: {error}")))?;
    print_warnings(&warnings);

    // The first blueprint that offers what was asked for is used. If none does, the error is that
    // of the first blueprint.
    let choices = || class.blueprints.iter().map(|blueprint| arguments.find_in(blueprint));
    let choice = choices().find(Result::is_ok).or_else(|| choices().next());
    let (blueprint, instance_type, offering) =
        choice.context("the NodeClass has no blueprint")??;
    let view = PoolView::of(pool, &[], Default::default());
    let mut given = blueprint.instance_type_set.labels.clone();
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
    taint::merge(&mut launch.taints, &blueprint.instance_type_set.taints);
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
