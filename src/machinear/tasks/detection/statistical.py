"""The statistical scorer: whitened nearest-neighbour distances in sub-bands, normalised by local density.

Each view of the features is divided into sub-bands, and each sub-band finds its own nearest entry, so background noise
in one sub-band does not spoil the match in another. Distances are whitened by the shrunk covariance of the differences
between neighbours, which learns the directions in which the background moves a piece.

References:
    Ledoit and Wolf, "A well-conditioned estimator for large-dimensional covariance matrices", 2004.
    Breunig, Kriegel, Ng and Sander, "LOF: identifying density-based local outliers", 2000.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np

from machinear.core import Array
from machinear.features.spectral import compute_band_centers
from machinear.runtime.archive import require
from machinear.tasks.detection.calibration import DEFAULT_FALSE_ALARM_RATE, estimate_threshold
from machinear.tasks.detection.features import FeatureBlocks, SteadyFeatures
from machinear.tasks.detection.memory_bank import MemoryBank, select_evenly

type BlockName = Literal["tones", "power", "loud", "pattern"]

MIN_DURATION_S = 300.0  # With less training sound the comparator alone is better.
_RELIABLE_DURATION_S = 2400.0  # This much sound samples the normal variation, and needs no simulated margin.
_SUB_BAND_COUNTS: dict[BlockName, int] = {"tones": 16, "power": 3, "loud": 4, "pattern": 1}
_COVARIANCE_NEIGHBORS = 4
_DENSITY_NEIGHBORS = 2
_MIN_DENSITY_FRACTION = 0.25  # Of the median, so that duplicates do not make a neighbourhood infinitely dense.
_MIN_VARIANCE = 0.01  # dB², the resolution of float16 entries.
_MIN_SCALE = 0.02  # Of a log distance.
_POOLING_SHARPNESS = 0.3  # Between the mean (0) and the maximum of the sub-bands' z-scores: a fault fills only some.
_CREST_RANGE_DB = (5.0, 11.0)  # Mean power over mean level, from steady to impulsive. Gaussian noise has 2.5 dB.
_NUISANCE_SPEED_RATIO = 1.02
_NUISANCE_RIPPLE_DB = 1.5  # The comb filtering of a changed room.
_NUISANCE_QUANTILE = 0.9
_NUISANCE_PIECE_COUNT = 200
_MEDIAN_SCORE = 0.5
_EXCLUDED = np.float32(1e9)
_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False)
class View:
    """One block of the features, divided into sub-bands.

    Attributes:
        block: The name of the block in `FeatureBlocks`.
        center: The mean of the training pieces, shape ``(columns,)``.
        whitening: Shape ``(sub-bands, columns, dimensions)``: selects and whitens each sub-band.
        density: Shape ``(sub-bands, entries)``: each entry's mean squared distance to its nearest entries.
        medians: The median of each sub-band's log distance on held-out sound.
        scales: Its standard deviation.
        weight: The weight of the view's pooled z-score.
    """

    tag: ClassVar[str] = "StatisticalView"
    block: BlockName
    center: Array
    whitening: Array
    density: Array
    medians: Array
    scales: Array
    weight: float

    def __post_init__(self) -> None:
        require((self.density > 0).all() and (self.scales > 0).all(), "a view's density and scales must be positive")

    def whiten(self, blocks: FeatureBlocks) -> Array:
        """Return ``(sub-bands, pieces, dimensions)``."""
        return (_select_view(blocks, self.block) - self.center) @ self.whitening

    def pool(self, z_scores: Array) -> Array:
        """Return the soft maximum of ``(sub-bands, pieces)`` over the sub-bands."""
        return (np.logaddexp.reduce(_POOLING_SHARPNESS * z_scores) - np.log(len(z_scores))) / _POOLING_SHARPNESS


class Deviation(NamedTuple):
    """The largest difference of a piece from its nearest entry: the block, the column in it, and the size."""

    block: BlockName
    column: int
    difference_db: float


@dataclass(frozen=True, eq=False)
class StatisticalScorer:
    """The fitted parameters. The entries themselves are those of the detector's `MemoryBank`.

    Attributes:
        median: The median of the weighted sum of the views on held-out sound.
        threshold: The sum at which the score is 1.
        reliability: From 0 to 1: how well the training sound samples the normal variation.
        impulsiveness: From 0 for a steady machine to 1 for one whose sound lies in its loud frames.
    """

    tag: ClassVar[str] = "StatisticalScorer"
    views: tuple[View, ...]
    median: float
    threshold: float
    reliability: float
    impulsiveness: float

    def __post_init__(self) -> None:
        require(self.views and self.threshold > self.median, "the scorer needs views and a threshold above its median")

    @classmethod
    def fit(cls, memory: MemoryBank, folds: Array, duration_s: float, false_alarm_rate: float) -> Self:
        """Fit to the entries of `memory`.

        Args:
            memory: The normal pieces.
            folds: The fold of each entry. Distances are measured only between folds.
            duration_s: The duration of all training sound.
            false_alarm_rate: The fraction of held-out pieces that may exceed the threshold.
        """
        blocks = memory.blocks
        crest_db = np.median((blocks.power - blocks.mean).max(axis=1))
        impulsiveness = float(np.interp(crest_db, _CREST_RANGE_DB, (0, 1)))
        # The quiet frames of an impulsive machine hold only background, and so do the loud frames of a steady one.
        weights: dict[BlockName, float] = {
            "tones": 1 - impulsiveness,
            "power": 1.0,
            "loud": impulsiveness,
            "pattern": impulsiveness,
        }
        fitted = [_fit_view(blocks, block, weight, folds) for block, weight in weights.items() if weight > 0]
        sums = np.sum([view.weight * pooled for view, pooled in fitted], axis=0)
        median, scale = map(float, _estimate_location_and_scale(sums))
        # The highest-scoring pieces are the permitted false alarms, so they do not raise the threshold.
        inliers = np.sort(sums)[: len(sums) - round(len(sums) * min(false_alarm_rate, DEFAULT_FALSE_ALARM_RATE))]
        # Held-out pieces share their takes with the entries, so a tail lighter than Gaussian is not believed.
        min_effect = max(NormalDist().inv_cdf(1 - false_alarm_rate) * scale, _MIN_SCALE)
        threshold = max(estimate_threshold(inliers, false_alarm_rate), median + min_effect)
        reliability = float(np.interp(np.log(duration_s), np.log([MIN_DURATION_S, _RELIABLE_DURATION_S]), (0, 1)))
        scorer = cls(tuple(view for view, _ in fitted), median, threshold, reliability, impulsiveness)
        if reliability == 1:
            return scorer
        sample = select_evenly(len(memory), _NUISANCE_PIECE_COUNT)
        perturbed = _simulate_nuisances(memory.features, memory.values[sample])
        nuisance_sums = StatisticalIndex(scorer, memory).compute_sums(perturbed, folds[sample, None] != folds)
        margin = max(0.0, float(np.quantile(nuisance_sums, _NUISANCE_QUANTILE)) - threshold)
        return replace(scorer, threshold=threshold + (1 - reliability) * margin)

    def extend(self, memory: MemoryBank, new_folds: Array) -> Self:
        """Return the scorer for `memory`, whose last entries are new and have the folds `new_folds`."""
        new_count = len(new_folds)
        is_held_out = new_folds[:, None] != np.r_[np.full(len(memory) - new_count, -1), new_folds]
        views = []
        for view in self.views:
            points = view.whiten(memory.blocks)
            distances = (_compute_distances(band[-new_count:], band, is_held_out) for band in points)
            # Too few new pieces would otherwise make a sparse neighbourhood that accepts any sound.
            density = np.stack([_select_nearest(band).mean(axis=1) for band in distances])
            density = density.clip(view.density.min(axis=1, keepdims=True), view.density.max(axis=1, keepdims=True))
            views.append(replace(view, density=np.hstack([view.density, density])))
        return replace(self, views=tuple(views))


@dataclass(frozen=True, eq=False)
class StatisticalIndex:
    """A `StatisticalScorer` with the whitened entries of `memory`, ready to score pieces."""

    scorer: StatisticalScorer
    memory: MemoryBank

    @cached_property
    def _entry_terms(self) -> list[Array]:
        """For each view, ``(sub-bands, dimensions + 2, entries)``: one product gives the normalised distances."""
        terms = []
        for view in self.scorer.views:
            points = view.whiten(self.memory.blocks)
            expanded = _append_norms(-2 * points, np.ones(points.shape[:2]), np.vecdot(points, points))
            terms.append(np.ascontiguousarray((expanded / view.density[..., None]).swapaxes(1, 2), np.float32))
        return terms

    def compute_sums(self, values: Array, mask: Array | None = None) -> Array:
        """Return the weighted sum of the views for ``(pieces, columns)``, using the entries in `mask`."""
        sums = np.zeros(len(values))
        for start in range(0, len(values), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            blocks = self.memory.features.split_blocks(values[rows])
            batch_mask = mask if mask is None or mask.ndim == 1 else mask[rows]
            for view, terms in zip(self.scorer.views, self._entry_terms):
                distances = _compute_normalized_distances(view, terms, blocks, batch_mask)
                sums[rows] += view.weight * view.pool(_compute_z_scores(view, distances.min(axis=2)))
        return sums

    def compute_scores(self, values: Array, mask: Array | None, weights: Array) -> Array:
        """Return positive scores, 1 at the threshold. Each piece's excess over the median is scaled by `weights`."""
        scorer = self.scorer
        excess = (self.compute_sums(values, mask) - scorer.median) / (scorer.threshold - scorer.median)
        return np.where(
            excess > 0,
            _MEDIAN_SCORE + (1 - _MEDIAN_SCORE) * excess * weights,
            _MEDIAN_SCORE * np.exp(excess.clip(max=0)),
        )

    def find_deviation(self, values: Array, mask: Array | None) -> Deviation:
        """Return the deviation of one piece, ``(columns,)``, in the sub-band that adds most to its score."""
        blocks = self.memory.features.split_blocks(values[None])
        candidates = []
        for view, terms in zip(self.scorer.views, self._entry_terms):
            distances = _compute_normalized_distances(view, terms, blocks, mask)[:, 0]
            z_scores = _compute_z_scores(view, distances.min(axis=1, keepdims=True))
            band = int(z_scores.argmax())
            candidates.append((float(view.weight * view.pool(z_scores)[0]), view, band, distances[band].argmin()))
        _, view, band, entry = max(candidates, key=lambda candidate: candidate[0])
        nearest = self.memory.features.split_blocks(self.memory.values[[entry]])
        difference = (_select_view(blocks, view.block) - _select_view(nearest, view.block))[0]
        column = int(np.abs(difference * view.whitening[band].any(axis=1)).argmax())
        return Deviation(view.block, column, float(difference[column]))


