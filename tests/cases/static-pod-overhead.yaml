# The bootstrap template writes a static pod of 1 CPU to every node. A pod of 1.5 CPU needs more than 2 CPUs.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata: {name: demo, namespace: default}
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: AzureCluster, name: demo}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: AzureCluster
metadata: {name: demo, namespace: default}
spec: {location: westeurope}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata: {name: demo-workers, namespace: default}
spec:
  clusterName: demo
  replicas: 0
  selector:
    matchLabels: {workers: demo}
  template:
    metadata:
      labels: {workers: demo}
    spec:
      clusterName: demo
      version: v1.34.3
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: KubeadmConfigTemplate, name: demo-workers}
      infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: AzureMachineTemplate, name: demo-workers}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: AzureMachineTemplate
metadata: {name: demo-workers, namespace: default}
spec:
  template:
    spec:
      vmSize: Standard_D4s_v5
      osDisk: {osType: Linux, diskSizeGB: 64}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: demo-workers, namespace: default}
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          kubeletExtraArgs:
          - {name: cloud-provider, value: external}
      files:
      - path: /etc/kubernetes/azure.json
        contentFrom:
          secret: {name: demo-workers-azure-json, key: worker-node-azure.json}
      - {path: /etc/kubernetes/manifests/lb.yaml, content: "apiVersion: v1\nkind: Pod\nmetadata:\n  name: lb\n  namespace: kube-system\n\
          spec:\n  containers:\n  - image: pause\n    name: main\n    resources:\n      requests:\n        cpu: '1'\n        memory:\
          \ 128Mi\n"}
---
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata: {name: default}
spec: {}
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
      - key: node.kubernetes.io/instance-type
        operator: In
        values: [Standard_D2s_v5, Standard_D4s_v5]
      expireAfter: Never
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
          requests: {cpu: 1500m, memory: 128Mi}
