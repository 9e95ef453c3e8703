#!/usr/bin/env python3
"""Print a workload that is hard on the planner. The same arguments always give the same file.

With `limit`, the NodePool's CPU limit is about half of what the pods request. With
`host-affinity`, every second Deployment must share its nodes with the Deployment before it.
"""

import argparse
import json
from random import Random

from manifests import HOSTNAME, Json
from workload import (
    affinity_term,
    daemon_sets,
    deployment,
    node_class,
    node_pool,
    object_list,
    pod_spec,
    random_requests,
    required_affinity,
)

NAMES = ("limit", "host-affinity")
REPLICAS = 3
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def app_name(index: int) -> str:
    return f"a{index}"


def scheduling_rules(name: str, index: int) -> Json:
    if name == "limit":
        preference = {"weight": 1, "podAffinityTerm": affinity_term(HOSTNAME, app_name(index))}
        return {"affinity": {"podAntiAffinity": {PREFERRED: [preference]}}}
    if index % 2 == 1:
        return required_affinity("podAffinity", HOSTNAME, app_name(index - 1))
    return required_affinity("podAntiAffinity", HOSTNAME, app_name(index))


def hard_workload(name: str, deployments: int, seed: int) -> Json:
    rng = Random(f"{name}/{seed}")
    pool = node_pool("t0")
    if name == "limit":
        # A Deployment requests about 1.8 CPUs on average.
        pool["spec"]["limits"] = {"cpu": deployments}
    items = [node_class(), *daemon_sets(), pool]
    for index in range(deployments):
        spec = pod_spec(random_requests("service", rng)) | scheduling_rules(name, index)
        items.append(deployment(app_name(index), REPLICAS, spec))
    return object_list(items)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("deployments", type=int, help=f"each has {REPLICAS} replicas")
    parser.add_argument("seed", type=int, nargs="?", default=1, help="default: 1")
    arguments = parser.parse_args()
    print(json.dumps(hard_workload(arguments.name, arguments.deployments, arguments.seed)))


if __name__ == "__main__":
    main()
