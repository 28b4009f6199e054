"""The classifier's heads, which map features to logits, and the auxiliary heads that revise the main one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from machinear.core import Array, Context
from machinear.features.spectral import SpectralFeatures, compute_band_centers
from machinear.runtime.archive import require
from machinear.runtime.numerics import compute_squared_distances, softmax

_BROAD_BAND_COUNT = 8  # Few enough that a full covariance matrix can be estimated from tens of pieces.
BROAD_LEVEL_COUNT = 3 * (2 * _BROAD_BAND_COUNT - 1)  # The columns of `compute_broad_levels`' second result.
_MIN_PROBABILITY = 1e-12  # Keeps logarithms finite.


@dataclass(frozen=True, eq=False)
class LevelGuard:
    """Model format 1's `GainAllowance`.

    If the mean of the columns ``[start, stop)`` is outside ``[low_db, high_db]``, a level-invariant head applies.
    """

    tag: ClassVar[str] = "LevelGuard"
    start: int
    stop: int
    low_db: float
    high_db: float
    weights: Array
    biases: Array

    def __call__(self, values: Array, logits: Array) -> Array:
        levels_db = values[:, self.start : self.stop].mean(axis=1, keepdims=True)
        in_range = (self.low_db <= levels_db) & (levels_db <= self.high_db)
        return np.where(in_range, logits, values @ self.weights + self.biases)


@dataclass(frozen=True, eq=False)
class GainAllowance:
    """Bounds the evidence from overall level, because the gain or the microphone distance may have changed.

    A discriminant penalises each class by the square of the gain that would fit it. This cancels the part of the
    penalty beyond `limit_db`, so if no class fits the level, the other features decide.

    Attributes:
        weights: ``(features,)``. With `biases`, ``(classes,)``, they give that gain in dB.
        spread_db: The within-class standard deviation of that gain.
    """

    tag: ClassVar[str] = "GainAllowance"
    weights: Array
    biases: Array
    spread_db: float
    limit_db: float

    def __call__(self, values: Array, logits: Array) -> Array:
        gains_db = (values @ self.weights)[:, None] + self.biases
        return logits + np.maximum(gains_db**2 - self.limit_db**2, 0) / (2 * self.spread_db**2)


@dataclass(frozen=True, eq=False)
class Dense:
    """Maps ``(pieces, features)`` to logits: a linear model, or several layers with sigmoids between them."""

    tag: ClassVar[str] = "Dense"
    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    guard: GainAllowance | LevelGuard | None = None

    def __post_init__(self) -> None:
        layers = zip(self.weights, self.biases, strict=True)
        require(
            self.weights and all(weight.ndim == 2 and bias.shape == weight.shape[1:] for weight, bias in layers),
            "each dense layer needs a weight matrix and one bias for each of its columns",
        )

    @classmethod
    def from_standardized(cls, mean: Array, scale: Array, weights: list[Array], biases: list[Array]) -> Self:
        """Convert layers that were fitted to ``(features - mean) / scale`` to layers for the raw features.

        A single output, the log-odds of the second of two classes, becomes two logits.
        """
        weights = [weights[0] / scale[:, None], *weights[1:]]
        biases = [biases[0] - mean @ weights[0], *biases[1:]]
        if weights[-1].shape[1] == 1:
            weights[-1] = weights[-1] * [-0.5, 0.5]
            biases[-1] = biases[-1] * [-0.5, 0.5]
        return cls(tuple(weights), tuple(biases))

    def __call__(self, values: Array) -> Array:
        outputs = values @ self.weights[0] + self.biases[0]
        for weight, bias in zip(self.weights[1:], self.biases[1:]):
            outputs = (0.5 + 0.5 * np.tanh(outputs / 2)) @ weight + bias
        return self.guard(values, outputs) if self.guard else outputs


@dataclass(frozen=True, eq=False)
class PosteriorHead:
    """Returns the log posterior predictive probabilities of a Bayesian softmax regression.

    Attributes:
        weights: Posterior draws, ``(draws, features, classes)``.
        biases: ``(draws, classes)``.
    """

    tag: ClassVar[str] = "PosteriorHead"
    weights: Array
    biases: Array

    def __call__(self, values: Array) -> Array:
        return np.log(softmax(values @ self.weights + self.biases[:, None]).mean(axis=0) + _MIN_PROBABILITY)


def compute_broad_levels(levels_db: Array) -> tuple[Array, Array]:
    """Summarise the `level` view, ``(pieces, bands)``, in broad bands that overlap by half.

    Returns:
        Each broad band's power; and those powers, medians and maxima side by side. All are in dB.
    """
    edges = np.linspace(0, levels_db.shape[1], 2 * _BROAD_BAND_COUNT + 1).astype(int)
    bands = [levels_db[:, start : max(stop, start + 1)].astype(float) for start, stop in zip(edges, edges[2:])]
    powers_db = np.column_stack([10 * np.log10(np.mean(10 ** (band / 10), axis=1)) for band in bands])
    medians_db = [np.median(band, axis=1) for band in bands]
    return powers_db, np.column_stack([powers_db, *medians_db, *(band.max(axis=1) for band in bands)])


@dataclass(frozen=True, eq=False)
class RegimeMixture:
    """A mixture of linear heads on broad levels, one for each regime, such as stable and chattering cuts.

    It suits ordinal classes whose signature differs between regimes. It depends on absolute level, so it applies
    only to pieces with a mean level from `low_db` to `high_db`.

    Attributes:
        centers: Each regime's broad band powers, ``(regimes, bands)``.
        variance: The mean squared distance of a piece from its regime's centre.
    """

    tag: ClassVar[str] = "Regimes"
    stored_names: ClassVar = {"centers": "centres", "variance": "spread"}
    centers: Array
    variance: float
    heads: tuple[Dense, ...]
    low_db: float
    high_db: float

    def is_applicable(self, views: SpectralFeatures, values: Array, contexts: Sequence[Context]) -> Array:
        levels_db = values[:, views.columns["level"]].mean(axis=1)
        return (self.low_db <= levels_db) & (levels_db <= self.high_db)

    def compute_responsibilities(self, powers_db: Array) -> Array:
        """Return each regime's weight for each piece, ``(pieces, regimes)``."""
        return softmax(-compute_squared_distances(powers_db, self.centers) / self.variance)

    def __call__(self, views: SpectralFeatures, values: Array, contexts: Sequence[Context]) -> Array:
        powers_db, levels_db = compute_broad_levels(values[:, views.columns["level"]])
        components = zip(self.compute_responsibilities(powers_db).T, self.heads, strict=True)
        probabilities = sum(weights[:, None] * softmax(head(levels_db)) for weights, head in components)
        return np.log(probabilities + _MIN_PROBABILITY)


