"""Matching a window's spectral lines to the spindle's orders, and tracking the spindle rate between windows."""

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from machinear.analysis.speed import STRONG_EVIDENCE, LineSet, rank_speeds
from machinear.core import Array
from machinear.dsp.lines import SpectralLines, find_significant_lines

RPM_TOLERANCE = 0.03  # The relative error of a stated speed, from rounding or an induction motor's slip.

# Support and fit are measured in clear lines: see `WindowLines.weights`.
_MIN_SUPPORT = 1.2  # More than one line, which could match any speed.
_STRONG_SUPPORT = 3.0  # Three lines rarely match by chance.
_MIN_FIT_GAIN = 1.5  # A new rate must explain more than one further line.
_SPEED_JITTER = 4e-4  # The relative speed fluctuation within one window.
_MAX_MATCHED_ORDER = 120  # Above this, jitter makes every line match.
_MAX_FORCED_HARMONIC = 6  # Low harmonics of the spindle and tooth-passing rates are certainly forced vibration.
_SIDEBAND_TOLERANCE_BINS = 0.8  # The errors of the tone's and the sideband's frequencies add.
_SAME_RATE_TOLERANCE = 0.005  # The relative error of a rate that is estimated from one window.
_LOG_OFFSETS, _LOG_STEP = np.linspace(-RPM_TOLERANCE, RPM_TOLERANCE, 241, retstep=True)  # The tracker's search grid.
_CENTRE_INDEX = len(_LOG_OFFSETS) // 2
_OFFSET_PENALTY = np.abs(_LOG_OFFSETS) / RPM_TOLERANCE  # One line at the edge of the grid.
_EVIDENCE_DECAY = 0.8  # Per window: a memory of about five windows.
_SLOPE_GAIN = 0.6  # The fraction of a rate error that is attributed to acceleration.
_MIN_SLOPE = 3e-4  # Per window; a smaller change is jitter.
_MAX_SLOPE = 0.05  # Per window; a faster change smears the lines.
_MAX_STEP_RATIO = 1.5  # A lost spindle is searched for within this factor, which excludes twice and half its speed.
_SEED_COUNT = 8  # That search tries the submultiples of this many of the strongest lines.
_TEST_WINDOW_COUNTS = (2, 4, 8, 16, 32)  # The speed is tested when this many spectra have been averaged.
_MAX_RATE_RATIO = 5.5  # The true rate is searched for within this factor; beyond it, few lines coincide.
_CONFIRMATION_WINDOWS = 3  # Windows that establish a rate or a ramp.


