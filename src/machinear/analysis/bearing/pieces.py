"""Dividing clips into pieces for analysis: long clips are split by shaft revolutions, and short ones are pooled."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from machinear.analysis.inputs import get_end_s, get_row_channel, resolve_speed
from machinear.core import Array, InputError, feedback
from machinear.dsp.spectra import find_fast_length
from machinear.dsp.tacho import SpeedProfile
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.recordings import Reader

MIN_RPM = 10  # A slower shaft counts as stopped.
PIECE_REVOLUTIONS = 256  # Resolves 0.004 orders, which separates a defect from a nearby shaft harmonic.
SHORT_PIECE_REVOLUTIONS = 64  # Short enough that uneven slip does not smear a defect's lines.
_MIN_REVOLUTIONS = 16  # Gives the cage, at 0.4 orders, six cycles.
_MIN_SNAPSHOT_REVOLUTIONS = 2  # Gives a race defect six impacts.
_MIN_POOL_REVOLUTIONS = 32  # A pool resolves less than one piece of the same length, so it needs twice as much.
_MAX_PIECE_SAMPLES = 1 << 22  # Bounds the memory of one piece.
_MAX_SPEED_RATIO = 2.0  # Order tracking over a wider range smears the resonances too far.
_KNOT_COUNT = 2049  # Times at which the speed is sampled over a piece.


@dataclass(frozen=True, slots=True, eq=False)
class ClipSpan:
    """A part of a clip and its speed. `is_measured` is true if the speed is from a tachometer."""

    clip: Clip
    end_s: float
    rate_hz: int
    speed: SpeedProfile
    is_measured: bool

    @property
    def duration_s(self) -> float:
        return self.end_s - self.clip.start_s

    @property
    def rpm(self) -> Array:
        """The speed at evenly spaced times over the span."""
        knot_count = _KNOT_COUNT if len(self.speed.rpm) > 1 else 2
        return self.speed.interpolate_rpm(np.linspace(self.clip.start_s, self.end_s, knot_count))

    @property
    def revolutions(self) -> float:
        return float(np.nan_to_num(self.rpm).mean()) * self.duration_s / 60


class ReaderCache:
    """Keeps the last recording open, because the clips of one recording are usually consecutive."""

    def __init__(self, channel: Channel) -> None:
        self._default_channel = channel
        self._reader: Reader | None = None
        self._reader_channel = channel

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None

    def get_reader(self, clip: Clip) -> Reader:
        channel = get_row_channel(clip, self._default_channel)
        if self._reader is None or self._reader.source != clip.source or self._reader_channel != channel:
            self.close()
            self._reader = Reader(clip.source, channel)
            self._reader_channel = channel
        return self._reader

    def read_samples(self, span: ClipSpan) -> Array:
        """Return the samples of `span`, truncated to a fast FFT length."""
        samples = replace(span.clip, end_s=span.end_s).read_samples(self.get_reader(span.clip))
        return samples[: find_fast_length(len(samples))]


def make_span(clip: Clip, reader: Reader, rpm: float | None, max_order: float) -> ClipSpan:
    """Return the span of a whole clip. Raise `InputError` if its sample rate does not suit `max_order` and speed."""
    end_s = get_end_s(clip, reader)
    if end_s <= clip.start_s:
        clip.read_samples(reader)  # Raises the error that gives the requested and the actual times.
    span = ClipSpan(clip, end_s, reader.rate_hz, *resolve_speed(clip, reader, rpm, MIN_RPM))
    max_rpm = float(np.nan_to_num(span.rpm).max())
    min_rate_hz = 8 * max(max_order, 3) * max_rpm / 60
    if reader.rate_hz < min_rate_hz:
        raise InputError(
            f"The sample rate of {reader.name}, {reader.rate_hz} Hz, is too low for this bearing at {max_rpm:g} rpm. "
            f"Check the speed and the orders, or record at {min_rate_hz:.0f} Hz or more."
        )
    if max_rpm >= MIN_RPM and _MIN_REVOLUTIONS * reader.rate_hz * 60 / max_rpm > _MAX_PIECE_SAMPLES:
        raise InputError(
            f"The sample rate of {reader.name}, {reader.rate_hz} Hz, is too high for a shaft at {max_rpm:g} rpm. "
            "Resample it to 16000 Hz."
        )
    return span


def is_snapshot(clip: Clip, readers: ReaderCache, rpm: float | None) -> bool:
    """Return whether `clip` is too short to analyse alone. Its errors are left for the analysis to report."""
    with feedback.use_listener(feedback.Collector()), suppress(InputError):
        return 0 < make_span(clip, readers.get_reader(clip), rpm, 0).revolutions < _MIN_REVOLUTIONS
    return False


def split_pieces(spans: Sequence[ClipSpan], name: str) -> list[list[ClipSpan]]:
    """Return the pieces in order. Each is one span of up to 256 revolutions, or snapshots that total about that.

    Raise `InputError`, calling the recording `name`, if there is no piece.
    """
    pieces: list[list[ClipSpan]] = []
    open_pools: dict[int, tuple[list[ClipSpan], float]] = {}  # The last pool and its revolutions, by sample rate.
    for span in spans:
        revolutions = span.revolutions
        if len(spans) == 1 or revolutions >= SHORT_PIECE_REVOLUTIONS:
            pieces += ([part] for part in _split_span(span))
        elif revolutions >= _MIN_SNAPSHOT_REVOLUTIONS and _MAX_SPEED_RATIO * span.rpm.min() >= span.rpm.max():
            pool, pool_revolutions = open_pools.get(span.rate_hz, ([], PIECE_REVOLUTIONS))
            if pool_revolutions >= PIECE_REVOLUTIONS:
                pool = []
                pool_revolutions = 0
                pieces.append(pool)
            pool.append(span)
            open_pools[span.rate_hz] = (pool, pool_revolutions + revolutions)
    for rate_hz, (pool, pool_revolutions) in open_pools.items():
        full_pools = [piece for piece in pieces if piece is not pool and len(piece) > 1 and piece[0].rate_hz == rate_hz]
        if full_pools and pool_revolutions < PIECE_REVOLUTIONS / 2:
            pieces.remove(pool)
            full_pools[-1] += pool
        elif pool_revolutions < (_MIN_POOL_REVOLUTIONS if len(pool) > 1 else _MIN_REVOLUTIONS):
            pieces.remove(pool)
    if not pieces:
        raise InputError(_describe_too_short(spans, name))
    return pieces


def _describe_too_short(spans: Sequence[ClipSpan], name: str) -> str:
    revolutions = sum(span.revolutions for span in spans)
    if not revolutions:
        return f"The shaft is stopped throughout {name}. Check the tachometer or the log."
    if len(spans) > 1:
        return (
            f"These {len(spans)} snapshots contain {revolutions:.1f} shaft revolutions. Each needs at least "
            f"{_MIN_SNAPSHOT_REVOLUTIONS}, and all together at least {_MIN_POOL_REVOLUTIONS}."
        )
    return (
        f"{name} contains {revolutions:.1f} shaft revolutions, and at least {_MIN_REVOLUTIONS} are needed, at speeds "
        f"within a factor of two. Record {PIECE_REVOLUTIONS * spans[0].duration_s / revolutions:.1f} s if possible, "
        "or give many such snapshots in a table."
    )


def _split_span(span: ClipSpan) -> Iterator[ClipSpan]:
    """Yield the parts of `span` in which the shaft rotates. Each is analysed alone, so their speeds may differ."""
    rate_hz = span.rate_hz
    start = round(span.clip.start_s * rate_hz)
    stop = round(span.end_s * rate_hz)
    min_last_revolutions = _MIN_REVOLUTIONS
    while start < stop:
        offsets = np.linspace(0, min(stop - start, _MAX_PIECE_SAMPLES), _KNOT_COUNT)
        rpm = np.nan_to_num(span.speed.interpolate_rpm((start + offsets) / rate_hz))
        is_rotating = rpm >= MIN_RPM
        if not is_rotating[:2].all():
            start += max(1, int(offsets[1 + np.r_[is_rotating[1:-1], True].argmax()]))
            min_last_revolutions = _MIN_REVOLUTIONS
            continue
        knot_count = np.count_nonzero(np.maximum.accumulate(rpm) <= _MAX_SPEED_RATIO * np.minimum.accumulate(rpm))
        revolutions = np.r_[0, np.cumsum(rpm[1:knot_count] + rpm[: knot_count - 1])] * offsets[1] / rate_hz / 120
        piece_size = round(np.interp(PIECE_REVOLUTIONS, revolutions, offsets[:knot_count]))
        size = find_fast_length(max(1, piece_size, int(offsets[1])))
        if revolutions[-1] >= (min_last_revolutions if knot_count == _KNOT_COUNT else _MIN_REVOLUTIONS):
            end_s = (start + size) / rate_hz
            yield replace(span, clip=replace(span.clip, start_s=start / rate_hz, end_s=end_s), end_s=end_s)
            # A remainder under half as long as this piece is dropped.
            is_long = revolutions[-1] > 2 * _MIN_REVOLUTIONS
            min_last_revolutions = min(PIECE_REVOLUTIONS, round(revolutions[-1])) // 2 if is_long else _MIN_REVOLUTIONS
        start += size
