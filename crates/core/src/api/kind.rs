//! The kinds of object that we read and write.

use std::fmt;

use crate::model::{Text, keys};

pub const CAPI_GROUP: &str = "cluster.x-k8s.io";
pub const INFRASTRUCTURE_GROUP: &str = "infrastructure.cluster.x-k8s.io";
pub const BOOTSTRAP_GROUP: &str = "bootstrap.cluster.x-k8s.io";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupKind {
    pub group: Text,
    pub kind: Text,
}

impl GroupKind {
    pub fn new(group: &str, kind: &str) -> Self {
        Self { group: group.into(), kind: kind.into() }
    }

    pub fn from_api_version(api_version: &str, kind: &str) -> Self {
        Self::new(api_version.split_once('/').map_or("", |(group, _)| group), kind)
    }

    /// Reads `Kind.group`.
    pub fn parse(text: &str) -> Self {
        let (kind, group) = text.split_once('.').unwrap_or((text, ""));
        Self::new(group, kind)
    }

    pub fn cluster() -> Self {
        Self::new(CAPI_GROUP, "Cluster")
    }

    pub fn machine() -> Self {
        Self::new(CAPI_GROUP, "Machine")
    }

    pub fn secret() -> Self {
        Self::new("", "Secret")
    }

    pub fn lease() -> Self {
        Self::new("coordination.k8s.io", "Lease")
    }

    pub fn event() -> Self {
        Self::new("", "Event")
    }

    pub fn machine_set() -> Self {
        Self::new(CAPI_GROUP, "MachineSet")
    }

    pub fn machine_deployment() -> Self {
        Self::new(CAPI_GROUP, "MachineDeployment")
    }

    pub fn is_infrastructure_machine(&self) -> bool {
        self.group.split('.').any(|part| part == "infrastructure")
            && self.kind.ends_with("Machine")
            && self.kind.bytes().all(|b| b.is_ascii_alphanumeric())
    }

    /// The kind that a template of this kind is cloned into.
    pub fn of_clone(&self) -> Self {
        Self::new(&self.group, self.kind.strip_suffix("Template").unwrap_or(&self.kind))
    }
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.group.is_empty() {
            f.write_str(&self.kind)
        } else {
            write!(f, "{}.{}", self.kind, self.group)
        }
    }
}

macro_rules! workload_kinds {
    ($($kind:ident: $group:expr, $version:literal, $plural:literal;)*) => {
        /// A kind in the workload cluster. Each is read in one fixed API version.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(clippy::upper_case_acronyms, reason = "spelled as in Kubernetes")]
        pub enum Kind { $($kind),* }

        impl Kind {
            pub const ALL: &[Self] = &[$(Self::$kind),*];

            pub fn name(self) -> &'static str {
                if self == Self::VolcanoPodGroup {
                    return Self::PodGroup.name();
                }
                match self { $(Self::$kind => stringify!($kind)),* }
            }

            pub fn group(self) -> &'static str {
                match self { $(Self::$kind => $group),* }
            }

            pub fn version(self) -> &'static str {
                match self { $(Self::$kind => $version),* }
            }

            pub fn plural(self) -> &'static str {
                match self { $(Self::$kind => $plural),* }
            }
        }
    };
}

workload_kinds! {
    NodePool: "karpenter.sh", "v1", "nodepools";
    NodeClaim: "karpenter.sh", "v1", "nodeclaims";
    NodeOverlay: "karpenter.sh", "v1alpha1", "nodeoverlays";
    ClusterAPINodeClass: keys::GROUP, "v1alpha1", "clusterapinodeclasses";
    InstanceCatalog: keys::GROUP, "v1alpha1", "instancecatalogs";
    CapacityBuffer: "autoscaling.x-k8s.io", "v1beta1", "capacitybuffers";
    Pod: "", "v1", "pods";
    Node: "", "v1", "nodes";
    Namespace: "", "v1", "namespaces";
    DaemonSet: "apps", "v1", "daemonsets";
    PodDisruptionBudget: "policy", "v1", "poddisruptionbudgets";
    PersistentVolumeClaim: "", "v1", "persistentvolumeclaims";
    PersistentVolume: "", "v1", "persistentvolumes";
    StorageClass: "storage.k8s.io", "v1", "storageclasses";
    CSINode: "storage.k8s.io", "v1", "csinodes";
    VolumeAttachment: "storage.k8s.io", "v1", "volumeattachments";
    Service: "", "v1", "services";
    ReplicaSet: "apps", "v1", "replicasets";
    StatefulSet: "apps", "v1", "statefulsets";
    ReplicationController: "", "v1", "replicationcontrollers";
    Job: "batch", "v1", "jobs";
    Deployment: "apps", "v1", "deployments";
    PodTemplate: "", "v1", "podtemplates";
    DeviceClass: "resource.k8s.io", "v1", "deviceclasses";
    ResourceClaim: "resource.k8s.io", "v1", "resourceclaims";
    ResourceClaimTemplate: "resource.k8s.io", "v1", "resourceclaimtemplates";
    ResourceSlice: "resource.k8s.io", "v1", "resourceslices";
    ProvisioningRequest: "autoscaling.x-k8s.io", "v1", "provisioningrequests";
    PodGroup: "scheduling.x-k8s.io", "v1alpha1", "podgroups";
    VolcanoPodGroup: "scheduling.volcano.sh", "v1beta1", "podgroups";
}

