"""A provider's public endpoint, where any x402 client buys a job: 402, pay, run, fetch."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import trio
from fastapi import FastAPI, Header, Query, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import Field, StrictInt

from meshpeer.gpu.spec import parse_spec
from meshpeer.ledger.chain import Rejected, Unsuccessful
from meshpeer.ledger.sale_receipt import make_sale_receipt
from meshpeer.ledger.sales import Sold
from meshpeer.peer.buyer.job.spec import Program
from meshpeer.peer.interfaces.runtime import UnusableSource
from meshpeer.peer.provider.payments.x402_sales import ByChannel, Declined, Order, X402Sales, price_of
from meshpeer.peer.provider.running_lease import RunningLease
from meshpeer.peer.web.http.downloads import contents
from meshpeer.peer.web.http.failures import failure, new_api
from meshpeer.peer.web.http.openapi import OCTETS
from meshpeer.peer.web.provider import x402_headers as wire
from meshpeer.peer.web.views import OfferView
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import ChainError, InputError, MeshError, NotFound
from meshpeer.protocol.leases import Transfer
from meshpeer.protocol.log_frames import STDERR, STDOUT
from meshpeer.protocol.manifest import Entry
from meshpeer.protocol.records import Need
from meshpeer.protocol.text import format_duration

LONGEST_WAIT_S = 60
# A job's bytes are never a page, whatever they hold.
_AS_DATA = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}

Signature = Annotated[str | None, Header(alias="PAYMENT-SIGNATURE")]


class OrderBody(Program):
    seconds: Annotated[StrictInt, Field(ge=1)]


def x402_api(x402_sales: X402Sales, max_ms: int) -> FastAPI:
    api = new_api("meshpeer x402", list(OrderBody.model_fields))

    @api.exception_handler(MeshError)
    async def failed(request: Request, error: MeshError) -> JSONResponse:
        status = {InputError: 422, UnusableSource: 422, NotFound: 404}.get(type(error), 503)
        message = str(error)
        if isinstance(error, Unsuccessful):
            message = f"{message} If it was charged, send the same request and payment again."
        elif isinstance(error, ChainError):  # its words name the operator's RPC service
            message = "The host cannot use the chain now."
        return failure(status, message, {"Retry-After": "30"} if status == 503 else None)

    _buying_routes(api, x402_sales, max_ms)
    _job_routes(api, x402_sales)
    return api


def _buying_routes(api: FastAPI, x402_sales: X402Sales, max_ms: int) -> None:
    channels, provider = x402_sales.channels, x402_sales.provider

    def ask_for_payment(request: Request, need: Need, ms: int, declined: Declined | None = None) -> Response:
        offer = x402_sales.quote(need)
        what = f"{offer.count} x {offer.gpu.model} for {format_duration(ms)}"
        error, behind = (str(declined), declined.account) if declined else ("Payment required", None)
        required = wire.payment_required(channels, str(request.url), what, price_of(offer, ms), error, behind)
        return JSONResponse(required, 402, {"PAYMENT-REQUIRED": wire.header(required)})

    def duration_ms(seconds: int) -> int:
        if seconds * 1000 > max_ms:
            raise InputError(f"This host sells at most {max_ms // 1000} seconds at a time.")
        return seconds * 1000

    @api.get("/v1/offers")
    async def offers() -> list[OfferView]:
        """Prices are for a GPU-hour, in the token's smallest unit."""
        inventory, host = provider.inventory, provider.system.identity.id
        # A browser's tasks need files, which an HTTP buyer cannot send.
        sold = (offer for offer in inventory.offers if not offer.gpu.is_volunteered)
        return [OfferView.of(host, o.model_copy(update={"price": inventory.price(o.gpu)})) for o in sold]

    @api.post("/v1/jobs", status_code=201)
    async def buy(
        request: Request,
        body: OrderBody,
        signature: Signature = None,
        retry_key: Annotated[str | None, Header(alias="Idempotency-Key", min_length=16)] = None,
    ) -> Response:
        """Answers once the job has started. The price is for all of `seconds`, used or not."""
        need = body.need
        ms = duration_ms(body.seconds)
        if signature is None:
            x402_sales.require_room(x402_sales.quote(need))
            return ask_for_payment(request, need, ms)
        payment = wire.read_payment(signature)
        if isinstance(payment, wire.RefundRequest):
            raise InputError("A refund is asked for with GET /v1/jobs.")
        body_digest = digest(await request.body())
        key_digest = digest(retry_key.encode()) if retry_key else None
        order = Order(
            body.command, body.env, body.image, body.registry_login, need, ms, body_digest, key_digest
        )
        try:
            sold = await x402_sales.sell(order, payment)
        except (Declined, Rejected) as error:
            return ask_for_payment(
                request, need, ms, error if isinstance(error, Declined) else Declined(str(error))
            )
        await provider.ledger.flush()
        headers = {"PAYMENT-RESPONSE": wire.header(paid(sold, payment)), "Location": f"/v1/jobs/{sold.token}"}
        return JSONResponse(_view(x402_sales, sold), 201, headers)

    def paid(sold: Sold, payment: ByChannel | Transfer) -> wire.Json:
        if isinstance(payment, Transfer):
            return wire.payment_response(channels, sold.payer, sold.transaction, sold.amount, None, None)
        account = provider.ledger.accounts[payment.voucher.channel]
        moved = payment.deposit.amount if payment.deposit else 0
        return wire.payment_response(channels, sold.payer, sold.transaction, moved, account, sold.amount)

    @api.get("/v1/jobs")
    async def quote_or_refund(
        request: Request,
        gpu: str = "any",
        seconds: Annotated[int, Query(ge=1)] = 1,
        signature: Signature = None,
    ) -> Response:
        """Without a payment, a quote. With x402's refund payload, it gives back what a channel has left."""
        need = parse_spec(gpu)
        ms = duration_ms(seconds)
        if signature is None:
            return ask_for_payment(request, need, ms)
        asked = wire.read_payment(signature)
        if not isinstance(asked, wire.RefundRequest):
            raise InputError("A job is bought with POST /v1/jobs. Nothing was charged.")
        try:
            amount, transaction, account = await x402_sales.refund(*asked)
        except Declined as declined:
            return ask_for_payment(request, need, ms, declined)
        response = wire.payment_response(channels, account.config.payer, transaction, amount, account, None)
        return JSONResponse({"refunded": amount}, headers={"PAYMENT-RESPONSE": wire.header(response)})


