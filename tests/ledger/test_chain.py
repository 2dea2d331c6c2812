"""One contract for the fake chain, the embedded one and anvil. MESHPEER_TEST_RPC adds a node of your own."""

import pytest
import trio
from chain_stage import REAL, Stage
from eth_account import Account
from x402 import PaymentPayload, PaymentRequirements
from x402.mechanisms.evm.batch_settlement import types
from x402.mechanisms.evm.batch_settlement.abi import BATCH_SETTLEMENT_ABI
from x402.mechanisms.evm.batch_settlement.authorizer_signer import LocalAuthorizerSigner
from x402.mechanisms.evm.batch_settlement.facilitator import BatchSettlementEvmFacilitator
from x402.mechanisms.evm.signers import FacilitatorWeb3Signer

from meshpeer.ledger.chain import ChainDown, LacksGas, OnChain, Rejected
from meshpeer.ledger.contracts import NAMES, compiled
from meshpeer.ledger.contracts.build import compile_contract
from meshpeer.ledger.eip712 import checksummed
from meshpeer.ledger.rpc import Rpc, WrongChain

ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
real_only = pytest.mark.parametrize("s", REAL, indirect=True)


@pytest.fixture(params=["fake", *REAL])
def s(request):
    return Stage(None if request.param == "fake" else request.getfixturevalue(request.param))


async def test_deposit_claim_settle_and_refund(s):
    chain = s.chain
    for amount in (300, 200):
        deposit = await s.authorize(amount)
        assert await chain.deposit(s.config, deposit) == await chain.deposit(s.config, deposit)
    await chain.claim([s.row(400, total=120)])
    await chain.claim([s.row(100), s.row(130)])  # a stale row does nothing
    assert await s.seen() == OnChain(500, 130)
    assert (await chain.unsettled(s.cold.address), await chain.balance(s.cold.address)) == (130, 0)
    await s.strangers.settle(s.cold.address)
    await chain.refund(s.config, 10**6)
    assert await s.seen() == OnChain(130, 130, refunds=1)
    assert [await chain.balance(key.address) for key in (s.payer, s.cold, s.hot)] == [870, 130, 0]
    assert await chain.unsettled(s.cold.address) == 0
    assert s.config in (await chain.openings(None)).configs


@pytest.mark.parametrize("function", ["setPaused", "setBlacklisted"])
async def test_the_issuers_blocks_are_seen_and_stop_a_payout(s, function):
    await s.chain.deposit(s.config, await s.authorize(100))
    await s.chain.claim([s.row(30)])
    assert await s.chain.token_block(s.cold.address) is None
    async with s.blocked(function):
        assert "USDC's issuer has" in await s.chain.token_block(s.cold.address)
        with pytest.raises(Rejected, match=r"paused|blacklisted"):
            await s.chain.settle(s.cold.address)
    await s.chain.settle(s.cold.address)


async def test_a_key_gives_up_its_gas(s):
    had_wei = (await s.chain.gas()).balance_wei
    sent_wei = await s.chain.send_all_gas(s.cold.address)
    assert 0.999 * had_wei < sent_wei == (await s.connect(s.cold).gas()).balance_wei <= had_wei
    assert await s.chain.send_all_gas(s.cold.address) < 0.001 * had_wei


async def test_what_the_contract_refuses(s):
    chain, used = s.chain, await s.authorize(100)
    await s.strangers.deposit(s.config, used)
    good = s.row(50).voucher
    r, low_s, v = good.signature[:32], int.from_bytes(good.signature[32:64]), good.signature[64]
    malleated = good.model_copy(update={"signature": r + (ORDER - low_s).to_bytes(32) + bytes([55 - v])})
    elsewhere = s.config.model_copy(update={"receiver": s.other.address})
    for reason, call, *arguments in [
        ("authorization is used", chain.deposit, s.config, used),
        ("invalid signature", chain.deposit, s.config, await s.authorize(100, s.other)),
        ("invalid signature", chain.deposit, elsewhere, await s.authorize(100)),
        ("is expired", chain.deposit, s.config, await s.authorize(100, for_s=-60)),
        ("amount exceeds balance", chain.deposit, s.config, await s.authorize(901)),
        ("exceeds balance", chain.claim, [s.row(50), s.row(101)]),
        ("exceeds ceiling", chain.claim, [s.row(50, total=51)]),
        ("invalid signature", chain.claim, [s.row(50, s.payer)]),
        ("refuses", chain.claim, [s.row(50)._replace(voucher=malleated)]),
        ("not authorized to claim", s.strangers.claim, [s.row(50)]),
        ("not authorized to refund", s.strangers.refund, s.config, 1),
        ("invalid channel", chain.begin_withdrawal, s.config, 1),
        ("exceeds available", s.buyers.begin_withdrawal, s.config, 101),
        ("not pending", s.buyers.finish_withdrawal, s.config),
    ]:
        with pytest.raises(Rejected, match=reason):
            await call(*arguments)
    assert (await s.seen(), await chain.balance(s.payer.address)) == (OnChain(100), 900)


