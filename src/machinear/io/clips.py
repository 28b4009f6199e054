"""Resolving the user's inputs (recordings, directories, tables and arrays) to a list of clips."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from machinear.core import Array, Audio, Context, InputError, Row, Span, feedback
from machinear.dsp.pieces import NO_CONTEXT
from machinear.io.acquisition import Acquisition, acquisition, bind_audio, bind_path, get_acquisition
from machinear.io.channels import ANY_CHANNEL
from machinear.io.files import FileVersion, PathLike, get_file_version
from machinear.io.loggers import ARRAY_SUFFIXES, TEXT_SUFFIXES, get_suffix, is_logger_file, is_text_file
from machinear.io.recordings import Reader
from machinear.io.tables import read_table
from machinear.io.tables.cells import is_missing
from machinear.io.tables.columns import add_standard_columns, convert_spans_to_seconds, list_columns, normalize_heading

# Tachometers, controller logs and logger files are imported on first use, to keep start-up short.
if TYPE_CHECKING:
    from machinear.dsp.tacho import SpeedProfile
    from machinear.io.context import ControllerLog

MEDIA_SUFFIXES = frozenset([
    ".3gp", ".aac", ".ac3", ".aif", ".aifc", ".aiff", ".amr", ".ape", ".au", ".avi", ".bwf", ".caf", ".flac", ".m4a",
    ".m4v", ".mka", ".mkv", ".mov", ".mp2", ".mp3", ".mp4", ".mpg", ".mts", ".oga", ".ogg", ".opus", ".rf64", ".w64",
    ".wav", ".wave", ".webm", ".wma", ".wmv", ".wv",
])  # fmt: skip
RECORDING_SUFFIXES = MEDIA_SUFFIXES | ARRAY_SUFFIXES
TABLE_SUFFIXES = frozenset([".csv", ".tsv", ".txt", ".jsonl", ".xlsx", ".xls", ".ods"])
MAX_ARRAY_CHANNELS = 32  # A wider array could also be a batch of clips.
END_TOLERANCE_S = 0.06  # A time that is typed to one decimal place may be rounded past the end of the recording.
_SYSTEM_DIRECTORIES = frozenset(["__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"])


@dataclass(frozen=True)
class Clip:
    """A span of a recording that is not loaded yet.

    Attributes:
        source: An absolute path, or audio in memory.
        start_s: The start within the recording.
        end_s: The end, or None for the end of the recording.
        row: The table's row that describes the clip, if there is one.
    """

    source: str | Audio
    start_s: float = 0.0
    end_s: float | None = None
    row: Row | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, str):
            object.__setattr__(self, "source", bind_path(self.source))

    @property
    def path(self) -> str | None:
        return str(self.source) if isinstance(self.source, str) else None

    def get_speed_profile(self) -> SpeedProfile | None:
        """Return the speed on the recording's time axis, from its tachometer or else from the controller log."""
        from machinear.dsp.tacho import SpeedProfile

        settings = get_acquisition(self.source)
        if settings.tacho is not None:
            return _read_tachometer(self.source, settings, self._file_version)
        if settings.log_path is None or self._row_context.rpm is not None:
            return None
        origin_s, duration_s = self._log_alignment
        speeds = self._read_log().get_speeds(origin_s + self.start_s, origin_s + (self.end_s or duration_s))
        return None if speeds is None else SpeedProfile(speeds[0] + self.start_s, speeds[1])

    def get_context(self, start_s: float, end_s: float) -> Context:
        """Return the speed and state between two times of the recording.

        A tachometer takes precedence over the table's row, and the row over the controller log.
        """
        settings = get_acquisition(self.source)
        context = self._row_context
        if settings.tacho is not None:
            rpm = _read_tachometer(self.source, settings, self._file_version).compute_mean_rpm(start_s, end_s)
            if rpm is not None:
                context = Context(rpm, context.state)
        if settings.log_path is not None and None in (context.rpm, context.state):
            origin_s, _ = self._log_alignment
            logged = self._read_log().get_context(origin_s + start_s, origin_s + end_s)
            context = Context(logged.rpm if context.rpm is None else context.rpm, context.state or logged.state)
        return context

    @cached_property
    def _row_context(self) -> Context:
        if not self.row:
            return NO_CONTEXT
        from machinear.io.context import parse_row_context

        return parse_row_context(self.row)

    @cached_property
    def _file_version(self) -> FileVersion:
        return get_file_version(self.path) if self.path else None

    def _read_log(self) -> ControllerLog:
        from machinear.io.context import read_log

        return read_log(str(get_acquisition(self.source).log_path))

    @cached_property
    def _log_alignment(self) -> tuple[float, float]:
        """The recording's start on the controller log's time axis, and its duration, both in seconds."""
        source = self.source
        tags, duration_s = (
            ({}, source.duration_s) if isinstance(source, Audio) else _read_metadata(source, self._file_version)
        )
        return self._read_log().find_recording_start(self.path, tags, duration_s, self.row), duration_s

    def iter_blocks(self, reader: Reader) -> Iterator[Array]:
        """Yield this clip's samples from a `reader` of its source. A clip that extends past the end is an error."""
        start = round(self.start_s * reader.rate_hz)
        stop = None if self.end_s is None else max(start + 1, round(self.end_s * reader.rate_hz))
        position = start
        for block in reader.iter_blocks(start, stop):
            position += len(block)
            yield block
        if position == start or (stop is not None and stop - position > END_TOLERANCE_S * reader.rate_hz):
            end = "the end" if self.end_s is None else f"{self.end_s:g} s"
            duration_s = reader.count_frames() / reader.rate_hz
            raise InputError(
                f"{reader.name} lasts {duration_s:g} s, but {self.start_s:g} s to {end} is asked for. Check the times."
            )

    def read_samples(self, reader: Reader) -> Array:
        """Return `iter_blocks` as one array, ``(frames,)``."""
        return np.concatenate(list(self.iter_blocks(reader)))


