# AWS, with any bootstrap provider: one template gives every size, on demand and spot.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: aws
spec:
  scalableResourceSelector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-md-0 # your MachineDeployment
  catalogRef:
    name: aws
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: aws
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: aws
      requirements:
        - key: karpenter.sh/capacity-type
          operator: In
          values: [on-demand, spot]
  limits:
    cpu: 256
---
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: InstanceCatalog
metadata:
  name: aws
spec:
  instanceTypes: # the prices are examples; put in your own
    - name: m6i.large
      capacity: {cpu: 2, memory: 7600Mi}
      offerings:
        - {capacityType: on-demand, zones: [eu-west-1a, eu-west-1b, eu-west-1c], price: "0.107"}
        - {capacityType: spot, zones: [eu-west-1a, eu-west-1b, eu-west-1c], price: "0.045"}
    - name: m6i.2xlarge
      capacity: {cpu: 8, memory: 31200Mi}
      offerings:
        - {capacityType: on-demand, zones: [eu-west-1a, eu-west-1b, eu-west-1c], price: "0.428"}
        - {capacityType: spot, zones: [eu-west-1a, eu-west-1b, eu-west-1c], price: "0.17"}
