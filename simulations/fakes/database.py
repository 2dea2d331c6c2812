"""The real store, in memory, with a fuse."""

from collections.abc import Callable

from meshpeer.ledger.database import Database


class SimDatabase(Database):
    def __init__(self) -> None:
        super().__init__(":memory:")
        self.dead = False  # a killed process's tasks are still unwinding, and must leave no trace
        self.fuse: tuple[int, Callable[[], None]] | None = None  # the writes and commits left, and what then
        self._written: list[int] = []
        self._stored: set[int] = set()

    def holds(self, value: bytes) -> bool:
        """Whether that very value was ever committed."""
        return hash(value) in self._stored

    def _burn(self) -> None:
        if self.fuse and not self.dead:
            left, blow = self.fuse
            self.fuse = (left - 1, blow) if left else None
            if not left:
                blow()

    def write(self, sql: str, *values: object) -> None:
        self._burn()
        self._written += [hash(value) for value in values if type(value) is bytes and "records" not in sql]
        super().write(sql, *values)

    def _commit(self) -> None:
        if self._db.in_transaction and not self.dead:
            super()._commit()
            self._stored.update(self._written)
            self._written.clear()
            self._burn()

    def crash(self) -> None:
        self._db.rollback()
        self._written.clear()
