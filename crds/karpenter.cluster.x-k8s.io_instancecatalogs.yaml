# Generated from crates/core/src/api. To update: UPDATE_EXPECT=1 cargo test crds
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: instancecatalogs.karpenter.cluster.x-k8s.io
spec:
  group: karpenter.cluster.x-k8s.io
  names:
    categories:
    - karpenter
    kind: InstanceCatalog
    plural: instancecatalogs
    singular: instancecatalog
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.instanceTypes
      name: Types
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The machine sizes that a NodeClass may use, with their prices.
        properties:
          spec:
            description: Sizes and their prices.
            properties:
              azure:
                description: >-
                  Further sizes, over the built-in Azure facts. `karpenter-capi catalog import`
                  writes it.
                nullable: true
                properties:
                  disksPerMonth:
                    additionalProperties:
                      pattern: ^[0-9]+(\.[0-9]+)?$
                      type: string
                    description: >-
                      What a managed disk costs per month, by its tier, such as "P10 LRS". Other
                      tiers have the built-in prices.
                    type: object
                  region:
                    description: The region, such as westeurope.
                    pattern: ^[a-z0-9]{1,50}$
                    type: string
                  sizes:
                    description: >-
                      The sizes that the subscription can use there. Facts that an entry leaves out
                      are the built-in ones.
                    items:
                      properties:
                        cpus:
                          description: The vCPUs that the guest gets.
                          format: int64
                          nullable: true
                          type: integer
                        dataDisks:
                          description: How many data disks it takes.
                          format: int64
                          nullable: true
                          type: integer
                        evicted:
                          description: >-
                            The percentage of its spot VMs that Azure takes back in an hour. Unset, the
                            mean of the other sizes.
                          format: uint8
                          maximum: 255.0
                          minimum: 0.0
                          nullable: true
                          type: integer
                        family:
                          description: The quota family.
                          nullable: true
                          type: string
                        gpus:
                          description: The GPUs that the guest sees.
                          format: int64
                          nullable: true
                          type: integer
                        has:
                          description: Features that it has, against the built-in facts.
                          items:
                            enum:
                            - Arm64
                            - PremiumStorage
                            - AcceleratedNetworking
                            - EphemeralOSDisk
                            - EncryptionAtHost
                            - TrustedLaunch
                            - Generation1
                            - Generation2
                            - SCSI
                            - NVMe
                            - SNP
                            - TDX
                            type: string
                          type: array
                        lacks:
                          description: Features that it lacks, against the built-in facts.
                          items:
                            enum:
                            - Arm64
                            - PremiumStorage
                            - AcceleratedNetworking
                            - EphemeralOSDisk
                            - EncryptionAtHost
                            - TrustedLaunch
                            - Generation1
                            - Generation2
                            - SCSI
                            - NVMe
                            - SNP
                            - TDX
                            type: string
                          type: array
                        memoryMiB:
                          description: The nominal memory.
                          format: int64
                          nullable: true
                          type: integer
                        name:
                          description: The size, such as Standard_D4s_v5.
                          maxLength: 63
                          minLength: 1
                          type: string
                        onDemand:
                          description: The price per hour. Unset, it is not offered on demand.
                          nullable: true
                          pattern: ^[0-9]+(\.[0-9]+)?$
                          type: string
                        osDiskGiB:
                          description: The largest ephemeral OS disk.
                          format: int64
                          nullable: true
                          type: integer
                        p1y:
                          description: What it draws per hour from a one-year savings plan.
                          nullable: true
                          pattern: ^[0-9]+(\.[0-9]+)?$
                          type: string
                        p3y:
                          description: What it draws per hour from a three-year savings plan.
                          nullable: true
                          pattern: ^[0-9]+(\.[0-9]+)?$
                          type: string
                        quotaCPUs:
                          description: The vCPUs that count against quota.
                          format: int64
                          nullable: true
                          type: integer
                        spot:
                          description: The price per hour. Unset, it is not offered as spot.
                          nullable: true
                          pattern: ^[0-9]+(\.[0-9]+)?$
                          type: string
                        ultra:
                          description: >-
                            The zones in which it takes ultra disks. Unset, all, if it takes premium
                            storage.
                          items:
                            format: uint8
                            maximum: 255.0
                            minimum: 0.0
                            type: integer
                          nullable: true
                          type: array
                        win:
                          description: What the Windows licence adds on demand. Unset, the built-in rate for each vCPU.
                          nullable: true
                          pattern: ^[0-9]+(\.[0-9]+)?$
                          type: string
                        winSpot:
                          description: What the Windows licence adds to spot.
                          nullable: true
                          pattern: ^[0-9]+(\.[0-9]+)?$
                          type: string
                        zones:
                          description: The numbers of its zones. Unset, it runs outside every zone.
                          items:
                            format: uint8
                            maximum: 255.0
                            minimum: 0.0
                            type: integer
                          type: array
                      required:
                      - name
                      type: object
                    maxItems: 5000
                    type: array
                    x-kubernetes-list-type: atomic
                required:
                - region
                - sizes
                type: object
              currency:
                description: The currency of all its prices, such as EUR. Unset, it is USD.
                nullable: true
                pattern: ^[A-Z]{3}$
                type: string
              instanceTypes:
                description: >-
                  The sizes, each named once, with their whole prices. With neither these nor
                  azure, the built-in sizes are used.
                items:
                  properties:
                    capacity:
                      additionalProperties:
                        pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                        x-kubernetes-int-or-string: true
                      description: >-
                        What a Node of this size reports as its capacity. It needs cpu and memory; pods
                        defaults to 110.
                      type: object
                    devices:
                      description: >-
                        The devices that DRA drivers publish for it. A size with nvidia.com/gpu needs
                        no entry for those GPUs.
                      items:
                        description: >-
                          Devices of one kind, as a catalog describes them and as a NodeClass remembers
                          them.
                        properties:
                          attributes:
                            additionalProperties:
                              properties:
                                bool:
                                  description: True or false.
                                  nullable: true
                                  type: boolean
                                int:
                                  description: A whole number.
                                  format: int64
                                  nullable: true
                                  type: integer
                                string:
                                  description: Text.
                                  nullable: true
                                  type: string
                                version:
                                  description: A semantic version, such as 8.0.0.
                                  nullable: true
                                  type: string
                              type: object
                            description: Their attributes, as in a ResourceSlice.
                            type: object
                          capacity:
                            additionalProperties:
                              pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                              x-kubernetes-int-or-string: true
                            description: "The capacities of each, such as memory: 80Gi."
                            type: object
                          count:
                            description: How many of them a node has.
                            format: uint8
                            maximum: 128.0
                            minimum: 1.0
                            type: integer
                          driver:
                            description: The DRA driver that publishes them.
                            maxLength: 63
                            minLength: 1
                            type: string
                        required:
                        - count
                        - driver
                        type: object
                      type: array
                      x-kubernetes-list-type: atomic
                    labels:
                      additionalProperties:
                        type: string
                      description: Labels that nodes of this size get.
                      type: object
                    name:
                      description: >-
                        The size as the provider spells it. It becomes the label
                        node.kubernetes.io/instance-type.
                      maxLength: 63
                      minLength: 1
                      type: string
                    offerings:
                      description: Where and how the size can be had.
                      items:
                        properties:
                          capacityType:
                            description: How it is paid for.
                            enum:
                            - reserved
                            - on-demand
                            - spot
                            type: string
                          price:
                            description: The price per hour.
                            pattern: ^[0-9]+(\.[0-9]+)?$
                            type: string
                          reservation:
                            description: The reservation that a reserved offering draws on.
                            nullable: true
                            properties:
                              count:
                                description: How many machines it holds for this cluster.
                                format: int64
                                minimum: 0.0
                                type: integer
                              id:
                                description: The provider's identifier; on Azure, that of the capacity reservation group.
                                minLength: 1
                                type: string
                            required:
                            - count
                            - id
                            type: object
                          zones:
                            description: >-
                              The zones as Nodes are labelled, such as westeurope-2. Unset, the size runs
                              outside every zone.
                            items:
                              type: string
                            type: array
                        required:
                        - capacityType
                        - price
                        type: object
                      type: array
                      x-kubernetes-list-type: atomic
                    overhead:
                      additionalProperties:
                        pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                        x-kubernetes-int-or-string: true
                      description: >-
                        The part of it that pods cannot have. Unset, it follows from the kubelet's
                        settings.
                      type: object
                    quotaFamily:
                      description: The family whose quota it draws on. It is known for Azure's sizes.
                      nullable: true
                      type: string
                    volumeLimits:
                      additionalProperties:
                        pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                        x-kubernetes-int-or-string: true
                      description: How many volumes can be attached, by CSI driver.
                      type: object
                  required:
                  - capacity
                  - name
                  - offerings
                  type: object
                maxItems: 5000
                type: array
                x-kubernetes-list-type: atomic
              quotas:
                description: vCPU quotas that launches stay within.
                items:
                  properties:
                    capacityType:
                      description: The machines that draw on it.
                      enum:
                      - reserved
                      - on-demand
                      - spot
                      type: string
                    family:
                      description: Unset, all families together.
                      nullable: true
                      type: string
                    limit:
                      description: In vCPUs.
                      format: int64
                      minimum: 0.0
                      type: integer
                    used:
                      description: How many were in use when it was read, by this cluster and any other.
                      format: int64
                      minimum: 0.0
                      type: integer
                  required:
                  - capacityType
                  - limit
                  type: object
                maxItems: 1000
                type: array
                x-kubernetes-list-type: atomic
              reservations:
                description: Reserved VM instances, which plans use before they buy anything else.
                items:
                  properties:
                    expires:
                      description: >-
                        When it ends. A date stands for the start of that day in UTC. Unset, it does
                        not end.
                      nullable: true
                      type: string
                    flexible:
                      description: Whether it also covers the other sizes of the series. Unset, it does.
                      nullable: true
                      type: boolean
                    instanceType:
                      description: The size that was reserved, such as Standard_D8s_v5.
                      maxLength: 63
                      minLength: 1
                      type: string
                    name:
                      description: What reports and events call it.
                      maxLength: 100
                      nullable: true
                      type: string
                    quantity:
                      description: How many VMs of that size were reserved.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    share:
                      description: How much of it this cluster may use, such as 50%. Unset, all of it.
                      nullable: true
                      type: string
                    starts:
                      description: When it begins, such as 2027-01-01 or 2027-01-01T12:00:00Z. Unset, it has begun.
                      nullable: true
                      type: string
                  required:
                  - instanceType
                  - quantity
                  type: object
                maxItems: 500
                type: array
                x-kubernetes-list-type: atomic
              savingsPlans:
                description: Savings plans for compute, which plans use next.
                items:
                  properties:
                    discount:
                      description: >-
                        How far below the list price VMs draw on it, such as 30%. It counts for sizes
                        without an imported rate. Unset, they draw their list price.
                      nullable: true
                      type: string
                    expires:
                      description: >-
                        When it ends. A date stands for the start of that day in UTC. Unset, it does
                        not end.
                      nullable: true
                      type: string
                    name:
                      description: What reports and events call it.
                      maxLength: 100
                      nullable: true
                      type: string
                    perHour:
                      description: The amount that is committed for each hour, in the catalog's currency.
                      pattern: ^[0-9]+(\.[0-9]+)?$
                      type: string
                    share:
                      description: How much of it this cluster may use, such as 50%. Unset, all of it.
                      nullable: true
                      type: string
                    starts:
                      description: When it begins, such as 2027-01-01 or 2027-01-01T12:00:00Z. Unset, it has begun.
                      nullable: true
                      type: string
                    term:
                      default: P1Y
                      description: The term decides the rates at which VMs draw on the amount. Unset, it is P1Y.
                      enum:
                      - P3Y
                      - P1Y
                      type: string
                  required:
                  - perHour
                  type: object
                maxItems: 100
                type: array
                x-kubernetes-list-type: atomic
            type: object
          status:
            description: Whether the catalog can be used.
            nullable: true
            properties:
              conditions:
                description: Ready is False when an entry is invalid.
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
              instanceTypes:
                default: 0
                description: How many sizes it holds.
                format: int64
                type: integer
              quotaShares:
                description: "For each quota that was partly used: how much of that was ours."
                items:
                  properties:
                    own:
                      description: The vCPUs that our nodes had of it then.
                      format: int64
                      type: integer
                    quota:
                      description: The quota as it was when it was first seen.
                      properties:
                        capacityType:
                          description: The machines that draw on it.
                          enum:
                          - reserved
                          - on-demand
                          - spot
                          type: string
                        family:
                          description: Unset, all families together.
                          nullable: true
                          type: string
                        limit:
                          description: In vCPUs.
                          format: int64
                          minimum: 0.0
                          type: integer
                        used:
                          description: How many were in use when it was read, by this cluster and any other.
                          format: int64
                          minimum: 0.0
                          type: integer
                      required:
                      - capacityType
                      - limit
                      type: object
                  required:
                  - own
                  - quota
                  type: object
                type: array
            type: object
        required:
        - spec
        title: InstanceCatalog
        type: object
    served: true
    storage: true
    subresources:
      status: {}
