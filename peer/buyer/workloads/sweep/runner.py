"""Many trials of one command, on a few leases and one budget."""

import math
import re
from collections import Counter, deque
from collections.abc import Container, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import cast

import trio

from meshpeer.peer.buyer.context import Desk
from meshpeer.peer.buyer.job.model import LiveJob
from meshpeer.peer.buyer.job.outcome import CANCELLED, Outcome
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.buyer.workloads.group import Group, outcome_of
from meshpeer.peer.buyer.workloads.sweep.results import folder_of, log_path, read_metrics
from meshpeer.peer.buyer.workloads.sweep.template import Template
from meshpeer.peer.buyer.workloads.sweep.trials import Params, Result, Trial
from meshpeer.peer.buyer.workloads.sweep.worker import Worker
from meshpeer.peer.folders.layout import EARLIER, Delivery
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest, dump, pack
from meshpeer.protocol.errors import FileError, InputError
from meshpeer.protocol.manifest import Manifest, assemble, moved_under
from meshpeer.protocol.messages import TrialOrder
from meshpeer.protocol.text import counted, text_of

PARALLEL = 8
ORDER_BYTES = 32 * limits.KIB
REPORT_EVERY_S, LINGER_S = 0.25, 1.0
WORTH_A_PAUSE_S = 60  # at the budget, a younger trial is dropped rather than held for `extend`
SHOWN = 8
# What changes merely because a sweep is run.
_BYSTANDERS = re.compile(rb"[^/]*\.ipynb$|nohup\.out$|(.*/)?(__pycache__|\.ipynb_checkpoints)(/|$)")
_OUR_OUTPUT = re.compile(rb"^(meshctl: |nohup: |TRIAL  )", re.MULTILINE)


async def own_logs(desk: Desk, spec: JobSpec, inputs: Manifest | None) -> set[bytes]:
    """The logs at the top of a sweep's folder that hold what meshctl printed. Any other may be data."""
    found = set()
    for entry in inputs.files if inputs else ():
        if b"/" not in entry.path and entry.path.endswith(b".log"):
            source = desk.floor.world.files.source(Path(spec.dir or desk.snapshots), desk.snapshots, [entry])
            with closing(source), suppress(FileError):
                if not entry.size or _OUR_OUTPUT.search(await source.read()):
                    found.add(entry.path)
    return found


def identity_of(
    spec: JobSpec, inputs: Manifest | None, out: str | None, not_inputs: Container[bytes], owner: str | None
) -> bytes:
    """Two runs are of one sweep if all this agrees. Rows may be added to the grid in between."""
    named = " ".join(spec.command).encode(errors="replace")
    files = [
        (e.path, e.digest, e.target)
        for e in (inputs.entries if inputs else ())
        if e.path not in not_inputs and (e.path in named or not _BYSTANDERS.match(e.path))
    ]
    return digest(
        dump(
            [
                spec.command,
                spec.image,
                spec.gpu,
                sorted(spec.env.items()),
                sorted(spec.inputs.items()),
                files,
                out,
                owner,
                *spec.outputs,
            ]
        )
    )


def check_grid(spec: JobSpec, grid: Sequence[Params]) -> None:
    template, columns = Template(spec.command, spec.env, list(grid[0])), grid[0].keys()
    for number, params in enumerate(grid, 1):
        if params.keys() != columns:
            odd = min(params.keys() ^ columns)
            raise InputError(
                f"Only one of trials 1 and {number} has {odd!r:.40}. All need the same parameters."
            )
        command, env = template.fill(params)
        text = "".join([*command, *env.values()])
        if "\0" in text or len(text.encode(errors="replace")) > ORDER_BYTES:
            raise InputError(f"The command of trial {number} is over 32 KiB, or has a NUL character.")


def _worker(member: LiveJob) -> Worker:
    return cast(Worker, member.part)


