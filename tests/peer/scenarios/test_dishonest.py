"""Peers that lie. Each is refused, loses its counterpart no more than promised, and the node carries on."""

from pathlib import Path

import pytest
import trio
from scenes import PRICE, held, market, run, scene, signed, submit, tamper, wait

from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.vouchers import sign_voucher
from meshpeer.peer.messaging.link import Links
from meshpeer.protocol import limits
from meshpeer.protocol.codec import pack, unpack
from meshpeer.protocol.errors import Refused
from meshpeer.protocol.identity import Identity
from meshpeer.protocol.leases import Award, Bid, Receipt
from meshpeer.protocol.messages import (
    AwardMessage,
    BidMessage,
    Chunk,
    Close,
    Done,
    Fund,
    Heartbeat,
    Output,
    Payment,
    ReceiptMessage,
    Resume,
    Start,
    Started,
    Stop,
)
from meshpeer.protocol.records import Benchmark, Contact, Record
from meshpeer.protocol.signed import Mesh, seal
from meshpeer.simulations.simulator import MESH

MALLORY = Identity(b"m" * 32)
ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141


def resign(identity, model, envelope, mesh=MESH, **changes):
    statement = unpack(model, envelope.body)
    changes = {key: new(getattr(statement, key)) if callable(new) else new for key, new in changes.items()}
    return seal(mesh, identity, statement.model_copy(update=changes))


def forge(envelope):
    return envelope.model_copy(update={"signature": bytes(64)})


def offering(**changes):
    return lambda host, bid: [
        BidMessage(bid=resign(host, Bid, bid, offer=lambda o: o.model_copy(update=changes)))
    ]


BAD_BIDS = {
    "forged": lambda host, bid: [BidMessage(bid=forge(bid))],
    "wrong peer": lambda host, bid: [BidMessage(bid=resign(MALLORY, Bid, bid))],
    "another network": lambda host, bid: [BidMessage(bid=resign(host, Bid, bid, Mesh(name="other")))],
    "replayed": lambda host, bid: [BidMessage(bid=resign(host, Bid, bid, nonce=bytes(16)))],
    "expired": lambda host, bid: [BidMessage(bid=resign(host, Bid, bid, expires_ms=lambda ms: ms - 9_999))],
    "above your maximum": offering(price=3 * PRICE),
    "less speed than its record": offering(benchmark=Benchmark(backend="numpy", ops_per_s=10**6)),
    "another number of GPUs": offering(count=2),
    "over the limit": lambda host, bid: [bytes(limits.FRAME_BYTES + 1)],
    "a bid over": lambda host, bid: [BidMessage(bid=bid.model_copy(update={"body": bytes(16_000)}))],
    "malformed data": lambda host, bid: [b"\x91" * 5000],
    "malformed bid": lambda host, bid: [BidMessage(bid=resign(host, Bid, bid, nonce=b"short"))],
    "unexpected": lambda host, bid: [Done()],
}


@pytest.mark.parametrize("lie", BAD_BIDS)
@scene
async def test_a_bad_bid_loses(sim, lie):
    buyer, liar, honest = await market(sim, PRICE, 2 * PRICE)
    tamper(sim, liar, BidMessage, lambda quote: BAD_BIDS[lie](liar.identity, quote.bid))
    job = await run(buyer, "echo hi", max_price=2 * PRICE)
    assert (job.state, [attempt.provider for attempt in job.attempts]) == ("succeeded", [honest.id])
    tamper(sim, honest, BidMessage, lambda quote: [])
    assert lie in (await run(buyer, "echo hi", max_price=2 * PRICE)).reason


def billing(**changes):
    return lambda host, receipt: [ReceiptMessage(receipt=resign(host, Receipt, receipt, **changes))]


BAD_RECEIPTS = {
    "forged": (0, lambda host, receipt: [ReceiptMessage(receipt=forge(receipt))]),
    "replayed": (5000, lambda host, receipt: [ReceiptMessage(receipt=receipt)] * 2),
    "out of order": (0, billing(previous=bytes(32))),
    "another lease": (0, billing(lease="0" * 32)),
    "not the agreed price": (0, billing(amount=lambda amount: amount + 1)),
    "a receipt for 10.0 s, after 5.0 s": (0, billing(billed_ms=10_000, amount=10_000)),
    "beyond the award": (0, billing(billed_ms=900_000, amount=900_000)),
    "malformed receipt": (0, billing(amount=-1)),
    "over the limit": (0, lambda host, receipt: [bytes(limits.FRAME_BYTES + 1)]),
}


@pytest.mark.parametrize("lie", BAD_RECEIPTS)
@scene
async def test_a_bad_receipt_is_not_paid_and_the_job_moves(sim, lie):
    buyer, liar, honest = await market(sim, PRICE, PRICE + 1)
    owed, change = BAD_RECEIPTS[lie]
    tamper(sim, liar, ReceiptMessage, lambda bill: change(liar.identity, bill.receipt))
    job = await run(buyer, "sleep 12", budget=100_000)
    cheated, finished = job.attempts
    assert lie in cheated.reason
    assert (cheated.cost, held(liar)) == (owed, owed)
    assert (job.state, finished.provider, signed(buyer)) == ("succeeded", honest.id, job.cost)
    assert liar.role.inventory.holders == {}


