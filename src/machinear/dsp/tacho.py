"""Estimating shaft speed from the pulses of a tachometer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from machinear.core import Array, InputError
from machinear.dsp.pieces import PieceSplitter

_WINDOW_S = 2.0  # The trigger levels are estimated again for each window.
_CELLS_PER_WINDOW = 16  # The levels are order statistics of the cells' extremes.
_OUTLIER_RANKS = (3, 12)  # Levels at these ranks ignore spikes in that many cells.
_MIN_RELATIVE_SWING = 0.1  # A signal 20 dB below the pulses is background.
_TRIGGER_LEVELS = (0.3, 0.7)  # The Schmitt trigger's thresholds, as fractions of the swing.
_MIN_STEP_FRACTION = 0.35  # A pulse edge covers this much of the swing within 1/64 of a period; a sine covers 0.05.
_MAINS_HZ = np.outer([50, 60], [1, 2, 3])  # Hum can trigger at the fundamental or at a low harmonic.
_MAINS_TOLERANCE = 0.005  # Relative; a public grid stays within this in normal operation.
_MIN_HUM_FRACTION = 0.2  # Of the variance; weaker hum in noise causes no regular edges.
_MAINS_LAG = 12  # Pulses; a whole number of mains cycles for each harmonic.
_NEIGHBOURHOOD = 11  # Pulses from which the local period is estimated.
_MAX_BOUNCE = 0.25  # Periods; an earlier edge is contact bounce.
_PERIOD_TOLERANCE = 0.15  # Periods by which an interval may differ from a whole number of them.
_MAX_MISSED_PULSES = 6  # A longer dropout ends a run.
_MIN_STEP_S = 0.04  # The time resolution of the profile; shorter steps amplify jitter.
_MEAN_POINTS = 256  # Points at which a span is sampled for its mean.


@dataclass(frozen=True, slots=True, eq=False)
class SpeedProfile:
    """A piecewise linear shaft speed: `rpm` at `times_s`. It is NaN where unknown, and 0 at a standstill."""

    times_s: Array
    rpm: Array

    def interpolate_rpm(self, times_s: Array) -> Array:
        """Return the speed at each of `times_s`."""
        return np.interp(times_s, self.times_s, self.rpm)

    def compute_mean_rpm(self, start_s: float, end_s: float) -> float | None:
        """Return the mean speed from `start_s` to `end_s`, or None if it is unknown for most of that time."""
        rpm = self.interpolate_rpm(start_s + (end_s - start_s) * (np.arange(_MEAN_POINTS) + 0.5) / _MEAN_POINTS)
        return float(np.nanmean(rpm)) if np.isfinite(rpm).mean() >= 0.5 else None


@dataclass(frozen=True, slots=True, eq=False)
class _Trigger:
    """The rising edges in one window for one pair of levels.

    Attributes:
        edges: Fractional sample positions in the window.
        swing: The distance between the low and the high level.
        is_high: The trigger's state at the end of the window.
        is_periodic: Whether most consecutive intervals are equal.
        is_steep: Whether the edges rise much faster than those of a sine with the same period.
        is_hum: Whether the edges come from mains hum.
    """

    edges: Array
    swing: float
    is_high: bool
    is_periodic: bool = False
    is_steep: bool = False
    is_hum: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class _Window:
    """`start` is in samples. `cell_swings` is the peak-to-peak value of each cell, and infinite if uninterpretable."""

    start: int
    trigger: _Trigger
    cell_swings: Array


def estimate_tachometer_speed(
    blocks: Iterable[Array], rate_hz: int, pulses_per_turn: float = 1, start_s: float = 0.0
) -> SpeedProfile:
    """Return the shaft speed from a tachometer signal of any level, polarity and pulse shape.

    Missed pulses, doubled pulses and spikes are corrected. The speed is 0 where the pulses stop and the channel is
    quiet. It is unknown where the channel holds irregular pulses or mains hum, and throughout if it has no pulses.

    Args:
        blocks: Consecutive blocks of the tachometer's channel, each ``(samples,)``.
        rate_hz: The sample rate.
        pulses_per_turn: Pulses per revolution.
        start_s: The time of the first sample.
    """
    if not 0 < pulses_per_turn < np.inf:
        raise InputError(f"A tachometer's pulses per turn must be above 0, got {pulses_per_turn}.")
    windows, sample_count = _analyze_windows(blocks, rate_hz)
    runs = list(_find_regular_runs(_collect_edges(windows) / rate_hz))
    if not runs:
        return SpeedProfile(np.array([start_s]), np.array([np.nan]))
    active_cells_s = _find_active_cells(windows, sample_count, [times_s * rate_hz for times_s, _ in runs]) / rate_hz
    parts = []
    last_pulse_s = last_period_s = 0.0
    for times_s, counts in runs:
        period_s = max(last_period_s, (times_s[1] - times_s[0]) / counts[1])
        parts.append(_fill_gap(active_cells_s, last_pulse_s, times_s[0], period_s))
        parts.append(_compute_run_speed(times_s, counts, pulses_per_turn))
        last_pulse_s = times_s[-1]
        last_period_s = (times_s[-1] - times_s[-2]) / (counts[-1] - counts[-2])
    parts.append(_fill_gap(active_cells_s, last_pulse_s, sample_count / rate_hz, last_period_s))
    times_s, rpm = np.hstack(parts)
    return SpeedProfile(start_s + times_s, rpm)


def _analyze_windows(blocks: Iterable[Array], rate_hz: int) -> tuple[list[_Window], int]:
    """Return the edges and levels of each window, and the total sample count."""
    windows = []
    position = 0
    is_high = True
    previous_sample = np.zeros(1)
    # The two largest swings since the last periodic window. The smaller is the reference, which one spike cannot raise.
    recent_swings = [0.0, 0.0]
    pulse_swing = 0.0
    for block in PieceSplitter(round(_WINDOW_S * rate_hz)).split_blocks(blocks):
        samples = np.nan_to_num(block)
        cells = np.array_split(samples, min(_CELLS_PER_WINDOW, len(samples)))
        lows = np.array([cell.min() for cell in cells], float)
        highs = np.array([cell.max() for cell in cells], float)
        trigger = _select_trigger(np.r_[previous_sample, samples], lows, highs, is_high, pulse_swing, rate_hz)
        cell_swings = highs - lows
        is_pulse_train = trigger.is_periodic and not trigger.is_hum
        if trigger.swing > _MIN_RELATIVE_SWING * recent_swings[0] or (is_pulse_train and trigger.is_steep):
            is_high = trigger.is_high
            recent_swings = sorted([*recent_swings, trigger.swing])[1:]
            if is_pulse_train:
                pulse_swing = trigger.swing
                recent_swings = [pulse_swing, pulse_swing]
        else:
            trigger = _Trigger(np.empty(0), trigger.swing, is_high)
            if is_pulse_train:  # A faint tone is either crosstalk at a standstill or a weakened pickup.
                cell_swings[:] = np.inf
        windows.append(_Window(position, trigger, cell_swings))
        position += len(samples)
        previous_sample = samples[-1:]
    return windows, position


def _select_trigger(
    samples: Array, lows: Array, highs: Array, is_high: bool, expected_swing: float, rate_hz: int
) -> _Trigger:
    """Trigger on the cells' extremes, `lows` and `highs`, or on lower levels if spikes hide a pulse train."""
    ranks = [0, *(min(rank, len(lows) - 1) for rank in _OUTLIER_RANKS)]
    lows = np.sort(lows)[ranks]
    swings = np.sort(highs)[::-1][ranks] - lows
    # Pulses that are as rare as spikes appear only in the extremes.
    first = 1 if swings[1] > _MIN_RELATIVE_SWING * swings[0] else 0
    default = _run_trigger(samples, lows[first], swings[first], is_high, rate_hz)
    if default.is_periodic and len(default.edges) * np.median(np.diff(default.edges)) > 0.75 * len(samples):
        return default
    for low, swing in zip(lows[first + 1 :], swings[first + 1 :]):
        trigger = _run_trigger(samples, low, swing, is_high, rate_hz)
        has_expected_swing = expected_swing / 2 < swing < 2 * expected_swing
        is_plausible = has_expected_swing or (trigger.is_steep and not default.is_periodic)
        if trigger.is_periodic and not trigger.is_hum and is_plausible:
            return trigger
    return default


