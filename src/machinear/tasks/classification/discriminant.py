"""The default recipe: regularised linear discriminant analysis (Friedman, 1989) on six spectral views."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from machinear.core import Array, InputError
from machinear.features.spectral import SpectralFeatures, list_candidate_bands_hz
from machinear.runtime.numerics import compute_squared_distances
from machinear.tasks.classification.heads import (
    ContextHead,
    Dense,
    GainAllowance,
    RegimeMixture,
    compute_broad_levels,
    compute_order_views,
    get_state_key,
)
from machinear.tasks.classification.novelty import OutOfDistributionCheck
from machinear.tasks.classification.recipe import CandidateHead, ClassifierRecipe, Fitting
from machinear.tasks.splits import Split

_NARROW_VIEWS = ("detail", "harmonics", "lines")
_NARROW_VIEW_WEIGHT = 0.6  # Narrow peaks move with the speed, so they transfer less well to new conditions.
_ENCODER_WEIGHT = 0.5  # An encoder's many correlated columns would otherwise outweigh the views.
_MIN_SCALE_DB = 0.3  # Smaller differences do not reproduce in another recording.
_MIN_DISTANCE_LIMIT_DB = 4.0  # Moving the microphone changes the spectral shape by about this much.
_PROTOTYPES_PER_CLASS = 8  # Enough for the operating states within one class.
_MAX_CLUSTERED_ROWS = 2000  # Bounds the time to find the prototypes.
_MIN_GAIN_LIMIT_DB = 2.5  # Level differences up to this size always count as evidence.
_GAIN_LIMIT_DEVIATIONS = 5  # A level this many standard deviations from a class implies a change of gain.
_CELL_PRIOR_COUNT = 2.5  # Pieces. The weight of the additive model in the mean of a class within a state.
_STATE_RIDGE = 0.1  # Makes the class and state effects identifiable.
_MAX_STATE_COUNT = 50  # A column with more values holds identifiers, not states.
_MIN_SPEED_COVERAGE = 0.8  # The fraction of pieces that must have a speed for order views.
_REGIME_COUNT = 2  # Such as stable and chattering.
_REGIME_SHRINKAGE = 0.05  # Broad levels are few, so their covariance needs little regularisation.
_REGIME_ITERATION_COUNT = 10  # K-means starts from a principal-axis split, and converges quickly.


@dataclass(frozen=True)
class Discriminant(ClassifierRecipe):
    """The default classifier.

    Attributes:
        shrinkage: The weight of the identity that is added to the correlation matrix of the features.
        gain_db: The standard deviation of recording level that is unrelated to the machine.
    """

    shrinkage: float = 0.7
    gain_db: float = 0.0

    def __post_init__(self) -> None:
        if not (self.shrinkage > 0 and self.gain_db >= 0):
            raise InputError(
                f"shrinkage must be positive and gain_db at least 0, got {self.shrinkage} and {self.gain_db}."
            )

    def list_bands_hz(self, rate_hz: int, top_hz: float) -> list[float]:
        return list_candidate_bands_hz(rate_hz, top_hz)

    def features(self, rate_hz: int, max_hz: float) -> SpectralFeatures:
        return SpectralFeatures.from_max_hz(max_hz, ("level", "detail", "harmonics", "pulsing", "rattle", "lines"))

    def head(self, fitting: Fitting) -> Dense:
        means = _compute_class_means(fitting.values, fitting.labels)
        return self._fit_discriminants(fitting, fitting.values, means[fitting.labels], [means])[0]

    def list_candidate_heads(self, fitting: Fitting) -> list[CandidateHead]:
        candidates = []
        if _choose_reference_rpm(fitting) or _list_usable_states(fitting):
            candidates.append(CandidateHead(self._fit_context_head, is_preferred=True))
        if self.gain_db == 0:
            if fitting.class_count > 2:
                candidates.append(CandidateHead(partial(fit_regime_mixture, is_ordinal=True), is_preferred=False))
            candidates.append(CandidateHead(partial(fit_regime_mixture, is_ordinal=False), is_preferred=False))
        return candidates

    def fit_distribution_check(self, fitting: Fitting) -> OutOfDistributionCheck:
        return fit_distribution_check(fitting.features, fitting.values, fitting.labels, fitting.split)

    def _fit_context_head(self, fitting: Fitting) -> ContextHead:
        """Add views in shaft orders, and estimate each class's mean within each state."""
        rpm = _choose_reference_rpm(fitting)
        states = _list_usable_states(fitting)
        values = fitting.values
        if rpm:
            values = np.hstack([values, compute_order_views(fitting.features, values, fitting.contexts, rpm)])
        means = _compute_class_means(values, fitting.labels)
        expected = means[fitting.labels]
        state_means = []
        if states:
            # Each mean is shrunk towards an additive model, which also covers a class that a state lacks.
            in_class = np.eye(len(means))[fitting.labels]
            in_state = np.array([get_state_key(context) for context in fitting.contexts])[:, None] == np.array(states)
            design = np.c_[in_class, in_state]
            ridge = np.diag([0.0] * len(means) + [_STATE_RIDGE] * len(states))
            effects = np.linalg.solve(design.T @ design + ridge, design.T @ values)
            for mask, state_effect in zip(in_state.T, effects[len(means) :]):
                sums = in_class[mask].T @ values[mask] + _CELL_PRIOR_COUNT * (effects[: len(means)] + state_effect)
                state_means.append(sums / (in_class[mask].sum(axis=0) + _CELL_PRIOR_COUNT)[:, None])
                expected[mask] = state_means[-1][fitting.labels[mask]]
        return ContextHead(rpm, states, self._fit_discriminants(fitting, values, expected, [*state_means, means]))

    def _fit_discriminants(
        self, fitting: Fitting, values: Array, expected: Array, mean_sets: list[Array]
    ) -> tuple[Dense, ...]:
        """Return a discriminant for each set of class means. All share the covariance of `values` about `expected`."""
        residuals = values - expected.astype(np.float32)
        scale = compute_feature_scales(fitting, residuals)
        residuals /= scale
        center = mean_sets[-1].mean(axis=0)
        means = np.vstack(mean_sets)
        targets = (means - center) / scale
        # A gain of 1 dB moves the standardised features along this vector.
        gain_direction = np.zeros(len(scale))
        level_columns = fitting.features.columns["level"]
        gain_direction[level_columns] = 1 / scale[level_columns]
        solution = _solve_shrunk_covariance(residuals, self.shrinkage, np.c_[targets.T, gain_direction])
        gain_variance = 1 / float(gain_direction @ solution[:, -1])
        gain_weights = solution[:, -1] * gain_variance
        spread_db = math.sqrt(gain_variance + self.gain_db**2)
        # The Sherman-Morrison formula adds the variance of `gain_db` to the covariance.
        weights = solution[:, :-1]
        weights = weights - np.outer(gain_weights, gain_direction @ weights) * self.gain_db**2 / spread_db**2
        biases = -0.5 * np.sum(targets * weights.T, axis=1)
        gain_biases = -means @ (gain_weights / scale)
        limit_db = max(_MIN_GAIN_LIMIT_DB, _GAIN_LIMIT_DEVIATIONS * spread_db)
        return tuple(
            replace(
                Dense.from_standardized(center, scale, [weights[:, columns]], [biases[columns]]),
                guard=GainAllowance(gain_weights / scale, gain_biases[columns], spread_db, limit_db),
            )
            for columns in np.split(np.arange(len(targets)), len(mean_sets))
        )


