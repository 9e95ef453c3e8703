# A surge pod wants a ReadWriteOncePod claim that a running pod holds. No node can take it.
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
kind: PersistentVolume
metadata: {name: pv-d}
spec:
  accessModes: [ReadWriteOncePod]
  capacity: {storage: 10Gi}
  storageClassName: disk
  claimRef: {namespace: default, name: d}
  csi: {driver: disk.csi.azure.com, volumeHandle: pv-d}
status: {phase: Bound}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: d
  namespace: default
  annotations: {pv.kubernetes.io/bind-completed: 'yes'}
spec:
  accessModes: [ReadWriteOncePod]
  storageClassName: disk
  resources:
    requests: {storage: 10Gi}
  volumeName: pv-d
status: {phase: Bound}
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
      requests: {cpu: 1100m, memory: 128Mi}
  volumes:
  - name: v0
    persistentVolumeClaim: {claimName: d}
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
      requests: {cpu: 1100m, memory: 128Mi}
  volumes:
  - name: v0
    persistentVolumeClaim: {claimName: d}
status:
  phase: Pending
  conditions:
  - {type: PodScheduled, status: 'False', reason: Unschedulable}