async def test_a_payer_withdraws_alone_after_the_delay(s):
    await s.chain.deposit(s.config, await s.authorize(100))
    await s.buyers.begin_withdrawal(s.config, 100)
    assert abs((await s.seen()).withdrawal_s - await s.now_s()) < 5
    await s.chain.claim([s.row(30)])
    with pytest.raises(Rejected, match="delay not elapsed"):
        await s.buyers.finish_withdrawal(s.config)
    s.jump(901)
    await s.buyers.finish_withdrawal(s.config)
    assert (await s.seen(), await s.chain.balance(s.payer.address)) == (OnChain(30, 30), 970)


async def test_an_exact_payment_is_made_once(s):
    transfer = await s.transfer(70)
    assert s.chain.transferred(transfer) is None
    assert (
        await s.chain.transfer(transfer) == await s.chain.transfer(transfer) == s.chain.transferred(transfer)
    )
    with pytest.raises(Rejected, match="authorization is used"):
        await s.strangers.transfer(transfer)
    assert await s.chain.balance(s.cold.address) == 70


async def test_of_two_transfers_with_one_nonce_only_one_is_made(s):
    first = await s.transfer(70)
    second = await s.transfer(70, nonce=first.nonce, receiver=s.other.address)
    assert not await s.chain.is_used(second)
    await s.strangers.transfer(first)
    assert await s.chain.is_used(second)
    with pytest.raises(Rejected, match="authorization is used"):
        await s.chain.transfer(second)


async def test_a_key_without_gas_is_named(s):
    await s.chain.deposit(s.config, await s.authorize(100))
    if s.dev is None:
        s.contracts.wei[s.payer.address] = 0
    penniless = s.connect(s.payer)
    assert (await penniless.gas()).affordable == 0
    with pytest.raises(LacksGas, match=checksummed(s.payer.address)):
        await penniless.begin_withdrawal(s.config, 1)


@pytest.mark.parametrize("s", REAL[1:], indirect=True)
async def test_a_batch_of_100_costs_at_most_23k_gas_a_channel(s):
    configs = [s.new_config() for _ in range(100)]
    async with trio.open_nursery() as nursery:
        for config in configs:
            nursery.start_soon(s.chain.deposit, config, await s.authorize(10, config=config))
    claim = await s.chain.claim([s.row(7, config=config) for config in configs])
    assert int(s.dev.call("eth_getTransactionReceipt", claim)["gasUsed"], 16) <= 100 * 23_000
    assert set((await s.chain.read([s.id(config) for config in configs])).channels.values()) == {
        OnChain(10, 7)
    }


@real_only
def test_x402s_own_facilitator_claims_refunds_and_settles_by_signature(s):
    trio.run(s.chain.deposit, s.config, trio.run(s.authorize, 500))
    relay = FacilitatorWeb3Signer(s.other.secret.hex(), s.dev.url)
    facilitator = BatchSettlementEvmFacilitator(relay, LocalAuthorizerSigner(Account.from_key(s.hot.secret)))
    *addresses, delay, salt = s.config.model_dump().values()
    config = types.ChannelConfig(*map(checksummed, addresses), delay, "0x" + salt.hex())
    terms = PaymentRequirements(
        scheme="batch-settlement",
        network=f"eip155:{s.token.chain_id}",
        asset=config.token,
        amount="0",
        pay_to=config.receiver,
        max_timeout_seconds=60,
    )

    def signature(amount):
        return "0x" + s.row(amount).voucher.signature.hex()

    def settle(payload):
        answer = facilitator.settle(PaymentPayload(payload=payload.to_dict(), accepted=terms), terms)
        assert answer.success, answer

    settle(types.ClaimPayload([types.VoucherClaim(config, "100", signature(100), "90")]))
    voucher = types.VoucherFields("0x" + s.id().hex(), "150", signature(150))
    claims = [types.VoucherClaim(config, "150", signature(150), "150")]
    settle(types.EnrichedRefundPayload(config, voucher, "300", "0", claims))  # a multicall of both
    settle(types.SettlePayload(config.receiver, config.token))
    assert s.dev.balance(s.cold.address) == 150
    assert trio.run(s.seen) == OnChain(200, 150, refunds=1)


def test_our_contract_has_all_of_x402s_interface():
    def shapes(entries):
        def kinds(fields):
            return tuple((field["type"], kinds(field.get("components", ()))) for field in fields)

        return {(e["name"], kinds(e["inputs"]), kinds(e.get("outputs", ()))) for e in entries}

    assert shapes(BATCH_SETTLEMENT_ABI) <= shapes(compiled("channels")["abi"])


@real_only
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"chain_id": 1}, "not 1"),
        ({"name": "USDC"}, "EIP-712 name"),
        ({"address": "0x" + "12" * 20}, "lacks"),
    ],
)
async def test_the_wrong_chain_or_token_is_noticed(s, change, reason):
    s.token = s.token.model_copy(update=change)
    with pytest.raises(WrongChain, match=reason):
        await s.connect(s.hot).read([])


def test_a_dead_node_is_named_without_its_api_key():
    with pytest.raises(ChainDown, match=r"^The chain at 127.0.0.1:1 does not answer\.") as error:
        Rpc(["http://me:sekret@127.0.0.1:1/v2/sekret"]).attempt(lambda node: node.call("eth_chainId"))
    assert "sekret" not in str(error.value)


@pytest.mark.parametrize("name", NAMES)
def test_the_shipped_bytecode_matches_its_source(name):
    assert compiled(name) == compile_contract(name), "run `make contracts`"
