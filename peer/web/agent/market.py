"""The routes that show the market."""

from fastapi import FastAPI
from fastapi.responses import Response

from meshpeer.gpu.spec import parse_spec
from meshpeer.market.matching import Demand, offer_miss
from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.buyer.steps.verify import key_of
from meshpeer.peer.web.views import ListingView, OfferView, ReputationView
from meshpeer.protocol.records import Need, Record

Line = tuple[int, str, str]  # an offer's price, its host, and its JSON


class Offers:
    """Most hosts are strangers whose records have not changed, so their lines are kept from the last call."""

    def __init__(self, agent: Agent) -> None:
        self._directory = agent.discovery.directory
        self._host_history = agent.host_history
        self._proofs = agent.proofs
        self._kept_for: object = None
        self._kept: dict[str, tuple[Record, list[Line]]] = {}

    def _reputation(self, peer: str) -> ReputationView:
        seen, standing = self._host_history.of(peer, None), self._host_history.standing(peer)
        return ReputationView(
            finished=standing.finished,
            failed=standing.failed,
            billed_ms=standing.billed_ms,
            reliability=round(seen.reliability, 4),
        )

    def _lines(self, peer: str, record: Record, demand: Demand, speeds: dict[bytes, int]) -> list[Line]:
        views = (
            ListingView.of(
                peer,
                offer,
                reputation=self._reputation(peer),
                runtime=",".join(record.runtimes),
                internet=record.internet,
                driver=record.machine.driver,
                cuda=record.machine.cuda,
                region=record.machine.region,
                verified_ops_per_s=speeds.get(key_of(peer, offer.gpu)[1]) if speeds else None,
            )
            for offer in record.offers
            if offer_miss(demand, offer, record.terms) is None
            or (offer.gpu.is_volunteered and demand.need == Need())  # on show, though no plain job gets one
        )
        return [(view.price, peer, view.model_dump_json()) for view in views]

    def as_json(self, demand: Demand) -> str:
        speeds, host_history, lines = dict[str, dict[bytes, int]](), self._host_history, list[Line]()
        for (peer, gpu), speed in self._proofs.upheld().items():
            speeds.setdefault(peer, {})[gpu] = speed
        before = self._kept if self._kept_for == (demand, host_history.of_stranger) else {}
        self._kept_for, self._kept = (demand, host_history.of_stranger), {}
        for signed, record in self._directory.selling():
            if (peer := signed.signer) in self._directory.unreachable:
                continue
            if peer in speeds or peer in host_history.standings:
                lines += self._lines(peer, record, demand, speeds.get(peer, {}))
                continue
            if (kept := before.get(peer)) is None or kept[0] is not record:
                kept = record, self._lines(peer, record, demand, {})
            self._kept[peer] = kept
            lines += kept[1]
        return f"[{','.join(line[2] for line in sorted(lines))}]"


def market_routes(api: FastAPI, agent: Agent) -> None:
    listed = Offers(agent)

    @api.get("/v1/offers", tags=["market"], response_model=list[ListingView])
    async def offers(gpu: str = "any") -> Response:
        """What hosts advertise, cheapest first."""
        demand = Demand(parse_spec(gpu))
        await agent.discovery.warm()
        return Response(listed.as_json(demand), media_type="application/json")

    @api.get("/v1/bids", tags=["market"])
    async def bids(gpu: str = "any") -> list[OfferView]:
        """Live bids, the would-be winner first. Nothing is reserved."""
        demand = Demand(parse_spec(gpu))
        await agent.discovery.warm()
        return [
            OfferView.of(e.signed.signer, e.bid.offer)
            for e in await agent.auctioneer.browse(demand).all_bids()
        ]
