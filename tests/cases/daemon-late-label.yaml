# Every node of the pool gets a label from an agent after it joins, and a 1-CPU DaemonSet selects it, as both running nodes show. A 1.5-CPU pod needs a 4-CPU size; a 2-CPU node would never take it.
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
  disruption: {consolidateAfter: Never}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: scanner, namespace: default}
spec:
  selector:
    matchLabels: {app: scanner}
  template:
    metadata:
      labels: {app: scanner}
    spec:
      containers:
      - name: main
        image: pause
        resources:
          requests: {cpu: '1', memory: 128Mi}
      nodeSelector: {feature.example.com/scanned: 'true'}
---
apiVersion: v1
kind: Node
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: F, karpenter.azure.com/sku-cpu: '2',
    node.kubernetes.io/instance-type: Standard_F2s_v2, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default, kubernetes.io/hostname: n1, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true',
    feature.example.com/scanned: 'true'}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '2', memory: 4Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 3Gi, pods: '30', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: F, karpenter.azure.com/sku-cpu: '2',
    node.kubernetes.io/instance-type: Standard_F2s_v2, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec:
  nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
  requirements: []
  expireAfter: Never
status:
  providerID: test:///n1
  nodeName: n1
  capacity: {cpu: '2', memory: 4Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 3Gi, pods: '30', ephemeral-storage: 100Gi}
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
  name: scanner-1
  namespace: default
  labels: {app: scanner}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: DaemonSet, name: scanner, uid: uid-scanner, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: '1', memory: 128Mi}
  nodeSelector: {feature.example.com/scanned: 'true'}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Node
metadata:
  name: n2
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: F, karpenter.azure.com/sku-cpu: '2',
    node.kubernetes.io/instance-type: Standard_F2s_v2, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default, kubernetes.io/hostname: n2, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true',
    feature.example.com/scanned: 'true'}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n2'}
status:
  capacity: {cpu: '2', memory: 4Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 3Gi, pods: '30', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: n2
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: F, karpenter.azure.com/sku-cpu: '2',
    node.kubernetes.io/instance-type: Standard_F2s_v2, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec:
  nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
  requirements: []
  expireAfter: Never
status:
  providerID: test:///n2
  nodeName: n2
  capacity: {cpu: '2', memory: 4Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 3Gi, pods: '30', ephemeral-storage: 100Gi}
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
  name: scanner-2
  namespace: default
  labels: {app: scanner}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: DaemonSet, name: scanner, uid: uid-scanner, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: '1', memory: 128Mi}
  nodeSelector: {feature.example.com/scanned: 'true'}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: default}
spec:
  replicas: 1
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
      - name: main
        image: pause
        resources:
          requests: {cpu: 1500m, memory: 128Mi}
