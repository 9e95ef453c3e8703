#!/usr/bin/env python3
"""Print a settled cluster's Nodes and running Pods, one JSON object to a line.

This is input for `cargo bench --bench footprint -- idle NODES FILE`. The objects carry the image
lists, variables and probes that real ones have, because those take memory in a controller's cache.
"""

import argparse
import json

from manifests import ARCH, HOSTNAME, ZONE, Json

PODS_PER_NODE = 30
PODS_PER_APP = 50
PODS_PER_TEAM = 5000
IMAGES_PER_NODE = 30
VARIABLES_PER_POD = 12
START_TIME = "2026-01-01T00:00:00Z"
VM_ID_PREFIX = "/subscriptions/0/resourceGroups/g/providers/Microsoft.Compute/virtualMachines"


def node_name(index: int) -> str:
    return f"worker-{index}"


def node(index: int) -> Json:
    name = node_name(index)
    capacity = {"cpu": "16", "memory": "64Gi", "pods": "110", "ephemeral-storage": "120Gi"}
    labels = {
        HOSTNAME: name,
        ARCH: "amd64",
        "kubernetes.io/os": "linux",
        "node.kubernetes.io/instance-type": "Standard_D16s_v5",
        ZONE: f"centralus-{index % 3 + 1}",
    }
    images = [
        {"names": [f"example.com/app-{number}@sha256:{number:064x}"], "sizeBytes": 10**8}
        for number in range(IMAGES_PER_NODE)
    ]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "spec": {"providerID": f"azure://{VM_ID_PREFIX}/{name}"},
        "status": {
            "capacity": capacity,
            "allocatable": capacity,
            "images": images,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def pod(index: int, nodes: int) -> Json:
    app = f"app-{index // PODS_PER_APP}"
    container = {
        "name": "main",
        "image": f"example.com/{app}:1.2.3",
        "env": [
            {"name": f"SETTING_{number}", "value": f"value-{number}-for-{app}"}
            for number in range(VARIABLES_PER_POD)
        ],
        "ports": [{"name": "http", "containerPort": 8080}],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": "http"}},
        "resources": {
            "requests": {"cpu": "250m", "memory": "512Mi"},
            "limits": {"memory": "512Mi"},
        },
        "volumeMounts": [{"name": "config", "mountPath": "/etc/app"}],
    }
    conditions = [
        {"type": condition, "status": "True", "lastTransitionTime": START_TIME}
        for condition in ("PodScheduled", "Initialized", "ContainersReady", "Ready")
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{app}-{index}",
            "namespace": "default",
            "labels": {"app": app, "team": f"t{index // PODS_PER_TEAM}"},
        },
        "spec": {
            "nodeName": node_name(index % nodes),
            "containers": [container],
            "volumes": [{"name": "config", "configMap": {"name": app}}],
        },
        "status": {"phase": "Running", "startTime": START_TIME, "conditions": conditions},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=int, help=f"each runs {PODS_PER_NODE} pods")
    nodes = parser.parse_args().nodes
    for index in range(nodes):
        print(json.dumps(node(index)))
    for index in range(nodes * PODS_PER_NODE):
        print(json.dumps(pod(index, nodes)))


if __name__ == "__main__":
    main()
