"""The capture session, which every source provides."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from machinear.core import Array, Context


@dataclass(eq=False)
class CaptureSession:
    """A contiguous run of mono audio.

    Attributes:
        rate_hz: The sample rate.
        blocks: The samples, in blocks of shape ``(sample_count,)``.
        start_time: The Unix time of the first sample. A live session keeps correcting it for clock drift.
        path: The recording, or None for live audio.
        has_timestamp: Whether the file's name or tags state its start time.
        is_historical: Whether the file is dated before one that arrived earlier. It is either a late upload or the
            first after a clock step, so it may raise alarms but must not clear any.
        is_incomplete: Whether the file may still grow, so that its last partial piece must not be analysed.
        processed_until_s: For each model, the offset up to which this file's rows are already stored.
        get_channel: Returns the selected channel, from 1, or None if there is only one.
        row_hops: Sample counts. A live block ends at the next multiple of any of them, where a row is due.
        get_context: Returns the speed and state between two offsets in seconds, if a controller's log is given.
        segment_duration_s: The interval at which a segmented live source delivers audio.
        duration_s: The length that a file's header states, or 0.
    """

    rate_hz: int
    blocks: Iterator[Array]
    start_time: float
    path: str | None = None
    has_timestamp: bool = False
    is_historical: bool = False
    is_incomplete: bool = False
    processed_until_s: dict[str, float] = field(default_factory=dict)
    get_channel: Callable[[], int | str | None] = lambda: None
    row_hops: tuple[int, ...] = ()
    get_context: Callable[[float, float], Context] | None = None
    segment_duration_s: float = 0.0
    duration_s: float = 0.0

    def to_timestamp(self, start_s: float) -> float:
        """Return the Unix time of an offset into the session."""
        return self.start_time + start_s


def coalesce_blocks(
    blocks: Iterable[Array], frame_count: float, get_hops: Callable[[], Iterable[int]] = tuple
) -> Iterator[Array]:
    """Concatenate blocks until they have `frame_count` frames, or the running total passes a multiple of a hop."""
    pending = []
    total = 0
    flush_at = frame_count
    for block in blocks:
        pending.append(block)
        total += len(block)
        if total >= flush_at:
            yield np.concatenate(pending)
            pending = []
            flush_at = total + min([frame_count, *(hop - total % hop for hop in get_hops())])
    if pending:
        yield np.concatenate(pending)
