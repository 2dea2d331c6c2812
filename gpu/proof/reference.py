"""The challenge's arithmetic, in NumPy. Every other kernel must give these bits.

A matrix is a stream of 32-bit words, each four int8 entries, that depend only on two keys and a
position. So either side can make any row by itself.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from meshpeer.gpu.proof.plan import TILE, Product

Words = NDArray[np.uint32]

MIX = (0x7FEB352D, 0x846CA68B)  # the multipliers of Chris Wellons's lowbias32, which is in the public domain
SALT = 0x9E3779B9
EXACT_TERMS = 1024  # this many products of int8 sum exactly in float32


class Keys(NamedTuple):
    left: tuple[int, int]
    right: tuple[int, int]
    digest: int


def round_keys(seed: bytes, gpu: int, round_: int) -> Keys:
    a, b, c, d, e = struct.unpack("<5I", blake3(struct.pack("<II", gpu, round_), key=seed).digest(20))
    return Keys((a, b), (c, d), e)


class Kernel(Protocol):
    """The challenge's computations on one device. Digests are ordered by round, tile row and tile column."""

    def multiply(self, product: Product, rounds: Iterable[Keys]) -> bytes:
        """Compute the products, and return the digests of their tiles."""

    def fill(self, product: Product, rounds: Iterable[Keys]) -> None:
        """Compute the products, and keep the low byte of each entry in memory."""

    def sweep(self, key: int) -> bytes:
        """Return the digests of all that `fill` kept, read as words."""


def _mix(x: Words) -> Words:
    """Scramble words in place. This is not linear, so a tile's digest cannot be found without its entries."""
    x ^= x >> 16
    x *= MIX[0]
    x ^= x >> 15
    x *= MIX[1]
    x ^= x >> 16
    return x


def _entries(keys: tuple[int, int], positions: Words) -> NDArray[np.int8]:
    words = positions ^ np.uint32(keys[0])
    words *= SALT
    words ^= words >> 16
    words += keys[1]
    return _mix(words).view(np.int8)


def _positions(first: int, rows: int, inner: int, words: int) -> Words:
    return (np.arange(first, first + rows)[:, None] * (inner // 4) + np.arange(words)).astype(np.uint32)


def block(keys: Keys, inner: int, row: int, rows: int, column: int, columns: int) -> Words:
    """Compute a part of one product. It uses floats, since NumPy has no fast integer product.

    The factors are made a slice at a time, which stays in the processor's cache.
    """
    step = min(inner, EXACT_TERMS) // 4
    left = _positions(row, rows, inner, step)
    right = _positions(column, columns, inner, step)
    total = np.zeros((rows, columns), np.int32)
    for _ in range(inner // 4 // step):
        a = _entries(keys.left, left).astype(np.float32)
        b = _entries(keys.right, right).astype(np.float32)
        total += (a @ b.T).astype(np.int32)
        left += step
        right += step
    return total.view(np.uint32)


def low_bytes(entries: Words) -> Words:
    return entries.astype(np.uint8).view(np.uint32)


def digests(words: Words, key: int) -> bytes:
    salts = np.arange(TILE * TILE, dtype=np.uint32).reshape(TILE, 1, TILE) * np.uint32(SALT) ^ np.uint32(key)
    tiles = words.reshape(len(words) // TILE, TILE, -1, TILE)
    return bytes(_mix(tiles + salts).sum(axis=(1, 3), dtype=np.uint32).tobytes())


class NumpyKernel:
    def __init__(self) -> None:
        self._kept: list[Words] = []

    def multiply(self, product: Product, rounds: Iterable[Keys]) -> bytes:
        return b"".join(digests(_whole(product, keys), keys.digest) for keys in rounds)

    def fill(self, product: Product, rounds: Iterable[Keys]) -> None:
        self._kept = [low_bytes(_whole(product, keys)) for keys in rounds]

    def sweep(self, key: int) -> bytes:
        return b"".join(digests(words, key) for words in self._kept)


def _whole(product: Product, keys: Keys) -> Words:
    return block(keys, product.inner, 0, product.side, 0, product.side)
