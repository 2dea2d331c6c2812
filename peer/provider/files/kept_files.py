"""What finished jobs wrote beside their outputs. Their buyers may fetch it for a day, while there is room."""

import logging
from contextlib import suppress
from pathlib import Path

import trio

from meshpeer.peer.interfaces.files import Files
from meshpeer.peer.provider.files.workspace import KEPT
from meshpeer.protocol import limits
from meshpeer.protocol.errors import FileError

log = logging.getLogger(__name__)

CHECK_EVERY_S = 10  # running jobs may soon need the room


class KeptFiles:
    def __init__(self, files: Files, root: Path) -> None:
        self._files = files
        self._root = root
        self._added = trio.Event()

    def folder(self, buyer: str, lease: str) -> Path:
        return self._root / f"{lease}.{buyer}"

    def add(self, buyer: str, lease: str, lease_folder: Path) -> None:
        with suppress(FileError):
            self._files.move(lease_folder / KEPT, self.folder(buyer, lease))
        self._added.set()

    async def run(self) -> None:
        while True:
            self._added = trio.Event()
            try:
                if not await self._files.expire(self._root, limits.KEEP_OUTPUTS_S):
                    await self._added.wait()
            except FileError as error:
                log.warning("cannot clear the files that jobs left: %s", error)
            await trio.sleep(CHECK_EVERY_S)
