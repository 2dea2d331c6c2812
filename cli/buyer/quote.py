"""What --dry-run shows."""

from meshpeer.cli.render import MESH_FAILED, facts, gpus_text, note, report, table, usdc
from meshpeer.protocol.text import counted, format_bytes, short_id
from meshpeer.sdk.jobs import Json

SHOWN = 20


def _text(quote: Json) -> str:
    rows = [
        (
            short_id(bid["provider"]),
            gpus_text(bid),
            usdc(bid["price"]),
            "wins" if bid["wins"] else f"loses for {bid['reason']}" if bid["reason"] else "bids",
        )
        for bid in quote["bids"]
    ]
    rows += [
        (short_id(host["provider"]), "", "", f"out for {host['reason']}") for host in quote["turned_down"]
    ]
    more = f"\nand {len(rows) - SHOWN} more, which --json lists" if len(rows) > SHOWN else ""
    hourly, likely, most = quote["hourly_cost"], quote["likely_cost"], quote["max_cost"]
    hours = f", which lasts {most / hourly:,.1f} hours" if most and hourly else ""
    files = quote["upload_files"]
    costs = facts(
        ("cost", None if hourly is None else f"{usdc(hourly)} an hour"),
        ("likely", None if likely is None else f"{usdc(likely)}, by how long this command took before"),
        ("at most", None if most is None or hourly is None else f"{usdc(most)}{hours}"),
        ("upload", f"{counted(files, 'file')}, {format_bytes(quote['upload_bytes'])}" if files else None),
    )
    hosts = table(("HOST", "GPUS", "PRICE/GPU-HOUR", "RESULT"), rows[:SHOWN]) + more if rows else ""
    return "\n\n".join(filter(None, (hosts, costs)))


def show_quote(quote: Json, as_json: bool) -> int:
    """Exits 125 where the job could not run, and 0 where it would run or queue."""
    report(as_json, quote, _text)
    for what in quote["left_out"]:
        note(f"not uploaded: {what}")
    if limit := quote["new_host_limit"]:
        note(f"the job would pause at your limit of {usdc(limit)} for a new host. Raise --new-host-limit.")
    if quote["problem"]:
        note(quote["problem"])
    return 0 if quote["would_run"] else MESH_FAILED
