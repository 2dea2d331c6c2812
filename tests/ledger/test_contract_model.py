"""The same calls go to a real EVM and to the simulator's model, and the ledger's accounts predict them."""

from contextlib import suppress
from dataclasses import replace

import pytest
import trio
from chain_stage import REAL, Stage
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from meshpeer.ledger.accounts import Account, apply_voucher, observe
from meshpeer.ledger.chain import Claim, Rejected
from meshpeer.ledger.vouchers import CHANNELS
from meshpeer.protocol.errors import PeerFault
from meshpeer.simulations.fakes.chain import SimChain
from meshpeer.simulations.fakes.contracts import SimContracts

MONEY = 300
amounts, channels = st.integers(0, 120), st.integers(0, 1)
senders = st.sampled_from(["hot", "hot", "agent", "agent", "other"])


class StillClock:
    time_s = 0

    def now_ms(self):
        return self.time_s * 1000


class Channels(RuleBasedStateMachine):
    def __init__(self, dev):
        super().__init__()
        s = self.s = Stage(dev, MONEY)
        self.escrow = dev.balance(CHANNELS)
        self.model = SimContracts(s.token, block_s=0)
        self.model.balances[s.payer.address], self.model.clock = MONEY, StillClock()
        self.real = {"hot": s.chain, "agent": s.buyers, "other": s.strangers}
        self.accounts = [Account(s.id(config), "buyer", config) for config in (s.config, s.new_config())]

    def both(self, sender, method, *arguments):
        async def outcome(chain):
            try:
                await getattr(chain, method)(*arguments)
            except Rejected as error:
                return str(error)
            return None

        self.model.clock.time_s = trio.run(self.s.now_s)
        refusal = trio.run(outcome, self.real[sender])
        assert refusal == trio.run(outcome, SimChain(self.model, getattr(self.s, sender).address))
        return refusal

    @rule(n=channels, amount=amounts)
    def deposit(self, n, amount):
        config = self.accounts[n].config
        self.both("other", "deposit", config, trio.run(self.s.authorize, amount, None, 3600, config))

    @rule(n=channels, amount=amounts)
    def take_a_voucher(self, n, amount):
        account = self.accounts[n]
        with suppress(PeerFault):
            voucher = self.s.row(amount, config=account.config).voucher
            self.accounts[n] = apply_voucher(account, self.s.token.chain_id, voucher, amount)

    @rule(n=channels)
    def claim_what_the_account_says(self, n):
        if (account := self.accounts[n]).unclaimed:
            total = account.claimed + account.unclaimed
            assert self.both("hot", "claim", [Claim(account.config, account.voucher, total)]) is None
            assert self.model.channels[account.id].claimed == total

    @rule(sender=senders, rows=st.lists(st.tuples(channels, amounts, amounts, st.booleans()), max_size=3))
    def claim_anything(self, sender, rows):
        s, configs = self.s, [account.config for account in self.accounts]
        signed = [
            s.row(most, s.agent if is_open else s.payer, configs[n], total)
            for n, most, total, is_open in rows
        ]
        self.both(sender, "claim", signed)

    @rule()
    def settle(self):
        self.both("other", "settle", self.s.cold.address)

    @rule(sender=senders, n=channels, amount=amounts, method=st.sampled_from(["refund", "begin_withdrawal"]))
    def give_back(self, sender, n, amount, method):
        self.both(sender, method, self.accounts[n].config, amount)

    @rule(sender=senders, n=channels, wait=st.booleans())
    def finish_withdrawal(self, sender, n, wait):
        if wait:
            self.s.jump(1000)
        self.both(sender, "finish_withdrawal", self.accounts[n].config)

    @invariant()
    def they_agree_and_money_is_conserved(self):
        s, model = self.s, self.model
        seen = trio.run(s.chain.read, [account.id for account in self.accounts]).channels
        for n, account in enumerate(self.accounts):
            real, expected = seen[account.id], model.channels.get(account.id, type(seen[account.id])())
            assert real._replace(withdrawal_s=bool(real.withdrawal_s)) == expected._replace(
                withdrawal_s=bool(expected.withdrawal_s)
            )
            account = self.accounts[n] = replace(observe(account, real, 0), state="open")
            assert account.claimed + account.unclaimed + account.free == account.balance
        held = [s.dev.balance(key.address) for key in (s.payer, s.cold)]
        assert held == [model.balances[key.address] for key in (s.payer, s.cold)]
        assert trio.run(s.chain.unsettled, s.cold.address) == model.unsettled[s.cold.address]
        assert sum(held) + s.dev.balance(CHANNELS) - self.escrow == MONEY == model.supply


@pytest.mark.parametrize("node", REAL)
def test_the_contracts_follow_the_model(node, request):
    dev, examples = request.getfixturevalue(node), 2 if node == "embedded" else 6
    run_state_machine_as_test(
        lambda: Channels(dev), settings=settings(max_examples=examples, stateful_step_count=40)
    )
