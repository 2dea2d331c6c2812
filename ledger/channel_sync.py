"""Bringing accounts up to date with the chain. Buyer and provider do it alike."""

from collections.abc import Sequence
from dataclasses import replace

from meshpeer.ledger.accounts import Account, observe
from meshpeer.ledger.chain import Chain, ChainView
from meshpeer.ledger.store import Ledger


class ChannelSync:
    def __init__(self, ledger: Ledger, chain: Chain) -> None:
        self.time_s = 0  # the chain's time when it was last read
        self._ledger = ledger
        self._chain = chain
        self._readings = 0
        self._latest: dict[bytes, int] = {}  # for each channel, the number of the last reading applied

    async def refresh(self, account: Account) -> Account:
        return (await self.refresh_all([account]))[0]

    async def refresh_all(self, accounts: Sequence[Account]) -> list[Account]:
        """Read these channels from the chain, and return their updated accounts.

        An account that is not in the ledger is not added to it, since anyone can open channels to us.
        """
        self._readings += 1
        reading = self._readings
        view = await self._chain.read([account.id for account in accounts])
        self.time_s = max(self.time_s, view.time_s)
        return [self._apply(view, reading, account) for account in accounts]

    def _apply(self, view: ChainView, reading: int, before: Account) -> Account:
        """Update one account. `before` is the account as it was when the reading began."""
        account = self._ledger.accounts.get(before.id, before)
        if reading <= self._latest.get(before.id, 0):  # a slow reading must not overwrite a later one
            return account
        account = observe(account, view.channels[before.id], view.time_s)
        deposit = before.deposit
        if deposit and deposit == account.deposit and view.time_s >= deposit.valid_before_s:
            account = replace(account, deposit=None)  # its authorization has lapsed
        if account.id in self._ledger.accounts:
            self._latest[account.id] = reading
            self._ledger.save_account(account)
        return account
