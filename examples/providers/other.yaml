# A provider without a built-in profile: the NodeClass says where things go. The kinds and paths are made up.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: other
spec:
  scalableResourceSelector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-md-0 # your MachineDeployment
  catalogRef:
    name: other
  infrastructureProfile:
    kind: AcmeMachine
    sizeField: hardware.plan
    spot:
      - {field: billing.interruptible, value: true}
    failures:
      - {says: [sold out], rulesOut: Size, thisZoneOnly: true, backoff: 15m}
  bootstrapProfile:
    kind: AcmeConfig
    labels: {field: node.labels, form: Map}
    taints: {field: node.taints, form: Strings}
    kubeletArguments: {field: node.flags, form: Flags}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: other
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: other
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
  name: other
spec:
  instanceTypes: # the prices are examples; put in your own
    - name: two
      capacity: {cpu: 2, memory: 8Gi}
      offerings:
        - {capacityType: on-demand, zones: [north], price: "0.1"}
        - {capacityType: spot, zones: [north], price: "0.04"}
    - name: eight
      capacity: {cpu: 8, memory: 32Gi}
      offerings:
        - {capacityType: on-demand, zones: [north], price: "0.4"}
        - {capacityType: spot, zones: [north], price: "0.15"}
