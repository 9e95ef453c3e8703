//! From an object on the wire to the row that we keep of it.

use std::sync::Arc;

use serde::{Deserialize, Deserializer};

pub use super::rows::{CsiNodeRow, Daemon, NodeRow, Pdb};
use super::{
    buffer::PodModel,
    controller::Controller,
    devices::{DeviceClassRow, ResourceClaimRow, SliceRow},
    pod::PodRow,
    volumes::{StorageClassRow, VolumeClaimRow, VolumeRow},
};
use crate::{
    api::{
        buffer::{BufferSpec, BufferStatus},
        catalog::{CatalogSpec, CatalogStatus},
        controller::{Job, Replicated},
        devices::{
            ClaimTemplateSpec, DeviceClaim, DeviceClassSpec, ResourceClaimSpec,
            ResourceClaimStatus, ResourceSliceSpec,
        },
        gangs::{PodGroupSpec, RequestSpec, RequestStatus},
        kind::{GroupKind, Kind, Source},
        meta::{Lenient, Meta, MetaOnly, Object, Version},
        node::Node,
        node_claim::{NodeClaimSpec, NodeClaimStatus},
        node_class::{NodeClassSpec, NodeClassStatus},
        node_pool::{NodePoolSpec, NodePoolStatus},
        overlay::{OverlaySpec, OverlayStatus},
        pod::Pod,
        storage::{self, AttachmentSpec},
        workload::{DisruptionBudget, PodTemplateSource, SelectorSpec, Workload},
    },
    capi::{
        inventory::Document,
        machine::{InfrastructureMachine, Machine},
    },
    model::{
        FieldError, Text, keys,
        labels::{Labels, Selector},
        names::NamespacedName,
    },
};

pub type Pool = Object<NodePoolSpec, NodePoolStatus>;
pub type Claim = Object<NodeClaimSpec, NodeClaimStatus>;
pub type Class = Lenient<NodeClassSpec, NodeClassStatus>;
pub type Catalog = Object<CatalogSpec, CatalogStatus>;
pub type Buffer = Object<BufferSpec, BufferStatus>;
pub type PodGroup = Lenient<PodGroupSpec>;
pub type Request = Object<RequestSpec, RequestStatus>;
pub type OverlayRow = Object<OverlaySpec, OverlayStatus>;

/// What is kept of one object.
#[derive(Clone, Debug)]
pub enum Row {
    Pool(Box<Pool>),
    Claim(Box<Claim>),
    Class(Box<Class>),
    Catalog(Box<Catalog>),
    Overlay(Box<OverlayRow>),
    Buffer(Box<Buffer>),
    PodModel(Kind, PodModel),
    Pod(PodRow),
    Node(Box<NodeRow>),
    Namespace(Box<Meta>),
    Daemon(Daemon),
    Pdb(Pdb),
    VolumeClaim(VolumeClaimRow),
    Volume(VolumeRow),
    StorageClass(StorageClassRow),
    CsiNode(CsiNodeRow),
    Attachment(AttachmentSpec),
    DeviceClass(DeviceClassRow),
    ResourceClaimTemplate(Arc<DeviceClaim>),
    ResourceClaim(Box<ResourceClaimRow>),
    ResourceSlice(Box<SliceRow>),
    PodGroup(Kind, Box<PodGroup>),
    Request(Box<Request>),
    /// A Service's selector.
    Service(Selector),
    Controller(Kind, Box<Controller>),
    Document(Arc<Document>),
    Machine(Box<Machine>),
    Infrastructure(Box<InfrastructureMachine>),
    Metadata(Box<Meta>),
    /// An Event's time and message.
    Warning(Text, String),
    /// An object that exists but cannot be understood. Whatever was known of it stays.
    Malformed(Box<Meta>, FieldError),
}

/// One version of one object.
#[derive(Clone, Debug)]
pub struct Fact {
    pub key: NamespacedName,
    pub version: Version,
    pub row: Row,
}

/// Deserializes an object. An error names the field that it is in.
pub fn typed<'de, T: Deserialize<'de>>(
    object: impl Deserializer<'de> + Clone,
) -> Result<T, FieldError> {
    // Tracking the path is slow, so it is done only to explain a failure.
    T::deserialize(object.clone()).or_else(|_| {
        serde_path_to_error::deserialize(object)
            .map_err(|error| FieldError::new(error.path().to_string(), error.inner()))
    })
}

