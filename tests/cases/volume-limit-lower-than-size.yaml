# The CSINode of a running 2-CPU node allows 2 disks. Four more pods with a disk each need two such nodes.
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
        values: [Standard_D2s_v5]
      expireAfter: Never
  disruption: {consolidateAfter: Never}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: disk}
provisioner: disk.csi.azure.com
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: Node
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '2',
    node.kubernetes.io/instance-type: Standard_D2s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default, kubernetes.io/hostname: n1, karpenter.sh/registered: 'true', karpenter.sh/initialized: 'true'}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '2', memory: 8Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 7Gi, pods: '30', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '2',
    node.kubernetes.io/instance-type: Standard_D2s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, karpenter.sh/nodepool: default,
    karpenter.cluster.x-k8s.io/clusterapinodeclass: default}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec:
  nodeClassRef: {group: karpenter.cluster.x-k8s.io, kind: ClusterAPINodeClass, name: default}
  requirements: []
  expireAfter: Never
status:
  providerID: test:///n1
  nodeName: n1
  capacity: {cpu: '2', memory: 8Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 7Gi, pods: '30', ephemeral-storage: 100Gi}
  conditions:
  - {type: Launched, status: 'True', reason: Launched, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Registered, status: 'True', reason: Registered, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Initialized, status: 'True', reason: Initialized, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Ready, status: 'True', reason: Ready, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
  - {type: Consolidatable, status: 'True', reason: Consolidatable, message: '', lastTransitionTime: '2026-12-01T00:00:00Z'}
---
apiVersion: storage.k8s.io/v1
kind: CSINode
metadata: {name: n1}
spec:
  drivers:
  - name: disk.csi.azure.com
    nodeID: n1
    allocatable: {count: 2}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-d0}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 10Gi}
  storageClassName: disk
  claimRef: {namespace: default, name: d0}
  csi: {driver: disk.csi.azure.com, volumeHandle: pv-d0}
status: {phase: Bound}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: d0
  namespace: default
  annotations: {pv.kubernetes.io/bind-completed: 'yes'}
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: disk
  resources:
    requests: {storage: 10Gi}
  volumeName: pv-d0
status: {phase: Bound}
---
apiVersion: v1
kind: Pod
metadata:
  name: old-0
  namespace: default
  labels: {app: old}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: old, uid: uid-old, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 50m, memory: 128Mi}
  volumes:
  - name: v0
    persistentVolumeClaim: {claimName: d0}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-d1}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 10Gi}
  storageClassName: disk
  claimRef: {namespace: default, name: d1}
  csi: {driver: disk.csi.azure.com, volumeHandle: pv-d1}
status: {phase: Bound}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: d1
  namespace: default
  annotations: {pv.kubernetes.io/bind-completed: 'yes'}
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: disk
  resources:
    requests: {storage: 10Gi}
  volumeName: pv-d1
status: {phase: Bound}
---
apiVersion: v1
kind: Pod
metadata:
  name: old-1
  namespace: default
  labels: {app: old}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: old, uid: uid-old, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 50m, memory: 128Mi}
  volumes:
  - name: v0
    persistentVolumeClaim: {claimName: d1}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: default}
spec:
  replicas: 4
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      containers:
      - name: main
        image: pause
        resources:
          requests: {cpu: 50m, memory: 128Mi}
  serviceName: db
  volumeClaimTemplates:
  - metadata: {name: d0}
    spec:
      accessModes: [ReadWriteOnce]
      storageClassName: disk
      resources:
        requests: {storage: 10Gi}
