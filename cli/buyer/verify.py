"""meshctl verify."""

from collections.abc import Iterator
from typing import BinaryIO

import click

from meshpeer.cli.render import gpus_text, json_option, report, usdc
from meshpeer.protocol.text import counted, format_duration, printable
from meshpeer.sdk import MeshError
from meshpeer.sdk.jobs import Json


def verdict(bundle: Json) -> str:
    signed = sum(len(attempt["receipts"]) for attempt in bundle["attempts"])
    simulated = ", on simulated GPUs" if any(attempt["simulated"] for attempt in bundle["attempts"]) else ""
    return (
        f"Sound: job {bundle['job']} cost {usdc(bundle['cost'])}{simulated}, "
        f"by {counted(signed, 'receipt')} that host and buyer both signed."
    )


def _ending(ending: Json | None) -> str:
    if ending is None:
        return "No ending was signed."
    how = (
        f"exit code {ending['exit_code']}"
        if ending["cause"] == "exited"
        else ending["cause"].replace("_", " ")
    )
    return f"The host signed the ending ({how}), with the hashes of the logs and outputs."


def _explain_bundle(bundle: Json) -> Iterator[str]:
    from meshpeer.ledger.bundle import deals_in
    from meshpeer.ledger.eip712 import checksummed

    yield f"The network is {bundle['network']}. The buyer is {bundle['buyer']}."
    for number, (attempt, terms) in enumerate(zip(bundle["attempts"], deals_in(bundle), strict=True), 1):
        yield ""
        yield f"Attempt {number}, on host {attempt['provider']}:"
        gpus, billed = gpus_text(attempt), format_duration(attempt["billed_ms"])
        yield f"- The host signed a bid for {gpus} at {usdc(attempt['price'])} a GPU-hour."
        most = "" if terms.max_cost >= 10**17 else f", for at most {usdc(terms.max_cost)}"
        yield f"- The buyer signed the award{' and an extension' if terms.extension else ''}{most}."
        signed = counted(len(attempt["receipts"]), "receipt")
        yield f"- The host signed {signed} for {billed}. The buyer countersigned each."
        yield f"- {_ending(attempt['ending'])}"
        if trials := attempt.get("trials"):
            yield f"- The receipts cover the results of {counted(len(trials), 'trial')}."
        if (config := terms.award.channel) and attempt["receipts"]:
            yield f"- {attempt['payer']} owes {attempt['receiver']} {usdc(attempt['cost'])} for it."
            yield (
                f"- The payer's key {checksummed(config.payer_authorizer)} signed a voucher for "
                f"{usdc(attempt['receipts'][-1]['voucher']['amount'])} on channel {attempt['channel']}. "
                + (
                    "It was prepaid: only what is owed should be claimed."
                    if terms.scheme.prepayment
                    else "That is for all jobs on it so far."
                )
            )
        else:
            yield "- Nothing is owed."
    yield ""
    yield "This is what both sides agreed to. It does not show that the work was done, or was paid out."


def _explain_sale(sale: Json) -> Iterator[str]:
    yield f"The network is {sale['network']}. Host {sale['provider']} signed that:"
    how = (
        f"a voucher on channel {sale['channel']}" if sale["channel"] else f"transaction {sale['transaction']}"
    )
    yield f"- {sale['payer']} paid {sale['receiver']} {usdc(sale['cost'])}, by {how}. Nothing more is owed."
    yield f"- That bought {gpus_text(sale)} for {format_duration(sale['bought_ms'])}."
    yield f"- The job ran for {format_duration(sale['billed_ms'])}. {_ending(sale['ending'])}"
    yield ""
    yield "This is the host's word alone. The payment can be looked up on the chain."


@click.command()
@click.argument("file", type=click.File("rb"))
@json_option
def verify(file: BinaryIO, as_json: bool) -> None:
    """Check receipts offline, and say who signed what. Exits 0 only if they are sound.

    \b
      meshctl receipts 3f2a --json > receipts.json
      meshctl verify receipts.json
    """
    from meshpeer.ledger.bundle import MAX_BYTES, check_bundle

    try:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise MeshError("it is over 1 GiB")
        found = check_bundle(data)
    except MeshError as error:
        if as_json:
            report(True, {"sound": False, "reason": str(error)}, str)
        raise MeshError(f"{file.name} is NOT sound: {error}.") from None
    if "attempts" in found:
        head, lines, debts = verdict(found), list(_explain_bundle(found)), found["attempts"]
    else:
        head = f"Sound: a job sold over HTTP for {usdc(found['cost'])}."
        lines, debts = list(_explain_sale(found)), [found]
    summary = {"sound": True} | {key: found.get(key) for key in ("network", "job", "buyer", "cost")}
    payments = [
        {key: debt[key] for key in ("provider", "payer", "receiver", "channel", "cost")} for debt in debts
    ]
    explained = summary | {"payments": payments, "explanation": list(filter(None, lines))}
    report(as_json, explained, lambda _: "\n".join(map(printable, [head, "", *lines])))
