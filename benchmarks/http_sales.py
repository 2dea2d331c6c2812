"""A job bought with x402's Python client: from our endpoint, and from the x402 SDK's own server.

As a program it is that server: its middleware and facilitator, around a route that runs the command.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from functools import partial

from figures import in_turn, row, timed
from support import Buyer, chain_node, eventually
from x402_buyer import SCHEMES, X402Buyer, new_account

from meshpeer.simulations.dev_chain import TOKEN, DevChain
from meshpeer.simulations.devnet import free_ports, listening

NETWORK = "eip155:31337"


def serve_with_the_sdk(port, rpc_url):
    from fastapi import FastAPI
    from hypercorn.asyncio import serve
    from hypercorn.config import Config
    from x402 import x402Facilitator, x402ResourceServer
    from x402.http.middleware.fastapi import payment_middleware
    from x402.mechanisms.evm.batch_settlement.authorizer_signer import LocalAuthorizerSigner
    from x402.mechanisms.evm.batch_settlement.facilitator import BatchSettlementEvmFacilitator
    from x402.mechanisms.evm.batch_settlement.server import BatchSettlementEvmScheme
    from x402.mechanisms.evm.exact import ExactEvmFacilitatorScheme, ExactEvmServerScheme
    from x402.mechanisms.evm.signers import FacilitatorWeb3Signer

    hot = new_account()
    app = FastAPI()
    config = Config()
    DevChain(rpc_url).give_gas(hot.address)
    signer, facilitator = FacilitatorWeb3Signer(hot.key.hex(), rpc_url), x402Facilitator()
    facilitator.register([NETWORK], BatchSettlementEvmFacilitator(signer, LocalAuthorizerSigner(hot)))
    facilitator.register([NETWORK], ExactEvmFacilitatorScheme(signer))
    server = x402ResourceServer(facilitator)
    server.register(NETWORK, BatchSettlementEvmScheme(hot.address)).register(NETWORK, ExactEvmServerScheme())
    price = {"amount": "33333", "asset": TOKEN, "extra": {"name": "Devnet USDC", "version": "2"}}
    accepts = [{"scheme": s, "payTo": hot.address, "price": price, "network": NETWORK} for s in SCHEMES]
    app.middleware("http")(payment_middleware({"POST /v1/jobs": {"accepts": accepts}}, server))

    @app.post("/v1/jobs", status_code=201)
    async def job(order: dict):
        return {"exit_code": subprocess.run(order["command"]).returncode}

    config.bind, config.errorlog = [f"127.0.0.1:{port}"], None
    asyncio.run(serve(app, config))


def http_sales():
    (port,) = free_ports(1)
    payer = new_account()
    with tempfile.TemporaryDirectory() as home, chain_node("anvil") as url:
        options = "--peers", "1", "--chain", url, "--x402", payer.address
        with (
            Buyer(home).devnet(*options) as net,
            subprocess.Popen([sys.executable, __file__, str(port), url]) as sdk,
        ):
            try:
                eventually(lambda: listening(port), 60)
                for scheme in SCHEMES:
                    sellers = net["peers"][0]["x402_url"], f"http://127.0.0.1:{port}"
                    clients = [X402Buyer(seller, payer, scheme, url) for seller in sellers]
                    times = in_turn(41, *(partial(timed, partial(buy, client)) for client in clients))
                    yield row(
                        f"buy over HTTP, {scheme}",
                        *(side[1:] for side in times),
                        "x402 SDK's server",
                        "ms",
                        1000,
                        0.5,
                    )
            finally:
                sdk.kill()


def buy(client):
    bought = client.buy("true")
    assert bought.status_code == 201, bought.text


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_with_the_sdk(int(sys.argv[1]), sys.argv[2])
    print(*http_sales(), sep=os.linesep)
