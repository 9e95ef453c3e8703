# vSphere: sizes have no names of their own, so each entry's capacity becomes numCPUs and memoryMiB.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: vsphere
spec:
  scalableResourceSelector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-md-0 # your MachineDeployment
  catalogRef:
    name: vsphere
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: vsphere
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: vsphere
      requirements:
        - key: karpenter.sh/capacity-type
          operator: In
          values: [on-demand]
  limits:
    cpu: 256
---
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: InstanceCatalog
metadata:
  name: vsphere
spec:
  instanceTypes: # the prices are examples; put in your own
    - name: small
      capacity: {cpu: 2, memory: 8Gi}
      offerings:
        - {capacityType: on-demand, price: "1"}
    - name: large
      capacity: {cpu: 8, memory: 32Gi}
      offerings:
        - {capacityType: on-demand, price: "3.8"}
