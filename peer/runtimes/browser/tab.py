"""One volunteer's page, over its WebSocket. Nothing that it says is believed."""

import json
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal, Protocol

import numpy as np
import trio
from pydantic import BaseModel, Field, ValidationError

from meshpeer.gpu.proof.plan import Product
from meshpeer.gpu.proof.reference import Keys
from meshpeer.peer.concurrency import Notifier, race
from meshpeer.peer.runtimes.browser.memory import Answer, Memory
from meshpeer.peer.runtimes.browser.work import TYPES, Arrays, Work
from meshpeer.protocol import limits
from meshpeer.protocol.browser_tasks import BUFFER_BYTES, TASK_S
from meshpeer.protocol.codec import Text
from meshpeer.protocol.errors import LinkLost, MeshError, Refused

PING_S, SILENCE_S = 1, 3
PIECE_BYTES, CACHE_BYTES, CACHE_FILES = 128 * limits.KIB, 512 * limits.MIB, 100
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
    def __init__(self, socket: Socket, key: str, memory: Memory) -> None:
        self.key, self._memory = key, memory
        self.strikes = 0  # tasks in a row that it failed and another did
        self.gone: str | None = None
        self.blobs: dict[str, int] = {}  # what it holds, by size, the least recently used first
        self._socket = socket
        self._sending = trio.StrictFIFOLock()
        self._changed = Notifier()
        self._task, self._words_due = 0, SPARE_WORDS
        self._answer: Word | Refused | None = None
        self._bytes: Answer | None = None  # of the answer that is awaited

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
        self._changed.notify_all()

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
                return self.dismiss("it went silent")
            if isinstance(heard, bytes):
                self._words_due -= self._bytes is None or bool(self._answer) or len(heard) < PIECE_BYTES
                self._keep(heard)
            else:
                self._words_due -= 1
                self._note(Word.model_validate_json(heard))
            if self._words_due < 0 or len(self._bytes or ()) > BUFFER_BYTES:
                return self.dismiss("it says more than it was asked")

    def _keep(self, piece: bytes) -> None:
        if self._bytes is None or self._answer:
            return
        try:
            self._memory.require(len(piece))
        except Refused as refusal:
            self._answer = refusal
            self._changed.notify_all()
        else:
            self._bytes += piece

    def _note(self, word: Word) -> None:
        if word.kind == "pong" or self._bytes is None or self._answer:
            return
        if word.task == self._task:
            self._answer = word
            self._changed.notify_all()
        else:
            self._bytes.clear()  # they were a cancelled task's

    async def _until(
        self, done: Callable[[], object], within_s: float, send: Callable[[], Awaitable[None]]
    ) -> None:
        """Giving up costs the page its worker, and so all that it held."""

        async def send_and_wait() -> None:
            await send()
            await self._changed.until(done)

        finished = False
        try:
            with trio.move_on_after(within_s) as waiting:
                await race(send_and_wait, lambda: self._changed.until(lambda: self.gone))
            if self.gone:
                raise LinkLost(self.gone)
            if not (finished := not waiting.cancelled_caught):
                raise TaskFailed(f"it took over {within_s:.0f} s")
        finally:
            if not (finished or self.gone):
                self.blobs.clear()
                with trio.CancelScope(shield=True, relative_deadline=limits.REPLY_S), suppress(LinkLost):
                    await self.tell("reset")

    async def supply(self, work: Work) -> None:
        async def send() -> None:
            for blob in work.blobs:
                if self.blobs.pop(blob.name, None) is None:
                    await self.tell("blob", name=blob.name, size=len(blob))
                    for at in range(0, len(blob), PIECE_BYTES):
                        self._words_due += 1  # a ping waits behind these, so it answers each
                        await self._send(blob.data[at : at + PIECE_BYTES])
                self.blobs[blob.name] = len(blob)
            while sum(self.blobs.values()) > CACHE_BYTES or len(self.blobs) > len(work.blobs) + CACHE_FILES:
                self.blobs.pop(oldest := next(iter(self.blobs)))
                await self.tell("forget", name=oldest)

        await self._until(
            lambda: True, limits.REPLY_S + sum(map(len, work.blobs)) / SLOWEST_BYTES_A_SECOND, send
        )

    async def run(self, work: Work) -> Arrays:
        """After `supply`. Both raise TaskFailed, or LinkLost; and this, Refused if memory is short."""
        data = self._bytes = self._memory.answer()
        self._task, self._answer, self._words_due = self._task + 1, None, self._words_due + 1
        try:
            await self._until(
                lambda: self._answer, TASK_S, lambda: self.tell("task", task=self._task, **work.message)
            )
        finally:
            answer, self._answer, self._bytes = self._answer, None, None
        if isinstance(answer, Refused):
            raise answer
        assert answer
        return self._arrays(answer, data, work.message.get("outputs"))

    def _arrays(self, answer: Word, data: Answer, wanted: list[dict[str, Any]] | None) -> Arrays:
        if answer.kind == "failed":
            raise TaskFailed(answer.message)
        arrays, at = {}, 0
        with suppress(ValueError, OverflowError):
            for each in answer.outputs:
                array = np.frombuffer(data, each.type, math.prod(each.shape), at).reshape(each.shape)
                arrays[each.name], at = array, at + array.nbytes
        given = [{"name": each.name, "type": each.type, "length": sum(each.shape)} for each in answer.outputs]
        flat = all(len(each.shape) == 1 for each in answer.outputs)
        if (
            at != len(data)
            or not 0 < len(arrays) == len(given)
            or (wanted and not (flat and given == wanted))
        ):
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
