"""One lease's pod, from the provider's side, until its job starts."""

import pickle
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import trio
from lightkube.resources import core_v1

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.team import Worker
from meshpeer.peer.bell import race
from meshpeer.peer.link import Link
from meshpeer.peer.runtimes.admission import pull_failure
from meshpeer.peer.runtimes.kubernetes import specs, talk
from meshpeer.peer.runtimes.kubernetes.cluster import Cluster, ClusterError, api_errors
from meshpeer.peer.runtimes.kubernetes.nodes import DISK, RAM, Json, amounts
from meshpeer.peer.runtimes.kubernetes.talk import Call, Cards, Leave, Prove, Result, Trespass
from meshpeer.peer.world import Exit, monotonic_ms
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, PeerError, Refused
from meshpeer.protocol.images import Image
from meshpeer.protocol.messages import Done, Message
from meshpeer.protocol.text import format_bytes

R = TypeVar("R", bound=Message)

PLACE_S = 15  # for the scheduler; a pod that is on its way out may be in the way
POLL_S = 0.05
REMIND_S = 300
_PULL_FAILED = "ErrImagePull", "ImagePullBackOff", "InvalidImageName"


class FarWorker:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def call(self, method: str, *arguments: object) -> Any:
        await self._link.send(Call(pickled=pickle.dumps((method, *arguments))))
        return (await self._link.receive(Result, within_s=limits.CHALLENGE_STEP_S)).value


