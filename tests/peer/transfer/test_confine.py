"""Opening paths within a job's folder."""

from contextlib import closing

import psutil
import pytest

from meshpeer.peer.transfer.confine import Confined


def test_a_bad_path_leaks_no_descriptor(tmp_path):
    before = psutil.Process().num_fds()
    for _ in range(20):
        with closing(Confined(tmp_path)) as folder, pytest.raises(ValueError, match="plain relative"):
            folder.folder(b"a/../b")
        with pytest.raises(ValueError, match="plain relative"):
            Confined(tmp_path, b"a/../b")
    assert psutil.Process().num_fds() <= before
