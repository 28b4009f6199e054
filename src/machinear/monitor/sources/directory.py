"""A watched directory. Each recording is processed exactly once, however it arrives and wherever it is moved."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypedDict

import numpy as np

from machinear.core import Array, InputError
from machinear.io.channels import Channel
from machinear.io.clips import find_recordings
from machinear.io.recordings.riff import read_wav_length
from machinear.io.timestamps import parse_filename_time
from machinear.monitor.config import SensorConfig
from machinear.monitor.sources.files import RecorderClock, open_file_session, sort_recordings
from machinear.monitor.sources.session import CaptureSession

SETTLED_S = 2.0  # A file that is unchanged for this long is read.
STALLED_S = 30.0  # A truncated file that is unchanged for this long is read to its end.
_RECORD_RETENTION_S = 86_400.0  # How long a removed file is recognised if it returns.
_MAX_REMOVED_RECORDS = 2000  # Bounds the state of a directory from which files are deleted quickly.
_CHUNK_SIZE = 1 << 20  # Bytes or samples processed at once.
_MAX_TRAILING_ZEROS = 256  # Bytes; more suggest space that a copy has allocated and not yet filled.
_CHECKSUM_BYTES = 1 << 16  # Enough audio to distinguish two recordings.
_KEY_PREFIX = "file:"


class _FileRecord(TypedDict, total=False):
    """The progress on one file. The keys are stored, so they must not be renamed."""

    stamp: list[int]  # The size in bytes, and the time of the last change in nanoseconds.
    modified: int  # The modification time in nanoseconds, which a rename preserves.
    written: int  # The size without trailing zeros.
    sum: int  # The CRC-32 of the file.
    mark: int | None  # The CRC-32 of the middle of the written part.
    began: float  # The start time that was assigned to it.
    done_s: dict[str, float]  # See `CaptureSession.processed_until_s`.
    whole: bool  # Whether it was processed to its end.
    gone: float  # The Unix time at which it was first missing.


class _PendingFile(NamedTuple):
    stamp: list[int]
    unchanged_since: float


class DirectoryWatcher:
    """Finds recordings that are new and no longer being written, and tracks how far each has been processed.

    Args:
        sensor: A sensor whose source is ``folder:``.
        state: The sensor's stored state at the start.
        save: Stores one key of that state; None deletes it.
    """

    def __init__(self, sensor: SensorConfig, state: dict[str, Any], save: Callable[[str, Any], None]) -> None:
        self._sensor = sensor
        self._directory = sensor.location
        self._save = save
        self._clock = RecorderClock(sensor.name, state, save)
        self._records: dict[str, _FileRecord] = {
            json.loads(key.removeprefix(_KEY_PREFIX)): record
            for key, record in state.items()
            if key.startswith(_KEY_PREFIX)
        }
        self._pending: dict[str, _PendingFile] = {}
        self._present: set[str] = set()
        self._truncated: set[str] = set()

    def find_ready_files(self) -> list[str]:
        """Return the files that have unprocessed audio, oldest first."""
        if not os.path.isdir(self._directory):
            raise InputError(f"the directory {self._directory} is missing")
        paths = {os.path.relpath(path, self._directory): path for path in find_recordings(self._directory)}
        self._present = set(paths)
        now = time.monotonic()
        pending = {}
        ready = []
        for name, path in paths.items():
            stamp = _read_stamp(path)
            record = self._records.get(name, {})
            if not stamp or (stamp == record.get("stamp") and record["whole"]):
                continue
            previous = self._pending.get(name)
            pending[name] = previous if previous and previous.stamp == stamp else _PendingFile(stamp, now)
            is_stalled = name in self._truncated and stamp == record.get("stamp")
            if now - pending[name].unchanged_since >= (STALLED_S if is_stalled else SETTLED_S):
                ready.append(name)
        self._pending = pending
        if paths and not pending:  # An unmounted share looks empty, and its files will return.
            self._prune_records()
        ready.sort(key=lambda name: pending[name].stamp[1])
        arrival_times = [pending[name].stamp[1] / 1e9 for name in ready]
        return sort_recordings(self._sensor, [paths[name] for name in ready], arrival_times)

    @contextmanager
    def open_session(self, path: str, channel: Channel) -> Iterator[tuple[CaptureSession, Callable[[], None]] | None]:
        """Yield a file's session and a function that saves its progress, or None if it has no new audio.

        A file that has grown resumes, and one that was replaced restarts. One that looks truncated is read as far as
        is safe, and to its end once it has been unchanged for `STALLED_S`.
        """
        name = os.path.relpath(path, self._directory)
        record: _FileRecord = {"stamp": self._pending[name].stamp, "mark": None, "whole": False}
        is_truncated = has_yielded = False
        try:
            contents, is_truncated = _inspect_file(path)
            previous = self._find_previous_record(name, path, record | contents)
            record |= contents
            record["done_s"] = dict(previous.get("done_s", {}))
            if "began" in previous:
                record["began"] = previous["began"]
            is_unchanged = previous.get("sum") == record["sum"] and previous["stamp"][0] == record["stamp"][0]
            if is_unchanged and (previous["whole"] or name in self._truncated):
                is_truncated = False
            if is_unchanged and previous["whole"]:
                record["whole"] = True
            else:
                with open_file_session(self._sensor, path, channel) as session:
                    self._clock.assign_time(session, min(time.time(), record["stamp"][1] / 1e9), record.get("began"))
                    record["began"] = session.start_time
                    session.processed_until_s = record["done_s"]
                    session.is_incomplete = is_truncated
                    if is_truncated:
                        session.blocks = _trim_constant_tail(session.blocks)
                    has_yielded = True
                    yield session, lambda: self._save_record(name, record)
                    record["whole"] = not session.is_incomplete
        except Exception:
            # A truncated file may yet be completed, and one that was moved is found under its new name.
            if not is_truncated and os.path.exists(path):
                record["whole"] = True
                raise
        finally:
            if is_truncated:
                self._truncated.add(name)
            else:
                self._truncated.discard(name)
            if record["whole"] or "sum" in record:
                self._save_record(name, record)
        if not has_yielded:
            yield None

    def _find_previous_record(self, name: str, path: str, current: _FileRecord) -> _FileRecord:
        """Return the record of the same recording from before it grew, moved or was renamed, or an empty one."""

        def is_prefix(record: _FileRecord) -> bool:
            size = record.get("written", record["stamp"][0])
            return size <= current["stamp"][0] and record["mark"] == _checksum_middle(path, size)

        if name in self._records and is_prefix(self._records[name]):
            return self._records[name]
        basename = os.path.basename(name)
        for other, record in self._records.items():
            # Two recordings may have equal content, so the name or the modification time must match too.
            is_missing = other not in self._present
            was_renamed = is_missing and record.get("modified") == current["modified"]
            # `endswith` is a quick filter for directories with many files.
            was_moved = other != name and other.endswith(basename) and os.path.basename(other) == basename
            if was_moved:
                times = {parse_filename_time(os.path.join(self._directory, relative)) for relative in (other, name)}
                was_moved = len(times - {None}) < 2
            if (was_renamed or was_moved) and (
                record.get("sum") == current["sum"] or (is_missing and is_prefix(record))
            ):
                return record
        return {}

    def _prune_records(self) -> None:
        removed = [name for name in self._records if name not in self._present]
        for index, name in enumerate(removed):
            missing_since = self._records[name].get("gone")
            has_expired = missing_since and time.time() - missing_since > _RECORD_RETENTION_S
            if has_expired or len(removed) - index > _MAX_REMOVED_RECORDS:
                self._save_record(name, None)
            elif not missing_since:
                self._save_record(name, self._records[name] | {"gone": time.time()})

    def _save_record(self, name: str, record: _FileRecord | None) -> None:
        self._save(_KEY_PREFIX + json.dumps(name), record)
        if record:
            self._records[name] = record
        else:
            del self._records[name]


def _read_stamp(path: str) -> list[int] | None:
    """Return a file's size and time of last change, or None if it is empty or missing."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)] if status.st_size else None


