"""A stand-in for Azure Resource Manager and its token service: as much as CAPZ's
AzureMachine controller asks for.
"""

import csv
import json
import re
import ssl
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from journal import Journal
from kube import Json, dig

REGION = "westeurope"
ARM, LOGIN = "management.azure.com", "login.microsoftonline.com"
RESOURCE = re.compile(
    r"/subscriptions/[^/]+/resourceGroups/[^/]+/providers/[^/]+/(\w+)/([^/]+)(?:/(.+))?",
    re.IGNORECASE,
)
Reply = tuple[int, Json | None, dict[str, str]]


@dataclass
class Refusal(Exception):
    status: int
    code: str
    message: str
    retry_after: int = 0

    def body(self) -> Json:
        return {"error": {"code": self.code, "message": self.message}}


@dataclass
class Vm:
    name: str
    body: Json
    created: float
    state: str = "Creating"
    power: str = "running"
    deleted: float | None = None
    #: When the guest starts. None if the allocation fails.
    boots_at: float | None = None
    joined: float | None = None
    extensions: dict[str, Json] = field(default_factory=dict)

    @property
    def size(self) -> str:
        return str(self.body["properties"]["hardwareProfile"]["vmSize"])

    @property
    def zone(self) -> str:
        return str((self.body.get("zones") or [""])[0])

    @property
    def is_spot(self) -> bool:
        return bool(self.body["properties"].get("priority") == "Spot")

    def __str__(self) -> str:
        return f"{self.name} ({self.size}, zone {self.zone}{', spot' if self.is_spot else ''})"


@dataclass
class Operation:
    """`finish` is called from `due` on, and returns False to be called again. It fails by
    raising a Refusal.
    """

    owner: str
    due: float
    finish: Callable[[], bool | None]
    status: str = "InProgress"
    error: Refusal | None = None


@dataclass
class Weather:
    """How Azure treats the resources whose names start with one prefix. Times are in seconds."""

    create_time: float = 20
    delete_time: float = 8
    #: From the start of the guest, halfway through the creation, to the kubelet's registration.
    #: None for never.
    join_time: float | None = 15
    #: After a refused PUT, Azure keeps the NIC for that VM: 180 s in public bug reports.
    nic_reservation: float = 0
    addresses: int = 60_000
    nic_time: float = 0
    extension_time: float = 10
    extension_fails: bool = False
    refuse: Callable[[Vm], Refusal | None] = lambda vm: None
    fail_later: Callable[[Vm], Refusal | None] = lambda vm: None
    #: Is given the method and the type of the resource, or `operations`.
    throttle: Callable[[str, str], Refusal | None] = lambda method, kind: None


