"""What a cluster's nodes have, and what is left of it. Plain functions over the API's JSON."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from lightkube.utils.quantity import parse_quantity

from meshpeer.gpu.catalogue import identify
from meshpeer.peer.config.settings import KubernetesSettings
from meshpeer.peer.provider.inventory import MaxGpusPerJob
from meshpeer.protocol import limits
from meshpeer.protocol.records import GpuKind

Json = dict[str, Any]
Amounts = Mapping[str, float]

CPU, RAM, DISK = "cpu", "memory", "ephemeral-storage"
LEFT_FOR_OTHERS = 0.2  # of a node's CPU, RAM and disk, for its DaemonSets


class Maker(NamedTuple):
    """A GPU vendor's names in a cluster.

    The labels are those of NVIDIA's GPU feature discovery, and of AMD's node labeller.
    """

    vendor: Literal["nvidia", "amd"]
    resource: str
    product: str
    memory: str
    memory_unit: int
    driver: str


MAKERS = (
    Maker(
        "nvidia",
        "nvidia.com/gpu",
        "nvidia.com/gpu.product",
        "nvidia.com/gpu.memory",
        limits.MIB,
        "nvidia.com/cuda.driver-version.full",
    ),
    Maker(
        "amd",
        "amd.com/gpu",
        "amd.com/gpu.product-name",
        "amd.com/gpu.vram",
        limits.GIB,
        "amd.com/gpu.driver-version",
    ),
)


class GpuNode(NamedTuple):
    name: str
    maker: Maker
    kind: GpuKind
    selector: dict[str, str]  # selects the nodes that have this kind of GPU
    allocatable: Amounts
    driver: str | None
    cuda: str | None

    @property
    def gpus(self) -> int:
        return min(int(self.allocatable[self.maker.resource]), limits.GPUS)


def amounts(quantities: Mapping[str, str] | None) -> dict[str, float]:
    return {name: float(parse_quantity(text) or 0) for name, text in (quantities or {}).items()}


def requests_of(pod: Json) -> Amounts:
    """Add up a pod's requests as the scheduler does: containers run together, and init containers in turn."""
    together = Counter[str]()
    most = Counter[str]()
    spec = pod["spec"]
    for key in ("containers", "initContainers"):
        for container in spec.get(key, ()):
            asked: Any = amounts(container.get("resources", {}).get("requests"))
            if key == "containers" or container.get("restartPolicy") == "Always":
                together.update(asked)
            else:
                most |= Counter(asked)
    return together | most


def read_node(node: Json, settings: KubernetesSettings) -> GpuNode | str | None:
    """Describe a node's GPUs, or return the reason why they are not sold.

    Returns None if the node has no GPUs, or `node_selector` excludes it.
    """
    labels = node["metadata"].get("labels", {})
    spec = node.get("spec", {})
    status = node.get("status", {})
    allocatable = amounts(status.get("allocatable"))
    maker = next((maker for maker in MAKERS if allocatable.get(maker.resource)), None)
    if maker is None or not settings.node_selector.items() <= labels.items():
        return None
    if not any((each["type"], each["status"]) == ("Ready", "True") for each in status.get("conditions", ())):
        return "it is not ready"
    if spec.get("unschedulable"):
        return "it is cordoned"
    for taint in spec.get("taints", ()):
        if taint["effect"] != "PreferNoSchedule" and taint["key"] not in settings.tolerate:
            return f"its taint {taint['key']} is not in `kubernetes.tolerate`"
    features = (handler.get("features", {}) for handler in status.get("runtimeHandlers", ()))
    if settings.user_namespace and not any(each.get("userNamespaces") for each in features):
        return "it has no user namespaces, which need containerd 2.0 or CRI-O, and Linux 6.3"
    product = labels.get(maker.product)
    memory = re.fullmatch(r"(\d{1,7})G?", labels.get(maker.memory, ""))
    if not (product and memory):
        return f"it lacks the label {maker.product} or {maker.memory}"
    if labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1") or product.endswith("-SHARED"):
        return "its GPUs are time-sliced, so a buyer would not have one alone"
    name = re.sub(r"[-_]", " ", product)
    vram_bytes = int(memory[1]) * maker.memory_unit
    return GpuNode(
        node["metadata"]["name"],
        maker,
        identify(name, vram_bytes, simulated=settings.simulated),
        {maker.product: product, maker.memory: memory[0]},
        allocatable,
        labels.get(maker.driver),
        labels.get("nvidia.com/cuda.runtime-version.full"),
    )


def share_of_gpu(nodes: Iterable[GpuNode], settings: KubernetesSettings) -> dict[str, float]:
    """Work out the CPU, RAM and disk that go with each GPU. By default it is what the poorest node can give.

    Half of the disk is for files that are being received.
    """
    nodes = list(nodes)

    def least_per_gpu(name: str) -> float:
        least = min((node.allocatable.get(name, 0) / node.gpus for node in nodes), default=0)
        return (1 - LEFT_FOR_OTHERS) * least

    disk = 2 * settings.disk_per_gpu if settings.disk_per_gpu else None
    configured = {CPU: settings.cpus_per_gpu, RAM: settings.ram_per_gpu, DISK: disk}
    return {name: value or least_per_gpu(name) for name, value in configured.items()}


def room(node: GpuNode, used: Amounts, share: Amounts) -> int:
    """Count the GPUs that a pod could still get on the node, with the CPU, RAM and disk that go with them."""
    needs = {node.maker.resource: 1.0, **share}
    left = (
        (node.allocatable.get(name, 0) - used.get(name, 0)) / each for name, each in needs.items() if each
    )
    return max(int(min(left) + 1e-6), 0)


def width(offered: Iterable[int], free: Iterable[int], unplaced: Iterable[int]) -> MaxGpusPerJob:
    """Work out the most GPUs that one job can get, both in principle and right now.

    `offered` and `free` have a count for each node, and `unplaced` for each of our pods that has no node yet.
    We assume that such a pod goes to the emptiest node, which the scheduler prefers.
    """
    free = sorted(free)
    for count in unplaced:
        free = sorted([*free[:-1], free[-1] - count])
    return MaxGpusPerJob(max(offered), max(free[-1], 0))
