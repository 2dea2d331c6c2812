"""What the two long-running processes share."""

import logging
from collections.abc import Awaitable, Callable

from meshpeer.protocol.errors import MeshError


def start_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("meshpeer").setLevel(logging.INFO)


def run_node(main: Callable[[], Awaitable[None]]) -> None:
    """Errors come out of libp2p wrapped in layers of groups. Raise the one that a user can act on."""
    import trio

    from meshpeer.ledger.database import StoreFailure

    try:
        trio.run(main)
    except BaseExceptionGroup as group:
        cause: BaseException | None = group.subgroup((MeshError, StoreFailure))
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if cause is None:
            raise
        raise MeshError(str(cause)) from None
