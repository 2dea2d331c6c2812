"""One contract for the fake chain, the embedded one and anvil."""

import os
from types import SimpleNamespace

import pytest
from x402.mechanisms.evm.batch_settlement.abi import BATCH_SETTLEMENT_ABI

from meshpeer.ledger.chain import OnChain
from meshpeer.ledger.contracts import NAMES, compiled
from meshpeer.ledger.contracts.build import compile_contract
from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.evm import EvmChain, as_tuple
from meshpeer.ledger.vouchers import CHANNELS, channel_id, sign_deposit, sign_voucher
from meshpeer.protocol.deals import ChannelConfig
from meshpeer.protocol.errors import ChainError
from meshpeer.simulations.fakes.chain import SimChain, SimContracts
from meshpeer.simulations.simulator import TOKEN

ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
real_only = pytest.mark.parametrize("stage", ["embedded", "anvil"], indirect=True)


@pytest.fixture(params=["fake", "embedded", "anvil"])
def stage(request):
    s = SimpleNamespace(
        **{name: EvmKey(os.urandom(32)) for name in ("payer", "agent", "cold", "hot", "other")}
    )
    if request.param == "fake":
        contracts = SimContracts(TOKEN, block_s=0)
        contracts.balances[s.payer.address] = 1000
        s.chain, s.strangers = (SimChain(contracts, key.address) for key in (s.hot, s.other))
    else:
        s.dev = request.getfixturevalue(request.param)
        s.dev.install()
        s.dev.mint(s.payer.address, 1000)
        for key in (s.hot, s.other, s.agent):  # the payer never holds gas
            s.dev.give_gas(key.address)
        s.chain, s.strangers = (EvmChain(s.dev.url, TOKEN, key) for key in (s.hot, s.other))
    s.config = ChannelConfig(
        payer=s.payer.address,
        payer_authorizer=s.agent.address,
        receiver=s.cold.address,
        receiver_authorizer=s.hot.address,
        token=TOKEN.address,
        withdraw_delay=900,
        salt=os.urandom(32),
    )
    s.id = channel_id(TOKEN.chain_id, s.config)
    s.row = lambda amount, key=s.agent: (s.config, sign_voucher(TOKEN.chain_id, key, s.id, amount))
    return s


async def authorize(s, amount, key=None, for_s=3600):
    return sign_deposit(
        TOKEN, key or s.payer, s.config, amount, await s.chain.time_s() + for_s, os.urandom(32)
    )


async def test_deposit_claim_settle_and_refund(stage):
    s, chain = stage, stage.chain
    for amount in (300, 200):
        await chain.deposit(s.config, await authorize(s, amount))
    await chain.claim([s.row(120)])
    await chain.claim([s.row(100), s.row(130)])  # a stale row does nothing
    assert await chain.channel(s.id) == OnChain(500, 130, False)
    assert (await chain.unsettled(s.cold.address), await chain.balance(s.cold.address)) == (130, 0)
    await s.strangers.settle(s.cold.address)
    await chain.refund(s.config, 10**6)
    assert await chain.channel(s.id) == OnChain(130, 130, False)
    assert [await chain.balance(key.address) for key in (s.payer, s.cold, s.hot)] == [870, 130, 0]
    assert await chain.unsettled(s.cold.address) == 0


async def test_what_the_contract_refuses(stage):
    s, chain = stage, stage.chain
    used = await authorize(s, 100)
    await chain.deposit(s.config, used)
    config, good = s.row(50)
    r, low_s, v = good.signature[:32], int.from_bytes(good.signature[32:64]), good.signature[64]
    malleated = good.model_copy(update={"signature": r + (ORDER - low_s).to_bytes(32) + bytes([55 - v])})
    elsewhere = s.config.model_copy(update={"receiver": s.other.address})
    for reason, call, *arguments in [
        ("authorization used", chain.deposit, s.config, used),
        ("bad signature", chain.deposit, s.config, await authorize(s, 100, s.other)),
        ("bad signature", chain.deposit, elsewhere, await authorize(s, 100)),
        ("out of date", chain.deposit, s.config, await authorize(s, 100, for_s=-60)),
        ("balance too low", chain.deposit, s.config, await authorize(s, 901)),
        ("exceeds balance", chain.claim, [s.row(50), s.row(101)]),
        ("bad signature", chain.claim, [s.row(50, s.payer)]),
        ("bad signature", chain.claim, [(config, malleated)]),
        ("not the receiver", s.strangers.claim, [s.row(50)]),
        ("not the receiver", s.strangers.refund, s.config, 1),
    ]:
        with pytest.raises(ChainError, match=reason):
            await call(*arguments)
    assert (await chain.channel(s.id), await chain.balance(s.payer.address)) == (OnChain(100, 0, False), 900)


@real_only
async def test_a_payer_withdraws_alone_after_the_delay(stage):
    s, node = stage, stage.dev.node
    await s.chain.check()
    await s.chain.deposit(s.config, await authorize(s, 100))
    contract = node.web3.eth.contract(CHANNELS, abi=BATCH_SETTLEMENT_ABI).functions  # x402's own ABI
    assert contract.getChannelId(as_tuple(s.config)).call() == s.id
    node.transact(s.agent, contract.initiateWithdraw(as_tuple(s.config), 100))
    assert (await s.chain.channel(s.id)).withdrawing
    await s.chain.claim([s.row(30)])
    with pytest.raises(ChainError, match="too early"):
        node.attempt(lambda: node.transact(s.agent, contract.finalizeWithdraw(as_tuple(s.config))))
    s.dev.command("evm_increaseTime", 901)
    s.dev.command("evm_mine")
    node.transact(s.agent, contract.finalizeWithdraw(as_tuple(s.config)))
    assert (await s.chain.channel(s.id), await s.chain.balance(s.payer.address)) == (
        OnChain(30, 30, False),
        970,
    )


@real_only
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"chain_id": 1}, "not 1"),
        ({"name": "USDC"}, "EIP-712 name"),
        ({"address": "0x" + "12" * 20}, "lacks"),
    ],
)
async def test_the_wrong_chain_or_token_is_noticed(stage, change, reason):
    with pytest.raises(ChainError, match=reason):
        await EvmChain(stage.dev.url, TOKEN.model_copy(update=change), stage.hot).check()


async def test_a_dead_node_is_named_without_its_api_key():
    with pytest.raises(ChainError) as error:
        await EvmChain("http://127.0.0.1:1/v2/sekret", TOKEN, EvmKey(b"k" * 32)).time_s()
    assert str(error.value) == "The chain at 127.0.0.1:1 does not answer. Is its node running?"


@pytest.mark.parametrize("name", NAMES)
def test_the_shipped_bytecode_matches_its_source(name):
    assert compiled(name) == compile_contract(name), "run `make contracts`"
