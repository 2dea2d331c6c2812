"""What the reader of outside prices says when a source fails."""

from urllib.error import HTTPError, URLError

import pytest
import requests

from meshpeer.cli import price_feed

LIBRARY_TEXT = "a library's text"


def wrapped_refusal():
    response = requests.Response()
    response.status_code = 401
    error = RuntimeError(LIBRARY_TEXT)
    error.__cause__ = requests.HTTPError(LIBRARY_TEXT, response=response)
    return error


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (HTTPError("", 503, LIBRARY_TEXT, {}, None), "It answers HTTP 503."),
        (wrapped_refusal(), "It answers HTTP 401."),
        (URLError(LIBRARY_TEXT), "It cannot be reached."),
        (requests.JSONDecodeError(LIBRARY_TEXT, "", 0), "Its prices could not be read."),
        (KeyError(LIBRARY_TEXT), "Its prices could not be read."),
    ],
)
def test_an_unexpected_error_is_told_in_our_words(monkeypatch, error, words):
    def fail(source):
        raise error

    monkeypatch.setattr(price_feed, "read_prices", fail)
    monkeypatch.setattr("logging.disable", lambda: None)
    monkeypatch.setattr("sys.argv", ["price_feed", "source"])
    with pytest.raises(SystemExit) as exited:
        price_feed.main()
    monkeypatch.undo()
    assert exited.value.code.startswith(words)
    assert LIBRARY_TEXT not in exited.value.code
