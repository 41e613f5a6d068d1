"""The output file and its resume record.

The record is written first, and holds the text that is about to be appended. After a kill at any moment the output is
therefore a known start plus some of that text, so resuming only ever appends, and anything else is someone's edit.
"""

import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from decisiond.commands.batch.tally import Tally
from decisiond.errors import StartupError
from decisiond.limits import MIB

RECORD_VERSION = 1
_START_AGAIN = "choose another --output, or delete this one to start again"


class Job(msgspec.Struct, frozen=True):
    """Digests of all that decides the output. A refusal names the fields that differ."""

    input: str
    questions: str
    options: str
    model: str = ""


class _Versioned(msgspec.Struct):
    decisiond_batch: int


class _Record(_Versioned):
    job: Job
    tally: Tally
    output_bytes: int = 0
    output_crc32: int = 0
    pending: str = ""


class Output:
    def __init__(self, path: Path, file: BinaryIO, job: Job) -> None:
        self._path, self._file = path, file
        self._record_path = path.with_name(f"{path.name}.resume")
        self._record = _Record(RECORD_VERSION, job, Tally())
        earlier = self._read_record()
        if os.fstat(file.fileno()).st_size:
            if earlier is None:
                raise StartupError(f"{path} exists and has no resume record, so it is other work; {_START_AGAIN}")
            self._record = earlier
            self._require_same(msgspec.structs.replace(job, model=earlier.job.model))
            self._append_pending(self._pending_bytes_written())

    @property
    def tally(self) -> Tally:
        return self._record.tally

    def use_model(self, fingerprint: str) -> None:
        job = msgspec.structs.replace(self._record.job, model=fingerprint)
        if self._record.output_bytes:
            self._require_same(job)
        self._record.job = job

    def append(self, text: str) -> None:
        """`tally` must already count its rows."""
        if not (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))):
            raise StartupError(f"{self._path} was moved or replaced during the run; put it back, or {_START_AGAIN}")
        self._record.pending = text
        draft = self._record_path.with_name(f"{self._record_path.name}.draft")
        with draft.open("wb") as file:
            _write_through(file, msgspec.json.encode(self._record))
        draft.replace(self._record_path)
        self._append_pending(0)

    def _append_pending(self, already_written: int) -> None:
        record, data = self._record, self._record.pending.encode()
        _write_through(self._file, data[already_written:])
        record.output_bytes += len(data)
        record.output_crc32 = zlib.crc32(data, record.output_crc32)
        record.pending = ""

    def _read_record(self) -> _Record | None:
        if not self._record_path.exists():
            return None
        text = self._record_path.read_bytes()
        try:
            if (version := msgspec.json.decode(text, type=_Versioned).decisiond_batch) != RECORD_VERSION:
                raise StartupError(f"{self._record_path} has format {version}; resume with the release that wrote it")
            return msgspec.json.decode(text, type=_Record)
        except msgspec.DecodeError:
            raise StartupError(
                f"{self._record_path} is not a resume record; move it, or choose another --output"
            ) from None

    def _require_same(self, job: Job) -> None:
        if changed := [name for name in job.__struct_fields__ if getattr(job, name) != getattr(self._record.job, name)]:
            raise StartupError(
                f"cannot resume {self._path}: the {' and the '.join(changed)} changed since its start; {_START_AGAIN}"
            )

    def _pending_bytes_written(self) -> int:
        record, pending = self._record, self._record.pending.encode()
        self._file.seek(0)
        crc32, left = 0, record.output_bytes
        while block := self._file.read(min(left, MIB)):
            crc32, left = zlib.crc32(block, crc32), left - len(block)
        tail = self._file.read(len(pending) + 1)
        if left or crc32 != record.output_crc32 or not pending.startswith(tail):
            raise StartupError(f"cannot resume {self._path}: it was edited since the last run; {_START_AGAIN}")
        return len(tail)


@contextmanager
def open_output(path: Path, job: Job) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} is not a plain file; choose another --output")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another run is writing {path}; wait for it, or choose another --output") from None
        yield Output(path, file, job)


def _write_through(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())
