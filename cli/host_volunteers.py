"""meshpeer volunteers."""

import click

from meshpeer.cli.host_running import ask_provider
from meshpeer.cli.render import facts, json_option, report, table, usdc
from meshpeer.sdk.jobs import Json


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
    rows = [
        (
            each["key"][:8] + " (dropped)" * each["dropped"],
            each["address"] or "",
            each["tasks"],
            *(usdc(each[name]) for name in ("pending", "owed", "paid")),
        )
        for each in found["accounts"]
    ]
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
