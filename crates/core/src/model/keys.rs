//! Label, annotation, taint and finalizer names. The names under our own group are a stored format:
//! never rename one.

pub const GROUP: &str = "karpenter.cluster.x-k8s.io";
pub const NODE_CLASS_KIND: &str = "ClusterAPINodeClass";

pub const ARCH: &str = "kubernetes.io/arch";
pub const OS: &str = "kubernetes.io/os";
pub const WINDOWS_BUILD: &str = "node.kubernetes.io/windows-build";
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const REGION: &str = "topology.kubernetes.io/region";
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
pub const EXCLUDE_FROM_LOAD_BALANCERS: &str =
    "node.kubernetes.io/exclude-from-external-load-balancers";
pub const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";
pub const POD_DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
pub const POD_TEMPLATE_HASH: &str = "pod-template-hash";
pub const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";

pub const NODE_POOL: &str = "karpenter.sh/nodepool";
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
pub const REGISTERED: &str = "karpenter.sh/registered";
pub const INITIALIZED: &str = "karpenter.sh/initialized";
pub const DO_NOT_SYNC_TAINTS: &str = "karpenter.sh/do-not-sync-taints";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const POOL_HASH: &str = "karpenter.sh/nodepool-hash";
pub const POOL_HASH_VERSION: &str = "karpenter.sh/nodepool-hash-version";
pub const TERMINATION_TIMESTAMP: &str = "karpenter.sh/nodeclaim-termination-timestamp";
pub const MIN_VALUES_RELAXED: &str = "karpenter.sh/nodeclaim-min-values-relaxed";
pub const PRICE_OVERLAY_APPLIED: &str = "karpenter.sh/price-overlay-applied";
pub const CAPACITY_OVERLAY_APPLIED: &str = "karpenter.sh/capacity-overlay-applied";
pub const REQUESTED_DRIVERS: &str = "karpenter.sh/requested-dra-drivers";
pub const DISRUPTED_TAINT: &str = "karpenter.sh/disrupted";
pub const UNREGISTERED_TAINT: &str = "karpenter.sh/unregistered";
pub const TERMINATION_FINALIZER: &str = "karpenter.sh/termination";

