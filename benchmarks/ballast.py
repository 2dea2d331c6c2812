"""Making a stopped node look as if it had a large market or a long past."""

import os
import sqlite3
from contextlib import closing

from meshpeer.peer.config.settings import NetworkSettings
from meshpeer.peer.config.settings_file import load
from meshpeer.protocol.codec import pack, unpack
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.records import Record
from meshpeer.protocol.signed import Signed, seal

RENAMED = {"jobs": ["id"], "leases": ["id", "job"], "receipts": ["lease"], "books": ["lease", "job"]}


def add_hosts(buyer, count):
    """Add copies of a real host's record. Each is signed by a new key, and has no address."""
    network = load(NetworkSettings, buyer.home / "network.toml").mesh
    with closing(sqlite3.connect(next(buyer.home.glob("networks/*/buyer/state.db")))) as db, db:
        real = unpack(Record, unpack(Signed, db.execute("SELECT record FROM records").fetchone()[0]).body)
        for number in range(count):
            offers = tuple(
                offer.model_copy(update={"price": offer.price + 997 * number}) for offer in real.offers
            )
            record = real.model_copy(update={"addrs": (), "offers": offers, "operators": ()})
            identity = Identity(os.urandom(32))
            signed = seal(network, identity, record)
            db.execute("INSERT INTO records VALUES (?, ?, 0)", (identity.id, pack(signed)))


def repeat_past(home, times):
    """Add `times` copies of every job, lease, receipt and line of the books."""
    with closing(sqlite3.connect(next(home.glob("networks/*/*/state.db")))) as db, db:
        numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < {times})"
        for name, ids in RENAMED.items():
            if columns := [row[1] for row in db.execute(f"PRAGMA table_info({name})")]:
                picked = (f"printf('z%03x', i) || substr({c}, 5)" if c in ids else c for c in columns)
                db.execute(f"{numbers} INSERT INTO {name} SELECT {', '.join(picked)} FROM n, {name}")
