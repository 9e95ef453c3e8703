# A PDB from Git has no status. maxUnavailable 1 over two ready pods allows an eviction, so the preview should shrink the node.
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: default}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
      requirements:
      - key: karpenter.sh/capacity-type
        operator: In
        values: [on-demand]
      - key: kubernetes.io/arch
        operator: In
        values: [amd64]
      expireAfter: Never
---
apiVersion: v1
kind: Node
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '16',
    node.kubernetes.io/instance-type: Standard_D16s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default, kubernetes.io/hostname: n1, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '16', memory: 64Gi, pods: '110', ephemeral-storage: 100Gi}
  allocatable: {cpu: 15800m, memory: 63Gi, pods: '110', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '16',
    node.kubernetes.io/instance-type: Standard_D16s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec:
  nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
  requirements: []
  expireAfter: Never
status:
  providerID: test:///n1
  nodeName: n1
  capacity: {cpu: '16', memory: 64Gi, pods: '110', ephemeral-storage: 100Gi}
  allocatable: {cpu: 15800m, memory: 63Gi, pods: '110', ephemeral-storage: 100Gi}
  conditions:
  - {type: Launched, status: 'True', reason: Launched, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Registered, status: 'True', reason: Registered, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Initialized, status: 'True', reason: Initialized, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Ready, status: 'True', reason: Ready, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Consolidatable, status: 'True', reason: Consolidatable, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
---
apiVersion: v1
kind: Node
metadata:
  name: m1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '2',
    node.kubernetes.io/instance-type: Standard_D2s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, kubernetes.io/hostname: m1}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///m1'}
status:
  capacity: {cpu: '2', memory: 8Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 7Gi, pods: '30', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-a
  namespace: default
  labels: {app: web}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: web-5f7c9, uid: uid-web, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 500m, memory: 128Mi}
  nodeName: m1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-b
  namespace: default
  labels: {app: web}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: web-5f7c9, uid: uid-web, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 500m, memory: 128Mi}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web, namespace: default}
spec:
  selector:
    matchLabels: {app: web}
  maxUnavailable: 1