def _measure_mains_fraction(samples: Array, rate_hz: int) -> float:
    """Return the fraction of the variance that lies within one FFT bin of the mains frequencies."""
    length = len(samples) - 1
    power = np.abs(np.fft.rfft(samples[1:] - samples.mean())) ** 2
    bins = np.rint(_MAINS_HZ.reshape(-1, 1) * length / rate_hz).astype(int) + np.arange(-1, 2)
    return float(power[np.unique(bins.clip(0, len(power) - 1))].sum() / max(power.sum(), 1e-30))


def _run_trigger(samples: Array, low: float, swing: float, is_high: bool, rate_hz: int) -> _Trigger:
    """Apply a Schmitt trigger to a window. `samples` starts with the last sample of the previous window."""
    if swing <= 0:
        return _Trigger(np.empty(0), 0.0, is_high)
    lower, upper = low + swing * np.array(_TRIGGER_LEVELS)
    outside = 1 + np.flatnonzero((samples[1:] > upper) | (samples[1:] < lower))
    states = np.r_[is_high, samples[outside] > upper]
    rises = outside[states[1:] & ~states[:-1]]
    overshoot = (samples[rises] - upper) / np.maximum(samples[rises] - samples[rises - 1], 1e-30)
    edges = rises - 1 - overshoot.clip(0, 1)
    intervals = np.diff(edges)
    if len(intervals) < 3:
        return _Trigger(edges, swing, bool(states[-1]))
    is_periodic = bool(np.median(np.abs(np.diff(intervals)) / intervals[1:].clip(1)) < _PERIOD_TOLERANCE / 2)
    lag = min(_MAINS_LAG, len(intervals))
    period = max(1.0, float(np.median(edges[lag:] - edges[:-lag])) / lag)
    # Averaging the samples around all edges removes noise from the edge's shape.
    radius = max(1, round(period / 128))
    mean_edge = samples.take(rises[:, None] + np.arange(-radius, radius + 1), mode="clip").mean(axis=0)
    sine_step = 2 * np.pi * radius / period
    is_steep = bool(np.ptp(mean_edge) / swing > max(_MIN_STEP_FRACTION, 2 * sine_step))
    if is_periodic and is_steep:
        is_hum = False
    elif np.ptp(intervals) < period / 2:
        is_hum = bool(np.any(np.abs(rate_hz / period / _MAINS_HZ - 1) < _MAINS_TOLERANCE))
    else:  # Noise adds edges to hum, which distort the period but which debouncing would remove.
        is_hum = _measure_mains_fraction(samples, rate_hz) > _MIN_HUM_FRACTION
    return _Trigger(edges, swing, bool(states[-1]), is_periodic, is_steep, is_hum)