@dataclass(frozen=True, eq=False)
class WindowLines:
    """The lines of one window's spectrum, whose bins are `bin_hz` apart."""

    lines: SpectralLines
    bin_hz: float

    @cached_property
    def weights(self) -> Array:
        """Each line's weight, from 0 at 8 dB above the floor to 1 (a clear line) at 18 dB or more."""
        return np.clip((self.lines.height_db - 8) / 10, 0, 1)

    @cached_property
    def _tolerance_hz(self) -> Array:
        return (0.3 * self.bin_hz + _SPEED_JITTER * self.lines.hz).astype(np.float32)

    def match_comb(self, spacing_hz: Array | float, origin_hz: Array | float = 0.0) -> Array:
        """Return how well each line fits ``origin_hz + k * spacing_hz``, from 0 to 1, shape ``(..., line_count)``."""
        spacing = np.asarray(spacing_hz, np.float32)[..., None]
        orders = (self.lines.hz - origin_hz).astype(np.float32) / spacing
        errors = (orders - np.rint(orders)) * spacing / self._tolerance_hz
        return np.maximum(1 - np.square(errors) / 2, 0) * (np.abs(orders) < _MAX_MATCHED_ORDER)

    def compute_support(self, spindle_hz: float) -> float:
        """Return the total weight of the lines at multiples of `spindle_hz`."""
        return float(self.match_comb(spindle_hz) @ self.weights)

    def compute_forced_support(self, spindle_hz: float, teeth: int) -> float:
        """Return the support without the strongest line's harmonics and sidebands, if that line could be chatter."""
        hz = self.lines.hz
        if not len(hz):
            return 0.0
        order = round(hz[0] / spindle_hz)
        is_forced = order <= _MAX_FORCED_HARMONIC or (order % teeth == 0 and order <= _MAX_FORCED_HARMONIC * teeth)
        support = self.match_comb(spindle_hz) * self.weights
        is_far = np.abs(hz - self._find_nearest_harmonics(hz[0])) > 2.5 * spindle_hz
        return float(support @ ((is_forced or not support[0]) | is_far))

    def has_spindle(self, spindle_hz: float) -> bool:
        """Return whether enough of the lines are multiples of `spindle_hz`."""
        total = self.weights.sum()
        support = self.match_comb(spindle_hz) * self.weights
        if support.sum() < _MIN_SUPPORT or support.sum() >= 0.6 * total:
            return bool(support.sum() >= _MIN_SUPPORT)
        # If many lines are unexplained, the harmonics of a dominant tone do not count, because chatter has those too.
        is_dominant = self.lines.power[0] > self.lines.power[1:].sum()
        independent = support @ (self.match_comb(self.lines.hz[0]) == 0) if is_dominant else support.sum()
        return bool(independent >= max(_MIN_SUPPORT, min(4, 0.3 * total)))

    def compute_fits(self, spindle_hz: Array, teeth: int) -> Array:
        """Return how well each of the rates `spindle_hz` explains the lines, roughly as a number of clear lines."""
        if not len(self.lines.hz):
            return np.zeros(len(spindle_hz))
        # Chatter and its sidebands would fit a slightly wrong rate well, so they count as explained at every rate.
        on_order = self.match_comb(spindle_hz)
        explained = np.maximum(on_order, self.match_comb(spindle_hz, self._find_nearest_harmonics(self.lines.hz[0])))
        orders = np.rint(self.lines.hz / spindle_hz[:, None]).astype(np.int32)
        is_forced = (orders % teeth == 0) & (orders <= _MAX_FORCED_HARMONIC * teeth)
        is_forced[:, 1:] |= orders[:, 1:] <= _MAX_FORCED_HARMONIC
        return explained @ self.weights * min(1, 16 / self.weights.sum()) + (on_order * is_forced) @ self.weights

    def mask_off_order(self, spindle_hz: float) -> Array:
        """Return a mask of the lines that are clearly not multiples of `spindle_hz`."""
        orders = self.lines.hz / spindle_hz
        tolerance_hz = np.minimum(0.4 * self.bin_hz + 2 * _SPEED_JITTER * self.lines.hz, 0.12 * spindle_hz)
        return np.abs(orders - np.rint(orders)) * spindle_hz > tolerance_hz

    def mask_sidebands(self, spacing_hz: float, tone_hz: float, max_steps: int) -> Array:
        """Return a mask of the lines that are 1 to `max_steps` times `spacing_hz` from `tone_hz`."""
        distance_hz = np.abs(self.lines.hz - tone_hz)
        steps = np.rint(distance_hz / spacing_hz)
        is_on_step = np.abs(distance_hz - steps * spacing_hz) < _SIDEBAND_TOLERANCE_BINS * self.bin_hz
        return is_on_step & (steps > 0) & (steps <= max_steps)

    def find_speed_explaining_tone(self, spindle_hz: float, teeth: int, tone_hz: float) -> float | None:
        """Return another spindle rate of which `tone_hz` and most other lines are multiples, or None.

        Chatter's harmonics and sidebands can imitate a spindle. The other rate must therefore explain about as much
        as `spindle_hz` and chatter do together, and must have the stronger tooth-passing lines.
        """
        rates_hz = tone_hz / np.arange(1, _MAX_MATCHED_ORDER)
        rates_hz = rates_hz[(rates_hz > spindle_hz / 4) & (rates_hz < 4 * spindle_hz)]
        ratios = spindle_hz / rates_hz
        rates_hz = rates_hz[np.abs(ratios - np.rint(ratios)) > RPM_TOLERANCE * ratios]
        if not len(rates_hz):
            return None
        weights = self.weights * (self.match_comb(tone_hz) == 0)
        support = self.match_comb(rates_hz) @ weights
        chance_support = weights.sum() * self.bin_hz / rates_hz
        best = np.argmax(support + self.match_comb(teeth * rates_hz) @ weights - 2 * chance_support)
        on_order = self.match_comb(spindle_hz)
        with_chatter = np.maximum(on_order, self.match_comb(spindle_hz, self._find_nearest_harmonics(tone_hz)))
        min_support = max(1.5, 0.4 * weights.sum(), 0.9 * (with_chatter @ weights), 1.5 * on_order @ weights)
        tooth_powers = self.match_comb(teeth * np.array([rates_hz[best], spindle_hz])) @ self.lines.power
        return float(rates_hz[best]) if support[best] > min_support and tooth_powers[0] > tooth_powers[1] else None

    def _find_nearest_harmonics(self, tone_hz: float) -> Array:
        """Return, for each line, the nearest harmonic of `tone_hz`."""
        return tone_hz * np.maximum(1, np.rint(self.lines.hz / tone_hz))


