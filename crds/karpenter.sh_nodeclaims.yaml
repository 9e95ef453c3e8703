# Generated from crates/core/src/api. To update: UPDATE_EXPECT=1 cargo test crds
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeclaims.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodeClaim
    plural: nodeclaims
    singular: nodeclaim
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .metadata.labels.node\.kubernetes\.io/instance-type
      name: Type
      type: string
    - jsonPath: .metadata.labels.karpenter\.sh/capacity-type
      name: Capacity
      type: string
    - jsonPath: .metadata.labels.topology\.kubernetes\.io/zone
      name: Zone
      type: string
    - jsonPath: .status.nodeName
      name: Node
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .metadata.annotations.karpenter\.cluster\.x-k8s\.io/price-per-hour
      name: Price
      type: string
    - jsonPath: .status.imageID
      name: ImageID
      priority: 1
      type: string
    - jsonPath: .status.providerID
      name: ID
      priority: 1
      type: string
    - jsonPath: .metadata.labels.karpenter\.sh/nodepool
      name: NodePool
      priority: 1
      type: string
    - jsonPath: .spec.nodeClassRef.name
      name: NodeClass
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Drifted")].status
      name: Drifted
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: A request for one node, and the record of its life.
        properties:
          spec:
            description: The node that is wanted. It cannot change.
            properties:
              expireAfter:
                default: 720h
                description: How long the node may live, or Never.
                pattern: ^(Never|([0-9]+[smh])+)$
                type: string
              nodeClassRef:
                description: The NodeClass that says how the node is made.
                properties:
                  group:
                    description: The NodeClass's API group, without a version.
                    minLength: 1
                    pattern: ^[^/]*$
                    type: string
                  kind:
                    description: The NodeClass's kind.
                    minLength: 1
                    type: string
                  name:
                    description: The NodeClass's name.
                    minLength: 1
                    type: string
                required:
                - group
                - kind
                - name
                type: object
              requirements:
                description: What the node's labels must satisfy.
                items:
                  properties:
                    key:
                      description: The node label.
                      maxLength: 316
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      type: string
                      x-kubernetes-validations:
                      - message: >-
                          kubernetes.io/hostname and karpenter.sh labels are restricted, except
                          karpenter.sh/capacity-type and karpenter.sh/nodepool
                        rule: >-
                          self in ["karpenter.sh/capacity-type", "karpenter.sh/nodepool"] || !(self ==
                          'kubernetes.io/hostname' || self.matches('^([^/]*[.])?karpenter[.]sh/'))
                    minValues:
                      description: >-
                        How many different values of the label a node's candidate instance types must
                        keep.
                      maximum: 50.0
                      minimum: 1.0
                      type: integer
                    operator:
                      enum:
                      - In
                      - NotIn
                      - Exists
                      - DoesNotExist
                      - Gt
                      - Lt
                      - Gte
                      - Lte
                      type: string
                    values:
                      description: The values for In and NotIn, or one whole number for Gt, Lt, Gte and Lte.
                      items:
                        type: string
                      type: array
                      x-kubernetes-list-type: atomic
                  required:
                  - key
                  - operator
                  type: object
                maxItems: 100
                type: array
                x-kubernetes-list-type: atomic
                x-kubernetes-validations:
                - message: operators ['In'] need at least one value
                  rule: self.all(r, !(r.operator in ['In']) || has(r.values) && size(r.values) > 0)
                - message: operators Gt, Lt, Gte and Lte need exactly one whole number, 0 or more
                  rule: >-
                    self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(r.values) &&
                    size(r.values) == 1 && int(r.values[0]) >= 0)
                - message: minValues may not exceed the number of values
                  rule: >-
                    self.all(r, r.operator != 'In' || !has(r.minValues) || has(r.values) &&
                    size(r.values) >= r.minValues)
              resources:
                description: What must fit on the node.
                properties:
                  requests:
                    additionalProperties:
                      pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                      x-kubernetes-int-or-string: true
                    description: The requests of the node's pods and DaemonSets, summed.
                    type: object
                type: object
              startupTaints:
                description: >-
                  Taints that the node starts with and that something else removes. Pods need not
                  tolerate them.
                items:
                  properties:
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    key:
                      description: The taint's key.
                      minLength: 1
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      type: string
                    timeAdded:
                      description: When the taint was added.
                      format: date-time
                      type: string
                    value:
                      description: The taint's value.
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              taints:
                description: Taints that the node keeps.
                items:
                  properties:
                    effect:
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                    key:
                      description: The taint's key.
                      minLength: 1
                      pattern: >-
                        ^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$
                      type: string
                    timeAdded:
                      description: When the taint was added.
                      format: date-time
                      type: string
                    value:
                      description: The taint's value.
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                      type: string
                  required:
                  - effect
                  - key
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              terminationGracePeriod:
                description: >-
                  How long a drain may take before pods are deleted regardless of their
                  protection. Unset, it may take for ever.
                nullable: true
                pattern: ^([0-9]+[smh])+$
                type: string
            required:
            - nodeClassRef
            - requirements
            type: object
            x-kubernetes-validations:
            - message: spec is immutable
              rule: self == oldSelf
          status:
            description: What has become of the claim.
            nullable: true
            properties:
              allocatable:
                additionalProperties:
                  pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-int-or-string: true
                description: The part of the capacity that pods are expected to get.
                type: object
              capacity:
                additionalProperties:
                  pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-int-or-string: true
                description: The node's expected capacity.
                type: object
              conditions:
                description: Ready is Launched, Registered and Initialized together.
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
              imageID:
                description: The image that the machine boots, where the template names one.
                nullable: true
                type: string
              lastPodEventTime:
                description: When a pod last came to the node or left it.
                format: date-time
                nullable: true
                type: string
              nodeName:
                description: The Node, once it has registered.
                nullable: true
                type: string
              providerID:
                description: The machine's identifier, once the provider has made it.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: NodeClaim
        type: object
    served: true
    storage: true
    subresources:
      status: {}
