"""Tests of the checker, the bound and the generators. They do not need karpenter-capi."""

import hashlib
import json
import unittest

from catalog import RESERVED_MIB, RESERVED_MILLICORES, reserved
from check_plan import InvalidPlanError, checked_price
from hard_workload import NAMES, hard_workload
from lower_bound import lower_bound
from manifests import ARCH, GPU, HOSTNAME, SKU_FAMILY, Json
from measure import Measurement, table_row
from timeline import timeline
from workload import (
    daemon_sets,
    deployment,
    node_pool,
    object_list,
    pod_spec,
    required_affinity,
    scheduling_rules,
    workload,
)


def instance_type(name: str, family: str, cpus: int, price: str) -> Json:
    """With the DaemonSets' 300m and 500Mi, the overhead comes to exactly 1 CPU and 1 GiB."""
    capacity = {"cpu": str(cpus + 1), "memory": "9Gi", "pods": "7"}
    if family == "N":
        capacity[GPU] = "1"
    return {
        "name": name,
        "labels": {ARCH: "amd64", SKU_FAMILY: family},
        "capacity": capacity,
        "overhead": {"cpu": "700m", "memory": "524Mi"},
        "offerings": [{"capacityType": "on-demand", "zones": ["a", "b"], "price": price}],
    }


# Each type has 8 GiB and four pod slots left for Deployments, and the CPUs that are given here.
CATALOG = {
    "spec": {
        "instanceTypes": [
            instance_type("small", "D", cpus=2, price="1"),
            instance_type("large", "D", cpus=8, price="6"),
            instance_type("gpu", "N", cpus=8, price="0.5"),
        ]
    }
}


def web(replicas: int, kind: str = "service", cpu: str = "1", memory: str = "1Gi") -> Json:
    spec = pod_spec({"cpu": cpu, "memory": memory}) | scheduling_rules(kind, "web")
    return deployment("web", replicas, spec)


def workload_of(*deployments: Json) -> Json:
    pools = [node_pool("default"), node_pool("gpu", has_gpus=True)]
    return object_list([*pools, *daemon_sets(), *deployments])


def claim(pods: str, size: str = "small", zone: str = "a", pool: str = "default") -> Json:
    return {
        "nodePool": pool,
        "instanceType": size,
        "capacityType": "on-demand",
        "zone": zone,
        "pods": [f"default/{pod}" for pod in pods.split()],
    }


def price_of(deployments: list[Json], claims: list[Json]) -> float:
    return checked_price(workload_of(*deployments), {"nodeClaims": claims}, CATALOG)


