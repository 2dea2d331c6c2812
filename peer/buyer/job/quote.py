"""What a job would get if it were submitted now. Hosts are asked for bids, and nothing is reserved."""

from statistics import median
from typing import NamedTuple

from meshpeer.peer.buyer.context import BuyerContext
from meshpeer.peer.buyer.job.spec import JobSpec
from meshpeer.peer.buyer.steps.auction import Auction, SignedBid
from meshpeer.protocol.money import rent

RECALLED_JOBS = 200


class Quote(NamedTuple):
    bids: list[tuple[SignedBid, str | None]]  # the best first, each with why it would lose
    turned_down: dict[str, str]
    rate: int | None  # for an hour of all that would win
    likely: int | None
    most: int | None
    problem: str | None
    would_run: bool = True
    new_host_limit: int | None = None  # if that would pause the job below its budget


def _why_behind(context: BuyerContext, loser: SignedBid, winner: SignedBid, folder: str | None) -> str:
    theirs, best = (context.market.host_history.of(each.signed.signer, folder) for each in (loser, winner))
    if loser.bid.offer.price > winner.bid.offer.price:
        return "a higher price"
    if theirs.reliability < best.reliability:
        return "a worse record with you"
    if loser.bid.offer.benchmark != winner.bid.offer.benchmark:
        return "less speed for its price"
    return "not having your files" if best.has_data and not theirs.has_data else "a tie"


def _earlier_ms(context: BuyerContext, spec: JobSpec, owner: str | None) -> int | None:
    """Of all its leases together, when the same command last succeeded."""

    def work(of: JobSpec) -> tuple[object, ...]:
        return of.command, of.image, of.dir, of.gpu, of.nodes, of.kind

    alike = [
        job
        for job in context.store.recent(RECALLED_JOBS, owner)
        if job.state == "succeeded" and work(job.spec) == work(spec)
    ]
    times = [sum(row.paid_ms for row in context.ledger.leases_of(job.id)) for job in alike[:5]]
    return round(median(times)) if times and not spec.parallel else None


async def quote(context: BuyerContext, spec: JobSpec, trials: int = 1, owner: str | None = None) -> Quote:
    auction = Auction(context.market, spec.demand, spec.dir, browsing=True)
    bids, count = await auction.all_bids(), spec.nodes
    winners, turned_down = bids[:count], auction.turned_down | dict.fromkeys(auction.busy, "being busy")
    verdicts = [
        (each, None if each in winners else _why_behind(context, each, winners[-1], spec.dir))
        for each in bids
    ]
    if len(winners) < count:
        if queues := len(bids) + len(auction.busy) >= count:
            problem = "The job would queue, because the hosts that match are busy."
        else:
            problem = (
                f"The job needs {count} hosts, and too few match."
                if bids or auction.busy
                else auction.explanation()
            )
        return Quote(verdicts, turned_down, None, None, spec.budget, problem, queues)
    rate, earlier_ms = sum(each.bid.offer.rate for each in winners), _earlier_ms(context, spec, owner)
    leases = min(spec.parallel, trials) if spec.parallel else spec.replicas[0] if spec.replicas else 1
    likely = None if earlier_ms is None else rent(rate, earlier_ms // count)
    limit = context.spend_limit(spec)
    has_new_host = context.funds and any(context.funds.is_new(each.signed.signer) for each in winners)
    pauses_at = limit if rate and has_new_host and limit < (spec.budget or 0) else None
    return Quote(verdicts, turned_down, rate * leases, likely, spec.budget, None, new_host_limit=pauses_at)
