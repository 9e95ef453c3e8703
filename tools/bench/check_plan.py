#!/usr/bin/env python3
"""Check the output of `karpenter-capi plan -o json` for a generated workload, and print its price.

The checker shares no code with the planner, and takes prices and capacities from the catalog. It
requires every pod to be placed. It exits with 1 at the first broken rule.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from manifests import (
    HOSTNAME,
    REQUIRED,
    ZONE,
    Json,
    available_resources,
    daemon_set_requests,
    objects_of_kind,
    pod_requests,
    pool_allows,
    read_json,
    template_spec,
    tolerates,
)


class InvalidPlanError(Exception):
    """The plan breaks a rule."""


def selected_app(rule: Json) -> str:
    """Returns the Deployment that an affinity term or a topology spread constraint selects."""
    return str(rule["labelSelector"]["matchLabels"]["app"])


def required_terms(spec: Json, field: str) -> list[Json]:
    terms: list[Json] = spec.get("affinity", {}).get(field, {}).get(REQUIRED, [])
    return terms


def offering_price(instance_type: Json, capacity_type: str, zone: str) -> float:
    for offering in instance_type["offerings"]:
        if offering["capacityType"] == capacity_type and zone in offering["zones"]:
            return float(offering["price"])
    raise InvalidPlanError(f"{instance_type['name']} is not offered as {capacity_type} in {zone}")


class Cluster:
    """The nodes of a plan, with their pods."""

    def __init__(self, workload: Json, catalog: Json) -> None:
        self.instance_types = {entry["name"]: entry for entry in catalog["spec"]["instanceTypes"]}
        self.zones = {
            zone
            for instance_type in self.instance_types.values()
            for offering in instance_type["offerings"]
            for zone in offering["zones"]
        }
        self.pools = objects_of_kind(workload, "NodePool")
        self.deployments = objects_of_kind(workload, "Deployment")
        self.requests = {app: pod_requests(owner) for app, owner in self.deployments.items()}
        self.daemon_sets = daemon_set_requests(workload)

        self.price = 0.0
        self.placed_pods: set[str] = set()
        # For each Deployment and topology key, this counts the pods in each occupied domain.
        self.pod_counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)

    def add_node(self, node: str, claim: Json) -> None:
        instance_type = self.instance_types.get(claim["instanceType"])
        if instance_type is None:
            raise InvalidPlanError(f"{claim['instanceType']} is not in the catalog")
        pool_name = claim["nodePool"]
        pool = self.pools.get(pool_name)
        if pool is None:
            raise InvalidPlanError(f"NodePool {pool_name} is not in the workload")
        self.price += offering_price(instance_type, claim["capacityType"], claim["zone"])
        if not pool_allows(pool, instance_type, claim["capacityType"]):
            raise InvalidPlanError(f"NodePool {pool_name} does not allow {instance_type['name']}")

        available = available_resources(instance_type, self.daemon_sets)
        for pod in claim["pods"]:
            # A plan names the pods of a Deployment NAMESPACE/DEPLOYMENT-INDEX.
            app = pod.partition("/")[2].rpartition("-")[0]
            if app not in self.deployments:
                raise InvalidPlanError(f"{pod} is not in the workload")
            if pod in self.placed_pods:
                raise InvalidPlanError(f"{pod} is placed twice")
            if not tolerates(self.deployments[app], pool):
                raise InvalidPlanError(f"{pod} does not tolerate NodePool {pool_name}")
            available.subtract(self.requests[app])
            self.placed_pods.add(pod)
            self.pod_counts[app, HOSTNAME][node] += 1
            self.pod_counts[app, ZONE][claim["zone"]] += 1
        for resource, amount in available.items():
            if amount < 0:
                raise InvalidPlanError(f"{node} ({instance_type['name']}) lacks {resource}")

    def check_deployments(self) -> None:
        for app, deployment in self.deployments.items():
            placed = self.pod_counts[app, HOSTNAME].total()
            replicas = deployment["spec"]["replicas"]
            if placed != replicas:
                raise InvalidPlanError(f"{app} has {placed} of {replicas} pods placed")
            spec = template_spec(deployment)
            self.check_spread(app, spec.get("topologySpreadConstraints", []))
            self.check_anti_affinity(app, required_terms(spec, "podAntiAffinity"))
            self.check_affinity(app, required_terms(spec, "podAffinity"))

    def check_spread(self, app: str, constraints: Iterable[Json]) -> None:
        for constraint in constraints:
            key = constraint["topologyKey"]
            counts = self.pod_counts[selected_app(constraint), key]
            # Over hostnames the minimum is 0, because an empty node can always be added.
            minimum = min(counts[zone] for zone in self.zones) if key == ZONE else 0
            skew = max(counts.values()) - minimum
            if skew > constraint["maxSkew"]:
                raise InvalidPlanError(f"{app} has a skew of {skew} over {key}")

    def check_anti_affinity(self, app: str, terms: Iterable[Json]) -> None:
        """In the generated workloads, a Deployment has anti-affinity only to itself."""
        for term in terms:
            key = term["topologyKey"]
            if max(self.pod_counts[app, key].values()) > 1:
                raise InvalidPlanError(f"{app} breaks its anti-affinity over {key}")

    def check_affinity(self, app: str, terms: Iterable[Json]) -> None:
        for term in terms:
            key = term["topologyKey"]
            target = selected_app(term)
            domains = self.pod_counts[app, key].keys()
            if target == app:
                # The first pod may go anywhere, and all others must follow it.
                is_satisfied = len(domains) == 1
            else:
                is_satisfied = domains <= self.pod_counts[target, key].keys()
            if not is_satisfied:
                raise InvalidPlanError(f"{app} breaks its affinity to {target} over {key}")


def checked_price(workload: Json, plan: Json, catalog: Json) -> float:
    """Returns the plan's price per hour, or raises InvalidPlanError."""
    cluster = Cluster(workload, catalog)
    for index, claim in enumerate(plan["nodeClaims"]):
        cluster.add_node(f"node {index}", claim)
    cluster.check_deployments()
    return cluster.price


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("catalog", type=Path)
    parser.add_argument("plan", type=Path)
    arguments = parser.parse_args()
    plan = read_json(arguments.plan)
    try:
        price = checked_price(read_json(arguments.workload), plan, read_json(arguments.catalog))
    except InvalidPlanError as error:
        raise SystemExit(f"invalid plan: {error}") from error
    print(f"{price:.3f} USD/h on {len(plan['nodeClaims'])} nodes")


if __name__ == "__main__":
    main()
