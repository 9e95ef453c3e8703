# NVIDIA nodes for pods that request nvidia.com/gpu and tolerate the taint. The nodes need a driver and a device
# plugin that tolerates it too, as from NVIDIA's GPU Operator. Without them a node never reports its GPUs.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: gpu
spec:
  scalableResourceSelector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-md-0 # your MachineDeployment
  # Newer GPU sizes, such as the A100 ones, boot only generation 2 images. If yours is one, say so:
  # images:
  #   - {architecture: amd64, hyperVGenerations: [2]}
  timeouts:
    initialization: 30m # give up on a node that never reports its GPUs
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: gpu
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: gpu
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
        - {key: karpenter.azure.com/sku-gpu-manufacturer, operator: In, values: [nvidia]}
      taints:
        - {key: nvidia.com/gpu, effect: NoSchedule}
  limits:
    nvidia.com/gpu: 8
  disruption:
    consolidationPolicy: WhenEmpty # a job that is evicted starts again
    consolidateAfter: 5m
