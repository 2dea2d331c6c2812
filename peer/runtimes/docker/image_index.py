"""Which images a host has pulled, who may run each, and what their registries last said of them."""

import time
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter

from meshpeer.peer.config.keys import write_private
from meshpeer.protocol.codec import digest, dump
from meshpeer.protocol.errors import FileError
from meshpeer.protocol.images import Image

TRUST_LOGIN_S = 86_400  # a login may be revoked, so what it was told is not believed for ever
ANSWERS = 256  # for one image


class Known(BaseModel):
    ours: bool  # only what we pulled is ever evicted
    # The repositories under whose names it may be run. None means any, for an image pulled with no login.
    repositories: list[str] | None
    used: float = Field(default_factory=time.time)
    digests: list[str] = []  # the names under which it was pulled, each as REPOSITORY@DIGEST
    answers: dict[str, float] = {}  # when a registry last gave this image, by the hash of the question


_INDEX = TypeAdapter(dict[str, Known])


def _question(image: Image, login: str | None) -> str:
    """The login is a part of it, so that one buyer's answer never serves a buyer with another login."""
    return digest(dump([str(image), login])).hex()


class ImageIndex(dict[str, Known]):
    """By the image's id."""

    def __init__(self, path: Path) -> None:
        super().__init__(_INDEX.validate_json(path.read_bytes()) if path.exists() else {})
        self._path = path

    def save(self) -> None:
        try:
            write_private(self._path, _INDEX.dump_json(dict(self)))
        except OSError as error:
            raise FileError(f"Cannot write {self._path.name}: {error.strerror}.") from None

    def pulled_as(self, pinned: Image) -> str | None:
        return next((image_id for image_id, known in self.items() if str(pinned) in known.digests), None)

    def remember(self, image: Image, login: str | None, image_id: str) -> None:
        question, answers = _question(image, login), self[image_id].answers
        is_new = question not in answers
        self.forget(image, login)
        answers[question] = time.time()
        if len(answers) > ANSWERS:
            del answers[next(iter(answers))]
        if is_new:
            self.save()

    def forget(self, image: Image, login: str | None) -> None:
        question = _question(image, login)
        for known in self.values():
            known.answers.pop(question, None)

    def last_answer(self, image: Image, login: str | None) -> str | None:
        """Return the id of the image that the registry last gave for this name and this login."""
        question = _question(image, login)
        oldest = time.time() - TRUST_LOGIN_S if login else 0
        return next((key for key, known in self.items() if known.answers.get(question, -1) > oldest), None)