class Azure:
    def __init__(self, reference: Path, journal: Journal) -> None:
        with (reference / "azure/sizes.csv").open() as file:
            self.sizes = {row["name"]: row for row in csv.DictReader(file)}
        self.journal, self.lock = journal, threading.RLock()
        #: CAPZ keeps the SKU list for a day, so these must be set before it starts.
        self.unlisted: set[str] = set()
        self.restricted: set[str] = set()
        self.weather: dict[str, Weather] = {}
        self.vms: dict[str, Vm] = {}
        self.nics: dict[str, Json] = {}
        self.disks: set[str] = set()
        self.history: list[Vm] = []
        self.refused: list[tuple[Vm, Refusal]] = []
        self.failed: list[tuple[float, Vm]] = []
        self.requests: Counter[tuple[str, str, str]] = Counter()
        self.unknown: list[str] = []
        self._reserved: dict[str, float] = {}
        self._operations: dict[str, Operation] = {}
        self._addresses = 0

    def weather_of(self, name: str) -> Weather:
        return next(
            (it for prefix, it in list(self.weather.items()) if name.startswith(prefix)), Weather()
        )

    def cpus(self, vm: Vm) -> int:
        return int(self.sizes[vm.size]["quota_vcpus"] or self.sizes[vm.size]["vcpus"])

    def family(self, vm: Vm) -> str:
        return self.sizes[vm.size]["quota_family"]

    def vanish(self, name: str) -> None:
        """As an eviction or `az vm delete` does. CAPZ sets no deleteOption, so the NIC and
        the disks stay.
        """
        with self.lock:
            self.vms.pop(name).deleted = self.journal.now()
            self.journal.note("azure", f"{name} is gone")

    def _sku(self, size: Json) -> Json:
        def flag(column: str) -> str:
            return str(size[column] == "true")

        facts = {
            "vCPUs": size["quota_vcpus"] or size["vcpus"],
            "vCPUsAvailable": size["vcpus"],
            "MemoryGB": f"{int(size['memory_mib'] or 0) / 1024:g}",
            "CpuArchitectureType": "Arm64" if size["arch"] == "arm64" else "x64",
            "PremiumIO": flag("premium_io"),
            "AcceleratedNetworkingEnabled": flag("accelerated_networking"),
            "EphemeralOSDiskSupported": flag("ephemeral_os_disk"),
            "EncryptionAtHostSupported": flag("encryption_at_host"),
        }
        barred = {
            "type": "Location",
            "values": [REGION],
            "restrictionInfo": {"locations": [REGION]},
        }
        return {
            "resourceType": "virtualMachines",
            "name": size["name"],
            "family": size["quota_family"],
            "locations": [REGION],
            "locationInfo": [{"location": REGION, "zones": ["1", "2", "3"]}],
            "capabilities": [{"name": name, "value": value} for name, value in facts.items()],
            "restrictions": [barred | {"reasonCode": "NotAvailableForSubscription"}]
            * (size["name"] in self.restricted),
        }

    def _start(
        self, owner: str, seconds: float, finish: Callable[[], bool | None]
    ) -> dict[str, str]:
        key = str(uuid.uuid4())
        self._operations[key] = Operation(owner, self.journal.now() + seconds, finish)
        address = f"https://{ARM}/subscriptions/0/providers/Microsoft.Compute/locations/{REGION}/operations/{key}"
        return {"Azure-AsyncOperation": address}

    def advance(self) -> None:
        with self.lock:
            for operation in self._operations.values():
                if operation.status == "InProgress" and operation.due <= self.journal.now():
                    try:
                        operation.status = (
                            "InProgress" if operation.finish() is False else "Succeeded"
                        )
                    except Refusal as refusal:
                        operation.status, operation.error = "Failed", refusal
                        self.journal.note(
                            "azure", f"{operation.owner}: operation failed with {refusal.code}"
                        )

    def handle(self, method: str, path: str, body: Json) -> Reply:
        if path.endswith("/Microsoft.Compute/skus"):
            aligned = {"resourceType": "availabilitySets", "name": "Aligned", "locations": [REGION]}
            skus = [
                self._sku(size) for name, size in self.sizes.items() if name not in self.unlisted
            ]
            return 200, {"value": [aligned, *skus]}, {}
        if "/operations/" in path:
            operation = self._operations[path.rsplit("/", 1)[1]]
            self._admit(method, "operations", operation.owner)
            return (
                200,
                {"status": operation.status} | (operation.error.body() if operation.error else {}),
                {},
            )
        if match := RESOURCE.search(path):
            kind, name, child = match.groups()
            self._admit(method, kind, name)
            if kind == "virtualMachines" and child:
                return self._child(method, self._existing(self.vms, name), child, body)
            handler = {
                "virtualMachines": self._vm,
                "networkInterfaces": self._nic,
                "disks": self._disk,
            }.get(kind)
            if handler:
                return handler(method, name, body | {"id": match[0], "name": name})
        self.unknown.append(f"{method} {path}")
        raise Refusal(400, "NotInTheStandIn", path)

    def _admit(self, method: str, kind: str, name: str) -> None:
        self.requests[name, method, kind] += 1
        if refusal := self.weather_of(name).throttle(method, kind):
            raise refusal

    @staticmethod
    def _existing(among: dict[str, Any], name: str) -> Any:
        if name not in among:
            raise Refusal(404, "ResourceNotFound", f"The Resource '{name}' was not found.")
        return among[name]

    def _nic(self, method: str, name: str, body: Json) -> Reply:
        weather, vm = self.weather_of(name), name.removesuffix("-nic")
        if method == "GET":
            return 200, self._existing(self.nics, name), {}
        if method == "DELETE":
            if name not in self.nics:
                return 204, None, {}
            if vm in self.vms:
                raise Refusal(
                    400, "NicInUse", f"Network Interface {name} is used by existing resource {vm}."
                )
            if self.journal.now() < self._reserved.get(name, 0):
                text = "Nic(s) in request is reserved for another Virtual Machine for 180 seconds."
                raise Refusal(400, "NicReservedForAnotherVm", text)
            return 202, None, self._start(name, 0.5, lambda: self._drop_nic(name))
        address = body["properties"]["ipConfigurations"][0]["properties"]
        if sum(self.weather_of(other) is weather for other in self.nics) >= weather.addresses:
            subnet = address["subnet"]["id"].rsplit("/", 1)[1]
            text = (
                f"Subnet {subnet} with address prefix 10.1.0.0/29 does not have enough "
                "capacity for 1 IP addresses."
            )
            raise Refusal(400, "SubnetIsFull", text)
        self._addresses += 1
        address["privateIPAddress"] = f"10.1.{self._addresses // 250}.{self._addresses % 250 + 4}"
        body["properties"]["provisioningState"] = "Updating"
        self.nics[name] = body
        return (
            201,
            body,
            self._start(
                name,
                weather.nic_time,
                lambda: body["properties"].update(provisioningState="Succeeded"),
            ),
        )

    def _drop_nic(self, name: str) -> None:
        self.nics.pop(name, None)

    def _disk(self, method: str, name: str, body: Json) -> Reply:
        if name not in self.disks:
            return 204, None, {}
        if name.rsplit("_", 1)[0] in self.vms:
            raise Refusal(409, "OperationNotAllowed", f"Disk {name} is attached to a VM.")
        return 202, None, self._start(name, 0.5, lambda: self.disks.discard(name))

    @staticmethod
    def _view(vm: Vm) -> Json:
        return vm.body | {
            "properties": vm.body["properties"] | {"provisioningState": vm.state, "osProfile": {}}
        }

    def _vm(self, method: str, name: str, body: Json) -> Reply:
        weather, now = self.weather_of(name), self.journal.now()
        if method == "GET":
            return 200, self._view(self._existing(self.vms, name)), {}
        if method == "DELETE":
            if name not in self.vms:
                return 204, None, {}
            self.vms[name].state = "Deleting"
            return (
                202,
                None,
                self._start(
                    name,
                    weather.delete_time,
                    lambda: self.vanish(name) if name in self.vms else None,
                ),
            )
        vm = Vm(name, body, now)
        self._existing(self.nics, f"{name}-nic")
        if refusal := (sku_not_available(vm) if vm.size in self.restricted else weather.refuse(vm)):
            self.refused.append((vm, refusal))
            self._reserved[f"{name}-nic"] = now + weather.nic_reservation
            raise refusal
        failure, storage = weather.fail_later(vm), body["properties"]["storageProfile"]
        vm.boots_at = None if failure else now + weather.create_time / 2
        self.vms[name] = vm
        self.history.append(vm)
        self.disks |= {disk["name"] for disk in [storage["osDisk"], *storage.get("dataDisks", [])]}

        def finish() -> None:
            if vm.state != "Creating":
                raise Refusal(
                    200,
                    "OperationPreempted",
                    "Operation execution has been preempted by a more recent one.",
                )
            vm.state = "Failed" if failure else "Succeeded"
            if failure:
                self.failed.append((self.journal.now(), vm))
                raise failure

        return (
            201,
            self._view(vm),
            self._start(name, weather.create_time, finish) | {"Retry-After": "10"},
        )

    def _child(self, method: str, vm: Vm, child: str, body: Json) -> Reply:
        if child.endswith("tags/default"):
            if method == "PATCH":
                vm.body["tags"] |= body["properties"]["tags"]
            return 200, {"properties": {"tags": vm.body["tags"]}}, {}
        name, weather = child.removeprefix("extensions/"), self.weather_of(vm.name)
        if method == "GET":
            return 200, self._existing(vm.extensions, name), {}
        if vm.boots_at is None or vm.power != "running":
            raise Refusal(
                409,
                "OperationNotAllowed",
                "Cannot modify extensions in the VM when the VM is not running.",
            )
        extension: Json = {"name": name, "properties": {"provisioningState": "Creating"}}
        vm.extensions[name], vm.state = extension, "Updating"

        def finish() -> bool:
            if name.startswith("CAPZ.") and vm.joined is None and not weather.extension_fails:
                return False
            extension["properties"]["provisioningState"] = (
                "Failed" if weather.extension_fails else "Succeeded"
            )
            if vm.state == "Updating":
                vm.state = extension["properties"]["provisioningState"]
            if weather.extension_fails:
                self.failed.append((self.journal.now(), vm))
                text = (
                    f"VM has reported a failure when processing extension '{name}'. Error "
                    "message: 'Enable failed'."
                )
                raise Refusal(200, "VMExtensionProvisioningError", text)
            return True

        return 201, extension, self._start(vm.name, weather.extension_time, finish)

    def serve(self, certificate: Path, key: Path) -> None:
        azure = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def answer(self) -> None:
                sent, path = (
                    self.rfile.read(int(self.headers.get("Content-Length") or 0)),
                    self.path.split("?")[0],
                )
                if self.headers["Host"] == LOGIN:
                    status, body, headers = sign_in(path)
                else:
                    status, body, headers = azure.answer(
                        self.command, path, json.loads(sent or "{}") or {}
                    )
                content = (
                    b""
                    if body is None
                    else json.dumps(body, indent=None if "value" in body else 2).encode()
                )
                self.send_response(status)
                for name, value in {
                    "Content-Type": "application/json",
                    "Content-Length": len(content),
                    **headers,
                }.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = answer

            def log_message(self, format: str, *args: Any) -> None:
                pass

        ThreadingHTTPServer.request_queue_size = 128
        server, tls = (
            ThreadingHTTPServer(("127.0.0.1", 443), Handler),
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        )
        tls.load_cert_chain(certificate, key)
        server.socket = tls.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def answer(self, method: str, path: str, body: Json) -> Reply:
        time.sleep(0.05 if method == "GET" else 0.3)
        with self.lock:
            self.advance()
            try:
                reply = self.handle(method, path, body)
            except Refusal as it:
                reply = (
                    it.status,
                    it.body(),
                    {"Retry-After": str(it.retry_after)} if it.retry_after else {},
                )
        if method != "GET" or reply[0] not in (200, 404):
            order = (
                f"{dig(body, 'properties', 'hardwareProfile', 'vmSize')} {body.get('zones')}"
                if "zones" in body
                else ""
            )
            what = path.split("/providers/", 1)[-1].split("/", 1)[-1]
            self.journal.note(
                "arm",
                f"{method} {what} {order} -> {reply[0]} {dig(reply[1], 'error', 'code') or ''}",
            )
        return reply