def _view(x402_sales: X402Sales, sold: Sold) -> dict[str, Any]:
    lease = x402_sales.provider.find_running(sold.lease)
    last = x402_sales.provider.ledger.last_receipt(sold.lease)
    state = "running"
    code = None
    reason = None
    ending = last.ending if last else None
    if ending:
        code = ending.exit_code if ending.cause == "exited" else None
        if code == 0:
            state = "succeeded"
        elif ending.cause == "cancelled":
            state = "cancelled"
        else:
            state = "failed"
        reason = ending.problem or ending.detail or (None if code == 0 else ending.cause)
    elif sold.lease not in x402_sales.provider.leases:
        again = "" if last else " Send the same request and payment again, at no charge."
        state, reason = "failed", f"The host lost the job.{again}"
    files = lease.outputs.files if lease else []
    return {
        "id": sold.token,
        "url": f"/v1/jobs/{sold.token}",
        "state": state,
        "exit_code": code,
        "reason": reason,
        "cost": sold.amount,
        "billed_ms": last.billed_ms if last else 0,
        "outputs": [
            {"path": _name(entry), "bytes": entry.size, "blake3": entry.digest.hex()} for entry in files
        ],
    }


def _name(entry: Entry) -> str:
    return entry.path.decode(errors="backslashreplace")


def _job_routes(api: FastAPI, x402_sales: X402Sales) -> None:
    provider = x402_sales.provider

    def find(job: str) -> Sold:
        sold = x402_sales.sales.of_token(job)
        if sold is None:
            raise NotFound("There is no such job.")
        return sold

    def lease_of(job: str) -> RunningLease | None:
        return provider.find_running(find(job).lease)

    def kept(job: str) -> RunningLease:
        lease = lease_of(job)
        if lease is None:
            raise NotFound(
                "The job's logs and outputs are gone. They are kept for 24 hours, or until a DELETE."
            )
        return lease

    @api.get("/v1/jobs/{job}")
    async def status(job: str, wait_s: Annotated[float, Query(ge=0)] = 0) -> dict[str, Any]:
        """Waits up to `wait_s`, and a minute at most, for the job to end."""
        if lease := lease_of(job):
            with trio.move_on_after(min(wait_s, LONGEST_WAIT_S)):
                await lease.until_ended()
        return _view(x402_sales, find(job))

    @api.post("/v1/jobs/{job}/cancel")
    async def cancel(job: str) -> dict[str, Any]:
        if lease := lease_of(job):
            lease.stop("cancelled")
        return await status(job, LONGEST_WAIT_S)

    @api.delete("/v1/jobs/{job}", status_code=204)
    async def delete(job: str) -> None:
        """Stops it, and deletes its logs and outputs. The receipt stays."""
        await cancel(job)
        if lease := lease_of(job):
            lease.released.set()

    @api.get("/v1/jobs/{job}/logs")
    async def logs(
        job: str, stream: Literal["stdout", "stderr"] | None = None, follow: bool = False
    ) -> Response:
        lease = kept(job)
        wanted = {"stdout": [STDOUT], "stderr": [STDERR], None: [STDOUT, STDERR]}[stream]

        async def pieces() -> AsyncIterator[bytes]:
            offset = 0
            while not lease.gone:  # or else its file is closed
                frames, offset = lease.log.batch(offset)
                if frames:
                    yield b"".join(data for kind, data in frames if kind in wanted)
                    await trio.lowlevel.checkpoint()
                elif follow and not lease.receipts.issued.ending:
                    await lease.changed.wait()
                else:
                    return

        return StreamingResponse(pieces(), media_type="text/plain", headers=_AS_DATA)

    @api.get("/v1/jobs/{job}/outputs/{path:path}")
    async def output(job: str, path: str) -> Response:
        """Only what the last receipt lists can be named, so no path leads anywhere else."""
        lease = kept(job)
        entry = next((e for e in lease.outputs.files if _name(e) == path), None)
        if entry is None:
            raise NotFound(
                "The job wrote no such file." if lease.receipts.issued.ending else "The job has not ended."
            )
        body = contents(provider.system.files, lease.workspace.output.root, None, [entry])
        headers = _AS_DATA | {"Content-Length": str(entry.size), "Content-Disposition": "attachment"}
        return StreamingResponse(body, media_type=OCTETS, headers=headers)

    @api.get("/v1/jobs/{job}/receipt")
    async def receipt(job: str) -> dict[str, Any]:
        """Signed by the host. `meshctl verify` checks it."""
        return make_sale_receipt(provider.system.mesh, x402_sales.receipt(find(job)))
