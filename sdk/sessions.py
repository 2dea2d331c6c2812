"""Another command in a running job."""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from meshpeer.protocol.errors import MeshError
from meshpeer.sdk.client import AgentLost, Client
from meshpeer.sdk.logs import Output, gather, read_log

PIECE_BYTES = 2**20


class Completed(NamedTuple):
    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


def _terminal(size: tuple[int, int]) -> dict[str, object]:
    kind = os.environ.get("TERM", "")
    return {
        "rows": size[0],
        "columns": size[1],
        "kind": kind if re.fullmatch(r"[A-Za-z0-9_.+-]{1,60}", kind) else "xterm",
    }


class Session:
    """Iterate over it for the output, after which `exit_code` is set. Closing it ends the command."""

    def __init__(
        self,
        client: Client,
        job_path: str,
        command: list[object],
        terminal: tuple[int, int] | None,
        node: int | None,
    ) -> None:
        self.exit_code: int | None = None
        self._client, self._stack = client, ExitStack()
        body = {"command": command, "terminal": terminal and _terminal(terminal), "node": node}
        self._response = self._stack.enter_context(client.open("POST", f"{job_path}/exec", body))
        self._path = f"/v1/sessions/{self._response.getheader('session')}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()
        self._response.close()

    def write(self, data: bytes) -> None:
        for at in range(0, len(data), PIECE_BYTES):
            self._client.call("POST", self._path, data[at : at + PIECE_BYTES])

    def close_input(self) -> None:
        self._client.call("POST", self._path, b"")

    def resize(self, rows: int, columns: int) -> None:
        self._client.call("POST", f"{self._path}/terminal", _terminal((rows, columns)))

    def feed(self, pieces: Iterable[bytes]) -> None:
        """Write all of them and close the input, from a thread of its own."""

        def write_all() -> None:
            with suppress(MeshError):  # it has ended without reading everything
                for data in pieces:
                    self.write(data)
                self.close_input()

        threading.Thread(target=write_all, daemon=True).start()

    def __iter__(self) -> Iterator[Output]:
        for item in read_log(self._client, self._response):
            if isinstance(item, Output):
                yield item
            elif item.name == "lost":
                raise MeshError(item.message)
            elif item.name == "exited":
                self.exit_code = item.fields["code"]
        if self.exit_code is None:
            raise AgentLost

    def communicate(self, data: bytes = b"") -> Completed:
        self.feed([data])
        streams = gather(self)
        assert self.exit_code is not None
        return Completed(self.exit_code, streams["stdout"], streams["stderr"])