impl Fact {
    /// Fails only if the object has no readable metadata.
    pub fn read<'de>(
        source: &Source,
        object: impl Deserializer<'de> + Clone,
    ) -> Result<Self, FieldError> {
        Self::read_strictly(source, object.clone()).or_else(|error| {
            let MetaOnly { metadata } = typed(object)?;
            Ok(Self {
                key: metadata.namespaced_name(),
                version: metadata.resource_version,
                row: Row::Malformed(Box::new(metadata), error),
            })
        })
    }

    pub fn read_strictly<'de>(
        source: &Source,
        object: impl Deserializer<'de> + Clone,
    ) -> Result<Self, FieldError> {
        macro_rules! row {
            (|$it:ident: $type:ty| $row:expr) => {{
                let mut $it: $type = typed(object)?;
                $it.metadata.annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
                Self {
                    key: $it.metadata.namespaced_name(),
                    version: $it.metadata.resource_version,
                    row: $row,
                }
            }};
        }
        let kind = match source {
            Source::Workload(kind) => *kind,
            Source::PodModel(kind) => {
                return Ok(row!(|it: PodTemplateSource| Row::PodModel(*kind, pod_model(it))));
            }
            Source::Infrastructure(_) => {
                return Ok(row!(|it: Document| Row::Infrastructure(Box::new(it.into()))));
            }
            Source::Management(kind) if *kind == GroupKind::machine() => {
                return Ok(row!(|it: Document| Row::Machine(Box::new(it.into()))));
            }
            Source::Management(kind) if *kind == GroupKind::event() => {
                return Ok(row!(|it: WarningEvent| Row::Warning(
                    it.last_timestamp.unwrap_or_default(),
                    it.message
                )));
            }
            Source::Management(_) => {
                return Ok(row!(|it: Document| Row::Document(Arc::new(
                    it.without_volatile_status()
                ))));
            }
            Source::Confidential(_) | Source::Crds => {
                return Ok(row!(|it: MetaOnly| Row::Metadata(Box::new(it.metadata))));
            }
        };
        Ok(match kind {
            Kind::NodePool => row!(|it: Pool| Row::Pool(Box::new(it))),
            Kind::NodeClaim => row!(|it: Claim| Row::Claim(Box::new(without_fallbacks(it)))),
            Kind::NodeOverlay => row!(|it: OverlayRow| Row::Overlay(Box::new(it))),
            Kind::ClusterAPINodeClass => row!(|it: Class| Row::Class(Box::new(it))),
            Kind::InstanceCatalog => row!(|it: Catalog| Row::Catalog(Box::new(it))),
            Kind::CapacityBuffer => row!(|it: Buffer| Row::Buffer(Box::new(it))),
            Kind::PodTemplate => row!(|it: PodTemplateSource| Row::PodModel(kind, pod_model(it))),
            Kind::Pod => row!(|it: Pod| Row::Pod((&it).into())),
            Kind::Node => row!(|it: Node| Row::Node(Box::new(it.into()))),
            Kind::Namespace => row!(|it: MetaOnly| Row::Namespace(Box::new(it.metadata))),
            Kind::DaemonSet => {
                row!(|it: Workload| Row::Daemon(Daemon::of_daemon_set(
                    &it.metadata,
                    it.spec.template.unwrap_or_default()
                )))
            }
            Kind::PodDisruptionBudget => row!(|it: DisruptionBudget| Row::Pdb((&it).into())),
            Kind::PersistentVolumeClaim => {
                row!(|it: storage::VolumeClaim| Row::VolumeClaim(it.into()))
            }
            Kind::PersistentVolume => row!(|it: storage::PersistentVolume| Row::Volume(it.into())),
            Kind::StorageClass => row!(|it: storage::StorageClass| Row::StorageClass(it.into())),
            Kind::CSINode => row!(|it: storage::CsiNode| Row::CsiNode(it.into())),
            Kind::VolumeAttachment => {
                row!(|it: storage::VolumeAttachment| Row::Attachment(it.spec))
            }
            Kind::DeviceClass => {
                row!(|it: Lenient<DeviceClassSpec>| Row::DeviceClass(DeviceClassRow {
                    created: it.metadata.created(),
                    spec: it.spec
                }))
            }
            Kind::ResourceClaimTemplate => {
                row!(|it: Object<ClaimTemplateSpec>| Row::ResourceClaimTemplate(
                    it.spec.spec.devices.into()
                ))
            }
            Kind::ResourceClaim => {
                row!(|it: Lenient<ResourceClaimSpec, ResourceClaimStatus>| Row::ResourceClaim(
                    Box::new(it.into())
                ))
            }
            Kind::ResourceSlice => {
                row!(|it: Object<ResourceSliceSpec>| Row::ResourceSlice(Box::new(it.spec.into())))
            }
            Kind::PodGroup | Kind::VolcanoPodGroup => {
                row!(|it: PodGroup| Row::PodGroup(kind, Box::new(it)))
            }
            Kind::ProvisioningRequest => row!(|it: Request| Row::Request(Box::new(it))),
            Kind::Service => {
                row!(|it: Lenient<SelectorSpec<Labels>>| Row::Service(
                    it.spec.selector.map(Selector::of).unwrap_or_default()
                ))
            }
            Kind::ReplicationController => {
                row!(|it: Replicated<Labels>| Row::Controller(
                    kind,
                    Controller::of_replicas(it, Selector::of).into()
                ))
            }
            Kind::Deployment | Kind::ReplicaSet | Kind::StatefulSet => {
                row!(|it: Replicated<Selector>| Row::Controller(
                    kind,
                    Controller::of_replicas(it, |selector| selector).into()
                ))
            }
            Kind::Job => row!(|it: Job| Row::Controller(kind, Controller::of_job(it).into())),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WarningEvent {
    metadata: Meta,
    last_timestamp: Option<Text>,
    message: String,
}

fn pod_model(PodTemplateSource { metadata, spec, template }: PodTemplateSource) -> PodModel {
    let replicas = if template.is_some() { 0 } else { spec.replicas.unwrap_or(1) };
    PodModel::new(
        &metadata.namespace,
        template.or(spec.template).unwrap_or_default(),
        replicas,
        metadata.generation,
    )
}

/// Once an instance type is chosen, the list of hundreds of others would be most of our memory.
fn without_fallbacks(mut claim: Claim) -> Claim {
    if claim.metadata.labels.contains(keys::INSTANCE_TYPE) {
        claim.spec.requirements.retain(|requirement| requirement.key != keys::INSTANCE_TYPE);
    }
    claim
}
