"""Fitting a regressor: its two heads, and their calibration on held-out groups and values."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from machinear.core import Array, InputError, feedback
from machinear.features.spectral import list_candidate_bands_hz
from machinear.tasks.base import Recipe
from machinear.tasks.classification.discriminant import bisect_clusters, fit_distribution_check
from machinear.tasks.classification.heads import BROAD_LEVEL_COUNT
from machinear.tasks.evaluation import GENERALIZATION_CAVEAT
from machinear.tasks.examples import Examples
from machinear.tasks.regression.features import LOG_FREQUENCY_STEP, LineFeatures
from machinear.tasks.regression.heads import (
    COVERAGE,
    MAX_SHIFT,
    AlignmentHead,
    Correlator,
    Evidence,
    GridPosterior,
    KernelHead,
    collect_evidence,
    compute_kernel,
    normalize_lines,
)
from machinear.tasks.regression.model import RegressorModel
from machinear.tasks.splits import FOLD_COUNT, Split, factorize, make_grouped_split

MAX_LEVEL_COUNT = 16  # A target with more distinct values is treated as continuous.
_MAX_SUPPORT_SIZE = 1000  # Pieces in the kernel head. Its training time grows with the cube of this.
_MAX_FOLD_TEST_SIZE = 200  # Held-out pieces in each calibration fold: enough for a 90th percentile.
_MIN_SCALE_DB = 0.3  # Smaller differences do not reproduce in another recording.
_MODULATION_WEIGHT = 0.3  # Modulation depths are noisier and more numerous than broad levels, and would swamp them.
_MIN_KNOT_SPACING = 0.02  # Natural logarithm. Closer values, such as measured speeds of one setting, share a knot.
_TEMPLATES_PER_KNOT = 4  # For the conditions at one value, such as faults or microphone positions.
_PROPORTIONALITY_WEIGHT = (
    0.1  # The correlation that a shift must gain to be e times, or 1 / e of, the proportional one.
)
_ALIGNMENT_WEIGHTS = (0.0, 10.0, 20.0, 40.0, 80.0)  # The candidates for `GridPosterior.alignment_weight`.
_MIN_RELATIVE_ERROR = 0.005  # Of the range: one cell of the grid.
_NEGLIGIBLE_ERROR = 0.02  # Of the range. With less held-out error than this, no wider band is tried.
_MAX_ERROR_RATIO = 0.8  # A wider band must reduce the held-out error to this fraction, as it excludes some recorders.
_UNINFORMATIVE_ERROR_RATIO = 0.8  # An error above this fraction of a constant estimate's gets a warning.


@dataclass(frozen=True)
class RegressorRecipe(Recipe):
    """The default regressor.

    Attributes:
        penalty: The ridge penalty of the kernel head.
        alignment: Whether to try aligning spectral lines, which suits a target that rises with a speed.
    """

    penalty: float = 0.2
    alignment: bool = True

    def __post_init__(self) -> None:
        if not self.penalty > 0:
            raise InputError(f"penalty must be positive, got {self.penalty}.")


class _TrainingSet(NamedTuple):
    """The inputs of the heads, and the target of each piece."""

    broad_features: Array
    lines: Array
    targets: Array

    def select(self, indices: Array) -> _TrainingSet:
        return _TrainingSet(*(values[indices] for values in self))


class _Calibration(NamedTuple):
    """A calibrated posterior, with its mean absolute error and mean interval width on the pieces of `held_out`."""

    posterior: GridPosterior
    held_out: str
    error: float
    width: float


class RegressorData:
    """Pieces with a numeric target.

    Args:
        examples: The pieces.
        clip_targets: The target of each clip. Where it is NaN, each piece's target is its speed, if that is known.
        clip_groups: The group of each clip.
        target: The target's name.

    Attributes:
        targets: ``(pieces,)``, NaN for a piece that has none.
    """

    def __init__(self, examples: Examples, clip_targets: Array, clip_groups: list[str], target: str) -> None:
        self.examples = examples
        self.target = target
        self._bands_hz = list_candidate_bands_hz(examples.rate_hz, examples.top_hz)
        examples.extract_features(LineFeatures.from_max_hz(self._bands_hz[0], examples.piece_s))
        targets = examples.broadcast_to_pieces(clip_targets)
        speeds = np.array([context.rpm for context in examples.contexts], float)
        self.targets = np.where(np.isnan(targets), speeds, targets)
        self._groups = factorize(examples.broadcast_to_pieces(clip_groups))
        self._recordings = examples.get_recording_ids()
        missing_count = int(np.isnan(self.targets).sum())
        if missing_count:
            feedback.note(f"{missing_count} of {len(targets)} pieces have no {target}, and are left out.")
        distinct_count = len(set(self.targets[~np.isnan(self.targets)].tolist()))
        if distinct_count < 3:
            raise InputError(
                f"A regressor needs sound at 3 or more values of {target}, to test how it interpolates, and this data "
                f"has {distinct_count}. Record more values, or train a classifier."
            )

    def make_split(self, indices: Array | slice = slice(None)) -> Split:
        """Return the default folds of the pieces at `indices`."""
        groups = self._groups[indices]
        return make_grouped_split(np.zeros(len(groups), int), groups, self._recordings[indices])

    def fit(self, name: str, recipe: RegressorRecipe, train_mask: Array | bool = True) -> RegressorModel:
        """Fit a model in the narrowest band that does about as well as any. The pieces need two distinct targets."""
        indices = np.flatnonzero(train_mask & ~np.isnan(self.targets))
        best = self._fit_band(name, recipe, indices, self._bands_hz[0])
        for band_hz in self._bands_hz[1:]:
            if best.metadata["held_out_error"] < _NEGLIGIBLE_ERROR * best.posterior.span:
                break
            model = self._fit_band(name, recipe, indices, band_hz)
            if model.metadata["held_out_error"] < _MAX_ERROR_RATIO * best.metadata["held_out_error"]:
                best = model
        return best

    def _fit_band(self, name: str, recipe: RegressorRecipe, indices: Array, band_hz: float) -> RegressorModel:
        features = LineFeatures.from_max_hz(band_hz, self.examples.piece_s)
        values = self.examples.extract_features(features)[indices]
        targets = self.targets[indices]
        data = _TrainingSet(features.compute_broad_features(values), features.get_line_spectra(values), targets)
        split = self.make_split(indices)
        calibrations = [_calibrate(recipe, data, list(split), split.describe())]
        value_folds = _list_value_folds(targets, split)
        if value_folds:
            calibrations.append(_calibrate(recipe, data, value_folds, f"whole values of {self.target}"))
        # The interval must hold both in a new group and at a new value.
        calibration = max(calibrations, key=lambda calibration: calibration.width)
        warnings = [] if split.unit == "groups" else [GENERALIZATION_CAVEAT]
        if calibration.error > _UNINFORMATIVE_ERROR_RATIO * np.abs(targets - np.median(targets)).mean():
            warnings.append(f"On held-out sound, the estimate of {self.target} is hardly better than a constant.")
        levels = np.minimum((targets - targets.min()) / np.ptp(targets) * FOLD_COUNT, FOLD_COUNT - 1).astype(int)
        return RegressorModel(
            recipe=name,
            rate_hz=self.examples.rate_hz,
            max_hz=band_hz,
            **self.examples.model_fields,
            target=self.target,
            features=features,
            kernel_head=_fit_kernel_head(data, recipe.penalty),
            alignment_head=_fit_alignment_head(data) if calibration.posterior.alignment_weight else None,
            posterior=calibration.posterior,
            distribution_check=fit_distribution_check(features.spectral, values, levels, split),
            metadata={
                "clips": len(indices),
                "held_out": calibration.held_out,
                "held_out_error": float(f"{calibration.error:.4g}"),
                "held_out_width": float(f"{calibration.width:.4g}"),
                "warnings": warnings,
            },
        )


def _select_evenly(indices: Array, max_count: int) -> Array:
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), max_count)).astype(int)]


def _list_value_folds(targets: Array, split: Split) -> list[tuple[Array, Array]]:
    """Return folds that hold out inner values of a discrete target, unless `split` already holds out whole values."""
    values, ranks = np.unique(targets, return_inverse=True)
    if len(values) > MAX_LEVEL_COUNT or not any(set(ranks[train]) & set(ranks[test]) for train, test in split):
        return []
    is_inner = ((ranks > 0) & (ranks < len(values) - 1)) | (len(values) == 2)
    masks = [is_inner & (ranks % FOLD_COUNT == fold) for fold in range(FOLD_COUNT)]
    return [(~mask, mask) for mask in masks if mask.any()]


def _calibrate(
    recipe: RegressorRecipe, data: _TrainingSet, folds: list[tuple[Array, Array]], held_out: str
) -> _Calibration:
    """Fit the heads in each fold, and the posterior's parameters to their held-out evidence.

    A model rejects values outside its range, so folds that need extrapolation count only if there are no others.
    """
    posterior = GridPosterior(float(data.targets.min()), float(data.targets.max()))
    inner_folds = [
        (train, test & (data.targets >= data.targets[train].min()) & (data.targets <= data.targets[train].max()))
        for train, test in folds
    ]
    folds = [(train, test) for train, test in inner_folds if test.any()] or folds
    fold_evidence = []
    fold_targets = []
    for train_mask, test_mask in feedback.track_progress(folds, "Learning", len(folds)):
        train = data.select(train_mask)
        test = data.select(_select_evenly(np.flatnonzero(test_mask), _MAX_FOLD_TEST_SIZE))
        kernel_head = _fit_kernel_head(train, recipe.penalty)
        alignment_head = _fit_alignment_head(train) if recipe.alignment else None
        evidence = collect_evidence(kernel_head, alignment_head, test.broad_features, test.lines, posterior.grid)
        fold_evidence.append(evidence._replace(scores=evidence.scores + np.zeros(len(posterior.grid))))
        fold_targets.append(test.targets)
    evidence = Evidence(*map(np.concatenate, zip(*fold_evidence)))
    targets = np.concatenate(fold_targets)
    posterior = replace(
        posterior,
        error_scale=max(float(np.abs(evidence.estimates - targets).mean()), _MIN_RELATIVE_ERROR * posterior.span),
        reference_distance=float(np.median(evidence.distances)) + 1e-6,
    )
    candidates = [replace(posterior, alignment_weight=weight) for weight in _ALIGNMENT_WEIGHTS]
    posterior = min(candidates, key=lambda candidate: _compute_crps(candidate, evidence, targets))
    _, lows, highs = posterior.estimate(evidence).T
    margin = max(0.0, float(np.quantile(np.maximum(lows - targets, targets - highs), COVERAGE)))
    posterior = replace(posterior, margin=margin)
    values, lows, highs = posterior.estimate(evidence).T
    return _Calibration(posterior, held_out, float(np.abs(values - targets).mean()), float(np.mean(highs - lows)))


def _compute_crps(posterior: GridPosterior, evidence: Evidence, targets: Array) -> float:
    """Return the mean continuous ranked probability score (Gneiting and Raftery, 2007)."""
    cumulative = posterior.compute_distribution(evidence)[1].cumsum(axis=1)
    errors = cumulative - (posterior.edges[1:] >= targets[:, None])
    return float(np.mean(np.square(errors) @ np.diff(posterior.edges)))


def _fit_kernel_head(data: _TrainingSet, penalty: float) -> KernelHead:
    indices = _select_evenly(np.argsort(data.targets, kind="stable"), _MAX_SUPPORT_SIZE)
    values = data.broad_features[indices]
    targets = data.targets[indices]
    center = values.mean(axis=0)
    column_weights = np.where(np.arange(values.shape[1]) < BROAD_LEVEL_COUNT, 1, _MODULATION_WEIGHT)
    scale = np.hypot(values.std(axis=0), _MIN_SCALE_DB) * np.linalg.norm(column_weights) / column_weights
    support = (values - center) / scale
    kernel, _ = compute_kernel(support, support)
    weights = np.linalg.solve(kernel + penalty * np.eye(len(indices)), targets - targets.mean())
    return KernelHead(center, scale, support.astype(np.float32), weights, float(targets.mean()))


def _fit_alignment_head(data: _TrainingSet) -> AlignmentHead | None:
    """Average the line spectra into templates at a few knots. Return None if no target is positive."""
    data = data.select(data.targets > 0)
    if not len(data.targets):
        return None
    log_targets = np.log(data.targets)
    knots = _assign_knots(log_targets)
    knot_indices = [np.flatnonzero(knots == knot) for knot in range(knots.max() + 1)]
    log_knots = np.array([log_targets[indices].mean() for indices in knot_indices])
    # A line is fixed if it is present at more than half of the knots.
    knot_means = np.sort([data.lines[indices].mean(axis=0) for indices in knot_indices], axis=0)
    background = knot_means[(len(log_knots) - 1) // 2].clip(0) if len(log_knots) > 1 else np.zeros_like(knot_means[0])
    shifts = np.rint((log_knots[knots] - log_targets) / LOG_FREQUENCY_STEP).astype(int)
    means = []
    template_knots = []
    for knot, indices in enumerate(knot_indices):
        for cluster in bisect_clusters(data.broad_features[indices], _TEMPLATES_PER_KNOT):
            members = indices[cluster]
            means.append(np.mean([np.roll(data.lines[index] - background, shifts[index]) for index in members], axis=0))
            template_knots.append(knot)
    templates = normalize_lines(np.array(means), np.zeros_like(background))
    by_knot = [templates[np.equal(template_knots, knot)] for knot in range(len(log_knots))]
    steps = list(map(_measure_log_shift, by_knot, by_knot[1:], np.diff(log_knots)))
    return AlignmentHead(background, templates, np.array(template_knots), np.exp(log_knots), np.cumsum([0.0, *steps]))


def _assign_knots(log_targets: Array) -> Array:
    """Return each piece's knot. Knots are consecutive ranges of the target, numbered from the lowest."""
    max_width = max(_MIN_KNOT_SPACING, np.ptp(log_targets) / MAX_LEVEL_COUNT)
    starts = [log_targets.min()]
    for value in np.sort(log_targets):
        if value - starts[-1] > max_width:
            starts.append(value)
    return np.searchsorted(starts, log_targets, "right") - 1


def _measure_log_shift(lower: Array, upper: Array, proportional_shift: float) -> float:
    """Return the positive shift in log frequency that best aligns two knots' templates, near `proportional_shift`."""
    correlator = Correlator(lower)
    correlations = np.array([correlator.correlate(template)[:, MAX_SHIFT + 1 :] for template in upper])
    scores = (correlations.max(axis=0).mean(axis=0) + correlations.max(axis=1).mean(axis=0)) / 2
    shifts = np.arange(1, MAX_SHIFT + 1) * LOG_FREQUENCY_STEP
    return float(shifts[np.argmax(scores - _PROPORTIONALITY_WEIGHT * np.log(shifts / proportional_shift) ** 2)])
