"""Transfers on a real link that is slow, and cut."""

import os
import time
from pathlib import Path

from internet import Internet
from support import eventually

SIZE = 8 * 10**6
RECEIVED, SENT = 1, 9  # columns of /proc/net/dev


def test_an_upload_and_a_download_each_go_on_from_where_they_were_cut(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/data").write_bytes(data := os.urandom(SIZE))
    with Internet() as internet:
        buyer, host = internet.market(round_trip_ms=20, mbit_s=40)

        def crossed(column):
            lines = Path(f"/proc/{host.machine.pid}/net/dev").read_text().splitlines()
            return int(next(line for line in lines if "wan:" in line).split()[column])

        script = "(echo new; cat data) > $MESH_OUTPUT/data"
        job = buyer.detach("--dir", tmp_path / "in", "--out", tmp_path / "out", "--", "sh", "-c", script)
        for column in (RECEIVED, SENT):
            eventually(lambda: crossed(column) > 0.7 * SIZE, 40)  # noqa: B023
            internet.reset_connections()
            time.sleep(0.3)
            internet.heal()
        assert len(buyer.json("wait", job)["attempts"]) == 1
        assert (tmp_path / "out/data").read_bytes() == b"new\n" + data
        assert max(crossed(RECEIVED), crossed(SENT)) < 1.5 * SIZE
