"""Searching the envelope spectra of one piece for the line families of bearing defects.

Frequencies are in DFT bins of the piece. An SNR is a bin's power divided by the local mean noise power, so noise
exceeds an SNR of z with probability exp(-z).
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple

import numpy as np

from machinear.analysis.bearing.defects import get_cage_order
from machinear.analysis.speed import MAINS_HZ, MAX_ORDER, MAX_SLIP, LineSet, SpeedCandidate, rank_speeds, select_speed
from machinear.core import Array
from machinear.dsp.envelope import compute_envelope_spectrum, flatten_noise_floor, list_envelope_bands, whiten_spectrum
from machinear.dsp.lines import compute_snr, find_lines, sample_bins
from machinear.dsp.quality import compute_coarse_spectrum, estimate_bandwidth_hz
from machinear.dsp.spectra import compute_power_spectrum, rfft

HARMONIC_COUNT = 4  # Slip smears higher harmonics of a defect.
TOLERANCE = 0.02  # The relative error of a stated speed, and of a defect's rate because the balls slip.
MIN_SNR = 8.0  # Noise exceeds this in one bin of 3,000.
MIN_POWER_ORDERS = 2.0  # A race or ball family must have the power of the noise in a band this many orders wide.
HUM_HZ = tuple(2 * hz for hz in MAINS_HZ)  # Magnetic forces in a motor pulsate at twice the mains frequency.

_FALSE_ALARM_RATE = 1e-3  # For one piece, over all bands, slips and faults.
_MAX_SPEED_RATIO = 1.5  # The shaft is searched for within this factor, which excludes twice and half the speed.
_HUMP_HALF_WIDTH_ORDERS = 0.08  # The spread of the lines of a tumbling ball.


class Rejection(StrEnum):
    """Why a line family is not evidence of its fault."""

    NOISE = "not above the noise"
    SHAFT_HARMONIC = "may be a harmonic of the shaft"
    WEAK = "as weak as in a healthy bearing"
    TOO_FEW_LINES = "too few lines for impacts"
    STRONGER_LINES = "other lines are much stronger"
    BEATING_TONES = "may be tones beating"
    SIDEBAND = "may be a sideband of another line"
    HUM = "may be a motor's hum"
    UNRESOLVED = "too slow for such short snapshots"
    FIXED_RATE = "does not follow the speed"
    UNKNOWN_SPEED = "the speed is not known"


class Line(NamedTuple):
    harmonic: float
    sideband: int
    frequency: float
    snr: float


@dataclass(frozen=True, slots=True, eq=False)
class LineFamily:
    """The best match for one fault: lines at ``harmonic * rate + sideband * spacing`` in the band at `band_index`.

    Attributes:
        lines: Those of its lines that exceed `MIN_SNR`.
        score: The sum of its lines' SNRs in dB, by which faults are ranked.
        rejection: None if the family is evidence of the fault.
    """

    fault: str
    rate: float
    band_index: int
    lines: list[Line]
    score: float
    rejection: Rejection | None


def list_rates_near(rate: float) -> Array:
    """Return rates within `TOLERANCE` of `rate`, spaced so that the highest harmonic skips no bin."""
    return rate * (1 + np.linspace(-TOLERANCE, TOLERANCE, 2 * math.ceil(TOLERANCE * rate * HARMONIC_COUNT) + 1))


def score_lines(snr: Array) -> Array:
    """Return each line's contribution to a family's score: its level in dB above an SNR of 3."""
    return 10 * np.log10(np.maximum(snr / 3, 1))


def find_best_match(scores: Array, snr: Array) -> tuple[int, int]:
    """Return the band and rate indices of the highest score, preferring families whose first line is present.

    Args:
        scores: Shape ``(band_count, rate_count)``.
        snr: Shape ``(band_count, rate_count, line_count)``.
    """
    band_index, rate_index = np.unravel_index(np.argmax(scores + 1e3 * (snr[..., 0] > MIN_SNR)), scores.shape)
    return int(band_index), int(rate_index)


class EnvelopeSearch:
    """The envelope spectra of one piece. Call `estimate_shaft_rate` before searching them.

    Attributes:
        bands: The bin range ``[start, stop)`` of each band.
        snr: The envelope spectrum of each band, shape ``(band_count, bin_count)``.
        shaft_rate: The stated rate, or the estimated rate if `is_shaft_detected`.
        is_stated_speed_confirmed: Whether order 1 or 2 of the shaft is present at the stated speed.
        is_other_speed: Whether the shaft is at a constant speed that neither tolerance nor slip explains.
    """

    def __init__(
        self,
        samples: Array,
        rate_hz: int,
        shaft_hz: float,
        orders: Mapping[str, float],
        *,
        whiten: bool,
        allow_other_speed: bool,
    ) -> None:
        self.bin_hz = rate_hz / len(samples)
        self.orders = orders
        self.shaft_rate = shaft_hz / self.bin_hz
        self.is_shaft_detected = False
        self.is_stated_speed_confirmed = False
        self.is_other_speed = False
        self._is_whitened = whiten
        self._allow_other_speed = allow_other_speed
        samples = samples - samples.mean()
        # Above a codec's cutoff there is only its frame rate, which whitening would amplify.
        bandwidth_hz = estimate_bandwidth_hz(compute_coarse_spectrum(samples), rate_hz)
        spectrum = rfft(samples)[: int(bandwidth_hz / self.bin_hz)]
        max_line = self.shaft_rate * max(HARMONIC_COUNT * max(orders.values()) + 2, MAX_ORDER) * (1 + 2 * TOLERANCE)
        bin_count = min(len(spectrum), math.ceil(max_line * (_MAX_SPEED_RATIO if allow_other_speed else 1)))
        floor_span = max(96, round(self.shaft_rate))
        spectrum = whiten_spectrum(spectrum) if whiten else flatten_noise_floor(spectrum)
        self.bands = list_envelope_bands(len(spectrum), min(bin_count, math.ceil(max_line)) // 2)
        envelope_spectra = [
            compute_envelope_spectrum(np.stack([*equal_bands]), bin_count, exponent=1 if whiten else 2)
            for _, equal_bands in groupby((spectrum[start:stop] for start, stop in self.bands), len)
        ]
        self.snr = compute_snr(np.vstack(envelope_spectra), floor_span)
        for snr, (start, stop) in zip(self.snr, self.bands):
            snr[int(0.8 * (stop - start)) :] = 0  # An envelope's bandwidth is limited by that of its band.
        self._signal_snr = compute_snr(compute_power_spectrum(samples)[:bin_count], floor_span)

    def estimate_shaft_rate(
        self, *, is_measured: bool, speed_range: tuple[float, float] | None, other_shaft_hz: float | None
    ) -> None:
        """Set the shaft rate, and mask the harmonics of the shaft and of mains hum.

        Args:
            is_measured: Whether the stated rate is from a tachometer, and so needs no test.
            speed_range: For an order-tracked piece, the lowest and highest speed as multiples of the mean.
            other_shaft_hz: The rate of another machine's shaft, whose harmonics are also masked.
        """
        shaft = None if is_measured else select_speed(self._rank_shaft_candidates(speed_range))
        self.is_shaft_detected = is_measured or shaft is not None
        if shaft:
            self.shaft_rate = shaft.hz / self.bin_hz
            self.is_stated_speed_confirmed = shaft.is_predicted and min(shaft.orders) <= 2
            self.is_other_speed = not shaft.is_predicted
        bins = np.arange(self.snr.shape[1])
        is_unmasked = np.ones(len(bins), bool)
        for rate in (self.shaft_rate, *(hz / self.bin_hz for hz in (*HUM_HZ, other_shaft_hz) if hz)):
            is_unmasked &= np.abs(bins - rate * np.rint(bins / rate)) > 1.5 + 1e-3 * bins
        self._peaks = _keep_peaks(self.snr, is_unmasked)

    def _rank_shaft_candidates(self, speed_range: tuple[float, float] | None) -> list[SpeedCandidate]:
        """Rank shaft rates, without those that the lines of a bearing defect could imitate."""
        stated_hz = self.shaft_rate * self.bin_hz
        min_speed, max_speed = speed_range or (1, 1)
        low_hz = stated_hz * (1 - TOLERANCE) / max_speed
        high_hz = stated_hz * (1 + TOLERANCE) / min_speed
        search_range_hz = (stated_hz * (1 - MAX_SLIP), high_hz)
        if self._allow_other_speed:
            search_range_hz = (stated_hz / _MAX_SPEED_RATIO, stated_hz * _MAX_SPEED_RATIO)
        # The maximum over the bands exceeds the noise of one band by about the logarithm of their number.
        envelope_snr = np.maximum(self.snr.max(axis=0) - math.log(len(self.bands)), 0)
        line_sets = [self._find_lines(self._signal_snr, False), self._find_lines(envelope_snr, True)]
        # Order tracking smears mains hum, so a tracked piece has none to set aside.
        candidates = rank_speeds(line_sets, *search_range_hz, (low_hz, high_hz), ignore_mains=not speed_range)
        defect_orders = np.outer([order for order in self.orders.values() if order > 1], np.arange(1, 9)).ravel()
        cage_orders = (get_cage_order(self.orders) or 0) * np.arange(1, 5)

        def is_imitation(candidate: SpeedCandidate) -> bool:
            if all(k > 1 and (np.abs(defect_orders / k - 1) < 2 * TOLERANCE).any() for k in candidate.orders):
                return True
            if candidate.is_predicted and not speed_range:
                return False
            # A wider search also finds harmonics of the cage, and common divisors of unrelated lines.
            shafts_hz = [] if speed_range else [stated_hz]
            shafts_hz += [
                other.hz for other in candidates if 1 in other.orders and 3 * other.evidence > candidate.evidence
            ]
            is_cage_harmonic = (np.abs(np.outer(shafts_hz, cage_orders) / candidate.hz - 1) < TOLERANCE).any()
            return bool(is_cage_harmonic) or 1 not in candidate.orders

        return [candidate for candidate in candidates if not is_imitation(candidate)]

    def _find_lines(self, snr: Array, is_envelope: bool) -> LineSet:
        min_db = 10 * math.log10(MIN_SNR)
        lines = find_lines(snr, np.ones_like(snr), self.bin_hz, min_db=min_db, low_hz=3 * self.bin_hz, max_count=None)
        return LineSet(lines, self.bin_hz, len(snr) * self.bin_hz, is_envelope)

    def list_strong_lines_hz(self) -> Array:
        """Return the frequencies of the unmasked lines, in any band, that exceed twice `MIN_SNR`."""
        return np.flatnonzero(self._peaks.max(axis=0) > 2 * MIN_SNR) * self.bin_hz

    def find_family(self, fault: str, order: float) -> LineFamily:
        """Return the best match for `fault` over all bands and slips."""
        # An inner race's defect passes the load zone once per shaft revolution, a ball's once per cage revolution.
        spacing = self.shaft_rate * {"inner": 1.0, "ball": get_cage_order(self.orders) or 0.0}.get(fault, 0.0)
        positions = [(harmonic, 0) for harmonic in range(1, HARMONIC_COUNT + 1)]
        positions += [(harmonic, sideband) for harmonic in (1, 2) for sideband in (-1, 1) if spacing]
        harmonics, sidebands = np.array(positions).T
        rates = list_rates_near(order * self.shaft_rate)
        frequencies = np.outer(rates, harmonics) + sidebands * spacing
        all_snr = sample_bins(self._peaks, frequencies)
        scores = score_lines(all_snr) @ np.where(sidebands, 0.5, 1.0)
        band_index, rate_index = find_best_match(scores, all_snr)
        snr = all_snr[band_index, rate_index]
        lines = [
            Line(int(harmonics[index]), int(sidebands[index]), float(frequencies[rate_index, index]), float(snr[index]))
            for index in np.flatnonzero(snr > MIN_SNR)
        ]
        # Each SNR is the maximum of three bins, which raises that of noise by about 1.
        p_value = scores.size * len(self.orders) * _compute_gamma_tail(snr.sum() - len(snr), len(snr))
        is_noise = snr[0] <= MIN_SNR or p_value > _FALSE_ALARM_RATE
        rejection = Rejection.NOISE if is_noise else self._find_rejection(fault, lines, band_index)
        score = float(scores[band_index, rate_index])
        return LineFamily(fault, float(rates[rate_index]), band_index, lines, score, rejection)

    def find_tumbling_ball(self, order: float) -> LineFamily | None:
        """Search for humps (broadened lines), which a tumbling ball makes because it strikes in short bursts."""
        rate = order * self.shaft_rate
        multiples = (1, 0.5, 2)  # Unequal impacts on the two races add a line at the spin rate.
        humps = np.array([self._score_hump(multiple * rate) for multiple in multiples])
        # A hump that repeats one order away belongs to the shaft or to a race's sidebands.
        adjacent = np.maximum(self._score_hump(rate - self.shaft_rate), self._score_hump(rate + self.shaft_rate))
        # A fan on a fluctuating shaft makes humps at its blade-pass rate and twice that, but not at half.
        second = humps[1] if abs(order / round(order) - 1) < 2 * TOLERANCE else humps[1:].max(axis=0)
        is_match = (humps[0] > np.maximum(2 * MIN_SNR, 4 * adjacent)) & (second > MIN_SNR)
        if not self._is_whitened or not self.is_shaft_detected or not is_match.any():
            return None
        band_index = int(np.argmax(humps.sum(axis=0) * is_match))
        lines = []
        for multiple in np.compress(humps[:, band_index] > MIN_SNR, multiples).tolist():
            bins = self._list_hump_bins(multiple * rate)
            peak = bins[np.argmax(self.snr[band_index, bins])]
            lines.append(Line(multiple, 0, float(peak), float(self.snr[band_index, peak])))
        score = float(score_lines(np.array([line.snr for line in lines])).sum())
        return LineFamily("ball", lines[0].frequency, band_index, lines, score, None)

    def _list_hump_bins(self, centre: float) -> Array:
        half_width = _HUMP_HALF_WIDTH_ORDERS * self.shaft_rate
        bins = np.arange(round(centre - half_width), round(centre + half_width) + 1)
        bins = bins[(bins > 0) & (bins < self.snr.shape[1])]
        return bins[np.abs(bins - self.shaft_rate * np.rint(bins / self.shaft_rate)) > 1.5 + 0.012 * bins]

    def _score_hump(self, centre: float) -> Array:
        """Return, for each band, the SNR of a line that is as improbable in noise as the hump at `centre`."""
        bins = self._list_hump_bins(centre)
        if len(bins) < 8:
            return np.zeros(len(self.bands))
        # Clipping prevents a single line from counting as a hump.
        mean = np.maximum(np.minimum(self.snr[:, bins], MIN_SNR).mean(axis=1), 1)
        return len(bins) / 2 * (mean - 1 - np.log(mean))  # The window halves the number of independent bins.

    def _find_rejection(self, fault: str, lines: list[Line], band_index: int) -> Rejection | None:
        # Healthy balls that roll through the load zone also make one or two lines at the race and cage rates.
        if len(lines) < (2 if fault == "ball" else 3):
            return Rejection.TOO_FEW_LINES
        # In a long enough piece any bearing's lines are significant. This measure does not grow with the length.
        snr = [line.snr for line in lines]
        if fault != "cage" and sum(snr) < MIN_POWER_ORDERS * self.shaft_rate:
            return Rejection.WEAK
        peaks = self._peaks[band_index, round(self.shaft_rate) :]
        if max(snr) < peaks.max() / 4:
            return Rejection.STRONGER_LINES
        # Without whitening any two tones beat, so a family must explain most of the lines. Each peak is 3 bins wide.
        total_snr = peaks[peaks > MIN_SNR].sum() / 3
        if not self._is_whitened and (len(lines) < HARMONIC_COUNT or sum(snr) < 2 / 3 * total_snr):
            return Rejection.BEATING_TONES
        rate = lines[0].frequency
        adjacent_bins = rate + np.add.outer([-self.shaft_rate, self.shaft_rate], [-1, 0, 1])
        if fault == "ball" and sample_bins(self.snr[band_index], adjacent_bins).max() > snr[0]:
            return Rejection.SIDEBAND
        shaft_line = round(rate / self.shaft_rate) * self.shaft_rate
        if shaft_line and abs(rate / shaft_line - 1) < TOLERANCE:
            is_resolved = any(self._is_resolved(line, shaft_line, band_index) for line in lines if not line.sideband)
            if not self.is_shaft_detected or not is_resolved:
                return Rejection.SHAFT_HARMONIC
        return None

    def _is_resolved(self, line: Line, shaft_line: float, band_index: int) -> bool:
        """Return whether a valley separates `line` from the shaft's harmonic. Speed fluctuation would fill it."""
        low, high = sorted((round(line.frequency), round(line.harmonic * shaft_line)))
        valley = self.snr[band_index, low + 2 : high - 1]
        return len(valley) >= 3 and bool(np.median(valley) < line.snr / 30)


def _keep_peaks(snr: Array, is_unmasked: Array) -> Array:
    """Zero all bins but the unmasked local maxima, and widen each of those by one bin on both sides."""
    padded = np.pad(snr, ((0, 0), (1, 1)))
    peaks = np.pad(snr * (is_unmasked & (snr >= padded[:, :-2]) & (snr >= padded[:, 2:])), ((0, 0), (1, 1)))
    return np.maximum(peaks[:, 1:-1], 0.99 * np.maximum(peaks[:, :-2], peaks[:, 2:]))


def _compute_gamma_tail(total: float, count: int) -> float:
    """Return the probability that the SNRs of `count` noise bins sum to more than `total`."""
    return 1.0 if total <= 0 else math.exp(-total) * sum(total**k / math.factorial(k) for k in range(count))
