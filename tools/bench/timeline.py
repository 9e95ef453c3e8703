#!/usr/bin/env python3
"""Print a timeline for `karpenter-capi simulate`. A seed always gives the same file.

services  45 minutes of Deployments that double, roll out and shrink. The peak is 600 pods.
jobs      150 consecutive tasks of a production trace, within 20 minutes. It needs --trace.
stop      The Deployments of `services` grow for four minutes, and then stop growing.
flap      They rise and fall every ten minutes, for an hour.
bursts    Three hours of short Jobs that trickle in, with a burst now and then.
daily     A day of Deployments with a peak of 2,000 pods, each rolled out about once.
serving   A day of some services of a production trace, with 500 pods. It needs --trace.
"""

import argparse
import csv
import json
from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random

from manifests import GPU, Json
from workload import (
    MAX_ANTI_AFFINITY_REPLICAS,
    MIXED,
    daemon_sets,
    deployment,
    node_class,
    node_pool,
    pod_spec,
    random_requests,
    scheduling_rules,
)

RUNS_FOR = "bench.example.com/runs-for"
HOUR = 3600
TASKS = 150
SERVING_PODS = 500


@dataclass(frozen=True)
class Load:
    # The share of the peak that is wanted at some seconds. It changes evenly between them.
    points: list[tuple[int, float]]
    pods: int = 600
    # The share of the Deployments that are rolled out, and the seconds between which that happens.
    rolled_out: float = 0
    rollout_window: tuple[int, int] = (0, 1)

    @property
    def seconds(self) -> int:
        return self.points[-1][0]

    def at(self, second: int) -> float:
        (start, first), (end, last) = next(it for it in pairwise(self.points) if second <= it[1][0])
        return first + (last - first) * (second - start) / (end - start)


DAY = [(0, 0.45), (4, 0.35), (7, 0.5), (9, 0.95), (12, 0.85), (15, 1), (19, 0.8), (24, 0.45)]
LOADS = {
    "services": Load(
        [(0, 0.5), (600, 0.5), (1080, 1), (1620, 1), (1980, 0.4), (2700, 0.4)],
        rolled_out=1 / 3,
        rollout_window=(1200, 1500),
    ),
    "stop": Load([(0, 0.6), (600, 0.6), (840, 1), (2700, 1)]),
    "flap": Load([(0, 0.6), *((600 + 300 * at, 1 if at % 2 else 0.6) for at in range(11))]),
    "daily": Load([(hour * HOUR, share) for hour, share in DAY], 2000, 1, (8 * HOUR, 18 * HOUR)),
}


def follow_load(load: Load, rng: Random) -> list[Json]:
    """Each Deployment is scaled every two minutes, as by an autoscaler."""
    steps = []
    pods_left = load.pods
    number = 0
    while pods_left > 0:
        [kind] = rng.choices(list(MIXED), list(MIXED.values()))
        peak = min(pods_left, rng.randint(2, MAX_ANTI_AFFINITY_REPLICAS if kind == "apart" else 30))
        pods_left -= peak
        number += 1
        name = f"{kind}{number}"
        spec = pod_spec(random_requests(kind, rng)) | scheduling_rules(kind, name)
        app = deployment(name, 0, spec)
        rollout = load.seconds
        if rng.random() < load.rolled_out:
            rollout = rng.randrange(*load.rollout_window)
        for second in [0, *range(rng.randrange(1, 120), load.seconds, 120)]:
            changed = deepcopy(app)
            changed["spec"]["replicas"] = max(1, round(peak * load.at(second)))
            revision = "2" if second >= rollout else "1"
            changed["spec"]["template"]["metadata"]["annotations"] = {"revision": revision}
            if changed != app:
                app = changed
                steps.append({"at": second, "apply": app})
    return steps


def job_step(name: str, second: int, runs_for: int, requests: dict[str, str]) -> Json:
    spec = pod_spec(requests) | {"restartPolicy": "Never"}
    if GPU in requests:
        spec |= scheduling_rules("gpu", name)
    metadata = {"labels": {"app": name}, "annotations": {RUNS_FOR: str(runs_for)}}
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"backoffLimit": 50, "template": {"metadata": metadata, "spec": spec}},
    }
    return {"at": second, "apply": job}