def sign_in(path: str) -> Reply:
    base = f"https://{LOGIN}/{path.split('/')[1]}"
    if path.endswith("/discovery/instance"):
        aliases = [{"preferred_network": LOGIN, "preferred_cache": LOGIN, "aliases": [LOGIN]}]
        return (
            200,
            {
                "tenant_discovery_endpoint": f"{base}/v2.0/.well-known/openid-configuration",
                "metadata": aliases,
            },
            {},
        )
    if path.endswith("openid-configuration"):
        places = {
            "authorization_endpoint": "oauth2/v2.0/authorize",
            "token_endpoint": "oauth2/v2.0/token",
            "issuer": "v2.0",
        }
        return 200, {name: f"{base}/{place}" for name, place in places.items()}, {}
    return 200, {"token_type": "Bearer", "expires_in": 86399, "access_token": "made-up"}, {}


def sku_not_available(vm: Vm) -> Refusal:
    text = (
        "The requested VM size for resource 'Following SKUs have failed for Capacity Restrictions: "
        f"{vm.size}' is currently not available in location '{REGION}'. Please try another size."
    )
    return Refusal(409, "SkuNotAvailable", text)


def zonal_allocation_failed() -> Refusal:
    text = (
        "Allocation failed. We do not have sufficient capacity for the requested VM size in "
        "this zone."
    )
    return Refusal(200, "ZonalAllocationFailed", text)


def over_quota(quota: str, limit: int, used: int, asked: int) -> Refusal | None:
    text = (
        f"Operation could not be completed as it results in exceeding approved {quota} "
        "quota. Additional details - "
        f"Deployment Model: Resource Manager, Location: {REGION}, Current Limit: {limit}, "
        f"Current Usage: {used}, "
        f"Additional Required: {asked}, (Minimum) New Limit Required: {used + asked}."
    )
    return Refusal(409, "OperationNotAllowed", text) if used + asked > limit else None


def too_many_requests(seconds: int) -> Refusal:
    text = (
        "The server rejected the request because too many requests have been received for "
        "this subscription."
    )
    return Refusal(429, "OperationNotAllowed", text, seconds)
