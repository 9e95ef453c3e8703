"""A small Kubernetes client, with list-and-watch mirrors."""

import http.client
import json
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Json = dict[str, Any]

INFRASTRUCTURE = "infrastructure.cluster.x-k8s.io/v1beta1"
VERSIONS = {
    **dict.fromkeys(["Node", "Pod", "Secret", "Event", "ServiceAccount"], "v1"),
    **dict.fromkeys(["Cluster", "Machine", "MachineDeployment"], "cluster.x-k8s.io/v1beta2"),
    **dict.fromkeys(["AzureCluster", "AzureMachine", "AzureMachineTemplate"], INFRASTRUCTURE),
    **dict.fromkeys(
        ["KubeadmConfig", "KubeadmConfigTemplate"], "bootstrap.cluster.x-k8s.io/v1beta2"
    ),
    **dict.fromkeys(["NodePool", "NodeClaim"], "karpenter.sh/v1"),
    "ClusterAPINodeClass": "karpenter.cluster.x-k8s.io/v1alpha1",
    "Deployment": "apps/v1",
    "Lease": "coordination.k8s.io/v1",
}
UNNAMESPACED = {
    "Node",
    "NodePool",
    "NodeClaim",
    "ClusterAPINodeClass",
    "CustomResourceDefinition",
    "ClusterRole",
    "ClusterRoleBinding",
    "MutatingWebhookConfiguration",
    "ValidatingWebhookConfiguration",
}


class ApiError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"{status}: {text[:600]}")
        self.status = status


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def name_of(item: Json) -> str:
    return str(item["metadata"]["name"])


def condition(item: Json | None, kind: str) -> Json:
    return next((it for it in dig(item, "status", "conditions") or [] if it["type"] == kind), {})


def path_of(kind: str, name: str = "", namespace: str = "default", version: str = "") -> str:
    version = version or VERSIONS[kind]
    plural = kind.lower().removesuffix("y") + (
        "ies" if kind.endswith("y") else "es" if kind.endswith("s") else "s"
    )
    scope = "" if kind in UNNAMESPACED else f"/namespaces/{namespace}"
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{plural}" + (
        f"/{name}" if name else ""
    )


class Client:
    def __init__(self, port: int, authority: str, token: str) -> None:
        self._port, self._token = port, token
        self._tls = ssl.create_default_context(cafile=authority)
        self._local = threading.local()

    def _connect(self, timeout: float) -> http.client.HTTPSConnection:
        return http.client.HTTPSConnection(
            "127.0.0.1", self._port, context=self._tls, timeout=timeout
        )

    def call(
        self, method: str, path: str, body: Any = None, media: str = "json", as_node: str = ""
    ) -> Json:
        text = self.call_for_text(method, path, body, media, as_node)
        return json.loads(text) if text.startswith("{") else {}

    def call_for_text(
        self, method: str, path: str, body: Any = None, media: str = "json", as_node: str = ""
    ) -> str:
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{media}"}
        if as_node:
            headers |= {
                "Impersonate-User": f"system:node:{as_node}",
                "Impersonate-Group": "system:nodes",
            }
        for is_last in (False, True):
            link = self._local.link = getattr(self._local, "link", None) or self._connect(90)
            try:
                link.request(method, path, None if body is None else json.dumps(body), headers)
                reply = link.getresponse()
                text = reply.read().decode()
                break
            except (OSError, http.client.HTTPException):
                link.close()
                self._local.link = None
                if is_last:
                    raise
        if reply.status >= 300:
            raise ApiError(reply.status, text)
        return text

    def get(self, kind: str, name: str, namespace: str = "default") -> Json | None:
        try:
            return self.call("GET", path_of(kind, name, namespace))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def items(self, kind: str) -> list[Json]:
        return list(self.call("GET", path_of(kind))["items"])

    def apply(self, item: Json) -> Json:
        path = path_of(
            item["kind"],
            name_of(item),
            item["metadata"].get("namespace", "default"),
            item["apiVersion"],
        )
        return self.call("PATCH", f"{path}?fieldManager=rig&force=true", item, "apply-patch+yaml")

    def patch(self, kind: str, name: str, change: Json, namespace: str = "default") -> Json:
        """`name` may end in `/status`."""
        return self.call("PATCH", path_of(kind, name, namespace), change, "merge-patch+json")

    def delete(self, kind: str, name: str, options: Json | None = None) -> None:
        self.call("DELETE", path_of(kind, name), options)

    def mirror(self, kind: str, on_change: Callable[[str, Json, bool], None]) -> dict[str, Json]:
        """Returns a dictionary that a thread keeps current. The callback's flag says that
        the object has gone.
        """
        store: dict[str, Json] = {}

        def take(item: Json, is_gone: bool) -> None:
            item["metadata"].pop("managedFields", None)
            if is_gone:
                store.pop(name_of(item), None)
            else:
                store[name_of(item)] = item
            on_change(kind, item, is_gone)

        def follow() -> None:
            listing = self.call("GET", path_of(kind))
            for name in store.keys() - {name_of(it) for it in listing["items"]}:
                take(store[name], True)
            for item in listing["items"]:
                take(item, False)
            link, since = self._connect(3600), listing["metadata"]["resourceVersion"]
            headers = {"Authorization": f"Bearer {self._token}"}
            link.request(
                "GET", f"{path_of(kind)}?watch=true&resourceVersion={since}", headers=headers
            )
            for line in link.getresponse():
                event = json.loads(line)
                if event.get("type") not in ("ADDED", "MODIFIED", "DELETED"):
                    return
                take(event["object"], event["type"] == "DELETED")

        def forever() -> None:
            while True:
                with suppress(OSError, ApiError, http.client.HTTPException, json.JSONDecodeError):
                    follow()
                time.sleep(1)

        threading.Thread(target=forever, daemon=True).start()
        return store
