# GCP: one template gives every size, on demand and spot.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: gcp
spec:
  scalableResourceSelector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-md-0 # your MachineDeployment
  catalogRef:
    name: gcp
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: gcp
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: gcp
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
  name: gcp
spec:
  instanceTypes: # the prices are examples; put in your own
    - name: n2-standard-2
      capacity: {cpu: 2, memory: 7800Mi}
      offerings:
        - {capacityType: on-demand, zones: [europe-west4-a, europe-west4-b], price: "0.107"}
        - {capacityType: spot, zones: [europe-west4-a, europe-west4-b], price: "0.03"}
    - name: n2-standard-8
      capacity: {cpu: 8, memory: 31800Mi}
      offerings:
        - {capacityType: on-demand, zones: [europe-west4-a, europe-west4-b], price: "0.428"}
        - {capacityType: spot, zones: [europe-west4-a, europe-west4-b], price: "0.11"}