def _simulate_nuisances(features: SteadyFeatures, values: Array) -> Array:
    """Return `values` after a small change of speed and of the room's frequency response."""
    generator = np.random.default_rng(0)
    ratios = _NUISANCE_SPEED_RATIO ** generator.choice([-1.0, 1.0], len(values))
    perturbed = values.copy()
    blocks = features.split_blocks(perturbed)
    grids = ((blocks.tones, features.cells_hz), (blocks.power, features.bands_hz), (blocks.loud, features.bands_hz))
    for block, edges_hz in grids:
        grid_hz = compute_band_centers(edges_hz)
        for levels, ratio in zip(block, ratios):
            levels[:] = np.interp(grid_hz / ratio, grid_hz, levels)
        block += generator.normal(0, _NUISANCE_RIPPLE_DB, block.shape)
    return perturbed


def _select_view(blocks: FeatureBlocks, block: BlockName) -> Array:
    """Return ``(pieces, columns)``. Levels have their mean removed, so the gain does not count."""
    values = getattr(blocks, block).reshape(len(blocks.steady), -1)
    return values if block == "pattern" else values - values.mean(axis=1, keepdims=True)


def _fit_view(blocks: FeatureBlocks, block: BlockName, weight: float, folds: Array) -> tuple[View, Array]:
    """Return a view whose weight standardises its pooled z-score, and that score for each held-out entry."""
    is_held_out = folds[:, None] != folds
    values = _select_view(blocks, block)
    center = values.mean(axis=0)
    values = values - center
    column_count = values.shape[1]
    edges = np.linspace(0, column_count, min(_SUB_BAND_COUNTS[block], column_count) + 1).round().astype(int)
    whitening = np.zeros((len(edges) - 1, column_count, np.diff(edges).max()), np.float32)
    densities = []
    log_distances = []
    for band, (start, stop) in enumerate(pairwise(edges)):
        points = values[:, start:stop]
        distances = _compute_distances(points, points, is_held_out)
        neighbors = np.argpartition(distances, _COVARIANCE_NEIGHBORS, axis=1)[:, :_COVARIANCE_NEIGHBORS]
        covariance = _estimate_covariance(points - points[neighbors].mean(axis=1))
        variances, axes = np.linalg.eigh(covariance)
        whitening[band, start:stop, : stop - start] = axes / np.sqrt(np.maximum(variances, _MIN_VARIANCE))
        points = values @ whitening[band]
        distances = _compute_distances(points, points, is_held_out)
        density, held_out_distances = _normalize_distances(distances, folds)
        densities.append(density)
        log_distances.append(np.log(held_out_distances) / 2)
    medians, scales = _estimate_location_and_scale(np.array(log_distances))
    view = View(block, center, whitening, np.array(densities), medians, scales, weight)
    pooled = view.pool((np.array(log_distances) - medians[:, None]) / scales[:, None])
    return replace(view, weight=weight / float(_estimate_location_and_scale(pooled)[1])), pooled


