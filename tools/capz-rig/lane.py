"""One scenario's own templates, NodeClass, pool, pods and part of the ledger."""

import copy
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import yaml

from arm import Vm, Weather
from kube import Json, condition, dig, name_of
from stage import CLUSTER, Fault, Stage, until

T = TypeVar("T")
POOL = "karpenter.sh/nodepool"


def one_of(key: str, *values: str) -> Json:
    return {"key": key, "operator": "In", "values": list(values)}


def sizes(*names: str) -> Json:
    return one_of("node.kubernetes.io/instance-type", *(f"Standard_{name}" for name in names))


SPOT = one_of("karpenter.sh/capacity-type", "spot")


class Lane:
    def __init__(self, stage: Stage, name: str) -> None:
        self.stage, self.name, self.api, self.azure = stage, name, stage.api, stage.azure
        self.prefix, self.deployment = f"{CLUSTER}-{name}-", f"{CLUSTER}-md-{name}"
        self.weather = self.azure.weather[self.prefix] = Weather()
        self.now: Callable[[], float] = stage.journal.now
        self.faults: list[str] = []
        self.began, self.is_closed = self.now(), False

    def say(self, text: str) -> None:
        self.stage.journal.note("scenario", f"{self.name}: {text}")
        print(f"{self.now():6.0f} {self.name}: {text}", flush=True)

    def expect(self, holds: object, otherwise: str) -> None:
        if not holds:
            self.faults.append(otherwise)
            self.say(f"FAULT: {otherwise}")

    def workers(self, kind: str) -> Json:
        """CAPZ's own worker object of this kind, under this lane's name."""
        item = next(
            it
            for it in self.stage.template
            if (it["kind"], name_of(it)) == (kind, f"{CLUSTER}-md-0")
        )
        return dict(
            yaml.safe_load(yaml.safe_dump(item).replace(f"{CLUSTER}-md-0", self.deployment))
        )

    def open(
        self,
        *requirements: Json,
        machine: Json | None = None,
        cpu_limit: int = 0,
        is_hasty: bool = True,
    ) -> None:
        """Applies what `init` prints. A requirement replaces that of the same key."""
        template, deployment = (
            self.workers("AzureMachineTemplate"),
            self.workers("MachineDeployment"),
        )
        template["spec"]["template"]["spec"] |= copy.deepcopy(machine or {})
        deployment["spec"] |= {"replicas": 0, "selector": {}}
        deployment["metadata"]["labels"] = {"lane": self.name}
        self.stage.apply(template, self.workers("KubeadmConfigTemplate"), deployment)
        until(
            "CAPZ's azure-json Secret",
            lambda: self.api.get("Secret", f"{self.deployment}-azure-json"),
        )
        answer = self.stage.ask("init", "--from", self.deployment)
        if answer.returncode:
            raise Fault(f"init failed: {answer.stderr}")
        node_class, pool = yaml.safe_load_all(
            answer.stdout.replace("name: default", f"name: {self.name}")
        )
        spec = pool["spec"]["template"]["spec"]
        spec["requirements"] = list(
            {it["key"]: it for it in [*spec["requirements"], *requirements]}.values()
        )
        pool["spec"]["limits"]["cpu"] = cpu_limit or pool["spec"]["limits"]["cpu"]
        if is_hasty:
            pool["spec"]["disruption"] = {"consolidateAfter": "10s", "budgets": [{"nodes": "100%"}]}
        self.stage.apply(node_class, pool)
        until(
            "the NodeClass", lambda: condition(self.node_class(), "Ready").get("status") == "True"
        )

    def node_class(self) -> Json | None:
        return self.stage.seen["ClusterAPINodeClass"].get(self.name)

    def learned(self, what: str) -> list[Json]:
        return [
            it.get("scope", {}) | it
            for it in dig(self.node_class(), "status", "learned", what) or []
        ]

    def scale(self, replicas: int, cpu: str = "3") -> None:
        labels = {"app": self.name}
        container = {
            "name": "main",
            "image": "none",
            "resources": {"requests": {"cpu": cpu, "memory": "1Gi"}},
        }
        pod = {
            "metadata": {"labels": labels},
            "spec": {"nodeSelector": {POOL: self.name}, "containers": [container]},
        }
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": pod}
        self.began = self.now()
        self.stage.apply(
            {
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": {"name": self.name},
                "spec": spec,
            }
        )

    def own(self, kind: str) -> list[Json]:
        prefix = f"{self.name}-" if kind in ("Pod", "NodeClaim") else self.prefix
        return [it for name, it in list(self.stage.seen[kind].items()) if name.startswith(prefix)]

    def mine(self, vms: list[Vm]) -> list[Vm]:
        return [vm for vm in vms if vm.name.startswith(self.prefix)]

    def vms(self) -> list[Vm]:
        return self.mine(list(self.azure.vms.values()))

    def created(self) -> list[Vm]:
        return self.mine(self.azure.history)

    def refused(self) -> list[Vm]:
        return self.mine([vm for vm, _ in self.azure.refused])

    def claims_made(self) -> int:
        return sum(
            kind == "NodeClaim" and name.startswith(f"{self.name}-")
            for kind, name in list(self.stage.lives)
        )

    def first(self, kind: str, name: str, says: str = "") -> float:
        """When the timeline first said so of this object."""
        return next(
            (at for at, text in self.stage.lives.get((kind, name), []) if says in text),
            float("nan"),
        )

    def events(self, reason: str) -> list[str]:
        events = list(self.stage.seen["Event"].values())
        prefixes = (f"{self.name}-", self.prefix)
        own = [it for it in events if it["involvedObject"]["name"].startswith(prefixes)]
        return [it["message"] for it in own if it["reason"] == reason]

    def running(self) -> int:
        healthy = {vm.name for vm in self.vms() if vm.power == "running"}
        pods = [it for it in self.own("Pod") if "deletionTimestamp" not in it["metadata"]]
        return sum(
            dig(it, "status", "phase") == "Running" and it["spec"]["nodeName"] in healthy
            for it in pods
        )

    def await_running(self, count: int, seconds: float = 400) -> float:
        until(f"{count} running pods", lambda: self.running() == count, seconds)
        took, made = (
            self.now() - self.began,
            Counter(f"{vm.size[9:]}/{vm.zone}" for vm in self.created()),
        )
        self.say(
            f"{count} pods run after {took:.0f} s; {self.claims_made()} claims, "
            f"{len(self.refused())} refused PUTs, VMs {dict(made)}"
        )
        return took

    def hold(self, seconds: float) -> None:
        time.sleep(seconds)

    def _listed(self, kind: str) -> list[Json]:
        return [it for it in self.api.items(kind) if name_of(it).startswith(self.prefix)]

    def leftovers(self) -> list[str]:
        with self.azure.lock:
            held = [*self.azure.vms, *self.azure.nics, *self.azure.disks]
        objects = [
            f"{kind}/{name_of(it)}"
            for kind in ("NodeClaim", "Machine", "AzureMachine", "Node")
            for it in self.own(kind)
        ]
        return [name for name in held if name.startswith(self.prefix)] + objects

    def await_nothing_left(self) -> None:
        try:
            until("the lane to empty", lambda: not self.leftovers(), 600)
        except Fault:
            raise Fault(f"left behind: {self.leftovers()}") from None
        took = self.now() - self.began
        until(
            "the configs and Secrets to go",
            lambda: not self._listed("KubeadmConfig") + self._listed("Secret"),
            90,
        )
        twice = [
            name for name, count in Counter(vm.name for vm in self.created()).items() if count > 1
        ]
        self.expect(not twice, f"created twice: {twice}")
        self.say(
            f"no VM, NIC, disk or object is left after {took:.0f} s; "
            f"{len(self.created())} VMs were ever made"
        )

    def close(self) -> None:
        if self.is_closed:
            return
        self.began = self.now()
        if self.api.get("Deployment", self.name):
            self.api.delete("Deployment", self.name)
        self.await_nothing_left()
