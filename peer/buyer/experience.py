"""What this buyer has seen of each host. Other people's reports would be free to forge."""

from meshpeer.ledger.database import Database
from meshpeer.market.auction import Experience

MIGRATIONS = [
    [
        """CREATE TABLE hosts (
            peer TEXT PRIMARY KEY, finished INTEGER NOT NULL, failed INTEGER NOT NULL, dir TEXT)"""
    ]
]


class Experiences:
    def __init__(self, db: Database) -> None:
        db.migrate("experience", MIGRATIONS)
        self._db = db
        self._hosts: dict[str, tuple[int, int, str | None]] = {
            row["peer"]: (row["finished"], row["failed"], row["dir"]) for row in db.all("SELECT * FROM hosts")
        }

    def of(self, peer: str, folder: str | None) -> Experience:
        finished, failed, last_folder = self._hosts.get(peer, (0, 0, None))
        return Experience(finished, failed, has_data=folder is not None and folder == last_folder)

    def note(self, peer: str, *, finished: bool, folder: str | None) -> None:
        done, failed, last_folder = self._hosts.get(peer, (0, 0, None))
        self._hosts[peer] = (
            (done + 1, failed, folder or last_folder) if finished else (done, failed + 1, None)
        )
        self._db.write("INSERT OR REPLACE INTO hosts VALUES (?, ?, ?, ?)", peer, *self._hosts[peer])
