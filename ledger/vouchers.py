"""x402 v2 batch-settlement, byte for byte: channel ids, vouchers and gasless deposits."""

from functools import lru_cache

from meshpeer.ledger.eip712 import EvmKey, domain, hash_words, keccak, recover, typed_digest
from meshpeer.protocol.deals import ChannelConfig, Deposit, Voucher
from meshpeer.protocol.signed import Token

# x402 deploys these at the same addresses on every chain.
CHANNELS = "0x4020074e9dF2ce1deE5A9C1b5c3f541D02a10003"
COLLECTOR = "0x4020806089470a89826cB9fB1f4059150b550004"

_CONFIG = keccak(
    b"ChannelConfig(address payer,address payerAuthorizer,address receiver,address receiverAuthorizer,"
    b"address token,uint40 withdrawDelay,bytes32 salt)"
)
_VOUCHER = keccak(b"Voucher(bytes32 channelId,uint128 maxClaimableAmount)")
_RECEIVE = keccak(
    b"ReceiveWithAuthorization(address from,address to,uint256 value,uint256 validAfter,"
    b"uint256 validBefore,bytes32 nonce)"
)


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


def _deposit_digest(token: Token, config: ChannelConfig, amount: int, until_s: int, salt: bytes) -> bytes:
    nonce = hash_words(channel_id(token.chain_id, config), salt)
    return typed_digest(token_domain(token), _RECEIVE, config.payer, COLLECTOR, amount, 0, until_s, nonce)


def sign_deposit(
    token: Token, key: EvmKey, config: ChannelConfig, amount: int, valid_before_s: int, salt: bytes
) -> Deposit:
    signature = key.sign(_deposit_digest(token, config, amount, valid_before_s, salt))
    return Deposit(amount=amount, valid_before_s=valid_before_s, salt=salt, signature=signature)


def deposit_signer(token: Token, config: ChannelConfig, deposit: Deposit) -> str | None:
    digest = _deposit_digest(token, config, deposit.amount, deposit.valid_before_s, deposit.salt)
    return recover(digest, deposit.signature)