def compute_order_views(views: SpectralFeatures, values: Array, contexts: Sequence[Context], rpm: float) -> Array:
    """Return the narrow-band views rescaled to the speed `rpm`, so that each shaft order has a fixed column."""
    ratios = np.array([(context.rpm or rpm) / rpm for context in contexts])[:, None]
    rescaled = []
    for name, edges, scales in (
        ("lines", views.lines_hz, ratios),
        ("detail", views.fine_hz, ratios),
        ("harmonics", views.periods_s, 1 / ratios),
    ):
        grid = compute_band_centers(edges)
        rows = values[:, views.columns[name]]
        rescaled.append([np.interp(points, grid, row) for points, row in zip(scales * grid, rows)])
    return np.hstack(rescaled, dtype=np.float32)


def get_state_key(context: Context) -> str:
    """Return the state in the form that models store: case-folded, and "" if unknown."""
    return (context.state or "").casefold()


@dataclass(frozen=True, eq=False)
class ContextHead:
    """Linear heads that are conditioned on the machine's speed and state.

    Attributes:
        rpm: The reference speed of the order views that follow the other features, or None if there are none.
        heads: One for each of `states`, and a last one for an unknown state.
    """

    tag: ClassVar[str] = "InContext"
    rpm: float | None
    states: tuple[str, ...]
    heads: tuple[Dense, ...]

    def __post_init__(self) -> None:
        require(len(self.heads) == len(self.states) + 1, "a context head needs one more head than it has states")

    def is_applicable(self, views: SpectralFeatures, values: Array, contexts: Sequence[Context]) -> Array:
        if self.rpm:
            return np.array([bool(context.rpm) for context in contexts], bool)
        return np.array([get_state_key(context) in self.states for context in contexts], bool)

    def __call__(self, views: SpectralFeatures, values: Array, contexts: Sequence[Context]) -> Array:
        if self.rpm:
            values = np.hstack([values, compute_order_views(views, values, contexts, self.rpm)])
        logits = self.heads[-1](values)
        states = np.array([get_state_key(context) for context in contexts])
        for state, head in zip(self.states, self.heads):
            mask = states == state
            if mask.any():
                logits[mask] = head(values[mask])
        return logits


@dataclass(frozen=True, eq=False)
class AuxiliaryHead:
    """A head whose calibrated probabilities are blended with `weight` into the earlier ones, where it applies."""

    tag: ClassVar[str] = "Opinion"
    head: RegimeMixture | ContextHead
    temperature: float
    weight: float

    def __post_init__(self) -> None:
        require(
            self.temperature > 0 and 0 <= self.weight <= 1,
            f"an auxiliary head needs temperature > 0 and weight in [0, 1], got {self.temperature} and {self.weight}",
        )

    def blend_probabilities(
        self, probabilities: Array, views: SpectralFeatures, values: Array, contexts: Sequence[Context]
    ) -> Array:
        weights = self.weight * self.head.is_applicable(views, values, contexts)[:, None]
        if not weights.any():
            return probabilities
        logits = self.head(views, values, contexts)
        return probabilities + weights * (softmax(logits / self.temperature) - probabilities)
