"""One volunteer's page, over its WebSocket. Nothing that it says is believed."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal, Protocol

import numpy as np
import trio
from pydantic import BaseModel, Field, ValidationError

from meshpeer.gpu.proof.plan import Product
from meshpeer.gpu.proof.reference import Keys
from meshpeer.peer.bell import Bell, race
from meshpeer.peer.volunteers.work import TYPES, Arrays, Work
from meshpeer.protocol import limits
from meshpeer.protocol.browser_tasks import BUFFER_BYTES, TASK_S
from meshpeer.protocol.codec import Text
from meshpeer.protocol.errors import LinkLost, MeshError

PING_S, SILENCE_S = 1, 3
PIECE_BYTES, CACHE_BYTES = 128 * limits.KIB, 512 * limits.MIB
SLOWEST_BYTES_A_SECOND = 500_000
SPARE_WORDS = 100  # that it may say beyond those that were asked for


class Socket(Protocol):
    """A failure is a LinkLost."""

    async def send(self, data: str | bytes) -> None: ...

    async def receive(self) -> str | bytes: ...


class TaskFailed(MeshError):
    """It may be the task's fault, or that GPU's."""


class Returned(BaseModel):
    name: Annotated[str, Field(max_length=200)]
    type: Annotated[str, Field(pattern=f"^({'|'.join(TYPES)})$")]
    shape: Annotated[list[Annotated[int, Field(ge=0, le=BUFFER_BYTES)]], Field(max_length=16)]


class Word(BaseModel):
    kind: Literal["pong", "done", "failed"]
    task: int = 0
    outputs: Annotated[list[Returned], Field(max_length=64)] = []
    message: Text = ""


class Tab:
    def __init__(self, socket: Socket, key: str) -> None:
        self.key = key
        self.gone: str | None = None
        self.blobs: dict[str, int] = {}  # what it holds, by size, the least recently used first
        self.sent_bytes = 0
        self._socket = socket
        self._sending = trio.StrictFIFOLock()
        self._changed = Bell()
        self._task, self._words_due = 0, SPARE_WORDS
        self._answer: Word | None = None
        self._bytes: bytearray | None = None  # of the answer that is awaited

    async def _send(self, data: str | bytes) -> None:
        async with self._sending:
            with trio.CancelScope(shield=True, relative_deadline=limits.REPLY_S) as sending:
                await self._socket.send(data)
        if sending.cancelled_caught:
            raise LinkLost("it stopped reading")

    async def tell(self, kind: str, **fields: object) -> None:
        self._words_due += 1
        await self._send(json.dumps({"kind": kind, **fields}))

    def dismiss(self, why: str) -> None:
        self.gone = self.gone or why
        self._changed.ring()

    async def attend(self) -> None:
        """Until it is gone. A tab that sleeps keeps its socket open, so it is pinged."""

        async def ping() -> None:
            while True:
                await self.tell("ping")
                await trio.sleep(PING_S)

        try:
            await race(ping, self._listen, lambda: self._changed.until(lambda: self.gone))
        except (LinkLost, ValidationError):
            pass
        finally:
            self.dismiss("the connection was lost")

    async def _listen(self) -> None:
        while True:
            with trio.move_on_after(SILENCE_S) as waiting:
                heard = await self._socket.receive()
            if waiting.cancelled_caught:
                raise LinkLost("it went silent")
            if isinstance(heard, bytes):
                self._words_due -= self._bytes is None or len(heard) < PIECE_BYTES
                if self._bytes is not None and len(self._bytes) <= BUFFER_BYTES:
                    self._bytes += heard
            else:
                self._words_due -= 1
                if (word := Word.model_validate_json(heard)).task == self._task and word.kind != "pong":
                    self._answer = word
                    self._changed.ring()
            if self._words_due < 0 or (self._bytes and len(self._bytes) > BUFFER_BYTES):
                raise LinkLost("it says more than it was asked")

    async def _supply(self, work: Work) -> None:
        for name, data in work.blobs:
            if self.blobs.pop(name, None) is None:
                await self.tell("blob", name=name, size=len(data))
                for at in range(0, len(data), PIECE_BYTES):
                    self._words_due += 1  # a ping waits behind these, so it answers each
                    await self._send(data[at : at + PIECE_BYTES])
                self.sent_bytes += len(data)
            self.blobs[name] = len(data)
        while sum(self.blobs.values()) > CACHE_BYTES or len(self.blobs) > len(work.blobs) + SPARE_WORDS:
            self.blobs.pop(oldest := next(iter(self.blobs)))
            await self.tell("forget", name=oldest)

    async def run(self, work: Work) -> Arrays:
        """Raises TaskFailed, or LinkLost. A cancelled task costs the page its worker, and so what it held."""
        self._task, self._answer, self._bytes = self._task + 1, None, bytearray()
        sending_s = (
            sum(len(data) for name, data in work.blobs if name not in self.blobs) / SLOWEST_BYTES_A_SECOND
        )

        async def ask() -> None:
            await self._supply(work)
            await self.tell("task", task=self._task, **work.message)
            self._words_due += 1
            await trio.sleep_forever()

        try:
            with trio.move_on_after(TASK_S + sending_s):
                await race(ask, lambda: self._changed.until(lambda: self._answer or self.gone))
            if self.gone:
                raise LinkLost(self.gone)
            if self._answer is None:
                raise TaskFailed(f"it took over {TASK_S} s")
            return self._arrays(self._answer, self._bytes)
        finally:
            self._bytes = None
            if self._answer is None and not self.gone:
                self.blobs.clear()
                with trio.CancelScope(shield=True), suppress(LinkLost):
                    await self.tell("reset")

    def _arrays(self, answer: Word, data: bytearray) -> Arrays:
        if answer.kind == "failed":
            raise TaskFailed(answer.message)
        arrays, at = {}, 0
        with suppress(ValueError, OverflowError):
            for each in answer.outputs:
                array = np.frombuffer(data, each.type, math.prod(each.shape), at).reshape(each.shape)
                arrays[each.name], at = array, at + array.nbytes
        if at != len(data) or not 0 < len(arrays) == len(answer.outputs):
            self.dismiss("its answer was malformed")
            raise LinkLost("its answer was malformed")
        return arrays


class TabKernel:
    """The challenge's arithmetic, for a prover in a thread."""

    def __init__(self, tab: Tab) -> None:
        self._tab = tab

    def _ask(self, kind: str, **fields: Any) -> bytes:
        arrays = trio.from_thread.run(self._tab.run, Work({"type": kind, **fields}, []))
        return next(iter(arrays.values())).tobytes()

    def _product(self, kind: str, product: Product, rounds: Iterable[Keys]) -> bytes:
        keys = [[each.digest, *each.left, *each.right] for each in rounds]
        return self._ask(kind, side=product.side, inner=product.inner, rounds=keys)

    def multiply(self, product: Product, rounds: Iterable[Keys]) -> bytes:
        return self._sized(self._product("multiply", product, rounds))

    def fill(self, product: Product, rounds: Iterable[Keys]) -> None:
        self._product("fill", product, rounds)

    def sweep(self, key: int) -> bytes:
        return self._sized(self._ask("sweep", key=key))

    def _sized(self, digests: bytes) -> bytes:
        if not 0 < len(digests) <= limits.MIB:
            raise TaskFailed("its answer has the wrong size")
        return digests
