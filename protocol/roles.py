"""The roles that a lease can have. The award names the role, and both sides look up its traits here."""

from typing import Literal, NamedTuple

Role = Literal["job", "trials", "node"]


class RoleTraits(NamedTuple):
    # The lease runs many short commands in turn. Each has its own outputs and log.
    runs_trials: bool = False
    # The lease shares a private network with other nodes. They all start and retry together.
    has_peer_nodes: bool = False

    @property
    def survives_restart(self) -> bool:
        """Whether the lease can continue after its provider restarts.

        A queue of trials and the network between nodes exist only in the provider's process.
        """
        return not (self.runs_trials or self.has_peer_nodes)


ROLES: dict[Role, RoleTraits] = {
    "job": RoleTraits(),
    "trials": RoleTraits(runs_trials=True),
    "node": RoleTraits(has_peer_nodes=True),
}
