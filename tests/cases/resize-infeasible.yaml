# The kubelet refused a resize to 12 CPUs as Infeasible, so kube-scheduler counts the 500m that the pod holds. The pending pod fits beside it.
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
    node.kubernetes.io/instance-type: Standard_D4s_v5, topology.kubernetes.io/zone: z-1, karpenter.sh/capacity-type: on-demand, kubernetes.io/hostname: n1}
  creationTimestamp: '2026-12-01T00:00:00Z'
spec: {providerID: 'test:///n1'}
status:
  capacity: {cpu: '4', memory: 16Gi, pods: '60', ephemeral-storage: 100Gi}
  allocatable: {cpu: 3800m, memory: 15Gi, pods: '60', ephemeral-storage: 100Gi}
  conditions:
  - {type: Ready, status: 'True'}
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
      requests: {cpu: '12', memory: 128Mi}
  nodeName: n1
status:
  phase: Running
  startTime: '2026-12-01T00:00:00Z'
  conditions:
  - {type: Ready, status: 'True'}
  - {type: PodResizePending, status: 'True', reason: Infeasible}
  containerStatuses:
  - name: main
    resources:
      requests: {cpu: 500m, memory: 128Mi}
    allocatedResources: {cpu: 500m, memory: 128Mi}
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
          requests: {cpu: '1', memory: 128Mi}
