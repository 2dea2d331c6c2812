"""What the end of a lease means for its job."""

from typing import NamedTuple

from meshpeer.peer.buyer.jobs import LiveJob, State, Why
from meshpeer.peer.buyer.spec import JobSpec
from meshpeer.protocol.deals import Ending
from meshpeer.protocol.errors import PeerError, PeerFault
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.text import format_duration


class Outcome(NamedTuple):
    state: State
    exit_code: int | None  # only where the job ended by itself
    reason: str | None
    cause: Why | None = None


CANCELLED = Outcome("cancelled", None, "Cancelled.")


def of_its_own(spec: JobSpec, ending: Ending) -> Outcome | None:
    """Where the job itself is why it ended."""
    code = ending.exit_code
    match ending.cause:
        case "exited" if ending.problem:
            return Outcome("failed", code, f"The job's outputs could not be collected. {ending.problem}")
        case "exited" if code == 0:
            return Outcome("succeeded", 0, None)
        case "exited" if code == 127:
            return Outcome("failed", code, "No such command (exit code 127).")
        case "exited":
            return Outcome("failed", code, f"Exited with code {code}.")
        case "timeout" if spec.timeout_ms:
            return Outcome("failed", None, f"Timed out after {format_duration(spec.timeout_ms)}.", "timeout")
        case "log_limit":
            return Outcome("failed", None, f"Stopped: the host could not keep its log ({ending.detail}).")
        case "out_of_memory":
            return Outcome("failed", code, f"Out of memory: {ending.detail}.")
        case "disk_full":
            return Outcome("failed", None, f"Disk full: {ending.detail}.")
    return None


def judge_trial(spec: JobSpec, ending: Ending) -> Outcome:
    if outcome := of_its_own(spec, ending):
        return outcome
    raise PeerFault("a verdict on a trial that did not end by itself")


def judge(live: LiveJob, ending: Ending) -> Outcome:
    """Raises PeerError where the host ended it, which earns the job another attempt."""
    spec = live.job.spec
    if live.job.cancelling and ending.cause != "exited":
        return CANCELLED
    if outcome := of_its_own(spec, ending):
        return outcome
    match ending.cause:
        case "budget" if spec.budget is not None:
            return Outcome(
                "failed", None, f"Stopped at its budget of {format_usdc(spec.budget)} USDC.", "budget"
            )
        case "unpaid" if live.held_back:
            reason, advice = live.held_back
            return Outcome(
                "failed", None, f"Stopped {reason}. {'' if 'extend' in advice else advice}".strip(), "budget"
            )
        case "gpu_failed":
            raise PeerError(f"a GPU failed: {ending.detail}")
        case "unpaid":
            raise PeerError(ending.detail or "it stopped the job after waiting too long for payment")
        case _:
            raise PeerError(ending.detail or "it stopped the job")
