"""Calls to the API server, and an up-to-date view of the cluster's nodes and pods."""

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

RELIST_S = 600  # a watch can die silently, so everything is listed again this often
RETRY_S = 2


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


class PlacedPod(NamedTuple):
    """A pod that takes up resources on a node."""

    node: str
    requests: Amounts
    ours: bool


class Cluster:
    def __init__(self, settings: KubernetesSettings, owner: str) -> None:
        self.nodes: dict[str, GpuNode] = {}
        self.unsold: dict[str, str] = {}  # GPU nodes, with the reason
        self.addresses: dict[str, list[str]] = {}  # each node's addresses, and the ranges of its pods
        self.pods: dict[str, Json] = {}  # our own pods only
        self.problems: dict[str, str] = {}  # while this is not empty, the view may be out of date
        self.changed = Notifier()
        self._settings = settings
        self._owner = owner
        self._placed_pods: dict[str, PlacedPod] = {}
        with api_errors():
            config = (
                KubeConfig.from_file(settings.kubeconfig) if settings.kubeconfig else KubeConfig.from_env()
            )
            self.api: Any = AsyncClient(
                config, settings.namespace, httpx2.Timeout(20), field_manager="meshpeer", trust_env=False
            )

    async def start(self, nursery: trio.Nursery) -> None:
        await nursery.start(self._follow, Node, self._update_node, None)
        await nursery.start(self._follow, Pod, self._update_pod, "*")

    async def _follow(
        self,
        kind: Any,
        update: Callable[[str, Json | None], None],
        namespace: str | None,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """List and watch one kind of object for ever. `update` gets each change, with None for a deletion."""
        known = set[str]()
        first = True

        def record(found: Any, *, gone: bool = False) -> str:
            key = f"{found.metadata.namespace or ''}/{found.metadata.name}"
            if gone:
                known.discard(key)
                update(key, None)
            else:
                known.add(key)
                update(key, found.to_dict())
            return key

        while True:
            try:
                with api_errors():
                    listing = self.api.list(kind, namespace=namespace, chunk_size=500)
                    known_before = set(known)
                    listed = {record(found) async for found in listing}
                    for key in known_before - listed:
                        known.remove(key)
                        update(key, None)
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
                                record(found, gone=event == "DELETED")
                                self.changed.notify_all()
            except ClusterError as error:
                if first:
                    raise
                if error.status != 410:  # 410 Gone only means that we must list again
                    self.problems[kind.__name__] = str(error)
                    self.changed.notify_all()
                await trio.sleep(RETRY_S)

    def _update_node(self, key: str, node: Json | None) -> None:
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

    def _update_pod(self, key: str, pod: Json | None) -> None:
        namespace, _, name = key.partition("/")
        here = namespace == self._settings.namespace
        ours = here and pod is not None and pod["metadata"].get("labels", {}).get(OWNER) == self._owner
        if pod and ours:
            self.pods[name] = pod
        elif here:
            self.pods.pop(name, None)
        if pod and pod["spec"].get("nodeName") and pod["status"].get("phase") not in ("Succeeded", "Failed"):
            self._placed_pods[key] = PlacedPod(pod["spec"]["nodeName"], requests_of(pod), ours)
        else:
            self._placed_pods.pop(key, None)

    def used(self, *, ours: bool) -> defaultdict[str, Any]:
        """Add up the pods' requests on each node. Our own pods count only if `ours` is true."""
        used = defaultdict[str, Any](Counter)
        for pod in self._placed_pods.values():
            if pod.node in self.nodes and (ours or not pod.ours):
                used[pod.node].update(pod.requests)
        return used
