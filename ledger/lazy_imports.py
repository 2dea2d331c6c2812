"""Importing eth-account and web3 on first use. Call these functions in a worker thread.

eth-account takes about a quarter of a second to import. web3 imports it, and adds half as much again.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from web3 import Web3

_importing = threading.Lock()


@contextmanager
def _recursion_limit_kept() -> Iterator[None]:
    """Ignore every request to change Python's recursion limit.

    Both libraries import py_ecc, which raises the limit to 100,000. Deeply nested JSON would then crash
    the interpreter, instead of raising RecursionError. Restoring the limit afterwards is not enough,
    because other threads parse JSON during the import.
    """
    with _importing:
        set_limit = sys.setrecursionlimit
        sys.setrecursionlimit = lambda limit: None
        try:
            yield
        finally:
            sys.setrecursionlimit = set_limit


@cache
def eth_account() -> Any:
    """Return eth-account's `Account`, which signs transactions and encrypts keystores."""
    with _recursion_limit_kept():
        from eth_account import Account
    return Account


@cache
def offline_web3() -> "Web3":
    """Return a `Web3` that has no connection. It only encodes and decodes, and `rpc.py` does the I/O."""
    with _recursion_limit_kept():
        from web3 import BaseProvider, Web3
    return Web3(BaseProvider(), middleware=[])
