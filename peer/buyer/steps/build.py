"""Following the build of a job's environment, with which the job's log begins."""

from collections.abc import Iterable

from meshpeer.protocol import limits
from meshpeer.protocol.environments import Phase
from meshpeer.protocol.errors import PeerFault
from meshpeer.protocol.text import printable

TAIL_BYTES = 2000
QUOTED_LINES = 3
NOTES = "meshpeer: waiting for", "meshpeer: the script gets"  # the host's own lines, which explain no failure
QUOTED_CHARS = 300
# A lease may wait for another's build before its own, and the host needs a while to keep what was built.
LONGEST_MS = 1000 * (2 * limits.BUILD_S + limits.PULL_S)
MESSAGES: dict[Phase, str] = {
    "building": "building the environment",
    "built": "the environment is built",
    "reused": "the host has the environment already",
}
_FOLLOWS: dict[Phase, Phase | None] = {"building": None, "reused": None, "built": "building"}


class BuildProgress:
    def __init__(self, *, is_expected: bool) -> None:
        self._is_expected = is_expected
        self._phase: Phase | None = None
        self._tail = b""

    @property
    def is_under_way(self) -> bool:
        return self._phase == "building"

    @property
    def has_succeeded(self) -> bool:
        return self._phase in ("built", "reused")

    def advance(self, data: bytes) -> Phase:
        """Take a PHASE frame of the host's log."""
        for phase, before in _FOLLOWS.items():
            if self._is_expected and (data, self._phase) == (phase.encode(), before):
                self._phase = phase
                return phase
        raise PeerFault("news of a build that is not under way")

    def add_output(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-TAIL_BYTES:]

    def check_billed(self, billed_ms: int) -> None:
        if self.is_under_way and billed_ms > LONGEST_MS:
            raise PeerFault("it billed for a build that is over the time limit")

    def explain_failure(self, code: int, secrets: Iterable[str]) -> str:
        """The reason is stored with the job, so it must quote no secret."""
        tail = self._tail.decode(errors="replace")
        for secret in filter(None, secrets):
            tail = tail.replace(secret, "[secret]")
        lines = [line.strip() for line in tail.splitlines() if line.strip() and not line.startswith(NOTES)]
        ending = " ".join(lines[-QUOTED_LINES:])
        if len(ending) > QUOTED_CHARS:
            ending = f"... {ending[-QUOTED_CHARS:].partition(' ')[2]}"
        reason = f"The environment could not be built (exit code {code})."
        return f"{reason} Its log ends: {printable(ending)}" if ending else reason
