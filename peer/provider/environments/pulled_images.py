"""Which images a host may say that it has, and how long each took to pull."""

from meshpeer.ledger.database import Database
from meshpeer.peer.interfaces.runtime import Runtime
from meshpeer.protocol.environments import image_tag
from meshpeer.protocol.messages import Pull

MIGRATIONS = [
    [
        """CREATE TABLE pulled_images (
            tag BLOB NOT NULL, buyer TEXT NOT NULL, image TEXT NOT NULL, pull_ms INTEGER NOT NULL,
            PRIMARY KEY (tag, buyer))"""
    ]
]
ANY_BUYER = ""


class PulledImages:
    def __init__(self, db: Database, runtime: Runtime) -> None:
        db.migrate("pulled images", MIGRATIONS)
        self._db = db
        self._runtime = runtime

    def note(self, buyer: str, pull: Pull, image: str, pull_ms: int) -> None:
        """An image that was pulled with a login may be private, so only its buyer is told of it."""
        if pull.image and self._runtime.has_image(image):
            self._db.write(
                "INSERT INTO pulled_images VALUES (?, ?, ?, ?) ON CONFLICT (tag, buyer) "
                "DO UPDATE SET image = ?3, pull_ms = max(pull_ms, ?4)",
                *(image_tag(pull.image), buyer if pull.login else ANY_BUYER, image, max(pull_ms, 1)),
            )

    def saved_ms(self, buyer: str, tag: bytes) -> int:
        """Return how long the image took to pull, or 0 if we do not have it for this buyer."""
        sql = "SELECT image, pull_ms FROM pulled_images WHERE tag = ? AND buyer IN (?, ?)"
        rows = self._db.all(sql, tag, buyer, ANY_BUYER)
        return max((pull_ms for image, pull_ms in rows if self._runtime.has_image(image)), default=0)

    def tidy(self) -> None:
        for (image,) in self._db.all("SELECT DISTINCT image FROM pulled_images"):
            if not self._runtime.has_image(image):
                self._db.write("DELETE FROM pulled_images WHERE image = ?", image)