@lru_cache(64)
def _read_metadata(path: str, _version: FileVersion) -> tuple[dict[str, str], float]:
    """Return a recording's tags and its duration in seconds."""
    with feedback.use_listener(feedback.Collector()), Reader(path, ANY_CHANNEL) as reader:
        return reader.tags, (reader.header_frame_count or reader.count_frames()) / reader.rate_hz


@lru_cache(8)
def _read_tachometer(source: str | Audio, settings: Acquisition, _version: FileVersion) -> SpeedProfile:
    from machinear.dsp.tacho import estimate_tachometer_speed

    with feedback.use_listener(feedback.Collector()), Reader(source, settings.tacho) as reader:
        if max(reader.channel_count, len(reader.channel_names)) == 1:
            raise InputError(f"{reader.name} has one channel, so it cannot hold both sound and a tachometer.")
        return estimate_tachometer_speed(reader.iter_blocks(), reader.rate_hz, settings.pulses_per_turn)


@dataclass(frozen=True, slots=True)
class GapFinder:
    """Finds the gap just before an event, where its background can be measured.

    Attributes:
        guard_s: The margin between a gap and the events on both sides.
        min_duration_s: A shorter gap is not used.
        max_duration_s: A longer gap is cut to its last part.
    """

    guard_s: float = 0.05
    min_duration_s: float = 0.1
    max_duration_s: float = 2.0

    def find_gap(self, previous_end_s: float, start_s: float) -> Span | None:
        """Return the gap between the end of one event and the start of the next, if it is long enough."""
        gap_end_s = start_s - self.guard_s
        gap_start_s = max(previous_end_s + self.guard_s, gap_end_s - self.max_duration_s)
        return (gap_start_s, gap_end_s) if gap_end_s - gap_start_s >= self.min_duration_s else None

    def find_preceding_gaps(self, clips: Sequence[Clip]) -> dict[int, Span]:
        """Return the gap before each clip that has one, by index. Clips may overlap and be in any order."""
        gaps = {}
        end_by_source: dict[object, float] = {}
        for index, clip in sorted(enumerate(clips), key=lambda item: item[1].start_s):
            previous_end_s = end_by_source.get(clip.source, 0.0)
            gap = self.find_gap(previous_end_s, clip.start_s)
            if gap:
                gaps[index] = gap
            end_by_source[clip.source] = max(previous_end_s, clip.end_s or math.inf)
        return gaps


def resolve_clips(inputs: Any, rate_hz: int | None = None) -> list[Clip]:
    """Return the clips that `inputs` describe.

    Args:
        inputs: A recording, directory, table, array, `Audio`, row or data frame, or an iterable of these.
        rate_hz: The sample rate of arrays, and of logger files that store none.
    """
    with acquisition(rate_hz=rate_hz):
        return _resolve_input(inputs, rate_hz)


def _resolve_input(value: Any, rate_hz: int | None) -> list[Clip]:
    if isinstance(value, Clip):
        return [value]
    if isinstance(value, Audio):
        return [Clip(bind_audio(value))]
    if isinstance(value, str | os.PathLike):
        return _resolve_path(os.fspath(value))
    if isinstance(value, Mapping):
        return [make_clip_from_row(value)]
    is_data_frame = hasattr(value, "columns")
    if is_data_frame and "path" in list_columns(map(str, value.columns)):
        rows = [{normalize_heading(str(key)): row[key] for key in row} for row in value.to_dict("records")]
        convert_spans_to_seconds(rows, add_standard_columns(rows), "The data frame")
        return [make_clip_from_row(row) for row in rows]
    if hasattr(value, "index") and hasattr(value, "to_dict") and "path" in value.keys():  # noqa: SIM118
        return [make_clip_from_row(value.to_dict())]
    samples = _convert_numeric(value)
    if samples is not None:
        if samples.ndim > 2 or (samples.ndim == 2 and not samples.shape[1] <= MAX_ARRAY_CHANNELS < len(samples)):
            raise InputError(
                f"An array shaped {samples.shape} could be several clips or several channels. Give clips as a list, "
                "list(array), and channels as Audio(array, rate_hz), shaped (frames, channels)."
            )
        return [Clip(bind_audio(Audio(samples, rate_hz)))]  # type: ignore[arg-type]
    if is_data_frame:
        raise InputError(f"A data frame needs a column named 'path'. This one has: {list(value.columns)[:20]}.")
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [clip for item in value for clip in _resolve_input(item, rate_hz)]
    raise InputError(f"Sound must be given as a path, an array or a table's row, not as {type(value).__name__}.")


