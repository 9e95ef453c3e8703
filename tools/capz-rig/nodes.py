"""Plays the kubelets, from each VM's own cloud-init data, and Azure's cloud controller."""

import base64
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import yaml

from arm import REGION, Azure, Vm
from kube import ApiError, Client, Json, condition, dig, name_of, path_of

UNINITIALIZED = "node.cloudprovider.kubernetes.io/uninitialized"
SHUTDOWN = "node.cloudprovider.kubernetes.io/shutdown"
CLOUD_DELAY, HEARTBEAT = 3, 15
CONTROL_PLANE = "control-plane"


def stamp(form: str = "%Y-%m-%dT%H:%M:%SZ") -> str:
    return datetime.now(UTC).strftime(form)


def files_of(vm: Vm) -> dict[str, str]:
    data = base64.b64decode(vm.body["properties"]["osProfile"]["customData"]).decode()
    config = yaml.safe_load(data.replace('{{ ds.meta_data["local_hostname"] }}', vm.name))
    return {file["path"]: file["content"] for file in config["write_files"]}


def ready() -> Json:
    return {
        "type": "Ready",
        "status": "True",
        "lastHeartbeatTime": stamp(),
        "lastTransitionTime": stamp(),
    }


class Nodes:
    def __init__(
        self, api: Client, azure: Azure, nodes: dict[str, Json], pods: dict[str, Json]
    ) -> None:
        self.api, self.azure, self.nodes, self.pods = api, azure, nodes, pods
        self.problems: list[str] = []
        self._beats: dict[str, float] = {}
        self._stillborn: set[str] = set()

    def start(self) -> None:
        for chores in (self._machines, self._heartbeats, self._pods):
            threading.Thread(target=self._repeat, args=[chores], daemon=True).start()

    def _repeat(self, chores: Callable[[], list[Callable[[], object]]]) -> None:
        while True:
            for chore in chores():
                try:
                    chore()
                except (ApiError, OSError) as error:
                    if getattr(error, "status", 0) not in (404, 409):
                        self.azure.journal.note("kubelet", f"{error}")
            time.sleep(0.3)

    def _is_alive(self, name: str) -> bool:
        vm = self.azure.vms.get(name)
        return (
            name == CONTROL_PLANE
            or vm is not None
            and vm.power == "running"
            and vm.state != "Deleting"
        )

    def _machines(self) -> list[Callable[[], object]]:
        self.azure.advance()
        now, chores = self.azure.journal.now(), list[Callable[[], object]]()
        for vm in list(self.azure.vms.values()):
            wait = self.azure.weather_of(vm.name).join_time
            if (
                vm.boots_at is None
                or wait is None
                or vm.name in self._stillborn
                or not self._is_alive(vm.name)
            ):
                continue
            if vm.joined is None and now >= vm.boots_at + wait:
                chores.append(partial(self._register, vm))
            elif (
                vm.joined is not None
                and now >= vm.joined + CLOUD_DELAY
                and (node := self.nodes.get(vm.name))
            ):
                chores += [partial(self._initialize, vm, node)] * ("providerID" not in node["spec"])
        for node in list(self.nodes.values()):
            if condition(node, "Ready").get("status") != "True":
                chores.append(partial(self._look_for_vm, node))
        return chores

    def _register(self, vm: Vm) -> None:
        join = next(
            it
            for it in yaml.safe_load_all(files_of(vm)["/run/kubeadm/kubeadm-join-config.yaml"])
            if it
        )
        registration, token = join["nodeRegistration"], join["discovery"]["bootstrapToken"]["token"]
        flags = {flag["name"]: flag["value"] for flag in registration["kubeletExtraArgs"]}
        size, name = self.azure.sizes[vm.size], registration["name"]
        labels = {
            "kubernetes.io/hostname": name,
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": size["arch"],
        }
        labels |= dict(
            pair.split("=", 1) for pair in flags.get("node-labels", "").split(",") if pair
        )
        taints = [
            *(registration.get("taints") or []),
            {"key": UNINITIALIZED, "value": "true", "effect": "NoSchedule"},
        ]
        memory, disk = (
            int(int(size["memory_mib"]) * 0.97),
            vm.body["properties"]["storageProfile"]["osDisk"]["diskSizeGB"],
        )
        capacity = {
            "cpu": size["vcpus"],
            "memory": f"{memory}Mi",
            "pods": flags.get("max-pods", "110"),
        }
        status = {
            "capacity": capacity | {"ephemeral-storage": f"{disk * 990}Mi"},
            "allocatable": capacity
            | {"memory": f"{memory - 100}Mi", "ephemeral-storage": f"{disk * 891}Mi"},
            "conditions": [ready() | {"status": "False"}],
            "nodeInfo": {"kubeletVersion": "v1.34.1"},
        }
        node = {
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": taints},
            "status": status,
        }
        try:
            if not self.api.get("Secret", f"bootstrap-token-{token.split('.')[0]}", "kube-system"):
                raise ApiError(401, "its bootstrap token does not exist")
            self.api.call("POST", path_of("Node"), node, as_node=name)
            vm.joined = self.azure.journal.now()
        except ApiError as error:
            if error.status >= 500:
                raise
            self._stillborn.add(vm.name)
            self.problems.append(f"{vm.name} cannot join: {error}")

    def _initialize(self, vm: Vm, node: Json) -> None:
        labels = {
            "node.kubernetes.io/instance-type": vm.size,
            "topology.kubernetes.io/region": REGION,
            "topology.kubernetes.io/zone": f"{REGION}-{vm.zone}" if vm.zone else "0",
        }
        node = self.api.patch("Node", f"{vm.name}/status", {"status": {"conditions": [ready()]}})
        taints = [it for it in node["spec"].get("taints", []) if it["key"] != UNINITIALIZED]
        metadata = {"labels": labels, "resourceVersion": node["metadata"]["resourceVersion"]}
        self.api.patch(
            "Node",
            vm.name,
            {
                "metadata": metadata,
                "spec": {"providerID": f"azure://{vm.body['id']}", "taints": taints},
            },
        )

    def _look_for_vm(self, node: Json) -> None:
        vm, taints = self.azure.vms.get(name_of(node)), node["spec"].get("taints", [])
        if self._is_alive(name_of(node)):
            if "providerID" in node["spec"]:  # Only a heartbeat came late.
                self._beat(name_of(node))
                self.api.patch(
                    "Node", f"{name_of(node)}/status", {"status": {"conditions": [ready()]}}
                )
        elif vm is None and "deletionTimestamp" not in node["metadata"]:
            self.azure.journal.note("cloud", f"deletes Node {name_of(node)}")
            self.api.delete("Node", name_of(node))
        elif vm and vm.power != "running" and all(it["key"] != SHUTDOWN for it in taints):
            change = {"taints": [*taints, {"key": SHUTDOWN, "effect": "NoSchedule"}]}
            self.api.patch(
                "Node",
                vm.name,
                {
                    "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
                    "spec": change,
                },
            )

    def _heartbeats(self) -> list[Callable[[], object]]:
        due = [
            it
            for it in list(self.nodes)
            if self._beats.get(it, -HEARTBEAT) + HEARTBEAT < self.azure.journal.now()
        ]
        return [partial(self._beat, name) for name in due if self._is_alive(name)]

    def _beat(self, name: str) -> None:
        spec = {
            "holderIdentity": name,
            "leaseDurationSeconds": 40,
            "renewTime": stamp("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        metadata = {"name": name, "namespace": "kube-node-lease"}
        self.api.apply(
            {
                "apiVersion": "coordination.k8s.io/v1",
                "kind": "Lease",
                "metadata": metadata,
                "spec": spec,
            }
        )
        self._beats[name] = self.azure.journal.now()

    def _pods(self) -> list[Callable[[], object]]:
        chores = list[Callable[[], object]]()
        running = {
            "phase": "Running",
            "conditions": [{"type": it, "status": "True"} for it in ("PodScheduled", "Ready")],
        }
        for pod in list(self.pods.values()):
            if not self._is_alive(pod["spec"].get("nodeName", "")):
                continue
            if "deletionTimestamp" in pod["metadata"]:
                chores.append(
                    partial(self.api.delete, "Pod", name_of(pod), {"gracePeriodSeconds": 0})
                )
            elif dig(pod, "status", "phase") == "Pending":
                chores.append(
                    partial(self.api.patch, "Pod", f"{name_of(pod)}/status", {"status": running})
                )
        return chores