def _collect_edges(windows: list[_Window]) -> Array:
    """Return the positions of all edges, except in windows where hum may have caused some."""
    edges = [np.empty(0)]
    for index, window in enumerate(windows):
        neighbours = (other.trigger for other in windows[max(0, index - 1) : index + 2])
        if not any(other.is_hum and other.swing > _TRIGGER_LEVELS[0] * window.trigger.swing for other in neighbours):
            edges.append(window.start + window.trigger.edges)
    return np.concatenate(edges)


def _find_active_cells(windows: list[_Window], sample_count: int, runs: list[Array]) -> Array:
    """Return the centres of the cells whose signal is comparable to the faintest run of pulses. All are in samples."""
    starts = np.array([window.start for window in windows])
    swings = np.array([window.trigger.swing for window in windows])
    pulse_swing = min(np.median(swings[np.searchsorted(starts[1:], run, "right")]) for run in runs)
    centres = []
    for window, length in zip(windows, np.diff(starts, append=sample_count)):
        active = np.flatnonzero(window.cell_swings > _MIN_RELATIVE_SWING * pulse_swing)
        centres.append(window.start + (active + 0.5) * length / len(window.cell_swings))
    return np.concatenate(centres)


def _fill_gap(active_cells_s: Array, start_s: float, end_s: float, period_s: float) -> Array:
    """Return ``(times_s, rpm)`` between two runs: empty if they nearly meet, 0 if the channel is quiet, or else NaN."""
    cell_s = _WINDOW_S / _CELLS_PER_WINDOW
    first, stop = np.searchsorted(active_cells_s, [start_s + cell_s, end_s - cell_s])
    duration_s = end_s - start_s
    is_stopped = duration_s > 3 * cell_s and (stop - first) * max(period_s, cell_s) < duration_s / 4
    max_bridged_pulses = _MAX_MISSED_PULSES if is_stopped else 3 * _NEIGHBOURHOOD
    if duration_s <= max_bridged_pulses * period_s:
        return np.empty((2, 0))
    rpm = 0.0 if is_stopped else np.nan
    return np.array([[start_s + period_s, end_s - period_s], [rpm, rpm]])


