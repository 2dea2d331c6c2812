"""meshpeer volunteers."""

import click

from meshpeer.cli.provider.connection import ask_provider
from meshpeer.cli.render import facts, json_option, report, table, usdc
from meshpeer.sdk.jobs import Json


def _rows(account: Json) -> list[tuple[object, ...]]:
    """Return a volunteer's row, and one more row for each other address that it was paid at."""
    name = account["key"][:8]
    if account["dropped"]:
        name += " (dropped)"
    earlier = dict(account["paid_to"])
    paid_here = earlier.pop(account["address"], 0)
    amounts = account["pending"], account["owed"], paid_here
    rows: list[tuple[object, ...]] = [(name, account["address"] or "", account["tasks"], *map(usdc, amounts))]
    rows += [("", f"{address} (replaced)", "", "", "", usdc(paid)) for address, paid in earlier.items()]
    unrecorded = account["paid"] - sum(account["paid_to"].values())
    if unrecorded:
        rows.append(("", "(not recorded)", "", "", "", usdc(unrecorded)))
    return rows


def _status_text(status: Json) -> str:
    if not status["url"]:
        return "The page is closed, and its link will not work again."
    link = status["url"]
    if link.startswith("http://"):
        link += "  (for this machine alone: others need https, under [volunteers])"
    head = facts(
        ("link", link),
        ("connected", status["connected"]),
        ("price", f"{usdc(status['price'])} a GPU-hour"),
        ("paid from", status["purse"] if status["price"] else None),
        ("problem", status["problem"]),
    )
    rows = [row for account in status["accounts"] for row in _rows(account)]
    header = "VOLUNTEER", "ADDRESS", "TASKS", "UNCHECKED", "OWED", "PAID"
    return f"{head}\n\n{table(header, rows)}" if rows else head


@click.command()
@click.option("--pay", is_flag=True, help="Pay everything that is owed now, even small amounts.")
@click.option("--close", is_flag=True, help="Disconnect the volunteers. The current link stops working.")
@json_option
def volunteers(pay: bool, close: bool, as_json: bool) -> int:
    """Show the volunteers' link and their accounts.

    A volunteer opens the link in a browser to lend its GPU.
    """
    status: Json = {}
    if pay or not close:
        status = ask_provider("POST", f"/v1/volunteers?pay={pay}")
    shown = ask_provider("DELETE", "/v1/volunteers") if close else status
    report(as_json, shown, _status_text)
    return 1 if pay and status["problem"] else 0