def compute_feature_scales(fitting: Fitting, residuals: Array) -> Array:
    """Return each column's divisor: the RMS of `residuals`, inflated for the columns that get less weight."""
    deviations = np.sqrt(np.square(residuals).mean(axis=0, dtype=float))
    views = fitting.features
    if not isinstance(views, SpectralFeatures):
        return deviations + 1e-3 * deviations.max() + 1e-12
    scale = np.hypot(deviations, _MIN_SCALE_DB)
    for name in _NARROW_VIEWS:
        scale[views.columns[name]] /= _NARROW_VIEW_WEIGHT
    # Any order views follow the encoder's columns. The first of them, `lines`, has full weight.
    encoder_columns = slice(views.columns[views.names[-1]].stop, fitting.values.shape[1])
    scale[encoder_columns.stop + len(views.lines_hz) - 1 :] /= _NARROW_VIEW_WEIGHT
    if encoder_columns.stop > encoder_columns.start:
        floor = 0.5 * np.quantile(deviations[encoder_columns], 0.75, method="lower")
        scale[encoder_columns] = (np.hypot(deviations[encoder_columns], floor) + 1e-9) / _ENCODER_WEIGHT
    return scale


def fit_distribution_check(
    views: SpectralFeatures, values: Array, labels: Array, split: Split
) -> OutOfDistributionCheck:
    """Find prototypes for each of `labels`, and set the limit from the pieces that `split` holds out."""
    # Both limits leave a margin of 30% beyond an extreme quantile of the training pieces.
    min_detail_db = 0.7 * float(np.quantile(OutOfDistributionCheck.compute_detail_db(views, values), 0.01))
    empty_check = OutOfDistributionCheck(np.empty((0, 0)), _MIN_DISTANCE_LIMIT_DB, min_detail_db)
    shapes = empty_check.compute_shapes(views, values)

    def fit_prototypes(mask: Array) -> OutOfDistributionCheck:
        classes = [shapes[mask & (labels == label)] for label in sorted(set(labels[mask].tolist()))]
        prototypes = np.vstack([_compute_cluster_means(rows, _PROTOTYPES_PER_CLASS) for rows in classes])
        return replace(empty_check, prototypes=prototypes)

    distances_db = [fit_prototypes(train).compute_distance_db(views, values[test]) for train, test in split]
    limit_db = 1.3 * float(np.quantile(np.concatenate(distances_db), 0.97)) if distances_db else 0.0
    return replace(fit_prototypes(np.ones(len(values), bool)), limit_db=max(_MIN_DISTANCE_LIMIT_DB, limit_db))


