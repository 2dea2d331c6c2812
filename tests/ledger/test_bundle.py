import copy
import json

import pytest
import trio
from scenes import PRICE, market, submit, wait

from meshpeer.ledger.bundle import Evidence, check_bundle, make_bundle
from meshpeer.protocol.codec import unpack
from meshpeer.protocol.errors import MeshError
from meshpeer.simulations.simulator import MESH, simulate


@pytest.fixture(scope="module")
def buyer():
    async def two_attempts(sim):
        buyer, first, _ = await market(sim, PRICE, PRICE + 1)
        job = submit(buyer, "echo hi; sleep 12")
        await trio.sleep(10)
        await first.crash()
        buyer.job = await wait(buyer, job)
        buyer.bundle = buyer.role.bundle(buyer.role.find(job))

    return simulate(1, two_attempts).buyers[0]


def check(bundle):
    return check_bundle(json.dumps(bundle).encode())


def edits(value):
    """Every copy of a JSON value with one field changed, dropped or added."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for changed in edits(value[key]):
                edited = copy.copy(value)
                edited[key] = changed
                yield edited
            del (edited := copy.copy(value))[key]
            yield edited
        yield value | {"extra": 1} if isinstance(value, dict) else [*value, value[-1]]
    elif isinstance(value, str):
        for at in {0, len(value) // 2, len(value) - 1}:
            yield value[:at] + ("1" if value[at] == "0" else "0") + value[at + 1 :]
        yield from {value.upper(), value + " "} - {value}
    else:
        yield from [0] if value is None else [value + 1, float(value), str(value), None]


def test_a_bundle_is_sound_and_sums_its_attempts(buyer):
    assert check(buyer.bundle)["cost"] == buyer.job.cost > 12_000
    assert [len(attempt["receipts"]) for attempt in buyer.bundle["attempts"]] == [1, 3]


def test_any_one_field_changed_fails(buyer):
    forgeries = list(edits(buyer.bundle))
    assert len(forgeries) > 250
    for forgery in forgeries:
        with pytest.raises(MeshError):
            check(forgery)


def test_the_buyers_own_signature_cannot_bless_false_evidence(buyer):
    first, second = unpack(Evidence, bytes.fromhex(buyer.bundle["evidence"])).attempts
    (r0, p0), (r1, p1), last = second.receipts

    def having(*receipts):
        return [second.model_copy(update={"receipts": receipts})]

    for attempts, reason in [
        (having((r0, p0), last), "out of order"),
        (having((r0, p1)), "countersignature"),
        (having((r0, p0), (r1, p1.model_copy(update={"voucher": p0.voucher}))), "not covered"),
        (
            having((r0, p0.model_copy(update={"voucher": p0.voucher.model_copy(update={"amount": 10**6})}))),
            "signature",
        ),
        (having(*first.receipts), "wrong peer"),
        (having() * 2, "counted twice"),
    ]:
        with pytest.raises(MeshError, match=reason):
            make_bundle(MESH, buyer.identity, buyer.job.id, attempts)


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"null", b"\xff", b"[" * 10**6, b'{"evidence": 1, "signature": 1}']
)
def test_other_files_are_not_bundles(data):
    with pytest.raises(MeshError, match="not a bundle"):
        check_bundle(data)


def test_a_repeated_key_cannot_hide_a_change(buyer):
    with pytest.raises(MeshError):
        check_bundle(('{"cost": 1, ' + json.dumps(buyer.bundle)[1:]).encode())