def _compute_run_speed(times_s: Array, counts: Array, pulses_per_turn: float) -> Array:
    """Return ``(times_s, rpm)`` for one run, given the time and the cumulative count of each pulse."""
    # Steps of whole revolutions cancel uneven spacing of the marks on the shaft.
    step = pulses_per_turn * np.ceil(_MIN_STEP_S * counts[-1] / pulses_per_turn / np.ptp(times_s))
    indices = np.unique(counts // step, return_index=True)[1] if counts[-1] >= step else [0, -1]
    step_times_s = times_s[indices]
    rpm = 60 * np.diff(counts[indices]) / np.diff(step_times_s) / pulses_per_turn
    # A slow edge shifts when the trigger levels change. A median filter removes that, and preserves ramps.
    rpm = np.median(sliding_window_view(np.pad(rpm, 2, "edge"), 5), axis=1)
    midpoints_s = (step_times_s[1:] + step_times_s[:-1]) / 2
    return np.array([np.r_[times_s[0], midpoints_s, times_s[-1]], np.pad(rpm, 1, "edge")])


def _get_neighbourhoods(values: Array) -> Array:
    return sliding_window_view(np.pad(values, _NEIGHBOURHOOD // 2, "reflect"), _NEIGHBOURHOOD)


def _find_regular_runs(edges_s: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the times of each unbroken run's reliable pulses, and their counts from its first, missed ones included."""
    if len(edges_s) < 4:
        return
    intervals_s = np.diff(edges_s)
    long_intervals_s = np.sort(_get_neighbourhoods(intervals_s))[:, -4]
    pulses_s = edges_s[np.r_[True, intervals_s > _MAX_BOUNCE * long_intervals_s]]
    if len(pulses_s) < 4:
        return
    intervals_s = np.diff(pulses_s)
    periods = intervals_s / np.median(_get_neighbourhoods(intervals_s), axis=1)
    is_whole = (
        (np.abs(periods - periods.round()) < _PERIOD_TOLERANCE) & (periods > 0.5) & (periods < _MAX_MISSED_PULSES)
    )
    # In noise a few intervals are whole periods by chance. In a pulse train they cover nearly all of the time.
    whole_periods = _get_neighbourhoods(is_whole * periods).sum(axis=1)
    is_regular = is_whole & (whole_periods > 0.7 * _get_neighbourhoods(periods.clip(0, 2)).sum(axis=1))
    reliable = np.flatnonzero(np.r_[is_regular, True] & np.r_[True, is_regular])
    steps = np.diff(np.r_[0, np.cumsum(periods)][reliable]).round()
    min_run_length = min(_NEIGHBOURHOOD, max(4, 0.7 * len(pulses_s)))
    for run in np.split(np.arange(len(reliable)), 1 + np.flatnonzero(steps > _MAX_MISSED_PULSES)):
        if len(run) >= min_run_length:
            yield pulses_s[reliable[run]], np.r_[0, np.cumsum(steps[run[:-1]])]
