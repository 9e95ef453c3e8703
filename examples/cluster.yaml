# A small self-managed Azure cluster, with only the objects and fields that karpenter-capi reads.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: demo
  namespace: default
spec:
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: AzureCluster
    name: demo
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: AzureCluster
metadata:
  name: demo
  namespace: default
spec:
  location: westeurope
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: demo-workers
  namespace: default
spec:
  clusterName: demo
  replicas: 0
  selector:
    matchLabels:
      workers: demo
  template:
    metadata:
      labels:
        workers: demo
    spec:
      clusterName: demo
      version: v1.34.3
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfigTemplate
          name: demo-workers
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: AzureMachineTemplate
        name: demo-workers
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: AzureMachineTemplate
metadata:
  name: demo-workers
  namespace: default
spec:
  template:
    spec:
      vmSize: Standard_D4s_v5 # replaced at every launch
      osDisk:
        osType: Linux
        diskSizeGB: 64
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: demo-workers
  namespace: default
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          kubeletExtraArgs:
            - name: cloud-provider
              value: external
      files:
        - path: /etc/kubernetes/azure.json
          contentFrom:
            secret:
              name: demo-workers-azure-json
              key: worker-node-azure.json