def fit_regime_mixture(fitting: Fitting, is_ordinal: bool) -> RegimeMixture:
    """Find the regimes by k-means, and fit each a discriminant to the pieces, weighted by responsibility.

    If `is_ordinal`, the classes are degrees of one quantity, and only Fisher's first direction is used.
    """
    level_view = fitting.values[:, fitting.features.columns["level"]]
    powers_db, levels_db = compute_broad_levels(level_view)
    centers = _compute_cluster_means(powers_db, _REGIME_COUNT)
    for _ in range(_REGIME_ITERATION_COUNT):
        nearest = compute_squared_distances(powers_db, centers).argmin(axis=1)
        centers = _compute_class_means(powers_db, np.unique(nearest, return_inverse=True)[1])
    variance = float(compute_squared_distances(powers_db, centers).min(axis=1).mean()) + 1e-6
    low_db, high_db = np.quantile(level_view.mean(axis=1), [0.005, 0.995]).tolist()
    margin_db = 0.2 + 0.2 * (high_db - low_db)
    mixture = RegimeMixture(centers, variance, (), low_db - margin_db, high_db + margin_db)
    in_class = np.eye(fitting.class_count)[fitting.labels]
    heads = []
    for responsibilities in mixture.compute_responsibilities(powers_db).T:
        center = responsibilities @ levels_db / responsibilities.sum()
        counts = responsibilities @ in_class
        means = (in_class.T * responsibilities) @ (levels_db - center) / (counts + 1)[:, None]
        residuals = levels_db - center - means[fitting.labels]
        residuals *= np.sqrt(responsibilities / responsibilities.sum())[:, None]
        covariance = residuals.T @ residuals
        covariance += np.diag(_REGIME_SHRINKAGE * covariance.diagonal() + 0.01)
        weights = np.linalg.solve(covariance, means.T)
        if is_ordinal:
            between_scatter = np.sqrt(np.outer(counts, counts)) * (means @ weights)
            contrast = means.T @ (np.sqrt(counts) * np.linalg.eigh(between_scatter)[1][:, -1])
            direction = np.linalg.solve(covariance, contrast)
            weights = np.outer(direction, means @ direction) / (contrast @ direction + 1e-12)
        biases = np.log((counts + 0.1) / in_class.sum(axis=0)) - 0.5 * np.sum(means * weights.T, axis=1)
        heads.append(Dense((weights,), (biases - center @ weights,)))
    return replace(mixture, heads=tuple(heads))


