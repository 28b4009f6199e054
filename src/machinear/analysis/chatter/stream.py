"""Streaming chatter detection, window by window, at a constant or changing spindle speed."""

import math
from collections.abc import Iterator

import numpy as np

from machinear.analysis.chatter.spindle import RPM_TOLERANCE, SpindleTracker, WindowLines
from machinear.analysis.chatter.tones import (
    CHATTER,
    DEAD_INPUT,
    NO_CUT,
    NO_SPEED,
    STABLE,
    TOO_SHORT,
    TRANSIENT_TONE,
    UNSURE,
    WindowClassifier,
)
from machinear.analysis.inputs import validate_rpm
from machinear.core import Array, InputError, Row, validate_sample_rate
from machinear.dsp.buffer import WindowBuffer
from machinear.dsp.lines import FLOOR_BINS, estimate_noise_floor, find_lines
from machinear.dsp.order_tracking import resample_by_angle
from machinear.dsp.quality import is_dead
from machinear.dsp.spectra import compute_power_spectrum, find_fast_length
from machinear.dsp.tacho import SpeedProfile
from machinear.io.channels import Channel
from machinear.runtime.model import Stream

__all__ = ["CHATTER", "STABLE", "UNSURE", "ChatterStream"]

MIN_RPM = 20  # Keeps a window within 30 s.
MAX_TEETH = 500  # More than a circular saw has.

_WINDOW_REVOLUTIONS = 10  # Separates adjacent orders by 10 bins.
_MIN_WINDOW_REVOLUTIONS = 5  # With fewer, the main lobes of adjacent orders overlap.
_MIN_WINDOW_S = 0.25  # Gives bins of 4 Hz or less.
_MAX_HZ = 16_000.0  # Above the structural modes of tools and machines.
_MAX_LINES = 96  # Weaker lines do not affect the label.
_KNOTS = np.linspace(-1, 1, 17)  # Times at which a window's speed is sampled, in hops from its centre.
_MAX_CONSTANT_VARIATION = 0.001  # A speed that varies by a smaller fraction needs no order tracking.
_BATCH_SAMPLES = 1 << 18  # Samples per FFT call, few enough to stay in the CPU cache.
_WINDOWS_PER_REUSE = 4  # A label may be reused once for every this many windows in which it has held...
_MAX_REUSES = 15  # ...up to this many times in a row.
_DEFAULT_FIELDS: Row = {"label": UNSURE, "score": 0.0, "chatter_hz": None, "rpm": None, "reason": None}


