//! How the simulated cloud behaves: which VMs it refuses, and how long the others take to boot.

use std::{ops::Range, time::Duration};

use json_patch::merge;
use karpenter_capi_core::{
    api::catalog::InstanceTypeSpec,
    capi::inventory::text,
    catalog::listing::Listing,
    model::{FieldError, keys},
    state::fact::typed,
};
use serde_json::{Value, json};

use crate::{Denial, Shortfall, VmRequest, kubelet};

/// The kinds of a Machine's two children.
#[derive(Clone, Copy)]
pub struct Kinds {
    pub machine: &'static str,
    pub config: &'static str,
}

impl Kinds {
    pub const AZURE: Self = Self { machine: "AzureMachine", config: "KubeadmConfig" };
}

#[derive(Clone)]
pub struct CloudSettings {
    pub kinds: Kinds,
    /// The Cluster whose Machines are simulated, if the management cluster has several.
    pub cluster: Option<String>,
    /// How many VMs can be booting at once. CAPZ has no such limit.
    pub concurrency: usize,
    pub boot_time: Range<Duration>,
    /// How long before its providerID is reported a VM's Node registers.
    pub node_lead: Duration,
    pub shortfalls: Vec<Shortfall>,
    pub nodes_join: bool,
    /// Azure throttles CAPZ's first poll of each VM's creation.
    pub polls_fail: bool,
    /// The extensions in a template's `vmExtensions` fail.
    pub extensions_fail: bool,
    pub quirks: Quirks,
    pub region: String,
    /// Instance types from a catalog. Any other is looked up in the built-in catalog.
    pub sizes: Vec<InstanceTypeSpec>,
    pub seed: u64,
}

/// What new nodes have that no template or DaemonSet shows.
#[derive(Clone, Default)]
pub struct Quirks {
    /// The image starts a static pod that requests this much CPU, in thousandths.
    pub static_pod_cpu: Option<i64>,
    /// An agent puts a NoSchedule taint with this key on the Node.
    pub taint: Option<&'static str>,
    /// The Node never becomes Ready, as when its network plugin is missing.
    pub is_never_ready: bool,
}

/// If the object is a NodeClass without images, gives it one that boots on every amd64 size.
pub fn boot_on_any_size(object: &mut Value) {
    if object["kind"] == keys::NODE_CLASS_KIND && object["spec"]["images"].is_null() {
        let image = json!({
            "architecture": "amd64",
            "hyperVGenerations": [1, 2],
            "diskControllers": ["SCSI", "NVMe"],
        });
        merge(object, &json!({"spec": {"images": [image]}}));
    }
}

impl CloudSettings {
    /// Offers the sizes of the InstanceCatalogs among the objects, in the region of their zones.
    pub fn offer_catalogs(&mut self, objects: &[Value]) -> Result<(), FieldError> {
        for catalog in objects.iter().filter(|object| object["kind"] == "InstanceCatalog") {
            let listing = Listing::of(&typed(&catalog["spec"])?)?;
            self.sizes.extend(listing.sizes.into_iter().map(|listed| listed.size));
        }
        let offerings = self.sizes.iter().flat_map(|size| &size.offerings);
        let first_zone = offerings.flat_map(|offering| &offering.zones).next();
        if let Some((region, _)) = first_zone.and_then(|zone| zone.rsplit_once('-')) {
            self.region = region.into();
        }
        Ok(())
    }

    pub fn denial<'a>(
        &self,
        request: &VmRequest,
        running: impl Iterator<Item = &'a VmRequest> + Clone,
    ) -> Option<Denial> {
        self.shortfalls
            .iter()
            .find_map(|shortfall| shortfall.denies(request, running.clone(), &self.region))
    }
}

impl VmRequest {
    pub fn of(machine: &Value, infrastructure: &Value) -> Self {
        Self {
            size: kubelet::size_of(infrastructure).into(),
            zone: text(&machine["spec"]["failureDomain"]).map(Into::into),
            is_spot: infrastructure["spec"]["spotVMOptions"].is_object(),
        }
    }
}

impl Default for CloudSettings {
    fn default() -> Self {
        let boot_time = Duration::from_millis(300)..Duration::from_millis(1500);
        Self {
            concurrency: usize::MAX,
            polls_fail: false,
            extensions_fail: false,
            quirks: Quirks::default(),
            boot_time,
            node_lead: Duration::ZERO,
            shortfalls: Vec::new(),
            kinds: Kinds::AZURE,
            cluster: None,
            nodes_join: true,
            region: "westeurope".into(),
            sizes: Vec::new(),
            seed: 0,
        }
    }
}
