"""Short ways to set a scene in the simulator."""

import inspect
from functools import wraps
from io import BytesIO

import trio

from meshpeer.market.pricing import PriceList
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.config.policy import Policy
from meshpeer.peer.payments_report import Question, answer
from meshpeer.peer.web.views import JobView
from meshpeer.protocol.log_frames import STDOUT, read_frames
from meshpeer.protocol.messages import decode, encode
from meshpeer.simulations.fakes.network import Partition
from meshpeer.simulations.simulator import simulate

PRICE = 3_600_000  # one unit a millisecond


def scene(test):
    """Run an async test in the simulator, and then check that no money was made or lost."""

    @wraps(test)
    def run(**arguments):
        async def play(sim):
            with trio.fail_after(5 * 86_400):
                await test(sim, **arguments)
            assert sim.contracts.supply == sim.supply

        simulate(1, play)

    del run.__wrapped__
    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return run


def cut_off(sim, node, seconds):
    partition = Partition(frozenset([node.id]), trio.current_time() + seconds, False)

    async def heal():
        await trio.sleep_until(partition.until)
        sim.transport.partitions.remove(partition)

    sim.transport.partitions.append(partition)
    sim.nursery.start_soon(heal)


async def market(sim, *prices, gpus="h100:2", buyers=1, money=10**9, **policy):
    cast = [sim.add_buyer(money) for _ in range(buyers)]
    cast += [sim.add_provider(gpus, Policy(PriceList(price), **policy)) for price in prices or [PRICE]]
    for provider in sim.providers:
        provider.cards.speed = 1000  # so that a challenge barely moves the scene's timetable
    sim.supply = sim.contracts.supply
    await sim.start()
    return cast


def submit(buyer, script, **options):
    return buyer.role.submissions.submit(JobSpec(command=["sh", "-c", script], **options)).job.id


def view(buyer, job):
    return JobView.of(buyer.role.find(job), buyer.role.ledger.leases_of(job))


async def wait(buyer, job):
    await buyer.role.wait(job)
    return view(buyer, job)


async def run(buyer, script, **options):
    return await wait(buyer, submit(buyer, script, **options))


async def log_of(buyer, job):
    return b"".join([data async for data in buyer.role.read_log(job, follow=False)])


async def stdout(buyer, job):
    frames = read_frames(BytesIO(await log_of(buyer, job)).read)
    return b"".join(data for kind, data in frames if kind == STDOUT)


def tamper(sim, sender, kind, change):
    """`change` maps each such message of the sender's to the messages, or raw frames, that arrive instead."""
    before = sim.transport.wire

    def wire(source, target, frame):
        if source == sender.id and isinstance(message := decode(frame), kind):
            return [m if isinstance(m, bytes) else encode(m) for m in change(message)]
        return before(source, target, frame)

    sim.transport.wire = wire


def held(provider):
    return sum(account.signed for account in provider.role.ledger.accounts.values())


def signed(buyer):
    return sum(account.signed for account in buyer.role.ledger.accounts.values())


async def settle(sim, buyer):
    """Close every channel, and check both ledgers against the chain, to the unit. Returns what was paid."""
    for account in list(buyer.role.ledger.accounts.values()):
        await buyer.role.refunds.close(account.id)
    await trio.sleep(130)
    paid = sum(view(buyer, job.id).cost for job in buyer.role.store.recent(1000))
    sides = [(buyer.role.ledger, buyer.role.funds.channel_sync)]
    sides += [(host.role.ledger, host.role.channels.chain_watcher.channel_sync) for host in sim.providers]
    ours, *theirs = [(await answer(*side, Question(reconcile=True))).reconciliation for side in sides]
    assert all(books.agrees and books.booked == books.claimed for books in (ours, *theirs))
    assert paid == ours.booked == sum(books.booked for books in theirs)
    assert paid == sum(sim.contracts.balances[host.wallet.address] for host in sim.providers)
    assert paid == sim.supply - sim.contracts.balances[buyer.wallet.address]
    return paid
