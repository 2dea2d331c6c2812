import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshpeer.protocol import limits
from meshpeer.protocol.errors import InputError
from meshpeer.protocol.money import affordable_ms, format_usdc, parse_usdc, rent
from meshpeer.protocol.text import parse_duration_ms, printable


@pytest.mark.parametrize("text", ["2.5", "2.50", "$2.50", " 2.5 USDC", "2.5usd", "02.500000000", "2.50$"])
def test_amounts_as_people_type_them(text):
    assert parse_usdc(text) == 2_500_000


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("2,50", "Did you mean 2.50"),
        ("1,250", "no thousands separator"),
        ("2.5/hr", "did you mean 2.5"),
        ("-1", "negative"),
        ("0.0000001", "6 decimals"),
        ("9" * 15, "limit"),
        *((text, "Write it like") for text in ["", ".", "1e3", "nan", "1.2.3", "\u0663"]),
    ],
)
def test_a_mistyped_amount_gets_its_likely_fix(text, advice):
    with pytest.raises(InputError, match=advice):
        parse_usdc(text)


@given(st.integers(0, limits.AMOUNT))
def test_an_amount_survives_printing(units):
    assert parse_usdc(format_usdc(units)) == units


@given(st.integers(1, 10**12), st.integers(0, 10**12))
def test_affordable_time_is_the_longest_within_the_amount(rate, amount):
    ms = affordable_ms(rate, amount)
    assert rent(rate, ms) <= amount
    assert ms == limits.DURATION_MS or rent(rate, ms + 1) > amount


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5H", "1 hour 30 min", "5400s"])
def test_durations(text):
    assert parse_duration_ms(text) == 5_400_000


@pytest.mark.parametrize(("text", "advice"), [("30", "30s, 30m or 30h"), ("8x", "Write"), ("0s", "range")])
def test_an_unclear_duration_is_not_guessed(text, advice):
    with pytest.raises(InputError, match=advice):
        parse_duration_ms(text)


@given(st.text())
def test_a_strangers_text_cannot_steer_a_terminal(text):
    assert not set(printable(f"\x1b[2J{text}\r\n\u202e")) & set("\x1b\r\n\u202e")