def _inspect_file(path: str) -> tuple[_FileRecord, bool]:
    """Return a file's checksums, and whether it looks truncated. A copy may set the size first, and leave zeros."""
    size = written_size = checksum = 0
    with open(path, "rb") as file:
        modified_ns = os.fstat(file.fileno()).st_mtime_ns
        for chunk in iter(lambda: file.read(_CHUNK_SIZE), b""):
            data_size = len(chunk.rstrip(b"\0"))
            if data_size:
                written_size = size + data_size
            size += len(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.seek(0)
        wav = read_wav_length(file)
    is_all_silence = wav and written_size <= size - wav.actual_bytes  # A disconnected input, not an unfinished copy.
    has_zero_tail = size - written_size > _MAX_TRAILING_ZEROS and not is_all_silence
    is_short = bool(wav and wav.is_truncated)
    middle_checksum = _checksum_middle(path, written_size)
    record = _FileRecord(modified=modified_ns, written=written_size, sum=checksum, mark=middle_checksum)
    return record, has_zero_tail or is_short


def _checksum_middle(path: str, size: int) -> int | None:
    """Return a checksum of the middle of the first `size` bytes, which appending and a new header do not change."""
    with suppress(OSError), open(path, "rb") as file:
        file.seek(size // 2)
        return zlib.crc32(file.read(min(_CHECKSUM_BYTES, size // 4)))
    return None


def _trim_constant_tail(blocks: Iterable[Array]) -> Iterator[Array]:
    """Yield the samples without the run of one constant value at their end."""
    run_value = np.float32(0)
    run_length = 0
    for block in blocks:
        differing = np.flatnonzero(block != block[-1])
        run_start = differing[-1] + 1 if len(differing) else 0
        if run_start or block[-1] != run_value:
            for offset in range(0, run_length, _CHUNK_SIZE):
                yield np.full(min(_CHUNK_SIZE, run_length - offset), run_value)
            run_value = block[-1]
            run_length = 0
        if run_start:
            yield block[:run_start]
        run_length += len(block) - run_start
