"""The gas of each step, with the devnet's contracts on anvil. It also runs alone."""

import trio
from chain_stage import Stage
from support import chain_node

from meshpeer.simulations.dev_chain import DevChain


async def steps(s):
    others = [s.new_config() for _ in range(100)]
    async with trio.open_nursery() as nursery:
        for config in others:
            nursery.start_soon(s.chain.deposit, config, await s.authorize(10**6, config=config))
    yield "open a channel", await s.chain.deposit(s.config, await s.authorize(10**6)), 1
    yield "top it up", await s.chain.deposit(s.config, await s.authorize(10**6)), 1
    yield "claim, each of 100", await s.chain.claim([s.row(123_456, config=c) for c in others]), 100
    yield "claim alone", await s.chain.claim([s.row(123_456)]), 1
    yield "first payout", await s.chain.settle(s.cold.address), 1
    yield "refund", await s.chain.refund(s.config, 10**6), 1
    yield "begin a withdrawal", await s.buyers.begin_withdrawal(s.config, 500_000), 1
    s.jump(901)
    yield "finish it", await s.buyers.finish_withdrawal(s.config), 1
    yield "exact payment", await s.chain.transfer(await s.transfer(123_456)), 1


async def main(s):
    async for name, transaction, share in steps(s):
        gas = int(s.dev.call("eth_getTransactionReceipt", transaction)["gasUsed"], 16)
        print(f"{name:20} {gas // share:>8,}")


if __name__ == "__main__":
    with chain_node("anvil") as url:
        trio.run(main, Stage(DevChain(url), 10**9))
