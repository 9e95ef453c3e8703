#!/usr/bin/env python3
"""Play a timeline of timeline.py in real time, on a real control plane with a simulated cloud.

It starts `karpenter-capi demo --keep`, and judges the run from the API server alone. It prints the
fields of `simulate -o json`. Further flags are passed to `demo`.
"""

import argparse
import base64
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from lower_bound import lower_bound
from manifests import CAPACITY_TYPE, Json, read_json
from timeline import RUNS_FOR
from workload import object_list

sys.path.append(str(Path(__file__).parents[1] / "capz-rig"))
from kube import Client

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
SAMPLE_SECONDS = 30


def floor_at(second: int, timeline: Json, catalog: Json) -> float:
    """The bound for the replicas that are asked for, and for each Job during one run."""
    apps = {}
    for step in timeline["steps"]:
        app = step["apply"]
        runs_for = app["spec"]["template"]["metadata"].get("annotations", {}).get(RUNS_FOR, "inf")
        if step["at"] <= second < step["at"] + float(runs_for):
            spec = {"replicas": 1} | app["spec"]
            apps[app["metadata"]["name"]] = app | {"kind": "Deployment", "spec": spec}
    return lower_bound(object_list([*timeline["setup"], *apps.values()]), catalog) if apps else 0


@contextmanager
def demo(program: str, setup: list[Json], flags: list[str]) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as name:
        workload, authority = Path(name, "setup.json"), Path(name, "ca.crt")
        workload.write_text(json.dumps(object_list(setup)))
        command = [program, "demo", "--keep", "--workload", str(workload), *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                line = next((it for it in process.stdout or [] if "KUBECONFIG=" in it), None)
                if line is None:
                    raise SystemExit("the demo did not start")
                print(line.strip(), file=sys.stderr)
                config = read_json(Path(line.partition("=")[2].strip()))
                cluster = config["clusters"][0]["cluster"]
                authority.write_bytes(base64.b64decode(cluster["certificate-authority-data"]))
                port = urlsplit(cluster["server"]).port
                yield Client(port, str(authority), config["users"][0]["user"]["token"])
            finally:
                process.send_signal(signal.SIGINT)
                process.communicate()


def evictions(client: Client) -> int:
    return sum(
        int(line.split()[-1])
        for line in client.call_for_text("GET", "/metrics").splitlines()
        if line.startswith('apiserver_request_total{code="201"') and '="eviction"' in line
    )


def is_workload(pod: Json) -> bool:
    metadata = pod["metadata"]
    is_daemon = metadata["ownerReferences"][0]["kind"] == "DaemonSet"
    return not is_daemon and "deletionTimestamp" not in metadata


def replay(client: Client, timeline: Json, catalog: Json) -> Json:
    prices = {
        (size["name"], offering["capacityType"]): float(offering["price"])
        for size in catalog["spec"]["instanceTypes"]
        for offering in size["offerings"]
    }
    pods = client.mirror("Pod", lambda *_: None)
    claims = client.mirror("NodeClaim", lambda *_: None)
    steps = list(timeline["steps"])
    samples: list[Json] = []
    launched: set[str] = set()
    done: set[str] = set()
    # The seconds that each Job's pod has run, until it succeeds.
    ran: dict[str, float] = {}
    bill = waited = last = 0.0
    started = time.monotonic()
    while (now := time.monotonic() - started) < timeline["seconds"]:
        while steps and steps[0]["at"] <= now:
            client.apply(steps.pop(0)["apply"])
        own = {name: pod for name, pod in pods.copy().items() if is_workload(pod)}
        for name, pod in own.items():
            runs_for = pod["metadata"].get("annotations", {}).get(RUNS_FOR)
            if runs_for and pod["status"]["phase"] == "Running" and name not in done:
                ran[name] = ran.get(name, 0) + now - last
                if ran[name] >= float(runs_for):
                    client.patch("Pod", f"{name}/status", {"status": {"phase": "Succeeded"}})
                    done.add(name)
                    del ran[name]

        labels = [claim["metadata"]["labels"] for claim in claims.copy().values()]
        price = sum(prices.get((it.get(INSTANCE_TYPE), it.get(CAPACITY_TYPE)), 0) for it in labels)
        pending = Counter(pod["status"]["phase"] for pod in own.values())["Pending"]
        bill += price * (now - last) / 3600
        waited += pending * (now - last)
        launched.update(claims.copy())
        last = now
        second = len(samples) * SAMPLE_SECONDS + SAMPLE_SECONDS // 2
        if second <= now:
            sample = {"second": second, "pricePerHour": round(price, 3)}
            samples.append(sample | {"nodes": len(labels), "pendingPods": pending})
            print(samples[-1], evictions(client), "evicted", file=sys.stderr)
        time.sleep(1)

    lost = sum(seconds for name, seconds in ran.items() if name not in pods)
    return {
        "bill": round(bill, 3),
        "pendingPodMinutes": round(waited / 60),
        "evicted": evictions(client),
        "launched": len(launched),
        "jobsDone": len(done),
        "lostJobMinutes": round(lost / 60),
        "samples": samples,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("timeline", type=Path)
    parser.add_argument("catalog", type=Path)
    parser.add_argument("--program", default="karpenter-capi", help="default: karpenter-capi")
    parser.add_argument("--boot-time", default="2m..6m", help="default: 2m..6m")
    arguments, flags = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    timeline, catalog = read_json(arguments.timeline), read_json(arguments.catalog)
    flags = ["--catalog", str(arguments.catalog), "--boot-time", arguments.boot_time, *flags]
    with demo(arguments.program, timeline["setup"], flags) as client:
        figures = replay(client, timeline, catalog)

    floor = 0.0
    for sample in figures["samples"]:
        sample["floorPerHour"] = round(floor_at(sample["second"], timeline, catalog), 3)
        floor += sample["floorPerHour"] * SAMPLE_SECONDS / 3600
    figures["billOverFloor"] = round(figures["bill"] / floor, 3) if floor else None
    print(json.dumps(figures, sort_keys=True))


if __name__ == "__main__":
    main()
