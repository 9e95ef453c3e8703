# Generated from crates/core/src/api. To update: UPDATE_EXPECT=1 cargo test crds
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodepools.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodePool
    plural: nodepools
    singular: nodepool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.template.spec.nodeClassRef.name
      name: NodeClass
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.weight
      name: Weight
      priority: 1
      type: integer
    - jsonPath: .status.resources.cpu
      name: CPU
      priority: 1
      type: string
    - jsonPath: .status.resources.memory
      name: Memory
      priority: 1
      type: string
    name: v1
    schema:
      openAPIV3Schema:
        description: A family of nodes that may be launched for pending pods.
        properties:
          spec:
            description: The nodes that the pool may make, and when they may be removed.
            properties:
              disruption:
                default:
                  budgets:
                  - nodes: 10%
                  consolidateAfter: 0s
                  consolidationPolicy: WhenEmptyOrUnderutilized
                description: When the pool's nodes may be removed.
                properties:
                  budgets:
                    default:
                    - nodes: 10%
                    description: How many nodes may be disrupted at once. The strictest active budget counts.
                    items:
                      properties:
                        duration:
                          description: How long it stays active each time, in hours and minutes.
                          nullable: true
                          pattern: ^([0-9]+h([0-9]+m)?|[0-9]+m)(0s)?$
                          type: string
                        nodes:
                          default: 10%
                          description: A number of nodes, or a percentage of the pool's, rounded up.
                          pattern: ^([0-9]+|([0-9]{1,2}|100)%)$
                          type: string
                        reasons:
                          description: The reasons that this budget limits. Unset, it limits all.
                          items:
                            enum:
                            - Underutilized
                            - Empty
                            - Drifted
                            type: string
                          maxItems: 50
                          type: array
                          x-kubernetes-list-type: set
                        schedule:
                          description: When the budget becomes active, as a cron schedule in UTC. Unset, it always is.
                          nullable: true
                          pattern: >-
                            ^(@(yearly|annually|monthly|weekly|daily|midnight|hourly)|\s*\S+(\s+\S+){4,}\s*)$
                          type: string
                      type: object
                    maxItems: 50
                    type: array
                    x-kubernetes-list-type: atomic
                    x-kubernetes-validations:
                    - message: schedule and duration go together
                      rule: self.all(b, has(b.schedule) == has(b.duration))
                  consolidateAfter:
                    default: 0s
                    description: How long after its last pod came or left a node may be consolidated, or Never.
                    pattern: ^(Never|([0-9]+[smh])+)$
                    type: string
                  consolidationPolicy:
                    default: WhenEmptyOrUnderutilized
                    description: Which nodes may be consolidated.
                    enum:
                    - WhenEmpty
                    - WhenEmptyOrUnderutilized
                    - Balanced
                    type: string
                type: object
              limits:
                additionalProperties:
                  pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-int-or-string: true
                description: >-
                  The most capacity that the pool's nodes may have together. `nodes` limits their
                  number.
                type: object
              replicas:
                description: "Makes the pool static: it is never grown for pending pods."
                format: int64
                minimum: 0.0
                nullable: true
                type: integer
              template:
                description: What each of the pool's NodeClaims starts from.
                properties:
                  metadata:
                    description: Labels and annotations for the NodeClaims and their Nodes.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Annotations that every node gets.
                        type: object
                      labels:
                        additionalProperties:
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          type: string
                        description: Labels that every node gets.
                        maxProperties: 100
                        type: object
                        x-kubernetes-map-type: atomic
                        x-kubernetes-validations:
                        - message: >-
                            kubernetes.io/hostname and karpenter.sh labels are restricted, except
                            karpenter.sh/capacity-type
                          rule: >-
                            self.all(key, key in ["karpenter.sh/capacity-type"] || !(key ==
                            'kubernetes.io/hostname' || key.matches('^([^/]*[.])?karpenter[.]sh/')))
                    type: object
                  spec:
                    description: The NodeClaims' spec.
                    properties:
                      expireAfter:
                        default: 720h
                        description: How long a node may live, or Never.
                        pattern: ^(Never|([0-9]+[smh])+)$
                        type: string
                      nodeClassRef:
                        description: The NodeClass that says how nodes are made. Its group and kind cannot change.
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
                        x-kubernetes-validations:
                        - message: nodeClassRef.group is immutable
                          rule: self.group == oldSelf.group
                        - message: nodeClassRef.kind is immutable
                          rule: self.kind == oldSelf.kind
                      requirements:
                        description: What every node's labels must satisfy. Pods narrow them further.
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
                                  karpenter.sh/capacity-type
                                rule: >-
                                  self in ["karpenter.sh/capacity-type"] || !(self == 'kubernetes.io/hostname' ||
                                  self.matches('^([^/]*[.])?karpenter[.]sh/'))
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
                      startupTaints:
                        description: >-
                          Taints that nodes start with and that something else removes. Pods need not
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
                        description: Taints that every node keeps.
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
                required:
                - spec
                type: object
              weight:
                description: Heavier pools are used first. Unset counts as 0.
                format: int32
                maximum: 100.0
                minimum: 1.0
                nullable: true
                type: integer
            required:
            - template
            type: object
            x-kubernetes-validations:
            - message: replicas cannot be added to or removed from an existing NodePool
              rule: has(self.replicas) == has(oldSelf.replicas)
            - message: a static NodePool (one with replicas) cannot have a weight
              rule: "!has(self.replicas) || !has(self.weight)"
            - message: a static NodePool (one with replicas) can limit only nodes
              rule: "!has(self.replicas) || !has(self.limits) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)"
          status:
            description: What the pool holds now.
            nullable: true
            properties:
              conditions:
                description: Ready is ValidationSucceeded and NodeClassReady together.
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
              nodeClassObservedGeneration:
                description: The generation of the NodeClass that NodeRegistrationHealthy refers to.
                format: int64
                nullable: true
                type: integer
              nodes:
                default: 0
                description: The number of those nodes.
                format: int64
                type: integer
              resources:
                additionalProperties:
                  pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-int-or-string: true
                description: The capacity of the pool's nodes, apart from those being removed.
                type: object
            type: object
        required:
        - spec
        title: NodePool
        type: object
    served: true
    storage: true
    subresources:
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.nodes
      status: {}
