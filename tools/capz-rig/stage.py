"""A control plane with the real managers, a cluster made from CAPZ's default template, and
the product.
"""

import base64
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

import yaml

from arm import ARM, LOGIN, Azure
from journal import Journal
from kube import INFRASTRUCTURE, ApiError, Client, Json, condition, name_of, path_of
from nodes import CONTROL_PLANE, Nodes, ready

T = TypeVar("T")
CLUSTER, API_PORT = "capz-default", 6443
MIRRORED = ["Node", "Pod", "NodeClaim", "Machine", "AzureMachine", "ClusterAPINodeClass", "Event"]


class Fault(Exception):
    pass


def folder(variable: str) -> Path:
    if variable not in os.environ:
        raise SystemExit(f"{variable} is not set; see docs/testing.md")
    return Path(os.environ[variable]).absolute()


def documents(*paths: Path) -> Iterator[Json]:
    for path in paths:
        yield from filter(
            None, yaml.load_all(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        )


def until(what: str, probe: Callable[[], T | None], seconds: float = 300) -> T:
    deadline, last = time.monotonic() + seconds, ""
    while time.monotonic() < deadline:
        try:
            if result := probe():
                return result
        except (ApiError, OSError) as error:
            last = f" ({error})"
        time.sleep(0.5)
    raise Fault(f"waited {seconds:.0f} s for {what}{last}")


def summary(kind: str, item: Json) -> str:
    """What the timeline says of an object."""
    status, spec = item.get("status") or {}, item.get("spec") or {}
    facts: list[object] = [
        "deleting" * ("deletionTimestamp" in item["metadata"]),
        "has-id" * ("providerID" in spec),
    ]
    if kind == "Event":
        return (
            f"{item['type']} {item['reason']} on {item['involvedObject']['kind']}: "
            f"{item.get('message', '')[:900]}"
        )
    if kind == "Pod":
        facts += [spec.get("nodeName"), status.get("phase")]
    elif kind == "Node":
        facts += [
            f"Ready={condition(item, 'Ready').get('status')}",
            *(it["key"].split("/")[-1] for it in spec.get("taints", [])),
        ]
    elif kind == "Machine":
        facts += [status.get("phase"), "has-data" * ("dataSecretName" in spec["bootstrap"])]
    elif kind == "AzureMachine":
        facts += [
            "ready" * bool(status.get("ready")),
            status.get("vmState"),
            status.get("failureReason"),
        ]
        facts += [
            f"{it['type']}:{it.get('reason')}"
            for it in status.get("conditions", [])
            if it["status"] != "True"
        ]
    elif kind == "NodeClaim":
        labels = item["metadata"].get("labels", {})
        facts += [
            labels.get("node.kubernetes.io/instance-type"),
            labels.get("topology.kubernetes.io/zone"),
        ]
        facts += [
            f"{it['type']}={it['status']}:{it['reason']}"
            for it in status.get("conditions", [])
            if it["type"] != "Ready"
        ]
    else:
        facts += [
            f"{it['type']}:{it.get('message')}"
            for it in status.get("conditions", [])
            if it["status"] != "True"
        ]
        facts += [
            {
                key: value
                for key, value in status.get("learned", {}).items()
                if key != "measurements"
            }
        ]
    return " ".join(str(it) for it in facts if it)


class Stage:
    def __init__(self, out: Path) -> None:
        self.out, self.journal = out, Journal(out / "timeline.log")
        self.managers, self.assets = folder("CAPI_MANAGERS"), folder("KUBEBUILDER_ASSETS")
        self.program, self.project = folder("KARPENTER_CAPI"), Path(__file__).absolute().parents[2]
        self.reference = folder("KARPENTER_CAPI_REFERENCE")
        self.azure = Azure(self.reference, self.journal)
        self.template = list(documents(self.reference / f"upstream/clusters/{CLUSTER}.yaml"))
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.seen: dict[str, dict[str, Json]] = {}
        #: Each object's summaries, with their times.
        self.lives: dict[tuple[str, str], list[tuple[float, str]]] = {}
        #: Nothing is inherited: no proxy, and none of the variables that steer Azure's SDK.
        self.environment = {"HOME": str(out), "SSL_CERT_FILE": str(out / "ca.crt")}

    def spawn(self, name: str, *command: object) -> None:
        with (self.out / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=self.environment
            )

    def stop(self, *names: str) -> None:
        for name in names or list(reversed(self.processes)):
            process = self.processes.pop(name)
            process.kill()
            process.wait()

    def start(self) -> None:
        self._make_certificates()
        (self.out / "hosts").write_text(f"127.0.0.1 localhost {ARM} {LOGIN}\n")
        subprocess.run(["mount", "--bind", self.out / "hosts", "/etc/hosts"], check=True)
        self.azure.serve(self.out / "tls.crt", self.out / "tls.key")
        self._start_servers()
        self._start_managers()
        self._start_controllers()
        self.seen = {kind: self.api.mirror(kind, self._record) for kind in MIRRORED}
        self.nodes = Nodes(self.api, self.azure, self.seen["Node"], self.seen["Pod"])
        self.nodes.start()
        self._seed()
        self.start_product()

    def _record(self, kind: str, item: Json, is_gone: bool) -> None:
        name, text = name_of(item), "gone" if is_gone else summary(kind, item)
        life = self.lives.setdefault((kind, name), [])
        if not life or life[-1][1] != text:
            life.append((self.journal.now(), text))
            self.journal.note(kind, f"{name} {text}")

    def _make_certificates(self) -> None:
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
        leaf = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
        leaf += ["-addext", f"subjectAltName=IP:127.0.0.1,DNS:{ARM},DNS:{LOGIN}"]
        for name, more in (("ca", []), ("tls", leaf)):
            files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
            subprocess.run([*request, *files, *more], cwd=self.out, check=True, capture_output=True)
        self.authority = base64.b64encode((self.out / "ca.crt").read_bytes()).decode()

    def _write_kubeconfig(self, name: str, token: str, namespace: str = "default") -> Path:
        cluster = {
            "server": f"https://127.0.0.1:{API_PORT}",
            "certificate-authority-data": self.authority,
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "rig",
            "clusters": [{"name": "rig", "cluster": cluster}],
            "users": [{"name": "rig", "user": {"token": token}}],
            "contexts": [
                {
                    "name": "rig",
                    "context": {"cluster": "rig", "user": "rig", "namespace": namespace},
                }
            ],
        }
        path = self.out / f"{name}.kubeconfig"
        path.write_text(yaml.safe_dump(config))
        return path

    def _start_servers(self) -> None:
        out, token, etcd = self.out, secrets.token_hex(16), "http://127.0.0.1:2379"
        (out / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.spawn(
            "etcd",
            self.assets / "etcd",
            f"--data-dir={out}/etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            "--listen-peer-urls=http://127.0.0.1:2380",
        )
        self.spawn(
            "apiserver",
            self.assets / "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={API_PORT}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={out}/tls.crt",
            f"--tls-private-key-file={out}/tls.key",
            f"--cert-dir={out}",
            f"--token-auth-file={out}/tokens.csv",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--disable-admission-plugins=ServiceAccount",
            f"--service-account-key-file={out}/tls.key",
            f"--service-account-signing-key-file={out}/tls.key",
            "--service-account-issuer=https://127.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/24",
        )
        self.api, self.kubeconfig = (
            Client(API_PORT, str(out / "ca.crt"), token),
            self._write_kubeconfig("admin", token),
        )
        until("the API server", lambda: self.api.call("GET", "/readyz") == {})
        for item in documents(
            *sorted(self.project.glob("crds/*.yaml")), self.project / "config/rbac.yaml"
        ):
            self.api.apply(item)

    def _start_managers(self) -> None:
        unmigrated = "--skip-crd-migration-phases=StorageVersionMigration,CleanupManagedFields"
        without_aso = [
            "--feature-gates=MachinePool=false,ASOAPI=false",
            "--disable-controllers-or-webhooks=DisableASOSecretController",
        ]
        managers = [
            ("core", 9443, "source/config", [unmigrated]),
            ("kubeadm", 9444, "source/bootstrap/kubeadm/config", [unmigrated]),
            ("capz", 9445, "capz-source/config", without_aso),
        ]
        for name, port, config, _ in managers:
            client = {"url": f"https://127.0.0.1:{port}/convert", "caBundle": self.authority}
            for crd in documents(*sorted((self.managers / config).glob("crd/bases/*.yaml"))):
                if name == "capz" and not crd["spec"]["names"]["kind"].startswith(
                    ("AzureMachine", "AzureCluster")
                ):
                    continue
                contracts = ["v1beta1"] if name == "capz" else ["v1beta1", "v1beta2"]
                crd["metadata"]["labels"] = {f"cluster.x-k8s.io/{it}": it for it in contracts}
                if len(crd["spec"]["versions"]) > 1:
                    webhook = {"clientConfig": client, "conversionReviewVersions": ["v1"]}
                    crd["spec"]["conversion"] = {"strategy": "Webhook", "webhook": webhook}
                self.api.apply(crd)
            for hooks in documents(self.managers / config / "webhook/manifests.yaml"):
                for hook in hooks["webhooks"]:
                    hook["clientConfig"] = client | {
                        "url": f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
                    }
                self.api.apply(hooks | {"metadata": {"name": name}})
        for name, port, _, flags in managers:
            self.spawn(
                name,
                self.managers / name,
                f"--kubeconfig={self.kubeconfig}",
                f"--webhook-port={port}",
                "--diagnostics-address=0",
                f"--webhook-cert-dir={self.out}",
                f"--health-addr=127.0.0.1:{port + 100}",
                *flags,
            )
        for name, port, _, _ in managers:
            until(name, partial(socket.create_connection, ("127.0.0.1", port)), 120).close()

    def _start_controllers(self) -> None:
        usual = [
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=200",
        ]
        wanted = (
            "deployment,replicaset,garbagecollector,disruption,podgc,nodelifecycle,"
            "taint-eviction-controller"
        )
        plugins = f"--flex-volume-plugin-dir={self.out}/plugins"
        self.spawn(
            "controllers",
            self.assets / "kube-controller-manager",
            *usual,
            plugins,
            f"--controllers={wanted}",
        )
        self.spawn("scheduler", self.assets / "kube-scheduler", *usual)

    def apply(self, *items: Json) -> None:
        """Patient, since webhooks and caches may still be starting."""
        for item in items:
            until(
                f"{item['kind']} {name_of(item)} to be accepted", partial(self.api.apply, item), 90
            )

    def _seed(self) -> None:
        labels = {"cluster.x-k8s.io/cluster-name": CLUSTER}

        def secret(name: str, data: Json) -> Json:
            metadata = {"name": name, "labels": labels}
            return {
                "apiVersion": "v1",
                "kind": "Secret",
                "type": "cluster.x-k8s.io/secret",
                "metadata": metadata,
                "stringData": data,
            }

        cluster, infrastructure, identity = (
            next(it for it in self.template if it["kind"] == kind)
            for kind in ("Cluster", "AzureCluster", "AzureClusterIdentity")
        )
        del cluster["spec"]["controlPlaneRef"]
        identity["spec"] |= {
            "type": "ServicePrincipal",
            "clientSecret": {"name": "made-up", "namespace": "default"},
        }
        infrastructure["metadata"]["annotations"] = {"cluster.x-k8s.io/managed-by": "rig"}
        infrastructure["spec"]["controlPlaneEndpoint"] = {"host": "127.0.0.1", "port": API_PORT}
        self.apply(
            secret("made-up", {"clientSecret": "made-up"}),
            secret(f"{CLUSTER}-kubeconfig", {"value": self.kubeconfig.read_text()}),
            secret(
                f"{CLUSTER}-ca",
                {f"tls.{it}": (self.out / f"ca.{it}").read_text() for it in ("crt", "key")},
            ),
            identity,
            infrastructure,
            cluster,
        )
        zones = {zone: {"controlPlane": True} for zone in "123"}
        self.api.patch(
            "AzureCluster",
            f"{CLUSTER}/status",
            {"status": {"ready": True, "failureDomains": zones}},
        )

        metadata, vm_id = (
            {"name": CONTROL_PLANE, "labels": labels | {"cluster.x-k8s.io/control-plane": ""}},
            "azure:///control-plane",
        )
        vm = {"vmSize": "Standard_D2s_v3", "osDisk": {"osType": "Linux"}, "providerID": vm_id}
        reference = {
            "apiGroup": INFRASTRUCTURE.split("/")[0],
            "kind": "AzureMachine",
            "name": CONTROL_PLANE,
        }
        machine = {
            "clusterName": CLUSTER,
            "version": "v1.34.1",
            "bootstrap": {"dataSecretName": "none"},
            "infrastructureRef": reference,
        }
        node = {
            "providerID": vm_id,
            "taints": [{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}],
        }
        paused = metadata | {"annotations": {"cluster.x-k8s.io/paused": ""}}
        self.apply(
            {"apiVersion": INFRASTRUCTURE, "kind": "AzureMachine", "metadata": paused, "spec": vm}
        )
        self.api.patch("AzureMachine", f"{CONTROL_PLANE}/status", {"status": {"ready": True}})
        self.api.call(
            "POST",
            path_of("Node"),
            {"metadata": metadata, "spec": node, "status": {"conditions": [ready()]}},
        )
        self.apply(
            {
                "apiVersion": "cluster.x-k8s.io/v1beta2",
                "kind": "Machine",
                "metadata": metadata,
                "spec": machine,
            }
        )
        until(
            "the control plane",
            lambda: (
                condition(self.api.get("Cluster", CLUSTER), "ControlPlaneInitialized").get("status")
                == "True"
            ),
        )

    def start_product(self) -> None:
        """With the shipped ServiceAccount's permissions."""
        request = {"spec": {"expirationSeconds": 86400}}
        token = self.api.call(
            "POST", path_of("ServiceAccount", "karpenter-capi/token", "kube-system"), request
        )
        kubeconfig = self._write_kubeconfig("product", token["status"]["token"], "kube-system")
        self.spawn(
            "product",
            self.program,
            "run",
            f"--kubeconfig={kubeconfig}",
            f"--cluster=default/{CLUSTER}",
            "--log-level=debug",
        )

    def ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Runs one of the product's other commands."""
        environment = self.environment | {"KUBECONFIG": str(self.kubeconfig)}
        return subprocess.run(
            [self.program, *arguments],
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
