"""Spectral lines (narrow peaks) and the noise floor below them."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import MIN_POWER, split_frames

FLOOR_BINS = 96  # A span for `estimate_noise_floor` that is wide enough that lines do not raise the median.
_MIN_LINE_Z = 3.5  # In standard deviations: noise exceeds this in one bin of 4,000.
_MIN_LINE_DB = 6.0  # In a long average, smaller ripples of the floor are significant but are not lines.


@dataclass(frozen=True, slots=True, eq=False)
class SpectralLines:
    """Lines in order of decreasing power. `height_db` is each peak's level above the noise floor."""

    hz: Array
    power: Array
    height_db: Array


def estimate_noise_floor(power: Array, span: int) -> Array:
    """Return the median of `span` bins around each bin of the last axis, interpolated between half-overlapping spans.

    This approximates a median filter without importing SciPy, and sorts each bin only twice.
    """
    span = min(span, power.shape[-1])
    hop = max(1, span // 2)
    medians = np.sort(split_frames(power, span, hop), axis=-1)[..., span // 2]
    left, right, fraction = _compute_interpolation_indices(power.shape[-1], span, hop, medians.shape[-1])
    return np.maximum(medians[..., left] * (1 - fraction) + medians[..., right] * fraction, MIN_POWER)


def compute_snr(power: Array, span: int) -> Array:
    """Return a periodogram divided by the local mean noise power, which is the median of `span` bins over ln 2."""
    return power * math.log(2) / estimate_noise_floor(power, span)


@lru_cache(8)
def _compute_interpolation_indices(bin_count: int, span: int, hop: int, span_count: int) -> tuple[Array, Array, Array]:
    """Return, for each bin, the spans centred to its left and right, and the weight of the right one."""
    position = np.clip((np.arange(bin_count) - span // 2) / hop, 0, span_count - 1)
    left = position.astype(np.intp)
    return left, np.minimum(left + 1, span_count - 1), (position - left).astype(np.float32)


def sample_bins(values: Array, bins: Array) -> Array:
    """Index the last axis of `values` at the nearest integers to `bins`. Indices beyond its end give 0."""
    index = np.rint(bins).astype(np.intp)
    return values.take(index, axis=-1, mode="clip") * (index < values.shape[-1])


def find_lines(
    power: Array, floor: Array, bin_hz: float, *, min_db: float, low_hz: float, max_count: int | None
) -> SpectralLines:
    """Return the strongest peaks of a Hann-windowed spectrum, with the interpolated frequency and power of each sine.

    Args:
        power: The spectrum, shape ``(bin_count,)``.
        floor: Its noise floor, of the same shape.
        bin_hz: The bin spacing.
        min_db: The minimum height above `floor`.
        low_hz: The minimum frequency.
        max_count: The maximum number of lines, or None for all.
    """
    peaks = np.flatnonzero(power[1:-1] > floor[1:-1] * 10 ** (min_db / 10)) + 1
    peaks = peaks[(power[peaks] > power[peaks - 1]) & (power[peaks] >= power[peaks + 1]) & (peaks * bin_hz >= low_hz)]
    peaks = peaks[np.argsort(-power[peaks])[:max_count]]
    left, middle, right = np.sqrt(power[peaks + np.array([[-1], [0], [1]])], dtype=np.float64)
    offset = 2 * (right - left) / (left + 2 * middle + right)
    height_db = 10 * np.log10(power[peaks] / floor[peaks])
    return SpectralLines((peaks + offset) * bin_hz, left**2 + middle**2 + right**2, height_db)


def find_significant_lines(power: Array, bin_hz: float, average_count: float) -> SpectralLines:
    """Return the lines of a mean of `average_count` independent periodograms, with heights over the mean noise."""
    # The Wilson-Hilferty approximation gives the quantiles of the noise, which has a gamma distribution.
    variance = 1 / (9 * average_count)
    floor = estimate_noise_floor(power, FLOOR_BINS) / (1 - variance) ** 3
    min_db = max(_MIN_LINE_DB, 30 * math.log10(1 - variance + _MIN_LINE_Z * math.sqrt(variance)))
    return find_lines(power, floor, bin_hz, min_db=min_db, low_hz=3 * bin_hz, max_count=None)
