"""A buyer with no meshpeer code: x402's own Python client, as it comes."""

import os

import requests
from eth_account import Account
from x402 import x402ClientSync
from x402.http import decode_payment_required_header, encode_payment_signature_header
from x402.http.clients.requests import x402_requests
from x402.mechanisms.evm.batch_settlement.client import BatchSettlementEvmScheme
from x402.mechanisms.evm.exact import ExactEvmScheme
from x402.mechanisms.evm.signers import EthAccountSignerWithRPC

SCHEMES = {"batch-settlement": BatchSettlementEvmScheme, "exact": ExactEvmScheme}


def new_account():
    return Account.from_key(os.urandom(32))


class X402Buyer:
    def __init__(self, url, account, scheme, rpc_url):
        self.url, self.scheme = url, SCHEMES[scheme](EthAccountSignerWithRPC(account, rpc_url))
        self.client = x402ClientSync().register("eip155:*", self.scheme).set_spend_controls(False)
        self.session = x402_requests(self.client)

    def buy(self, script, seconds=60, **more):
        order = {"command": ["sh", "-c", script], "seconds": seconds, **more}
        return self.session.post(f"{self.url}/v1/jobs", json=order)

    def run(self, script, **more):
        bought = self.buy(script, **more)
        assert bought.status_code == 201, bought.text
        return self.get(bought.json()["url"], wait_s=60).json()

    def get(self, path, **query):
        return requests.get(self.url + path, params=query)

    def payment_for(self, order):
        asked = requests.post(f"{self.url}/v1/jobs", json=order).headers["PAYMENT-REQUIRED"]
        payload = self.client.create_payment_payload(decode_payment_required_header(asked))
        return {"PAYMENT-SIGNATURE": encode_payment_signature_header(payload)}
