"""Windows, spectra and band levels. Power is mean square: a full-scale sine has 0.5, or -3 dB.

This module uses NumPy alone, because `predict` imports it and `scipy.signal` takes longer to import than a clip takes
to score.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from machinear.core import Array

MIN_POWER = 1e-20  # -200 dB: keeps logarithms and ratios finite on digital silence.
_COSINE_COEFFICIENTS = {"hann": (0.5, 0.5), "blackmanharris": (0.35875, 0.48829, 0.14128, 0.01168)}
_BATCH_SAMPLES = 1 << 18  # Samples per FFT call, few enough to stay in the CPU cache.


@lru_cache(32)
def get_window(size: int, name: str = "hann") -> Array:
    """Return a cached periodic ``"hann"`` or ``"blackmanharris"`` window, float32 of shape ``(size,)``."""
    phase = 2 * np.pi * np.arange(size) / size
    terms = [(-1) ** k * weight * np.cos(k * phase) for k, weight in enumerate(_COSINE_COEFFICIENTS[name])]
    return np.sum(terms, axis=0).astype(np.float32)


def rfft(samples: Array, size: int | None = None) -> Array:
    """Return the one-sided DFT over the last axis, zero-padded to `size` and divided by its length."""
    # With the default norm NumPy converts float32 to float64, which takes four times as long.
    return np.fft.rfft(samples, size, norm="forward")


def compute_power(spectrum: Array) -> Array:
    """Return the squared magnitude of a complex array."""
    return np.square(np.abs(spectrum))


def power_to_db(power: ArrayLike) -> Array:
    """Return ``10 * log10(power)``, limited below at -200 dB."""
    return 10 * np.log10(np.maximum(power, MIN_POWER))


def split_frames(samples: Array, size: int, hop: int) -> Array:
    """Return every complete frame of the last axis as a read-only view, shape ``(..., frame_count, size)``."""
    if samples.shape[-1] < size:
        return np.empty((*samples.shape[:-1], 0, size), samples.dtype)
    samples = np.ascontiguousarray(samples)
    shape = (*samples.shape[:-1], (samples.shape[-1] - size) // hop + 1, size)
    strides = (*samples.strides[:-1], hop * samples.itemsize, samples.itemsize)
    # Equivalent to `as_strided`, in a tenth of its time.
    view: Array = np.ndarray(shape, samples.dtype, samples, 0, strides)
    view.flags.writeable = False
    return view


def compute_power_spectrum(samples: Array) -> Array:
    """Return the Hann-windowed periodogram of the last axis, scaled so that its bins sum to the mean square."""
    window = get_window(samples.shape[-1])
    power = compute_power(rfft(samples * window))
    power *= np.float32(2 * len(window) / (window @ window))
    return power


def compute_mean_spectrum(samples: Array, size: int) -> Array:
    """Return Welch's (1967) average of half-overlapping frames of `size` samples, shape ``(size // 2 + 1,)``.

    The scaling is that of `compute_power_spectrum`. A signal shorter than `size` is windowed, then zero-padded.
    """
    if len(samples) < size:
        window = get_window(len(samples))
        scale = np.float32(2 * size / max(float(window @ window), MIN_POWER))
        return compute_power(rfft(samples * window, size)) * scale
    frames = split_frames(samples, size, size // 2)
    step = max(1, _BATCH_SAMPLES // size)
    sums = [compute_power_spectrum(frames[start : start + step]).sum(axis=0) for start in range(0, len(frames), step)]
    return np.sum(sums, axis=0) / len(frames)


def compute_bin_edges(edges_hz: ArrayLike, bin_hz: float, bin_count: int) -> Array:
    """Return the index of the first bin at or above each edge, clipped to ``[0, bin_count]``."""
    return np.clip(np.ceil(np.asarray(edges_hz) / bin_hz - 1e-6), 0, bin_count).astype(np.intp)


get_cached_bin_edges = lru_cache(512)(compute_bin_edges)
"""`compute_bin_edges` for a tuple of edges. Callers share the result and must not modify it."""


def sum_bands(values: Array, edges: Array) -> Array:
    """Sum the last axis over bins ``[edges[k], edges[k + 1])``. An empty band takes the value of the next bin."""
    stop = min(max(edges[-1], edges[-2] + 1), values.shape[-1])
    return np.add.reduceat(values[..., :stop], np.minimum(edges[:-1], stop - 1), axis=-1)


def average_bands(values: Array, edges: Array) -> Array:
    """Average the last axis over the bands of `sum_bands`."""
    return sum_bands(values, edges) / np.maximum(edges[1:] - edges[:-1], 1).astype(values.dtype)


def average_time_slices(values: Array, count: int) -> Array:
    """Average ``(frame_count, feature_count)`` over `count` equal time slices, giving ``(count, feature_count)``."""
    edges = np.arange(count + 1) * len(values) // count
    sizes = np.maximum(edges[1:] - edges[:-1], 1).astype(np.float32)
    return np.add.reduceat(values, edges[:-1], axis=0) / sizes[:, None]


def compute_moving_mean(values: Array, size: int) -> Array:
    """Return the centred moving mean of the last axis over ``size | 1`` values, with edge padding."""
    radius = size // 2
    count = values.shape[-1]
    partial_sums = np.empty((*values.shape[:-1], count + 2 * radius), np.result_type(values, np.float32))
    partial_sums[..., radius : radius + count] = values
    partial_sums[..., :radius] = values[..., :1]
    partial_sums[..., radius + count :] = values[..., -1:]
    # Sums of 2, 4, 8... values are faster than a running sum, and have no cancellation error after a large value.
    total = partial_sums[..., :count].copy()
    summed_count = 1
    for exponent in range(1, (2 * radius).bit_length()):
        width = 1 << exponent
        partial_sums = partial_sums[..., : -width // 2] + partial_sums[..., width // 2 :]
        if 2 * radius & width:
            total += partial_sums[..., summed_count : summed_count + count]
            summed_count += width
    total /= summed_count
    return total


def compute_mel_edges(low_hz: float, high_hz: float, count: int) -> Array:
    """Return `count` frequencies in Hz, evenly spaced on the HTK mel scale."""
    return 700 * np.expm1(np.linspace(np.log1p(low_hz / 700), np.log1p(high_hz / 700), count))


@lru_cache(1024)
def find_fast_length(max_length: int) -> int:
    """Return the largest FFT length up to `max_length` whose only prime factors are 2, 3, 5 and 7."""
    lengths = np.array([1])
    for prime in (3, 5, 7):
        lengths = np.outer(lengths, prime ** np.arange(int(np.log(max_length) / np.log(prime)) + 2)).ravel()
        lengths = lengths[lengths <= max_length]
    return int((lengths << np.log2(max_length // lengths).astype(int)).max())


def resample(samples: Array, from_hz: int, to_hz: int) -> Array:
    """Resample the last axis through the DFT, which keeps the response flat up to the new Nyquist frequency."""
    if from_hz == to_hz:
        return samples
    size = max(1, round(samples.shape[-1] * to_hz / from_hz))
    return np.fft.irfft(rfft(samples), size) * np.float32(size)
