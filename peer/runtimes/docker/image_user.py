"""Finding the user that an image runs as, and that user's home, as `docker run` would. Blocking."""

import io
import posixpath
import tarfile
from contextlib import closing
from typing import Any, NamedTuple

from meshpeer.peer.interfaces.runtime import UnsuitableImage, UnusableSource

MAPPED_IDS = 65_536  # the size of the range that Docker is given by default
ACCOUNT_FILE_BYTES = 2**20


class ImageUser(NamedTuple):
    uid: int
    gid: int
    has_name: bool
    home: str | None  # None if the image has no such folder
    has_tmp: bool


def _rows(text: str, fields: int) -> list[list[str]]:
    """Split /etc/passwd or /etc/group. A row's third field is its id."""
    rows = (line.strip().split(":") for line in text.splitlines())
    return [row for row in rows if len(row) >= fields and _is_id(row[2])]


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10


def _find(rows: list[list[str]], wanted: str, what: str) -> list[str] | None:
    """Return the row with that name or id. Only an id may have no row."""
    for row in rows:
        if row[0] == wanted or (_is_id(wanted) and int(row[2]) == int(wanted)):
            return row
    if not _is_id(wanted):
        raise UnusableSource(f"its {what} {wanted!r:.40} does not exist in it")
    return None


def resolve_user(setting: str, passwd: str, groups: str) -> tuple[int, int, str | None]:
    """Turn an image's USER into a uid, a gid and a home. There is no home if passwd lacks the user."""
    user, _, group = setting.partition(":")
    user = user or "0"
    account = _find([row for row in _rows(passwd, 6) if _is_id(row[3])], user, "USER")
    uid = int(account[2] if account else user)
    gid = int(account[3]) if account else 0
    if group:
        row = _find(_rows(groups, 3), group, "group")
        gid = int(row[2] if row else group)
    if max(uid, gid) >= MAPPED_IDS:
        raise UnsuitableImage(f"the image's user has an id above {MAPPED_IDS - 1:,}")
    return uid, gid, account[5] if account else None


class _ContainerFiles:
    """Reads a container that was never started. The engine keeps each path, and its links, inside it."""

    def __init__(self, api: Any, container: str) -> None:
        self._api = api
        self._url = api._url("/containers/{0}/archive", container)

    def exists(self, path: str) -> bool:
        return bool(self._api.head(self._url, params={"path": path}, timeout=self._api.timeout).ok)

    def read(self, path: str) -> str:
        """Return a file's text, or nothing if it is missing, too large or not a plain file."""
        with closing(self._api._get(self._url, params={"path": path}, stream=True)) as response:
            archive = response.raw.read(ACCOUNT_FILE_BYTES, decode_content=True) if response.ok else b""
        try:
            with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as tar:
                member = tar.next()
                file = tar.extractfile(member) if member and member.isfile() else None
                return file.read().decode(errors="replace") if file else ""
        except tarfile.TarError:
            return ""


def read_image_user(api: Any, image: str, labels: dict[str, str]) -> ImageUser:
    """Look into the image, through a container that is made for this and then removed."""
    config = api.inspect_image(image)["Config"] or {}
    # Otherwise Docker would copy the contents of each of the image's volumes.
    host = api.create_host_config(tmpfs=dict.fromkeys(config.get("Volumes") or (), ""), network_mode="none")
    container = api.create_container(image, ["true"], labels=labels, host_config=host)["Id"]
    try:
        files = _ContainerFiles(api, container)
        uid, gid, account_home = resolve_user(
            config.get("User") or "", files.read("/etc/passwd"), files.read("/etc/group")
        )
        variables = dict(line.partition("=")[::2] for line in config.get("Env") or ())
        home = posixpath.normpath(variables.get("HOME") or account_home or "/")
        has_home = posixpath.isabs(home) and home.strip("/") != "" and files.exists(home)
        return ImageUser(uid, gid, account_home is not None, home if has_home else None, files.exists("/tmp"))
    finally:
        api.remove_container(container, v=True, force=True)
