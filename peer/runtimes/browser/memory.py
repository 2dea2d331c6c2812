"""One limit on the host's memory that browser tasks use. A buffer counts while anything refers to it."""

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
    """The bytes of a task's result. Unlike a plain bytearray, it can be referred to weakly."""


class Memory:
    def __init__(self) -> None:
        self.blobs = WeakValueDictionary[str, Blob]()
        self._answers = WeakValueDictionary[int, Answer]()

    def require(self, size: int) -> None:
        """Raise Refused unless there is room for `size` more bytes."""
        # Other threads add to these dictionaries, and only `valuerefs` lists them in a single step.
        refs: list[Callable[[], Sized | None]] = [*self.blobs.valuerefs(), *self._answers.valuerefs()]
        if size + sum(len(ref() or ()) for ref in refs) > MOST_BYTES:
            raise Refused("its volunteers' tasks have filled its memory")

    def blob(self, data: bytes) -> Blob:
        """Return the blob for this data. Equal data is held once, so a sweep's leases share their model."""
        name = digest(data).hex()
        if name not in self.blobs:
            self.require(len(data))
        return self.blobs.setdefault(name, Blob(name, data))

    def answer(self) -> Answer:
        answer = Answer()
        self._answers[id(answer)] = answer
        return answer
