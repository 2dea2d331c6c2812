"""Transactions on a node that mines only when told to, reorganises, and fails."""

from types import SimpleNamespace

import pytest
import trio
from chain_stage import Stage
from rpc_proxy import Proxy

from meshpeer.ledger import log_search, outbox, rpc
from meshpeer.ledger.accounts import Account
from meshpeer.ledger.chain import ChainDown, LacksGas, OnChain, Unsuccessful
from meshpeer.ledger.channel_sync import ChannelSync
from meshpeer.ledger.database import Database
from meshpeer.ledger.outbox import GAS_PRICE_ORACLE
from meshpeer.ledger.store import Ledger
from meshpeer.ledger.vouchers import CHANNELS
from meshpeer.peer.buyer.payments import recovery
from meshpeer.peer.buyer.payments.wallet import Wallet
from meshpeer.peer.node.adapters import SystemClock
from meshpeer.peer.provider.payments.chain_watcher import ChainWatcher
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.signed import Mesh

GWEI = 10**9


@pytest.fixture
def s(own_anvil, monkeypatch):
    monkeypatch.setattr(outbox, "SLOWEST_POLL_S", 0.05)
    monkeypatch.setattr(rpc, "BACK_OFF_S", (0.01,) * 3)
    stage = Stage(own_anvil)
    stage.dev.call("anvil_mine", 3)
    return stage


@pytest.fixture
def proxy(s):
    with Proxy(s.dev.url) as running:
        yield running


async def until(condition):
    with trio.fail_after(20):
        while not (value := condition()):
            await trio.sleep(0.01)
    return value


def pool(s):
    return [tx for txs in s.dev.call("txpool_content")["pending"].values() for tx in txs.values()]


def sent(s):
    return int(s.dev.call("eth_getTransactionCount", s.hot.address, "latest"), 16)


async def start(nursery, call, *arguments):
    outcome = []

    async def run():
        try:
            outcome.append(await call(*arguments))
        except Unsuccessful as error:
            outcome.append(error)

    nursery.start_soon(run)
    return outcome


async def test_transactions_at_once_share_a_block_and_count_only_when_confirmed(s, nursery):
    chain = s.connect(s.hot, confirmations=2)
    s.dev.call("evm_setAutomine", False)
    deposits = [await s.authorize(10) for _ in range(5)]
    outcomes = [await start(nursery, chain.deposit, s.config, deposit) for deposit in deposits * 2]
    await until(lambda: len(pool(s)) == 5)
    s.dev.call("anvil_mine", 2)
    await trio.sleep(0.3)
    assert (any(outcomes), await s.seen(chain), await s.seen()) == (False, OnChain(0), OnChain(50))
    s.dev.call("anvil_mine", 1)
    await until(lambda: all(outcomes))
    assert (outcomes[:5], await s.seen(chain), sent(s)) == (outcomes[5:], OnChain(50), 5)


@pytest.mark.parametrize(("cap_gwei", "lands"), [(500, True), (20, False)])
async def test_a_stuck_transaction_is_outbid_up_to_the_cap(s, nursery, monkeypatch, cap_gwei, lands):
    monkeypatch.setattr(outbox, "STUCK_S", 0.1)
    chain = s.connect(s.hot, max_fee_wei=cap_gwei * GWEI)
    s.dev.call("evm_setAutomine", False)
    outcome = await start(nursery, chain.deposit, s.config, await s.authorize(10))
    (first,) = await until(lambda: pool(s))
    await trio.sleep(0.3)
    assert [tx["hash"] for tx in pool(s)] == [first["hash"]]  # no block has passed it over yet
    for _ in range(8):
        s.dev.call("anvil_setNextBlockBaseFeePerGas", hex(50 * GWEI))
        s.dev.call("evm_mine")
        await trio.sleep(0.15)
    assert (bool(outcome), (await s.seen()).balance) == (lands, 10 * lands)
    s.dev.call("anvil_setNextBlockBaseFeePerGas", hex(GWEI))
    s.dev.call("evm_setIntervalMining", 1)
    await until(lambda: outcome)
    mined = s.dev.call("eth_getTransactionByHash", *outcome)
    assert int(first["maxFeePerGas"], 16) < int(mined["maxFeePerGas"], 16) <= cap_gwei * GWEI
    assert (sent(s), await s.seen()) == (1, OnChain(10))


async def test_a_reorganisation_within_the_confirmations_is_never_seen(s, nursery):
    chain = s.connect(s.hot, confirmations=2)
    outcome = await start(nursery, chain.deposit, s.config, await s.authorize(10))
    await until(lambda: sent(s))
    s.dev.call("evm_setAutomine", False)
    s.dev.call("anvil_reorg", 1, [])
    assert (await s.seen(), await s.seen(chain)) == (OnChain(0), OnChain(0))
    await until(lambda: pool(s))
    s.dev.call("anvil_mine", 3)
    await until(lambda: outcome)
    assert (await s.seen(chain), sent(s)) == (OnChain(10), 1)


