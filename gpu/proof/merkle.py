"""A commitment to tile digests, from which single leaves can be opened."""

from collections.abc import Sequence

from blake3 import blake3

LEAF_DIGESTS = 1024
LEAF_BYTES = 4 * LEAF_DIGESTS


def _leaf(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


def _node(pair: bytes) -> bytes:
    return blake3(b"\1" + pair).digest()  # 65 bytes, which no leaf of whole digests can be


class Tree:
    def __init__(self, data: bytes) -> None:
        self._data = view = memoryview(data)
        level = [_leaf(view[at : at + LEAF_BYTES]) for at in range(0, len(view), LEAF_BYTES)]
        self._levels = []
        while len(level) > 1:
            level += level[-1:] * (len(level) % 2)
            self._levels.append(level)
            level = [_node(left + right) for left, right in zip(level[::2], level[1::2], strict=True)]
        self.root = level[0]

    def open(self, leaf: int) -> tuple[bytes, tuple[bytes, ...]]:
        path = tuple(level[(leaf >> height) ^ 1] for height, level in enumerate(self._levels))
        return bytes(self._data[leaf * LEAF_BYTES : (leaf + 1) * LEAF_BYTES]), path


def opens(root: bytes, leaves: int, leaf: int, data: bytes, path: Sequence[bytes]) -> bool:
    if len(path) != (leaves - 1).bit_length() or len(data) % 4:
        return False
    node = _leaf(data)
    for height, sibling in enumerate(path):
        node = _node(sibling + node if leaf >> height & 1 else node + sibling)
    return node == root
