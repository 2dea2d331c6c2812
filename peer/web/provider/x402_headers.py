"""x402 v2's three HTTP headers, each JSON in base64, to and from our own values."""

import base64
import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from meshpeer.ledger.accounts import Account
from meshpeer.ledger.eip712 import checksummed
from meshpeer.peer.config.validation import describe
from meshpeer.peer.provider.payments.channels import ProviderChannels
from meshpeer.peer.provider.payments.x402_sales import ByChannel
from meshpeer.protocol import limits
from meshpeer.protocol.codec import Address
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.leases import ChannelConfig, Deposit, Transfer, Voucher

Json = dict[str, Any]

TIMEOUT_S = limits.PULL_S + limits.CHAIN_S  # a payment is taken only after the image is pulled

Number = Annotated[int, Field(ge=0, le=limits.AMOUNT)]  # from a decimal string
Hex = Annotated[
    str, Field(pattern=r"^0x([0-9a-fA-F]{2})*$"), AfterValidator(lambda text: bytes.fromhex(text[2:]))
]


class Wire(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _Config(Wire):
    payer: Address
    payer_authorizer: Address
    receiver: Address
    receiver_authorizer: Address
    token: Address
    withdraw_delay: Number
    salt: Hex


class _Voucher(Wire):
    channel: Hex = Field(alias="channelId")
    amount: Number = Field(alias="maxClaimableAmount")
    signature: Hex


class _Window(Wire):
    valid_after_s: Number = Field(alias="validAfter")
    valid_before_s: Number = Field(alias="validBefore")


class _Erc3009(_Window):
    salt: Hex
    signature: Hex


class _Authorization(Wire):
    signed: _Erc3009 = Field(alias="erc3009Authorization")


class _Deposit(Wire):
    amount: Number
    authorization: _Authorization


class _Batch(Wire):
    type: Literal["deposit", "voucher", "refund"]
    channel_config: _Config
    voucher: _Voucher
    deposit: _Deposit | None = None
    amount: Number | None = None


class _Transfer(_Window):
    payer: Address = Field(alias="from")
    receiver: Address = Field(alias="to")
    amount: Number = Field(alias="value")
    nonce: Hex


class _Exact(Wire):
    authorization: _Transfer
    signature: Hex


class _Accepted(Wire):
    scheme: Literal["batch-settlement", "exact"]


class _Envelope(Wire):
    version: Literal[2] = Field(alias="x402Version")
    accepted: _Accepted
    payload: Json


class RefundRequest(NamedTuple):
    payment: ByChannel
    amount: int | None


def read_payment(header: str) -> ByChannel | Transfer | RefundRequest:
    """Parse a PAYMENT-SIGNATURE header.

    The signatures cover the chain, the token and the payee, so the rest of `accepted` need not be read.
    """
    try:
        envelope = _Envelope.model_validate_json(base64.b64decode(header))
        if envelope.accepted.scheme == "exact":
            exact = _Exact.model_validate(envelope.payload)
            return Transfer.model_validate(dict(exact.authorization) | {"signature": exact.signature})
        batch = _Batch.model_validate(envelope.payload)
        deposit = None
        if batch.deposit and batch.type == "deposit":
            deposit = Deposit(amount=batch.deposit.amount, **dict(batch.deposit.authorization.signed))
        payment = ByChannel(
            ChannelConfig(**dict(batch.channel_config)), Voucher(**dict(batch.voucher)), deposit
        )
    except ValidationError as invalid:
        raise InputError(f"PAYMENT-SIGNATURE is malformed: {describe(invalid.errors(), [])}") from None
    except ValueError:
        raise InputError("PAYMENT-SIGNATURE is not base64.") from None
    return RefundRequest(payment, batch.amount) if batch.type == "refund" else payment


def header(value: Json) -> str:
    return base64.b64encode(json.dumps(value).encode()).decode()


def _network(channels: ProviderChannels) -> str:
    return f"eip155:{channels.token.chain_id}"


def _channel_state(account: Account) -> Json:
    return {
        "channelId": "0x" + account.id.hex(),
        "balance": str(account.balance),
        "totalClaimed": str(account.claimed),
        "withdrawRequestedAt": account.withdrawal_s,
        "refundNonce": str(account.refunds),
        "chargedCumulativeAmount": str(account.due),
    }


def payment_required(
    channels: ProviderChannels, url: str, what: str, amount: int, error: str, behind: Account | None
) -> Json:
    token, terms = channels.token, channels.terms
    domain = {"name": token.name, "version": token.version}
    channel: Json = {
        "receiverAuthorizer": checksummed(terms.authorizer),
        "withdrawDelay": terms.withdraw_delay_s,
    }
    if behind:
        channel["channelState"] = _channel_state(behind)
    if behind and behind.voucher:
        channel["voucherState"] = {
            "signedMaxClaimable": str(behind.signed),
            "signature": "0x" + behind.voucher.signature.hex(),
        }
    common = {
        "network": _network(channels),
        "amount": str(amount),
        "asset": checksummed(token.address),
        "payTo": checksummed(terms.receiver),
        "maxTimeoutSeconds": TIMEOUT_S,
    }
    return {
        "x402Version": 2,
        "error": error,
        "resource": {"url": url, "description": what, "mimeType": "application/json"},
        "accepts": [
            {"scheme": "batch-settlement", **common, "extra": domain | channel},
            {"scheme": "exact", **common, "extra": domain},
        ],
    }


def payment_response(
    channels: ProviderChannels,
    payer: str,
    transaction: str | None,
    moved: int,
    account: Account | None,
    charged: int | None,
) -> Json:
    """Build a PAYMENT-RESPONSE. `moved` is the amount that the transaction moved, if there was one."""
    response: Json = {
        "success": True,
        "transaction": transaction or "",
        "network": _network(channels),
        "payer": checksummed(payer),
        "amount": str(moved) if transaction else "",
    }
    if account:
        charge = {} if charged is None else {"chargedAmount": str(charged)}
        response["extra"] = charge | {"channelState": _channel_state(account)}
    return response
