# Two replicas share one unbound disk, and a node outside the zones has room for both. kube-scheduler uses it, so no node is needed.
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
    node.kubernetes.io/instance-type: Standard_D2s_v5, karpenter.sh/capacity-type: on-demand, kubernetes.io/hostname: n1}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '2', memory: 8Gi, pods: '30', ephemeral-storage: 100Gi}
  allocatable: {cpu: 1800m, memory: 7Gi, pods: '30', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: d
  namespace: default
spec:
  accessModes: [ReadWriteOnce]
  storageClassName: disk
  resources:
    requests: {storage: 10Gi}
status: {phase: Pending}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: default}
spec:
  replicas: 2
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
      volumes:
      - name: v0
        persistentVolumeClaim: {claimName: d}
