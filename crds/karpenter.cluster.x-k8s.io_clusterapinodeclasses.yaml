# Generated from crates/core/src/api. To update: UPDATE_EXPECT=1 cargo test crds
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
              bootstrapProfile:
                description: >-
                  Where labels, taints and kubelet arguments go in a bootstrap kind. It, too,
                  takes a built-in one's place.
                nullable: true
                properties:
                  kind:
                    description: The kind of the clone, such as RKE2Config.
                    maxLength: 63
                    minLength: 1
                    type: string
                  kubeletArguments:
                    description: Where kubelet arguments go.
                    nullable: true
                    properties:
                      field:
                        description: Where the entries go.
                        maxLength: 256
                        pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                        type: string
                      form:
                        description: |-
                          Map: by name. Strings: name=value, and key=value:Effect for taints. Flags: the same after two dashes.
                          Objects: with name and value, and Taint objects for taints.
                        enum:
                        - Map
                        - Strings
                        - Flags
                        - Objects
                        type: string
                    required:
                    - field
                    - form
                    type: object
                  kubeletConfigField:
                    description: A KubeletConfiguration, which is read for its reservations.
                    maxLength: 256
                    nullable: true
                    pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                    type: string
                  labels:
                    description: Where node labels go. Unset, in the kubelet argument node-labels.
                    nullable: true
                    properties:
                      field:
                        description: Where the entries go.
                        maxLength: 256
                        pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                        type: string
                      form:
                        description: |-
                          Map: by name. Strings: name=value, and key=value:Effect for taints. Flags: the same after two dashes.
                          Objects: with name and value, and Taint objects for taints.
                        enum:
                        - Map
                        - Strings
                        - Flags
                        - Objects
                        type: string
                    required:
                    - field
                    - form
                    type: object
                  patchesField:
                    description: >-
                      A list of YAML patches. If it is set, the other paths are inside those, and one
                      patch is added.
                    maxLength: 256
                    nullable: true
                    pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                    type: string
                  publicFields:
                    description: Fields whose values a Drifted condition may show.
                    items:
                      maxLength: 256
                      pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                      type: string
                    type: array
                  taints:
                    description: Where taints go. Unset, in the kubelet argument register-with-taints.
                    nullable: true
                    properties:
                      field:
                        description: Where the entries go.
                        maxLength: 256
                        pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                        type: string
                      form:
                        description: |-
                          Map: by name. Strings: name=value, and key=value:Effect for taints. Flags: the same after two dashes.
                          Objects: with name and value, and Taint objects for taints.
                        enum:
                        - Map
                        - Strings
                        - Flags
                        - Objects
                        type: string
                    required:
                    - field
                    - form
                    type: object
                  versions:
                    description: The API versions that it describes. Unset, all.
                    items:
                      type: string
                    type: array
                required:
                - kind
                type: object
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
              capacityReservations:
                description: >-
                  Capacity that is already paid for. It is offered with the capacity type
                  reserved, and used first.
                items:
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
                    instanceType:
                      description: The size that is reserved.
                      maxLength: 63
                      minLength: 1
                      type: string
                    zone:
                      description: The zone as Nodes are labelled. Unset, it is outside every zone.
                      nullable: true
                      type: string
                  required:
                  - count
                  - id
                  - instanceType
                  type: object
                maxItems: 200
                type: array
              catalogRef:
                description: |-
                  The InstanceCatalog of sizes and prices. Unset, Azure clusters use the built-in one, and elsewhere each blueprint
                  is one size.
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
              images:
                description: >-
                  Images by architecture, and what they can boot on. Unset, sizes must boot as
                  the template's own does.
                items:
                  properties:
                    architecture:
                      description: As in the label kubernetes.io/arch, such as arm64.
                      maxLength: 63
                      minLength: 1
                      type: string
                    diskControllers:
                      description: "On Azure: the disk controllers that the image supports, of which a size needs one."
                      items:
                        enum:
                        - SCSI
                        - NVMe
                        type: string
                      type: array
                    hyperVGenerations:
                      description: "On Azure: the Hyper-V generations, of which a size needs one."
                      items:
                        format: uint8
                        maximum: 2.0
                        minimum: 1.0
                        type: integer
                      type: array
                    image:
                      description: >-
                        The value of the template's image field for such sizes. Unset, the template's
                        stays.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - architecture
                  type: object
                maxItems: 8
                type: array
                x-kubernetes-list-map-keys:
                - architecture
                x-kubernetes-list-type: map
              infrastructureProfile:
                description: >-
                  Where size and spot go in an infrastructure kind. It takes the place of any
                  built-in profile of that kind.
                nullable: true
                properties:
                  cpuField:
                    description: Where the number of CPUs goes, for machines whose size has no name.
                    maxLength: 256
                    nullable: true
                    pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                    type: string
                  diskGiBField:
                    description: The size of the root disk, in GiB.
                    maxLength: 256
                    nullable: true
                    pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                    type: string
                  droppedFields:
                    description: Fields that only one machine may have, besides providerID and failureDomain.
                    items:
                      maxLength: 256
                      pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                      type: string
                    type: array
                  failedStates:
                    description: >-
                      Values of status.vmState or status.instanceState that mean that the machine
                      will not work.
                    items:
                      type: string
                    type: array
                  failures:
                    description: The errors that waiting does not mend. The first that matches counts.
                    items:
                      properties:
                        allCapacityTypes:
                          description: Whether it holds for the other capacity types too.
                          type: boolean
                        backoff:
                          description: For how long, the first time; 10m if unset.
                          nullable: true
                          pattern: ^([0-9]+[smh])+$
                          type: string
                        code:
                          description: An error code, matched as a whole word.
                          nullable: true
                          type: string
                        rulesOut:
                          description: |-
                            Size: with the larger ones of its quota family. SizeFromTemplate: from this blueprint only. FamilyQuota and
                            TotalQuota: more vCPUs than the quota has left. Subnet: every size in it.
                          enum:
                          - Size
                          - SizeFromTemplate
                          - FamilyQuota
                          - TotalQuota
                          - Subnet
                          type: string
                        says:
                          description: Texts that the error must all contain, in any case.
                          items:
                            type: string
                          type: array
                        spotBackoff:
                          description: The same for spot, where it differs.
                          nullable: true
                          pattern: ^([0-9]+[smh])+$
                          type: string
                        thisZoneOnly:
                          description: Whether that holds in the launch's zone only.
                          type: boolean
                        thisZoneOnlyIfUnknown:
                          description: >-
                            The same, but only with a catalog that puts every size in every zone, as the
                            built-in one does.
                          type: boolean
                      required:
                      - rulesOut
                      type: object
                    maxItems: 50
                    type: array
                  imageField:
                    description: Where an image of spec.images goes.
                    maxLength: 256
                    nullable: true
                    pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                    type: string
                  kind:
                    description: The kind of the clone, such as AWSMachine.
                    maxLength: 63
                    minLength: 1
                    type: string
                  lostStates:
                    description: Those that mean that it no longer exists.
                    items:
                      type: string
                    type: array
                  memoryMiBField:
                    description: Where the memory goes, in MiB, for machines whose size has no name.
                    maxLength: 256
                    nullable: true
                    pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                    type: string
                  publicFields:
                    description: Fields whose values a Drifted condition may show.
                    items:
                      maxLength: 256
                      pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                      type: string
                    type: array
                  replacedFields:
                    description: Further fields that would contradict a size from a catalog.
                    items:
                      maxLength: 256
                      pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                      type: string
                    type: array
                  reportsInEvents:
                    description: Whether the provider reports launch errors only as Events.
                    type: boolean
                  reservationField:
                    description: Where a capacity reservation's identifier goes.
                    maxLength: 256
                    nullable: true
                    pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                    type: string
                  sizeField:
                    description: Where the name of the size goes.
                    maxLength: 256
                    nullable: true
                    pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                    type: string
                  spot:
                    description: >-
                      The ways to ask for spot. The first is written; the others are only recognised,
                      and removed.
                    items:
                      properties:
                        field:
                          description: Where the value goes.
                          maxLength: 256
                          pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                          type: string
                        value:
                          description: An object is merged into the template's.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - field
                      - value
                      type: object
                    type: array
                  subnetFields:
                    description: The fields that can name the subnet.
                    items:
                      maxLength: 256
                      pattern: ^[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*$
                      type: string
                    type: array
                  versions:
                    description: The API versions that it describes. Unset, all.
                    items:
                      type: string
                    type: array
                  zonalSubnets:
                    description: >-
                      Whether a subnet lies in one zone, so that a template that names one cannot be
                      launched in another.
                    type: boolean
                  zoneNaming:
                    description: >-
                      How a Node's zone label follows from the Machine's failureDomain. Unset, they
                      are the same.
                    enum:
                    - Same
                    - RegionAndDomain
                    - DomainAndSuffix
                    - null
                    nullable: true
                    type: string
                required:
                - kind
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
                    description: >-
                      From then until the Node is initialized. Unset, 20m, or 1h with GPUs or
                      Windows, and a node that runs pods stays.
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
                    warnings:
                      description: What does not stop a launch, but should be known.
                      items:
                        type: string
                      type: array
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
                description: >-
                  Ready says whether nodes can be launched, and if not, what is missing.
                  NodesJoin says whether they come up.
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
              history:
                description: >-
                  The latest launches and removals, the oldest first. `karpenter-capi history`
                  prints them.
                items:
                  properties:
                    action:
                      description: Whether the nodes were Launched or Removed.
                      enum:
                      - Launched
                      - Removed
                      type: string
                    cause:
                      description: The word that metrics use for it, such as provisioned or underutilized.
                      type: string
                    currency:
                      description: The currency of that price, unless it is USD.
                      nullable: true
                      type: string
                    instanceTypes:
                      description: The first few of their sizes.
                      items:
                        type: string
                      type: array
                    nodeClaims:
                      description: The first few of their NodeClaims.
                      items:
                        type: string
                      type: array
                    nodePool:
                      description: The nodes' pool.
                      type: string
                    nodes:
                      description: How many nodes they were.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    pricePerHour:
                      description: What they cost together.
                      pattern: ^[0-9]+(\.[0-9]+)?$
                      type: string
                    time:
                      description: When the first of the nodes was asked for, or began to be removed.
                      format: date-time
                      type: string
                    workloads:
                      description: >-
                        The first few of the workloads that they were launched for or that ran on them,
                        as NAMESPACE/NAME.
                      items:
                        type: string
                      type: array
                  required:
                  - action
                  - cause
                  - instanceTypes
                  - nodeClaims
                  - nodePool
                  - nodes
                  - pricePerHour
                  - time
                  type: object
                type: array
              learned:
                description: >-
                  What launches have shown. The annotation
                  karpenter.cluster.x-k8s.io/forget-before clears it.
                properties:
                  devices:
                    description: The devices that DRA drivers have published for the nodes of each pool and size.
                    items:
                      properties:
                        devices:
                          description: >-
                            The devices. Serial numbers and bus addresses are replaced by numbers that show
                            which were equal.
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
                        instanceType:
                          description: The size.
                          type: string
                        nodePool:
                          description: The pool.
                          type: string
                        since:
                          description: When the node that showed them joined.
                          format: date-time
                          type: string
                      required:
                      - devices
                      - instanceType
                      - nodePool
                      - since
                      type: object
                    type: array
                  failingBlueprints:
                    description: Blueprints whose latest nodes failed to join.
                    items:
                      properties:
                        edition:
                          description: >-
                            A digest of the templates, the version and the NodeClass. A change may be the
                            fix, so it ends the stop.
                          type: string
                        failures:
                          description: How many nodes have failed since one last came up.
                          format: int32
                          type: integer
                        message:
                          description: What the provider said, or why the node was given up.
                          type: string
                        name:
                          description: The blueprint.
                          type: string
                        since:
                          description: When it last began.
                          format: date-time
                          type: string
                        strikes:
                          description: How often it has happened. Each time doubles the wait.
                          format: int32
                          type: integer
                        until:
                          description: When the next try may be made.
                          format: date-time
                          type: string
                      required:
                      - edition
                      - failures
                      - message
                      - name
                      - since
                      - strikes
                      - until
                      type: object
                    type: array
                  interruptions:
                    description: Spot offerings whose VMs the cloud has taken back lately.
                    items:
                      properties:
                        instanceType:
                          description: The size.
                          type: string
                        last:
                          description: When the last VM was taken back.
                          format: date-time
                          type: string
                        risk:
                          description: >-
                            What plans added to its price after the last loss, in hundredths of a percent.
                            It halves every six hours.
                          format: uint32
                          minimum: 0.0
                          type: integer
                        zone:
                          description: The zone.
                          nullable: true
                          type: string
                      required:
                      - instanceType
                      - last
                      - risk
                      type: object
                    type: array
                  measurements:
                    description: What real Nodes have reported, where that differs from the estimate.
                    items:
                      properties:
                        allocatable:
                          additionalProperties:
                            pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                          description: The least allocatable that such a Node has had.
                          type: object
                        capacity:
                          additionalProperties:
                            pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                          description: The least capacity that such a Node has had.
                          type: object
                        instanceType:
                          description: The size.
                          type: string
                        recipe:
                          description: A digest of the templates and kubelet settings that it holds for.
                          type: string
                        since:
                          description: When the first was seen.
                          format: date-time
                          type: string
                      required:
                      - allocatable
                      - capacity
                      - instanceType
                      - recipe
                      - since
                      type: object
                    type: array
                  observations:
                    description: How the latest nodes of each pool and size differed from what was planned.
                    items:
                      properties:
                        accelerated:
                          description: Whether the size has GPUs or other devices.
                          type: boolean
                        daemonSets:
                          additionalProperties:
                            properties:
                              requests:
                                additionalProperties:
                                  pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                                  x-kubernetes-int-or-string: true
                                description: What the pod requested.
                                type: object
                              template:
                                description: >-
                                  A digest of the DaemonSet's template. The entry counts only while that is
                                  unchanged.
                                type: string
                            required:
                            - requests
                            - template
                            type: object
                          description: DaemonSets that ran unforeseen or with other requests, by NAMESPACE/NAME.
                          type: object
                        instanceType:
                          description: Its size.
                          type: string
                        labels:
                          additionalProperties:
                            type: string
                          description: Labels that others added, and that some pod or DaemonSet selects.
                          type: object
                        node:
                          description: The Node, which may be gone by now.
                          type: string
                        nodePool:
                          description: Its pool.
                          type: string
                        recipe:
                          description: A digest of the templates and kubelet settings that it was made from.
                          type: string
                        resources:
                          additionalProperties:
                            pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                          description: Allocatable extended resources, such as slices of a GPU.
                          type: object
                        settled:
                          description: >-
                            Whether its agents have had their time. Until then, what it lacks may still
                            come.
                          type: boolean
                        since:
                          description: When it joined.
                          format: date-time
                          type: string
                        staticPods:
                          additionalProperties:
                            pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                          description: What its static pods request together.
                          nullable: true
                          type: object
                        taints:
                          description: Taints that others added soon after it joined, as key=value:Effect.
                          items:
                            type: string
                          type: array
                        undersized:
                          description: Whether it has over 5% less allocatable than its size was estimated to have.
                          type: boolean
                        volumeLimits:
                          additionalProperties:
                            pattern: ^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$
                            x-kubernetes-int-or-string: true
                          description: How many volumes can be attached, by CSI driver.
                          type: object
                      required:
                      - instanceType
                      - node
                      - nodePool
                      - recipe
                      - since
                      type: object
                    type: array
                  quotas:
                    description: Quotas that launches have run into.
                    items:
                      properties:
                        capacityType:
                          description: The machines that draw on it.
                          enum:
                          - reserved
                          - on-demand
                          - spot
                          type: string
                        cpus:
                          description: How many vCPUs our nodes may have of it.
                          format: int64
                          type: integer
                        family:
                          description: Unset, all families together.
                          nullable: true
                          type: string
                        message:
                          description: What the provider said, or why the node was given up.
                          type: string
                        since:
                          description: When it last began.
                          format: date-time
                          type: string
                        strikes:
                          description: How often it has happened. Each time doubles the wait.
                          format: int32
                          type: integer
                        until:
                          description: When the next try may be made.
                          format: date-time
                          type: string
                      required:
                      - capacityType
                      - cpus
                      - message
                      - since
                      - strikes
                      - until
                      type: object
                    type: array
                  shortages:
                    description: What the provider has refused.
                    items:
                      properties:
                        message:
                          description: What the provider said, or why the node was given up.
                          type: string
                        scope:
                          description: "The offerings that are ruled out: those that match every field that is set."
                          properties:
                            blueprint:
                              description: The blueprint.
                              nullable: true
                              type: string
                            capacityType:
                              description: The capacity type.
                              enum:
                              - reserved
                              - on-demand
                              - spot
                              - null
                              nullable: true
                              type: string
                            instanceType:
                              description: The size.
                              nullable: true
                              type: string
                            minCPUs:
                              description: See quotaFamily.
                              format: int64
                              nullable: true
                              type: integer
                            quotaFamily:
                              description: Sizes of this quota family that have at least minCPUs count as that size.
                              nullable: true
                              type: string
                            subnet:
                              description: The subnet as the template names it. Empty stands for the cluster's default one.
                              nullable: true
                              type: string
                            zone:
                              description: The zone.
                              nullable: true
                              type: string
                          type: object
                        since:
                          description: When it last began.
                          format: date-time
                          type: string
                        strikes:
                          description: How often it has happened. Each time doubles the wait.
                          format: int32
                          type: integer
                        until:
                          description: When the next try may be made.
                          format: date-time
                          type: string
                      required:
                      - message
                      - scope
                      - since
                      - strikes
                      - until
                      type: object
                    type: array
                  stuckPods:
                    description: Pending pods that did not run on the nodes that were made for them.
                    items:
                      properties:
                        cause:
                          description: |-
                            Why a pod did not run on a node. With Unfit, the node did not fit it. With Refused, the node seemed
                            to fit, but kube-scheduler left the pod pending. With NotBound, kube-scheduler chose a node and
                            could not bind the pod. With Rejected, the kubelet refused or evicted the pod.
                          enum:
                          - Unfit
                          - Refused
                          - NotBound
                          - Rejected
                          type: string
                        edition:
                          description: >-
                            A digest of what that pool's nodes are made from. A change may be the fix, so
                            it ends the wait.
                          type: string
                        message:
                          description: What the provider said, or why the node was given up.
                          type: string
                        misses:
                          description: How many nodes in a row were planned for such a pod, and did not get it.
                          format: uint32
                          minimum: 0.0
                          type: integer
                        nodePool:
                          description: The NodePool of the last such node.
                          type: string
                        pod:
                          description: One of the pods, as NAMESPACE/NAME.
                          type: string
                        schedulerMessage:
                          description: What kube-scheduler last said while such a node was there.
                          type: string
                        since:
                          description: When it last began.
                          format: date-time
                          type: string
                        strikes:
                          description: How often it has happened. Each time doubles the wait.
                          format: int32
                          type: integer
                        until:
                          description: When the next try may be made.
                          format: date-time
                          type: string
                        workload:
                          description: A digest of the pods' owner, scheduling constraints and volumes.
                          type: string
                      required:
                      - cause
                      - edition
                      - message
                      - misses
                      - nodePool
                      - pod
                      - since
                      - strikes
                      - until
                      - workload
                      type: object
                    type: array
                  suspects:
                    description: >-
                      Offerings whose node did not come up, for no known cause. They are used only if
                      nothing else fits.
                    items:
                      properties:
                        message:
                          description: What the provider said, or why the node was given up.
                          type: string
                        scope:
                          description: "The offerings that are ruled out: those that match every field that is set."
                          properties:
                            blueprint:
                              description: The blueprint.
                              nullable: true
                              type: string
                            capacityType:
                              description: The capacity type.
                              enum:
                              - reserved
                              - on-demand
                              - spot
                              - null
                              nullable: true
                              type: string
                            instanceType:
                              description: The size.
                              nullable: true
                              type: string
                            minCPUs:
                              description: See quotaFamily.
                              format: int64
                              nullable: true
                              type: integer
                            quotaFamily:
                              description: Sizes of this quota family that have at least minCPUs count as that size.
                              nullable: true
                              type: string
                            subnet:
                              description: The subnet as the template names it. Empty stands for the cluster's default one.
                              nullable: true
                              type: string
                            zone:
                              description: The zone.
                              nullable: true
                              type: string
                          type: object
                        since:
                          description: When it last began.
                          format: date-time
                          type: string
                        strikes:
                          description: How often it has happened. Each time doubles the wait.
                          format: int32
                          type: integer
                        until:
                          description: When the next try may be made.
                          format: date-time
                          type: string
                      required:
                      - message
                      - scope
                      - since
                      - strikes
                      - until
                      type: object
                    type: array
                  topologyKeys:
                    description: The labels by which storage drivers name a node's place.
                    items:
                      properties:
                        byZone:
                          additionalProperties:
                            type: string
                          description: Otherwise, its value in each zone.
                          type: object
                        key:
                          description: The driver's label.
                          type: string
                        sameAs:
                          description: The well-known label that has the same value, if one has.
                          nullable: true
                          type: string
                      required:
                      - key
                      type: object
                    type: array
                type: object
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
