"""What is measured of each row, and the baseline that the healthy rows at the start of a series give."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from machinear.core import Array
from machinear.dsp.quality import is_dead
from machinear.dsp.spectra import (
    compute_bin_edges,
    compute_mean_spectrum,
    compute_power_spectrum,
    power_to_db,
    split_frames,
    sum_bands,
)

OK = "ok"
WATCH = "watch"
ALARM = "alarm"
LEARNING = "learning"

MIN_BASELINE_ROWS = 8
"""Fewer rows give no usable estimate of the scatter."""

RECENT_ROWS = 5
"""Rows whose median is the current state. It ignores a noise in two of them."""

KNOCK_EDGES_HZ = np.array([1, 2, 3, 4.5, 6.5, 9, 13, 18, 25, 35, 50]) * 1000
"""Bands that are wide enough for the short frames in which impacts stand out."""

_BIN_HZ = 10  # Resolves the shaft rate of a slow machine.
_KNEE_HZ = 229.0  # The ERB-rate scale (Glasberg and Moore, 1990) is linear below this and logarithmic above.
_BANDS_PER_E = 32  # Makes the upper bands 3% wide.
_KNOCK_FRAME_S = 0.002  # About as long as an impact rings.
_KNOCK_SEGMENT_COUNT = 8  # A fault knocks in most segments of a row, and a stray bang in one.
_MIN_SCATTER_DB = 0.25  # So that a perfectly steady band does not make every change significant.


def compute_band_edges_hz(rate_hz: int) -> Array:
    """Return the edges of the bands. They are the same at every rate, up to the Nyquist frequency."""
    edge_count = int(_BANDS_PER_E * np.log1p(rate_hz / 2 / _KNEE_HZ) + 0.5)
    edges_hz = _KNEE_HZ * np.expm1(np.arange(1, edge_count + 1) / _BANDS_PER_E)
    edges_hz[-1] = rate_hz / 2
    return edges_hz


@dataclass(frozen=True, slots=True, eq=False)
class Measurement:
    """What is retained of one row's sound.

    Attributes:
        bands_db: Its level in each band of `compute_band_edges_hz`.
        level_db: Its overall level, from full scale.
        dead: Whether the input was silent.
        knocks_db: In each band of `KNOCK_EDGES_HZ`, how far impacts lift the mean power above the median.
        lines_db: The height of each bearing defect's lines, if they were measured.
    """

    bands_db: Array
    level_db: float
    duration_s: float
    rate_hz: int
    dead: bool = False
    knocks_db: Array = field(default_factory=lambda: np.empty(0))
    lines_db: dict[str, float] = field(default_factory=dict)

    @property
    def vector(self) -> Array:
        """The level of each band in dB, then the logarithm of the duration."""
        return np.r_[self.bands_db, np.log(self.duration_s)].astype(np.float64)


def measure_sound(blocks: Iterable[Array], rate_hz: int) -> Measurement:
    """Return the mean spectrum of mono samples that arrive in `blocks`, in constant memory."""
    hop = max(4, round(rate_hz / _BIN_HZ / 2))
    pending = first_second = np.empty(0, np.float32)
    power_sum = np.zeros(hop + 1)
    total_frames = sample_count = 0
    is_silent = True
    for block in blocks:
        sample_count += len(block)
        is_silent = is_silent and (not len(block) or bool(is_dead(block)))
        pending = np.concatenate([pending, block])
        if len(first_second) < rate_hz:
            first_second = np.concatenate([first_second, block[: rate_hz - len(first_second)]])
        frame_count = len(split_frames(pending, 2 * hop, hop))
        if frame_count:
            power_sum += frame_count * compute_mean_spectrum(pending - pending.mean(), 2 * hop)
            total_frames += frame_count
            pending = pending[frame_count * hop :]
    power = power_sum / total_frames if total_frames else compute_mean_spectrum(pending - pending.mean(), 2 * hop)
    bands = sum_bands(power, compute_bin_edges(compute_band_edges_hz(rate_hz), rate_hz / (2 * hop), len(power)))
    return Measurement(
        bands_db=power_to_db(bands).astype(np.float32),
        level_db=float(power_to_db(power.sum())),
        duration_s=sample_count / rate_hz,
        rate_hz=rate_hz,
        dead=is_silent,
        knocks_db=_measure_knocks_db(first_second, rate_hz),
    )


def _measure_knocks_db(samples: Array, rate_hz: int) -> Array:
    """Return each band's ratio of mean to median power, as the value that most segments of `samples` reach."""
    edges_hz = KNOCK_EDGES_HZ[: np.searchsorted(KNOCK_EDGES_HZ, rate_hz / 2) + 1]
    if len(edges_hz) < 2:
        return np.empty(0)
    hop = round(_KNOCK_FRAME_S * rate_hz / 2)
    segment_frames = (len(samples) // hop - 1) // _KNOCK_SEGMENT_COUNT
    if segment_frames < _KNOCK_SEGMENT_COUNT:
        return np.empty(0)
    frames = split_frames(samples - samples.mean(), 2 * hop, hop)[: segment_frames * _KNOCK_SEGMENT_COUNT]
    bands = sum_bands(compute_power_spectrum(frames), compute_bin_edges(edges_hz, rate_hz / (2 * hop), hop + 1))
    bands = bands.reshape(_KNOCK_SEGMENT_COUNT, segment_frames, -1)
    ratios_db = power_to_db(bands.mean(axis=1)) - power_to_db(np.sort(bands, axis=1)[:, segment_frames // 2])
    return np.sort(ratios_db, axis=0)[_KNOCK_SEGMENT_COUNT // 4]


@dataclass(frozen=True, slots=True)
class WearResult:
    """The result for one row.

    Attributes:
        score: The damage index in dB, or None if the row cannot be compared with the baseline.
        since: When the change began, on the clock of the rows.
    """

    score: float | None
    status: str = OK
    change: str = ""
    since: float | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Baseline:
    """The healthy rows of a series. Each array has the shape of `Measurement.vector`, or of its bands.

    Attributes:
        centre: Their median.
        run_in_db: How far each band had moved from that once running-in was over.
        scatter: Their robust standard deviation.
        shape_scatter: The same, with each row's overall gain removed.
        jitter_db: The standard deviation of that gain from one row to the next.
    """

    centre: Array
    run_in_db: Array
    scatter: Array
    shape_scatter: Array
    jitter_db: float

    @classmethod
    def fit(cls, vectors: Array, is_timed: bool) -> Self:
        """Return the baseline of `vectors`, shape ``(row_count, band_count + 1)``. With `is_timed` they are moves."""
        centre = compute_median(vectors)
        shifts = vectors - centre
        scatter = np.r_[_estimate_band_scatter(shifts[:, :-1]), estimate_deviation(shifts[:, -1])]
        late_shifts = shifts[len(vectors) // 2 :, :-1]
        run_in_db = compute_median(late_shifts)
        # Half of the rows give a noisier median, so it counts only where it differs significantly.
        run_in_db *= np.abs(run_in_db) > 2.5 * _estimate_band_scatter(late_shifts) / np.sqrt(len(late_shifts))
        gains_db = compute_median(shifts[:, :-1].T)
        # A move is short, so one bang during it changes its whole spectrum, and would hide how steady the move is.
        inliers = gains_db < max(2.0, -2 * np.percentile(gains_db, 16)) if is_timed else slice(None)
        jitter_db = float(estimate_deviation(np.diff(gains_db))) / 2**0.5
        return cls(centre, run_in_db, scatter, _estimate_band_scatter(remove_gain(shifts[inliers, :-1])), jitter_db)


def compute_median(values: Array) -> Array:
    """Return the median over the first axis. On a few rows this takes a tenth of the time of `np.median`."""
    ordered = np.sort(values, axis=0)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def estimate_deviation(values: Array) -> Array:
    """Return a robust standard deviation over the first axis: half the range of the central 68%."""
    return np.ptp(np.percentile(values, [16, 84], axis=0), axis=0) / 2


def remove_gain(shifts_db: Array) -> Array:
    """Return `shifts_db` less their median over the last axis, which leaves the change of spectral shape."""
    return shifts_db - compute_median(shifts_db.T)[..., None]


def _estimate_band_scatter(shifts_db: Array) -> Array:
    """Return each band's deviation. Few rows can make one look steady, so it is at least that of its neighbours."""
    deviations = estimate_deviation(shifts_db)
    smoothed = np.convolve(np.pad(deviations, 2, "edge"), np.ones(5) / 5, "valid")
    return np.maximum(np.maximum(deviations, smoothed), _MIN_SCATTER_DB)
