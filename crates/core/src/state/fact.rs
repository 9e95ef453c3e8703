//! From an object on the wire to the row that we keep of it.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};

use super::{
    buffer::PodModel,
    controller::Controller,
    pod::PodRow,
    volumes::{ClassRow, VolumeClaimRow, VolumeRow},
};
use crate::{
    api::{
        buffer::{BufferSpec, BufferStatus},
        catalog::{CatalogSpec, CatalogStatus},
        condition::Truth,
        controller::{Job, Replicated},
        kind::{GroupKind, Kind, Source},
        meta::{Lenient, Meta, MetaOnly, Object, Version},
        node::{Node, NodeCondition},
        node_claim::{NodeClaimSpec, NodeClaimStatus},
        node_class::{NodeClassSpec, NodeClassStatus},
        node_pool::{NodePoolSpec, NodePoolStatus},
        overlay::{OverlaySpec, OverlayStatus},
        pod::{Pod, PodTemplate},
        storage::{self, AttachmentSpec},
        workload::{DisruptionBudget, PodMaker, Selecting, Workload},
    },
    capi::{
        inventory::Document,
        machine::{InfrastructureMachine, Machine},
    },
    model::{
        FieldError, Text, keys,
        labels::{Labels, Selector},
        names::{NamespacedName, ProviderId},
        pod::{Identity, Shape},
        quantity::{Amount, Resources},
        taint::Taint,
    },
};

pub type Pool = Object<NodePoolSpec, NodePoolStatus>;
pub type Claim = Object<NodeClaimSpec, NodeClaimStatus>;
pub type Class = Lenient<NodeClassSpec, NodeClassStatus>;
pub type Catalog = Object<CatalogSpec, CatalogStatus>;
pub type Buffer = Object<BufferSpec, BufferStatus>;
pub type OverlayRow = Object<OverlaySpec, OverlayStatus>;

#[derive(Clone, Debug, PartialEq)]
pub struct NodeRow {
    pub metadata: Meta,
    /// In the form to compare by.
    pub provider_id: Option<ProviderId>,
    pub provider_id_as_written: ProviderId,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    pub is_ready: bool,
    pub conditions: Box<[NodeCondition]>,
    pub capacity: Resources,
    pub allocatable: Resources,
}

impl From<Node> for NodeRow {
    fn from(Node { mut metadata, spec, status }: Node) -> Self {
        metadata.annotations.retain(|key, _| {
            keys::in_domain(key, "karpenter.sh")
                || keys::in_domain(key, "x-k8s.io")
                || key == keys::SCALE_DOWN_DISABLED
        });
        Self {
            metadata,
            provider_id: Some(spec.provider_id.normalized()).filter(|id| !id.is_empty()),
            provider_id_as_written: spec.provider_id,
            taints: spec.taints,
            is_cordoned: spec.unschedulable,
            is_ready: status
                .conditions
                .iter()
                .any(|it| it.type_ == "Ready" && it.status == Truth::True),
            conditions: status.conditions.into(),
            allocatable: if status.allocatable.is_empty() {
                status.capacity.clone()
            } else {
                status.allocatable
            },
            capacity: status.capacity,
        }
    }
}

