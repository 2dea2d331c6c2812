"""What a pool of browsers may do to its host's memory and prices."""

import numpy as np
import pytest

from meshpeer.gpu.backend import Gpu
from meshpeer.market.pricing import PriceList
from meshpeer.peer.provider.inventory import GpuInventory
from meshpeer.peer.runtimes.browser import memory
from meshpeer.peer.runtimes.browser.work import agree
from meshpeer.protocol.errors import Refused
from meshpeer.protocol.records import WEBGPU, GpuKind, Need


def test_memory_is_shared_bounded_and_given_back(monkeypatch):
    monkeypatch.setattr(memory, "MOST_BYTES", 100)
    held = memory.Memory()
    model, answer = held.blob(b"m" * 60), held.answer()
    assert held.blob(b"m" * 60) is model
    answer += bytes(32)
    array = np.frombuffer(answer, "float32")
    del answer
    with pytest.raises(Refused, match="memory"):
        held.blob(b"other one")
    del array
    assert len(held.blob(b"other one")) == 9


@pytest.mark.parametrize(
    ("other", "agreed"),
    [
        ([1000.9, 0.5, np.nan], True),
        ([1002, 0, np.nan], False),
        ([1000, 0, 0], False),
        ([1e30, 1e9, np.nan], False),
    ],
)
def test_floats_agree_within_a_thousandth_of_the_largest(other, agreed):
    assert agree({"y": np.float32([1000, 0, np.nan])}, {"y": np.float32(other)}) == agreed


def test_busy_tabs_raise_no_price_and_one_that_left_is_not_sold_again():
    card, tab = (GpuKind(model=name, family=name, vram_bytes=0, simulated=True) for name in ("t4", WEBGPU))
    inventory = GpuInventory([Gpu("0", card)], PriceList(100, surge_percent=50, volunteers=7), {})
    inventory.replace_gpus([Gpu("webgpu-0", tab)], {}, source=WEBGPU)
    assert inventory.reserve(inventory.bid_for(Need(family=WEBGPU)), "lease")
    assert (inventory.price(card), inventory.price(tab)) == (100, 7)
    inventory.replace_gpus([], {}, source=WEBGPU)
    inventory.release("lease")
    assert inventory.bid_for(Need(family=WEBGPU)) is None
