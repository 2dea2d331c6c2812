"""Keeping as many replicas of a service as its load calls for."""

import math
from collections import deque
from typing import cast

import trio

from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.buyer.job.model import Job
from meshpeer.peer.buyer.job.outcome import CANCELLED, Outcome
from meshpeer.peer.buyer.workloads.base import Workload
from meshpeer.peer.buyer.workloads.group import Group, outcome_of
from meshpeer.peer.buyer.workloads.service.routing import Replica, Service
from meshpeer.protocol.text import counted

CONCURRENCY = 4
RISE_S, FALL_S = 2, 60  # a replica is slow to start, so one is added soon and kept for a while
DRAIN_S, AUCTION_AGAIN_S = 300, 60


def _replica(member: LiveJob) -> Replica:
    return cast(Replica, member.hooks)


class Replicas(Workload):
    def __init__(self, group: Group, service: Service) -> None:
        assert group.job.spec.replicas
        self._group, self._service, self._live = group, service, group.live
        self._least, self._most = group.job.spec.replicas
        self._wishes: deque[int] = deque(maxlen=FALL_S // RISE_S)
        self._measured = trio.current_time(), service.count()
        self._retired_at: dict[LiveJob, float] = {}
        self._auction_at = 0.0
        self._crashes = 0

    def _new_replica(self, job_id: str) -> Replica:
        return Replica(self._service, f"replica {job_id.rpartition('-')[2]}: ")

    async def run(self) -> Outcome:
        group = self._group
        async with group.running(lambda job: self._new_replica(job.id)):
            outcome, watched = None, list(self._live.members)
            while not (group.job.cancelling or outcome):
                self._scale()
                watched = list(dict.fromkeys([*watched, *self._live.members]))
                await group.until_changed(RISE_S)
                for member in [each for each in watched if each.ended.is_set()]:
                    watched.remove(member)
                    self._retired_at.pop(member, None)
                    outcome = outcome or self._after(member.job, _replica(member))
        group.keep_outputs([(f"replica-{number}", job) for number, job in enumerate(group.history, 1)])
        return outcome or CANCELLED

    def _after(self, job: Job, replica: Replica) -> Outcome | None:
        """Whether a replica's end is the service's."""
        if job.cancelling:
            return None
        others = any(not each.job.cancelling for each in self._live.members)
        if job.exit_code and replica.was_ready and self._crashes < job.spec.retries:
            self._crashes += 1
        elif not others or job.exit_code is not None or job.cause == "timeout":
            return outcome_of(job)
        else:  # no host or no money for this one, and the others serve on
            self._auction_at = trio.current_time() + AUCTION_AGAIN_S
        self._live.events.emit("warning", f"{replica.label}{job.reason}")
        return None

    def _wanted(self) -> int:
        now, (then, before) = trio.current_time(), self._measured
        if now - then >= RISE_S:
            self._measured = now, self._service.count()
            load = (self._measured[1] - before) / (now - then)
            self._wishes.append(math.ceil(load / (self._group.job.spec.concurrency or CONCURRENCY) - 0.05))
        return min(max([self._least, *self._wishes]), self._most)

    def _scale(self) -> None:
        group, wanted, now = self._group, self._wanted(), trio.current_time()
        serving = [
            each for each in self._live.members if not (_replica(each).retiring or each.job.cancelling)
        ]
        lacking = (
            min(wanted - len(serving), self._most - len(self._live.members))
            if now >= self._auction_at or not serving
            else 0
        )
        if serving and (lacking > 0 or wanted < len(serving)):
            self._live.events.emit("scaled", f"going to {counted(wanted, 'replica')}")
        for _ in range(lacking):
            group.add(self._new_replica(group.next_id()))
        for member in sorted(serving, key=lambda each: not _replica(each).ready)[wanted:]:
            _replica(member).retiring, self._retired_at[member] = True, now
        for member, since in self._retired_at.items():
            if not _replica(member).load or now - since > DRAIN_S:
                group.stop_member(member)
