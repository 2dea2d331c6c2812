"""Finding the wallet's channels that the ledger lacks, as after a lost disk.

The search can take an hour on a public node. So each find and each step is stored, and a search that was cut
off goes on from where it stopped.
"""

import trio

from meshpeer.ledger.accounts import Account
from meshpeer.ledger.chain import ChainDown
from meshpeer.ledger.store import Ledger
from meshpeer.ledger.vouchers import channel_id
from meshpeer.peer.buyer.payments.channels import Funds
from meshpeer.protocol.errors import MeshError

UNKNOWN_HOST = ""
REACHED_BLOCK = "recovery_reached_block"  # 0 if no search is unfinished
RETRY_S = 10
GIVE_UP_S = 600
DAY_S = 86_400


class Recovery:
    def __init__(self, funds: Funds, ledger: Ledger) -> None:
        self.searched_days = 0.0
        self._wallet = funds.wallet
        self._channel_sync = funds.channel_sync
        self._ledger = ledger
        self._lock = trio.Lock()

    async def search(self, days: int) -> list[Account]:
        """Return the lost channels that hold money. They are stored as closing, so the agent closes them."""
        async with self._lock:
            await self._channel_sync.refresh_all(list(self._ledger.accounts.values()))
            now_s = self._channel_sync.time_s
            block = self._ledger.marked(REACHED_BLOCK) or None
            self.searched_days = 0
            while block != 0 and self.searched_days < days:
                block, time_s = await self._step_through_outages(block)
                self.searched_days = min((now_s - time_s) / DAY_S, days)
            self._ledger.mark(REACHED_BLOCK, 0)
            await self._ledger.flush()
        lost = (account for account in self._ledger.accounts.values() if account.peer == UNKNOWN_HOST)
        return [account for account in lost if account.state != "closed"]

    async def _step_through_outages(self, before_block: int | None) -> tuple[int, int]:
        give_up_at = trio.current_time() + GIVE_UP_S
        while True:
            try:
                return await self._step(before_block)
            except ChainDown as error:
                if trio.current_time() >= give_up_at:
                    raise MeshError(f"{error} Run this again, and it goes on from where it was.") from None
            await trio.sleep(RETRY_S)

    async def _step(self, before_block: int | None) -> tuple[int, int]:
        """Search one page of the chain. Returns its first block, and that block's time."""
        wallet = self._wallet
        page = await wallet.chain.openings(before_block)
        # A channel with another authorizer was opened by another program.
        ours = wallet.address, wallet.authorizer.address, wallet.token.address
        found = [
            Account(channel_id(wallet.token.chain_id, config), UNKNOWN_HOST, config, state="closing")
            for config in page.configs
            if (config.payer, config.payer_authorizer, config.token) == ours
        ]
        if unknown := [account for account in found if account.id not in self._ledger.accounts]:
            for account in await self._channel_sync.refresh_all(unknown):
                if account.free:
                    self._ledger.save_account(account)
        self._ledger.mark(REACHED_BLOCK, page.first_block)
        await self._ledger.flush()
        return page.first_block, page.first_time_s