def _estimate_covariance(samples: Array) -> Array:
    """Return the Ledoit-Wolf covariance of centred ``(samples, columns)``. Importing scikit-learn's costs a second."""
    count, width = samples.shape
    covariance = samples.T @ samples / count
    target = np.trace(covariance) / width * np.eye(width)
    sampling_error = (np.square(np.vecdot(samples, samples)).mean() - np.square(covariance).sum()) / count
    shrinkage = min(1.0, sampling_error / max(np.square(covariance - target).sum(), 1e-12))
    return (1 - shrinkage) * covariance + shrinkage * target


def _normalize_distances(distances: Array, folds: Array) -> tuple[Array, Array]:
    """Return each entry's density, and its smallest normalised distance as a new piece would have it.

    A new piece has no part in the densities, so each fold is scored with densities that leave that fold out.
    """
    fold_masks = [folds == fold for fold in np.unique(folds)]
    nearest_by_fold = [_select_nearest(distances[:, mask]) for mask in fold_masks]
    density = _select_nearest(np.hstack(nearest_by_fold)).mean(axis=1)
    min_density = _MIN_DENSITY_FRACTION * np.median(density)
    held_out = np.empty(len(folds))
    for index, mask in enumerate(fold_masks):
        other_folds = np.hstack(nearest_by_fold[:index] + nearest_by_fold[index + 1 :])
        fold_density = np.maximum(_select_nearest(other_folds).mean(axis=1), min_density)
        held_out[mask] = (distances[mask] / fold_density).min(axis=1)
    return np.maximum(density, min_density), held_out