def traced_jobs(trace: Path, rng: Random) -> list[Json]:
    """The tasks' arrivals are squeezed into 20 minutes, and their runs are cut at 12."""
    with trace.open(newline="") as file:
        rows = list(csv.DictReader(file))[500:]
    rows = [row for row in rows if int(row["gpus"]) <= 1 and int(row["cpu_milli"]) <= 32_000]
    start = rng.randrange(len(rows) - TASKS)
    tasks = rows[start : start + TASKS]
    first, last = int(tasks[0]["created"]), int(tasks[-1]["created"])
    steps = []
    for number, task in enumerate(tasks):
        requests = {"cpu": f"{task['cpu_milli']}m", "memory": f"{task['memory_mib']}Mi"}
        if int(task["gpus"]):
            requests[GPU] = task["gpus"]
        second = (int(task["created"]) - first) * 1200 // (last - first)
        runs_for = min(max(int(task["deleted"]) - int(task["created"]), 30), 720)
        steps.append(job_step(f"task{number}", second, runs_for, requests))
    return steps


def traced_services(trace: Path, rng: Random) -> list[Json]:
    """An empty time lies outside the trace."""
    with trace.open(newline="") as file:
        rows = list(csv.DictReader(file))
    day = 24 * HOUR
    start = rng.randrange(int(max(float(row["created"] or 0) for row in rows)) - day)
    changes: dict[tuple[str, str, str, str], Counter[int]] = defaultdict(Counter)
    for row in rows:
        created = int(float(row["created"] or 0)) - start
        deleted = int(float(row["deleted"] or start + day)) - start
        if created < day and deleted > 0:
            by_second = changes[row["app"], row["cpu"], row["memory_gib"], row["gpus"]]
            by_second[max(created, 0)] += 1
            by_second[deleted] -= 1
    steps = []
    pods_left = SERVING_PODS
    for number, service in enumerate(rng.sample(sorted(changes), len(changes))):
        seconds = sorted(second for second in changes[service] if second < day)
        replicas = list(accumulate(changes[service][second] for second in seconds))
        if max(replicas) > pods_left:
            continue
        pods_left -= max(replicas)
        _, cpu, memory, gpus = service
        name = f"service{number}"
        spec = pod_spec({"cpu": cpu, "memory": f"{memory}Gi"} | ({GPU: gpus} if int(gpus) else {}))
        if int(gpus):
            spec |= scheduling_rules("gpu", name)
        for second, count in zip(seconds, replicas, strict=True):
            steps.append({"at": second, "apply": deployment(name, count, spec)})
    return steps


def bursts(seconds: int, rng: Random) -> list[Json]:
    arrivals = [rng.randrange(seconds) for _ in range(seconds // 20)]
    for _ in range(seconds // 1200):
        start = rng.randrange(seconds)
        arrivals += [start + rng.randrange(10) for _ in range(rng.randint(20, 80))]
    return [
        job_step(f"build{number}", second, rng.randint(60, 900), random_requests("compute", rng))
        for number, second in enumerate(arrivals)
        if second < seconds
    ]


def timeline(name: str, seed: int, trace: Path | None = None) -> Json:
    rng = Random(f"{name}/{seed}")
    if name in LOADS:
        seconds, steps = LOADS[name].seconds, follow_load(LOADS[name], rng)
    elif name == "bursts":
        seconds, steps = 3 * HOUR, bursts(3 * HOUR, rng)
    elif trace is None:
        raise SystemExit(f"{name} needs --trace")
    elif name == "jobs":
        seconds, steps = 2700, traced_jobs(trace, rng)
    else:
        seconds, steps = 24 * HOUR, traced_services(trace, rng)
    setup = [node_class(), node_pool("default"), node_pool("gpu", has_gpus=True), *daemon_sets()]
    return {"seconds": seconds, "setup": setup, "steps": sorted(steps, key=lambda it: it["at"])}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=[*LOADS, "jobs", "bursts", "serving"])
    parser.add_argument("seed", type=int, nargs="?", default=1, help="default: 1")
    parser.add_argument(
        "--trace",
        type=Path,
        help="a CSV file with the columns created, deleted and gpus. For jobs it also needs "
        "cpu_milli and memory_mib, and for serving app, cpu and memory_gib",
    )
    arguments = parser.parse_args()
    print(json.dumps(timeline(arguments.name, arguments.seed, arguments.trace)))


if __name__ == "__main__":
    main()
