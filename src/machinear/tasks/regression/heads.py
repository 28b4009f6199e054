"""The regressor's two sources of evidence, and the posterior that combines them.

`KernelHead` interpolates any quantity that changes the broad spectrum. `AlignmentHead` measures a quantity that
moves spectral lines, such as a speed, far more precisely, but is ambiguous between harmonics.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import compute_moving_mean, rfft
from machinear.runtime.archive import require
from machinear.runtime.numerics import compute_squared_distances, softmax
from machinear.tasks.regression.features import LOG_FREQUENCY_STEP

COVERAGE = 0.9  # The nominal probability of the interval from `low` to `high`.
MAX_SHIFT = 400  # Cells. Lines are matched across speed ratios of up to 7.4.
_LENGTH_SCALE = 3.0  # In RMS standard deviations of the features: long, so that the kernel bridges gaps in the data.
_LINEAR_FRACTION = 0.25  # Of the kernel. The linear part continues a trend beyond the training data.
_CENTERING_CELLS = 61  # Subtracting this moving mean removes the correlation that is due to line density alone.
_KNOT_RADIUS = 2.0  # In knot spacings. Templates from more distant values get exponentially less weight.
_DEGREES_OF_FREEDOM = 4  # Of the kernel head's Student-t errors. Heavy tails let a clear alignment overrule it.
_OUTSIDE_DENSITY = 0.02  # The prior density outside the learned range, relative to that inside.
_RANGE_SLACK = 0.03  # Of the range. The prior's edges lie this far out, since labels are nominal values.
_MAX_SPEED_RATIO = 2.0  # The grid extends by this factor on each side, so that a speed out of range is recognised.


def compute_kernel(rows: Array, others: Array) -> tuple[Array, Array]:
    """Return the exponential plus linear kernel of standardised features, and the distances, ``(rows, others)``."""
    distances = np.sqrt(compute_squared_distances(rows, others))
    exponential = _LENGTH_SCALE * np.exp(-distances / _LENGTH_SCALE)
    return (1 - _LINEAR_FRACTION) * exponential + _LINEAR_FRACTION * rows @ others.T, distances


@dataclass(frozen=True, eq=False)
class KernelHead:
    """Kernel ridge regression on broad features.

    Attributes:
        center, scale: Standardise the features, ``(features,)``.
        support: Standardised training features, ``(pieces, features)``.
        weights: The dual coefficients, ``(pieces,)``.
    """

    tag: ClassVar[str] = "KernelHead"
    center: Array
    scale: Array
    support: Array
    weights: Array
    bias: float

    @cached_property
    def _support(self) -> Array:
        """`support` is stored as float32, in which small distances would be lost to rounding."""
        return self.support.astype(float)

    def predict(self, values: Array) -> tuple[Array, Array]:
        """Return each piece's estimate, and its distance from the nearest training piece."""
        kernel, distances = compute_kernel((values - self.center) / self.scale, self._support)
        return kernel @ self.weights + self.bias, distances.min(axis=1)


def normalize_lines(lines: Array, background: Array) -> Array:
    """Return the part of the line spectra above `background`, centred and scaled to unit norm."""
    excess = np.maximum(lines - background, 0)
    excess -= compute_moving_mean(excess, _CENTERING_CELLS)
    return excess / (np.linalg.norm(excess, axis=-1, keepdims=True) + np.float32(1e-9))