class ChatterStream(Stream):
    """Classifies a cut as its samples arrive.

    Each row covers the time since the previous row, and is computed from the window that ends with it. It has
    `start`, `end`, `label` (``chatter``, ``stable`` or ``unsure``), `score` (the fraction of the power in the
    strongest tone that is not a spindle order), `chatter_hz` (None unless chatter), `rpm` (the estimated speed, or
    None) and `reason` (None unless unsure).

    Args:
        rate_hz: The sample rate.
        rpm: The speed from which tracking starts. A speed in `context` takes precedence.
        teeth: The number of teeth; 1 for turning.
        channel: The channel of multichannel blocks.

    Attributes:
        window_s: The length of a window.
        spectrum: The latest window's power spectrum in bins of `bin_hz`, order-tracked if the speed changes.
        spindle_hz: The spindle rate in that window.
    """

    def __init__(self, rate_hz: int, *, rpm: float, teeth: int, channel: Channel = None) -> None:
        super().__init__(validate_sample_rate(rate_hz), channel)
        self.spindle_hz = validate_rpm(rpm, MIN_RPM) / 60
        if not 1 <= teeth <= MAX_TEETH or teeth != int(teeth):
            raise InputError(f"teeth must be a whole number from 1 to {MAX_TEETH} (1 for turning), got {teeth:g}.")
        min_rate_hz = max(1000, 2.5 * teeth * self.spindle_hz)
        if self.rate_hz < min_rate_hz:
            raise InputError(
                f"A sample rate of {self.rate_hz} Hz is too low for {teeth:g} teeth at {rpm:g} rpm. "
                f"Check both, or record at {min_rate_hz:.0f} Hz or more."
            )
        size = find_fast_length(math.ceil(max(_WINDOW_REVOLUTIONS / self.spindle_hz, _MIN_WINDOW_S) * self.rate_hz))
        self.teeth = int(teeth)
        self.window_s = size / self.rate_hz
        self.bin_hz = self.rate_hz / size
        self.spectrum = np.zeros(min(size // 2, round(_MAX_HZ / self.bin_hz)), np.float32)
        self._stated_hz = self.spindle_hz
        self._windows = WindowBuffer(size, size // 2)
        self._tracker = SpindleTracker(self.spindle_hz, self.teeth)
        self._classifier = WindowClassifier(self.teeth, len(self.spectrum))
        self._cache = _LabelCache()
        self._speed: SpeedProfile | None = None
        self._is_measured = False
        self._position = 0

    @property
    def onset_s(self) -> float | None:
        """When the tone of the latest chatter began, which is before it was confirmed."""
        return None if self._classifier.onset is None else self._classifier.onset / self.rate_hz

    def set_speed_profile(self, speed: SpeedProfile, *, is_measured: bool) -> None:
        """Set the speed over the stream's time. Tracking corrects a logged speed, but only refines a measured one."""
        self._speed = speed
        self._is_measured = is_measured

    def feed(self, samples: Array) -> list[Row]:
        return list(self.iter_rows(samples))

    def iter_rows(self, samples: Array) -> Iterator[Row]:
        """Yield the rows of `feed` one at a time, so that `spectrum` corresponds to the latest."""
        windows = self._windows.push_samples(samples)
        batch_size = max(1, _BATCH_SAMPLES // self._windows.size)
        for start in range(0, len(windows), batch_size):
            batch = windows[start : start + batch_size]
            for window, power, is_dead_input in zip(batch, self._compute_spectra(batch), is_dead(batch).tolist()):
                end = self._position + self._windows.hop if self._position else self._windows.size
                self.spectrum = power
                fields = self._skip_window(DEAD_INPUT) if is_dead_input else self._classify_window(window, end)
                yield self._make_row(end, fields)

    def flush(self) -> list[Row]:
        """Return one unsure row if the stream was shorter than a window. Other remainders are dropped."""
        if self._position or not self._windows.sample_count:
            return []
        return [self._make_row(self._windows.sample_count, {"reason": TOO_SHORT})]

    def _compute_spectra(self, windows: Array) -> Array:
        power = compute_power_spectrum(windows)[..., : len(self.spectrum)]
        power[..., :2] = power[..., 2:3]  # With a Hann window, a DC offset affects only the first two bins.
        return power

    def _make_row(self, end: int, fields: Row) -> Row:
        times = {"start": round(self._position / self.rate_hz, 6), "end": round(end / self.rate_hz, 6)}
        self._position = end
        return times | _DEFAULT_FIELDS | fields

    def _skip_window(self, reason: str) -> Row:
        self._classifier.skip_window()
        self._cache = _LabelCache()
        return {"reason": reason}

    def _classify_window(self, samples: Array, end: int) -> Row:
        stated_hz, knot_rpm = self._get_stated_speed(end)
        if math.isnan(stated_hz):
            return self._skip_window(NO_SPEED)
        if stated_hz * self.window_s < _MIN_WINDOW_REVOLUTIONS:
            return self._skip_window(NO_CUT)
        speed_ratio = stated_hz / self._stated_hz
        if self._speed:
            self._tracker.scale_rate(speed_ratio)
        elif abs(speed_ratio - 1) > RPM_TOLERANCE / 2:
            self._tracker.set_stated_rate(stated_hz)
        self._stated_hz = stated_hz
        if self._tracker.slope or knot_rpm is not None:
            speed = (1 + self._tracker.slope * _KNOTS) * (1 if knot_rpm is None else knot_rpm)
            self.spectrum = self._compute_spectra(resample_by_angle(samples, speed))
        elif abs(speed_ratio - 1) < _MAX_CONSTANT_VARIATION and not self._tracker.is_reacquiring:
            cached_fields = self._cache.reuse_fields(self.spectrum)
            if cached_fields:
                return cached_fields
        floor = estimate_noise_floor(self.spectrum, FLOOR_BINS)
        lines = find_lines(self.spectrum, floor, self.bin_hz, min_db=10, low_hz=4 * self.bin_hz, max_count=_MAX_LINES)
        window = WindowLines(lines, self.bin_hz)
        self.spindle_hz = self._tracker.update_rate(window, stated_hz, is_measured=self._is_measured)
        fields = self._classifier.classify_window(window, self.spectrum, self.spindle_hz, self._position)
        if self._classifier.speed_test.other_hz:
            self._tracker.reset_detection()
        self._cache.store_fields(fields, window, self.spectrum, floor)
        return fields

    def _get_stated_speed(self, end: int) -> tuple[float, Array | None]:
        """Return the stated rate in Hz of the window that ends at `end`, and its rpm at `_KNOTS` if that varies."""
        if self._speed is None:
            return self._stated_hz if self.context.rpm is None else abs(self.context.rpm) / 60, None
        rpm = self._speed.interpolate_rpm(end / self.rate_hz + self.window_s * (_KNOTS - 1) / 2)
        mean_rpm = float(rpm.mean())
        return mean_rpm / 60, rpm.clip(mean_rpm / 4) if np.ptp(rpm) > _MAX_CONSTANT_VARIATION * mean_rpm else None


class _LabelCache:
    """Reuses a label that has held for several windows, while no line appears, grows or disappears."""

    def __init__(self) -> None:
        self._fields: Row = {}
        self._held_count = 0
        self._reuses_left = 0

    def store_fields(self, fields: Row, window: WindowLines, power: Array, floor: Array) -> None:
        state, previous_state = (row.get("reason") or row.get("label") for row in (fields, self._fields))
        is_unchanged = state == previous_state != TRANSIENT_TONE
        # In a noisy cut the spindle's lines are sometimes undetected, which does not restart the count.
        self._held_count = self._held_count + 1 if is_unchanged or {state, previous_state} == {STABLE, NO_CUT} else 0
        self._fields = fields
        self._reuses_left = min(self._held_count // _WINDOWS_PER_REUSE, _MAX_REUSES) if is_unchanged else 0
        if self._reuses_left:
            # A line below 20 dB, or with under 2% of the power, cannot change the label.
            self._max_power = np.maximum(np.maximum(2 * power, 100 * floor), power.sum() / 50)
            strongest_hz = window.lines.hz[:2][window.lines.height_db[:2] > 20]
            self._line_bins = np.rint(strongest_hz / window.bin_hz).astype(int)
            self._min_line_power = power[self._line_bins] / 4

    def reuse_fields(self, power: Array) -> Row | None:
        """Return the stored fields if they are still valid for the spectrum `power`."""
        if not self._reuses_left or (power > self._max_power).any():
            return None
        if (power[self._line_bins] < self._min_line_power).any():
            return None
        self._held_count += 1
        self._reuses_left -= 1
        return self._fields
