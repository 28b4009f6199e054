"""Event features, with a resolution and band weights that are fitted to the events and their background.

An event has shape ``(pieces, samples)``: one piece, or several that are spread over a very long event.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter1d, uniform_filter1d

from machinear.core import Array
from machinear.dsp.spectra import (
    average_time_slices,
    compute_bin_edges,
    compute_mel_edges,
    compute_power,
    compute_power_spectrum,
    get_window,
    rfft,
    split_frames,
    sum_bands,
)

_MAX_BANDS = 96  # Mel bands; short frames give fewer.
_BODY_SLICES = 8  # Time slices; each has enough frames for a trimmed mean.
_TONE_SLICES = 12  # Time slices; enough to follow a glide.
_TONE_BINS = 192  # Only the most tonal bins are analysed, which bounds the cost.
_MODULATION_BANDS = 32
_NEIGHBOURHOOD_BINS = 61  # A tone's prominence is relative to the mean level of this many bins.
_RIDGE_SLOPES = (-6, -4.5, -3, -2, -1, 0, 1, 2, 3, 4.5, 6)  # In bins for each frame.
_MAX_FITTING_CELLS = 1 << 22  # Spectrogram cells in memory while fitting.
_MIN_POWER = np.float32(1e-20)  # Keeps logarithms finite.
# Relative to the spectral shape. Level has the least weight, because gain and distance change it.
_ENVELOPE_WEIGHT = 0.4
_LEVEL_WEIGHT = 0.2
_BAND_Z_SCORE = 2.5  # A band with a smaller excess gets no weight.
_DETECTION_Z_SCORE = 4.0  # Unless some band exceeds this, all bands get equal weight.


@dataclass(frozen=True, slots=True, eq=False)
class EventDescriptor:
    """Maps an event to one vector for each feature set: `body`, `bursts`, `rhythm` and `tones`.

    Attributes:
        size: The FFT size.
        edges: The band edges, as bin indices.
        body_weights: For each band, how reliably the events exceed the background; likewise `burst_weights`.
        stationary_levels: The log spectrum that is always present, including hum but not the events' tones.
        tone_bins: The bins in which the events have tones, and `tone_weights` how strongly.
    """

    rate_hz: int
    size: int
    hop: int
    edges: Array
    body_weights: Array
    burst_weights: Array
    stationary_levels: Array
    tone_bins: Array
    tone_weights: Array

    def __call__(self, event: Array, duration_s: float, sets: Collection[str] | None = None) -> dict[str, Array]:
        power = self.compute_spectrogram(event)
        bands = sum_bands(power, self.edges)
        extractors = {
            "body": lambda: _decompose_levels(_compute_body_levels(bands), self.body_weights, duration_s),
            "bursts": lambda: _decompose_levels(_compute_burst_levels(bands), self.burst_weights, duration_s),
            "rhythm": lambda: _compute_modulation_spectrum(bands, self.burst_weights),
            "tones": lambda: self._trace_tones(power).ravel(),
        }
        return {name: extract() for name, extract in extractors.items() if sets is None or name in sets}

    def narrow_band_hz(self) -> tuple[float, float] | None:
        """Return the band of the events' tones, if it is under a fifth of the spectrum."""
        bins = self.tone_bins[self.tone_weights > 0.2]
        low, high = np.clip([bins[0] - 8, bins[-1] + 8], 0, self.size // 2) / self.size
        return (float(low * self.rate_hz), float(high * self.rate_hz)) if high - low < 0.1 else None

    def compute_spectrogram(self, event: Array) -> Array:
        """Return power, shape ``(frames, bins)``."""
        padded = np.zeros((len(event), max(self.size, event.shape[1] + self.size // 4)), np.float32)
        offset = (padded.shape[1] - event.shape[1]) // 2
        np.subtract(event, event.mean(axis=1, keepdims=True), out=padded[:, offset : offset + event.shape[1]])
        power = compute_power_spectrum(split_frames(padded, self.size, self.hop)).reshape(-1, self.size // 2 + 1)
        power += _MIN_POWER
        return power

    def _trace_tones(self, power: Array) -> Array:
        """Return the trajectories of narrow tones, shape ``(slices, tone bins)``, with unit norm."""
        radius = _NEIGHBOURHOOD_BINS // 2
        low = max(0, self.tone_bins[0] - radius)
        band = slice(low, self.tone_bins[-1] + radius + 1)
        levels = np.log(power[:, band]) - self.stationary_levels[band]
        ridges = _enhance_ridges(_compute_prominence(levels, self.tone_bins - low))
        image = _get_blur_matrix(_TONE_SLICES, 0.6).T @ average_time_slices(ridges, _TONE_SLICES)
        image = image @ _get_blur_matrix(ridges.shape[1], 3)
        image = np.maximum(image - _select_median(image), 0) * self.tone_weights
        norms = np.linalg.norm(image, axis=1, keepdims=True)
        image /= norms + _select_median(norms) + 1e-9
        return (image / (np.linalg.norm(image) + 1e-9)).astype(np.float32)


def choose_fft_size(events: Sequence[Array]) -> int:
    """Return the power of two nearest to a sixteenth of the median event, from 64 to 2048."""
    return int(2 ** np.clip(round(np.log2(np.median([event.size for event in events]) / 16)), 6, 11))


def fit_descriptor(events: Sequence[Array], backgrounds: Sequence[Array], rate_hz: int) -> EventDescriptor:
    """Return a descriptor that weights the bands in which `events` exceed `backgrounds`, which may be empty."""
    size = choose_fft_size(events)
    bin_count = size // 2 + 1
    hop = int(np.clip(np.median([event.size for event in events]) / 64, size // 4, size // 2))
    edges_hz = compute_mel_edges(rate_hz / 1000, rate_hz / 2, _MAX_BANDS + 1)
    edges = np.unique(compute_bin_edges(edges_hz, rate_hz / size, bin_count))
    ones = np.ones(len(edges) - 1, np.float32)
    zeros = np.zeros(bin_count, np.float32)
    descriptor = EventDescriptor(rate_hz, size, hop, edges, ones, ones, zeros, zeros, zeros)
    bodies, bursts, spectrograms = _measure_events(descriptor, events)
    stationary = _compute_median_spectrum(spectrograms)
    background_tonality: Array | float = 0.0
    if backgrounds:
        background_bodies, background_bursts, background_spectrograms = _measure_events(descriptor, backgrounds)
        hum = np.maximum(0, _remove_envelope(_compute_median_spectrum(background_spectrograms)))
        stationary = np.minimum(stationary, stationary - _remove_envelope(stationary) + hum)
        background_tonality = _compute_tonality(background_spectrograms, stationary)
        descriptor = replace(
            descriptor,
            body_weights=_compute_band_weights(bodies, background_bodies),
            burst_weights=_compute_band_weights(bursts, background_bursts),
        )
    tonality = _compute_tonality(spectrograms, stationary)
    baseline = np.maximum(np.quantile(tonality, 0.25), background_tonality)
    excess = np.maximum(gaussian_filter1d(tonality - baseline, 4), 0) + 1e-9
    bins = np.sort(np.argsort(-gaussian_filter1d(excess, 4))[:_TONE_BINS])
    return replace(descriptor, stationary_levels=stationary, tone_bins=bins, tone_weights=excess[bins] / excess.max())


def _measure_events(descriptor: EventDescriptor, events: Sequence[Array]) -> tuple[Array, Array, list[Array]]:
    """Return each event's body levels, burst levels and log spectrogram, decimated in time to bound memory."""
    bodies = []
    bursts = []
    spectrograms = []
    for event in events:
        power = descriptor.compute_spectrogram(event)
        bands = sum_bands(power, descriptor.edges)
        bodies.append(_compute_body_levels(bands))
        bursts.append(_compute_burst_levels(bands))
        spectrograms.append(np.log(power[:: -(-power.size * len(events) // _MAX_FITTING_CELLS)]))
    return np.array(bodies), np.array(bursts), spectrograms


def _compute_median_spectrum(spectrograms: Sequence[Array]) -> Array:
    return np.median([levels.mean(axis=0) for levels in spectrograms], axis=0)


def _compute_band_weights(events: Array, backgrounds: Array) -> Array:
    """Return, for each band, a rank statistic of how often events exceed the background, less its chance level.

    Both have shape ``(count, rows, bands)``. Ranks give a faint, consistent excess as much weight as a loud one,
    and give none to a band with only background, however much it varies.
    """
    ranks = np.array([np.count_nonzero(backgrounds < event, axis=0) for event in events]) / len(backgrounds)
    # For uniform ranks, the fourth power has mean 1/5, so this statistic has mean 0 and standard deviation 1/3.
    excess = (5 * np.mean(np.square(np.square(ranks)), axis=(0, 1)) - 1) / 4
    standard_error = np.sqrt(1 / len(events) + 1 / len(backgrounds)) / 3
    if excess.max() < _DETECTION_Z_SCORE * standard_error:
        return np.ones(len(excess), np.float32)
    return np.sqrt(np.maximum(excess - _BAND_Z_SCORE * standard_error, 0)).astype(np.float32)


def _compute_body_levels(bands: Array) -> Array:
    """Return the interquartile mean of log power in each time slice, which is robust to a brief impact."""
    slice_length = -(-len(bands) // _BODY_SLICES)
    frame_count = slice_length * _BODY_SLICES
    resampled = bands[np.rint(np.arange(frame_count) * ((len(bands) - 1) / (frame_count - 1))).astype(int)]
    ranked = np.sort(resampled.reshape(_BODY_SLICES, slice_length, -1), axis=1)
    return np.log(ranked[:, slice_length // 4 : slice_length - slice_length // 4]).mean(axis=1)


def _compute_burst_levels(bands: Array) -> Array:
    """Return the log of the mean power in each quarter of the event, and of four upper quantiles."""
    quantiles = np.sort(bands, axis=0)[[round(fraction * (len(bands) - 1)) for fraction in (0.5, 0.75, 0.9, 1)]]
    return np.log(np.concatenate([average_time_slices(bands, 4), quantiles]))


def _compute_modulation_spectrum(bands: Array, weights: Array) -> Array:
    """Return the magnitude spectrum of the level's first difference, which shows the rate of a rattle."""
    differences = np.diff(np.log(bands) @ weights / weights.sum())
    size = _MODULATION_BANDS * max(2, -(-len(differences) // _MODULATION_BANDS))
    power = compute_power(rfft(differences * get_window(len(differences)), 2 * size)[1:])
    power = power.reshape(_MODULATION_BANDS, -1).mean(axis=1)
    return (np.sqrt(power * (size * size / len(bands))) @ _get_blur_matrix(_MODULATION_BANDS, 1)).astype(np.float32)


@cache
def _get_blur_matrix(size: int, deviation: float) -> Array:
    """Return a Gaussian filter as a matrix, which is much faster than `gaussian_filter1d` for short rows."""
    return gaussian_filter1d(np.eye(size, dtype=np.float32), deviation, axis=1)


def _decompose_levels(levels: Array, weights: Array, duration_s: float) -> Array:
    """Return the spectral shape of each row of `levels`, the envelope, the overall level and the log duration."""
    envelope = levels @ weights / weights.sum()
    level = envelope.mean()
    shape = (levels - envelope[:, None]) * (weights / np.sqrt(len(levels) * (weights @ weights)))
    envelope = (envelope - level) * (_ENVELOPE_WEIGHT / np.sqrt(len(levels)))
    return np.concatenate([shape.ravel(), envelope, [_LEVEL_WEIGHT * level, np.log(duration_s)]], dtype=np.float32)


def _select_median(values: Array) -> float:
    """Return the upper median, with far less overhead than `np.median`."""
    return float(np.partition(values, values.size // 2, axis=None)[values.size // 2])


def _remove_envelope(levels: Array) -> Array:
    return levels - gaussian_filter1d(levels, 20)


def _compute_prominence(levels: Array, bins: Array | slice) -> Array:
    """Return the ratio of each cell of `bins` to the geometric mean of its neighbours in frequency."""
    means = uniform_filter1d(levels, _NEIGHBOURHOOD_BINS, axis=1)
    return np.exp(np.minimum((levels - means)[:, bins], 8))


def _compute_tonality(spectrograms: Sequence[Array], stationary_levels: Array) -> Array:
    """Return a value for each bin that is near 0 for noise, whose mean prominence is 1.8, and higher for tones."""
    prominences = (_compute_prominence(levels - stationary_levels, slice(None)) for levels in spectrograms)
    return np.mean([np.log(1 + np.square(values / 8)).mean(axis=0) for values in prominences], axis=0)


def _enhance_ridges(prominence: Array) -> Array:
    """Sum five frames along the best line through each cell, which raises a faint gliding tone above the noise."""
    frame_count = len(prominence)
    margin = int(2 * max(_RIDGE_SLOPES))
    width = prominence.shape[1] + 2 * margin
    padded = np.full((frame_count + 5, width), 1.7, np.float32)
    padded[2 : 2 + frame_count, margin:-margin] = np.log(1 + prominence / 16) * 16
    # In the flattened array, one step along a line is a constant offset.
    flat = padded.ravel()
    origin = 2 * width + margin
    size = frame_count * width
    best = np.zeros(size, np.float32)
    for slope in _RIDGE_SLOPES:
        one_step = width + int(slope)
        two_steps = 2 * width + int(2 * slope)
        total = flat[origin - one_step :][:size] + flat[origin + one_step :][:size]
        total += flat[origin - two_steps :][:size]
        total += flat[origin + two_steps :][:size]
        np.maximum(best, total, out=best)
    best += flat[origin:][:size]
    return np.log1p(np.square(np.square(best.reshape(frame_count, width)[:, : -2 * margin] / 30)))
