# Each entry is a NodeClass's spec.bootstrapProfile. The first that matches a kind and version counts.
- &kubeadm
  kind: KubeadmConfig
  versions: [v1beta1]
  taints: {field: joinConfiguration.nodeRegistration.taints, form: Objects}
  kubeletArguments: {field: joinConfiguration.nodeRegistration.kubeletExtraArgs, form: Map}
  publicFields: [joinConfiguration.nodeRegistration]
- <<: *kubeadm
  versions: []
  kubeletArguments: {field: joinConfiguration.nodeRegistration.kubeletExtraArgs, form: Objects}

- kind: RKE2Config
  labels: {field: agentConfig.nodeLabels, form: Strings}
  taints: {field: agentConfig.nodeTaints, form: Strings}
  kubeletArguments: {field: agentConfig.kubelet.extraArgs, form: Strings}
  publicFields: [agentConfig.nodeLabels, agentConfig.nodeTaints]

- kind: KThreesConfig
  labels: {field: agentConfig.nodeLabels, form: Strings}
  taints: {field: agentConfig.nodeTaints, form: Strings}
  kubeletArguments: {field: agentConfig.kubeletArgs, form: Strings}
  publicFields: [agentConfig.nodeLabels, agentConfig.nodeTaints]

- kind: TalosConfig
  patchesField: strategicPatches
  labels: {field: machine.nodeLabels, form: Map}
  # Talos refuses machine.nodeTaints on workers.
  taints: {field: machine.kubelet.extraConfig.registerWithTaints, form: Objects}
  kubeletArguments: {field: machine.kubelet.extraArgs, form: Map}
  kubeletConfigField: machine.kubelet.extraConfig
  publicFields: [talosVersion]

- kind: EKSConfig
  kubeletArguments: {field: kubeletExtraArgs, form: Map}

- kind: NodeadmConfig
  kubeletArguments: {field: kubelet.flags, form: Flags}
  kubeletConfigField: kubelet.config
