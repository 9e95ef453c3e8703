# Generated from crates/core/src/api. To update: UPDATE_EXPECT=1 cargo test crds
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeoverlays.karpenter.sh
spec:
  group: karpenter.sh
  names:
    categories:
    - karpenter
    kind: NodeOverlay
    plural: nodeoverlays
    shortNames:
    - overlays
    singular: nodeoverlay
  scope: Cluster
  versions:
  - additionalPrinterColumns:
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
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A correction to the prices or extended resources of instance types.
        properties:
          spec:
            description: Which offerings are changed, and how.
            properties:
              capacity:
                additionalProperties:
                  pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-int-or-string: true
                description: Extended resources that the nodes will have.
                type: object
                x-kubernetes-validations:
                - message: capacity may hold only extended resources
                  rule: "!('cpu' in self || 'memory' in self || 'ephemeral-storage' in self || 'pods' in self)"
              price:
                description: The price per hour to use instead.
                nullable: true
                pattern: ^[0-9]+(\.[0-9]+)?$
                type: string
              priceAdjustment:
                description: A signed amount or percentage to add to the price, such as -20%.
                nullable: true
                pattern: ^([+-][0-9]*\.?[0-9]+|\+[0-9]*\.?[0-9]+%|-([0-9]{1,2}(\.[0-9]+)?|100)%)$
                type: string
              requirements:
                description: The offerings that the overlay applies to.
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
                - message: operators ['In', 'NotIn'] need at least one value
                  rule: >-
                    self.all(r, !(r.operator in ['In', 'NotIn']) || has(r.values) && size(r.values)
                    > 0)
                - message: operators Gt, Lt, Gte and Lte need exactly one whole number, 0 or more
                  rule: >-
                    self.all(r, !(r.operator in ['Gt', 'Lt', 'Gte', 'Lte']) || has(r.values) &&
                    size(r.values) == 1 && int(r.values[0]) >= 0)
              weight:
                description: Where overlays meet, the heaviest wins. Unset counts as 0.
                format: int32
                maximum: 10000.0
                minimum: 1.0
                nullable: true
                type: integer
            required:
            - requirements
            type: object
            x-kubernetes-validations:
            - message: set price or priceAdjustment, not both
              rule: "!(has(self.price) && has(self.priceAdjustment))"
          status:
            description: Whether the overlay is in use.
            nullable: true
            properties:
              conditions:
                description: >-
                  ValidationSucceeded is False for an overlay that is invalid or that conflicts
                  with another.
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
            type: object
        required:
        - spec
        title: NodeOverlay
        type: object
    served: true
    storage: true
    subresources:
      status: {}
