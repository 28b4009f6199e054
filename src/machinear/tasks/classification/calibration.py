"""What a classifier estimates from held-out pieces: its temperature, its auxiliary heads and its novelty check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from machinear.core import Array, Context, feedback
from machinear.runtime.numerics import softmax
from machinear.tasks.classification.discriminant import compute_feature_scales
from machinear.tasks.classification.heads import AuxiliaryHead, get_state_key
from machinear.tasks.classification.metrics import compute_balanced_accuracy
from machinear.tasks.classification.model import ClassifierHead
from machinear.tasks.classification.novelty import (
    MIN_RESIDUAL,
    ConditionNovelty,
    OperatingRange,
    smooth_probabilities,
)
from machinear.tasks.classification.recipe import CandidateHead, ClassifierRecipe, Fitting
from machinear.tasks.splits import factorize, make_time_block_split

MIN_ACCURACY_GAIN = 0.03  # A smaller gain in held-out accuracy does not justify a more complex model.
_MIN_MEMBER_COUNT = 10  # With fewer held-out groups or recordings, chance would select the auxiliary heads.
_BLEND_WEIGHTS = (1.0, 0.75, 0.5)  # The candidate weights of an auxiliary head.
_PREFERENCE_BONUS = 0.02  # In Brier score, for giving a preferred head its full weight.
_FAILURE_RATES = (0.0, 0.1, 0.2, 0.3, 0.45)  # The candidates for `ConditionNovelty.failure_rate`.
_TEMPERATURES = np.geomspace(0.5, 5000, 60)  # A discriminant on correlated features is overconfident up to 1000-fold.
_MAX_CALIBRATION_ROWS = 5000  # More do not change the temperature.
_MAX_BATCH_SIZE = 1 << 18  # Probabilities that are evaluated at once, to stay within the CPU cache.
_MAX_BASIS_RANK = 24  # Enough directions for the variation within known conditions.
_MAX_BASIS_ROWS = 1500  # Bounds the time to fit the basis.
_SUBSPACE_ITERATION_COUNT = 4  # The residual needs only an approximate principal subspace.


@dataclass(eq=False)
class BandTrial:
    """A recipe's held-out predictions in one frequency band.

    Attributes:
        logits: ``(pieces, classes)``, with -inf where a piece was not held out or its fold lacked the class.
        held_out: A description of the split.
        head: The head that gave the logits, if it is too costly to fit again.
    """

    band_hz: float
    fitting: Fitting
    logits: Array
    held_out: str
    head: ClassifierHead | None = None
    auxiliary_heads: list[AuxiliaryHead] = field(default_factory=list)

    @classmethod
    def run(cls, recipe: ClassifierRecipe, band_hz: float, fitting: Fitting) -> Self:
        if not recipe.uses_validation_set:
            logits = _compute_held_out_logits(fitting, lambda train, test: recipe.head(train)(test.values))
            return cls(band_hz, fitting, logits, fitting.split.describe())
        validation_mask = recipe.get_validation_mask(fitting)
        head = recipe.head(fitting)
        logits = np.full((len(fitting.labels), fitting.class_count), -np.inf)
        logits[validation_mask] = head(fitting.values[validation_mask])
        return cls(band_hz, fitting, logits, f"one fold of {fitting.split.describe()}", head)

    @cached_property
    def tested_mask(self) -> Array:
        """The pieces that were held out from a head that had their class."""
        return np.isfinite(self.logits[np.arange(len(self.logits)), self.fitting.labels])

    @cached_property
    def tested_labels(self) -> Array:
        return self.fitting.labels[self.tested_mask]

    @cached_property
    def temperature(self) -> float:
        return _fit_temperature(self.logits[self.tested_mask], self.tested_labels)[0]

    @cached_property
    def probabilities(self) -> Array:
        """The calibrated probabilities of the tested pieces, with the auxiliary heads so far blended in."""
        return softmax(self.logits[self.tested_mask] / self.temperature)

    @property
    def accuracy(self) -> float:
        if not self.tested_mask.any():
            return 1
        return compute_balanced_accuracy(self.tested_labels, self.probabilities.argmax(axis=1))

    def choose_temperature(self, head: ClassifierHead) -> float:
        """Return the temperature of the final `head`.

        A test with no errors gives only an upper bound, because heads fitted to fewer pieces have wider margins.
        """
        if self.accuracy < 1 or self.head:
            return self.temperature
        training_temperature = _fit_temperature(head(self.fitting.values), self.fitting.labels)[0]
        return min(training_temperature, self.temperature) if self.tested_mask.any() else training_temperature

    def fit_failure_rate(self, novelty: ConditionNovelty) -> ConditionNovelty:
        """Attribute the errors in novel held-out groups to `failure_rate`, and refit the temperature without them.

        Otherwise one atypical condition among a few would lower the confidence in known conditions too.
        """
        if self.fitting.split.unit != "groups" or self.accuracy >= 1 - MIN_ACCURACY_GAIN:
            return novelty
        values = self.fitting.values
        novelties = np.zeros(len(values))
        for train, test in self.fitting.split:
            novelties[test] = _fit_basis(novelty, values[train]).compute_novelty(values[test])
        logits = self.logits[self.tested_mask]
        fits = {
            rate: _fit_temperature(logits, self.tested_labels, rate * novelties[self.tested_mask])
            for rate in _FAILURE_RATES
        }
        failure_rate = min(fits, key=lambda rate: fits[rate][1])
        self.temperature = fits[failure_rate][0]
        self.probabilities = softmax(logits / self.temperature)
        return replace(novelty, failure_rate=failure_rate)

    def try_auxiliary_head(self, candidate: CandidateHead) -> None:
        """Add `candidate` to `auxiliary_heads`, with its best weight, if the held-out pieces support it."""
        is_decidable = len(set(self.fitting.split.member.tolist())) >= _MIN_MEMBER_COUNT
        can_improve = self.accuracy < 1 - MIN_ACCURACY_GAIN
        if not (self.tested_mask.any() and (candidate.is_preferred or (is_decidable and can_improve))):
            return
        logits = _compute_held_out_logits(
            self.fitting, lambda train, test: candidate.fit(train)(test.features, test.values, test.contexts)
        )[self.tested_mask]
        temperature = _fit_temperature(logits, self.tested_labels)[0]
        difference = softmax(logits / temperature) - self.probabilities
        blends = {weight: self.probabilities + weight * difference for weight in _BLEND_WEIGHTS}
        bonus = _PREFERENCE_BONUS if candidate.is_preferred else 0.0
        weight = min(blends, key=lambda weight: _compute_brier(blends[weight], self.tested_labels) - bonus * weight)
        gain = compute_balanced_accuracy(self.tested_labels, blends[weight].argmax(axis=1)) - self.accuracy
        if gain > (-MIN_ACCURACY_GAIN if candidate.is_preferred else MIN_ACCURACY_GAIN):
            self.probabilities = blends[weight]
            self.auxiliary_heads.append(AuxiliaryHead(candidate.fit(self.fitting), temperature, weight))


def _compute_held_out_logits(fitting: Fitting, fit_and_predict: Callable[[Fitting, Fitting], Array]) -> Array:
    logits = np.full((len(fitting.labels), fitting.class_count), -np.inf)
    folds = list(fitting.split)
    for train, test in feedback.track_progress(folds, "Learning", len(folds)):
        classes = np.flatnonzero(np.bincount(fitting.labels[train]))
        if len(classes) > 1:
            logits[np.ix_(test, classes)] = fit_and_predict(fitting.select(train), fitting.select(test))
    return logits


def _compute_brier(probabilities: Array, labels: Array, label_smoothing: float = 0.0) -> Array:
    """Return the Brier score of ``(..., pieces, classes)``, with classes weighted equally."""
    targets = np.full(probabilities.shape[-2:], label_smoothing / (probabilities.shape[-1] - 1))
    targets[np.arange(len(labels)), labels] = 1 - label_smoothing
    weights = 1 / np.bincount(labels)[labels]
    return np.square(probabilities - targets).sum(axis=-1) @ weights / weights.sum()


def _fit_temperature(logits: Array, labels: Array, smoothing: Array | None = None) -> tuple[float, float]:
    """Return the temperature with the lowest Brier score after `smooth_probabilities`, and that score.

    Log loss would let a few confident errors in one condition dominate. The targets are smoothed as in Platt (1999),
    so that a test with no errors does not yield certainty.
    """
    rows = slice(None, None, len(labels) // _MAX_CALIBRATION_ROWS + 1)
    batch_count = min(len(_TEMPERATURES), len(_TEMPERATURES) * logits[rows].size // _MAX_BATCH_SIZE + 1)
    scores = []
    for temperatures in np.array_split(_TEMPERATURES, batch_count):
        probabilities = softmax(logits[rows] / temperatures[:, None, None])
        if smoothing is not None:
            probabilities = smooth_probabilities(probabilities, smoothing[rows])
        scores += _compute_brier(probabilities, labels[rows], 1 / (len(labels) + 2)).tolist()
    return float(_TEMPERATURES[np.argmin(scores)]), min(scores)


def fit_condition_novelty(fitting: Fitting, groups: Array) -> ConditionNovelty:
    """Fit the principal subspace, and set its threshold from held-out time blocks of the same `groups`."""
    class_masks = [fitting.labels == label for label in range(fitting.class_count)]
    condition_counts = tuple(len(set(groups[mask].tolist())) for mask in class_masks)
    means = np.stack([fitting.values[mask].mean(axis=0) for mask in class_masks])
    center = means.mean(axis=0).astype(np.float32)
    scale = compute_feature_scales(fitting, fitting.values - means[fitting.labels]).astype(np.float32)
    unfitted = ConditionNovelty(center, scale, np.empty((0, 0)), MIN_RESIDUAL, condition_counts)
    rows = slice(None, None, len(groups) // _MAX_BASIS_ROWS + 1)
    values = fitting.values[rows].astype(np.float32)
    split = make_time_block_split(factorize(zip(fitting.labels[rows], groups[rows])))
    residuals = [_fit_basis(unfitted, values[train]).compute_residuals(values[test]) for train, test in split]
    threshold = float(np.quantile(np.concatenate(residuals), 0.9)) if residuals else MIN_RESIDUAL
    return replace(_fit_basis(unfitted, values), threshold=threshold)


def _fit_basis(novelty: ConditionNovelty, values: Array) -> ConditionNovelty:
    """Fit `basis` by subspace iteration (Halko, Martinsson and Tropp, 2011), which is cheaper than a full SVD."""
    rows = (values[:: len(values) // _MAX_BASIS_ROWS + 1].astype(np.float32) - novelty.center) / novelty.scale
    rank = max(1, min(_MAX_BASIS_RANK, min(rows.shape) // 3))
    basis: Array = np.random.default_rng(0).standard_normal((rows.shape[1], rank), np.float32)
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    return replace(novelty, basis=basis)


def fit_operating_range(contexts: Sequence[Context]) -> OperatingRange | None:
    """Return the states and speeds in `contexts`, or None if there are none."""
    speeds: dict[str, list[float]] = {"": []}
    for context in contexts:
        for state in {"", get_state_key(context)}:
            speeds.setdefault(state, []).extend([] if context.rpm is None else [context.rpm])
    if speeds == {"": []}:
        return None
    return OperatingRange(
        tuple((state, min(rpms, default=0.0), max(rpms, default=0.0)) for state, rpms in sorted(speeds.items()))
    )
