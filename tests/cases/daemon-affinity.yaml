# A pod must sit beside a DaemonSet pod. Every new node gets one, so one node serves it.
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
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent, namespace: default}
spec:
  selector:
    matchLabels: {app: agent}
  template:
    metadata:
      labels: {app: agent}
    spec:
      containers:
      - name: main
        image: pause
        resources:
          requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: v1
kind: Node
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '2',
    node.kubernetes.io/instance-type: Standard_D2s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, kubernetes.io/hostname: n1}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '2', memory: 8Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 7Gi, pods: '30', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: Pod
metadata:
  name: agent-a
  namespace: default
  labels: {app: agent}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: DaemonSet, name: agent, uid: uid-agent, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 100m, memory: 128Mi}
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
  name: db-a
  namespace: default
  labels: {app: db}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: ReplicaSet, name: db-5f7c9, uid: uid-db, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 1500m, memory: 128Mi}
  nodeName: n1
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
          requests: {cpu: 500m, memory: 128Mi}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - labelSelector:
              matchLabels: {app: agent}
            topologyKey: kubernetes.io/hostname
