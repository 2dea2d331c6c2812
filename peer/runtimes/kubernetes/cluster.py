"""The API server: calls to it, and a view of its nodes and pods that follows it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, NamedTuple

import httpx2
import msgspec
import trio
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.resources.core_v1 import Node, Pod

from meshpeer.peer.concurrency import Notifier
from meshpeer.peer.config.settings import KubernetesSettings
from meshpeer.peer.runtimes.kubernetes.nodes import Amounts, GpuNode, Json, read_node, requests_of
from meshpeer.peer.runtimes.kubernetes.specs import OWNER
from meshpeer.protocol.errors import MeshError

RELIST_S, RETRY_S = 600, 2  # a watch can die with no sign


class ClusterError(MeshError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def api_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise ClusterError(f"Kubernetes: {error.status.message}", error.status.code) from None
    except (httpx2.HTTPError, OSError, ValueError, msgspec.DecodeError) as error:
        raise ClusterError(f"Kubernetes does not answer ({error or type(error).__name__})") from None
    except ConfigError as error:
        raise ClusterError(
            f"No cluster is set up: {error}. Run in one, or set `kubernetes.kubeconfig`."
        ) from None


class Tenant(NamedTuple):
    node: str
    requests: Amounts
    ours: bool


class Cluster:
    def __init__(self, settings: KubernetesSettings, owner: str) -> None:
        self.nodes: dict[str, GpuNode] = {}
        self.unsold: dict[str, str] = {}  # GPU nodes, with the reason
        self.addresses: dict[str, list[str]] = {}  # of every node and its pods
        self.pods: dict[str, Json] = {}  # ours
        self.problems: dict[str, str] = {}  # while any is here, the view may be out of date
        self.changed = Notifier()
        self._settings, self._owner = settings, owner
        self._tenants: dict[str, Tenant] = {}
        with api_errors():
            config = (
                KubeConfig.from_file(settings.kubeconfig) if settings.kubeconfig else KubeConfig.from_env()
            )
            self.api: Any = AsyncClient(
                config, settings.namespace, httpx2.Timeout(20), field_manager="meshpeer", trust_env=False
            )

    async def start(self, nursery: trio.Nursery) -> None:
        await nursery.start(self._follow, Node, self._see_node, None)
        await nursery.start(self._follow, Pod, self._see_pod, "*")

    async def _follow(
        self,
        kind: Any,
        see: Callable[[str, Json | None], None],
        namespace: str | None,
        task_status: trio.TaskStatus[None],
    ) -> None:
        known, first = set[str](), True

        def note(found: Any, *, gone: bool = False) -> str:
            key = f"{found.metadata.namespace or ''}/{found.metadata.name}"
            (known.discard if gone else known.add)(key)
            see(key, None if gone else found.to_dict())
            return key

        while True:
            try:
                with api_errors():
                    listing = self.api.list(kind, namespace=namespace, chunk_size=500)
                    for key in set(known) - {note(found) async for found in listing}:
                        known.remove(key)
                        see(key, None)
                    self.problems.pop(kind.__name__, None)
                    self.changed.notify_all()
                    if first:
                        first = False
                        task_status.started()
                    events = self.api.watch(
                        kind, namespace=namespace, resource_version=listing.resourceVersion
                    )
                    with trio.move_on_after(RELIST_S):
                        async with aclosing(events):
                            async for event, found in events:
                                note(found, gone=event == "DELETED")
                                self.changed.notify_all()
            except ClusterError as error:
                if first:
                    raise
                if error.status != 410:  # which only asks for a new listing
                    self.problems[kind.__name__] = str(error)
                    self.changed.notify_all()
                await trio.sleep(RETRY_S)

    def _see_node(self, key: str, node: Json | None) -> None:
        name = key.removeprefix("/")
        for table in (self.nodes, self.unsold, self.addresses):
            table.pop(name, None)
        if node is None:
            return
        ips = (
            each["address"] for each in node.get("status", {}).get("addresses", ()) if "IP" in each["type"]
        )
        self.addresses[name] = [*ips, *node.get("spec", {}).get("podCIDRs", ())]
        match read_node(node, self._settings):
            case GpuNode() as found:
                self.nodes[name] = found
            case str(why):
                self.unsold[name] = why

    def _see_pod(self, key: str, pod: Json | None) -> None:
        namespace, _, name = key.partition("/")
        here = namespace == self._settings.namespace
        ours = here and pod is not None and pod["metadata"].get("labels", {}).get(OWNER) == self._owner
        if pod and ours:
            self.pods[name] = pod
        elif here:
            self.pods.pop(name, None)
        if pod and pod["spec"].get("nodeName") and pod["status"].get("phase") not in ("Succeeded", "Failed"):
            self._tenants[key] = Tenant(pod["spec"]["nodeName"], requests_of(pod), ours)
        else:
            self._tenants.pop(key, None)

    def used(self, *, ours: bool) -> defaultdict[str, Any]:
        """What the pods on each node have asked for: others' alone, or with ours."""
        used = defaultdict[str, Any](Counter)
        for tenant in self._tenants.values():
            if tenant.node in self.nodes and (ours or not tenant.ours):
                used[tenant.node].update(tenant.requests)
        return used
