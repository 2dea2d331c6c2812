"""The challenge on a card's matrix units, through PyTorch. The same code runs on a CPU, for tests.

PyTorch has few unsigned operations, so words are int32: sums and products wrap alike, and shifts are masked.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from meshpeer.gpu.proof.plan import TILE, Product
from meshpeer.gpu.proof.reference import MIX, SALT, Keys

Tensor = Any

SLAB_WORDS = 2**28  # a sweep reads this much in one kernel, which keeps indices within 32 bits


def _signed(word: int) -> int:
    """The int32 that has the same bits as an unsigned 32-bit word."""
    return word - (word >> 31 << 32)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _signed(MIX[0])
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _signed(MIX[1])
    return x ^ ((x >> 16) & 0xFFFF)


def _words(keys: Tensor, count: int) -> Tensor:
    x = (torch.arange(count, dtype=torch.int32, device=keys.device) ^ keys[0]) * _signed(SALT)
    return _mix((x ^ ((x >> 16) & 0xFFFF)) + keys[1])


def _digests(words: Tensor, salts: Tensor, key: Tensor) -> Tensor:
    tiles = words.view(words.shape[0] // TILE, TILE, words.shape[1] // TILE, TILE)
    return _mix(tiles + (salts ^ key)).sum(dim=(1, 3), dtype=torch.int32)


class TorchKernel:
    def __init__(self, device: str = "cuda", *, fused: bool = True) -> None:
        # Unfused, each of a dozen steps would cross the card's memory, and take longer than the product.
        def fuse(function: Callable[..., Tensor]) -> Any:
            return torch.compile(function, dynamic=False, fullgraph=True) if fused else function

        self._device = device
        self._words = fuse(_words)
        self._digests = fuse(_digests)
        self._salts = self._tensor([n * SALT % 2**32 for n in range(TILE * TILE)]).view(TILE, 1, TILE)
        self._kept: list[Tensor] = []

    def _tensor(self, words: list[int]) -> Tensor:
        return torch.tensor([_signed(word) for word in words], dtype=torch.int32, device=self._device)

    def _keys(self, rounds: Iterable[Keys]) -> Tensor:
        """Copy the keys of all rounds to the card, padded to keep them aligned.

        They go in one copy, because otherwise the card would wait for a copy in each round.
        """
        words = [w for k in rounds for w in (*k.left, 0, 0, *k.right, 0, 0, k.digest, 0, 0, 0)]
        return self._tensor(words).view(-1, 3, 4)

    def _product(self, product: Product, keys: Tensor) -> Tensor:
        count = product.side * product.inner // 4
        left, right = (self._words(keys[n], count).view(torch.int8).view(product.side, -1) for n in (0, 1))
        return torch._int_mm(left, right.t())

    def multiply(self, product: Product, rounds: Iterable[Keys]) -> bytes:
        keys = self._keys(rounds)
        return _to_bytes([self._digests(self._product(product, k), self._salts, k[2, :1]) for k in keys])

    def fill(self, product: Product, rounds: Iterable[Keys]) -> None:
        self._kept = []
        side = product.side
        for keys in self._keys(rounds).split(max(4 * SLAB_WORDS // side**2, 1)):
            slab = torch.empty((len(keys), side, side), dtype=torch.int8, device=self._device)
            for kept, round_keys in zip(slab, keys, strict=True):
                kept.copy_(self._product(product, round_keys))  # copying to int8 keeps the low byte
            self._kept.append(slab.view(torch.int32).view(-1, side // 4))
        self.sweep(0)  # waits for the card, and compiles for these shapes before any clock runs

    def sweep(self, key: int) -> bytes:
        word = self._tensor([key])
        return _to_bytes([self._digests(slab, self._salts, word) for slab in self._kept])


def _to_bytes(digests: list[Tensor]) -> bytes:
    return bytes(torch.cat([part.flatten() for part in digests]).cpu().numpy().tobytes())
