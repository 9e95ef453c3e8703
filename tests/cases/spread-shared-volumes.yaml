# Pods share two disks, which no size in z-2 can attach. That zone gets no node, so their spread does not count it.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata: {name: default}
spec:
  catalogRef: {name: two}
---
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: InstanceCatalog
metadata: {name: two}
spec:
  instanceTypes:
  - name: two-disks
    labels: {kubernetes.io/arch: amd64}
    capacity: {cpu: '2', memory: 8Gi}
    volumeLimits: {disk.csi.azure.com: 2}
    offerings: [{capacityType: on-demand, zones: [z-1], price: '0.1'}]
  - name: one-disk
    labels: {kubernetes.io/arch: amd64}
    capacity: {cpu: '2', memory: 8Gi}
    volumeLimits: {disk.csi.azure.com: 1}
    offerings: [{capacityType: on-demand, zones: [z-2], price: '0.1'}]
---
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
kind: PersistentVolumeClaim
metadata: {name: a}
spec: {accessModes: [ReadWriteMany], storageClassName: disk}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: b}
spec: {accessModes: [ReadWriteMany], storageClassName: disk}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  template:
    metadata:
      labels: {app: web}
    spec:
      containers: [{name: main, image: pause}]
      topologySpreadConstraints:
      - labelSelector:
          matchLabels: {app: web}
        topologyKey: topology.kubernetes.io/zone
        maxSkew: 1
        whenUnsatisfiable: DoNotSchedule
      volumes:
      - {name: a, persistentVolumeClaim: {claimName: a}}
      - {name: b, persistentVolumeClaim: {claimName: b}}
