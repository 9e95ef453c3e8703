#!/usr/bin/env python3
"""Print the InstanceCatalog that the benchmark workloads are planned on.

The sizes and their on-demand prices come from the program's built-in Azure catalog. Allocatable
resources follow the Azure provider for Karpenter, as they did when upstream was measured.
"""

import argparse
import json
import math
import re
import subprocess

from manifests import ARCH, GPU, SKU_FAMILY, Json

REGION = "centralus"
ZONES = [f"{REGION}-{number}" for number in (1, 2, 3)]

# The share of a size's nominal memory that its Node reports as capacity.
MEMORY_CAPACITY_SHARE = 0.925
EVICTION_THRESHOLD_MIB = 750

# Each bracket is an upper limit, and the percentage reserved of what lies within the bracket.
Brackets = list[tuple[float, int]]
RESERVED_MILLICORES: Brackets = [(1000, 6), (2000, 4), (4000, 2), (math.inf, 1)]
RESERVED_MIB: Brackets = [(4096, 25), (8192, 20), (16_384, 10), (131_072, 6), (math.inf, 2)]


def reserved(amount: int, brackets: Brackets) -> int:
    hundredths = 0.0
    lower = 0.0
    for upper, percent in brackets:
        hundredths += max(0, min(amount, upper) - lower) * percent
        lower = upper
    return int(hundredths // 100)


def on_demand_price(size: Json) -> str | None:
    """Disks are left out, as they were when upstream was measured."""
    for offering in size["offerings"]:
        if offering["capacityType"] == "on-demand":
            return str(offering["computePerHour"])
    return None


def is_included(size: Json) -> bool:
    """Selects the ordinary sizes of the D, E and F families, and those with whole NVIDIA GPUs."""
    labels = size["labels"]
    has_constrained_cores = "-" in size["name"]
    if has_constrained_cores or labels["karpenter.cluster.x-k8s.io/size-class"] != "standard":
        return False
    if on_demand_price(size) is None:
        return False
    return labels[SKU_FAMILY] in ("D", "E", "F") or GPU in size["capacity"]


def sort_key(size: Json) -> tuple[str, int, str]:
    """Orders by name, with D4 before D16. The program lists sizes by price, which can change."""
    letters, number, _ = re.split(r"(\d+)", size["name"], maxsplit=1)
    return letters, int(number), size["name"]


def instance_type(size: Json) -> Json:
    labels = size["labels"]
    cpus = int(size["capacity"]["cpu"])
    nominal_mib = int(labels["karpenter.azure.com/sku-memory"])
    capacity = {
        "cpu": str(cpus),
        "memory": f"{int(nominal_mib * MEMORY_CAPACITY_SHARE)}Mi",
        "pods": "110",
    }
    if GPU in size["capacity"]:
        capacity[GPU] = size["capacity"][GPU]
    return {
        "name": size["name"],
        "labels": {key: labels[key] for key in (ARCH, "kubernetes.io/os", SKU_FAMILY)},
        "capacity": capacity,
        "overhead": {
            "cpu": f"{reserved(cpus * 1000, RESERVED_MILLICORES)}m",
            "memory": f"{reserved(nominal_mib, RESERVED_MIB) + EVICTION_THRESHOLD_MIB}Mi",
        },
        "offerings": [
            {"capacityType": "on-demand", "zones": ZONES, "price": on_demand_price(size)}
        ],
    }


def run_program(program: str, *arguments: str) -> str:
    """Returns the output of karpenter-capi. If the program fails, this exits with the reason."""
    try:
        result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    except OSError as error:
        raise SystemExit(f"cannot run {program}: {error.strerror}; see --program") from error
    if result.returncode != 0:
        raise SystemExit(f"{program} {arguments[0]} failed: {result.stderr.strip()}")
    return result.stdout


def catalog(program: str) -> Json:
    listed = json.loads(run_program(program, "catalog", "list", "--region", REGION, "-o", "json"))
    sizes = sorted(filter(is_included, listed), key=sort_key)
    return {
        "apiVersion": "karpenter.cluster.x-k8s.io/v1alpha1",
        "kind": "InstanceCatalog",
        "metadata": {"name": "bench"},
        "spec": {"instanceTypes": [instance_type(size) for size in sizes]},
    }


def add_program_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--program",
        default="karpenter-capi",
        help="the path of a release build (default: karpenter-capi on PATH)",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_program_option(parser)
    print(json.dumps(catalog(parser.parse_args().program)))


if __name__ == "__main__":
    main()
