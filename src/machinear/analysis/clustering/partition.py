"""Partitioning of points, selection of the cluster count, and outlier detection."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigh
from sklearn.cluster import KMeans
from sklearn.cluster._spectral import (
    cluster_qr,
)  # `SpectralClustering` would recompute the eigenvectors for each count.
from sklearn.metrics import pairwise_distances, silhouette_score
from sklearn.neighbors import NearestNeighbors

from machinear.analysis.clustering.embedding import (
    Embedding,
    compute_affinities,
    find_neighbours,
    is_bimodal,
    normalize_rows,
)
from machinear.core import Array

_MAX_AUTOMATIC_COUNT = 30  # More clusters are too many to review by ear.
_MAX_COUNTING_EVENTS = 800  # Enough to choose the count; the cost is cubic.
_MIN_CLUSTER_SIZE = 5  # Fewer similar events are outliers.
_MAX_OUTLIER_FRACTION = 0.02  # More would be a cluster that was missed.
_MIN_OUTLIER_FACTOR = 2.5  # Relative to the neighbours' own distances.
_KMEANS_RESTARTS = 5
_MAX_REFERENCES = 4  # Small samples average several Gaussian reference sets.
_EARLY_STOPPING_COUNTS = 6  # The search stops after this many consecutive poor counts.
_CLUSTER_PENALTY = 0.0015  # Silhouette for each cluster, since a repeating background makes many tiny ones.
_BIMODAL_MARGIN = 0.2  # The silhouette lead with which two modes override the best gain.
_MAX_COARSE_COUNT = 4  # A best count up to this may be families of finer clusters.
_SECOND_PEAK_FRACTION = 0.7  # Of the best gain; a later peak must reach it.
_MIN_PEAK_RATIO = 1.15  # A later peak must exceed the preceding minimum by this factor.
_TIE_TOLERANCE = 0.01  # Of gain; a tie goes to the lower count.
_MIN_SEPARATION = 4.6  # In standard deviations. The halves of one Gaussian are 2.7 apart.
_MIN_RELATIVE_DISTANCE = 0.1  # Between separated clusters, relative to the total standard deviation.
_CHANCE_SEPARATION_EVENTS = 32  # Scales the distance that a cut through few events reaches by chance.


@dataclass(frozen=True, slots=True, eq=False)
class Partition:
    """Assigns each point to the nearest of `centres`, after multiplying it by `metric`."""

    metric: Array
    centres: Array

    def __call__(self, points: Array) -> Array:
        return np.argmax(points @ (self.metric @ self.centres.T) - np.square(self.centres).sum(axis=1) / 2, axis=1)

    def compute_distances(self, points: Array) -> Array:
        """Return each point's distance from the centre of its cluster."""
        return np.linalg.norm(points @ self.metric - self.centres[self(points)], axis=1)


type Partitioner = Callable[[Array, int, int], Callable[[int], Partition]]
"""Takes unit vectors, the maximum cluster count and a seed, and returns a function of the cluster count."""


def prepare_spectral(points: Array, max_count: int, seed: int) -> Callable[[int], Partition]:
    """A `Partitioner`: spectral clustering (Damle et al., 2019), refined by linear discriminant analysis."""
    affinities = compute_affinities(points, find_neighbours(points)[1])
    eigenvectors = eigh(affinities, subset_by_index=[len(points) - max_count, len(points) - 1])[1][:, ::-1]

    def fit_partition(count: int) -> Partition:
        labels = cluster_qr(eigenvectors[:, :count])
        partition = _fit_discriminant(points, labels)
        new_labels = partition(points)
        for _ in range(4):
            if np.array_equal(new_labels, labels):
                break
            labels = new_labels
            refined = _fit_discriminant(points, labels)
            new_labels = refined(points)
            if len(np.unique(new_labels)) < count:
                break
            partition = refined
        return partition

    return fit_partition


def prepare_cosine_kmeans(points: Array, max_count: int, seed: int) -> Callable[[int], Partition]:
    """A `Partitioner`: k-means on unit vectors, with unit centres, so that assignment is by cosine distance."""
    distinct_count = len(np.unique(points.round(6), axis=0))

    def fit_partition(count: int) -> Partition:
        kmeans = KMeans(min(count, distinct_count), n_init=_KMEANS_RESTARTS, random_state=seed % 2**32).fit(points)
        return Partition(np.eye(points.shape[1]), normalize_rows(kmeans.cluster_centers_))

    return fit_partition


def _fit_discriminant(points: Array, labels: Array) -> Partition:
    labels = np.unique(labels, return_inverse=True)[1]
    one_hot = np.eye(labels.max() + 1)[labels]
    means = one_hot.T @ points / one_hot.sum(axis=0)[:, None]
    residuals = points - means[labels]
    within = residuals.T @ residuals / len(points)
    within += (0.3 * np.mean(np.diag(within)) + 1e-6) * np.eye(len(within))
    metric = np.linalg.cholesky(np.linalg.inv(within))
    return Partition(metric, means @ metric)


