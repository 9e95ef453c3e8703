# Two half-empty 8-CPU nodes run 20 small replicas with a ScheduleAnyway hostname spread. Something cheaper must do.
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
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '8',
    node.kubernetes.io/instance-type: Standard_D8s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default, kubernetes.io/hostname: n1, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '8', memory: 32Gi, pods: '110', ephemeral-storage: 100Gi}
  allocatable: {cpu: 7800m, memory: 31Gi, pods: '110', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '8',
    node.kubernetes.io/instance-type: Standard_D8s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec:
  nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
  requirements: []
  expireAfter: Never
status:
  providerID: test:///n1
  nodeName: n1
  capacity: {cpu: '8', memory: 32Gi, pods: '110', ephemeral-storage: 100Gi}
  allocatable: {cpu: 7800m, memory: 31Gi, pods: '110', ephemeral-storage: 100Gi}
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
  name: web-1x0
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x1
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x2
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x3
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x4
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x5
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x6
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x7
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x8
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  name: web-1x9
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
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
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '8',
    node.kubernetes.io/instance-type: Standard_D8s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default, kubernetes.io/hostname: n2, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n2'}
status:
  capacity: {cpu: '8', memory: 32Gi, pods: '110', ephemeral-storage: 100Gi}
  allocatable: {cpu: 7800m, memory: 31Gi, pods: '110', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: n2
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '8',
    node.kubernetes.io/instance-type: Standard_D8s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec:
  nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
  requirements: []
  expireAfter: Never
status:
  providerID: test:///n2
  nodeName: n2
  capacity: {cpu: '8', memory: 32Gi, pods: '110', ephemeral-storage: 100Gi}
  allocatable: {cpu: 7800m, memory: 31Gi, pods: '110', ephemeral-storage: 100Gi}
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
  name: web-2x0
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x1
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x2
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x3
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x4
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x5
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x6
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x7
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x8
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-2x9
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
      requests: {cpu: 100m, memory: 128Mi}
  topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app: web}
  nodeName: n2
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
