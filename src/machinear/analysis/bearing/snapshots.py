"""Searching many short snapshots of one machine together.

A few revolutions give little resolution, and snapshots share no phase. Their envelope spectra are therefore averaged
on an order axis, which reduces the variance of the noise and preserves the broad lines of a defect.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from machinear.analysis.bearing.lines import (
    HARMONIC_COUNT,
    HUM_HZ,
    MIN_POWER_ORDERS,
    MIN_SNR,
    TOLERANCE,
    Line,
    LineFamily,
    Rejection,
    find_best_match,
    list_rates_near,
    score_lines,
)
from machinear.core import Array
from machinear.dsp.envelope import list_envelope_bands, whiten_spectrum
from machinear.dsp.lines import estimate_noise_floor, sample_bins
from machinear.dsp.quality import compute_coarse_spectrum, estimate_bandwidth_hz
from machinear.dsp.spectra import compute_power, find_fast_length, rfft, split_frames

_ZERO_PADDING = 8  # Bins per resolution cell, so that a peak is located to a fraction of its width.
_FLOOR_BINS = 24 * _ZERO_PADDING  # Wide enough that lines do not raise the median.
_PEAK_TOLERANCE_BINS = 2  # A quarter of a resolution cell.


class SnapshotSearch:
    """The interface of `EnvelopeSearch`, for snapshots given as ``(samples, rpm)``.

    Attributes:
        snr: For each bin of the average, the SNR of a single line that is equally improbable in noise.
    """

    is_shaft_detected = False

    def __init__(self, snapshots: Sequence[tuple[Array, float]], rate_hz: int, orders: Mapping[str, float]) -> None:
        self.orders = orders
        self._speeds_hz = np.array([rpm / 60 for _, rpm in snapshots])
        size = find_fast_length(int(np.median([len(samples) for samples, _ in snapshots])))
        median_hz = float(np.median(self._speeds_hz))
        self.bin_hz = rate_hz / size / _ZERO_PADDING
        self.shaft_rate = median_hz / self.bin_hz
        coarse = np.mean([compute_coarse_spectrum(samples - samples.mean()) for samples, _ in snapshots[:8]], axis=0)
        max_bin = min(size // 2, int(estimate_bandwidth_hz(coarse, rate_hz) * size / rate_hz))
        bin_count = round(self.shaft_rate * (HARMONIC_COUNT * max(*orders.values(), 3) + 4))
        bands = list_envelope_bands(max_bin, 2 * bin_count // _ZERO_PADDING)
        bands = [(start, stop) for start, stop in bands if stop - start >= max_bin // 8]
        self.bands = [(start * _ZERO_PADDING, stop * _ZERO_PADDING) for start, stop in bands]
        total = np.zeros((len(bands), bin_count))
        frame_count = 0
        for (samples, _), speed_hz in zip(snapshots, self._speeds_hz):
            for frame in split_frames(samples, min(size, len(samples)), size):
                total += _compute_envelope_spectra(frame, size, bands, np.arange(bin_count) * speed_hz / median_hz)
                frame_count += 1
        self._floor_ratios = total / estimate_noise_floor(total, _FLOOR_BINS)
        ratios = np.maximum(self._floor_ratios, 1)
        self.snr = frame_count * (ratios - 1 - np.log(ratios))
        peaks = self.snr * ((total >= np.roll(total, 1, 1)) & (total > np.roll(total, -1, 1)))
        shifts = range(-_PEAK_TOLERANCE_BINS, _PEAK_TOLERANCE_BINS + 1)
        self._peaks = np.max([np.roll(peaks, shift, 1) * (1 - 0.02 * abs(shift)) for shift in shifts], axis=0)

    def find_family(self, fault: str, order: float) -> LineFamily:
        """Return the best match for `fault` over all bands and slips."""
        # The speed is not refined, so its error adds to the slip.
        rates = np.concatenate([list_rates_near(order * self.shaft_rate * error) for error in (0.99, 1.01)])
        frequencies = np.outer(rates, np.arange(1, HARMONIC_COUNT + 1))
        all_snr = sample_bins(self._peaks, frequencies)
        scores = score_lines(all_snr).sum(axis=-1)
        band_index, rate_index = find_best_match(scores, all_snr)
        snr = all_snr[band_index, rate_index]
        lines = [
            Line(int(index) + 1, 0, float(frequencies[rate_index, index]), float(snr[index]))
            for index in np.flatnonzero(snr > MIN_SNR)
        ]
        rejection = Rejection.NOISE if snr[0] <= MIN_SNR else self._find_rejection(lines, band_index)
        score = float(scores[band_index, rate_index])
        return LineFamily(fault, float(rates[rate_index]), band_index, lines, score, rejection)

    def list_strong_lines_hz(self) -> Array:
        """Return no lines: an average on an order axis has no fixed frequencies."""
        return np.empty(0)

    def find_tumbling_ball(self, order: float) -> None:
        """Return None: humps cannot be distinguished from lines at this resolution."""

    def _find_rejection(self, lines: list[Line], band_index: int) -> Rejection | None:
        rate = lines[0].frequency
        if rate < 2 * _ZERO_PADDING:
            return Rejection.UNRESOLVED
        if len(lines) < 3:
            return Rejection.TOO_FEW_LINES
        if abs(rate / self.shaft_rate / max(1, round(rate / self.shaft_rate)) - 1) < 1.5 * TOLERANCE:
            return Rejection.SHAFT_HARMONIC
        hum_rates = np.array(HUM_HZ) / self.bin_hz
        snapshot_rates = rate * self._speeds_hz[:, None] / (self.shaft_rate * self.bin_hz)
        is_on_hum = np.abs(snapshot_rates - hum_rates * np.rint(snapshot_rates / hum_rates)) < _PEAK_TOLERANCE_BINS / 2
        if is_on_hum.mean(axis=0).max() > 1 / 3:
            return Rejection.HUM
        line_ratios = sample_bins(self._floor_ratios[band_index], np.array([line.frequency for line in lines]))
        if (line_ratios - 1).sum() * _ZERO_PADDING < MIN_POWER_ORDERS * self.shaft_rate:
            return Rejection.WEAK
        bins = np.arange(round(2.5 * self.shaft_rate), self._peaks.shape[1])
        for spacing, tolerance in ((self.shaft_rate, TOLERANCE), *((hum_rate, 0) for hum_rate in hum_rates)):
            bins = bins[np.abs(bins - spacing * np.rint(bins / spacing)) > _ZERO_PADDING / 2 + tolerance * bins]
        if max(line.snr for line in lines) < self._peaks[band_index, bins].max(initial=0) / 4:
            return Rejection.STRONGER_LINES
        return None


def _compute_envelope_spectra(samples: Array, size: int, bands: list[tuple[int, int]], bins: Array) -> Array:
    """Return each band's whitened envelope spectrum at `bins`. A window would widen the lines, so none is applied."""
    spectrum = whiten_spectrum(rfft(samples - samples.mean(), size))
    spectra = []
    for width in dict.fromkeys(stop - start for start, stop in bands):
        equal_bands = np.stack([spectrum[start:stop] for start, stop in bands if stop - start == width])
        length = find_fast_length(round(1.6 * width))
        envelope = np.abs(np.fft.ifft(equal_bands, length, norm="ortho"))
        envelope -= envelope.mean(axis=1, keepdims=True)
        spectra.append(sample_bins(compute_power(rfft(envelope, _ZERO_PADDING * length)), bins))
    return np.vstack(spectra)
