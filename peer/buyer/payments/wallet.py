"""The buyer's keys to its money."""

from dataclasses import dataclass

from meshpeer.ledger.chain import Chain
from meshpeer.ledger.eip712 import EvmKey
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.signed import Token


@dataclass
class Wallet:
    token: Token
    chain: Chain
    address: str  # holds the tokens
    # Signs vouchers, and sends withdrawals. It can only spend or return what was deposited.
    authorizer: EvmKey
    key: EvmKey | None = None  # signs deposits; none while it is locked

    def unlocked(self) -> EvmKey:
        if self.key is None:
            raise MeshError("The wallet is locked. Run `meshctl wallet unlock`.")
        return self.key
