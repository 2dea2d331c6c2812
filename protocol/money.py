"""Amounts of money. The code counts the token's smallest unit in integers, and people type and read USDC."""

import re

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError

DECIMALS = 6
USDC = 1_000_000
HOUR_MS = 3_600_000

_AMOUNT = r"\$?\s*(\d{0,20})(?:\.(\d*))?\s*(?:usdc?|\$)?"


def parse_usdc(text: str) -> int:
    match = re.fullmatch(_AMOUNT, text.strip(), re.IGNORECASE | re.ASCII)
    if not match or not (match[1] or match[2]):
        raise InputError(f"{text!r} is not an amount of USDC. {_advice(text)}")
    fraction = (match[2] or "").rstrip("0")
    if len(fraction) > DECIMALS:
        raise InputError(f"{text!r} is finer than USDC's {DECIMALS} decimals. Round it.")
    units = int(match[1] or 0) * USDC + int(fraction.ljust(DECIMALS, "0"))
    if units > limits.AMOUNT:
        raise InputError(f"{text!r} is more than the limit of {format_usdc(limits.AMOUNT)} USDC.")
    return units


def _advice(text: str) -> str:
    if re.fullmatch(r"\$?\d+,\d{1,2}", text):
        return f"Did you mean {text.replace(',', '.')}?"
    if "," in text:
        return "Use a point for decimals and no thousands separator, as in 1250.50."
    if hourly := re.fullmatch(r"(\$?[\d.]+)\s*/\s*h\w*", text):
        return f"Prices are already per GPU-hour: did you mean {hourly[1]}?"
    if text.startswith("-"):
        return "It cannot be negative."
    return "Write it like 2.50 or '$2.50' (quoted, or the shell eats the $2)."


def format_usdc(units: int) -> str:
    whole, fraction = divmod(abs(units), USDC)
    decimals = f"{fraction:06d}".rstrip("0").ljust(2, "0")
    return f"{'-' if units < 0 else ''}{whole}.{decimals}"


def format_eth(wei: int) -> str:
    """Format an amount of wei as ETH, to about three significant figures."""
    decimals = max(21 - len(str(wei)), 1)
    return f"{wei / 1e18:.{decimals}f}".rstrip("0").rstrip(".") + " ETH"


def rent(rate: int, ms: int) -> int:
    """Return the cost of `ms` at `rate` an hour, rounded down in the buyer's favour."""
    return rate * ms // HOUR_MS


def affordable_ms(rate: int, amount: int) -> int:
    """Return the longest time whose rent is no more than `amount`."""
    if rate == 0:
        return limits.DURATION_MS
    return min(((amount + 1) * HOUR_MS - 1) // rate, limits.DURATION_MS)