class CheckerTest(unittest.TestCase):
    def assert_rejected(self, reason: str, app: Json, *claims: Json) -> None:
        with self.assertRaisesRegex(InvalidPlanError, reason):
            price_of([app], list(claims))

    def test_a_valid_plan_is_priced_from_the_catalog(self) -> None:
        claims = [claim("web-0 web-1"), claim("web-2", "large", zone="b")]
        self.assertEqual(price_of([web(3, "zonal")], claims), 7)

    def test_every_pod_must_be_placed_once(self) -> None:
        self.assert_rejected("1 of 2 pods", web(2), claim("web-0"))
        self.assert_rejected("placed twice", web(2), claim("web-0"), claim("web-0"))
        self.assert_rejected("not in the workload", web(1), claim("web-0 other-0"))

    def test_pods_must_fit_beside_the_overhead_and_the_daemon_sets(self) -> None:
        self.assert_rejected("lacks cpu", web(1, cpu="2001m"), claim("web-0"))
        self.assert_rejected("lacks memory", web(1, memory="8193Mi"), claim("web-0"))
        five = claim("web-0 web-1 web-2 web-3 web-4", "large")
        self.assert_rejected("lacks pods", web(5), five)
        needs_gpu = deployment("web", 1, pod_spec({GPU: "1"}))
        self.assert_rejected(f"lacks {GPU}", needs_gpu, claim("web-0"))

    def test_a_node_must_be_offered_and_allowed(self) -> None:
        self.assert_rejected("not in the catalog", web(1), claim("web-0", "huge"))
        self.assert_rejected("not in the workload", web(1), claim("web-0", pool="other"))
        self.assert_rejected("not offered", web(1), claim("web-0", zone="c"))
        self.assert_rejected("not offered", web(1), claim("web-0") | {"capacityType": "spot"})
        self.assert_rejected("does not allow", web(1), claim("web-0", "gpu"))

    def test_taints_must_be_tolerated(self) -> None:
        on_gpu = claim("web-0", "gpu", pool="gpu")
        self.assertEqual(price_of([web(1, "gpu")], [on_gpu]), 0.5)
        self.assert_rejected("does not tolerate", web(1), on_gpu)

    def test_topology_rules_must_hold(self) -> None:
        self.assert_rejected("skew of 2", web(2, "zonal"), claim("web-0"), claim("web-1"))
        self.assert_rejected("skew of 3", web(3, "hostspread"), claim("web-0 web-1 web-2", "large"))
        self.assert_rejected("its anti-affinity", web(2, "apart"), claim("web-0 web-1"))
        in_two_zones = [claim("web-0"), claim("web-1", zone="b")]
        self.assert_rejected("its affinity", web(2, "together"), *in_two_zones)

    def test_affinity_to_another_deployment_must_hold(self) -> None:
        spec = pod_spec({"cpu": "1"}) | required_affinity("podAffinity", HOSTNAME, "web")
        deployments = [web(1), deployment("cache", 1, spec)]
        self.assertEqual(price_of(deployments, [claim("web-0 cache-0")]), 1)
        with self.assertRaisesRegex(InvalidPlanError, "cache breaks its affinity to web"):
            price_of(deployments, [claim("web-0"), claim("cache-0")])


class BoundTest(unittest.TestCase):
    def assert_bound(self, expected: float, app: Json) -> None:
        self.assertAlmostEqual(lower_bound(workload_of(app), CATALOG), expected)

    def test_the_scarcest_resource_sets_a_fractional_number_of_nodes(self) -> None:
        self.assert_bound(3 / 2, web(3))
        self.assert_bound(18 / 8, web(3, memory="6Gi"))
        self.assert_bound(5 / 4, web(5, cpu="100m"))

    def test_a_pod_is_not_split_over_nodes_that_are_too_small(self) -> None:
        self.assert_bound(6 * 4 / 8, web(1, cpu="4"))

    def test_a_tainted_pool_serves_only_pods_that_tolerate_it(self) -> None:
        self.assert_bound(2, web(4))
        self.assert_bound(0.5, web(4, "gpu"))

    def test_a_pod_that_fits_nowhere_has_no_bound(self) -> None:
        with self.assertRaisesRegex(ValueError, "no bound"):
            lower_bound(workload_of(web(1, cpu="9")), CATALOG)


class FiguresTest(unittest.TestCase):
    def test_the_workloads_are_those_that_the_figures_were_measured_on(self) -> None:
        names = ("web-200", "gpu-500", "mixed-2k", "batch-5k", "unique-5k", "spread-10k")
        workloads = [workload(name, 1) for name in names]
        workloads += [hard_workload(name, 10, 1) for name in NAMES]
        digest = hashlib.sha256(json.dumps(workloads).encode()).hexdigest()
        self.assertEqual(digest[:16], "96012eeef78c33d8")

    def test_the_timelines_are_those_that_the_figures_were_measured_on(self) -> None:
        timelines = [timeline(name, 1) for name in ("services", "stop", "flap", "bursts")]
        digest = hashlib.sha256(json.dumps(timelines).encode()).hexdigest()
        self.assertEqual(digest[:16], "48957faccc7d5653")

    def test_reservations_add_up_over_their_brackets(self) -> None:
        self.assertEqual(reserved(4000, RESERVED_MILLICORES), 60 + 40 + 40)
        self.assertEqual(reserved(16_384, RESERVED_MIB), 1024 + 819 + 819)

    def test_a_row_has_the_mean_price_and_the_median_time(self) -> None:
        measurements = [Measurement(1.0, 10), Measurement(1.0, 90), Measurement(1.3, 20)]
        self.assertEqual(table_row("web", measurements), "| web | 3 | 1.100, 1.300 | 20, 90 ms |")
