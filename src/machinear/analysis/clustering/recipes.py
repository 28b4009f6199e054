"""The methods of `discover`, by name."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from sklearn.decomposition import PCA

from machinear.analysis.clustering.autoencoder import fit_code_embedding, fit_image_descriptor
from machinear.analysis.clustering.descriptors import fit_descriptor
from machinear.analysis.clustering.embedding import Embedding, Sample, fit_embedding
from machinear.analysis.clustering.partition import Partitioner, prepare_cosine_kmeans, prepare_spectral
from machinear.core import Array
from machinear.features.base import Extractor
from machinear.features.robot import compute_statistics

ENCODER = "encoder"
"""The name of a pretrained encoder's feature set."""

_STATISTICS = "statistics"
_EXPLAINED_VARIANCE = 0.95  # As in the robot actuation paper.


class Descriptor(Protocol):
    """Maps an event, shape ``(pieces, samples)`` at `rate_hz`, to a vector for each feature set, or each of `sets`."""

    @property
    def rate_hz(self) -> int: ...

    def narrow_band_hz(self) -> tuple[float, float] | None: ...

    def __call__(self, event: Array, duration_s: float, sets: Collection[str] | None = None) -> dict[str, Array]: ...


@dataclass(frozen=True, slots=True)
class ClusteringRecipe:
    """The three stages of clustering.

    Attributes:
        tune: Fits a descriptor to some events, background of the same shapes (or none), and their sample rate.
        embed: Fits an embedding to a sample of features, given a seed.
        partitioner: Divides the embedded points into clusters.
        uses_background: Whether the gaps before events are read.
    """

    tune: Callable[[Sequence[Array], Sequence[Array], int], Descriptor]
    embed: Callable[[Sample, int], Embedding]
    partitioner: Partitioner
    uses_background: bool = True

    def with_encoder(self, encoder: Extractor) -> ClusteringRecipe:
        """Return this recipe with the embedding of `encoder` as one more feature set."""
        return replace(self, tune=lambda *arguments: _EncoderDescriptor(self.tune(*arguments), encoder))


@dataclass(frozen=True, slots=True)
class _EncoderDescriptor:
    base: Descriptor
    encoder: Extractor

    @property
    def rate_hz(self) -> int:
        return self.base.rate_hz

    def narrow_band_hz(self) -> tuple[float, float] | None:
        return self.base.narrow_band_hz()

    def __call__(self, event: Array, duration_s: float, sets: Collection[str] | None = None) -> dict[str, Array]:
        features = self.base(event, duration_s, sets)
        if sets is None or ENCODER in sets:
            features[ENCODER] = self.encoder(event, self.rate_hz).mean(axis=0)
        return features


@dataclass(frozen=True, slots=True)
class _StatisticsDescriptor:
    """The robot actuation paper's 14 statistics."""

    rate_hz: int

    def narrow_band_hz(self) -> None:
        return None

    def __call__(self, event: Array, duration_s: float, sets: Collection[str] | None = None) -> dict[str, Array]:
        return {_STATISTICS: compute_statistics(event.ravel(), self.rate_hz)}


def _fit_statistics_embedding(sample: Sample, seed: int) -> Embedding:
    """Standardize the statistics, and keep the principal components that explain 95% of their variance."""
    values = sample.events[_STATISTICS]
    scales = 1 / np.maximum(values.std(axis=0), 1e-6 * np.abs(values).max(axis=0) + 1e-30)
    with np.errstate(invalid="ignore", divide="ignore"):  # Identical events have no variance to explain.
        pca = PCA(svd_solver="full").fit(values * scales)
    cumulative = np.cumsum(pca.singular_values_**2)
    count = int(np.searchsorted(cumulative, _EXPLAINED_VARIANCE * cumulative[-1])) + 1
    return Embedding(
        weights={_STATISTICS: 1.0},
        join=lambda features: features[_STATISTICS] * scales,
        centre=pca.mean_,
        axes=pca.components_[:count].T,
        metric=np.eye(count),
        fit_metric=lambda _: np.eye(count),
    )


RECIPES = {
    "default": ClusteringRecipe(fit_descriptor, fit_embedding, prepare_spectral),
    "robot-kmeans": ClusteringRecipe(
        lambda events, backgrounds, rate_hz: _StatisticsDescriptor(rate_hz),
        _fit_statistics_embedding,
        prepare_cosine_kmeans,
        uses_background=False,
    ),
    "robot-autoencoder": ClusteringRecipe(fit_image_descriptor, fit_code_embedding, prepare_cosine_kmeans),
}
