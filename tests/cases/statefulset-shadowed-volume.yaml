# A volume has the name of a claim template. The StatefulSet controller replaces it, so its missing claim does not matter.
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
      volumes:
      - name: d0
        persistentVolumeClaim: {claimName: db}
  serviceName: db
  volumeClaimTemplates:
  - metadata: {name: d0}
    spec:
      accessModes: [ReadWriteOnce]
      storageClassName: disk
      resources:
        requests: {storage: 10Gi}
