"""A job that runs in a pod."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

import trio

from meshpeer.peer.concurrency import Notifier, race
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.runtime import ExecSession, Exit, Running
from meshpeer.peer.messaging.exec_session import RemoteExecSession
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.runtimes.kubernetes.files import PodFiles
from meshpeer.peer.runtimes.kubernetes.pod import LeasePod
from meshpeer.peer.runtimes.kubernetes.pod_rpc import Ended, Follow, OpenTunnel, Signal, SignalJob
from meshpeer.peer.runtimes.kubernetes.tunnel import Tunnel
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, PeerError
from meshpeer.protocol.log_frames import VERDICT
from meshpeer.protocol.messages import Done, Exec, Heartbeat, Message, Output, Terminal

SEEN_FOR_MS = 500  # after its last word
REDIAL_S, STEER_S, KILL_S, COLLECT_TRIES = 0.5, 2, 10, 3
# A pod agent that was taken over could hide from the meter, so a pod may go unseen for only this long.
UNSEEN_MS, UNSEEN_ONE_IN = 60_000, 20


class PodJob(Running):
    def __init__(self, pod: LeasePod, files: PodFiles, *, trial: bool = False) -> None:
        self.wire = None
        self._pod, self._files, self._trial = pod, files, trial
        self._signal: Signal = "thaw"
        self._signalled = Notifier()
        self._pieces = self._unseen_ms = 0
        self._seen_until_ms = monotonic_ms() + SEEN_FOR_MS
        self._ended: Ended | None = None
        pod.running = True

    @property
    def unseen_ms(self) -> int:
        return self._unseen_ms + max(monotonic_ms() - self._seen_until_ms, 0)

    def _see(self, for_ms: int) -> None:
        self._unseen_ms, self._seen_until_ms = self.unseen_ms, monotonic_ms() + for_ms

    def signal(self, what: Signal) -> None:
        if self._signal in ("freeze", "thaw") or what == "kill":
            self._signal = what
            self._signalled.notify_all()

    async def _open(self, request: Message) -> Link:
        link = await self._pod.call(request)
        try:
            await link.receive(Done)
        except BaseException:
            link.close()
            raise
        return link

    async def connect(self, port: int) -> Tunnel:
        return Tunnel(await self._open(OpenTunnel(port=port)))

    async def exec(self, command: Sequence[str], terminal: Terminal | None) -> ExecSession:
        return RemoteExecSession(
            await self._open(Exec(lease="0" * 32, command=tuple(command), terminal=terminal))
        )

    async def wait(self, emit: Callable[[int, bytes], None]) -> Exit:
        """Follow the job to its end. Then bring its outputs, however it ended, if the pod is still there."""
        pod = self._pod
        try:
            ended = await self._until_exit(emit)
            self._see(limits.DURATION_MS if self._trial else 0)  # a lease is billed between its trials too
            has_outputs = await self._bring_outputs()
        finally:
            self._see(0)
            pod.running, pod.unseen_ms = False, pod.unseen_ms + self._unseen_ms
        if has_outputs or ended.cause == "host_stopped":
            return ended
        return pod.loss() or Exit(137, "host_stopped", "its pod stopped answering")

    async def _until_exit(self, emit: Callable[[int, bytes], None]) -> Exit:
        try:
            await race(partial(self._follow, emit), self._pod.until_ended, self._enforce)
        except PeerError as error:
            return Exit(137, "host_stopped", str(error))
        if self._ended:
            return self._pod.exit_for(self._ended.code, self._ended.cause)
        return self._pod.fate() or Exit(137, "host_stopped", "its pod stopped answering")

    async def _bring_outputs(self) -> bool:
        """Returns whether they arrived."""
        arrived = False

        async def bring() -> None:
            nonlocal arrived
            for _ in range(COLLECT_TRIES):
                with suppress(PeerError):
                    await self._files.bring_outputs(self._pod)
                    arrived = True
                    return
                await trio.sleep(REDIAL_S)

        await race(bring, self._pod.until_lost)
        return arrived

    async def _enforce(self) -> None:
        killing_s, pod = 0, self._pod
        while True:
            await trio.sleep(1)
            if (killing_s := killing_s + (self._signal == "kill")) > KILL_S:
                raise PeerError("its pod would not stop")
            if pod.unseen_ms + self.unseen_ms > UNSEEN_MS + (monotonic_ms() - pod.known_ms) // UNSEEN_ONE_IN:
                raise PeerError("its pod stopped answering")

    async def _follow(self, emit: Callable[[int, bytes], None]) -> None:
        while not self._ended:
            try:
                with closing(await self._pod.call(Follow(seen=self._pieces))) as link:
                    await race(partial(self._steer, link), partial(self._listen, link, emit))
            except LinkLost:
                self._see(0)
                await trio.sleep(REDIAL_S)

    async def _steer(self, link: Link) -> None:
        while True:
            await link.send(SignalJob(signal=(sent := self._signal)))
            with trio.move_on_after(STEER_S if sent == self._signal else 0):
                await self._signalled.wait()

    async def _listen(self, link: Link, emit: Callable[[int, bytes], None]) -> None:
        while True:
            heard: Output | Heartbeat | Ended
            heard = await link.receive(Output, Heartbeat, Ended, within_s=limits.SILENCE_S)
            self._see(SEEN_FOR_MS)
            if isinstance(heard, Ended):
                self._ended = heard
                return
            if isinstance(heard, Output) and heard.stream != VERDICT:
                self._pieces += 1
                emit(heard.stream, heard.data)
