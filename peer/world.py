"""The interfaces through which provider and buyer touch the world.

`node.py` wires in the real adapters and the simulator wires in fakes. The chain's interface is in
`ledger.chain`, and the GPUs' in `gpu.backend`.
"""

from collections.abc import Awaitable, Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import trio

from meshpeer.gpu.backend import Gpu
from meshpeer.ledger.database import Database
from meshpeer.peer.bell import Bell
from meshpeer.peer.transfer.layout import Delivery
from meshpeer.peer.transfer.selection import Listing, Place, Stats
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.manifest import Entry, Manifest
from meshpeer.protocol.messages import Download, Terminal
from meshpeer.protocol.records import Contact, Machine
from meshpeer.protocol.signed import Mesh


class Clock(Protocol):
    """The calendar and chance. Elapsed time is trio's clock."""

    def now_ms(self) -> int: ...

    def random(self, size: int) -> bytes: ...


def monotonic_ms() -> int:
    return int(trio.current_time() * 1000)


class Stream(Protocol):
    """Ordered frames to one authenticated peer. A failure is a PeerError."""

    peer: str
    source: str  # where it comes from, for limits that a new identity does not escape

    @property
    def path(self) -> str:
        """Direct or relayed, in words."""

    @property
    def lost(self) -> bool:
        """It was closed or cut, though what came before that may still be unread."""

    @property
    def stale(self) -> bool:
        """It has ended, or a new one would take a better path."""

    def favour(self, favoured: bool) -> None:
        """While it carries a lease, or an answer that we asked for, it is spared the limits on strangers."""

    async def send(self, frames: Sequence[bytes]) -> None: ...

    async def receive(self) -> bytes: ...

    def close(self) -> None: ...


class RecordSink(Protocol):
    def inspect(self, data: bytes) -> tuple[str, int]:
        """A record's signer and sequence number. Raises PeerFault for a bad one."""

    def hear(self, data: bytes, teller: str | None = None) -> None:
        """`teller` is who put it into gossip."""

    def contact(self, peer: str) -> Contact:
        """With the addresses that the peer has signed."""


class Network(Protocol):
    changed: Bell  # rings for `addrs`, `relaying` and `neighbours`
    lan: bool  # whether it looks for neighbours
    neighbours: dict[str, Contact]
    insiders: set[str]  # whose private addresses may be dialled

    @property
    def addrs(self) -> tuple[str, ...]: ...

    @property
    def relaying(self) -> bool: ...

    def admits(self, peer: str) -> bool: ...

    def is_near(self, peer: str) -> bool:
        """Whether it is connected from a private network."""

    async def open(self, contact: Contact) -> Stream: ...

    async def shorten(self, contact: Contact) -> None:
        """If the peer is reached through a relay, try once for a direct connection."""

    async def doubt(self, peer: str) -> None:
        """It has gone silent. If its connection does not answer, `open` makes another."""

    def serve(self, handler: Callable[[Stream], Awaitable[None]]) -> None: ...

    async def dial_back(self, peer: str, addrs: Sequence[str]) -> str | None:
        """Where a connected peer also takes new connections, on one of these ports."""

    async def subscribe(self, topics: Sequence[str], sink: RecordSink) -> None:
        """Hear gossip. The sink also judges what this node forwards and keeps for the DHT."""

    async def listen(self, listening: bool) -> None:
        """Leave the topics, or join them again."""

    async def tell(self, record: bytes, topics: Sequence[str]) -> None:
        """Put anyone's record into gossip."""

    async def advertise(self, record: bytes, topics: Sequence[str]) -> None:
        """Put our own into gossip and the DHT."""

    async def search(self, known: Callable[[str], bool]) -> None:
        """Walk the DHT, and hand the records of providers not yet known to the sink as they arrive."""


JOB_FOLDERS = "work", "output", "checkpoint"
WIRE = "mesh0"


class Task(NamedTuple):
    lease: str
    command: Sequence[str]
    env: Mapping[str, str]
    gpus: Sequence[Gpu]
    folder: Path  # holds JOB_FOLDERS
    image: str | None = None  # as `pull` returned it
    enclosed: bool = False  # it needs a network that only we can reach into
    trial: bool = False  # others use its folder after it
    address: str | None = None  # its own among the nodes of its job, on `WIRE`
    checkpoint: str = "checkpoint"  # the path of $MESH_CHECKPOINT in `folder`


