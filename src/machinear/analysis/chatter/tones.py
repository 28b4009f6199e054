"""Classifying a window of a cut. Chatter is a strong, persistent tone off the spindle's orders, with sidebands."""

from collections import deque
from typing import NamedTuple

import numpy as np

from machinear.analysis.chatter.spindle import SpeedTest, WindowLines
from machinear.core import Array, Row
from machinear.dsp.spectra import MIN_POWER

# The values of a row's `label`.
CHATTER = "chatter"
STABLE = "stable"
UNSURE = "unsure"
# The values of an unsure row's `reason`.
DEAD_INPUT = "dead input"
TOO_SHORT = "too short"
NO_CUT = "no cut heard"
NO_SPEED = "speed not known"
OTHER_SPEED = "other speed"
UNMODULATED_TONE = "lone tone"
TRANSIENT_TONE = "passing tone"
ON_ORDER = "on an order"

_MIN_TONE_HZ = 70.0  # Below this are mains hum and building noise.
_CONFIRMATION_WINDOWS = 3  # Longer than the ringing after a knock.
_HISTORY_WINDOWS = 24  # How far back an onset is dated, and how long chatter may lack sidebands.
_BASELINE_WINDOWS = 5  # Windows without a loud tone that are averaged as the spectrum before it.
_MAX_UNMODULATED_WINDOWS = 8  # After this many, a tone needs two sidebands to count as modulated.
_SAME_TONE_TOLERANCE = 0.05  # The relative drift of chatter's frequency as it develops.
_MIN_HEIGHT_DB = 20.0  # Above the noise floor.
# Fractions of the window's power that are in one tone.
_STRONG_FRACTION = 0.1  # May be chatter.
_LOUD_FRACTION = 0.4  # Makes the window unsure even without sidebands.
_DOMINANT_FRACTION = 0.85  # May be chatter even on a spindle order.
_MAX_RESOLVED_LATHE_ORDER = 12  # Higher orders of a lathe are too close together to distinguish from chatter.
_MAX_RUNOUT_POWER_RATIO = 200  # 23 dB: runout never exceeds the tooth-passing harmonics by more.
# The total weight of sidebands that shows modulation.
_MIN_NEW_SIDEBANDS = 0.25  # If they appeared with the tone.
_MIN_EXACT_SIDEBAND = 0.8  # If one is exactly the tooth-passing rate away.
_MIN_OTHER_SIDEBANDS = 1.1  # Otherwise: more than one line.


class _Tone(NamedTuple):
    hz: float
    power: float
    height_db: float


