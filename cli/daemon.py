"""What the two long-running processes share."""

import logging
from collections.abc import Awaitable, Callable

from meshpeer.protocol.errors import MeshError


def start_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("meshpeer").setLevel(logging.INFO)


def run_node(main: Callable[[], Awaitable[None]]) -> None:
    """Of a group of errors, raise the one that a user can act on."""
    import trio

    from meshpeer.ledger.database import StoreFailure
    from meshpeer.peer.node import first_cause

    try:
        trio.run(main)
    except BaseExceptionGroup as group:
        if (ours := group.subgroup((MeshError, StoreFailure))) is None:
            raise
        raise MeshError(str(first_cause(ours))) from None
