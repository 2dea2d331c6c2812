"""The bytes that tasks hold on the host, under one limit. Each counts while anything refers to it."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from weakref import WeakValueDictionary

from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import Refused

MOST_BYTES = 2 * limits.GIB


@dataclass(frozen=True, eq=False)
class Blob:
    name: str  # its hash
    data: bytes

    def __len__(self) -> int:
        return len(self.data)


class Answer(bytearray):
    """Unlike its base, it can be referred to weakly."""


class Memory:
    def __init__(self) -> None:
        self.blobs = WeakValueDictionary[str, Blob]()
        self._answers = WeakValueDictionary[int, Answer]()

    def require(self, size: int) -> None:
        # Threads add to them, and `valuerefs` is the one way to list them in a single step.
        refs: list[Callable[[], Sized | None]] = [*self.blobs.valuerefs(), *self._answers.valuerefs()]
        if size + sum(len(ref() or ()) for ref in refs) > MOST_BYTES:
            raise Refused("its volunteers' tasks have filled its memory")

    def blob(self, data: bytes) -> Blob:
        """The leases of a sweep share one copy of a model."""
        name = digest(data).hex()
        if name not in self.blobs:
            self.require(len(data))
        return self.blobs.setdefault(name, Blob(name, data))

    def answer(self) -> Answer:
        answer = Answer()
        self._answers[id(answer)] = answer
        return answer
