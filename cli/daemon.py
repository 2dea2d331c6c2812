"""What the two long-running processes share."""

import json
import logging
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from meshpeer.protocol.errors import MeshError


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {
            "time": time,
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return json.dumps(
            line | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {})
        )


def start_logging(form: str) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("meshpeer").setLevel(logging.INFO)
    if form == "json":
        logging.root.handlers[0].setFormatter(JsonLines())
        logging.captureWarnings(True)


def run_node(main: Callable[[], Awaitable[None]]) -> None:
    """Of a group of errors, raise the one that a user can act on."""
    import trio

    from meshpeer.ledger.database import StoreFailure
    from meshpeer.peer.node.adapters import first_cause

    try:
        trio.run(main)
    except BaseExceptionGroup as group:
        if (ours := group.subgroup((MeshError, StoreFailure))) is None:
            raise
        raise MeshError(str(first_cause(ours))) from None
