# Azure with the built-in catalog, spot with on-demand as the fallback, and images for the newest and the Arm sizes.
apiVersion: karpenter.cluster.x-k8s.io/v1alpha1
kind: ClusterAPINodeClass
metadata:
  name: azure
spec:
  scalableResourceSelector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: my-cluster-md-0 # your MachineDeployment
  images:
    - architecture: amd64
      image: {computeGallery: {gallery: my-gallery, name: ubuntu-gen2, version: 1.34.3}}
      hyperVGenerations: [2]
      diskControllers: [SCSI, NVMe]
    - architecture: arm64
      image: {computeGallery: {gallery: my-gallery, name: ubuntu-arm64, version: 1.34.3}}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: azure
spec:
  template:
    spec:
      nodeClassRef:
        group: karpenter.cluster.x-k8s.io
        kind: ClusterAPINodeClass
        name: azure
      requirements:
        - key: karpenter.sh/capacity-type
          operator: In
          values: [on-demand, spot]
  limits:
    cpu: 256
