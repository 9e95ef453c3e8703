# The pod was shrunk in place to 200m after starting; its Deployment asks for 3 CPUs. Its successor needs the 4-CPU node, so that must stay.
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
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '4',
    node.kubernetes.io/instance-type: Standard_D4s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default, kubernetes.io/hostname: n1, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '4', memory: 16Gi, pods: '60', ephemeral-storage: 100Gi}
  allocatable: {cpu: 3800m, memory: 15Gi, pods: '60', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '4',
    node.kubernetes.io/instance-type: Standard_D4s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec:
  nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
  requirements: []
  expireAfter: Never
status:
  providerID: test:///n1
  nodeName: n1
  capacity: {cpu: '4', memory: 16Gi, pods: '60', ephemeral-storage: 100Gi}
  allocatable: {cpu: 3800m, memory: 15Gi, pods: '60', ephemeral-storage: 100Gi}
  conditions:
  - {type: Launched, status: 'True', reason: Launched, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Registered, status: 'True', reason: Registered, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Initialized, status: 'True', reason: Initialized, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Ready, status: 'True', reason: Ready, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Consolidatable, status: 'True', reason: Consolidatable, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: jvm, namespace: default}
spec:
  replicas: 1
  selector:
    matchLabels: {app: jvm}
  template:
    metadata:
      labels: {app: jvm}
    spec:
      containers:
      - name: main
        image: pause
        resources:
          requests: {cpu: '3', memory: 128Mi}
---
apiVersion: v1
kind: Pod
metadata:
  name: jvm-a
  namespace: default
  labels: {app: jvm}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: jvm-5f7c9, uid: uid-jvm, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 200m, memory: 128Mi}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
  containerStatuses:
  - name: main
    resources:
      requests: {cpu: 200m, memory: 128Mi}
    allocatedResources: {cpu: 200m, memory: 128Mi}
