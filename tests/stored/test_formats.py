"""Each folder here was written by a released version, from the simulator's seeded keys. Never edit one."""

import json
import shutil
from pathlib import Path

import pytest
from scenes import held, market, run, scene, signed, view

from meshpeer.ledger.bundle import check_bundle
from meshpeer.peer.config.keys import load_keys
from meshpeer.peer.folders.snapshot import split
from meshpeer.peer.runtimes.browser.accounts import Accounts
from meshpeer.protocol.log_frames import STDOUT, read_frames
from meshpeer.simulations.fakes.database import SimDatabase
from meshpeer.simulations.simulator import MESH

pytestmark = pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("v*")), ids=lambda p: p.name
)


def test_keys_logs_and_bundles_open(release, tmp_path):
    Path(shutil.copy(release / "keys.json", tmp_path)).chmod(0o600)
    assert (
        load_keys(tmp_path, MESH).identity.id == check_bundle((release / "bundle.json").read_bytes())["buyer"]
    )
    with (release / "log").open("rb") as log:
        assert [data for kind, data in read_frames(log.read) if kind == STDOUT] == [b"hi\n"]


@scene
async def test_jobs_and_ledgers_open_whole(sim, release):
    bundle, nodes = json.loads((release / "bundle.json").read_bytes()), await market(sim)
    for node, name in zip(nodes, ("buyer", "provider"), strict=True):
        await node.crash()
        node.db = SimDatabase()
        node.db._db.executescript("DROP TABLE versions;" + (release / f"{name}.sql").read_text())
    sim.contracts.reachable = False  # this chain never saw that channel
    buyer, host = [await node.start() for node in nodes]
    job = view(buyer, bundle["job"])
    assert (job.state, job.budget, job.cost) == ("succeeded", 10**6, bundle["cost"])
    assert bundle["cost"] <= held(host) == signed(buyer)
    others = [each for each in buyer.role.store.recent(9) if each.id != job.id and not each.spec.parallel]
    saved = [(view(buyer, j.id).cost, buyer.role.store.manifest(j.id, "checkpoint").size) for j in others]
    assert saved == ([] if release.name == "v1" else [(17537, 2)])  # a prepaid job that was cancelled
    for snapshot in (buyer.role.store.manifest(each.id, "checkpoint") for each in others):
        assert [entry.path for entry in split(snapshot).checkpoint.files] == [b"model", b"optimiser"]
    if release.name >= "v4":
        (sweep,), team = buyer.role.store.recent(9, "ana"), buyer.role.team
        assert [trial.result.state for trial in buyer.role.trials.all(sweep.id)] == ["succeeded"] * 2
        assert 0 < 5 * 10**6 - team.left(team.holder("digest").name) == view(buyer, sweep.id).cost
        (lent,) = Accounts(host.role.system, None, None).all()
        assert (lent.address, lent.pending, lent.owed) == ("0x" + "11" * 20, 400, 800)
    assert buyer.role.bundle(buyer.role.find(job.id))["attempts"] == bundle["attempts"]
    assert [entry.path for entry in buyer.role.store.manifest(job.id, "outputs").entries] == [b"b"]
    assert (await run(buyer, "sleep 1")).state == "succeeded"
