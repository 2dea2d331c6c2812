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
from meshpeer.protocol.log_frames import STDERR, STDOUT
from meshpeer.protocol.messages import Done, Exec, Heartbeat, Message, Output, Terminal

SEEN_FOR_MS = 500  # a job counts as seen for this long after each message from its pod
REDIAL_S = 0.5
RESEND_SIGNAL_S = 2
KILL_S = 10
COLLECT_TRIES = 3
# A pod agent that was taken over could hide from the meter. So a pod may go unseen only for UNSEEN_MS,
# plus one part in UNSEEN_ONE_IN of its age.
UNSEEN_MS = 60_000
UNSEEN_ONE_IN = 20


class PodJob(Running):
    def __init__(self, pod: LeasePod, files: PodFiles, *, trial: bool = False) -> None:
        self.tun = None
        self._pod = pod
        self._files = files
        self._trial = trial
        self._signal: Signal = "thaw"
        self._signalled = Notifier()
        self._pieces = 0  # how many pieces of output have arrived
        self._unseen_ms = 0
        self._seen_until_ms = monotonic_ms() + SEEN_FOR_MS
        self._ended: Ended | None = None
        pod.running = True

    @property
    def unseen_ms(self) -> int:
        return self._unseen_ms + max(monotonic_ms() - self._seen_until_ms, 0)

    def _mark_seen(self, for_ms: int) -> None:
        """Count the job as seen from now until `for_ms` have passed."""
        self._unseen_ms = self.unseen_ms
        self._seen_until_ms = monotonic_ms() + for_ms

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
        request = Exec(lease="0" * 32, command=tuple(command), terminal=terminal)
        return RemoteExecSession(await self._open(request))

    async def wait(self, emit: Callable[[int, bytes], None]) -> Exit:
        """Follow the job to its end. Then bring its outputs, however it ended, if the pod is still there."""
        pod = self._pod
        try:
            ended = await self._until_exit(emit)
            # A lease is billed between its trials too.
            self._mark_seen(limits.DURATION_MS if self._trial else 0)
            has_outputs = await self._bring_outputs()
        finally:
            self._mark_seen(0)
            pod.running = False
            pod.unseen_ms += self._unseen_ms
        if has_outputs or ended.cause == "host_stopped":
            return ended
        return pod.exit_if_lost() or Exit(137, "host_stopped", "its pod stopped answering")

    async def _until_exit(self, emit: Callable[[int, bytes], None]) -> Exit:
        try:
            await race(partial(self._follow, emit), self._pod.until_ended, self._watchdog)
        except PeerError as error:
            return Exit(137, "host_stopped", str(error))
        if self._ended:
            return self._pod.exit_for(self._ended.code, self._ended.cause)
        return self._pod.exit_if_ended() or Exit(137, "host_stopped", "its pod stopped answering")

    async def _bring_outputs(self) -> bool:
        """Fetch the job's outputs from the pod, and return whether they arrived."""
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

    async def _watchdog(self) -> None:
        """Raise PeerError if the pod ignores a kill, or has gone unseen for too long."""
        pod = self._pod
        killing_s = 0
        while True:
            await trio.sleep(1)
            if self._signal == "kill":
                killing_s += 1
            if killing_s > KILL_S:
                raise PeerError("its pod would not stop")
            unseen_ms = pod.unseen_ms + self.unseen_ms
            allowed_ms = UNSEEN_MS + (monotonic_ms() - pod.known_ms) // UNSEEN_ONE_IN
            if unseen_ms > allowed_ms:
                raise PeerError("its pod stopped answering")

    async def _follow(self, emit: Callable[[int, bytes], None]) -> None:
        while not self._ended:
            try:
                with closing(await self._pod.call(Follow(seen=self._pieces))) as link:
                    await race(partial(self._send_signals, link), partial(self._receive_output, link, emit))
            except LinkLost:
                self._mark_seen(0)
                await trio.sleep(REDIAL_S)

    async def _send_signals(self, link: Link) -> None:
        """Send the current signal whenever it changes. Repeat it meanwhile, as a heartbeat."""
        while True:
            sent = self._signal
            await link.send(SignalJob(signal=sent))
            with trio.move_on_after(RESEND_SIGNAL_S if sent == self._signal else 0):
                await self._signalled.wait()

    async def _receive_output(self, link: Link, emit: Callable[[int, bytes], None]) -> None:
        while True:
            message: Output | Heartbeat | Ended
            message = await link.receive(Output, Heartbeat, Ended, within_s=limits.SILENCE_S)
            self._mark_seen(SEEN_FOR_MS)
            if isinstance(message, Ended):
                self._ended = message
                return
            if isinstance(message, Output) and message.stream in (STDOUT, STDERR):
                self._pieces += 1
                emit(message.stream, message.data)
