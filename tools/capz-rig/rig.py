#!/usr/bin/env python3
"""Runs karpenter-capi against the real Cluster API and CAPZ controllers, with a stand-in
for Azure.
"""

import argparse
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from kube import ApiError
from lane import Lane
from scenarios import SCENARIOS
from stage import Fault, Stage

OUTER = "CAPZ_RIG_OUTER_MOUNTS"


def isolate() -> None:
    """Returns only in a mount namespace of its own, with no interface but loopback."""
    mounts = str(Path("/proc/self/ns/mnt").readlink())
    if OUTER not in os.environ:
        os.execvpe(
            "unshare",
            ["unshare", "--net", "--mount", sys.executable, *sys.argv],
            os.environ | {OUTER: mounts},
        )
    if mounts == os.environ[OUTER] or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("the rig is not alone in its namespaces")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def play(stage: Stage, name: str) -> bool:
    lane = Lane(stage, name)
    for part in (SCENARIOS[name].play, Lane.close):
        try:
            part(lane)
        except (Fault, ApiError) as fault:
            lane.expect(False, str(fault))
    lane.say("FAIL" if lane.faults else "PASS")
    return not lane.faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scenarios", nargs="+", choices=SCENARIOS, metavar="SCENARIO", help=", ".join(SCENARIOS)
    )
    parser.add_argument(
        "--out", type=Path, help="a new folder for the logs [default: a temporary one]"
    )
    arguments = parser.parse_args()
    isolate()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    out = (arguments.out or Path(tempfile.mkdtemp(prefix="capz-rig-"))).absolute()
    out.mkdir(parents=True, exist_ok=not arguments.out)
    print(f"logs are in {out}", flush=True)
    stage, names = Stage(out), [name for name in SCENARIOS if name in arguments.scenarios]
    for name in names:
        stage.azure.unlisted.update(SCENARIOS[name].unlisted)
        stage.azure.restricted.update(SCENARIOS[name].restricted)
    status = 2
    try:
        stage.start()
        pool = ThreadPoolExecutor(len(names))
        plays = {
            name: pool.submit(play, stage, name) for name in names if not SCENARIOS[name].alone
        }
        wait([future for name, future in plays.items() if not SCENARIOS[name].slow])
        for name in [name for name in names if name not in plays]:
            if name == "clusterdeleted":
                wait(plays.values())
            plays[name] = pool.submit(play, stage, name)
            wait([plays[name]])
        passes = [future.result() for future in plays.values()]
        ended = [
            f"{name} has exited"
            for name, process in stage.processes.items()
            if process.poll() is not None
        ]
        problems = [
            *ended,
            *stage.nodes.problems,
            *(f"the stand-in lacks {it}" for it in set(stage.azure.unknown)),
        ]
        print(*problems, f"{sum(passes)} of {len(passes)} passed", sep="\n")
        status = int(bool(problems) or not all(passes))
    except (Exception, KeyboardInterrupt):  # noqa: BLE001 - any failure means status 2
        sys.excepthook(*sys.exc_info())
    finally:
        stage.stop()
        shutil.rmtree(out / "etcd", ignore_errors=True)
    return status


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    os._exit(code)  # An interrupted scenario's thread would otherwise wait out its deadlines.
