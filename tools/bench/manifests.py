"""Reads the workloads and the catalog that the scripts in this folder generate.

This is not a general reader of Kubernetes objects. It knows only the fields and the units that
the generators use.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# Amounts by resource name, in thousandths of the resource's unit. A missing resource reads as 0.
Resources = Counter[str]

ARCH = "kubernetes.io/arch"
CAPACITY_TYPE = "karpenter.sh/capacity-type"
GPU = "nvidia.com/gpu"
HOSTNAME = "kubernetes.io/hostname"
SKU_FAMILY = "karpenter.azure.com/sku-family"
ZONE = "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

THOUSANDTHS_BY_SUFFIX = {"m": 1, "": 1000, "Mi": 1000 * 2**20, "Gi": 1000 * 2**30}


def read_json(path: Path) -> Json:
    document: Json = json.loads(path.read_text())
    return document


def thousandths(quantity: str) -> int:
    suffix = quantity.lstrip("0123456789")
    return int(quantity.removesuffix(suffix)) * THOUSANDTHS_BY_SUFFIX[suffix]


def parse_resources(quantities: dict[str, str]) -> Resources:
    return Counter({name: thousandths(quantity) for name, quantity in quantities.items()})


def objects_of_kind(workload: Json, kind: str) -> dict[str, Json]:
    """Returns the workload's objects of one kind, by name."""
    return {item["metadata"]["name"]: item for item in workload["items"] if item["kind"] == kind}


def template_spec(owner: Json) -> Json:
    """Returns the pod spec of a Deployment or DaemonSet, or the NodeClaim spec of a NodePool."""
    spec: Json = owner["spec"]["template"]["spec"]
    return spec


def pod_requests(owner: Json) -> Resources:
    """Returns what one pod of a Deployment or DaemonSet takes from its node."""
    [container] = template_spec(owner)["containers"]
    return parse_resources(container["resources"]["requests"] | {"pods": "1"})


def daemon_set_requests(workload: Json) -> Resources:
    """Returns what the DaemonSets take from each node. They all tolerate every taint."""
    total: Resources = Counter()
    for daemon_set in objects_of_kind(workload, "DaemonSet").values():
        total.update(pod_requests(daemon_set))
    return total


def available_resources(instance_type: Json, daemon_sets: Resources) -> Resources:
    """Returns what an empty node has left for the pods of Deployments."""
    available = parse_resources(instance_type["capacity"])
    available.subtract(parse_resources(instance_type["overhead"]))
    available.subtract(daemon_sets)
    return available


def pool_allows(pool: Json, instance_type: Json, capacity_type: str) -> bool:
    """Tests the pool's requirements, which all have the operator `In`."""
    labels = instance_type["labels"] | {CAPACITY_TYPE: capacity_type}
    return all(
        labels.get(requirement["key"]) in requirement["values"]
        for requirement in template_spec(pool)["requirements"]
    )


def tolerates(deployment: Json, pool: Json) -> bool:
    tolerations = template_spec(deployment).get("tolerations", [])
    tolerated = {toleration["key"] for toleration in tolerations}
    return all(taint["key"] in tolerated for taint in template_spec(pool).get("taints", []))
