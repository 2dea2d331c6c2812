"""One lease's pod, from the provider's side, until its job starts."""

import pickle
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import trio
from lightkube.resources import core_v1

from meshpeer.gpu.backend import Gpu
from meshpeer.gpu.proof.prover_group import Worker
from meshpeer.peer.concurrency import race
from meshpeer.peer.config.keys import write_private
from meshpeer.peer.interfaces.clock import monotonic_ms
from meshpeer.peer.interfaces.runtime import Exit, ImageConfig
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.runtimes.admission import pull_failure
from meshpeer.peer.runtimes.kubernetes import pod_rpc, specs
from meshpeer.peer.runtimes.kubernetes.certificates import make_credentials
from meshpeer.peer.runtimes.kubernetes.cluster import Cluster, ClusterError, api_errors
from meshpeer.peer.runtimes.kubernetes.nodes import DISK, RAM, Json, amounts
from meshpeer.peer.runtimes.kubernetes.pod_rpc import Call, Cards, Leave, ProbeNetworkPolicy, Prove, Result
from meshpeer.peer.runtimes.kubernetes.tls import load_context
from meshpeer.protocol import limits
from meshpeer.protocol.errors import LinkLost, MeshError, PeerError, Refused
from meshpeer.protocol.images import Image
from meshpeer.protocol.messages import Done, Message
from meshpeer.protocol.text import format_bytes

R = TypeVar("R", bound=Message)

PLACE_S = 15  # how long the scheduler may take; a pod that is being deleted may still hold the GPUs
POLL_S = 0.05
REMIND_S = 300
CREDENTIALS = "tls"  # in the lease's folder, for a provider that restarts
_PULL_FAILED = "ErrImagePull", "ImagePullBackOff", "InvalidImageName"


