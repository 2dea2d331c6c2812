"""The secrets that users have asked the agent to store, and the jobs that need them."""

from collections.abc import Mapping

from meshpeer.peer.buyer.job.live import LiveJob
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.buyer.job.store import JobStore
from meshpeer.peer.concurrency import Notifier
from meshpeer.protocol.errors import InputError, MeshError

OWNER = ""  # stands for the agent's owner among the names of tokens


class Secrets:
    """Holds each user's stored secrets. A job never gets another user's."""

    def __init__(self, store: JobStore) -> None:
        self.by_user: Mapping[str, Mapping[str, str]] = {}
        self._store = store
        self._changed = Notifier()

    def replace(self, by_user: Mapping[str, Mapping[str, str]]) -> None:
        self.by_user = by_user
        self._changed.notify_all()

    def fill(self, spec: JobSpec, user: str | None) -> JobSpec:
        """The spec with the stored value of each secret that it lacks."""
        if not spec.missing_secrets:
            return spec
        stored = self.by_user.get(user or OWNER, {})
        found = {name: stored[name] for name in spec.secret_names if name in stored}
        login = spec.registry_login or stored.get(spec.registry_login_name or "")
        return spec.model_copy(update={"secrets": found | spec.secrets, "registry_login": login})

    def require(self, spec: JobSpec, user: str | None) -> JobSpec:
        """Fill in a new job's secrets, or raise InputError. The job stores their names, and no values."""
        spec = self.fill(spec, user)
        if missing := spec.missing_secrets:
            name = missing[0]
            raise InputError(
                f"The secret {name!r} is not in your environment, and is not stored. "
                f"Export it, or run `meshctl secret set {name}`."
            )
        if not spec.has_secrets:
            return spec
        login_name = spec.registry_login and (spec.registry_login_name or "REGISTRY_LOGIN")
        return spec.model_copy(update={"secret_names": list(spec.secrets), "registry_login_name": login_name})

    def fill_or_warn(self, live: LiveJob) -> None:
        """Give the job the stored values that it lacks, and tell its user about any that are not stored."""
        job = live.job
        job.spec = self.fill(job.spec, job.owner)
        if missing := job.spec.missing_secrets:
            why = "the agent restarted, so the job will pause if it needs a new host"
            live.events.emit("warning", f"{why}. To prevent that: {advice_on(missing)}")

    async def wait_for(self, live: LiveJob) -> None:
        """Pause the job until it has all of its secrets. They are missing after the agent has restarted."""
        job = live.job
        was_paused = False
        while True:
            job.spec = self.fill(job.spec, job.owner)
            missing = job.spec.missing_secrets
            if not missing:
                break
            was_paused = True
            job.transition(
                "miss_secret",
                f"paused until you supply its secret. To go on: {advice_on(missing)}",
            )
            self._store.save(job)
            live.events.emit("paused", job.reason)
            with live.cancellation.interruptible():
                await self._changed.wait()
        if job.has_secrets and not job.spec.has_secrets:  # an older agent did not store their names
            raise MeshError("The agent restarted, and does not know the job's secrets. Submit it again.")
        if was_paused:
            job.transition("get_secret", "its secrets were supplied")
            self._store.save(job)
            live.events.emit("resumed", "resumed")


def advice_on(missing: list[str]) -> str:
    return "; ".join(f"meshctl secret set {name}" for name in missing)
