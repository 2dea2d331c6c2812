"""The contract calls that we make, as bytes, and what their errors mean.

eth_abi takes a fifth of a second to import, so that waits for the first use.
"""

import re
from typing import Any, NamedTuple

from meshpeer.ledger.eip712 import keccak
from meshpeer.protocol.leases import ChannelConfig

CONFIG = "(address,address,address,address,address,uint40,bytes32)"


def encode(types: tuple[str, ...], *values: object) -> bytes:
    from eth_abi.abi import encode

    return encode(types, values)


def decode(types: tuple[str, ...], data: bytes) -> tuple[Any, ...]:
    from eth_abi.abi import decode
    from eth_abi.exceptions import DecodingError

    try:
        return decode(types, data)
    except DecodingError as error:
        raise ValueError(str(error)) from None


class Function(NamedTuple):
    name: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    def __call__(self, *arguments: object) -> bytes:
        return keccak(f"{self.name}({','.join(self.inputs)})".encode())[:4] + encode(self.inputs, *arguments)


def fields(config: ChannelConfig) -> tuple[object, ...]:
    return tuple(config.model_dump().values())


DEPOSIT = Function("deposit", (CONFIG, "uint128", "address", "bytes"))
CLAIM = Function("claim", (f"(({CONFIG},uint128),bytes,uint128)[]",))
SETTLE = Function("settle", ("address", "address"))
REFUND = Function("refund", (CONFIG, "uint128"))
INITIATE_WITHDRAW = Function("initiateWithdraw", (CONFIG, "uint128"))
FINALIZE_WITHDRAW = Function("finalizeWithdraw", (CONFIG,))
MULTICALL = Function("multicall", ("bytes[]",), ("bytes[]",))
CHANNELS = Function("channels", ("bytes32",), ("uint128", "uint128"))
PENDING_WITHDRAWALS = Function("pendingWithdrawals", ("bytes32",), ("uint128", "uint40"))
REFUND_NONCE = Function("refundNonce", ("bytes32",), ("uint256",))
RECEIVERS = Function("receivers", ("address", "address"), ("uint128", "uint128"))
CHANNEL_CREATED = keccak(f"ChannelCreated(bytes32,{CONFIG})".encode())

BALANCE_OF = Function("balanceOf", ("address",), ("uint256",))
NAME = Function("name", (), ("string",))
VERSION = Function("version", (), ("string",))
DECIMALS = Function("decimals", (), ("uint8",))
DOMAIN_SEPARATOR = Function("DOMAIN_SEPARATOR", (), ("bytes32",))
AUTHORIZATION_STATE = Function("authorizationState", ("address", "bytes32"), ("bool",))
TRANSFER_WITH_AUTHORIZATION = Function(
    "transferWithAuthorization",
    ("address", "address", "uint256", "uint256", "uint256", "bytes32", "uint8", "bytes32", "bytes32"),
)

_ERRORS = {
    "0x" + keccak(f"{name}()".encode())[:4].hex(): re.sub(r"(?<=.)([A-Z])", r" \1", name).lower()
    for name in (
        *("InvalidChannel", "ZeroDeposit", "DepositOverflow", "DepositCollectionFailed", "InvalidCollector"),
        *("InvalidSignature", "NotReceiverAuthorizer", "NotAuthorizedToClaim", "EmptyBatch"),
        *("ClaimExceedsCeiling", "ClaimExceedsBalance", "NotAuthorizedToRefund", "InvalidRefundNonce"),
        *("ZeroRefund", "WithdrawalAlreadyPending", "WithdrawalNotPending", "NothingToWithdraw"),
        *("NotAuthorizedToFinalizeWithdraw", "WithdrawDelayNotElapsed", "WithdrawAmountExceedsAvailable"),
        "WithdrawDelayOutOfRange",
    )
}


def error_name(data: object) -> str | None:
    """For the channel contract's errors, which a node reports only as a hash."""
    return _ERRORS.get(data) if isinstance(data, str) else None
