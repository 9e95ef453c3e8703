# Generated from src/api. To update: UPDATE_CRDS=1 cargo test crds
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterapinodeclasses.karpenter.cluster.x-k8s.io
spec:
  group: karpenter.cluster.x-k8s.io
  names:
    categories:
    - karpenter
    kind: ClusterAPINodeClass
    plural: clusterapinodeclasses
    shortNames:
    - capinc
    - capincs
    singular: clusterapinodeclass
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.cluster
      name: Cluster
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.catalog
      name: Catalog
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: How Cluster API makes the nodes of a NodePool.
        properties:
          spec:
            default: {}
            description: The templates that nodes are cloned from, and the sizes that they may have.
            properties:
              bootstrapTemplateRef:
                description: >-
                  A bootstrap config template in the Cluster's namespace, used in place of a
                  MachineDeployment's.
                nullable: true
                properties:
                  apiGroup:
                    description: >-
                      The template's API group. Unset, it is Cluster API's usual group for such
                      templates.
                    nullable: true
                    type: string
                  apiVersion:
                    description: "GROUP/VERSION, in place of apiGroup. The version is not used: the template's CRD says which one is."
                    nullable: true
                    type: string
                  kind:
                    description: The template's kind, such as AzureMachineTemplate or KubeadmConfigTemplate.
                    maxLength: 63
                    minLength: 1
                    type: string
                  name:
                    description: The template's name.
                    maxLength: 253
                    minLength: 1
                    type: string
                required:
                - kind
                - name
                type: object
              catalogRef:
                description: >-
                  The InstanceCatalog of sizes and prices. Unset, Azure clusters use the built-in
                  one.
                nullable: true
                properties:
                  name:
                    description: The InstanceCatalog's name.
                    maxLength: 253
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              infrastructureTemplateRef:
                description: >-
                  An infrastructure machine template in the Cluster's namespace, used in place of
                  a MachineDeployment's.
                nullable: true
                properties:
                  apiGroup:
                    description: >-
                      The template's API group. Unset, it is Cluster API's usual group for such
                      templates.
                    nullable: true
                    type: string
                  apiVersion:
                    description: "GROUP/VERSION, in place of apiGroup. The version is not used: the template's CRD says which one is."
                    nullable: true
                    type: string
                  kind:
                    description: The template's kind, such as AzureMachineTemplate or KubeadmConfigTemplate.
                    maxLength: 63
                    minLength: 1
                    type: string
                  name:
                    description: The template's name.
                    maxLength: 253
                    minLength: 1
                    type: string
                required:
                - kind
                - name
                type: object
              interruption:
                description: What gives notice that a spot node is about to be taken away.
                properties:
                  conditions:
                    description: >-
                      Node conditions that give notice when they are True. Unset, it is
                      PreemptionScheduled.
                    items:
                      type: string
                    maxItems: 50
                    nullable: true
                    type: array
                  taints:
                    description: |-
                      Keys of taints that give notice. Unset, they are remediator.kubernetes.azure.com/unschedulable and
                      aks-node-termination-handler/preempt.
                    items:
                      type: string
                    maxItems: 50
                    nullable: true
                    type: array
                type: object
              kubelet:
                description: >-
                  Kubelet settings. They override the bootstrap template's, and planning counts
                  on them.
                properties:
                  evictionHard:
                    additionalProperties:
                      type: string
                    description: >-
                      Hard eviction thresholds by signal, such as memory.available, each a quantity
                      or a percentage.
                    type: object
                  kubeReserved:
                    additionalProperties:
                      pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    description: "What is set aside for Kubernetes' own processes: cpu, memory, ephemeral-storage or pid."
                    type: object
                  maxPods:
                    description: The most pods on a node.
                    format: int32
                    minimum: 1.0
                    nullable: true
                    type: integer
                  systemReserved:
                    additionalProperties:
                      pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    description: "What is set aside for the operating system: cpu, memory, ephemeral-storage or pid."
                    type: object
                type: object
              repair:
                description: When a node counts as broken, and is replaced.
                properties:
                  conditions:
                    description: >-
                      The states in which a node is broken. Unset, they are Ready False and Ready
                      Unknown, each for 10m.
                    items:
                      properties:
                        status:
                          description: Its status.
                          enum:
                          - "True"
                          - "False"
                          - Unknown
                          type: string
                        toleration:
                          description: How long it must have lasted; 10m if unset.
                          nullable: true
                          pattern: ^([0-9]+[smh])+$
                          type: string
                        type:
                          description: The type of the Node's condition.
                          maxLength: 316
                          minLength: 1
                          type: string
                      required:
                      - status
                      - type
                      type: object
                    maxItems: 50
                    nullable: true
                    type: array
                type: object
              scalableResourceSelector:
                description: |-
                  Picks the Cluster's MachineDeployments whose templates are cloned. They are never scaled or edited. Empty or
                  unset, it picks those labelled node.cluster.x-k8s.io/karpenter-member, or all if none is.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                          x-kubernetes-list-type: atomic
                      required:
                      - key
                      - operator
                      type: object
                    type: array
                    x-kubernetes-list-type: atomic
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
                x-kubernetes-map-type: atomic
              skipPreflightChecks:
                description: Version checks that shall not hold launches back.
                items:
                  enum:
                  - ControlPlaneIsStable
                  - KubernetesVersionSkew
                  - KubeadmVersionSkew
                  type: string
                type: array
                x-kubernetes-list-type: set
              timeouts:
                description: How long each stage of a node's start may take before the node is replaced.
                properties:
                  initialization:
                    description: From then until the Node is initialized; Never if unset.
                    nullable: true
                    pattern: ^(Never|([0-9]+[smh])+)$
                    type: string
                  launch:
                    description: >-
                      Until the provider has made the machine; 20m if unset. Time in a queue that is
                      moving does not count.
                    nullable: true
                    pattern: ^([0-9]+[smh])+$
                    type: string
                  registration:
                    description: From then until its Node registers; 15m if unset.
                    nullable: true
                    pattern: ^([0-9]+[smh])+$
                    type: string
                type: object
              version:
                description: >-
                  The nodes' Kubernetes version. Unset, it is the MachineDeployment's, else the
                  control plane's.
                maxLength: 256
                nullable: true
                pattern: ^v?[0-9]+\.[0-9]+\.[0-9]+([-+][0-9A-Za-z.+-]*)?$
                type: string
            type: object
            x-kubernetes-validations:
            - message: infrastructureTemplateRef and bootstrapTemplateRef go together
              rule: has(self.infrastructureTemplateRef) == has(self.bootstrapTemplateRef)
            - message: use either scalableResourceSelector or the template references
              rule: "!has(self.infrastructureTemplateRef) || !has(self.scalableResourceSelector) || !has(self.scalableResourceSelector.matchLabels) && !has(self.scalableResourceSelector.matchExpressions)"
          status:
            description: What the NodeClass resolved to.
            nullable: true
            properties:
              blueprints:
                description: The sets of templates that were found.
                items:
                  properties:
                    bootstrapTemplate:
                      description: The bootstrap template, as KIND/NAME.
                      nullable: true
                      type: string
                    infrastructureTemplate:
                      description: The infrastructure template, as KIND/NAME.
                      nullable: true
                      type: string
                    instanceTypes:
                      default: 0
                      description: How many sizes can boot these templates.
                      format: int64
                      type: integer
                    leftOut:
                      description: How many sizes cannot, for each reason.
                      items:
                        type: string
                      type: array
                    name:
                      description: >-
                        The MachineDeployment, or the infrastructure template where the NodeClass names
                        one.
                      type: string
                    problem:
                      description: Why nothing can be launched from these templates.
                      nullable: true
                      type: string
                    version:
                      description: The Kubernetes version of new nodes.
                      nullable: true
                      type: string
                  required:
                  - name
                  type: object
                type: array
              catalog:
                description: Where sizes and prices come from.
                nullable: true
                type: string
              cluster:
                description: The Cluster, as NAMESPACE/NAME.
                nullable: true
                type: string
              conditions:
                description: Ready says whether nodes can be launched, and if not, what is missing.
                items:
                  description: One aspect of an object's state.
                  properties:
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      default: ""
                      description: Why, in words.
                      maxLength: 32768
                      type: string
                    observedGeneration:
                      description: The generation of the object that was judged.
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      description: Why, in CamelCase.
                      maxLength: 1024
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - "True"
                      - "False"
                      - Unknown
                      type: string
                    type:
                      description: The aspect, in CamelCase.
                      maxLength: 316
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              zones:
                description: The zones in which nodes can be launched.
                items:
                  type: string
                type: array
            type: object
        title: ClusterAPINodeClass
        type: object
    served: true
    storage: true
    subresources:
      status: {}
