"""A simulation's results as one HTML page, with its plots inside it."""

import io
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from meshpeer.protocol.money import USDC
from meshpeer.simulations.results import Results

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)); gap: 0 2rem }
svg { width: 100%; height: auto } h2 { font-size: 1.05rem; margin-bottom: 0 } code { overflow-wrap: anywhere }
th { text-align: left; font-weight: normal; color: #5a6474; padding-right: 2rem; vertical-align: top }
td { overflow-wrap: anywhere } .bad { color: #b3261e } .good { color: #1a7f4b }
"""
_LOOK = {
    "svg.fonttype": "none",
    "svg.hashsalt": "meshsim",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _plots(results: Results) -> Iterator[tuple[str, str, str, Callable[[Any], object]]]:
    """Yield each plot's title, its two axis labels, and a function that draws it."""
    samples = results.samples
    times = [sample.at_s for sample in results.samples]
    starts = sorted(results.start_s)

    def starting(axes: Any) -> None:
        axes.step(starts, [100 * (n + 1) / len(starts) for n in range(len(starts))], where="post")
        axes.set_xlim(left=0)

    def prices(axes: Any) -> None:
        some = results.prices[:: max(len(results.prices) // 2000, 1)]
        axes.plot(
            [at_s for at_s, _ in some], [price / USDC for _, price in some], ".", markersize=3, alpha=0.6
        )

    def load(axes: Any) -> None:
        axes.plot(times, [100 * sample.leased / max(sample.gpus, 1) for sample in samples])
        axes.set_ylim(0, 102)

    def messages(axes: Any) -> None:
        for role, counts in results.messages.items():
            axes.plot(
                [100 * (n + 0.5) / len(counts) for n in range(len(counts))],
                sorted(counts),
                ".-",
                label=role,
                markevery=max(len(counts) // 50, 1),
            )
        axes.set_yscale("symlog")
        axes.legend()

    def losses(axes: Any) -> None:
        shares = {who: 100 * lost / max(results.spent, 1) for who, lost in sorted(results.losses.items())}
        axes.bar_label(axes.barh(list(shares), list(shares.values())), fmt=" %.2f%%")
        axes.set_xlim(0, 1.25 * max([*shares.values(), 0.1]))

    def cost(axes: Any) -> None:
        axes.plot(times, [sample.rate / USDC for sample in samples], label="the auction's")
        axes.plot(times, [sample.best_rate / USDC for sample in samples], "--", label="the best possible")
        axes.legend()

    yield "Time to start", "seconds from submission", "% of jobs", starting
    yield "Prices", "seconds", "USDC a GPU-hour", prices
    yield "Utilisation", "seconds", "% of honest GPUs leased", load
    yield "Messages a node", "% of nodes", "messages sent", messages
    yield "Losses", "% of all that honest buyers spent", "", losses
    yield "Cost of the allocation", "seconds", "USDC an hour", cost


def _svg(x_label: str, y_label: str, draw: Callable[[Any], object]) -> str:
    with rc_context(_LOOK):  # type: ignore[arg-type]
        figure = Figure(figsize=(6, 3.3), layout="constrained")
        drawn = io.StringIO()
        draw(figure.add_subplot(xlabel=x_label, ylabel=y_label))
        figure.savefig(drawn, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    document = drawn.getvalue()
    return document[document.index("<svg") :]


def page(title: str, description: str, command: str, rows: list[tuple[str, str]], results: Results) -> str:
    broken = "".join(
        f"<li>{escape(f'{v.promise}, at {v.at_s} s: {v.detail}')}</li>" for v in results.violations
    )
    verdict = f'<ul class="bad">{broken}</ul>' if broken else '<p class="good">Every promise held.</p>'
    table = "".join(f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in rows)
    plots = "".join(
        f"<section><h2>{heading}</h2>{_svg(x_label, y_label, draw)}</section>"
        for heading, x_label, y_label, draw in _plots(results)
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>meshsim: {escape(title)}</title><style>{STYLE}</style><h1>{escape(title)}</h1>"
        f"<p>{escape(description)}</p><p><code>{escape(command)}</code></p>{verdict}"
        f"<table>{table}</table><main>{plots}</main></html>"
    )
