"""The robot actuation paper's features of one window: a spectrogram image, and 14 statistics."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from machinear.core import Array, InputError, validate_sample_rate
from machinear.dsp.spectra import compute_power, get_window, power_to_db, resample, rfft, split_frames

COLUMNS = 25
"""Spectrogram frames in a window, as in the paper."""

MIN_HOP = 4  # Samples; a shorter frame has no usable spectrum.
MAX_HOP = 1 << 16  # Samples; bounds the memory for a window.
_MIN_BINS = 513  # The networks' strides need some hundreds of rows.
_MAX_BINS = 4097  # The paper's image height.
_LOW_HZ = 4000  # With `_HIGH_HZ`, the paper's band for spectral statistics.
_HIGH_HZ = 24_000
_SMOOTHING_BINS = 101  # With `_SMOOTHING_ORDER`, the Savitzky-Golay filter of the spectrum.
_SMOOTHING_ORDER = 3
_SKEWNESS_INDICES = [1, 11]  # The statistics that can be negative.


@dataclass(frozen=True)
class _WindowExtractor:
    """A window holds `COLUMNS` half-overlapping frames, `hop` samples apart at `rate_hz`. Input may have any rate."""

    rate_hz: int
    hop: int

    def __post_init__(self) -> None:
        validate_sample_rate(self.rate_hz)
        if not MIN_HOP <= self.hop <= MAX_HOP:
            raise InputError(f"hop must be from {MIN_HOP} to {MAX_HOP} samples, got {self.hop}")

    @property
    def hop_s(self) -> float:
        return self.hop / self.rate_hz

    def get_window_size(self, rate_hz: int) -> int:
        """Return the number of samples in a window at `rate_hz`."""
        return (COLUMNS + 1) * round(self.hop_s * rate_hz)


@dataclass(frozen=True)
class Spectrogram(_WindowExtractor):
    """Blackman-Harris frames, zero-padded to twice their length, with `low_db` to `high_db` scaled to 0-255.

    The paper's hop of 2048 gives its 4097 x 25 image. Longer frames have adjacent bins averaged down to that height,
    and short frames are padded further.
    """

    tag: ClassVar[str] = "Spectrogram"
    low_db: float = -200.0
    high_db: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.low_db < self.high_db:
            raise InputError(f"low_db must be below high_db, got {self.low_db} and {self.high_db}")

    @property
    def bin_count(self) -> int:
        return min(max(2 * self.hop + 1, _MIN_BINS), _MAX_BINS)

    def compute_levels(self, samples: Array, rate_hz: int) -> Array:
        """Return the power density in dB up to half of ``self.rate_hz``, shape ``(bin_count, COLUMNS)``."""
        hop = len(samples) // (COLUMNS + 1)
        pool_size = -(-2 * self.hop // (_MAX_BINS - 1))
        window = get_window(2 * hop, "blackmanharris")
        top_bin = (self.bin_count - 1) * pool_size
        fft_size = round(2 * top_bin * rate_hz / self.rate_hz)
        power = compute_power(rfft(split_frames(samples, 2 * hop, hop) * window, fft_size)[:, : top_bin + 1]).T
        if pool_size > 1:
            power = np.vstack([power[:1], power[1:].reshape(-1, pool_size, COLUMNS).mean(axis=1)])
        return power_to_db(power * np.float32(2 * fft_size**2 / (rate_hz * (window @ window))))

    def __call__(self, samples: Array, rate_hz: int) -> Array:
        """Return an 8-bit image, shape ``(1, bin_count, COLUMNS)``."""
        scaled = (self.compute_levels(samples, rate_hz) - self.low_db) * (255 / (self.high_db - self.low_db))
        return np.rint(scaled).clip(0, 255).astype(np.uint8)[None]


@dataclass(frozen=True)
class WindowStatistics(_WindowExtractor):
    """`compute_statistics` on a logarithmic scale."""

    tag: ClassVar[str] = "Engineered"

    def __call__(self, samples: Array, rate_hz: int) -> Array:
        values = compute_statistics(resample(samples, rate_hz, self.rate_hz), self.rate_hz)
        features = power_to_db(np.abs(values))
        features[_SKEWNESS_INDICES] = np.arcsinh(values[_SKEWNESS_INDICES])
        return features.astype(np.float32)


def compute_statistics(samples: Array, rate_hz: int) -> Array:
    """Return the 14 features of the paper's table 4.

    They are the waveform's kurtosis, skewness, crest factor and K-factor; its mean absolute value, variance,
    standard deviation, mean square, RMS and peak; and the first four again for the smoothed 4-24 kHz spectrum.
    """
    samples = samples.astype(np.float64)
    spectrum = _smooth_spectrum(np.abs(rfft(samples)))
    bins_hz = np.fft.rfftfreq(len(samples), 1 / rate_hz)
    # A rate with little bandwidth above 4 kHz keeps the paper's proportions instead: the top five sixths.
    low_hz = _LOW_HZ if rate_hz >= 2.5 * _LOW_HZ else bins_hz[-1] * _LOW_HZ / _HIGH_HZ
    band = spectrum[(bins_hz >= low_hz) & (bins_hz <= _HIGH_HZ)]
    magnitudes = np.abs(samples)
    variance = samples.var()
    mean_square = np.mean(samples**2)
    levels = [magnitudes.mean(), variance, np.sqrt(variance), mean_square, np.sqrt(mean_square), magnitudes.max()]
    return np.r_[_compute_shape_factors(samples), levels, _compute_shape_factors(band if len(band) else spectrum)]


def _compute_shape_factors(values: Array) -> tuple[float, ...]:
    z_scores = (values - values.mean()) / (values.std() or 1)
    squares = z_scores * z_scores
    peak = np.abs(values).max()
    rms = np.sqrt(np.mean(values**2))
    return np.mean(squares * squares), np.mean(squares * z_scores), peak / (rms or 1), peak * rms


@cache
def _get_smoothing_matrix() -> Array:
    vandermonde = np.vander(np.linspace(-1, 1, _SMOOTHING_BINS), _SMOOTHING_ORDER + 1)
    return vandermonde @ np.linalg.pinv(vandermonde)


def _smooth_spectrum(values: Array) -> Array:
    """Apply a Savitzky-Golay (1964) filter. `scipy.signal` would add its import time to every `predict`."""
    if len(values) < _SMOOTHING_BINS:
        return values
    matrix = _get_smoothing_matrix()
    radius = _SMOOTHING_BINS // 2
    head = matrix[:radius] @ values[:_SMOOTHING_BINS]
    tail = matrix[-radius:] @ values[-_SMOOTHING_BINS:]
    return np.r_[head, np.correlate(values, matrix[radius]), tail]
