"""The comparator's score: measures of the residuals, each scaled by its distribution on held-out normal sound."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import ClassVar

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import compute_moving_mean
from machinear.runtime.archive import require
from machinear.tasks.detection.residuals import Residuals


class Measure(IntEnum):
    """The columns of the evidence. Model files store these numbers, so new measures go last."""

    SPECTRUM = 0
    BAND = 1
    TONE = 2
    RATTLE = 3
    IMPACT = 4
    PULSES = 5
    ROUGHNESS = 6
    MODULATION = 7
    EMBEDDING = 8
    RIDGE = 9
    BURST = 10


# The smallest value of each measure that counts as a change: minutes of a machine vary less than its days do.
_MIN_EFFECTS = {
    Measure.SPECTRUM: 1.3,  # Standard deviations.
    Measure.BAND: 5.0,  # Standard deviations.
    Measure.TONE: 5.0,  # dB.
    Measure.RATTLE: 3.0,  # Standard deviations.
    Measure.IMPACT: 5.0,  # dB.
    Measure.PULSES: 8.0,  # dB.
    Measure.ROUGHNESS: 0.6,  # Standard deviations.
    Measure.MODULATION: 1.3,  # Standard deviations.
    Measure.EMBEDDING: 0.2,  # Relative distance.
    Measure.RIDGE: 5.5,  # dB.
    Measure.BURST: 5.0,  # dB.
}
DEFAULT_FALSE_ALARM_RATE = 0.01
_TAIL_FRACTION = 0.2  # The top of the score distribution that is modelled as an exponential tail.
_MIN_TAIL_COUNT = 10  # With fewer exceedances than this, the empirical quantile is unreliable.
_INDEPENDENT_MEASURES = 3  # The measures are correlated, and share the false-alarm rate as about three.
_BAND_WIDTHS = (3, 7, 15)  # In bands: about a sixth, two fifths and nine tenths of an octave.
_NORM_ORDER = 8  # Close to the maximum, but two marginal measures still add up.
_LEVEL_CAP_GAINS_DB = (10.0, 20.0)
_LEVEL_CAPS = (0.85, 0.95)  # The largest score that level alone gives at those gains.
_MIN_LOG_DISTANCE_SCALE = 0.05
# Floors of the standard deviations in dB. Wind and chance move the narrow, lowest bands most.
_SPECTRUM_FLOOR_DB = 0.6
_NARROW_BAND_FLOORS_DB = (1.3, 0.6)
_OTHER_FLOORS_DB = (0.5, 0.4, 0.2, 0.2, 0.2)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Each measure counts as 0 at its median and 1 at its threshold. The score is close to the largest.

    Attributes:
        scales: The standard deviation of each array of `_select_scaled_residuals`.
        medians: The median of each `Measure`.
        thresholds: The threshold of each `Measure`.
        overall: The median and the standard deviation of the log distance in which level counts.
        limit: The norm of the measures at which the score is 1.
    """

    tag: ClassVar[str] = "Calibration"
    stored_names: ClassVar[dict[str, str]] = {"scales": "spreads", "medians": "centres", "thresholds": "edges"}
    scales: tuple[Array, ...]
    medians: Array
    thresholds: Array
    overall: tuple[float, float]
    limit: float

    def __post_init__(self) -> None:
        require((self.thresholds > self.medians).all(), "each calibration threshold must exceed its median")
        require(all((scale > 0).all() for scale in self.scales), "calibration scales must be positive")
        for name, value in (("limit", self.limit), ("overall scale", self.overall[1])):
            require(1e-6 < value < 1e6, f"the calibration's {name} must be in (1e-6, 1e6), got {value}")

    @classmethod
    def fit(cls, held_out: Residuals, false_alarm_rate: float) -> Calibration:
        """Calibrate on normal pieces that were compared without their own folds."""
        narrow_floors_db = np.geomspace(*_NARROW_BAND_FLOORS_DB, held_out.spectrum.shape[1])
        floors_db: list[Array | float] = [_SPECTRUM_FLOOR_DB, narrow_floors_db, *_OTHER_FLOORS_DB]
        scales = []
        for values, floor_db in zip(_select_scaled_residuals(held_out), floors_db):
            variance = np.square(values, dtype=float).mean(axis=0)
            scales.append(np.sqrt(variance + variance.mean() / 2 + np.square(floor_db)))
        unscaled = cls(tuple(scales), np.zeros(len(Measure)), np.ones(len(Measure)), (0.0, 1.0), 1.0)
        measures, log_distances = unscaled._compute_measures(held_out)
        medians = np.median(measures, axis=0)
        effect_scale = compute_effect_scale(false_alarm_rate)
        min_thresholds = np.maximum(effect_scale * np.array(list(_MIN_EFFECTS.values())), medians + 0.02)

        def fit_thresholds(rows: Array | slice) -> Calibration:
            rate = false_alarm_rate / _INDEPENDENT_MEASURES
            thresholds = np.maximum([estimate_threshold(column, rate) for column in measures[rows].T], min_thresholds)
            overall = float(np.median(log_distances)), max(float(log_distances[rows].std()), _MIN_LOG_DISTANCE_SCALE)
            return replace(unscaled, medians=medians, thresholds=thresholds, overall=overall)

        # The highest-scoring pieces are the permitted false alarms, so they do not raise any threshold.
        order = np.argsort(compute_norm(fit_thresholds(slice(None)).compute_evidence(held_out)[0]))
        inliers = order[: len(order) - round(len(order) * min(false_alarm_rate, DEFAULT_FALSE_ALARM_RATE))]
        calibration = fit_thresholds(inliers)
        limit = estimate_threshold(compute_norm(calibration.compute_evidence(held_out)[0])[inliers], false_alarm_rate)
        return replace(calibration, limit=max(limit, effect_scale))

    def compute_evidence(self, residuals: Residuals) -> tuple[Array, Array]:
        """Return the evidence ``(pieces, measures)``, 1 where a measure alone gives a score of 1, and the scores.

        The overall distance adds to the score but saturates below 1, so level alone is never anomalous.
        """
        measures, log_distances = self._compute_measures(residuals)
        count = len(self.medians)  # A format 2 model lacks the last measures.
        evidence = np.zeros_like(measures)
        evidence[:, :count] = np.maximum(measures[:, :count] - self.medians, 0) / (self.thresholds - self.medians)
        evidence /= self.limit
        z_scores = (log_distances - self.overall[0]) / self.overall[1]
        level = np.interp(residuals.gain_db, _LEVEL_CAP_GAINS_DB, _LEVEL_CAPS) * (1 + np.tanh((z_scores - 1) / 2)) / 2
        return evidence, compute_norm(np.column_stack([evidence, level]))

    def _compute_measures(self, residuals: Residuals) -> tuple[Array, Array]:
        """Return ``(pieces, measures)``, and the logarithm of each piece's uncompensated distance."""
        spectrum, *bands, depth, modulation, overall = (
            values / scale for values, scale in zip(_select_scaled_residuals(residuals), self.scales)
        )
        ordered_modulation = np.sort(modulation.reshape(len(modulation), -1), axis=1)
        measures = {
            Measure.SPECTRUM: np.sqrt(np.square(spectrum).mean(axis=1)),
            Measure.BAND: np.max(bands, axis=(0, 2)),
            Measure.TONE: residuals.tones.max(axis=1),
            Measure.RATTLE: depth.max(axis=1),
            Measure.IMPACT: residuals.impact.max(axis=1),
            Measure.PULSES: residuals.pulses.max(axis=(1, 2)),
            Measure.ROUGHNESS: ordered_modulation[:, ordered_modulation.shape[1] // 2],
            Measure.MODULATION: modulation.mean(axis=1).max(axis=1),
            Measure.EMBEDDING: residuals.embedding,
            Measure.RIDGE: residuals.ridges.max(axis=1),
            Measure.BURST: residuals.bursts.max(axis=1),
        }
        return np.stack(list(measures.values()), axis=1), np.log(np.square(overall).mean(axis=1) + 1e-4) / 2


def _select_scaled_residuals(residuals: Residuals) -> list[Array]:
    """Return the residuals whose normal size differs from band to band."""
    bands = (compute_moving_mean(residuals.spectrum, width) for width in _BAND_WIDTHS)
    return [residuals.spectrum, *bands, residuals.depth, residuals.modulation, residuals.overall]


def compute_norm(evidence: Array) -> Array:
    """Combine non-negative ``(pieces, measures)`` into one value per piece that is close to the largest."""
    return np.sum(evidence**_NORM_ORDER, axis=1) ** (1 / _NORM_ORDER)


def compute_effect_scale(false_alarm_rate: float) -> float:
    """Return the factor on minimum effect sizes: 1 at the default rate, and less if more false alarms are allowed."""
    scale = math.log(_TAIL_FRACTION / false_alarm_rate) / math.log(_TAIL_FRACTION / DEFAULT_FALSE_ALARM_RATE)
    return min(1.0, max(0.02, scale))


def estimate_threshold(scores: Array, false_alarm_rate: float) -> float:
    """Return the score that a fraction `false_alarm_rate` of normal pieces exceed.

    With few exceedances the empirical quantile is too often low. An exponential tail, widened by its standard error,
    then gives a second estimate (peaks over threshold), and the higher estimate is returned.

    Args:
        scores: Held-out scores of normal pieces, shape ``(piece_count,)``.
        false_alarm_rate: In ``(0, 0.5]``.
    """
    threshold = float(np.quantile(scores, 1 - false_alarm_rate, method="weibull"))
    tail_start = float(np.quantile(scores, 1 - _TAIL_FRACTION))
    excess = scores[scores > tail_start] - tail_start
    if len(scores) * false_alarm_rate < _MIN_TAIL_COUNT and len(excess):
        tail_scale = excess.mean() * (1 + len(excess) ** -0.5)
        threshold = max(threshold, tail_start + tail_scale * math.log(_TAIL_FRACTION / false_alarm_rate))
    return float(threshold)
