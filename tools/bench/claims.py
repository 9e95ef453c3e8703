#!/usr/bin/env python3
"""Plan gpu-5k with nvidia.com/gpu and again with resource claims, and print a table row for each.

Both plans are checked as plans of the first form, since each claim is for one GPU of any model.
"""

import argparse
import copy

from catalog import add_program_option, catalog
from check_plan import checked_price
from lower_bound import lower_bound
from manifests import GPU, Json
from measure import Measurement, run_planner, table_row
from workload import workload

DRIVER = "gpu.nvidia.com"


def device_object(kind: str, spec: Json) -> Json:
    metadata = {"name": DRIVER}
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def with_claims(objects: Json) -> Json:
    objects = copy.deepcopy(objects)
    for item in objects["items"]:
        if item["kind"] == "Deployment":
            spec = item["spec"]["template"]["spec"]
            for amounts in spec["containers"][0]["resources"].values():
                del amounts[GPU]
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": DRIVER}]
    selector = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER}}
    objects["items"] += [
        device_object("DeviceClass", {"selectors": [selector]}),
        device_object("ResourceClaimTemplate", {"spec": {"devices": {"requests": [request]}}}),
    ]
    return objects


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="default: 5")
    add_program_option(parser)
    arguments = parser.parse_args()

    instance_catalog = catalog(arguments.program)
    rows: dict[str, list[Measurement]] = {GPU: [], "claims": []}
    for seed in range(1, arguments.seeds + 1):
        objects = workload("gpu-5k", seed)
        bound = lower_bound(objects, instance_catalog)
        for name, planned in [(GPU, objects), ("claims", with_claims(objects))]:
            plan = run_planner(arguments.program, planned, instance_catalog)
            price = checked_price(objects, plan, instance_catalog)
            rows[name].append(Measurement(price / bound, plan["planningSeconds"] * 1000))
    for name, measurements in rows.items():
        print(table_row(name, measurements))


if __name__ == "__main__":
    main()
