"""Folders to and from a client on another machine, by content hash as between peers."""

from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from typing import Annotated

from fastapi import FastAPI, Path, Request
from fastapi.responses import Response, StreamingResponse

from meshpeer.peer.buyer.agent import Agent
from meshpeer.peer.world import Sink
from meshpeer.protocol.codec import pack
from meshpeer.protocol.errors import InputError, NotFound
from meshpeer.protocol.manifest import Manifest, unpack_manifest

JOB_ID = r"^[0-9a-f]{12}$"
UPLOADS = 64  # past it, the oldest is dropped
Id = Annotated[str, Path(pattern=JOB_ID)]


@dataclass
class Upload:
    manifest: Manifest
    sink: Sink
    left: int


class Uploads(dict[str, Upload]):
    def take(self, job: str) -> Manifest:
        if job not in self or self[job].left:
            raise InputError("The job's directory has not been uploaded.")
        (upload := self.pop(job)).sink.close()
        return upload.manifest


def courier_routes(api: FastAPI, agent: Agent) -> Uploads:
    uploads, files, store = Uploads(), agent.world.files, agent.desk.snapshots

    @api.put("/v1/uploads/{job}")
    async def offer(job: Id, request: Request) -> dict[str, object]:
        """The body is a manifest. The answer is as the peers' `Want`, with `wanted` in hex."""
        manifest = unpack_manifest(await request.body())
        missing = await files.missing(store, manifest.contents)
        wanted = list(compress(manifest.contents, missing))
        for stale in {job, *list(uploads)[: 1 - UPLOADS]} & uploads.keys():
            uploads.pop(stale).sink.close()
        sink = files.sink(store, wanted, durable=False)
        uploads[job] = Upload(manifest, sink, sum(entry.size for entry in wanted) - sink.held)
        return {"wanted": bytes(missing).hex(), "held": sink.held}

    @api.post("/v1/uploads/{job}")
    async def fill(job: Id, request: Request) -> None:
        """The body is the next of the wanted contents, joined."""
        data = await request.body()
        if job not in uploads or len(data) > uploads[job].left:
            raise NotFound("No upload is waiting for that much.")
        upload = uploads.pop(job)  # so that two requests cannot write at once
        try:
            await upload.sink.write(data)
        except BaseException:
            upload.sink.close()
            raise
        upload.left -= len(data)
        uploads[job] = upload

    @api.get("/v1/jobs/{job}/outputs")
    async def outputs(job: str, checkpoint: bool = False) -> Response:
        """A 32-bit length, a manifest, and its contents, joined."""
        held_in, manifest = await agent.export(agent.find(job), checkpoint=checkpoint)

        async def pieces() -> AsyncIterator[bytes]:
            yield len(packed := pack(manifest)).to_bytes(4) + packed
            with closing(files.source(held_in, held_in, manifest.contents)) as source:
                while data := await source.read():
                    yield data

        return StreamingResponse(pieces(), media_type="application/octet-stream")

    return uploads