class Sweep:
    def __init__(self, desk: Desk, group: Group) -> None:
        self.job, self.trials = group.job, desk.trials.all(group.job.id)
        self.delivered: set[int] = set()  # whose outputs are in the user's folder
        self._desk, self._group, self._live = desk, group, group.live
        self._template = Template(self.job.spec.command, self.job.spec.env, list(self.trials[0].params))
        self._digests: dict[int, bytes] = {}
        held = {
            row.deal.lease
            for row in desk.ledger.leases_of(self.job.id)
            if row.started_ms and not row.ended_ms
        }
        undone = [trial for trial in self.trials if not trial.result]
        self._waiting = deque(trial for trial in undone if trial.lease not in held)
        self._held = {lease: {t.number: t for t in undone if t.lease == lease} for lease in held}
        self._counts = Counter(trial.result.state for trial in self.trials if trial.result)
        self._recent: deque[Trial] = deque(maxlen=SHOWN)
        self._reported: object = None
        self._reported_at = -math.inf

    def order(self, trial: Trial) -> TrialOrder:
        command, env = self._template.fill(trial.params)
        order = TrialOrder(
            number=trial.number,
            command=tuple(command),
            env=env | {"MESH_TRIAL": str(trial.number + 1)},
            timeout_ms=self.job.spec.timeout_ms or limits.DURATION_MS,
        )
        self._digests[trial.number] = digest(pack(order))
        return order

    def digest_of(self, trial: Trial) -> bytes:
        return self._digests.pop(trial.number, None) or digest(pack(self.order(trial)))

    def held_by(self, lease: str) -> dict[int, Trial]:
        return self._held.pop(lease, {})

    def take(self, most: int, lease: str) -> list[Trial]:
        """No more than a fair share, so that all leases end together."""
        most, taken = min(most, -(-len(self._waiting) // max(len(self._live.members), 1))), list[Trial]()
        while self._waiting and len(taken) < most and not self.job.cancelling:
            if not (trial := self._waiting.popleft()).result:
                taken.append(trial)
        self._desk.trials.give(self.job.id, taken, lease)
        return taken

    def put_back(self, trials: Iterable[Trial]) -> None:
        undone = [trial for trial in trials if not trial.result]
        self._desk.trials.give(self.job.id, undone, None)
        self._waiting.extendleft(reversed(undone))
        self._live.nudged.ring()

    def finish(self, trial: Trial, result: Result, outputs: Manifest | None) -> None:
        if trial.result is None:
            self._desk.trials.finish(self.job.id, trial, result, outputs)
            self._counts[result.state] += 1
            self._recent.append(trial)
        if self._counts.total() == len(self.trials):
            self._live.nudged.ring()

    async def take_outputs(self, trial: Trial, result: Result, outputs: Manifest) -> None:
        if trial.result:
            return
        files, store, out = self._desk.floor.world.files, self._desk.results, self.job.spec.out
        try:
            result.metrics = await read_metrics(self._desk, outputs)
        except InputError as error:
            result.reason = result.reason or str(error)
        self.finish(trial, result, outputs)
        with suppress(FileError):  # it is tried again at the end, and then reported
            if out:
                in_folder = assemble(moved_under(folder_of(trial), outputs.entries))
                for note in await files.deliver(store, in_folder, Path(out), Delivery(self.job.id)):
                    self._live.tell("warning", note)
                self.delivered.add(trial.number)

    async def run(self) -> Outcome:
        group, failures, watched = self._group, list[Outcome](), list[LiveJob]()
        await self._clear_the_way()
        async with group.running(lambda job: Worker(self._desk, self, job.id)):
            while self._counts.total() < len(self.trials) and not self.job.cancelling:
                self._staff((self.job.spec.parallel or PARALLEL) - len(failures), failures)
                if not self._live.members and failures:
                    break
                watched = list(dict.fromkeys([*watched, *self._live.members]))
                await self._report()
                await group.until_stirred(REPORT_EVERY_S if watched else 0)
                for member in [each for each in watched if each.ended.is_set()]:
                    watched.remove(member)
                    if member.job.state == "failed":
                        failures.append(outcome_of(member.job)._replace(exit_code=None))
            await self._linger()
        await self._report(at_once=True)
        return self._outcome(failures)

    async def _clear_the_way(self) -> None:
        if not (out := self.job.spec.out):
            return
        done = [trial for trial in self.trials if trial.result]
        keep = {folder_of(trial).decode() for trial in done}
        keep |= {log_path(trial, name) for trial in done if trial.result for name in trial.result.streams}
        if await self._desk.floor.world.files.set_aside(Path(out), keep, self.job.id):
            self._live.tell("set_aside", f"older results were moved to {Path(out, EARLIER, self.job.id)}")

    def _staff(self, most: int, failures: list[Outcome]) -> None:
        group, members = self._group, self._live.members
        if not members:  # what a lease held that could not be taken up
            self.put_back([trial for held in self._held.values() for trial in held.values()])
            self._held = {}
        for member in members:
            young = trio.current_time() - _worker(member).busy_since < WORTH_A_PAUSE_S
            if member.short and "budget" in member.short[0] and young and not member.job.cancelling:
                failures.append(Outcome("failed", None, f"Stopped {member.short[0]}.", "budget"))
                group.dismiss(member)
            elif not (self._waiting or member.deal or self._held):
                group.dismiss(member)
        if any(failure.cause == "budget" for failure in failures):
            return
        idle = sum(
            not (_worker(each).given or _worker(each).finishing or each.job.cancelling) for each in members
        )
        for _ in range(min(most - len(members), len(self._waiting) - idle)):
            group.add(Worker(self._desk, self, group.next_id()))

    async def _linger(self) -> None:
        """A lease that ends by itself counts towards its host's record, and one that is stopped does not."""
        for member in self._live.members:
            if not member.deal:
                self._group.dismiss(member)
        with trio.move_on_after(0 if self.job.cancelling else LINGER_S):
            await self._live.nudged.until(lambda: not self._live.members)

    def _outcome(self, failures: list[Outcome]) -> Outcome:
        total, failed = len(self.trials), self._counts["failed"]
        if missing := total - self._counts.total():
            if self.job.cancelling:
                return CANCELLED
            failure = failures[-1]
            return failure._replace(
                reason=f"{failure.reason} {missing} of {counted(total, 'trial')} did not run."
            )
        if failed:
            return Outcome("failed", 1, f"{failed} of {counted(total, 'trial')} failed.")
        return Outcome("succeeded", 0, None)

    @property
    def running(self) -> list[Trial]:
        return [trial for each in self._live.members for trial in list(_worker(each).given.values())[:1]]

    async def _report(self, *, at_once: bool = False) -> None:
        running = self.running
        news = self._counts.total(), [trial.number for trial in running]
        if news == self._reported or (
            trio.current_time() < self._reported_at + REPORT_EVERY_S and not at_once
        ):
            return
        self._reported, self._reported_at = news, trio.current_time()
        self._live.share_done = self._counts.total() / len(self.trials)
        rows = [
            {
                "trial": trial.number + 1,
                "state": trial.result.state if trial.result else "running",
                "params": " ".join(f"{name}={text_of(value)}" for name, value in trial.params.items())[:200],
                "metrics": dict(list(trial.result.metrics.items())[:4]) if trial.result else {},
            }
            for trial in (*self._recent, *running[:SHOWN])
        ]
        succeeded, failed = self._counts["succeeded"], self._counts["failed"]
        self._live.tell(
            "trials",
            total=len(self.trials),
            running=len(running),
            succeeded=succeeded,
            failed=failed,
            rows=rows,
        )
        await self._desk.floor.world.db.flush()
