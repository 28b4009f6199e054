"""Maps event features to unit vectors, with a learned metric that suppresses background noise and machine speed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np
from scipy.linalg import eigh
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from machinear.core import Array
from machinear.runtime.numerics import compute_squared_distances

type Features = Mapping[str, Array]
"""For each feature set, an array of shape ``(events, columns)``."""

_MAX_COMPONENTS = 40  # Later principal components are mostly noise.
_MAX_TRIAL_EVENTS = 400  # Enough to compare feature sets; the cost is cubic.
_MIN_EVENTS_TO_WEIGHT = 16  # With fewer, the cluster tendency is not measurable.
_MIN_EVENTS_FOR_METRIC = 32  # With fewer, a learned metric overfits.
_METRIC_NEIGHBOURS = 5  # So few neighbours are almost always in the same cluster.
_MIN_SET_WEIGHT = 0.05  # Relative to the best set; a lighter one is not worth computing.
_CHANCE_TENDENCY = 0.05  # The cluster tendency that unclustered data can reach.
_MIN_SEPARABILITY = 0.2  # Below this, the gaps sound like the events.
_SAME_SPEED_RATIO = 0.02  # Covers slip and tachometer error.
_MAX_KNOTS = 12  # Of the piecewise linear function of speed.
_MIN_EVENTS_PER_KNOT = 6  # With fewer, that function would fit the clusters themselves.


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """The features from which an `Embedding` is fitted.

    Attributes:
        rpm: The speed during each event, or NaN.
        backgrounds: The features of background alone, if there is any.
        before: The features of some events; `after` has those of the same events with background mixed in.
    """

    events: Features
    rpm: Array
    backgrounds: Features = field(default_factory=dict)
    before: Features = field(default_factory=dict)
    after: Features = field(default_factory=dict)

    def compute_shifts(self, join: Callable[[Features], Array]) -> Array | None:
        """Return how added background changes the joined features, if that was measured."""
        return join(self.after) - join(self.before) if self.after else None


@dataclass(frozen=True, slots=True, eq=False)
class Embedding:
    """A map from an event's features to a point.

    Attributes:
        weights: The weight of each feature set; they sum to 1.
        join: Concatenates the feature sets into one matrix.
        axes: The principal axes, shape ``(columns, components)``.
        metric: Maps principal components to the space in which events are compared.
        fit_metric: The procedure that gave `metric`, to repeat on reference data.
    """

    weights: Mapping[str, float]
    join: Callable[[Features], Array]
    centre: Array
    axes: Array
    metric: Array
    fit_metric: Callable[[Array], Array]

    def __call__(self, features: Features) -> tuple[Array, Array]:
        """Return unit vectors for clustering, and coordinates: the principal components, then the residual norm."""
        centred = self.join(features) - self.centre
        components = centred @ self.axes
        residuals = np.linalg.norm(centred - components @ self.axes.T, axis=1)
        return normalize_rows(components @ self.metric), np.c_[components, residuals]


def fit_embedding(sample: Sample, seed: int) -> Embedding:
    """Weight each feature set by how well it separates events from background, and by its cluster tendency."""
    sample, separabilities = validate_backgrounds(sample)
    weights = _weight_feature_sets(sample, separabilities, seed)
    scales = {
        name: np.float32(np.sqrt(weight) / _compute_median_radius(sample.events[name]))
        for name, weight in weights.items()
    }

    def join(features: Features) -> Array:
        return np.hstack([features[name] * scale for name, scale in scales.items()])

    return fit_discriminant_embedding(weights, join, sample, seed)


def validate_backgrounds(sample: Sample) -> tuple[Sample, dict[str, float]]:
    """Return the sample, and how well each feature set separates events from background, from 0 to 1.

    Gaps that sound like the events, as between excerpts of a steady state, are not background and are removed.
    """
    separabilities = {
        name: _measure_separability(sample.events[name], values) for name, values in sample.backgrounds.items()
    }
    if max(separabilities.values(), default=0) < _MIN_SEPARABILITY:
        return Sample(sample.events, sample.rpm), dict.fromkeys(sample.events, 1.0)
    return sample, separabilities


def fit_discriminant_embedding(
    weights: Mapping[str, float], join: Callable[[Features], Array], sample: Sample, seed: int
) -> Embedding:
    """Take principal components, and shrink the directions that background, speed or within-cluster noise occupy."""
    centre, axes, components = fit_pca(join(sample.events), seed)
    noise = _estimate_background_covariance(sample.compute_shifts(join), axes)
    noise = noise + _estimate_speed_covariance(components, sample.rpm)
    return Embedding(weights, join, centre, axes, _fit_metric(components, noise), lambda data: _fit_metric(data, noise))


def fit_pca(values: Array, seed: int, count: int | None = None) -> tuple[Array, Array, Array]:
    """Return the mean of `values`, its `count` leading axes as columns, and its principal components."""
    count = min(*values.shape, count or int(np.clip(len(values) // 8, 8, _MAX_COMPONENTS)))
    with np.errstate(invalid="ignore", divide="ignore"):  # Identical events have no variance to explain.
        pca = PCA(count, svd_solver="randomized", iterated_power=2, random_state=seed).fit(values)
    return pca.mean_, pca.components_.T, ((values - pca.mean_) @ pca.components_.T).astype(np.float64)


def normalize_rows(points: Array) -> Array:
    return points / np.maximum(np.linalg.norm(points, axis=-1, keepdims=True), 1e-12)


def is_bimodal(components: Array) -> bool:
    """Return whether the first component has two clear modes, which an elongated Gaussian reference cannot show."""
    values = np.sort(components[:, 0] - components[:, 0].mean())
    left_counts = np.arange(1, len(values))
    right_counts = len(values) - left_counts
    between_variances = np.cumsum(values)[:-1] ** 2 / (left_counts * right_counts)
    is_balanced = np.minimum(left_counts, right_counts) >= max(3, len(values) // 10)
    # The best threshold explains 64% of the variance of a Gaussian, and 75% of that of a uniform distribution.
    return bool(np.any(between_variances[is_balanced] > (0.85 + 0.5 / len(values)) * values.var()))


def find_neighbours(points: Array, max_count: int | None = None) -> tuple[Array, Array]:
    """Return the distances and indices of each point's nearest neighbours, whose number grows with the points."""
    count = min(len(points) - 1, int(np.clip(len(points) // 10, 1, max_count or max(10, len(points) // 100))))
    if not count:
        return np.empty((1, 0)), np.empty((1, 0), int)
    return NearestNeighbors(n_neighbors=count, algorithm="brute").fit(points).kneighbors()


def compute_affinities(points: Array, neighbours: Array) -> Array:
    """Return the symmetrically normalized adjacency matrix of the nearest-neighbour graph (Ng et al., 2002)."""
    adjacency = np.zeros((len(neighbours), len(neighbours)), np.float32)
    np.put_along_axis(adjacency, neighbours, 1, axis=1)
    # Weak edges between all pairs decide which components merge, if the graph has too many.
    points = points.astype(np.float32)
    similarities = np.exp(3 * points @ points.T)
    adjacency = adjacency + adjacency.T + similarities * (0.05 / similarities.sum(axis=1).mean())
    scale = adjacency.sum(axis=1) ** -0.5
    return adjacency * scale * scale[:, None]


def fit_speed_correction(features: Features, rpm: Array) -> Callable[[Features, Array], Features]:
    """Fit each feature as a piecewise linear function of `rpm` (NaN if unknown), and return its removal."""
    known_rpm = rpm[np.isfinite(rpm)]
    knot_count = min(_MAX_KNOTS, len(known_rpm) // _MIN_EVENTS_PER_KNOT)
    knots: list[float] = []
    for speed in np.quantile(known_rpm, np.linspace(0, 1, knot_count), method="nearest") if knot_count > 1 else ():
        if not knots or speed - knots[-1] > _SAME_SPEED_RATIO * abs(speed):
            knots.append(speed)
    if len(knots) < 2:
        return lambda features, rpm: features

    def evaluate_hat_functions(rpm: Array) -> Array:
        return np.array([np.interp(rpm, knots, values) for values in np.eye(len(knots))]).T

    mean = evaluate_hat_functions(known_rpm).mean(axis=0)

    def evaluate_basis(rpm: Array) -> Array:
        return np.nan_to_num(evaluate_hat_functions(rpm) - mean).astype(np.float32)

    pseudoinverse = np.linalg.pinv(evaluate_basis(rpm), rcond=1e-4)
    slopes = {name: pseudoinverse @ (values - values.mean(axis=0)) for name, values in features.items()}
    return lambda features, rpm: {
        name: values - evaluate_basis(rpm) @ slopes[name] for name, values in features.items()
    }


def _estimate_speed_covariance(components: Array, rpm: Array) -> Array:
    """Return the covariance of the differences between each event and its nearest neighbour at another speed.

    It captures what `fit_speed_correction` leaves, since each kind of sound depends on speed differently.
    """
    if np.isfinite(rpm).sum() >= 2 * _MIN_EVENTS_PER_KNOT:
        is_other_speed = np.abs(rpm[:, None] - rpm) > _SAME_SPEED_RATIO * np.abs(rpm)
        indices = np.flatnonzero(is_other_speed.any(axis=1))
        if len(indices):
            distances = compute_squared_distances(components[indices], components)
            nearest = np.where(is_other_speed[indices], distances, np.inf).argmin(axis=1)
            differences = components[indices] - components[nearest]
            return 2 * differences.T @ differences / len(indices)
    return np.zeros((components.shape[1],) * 2)


def _compute_median_radius(values: Array) -> float:
    return float(np.sqrt(np.median(np.square(values - values.mean(axis=0)).sum(axis=1))) + 1e-4)


def _weight_feature_sets(sample: Sample, separabilities: Mapping[str, float], seed: int) -> dict[str, float]:
    """Return normalized weights, largest first, without the negligible sets."""
    indices = np.random.default_rng(seed).permutation(len(sample.rpm))[:_MAX_TRIAL_EVENTS]
    weights = {name: value for name, value in separabilities.items() if value}
    if len(indices) >= _MIN_EVENTS_TO_WEIGHT and len(weights) > 1:
        scores = {}
        for name, separability in weights.items():
            tendency = _measure_tendency(sample.events[name][indices], sample.compute_shifts(itemgetter(name)), seed)
            scores[name] = separability * tendency + _CHANCE_TENDENCY
        # The best set may distinguish only some clusters, so the next best keep some weight.
        weights = {name: (score / max(scores.values())) ** 6 for name, score in scores.items()}
        weights = {name: weight for name, weight in weights.items() if weight > _MIN_SET_WEIGHT}
    return {name: weights[name] / sum(weights.values()) for name in sorted(weights, key=weights.__getitem__)[::-1]}


def _measure_separability(events: Array, backgrounds: Array) -> float:
    """Return the two-fold cross-validated AUC of a diagonal discriminant, rescaled so that chance is 0."""
    if min(len(events), len(backgrounds)) < 4:
        return 0.0
    # Without shuffling, two alternating kinds would fall into different folds.
    events = np.random.default_rng(0).permutation(events)
    aucs = []
    for fold in (0, 1):
        train = slice(fold, None, 2)
        test = slice(1 - fold, None, 2)
        variances = events[train].var(axis=0) + backgrounds[train].var(axis=0) + 0.1 * events.var(axis=0).mean()
        direction = (events[train].mean(axis=0) - backgrounds[train].mean(axis=0)) / (variances + 1e-12)
        aucs.append(np.mean((events[test] @ direction)[:, None] > backgrounds[test] @ direction))
    chance = 3 * np.sqrt((1 / len(events) + 1 / len(backgrounds)) / 3)
    return float(np.clip((sum(aucs) - 1 - chance) / max(0.8 - chance, 0.1), 0, 1))


def _estimate_background_covariance(shifts: Array | None, axes: Array) -> Array:
    """Return the covariance that background adds. Large shifts are clipped, since a gap may hold an unlisted event."""
    if shifts is None:
        return np.zeros((axes.shape[1],) * 2)
    shifts = shifts @ axes
    shifts = shifts - np.median(shifts, axis=0)
    norms = np.linalg.norm(shifts, axis=1, keepdims=True) + 1e-12
    shifts = shifts * np.minimum(1, 1.5 * np.median(norms) / norms)
    # An event already contains background, so adding as much again has half the effect of replacing it.
    return 2 * shifts.T @ shifts / len(shifts)


def _fit_metric(components: Array, noise: Array) -> Array:
    """Return a linear map that whitens `noise` plus the covariance of the differences between neighbours."""
    event_count, component_count = components.shape
    if event_count < _MIN_EVENTS_FOR_METRIC:
        return np.eye(component_count)
    total = components.T @ components / event_count
    min_ridge = 1e-4 * components.var() + 1e-12

    def solve_discriminant(within: Array) -> Array:
        ridge = 0.1 * np.mean(np.diag(within)) + min_ridge
        ratios, directions = eigh(total, within + ridge * np.eye(component_count))
        return directions * np.sqrt(np.maximum(1 - 0.5 / np.maximum(ratios, 1e-9), 1e-4))

    deviations = components.std(axis=0)
    metric = solve_discriminant(noise + np.diag(0.1 * deviations * deviations.mean()))
    for _ in range(2):
        _, neighbours = find_neighbours(normalize_rows(components @ metric), _METRIC_NEIGHBOURS)
        differences = (components[:, None] - components[neighbours]).reshape(-1, component_count)
        metric = solve_discriminant(differences.T @ differences / len(differences) + noise)
    return metric


def _measure_tendency(values: Array, shifts: Array | None, seed: int) -> float:
    """Return how much more clustered `values` is than a Gaussian reference with the same covariance."""
    _, axes, components = fit_pca(values, seed)
    noise = _estimate_background_covariance(shifts, axes)
    reference = np.random.default_rng(seed).normal(size=components.shape) * components.std(axis=0)
    observed, expected = (
        _measure_compactness(normalize_rows(data @ _fit_metric(data, noise))) for data in (components, reference)
    )
    return max(observed - expected, 0.5 if is_bimodal(components) else 0.0)


def _measure_compactness(points: Array) -> float:
    """Return a score that is high if neighbours are close and a random walk on their graph mixes slowly."""
    count = len(points)
    distances, neighbours = find_neighbours(points)
    affinities = compute_affinities(points, neighbours)
    eigenvalues = eigh(affinities, eigvals_only=True, subset_by_index=[count - 8, count - 2])
    # A small graph is disconnected by chance, so its eigenvalues get less weight.
    return float(-np.log(distances.mean() + 1e-3) - min(1, count / 100) * np.log(1.02 - eigenvalues).mean())
