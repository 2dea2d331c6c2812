"""GPU models that we know by name."""

import re
from typing import NamedTuple

from meshpeer.protocol.limits import MIB
from meshpeer.protocol.records import WEBGPU, GpuKind

OTHER = "other"


class Card(NamedTuple):
    family: str
    form: str | None
    name: str  # as the driver reports it
    vram_mib: int
    int8_tops: int  # the maker's rating for dense int8 matrix work

    @property
    def int8_ops_per_s(self) -> int:
        return self.int8_tops * 10**12

    @property
    def is_nvidia(self) -> bool:
        return not self.name.startswith("AMD")

    @property
    def least_vram_bytes(self) -> int:
        return min(card.vram_mib for card in CARDS if card.family == self.family) * MIB

    @property
    def most_vram_bytes(self) -> int:
        return max(card.vram_mib for card in CARDS if card.family == self.family) * MIB


# Within a family the usual card comes first: a devnet simulates the first that fits.
CARDS = (
    Card("h100", "sxm", "NVIDIA H100 80GB HBM3", 81_559, 1979),
    Card("h100", "pcie", "NVIDIA H100 PCIe", 81_559, 1513),
    Card("h100", "nvl", "NVIDIA H100 NVL", 95_830, 1671),
    Card("h200", "sxm", "NVIDIA H200", 143_771, 1979),
    Card("h200", "nvl", "NVIDIA H200 NVL", 143_771, 1671),
    Card("gh200", None, "NVIDIA GH200 480GB", 97_871, 1979),
    Card("gh200", None, "NVIDIA GH200 144G HBM3e", 146_831, 1979),
    Card("b200", "sxm", "NVIDIA B200", 183_359, 4500),
    Card("a100", "sxm", "NVIDIA A100-SXM4-40GB", 40_960, 624),
    Card("a100", "sxm", "NVIDIA A100-SXM4-80GB", 81_920, 624),
    Card("a100", "pcie", "NVIDIA A100-PCIE-40GB", 40_960, 624),
    Card("a100", "pcie", "NVIDIA A100 80GB PCIe", 81_920, 624),
    Card("a10", None, "NVIDIA A10", 23_028, 250),
    Card("a10g", None, "NVIDIA A10G", 23_028, 140),
    Card("a40", None, "NVIDIA A40", 46_068, 299),
    Card("a6000", None, "NVIDIA RTX A6000", 49_140, 310),
    Card("l4", None, "NVIDIA L4", 23_034, 242),
    Card("l40", None, "NVIDIA L40", 46_068, 362),
    Card("l40s", None, "NVIDIA L40S", 46_068, 733),
    Card("t4", None, "Tesla T4", 15_360, 130),
    Card("v100", "sxm", "Tesla V100-SXM2-16GB", 16_384, 62),
    Card("v100", "sxm", "Tesla V100-SXM2-32GB", 32_768, 62),
    Card("v100", "pcie", "Tesla V100-PCIE-16GB", 16_384, 56),
    Card("rtx3090", None, "NVIDIA GeForce RTX 3090", 24_576, 284),
    Card("rtx4090", None, "NVIDIA GeForce RTX 4090", 24_564, 660),
    Card("rtx5090", None, "NVIDIA GeForce RTX 5090", 32_607, 838),
    Card("mi300x", None, "AMD Instinct MI300X", 196_592, 2615),
)
FAMILIES = (*dict.fromkeys(card.family for card in CARDS), WEBGPU)
FORMS = ("sxm", "pcie", "nvl")


def words(name: str) -> list[str]:
    """Split a GPU's name into whole words, so that A10 does not match A100.

    `RTX 4090` becomes one word, and `SXM4` becomes `sxm`.
    """
    joined = re.sub(r"rtx[\s_-]*(?=\d)", "rtx", name.lower())
    return re.findall(r"[a-z0-9.]+", re.sub(r"(?<![a-z])sxm\d\b", "sxm", joined))


def identify(name: str, vram_bytes: int, *, simulated: bool = False) -> GpuKind:
    parts = words(name)
    family = next((word for word in parts if word in FAMILIES), OTHER)
    if "laptop" in parts or "mig" in parts:  # these have a card's name, but only a part of its speed
        family = OTHER
    # A name that gives no form, such as "H100 80GB HBM3", is the family's usual card.
    usual = next((card.form for card in CARDS if card.family == family), None)
    form = next((word for word in parts if word in FORMS), usual)
    return GpuKind(model=name, family=family, form=form, vram_bytes=vram_bytes, simulated=simulated)


def simulate(card: Card) -> GpuKind:
    return identify(card.name, card.vram_mib * MIB, simulated=True)


def card_of(gpu: GpuKind) -> Card | None:
    """Find a GPU's entry in the catalogue.

    A form that the family never had counts as the family's fastest, so a host gains nothing by inventing one.
    """
    family = [card for card in CARDS if card.family == gpu.family]
    return max(family, key=lambda card: (card.form == gpu.form, card.int8_tops), default=None)
