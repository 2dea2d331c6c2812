import pytest

from meshpeer.ledger.database import Database, StoreFailure
from meshpeer.protocol.errors import MeshError

V1 = [["CREATE TABLE t (a)"]]


async def test_flushed_writes_survive_and_are_migrated(tmp_path):
    db = Database(path := str(tmp_path / "db"))
    db.migrate("part", V1)
    db.write("INSERT INTO t VALUES (1)")
    await db.flush()
    db.write("INSERT INTO t VALUES (2)")
    db.close()
    db = Database(path)
    db.migrate("part", [*V1, ["ALTER TABLE t ADD b DEFAULT 7"]])
    assert [tuple(row) for row in db.all("SELECT * FROM t")] == [(1, 7)]
    with pytest.raises(MeshError, match="newer meshpeer"):
        db.migrate("part", V1)


def test_a_failed_migration_changes_nothing(tmp_path):
    with pytest.raises(StoreFailure):
        Database(path := str(tmp_path / "db")).migrate("part", [*V1, ["NONSENSE"]])
    Database(path).migrate("part", V1)
    assert Database(path).one("SELECT version FROM versions")[0] == 1


def test_a_damaged_file_is_left_alone(tmp_path):
    (path := tmp_path / "db").write_bytes(b"precious" * 100)
    with pytest.raises(MeshError, match="left as it is"):
        Database(str(path))
    assert path.read_bytes() == b"precious" * 100
