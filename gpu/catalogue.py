"""GPU models that we know by name."""

import re
from typing import NamedTuple

from meshpeer.protocol.limits import MIB
from meshpeer.protocol.records import GpuKind

OTHER = "other"


class Card(NamedTuple):
    family: str
    form: str | None
    name: str  # as the driver reports it
    vram_mib: int
    tflops: int  # the maker's rating for dense 16-bit matrix work; it only ranks bids


# Within a family the usual card comes first: a devnet simulates the first that fits.
CARDS = (
    Card("h100", "sxm", "NVIDIA H100 80GB HBM3", 81_559, 989),
    Card("h100", "pcie", "NVIDIA H100 PCIe", 81_559, 756),
    Card("h100", "nvl", "NVIDIA H100 NVL", 95_830, 835),
    Card("h200", "sxm", "NVIDIA H200", 143_771, 989),
    Card("h200", "nvl", "NVIDIA H200 NVL", 143_771, 835),
    Card("gh200", None, "NVIDIA GH200 480GB", 97_871, 989),
    Card("b200", "sxm", "NVIDIA B200", 183_359, 2250),
    Card("a100", "sxm", "NVIDIA A100-SXM4-40GB", 40_960, 312),
    Card("a100", "sxm", "NVIDIA A100-SXM4-80GB", 81_920, 312),
    Card("a100", "pcie", "NVIDIA A100-PCIE-40GB", 40_960, 312),
    Card("a100", "pcie", "NVIDIA A100 80GB PCIe", 81_920, 312),
    Card("a10", None, "NVIDIA A10", 23_028, 125),
    Card("a10g", None, "NVIDIA A10G", 23_028, 70),
    Card("a40", None, "NVIDIA A40", 46_068, 150),
    Card("a6000", None, "NVIDIA RTX A6000", 49_140, 155),
    Card("l4", None, "NVIDIA L4", 23_034, 121),
    Card("l40", None, "NVIDIA L40", 46_068, 181),
    Card("l40s", None, "NVIDIA L40S", 46_068, 362),
    Card("t4", None, "Tesla T4", 15_360, 65),
    Card("v100", "sxm", "Tesla V100-SXM2-16GB", 16_384, 125),
    Card("v100", "pcie", "Tesla V100-PCIE-16GB", 16_384, 112),
    Card("rtx3090", None, "NVIDIA GeForce RTX 3090", 24_576, 71),
    Card("rtx4090", None, "NVIDIA GeForce RTX 4090", 24_564, 165),
    Card("rtx5090", None, "NVIDIA GeForce RTX 5090", 32_607, 209),
    Card("mi300x", None, "AMD Instinct MI300X", 196_592, 1307),
)
FAMILIES = tuple(dict.fromkeys(card.family for card in CARDS))
FORMS = ("sxm", "pcie", "nvl")

_TFLOPS = {(card.family, card.form): card.tflops for card in CARDS}
_SLOWEST = min(_TFLOPS.values())


def words(name: str) -> list[str]:
    """Whole words, so that an A10 is no A100. `RTX 4090` is one word, and `SXM4` is `sxm`."""
    joined = re.sub(r"rtx[\s_-]*(?=\d)", "rtx", name.lower())
    return re.findall(r"[a-z0-9.]+", re.sub(r"(?<![a-z])sxm\d\b", "sxm", joined))


def identify(name: str, vram_bytes: int, *, simulated: bool = False) -> GpuKind:
    parts = words(name)
    family = next((word for word in parts if word in FAMILIES), OTHER)
    if "laptop" in parts or "mig" in parts:  # these bear a card's name, with a part of its power
        family = OTHER
    # A name that gives no form, such as "H100 80GB HBM3", is the family's usual card.
    usual = next((card.form for card in CARDS if card.family == family), None)
    form = next((word for word in parts if word in FORMS), usual)
    return GpuKind(model=name, family=family, form=form, vram_bytes=vram_bytes, simulated=simulated)


def simulate(card: Card) -> GpuKind:
    return identify(card.name, card.vram_mib * MIB, simulated=True)


def rated_tflops(gpu: GpuKind) -> int:
    return _TFLOPS.get((gpu.family, gpu.form), _SLOWEST)
