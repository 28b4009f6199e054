"""The damage index, and evidence summed over rows so that a change must last before it counts."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from machinear.analysis.wear.baseline import RECENT_ROWS, compute_median, estimate_deviation
from machinear.core import Array
from machinear.dsp.spectra import power_to_db

_CUSUM_THRESHOLD = 6.0  # In dB times rows: two rows of a large excess, or many of a small one.
_BAND_CUSUM_THRESHOLD = 9.0  # In scatters times rows. It is higher because every band is tested.
_FALSE_RUN_PROBABILITY = 1e-5  # That healthy outliers form a run which triggers a sum.
_INDEX_POOLING = 3  # Bands that the index averages, which makes them about 10% wide.
_MAX_HISTORY_POINTS = 256  # Bounds the stored state.
_ONSET_FRACTION = 0.15  # A climb of the index began where it left this fraction of its height.


@dataclass(slots=True)
class Cusum:
    """A cumulative sum (Page, 1954). A large excess triggers it in a few rows, a small one in many, one row never.

    Attributes:
        max_increment: The most that one row adds.
        since: When the sum last left zero.
    """

    stored_names: ClassVar = {"max_increment": "most_per_row", "is_triggered": "convinced"}
    max_increment: float
    total: float = 0.0
    since: float | None = None
    is_triggered: bool = False

    def add_excess(self, excess: float, time: float) -> None:
        if not self.total:
            self.since = time
        self.total = min(max(self.total + min(excess, self.max_increment), 0.0), 3 * _CUSUM_THRESHOLD)
        self.is_triggered = self.total >= _CUSUM_THRESHOLD or (self.is_triggered and self.total > 0)

    def calibrate_run_length(self, is_outlier: Array) -> None:
        """Require a run of rows too long to be chance, given which healthy rows passed the limit."""
        run_length = math.log(_FALSE_RUN_PROBABILITY) / math.log((is_outlier.sum() + 0.5) / (len(is_outlier) + 1))
        self.max_increment = _CUSUM_THRESHOLD / max(1.5, run_length - RECENT_ROWS // 2)


@dataclass(eq=False)
class BandCusum:
    """A two-sided cumulative sum in each band, for a rise that is too faint to show in a few rows."""

    stored_names: ClassVar = {"is_triggered": "convinced"}
    up: Array = field(default_factory=lambda: np.empty(0))
    down: Array = field(default_factory=lambda: np.empty(0))
    since: Array = field(default_factory=lambda: np.empty(0))
    is_triggered: bool = False

    @property
    def onset_time(self) -> float:
        """When the largest upward sum last left zero."""
        return float(self.since[np.argmax(self.up)])

    def add_excesses(self, rises: Array, falls: Array, time: float) -> None:
        """Add each band's rise and fall beyond its allowance, in units of its scatter."""
        if not len(self.up):
            self.up = self.down = self.since = np.zeros(len(rises))
        self.since = np.where(self.up > 0, self.since, time)
        self.up = np.clip(self.up + np.clip(rises, -1.5, 1), 0, 1.5 * _BAND_CUSUM_THRESHOLD)
        self.down = np.clip(self.down + np.clip(falls, -1.5, 1), 0, 1.5 * _BAND_CUSUM_THRESHOLD)
        if self.is_triggered:
            self.is_triggered = bool(self.up.max() > _BAND_CUSUM_THRESHOLD / 3)
        else:
            # Wear only adds sound. Where bands fall as well, a tone has moved, or the machine does other work.
            has_falls = self.down.max() >= _BAND_CUSUM_THRESHOLD / 2
            self.is_triggered = bool(self.up.max() >= _BAND_CUSUM_THRESHOLD and not has_falls)


@dataclass(eq=False)
class LevelTracker:
    """A few measures of each row, such as how much it knocks, with a baseline of their own.

    Attributes:
        rows: The whole baseline while it is learned, then the last `RECENT_ROWS`.
    """

    rows: list[Array] = field(default_factory=list)
    centre: Array | None = None
    scatter: Array = field(default_factory=lambda: np.empty(0))

    def add_row(self, values: Array) -> None:
        if len(values) and (not self.rows or len(values) == len(self.rows[0])):
            self.rows = [*self.rows, values][0 if self.centre is None else -RECENT_ROWS :]

    def fit_baseline(self) -> None:
        if self.centre is None and len(self.rows) >= RECENT_ROWS:
            self.centre = compute_median(np.array(self.rows))
            self.scatter = estimate_deviation(np.array(self.rows))

    def compute_rises(self) -> Array:
        """Return how far the last rows lie above the baseline, or nothing while there is none."""
        return np.empty(0) if self.centre is None else compute_median(np.array(self.rows[-RECENT_ROWS:])) - self.centre

    def compute_excesses(self, min_rise: float) -> Array:
        """Return by how much each rise passes both `min_rise` and three times its scatter."""
        return self.compute_rises() - np.maximum(min_rise, 3 * self.scatter)


def compute_damage_index(shifts_db: Array, healthy_db: Array, scatter_db: Array) -> float:
    """Return the RMS rise in dB, beyond their healthy scatter, of bands about 10% wide.

    Args:
        shifts_db: Levels above `healthy_db`, shape ``(row_count, band_count)``. The median of the rows counts.
        healthy_db: The level of each band.
        scatter_db: Its standard deviation from row to row.
    """
    starts = np.arange(0, len(healthy_db), _INDEX_POOLING)
    power = 10 ** ((healthy_db - healthy_db.max()) / 10)
    shifted_power = np.add.reduceat(power * 10 ** (shifts_db / 10), starts, axis=1)
    rises_db = power_to_db(shifted_power / np.add.reduceat(power, starts))
    noise_db = np.add.reduceat(scatter_db, starts) / np.diff(starts, append=len(power)) / np.sqrt(_INDEX_POOLING)
    return float(np.sqrt(np.mean(np.square(np.maximum(compute_median(rises_db) - noise_db, 0)))))


@dataclass(eq=False)
class IndexHistory:
    """The damage index over time in bounded memory: every `stride`-th value, with the stride doubled when full."""

    times: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    stride: int = 1
    count: int = 0

    def add_score(self, time: float, score: float) -> None:
        if self.count % self.stride == 0:
            self.times.append(time)
            self.scores.append(score)
        self.count += 1
        if len(self.times) > _MAX_HISTORY_POINTS:
            self.times = self.times[::2]
            self.scores = self.scores[::2]
            self.stride *= 2

    def find_onset(self, score: float) -> float | None:
        """Return when the index last left its earlier level on its way to `score`."""
        scores = np.array(self.scores)
        if len(scores) < 3:
            return None
        smoothed = compute_median(np.array([np.r_[scores[0], scores[:-1]], scores, np.r_[scores[1:], score]]))
        onset = len(scores)
        # The earlier level is the median before the onset, so the two are estimated in turn.
        for _ in range(3):
            level = float(compute_median(scores[:onset]))
            low_indices = np.flatnonzero(smoothed <= level + _ONSET_FRACTION * (score - level))
            if score <= level or not len(low_indices):
                return None
            onset = int(low_indices[-1]) + 1
        return self.times[onset] if onset < len(scores) else None