def _estimate_location_and_scale(values: Array) -> tuple[Array, Array]:
    """Return the median and a robust standard deviation over the last axis."""
    low, median, high = np.quantile(values, [0.16, 0.5, 0.84], axis=-1)
    return median, np.maximum((high - low) / 2, _MIN_SCALE)


def _compute_distances(queries: Array, entries: Array, mask: Array) -> Array:
    """Return squared distances ``(queries, entries)``, which are very large outside `mask`."""
    distances = np.vecdot(queries, queries)[:, None] + np.vecdot(entries, entries) - 2 * queries @ entries.T
    return np.where(mask, np.maximum(distances, 1e-6), _EXCLUDED)


def _select_nearest(distances: Array) -> Array:
    """Return the `_DENSITY_NEIGHBORS` smallest values of each row."""
    return np.partition(distances, min(_DENSITY_NEIGHBORS, distances.shape[1] - 1), axis=1)[:, :_DENSITY_NEIGHBORS]


def _append_norms(points: Array, first: Array, second: Array) -> Array:
    return np.concatenate([points, first[..., None], second[..., None]], axis=-1, dtype=np.float32)


def _compute_normalized_distances(view: View, entry_terms: Array, blocks: FeatureBlocks, mask: Array | None) -> Array:
    """Return ``(sub-bands, pieces, entries)``: squared distances divided by the entries' densities."""
    points = view.whiten(blocks)
    distances = _append_norms(points, np.vecdot(points, points), np.ones(points.shape[:2])) @ entry_terms
    return distances if mask is None else np.where(mask, distances, _EXCLUDED)


def _compute_z_scores(view: View, nearest_distances: Array) -> Array:
    return (np.log(np.maximum(nearest_distances, 1e-6)) / 2 - view.medians[:, None]) / view.scales[:, None]