class LeasePod:
    def __init__(self, cluster: Cluster, spec: Json, folder: Path | None) -> None:
        self.name, self.folder = spec["metadata"]["name"], folder
        self.handles = spec["metadata"]["annotations"][specs.GPUS].split(",")
        self.made = trio.Event()
        self.port = talk.PRELUDE_PORT
        self.collecting = trio.Lock()
        self.running = False
        self.known_ms, self.unseen_ms = monotonic_ms(), 0
        self._cluster, self._spec = cluster, spec
        container = spec["spec"]["containers"][0]
        self._token = next(each["value"] for each in container["env"] if each["name"] == talk.TOKEN)
        self._limits = amounts(container["resources"]["limits"])
        self.disk_bytes = int(amounts(container["resources"]["requests"])[DISK]) // 2
        self._refusal: str | None = None
        self._seen = False

    async def create(self) -> None:
        try:
            with api_errors():
                await self._cluster.api.create(core_v1.Pod.from_dict(self._spec))
        except ClusterError as error:
            self._refusal = str(error)
        self.made.set()
        self._cluster.changed.ring()

    @property
    def found(self) -> Json:
        pod = self._cluster.pods.get(self.name, {})
        self._seen |= bool(pod)
        return pod

    @property
    def placed(self) -> bool:
        return bool(self.found.get("spec", {}).get("nodeName"))

    def _states(self) -> dict[str, Json]:
        status = self.found.get("status", {})
        containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
        return {each["name"]: each.get("state", {}) for each in containers}

    @property
    def has_warden(self) -> bool:
        return "terminated" in self._states().get(specs.PRELUDE, {})

    @property
    def out_of_memory(self) -> Exit:
        return Exit(137, "out_of_memory", f"this lease has {format_bytes(int(self._limits[RAM]))} of RAM")

    def fate(self) -> Exit | None:
        """How it ended, if it has."""
        if not (pod := self.found):
            gone = self._refusal or ("its pod was deleted" if self._seen else None)
            return Exit(137, "host_stopped", gone) if gone else None
        status, ended = pod["status"], self._states().get(specs.JOB, {}).get("terminated", {})
        if status.get("reason") == "Evicted" and "exceeds" in status.get("message", "").partition(".")[0]:
            return Exit(137, "disk_full", f"this lease has {format_bytes(self.disk_bytes)} of disk")
        if status.get("reason") == "Evicted" or _condition(pod, "DisruptionTarget").get("status") == "True":
            return Exit(137, "host_stopped", "its pod was evicted")
        if pod["metadata"].get("deletionTimestamp"):
            return Exit(137, "host_stopped", "its pod was deleted")
        if ended.get("reason") == "OOMKilled":
            return self.out_of_memory
        if status.get("phase") in ("Failed", "Succeeded"):
            said = (
                state["terminated"].get("message")
                for state in self._states().values()
                if "terminated" in state
            )
            why = status.get("message") or next(filter(None, said), "").strip().rpartition("\n")[2]
            return Exit(137, "host_stopped", f"its pod ended: {why or 'no reason was given':.300}")
        return None

    async def until_ended(self) -> None:
        await self._cluster.changed.until(self.fate)

    async def _until(self, ready: Callable[[], object]) -> None:
        await self._cluster.changed.until(lambda: self.fate() or ready())
        if fate := self.fate():
            raise Refused(fate.detail or "its pod ended")

    async def _until_listening(self, container: str, image: str | None = None) -> None:
        """The pod itself is asked, since the API server hears of its start up to a second later."""

        def pull_error() -> str:
            waiting = self._states().get(container, {}).get("waiting", {})
            said = waiting.get("message", "failed") if waiting.get("reason") in _PULL_FAILED else ""
            return "" if specs.NO_IMAGE in said else said

        async def fail() -> None:
            await self._until(pull_error)
            said = pull_error()
            raise (
                pull_failure(said) if image else Refused(f"it cannot pull meshpeer's own image: {said:.300}")
            )

        async def answers() -> None:
            while True:
                with suppress(LinkLost):
                    await self.ask(Done(), Done)
                    return
                await trio.sleep(POLL_S)

        with trio.move_on_after(PLACE_S):
            await self._until(lambda: self.placed)
        if not self.placed:
            why = _condition(self.found, "PodScheduled").get("message", "no scheduler took it")
            raise Refused(f"its cluster has no room for the pod: {why:.300}")
        await race(fail, answers)

    async def call(self, request: Message) -> Link:
        if self.fate() or not (ip := self.found.get("status", {}).get("podIP")):  # an address is used again
            raise LinkLost("its pod is not running")
        return await talk.call(ip, self.port, self._token, request)

    async def ask(self, request: Message, kind: type[R], within_s: float = limits.REPLY_S) -> R:
        with closing(await self.call(request)) as link:
            return await link.receive(kind, within_s=within_s)

    async def remind(self) -> None:
        """That the provider is still here, through a long upload."""
        while True:
            await trio.sleep(REMIND_S)
            with suppress(PeerError):
                await self.ask(Done(), Done)

    @asynccontextmanager
    async def workers(self, gpus: Sequence[Gpu], backend: str) -> AsyncIterator[Sequence[Worker]]:
        await self._until_listening(specs.PRELUDE)
        with ExitStack() as stack:
            requests = (Prove(cards=Cards.of(gpus), index=n, backend=backend) for n in range(len(gpus)))
            yield [FarWorker(stack.enter_context(closing(await self.call(each)))) for each in requests]

    async def admit(self, image: Image, login: str | None, forbidden_port: int | None) -> None:
        """Returns once the warden runs in that image. No stranger's code is in the pod before this."""
        if self.port == talk.PRELUDE_PORT:
            await self._until_listening(specs.PRELUDE)
            with api_errors():
                if login:
                    await self._cluster.api.create(
                        core_v1.Secret.from_dict(specs.login(self.found, image, login))
                    )
                patch = {"spec": {"containers": [{"name": specs.JOB, "image": str(image)}]}}
                await self._cluster.api.patch(core_v1.Pod, self.name, patch)
            if forbidden_port:
                await self.ask(Trespass(port=forbidden_port), Done)
            await self.ask(Leave(), Done, limits.CHALLENGE_STEP_S)
            self.port = talk.WARDEN_PORT
        await self._until_listening(specs.JOB, str(image))

    async def delete(self) -> Any:
        await self.made.wait()
        if self.port == talk.WARDEN_PORT:  # it ignores SIGTERM, so this frees the GPUs seconds sooner
            with trio.move_on_after(1), suppress(MeshError):
                await self.ask(Leave(), Done)
        while True:
            try:
                with api_errors():
                    return await self._cluster.api.delete(core_v1.Pod, self.name)
            except ClusterError as error:
                if error.status == 404:
                    return None
            await trio.sleep(limits.DIAL_S)


def _condition(pod: Json, name: str) -> Json:
    return next((each for each in pod.get("status", {}).get("conditions", ()) if each["type"] == name), {})