@scene
async def test_time_before_the_reported_start_is_not_paid(sim):
    buyer, liar = await market(sim)
    tamper(sim, liar, Started, lambda started: [])
    tamper(sim, liar, Heartbeat, lambda heartbeat: [])
    tamper(sim, liar, ReceiptMessage, lambda bill: [Started(), bill])
    job = await run(buyer, "sleep 12", retries=0)
    assert (job.state, signed(buyer)) == ("failed", 0)
    assert "a receipt for 5.0 s, after 0.0 s" in job.reason


@scene
async def test_a_receipt_slightly_ahead_waits_for_the_buyers_clock(sim):
    buyer, host = await market(sim)
    tamper(
        sim,
        host,
        ReceiptMessage,
        lambda bill: billing(billed_ms=2500, amount=2500)(host.identity, bill.receipt),
    )
    job = await run(buyer, "sleep 1")
    assert (
        job.ended_ms - buyer.role.ledger.leases_of(job.id)[0].started_ms >= job.attempts[0].billed_ms == 2500
    )


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        (Output, lambda output: [], "the logs are not those in the receipt"),
        (Chunk, lambda chunk: [Chunk(data=chunk.data.replace(b"weights", b"garbage"))], "match its hash"),
        (
            Chunk,
            lambda chunk: [Chunk(data=chunk.data.replace(b"model", b"../mo"))],
            "not those in the receipt",
        ),
    ],
)
@scene
async def test_a_result_that_differs_from_its_receipt_is_refused(sim, kind, change, reason):
    buyer, liar = await market(sim)
    buyer.files.data[Path("/in/w")] = b"weights"
    tamper(sim, liar, kind, change)
    job = await run(buyer, "echo hi; cp w $MESH_OUTPUT/model", dir="/in", out="/out", retries=0)
    assert job.state == "failed"
    assert reason in job.reason
    assert buyer.files.under(Path("/out")) == {}


def vouching(change):
    return lambda buyer, pay: [pay.model_copy(update={"voucher": change(buyer.authorizer, pay.voucher)})]


def high_s(key, voucher):
    r, s, v = voucher.signature[:32], int.from_bytes(voucher.signature[32:64]), voucher.signature[64]
    return voucher.model_copy(update={"signature": r + (ORDER - s).to_bytes(32) + bytes([55 - v])})


BAD_PAYMENTS = {
    "none": lambda buyer, pay: [],
    "no voucher": vouching(lambda key, v: None),
    "forged": vouching(lambda key, v: sign_voucher(31337, EvmKey(b"m" * 32), v.channel, v.amount)),
    "another chain": vouching(lambda key, v: sign_voucher(1, key, v.channel, v.amount)),
    "another channel": vouching(lambda key, v: sign_voucher(31337, key, bytes(32), v.amount)),
    "too little": vouching(lambda key, v: sign_voucher(31337, key, v.channel, 4_999)),
    "above the balance": vouching(lambda key, v: sign_voucher(31337, key, v.channel, 10**12)),
    "high s": vouching(high_s),
    "malformed": vouching(lambda key, v: v.model_copy(update={"signature": v.signature[:64]})),
    "forged countersignature": lambda buyer, pay: [pay.model_copy(update={"countersignature": bytes(64)})],
}


@pytest.mark.parametrize("lie", BAD_PAYMENTS)
@scene
async def test_a_bad_payment_buys_no_more_than_the_credit(sim, lie):
    liar, honest, host = await market(sim, buyers=2)
    tamper(sim, liar, Payment, lambda payment: BAD_PAYMENTS[lie](liar, payment))
    assert (await run(liar, "sleep 1000", retries=0)).state == "failed"
    assert held(host) == 0
    assert host.runtime.jobs[0].worked_s <= 15.002
    assert (await run(honest, "sleep 1", gpu="h100:2")).state == "succeeded"


@scene
async def test_a_replayed_voucher_pays_once(sim):
    liar, host = await market(sim)
    seen = []
    tamper(
        sim,
        liar,
        Payment,
        lambda pay: seen.append(pay) or [pay.model_copy(update={"voucher": seen[0].voucher})],
    )
    assert "old, or for too little" in (await run(liar, "sleep 1000", retries=0)).reason
    assert held(host) == 5000


