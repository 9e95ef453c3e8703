# OpenStack: sizes are flavors. Without zones, nodes go where the MachineDeployment puts its own.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: openstack
spec:
  scalableResourceSelector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-md-0 # your MachineDeployment
  catalogRef:
    name: openstack
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: openstack
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: openstack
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
  name: openstack
spec:
  instanceTypes: # the prices are examples; put in your own
    - name: m1.medium
      capacity: {cpu: 2, memory: 3800Mi}
      offerings:
        - {capacityType: on-demand, price: "1"}
    - name: m1.xlarge
      capacity: {cpu: 8, memory: 15800Mi}
      offerings:
        - {capacityType: on-demand, price: "4"}
