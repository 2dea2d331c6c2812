"""The x402 SDK is the oracle for our bytes."""

from eth_account import Account as SdkAccount
from hypothesis import given, settings
from hypothesis import strategies as st
from x402.mechanisms.evm.batch_settlement import constants, types, utils
from x402.mechanisms.evm.batch_settlement.client import eip3009, voucher
from x402.mechanisms.evm.signers import EthAccountSigner
from x402.schemas import PaymentRequirements

from meshpeer.ledger.accounts import Account, apply_voucher
from meshpeer.ledger.eip712 import EvmKey, checksummed
from meshpeer.ledger.vouchers import (
    CHANNELS,
    COLLECTOR,
    channel_id,
    sign_deposit,
    sign_voucher,
    voucher_signer,
)
from meshpeer.protocol import limits
from meshpeer.protocol.leases import ChannelConfig
from meshpeer.protocol.signed import Token

keys = st.integers(1, 2**255).map(lambda number: EvmKey(number.to_bytes(32)))
addresses = st.binary(min_size=20, max_size=20).map(lambda raw: "0x" + raw.hex())
chains = st.sampled_from([8453, 84532, 31337])
configs = st.builds(
    ChannelConfig,
    **dict.fromkeys(["payer", "payer_authorizer", "receiver", "receiver_authorizer", "token"], addresses),
    withdraw_delay=st.integers(900, 30 * 86_400),
    salt=st.binary(min_size=32, max_size=32),
)


def theirs(config):
    return types.ChannelConfig(**config.model_dump() | {"salt": "0x" + config.salt.hex()})


def test_the_contracts_addresses():
    assert constants.BATCH_SETTLEMENT_ADDRESS == CHANNELS == checksummed(CHANNELS)
    assert constants.ERC3009_DEPOSIT_COLLECTOR_ADDRESS == COLLECTOR


@given(chains, configs, keys, st.integers(0, limits.AMOUNT))
def test_channel_ids_and_vouchers_equal_the_sdks(chain, config, key, amount):
    channel = channel_id(chain, config)
    assert "0x" + channel.hex() == utils.compute_channel_id(theirs(config), chain)
    signer = EthAccountSigner(SdkAccount.from_key(key.secret))
    expected = voucher.sign_voucher(signer, "0x" + channel.hex(), amount, f"eip155:{chain}")
    ours = sign_voucher(chain, key, channel, amount)
    assert "0x" + ours.signature.hex() == expected.signature
    assert checksummed(voucher_signer(chain, ours)) == signer.address


@settings(max_examples=20)
@given(configs, keys, st.integers(1, limits.AMOUNT))
def test_deposit_authorizations_equal_the_sdks(config, key, amount):
    config = config.model_copy(update={"payer": key.address})
    token = Token(chain_id=8453, address=config.token, name="USD Coin", version="2")
    asked = PaymentRequirements(
        scheme="batch-settlement",
        network="eip155:8453",
        asset=token.address,
        amount="1",
        pay_to=config.receiver,
        max_timeout_seconds=60,
        extra={"name": token.name, "version": token.version},
    )
    signer = EthAccountSigner(SdkAccount.from_key(key.secret))
    payload = eip3009.create_batch_settlement_eip3009_deposit_payload(
        signer, asked, theirs(config), amount, 1
    )
    expected = payload.deposit.authorization.erc3009_authorization
    ours = sign_deposit(
        token, key, config, amount, int(expected.valid_before), bytes.fromhex(expected.salt[2:])
    )
    assert "0x" + ours.signature.hex() == expected.signature


@settings(max_examples=30)
@given(configs, st.lists(st.integers(0, 1000), max_size=8), st.randoms())
def test_vouchers_of_several_leases_may_arrive_in_any_order(config, dues, random):
    key = EvmKey(b"k" * 32)
    config = config.model_copy(update={"payer_authorizer": key.address})
    account = Account(channel_id(1, config), "buyer", config, balance=sum(dues))
    payments = [(sign_voucher(1, key, account.id, sum(dues[: n + 1])), due) for n, due in enumerate(dues)]
    random.shuffle(payments)
    for signed, due in payments:
        account = apply_voucher(account, 1, signed, account.owed + due)
    assert account.owed == account.signed == sum(dues)
