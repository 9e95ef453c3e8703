#!/usr/bin/env python3
"""Plan a reference workload for a range of seeds, and print its row for docs/performance.md.

The row has the workload, the number of seeds, the mean and the worst price over the lower bound,
and the median and the worst planning time. Every plan is checked. If one is invalid, no row is
printed and the exit code is 1.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from catalog import add_program_option, catalog, run_program
from check_plan import InvalidPlanError, checked_price
from lower_bound import lower_bound
from manifests import Json
from workload import RECIPES, workload


@dataclass(frozen=True)
class Measurement:
    price_over_bound: float
    milliseconds: float


def run_planner(program: str, objects: Json, instance_catalog: Json) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "work.json").write_text(json.dumps(objects))
        Path(folder, "catalog.json").write_text(json.dumps(instance_catalog))
        plan: Json = json.loads(run_program(program, "plan", "-f", folder, "-o", "json"))
    return plan


def measure(program: str, objects: Json, instance_catalog: Json) -> Measurement:
    plan = run_planner(program, objects, instance_catalog)
    price = checked_price(objects, plan, instance_catalog)
    return Measurement(
        price_over_bound=price / lower_bound(objects, instance_catalog),
        milliseconds=plan["planningSeconds"] * 1000,
    )


def table_row(name: str, measurements: list[Measurement]) -> str:
    ratios = [measurement.price_over_bound for measurement in measurements]
    times = [measurement.milliseconds for measurement in measurements]
    return (
        f"| {name} | {len(measurements)} "
        f"| {statistics.mean(ratios):.3f}, {max(ratios):.3f} "
        f"| {statistics.median(times):.0f}, {max(times):.0f} ms |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to run (default: 1)")
    parser.add_argument("--first-seed", type=int, default=1, help="where to start (default: 1)")
    add_program_option(parser)
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")

    instance_catalog = catalog(arguments.program)
    measurements = []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        try:
            result = measure(arguments.program, workload(arguments.name, seed), instance_catalog)
        except InvalidPlanError as error:
            raise SystemExit(f"seed {seed}: invalid plan: {error}") from error
        measurements.append(result)
        print(
            f"seed {seed}: valid, {result.price_over_bound:.3f} times the bound, "
            f"{result.milliseconds:.0f} ms",
            file=sys.stderr,
        )
    print(table_row(arguments.name, measurements))


if __name__ == "__main__":
    main()