class SpeedTest:
    """Tests the tracked rate against other candidates, on the mean spectrum of recent windows at that rate.

    Lines coincide with the orders of a wrong rate if the true rate is a simple multiple or fraction of it.

    Attributes:
        other_hz: The rate that the latest test preferred, or None if the tracked rate passed.
    """

    def __init__(self, teeth: int) -> None:
        self._teeth = teeth
        self._spindle_hz = 1e-9
        self._power_sum: Array = np.zeros(1)
        self._window_count = 0
        self.other_hz: float | None = None

    def add_window(self, power: Array, bin_hz: float, spindle_hz: float) -> None:
        """Add the spectrum of a window in which the spindle was detected at `spindle_hz`."""
        has_moved = abs(spindle_hz / self._spindle_hz - 1) > RPM_TOLERANCE / 2
        if has_moved:
            self._spindle_hz = spindle_hz
            self.other_hz = None
        if has_moved or self._window_count == _TEST_WINDOW_COUNTS[-1]:
            # The sum continues from a quarter of its weight, so that a lasting change is detected.
            self._window_count = 0 if has_moved else _TEST_WINDOW_COUNTS[-1] // 4
            self._power_sum = self._power_sum * (0 if has_moved else 1 / 4)
        self._power_sum = self._power_sum + power
        self._window_count += 1
        if self._window_count in _TEST_WINDOW_COUNTS:
            lines = find_significant_lines(self._power_sum, bin_hz, self._window_count)
            self.other_hz = self._find_other_rate(LineSet(lines, bin_hz, len(power) * bin_hz), spindle_hz)

    def _find_other_rate(self, line_set: LineSet, spindle_hz: float) -> float | None:
        # A cutter without runout has lines only at its tooth-passing rate.
        expected_hz = {spindle_hz, self._teeth * spindle_hz}
        stated_hz = (spindle_hz * (1 - RPM_TOLERANCE), spindle_hz * (1 + RPM_TOLERANCE))
        search_hz = (spindle_hz / _MAX_RATE_RATIO, spindle_hz * _MAX_RATE_RATIO)
        # These bins are too wide to separate mains hum from the orders of a spindle, so no lines are set aside.
        rates_hz = [
            candidate.hz
            for candidate in rank_speeds([line_set], *search_hz, stated_hz, ignore_mains=False)
            if candidate.evidence >= STRONG_EVIDENCE
            and all(abs(candidate.hz / hz - 1) > RPM_TOLERANCE for hz in expected_hz)
            # A slower rate fits every order of the spindle that it divides, so it needs further lines.
            and (candidate.hz > spindle_hz or _count_orders(line_set, candidate.hz, spindle_hz) >= _STRONG_SUPPORT)
        ]
        for rate_hz in [self.other_hz, *rates_hz] if self.other_hz else rates_hz:
            # The rate may be another machine's. The spindle then has lines that it does not explain.
            if not any(_count_orders(line_set, hz, rate_hz) for hz in expected_hz):
                return rate_hz
        return None


def _count_orders(line_set: LineSet, rate_hz: float, excluded_hz: float) -> int:
    """Count the orders of `rate_hz` among the lines that are not multiples of `excluded_hz`; 0 if within chance."""
    lines = line_set.lines
    mask = WindowLines(lines, line_set.bin_hz).match_comb(excluded_hz) == 0
    remaining = replace(line_set, lines=SpectralLines(lines.hz[mask], lines.power[mask], lines.height_db[mask]))
    range_hz = (rate_hz * (1 - _SAME_RATE_TOLERANCE), rate_hz * (1 + _SAME_RATE_TOLERANCE))
    candidates = rank_speeds([remaining], *range_hz, ignore_mains=False)
    return len(candidates[0].orders) if candidates else 0


