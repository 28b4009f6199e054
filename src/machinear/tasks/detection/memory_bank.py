"""The stored features of normal pieces, and the nearest-neighbour comparison with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from machinear.core import Array, Context
from machinear.runtime.archive import require
from machinear.tasks.detection.features import FeatureBlocks, SteadyFeatures, apply_max_filter, smooth_bands
from machinear.tasks.detection.residuals import Aligner, Neighborhood, Residuals, compute_prominence

SAME_SPEED = np.log(1.03)  # Log ratio. An induction motor's slip varies by this much.
_MAX_EXTRAPOLATION = np.log(1.15)  # Log ratio. Beyond it, a speed outside the learned range is new.
_SHORTLIST_SIZE = 16
_GAIN_COST = 0.04  # Distance per dB of gain, so that level only breaks ties.
_MIN_DISTANCE_DB = 0.05  # Keeps the weight of a duplicate finite.
_WEIGHT_EXPONENT = 4  # A neighbour at twice the nearest distance has a sixteenth of its weight.
_NORMAL_EXCESS_QUANTILE = 0.9
_WEIGHTING_MARGIN_DB = 1.0  # Level excess that does not yet reduce a band's weight.
_TRANSIENT_MARGIN_DB = 0.8  # Level excess that is chance, and not transient sound.
_EMBEDDING_DISCOUNT = 10.0  # Per dB of mean transient sound; encoders respond strongly to speech.
_EXCLUDED = np.float32(1e6)
_BATCH_SIZE = 64


class ContextCoverage(IntEnum):
    """The relation of a piece's speed and state to the learned ones."""

    KNOWN = 0
    INTERPOLATED = 1
    EXTRAPOLATED = 2
    NEW_SPEED = 3
    NEW_STATE = 4


class Comparison(NamedTuple):
    """For each piece: its residuals, its `ContextCoverage`, and the index of its nearest stored piece."""

    residuals: Residuals
    coverage: Array
    nearest: Array

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        residuals, coverage, nearest = zip(*batches)
        return cls(Residuals.concatenate(residuals), np.concatenate(coverage), np.concatenate(nearest))

    def select(self, index: Array) -> Comparison:
        return Comparison(self.residuals[index], self.coverage[index], self.nearest[index])


class _SearchIndex(NamedTuple):
    mean_spectrum: Array
    centered: Array  # (bands, entries)
    centered_squares: Array
    level_excess_db: Array  # (entries, 2, bands)
    normal_excess_db: Array  # (2, bands)
    prominences: Array  # (2, entries, cells)