impl NodeRow {
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    pub fn condition(&self, type_: &str) -> Option<&NodeCondition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// When it last became Ready, or ceased to be.
    pub fn readiness_changed_at(&self) -> Option<Timestamp> {
        Some(self.condition("Ready")?.last_transition_time.as_ref()?.0)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Daemon {
    pub identity: Arc<Identity>,
    pub shape: Arc<Shape>,
}

impl Daemon {
    pub fn of(namespace: &str, mut template: PodTemplate) -> Self {
        template.spec.default_requests();
        let identity = Identity { namespace: namespace.into(), labels: template.metadata.labels };
        let shape = super::shape::shape(&identity, &template.spec, &Default::default());
        Self { identity: Arc::new(identity), shape: Arc::new(shape) }
    }
}

/// A PodDisruptionBudget.
#[derive(Clone, Debug, PartialEq)]
pub struct Pdb {
    pub selector: Option<Selector>,
    pub disruptions_allowed: usize,
    pub desired_healthy: usize,
    pub never_allows: bool,
    pub lets_unhealthy_go: bool,
}

impl From<&DisruptionBudget> for Pdb {
    fn from(DisruptionBudget { spec, status, .. }: &DisruptionBudget) -> Self {
        Self {
            selector: spec.selector.clone(),
            disruptions_allowed: status.disruptions_allowed.try_into().unwrap_or(0),
            desired_healthy: status.desired_healthy.try_into().unwrap_or(0),
            never_allows: spec
                .max_unavailable
                .as_ref()
                .is_some_and(|most| *most == 0 || *most == "0%")
                || spec.min_available.as_ref().is_some_and(|least| *least == "100%"),
            lets_unhealthy_go: spec.unhealthy_pod_eviction_policy == "AlwaysAllow",
        }
    }
}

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
    StorageClass(ClassRow),
    VolumeLimits(Resources),
    Attachment(AttachmentSpec),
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

#[derive(Clone, Debug)]
pub struct Fact {
    pub key: NamespacedName,
    pub version: Version,
    pub row: Row,
}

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
            let (key, version) = (metadata.namespaced_name(), metadata.resource_version);
            Ok(Self { key, version, row: Row::Malformed(Box::new(metadata), error) })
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
                return Ok(row!(|it: PodMaker| Row::PodModel(*kind, pod_model(it))));
            }
            Source::Infrastructure(_) => {
                return Ok(row!(|it: Document| Row::Infrastructure(Box::new(it.into()))));
            }
            Source::Management(kind) if *kind == GroupKind::machine() => {
                return Ok(row!(|it: Document| Row::Machine(Box::new(it.into()))));
            }
            Source::Management(kind) if *kind == GroupKind::event() => {
                return Ok(row!(|it: Warning| Row::Warning(
                    it.last_timestamp.unwrap_or_default(),
                    it.message
                )));
            }
            Source::Management(_) => {
                return Ok(row!(|it: Document| Row::Document(Arc::new(it.without_volatile_status()))));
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
            Kind::PodTemplate => row!(|it: PodMaker| Row::PodModel(kind, pod_model(it))),
            Kind::Pod => row!(|it: Pod| Row::Pod((&it).into())),
            Kind::Node => row!(|it: Node| Row::Node(Box::new(it.into()))),
            Kind::Namespace => row!(|it: MetaOnly| Row::Namespace(Box::new(it.metadata))),
            Kind::DaemonSet => {
                row!(|it: Workload| Row::Daemon(Daemon::of(
                    &it.metadata.namespace,
                    it.spec.template.unwrap_or_default()
                )))
            }
            Kind::PodDisruptionBudget => row!(|it: DisruptionBudget| Row::Pdb((&it).into())),
            Kind::PersistentVolumeClaim => {
                row!(|it: storage::VolumeClaim| Row::VolumeClaim(it.into()))
            }
            Kind::PersistentVolume => row!(|it: storage::PersistentVolume| Row::Volume(it.into())),
            Kind::StorageClass => row!(|it: storage::StorageClass| Row::StorageClass(it.into())),
            Kind::CSINode => row!(|it: storage::CsiNode| Row::VolumeLimits(volume_limits(it))),
            Kind::VolumeAttachment => {
                row!(|it: storage::VolumeAttachment| Row::Attachment(it.spec))
            }
            Kind::Service => {
                row!(|it: Lenient<Selecting<Labels>>| Row::Service(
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
                    Controller::of_replicas(it, |it| it).into()
                ))
            }
            Kind::Job => row!(|it: Job| Row::Controller(kind, Controller::of_job(it).into())),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Warning {
    metadata: Meta,
    last_timestamp: Option<Text>,
    message: String,
}

fn pod_model(PodMaker { metadata, spec, template }: PodMaker) -> PodModel {
    let replicas = if template.is_some() { 0 } else { spec.replicas.unwrap_or(1) };
    PodModel::new(
        &metadata.namespace,
        template.or(spec.template).unwrap_or_default(),
        replicas,
        metadata.generation,
    )
}

/// Once a size is chosen, the list of hundreds of others would be most of our memory.
fn without_fallbacks(mut claim: Claim) -> Claim {
    if claim.metadata.labels.contains(keys::INSTANCE_TYPE) {
        claim.spec.requirements.retain(|requirement| requirement.key != keys::INSTANCE_TYPE);
    }
    claim
}

fn volume_limits(node: storage::CsiNode) -> Resources {
    let drivers = node.spec.drivers.into_iter().flatten();
    drivers
        .filter_map(|driver| Some((driver.name, Amount::units(driver.allocatable.count?))))
        .collect()
}