class Correlator:
    """Cross-correlates line spectra with ``(templates, cells)``, at shifts from -`MAX_SHIFT` to `MAX_SHIFT` cells."""

    def __init__(self, templates: Array) -> None:
        self._size = 512 * -(-(templates.shape[1] + MAX_SHIFT) // 512)
        self._spectra = rfft(templates, self._size).conj() * np.float32(self._size)

    def correlate(self, lines: Array) -> Array:
        """Return ``(templates, shifts)`` for one line spectrum. At a positive shift, its lines are the higher."""
        circular = np.fft.irfft(rfft(lines, self._size) * self._spectra, self._size, norm="forward")
        return np.concatenate([circular[:, -MAX_SHIFT:], circular[:, : MAX_SHIFT + 1]], axis=1)


@dataclass(frozen=True, eq=False)
class AlignmentHead:
    """Scores each candidate value by the correlation of a piece's lines with templates shifted to that value.

    Attributes:
        background: The lines that stay fixed when the value changes, such as mains hum, ``(cells,)``.
        templates: Normalised line spectra, ``(templates, cells)``, sorted by knot.
        template_knots: The knot of each template, ``(templates,)``.
        knot_values: Positive, increasing target values, ``(knots,)``.
        knot_positions: The log frequency of the lines at each knot, up to a constant. It need not be proportional to
            the value, which may be a throttle setting.
    """

    tag: ClassVar[str] = "AlignmentHead"
    background: Array
    templates: Array
    template_knots: Array
    knot_values: Array
    knot_positions: Array

    def __post_init__(self) -> None:
        require(np.all(np.diff(self.knot_values, prepend=0) > 0), "knot_values must be positive and increasing")

    @cached_property
    def _correlator(self) -> Correlator:
        return Correlator(self.templates)

    def compute_scores(self, lines: Array, grid: Array) -> Array:
        """Return a correlation from -1 to 1 for each piece and each value in `grid`, ``(pieces, grid)``."""
        log_knots = np.log(self.knot_values)
        log_grid = np.log(np.maximum(grid, 1e-6 * self.knot_values[0]))
        positions = log_grid + np.interp(log_grid, log_knots, self.knot_positions - log_knots)
        offsets = positions - self.knot_positions[:, None]
        spacing = np.ptp(self.knot_positions) / max(1, len(log_knots) - 1) + LOG_FREQUENCY_STEP
        shifts = np.rint(offsets / LOG_FREQUENCY_STEP).astype(int)
        weights = softmax(-np.abs(offsets.T) / (_KNOT_RADIUS * spacing)).T * (np.abs(shifts) <= MAX_SHIFT)
        columns = shifts.clip(-MAX_SHIFT, MAX_SHIFT) + MAX_SHIFT
        first_templates = np.searchsorted(self.template_knots, np.arange(len(log_knots)))
        scores = np.empty((len(lines), len(grid)))
        for index, row in enumerate(normalize_lines(lines, self.background)):
            by_knot = np.maximum.reduceat(self._correlator.correlate(row), first_templates)
            scores[index] = (np.take_along_axis(by_knot, columns, axis=1) * weights).sum(axis=0)
        return scores


class Evidence(NamedTuple):
    """The heads' outputs: `KernelHead.predict`, each ``(pieces,)``, and alignment scores, ``(pieces, grid)``."""

    estimates: Array
    distances: Array
    scores: Array


@dataclass(frozen=True)
class GridPosterior:
    """Combines the heads' evidence into a distribution over a grid of values.

    Attributes:
        min_value, max_value: The learned range.
        error_scale: The kernel head's mean absolute error on held-out pieces.
        reference_distance: The median distance of those pieces. Beyond it, the error grows in proportion.
        alignment_weight: The log-likelihood for each unit of alignment score.
        margin: Widens the interval on each side, by conformal calibration (Romano, Patterson and Candes, 2019).
    """

    tag: ClassVar[str] = "GridPosterior"
    min_value: float
    max_value: float
    error_scale: float = 1.0
    reference_distance: float = 1.0
    alignment_weight: float = 0.0
    margin: float = 0.0

    def __post_init__(self) -> None:
        require(self.min_value < self.max_value, "min_value must be below max_value")
        require(self.error_scale > 0 and self.reference_distance > 0, "the error's scales must be positive")

    @property
    def span(self) -> float:
        return self.max_value - self.min_value

    @cached_property
    def edges(self) -> Array:
        """The edges of the grid cells: dense around the learned range, and as fine as the line spectra beyond it."""
        edges = np.linspace(self.min_value - self.span / 2, self.max_value + self.span / 2, 401)
        if self.max_value <= 0:
            return edges
        high = np.log(self.max_value * _MAX_SPEED_RATIO)
        low = np.log(max(self.min_value, self.max_value / 100) / _MAX_SPEED_RATIO)
        return np.array(sorted({*edges, *np.exp(np.arange(low, high, LOG_FREQUENCY_STEP))}))

    @cached_property
    def grid(self) -> Array:
        return (self.edges[:-1] + self.edges[1:]) / 2

    def compute_distribution(self, evidence: Evidence) -> tuple[Array, Array]:
        """Return the probability of each cell, ``(pieces, grid)``: with a flat prior, and with the range as prior."""
        scales = self.error_scale * np.maximum(1, evidence.distances / self.reference_distance)
        deviations = (self.grid - evidence.estimates[:, None]) / scales[:, None]
        log_likelihood = -(_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(deviations**2 / _DEGREES_OF_FREEDOM)
        flat = softmax(log_likelihood + self.alignment_weight * evidence.scores + np.log(np.diff(self.edges)))
        is_inside = np.abs(self.grid - (self.min_value + self.max_value) / 2) <= (0.5 + _RANGE_SLACK) * self.span
        bounded = flat * np.where(is_inside, 1, _OUTSIDE_DENSITY)
        return flat, bounded / bounded.sum(axis=1, keepdims=True)

    def estimate(self, evidence: Evidence) -> Array:
        """Return ``(pieces, 3)``: the value, and the low and high ends of its interval.

        The value is the median under the flat prior, so that it is not biased inwards at the ends of the range.
        """
        flat, bounded = self.compute_distribution(evidence)
        [values] = self._compute_quantiles(flat, [0.5])
        lows, highs = self._compute_quantiles(bounded, [(1 - COVERAGE) / 2, (1 + COVERAGE) / 2])
        lows = np.minimum(lows, values)
        highs = np.maximum(highs, values)
        # The margin was calibrated on values within the range, so it does not extend an interval beyond that.
        lows = np.minimum(lows, np.maximum(lows - self.margin, self.min_value))
        highs = np.maximum(highs, np.minimum(highs + self.margin, self.max_value))
        return np.c_[values, lows, highs]

    def _compute_quantiles(self, probabilities: Array, levels: list[float]) -> Array:
        cumulative = np.c_[np.zeros(len(probabilities)), probabilities.cumsum(axis=1)]
        return np.transpose([np.interp(levels, row, self.edges) for row in cumulative])


def collect_evidence(
    kernel_head: KernelHead, alignment_head: AlignmentHead | None, broad_features: Array, lines: Array, grid: Array
) -> Evidence:
    scores = alignment_head.compute_scores(lines, grid) if alignment_head else np.zeros((len(lines), 1))
    return Evidence(*kernel_head.predict(broad_features), scores)
