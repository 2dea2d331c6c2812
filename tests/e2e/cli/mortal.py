"""Runs a node that SIGKILLs itself at its Nth commit. Run as: python mortal.py N agent HOME, or N provider.

An even N dies just before commit N / 2, and an odd one just after it, before anything is sent.
"""

import itertools
import os
import signal
import sys

from meshpeer.cli import agent, meshpeer
from meshpeer.ledger.database import Database

point, role, steps, commit = int(sys.argv[1]), sys.argv[2], itertools.count(), Database._commit


def fatal_commit(db):
    writing = db._db.in_transaction and os.path.exists(os.environ["ARMED"])
    for step in (lambda: commit(db), lambda: None):
        if writing and next(steps) == point:
            os.kill(os.getpid(), signal.SIGKILL)
        step()


Database._commit = fatal_commit
sys.argv = [role, *sys.argv[3:]]
(agent if role == "agent" else meshpeer).main()
