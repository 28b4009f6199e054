"""Telling a change of the microphone's gain from wear: it is sudden, and the same in every band.

Each `shifts_db` holds recent rows' levels above the baseline, shape ``(row_count, band_count)``, the newest last.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from machinear.analysis.wear.baseline import RECENT_ROWS, Baseline, compute_band_edges_hz, compute_median
from machinear.core import Array

MIN_STEP_DB = 2.0
"""A smaller change of gain raises no alarm, so it need not be recognised."""

_POOLING = 4  # Bands that are averaged to test flatness, since one band is too noisy.
_MAX_STRAY_FRACTION = 0.4  # Of a step's size: how far the rows on either side may lie from their level.
_FLATNESS_DB = 0.7  # How far a band may lie from a flat step...
_FLATNESS_FRACTION = 0.12  # ...or this fraction of a large step.
_MAX_OUTLIER_FRACTION = 0.1  # Of the bands, that may contradict a flat step by chance.
_MAX_FLOOR_FRACTION = 0.3  # Of the bands, that may hold only the recorder's own noise, which no gain moves.
_FLOOR_RANGE_DB = 6.0  # Only a band whose power per hertz is this near the lowest can be that noise.
_MIN_UNCERTAIN_DB = 4.0  # A smaller step of unknown flatness is not removed.
_MIN_HELD_FRACTION = 0.25  # Of such a step, that every row after it must keep.
_SWING_MARGIN = 1.5  # Times the largest past change of shape: what the machine may do by itself.
_JITTER_MARGIN = 4.0  # The same, in standard deviations of its gain.
_MIN_SWING_DB = 3.0  # A machine that changes less by itself is steady, and its steps are either flat or not.
_MEDIAN_NOISE = 1.25  # The standard error of a median, relative to that of a mean.


class GainStep(NamedTuple):
    """A step of `size_db` in each band, which `row_count` rows have followed, up to `RECENT_ROWS`."""

    row_count: int
    size_db: Array


def find_flat_step(shifts_db: Array, baseline: Baseline, rate_hz: int) -> GainStep | None:
    """Return a sudden step among the last rows that is the same in every band."""
    levels = compute_median(shifts_db.T)
    for row_count, before, after in _iter_jumps(levels, baseline):
        old_level = compute_median(levels[before])
        new_level = compute_median(levels[after])
        # A bang can lift one row, but the rows next to the step must show that it came at once.
        strays = np.r_[levels[before] - old_level, levels[after] - new_level]
        is_stray = np.abs(strays) > _MAX_STRAY_FRACTION * abs(new_level - old_level)
        if is_stray[-row_count - 1] or is_stray[-row_count] or is_stray[-1] or is_stray.sum() > 2:
            continue
        change_db = compute_median(shifts_db[after]) - compute_median(shifts_db[before])
        noise_db = _MEDIAN_NOISE * baseline.shape_scatter * np.sqrt(1 / row_count + 1 / len(levels[before]))
        size_db = _fit_flat_change(change_db, noise_db)
        if size_db is not None and not _leaves_bands_unmoved(change_db, noise_db, baseline, rate_hz):
            return GainStep(row_count, size_db)
    return None


def find_uncertain_step(shifts_db: Array, baseline: Baseline, rate_hz: int, swings_db: list[float]) -> GainStep | None:
    """Return a sudden step in a sound that changes too much by itself to show whether the step is flat.

    `swings_db` holds `measure_swing_db` at each earlier row. Of a step that is more uneven than those, only the rise
    that all bands share can be gain.
    """
    levels = compute_median(shifts_db.T)
    for row_count, before, after in _iter_jumps(levels, baseline):
        old_level = compute_median(levels[before])
        size_db = float(compute_median(levels[after]) - old_level)
        if abs(size_db) < _MIN_UNCERTAIN_DB or ((levels[after] - old_level) / size_db).min() < _MIN_HELD_FRACTION:
            continue
        max_swing_db = max(swings_db[: before.stop - 1], default=0.0)
        natural_db = max(_SWING_MARGIN * max_swing_db, _JITTER_MARGIN * baseline.jitter_db)
        change_db = compute_median(shifts_db[after]) - compute_median(shifts_db[before])
        noise_db = _MEDIAN_NOISE * baseline.shape_scatter * np.sqrt(1 / row_count + 1 / len(levels[before]))
        pooled_db = _pool_bands(change_db)[0]
        if pooled_db.std() > natural_db:
            shared_db = _smooth_above_floor(change_db, baseline, rate_hz).min(initial=np.inf)
            size_db = max(0.0, min(float(np.percentile(pooled_db, 100 * _MAX_OUTLIER_FRACTION)), shared_db))
        elif _leaves_bands_unmoved(change_db, noise_db, baseline, rate_hz):
            continue
        if natural_db > _MIN_SWING_DB and abs(size_db) >= _MIN_UNCERTAIN_DB:
            return GainStep(row_count, np.full(shifts_db.shape[1], size_db))
    return None


def measure_swing_db(shifts_db: Array) -> float:
    """Return how much the shape differs between the halves of the rows. Wear only adds, so bands must fall too."""
    half = len(shifts_db) // 2
    change_db = _pool_bands(compute_median(shifts_db[half:]) - compute_median(shifts_db[:half]))[0]
    return float(min(change_db.std(), 2 * np.sqrt(np.mean(np.minimum(change_db, 0) ** 2))))


def is_gain_restored(shift_db: Array, gain_db: Array, baseline: Baseline) -> bool:
    """Return whether `shift_db`, from which `gain_db` was removed, shows that the gain is as in the baseline again."""
    is_undone = abs(compute_median(shift_db + gain_db)) < abs(compute_median(gain_db)) / 3
    return bool(is_undone and _fit_flat_change(shift_db, baseline.shape_scatter) is not None)


def _iter_jumps(levels: Array, baseline: Baseline) -> Iterator[tuple[int, slice, slice]]:
    """Yield each jump in `levels`: how many rows have followed it, and the rows before and after. A climb is none."""
    if np.ptp(levels) < MIN_STEP_DB:
        return
    # The step may fall within a row, which then lies between the two levels and is skipped.
    for skipped, row_count in product((0, 1), range(min(RECENT_ROWS, len(levels) - 4), 0, -1)):
        before = slice(-row_count - skipped - RECENT_ROWS, -row_count - skipped)
        after = slice(-row_count, None)
        size_db = compute_median(levels[after]) - compute_median(levels[before])
        is_large = abs(size_db) >= max(MIN_STEP_DB, baseline.jitter_db * max(3, 4 / np.sqrt(row_count)))
        if is_large and (levels[-row_count] - levels[before][-1]) / size_db > 1 - _MAX_STRAY_FRACTION:
            yield row_count, before, after


def _pool_bands(values: Array) -> tuple[Array, Array]:
    """Return the mean of each `_POOLING` bands, and how many bands each mean holds."""
    starts = np.arange(0, len(values), _POOLING)
    widths = np.diff(starts, append=len(values))
    return np.add.reduceat(values, starts) / widths, widths


def _smooth_above_floor(values: Array, baseline: Baseline, rate_hz: int) -> Array:
    """Return the means of three successive pooled bands, where none of them can be the recorder's own noise."""
    widths_hz = np.diff(compute_band_edges_hz(rate_hz))[: len(values)]
    densities_db = _pool_bands(baseline.centre[:-1] - 10 * np.log10(widths_hz))[0]
    pooled = np.where(densities_db > densities_db.min() + _FLOOR_RANGE_DB, _pool_bands(values)[0], np.nan)
    means = (pooled[:-2] + pooled[1:-1] + pooled[2:]) / 3
    return means[np.isfinite(means)]


