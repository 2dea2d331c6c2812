"""What a job's environment is built from, and how buyer and host recognise the same one again."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from meshpeer.protocol import limits
from meshpeer.protocol.codec import Model, digest, dump
from meshpeer.protocol.manifest import Entry, check_text_path

# The data of a log's PHASE frames. A log starts with "reused", or has its build between the other two.
Phase = Literal["building", "built", "reused"]
WHOLE_FOLDER = b"."


class Recipe(Model):
    """All that a build is given. So two builds of one recipe on one image can stand in for each other."""

    requirements: Annotated[str, AfterValidator(check_text_path)] | None = None
    setup: Annotated[str, Field(pattern=r"^[^\x00]*$")] | None = None
    paths: Annotated[tuple[bytes, ...], Field(max_length=limits.BUILD_PATHS)] = ()  # of the upload
    variables: tuple[str, ...] = ()  # names from the job's environment
    secrets: tuple[str, ...] = ()  # the same, but a new value does not make a new environment
    owner: str | None = None  # the member of a team, whose secrets may have fetched private packages

    def files(self, uploaded: Iterable[Entry]) -> list[Entry]:
        """Pick the entries that are at or under one of `paths`."""
        named = set(self.paths)
        if WHOLE_FOLDER in named:
            return list(uploaded)
        chosen: dict[bytes, Entry] = {}
        for entry in uploaded:  # a folder comes before its contents
            if entry.path in named or entry.path.rpartition(b"/")[0] in chosen:
                chosen[entry.path] = entry
        return list(chosen.values())

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: env[name] for name in (*self.variables, *self.secrets) if name in env}

    def tag(self, image: str | None, uploaded: Iterable[Entry], env: Mapping[str, str]) -> bytes:
        """Hash the recipe with the image's name, and with the contents of its files and variables."""
        files = [(each.path, each.digest, each.executable, each.target) for each in self.files(uploaded)]
        values = [env.get(name) for name in self.variables]
        return digest(dump([self.model_dump(), image, files, values]))


def image_tag(image: str) -> bytes:
    """What an auction tells hosts of a job's image."""
    return digest(image.encode())
