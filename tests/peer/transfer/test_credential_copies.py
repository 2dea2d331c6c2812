"""Credentials in the places where programs and people copy them. Each is made at run time."""

import json
import os
import secrets

import pytest
import trio

from meshpeer.peer.transfer.disk import DiskFiles

PASSWORD, TOKEN = (
    "k9" + secrets.token_hex(8),
    "hf_" + "".join(secrets.choice("AbCdEfGhIjKlMnOpQrStUvWxYz") for _ in range(34)),
)
PLOT = {"outputs": [{"data": {"image/png": os.urandom(100_000).hex()}}]}


def is_sent(tmp_path, name, text):
    (path := tmp_path / "code" / name).parent.mkdir(parents=True)
    path.write_text(text)
    return bool(trio.run(DiskFiles().snapshot, tmp_path / "code", tmp_path / "store").files)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("__pycache__/a.cpython-311.pyc", f"\0{TOKEN}"),
        ("a.ipynb", json.dumps({"cells": [{"source": [f"login(token='{TOKEN}')"]}, PLOT]})),
        ("a.py", f'wandb.login(key="{secrets.token_hex(20)}")'),
        ("db.yaml", f"url: postgresql://admin:{PASSWORD}@db.corp.internal:5432/x"),
        *((name, "a word") for name in ("prod.env.local", ".Renviron", "hf_token.txt")),
    ],
    ids=["compiled", "notebook", "login", "URL", "env", "R", "token"],
)
def test_it_stays_behind(tmp_path, name, text):
    assert not is_sent(tmp_path, name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ipynb", json.dumps({"cells": [PLOT]})),
        ("a.py", "wandb.login(key=os.environ['KEY'])"),
        ("db.yaml", "url: postgresql://user:mysecretpassword1@db.internal/x"),
        ("ci.yaml", f"url: postgresql://user:{PASSWORD}@localhost/x"),
        ("tokens.txt", "the\nof"),
    ],
    ids=["notebook", "login", "example", "local", "vocabulary"],
)
def test_its_harmless_twin_is_sent(tmp_path, name, text):
    assert is_sent(tmp_path, name, text)
