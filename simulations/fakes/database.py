"""The real database, in memory. It can crash its node after a given number of writes."""

from collections.abc import Callable

from meshpeer.ledger.database import Database


class SimDatabase(Database):
    def __init__(self) -> None:
        super().__init__(":memory:")
        self.dead = False  # a killed process's tasks are still unwinding, and must leave no trace
        # A countdown of writes and commits, and the function to call when it runs out.
        self.fuse: tuple[int, Callable[[], None]] | None = None
        self._written: list[int] = []
        self._stored: set[int] = set()

    def holds(self, value: bytes) -> bool:
        """Return whether exactly this value was ever committed."""
        return hash(value) in self._stored

    def _count_down(self) -> None:
        if self.fuse and not self.dead:
            left, callback = self.fuse
            if left:
                self.fuse = left - 1, callback
            else:
                self.fuse = None
                callback()

    def write(self, sql: str, *values: object) -> None:
        self._count_down()
        self._written += [hash(value) for value in values if type(value) is bytes and "records" not in sql]
        super().write(sql, *values)

    def _commit(self) -> None:
        if self._db.in_transaction and not self.dead:
            super()._commit()
            self._stored.update(self._written)
            self._written.clear()
            self._count_down()

    def crash(self) -> None:
        self._db.rollback()
        self._written.clear()