def choose_cluster_count(partitioner: Partitioner, embedding: Embedding, coordinates: Array, seed: int) -> int:
    """Return the count whose silhouette most exceeds that of a Gaussian reference, or 1 if none clearly does.

    This is the gap statistic (Tibshirani et al., 2001) applied to the silhouette, which favours a few coarse
    clusters. A higher count therefore wins if it is a comparable second peak, or if all its clusters are separated.
    """
    rng = np.random.default_rng(seed)
    components = rng.permutation(coordinates)[:_MAX_COUNTING_EVENTS, :-1]
    deviations = components.std(axis=0)
    max_count = min(_MAX_AUTOMATIC_COUNT, len(components) // 3)
    if max_count < 2 or deviations.max() < 0.01:
        return 1
    counts = np.arange(2, max_count + 1)
    labelings, silhouettes = _score_counts(partitioner, components @ embedding.metric, counts, seed)
    counts = counts[: len(silhouettes)]
    reference_counts = np.unique(np.geomspace(2, counts[-1], 5).round().astype(int))
    references = rng.normal(size=(min(_MAX_REFERENCES, 1 + 200 // len(components)), *components.shape)) * deviations
    expected = [
        _score_counts(partitioner, data @ embedding.fit_metric(data), reference_counts, seed)[1] for data in references
    ]
    gains = silhouettes - np.interp(counts, reference_counts, np.mean(expected, axis=0)) - _CLUSTER_PENALTY * counts
    min_gain = 0.05 + 0.6 / np.sqrt(len(components))
    is_significant = gains.max() >= min_gain
    prefers_two = not is_significant or silhouettes[0] > silhouettes[gains.argmax()] + _BIMODAL_MARGIN
    if prefers_two and is_bimodal(components):
        best = 0
    elif is_significant:
        best = _select_peak(gains, min_gain)
    else:
        return 1
    separated = [index for index in range(best + 1, len(counts)) if _are_separated(components, labelings[index])]
    return int(counts[next((index for index in separated if index + 1 not in separated), best)])


def _select_peak(gains: Array, min_gain: float) -> int:
    """Return the index of the highest gain or, if that is a coarse count, of a comparable later peak."""
    best = int(gains.argmax())
    threshold = max(min_gain, _SECOND_PEAK_FRACTION * gains[best])
    peaks = [
        index
        for index in range(best + 2, len(gains))
        if gains[index] > max(threshold, gains[index - 1], _MIN_PEAK_RATIO * gains[best:index].min())
    ]
    if not peaks or best + 2 > _MAX_COARSE_COUNT:
        return best
    return next(index for index in peaks if gains[index] > gains[peaks].max() - _TIE_TOLERANCE)


def _score_counts(partitioner: Partitioner, points: Array, counts: Array, seed: int) -> tuple[list[Array], list[float]]:
    """Return the labels and the silhouette for each count, until the silhouette stays far below its maximum."""
    points = normalize_rows(points)
    fit_partition = partitioner(points, counts.max(), seed)
    distances = pairwise_distances(points.astype(np.float32))
    labelings = []
    silhouettes: list[float] = []
    for count in counts:
        labels = fit_partition(count)(points)
        labelings.append(labels)
        silhouettes.append(silhouette_score(distances, labels, metric="precomputed") if np.ptp(labels) else 0.0)
        if max(silhouettes[-_EARLY_STOPPING_COUNTS:]) < _SECOND_PEAK_FRACTION * max(silhouettes):
            break
    return labelings, silhouettes


def _are_separated(components: Array, labels: Array) -> bool:
    """Return whether every cluster is `_MIN_SEPARATION` standard deviations from its nearest cluster."""
    clusters = [components[labels == label] for label in np.unique(labels)]
    if len(clusters) < 2 or min(map(len, clusters)) < _MIN_CLUSTER_SIZE:
        return False
    means = np.array([cluster.mean(axis=0) for cluster in clusters])
    min_squared_distance = _MIN_RELATIVE_DISTANCE**2 * components.var(axis=0).sum()
    for cluster, mean in zip(clusters, means):
        nearest = np.argsort(np.linalg.norm(means - mean, axis=1))[1]
        offset = means[nearest] - mean
        residuals = np.concatenate([cluster - mean, clusters[nearest] - means[nearest]])
        chance = _CHANCE_SEPARATION_EVENTS * residuals.var(axis=0).sum() / len(residuals)
        if offset @ offset <= max(_MIN_SEPARATION * (residuals @ offset).std(), chance, min_squared_distance):
            return False
    return True


class OutlierDetector:
    """Flags events that are much further from their neighbours than those are from theirs.

    It is a robust form of the local outlier factor (Breunig et al., 2000), and flags at most 2% of its training events.

    Attributes:
        training_scores: The score of each training event.
    """

    def __init__(self, coordinates: Array) -> None:
        neighbour_count = min(len(coordinates), int(np.clip(len(coordinates) // 25, 2, _MIN_CLUSTER_SIZE)) + 1)
        self._index = NearestNeighbors(n_neighbors=neighbour_count, algorithm="brute").fit(coordinates[:, :-1])
        self._radii, neighbours = self._measure_radii(coordinates)
        self._min_radius = max(np.median(self._radii), 0.05 * np.linalg.norm(coordinates.std(axis=0)) + 1e-9)
        factors = self._compute_factors(self._radii, neighbours)
        self._threshold = np.inf
        if len(factors) >= 4 * _MIN_CLUSTER_SIZE:
            max_inlier_factor = np.sort(factors)[::-1][max(1, int(_MAX_OUTLIER_FRACTION * len(factors)))]
            self._threshold = max(_MIN_OUTLIER_FACTOR, float(max_inlier_factor) * (1 + 1e-6))
        self.training_scores = factors * (factors > self._threshold)

    def __call__(self, coordinates: Array) -> Array:
        """Return 0 for an inlier, and the outlier factor for an outlier."""
        factors = self._compute_factors(*self._measure_radii(coordinates))
        return factors * (factors > self._threshold)

    def _measure_radii(self, coordinates: Array) -> tuple[Array, Array]:
        """Return the distance to each event's last neighbour, including the PCA residual, and the neighbours."""
        distances, neighbours = self._index.kneighbors(coordinates[:, :-1])
        return np.hypot(distances[:, -1], coordinates[:, -1]), neighbours

    def _compute_factors(self, radii: Array, neighbours: Array) -> Array:
        return radii / np.maximum(np.median(self._radii[neighbours], axis=1), self._min_radius)
