"""meshctl offers."""

import time

import click

from meshpeer.cli.buyer.completion import complete_gpu
from meshpeer.cli.render import gpu_name, json_option, offers_table, report, table
from meshpeer.protocol.errors import MeshError
from meshpeer.protocol.money import format_usdc
from meshpeer.protocol.text import format_duration, printable, short_id
from meshpeer.sdk import Mesh
from meshpeer.sdk.jobs import Json


def _age(row: Json) -> str:
    age_s = max(int(time.time() - row["fetched_ms"] / 1000), 1)
    return format_duration(1000 * age_s) + (" (stale)" if row["stale"] else "")


def _comparison(found: Json) -> str:
    cheapest = {gpu_name(offer): offer for offer in reversed(found["offers"])}
    ours = [(f"mesh, {short_id(o['provider'])}", name, o, "now") for name, o in cheapest.items()]
    theirs = [(each["market"], each["gpu_model"], each, _age(each)) for each in found["prices"]]
    rows = [
        (
            where,
            name,
            f"{o['vram_bytes'] / 2**30:.0f} GiB" if o["vram_bytes"] else "",
            o["gpu_count"],
            format_usdc(o["price"]),
            age,
        )
        for where, name, o, age in sorted(ours + theirs, key=lambda row: row[2]["price"])
    ]
    problems = [
        printable(f"{each['name']}: {each['problem']}") for each in found["sources"] if each["problem"]
    ]
    listed = table(("WHERE", "GPU", "VRAM", "COUNT", "USD/GPU-HOUR", "AGE"), rows) if rows else "No prices."
    return "\n".join([listed, *[""] * bool(problems), *problems])


@click.command()
@click.option(
    "--gpu",
    metavar="SPEC",
    default="any",
    shell_complete=complete_gpu,
    help="Only hosts that could run this.",
)
@click.option("--compare", is_flag=True, help="Beside the prices of other markets.")
@json_option
def offers(gpu: str, compare: bool, as_json: bool) -> None:
    """List the GPUs on the network, cheapest first.

    \b
      meshctl offers --gpu h100:8
      meshctl offers --gpu h100 --compare
    """
    with Mesh() as mesh:
        if compare:
            if not (outside := mesh.outside(gpu))["sources"]:
                raise MeshError(
                    f"No outside price is fetched until you ask. Add to {mesh.home.buyer_file}: "
                    'outside.sources = ["akash", "aws", "runpod", "vastai"]'
                )
            return report(as_json, {"offers": mesh.offers(gpu)} | outside, _comparison)

        def render(found: list[Json]) -> str:
            problem = not found and (mesh.agent() or {}).get("problem")
            return offers_table(found) if found else f"No offers{f': {problem}' if problem else ''}."

        return report(as_json, mesh.offers(gpu), render)
