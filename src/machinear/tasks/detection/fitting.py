"""Fitting a detector to normal sound, and calibrating it on held-out sound."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from machinear.core import Array, Context, InputError, feedback
from machinear.features.base import Extractor
from machinear.tasks.base import Recipe
from machinear.tasks.detection import statistical
from machinear.tasks.detection.autoencoder import convert_to_scores
from machinear.tasks.detection.calibration import DEFAULT_FALSE_ALARM_RATE, Calibration, Measure, estimate_threshold
from machinear.tasks.detection.features import SteadyFeatures
from machinear.tasks.detection.memory_bank import (
    SAME_SPEED,
    Comparison,
    ContextCoverage,
    MemoryBank,
    get_speed,
    select_evenly,
)
from machinear.tasks.detection.model import STOP_DB, NormalDetector, estimate_quiet_level_db
from machinear.tasks.detection.outliers import MAX_OUTLIER_FRACTION, Outlier, find_outliers
from machinear.tasks.examples import Examples
from machinear.tasks.papers.dcase import Autoencoder
from machinear.tasks.splits import Split, factorize, make_grouped_split, make_time_block_split

MIN_PIECE_COUNT = 10
_MIN_HELD_OUT_GROUPS = 8  # Many groups sample future conditions. A few are more likely the machine's states.
_MAX_CALIBRATED_COUNT = 4000
_MAX_HELD_OUT_SPEEDS = 8
_MIN_STATISTICAL_COUNT = 100  # Entries needed to estimate a sub-band's covariance.
_MAX_STATISTICAL_COUNT = 10_000  # Its fit holds a matrix of entries by entries.
_MIN_TIER_COUNT = 30
_TIER_RATIO = 1.7  # Pieces whose error is within this factor of the lowest quintile's share a tier.
_MIN_TIER_ERROR_DB = 0.3


@dataclass(frozen=True)
class NearestNormal(Recipe):
    """The default detector.

    Attributes:
        neighbours: The number of nearest normal pieces that are averaged into the expected sound.
        remembered: The largest number of normal pieces to store, spread evenly over the data.
        outliers: The largest fraction of the pieces that may be left out as outliers.
    """

    neighbours: int = 4
    remembered: int = 2000
    outliers: float = MAX_OUTLIER_FRACTION

    def __post_init__(self) -> None:
        if not 1 <= self.neighbours <= self.remembered <= 50_000:
            raise InputError(
                f"1 <= neighbours <= remembered <= 50000 must hold, got {self.neighbours}, {self.remembered}."
            )
        if not 0 <= self.outliers <= 0.25:
            raise InputError(f"outliers must be from 0 to 0.25, got {self.outliers}.")


RECIPES: dict[str, NearestNormal | Autoencoder] = {"default": NearestNormal(), "autoencoder": Autoencoder()}


class FitResult(NamedTuple):
    """A fitted detector, and the data behind it.

    Attributes:
        indices: The indices of the learned pieces in the training set.
        split: The folds of those pieces.
        entry_folds: The fold of each entry of the memory bank.
        outliers: With their indices in the training set. Those that are no state were left out.
    """

    model: NormalDetector
    indices: Array
    split: Split
    entry_folds: Array
    outliers: list[Outlier]


@dataclass(eq=False)
class TrainingSet:
    """Features of pieces, from which detectors are fitted.

    Attributes:
        values: Shape ``(pieces, columns)``, in order of time.
        groups: The group code of each piece.
        recordings: The recording code of each piece.
        model_fields: The fields of `NormalDetector` that describe the recordings.
        stride: The number of pieces of sound that each piece stands for.
        groups_to_hold_out: With at least this many groups, calibration holds out whole groups.
    """

    features: SteadyFeatures
    values: Array
    contexts: Sequence[Context]
    groups: Array
    recordings: Array
    model_fields: dict[str, Any]
    stride: int = 1
    groups_to_hold_out: int = _MIN_HELD_OUT_GROUPS

    @property
    def piece_s(self) -> float:
        return self.model_fields["piece_s"]

    def fit_neighbors(self, indices: Array, false_alarm_rate: float, name: str, recipe: NearestNormal) -> FitResult:
        """Learn the pieces at `indices` as normal, with the recipe called `name`."""
        if not 0 < false_alarm_rate <= 0.5:
            raise InputError(f"false_alarms must be in (0, 0.5], got {false_alarm_rate}.")
        piece_count = len(indices)
        if piece_count < MIN_PIECE_COUNT:
            raise InputError(
                f"There are only {piece_count} normal pieces, and a detector needs at least {MIN_PIECE_COUNT}. "
                "Record a few minutes of the healthy machine."
            )
        levels_db = self.features.compute_level_db(self.values[indices])
        quiet_db = estimate_quiet_level_db(levels_db)
        is_stopped = levels_db < quiet_db - STOP_DB
        indices = indices[~is_stopped]
        outliers = []
        if self.features.is_extended:
            outliers = find_outliers(
                self.features,
                self.values[indices],
                self._get_contexts(indices),
                self.piece_s * self.stride,
                recipe.outliers,
            )
            outliers = [outlier._replace(piece=int(indices[outlier.piece])) for outlier in outliers]
            indices = np.setdiff1d(indices, [outlier.piece for outlier in outliers if not outlier.is_state]).astype(int)

        stored = select_evenly(len(indices), recipe.remembered)
        memory = MemoryBank.build(
            self.features, self.values[indices[stored]], self._get_contexts(indices[stored]), recipe.neighbours
        )
        split, comparison, calibrated = self._compare_held_out(memory, indices, stored)
        entry_folds = split.fold[stored]
        memory, calibrations = _calibrate_tiers(memory, stored, comparison, calibrated, false_alarm_rate)
        between, between_gap = self._calibrate_between_speeds(memory, indices, false_alarm_rate)
        model = NormalDetector(
            recipe=name,
            memory=memory,
            calibrations=calibrations,
            between=between,
            between_gap=between_gap,
            statistical=self._fit_statistical(memory, entry_folds, len(indices), false_alarm_rate),
            quiet_db=quiet_db,
            stop_db=float(np.median(levels_db[is_stopped])) if is_stopped.any() else None,
            metadata=_make_metadata(memory, piece_count, int(is_stopped.sum()), false_alarm_rate, split),
            **self.model_fields,
        )
        tested = indices[calibrated]
        mask = split.fold[calibrated, None] != entry_folds
        scoring = model.compute_scores(self.values[tested], self._get_contexts(tested), mask, comparison)
        measures = np.where(scoring.is_statistical, Measure.SPECTRUM, scoring.evidence.argmax(axis=1))
        tone_hz = memory.aligner.cell_hz[comparison.residuals.tones.argmax(axis=1)] * (measures == Measure.TONE)
        held_out = np.column_stack([scoring.scores, measures, tone_hz]).astype(np.float32)
        return FitResult(replace(model, held_out=held_out), indices, split, entry_folds, outliers)

    def _get_contexts(self, indices: Array) -> list[Context]:
        return [self.contexts[index] for index in indices]

    def _fit_statistical(
        self, memory: MemoryBank, folds: Array, piece_count: int, false_alarm_rate: float
    ) -> statistical.StatisticalScorer | None:
        duration_s = piece_count * self.stride * self.piece_s
        fold_count = len(np.unique(folds))  # A density needs a third fold, beside the piece's and the entry's.
        has_enough = (
            fold_count > 2 and duration_s > statistical.MIN_DURATION_S and len(memory) >= _MIN_STATISTICAL_COUNT
        )
        if not (self.features.is_extended and has_enough and len(memory) <= _MAX_STATISTICAL_COUNT):
            return None
        return statistical.StatisticalScorer.fit(memory, folds, duration_s, false_alarm_rate)

    def _compare_held_out(self, memory: MemoryBank, indices: Array, stored: Array) -> tuple[Split, Comparison, Array]:
        """Compare pieces with the other folds at their own speed and in their own state.

        Returns:
            The first split that keeps most pieces' conditions in training, the comparison, and the positions in
            `indices` of the compared pieces.
        """
        groups = self.groups[indices]
        contexts = self._get_contexts(indices)
        speed_bins = [round(math.log(max(get_speed(context), 1)) / SAME_SPEED / 2) for context in contexts]
        conditions = factorize([(speed_bin, context.state) for speed_bin, context in zip(speed_bins, contexts)])
        splits = [make_time_block_split(groups), make_time_block_split(conditions)]
        if len(np.unique(groups)) >= self.groups_to_hold_out:
            splits.insert(0, make_grouped_split(np.zeros(len(indices), int), groups, self.recordings[indices]))
        sample = np.union1d(select_evenly(len(indices), _MAX_CALIBRATED_COUNT), stored)
        for split in splits:
            tests = {fold: sample[split.fold[sample] == fold] for fold in np.unique(split.fold[sample])}
            batches = [
                memory.compare(
                    self.values[indices[test]], self._get_contexts(indices[test]), split.fold[stored] != fold
                )
                for fold, test in feedback.track_progress(tests.items(), "Calibrating", len(tests))
            ]
            comparison = Comparison.concatenate(batches).select(np.argsort(np.concatenate(list(tests.values()))))
            is_known = comparison.coverage == ContextCoverage.KNOWN
            if 2 * is_known.sum() > len(sample):
                return split, comparison.select(is_known), sample[is_known]
        return split, comparison, sample

    def _calibrate_between_speeds(
        self, memory: MemoryBank, indices: Array, false_alarm_rate: float
    ) -> tuple[Calibration | None, float]:
        """Calibrate for new speeds by leaving out each learned one. Return also the median gap to the others."""
        trials = list(self._compare_without_each_speed(memory, indices))
        if not trials:
            return None, 0.0
        residuals, coverage, _ = Comparison.concatenate([comparison for comparison, _ in trials])
        gaps = np.concatenate([np.full(len(comparison.nearest), gap) for comparison, gap in trials])
        is_usable = coverage == ContextCoverage.INTERPOLATED
        if is_usable.sum() < MIN_PIECE_COUNT:
            is_usable = coverage != ContextCoverage.NEW_STATE
        if is_usable.sum() < MIN_PIECE_COUNT:
            return None, 0.0
        return Calibration.fit(residuals[is_usable], false_alarm_rate), float(np.median(gaps[is_usable]))

    def _compare_without_each_speed(self, memory: MemoryBank, indices: Array) -> Iterator[tuple[Comparison, float]]:
        known_speeds = np.log(np.unique(memory.rpm[memory.rpm > 1]))
        max_gap = np.diff(known_speeds).max(initial=0)
        if max_gap <= SAME_SPEED:
            return
        speeds = np.log([max(get_speed(context), 1e-3) for context in self._get_contexts(indices)])
        is_tested = np.zeros(len(indices), bool)
        for speed in known_speeds[select_evenly(len(known_speeds), _MAX_HELD_OUT_SPEEDS)]:
            gaps = np.abs(np.log(np.maximum(memory.rpm, 1e-3)) - speed)
            mask = (gaps > max(max_gap / 2, 1.5 * SAME_SPEED)) & (memory.rpm > 0)
            is_at_speed = ~is_tested & (np.abs(speeds - speed) < SAME_SPEED / 2)
            if is_at_speed.any() and mask.any():
                is_tested |= is_at_speed
                test = indices[is_at_speed]
                test = test[select_evenly(len(test), _MAX_CALIBRATED_COUNT // _MAX_HELD_OUT_SPEEDS)]
                yield memory.compare(self.values[test], self._get_contexts(test), mask), float(gaps[mask].min())


class DetectorData(TrainingSet):
    """The `TrainingSet` of `examples`.

    Args:
        examples: The clips and their pieces.
        groups: A code for each piece or, if the pieces are not known yet, a name for each clip.
        max_hz: The upper limit of the band.
        encoder: Adds an embedding to the features.
        is_extended: False for the faster detector inside a classifier, which has only the basic comparator.
    """

    def __init__(
        self,
        examples: Examples,
        groups: Array,
        max_hz: float = math.inf,
        encoder: Extractor | None = None,
        is_extended: bool = False,
    ) -> None:
        self.examples = examples
        has_pieces = bool(examples.pieces)
        features = SteadyFeatures.for_band(min(examples.flat_hz, max_hz), examples.piece_s, is_extended)
        blocks = [examples.extract_features(extractor) for extractor in (features, encoder) if extractor]
        super().__init__(
            features=features,
            values=np.hstack(blocks, dtype=np.float32),
            contexts=examples.contexts,
            groups=factorize(groups if has_pieces else examples.broadcast_to_pieces(groups)),
            recordings=examples.get_recording_ids(),
            model_fields={
                "rate_hz": examples.rate_hz,
                "max_hz": min(examples.top_hz, max_hz),
                "encoder": encoder,
                "band_check": examples.band_check if examples.top_hz <= max_hz else None,
                **examples.model_fields,
            },
            stride=examples.stride,
        )

    def fit(
        self,
        selection: Array | slice = slice(None),
        false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE,
        name: str = "default",
        recipe: NearestNormal | Autoencoder = RECIPES["default"],
        seed: int = 0,
        jobs: int | None = None,
    ) -> FitResult:
        """Learn the pieces in `selection`, a mask or indices, as normal."""
        indices = np.arange(len(self.values))[selection]
        if isinstance(recipe, NearestNormal):
            return self.fit_neighbors(indices, false_alarm_rate, name, recipe)
        # The published baseline learns every piece.
        result = self.fit_neighbors(indices, false_alarm_rate, name, NearestNormal(outliers=0))
        examples = self.examples
        image = recipe.features(examples.rate_hz, examples.flat_hz, examples.piece_s)
        images = examples.extract_features(image)[result.indices]
        network, z_scores, metadata = recipe.fit_network(image, images, result.split, seed, jobs)
        z_scores = z_scores[np.isfinite(z_scores)]
        limit = estimate_threshold(z_scores, false_alarm_rate)
        held_out = np.zeros((len(z_scores), 3), np.float32)
        held_out[:, 0] = convert_to_scores(z_scores, limit)
        model = replace(
            result.model,
            network=network,
            network_limit=limit,
            statistical=None,
            held_out=held_out,
            metadata=result.model.metadata | metadata,
        )
        return result._replace(model=model)


def _calibrate_tiers(
    memory: MemoryBank, stored: Array, comparison: Comparison, calibrated: Array, false_alarm_rate: float
) -> tuple[MemoryBank, tuple[Calibration, ...]]:
    """Group the entries by the variance of their spectrum, and calibrate each tier by itself.

    A held-out piece counts for the tier of its nearest entry, as a new piece will. A small last tier uses all pieces.
    """
    residuals, _, nearest = comparison
    errors = np.interp(stored, calibrated, np.square(residuals.spectrum).mean(axis=1))
    local_errors_db = np.sqrt(errors[memory.find_neighborhoods()].mean(axis=1) + _MIN_TIER_ERROR_DB**2)
    tier = memory.tier.copy()
    is_remaining = np.ones(len(memory), bool)
    calibrations = []
    while True:
        is_in_tier = is_remaining & (local_errors_db <= _TIER_RATIO * np.quantile(local_errors_db[is_remaining], 0.2))
        if is_in_tier[nearest].sum() < _MIN_TIER_COUNT or (is_in_tier == is_remaining).all():
            break
        calibrations.append(Calibration.fit(residuals[is_in_tier[nearest]], false_alarm_rate))
        is_remaining &= ~is_in_tier
        tier += is_remaining
    rows = is_remaining[nearest] if is_remaining[nearest].sum() >= _MIN_TIER_COUNT else slice(None)
    return replace(memory, tier=tier), (*calibrations, Calibration.fit(residuals[rows], false_alarm_rate))


def _make_metadata(
    memory: MemoryBank, piece_count: int, stop_count: int, false_alarm_rate: float, split: Split
) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "clips": piece_count,
        "false_alarms": false_alarm_rate,
        "held_out": split.describe(),
        "listens_to_hz": memory.features.bands_hz[-1],
    }
    speeds = memory.get_speeds(None)
    if len(speeds):
        metadata["rpm"] = [round(float(speeds.min())), round(float(speeds.max()))]
    if memory.states:
        metadata["states"] = list(memory.states)
    if stop_count:
        metadata["stops"] = stop_count
    return metadata
