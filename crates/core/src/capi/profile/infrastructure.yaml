# Each entry is a NodeClass's spec.infrastructureProfile. The first that matches a kind and version counts.
- kind: AzureMachine
  sizeField: vmSize
  diskGiBField: osDisk.diskSizeGB
  imageField: image
  reservationField: capacityReservationGroupID
  # CAPZ never notices a VM that was only deallocated.
  spot: [{field: spotVMOptions, value: {evictionPolicy: Delete}}]
  droppedFields: [roleAssignmentName, systemAssignedIdentityRole.name]
  publicFields: [acceleratedNetworking, additionalCapabilities, additionalTags, allocatePublicIP, dataDisks,
    disableExtensionOperations, disableVMBootstrapExtension, dnsServers, enableIPForwarding, identity, image,
    networkInterfaces, osDisk, securityProfile, spotVMOptions, subnetName, userAssignedIdentities]
  subnetFields: [networkInterfaces.0.subnetName, subnetName]
  zoneNaming: RegionAndDomain
  failedStates: [Failed]
  lostStates: [Deleted]
  failures:
    - {code: SkuNotAvailable, rulesOut: Size, thisZoneOnlyIfUnknown: true, backoff: 23h, spotBackoff: 1h}
    - {code: ZonalAllocationFailed, rulesOut: Size, thisZoneOnly: true, allCapacityTypes: true, backoff: 1h}
    - {code: AllocationFailed, rulesOut: Size, allCapacityTypes: true, backoff: 1h}
    - {code: OverconstrainedZonalAllocationRequest, rulesOut: Size, thisZoneOnly: true, backoff: 1h}
    - {code: OverconstrainedAllocationRequest, rulesOut: Size, backoff: 1h}
    - {says: [LowPriorityCores quota], rulesOut: TotalQuota, backoff: 1h}
    - {says: [Total Regional Cores quota], rulesOut: TotalQuota}
    - {says: [Cores quota, "Current Limit: 0,"], rulesOut: FamilyQuota, backoff: 1h}
    - {says: [Cores quota], rulesOut: FamilyQuota}
    - {code: SubnetIsFull, rulesOut: Subnet, allCapacityTypes: true, backoff: 5m}
    - {code: InsufficientSubnetSize, rulesOut: Subnet, allCapacityTypes: true, backoff: 5m}
    - {code: SpotPriceGreaterThanProvidedMaxPrice, rulesOut: SizeFromTemplate, backoff: 1h}
    # CAPZ keeps the subscription's list of sizes for a day.
    - {says: [resource sku with name, not found in location], rulesOut: SizeFromTemplate, allCapacityTypes: true, backoff: 23h}
    # What the catalog's facts did not foresee.
    - {code: AzureSpotIsNotSupportedForThisVMSize, rulesOut: SizeFromTemplate, backoff: 23h}
    - {says: [size, is not available in the current region], rulesOut: SizeFromTemplate, allCapacityTypes: true, backoff: 23h}
    - {says: [not supported, security type], rulesOut: SizeFromTemplate, allCapacityTypes: true, backoff: 23h}
    - {says: [VM size, cannot boot], rulesOut: SizeFromTemplate, allCapacityTypes: true, backoff: 23h}
    - {says: [OS disk of Ephemeral VM, is not allowed], rulesOut: SizeFromTemplate, allCapacityTypes: true, backoff: 23h}
    - {says: [VM size, does not support], rulesOut: SizeFromTemplate, allCapacityTypes: true, backoff: 23h}
    - {says: [is not supported for VM type], rulesOut: SizeFromTemplate, allCapacityTypes: true, backoff: 23h}

