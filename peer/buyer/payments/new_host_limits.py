"""How much an agent may risk at hosts that have not yet finished a job for it."""

from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.config.preferences import NEW_HOST_LIMIT
from meshpeer.protocol import limits


class NewHostLimits:
    def __init__(self, preferred_limit: int | None) -> None:
        self.budgets: dict[str, int] = {}  # of the unfinished jobs, by id
        self._preferred_limit = preferred_limit

    def _set_by_user(self, spec: JobSpec) -> int | None:
        return self._preferred_limit if spec.new_host_limit is None else spec.new_host_limit

    def spend_limit(self, spec: JobSpec) -> int:
        """The most to spend at one new host. Only a limit that the user set stops a job below its budget."""
        limit = self._set_by_user(spec)
        if limit is not None:
            return limit
        return limits.AMOUNT if spec.budget else NEW_HOST_LIMIT

    def lock_limit(self, spec: JobSpec) -> int:
        """The most to deposit at all new hosts together. By default it leaves room for every job's budget."""
        limit = self._set_by_user(spec)
        if limit is not None:
            return limit
        return NEW_HOST_LIMIT + sum(self.budgets.values())
