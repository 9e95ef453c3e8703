#!/usr/bin/env python3
"""Print a workload that is hard on the planner. The same arguments always give the same file.

limit           The NodePool's CPU limit is about half of what the pods request.
limit-priority  The same, and the pods have ten priorities.
host-affinity   Every second Deployment must share its nodes with the one before it.
soft-affinity   The same, as a preference.
teams           Each NodePool has a taint, a label and ten Deployments of its own.
pool-limits     The NodePools have many weights, and each has a limit of 40 CPUs.
pools-full      The same with 30 CPUs, which leaves pods over.
"""

import argparse
import json
from random import Random

from manifests import HOSTNAME, ZONE, Json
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

CPUS_PER_POOL = {"pool-limits": 40, "pools-full": 30}
WITH_MANY_POOLS = ("teams", *CPUS_PER_POOL)
NAMES = ("limit", "limit-priority", "host-affinity", "soft-affinity", *WITH_MANY_POOLS)
DEPLOYMENTS_PER_POOL = 10
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def preferred_affinity(field: str, topology_key: str, app: str) -> Json:
    preference = {"weight": 1, "podAffinityTerm": affinity_term(topology_key, app)}
    return {"affinity": {field: {PREFERRED: [preference]}}}


def scheduling_rules(name: str, index: int) -> Json:
    affinity = required_affinity if name == "host-affinity" else preferred_affinity
    if name.endswith("affinity") and index % 2 == 1:
        return affinity("podAffinity", HOSTNAME, f"a{index - 1}")
    rules = affinity("podAntiAffinity", HOSTNAME, f"a{index}")
    if name == "limit-priority":
        rules["priority"] = index % 10 * 100
    if name in WITH_MANY_POOLS:
        spread = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
        rules["topologySpreadConstraints"] = [affinity_term(ZONE, f"a{index}") | spread]
    if name == "teams":
        team = f"t{index // DEPLOYMENTS_PER_POOL}"
        rules["nodeSelector"] = {"team": team}
        rules["tolerations"] = [{"key": "team", "value": team}]
    return rules


def pool(name: str, index: int, size: int) -> Json:
    team = f"t{index}"
    made = node_pool(team)
    spec = made["spec"]
    if name == "teams":
        spec["template"]["metadata"] = {"labels": {"team": team}}
        taint = {"key": "team", "value": team, "effect": "NoSchedule"}
        spec["template"]["spec"]["taints"] = [taint]
    elif name in CPUS_PER_POOL:
        spec |= {"limits": {"cpu": CPUS_PER_POOL[name]}, "weight": index % 100 + 1}
    elif name.startswith("limit"):
        # A Deployment requests about 1.8 CPUs on average.
        spec["limits"] = {"cpu": size}
    return made


def hard_workload(name: str, size: int, seed: int) -> Json:
    rng = Random(f"{name}/{seed}")
    if name in WITH_MANY_POOLS:
        pools, deployments, replicas = size, size * DEPLOYMENTS_PER_POOL, 5
    else:
        pools, deployments, replicas = 1, size, 3
    items = [node_class(), *daemon_sets(), *(pool(name, index, size) for index in range(pools))]
    for index in range(deployments):
        spec = pod_spec(random_requests("service", rng)) | scheduling_rules(name, index)
        items.append(deployment(f"a{index}", replicas, spec))
    return object_list(items)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("size", type=int, help="how many Deployments, or how many NodePools")
    parser.add_argument("seed", type=int, nargs="?", default=1, help="default: 1")
    arguments = parser.parse_args()
    print(json.dumps(hard_workload(arguments.name, arguments.size, arguments.seed)))


if __name__ == "__main__":
    main()
