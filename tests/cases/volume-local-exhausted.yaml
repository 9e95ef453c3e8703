# The node's only local volume is taken, and the class cannot provision. The second replica cannot run there.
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
metadata: {name: local}
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: Node
metadata:
  name: n1
  labels: {kubernetes.io/arch: amd64, kubernetes.io/os: linux, karpenter.azure.com/sku-family: D, karpenter.azure.com/sku-cpu: '8',
    node.kubernetes.io/instance-type: Standard_D8s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, kubernetes.io/hostname: n1}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '8', memory: 32Gi, pods: '110', ephemeral-storage: 100Gi}
  allocatable: {cpu: 7800m, memory: 31Gi, pods: '110', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-n1}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 10Gi}
  storageClassName: local
  claimRef: {namespace: default, name: d0-db-0}
  local: {path: /mnt/nvme}
  nodeAffinity:
    required:
      nodeSelectorTerms:
      - matchExpressions:
        - key: kubernetes.io/hostname
          operator: In
          values: [n1]
status: {phase: Bound}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: d0-db-0
  namespace: default
  annotations: {pv.kubernetes.io/bind-completed: 'yes'}
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: local
  resources:
    requests: {storage: 10Gi}
  volumeName: pv-n1
status: {phase: Bound}
---
apiVersion: v1
kind: Pod
metadata:
  name: db-0
  namespace: default
  labels: {app: db}
  creationTimestamp: '2026-12-01T00:00:00Z'
  ownerReferences:
  - {apiVersion: apps/v1, kind: StatefulSet, name: db, uid: uid-db, controller: true}
spec:
  containers:
  - name: main
    image: pause
    resources:
      requests: {cpu: 500m, memory: 128Mi}
  volumes:
  - name: v0
    persistentVolumeClaim: {claimName: d0-db-0}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: d0-db-1, namespace: default}
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: local
  resources:
    requests: {storage: 10Gi}
status: {phase: Pending}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: default}
spec:
  replicas: 2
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
          requests: {cpu: 500m, memory: 128Mi}
  serviceName: db
  volumeClaimTemplates:
  - metadata: {name: d0}
    spec:
      accessModes: [ReadWriteOnce]
      storageClassName: local
      resources:
        requests: {storage: 10Gi}