- kind: AWSMachine
  sizeField: instanceType
  diskGiBField: rootVolume.size
  imageField: ami
  reservationField: capacityReservationId
  spot: [{field: spotMarketOptions, value: {}}, {field: marketType, value: Spot}]
  replacedFields: [capacityReservationPreference]
  droppedFields: [instanceID, networkInterfaces]
  publicFields: [instanceType, ami, rootVolume, nonRootVolumes, subnet, iamInstanceProfile, additionalSecurityGroups,
    additionalTags, spotMarketOptions, sshKeyName]
  subnetFields: [subnet]
  zonalSubnets: true
  lostStates: [terminated]
  failures:
    - {code: InsufficientInstanceCapacity, rulesOut: Size, thisZoneOnly: true, backoff: 3m}
    - {code: SpotMaxPriceTooLow, rulesOut: Size, thisZoneOnly: true}
    - {code: Unsupported, rulesOut: Size, thisZoneOnly: true, allCapacityTypes: true, backoff: 23h}
    - {code: VcpuLimitExceeded, rulesOut: FamilyQuota}
    - {code: MaxSpotInstanceCountExceeded, rulesOut: TotalQuota}
    - {code: InsufficientFreeAddressesInSubnet, rulesOut: Subnet, thisZoneOnly: true, allCapacityTypes: true, backoff: 5m}

- kind: GCPMachine
  sizeField: instanceType
  diskGiBField: rootDeviceSize
  imageField: image
  spot: [{field: provisioningModel, value: Spot}, {field: preemptible, value: true}]
  publicFields: [instanceType, image, imageFamily, rootDeviceSize, rootDeviceType, subnet, additionalLabels]
  subnetFields: [subnet]
  lostStates: [TERMINATED]
  reportsInEvents: true
  failures:
    - {says: [does not have enough resources available], rulesOut: Size, thisZoneOnly: true}
    - {says: [ZONE_RESOURCE_POOL_EXHAUSTED], rulesOut: Size, thisZoneOnly: true}
    - {says: ["Quota 'CPUS' exceeded"], rulesOut: TotalQuota}
    - {says: ["Quota 'PREEMPTIBLE_CPUS' exceeded"], rulesOut: TotalQuota}
    - {says: ["Quota '", exceeded], rulesOut: FamilyQuota}
    - {says: [IP space of, is exhausted], rulesOut: Subnet, allCapacityTypes: true, backoff: 5m}

- &openstack
  kind: OpenStackMachine
  versions: [v1beta1]
  sizeField: flavor
  diskGiBField: rootVolume.sizeGiB
  imageField: image
  replacedFields: [flavorID]
  publicFields: [flavor, flavorID, image, rootVolume, securityGroups, sshKeyName, tags]
  failedStates: [ERROR]
  lostStates: [DELETED]
  failures:
    - {says: [No valid host was found], rulesOut: Size, thisZoneOnly: true}
    - {says: [Quota exceeded], rulesOut: TotalQuota}
    - {says: [No more IP addresses available], rulesOut: Subnet, backoff: 5m}
    # CAPO often passes on no more of Nova's fault than this.
    - {code: InstanceStateError, rulesOut: Size, thisZoneOnly: true}
- <<: *openstack
  versions: []
  sizeField: flavor.filter.name
  replacedFields: [flavor.id]

- kind: HCloudMachine
  sizeField: type
  imageField: imageName
  publicFields: [type, imageName, placementGroupName, publicNetwork]
  zoneNaming: DomainAndSuffix
  failures:
    - {code: resource_unavailable, rulesOut: Size, thisZoneOnly: true}
    - {code: resource_limit_exceeded, rulesOut: TotalQuota}
    - {code: ServerTypeNotFound, rulesOut: Size, backoff: 23h}
    - {code: invalid_input, rulesOut: SizeFromTemplate, thisZoneOnly: true, backoff: 1h}

- kind: VSphereMachine
  cpuField: numCPUs
  memoryMiBField: memoryMiB
  diskGiBField: diskGiB
  imageField: template
  replacedFields: [numCoresPerSocket]
  publicFields: [numCPUs, memoryMiB, diskGiB, template, datastore, resourcePool, folder, network]
  failures:
    - {says: [Insufficient, resources], rulesOut: Size, thisZoneOnly: true}
    # CAPV does not always say why a task failed.
    - {code: TaskFailure, rulesOut: SizeFromTemplate, thisZoneOnly: true, backoff: 3m}
    - {code: TaskFailed, rulesOut: SizeFromTemplate, thisZoneOnly: true, backoff: 3m}
