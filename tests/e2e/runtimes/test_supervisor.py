"""The provider's end of a supervisor."""

import pytest

from meshpeer.peer.runtimes.process.supervisor_client import SupervisorClient
from meshpeer.protocol.errors import MeshError


async def test_each_dismissed_keeper_says_so():
    for _ in range(2):
        await (supervisor := SupervisorClient()).dismiss()
        with pytest.raises(MeshError, match="was killed"):
            await supervisor.answer()