impl Kind {
    /// The kinds that create a replacement for a pod that is evicted.
    pub const POD_CONTROLLERS: [Self; 5] = [
        Self::Deployment,
        Self::ReplicaSet,
        Self::StatefulSet,
        Self::ReplicationController,
        Self::Job,
    ];

    pub const OF_DEVICES: [Self; 4] =
        [Self::DeviceClass, Self::ResourceClaim, Self::ResourceClaimTemplate, Self::ResourceSlice];
    pub const OF_GANGS: [Self; 3] =
        [Self::ProvisioningRequest, Self::PodGroup, Self::VolcanoPodGroup];

    pub fn crd_name(self) -> String {
        format!("{}.{}", self.plural(), self.group())
    }

    pub fn find(wanted: &GroupKind) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|kind| kind.name() == wanted.kind && kind.group() == wanted.group)
    }

    pub fn api_version(self) -> String {
        if self.group().is_empty() {
            self.version().into()
        } else {
            format!("{}/{}", self.group(), self.version())
        }
    }

    pub fn is_namespaced(self) -> bool {
        matches!(
            self,
            Self::Pod
                | Self::DaemonSet
                | Self::PodDisruptionBudget
                | Self::PersistentVolumeClaim
                | Self::CapacityBuffer
                | Self::Service
                | Self::PodTemplate
                | Self::ResourceClaim
                | Self::ResourceClaimTemplate
        ) || Self::POD_CONTROLLERS.contains(&self)
            || Self::OF_GANGS.contains(&self)
    }

    /// Whether a cluster may lack this kind's CRD.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::NodeOverlay | Self::InstanceCatalog | Self::CapacityBuffer)
            || Self::OF_DEVICES.contains(&self)
            || Self::OF_GANGS.contains(&self)
    }

    /// Whether this kind is watched only once another object shows that the cluster uses it.
    pub fn is_watched_on_demand(self) -> bool {
        matches!(
            self,
            Self::PodTemplate
                | Self::ResourceClaim
                | Self::ResourceClaimTemplate
                | Self::ResourceSlice
                | Self::PodGroup
                | Self::VolcanoPodGroup
        )
    }
}

/// Something that can be listed, watched or written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Source {
    Workload(Kind),
    /// A workload kind that is read one object at a time, for the pods that it describes.
    PodModel(Kind),
    /// The workload cluster's CustomResourceDefinitions. Only the metadata of our own is read.
    Crds,
    /// A kind in the Cluster's namespace on the management server.
    Management(GroupKind),
    /// Our infrastructure machines. There are many, so only the fields that we need are kept.
    Infrastructure(GroupKind),
    /// A management kind that holds secrets. It is never watched, and only its metadata is read.
    Confidential(GroupKind),
}

impl Source {
    pub fn is_in_workload_cluster(&self) -> bool {
        matches!(self, Self::Workload(_) | Self::PodModel(_) | Self::Crds)
    }

    pub fn clusters() -> Self {
        Self::Management(GroupKind::cluster())
    }

    pub fn machines() -> Self {
        Self::Management(GroupKind::machine())
    }
}

impl From<Kind> for Source {
    fn from(kind: Kind) -> Self {
        Self::Workload(kind)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Workload(kind) | Self::PodModel(kind) => f.write_str(kind.name()),
            Self::Crds => f.write_str("CustomResourceDefinition"),
            Self::Management(kind) | Self::Infrastructure(kind) | Self::Confidential(kind) => {
                f.write_str(&kind.kind)
            }
        }
    }
}
