"""SQLite with versioned schemas and grouped, durable commits."""

import sqlite3
from collections.abc import Callable, Sequence
from typing import Any

import trio

from meshpeer.protocol.errors import MeshError

# The steps that lead to version 1, to version 2, and so on.
Migrations = Sequence[Sequence[str | Callable[["Database"], None]]]


class StoreFailure(Exception):
    """A write failed, so memory and disk may disagree, and the node must stop.

    It is not a MeshError, so that no handler catches it.
    """


class Database:
    """Writes gather in one open transaction; `flush` makes them durable.

    Writes with no await between them are therefore atomic. Flush before sending anything signed.
    """

    def __init__(self, path: str) -> None:
        try:
            self._db = sqlite3.connect(path)
            self._db.row_factory = sqlite3.Row
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                "CREATE TABLE IF NOT EXISTS versions (part TEXT PRIMARY KEY, version INTEGER NOT NULL);"
            )
        except sqlite3.Error as error:
            raise MeshError(f"Cannot open {path}: {error}. It was left as it is.") from None

    def migrate(self, part: str, migrations: Migrations) -> None:
        row = self.one("SELECT version FROM versions WHERE part = ?", part)
        version = row["version"] if row else 0
        if version > len(migrations):
            raise MeshError(f"The stored {part} data is from a newer meshpeer. Upgrade to open it.")
        if version == len(migrations):
            return
        self.write("INSERT OR REPLACE INTO versions VALUES (?, ?)", part, len(migrations))
        for migration in migrations[version:]:
            for step in migration:
                if isinstance(step, str):
                    self.write(step)
                else:
                    step(self)
        self._commit()

    def write(self, sql: str, *values: object) -> None:
        try:
            self._db.execute(sql, values)
        except sqlite3.Error as error:
            self._db.close()  # so that no other task commits half of a change
            raise StoreFailure(f"Cannot write the ledger: {error}") from error

    async def flush(self) -> None:
        await trio.lowlevel.cancel_shielded_checkpoint()  # lets other tasks join this commit
        self._commit()

    def _commit(self) -> None:
        try:
            self._db.commit()
        except sqlite3.Error as error:
            self._db.close()
            raise StoreFailure(f"Cannot write the ledger: {error}") from error

    def all(self, sql: str, *values: object) -> list[Any]:
        return self._db.execute(sql, values).fetchall()

    def one(self, sql: str, *values: object) -> Any:
        return self._db.execute(sql, values).fetchone()

    def close(self) -> None:
        """Close the database. Writes that were not flushed are dropped, as in a crash."""
        self._db.close()
