"""Which environments a host has, for whom, and which of them it removes."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from meshpeer.peer.interfaces.runtime import EnvironmentStore
from meshpeer.peer.interfaces.system import System

MIGRATIONS = [
    [
        # The state is "unusable" until the build succeeds, "built" until that is on disk, and then "safe".
        """CREATE TABLE environments (
            name TEXT PRIMARY KEY, buyer TEXT NOT NULL, tag BLOB NOT NULL, base TEXT NOT NULL,
            state TEXT NOT NULL, size_bytes INTEGER NOT NULL, build_ms INTEGER NOT NULL,
            used_ms INTEGER NOT NULL)""",
        "CREATE INDEX environments_of_buyer ON environments (buyer, tag)",
        "CREATE TABLE environment_uses (lease TEXT PRIMARY KEY, name TEXT NOT NULL)",
    ]
]
KEEP_UNUSED_MS = 30 * 86_400_000


class Key(NamedTuple):
    """Two jobs share an environment only if all of this is equal."""

    buyer: str
    tag: bytes  # from `Recipe.tag`
    base: str  # the exact image or Python, the GPU's model and its driver


class EnvironmentCache:
    def __init__(self, system: System, root: Path) -> None:
        self._system = system
        self._db = system.db
        self._root = root
        self._db.migrate("environments", MIGRATIONS)
        # A power cut may have lost some of their files.
        self._db.write("UPDATE environments SET state = 'unusable' WHERE state = 'built'")

    @property
    def size_bytes(self) -> int:
        return int(self._db.one("SELECT total(size_bytes) FROM environments")[0])

    def saved_ms(self, buyer: str, tag: bytes) -> int:
        """Return how long the buyer's environment took to build, or 0 if we do not have it."""
        sql = "SELECT max(build_ms) FROM environments WHERE buyer = ? AND tag = ? AND state != 'unusable'"
        return self._db.one(sql, buyer, tag)[0] or 0

    def take(self, key: Key, lease: str) -> Path | None:
        """Return the folder of a built environment, which then stays for as long as the lease does."""
        sql = "SELECT name FROM environments WHERE (buyer, tag, base) = (?, ?, ?) AND state != 'unusable'"
        row = self._db.one(sql, *key)
        return self._use(row["name"], lease) if row else None

    async def begin(self, key: Key, lease: str) -> Path:
        """Return a new folder to build in. It is recorded first, so that a crash cannot leave it unknown."""
        name = self._system.clock.random(16).hex()
        self._db.write("INSERT INTO environments VALUES (?, ?, ?, ?, 'unusable', 0, 0, 0)", name, *key)
        folder = self._use(name, lease)
        await self._db.flush()
        self._system.files.make_folder(folder / "src")
        return folder

    def _use(self, name: str, lease: str) -> Path:
        self._db.write("INSERT OR REPLACE INTO environment_uses VALUES (?, ?)", lease, name)
        self._db.write(
            "UPDATE environments SET used_ms = ? WHERE name = ?", self._system.clock.now_ms(), name
        )
        return self._root / name

    async def flush(self) -> None:
        await self._db.flush()

    def mark_built(self, folder: Path, size_bytes: int, build_ms: int) -> None:
        sql = "UPDATE environments SET state = 'built', size_bytes = ?, build_ms = ? WHERE name = ?"
        self._db.write(sql, size_bytes, max(build_ms, 1), folder.name)

    async def make_safe(self, folder: Path) -> None:
        """Let a built environment outlive the provider. No job waits for this, which can take seconds."""
        await self._system.files.sync()
        sql = "UPDATE environments SET state = 'safe' WHERE name = ? AND state = 'built'"
        self._db.write(sql, folder.name)
        await self._db.flush()

    def mark_unusable(self, folder: Path) -> None:
        self._db.write("UPDATE environments SET state = 'unusable' WHERE name = ?", folder.name)

    async def tidy(self, store: EnvironmentStore, leases: Container[str], quota_bytes: int) -> None:
        """Remove what is unusable or long unused, and then the least recently used down to the quota."""
        for name in self._choose_evictions(leases, quota_bytes):
            await store.forget(self._root / name)
            await self._system.files.remove(self._root / name)
            self._db.write("DELETE FROM environments WHERE name = ?", name)
        await self._db.flush()

    def _choose_evictions(self, leases: Container[str], quota_bytes: int) -> list[str]:
        """They are marked at once, so that no job takes one while the others are being removed."""
        in_use = set()
        for lease, name in self._db.all("SELECT lease, name FROM environment_uses"):
            if lease in leases:
                in_use.add(name)
            else:
                self._db.write("DELETE FROM environment_uses WHERE lease = ?", lease)
        oldest_ms = self._system.clock.now_ms() - KEEP_UNUSED_MS
        rows = self._db.all("SELECT * FROM environments ORDER BY used_ms DESC")
        room_bytes = quota_bytes - sum(row["size_bytes"] for row in rows if row["name"] in in_use)
        evicted = []
        for row in rows:
            if row["name"] in in_use:
                continue
            if row["state"] == "unusable" or row["used_ms"] < oldest_ms or row["size_bytes"] > room_bytes:
                self.mark_unusable(self._root / row["name"])
                evicted.append(row["name"])
            else:
                room_bytes -= row["size_bytes"]
        return evicted
