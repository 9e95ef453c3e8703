#!/usr/bin/env python3
"""Plan a workload under random reservations and savings plans, and print a row of a table.

The commitments cover 20% to 120% of the workload's lower bound. A plan is judged by Azure's hourly
rules, here and without the program's help. Its bill is what the commitments cost, and what is left
to pay at list prices.
"""

import argparse
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import mean, median

import highspy

from catalog import add_program_option
from check_plan import checked_price
from lower_bound import Packing, allowed_node_types, lower_bound, useful_node_types
from manifests import Json, read_json
from measure import run_planner
from workload import workload

RESERVATION_DISCOUNT = 0.4
PLAN_DISCOUNT = 0.3
RESERVED_SERIES = ["Ds_v5", "Das_v5", "Dds_v5", "Dls_v5", "Es_v5", "Eas_v6", "Fs_v2", "Dals_v7"]


def series_and_cpus(size: str) -> tuple[str, int]:
    family, cpus, rest = re.split(r"(\d+)", size.removeprefix("Standard_"), maxsplit=1)
    return family + rest, int(cpus)


@dataclass(frozen=True)
class Commitments:
    # The reserved vCPUs of each series. They are reserved as sizes of eight.
    reserved: dict[str, int]
    plan_per_hour: float
    prices: dict[str, float]

    @staticmethod
    def reserved_size(series: str) -> str:
        return f"Standard_{series[0]}8{series[1:]}"

    def as_spec(self) -> Json:
        reservations = [
            {"instanceType": self.reserved_size(series), "quantity": cpus // 8}
            for series, cpus in self.reserved.items()
        ]
        plan = {"perHour": f"{self.plan_per_hour:.3f}", "discount": f"{PLAN_DISCOUNT:.0%}"}
        return {"reservations": reservations, "savingsPlans": [plan] if self.plan_per_hour else []}

    def prepaid(self) -> float:
        value = sum(self.prices[self.reserved_size(it)] * n / 8 for it, n in self.reserved.items())
        return value * (1 - RESERVATION_DISCOUNT) + self.plan_per_hour

    def left_to_pay(self, sizes: list[str]) -> float:
        """Reservations apply first, and then the savings plan."""
        reserved = Counter(self.reserved)
        uncovered = 0.0
        for size in sizes:
            series, cpus = series_and_cpus(size)
            covered = min(cpus, reserved[series])
            reserved[series] -= covered
            uncovered += self.prices[size] * (1 - covered / cpus)
        return max(0, uncovered - self.plan_per_hour / (1 - PLAN_DISCOUNT))

    def bound(self, work: Json, catalog: Json) -> float:
        packing = Packing(work)
        rows = {it: packing.add_constraint(0, cpus) for it, cpus in self.reserved.items()}
        plan = packing.add_constraint(-highspy.kHighsInf, self.plan_per_hour)
        allowed = allowed_node_types(work, catalog)
        useful = useful_node_types(allowed)
        for node_type in allowed:
            series, cpus = series_and_cpus(node_type.size)
            if series in rows or node_type in useful:
                is_paid = packing.add_node_type(node_type)
                rate = node_type.price * (1 - PLAN_DISCOUNT)
                packing.add_variable(0, {is_paid: -1, plan: rate})
                if series in rows:
                    packing.add_variable(0, {is_paid: -1, rows[series]: cpus})
        return packing.minimum()


def random_commitments(need: float, catalog: Json, rng: Random) -> Commitments:
    sizes = catalog["spec"]["instanceTypes"]
    prices = {size["name"]: float(size["offerings"][0]["price"]) for size in sizes}
    value = need * rng.uniform(0.2, 1.2)
    plan_share = rng.choice([0, 0, rng.random(), 1])
    chosen = rng.sample(RESERVED_SERIES, rng.randint(1, 3)) if plan_share < 1 else []
    reserved = {}
    for series in chosen:
        price = prices[Commitments.reserved_size(series)]
        reserved[series] = 8 * round(value * (1 - plan_share) / len(chosen) / price)
    return Commitments(reserved, round(value * plan_share * (1 - PLAN_DISCOUNT), 3), prices)


def plan(program: str, work: Json, catalog: Json) -> Json:
    result = run_planner(program, work, catalog)
    checked_price(work, result, catalog)
    return result


def measure(program: str, name: str, seed: int, catalog: Json) -> tuple[float, float, float]:
    """Returns the bill over its bound, the same when planned blind, and the ratio of the times."""
    work = workload(name, seed)
    rng = Random(f"commitments/{name}/{seed}")
    commitments = random_commitments(lower_bound(work, catalog), catalog, rng)
    bound = commitments.prepaid() + commitments.bound(work, catalog)
    aware = plan(program, work, catalog | {"spec": catalog["spec"] | commitments.as_spec()})
    blind = plan(program, work, catalog)

    def ratio(result: Json) -> float:
        sizes = [node["instanceType"] for node in result["nodeClaims"]]
        return (commitments.prepaid() + commitments.left_to_pay(sizes)) / bound

    return ratio(aware), ratio(blind), aware["planningSeconds"] / blind["planningSeconds"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", help="a workload of workload.py, such as mixed-2k")
    parser.add_argument("catalog", type=Path, help="the output of catalog.py")
    parser.add_argument("--seeds", type=int, default=10, help="default: 10")
    add_program_option(parser)
    arguments = parser.parse_args()
    catalog = read_json(arguments.catalog)
    seeds = range(1, arguments.seeds + 1)
    runs = [measure(arguments.program, arguments.name, seed, catalog) for seed in seeds]
    aware, blind, time = zip(*runs, strict=True)
    print(
        f"| {arguments.name} | {len(runs)} | {mean(aware):.3f}, {max(aware):.3f} "
        f"| {mean(blind):.3f}, {max(blind):.3f} | {median(time):.1f}, {max(time):.1f} |"
    )


if __name__ == "__main__":
    main()