@dataclass(frozen=True, eq=False)
class MemoryBank:
    """Features of normal pieces. A piece is compared only with its nearest, so a machine may have many states.

    Attributes:
        features: The extractor of the entries.
        entries: Shape ``(entries, columns)``: `features`, followed by an encoder's embedding if there is one.
        rpm: The speed of each entry, or 0 if unknown.
        state: The index of each entry's state in `states`, or -1.
        tier: The index of the calibration that applies near each entry. Low-variance states come first.
        tolerance: The divisor of scores near each entry. It exceeds 1 for adapted sound of high variance.
        neighbor_count: The number of nearest entries that are averaged into the expected sound.
    """

    tag: ClassVar[str] = "Memory"
    stored_names: ClassVar[dict[str, str]] = {"entries": "bank", "tolerance": "slack", "neighbor_count": "neighbours"}
    features: SteadyFeatures
    entries: Array
    rpm: Array
    state: Array
    states: tuple[str, ...]
    tier: Array
    tolerance: Array
    neighbor_count: int

    def __post_init__(self) -> None:
        shape = self.entries.shape
        require(
            len(shape) == 2 and shape[0] > 0 and shape[1] >= self.features.width,
            f"the memory bank must have rows of at least {self.features.width} columns, got shape {shape}",
        )
        require(
            all(column.shape == shape[:1] for column in (self.rpm, self.state, self.tier, self.tolerance)),
            f"rpm, state, tier and tolerance must each have {shape[0]} values",
        )
        require((self.tolerance > 0).all() and self.neighbor_count > 0, "tolerance and neighbor_count must be positive")

    def __len__(self) -> int:
        return len(self.entries)

    @classmethod
    def build(cls, features: SteadyFeatures, values: Array, contexts: Sequence[Context], neighbor_count: int) -> Self:
        """Return a bank of `values`, shape ``(pieces, columns)``, all in one tier."""
        states = {context.state.casefold(): context.state for context in contexts if context.state}
        state_indices = {key: index for index, key in enumerate(states)}
        return cls(
            features=features,
            entries=values.astype(np.float16),
            rpm=np.array([get_speed(context) for context in contexts]),
            state=np.array([state_indices.get((context.state or "").casefold(), -1) for context in contexts]),
            states=tuple(states.values()),
            tier=np.zeros(len(values), int),
            tolerance=np.ones(len(values)),
            neighbor_count=neighbor_count,
        )

    @cached_property
    def aligner(self) -> Aligner:
        return Aligner(self.features)

    @cached_property
    def values(self) -> Array:
        """The `entries` as float32."""
        return self.entries.astype(np.float32)

    @cached_property
    def blocks(self) -> FeatureBlocks:
        return self.features.split_blocks(self.values)

    @cached_property
    def _index(self) -> _SearchIndex:
        mean_spectrum = self.blocks.steady.mean(axis=0)
        centered = (self.blocks.steady - mean_spectrum).T.copy()
        excess_db = _compute_level_excess(self.blocks)
        normal_excess_db = np.quantile(excess_db, _NORMAL_EXCESS_QUANTILE, axis=0).astype(np.float32)
        prominences = np.stack([compute_prominence(self.blocks.tones), compute_prominence(self.blocks.held)])
        return _SearchIndex(mean_spectrum, centered, np.square(centered), excess_db, normal_excess_db, prominences)

    def get_contexts(self) -> list[Context]:
        states = [self.states[index] if index >= 0 else None for index in self.state]
        return [Context(rpm or None, state) for rpm, state in zip(self.rpm.tolist(), states)]

    def get_speeds(self, state: str | None) -> Array:
        """Return the learned speeds in rpm, of `state` if it is given."""
        return self.rpm[self.match_state(state) & (self.rpm > 0)]

    def match_state(self, state: str | None) -> Array:
        """Return the mask of entries that may be compared with a piece in `state`."""
        keys = [name.casefold() for name in self.states]
        if not (state and keys):
            return np.ones(len(self), bool)
        if state.casefold() not in keys:
            return np.zeros(len(self), bool)
        return (self.state == keys.index(state.casefold())) | (self.state < 0)

    def extend(self, values: Array, contexts: Sequence[Context]) -> Self:
        """Return a bank that also holds `values`. Their speed and state are stored only if this bank has any."""
        contexts = [
            Context(context.rpm if self.rpm.any() else None, context.state if self.states else None)
            for context in contexts
        ]
        extended = self.build(
            self.features, np.vstack([self.entries, values]), [*self.get_contexts(), *contexts], self.neighbor_count
        )
        tier = np.bincount(self.tier[self.compare(values, None).nearest]).argmax()
        return replace(
            extended,
            tier=np.r_[self.tier, np.full(len(values), tier)],
            tolerance=np.r_[self.tolerance, np.ones(len(values))],
        )

    def measure_speed_gaps(self, contexts: Sequence[Context]) -> Array:
        """Return the log ratio of each piece's speed to the nearest learned speed in its state, or 0 if unknown."""
        gaps = {}
        for context in set(contexts):
            speeds = self.get_speeds(context.state)
            gaps[context] = np.abs(np.log(speeds / get_speed(context))).min() if context.rpm and len(speeds) else 0.0
        return np.array([gaps[context] for context in contexts])

    def find_neighborhoods(self) -> Array:
        """Return the indices of the entries nearest to each entry, itself included."""
        batches = []
        for start in range(0, len(self), _BATCH_SIZE):
            steady = self.blocks.steady[start : start + _BATCH_SIZE]
            band_weights = np.full_like(steady, 1 / steady.shape[1])
            batches.append(self._find_nearest(steady, band_weights, np.ones((len(steady), len(self)), bool))[0])
        return np.vstack(batches)

    def compare(self, values: Array, contexts: Sequence[Context] | None, mask: Array | None = None) -> Comparison:
        """Compare pieces with their nearest entries of the same speed and state.

        Args:
            values: Features, shape ``(pieces, columns)``.
            contexts: The speed and state of each piece, if known.
            mask: The entries that may be used: shape ``(entries,)`` or ``(pieces, entries)``. By default all.
        """
        contexts = contexts or [Context()] * len(values)
        mask = np.ones(len(self), bool) if mask is None else mask
        batches = []
        for start in range(0, len(values), _BATCH_SIZE):
            rows = slice(start, start + _BATCH_SIZE)
            if mask.ndim == 1:
                by_context = {context: self._select_candidates(context, mask) for context in set(contexts[rows])}
                candidates = [by_context[context] for context in contexts[rows]]
            else:
                candidates = list(map(self._select_candidates, contexts[rows], mask[rows]))
            batches.append(self._compare_batch(np.asarray(values[rows], np.float32), contexts[rows], candidates))
        return batches[0] if len(batches) == 1 else Comparison.concatenate(batches)

    def _select_candidates(self, context: Context, mask: Array) -> tuple[ContextCoverage, Array, Array]:
        """Return the coverage, and the entries at this speed or else at the nearest speeds below and above it."""
        same_state = mask & self.match_state(context.state)
        if not same_state.any():
            return ContextCoverage.NEW_STATE, mask, mask
        rpm = get_speed(context)
        has_speed = same_state & (self.rpm > 0)
        if not rpm or not has_speed.any():
            return ContextCoverage.KNOWN, same_state, same_state
        log_ratios = np.log(np.maximum(self.rpm, 1e-3) / rpm)
        same_speed = has_speed & (np.abs(log_ratios) <= SAME_SPEED)
        if same_speed.any():
            return ContextCoverage.KNOWN, same_speed | (same_state & ~has_speed), same_speed
        sides = [side for side in (has_speed & (log_ratios < 0), has_speed & (log_ratios > 0)) if side.any()]
        gaps = [np.abs(log_ratios[side]).min() for side in sides]
        nearest = [side & (np.abs(log_ratios) <= gap + SAME_SPEED) for side, gap in zip(sides, gaps)]
        if len(sides) > 1:
            return ContextCoverage.INTERPOLATED, nearest[0], nearest[1]
        coverage = ContextCoverage.EXTRAPOLATED if gaps[0] <= _MAX_EXTRAPOLATION else ContextCoverage.NEW_SPEED
        return coverage, nearest[0], nearest[0]

    def _compare_batch(
        self, values: Array, contexts: Sequence[Context], candidates: list[tuple[ContextCoverage, Array, Array]]
    ) -> Comparison:
        coverage, slower, faster = map(np.array, zip(*candidates))
        rpm = np.array([get_speed(context) for context in contexts]) * (coverage != ContextCoverage.KNOWN)
        residuals, nearest = self._compute_residuals(values, slower, rpm)
        rows = np.flatnonzero(coverage == ContextCoverage.INTERPOLATED)
        if len(rows):
            residuals.intersect(rows, self._compute_residuals(values[rows], faster[rows], rpm[rows])[0])
        return Comparison(residuals, coverage, nearest)

    def _compute_residuals(self, values: Array, candidates: Array, rpm: Array) -> tuple[Residuals, Array]:
        index = self._index
        observed = self.features.split_blocks(values)
        excess_db = _compute_level_excess(observed)
        sustained_db = np.maximum(excess_db - index.normal_excess_db - _WEIGHTING_MARGIN_DB, 0).min(axis=1)
        band_weights = 1 / (1 + np.square(apply_max_filter(sustained_db, 1)))
        band_weights /= band_weights.sum(axis=1, keepdims=True)

        neighbors, distances = self._find_nearest(observed.steady, band_weights, candidates)
        nearest = neighbors[:, 0]
        weights = (distances[:, :1] / distances[:, : self.neighbor_count]) ** _WEIGHT_EXPONENT
        speed_ratios = None
        if rpm.any():
            speed_ratios = np.where((rpm > 0) & (self.rpm[nearest] > 0), rpm / np.maximum(self.rpm[nearest], 1e-3), 1)
        neighbor_values = self.values[neighbors, : self.features.comparison_width]
        neighborhood = Neighborhood(
            blocks=self.features.split_blocks(neighbor_values),
            weights=weights / weights.sum(axis=1, keepdims=True),
            prominences=index.prominences[:, neighbors].max(axis=2),
            speed_ratios=speed_ratios,
        )
        # Variation that is normal for the nearest state is not transient sound.
        normal_excess_db = np.maximum(index.normal_excess_db, index.level_excess_db[nearest])
        excess_db = np.maximum(excess_db - normal_excess_db - _TRANSIENT_MARGIN_DB, 0)
        residuals = self.aligner.compute_residuals(observed, neighborhood, band_weights, excess_db)

        if self.entries.shape[1] > self.features.width:
            embeddings = self.values[neighbors, self.features.width :]
            differences = np.linalg.norm(values[:, None, self.features.width :] - embeddings, axis=2)
            relative = (differences / (np.linalg.norm(embeddings, axis=2) + 1e-9)).min(axis=1)
            residuals.embedding[:] = relative / (1 + _EMBEDDING_DISCOUNT * residuals.transient_db.mean(axis=1))
        return residuals, nearest

    def _find_nearest(self, steady: Array, band_weights: Array, candidates: Array) -> tuple[Array, Array]:
        """Return the nearest candidates in order, and their gain-compensated distances in dB.

        Squared distances give a shortlist by matrix products. Absolute distances then rank it, because one changed
        band affects them less.
        """
        index = self._index
        weighted = band_weights * (steady - index.mean_spectrum)
        gains = weighted.sum(axis=1, keepdims=True) - band_weights @ index.centered
        squared = band_weights @ index.centered_squares - 2 * weighted @ index.centered
        squared -= (1 - _GAIN_COST) * np.square(gains)
        squared[~candidates] += _EXCLUDED
        count = min(_SHORTLIST_SIZE, len(self))
        shortlist = np.argpartition(squared, count - 1, axis=1)[:, :count]
        rows = np.arange(len(shortlist))[:, None]
        gains = gains[rows, shortlist]
        differences = np.abs(steady[:, None] - self.blocks.steady[shortlist] - gains[..., None])
        distances = np.einsum("nkb,nb->nk", differences, band_weights) + _GAIN_COST * np.abs(gains) + _MIN_DISTANCE_DB
        distances[~candidates[rows, shortlist]] += _EXCLUDED
        order = np.argsort(distances, axis=1, kind="stable")
        shortlist = shortlist[rows, order]
        distances = distances[rows, order]
        return np.where(distances < _EXCLUDED, shortlist, shortlist[:, :1]), distances


def get_speed(context: Context) -> float:
    """Return the speed in rpm: 0 if it is unknown, and otherwise at least 1, even at a standstill."""
    return 0.0 if context.rpm is None else max(1.0, abs(context.rpm))


def select_evenly(count: int, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced indices in ``range(count)``."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def _compute_level_excess(blocks: FeatureBlocks) -> Array:
    """Return ``(pieces, 2, bands)``: the mean level and the upper level minus the steady level, in dB."""
    return smooth_bands(np.stack([blocks.mean, blocks.upper], axis=1) - blocks.steady[:, None], 1 / 3)
