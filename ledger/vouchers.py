"""The hashes and signatures of x402 v2: channel ids, vouchers, gasless deposits and `exact` transfers."""

from functools import lru_cache

from meshpeer.ledger.eip712 import EvmKey, domain, hash_words, keccak, recover, typed_digest
from meshpeer.protocol.leases import ChannelConfig, Deposit, Transfer, Voucher
from meshpeer.protocol.signed import Token

# x402 deploys these at the same addresses on every chain.
CHANNELS = "0x4020074e9dF2ce1deE5A9C1b5c3f541D02a10003"
COLLECTOR = "0x4020806089470a89826cB9fB1f4059150b550004"

_CONFIG = keccak(
    b"ChannelConfig(address payer,address payerAuthorizer,address receiver,address receiverAuthorizer,"
    b"address token,uint40 withdrawDelay,bytes32 salt)"
)
_VOUCHER = keccak(b"Voucher(bytes32 channelId,uint128 maxClaimableAmount)")
_AUTHORIZATION = (
    b"(address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce)"
)
_RECEIVE = keccak(b"ReceiveWithAuthorization" + _AUTHORIZATION)
_TRANSFER = keccak(b"TransferWithAuthorization" + _AUTHORIZATION)


def _channels_domain(chain_id: int) -> bytes:
    return domain("x402 Batch Settlement", "1", chain_id, CHANNELS)


def token_domain(token: Token) -> bytes:
    return domain(token.name, token.version, token.chain_id, token.address)


@lru_cache(maxsize=4096)
def channel_id(chain_id: int, config: ChannelConfig) -> bytes:
    return typed_digest(_channels_domain(chain_id), _CONFIG, *config.model_dump().values())


def sign_voucher(chain_id: int, key: EvmKey, channel: bytes, amount: int) -> Voucher:
    signature = key.sign(typed_digest(_channels_domain(chain_id), _VOUCHER, channel, amount))
    return Voucher(channel=channel, amount=amount, signature=signature)


def voucher_signer(chain_id: int, voucher: Voucher) -> str | None:
    digest = typed_digest(_channels_domain(chain_id), _VOUCHER, voucher.channel, voucher.amount)
    return recover(digest, voucher.signature)


def _deposit_digest(token: Token, config: ChannelConfig, deposit: Deposit) -> bytes:
    nonce = hash_words(channel_id(token.chain_id, config), deposit.salt)
    terms = deposit.amount, deposit.valid_after_s, deposit.valid_before_s, nonce
    return typed_digest(token_domain(token), _RECEIVE, config.payer, COLLECTOR, *terms)


def sign_deposit(
    token: Token, key: EvmKey, config: ChannelConfig, amount: int, valid_before_s: int, salt: bytes
) -> Deposit:
    blank = Deposit(amount=amount, valid_before_s=valid_before_s, salt=salt, signature=bytes(65))
    return blank.model_copy(update={"signature": key.sign(_deposit_digest(token, config, blank))})


def deposit_signer(token: Token, config: ChannelConfig, deposit: Deposit) -> str | None:
    return recover(_deposit_digest(token, config, deposit), deposit.signature)


def transfer_digest(token: Token, transfer: Transfer) -> bytes:
    return typed_digest(token_domain(token), _TRANSFER, *transfer.model_dump(exclude={"signature"}).values())


def transfer_signer(token: Token, transfer: Transfer) -> str | None:
    return recover(transfer_digest(token, transfer), transfer.signature)
