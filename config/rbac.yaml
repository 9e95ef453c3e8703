# Everything that `karpenter-capi run` needs in a self-managed cluster whose Cluster is in the namespace `default`.
# With two clusters, apply the objects named karpenter-capi to the workload cluster, and those named
# karpenter-capi-management to the management cluster, bound to the identity that is used there.
apiVersion: v1
kind: ServiceAccount
metadata: {name: karpenter-capi, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: karpenter-capi}
rules:
  - {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [karpenter.sh], resources: [nodepools], verbs: [get, list, watch, patch]}
  - {apiGroups: [karpenter.sh], resources: [nodeoverlays], verbs: [list, watch]}
  - {apiGroups: [karpenter.sh], resources: [nodeclaims/status, nodepools/status, nodeoverlays/status], verbs: [patch]}
  # For owner references that hold a pool until its claims are gone.
  - {apiGroups: [karpenter.sh], resources: [nodepools/finalizers], verbs: [update]}
  - {apiGroups: [karpenter.cluster.x-k8s.io], resources: [clusterapinodeclasses], verbs: [list, watch, patch]}
  - {apiGroups: [karpenter.cluster.x-k8s.io], resources: [instancecatalogs], verbs: [list, watch]}
  - apiGroups: [karpenter.cluster.x-k8s.io]
    resources: [clusterapinodeclasses/status, instancecatalogs/status]
    verbs: [patch]
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, delete]}
  # For steering (status.nominatedNodeName), and for start-before-evict.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces, persistentvolumes, persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattachments], verbs: [list, watch]}
  - {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers], verbs: [list, watch]}
  - {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers/status], verbs: [patch]}
  # Resource claims, ProvisioningRequests with their PodTemplates, and pod groups.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  - {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests], verbs: [list, watch]}
  - {apiGroups: [autoscaling.x-k8s.io], resources: [provisioningrequests/status], verbs: [patch]}
  - {apiGroups: [""], resources: [podtemplates], verbs: [list, watch]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch]}
  # Only for what a CapacityBuffer refers to.
  - {apiGroups: [""], resources: [podtemplates], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [get]}
  # Only with --scheduler-config.
  - {apiGroups: [""], resources: [services], verbs: [list, watch]}
  # To see whether an evicted pod can come back, and whether it has.
  - {apiGroups: [""], resources: [replicationcontrollers], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  # To tell the deletion of a NodeClaim or NodePool from that of its CRD, which removes no node.
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: karpenter-capi}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: karpenter-capi}
subjects: [{kind: ServiceAccount, name: karpenter-capi, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: karpenter-capi, namespace: kube-system}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [karpenter-leader-election], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: karpenter-capi, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: karpenter-capi}
subjects: [{kind: ServiceAccount, name: karpenter-capi, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: karpenter-capi-management}
rules:
  # A CRD's labels say which of its versions Cluster API uses.
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: karpenter-capi-management}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: karpenter-capi-management}
subjects: [{kind: ServiceAccount, name: karpenter-capi, namespace: kube-system}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: karpenter-capi-management, namespace: default}
rules:
  - {apiGroups: [cluster.x-k8s.io], resources: [machines], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [cluster.x-k8s.io], resources: [clusters, machinedeployments, machinesets], verbs: [list, watch]}
  # The Lease CLUSTER-karpenter-capi, which keeps a fleet from serving the same Cluster.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
  # Keep the kinds of your own providers, and add those of any other.
  - apiGroups: [controlplane.cluster.x-k8s.io]
    resources: [kubeadmcontrolplanes, rke2controlplanes, kthreescontrolplanes, taloscontrolplanes, awsmanagedcontrolplanes]
    verbs: [list, watch]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [azuremachines, awsmachines, gcpmachines, openstackmachines, hcloudmachines, vspheremachines]
    verbs: [get, list, watch, create]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [azureclusters, awsclusters, awsmanagedclusters, gcpclusters, openstackclusters, hetznerclusters,
      vsphereclusters, azuremachinetemplates, awsmachinetemplates, gcpmachinetemplates, openstackmachinetemplates,
      hcloudmachinetemplates, vspheremachinetemplates]
    verbs: [list, watch]
  - apiGroups: [bootstrap.cluster.x-k8s.io]
    resources: [kubeadmconfigs, rke2configs, kthreesconfigs, talosconfigs, eksconfigs, nodeadmconfigs]
    verbs: [get, create]
  - apiGroups: [bootstrap.cluster.x-k8s.io]
    resources: [kubeadmconfigtemplates, rke2configtemplates, kthreesconfigtemplates, talosconfigtemplates,
      eksconfigtemplates, nodeadmconfigtemplates]
    verbs: [list, watch]
  # For the cloud's error where only an Event has it. Launches work without.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # Only metadata is asked for, to see that a Secret exists. Add resourceNames to narrow this to those that your
  # bootstrap templates name.
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: karpenter-capi-management, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: karpenter-capi-management}
subjects: [{kind: ServiceAccount, name: karpenter-capi, namespace: kube-system}]
