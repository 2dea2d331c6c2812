"""The provider's end of a keeper."""

import pytest

from meshpeer.peer.runtimes.process.supervisor_client import Keeper
from meshpeer.protocol.errors import MeshError


async def test_each_dismissed_keeper_says_so():
    for _ in range(2):
        await (keeper := Keeper()).dismiss()
        with pytest.raises(MeshError, match="was killed"):
            await keeper.answer()