class WindowClassifier:
    """Classifies consecutive windows of one cut.

    Attributes:
        onset: The `position` of the window in which the tone of the latest chatter began.
    """

    def __init__(self, teeth: int, bin_count: int) -> None:
        self.onset: int | None = None
        self._teeth = teeth
        self._min_power = np.full(bin_count, np.inf, np.float32)
        self._baseline_spectra: deque[Array] = deque(maxlen=_BASELINE_WINDOWS)
        self._tones: deque[_Tone] = deque(maxlen=_CONFIRMATION_WINDOWS)
        self._strongest_lines: deque[tuple[int, float, float]] = deque(maxlen=_HISTORY_WINDOWS)
        self._is_chattering = False
        self._reference_tone = _Tone(1, 0, 0)
        self._unmodulated_streak = 0
        self._unmodulated_count = 0
        self._stable_count = 0
        self.speed_test = SpeedTest(teeth)

    def classify_window(self, window: WindowLines, power: Array, spindle_hz: float, position: int) -> Row:
        """Return the fields of the window's row that differ from their defaults.

        Args:
            window: The lines of `power`.
            power: The window's spectrum, shape ``(bin_count,)``.
            spindle_hz: The tracked spindle rate.
            position: The index of the row's first sample in the stream.
        """
        lines = window.lines
        local_power = np.convolve(power, np.ones(5, np.float32), "same")
        np.minimum(self._min_power, local_power, out=self._min_power)
        self._strongest_lines.append((position, lines.hz[0], lines.power[0]) if len(lines.hz) else (position, 0, 0))
        fields = self._classify_lines(window, power, spindle_hz)
        self._stable_count = self._stable_count + 1 if fields.get("label") == STABLE else self._stable_count // 2
        if fields.get("label") != CHATTER:
            self._is_chattering = False
            if fields.get("reason") != TRANSIENT_TONE:
                self._tones.clear()
        if fields.get("score", 1) < _LOUD_FRACTION and not self._tones:
            self._baseline_spectra.append(local_power)
        return fields

    def skip_window(self) -> None:
        """Record a window that could not be classified, which ends any chatter."""
        self._is_chattering = False
        self._tones.clear()

    def _classify_lines(self, window: WindowLines, power: Array, spindle_hz: float) -> Row:
        lines = window.lines
        has_spindle = window.has_spindle(spindle_hz)
        fields: Row = {"rpm": round(60 * spindle_hz, 1) if has_spindle else None}
        total_power = max(float(power[round(_MIN_TONE_HZ / window.bin_hz) :].sum()), MIN_POWER)
        is_off_order = window.mask_off_order(spindle_hz)
        if self._is_chattering and len(lines.hz):
            # Chatter continues while its frequency drifts across an order.
            is_off_order[0] |= abs(lines.hz[0] / self._tones[-1].hz - 1) < 0.005
        if len(lines.hz) and lines.power[0] > _DOMINANT_FRACTION * total_power and not is_off_order[0]:
            order = round(lines.hz[0] / spindle_hz)
            is_off_order[0] = self._exceeds_forced_vibration(window, spindle_hz, order)
            if not is_off_order[0] and order > 2 and order % self._teeth:
                return fields | {"reason": ON_ORDER}
        fields["score"] = 0.0
        off_order_indices = np.flatnonzero(is_off_order & (lines.hz >= _MIN_TONE_HZ))
        if len(off_order_indices):
            tone = _Tone(*(float(values[off_order_indices[0]]) for values in (lines.hz, lines.power, lines.height_db)))
            fields["score"] = round(min(1.0, tone.power / total_power), 4)
            tone_fields = self._classify_tone(tone, fields["score"], window, spindle_hz)
            if tone_fields:
                return fields | tone_fields
        if has_spindle:
            self.speed_test.add_window(power, window.bin_hz, spindle_hz)
            if self.speed_test.other_hz:
                return fields | {"rpm": round(60 * self.speed_test.other_hz, 1), "reason": OTHER_SPEED}
        # A single-point tool has no tooth-passing rate, so stable turning may have no lines at all.
        return fields | ({"label": STABLE} if has_spindle or self._teeth == 1 else {"reason": NO_CUT})

    def _exceeds_forced_vibration(self, window: WindowLines, spindle_hz: float, order: int) -> bool:
        """Return whether the dominant tone may be chatter although it lies on the spindle's `order`."""
        power = window.lines.power[0]
        if power < 10 * self._min_power[round(window.lines.hz[0] / window.bin_hz)]:
            return False
        if self._teeth == 1:
            return order > _MAX_RESOLVED_LATHE_ORDER
        tooth_power = (window.match_comb(self._teeth * spindle_hz) > 0) @ window.lines.power
        return bool(order > 2 and 0 < _MAX_RUNOUT_POWER_RATIO * tooth_power < power)

    def _classify_tone(self, tone: _Tone, fraction: float, window: WindowLines, spindle_hz: float) -> Row | None:
        """Return the fields that the strongest off-order tone implies, given its `fraction` of the power, or None."""
        hysteresis = 0.5 if self._is_chattering else 1.0
        is_strong = fraction >= hysteresis * _STRONG_FRACTION and tone.height_db >= _MIN_HEIGHT_DB
        is_recent = self._stable_count < _HISTORY_WINDOWS
        if is_strong or (is_recent and window.compute_support(spindle_hz) < 0.7 * window.weights.sum()):
            other_hz = window.find_speed_explaining_tone(spindle_hz, self._teeth, tone.hz)
            if other_hz:
                return {"rpm": round(60 * other_hz, 1), "reason": OTHER_SPEED}
        if not is_strong:
            return None
        is_loud = fraction >= hysteresis * _LOUD_FRACTION
        reference = self._reference_tone
        if abs(tone.hz / reference.hz - 1) > _SAME_TONE_TOLERANCE or tone.power > 2 * reference.power:
            self._reference_tone = tone
            self._unmodulated_count = 0
        is_modulated = self._is_modulated(tone, window, spindle_hz)
        self._unmodulated_streak = 0 if is_modulated else self._unmodulated_streak + 1
        self._unmodulated_count = max(0, self._unmodulated_count + (-2 if is_modulated else 1))
        # Weak sidebands are not detected in every window.
        continues = is_loud and self._tones and abs(tone.hz / self._tones[-1].hz - 1) < _SAME_TONE_TOLERANCE
        if is_modulated or (continues and self._is_chattering and self._unmodulated_streak <= _HISTORY_WINDOWS):
            return self._confirm_tone(tone)
        if continues and self._unmodulated_streak == 1:
            return {"reason": TRANSIENT_TONE}
        return {"reason": UNMODULATED_TONE} if is_loud else None

    def _is_modulated(self, tone: _Tone, window: WindowLines, spindle_hz: float) -> bool:
        """Return whether `tone` has sidebands at the tooth-passing or spindle rate, unlike another machine's tone.

        A line may lie there by chance, so one that preceded the tone does not count. If there is no spectrum from
        before the tone, it needs two sidebands, or a clear one exactly the tooth-passing rate away.
        """
        lines = window.lines
        tooth_hz = self._teeth * spindle_hz
        is_sideband = window.mask_sidebands(tooth_hz, tone.hz, 2) | window.mask_sidebands(spindle_hz, tone.hz, 1)
        sidebands = is_sideband * window.weights * (window.match_comb(tone.hz) == 0) * (lines.power < tone.power / 3)
        is_off_order = window.mask_off_order(spindle_hz)
        if is_off_order[lines.hz == tone.hz].all():
            sidebands *= window.match_comb(spindle_hz) < 0.5
        min_weight = _MIN_NEW_SIDEBANDS if self._unmodulated_count < _MAX_UNMODULATED_WINDOWS else _MIN_OTHER_SIDEBANDS
        if sidebands.any() and self._baseline_spectra:
            # The latest baseline spectrum may contain the start of the tone.
            baseline = np.mean(list(self._baseline_spectra)[: max(1, len(self._baseline_spectra) - 1)], axis=0)
            if tone.power > 10 * baseline[round(tone.hz / window.bin_hz)]:
                # Lines on the spindle's orders fluctuate, so they must rise further.
                rise = lines.power / baseline[np.rint(lines.hz / window.bin_hz).astype(int)].clip(MIN_POWER)
                return bool(sidebands @ (rise > np.where(is_off_order, 3, 10)) >= min_weight)
        exact_weight = sidebands @ (window.match_comb(tooth_hz, tone.hz) * window.mask_sidebands(tooth_hz, tone.hz, 1))
        return bool(sidebands.sum() >= _MIN_OTHER_SIDEBANDS or exact_weight >= max(min_weight, _MIN_EXACT_SIDEBAND))

    def _confirm_tone(self, tone: _Tone) -> Row:
        """Label a tone as chatter once its frequency has held and it has not decayed as a knock's ringing does."""
        if self._tones and not self._is_chattering and abs(tone.hz / self._tones[-1].hz - 1) > _SAME_TONE_TOLERANCE:
            self._tones.clear()
        self._tones.append(tone)
        is_sustained = tone.power > 0.7 * max(earlier.power for earlier in self._tones)
        if len(self._tones) == _CONFIRMATION_WINDOWS and is_sustained and not self._is_chattering:
            self._is_chattering = True
            self.onset = self._find_onset(tone)
        if self._is_chattering:
            return {"label": CHATTER, "chatter_hz": round(tone.hz, 1)}
        return {"reason": TRANSIENT_TONE}

    def _find_onset(self, tone: _Tone) -> int:
        """Return the position of the first confirming window, or of an earlier one in which `tone` was strongest."""
        *earlier_lines, (onset, _, _) = list(self._strongest_lines)[: 1 - _CONFIRMATION_WINDOWS]
        for position, hz, power in reversed(earlier_lines):
            if abs(hz / tone.hz - 1) > _SAME_TONE_TOLERANCE or power < tone.power / 10:
                break
            onset = position
        return onset
