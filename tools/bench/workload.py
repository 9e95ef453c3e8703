#!/usr/bin/env python3
"""Print a reference workload: a List of a NodeClass, NodePools, DaemonSets and Deployments.

The same name and seed always give the same file.
"""

import argparse
import json
from dataclasses import dataclass
from random import Random

from manifests import ARCH, CAPACITY_TYPE, GPU, HOSTNAME, REQUIRED, SKU_FAMILY, ZONE, Json


@dataclass(frozen=True)
class Recipe:
    pods: int
    max_replicas: int
    # How often each kind of Deployment is drawn. `random_requests` and `scheduling_rules` define
    # the kinds.
    weights: dict[str, int]


# Recorded figures depend on the order of random draws, and so on the order of these weights.
MIXED = {"service": 4, "zonal": 3, "apart": 1, "compute": 1, "memory": 1}
SPREAD = {"service": 1, "zonal": 1, "hostspread": 1, "together": 1, "apart": 1}
RECIPES = {
    "web-200": Recipe(200, 20, {"service": 6, "zonal": 3, "apart": 1}),
    "gpu-500": Recipe(500, 30, {"service": 5, "zonal": 2, "gpu": 3}),
    "gpu-5k": Recipe(5_000, 100, {"gpu": 1}),
    "mixed-2k": Recipe(2_000, 60, MIXED),
    "batch-5k": Recipe(5_000, 300, {"compute": 1, "memory": 1}),
    "unique-5k": Recipe(5_000, 1, {"unique": 1}),
    "spread-10k": Recipe(10_000, 100, SPREAD),
    "mixed-20k": Recipe(20_000, 200, MIXED),
    "mixed-200k": Recipe(200_000, 200, MIXED),
}

# Each replica with anti-affinity needs a node of its own, which the lower bound does not see.
MAX_ANTI_AFFINITY_REPLICAS = 6

DAEMON_SET_REQUESTS = {
    "cni": {"cpu": "150m", "memory": "200Mi"},
    "logs": {"cpu": "100m", "memory": "200Mi"},
    "metrics": {"cpu": "50m", "memory": "100Mi"},
}


def random_requests(kind: str, rng: Random) -> dict[str, str]:
    if kind == "gpu":
        millicores = rng.choice([2000, 3000, 6000])
        gibibytes = rng.choice([8, 16, 24])
        return {"cpu": f"{millicores}m", "memory": f"{gibibytes}Gi", GPU: "1"}
    if kind == "compute":
        millicores = rng.choice([1000, 1500, 2000, 3000, 4000])
        mebibytes = millicores * rng.choice([1, 1, 2])
    elif kind == "memory":
        millicores = rng.choice([250, 500, 1000, 2000])
        mebibytes = millicores * rng.choice([6, 8, 12])
    elif kind == "unique":
        millicores = rng.randrange(50, 3000)
        mebibytes = rng.randrange(64, 12_000)
    else:
        millicores = rng.choice([100, 250, 250, 500, 500, 1000, 1500])
        mebibytes = rng.choice([128, 256, 512, 1024, 2048, 4096])
    return {"cpu": f"{millicores}m", "memory": f"{mebibytes}Mi"}


def topology_spread(topology_key: str, max_skew: int, app: str) -> Json:
    constraint = {
        "maxSkew": max_skew,
        "topologyKey": topology_key,
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": app}},
    }
    return {"topologySpreadConstraints": [constraint]}


def affinity_term(topology_key: str, app: str) -> Json:
    return {"topologyKey": topology_key, "labelSelector": {"matchLabels": {"app": app}}}


def required_affinity(field: str, topology_key: str, app: str) -> Json:
    """The field is `podAffinity` or `podAntiAffinity`."""
    return {"affinity": {field: {REQUIRED: [affinity_term(topology_key, app)]}}}


def scheduling_rules(kind: str, app: str) -> Json:
    """Returns the fields that a kind of Deployment adds to its pod spec."""
    match kind:
        case "zonal":
            return topology_spread(ZONE, 1, app)
        case "hostspread":
            return topology_spread(HOSTNAME, 2, app)
        case "apart":
            return required_affinity("podAntiAffinity", HOSTNAME, app)
        case "together":
            return required_affinity("podAffinity", ZONE, app)
        case "gpu":
            return {"tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]}
        case _:
            return {}


def pod_spec(requests: dict[str, str]) -> Json:
    resources = {"requests": requests}
    if GPU in requests:
        resources["limits"] = {GPU: requests[GPU]}
    return {"containers": [{"name": "main", "image": "example.com/pause", "resources": resources}]}


def pod_owner(kind: str, name: str, spec: Json) -> Json:
    labels = {"app": name}
    return {
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }


def deployment(name: str, replicas: int, spec: Json) -> Json:
    owner = pod_owner("Deployment", name, spec)
    owner["spec"] = {"replicas": replicas} | owner["spec"]
    return owner


def daemon_sets() -> list[Json]:
    tolerate_all = {"tolerations": [{"operator": "Exists"}]}
    return [
        pod_owner("DaemonSet", name, pod_spec(requests) | tolerate_all)
        for name, requests in DAEMON_SET_REQUESTS.items()
    ]


def node_class() -> Json:
    return {
        "apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1",
        "kind": "ClusterAPINodeClass",
        "metadata": {"name": "bench"},
        "spec": {"catalogRef": {"name": "bench"}, "scalableResourceSelector": {}},
    }


def node_pool(name: str, *, has_gpus: bool = False) -> Json:
    families = ["N"] if has_gpus else ["D", "E", "F"]
    spec: Json = {
        "nodeClassRef": {
            "group": "karpenter.cluster.x-k8s.io",
            "kind": "ClusterAPINodeClass",
            "name": "bench",
        },
        "requirements": [
            {"key": ARCH, "operator": "In", "values": ["amd64"]},
            {"key": CAPACITY_TYPE, "operator": "In", "values": ["on-demand"]},
            {"key": SKU_FAMILY, "operator": "In", "values": families},
        ],
    }
    if has_gpus:
        spec["taints"] = [{"key": GPU, "effect": "NoSchedule"}]
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodePool",
        "metadata": {"name": name},
        "spec": {
            "template": {"spec": spec},
            "disruption": {
                "consolidationPolicy": "WhenEmptyOrUnderutilized",
                "consolidateAfter": "0s",
            },
        },
    }


def object_list(items: list[Json]) -> Json:
    return {"apiVersion": "v1", "kind": "List", "items": items}


def workload(name: str, seed: int) -> Json:
    recipe = RECIPES[name]
    rng = Random(f"{name}/{seed}")
    items = [node_class(), node_pool("default")]
    if "gpu" in recipe.weights:
        items.append(node_pool("gpu", has_gpus=True))
    items += daemon_sets()

    pods_left = recipe.pods
    while pods_left > 0:
        [kind] = rng.choices(list(recipe.weights), list(recipe.weights.values()))
        max_replicas = recipe.max_replicas
        if kind == "apart":
            max_replicas = min(max_replicas, MAX_ANTI_AFFINITY_REPLICAS)
        replicas = min(pods_left, rng.randint(1, max_replicas))
        app = f"{kind}{len(items)}"
        spec = pod_spec(random_requests(kind, rng)) | scheduling_rules(kind, app)
        items.append(deployment(app, replicas, spec))
        pods_left -= replicas
    return object_list(items)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("seed", type=int, nargs="?", default=1, help="default: 1")
    arguments = parser.parse_args()
    print(json.dumps(workload(arguments.name, arguments.seed)))


if __name__ == "__main__":
    main()
