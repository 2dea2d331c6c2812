"""A job that is run by members: ordinary jobs of their own, on its budget, which it starts and stops."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import trio

from meshpeer.peer.buyer.context import Desk
from meshpeer.peer.buyer.job.model import Job, LiveJob, Part
from meshpeer.peer.buyer.job.outcome import Outcome
from meshpeer.protocol.manifest import Manifest, assemble, moved_under

Launcher = Callable[[Job, Part, LiveJob], LiveJob]


def outcome_of(job: Job) -> Outcome:
    return Outcome(job.state, job.exit_code, job.reason, job.cause)


def merge_outputs(outputs: Sequence[tuple[str, Manifest]]) -> Manifest:
    """Into one folder. A member that clashes with one before it gets a folder of its own, by that name."""
    merged = Manifest()
    for name, manifest in outputs:
        notes = (*merged.left_out, *manifest.left_out)
        together = assemble([*merged.entries, *manifest.entries], notes)
        whole = set(manifest.entries) <= set(together.entries)
        merged = (
            together
            if whole
            else assemble([*merged.entries, *moved_under(name.encode(), manifest.entries)], notes)
        )
    return merged


class Group:
    def __init__(self, desk: Desk, live: LiveJob, launch: Launcher) -> None:
        self.live, self.job = live, live.job
        self.history = desk.store.members(live.job.id)
        self._desk, self._launch = desk, launch

    def next_id(self, ahead: int = 0) -> str:
        return f"{self.job.id}-{len(self.history) + 1 + ahead}"

    def add(self, part: Part, **changes: object) -> LiveJob:
        collect_changes = self.job.spec.layout.collect_changes
        spec = self.job.spec.model_copy(
            update={"out": None, "collect_changes": collect_changes, "resume": None, **changes}
        )
        job = Job(
            self.next_id(),
            spec,
            self.job.has_secrets,
            self._desk.floor.world.clock.now_ms(),
            owner=self.job.owner,
        )
        self.history.append(job)
        self._desk.store.add(job)
        return self._launch(job, part, self.live)

    @asynccontextmanager
    async def running(self, part_for: Callable[[Job], Part]) -> AsyncIterator[None]:
        """Takes up the members that a restart left. On the way out, none is left running."""
        for job in self.history:
            if job.ended_ms is None:
                self._launch(job, part_for(job), self.live)
        try:
            yield
        except Exception:
            await self.disband()
            raise
        await self.disband()

    async def disband(self) -> None:
        members = list(self.live.members)
        for member in members:
            self.dismiss(member)
        for member in members:
            await member.ended.wait()

    def dismiss(self, member: LiveJob) -> None:
        if not (member.job.cancelling or member.job.ended_ms):
            member.cancel()
            self._desk.store.save(member.job)

    async def until_stirred(self, at_most_s: float) -> None:
        self._sum_up()
        with trio.move_on_after(at_most_s):
            await self.live.nudged.wait()

    def _sum_up(self) -> None:
        """Its state is that of the member which has got furthest."""
        job, members = self.job, [each for each in self.live.members if each.job.ended_ms is None]
        if not members:
            return
        first = max(members, key=lambda each: ("queued", "paused", "running").index(each.job.state))
        self.live.held_back, self.live.path = first.held_back, first.path
        if (job.state, job.reason) != (first.job.state, first.job.reason):
            job.state, job.reason = first.job.state, first.job.reason
            self._desk.store.save(job)
            self.live.stir()
            if job.state == "queued" and job.reason and job.reason.startswith("waiting"):
                self.live.tell("queued", f"queued, {job.reason}")

    def keep_outputs(self, members: Sequence[tuple[str, Job]]) -> None:
        store = self._desk.store
        found = [(name, manifest) for name, job in members if (manifest := store.manifest(job.id, "outputs"))]
        store.save_manifest(self.job.id, "outputs", merge_outputs(found))
