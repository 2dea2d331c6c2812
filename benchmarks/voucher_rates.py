"""Vouchers a second on one core: ours, and the x402 SDK's own functions for the same work."""

import os
import time
from functools import partial

from eth_account import Account
from x402.mechanisms.evm.batch_settlement.client.voucher import sign_voucher as sdk_sign
from x402.mechanisms.evm.batch_settlement.facilitator.utils import (
    verify_batch_settlement_voucher_typed_data as sdk_verify,
)
from x402.mechanisms.evm.signers import EthAccountSigner

from meshpeer.ledger.eip712 import EvmKey
from meshpeer.ledger.vouchers import sign_voucher, voucher_signer

CHAIN_ID = 8453
COUNT = 1000


def rate(work):
    began = time.perf_counter()
    for amount in range(COUNT):
        assert work(amount)
    return COUNT / (time.perf_counter() - began)


def voucher_rates():
    key, channel = EvmKey(os.urandom(32)), os.urandom(32)
    signer, channel_hex = EthAccountSigner(Account.from_key(key.secret)), "0x" + channel.hex()
    vouchers = [sign_voucher(CHAIN_ID, key, channel, amount) for amount in range(COUNT)]
    signatures = ["0x" + voucher.signature.hex() for voucher in vouchers]
    work = {
        "signed": (
            lambda n: sign_voucher(CHAIN_ID, key, channel, n),
            lambda n: sdk_sign(signer, channel_hex, n, f"eip155:{CHAIN_ID}"),
        ),
        "verified": (
            lambda n: voucher_signer(CHAIN_ID, vouchers[n]) == key.address,
            lambda n: sdk_verify(
                None, channel_hex, str(n), key.address, key.address, signatures[n], CHAIN_ID
            ),
        ),
    }
    return {name: [partial(rate, side) for side in sides] for name, sides in work.items()}
