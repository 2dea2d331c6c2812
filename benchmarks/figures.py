"""Timing things in turn, and setting the figures side by side."""

import statistics
import subprocess
import time
from functools import partial

HEADER = ("WORK", "MESHPEER", "YARDSTICK", "", "RATIO", "TARGET", "")


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turn(rounds, *contenders):
    """Return each contender's results. They run interleaved, so that a noisy moment affects all."""
    return list(zip(*([contender() for contender in contenders] for _ in range(rounds)), strict=True))


def batch(contender):
    return [contender() for _ in range(30)]


def spread(values, unit, scale):
    low, median, high = (value * scale for value in statistics.quantiles(values, n=4, method="inclusive"))
    form = ",.1f" if median < 100 else ",.0f"
    return f"{median:{form}} {unit} ({low:{form}}-{high:{form}})"


def row(name, ours, theirs, yardstick, unit, scale, target):
    ratio = statistics.median(ours) / statistics.median(theirs)
    met = ratio <= target if unit == "ms" else ratio >= target
    goal = f"{'<=' if unit == 'ms' else '>='} {target}"
    figures = spread(ours, unit, scale), yardstick, spread(theirs, unit, scale)
    return name, *figures, f"{ratio:.2f}", goal, "met" if met else "MISSED"


def command(*words):
    return partial(timed, partial(subprocess.run, words, check=True, capture_output=True))


def limit_row(name, value, unit, limit, *, at_least=False):
    met = value >= limit if at_least else value <= limit
    return (
        name,
        f"{value:,.2f} {unit}",
        "",
        "",
        "",
        f"{'>=' if at_least else '<='} {limit}",
        "met" if met else "MISSED",
    )