class Exit(NamedTuple):
    code: int
    cause: Literal["exited", "out_of_memory", "disk_full", "host_stopped"] = "exited"
    detail: str | None = None


Say = Callable[[int, bytes], Awaitable[None]]


class Guest(Protocol):
    """Another command in a running job. It is frozen with the job, and ends with it."""

    async def write(self, data: bytes) -> None:
        """Nothing ends its input. What it will not read is dropped."""

    async def resize(self, terminal: Terminal) -> None: ...

    async def wait(self, say: Say) -> int:
        """Cancelling it ends the command."""


class Wire(Protocol):
    """A job's IP packets to and from the other nodes."""

    async def read(self) -> list[bytes]: ...

    def write(self, packet: bytes) -> None: ...


class Running(Protocol):
    wire: Wire | None

    @property
    def unseen_ms(self) -> int:
        """For how long we have not been able to see it run. That time is not billed."""
        return 0

    async def connect(self, port: int) -> trio.abc.HalfCloseableStream:
        """To the job's own loopback. Raises Refused if nothing listens there."""

    async def enter(self, command: Sequence[str], terminal: Terminal | None) -> Guest: ...

    def signal(self, what: Literal["freeze", "thaw", "stop", "kill"]) -> None:
        """Applies to all of the job's processes."""

    async def wait(self, emit: Callable[[int, bytes], None]) -> Exit:
        """Pass on stdout and stderr from their start, and return once no process of the job is left.

        Cancelling it kills the job, unless the runtime's jobs outlive the provider.
        """

    async def remove(self) -> None:
        """End what a cancelled `wait` has left running."""
        return


class UnusableSource(MeshError):
    """The fault is in an image, a URL or a login, so another host would do no better."""


# Shared will do for a devnet, whose hosts are one machine. Ports will do for a service, but not for nodes.
Enclosing = Literal["private", "shared", "ports"]
RuntimeName = Literal["process", "container", "browser"]


class Runtime(Protocol):
    name: RuntimeName  # a plain process may not run a stranger's job
    internet: bool
    outlives: bool  # whether its jobs survive the provider, to be adopted by the next
    enclosure: Enclosing | None

    def describe(self, machine: Machine) -> Machine:
        """For the record."""
        return machine

    def advice(self) -> list[str]:
        """What keeps jobs away."""
        return []

    def hold(self, lease: str, gpus: Sequence[Gpu], folder: Path) -> None:
        """At the award, where others could take the GPUs meanwhile."""
        return

    def release(self, lease: str) -> None:
        """Nothing more will run or be fetched. It may be said twice."""
        return

    def share(self, machine: Machine, gpus: int) -> Machine:
        """What a lease of that many GPUs may use."""

    def disk_bytes(self, gpus: int) -> int:
        """What a lease of that many GPUs may store."""

    async def pull(
        self, image: str | None, login: str | None, progress: Callable[[int, int], None], lease: str = ""
    ) -> str:
        """Returns a name that means exactly what this login was shown."""
        raise MeshError("it runs no containers")

    async def start(self, task: Task) -> Running: ...

    async def adopt(self, folders: Mapping[str, Path]) -> dict[str, tuple[list[str], Running]]:
        """The GPUs and job of each of these leases that still has one. Its own other jobs are removed."""
        return {}

    async def tidy(self) -> None:
        """Bring its cache within the quota."""
        return


class Downloads(Protocol):
    async def fetch(
        self, request: Download, store: Path, room_bytes: int, progress: Callable[[int, int], None]
    ) -> Manifest:
        """Into `store`, but for what it holds and the source has not changed."""


class LogFile(Protocol):
    """Appends go to the page cache, which costs less than a hop to a thread."""

    size: int

    def append(self, data: bytes) -> None: ...

    def read(self, offset: int, size: int) -> bytes: ...

    def truncate(self, size: int) -> None: ...

    async def sync(self) -> None: ...

    def close(self) -> None: ...


class Source(Protocol):
    async def read(self) -> bytes:
        """The next piece of the files' joined contents; empty at the end."""

    def close(self) -> None: ...


