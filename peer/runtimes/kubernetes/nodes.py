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
    """The labels are those of NVIDIA's GPU feature discovery, and AMD's node labeller."""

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
    selector: dict[str, str]  # for nodes with this kind
    allocatable: Amounts
    driver: str | None
    cuda: str | None

    @property
    def gpus(self) -> int:
        return min(int(self.allocatable[self.maker.resource]), limits.GPUS)


def amounts(quantities: Mapping[str, str] | None) -> dict[str, float]:
    return {name: float(parse_quantity(text) or 0) for name, text in (quantities or {}).items()}


def requests_of(pod: Json) -> Amounts:
    """As the scheduler counts them: containers run together, and init containers in turn."""
    together, most = Counter[str](), Counter[str]()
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
    """Or why its GPUs are not sold; or None if it has none, or is not meant."""
    labels, spec, status = node["metadata"].get("labels", {}), node.get("spec", {}), node.get("status", {})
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
    product, memory = labels.get(maker.product), re.fullmatch(r"(\d{1,7})G?", labels.get(maker.memory, ""))
    if not (product and memory):
        return f"it lacks the label {maker.product} or {maker.memory}"
    if labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1") or product.endswith("-SHARED"):
        return "its GPUs are time-sliced, so a buyer would not have one alone"
    name, vram_bytes = re.sub(r"[-_]", " ", product), int(memory[1]) * maker.memory_unit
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
    """What the leanest node can give each of its GPUs. Half of the disk is for files on their way in."""
    disk = settings.disk_per_gpu and 2 * settings.disk_per_gpu
    given, nodes = {CPU: settings.cpus_per_gpu, RAM: settings.ram_per_gpu, DISK: disk}, list(nodes)
    return {
        name: value
        or (1 - LEFT_FOR_OTHERS) * min((n.allocatable.get(name, 0) / n.gpus for n in nodes), default=0)
        for name, value in given.items()
    }


def room(node: GpuNode, used: Amounts, share: Amounts) -> int:
    """How many GPUs a pod could still get there, with the CPU, RAM and disk that go with them."""
    needs = {node.maker.resource: 1.0, **share}
    left = (
        (node.allocatable.get(name, 0) - used.get(name, 0)) / each for name, each in needs.items() if each
    )
    return max(int(min(left) + 1e-6), 0)


def width(offered: Iterable[int], free: Iterable[int], unplaced: Iterable[int]) -> MaxGpusPerJob:
    """Each of our pods that has no node yet is taken to get the emptiest, as the scheduler prefers."""
    free = sorted(free)
    for count in unplaced:
        free = sorted([*free[:-1], free[-1] - count])
    return MaxGpusPerJob(max(offered), max(free[-1], 0))
