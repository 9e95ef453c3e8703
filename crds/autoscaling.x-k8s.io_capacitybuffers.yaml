# Generated from crates/core/src/api. To update: UPDATE_EXPECT=1 cargo test crds
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: capacitybuffers.autoscaling.x-k8s.io
spec:
  group: autoscaling.x-k8s.io
  names:
    categories:
    - autoscaling
    kind: CapacityBuffer
    plural: capacitybuffers
    shortNames:
    - cb
    singular: capacitybuffer
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.provisioningStrategy
      name: Strategy
      type: string
    - jsonPath: .status.replicas
      name: Replicas
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Provisioning")].reason
      name: State
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: Room that is kept free for pods that do not exist yet.
        properties:
          spec:
            description: The kind of pod to keep room for, and how many.
            properties:
              limits:
                additionalProperties:
                  pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                  x-kubernetes-int-or-string: true
                description: >-
                  The most that the pods may request together. Alone, it gives as many pods as
                  fit.
                type: object
              percentage:
                description: How many pods, at least, as a percentage of the workload's replicas, rounded up.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              podTemplateRef:
                description: A PodTemplate in this namespace that describes the pods.
                nullable: true
                properties:
                  name:
                    description: The PodTemplate's name.
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              provisioningStrategy:
                default: buffer.x-k8s.io/active-capacity
                description: Only buffer.x-k8s.io/active-capacity is acted on.
                type: string
              replicas:
                description: How many pods, at least.
                format: int32
                minimum: 0.0
                nullable: true
                type: integer
              scalableRef:
                description: A workload in this namespace whose pods these are like.
                nullable: true
                properties:
                  apiGroup:
                    description: apps, which is also the default.
                    nullable: true
                    type: string
                  kind:
                    description: Deployment, StatefulSet or ReplicaSet.
                    minLength: 1
                    type: string
                  name:
                    description: The workload's name.
                    minLength: 1
                    type: string
                required:
                - kind
                - name
                type: object
            type: object
            x-kubernetes-validations:
            - message: use either podTemplateRef or scalableRef
              rule: "!has(self.podTemplateRef) || !has(self.scalableRef)"
            - message: podTemplateRef needs replicas or limits
              rule: has(self.replicas) || has(self.limits) || !has(self.podTemplateRef)
          status:
            description: What the buffer amounts to.
            nullable: true
            properties:
              conditions:
                description: >-
                  ReadyForProvisioning says whether the pods are known, and Provisioning whether
                  the room is there.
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
              podTemplateGeneration:
                description: Its generation.
                format: int64
                nullable: true
                type: integer
              podTemplateRef:
                description: The PodTemplate in use.
                nullable: true
                properties:
                  name:
                    description: The PodTemplate's name.
                    minLength: 1
                    type: string
                required:
                - name
                type: object
              provisioningStrategy:
                description: The strategy in use.
                nullable: true
                type: string
              replicas:
                description: How many pods room is kept for.
                format: int32
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: CapacityBuffer
        type: object
    served: true
    storage: true
    subresources:
      status: {}
