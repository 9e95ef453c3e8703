# A running node of the pool reports 4 GPU slices. Four more pods need one more such node.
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
      - key: node.kubernetes.io/instance-type
        operator: In
        values: [Standard_NC4as_T4_v3]
      expireAfter: Never
  disruption: {consolidateAfter: Never}
---
apiVersion: v1
kind: Node
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: N, karpenter.azure.com/sku-cpu: '4',
    node.kubernetes.io/instance-type: Standard_NC4as_T4_v3, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand,
    karpenter.sh/nodepool: default, karpenter.cluster.x-k8s.io/clusterapinodeclass: default, kubernetes.io/hostname: n1, karpenter.sh/registered: 'true',
    karpenter.sh/initialized: 'true'}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '4', memory: 28Gi, pods: '60', ephemeral-storage: 100Gi, nvidia.com/gpu: '4'}
  allocatable: {cpu: 3800m, memory: 27Gi, pods: '60', ephemeral-storage: 100Gi, nvidia.com/gpu: '4'}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: N, karpenter.azure.com/sku-cpu: '4',
    node.kubernetes.io/instance-type: Standard_NC4as_T4_v3, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand,
    karpenter.sh/nodepool: default, karpenter.cluster.x-k8s.io/clusterapinodeclass: default}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec:
  nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
  requirements: []
  expireAfter: Never
status:
  providerID: test:///n1
  nodeName: n1
  capacity: {cpu: '4', memory: 28Gi, pods: '60', ephemeral-storage: 100Gi, nvidia.com/gpu: '4'}
  allocatable: {cpu: 3800m, memory: 27Gi, pods: '60', ephemeral-storage: 100Gi, nvidia.com/gpu: '4'}
  conditions:
  - {type: Launched, status: 'True', reason: Launched, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Registered, status: 'True', reason: Registered, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Initialized, status: 'True', reason: Initialized, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Ready, status: 'True', reason: Ready, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Consolidatable, status: 'True', reason: Consolidatable, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
---
apiVersion: v1
kind: Pod
metadata:
  name: ml-o0
  namespace: default
  labels: {app: ml}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: ml-5f7c9, uid: uid-ml, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 500m, memory: 128Mi, nvidia.com/gpu: '1'}
      limits: {nvidia.com/gpu: '1'}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: ml-o1
  namespace: default
  labels: {app: ml}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: ml-5f7c9, uid: uid-ml, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 500m, memory: 128Mi, nvidia.com/gpu: '1'}
      limits: {nvidia.com/gpu: '1'}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: ml-o2
  namespace: default
  labels: {app: ml}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: ml-5f7c9, uid: uid-ml, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 500m, memory: 128Mi, nvidia.com/gpu: '1'}
      limits: {nvidia.com/gpu: '1'}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: ml-o3
  namespace: default
  labels: {app: ml}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: ml-5f7c9, uid: uid-ml, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 500m, memory: 128Mi, nvidia.com/gpu: '1'}
      limits: {nvidia.com/gpu: '1'}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: new, namespace: default}
spec:
  replicas: 4
  selector:
    matchLabels: {app: new}
  template:
    metadata:
      labels: {app: new}
    spec:
      containers:
      - name: main
        image: pause
        resources:
          requests: {cpu: 500m, memory: 128Mi, nvidia.com/gpu: '1'}
          limits: {nvidia.com/gpu: '1'}
