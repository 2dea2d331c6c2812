"""The provider's side of a started lease's conversation: logs and receipts out, payments in."""

from pathlib import Path

import trio

from meshpeer.peer.concurrency import race
from meshpeer.peer.interfaces.files import Files
from meshpeer.peer.job_log import BATCH_BYTES, PIECE_BYTES
from meshpeer.peer.messaging.link import Link
from meshpeer.peer.provider.running_lease import RunningLease
from meshpeer.peer.provider.workloads.trials import Trials
from meshpeer.peer.transfer.folder_sync import FolderSender
from meshpeer.protocol import limits
from meshpeer.protocol.errors import PeerFault
from meshpeer.protocol.messages import (
    Assign,
    Done,
    Extend,
    Fetch,
    Heartbeat,
    Message,
    Output,
    Pause,
    Payment,
    ReceiptMessage,
    Release,
    Saved,
    Started,
    Stop,
)

BATCH_RECEIPTS, BATCH_S = 100, 0.2


class LeaseSession:
    def __init__(self, link: Link, lease: RunningLease, files: Files, outputs: Path) -> None:
        self._link = link
        self._lease = lease
        self._files = files
        self._outputs = outputs

    async def run(self, outputs_seen: int = 0, receipts_seen: int = 0) -> None:
        await self._link.send(Started())
        await race(self._listen, lambda: self._speak(outputs_seen, receipts_seen))

    async def _listen(self) -> None:
        lease = self._lease
        while True:
            match await self._link.receive(
                Payment, Assign, Extend, Pause, Stop, Fetch, Release, within_s=limits.IDLE_LINK_S
            ):
                case Payment() as payment:
                    await lease.take(payment)
                case Assign() as assign if isinstance(lease.job, Trials):
                    lease.job.assign(assign)
                case Extend(extension=extension):
                    await lease.extend(extension)
                case Pause(paused=paused):
                    lease.pause(paused)
                case Stop():
                    lease.stop("cancelled")
                case Fetch():
                    if not lease.receipts.paid.ending:
                        raise PeerFault("a request for outputs before the last receipt was paid")
                    await FolderSender(self._link, self._files, lease.outputs, self._outputs, None).complete()
                case Release():
                    lease.stop("cancelled")
                    lease.released.set()
                    return await self._link.send(Done())

    async def _speak(self, outputs_seen: int, receipts_sent: int) -> None:
        lease, offset, warned, told = self._lease, 0, False, Saved(digest=None)
        size, timed_at, timed_offset = PIECE_BYTES, trio.current_time(), 0
        while not (lease.receipts.issued.ending and receipts_sent >= lease.receipts.issued.count):
            pieces, offset = lease.log.batch(offset, size)
            messages: list[Message] = [
                Output(stream=stream, data=data) for stream, data in pieces[outputs_seen:]
            ]
            outputs_seen = max(outputs_seen - len(pieces), 0)
            if told != lease.checkpoints.news:
                messages.append(told := lease.checkpoints.news)
            for sequence in range(max(receipts_sent, lease.receipts.paid.count), lease.receipts.issued.count)[
                :BATCH_RECEIPTS
            ]:
                receipt, receipt_chain = lease.receipts.unpaid[sequence]
                # The last receipt vouches for the whole log, so it goes after it.
                if not (receipt_chain.ending and offset < lease.log.file.size):
                    messages.append(ReceiptMessage(receipt=receipt))
                    receipts_sent = sequence + 1
            if lease.restarting and not warned:
                messages.append(Heartbeat(frozen=True, restarting=True))
                warned = True
            if pieces and not messages:  # the buyer has these
                await trio.lowlevel.checkpoint()
                continue
            if not messages:
                young = lease.receipts.paid.billed_ms < limits.YOUNG_MS
                with trio.move_on_after(limits.YOUNG_HEARTBEAT_S if young else limits.HEARTBEAT_S):
                    await lease.changed.wait()
                    continue
                messages.append(Heartbeat(frozen=lease.meter.state == "frozen", restarting=lease.restarting))
            await self._link.send(*messages)
            # A receipt waits for the batch in front of it, so a batch is what crosses in a moment.
            if (took_s := trio.current_time() - timed_at) > 1:
                size = int(min(max((offset - timed_offset) / took_s * BATCH_S, PIECE_BYTES), BATCH_BYTES))
                timed_at, timed_offset = trio.current_time(), offset
            if isinstance(lease.job, Trials) and lease.log.file.size - offset < PIECE_BYTES:
                await lease.job.gather()
        await trio.sleep_forever()
