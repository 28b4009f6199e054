"""Band levels on a grid that is fixed in seconds and hertz, so that audio at any rate needs no resampling."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import ClassVar

import numpy as np

from machinear.core import Array
from machinear.dsp.quality import DEAD_DB
from machinear.dsp.spectra import find_fast_length, get_window, rfft, split_frames
from machinear.runtime.archive import require

TILE = 32
"""Frames in each matrix product. BLAS rounds differently for other shapes, so a fixed tile keeps rows reproducible."""

LOWEST_BIN = 2
"""The first FFT bin that is used. A DC offset leaks into bins 0 and 1 of a Hann window."""

_BATCH_SAMPLES = 1 << 17  # Samples in each FFT call, so that it fits the CPU cache.
_BANDS_PER_PRODUCT = 16  # The filter bank is banded, so small blocks skip most of its zeros.


@dataclass(frozen=True, eq=False)
class Framing:
    """A time-frequency grid. Frame k covers ``[k, k + 1) * hop_s``, and is the mean of several Hann periodograms.

    Attributes:
        rate_hz: The sample rate to which `step` and `size` refer.
        step: Samples between consecutive FFT windows.
        size: Samples in an FFT window.
        windows: FFT windows in a frame.
        edges_hz: The band edges, shape ``(bands + 1,)``.
        floor: The power per hertz that is added to every band, which bounds the dynamic range.
    """

    tag: ClassVar[str] = "Framing"
    rate_hz: int
    step: int
    size: int
    windows: int
    edges_hz: Array
    floor: float

    def __post_init__(self) -> None:
        require(8 <= self.size <= 1 << 18, f"size must be from 8 to {1 << 18}, got {self.size}")
        require(1 <= self.step <= self.size, f"step must be from 1 to {self.size}, got {self.step}")
        require(1 <= self.windows <= 1024, f"windows must be from 1 to 1024, got {self.windows}")
        require(self.rate_hz > 0, f"rate_hz must be positive, got {self.rate_hz}")
        require(self.floor > 0, f"floor must be positive, got {self.floor}")
        is_valid = self.edges_hz.ndim == 1 and 1 <= self.bands <= 1024 and (np.diff(self.edges_hz) > 0).all()
        require(is_valid, "edges_hz must be 2 to 1025 strictly increasing frequencies")

    @cached_property
    def hop_s(self) -> float:
        return self.step * self.windows / self.rate_hz

    @property
    def bands(self) -> int:
        return len(self.edges_hz) - 1

    @property
    def band_floors(self) -> Array:
        """The power that is added to each band."""
        return (self.floor * np.diff(self.edges_hz)).astype(np.float32)

    @property
    def silence(self) -> Array:
        """The level of digital silence in each band, in dB."""
        return 10 * np.log10(self.band_floors)

    def get_fft_size(self, rate_hz: int) -> int:
        """Return the FFT size at `rate_hz` that spans about the same time as `size`."""
        if rate_hz == self.rate_hz:
            return self.size
        return find_fast_length(max(8, round(1.01 * self.size * rate_hz / self.rate_hz)))


class Framer:
    """Converts a stream at `rate_hz` to band levels in dB, from `first_frame`, which is a multiple of `TILE`.

    Attributes:
        first_sample: The index of the first sample that `feed` must receive.
        position: The index of the next sample that `feed` expects.
    """

    def __init__(self, framing: Framing, rate_hz: int, first_frame: int = 0) -> None:
        self._framing = framing
        self._rate_hz = rate_hz
        self._size = framing.get_fft_size(rate_hz)
        self._window = get_window(self._size)
        self._filter_bank = _build_filter_bank(framing.edges_hz, self._size, rate_hz)
        self._band_floors = framing.band_floors
        self._next_frame = first_frame
        self._next_window = first_frame * framing.windows
        self._buffer_start = int(self._get_window_starts(self._next_window))
        self._blocks: list[Array] = []
        self._no_frames = np.empty((0, framing.bands), np.float32)
        self._partial_frame = self._no_frames
        self.first_sample = self.position = max(0, self._buffer_start)

    def feed(self, samples: Array) -> Array:
        """Return the levels of the frames that `samples` complete, shape ``(frames, bands)``."""
        self._blocks.append(samples)
        self.position += len(samples)
        window_stop = (self.position - self._size) * self._framing.rate_hz // (self._framing.step * self._rate_hz)
        return self._compute_levels((window_stop - self._next_window) // TILE * TILE)

    def finish(self) -> Array:
        """Return the remaining frames. The signal is reflected at its ends, which adds no discontinuity."""
        framing = self._framing
        frame_stop = -(-self.position * framing.rate_hz // (framing.step * framing.windows * self._rate_hz))
        frame_count = frame_stop - self._next_frame
        if frame_count <= 0 or self.position == self.first_sample:
            return self._no_frames
        return self._compute_levels(round_up(frame_stop * framing.windows - self._next_window, TILE))[:frame_count]

    def _get_window_starts(self, indices: Array | int) -> Array:
        framing = self._framing
        return (2 * np.asarray(indices) + 1) * framing.step * self._rate_hz // (2 * framing.rate_hz) - self._size // 2

    def _compute_levels(self, window_count: int) -> Array:
        """Consume `window_count` FFT windows, and return the frames that they complete."""
        if window_count <= 0:
            return self._no_frames
        starts = self._get_window_starts(self._next_window + np.arange(window_count + 1)) - self._buffer_start
        samples = np.concatenate(self._blocks)
        left_padding = self.position - len(samples) - self._buffer_start
        right_padding = max(0, starts[-2] + self._size + self._buffer_start - self.position)
        if left_padding or right_padding:
            samples = np.pad(samples, (left_padding, right_padding), "reflect")
        windows = split_frames(samples, self._size, 1)
        batch_size = max(1, _BATCH_SAMPLES // (TILE * self._size)) * TILE
        batches = (starts[:-1][offset : offset + batch_size] for offset in range(0, window_count, batch_size))
        power = np.concatenate([self._partial_frame, *(self._compute_band_power(windows[batch]) for batch in batches)])
        self._blocks = [samples[starts[-1] :]]
        self._buffer_start += int(starts[-1])
        self._next_window += window_count

        per_frame = self._framing.windows
        frame_count = len(power) // per_frame
        self._partial_frame = power[frame_count * per_frame :]
        self._next_frame += frame_count
        if per_frame > 1:
            power = power[: frame_count * per_frame].reshape(frame_count, per_frame, power.shape[1]).mean(axis=1)
        power[power.sum(axis=1) < 10 ** (DEAD_DB / 10)] = 0
        return 10 * np.log10(power + self._band_floors)

    def _compute_band_power(self, windows: Array) -> Array:
        windows *= self._window
        squares = rfft(windows).view(np.float32).reshape(len(windows) // TILE, TILE, -1)
        np.square(squares, out=squares)
        sums = [squares[..., offset : offset + len(weights)] @ weights for offset, weights in self._filter_bank]
        return np.concatenate(sums, axis=-1).reshape(len(windows), -1)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _build_filter_bank(edges_hz: Array, size: int, rate_hz: int) -> list[tuple[int, Array]]:
    """Return ``(offset, weights)`` for each block of bands, over interleaved squared real and imaginary parts."""
    window = get_window(size)
    edges = edges_hz * size / rate_hz + 0.5
    bins = np.arange(size // 2 + 1)[:, None]
    overlaps = np.clip(np.minimum(bins + 1, edges[1:]) - np.maximum(bins, edges[:-1]), 0, 1) * (bins >= LOWEST_BIN)
    weights = np.repeat(overlaps * (2 * size / (window @ window)), 2, axis=0).astype(np.float32)
    blocks = []
    for first, last in pairwise([*range(0, len(edges) - 1, _BANDS_PER_PRODUCT), len(edges) - 1]):
        offset = 2 * int(edges[first])
        blocks.append((offset, np.ascontiguousarray(weights[offset : 2 * int(edges[last] + 1), first:last])))
    return blocks
