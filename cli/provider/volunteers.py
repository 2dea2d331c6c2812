"""meshpeer volunteers."""

import click

from meshpeer.cli.provider.running import ask_provider
from meshpeer.cli.render import facts, json_option, report, table, usdc
from meshpeer.sdk.jobs import Json


def _rows(account: Json) -> list[tuple[object, ...]]:
    """A volunteer's row, and one more for each other place that its payouts went to."""
    name = account["key"][:8] + " (dropped)" * account["dropped"]
    earlier = dict(account["paid_to"])
    paid_here = earlier.pop(account["address"], 0)
    amounts = account["pending"], account["owed"], paid_here
    rows: list[tuple[object, ...]] = [(name, account["address"] or "", account["tasks"], *map(usdc, amounts))]
    rows += [("", f"{address} (replaced)", "", "", "", usdc(paid)) for address, paid in earlier.items()]
    if unrecorded := account["paid"] - sum(account["paid_to"].values()):
        rows.append(("", "(not recorded)", "", "", "", usdc(unrecorded)))
    return rows


def _text(found: Json) -> str:
    if not found["url"]:
        return "The page is closed, and its link will not work again."
    local = found["url"].startswith("http://")
    head = facts(
        ("link", found["url"] + "  (for this machine alone: others need https, under [volunteers])" * local),
        ("connected", found["connected"]),
        ("price", f"{usdc(found['price'])} a GPU-hour"),
        ("paid from", found["purse"] if found["price"] else None),
        ("problem", found["problem"]),
    )
    rows = [row for account in found["accounts"] for row in _rows(account)]
    header = "VOLUNTEER", "ADDRESS", "TASKS", "UNCHECKED", "OWED", "PAID"
    return f"{head}\n\n{table(header, rows)}" if rows else head


@click.command()
@click.option("--pay", is_flag=True, help="Pay all that is owed now, however little.")
@click.option("--close", is_flag=True, help="Send them away. The next link is a new one.")
@json_option
def volunteers(pay: bool, close: bool, as_json: bool) -> int:
    """Print the link by which a browser lends its GPU, and show the volunteers' accounts."""
    found = ask_provider("POST", f"/v1/volunteers?pay={pay}") if pay or not close else {}
    report(as_json, ask_provider("DELETE", "/v1/volunteers") if close else found, _text)
    return bool(pay and found["problem"])
