"""What a sweep leaves the user: a folder for each trial, its logs, and one table of it all."""

import csv
import io
import json
import math
import re
from collections.abc import Container, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import compress

from meshpeer.peer.buyer.paths import BuyerPaths
from meshpeer.peer.buyer.workloads.sweep.trials import Result, Trial, TrialStore
from meshpeer.peer.folders.layout import LOGS, METRICS_FILES, TABLE
from meshpeer.peer.interfaces.system import System
from meshpeer.peer.job_log import JobLog
from meshpeer.protocol import limits
from meshpeer.protocol.codec import digest
from meshpeer.protocol.errors import FileError, InputError, PeerError
from meshpeer.protocol.log_frames import STDERR, STDOUT
from meshpeer.protocol.manifest import PARTS, Entry, Manifest, assemble, moved_under
from meshpeer.protocol.text import text_of

METRICS_BYTES, METRICS, METRIC_CHARS, COLUMNS = 16 * limits.MIB, 100, 200, 1000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def folder_of(trial: Trial) -> bytes:
    """With the parameters in its name, so that another grid's trial never lands in it."""
    params = ",".join(f"{name}={text_of(value)}" for name, value in trial.params.items())
    name = re.sub(r"[^\w.=,+-]", "_", params, flags=re.ASCII)[:80]
    mark = "" if name == params else f"-{digest(params.encode(errors='replace')).hex()[:6]}"
    return f"{trial.number + 1:04}-{name}{mark}".encode()


def log_path(trial: Trial, stream: str) -> str:
    return f"{LOGS}{folder_of(trial).decode()}.{stream}"


def _flatten(value: object, name: str, depth: int = 0) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict) and depth < 4:
        for key, inner in value.items():
            yield from _flatten(inner, f"{name}.{key}" if name else key, depth + 1)
    elif not isinstance(value, dict | list):
        plain = value if not isinstance(value, float) or math.isfinite(value) else str(value)
        yield _clean(name), _clean(plain) if isinstance(plain, str) else plain


def _clean(text: str) -> str:
    return text[:METRIC_CHARS].encode(errors="replace").decode()


def _parse_metrics(texts: list[bytes], metrics: dict[str, object]) -> None:
    """A bad line among good ones, such as a last one that was cut short, is skipped."""
    for text in filter(bytes.strip, texts):
        with suppress(ValueError):
            if isinstance(found := json.loads(text), dict):
                flat = _flatten(found, "")
                metrics.update(each for each in flat if len(metrics) < METRICS or each[0] in metrics)
                continue
        if len(texts) == 1:
            raise ValueError


def _cell(value: object) -> str:
    """A spreadsheet would run text that starts like a formula."""
    text = text_of(value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(text) else text


def table(trials: list[Trial]) -> bytes:
    params, own = list(trials[0].params), ["trial", "state", "exit_code", "seconds", "folder", "reason"]
    metrics = list({name: None for trial in trials if trial.result for name in trial.result.metrics})[
        :COLUMNS
    ]
    header = [own[0], *(f"param.{name}" if name in own else name for name in params), *own[1:4]]
    header += [*(f"metric.{name}" if name in (*own, *params) else name for name in metrics), *own[4:]]
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, header))
    for trial in trials:
        row = [trial.number + 1, *(trial.params[name] for name in params)]
        if result := trial.result:
            row += [result.state, result.exit_code, result.ran_ms / 1000, *map(result.metrics.get, metrics)]
            row += [folder_of(trial).decode(), result.reason]
        else:
            row += ["missing", *[None] * (len(metrics) + 4)]
        writer.writerow(map(_cell, row))
    return text.getvalue().encode(errors="replace")


class SweepResults:
    def __init__(self, system: System, paths: BuyerPaths, trials: TrialStore) -> None:
        self.store = paths.results  # has the trials' outputs, by content
        self._system = system
        self._paths = paths
        self._trials = trials

    async def read_metrics(self, outputs: Manifest) -> dict[str, object]:
        """Of JSON Lines, the last value of each name."""
        system, metrics = self._system, dict[str, object]()
        for entry in (entry for entry in outputs.entries if entry.path in METRICS_FILES and entry.size):
            if entry.size > METRICS_BYTES:
                raise InputError(f"Its {entry.path.decode()} is over 16 MiB, so it was not read.")
            data = b""
            with closing(system.files.source(self.store, self.store, [entry])) as source:
                while piece := await source.read():
                    data += piece
            try:
                await system.compute(
                    partial(
                        _parse_metrics, data.splitlines() if entry.path.endswith(b"l") else [data], metrics
                    )
                )
            except (ValueError, RecursionError):
                raise InputError(
                    f"Its {entry.path.decode()} is not a JSON object, so it was not read."
                ) from None
        return metrics

    def log_of(self, result: Result) -> Iterator[tuple[int, bytes]]:
        with closing(self._system.files.open_log(self._paths.log(result.member))) as file:
            for kind, data, end in JobLog(file).frames(result.span[0]):
                if end > result.span[1]:
                    break
                if kind in (STDOUT, STDERR):
                    yield kind, data

    async def export(self, sweep: str, delivered: Container[int] = ()) -> Manifest:
        """Puts the logs and the table into the store of results, beside the trials' outputs."""
        files, trials, entries = self._system.files, self._trials.all(sweep), list[Entry]()
        outputs, logs = self._trials.outputs(sweep), dict[bytes, tuple[Entry, Result, int]]()
        for trial in trials:
            if trial.number in outputs and trial.number not in delivered:
                entries += moved_under(folder_of(trial), outputs[trial.number].entries)
            for name, (size, hashed) in trial.result.streams.items() if trial.result else ():
                path = log_path(trial, name).encode()
                entries.append(
                    entry := Entry(path=path, kind="file", size=size, digest=bytes.fromhex(hashed))
                )
                assert trial.result
                logs[entry.digest] = entry, trial.result, STDOUT if name == "stdout" else STDERR
        text = table(trials)
        entries.append(Entry(path=TABLE.encode(), kind="file", size=len(text), digest=digest(text)))
        lacking = list(
            compress(logs.values(), await files.missing(self.store, [log[0] for log in logs.values()]))
        )
        await files.remove(self.store / PARTS / (lacking[0][0] if lacking else entries[-1]).digest.hex())
        with closing(
            files.sink(self.store, [*(log[0] for log in lacking), entries[-1]], durable=False)
        ) as sink:
            try:
                pending = bytearray()
                for _, result, wanted in lacking:
                    for data in (data for kind, data in self.log_of(result) if kind == wanted):
                        pending += data
                        if len(pending) > limits.CHUNK_BYTES:
                            await sink.write(bytes(pending))
                            pending.clear()
                await sink.write(bytes(pending) + text)
            except PeerError:
                raise FileError(
                    "The agent's copy of a trial's log is damaged. Run the sweep with --fresh."
                ) from None
        notes = (
            f"trial {number + 1}: {what}"
            for number, manifest in outputs.items()
            for what in manifest.left_out
        )
        return assemble(entries, notes, bounded=False)
