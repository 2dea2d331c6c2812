"""Bringing accounts up to date with the chain. Buyer and provider do it alike."""

from collections.abc import Sequence
from dataclasses import replace

from meshpeer.ledger.accounts import Account, observe
from meshpeer.ledger.chain import Chain
from meshpeer.ledger.store import Ledger


class ChannelSync:
    def __init__(self, ledger: Ledger, chain: Chain) -> None:
        self.time_s = 0  # the chain's, when it was last read
        self._ledger = ledger
        self._chain = chain
        self._readings = 0
        self._latest: dict[bytes, int] = {}

    async def refresh(self, account: Account) -> Account:
        return (await self.refresh_all([account]))[0]

    async def refresh_all(self, accounts: Sequence[Account]) -> list[Account]:
        """An account that the ledger lacks is not added to it: anyone can open channels to us."""
        reading = self._readings = self._readings + 1
        view, fresh = await self._chain.read([account.id for account in accounts]), []
        self.time_s = max(self.time_s, view.time_s)
        for asked in accounts:
            account = self._ledger.accounts.get(asked.id, asked)
            if reading > self._latest.get(asked.id, 0):  # or a slow reading would overwrite a later one
                account = observe(account, view.channels[asked.id], view.time_s)
                if asked.deposit and asked.deposit == account.deposit:
                    lapsed = view.time_s >= asked.deposit.valid_before_s
                    account = replace(account, deposit=None) if lapsed else account
                if account.id in self._ledger.accounts:
                    self._latest[account.id] = reading
                    self._ledger.save_account(account)
            fresh.append(account)
        return fresh