class Sink(Protocol):
    held: int  # bytes of the first file, left by a sink that was closed in the middle of it

    async def write(self, data: bytes) -> None:
        """Raises PeerFault where a finished file does not match its hash."""

    def close(self) -> None: ...


class Files(Protocol):
    """Folders, and stores of contents by hash. A local failure is a FileError."""

    async def sync(self) -> None:
        """Until all that was written would survive a power cut."""

    def make_folder(self, path: Path) -> None: ...

    def open_log(self, path: Path) -> LogFile: ...

    async def remove(self, path: Path, keep: Collection[str] = ()) -> None:
        """A folder, or all of it but the children named in `keep`."""

    async def set_aside(self, root: Path, keep: Container[str], sweep: str) -> bool:
        """Move other sweeps' trials out of the way. Returns whether there were any."""

    async def scan(self, root: Path) -> Manifest:
        """All of a folder that a manifest can hold. Its notes name the rest."""

    async def snapshot(self, root: Path, store: Path, out: Path | None = None) -> Manifest:
        """Scan with the ignore rules, and keep small files in `store`, safe from later edits.

        `out` is where the job's outputs will go.
        """

    async def until_filled(self, place: Place) -> None:
        """Returns soon after the folder has something in it."""

    async def listing(
        self, place: Place, *, skip: Collection[bytes] = (), known: Stats | None = None
    ) -> Listing:
        """With `skip`, folders of those names are left out, and so are environments.

        With `known`, a file that differs from that earlier listing gets its `writing` and `first_line`.
        """

    async def copy(
        self, place: Place, chosen: Listing, store: Path | None, *, timed: bool = False
    ) -> Manifest:
        """Copy the files into `store`, each up to its listed size. One that cannot be read is left out.

        With no `store`, they are only hashed. With `timed`, each entry has the time that its file had
        after it was read.
        """

    async def move_files(self, place: Place, chosen: Stats, to: Path) -> Sequence[bytes]:
        """Move them from a job that has ended to a folder of this machine. Returns those that stayed."""

    async def archive_rest(self, root: Path, to: Path, skip: Collection[bytes] = ()) -> Entry | None:
        """Pack what a listing of `root` left out for its depth or its number, into one new file in `to`."""

    async def deliver(self, store: Path, manifest: Manifest, out: Path, delivery: Delivery) -> list[str]:
        """Put a job's files in the user's folder. Returns notes on those that had to go elsewhere in it."""

    async def expire(self, root: Path, age_s: float) -> bool:
        """Remove its folders of that age, and then the oldest while the disk is low. True if any are left."""

    async def retain(self, store: Path, manifest: Manifest) -> None:
        """Drop all other contents."""

    async def share(self, store: Path, other: Path, contents: Sequence[Entry]) -> None:
        """Put them into the other store too, durably, and in no time whatever their size."""

    async def missing(self, store: Path, contents: Sequence[Entry]) -> list[bool]: ...

    def source(self, root: Path, store: Path | None, contents: Sequence[Entry]) -> Source: ...

    def sink(self, store: Path, contents: Sequence[Entry], *, durable: bool) -> Sink: ...

    async def checkout(self, store: Path, manifest: Manifest, root: Path) -> None: ...

    async def salvage(self, store: Path, entries: Sequence[Entry], root: Path) -> None:
        """Take those of these files that are unchanged, to save a later checkout the copying."""

    async def revert(self, store: Path, manifest: Manifest, root: Path, stamps: dict[bytes, object]) -> None:
        """Undo all changes since the first call with these `stamps`, which must follow a checkout."""

    def reclaim(self, folder: Path) -> None:
        """Make it a folder that we can use again, if a job has removed, replaced or locked it."""

    def move(self, folder: Path, to: Path) -> None: ...

    async def prune(self, store: Path, unused_s: float, quota_bytes: int = 2**62) -> None:
        """Drop what was unused for that long, and then the least recently used down to the quota."""


@dataclass(frozen=True)
class World:
    """What every node has."""

    mesh: Mesh
    identity: Identity
    clock: Clock
    network: Network
    files: Files
    db: Database
    folder: Path
    compute: Callable[[Callable[[], Any]], Awaitable[Any]]  # runs heavy computation off the event loop