def _leaves_bands_unmoved(change_db: Array, noise_db: Array, baseline: Baseline, rate_hz: int) -> bool:
    """Return whether a rise clearly spares bands that a gain would lift. A failing part leaves the low ones alone."""
    rise_db = compute_median(change_db)
    errors_db = _smooth_above_floor(noise_db, baseline, rate_hz) / np.sqrt(3 * _POOLING)
    upper_bounds_db = _smooth_above_floor(change_db, baseline, rate_hz) + 2 * errors_db
    return bool(rise_db > 0 and np.any(upper_bounds_db < rise_db / 2))


def _fit_flat_change(change_db: Array, noise_db: Array) -> Array | None:
    """Return the gain in each band that explains `change_db`, or None if its shape changes by more than `noise_db`."""
    pooled_db, widths = _pool_bands(change_db)
    noise_db = _pool_bands(noise_db)[0] / np.sqrt(widths)
    gain_db = float(compute_median(pooled_db))
    tolerance_db = max(_FLATNESS_DB, _FLATNESS_FRACTION * abs(gain_db)) + 2.5 * noise_db
    deviates = np.abs(pooled_db - gain_db) > tolerance_db
    # A band at the noise floor moves less than the gain, but never more, nor the other way.
    overshoots = pooled_db > max(gain_db, 0) + tolerance_db + noise_db
    overshoots |= pooled_db < min(gain_db, 0) - tolerance_db - noise_db
    if compute_median(tolerance_db) > abs(gain_db):
        return None
    if overshoots.mean() > _MAX_OUTLIER_FRACTION or deviates.mean() > _MAX_FLOOR_FRACTION:
        return None
    # Bands at the noise floor lie at the ends of the spectrum. A dip in the middle is a change of shape.
    is_inner = np.logical_or.accumulate(~deviates) & np.logical_or.accumulate(~deviates[::-1])[::-1]
    if (deviates & (is_inner | overshoots)).mean() > _MAX_OUTLIER_FRACTION:
        return None
    return np.repeat(np.where(is_inner | overshoots, gain_db, pooled_db), widths)