def bisect_clusters(rows: Array, max_count: int) -> list[Array]:
    """Return the row indices of each cluster, by principal direction divisive partitioning (Boley, 1998)."""

    def make_cluster(indices: Array) -> tuple[float, Array, Array]:
        centered = rows[indices] - rows[indices].mean(axis=0)
        return float(np.vdot(centered, centered)), indices, centered

    clusters = [make_cluster(np.arange(0, len(rows), len(rows) // _MAX_CLUSTERED_ROWS + 1))]
    while len(clusters) < min(max_count, len(rows) // 2):
        clusters.sort(key=lambda cluster: cluster[0])
        _, indices, centered = clusters[-1]
        # The smaller of the two Gram matrices gives the same principal component.
        if len(centered) < centered.shape[1]:
            is_positive = np.linalg.eigh(centered @ centered.T)[1][:, -1] > 0
        else:
            is_positive = centered @ np.linalg.eigh(centered.T @ centered)[1][:, -1] > 0
        if not centered.any() or is_positive.all() or not is_positive.any():
            break
        clusters[-1:] = make_cluster(indices[is_positive]), make_cluster(indices[~is_positive])
    return [indices for _, indices, _ in clusters]


def _compute_cluster_means(rows: Array, max_count: int) -> Array:
    return np.stack([rows[indices].mean(axis=0) for indices in bisect_clusters(rows, max_count)])


def _compute_class_means(values: Array, labels: Array) -> Array:
    return np.stack([values[labels == label].mean(axis=0, dtype=float) for label in range(labels.max() + 1)])


def _solve_shrunk_covariance(residuals: Array, shrinkage: float, right_side: Array) -> Array:
    """Solve ``(covariance + shrinkage * I) x = right_side``. With few rows, the Woodbury identity is cheaper."""
    row_count, column_count = residuals.shape
    if row_count >= column_count:
        return np.linalg.solve(residuals.T @ residuals / row_count + shrinkage * np.eye(column_count), right_side)
    rows = residuals.astype(float)
    gram = rows @ rows.T + row_count * shrinkage * np.eye(row_count)
    return (right_side - rows.T @ np.linalg.solve(gram, rows @ right_side)) / shrinkage


def _choose_reference_rpm(fitting: Fitting) -> float | None:
    """Return the geometric mean speed, or None if many pieces lack a speed or it alone determines the class."""
    speeds = np.array([context.rpm or np.nan for context in fitting.contexts])
    has_speed = speeds > 0
    if has_speed.sum() <= _MIN_SPEED_COVERAGE * len(fitting.labels):
        return None
    class_speeds = [speeds[has_speed & (fitting.labels == label)] for label in set(fitting.labels[has_speed].tolist())]
    ranges = sorted((values.min(), values.max()) for values in class_speeds)
    if all(high < low for (_, high), (low, _) in pairwise(ranges)):
        return None
    return float(np.exp(np.log(speeds[has_speed]).mean()))


def _list_usable_states(fitting: Fitting) -> tuple[str, ...]:
    """Return the states, unless there is only one, there are too many, or they alone determine the class."""
    pairs = {
        (get_state_key(context), label) for context, label in zip(fitting.contexts, fitting.labels) if context.state
    }
    states = sorted({state for state, _ in pairs})
    return tuple(states) if 1 < len(states) < len(pairs) and len(states) <= _MAX_STATE_COUNT else ()