pub const NODE_CLASS: &str = "karpenter.cluster.x-k8s.io/clusterapinodeclass";
pub const NODE_CLAIM: &str = "karpenter.cluster.x-k8s.io/nodeclaim";
pub const NODE_CLAIM_UID: &str = "karpenter.cluster.x-k8s.io/nodeclaim-uid";
pub const SIZE_CLASS: &str = "karpenter.cluster.x-k8s.io/size-class";
pub const BLUEPRINT: &str = "karpenter.cluster.x-k8s.io/blueprint";
pub const MACHINE: &str = "karpenter.cluster.x-k8s.io/machine";
pub const INFRASTRUCTURE_KIND: &str = "karpenter.cluster.x-k8s.io/infrastructure-kind";
pub const PLANNED_PODS: &str = "karpenter.cluster.x-k8s.io/planned-pods";
pub const BOUGHT_AHEAD: &str = "karpenter.cluster.x-k8s.io/bought-ahead";
pub const EARLIER_MISSES: &str = "karpenter.cluster.x-k8s.io/earlier-misses";
pub const TIMEOUTS_FROM: &str = "karpenter.cluster.x-k8s.io/timeouts-from";
pub const PRICE: &str = "karpenter.cluster.x-k8s.io/price-per-hour";
pub const CURRENCY: &str = "karpenter.cluster.x-k8s.io/currency";
pub const RESERVATION: &str = "karpenter.cluster.x-k8s.io/reservation";
pub const WOKEN: &str = "karpenter.cluster.x-k8s.io/woken-at";
pub const POOL_FIELDS: &str = "karpenter.cluster.x-k8s.io/nodepool-fields";
pub const LINEAGE: &str = "karpenter.cluster.x-k8s.io/lineage";
pub const MOVE: &str = "karpenter.cluster.x-k8s.io/move";
pub const REPLACES: &str = "karpenter.cluster.x-k8s.io/replaces";
pub const DISPLACED: &str = "karpenter.cluster.x-k8s.io/displaced";
pub const WORKLOAD_CLUSTER: &str = "karpenter.cluster.x-k8s.io/workload-cluster-uid";
pub const MINIMUM_SAVING: &str = "karpenter.cluster.x-k8s.io/minimum-saving";
pub const MINIMUM_NODE_AGE: &str = "karpenter.cluster.x-k8s.io/minimum-node-age";
pub const FORGET_BEFORE: &str = "karpenter.cluster.x-k8s.io/forget-before";
pub const INHERITED: &str = "karpenter.cluster.x-k8s.io/inherited";
pub const CPUS: &str = "karpenter.cluster.x-k8s.io/cpus";
pub const ENABLED: &str = "karpenter.cluster.x-k8s.io/enabled";
pub const FLEET: &str = "karpenter.cluster.x-k8s.io/fleet";
pub const CRD_REVISION: &str = "karpenter.cluster.x-k8s.io/crd-revision";
pub const MAX_NODES: &str = "karpenter.cluster.x-k8s.io/max-nodes";
pub const MAX_CPUS: &str = "karpenter.cluster.x-k8s.io/max-cpus";
pub const MAX_PRICE: &str = "karpenter.cluster.x-k8s.io/max-price-per-hour";
pub const ALLOW: &str = "karpenter.cluster.x-k8s.io/allow";
pub const FOR_CLUSTER: &str = "karpenter.cluster.x-k8s.io/cluster";
pub const CLASS_FINALIZER: &str = "karpenter.cluster.x-k8s.io/in-use";
pub const HOLD_TAINT: &str = "karpenter.cluster.x-k8s.io/awaiting-pods";
pub const SURPLUS_TAINT: &str = "karpenter.cluster.x-k8s.io/surplus";
pub const START_BEFORE_EVICT: &str = "karpenter.cluster.x-k8s.io/start-before-evict";
pub const HANDOVER: &str = "karpenter.cluster.x-k8s.io/handover";
pub const MIGRATION: &str = "karpenter.cluster.x-k8s.io/migration";
pub const REPLICAS_BEFORE: &str = "karpenter.cluster.x-k8s.io/replicas-before-migration";
pub const GANG: &str = "karpenter.cluster.x-k8s.io/gang";
pub const SAME_ZONE: &str = "karpenter.cluster.x-k8s.io/same-zone";
pub const SAME_INSTANCE_TYPE: &str = "karpenter.cluster.x-k8s.io/same-instance-type";
pub const POOL_FINALIZER: &str = "karpenter.cluster.x-k8s.io/retire-nodes";

pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const SAFE_TO_EVICT_VOLUMES: &str =
    "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
pub const DAEMONSET_POD: &str = "cluster-autoscaler.kubernetes.io/daemonset-pod";
pub const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

pub const SKU_NAME: &str = "karpenter.azure.com/sku-name";
pub const SKU_FAMILY: &str = "karpenter.azure.com/sku-family";
pub const SKU_SERIES: &str = "karpenter.azure.com/sku-series";
pub const SKU_CPU: &str = "karpenter.azure.com/sku-cpu";
pub const SKU_GPU_NAME: &str = "karpenter.azure.com/sku-gpu-name";
pub const SKU_PREMIUM_STORAGE: &str = "karpenter.azure.com/sku-storage-premium-capable";
pub const AZURE_PRIORITY: &str = "kubernetes.azure.com/priority";
pub const AZURE_SCALE_SET_PRIORITY: &str = "kubernetes.azure.com/scalesetpriority";
pub const AZURE_DISK_ZONE: &str = "topology.disk.csi.azure.com/zone";

