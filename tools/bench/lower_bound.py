#!/usr/bin/env python3
"""Print a price per hour that no valid plan for a generated workload can beat.

The bound is the optimum of a linear program. It may buy fractions of nodes, and it ignores
topology rules and NodePool limits. A pod may only use node types that it would fit on by itself.
"""

import argparse
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import highspy
import numpy as np

from manifests import (
    GPU,
    Json,
    Resources,
    available_resources,
    daemon_set_requests,
    objects_of_kind,
    pod_requests,
    pool_allows,
    read_json,
    thousandths,
    tolerates,
)

# The solver works in these units, which keep its coefficients of a similar size.
UNITS = {"cpu": "1", "memory": "1Gi", "pods": "1", GPU: "1"}

# A vector has one amount for each entry of UNITS.
Vector = tuple[float, ...]


@dataclass(frozen=True, order=True)
class NodeType:
    """An offering that a NodePool allows."""

    price: float
    available: Vector
    pool: str
    size: str


@dataclass(frozen=True)
class PodShape:
    """Pods of the same shape are interchangeable once topology rules are ignored."""

    requests: Vector
    tolerated_pools: frozenset[str]


def to_vector(resources: Resources) -> Vector:
    return tuple(resources[name] / thousandths(unit) for name, unit in UNITS.items())


def fits(requests: Vector, available: Vector) -> bool:
    return all(wanted <= free for wanted, free in zip(requests, available, strict=True))


def allowed_node_types(workload: Json, catalog: Json) -> list[NodeType]:
    daemon_sets = daemon_set_requests(workload)
    allowed = []
    for name, pool in objects_of_kind(workload, "NodePool").items():
        for instance_type in catalog["spec"]["instanceTypes"]:
            for offering in instance_type["offerings"]:
                if pool_allows(pool, instance_type, offering["capacityType"]):
                    available = to_vector(available_resources(instance_type, daemon_sets))
                    price = float(offering["price"])
                    allowed.append(NodeType(price, available, name, instance_type["name"]))
    return allowed


def useful_node_types(allowed: list[NodeType]) -> list[NodeType]:
    """Leaves out each node type that is no larger than a cheaper one of the same pool."""
    useful: list[NodeType] = []
    for node_type in sorted(allowed):
        if not any(
            cheaper.pool == node_type.pool and fits(node_type.available, cheaper.available)
            for cheaper in useful
        ):
            useful.append(node_type)
    return useful


def count_pod_shapes(workload: Json) -> Counter[PodShape]:
    pools = objects_of_kind(workload, "NodePool")
    counts: Counter[PodShape] = Counter()
    for deployment in objects_of_kind(workload, "Deployment").values():
        tolerated = frozenset(name for name, pool in pools.items() if tolerates(deployment, pool))
        shape = PodShape(to_vector(pod_requests(deployment)), tolerated)
        counts[shape] += deployment["spec"]["replicas"]
    return counts


class LinearProgram:
    """Minimizes a cost over variables that cannot be negative."""

    def __init__(self) -> None:
        self.solver = highspy.Highs()  # type: ignore[no-untyped-call]
        self.solver.setOptionValue("output_flag", False)

    def add_constraint(self, lower: float, upper: float) -> int:
        """Adds a sum that must stay within the limits, and returns its index."""
        self.solver.addRow(lower, upper, 0, np.empty(0, np.int32), np.empty(0))
        return self.solver.getNumRow() - 1

    def add_variable(self, cost: float, coefficients: dict[int, float]) -> None:
        """Adds a variable with its coefficient in each constraint that it is part of."""
        rows = np.array(list(coefficients), np.int32)
        values = np.array(list(coefficients.values()), np.float64)
        self.solver.addCol(cost, 0, highspy.kHighsInf, len(rows), rows, values)

    def minimum(self) -> float:
        self.solver.run()
        status = self.solver.getModelStatus()
        if status != highspy.HighsModelStatus.kOptimal:
            raise ValueError(f"there is no bound: {self.solver.modelStatusToString(status)}")
        return self.solver.getObjectiveValue()


class Packing(LinearProgram):
    """Every pod of a workload must be placed, on fractions of the node types that are added."""

    def __init__(self, workload: Json) -> None:
        super().__init__()
        self.all_placed = {
            shape: self.add_constraint(count, count)
            for shape, count in count_pod_shapes(workload).items()
        }

    def add_node_type(self, node_type: NodeType) -> int:
        """Returns a row in which further variables, one for each way to pay, count -1 per node."""
        # For each resource, the pods on this node type may request no more than its nodes have.
        has_room = [self.add_constraint(-highspy.kHighsInf, 0) for _ in UNITS]
        is_paid = self.add_constraint(0, 0)

        # One variable counts the nodes of this type, and one those that cost their list price.
        supply = {row: -amount for row, amount in zip(has_room, node_type.available, strict=True)}
        self.add_variable(0, supply | {is_paid: 1})
        self.add_variable(node_type.price, {is_paid: -1})

        # One variable for each shape counts its pods on those nodes.
        for shape, placed in self.all_placed.items():
            is_tolerated = node_type.pool in shape.tolerated_pools
            if is_tolerated and fits(shape.requests, node_type.available):
                demand = dict(zip(has_room, shape.requests, strict=True))
                self.add_variable(0, {placed: 1.0} | demand)
        return is_paid


def lower_bound(workload: Json, catalog: Json) -> float:
    packing = Packing(workload)
    for node_type in useful_node_types(allowed_node_types(workload, catalog)):
        packing.add_node_type(node_type)
    return packing.minimum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("catalog", type=Path)
    arguments = parser.parse_args()
    print(f"{lower_bound(read_json(arguments.workload), read_json(arguments.catalog)):.3f}")


if __name__ == "__main__":
    main()