@scene
async def test_a_replayed_or_stolen_award_is_refused(sim):
    buyer, thief, host = await market(sim, buyers=2)
    await run(buyer, "echo warm")
    sent = []
    tamper(sim, buyer, AwardMessage, lambda awarded: sent.append(awarded) or [awarded])
    job = submit(buyer, "sleep 3")
    await trio.sleep(1)
    (awarded,), lease = sent, buyer.role.ledger.leases_of(job)[0].terms
    own_bid = resign(buyer.identity, Bid, lease.award.bid, nonce=bytes(16))
    for sender, request, reason in [
        (buyer, awarded, "already awarded"),
        (buyer, AwardMessage(award=forge(awarded.award)), "forged"),
        (
            buyer,
            AwardMessage(award=resign(buyer.identity, Award, awarded.award, bid=own_bid)),
            "between other peers",
        ),
        (
            buyer,
            AwardMessage(award=resign(buyer.identity, Award, awarded.award, channel=None)),
            "has a channel if",
        ),
        (thief, awarded, "between other peers"),
        (thief, AwardMessage(award=resign(thief.identity, Award, awarded.award)), "another buyer"),
        (thief, Resume(lease=lease.lease, outputs_seen=0, receipts_seen=0), "no longer has the lease"),
        (thief, Close(config=lease.award.channel, voucher=None), "no such channel"),
    ]:
        with pytest.raises(Refused, match=reason):
            await Links(sender.network).request(Contact(host.id, ()), request, Done)
    assert (await wait(buyer, job)).state == "succeeded"
    await trio.sleep(10)
    with pytest.raises(Refused, match="expired"):
        await Links(buyer.network).request(Contact(host.id, ()), awarded, Done)
    assert len(host.runtime.jobs) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"receiver": "0x" + "11" * 20},
        {"token": "0x" + "11" * 20},
        {"payer_authorizer": "0x" + "00" * 20},
        {"receiver_authorizer": "0x" + "11" * 20},
        {"withdraw_delay": 900},
    ],
)
@scene
async def test_a_channel_that_would_not_pay_the_host_is_refused(sim, change):
    liar, host = await market(sim)
    alter = {"channel": lambda channel: channel.model_copy(update=change)}
    tamper(
        sim,
        liar,
        AwardMessage,
        lambda awarded: [AwardMessage(award=resign(liar.identity, Award, awarded.award, **alter))],
    )
    assert "not on this host's terms" in (await run(liar, "echo hi")).reason
    assert host.runtime.jobs == []


@scene
async def test_an_award_that_is_never_used_frees_its_gpus(sim):
    idler, honest, host = await market(sim, gpus="h100", buyers=2)
    tamper(sim, idler, Start, lambda start: [])
    submit(idler, "sleep 1", retries=0)
    await trio.sleep(5)
    assert len(host.role.inventory.holders) == 1
    assert (await run(honest, "echo hi")).state == "succeeded"
    assert trio.current_time() < limits.FUNDING_S + 10


@scene
async def test_a_host_cannot_gather_deposit_authorizations(sim):
    buyer, host = await market(sim)
    deposits = set()
    tamper(sim, buyer, Fund, lambda f: deposits.add(f.deposit) or [f.model_copy(update={"balance_after": 0})])
    job = await run(buyer, "echo hi")
    assert "the host did not submit the deposit" in job.reason
    assert (len(job.attempts), len(deposits), host.runtime.jobs) == (5, 1, [])


@scene
async def test_only_a_newer_sound_record_replaces_a_known_one(sim):
    buyer, host = await market(sim)
    directory, now_ms = buyer.role.discovery.directory, buyer.clock.now_ms()
    known = directory.listings[host.id].signed

    def newer(**changes):
        return resign(host.identity, Record, known, **{"sequence": lambda n: n + 1, "offers": ()} | changes)

    oversized = known.model_copy(update={"body": bytes(limits.SIGNED_BYTES + 1)})
    for bad in [
        forge(newer()),
        newer(sequence=lambda n: n - 1),
        newer(expires_ms=now_ms),
        newer(expires_ms=now_ms + 2 * limits.RECORD_LIFE_MS),
        newer(addrs=("\x1b[2J",)),
        newer(mesh=Mesh(name="other")),
        oversized,
    ]:
        directory.receive_record(pack(bad))
    directory.receive_record(b"\xc1")
    assert directory.listings[host.id].signed == known
    directory.receive_record(pack(newer()))
    directory.receive_record(pack(known))
    assert directory.selling() == []


@scene
async def test_a_host_that_ignores_a_cancel_is_paid_no_further(sim):
    buyer, _ = await market(sim)
    tamper(sim, buyer, Stop, lambda stop: [])
    job = submit(buyer, "echo x; sleep 9;" * 500 + "exit 0")
    await trio.sleep(10)
    await buyer.role.cancel(job)
    assert trio.current_time() < 25
    assert signed(buyer) <= 10_000


@scene
async def test_a_host_that_chatters_and_never_bills_loses_the_job(sim):
    buyer, liar = await market(sim)
    liar.role.policy.__dict__["hold_ms"] = 10**9
    tamper(sim, liar, ReceiptMessage, lambda bill: [Output(stream=1, data=b".")])
    assert "an hour went by" in (await run(buyer, "sleep 9999", retries=0)).reason
