"""What the agent's API answers with. Money is in the token's smallest unit; prices are for a GPU-hour."""

from typing import Self

from pydantic import BaseModel

from meshpeer.ledger.store import LeaseRow
from meshpeer.peer.buyer.jobs import Job, State
from meshpeer.protocol.records import Benchmark, Offer


class OfferView(BaseModel):
    provider: str
    gpu_model: str
    gpu_count: int
    vram_bytes: int
    price: int
    simulated: bool
    linked: int
    benchmark: Benchmark | None

    @classmethod
    def of(cls, provider: str, offer: Offer, **more: object) -> Self:
        gpu = offer.gpu
        return cls(
            provider=provider,
            gpu_model=gpu.model,
            gpu_count=offer.count,
            vram_bytes=gpu.vram_bytes,
            price=offer.price,
            simulated=gpu.simulated,
            linked=offer.linked,
            benchmark=offer.benchmark,
            **more,
        )


class ReputationView(BaseModel):
    """This buyer's own experience of the host."""

    finished: int
    failed: int
    billed_ms: int
    reliability: float  # the chance, as the auction takes it, that a lease ends well


class ListingView(OfferView):
    reputation: ReputationView
    runtime: str
    internet: bool
    driver: str | None
    cuda: str | None


class AttemptView(OfferView):
    lease: str
    started_ms: int | None
    ended_ms: int | None
    billed_ms: int
    cost: int  # with a prepayment that has not come back
    metered: int
    prepaid: int
    reason: str | None


class JobView(BaseModel):
    id: str
    state: State
    exit_code: int | None
    reason: str | None
    cost: int
    url: str | None = None
    path: str | None  # to its host, while it has one
    command: list[str]
    gpu: str
    budget: int | None
    created_ms: int
    ended_ms: int | None
    checkpoint_ms: int | None
    checkpoint_bytes: int | None
    attempts: list[AttemptView]

    @classmethod
    def of(cls, job: Job, leases: list[LeaseRow], path: str | None = None) -> Self:
        attempts = [
            AttemptView.of(
                row.deal.provider,
                row.deal.bid.offer,
                lease=row.deal.lease,
                started_ms=row.started_ms,
                ended_ms=row.ended_ms,
                billed_ms=row.paid_ms,
                cost=row.cost,
                metered=row.paid,
                prepaid=row.deal.award.prepay,
                reason=row.reason,
            )
            for row in leases
        ]
        return cls(
            id=job.id,
            state=job.state,
            exit_code=job.exit_code,
            reason=job.reason,
            cost=sum(row.cost for row in leases),
            path=None if job.ended_ms else path,
            command=job.spec.command,
            gpu=job.spec.gpu,
            budget=job.spec.budget,
            created_ms=job.created_ms,
            ended_ms=job.ended_ms,
            checkpoint_ms=job.checkpoint_ms,
            checkpoint_bytes=job.checkpoint_bytes,
            attempts=attempts,
        )


class FetchView(BaseModel):
    out: str
    files: int
    bytes: int


class AgentView(BaseModel):
    running: bool = True
    id: str
    pid: int
    network: str
    providers: int
    live_jobs: int
    problem: str | None
    connections: dict[str, int]
    tasks: int
