"""What a lease is for. Its award names the role, and both sides ask this table what follows from that."""

from typing import Literal, NamedTuple

Role = Literal["job", "trials", "node"]


class RoleTraits(NamedTuple):
    runs_trials: bool = False  # many short commands in turn, each with outputs and a log of its own
    has_peer_nodes: bool = False  # it shares a private network with them, and they start and retry together

    @property
    def survives_restart(self) -> bool:
        """A queue of trials, and the network between nodes, live in the provider's process."""
        return not (self.runs_trials or self.has_peer_nodes)


ROLES: dict[Role, RoleTraits] = {
    "job": RoleTraits(),
    "trials": RoleTraits(runs_trials=True),
    "node": RoleTraits(has_peer_nodes=True),
}
