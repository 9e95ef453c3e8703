# What a migration and a handover store while they are under way.
apiVersion: v1
kind: Node
metadata:
  name: old
  annotations:
    karpenter.cluster.x-k8s.io/migration: '{"displaced":[{"asNew":1,"kind":"Deployment","name":"single","namespace":"default","newest":"2026-12-31T07:00:00Z","ready":1,"readyElsewhere":0,"unready":0}],"machineDeployment":"demo-workers","wasCordoned":false}'
spec:
  unschedulable: true
  taints:
    - {key: karpenter.sh/disrupted, effect: NoSchedule}
    - {key: karpenter.cluster.x-k8s.io/migration, effect: PreferNoSchedule}
---
apiVersion: v1
kind: Pod
metadata:
  name: single-6d4cf56db6-x2k4p
  namespace: default
  labels: {app: single}
  annotations:
    karpenter.cluster.x-k8s.io/start-before-evict: "true"
    karpenter.cluster.x-k8s.io/handover: '{"podTemplateHash":"6d4cf56db6","ready":1,"replicaSet":"single-6d4cf56db6","since":"2026-12-31T07:01:00.25Z"}'
spec:
  nodeName: old
  containers:
    - {name: main, image: example.com/app}