def _convert_numeric(value: Any) -> Array | None:
    """Return an array, a pandas object or a flat list as an array, or None if it does not hold numbers."""
    if isinstance(value, list | tuple):
        is_flat = len(value) > 1 and isinstance(value[0], int | float | np.number)
        return np.array(value, np.float32) if is_flat else None
    array = np.asarray(value) if hasattr(value, "__array__") else None
    return array if array is not None and array.dtype.kind in "iuf" and array.ndim else None


def _resolve_path(path: str) -> list[Clip]:
    if os.path.isdir(path):
        recordings = find_recordings(path)
        if not recordings:
            feedback.report_failure(InputError(f"{path} holds no recordings."))
        return [Clip(recording) for recording in recordings]
    if _is_table(path):
        return [make_clip_from_row(row) for row in read_table(path)]
    return [Clip(os.path.abspath(path))]


def _is_table(path: str) -> bool:
    """Return whether a file is a table of recordings, not a logger file. A file that is neither counts as a table."""
    if get_suffix(path) not in TABLE_SUFFIXES:
        return False
    if get_suffix(path) not in TEXT_SUFFIXES or not os.path.isfile(path):
        return True
    from machinear.io.loggers.text import find_signal_layout

    layout = find_signal_layout(path)
    # A table with an unknown heading for its recordings has columns of numbers too, but beside file names.
    return layout is None or any(get_suffix(cell) in RECORDING_SUFFIXES | TEXT_SUFFIXES for cell in layout.first_cells)


def make_clip_from_row(row: Mapping[str, Any]) -> Clip:
    """Return the clip for a row with a `path`, and optionally a `start` and an `end` in seconds."""
    if not isinstance(row.get("path"), str | os.PathLike):
        raise InputError(f"Each row needs a recording under 'path', and this one has none: {dict(row)}")
    start_s, end_s = (None if is_missing(row.get(column)) else float(row[column]) for column in ("start", "end"))
    path = os.path.abspath(row["path"])
    return Clip(path, start_s or 0.0, end_s, {**row, "path": path})


def find_recordings(directory: PathLike) -> list[str]:
    """Return the absolute paths of the recordings in and below `directory`, with ``take2`` before ``take10``.

    Beside media files, a logger file counts only if it has a sample rate and does not share its stem with one of them.
    """
    media_paths = []
    logger_paths = []
    visited = set()
    for parent, directories, names in os.walk(os.path.abspath(directory), onerror=_report_unreadable, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:
            directories.clear()
            continue
        visited.add(real_parent)
        directories[:] = sorted(name for name in directories if name[0] != "." and name not in _SYSTEM_DIRECTORIES)
        for path in (os.path.join(parent, name) for name in names if name[0] != "."):
            if get_suffix(path) in MEDIA_SUFFIXES:
                media_paths.append(path)
            elif is_logger_file(path):
                logger_paths.append(path)
    if logger_paths:
        media_stems = {os.path.splitext(path)[0] for path in media_paths}
        candidates = (path for path in logger_paths if os.path.splitext(path)[0] not in media_stems)
        logger_paths = [path for path in candidates if _has_signal(path, requires_rate=bool(media_paths))]
    return sorted(media_paths + logger_paths, key=make_natural_sort_key)


def is_recording(path: PathLike) -> bool:
    """Return whether a file is a recording, by its name. A text file needs an absolute path, and is inspected."""
    path = os.fspath(path)
    if os.path.basename(path).startswith("."):
        return False
    if is_text_file(path):
        return os.path.isabs(path) and os.path.isfile(path) and _has_signal(path, requires_rate=False)
    return get_suffix(path) in RECORDING_SUFFIXES


def make_natural_sort_key(text: str) -> tuple[list[Any], str]:
    """Return a key that ignores case and compares runs of digits as numbers."""
    parts = re.split(r"([0-9]{1,18})", text)
    return [int(part) if index % 2 else part.casefold() for index, part in enumerate(parts)], text


def _has_signal(path: str, requires_rate: bool) -> bool:
    from machinear.io.loggers.decoder import has_signal

    return has_signal(path, get_acquisition(path).rate_hz, requires_rate, get_file_version(path))


def _report_unreadable(error: OSError) -> None:
    feedback.report_failure(InputError(f"{error.filename} cannot be searched: {error.strerror}."))