pub const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub const CLUSTER_NAMESPACE: &str = "cluster.x-k8s.io/cluster-namespace";
pub const DEPLOYMENT_NAME: &str = "cluster.x-k8s.io/deployment-name";
pub const TOPOLOGY_DEPLOYMENT_NAME: &str = "topology.cluster.x-k8s.io/deployment-name";
pub const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
pub const SET_NAME: &str = "cluster.x-k8s.io/set-name";
pub const MACHINE_POOL_NAME: &str = "cluster.x-k8s.io/pool-name";
pub const OWNER_KIND: &str = "cluster.x-k8s.io/owner-kind";
pub const OWNER_NAME: &str = "cluster.x-k8s.io/owner-name";
pub const DELETE_MACHINE: &str = "cluster.x-k8s.io/delete-machine";
/// The value that `migrate` gives that annotation.
pub const MIGRATION_MARK: &str = "karpenter-capi";
pub const INTERRUPTIBLE: &str = "cluster.x-k8s.io/interruptible";
pub const PAUSED: &str = "cluster.x-k8s.io/paused";
pub const KARPENTER_MEMBER: &str = "node.cluster.x-k8s.io/karpenter-member";
/// The Go provider's link from a NodeClaim to a MachineSet's Machine.
pub const GO_PROVIDER_MACHINE: &str = "cluster.x-k8s.io/machine";
pub const CAPI_UNINITIALIZED_TAINT: &str = "node.cluster.x-k8s.io/uninitialized";

/// The labels of a NodeClaim that its Machine has too. A lost NodeClaim is rebuilt from them.
pub const RECORDED_ON_MACHINE: [&str; 5] =
    [NODE_POOL, NODE_CLASS, INSTANCE_TYPE, ZONE, CAPACITY_TYPE];

/// The kinds that we make owners of a Node.
pub const NODE_OWNERS: [&str; 3] = ["NodeClaim", NODE_CLASS_KIND, "Namespace"];

/// Maps a deprecated or provider-specific label key to the well-known key that means the same.
pub fn canonical(key: &str) -> &str {
    match key {
        "failure-domain.beta.kubernetes.io/zone" | AZURE_DISK_ZONE => ZONE,
        "failure-domain.beta.kubernetes.io/region" => REGION,
        "beta.kubernetes.io/arch" => ARCH,
        "beta.kubernetes.io/os" => OS,
        "beta.kubernetes.io/instance-type" => INSTANCE_TYPE,
        other => other,
    }
}

/// Whether only the machine can give this label its value, so that a NodePool cannot make one up.
pub fn describes_machine(key: &str) -> bool {
    [ARCH, OS, ZONE, REGION, INSTANCE_TYPE, CAPACITY_TYPE, NODE_POOL, NODE_CLASS, SIZE_CLASS]
        .contains(&key)
        || key.starts_with("karpenter.azure.com/sku-")
}

/// The prefix of a key, before its slash. It is empty for a key without one.
pub fn domain(key: &str) -> &str {
    key.split_once('/').map_or("", |(domain, _)| domain)
}

/// Whether the key's prefix is `parent` or a subdomain of `parent`.
pub fn in_domain(key: &str, parent: &str) -> bool {
    domain(key).strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Whether a NodePool may neither set nor require this label.
pub fn is_restricted(key: &str) -> bool {
    key == HOSTNAME || (key != CAPACITY_TYPE && in_domain(key, "karpenter.sh"))
}

/// Whether a GitOps tool tracks and prunes objects by this label or annotation.
pub fn is_tracking(key: &str) -> bool {
    key == "app.kubernetes.io/instance"
        || key == "kubectl.kubernetes.io/last-applied-configuration"
        || ["argocd.argoproj.io", "toolkit.fluxcd.io", "meta.helm.sh"]
            .iter()
            .any(|tool| in_domain(key, tool))
}

/// Whether Cluster API copies this label from a Machine to its Node.
pub fn is_synced_from_machine(key: &str) -> bool {
    domain(key) == "node-role.kubernetes.io"
        || in_domain(key, "node-restriction.kubernetes.io")
        || in_domain(key, "node.cluster.x-k8s.io")
}

/// Whether another cloud's Karpenter provider gives this label its value.
pub fn is_from_another_provider(key: &str) -> bool {
    domain(key).starts_with("karpenter.")
        && ![GROUP, "karpenter.sh", "karpenter.azure.com"].contains(&domain(key))
}