class SpindleTracker:
    """Tracks the spindle rate from window to window, through ramps and override steps.

    It starts at the stated rate, and leaves it only after detecting the spindle there or detecting a ramp.

    Attributes:
        slope: The relative change of rate per window, in addition to any that was given to `scale_rate`.
    """

    def __init__(self, stated_hz: float, teeth: int) -> None:
        self.slope = 0.0
        self._centre_hz = stated_hz
        self._teeth = teeth
        self._evidence = np.zeros(len(_LOG_OFFSETS))
        self._detection_count = 0
        self._pending_rates_hz: deque[float] = deque(maxlen=_CONFIRMATION_WINDOWS + 1)

    @property
    def is_reacquiring(self) -> bool:
        """Whether another rate has been detected, which the next windows must confirm."""
        return bool(self._pending_rates_hz)

    def scale_rate(self, ratio: float) -> None:
        """Apply a known change of speed."""
        self._centre_hz *= ratio

    def set_stated_rate(self, stated_hz: float) -> None:
        """Move to a newly stated rate, unless the tracker is already there or on its way. Controllers report late."""
        if abs(stated_hz / self._centre_hz - 1) > RPM_TOLERANCE / 2 and not self.slope:
            self._recentre(stated_hz, 0)

    def reset_detection(self) -> None:
        """Discard the detections so far, which were coincidences."""
        self._detection_count = 0

    def update_rate(self, window: WindowLines, stated_hz: float, *, is_measured: bool) -> float:
        """Return the rate in Hz for the next window. If `stated_hz` is measured, the result stays close to it."""
        self._centre_hz *= 1 + self.slope
        rates_hz = self._centre_hz * np.exp(_LOG_OFFSETS)
        fits = window.compute_fits(rates_hz, self._teeth)
        self._evidence = (0 if self.slope else _EVIDENCE_DECAY) * self._evidence + fits
        smoothed_best = int(np.argmax(self._evidence - _OFFSET_PENALTY))
        best = int(np.argmax(fits - _OFFSET_PENALTY))
        has_moved = fits[best] > 1.2 * fits[smoothed_best] + _MIN_FIT_GAIN and window.has_spindle(rates_hz[best])
        if has_moved:
            self._evidence = fits
        else:
            best = smoothed_best
        rate_hz = float(rates_hz[best])
        if is_measured:
            return rate_hz
        evidence_gain = self._evidence[best] - self._evidence[_CENTRE_INDEX]
        if self.slope and fits[best] > np.median(fits) + _MIN_FIT_GAIN:
            self._recentre(rate_hz, self.slope + _SLOPE_GAIN * _LOG_OFFSETS[best])
        elif self.slope:
            rate_hz = self._centre_hz
            self._recentre(rate_hz, 0.8 * self.slope)
        elif has_moved and self._detection_count:
            self._recentre(rate_hz, _SLOPE_GAIN * (best - smoothed_best) * _LOG_STEP)
        elif evidence_gain > _STRONG_SUPPORT and abs(best - _CENTRE_INDEX) > _CENTRE_INDEX / 2:
            # The grid follows a slow drift, even one that only chatter's sidebands show.
            self._centre_hz = rate_hz
            self._evidence = self._evidence.take(np.arange(len(_LOG_OFFSETS)) + best - _CENTRE_INDEX, mode="clip")
        support = window.compute_support(rate_hz)
        if self._detection_count < _CONFIRMATION_WINDOWS and support >= _STRONG_SUPPORT and window.has_spindle(rate_hz):
            self._detection_count += window.compute_forced_support(rate_hz, self._teeth) >= _STRONG_SUPPORT
        total_weight = window.weights.sum()
        if support < min(0.5 * total_weight, 3 * _STRONG_SUPPORT) and total_weight >= _STRONG_SUPPORT:
            return self._reacquire(window, stated_hz, float(fits[best]), support) or rate_hz
        self._pending_rates_hz.clear()
        return rate_hz

    def _recentre(self, rate_hz: float, slope: float) -> None:
        self._centre_hz = rate_hz
        self._evidence = np.zeros(len(_LOG_OFFSETS))
        self.slope = float(np.clip(slope, -_MAX_SLOPE, _MAX_SLOPE)) if abs(slope) > _MIN_SLOPE else 0.0

    def _reacquire(self, window: WindowLines, stated_hz: float, fit: float, support: float) -> float | None:
        """Return a rate that beats the current `fit` and `support` and continues this spindle's course, or None."""
        rates_hz = (window.lines.hz[:_SEED_COUNT, None] / np.arange(1, 49)).ravel()
        low_hz, high_hz = sorted((stated_hz, self._centre_hz))
        rates_hz = rates_hz[(rates_hz > low_hz / _MAX_STEP_RATIO) & (rates_hz < high_hz * _MAX_STEP_RATIO)]
        fits = window.compute_fits(rates_hz, self._teeth)
        rate_hz = float(rates_hz[fits.argmax()]) if len(rates_hz) else 0
        if not (
            rate_hz
            and fits.max() > 1.3 * fit + _MIN_FIT_GAIN
            and window.compute_forced_support(rate_hz, self._teeth) > max(_STRONG_SUPPORT, 2 * support)
            and window.has_spindle(rate_hz)
        ):
            self._pending_rates_hz.clear()
            return None
        self._pending_rates_hz.append(rate_hz)
        steps = np.diff(np.log(self._pending_rates_hz))
        is_continuous = len(steps) > 0 and abs(steps[-1]) < _MAX_SLOPE
        is_ramp = len(steps) == _CONFIRMATION_WINDOWS and abs(steps.mean()) > max(2 * _LOG_STEP, np.ptp(steps))
        was_detected = self._detection_count >= _CONFIRMATION_WINDOWS
        if not (abs(rate_hz / stated_hz - 1) < RPM_TOLERANCE or (is_continuous and (was_detected or is_ramp))):
            return None
        self._recentre(rate_hz, steps[-1] if is_continuous else 0)
        if is_ramp:
            self._detection_count += _CONFIRMATION_WINDOWS
        self._pending_rates_hz.clear()
        return rate_hz
