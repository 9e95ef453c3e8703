# Hetzner Cloud: a zone is written as Nodes are labelled, and its location becomes the failure domain.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: hetzner
spec:
  scalableResourceSelector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-md-0 # your MachineDeployment
  catalogRef:
    name: hetzner
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: hetzner
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: hetzner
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
  name: hetzner
spec:
  instanceTypes: # the prices are examples; put in your own
    - name: cpx22
      capacity: {cpu: 2, memory: 3700Mi}
      offerings:
        - {capacityType: on-demand, zones: [fsn1-dc14], price: "0.013"}
    - name: cpx42
      capacity: {cpu: 8, memory: 15400Mi}
      offerings:
        - {capacityType: on-demand, zones: [fsn1-dc14], price: "0.041"}
