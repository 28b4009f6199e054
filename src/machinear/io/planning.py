"""Planning work in chunks of about equal duration, by grouping short clips and splitting long ones."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from machinear.core import Audio, InputError, feedback
from machinear.io.channels import ANY_CHANNEL
from machinear.io.clips import Clip
from machinear.io.recordings import Reader

MAX_CHUNK_CLIPS = 64  # Bounds the memory and the latency of one chunk.
_ASSUMED_BYTES_PER_S = 50_000  # Only balances chunks and the progress bar.
_MIN_MEASURED_BYTES = 2 << 20  # A smaller file is not worth opening to split it.
_MAX_REDECODE_S = 60.0  # Sound that a chunk may decode again to reach its start.

type DurationFunction = Callable[[Clip], tuple[float, bool]]
"""Returns a clip's approximate duration in seconds, and whether it may be split."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """One task for a worker.

    Attributes:
        indices: The index of each of `clips` among all planned clips.
        clips: The clips to process.
        duration_s: Their approximate total duration.
        span: If the chunk is part of one clip, its start and end in seconds of the recording. The last end may be None.
    """

    indices: list[int]
    clips: list[Clip]
    duration_s: float
    span: tuple[float, float | None] | None = None


def estimate_duration(clip: Clip) -> tuple[float, bool]:
    """A `DurationFunction` that opens no file, and so allows no splitting."""
    if clip.end_s is not None:
        return clip.end_s - clip.start_s, False
    if isinstance(clip.source, Audio):
        return clip.source.duration_s, False
    try:
        return os.path.getsize(clip.source) / _ASSUMED_BYTES_PER_S, False
    except OSError:
        return 0.0, False  # The worker reports the error.


def measure_duration(clip: Clip) -> tuple[float, bool]:
    """A `DurationFunction` that opens a large recording that is used whole, and estimates for other clips."""
    duration_s, _ = estimate_duration(clip)
    is_whole = clip.row is None and not clip.start_s and not clip.end_s
    is_small_file = clip.path is not None and duration_s * _ASSUMED_BYTES_PER_S < _MIN_MEASURED_BYTES
    return _probe_source(clip.source) if is_whole and not is_small_file else (duration_s, False)


def _probe_source(source: str | Audio) -> tuple[float, bool]:
    try:
        with feedback.use_listener(feedback.Collector()), Reader(source, ANY_CHANNEL) as reader:
            return (reader.header_frame_count or 0) / reader.rate_hz, reader.is_seekable
    except InputError:
        return 0.0, False


def order_by_recording(clips: Sequence[Clip], indices: Iterable[int] | None = None) -> list[int]:
    """Return `indices`, by default all, sorted by recording and then by time, so that each file is read in one pass."""
    ranks = {source: rank for rank, source in enumerate(dict.fromkeys(clip.source for clip in clips))}
    return sorted(
        range(len(clips)) if indices is None else indices,
        key=lambda index: (ranks[clips[index].source], clips[index].start_s),
    )


def plan_chunks(
    clips: Sequence[Clip],
    chunk_s: float,
    get_duration: DurationFunction = estimate_duration,
    order: Iterable[int] | None = None,
    max_clips: int = MAX_CHUNK_CLIPS,
) -> Iterator[Chunk]:
    """Yield chunks that cover `clips`.

    Args:
        clips: The clips to process.
        chunk_s: The target duration of a chunk. A long clip is split at multiples of it.
        get_duration: Measures or estimates each clip.
        order: The indices of the clips to plan, in order; by default all.
        max_clips: The target limit of clips in a chunk.
    """
    pending: list[int] = []
    pending_s = 0.0
    is_seekable = cache(lambda source: _probe_source(source)[1])

    def must_stay_in_chunk(clip: Clip) -> bool:
        """Return whether a new chunk would have to decode much of the same recording again."""
        is_same_source = clip.source == clips[pending[-1]].source
        return is_same_source and clip.start_s > _MAX_REDECODE_S and not is_seekable(clip.source)

    for index in range(len(clips)) if order is None else order:
        clip = clips[index]
        duration_s, is_splittable = get_duration(clip)
        part_count = round(duration_s / chunk_s) if is_splittable else 1
        is_full = pending_s >= chunk_s or len(pending) >= max_clips
        if pending and (part_count > 1 or (is_full and not must_stay_in_chunk(clip))):
            yield Chunk(pending, [clips[pending_index] for pending_index in pending], pending_s)
            pending = []
            pending_s = 0.0
        if part_count > 1:
            starts_s = [clip.start_s + part * chunk_s for part in range(part_count)]
            for span in zip(starts_s, [*starts_s[1:], clip.end_s]):
                yield Chunk([index], [clip], duration_s / part_count, span)
        else:
            pending.append(index)
            pending_s += duration_s
    if pending:
        yield Chunk(pending, [clips[index] for index in pending], pending_s)