async def test_a_deeper_one_is_mended_by_the_next_pass(s):
    await s.chain.deposit(s.config, await s.authorize(100))
    await s.chain.claim([s.row(30)])
    await s.chain.refund(s.config, 70)
    s.dev.call("anvil_reorg", 2, [])
    assert await s.seen() == OnChain(100)
    await s.chain.catch_up()
    assert (await s.seen(), sent(s)) == (OnChain(30, 30, refunds=1), 3)


@pytest.mark.parametrize("fate", ["down", "drop"])
async def test_a_restart_sends_what_was_stored_exactly_once(s, proxy, tmp_path, fate):
    await s.strangers.deposit(s.config, await s.authorize(100))
    proxy.meddle = lambda request: (
        fate if request["method"] == "eth_sendRawTransaction" or any(broadcasts()) else None
    )

    def broadcasts():
        return [method for method in proxy.seen[:-1] if method == "eth_sendRawTransaction"]

    db = Database(path := str(tmp_path / "state.db"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(s.connect(s.hot, db, [proxy.url]).refund, s.config, 10)
        await until(broadcasts)
        nursery.cancel_scope.cancel()
    db.close()
    assert sent(s) == (fate == "drop")
    await s.connect(s.hot, Database(path)).catch_up()
    assert (await s.seen(), sent(s)) == (OnChain(90, refunds=1), 1)


async def test_a_transaction_that_reverts_or_loses_its_nonce_says_so(s, nursery, monkeypatch):
    monkeypatch.setattr(outbox, "RECEIPT_LAG_S", 0.1)
    s.dev.call("evm_setAutomine", False)
    too_late = await start(nursery, s.chain.deposit, s.config, await s.authorize(10, for_s=60))
    await until(lambda: pool(s))
    s.jump(100)
    assert "failed in 0x" in str(*await until(lambda: too_late))
    ousted = await start(nursery, s.chain.settle, s.cold.address)
    await until(lambda: pool(s))
    s.dev.call("anvil_impersonateAccount", s.hot.address)
    rival = {"from": s.hot.address, "to": s.cold.address, "nonce": "0x1", "gasPrice": hex(99 * GWEI)}
    s.dev.call("eth_sendTransaction", rival)
    s.dev.call("evm_mine")
    assert "another use of the same key" in str(*await until(lambda: ousted))
    s.dev.call("evm_setAutomine", True)
    await s.chain.deposit(s.config, await s.authorize(1))
    assert sent(s) == 3


@pytest.mark.parametrize(
    "answer",
    [
        (429, {}),
        (200, {"error": {"code": -32005, "message": "limit exceeded"}}),
        (502, "Bad gateway"),
        (200, {"error": {"code": -32000, "message": "header not found"}}),
        (200, {"result": "junk"}),
    ],
)
async def test_a_node_that_fails_now_and_then_loses_nothing(s, proxy, answer):
    proxy.meddle = lambda request: None if len(proxy.seen) % 11 else answer
    chain = s.connect(s.hot, urls=[proxy.url])
    for _ in range(3):
        await chain.deposit(s.config, await s.authorize(10))
    assert (await s.seen(chain), sent(s)) == (OnChain(30), 3)


async def test_fallbacks_pass_over_the_dead_the_wrong_and_the_lagging(s, proxy, monkeypatch):
    s.dev.call("anvil_mine", 10)
    old = s.dev.call("eth_getBlockByNumber", "latest", False)
    with Proxy(s.dev.url) as wrong:
        wrong.meddle = lambda request: (200, {"result": "0x1"})
        chain = s.connect(
            s.hot, urls=["http://127.0.0.1:1", wrong.url, proxy.url, s.dev.url], confirmations=1
        )
        await s.chain.deposit(s.config, await s.authorize(10))
        s.dev.call("anvil_mine", 5)
        assert await s.seen(chain) == OnChain(10)
        assert wrong.seen == ["eth_chainId"]
        proxy.meddle = lambda request: (200, {"result": old}) if request["params"][:1] == ["latest"] else None
        assert await s.seen(chain) == OnChain(10)
        monkeypatch.setattr(rpc, "STALLED_S", 0)
        with pytest.raises(ChainDown, match="is stuck at block"):
            await s.seen(chain)


async def test_lost_channels_are_found_under_a_cap_on_log_ranges(s, proxy):
    def capped(request):
        asked = request["params"][0] if request["method"] == "eth_getLogs" else None
        if asked and int(asked["toBlock"], 16) - int(asked["fromBlock"], 16) > 20:
            return 200, {"error": {"code": -32005, "message": "query exceeds the range"}}
        return None

    configs, proxy.meddle = [s.new_config() for _ in range(3)], capped
    for config in configs:
        await s.chain.deposit(config, await s.authorize(10, config=config))
        s.dev.call("anvil_mine", 50)
    chain, found, block = s.connect(s.agent, urls=[proxy.url]), [], None
    while block != 0:
        page = await chain.openings(block)
        found, block = found + page.configs, page.first_block
    assert sorted(map(s.id, found)) == sorted(map(s.id, configs))
    assert s.dev.balance(CHANNELS) == 30


async def test_a_search_for_lost_channels_outlasts_a_rate_limit_and_goes_on_after_a_cut(
    s, proxy, monkeypatch
):
    monkeypatch.setattr(rpc, "BACK_OFF_S", ())
    monkeypatch.setattr(recovery, "RETRY_S", 0)
    monkeypatch.setattr(log_search, "QUERY_BLOCKS", (5, 1))
    for config in (s.config, newer := s.new_config()):
        await s.chain.deposit(config, await s.authorize(10, config=config))
        s.dev.call("anvil_mine", 60)
    asked, refusals = [], iter(range(30))

    def meddle(request):
        if request["method"] == "eth_getLogs":
            asked.append(int(request["params"][0]["toBlock"], 16))
            if len(asked) > 16 and next(refusals, None) is not None:
                return 429, {}
        return None

    proxy.meddle = meddle
    ledger = Ledger(Database(":memory:"), Mesh(name="devnet", token=s.token))
    wallet = Wallet(s.token, s.connect(s.agent, urls=[proxy.url]), s.payer.address, s.agent, None)
    funds = SimpleNamespace(wallet=wallet, channel_sync=ChannelSync(ledger, wallet.chain))
    with monkeypatch.context() as patch, pytest.raises(MeshError, match="goes on from where it was"):  # noqa: PT012
        patch.setattr(recovery, "GIVE_UP_S", 0)
        await recovery.Recovery(funds, ledger).search(days=1)
    assert list(ledger.accounts) == [s.id(newer)]
    assert len(await recovery.Recovery(funds, ledger).search(days=1)) == 2
    assert asked.count(max(asked)) == 1


async def test_one_look_at_100_channels_takes_16_calls_on_a_rollup(s, proxy):
    s.dev.call("anvil_setCode", GAS_PRICE_ORACLE, returning(1))
    await s.chain.deposit(s.config, await s.authorize(10))
    chain = s.connect(s.hot, urls=[proxy.url], confirmations=1)
    sending = chain.deposit(s.config, await s.authorize(10))
    with trio.move_on_after(0.5):
        await sending
    s.dev.call("anvil_mine", 3)
    ledger = Ledger(Database(":memory:"), Mesh(name="devnet", token=s.token))
    for config in (s.new_config() for _ in range(100)):
        ledger.save_account(Account(s.id(config), "buyer", config, final_at_s=2**40))
    watcher = ChainWatcher(ledger, chain, SystemClock(), 900, s.cold.address)
    await watcher.look()
    proxy.seen.clear()
    await watcher.look()
    assert (watcher.outage, len(watcher._watched), len(proxy.seen)) == (None, 100, 16)


def returning(number):
    """The code of a contract that answers every call with this number."""
    return f"0x7f{number:064x}60005260206000f3"


async def test_a_rollups_fee_for_data_counts_against_the_gas_balance(s):
    price_wei = (await s.chain.gas()).price_wei
    s.dev.call("anvil_setCode", GAS_PRICE_ORACLE, returning(10**21))
    chain = s.connect(s.hot)
    assert (await chain.gas()).price_wei == price_wei + 10**16
    with pytest.raises(LacksGas):
        await chain.deposit(s.config, await s.authorize(10))


async def test_a_wallet_with_code_is_told_from_other_refusals(s):
    deposit = await s.authorize(10)
    assert not await s.buyers.refuses_signatures_of(s.config, deposit)
    s.dev.call("anvil_setCode", s.payer.address, f"0xef0100{s.other.address[2:]}")
    assert await s.buyers.refuses_signatures_of(s.config, deposit)


async def test_a_lagging_node_is_not_believed_after_a_restart(s, proxy):
    old, db = s.dev.call("eth_getBlockByNumber", "latest", False), Database(":memory:")
    await s.chain.deposit(s.config, await s.authorize(10))
    s.dev.call("anvil_mine", 5)
    assert await s.seen(s.connect(s.hot, db, confirmations=1)) == OnChain(10)
    proxy.meddle = lambda request: (200, {"result": old}) if request["params"][:1] == ["latest"] else None
    assert await s.seen(s.connect(s.hot, db, [proxy.url, s.dev.url], confirmations=1)) == OnChain(10)


async def test_a_transaction_that_no_node_takes_is_voided_and_holds_up_no_other(
    s, proxy, nursery, monkeypatch
):
    monkeypatch.setattr(outbox, "STUCK_S", 0.1)
    monkeypatch.setattr(outbox, "GIVE_UP_S", 0.5)
    excluded, chain = await s.authorize(10), s.connect(s.hot, urls=[proxy.url])

    def censor(request):
        barred = request["method"] == "eth_sendRawTransaction" and excluded.salt.hex() in request["params"][0]
        return (200, {"error": {"code": -32000, "message": "it would revert"}}) if barred else None

    proxy.meddle = censor
    s.dev.call("evm_setIntervalMining", 1)
    first = await start(nursery, chain.deposit, s.config, excluded)
    await until(lambda: "eth_sendRawTransaction" in proxy.seen)
    with pytest.raises(ChainDown, match="will not take a deposit"):
        await chain.push_pending()
    await chain.deposit(s.config, await s.authorize(5))
    assert ("The deposit failed" in str(*await until(lambda: first)), await s.seen()) == (True, OnChain(5))