class RemoteWorker:
    """A prover that runs in the pod's init container."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def call(self, method: str, *arguments: object) -> Any:
        await self._link.send(Call(pickled=pickle.dumps((method, *arguments))))
        return (await self._link.receive(Result, within_s=limits.CHALLENGE_STEP_S)).value


class LeasePod:
    def __init__(self, cluster: Cluster, spec: Json, folder: Path | None) -> None:
        self.name = spec["metadata"]["name"]
        self.folder = folder
        self.handles = spec["metadata"]["annotations"][specs.GPUS].split(",")
        self.made = trio.Event()
        self.port = pod_rpc.INIT_PORT
        self.collecting = trio.Lock()
        self.running = False
        self.login: str | None = None  # the buyer's, for the registry of the job's image
        self.image_config: ImageConfig | None = None
        self.known_ms = monotonic_ms()  # when this provider created or adopted the pod
        self.unseen_ms = 0  # summed over the pod's jobs that have ended
        self._cluster = cluster
        self._spec = spec
        resources = spec["spec"]["containers"][-1]["resources"]  # the job's container is the last
        self._limits = amounts(resources["limits"])
        self.disk_bytes = specs.lease_disk_bytes(resources)
        self.most_stored_bytes = int(self._limits[DISK])  # a job is over its disk by the time it is stopped
        self._tls: ssl.SSLContext | None = None
        self._refusal: str | None = None
        self._seen = False

    async def create(self) -> None:
        for_provider, for_pod = make_credentials()
        try:
            self._tls = await trio.to_thread.run_sync(self._store_credentials, for_provider)
            with api_errors():
                made = await self._cluster.api.create(core_v1.Pod.from_dict(self._spec))
                secret = specs.tls_secret(made.to_dict(), for_pod)
                await self._cluster.api.create(core_v1.Secret.from_dict(secret))
        except (MeshError, OSError) as error:
            self._refusal = str(error)
        self.made.set()
        self._cluster.changed.notify_all()

    def _store_credentials(self, files: Mapping[str, str]) -> ssl.SSLContext:
        with tempfile.TemporaryDirectory() as scratch:  # a benchmark's pod has no folder
            folder = (self.folder or Path(scratch)) / CREDENTIALS
            for name, text in files.items():
                write_private(folder / name, text.encode())
            return load_context(folder, server_side=False)

    def adopt(self) -> bool:
        """Take over a pod that an earlier provider made. Returns whether its job can be followed."""
        self.made.set()
        self.port = pod_rpc.POD_AGENT_PORT
        if self.folder:
            with suppress(OSError):
                self._tls = load_context(self.folder / CREDENTIALS, server_side=False)
        return self._tls is not None and self._has_terminated(specs.INIT)

    @property
    def found(self) -> Json:
        """The pod as the API server last reported it. It is empty if there is no such pod."""
        pod = self._cluster.pods.get(self.name, {})
        if pod:
            self._seen = True
        return pod

    @property
    def placed(self) -> bool:
        return bool(self.found.get("spec", {}).get("nodeName"))

    def _statuses(self) -> dict[str, Json]:
        status = self.found.get("status", {})
        containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
        return {each["name"]: each for each in containers}

    def _states(self) -> dict[str, Json]:
        return {name: each.get("state", {}) for name, each in self._statuses().items()}

    async def image_id(self) -> str:
        """Name the exact image of the job's container, once the kubelet has reported it."""

        def reported() -> str:
            return str(self._statuses().get(specs.JOB, {}).get("imageID", ""))

        with trio.move_on_after(limits.REPLY_S):
            await self._until(reported)
            return reported()
        raise Refused("its cluster does not say which image the pod runs")

    def _has_terminated(self, container: str) -> bool:
        return "terminated" in self._states().get(container, {})

    def exit_for(self, code: int, cause: Literal["exited", "out_of_memory", "disk_full"]) -> Exit:
        """Build an `Exit` that names the limit that the job reached, if it reached one."""
        details = {
            "out_of_memory": f"this lease has {format_bytes(int(self._limits[RAM]))} of RAM",
            "disk_full": f"this lease has {format_bytes(self.disk_bytes)} of disk",
        }
        return Exit(code, cause, details.get(cause))

    def exit_if_lost(self) -> Exit | None:
        """Return why the pod and its files are out of reach for good, or None if they are not."""
        if self._refusal:
            return Exit(137, "host_stopped", self._refusal)
        pod = self.found
        if not pod:
            return Exit(137, "host_stopped", "its pod was deleted") if self._seen else None
        status = pod["status"]
        if status.get("reason") == "Evicted" and "exceeds" in status.get("message", "").partition(".")[0]:
            return self.exit_for(137, "disk_full")
        if status.get("reason") == "Evicted" or _condition(pod, "DisruptionTarget").get("status") == "True":
            return Exit(137, "host_stopped", "its pod was evicted")
        if pod["metadata"].get("deletionTimestamp"):
            return Exit(137, "host_stopped", "its pod was deleted")
        if status.get("phase") in ("Failed", "Succeeded") or self._has_terminated(specs.FILES):
            return self._container_exit()
        return None

    def exit_if_ended(self) -> Exit | None:
        """Return why no job can run in the pod any more, or None if one can. Its files may still be there."""
        if lost := self.exit_if_lost():
            return lost
        return self._container_exit() if self._has_terminated(specs.JOB) else None

    def _container_exit(self) -> Exit:
        ended = {name: state["terminated"] for name, state in self._states().items() if "terminated" in state}
        if ended.get(specs.JOB, {}).get("reason") == "OOMKilled":
            return self.exit_for(137, "out_of_memory")
        message = next(filter(None, (each.get("message") for each in ended.values())), "")
        why = self.found["status"].get("message") or message.strip().rpartition("\n")[2]
        return Exit(137, "host_stopped", f"its pod ended: {why or 'no reason was given':.300}")

    async def until_ended(self) -> None:
        await self._cluster.changed.until(self.exit_if_ended)

    async def until_lost(self) -> None:
        await self._cluster.changed.until(self.exit_if_lost)

    async def _until(self, ready: Callable[[], object]) -> None:
        await self._cluster.changed.until(lambda: self.exit_if_ended() or ready())
        if ended := self.exit_if_ended():
            raise Refused(ended.detail or "its pod ended")

    async def _until_listening(self, container: str, port: int, image: str | None = None) -> None:
        """Wait until a container answers on its port. Raises Refused if the pod cannot start.

        We ask the pod itself, since the API server learns of its start up to a second later.
        """

        def pull_error() -> str:
            waiting = self._states().get(container, {}).get("waiting", {})
            message = waiting.get("message", "failed") if waiting.get("reason") in _PULL_FAILED else ""
            return "" if specs.NO_IMAGE in message else message

        async def fail() -> None:
            await self._until(pull_error)
            message = pull_error()
            if image:
                raise pull_failure(message)
            raise Refused(f"it cannot pull meshpeer's own image: {message:.300}")

        async def answers() -> None:
            while True:
                with suppress(LinkLost):
                    await self.ask(Done(), Done, port=port)
                    return
                await trio.sleep(POLL_S)

        with trio.move_on_after(PLACE_S):
            await self._until(lambda: self.placed)
        if not self.placed:
            why = _condition(self.found, "PodScheduled").get("message", "no scheduler took it")
            raise Refused(f"its cluster has no room for the pod: {why:.300}")
        await race(fail, answers)

    async def call(self, request: Message, port: int | None = None) -> Link:
        """Start a conversation: with the init container or the pod agent, unless another port is given."""
        over = self.exit_if_lost() if port == pod_rpc.FILES_PORT else self.exit_if_ended()
        ip = self.found.get("status", {}).get("podIP")
        if over or not ip or self._tls is None:
            raise LinkLost("its pod is not running")
        return await pod_rpc.call(ip, port or self.port, self._tls, request)

    async def ask(
        self, request: Message, kind: type[R], within_s: float = limits.REPLY_S, port: int | None = None
    ) -> R:
        with closing(await self.call(request, port)) as link:
            return await link.receive(kind, within_s=within_s)

    async def _send_to_all(self, request: Message) -> None:
        """Send a request to each running container, and ignore those that do not answer."""
        for port in (self.port, pod_rpc.FILES_PORT):
            with suppress(PeerError):
                await self.ask(request, Done, port=port)

    async def remind(self) -> None:
        """Tell the containers that the provider is still here. Each ends after a long silence."""
        while True:
            await trio.sleep(REMIND_S)
            await self._send_to_all(Done())

    @asynccontextmanager
    async def workers(self, gpus: Sequence[Gpu], backend: str) -> AsyncIterator[Sequence[Worker]]:
        await self._until_listening(specs.INIT, pod_rpc.INIT_PORT)
        with ExitStack() as stack:
            requests = (Prove(cards=Cards.of(gpus), index=n, backend=backend) for n in range(len(gpus)))
            yield [RemoteWorker(stack.enter_context(closing(await self.call(each)))) for each in requests]

    async def admit(self, image: Image, login: str | None, forbidden_port: int | None) -> None:
        """Start the pod agent in the job's image, and wait until it answers.

        The pod holds no code of the buyer's before this call.
        """
        self.login = login
        if self.port == pod_rpc.INIT_PORT:
            await self._until_listening(specs.INIT, pod_rpc.INIT_PORT)
            with api_errors():
                if login:
                    await self._cluster.api.create(
                        core_v1.Secret.from_dict(specs.login(self.found, image, login))
                    )
                patch = {"spec": {"containers": [{"name": specs.JOB, "image": str(image)}]}}
                await self._cluster.api.patch(core_v1.Pod, self.name, patch)
            if forbidden_port:
                await self.ask(ProbeNetworkPolicy(port=forbidden_port), Done)
            await self.ask(Leave(), Done, limits.CHALLENGE_STEP_S)
            self.port = pod_rpc.POD_AGENT_PORT
        await self._until_listening(specs.JOB, pod_rpc.POD_AGENT_PORT, str(image))
        await self._until_listening(specs.FILES, pod_rpc.FILES_PORT)

    async def delete(self) -> Any:
        await self.made.wait()
        if self.port == pod_rpc.POD_AGENT_PORT:
            # The containers ignore SIGTERM, so asking them to leave frees the GPUs seconds sooner.
            with trio.move_on_after(1):
                await self._send_to_all(Leave())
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
