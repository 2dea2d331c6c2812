"""The phases of a lease, and the events that move it between them. Buyer and provider use the same table.

    awarded -> staging -> starting -> due -> running -> ended -> collected -> released

While a lease is `awarded`, the buyer challenges the GPUs and funds the channel. While it is `staging`, the
host gets the image and the files. To save a round trip, the buyer sends `Start` before the host has confirmed
the files: the lease is then `starting`, and it is `due` once the host has all that it needs. If the link is
cut in those two phases, and the job turns out not to have started, the lease goes back to `staging`.

Only a `running` lease is billed, and `meter.py` says when. Its last receipt makes it `ended`. The buyer then
fetches the outputs, and lets the host delete them. Either side may release a lease in any phase.
A lost link is no phase: each side keeps its phase, and the buyer dials again.
"""

from typing import Literal

Phase = Literal["awarded", "staging", "starting", "due", "running", "ended", "collected", "released"]
Event = Literal["fund", "start", "confirm_files", "undo_start", "run", "end", "collect", "release"]

TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    "awarded": {"fund": "staging", "release": "released"},
    # After a cut, the host checks the funds again.
    "staging": {"fund": "staging", "start": "starting", "release": "released"},
    # A prepaid start cannot be undone, since its voucher may have arrived. It is sent again.
    "starting": {
        "confirm_files": "due",
        "start": "starting",
        "undo_start": "staging",
        "run": "running",
        "release": "released",
    },
    "due": {"run": "running", "start": "starting", "undo_start": "staging", "release": "released"},
    "running": {"end": "ended", "release": "released"},
    "ended": {"collect": "collected", "release": "released"},
    "collected": {"release": "released"},
    "released": {},
}


class LeaseState:
    """One side's view of a lease. After a restart it begins in the phase that the ledger shows."""

    def __init__(self, phase: Phase = "awarded") -> None:
        self._phase = phase

    @property
    def phase(self) -> Phase:
        return self._phase

    def advance(self, event: Event) -> None:
        """An event that the table does not allow is a bug, and raises ValueError."""
        if event not in TRANSITIONS[self._phase]:
            raise ValueError(f"a lease that is {self._phase} cannot {event}")
        self._phase = TRANSITIONS[self._phase][event]
