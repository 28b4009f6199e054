"""The detector: it passes nuisance changes, describes a fault, and answers ``unknown`` when it cannot tell."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from machinear.core import UNKNOWN, Array, Cause, Context, InputError, Row
from machinear.dsp.quality import is_dead
from machinear.features.base import Extractor
from machinear.features.cache import extract_cached
from machinear.runtime.archive import require
from machinear.tasks.detection import explanation
from machinear.tasks.detection.autoencoder import Reconstruction, convert_to_scores
from machinear.tasks.detection.base import ANOMALOUS, NORMAL, DetectionResult, DetectorModel, Spectra
from machinear.tasks.detection.calibration import DEFAULT_FALSE_ALARM_RATE, Calibration, Measure, compute_norm
from machinear.tasks.detection.explanation import Change
from machinear.tasks.detection.memory_bank import Comparison, ContextCoverage, MemoryBank, select_evenly
from machinear.tasks.detection.residuals import Residuals
from machinear.tasks.detection.statistical import StatisticalIndex, StatisticalScorer

STOP_DB = 8.0  # This far below its quietest running, a machine has stopped if its spectrum has also changed.
CERTAIN_STOP_DB = 20.0  # This far below, it has stopped in any case.
_QUIET_QUANTILE = 0.05  # Rarer and quieter pieces are stops.
_CLIPPED_GAIN_DB = (10.0, 3.0)  # The gain at which clipping is blamed, for a normal and for an anomalous score.
_DURATION_TOLERANCE = 0.03  # Pieces that are this much shorter than the training pieces count as whole.
_TRANSIENT_SCALE_DB = 1.0  # RMS transient sound that halves the statistical evidence.
# A reliable statistical scorer ranks pieces better, so the comparator keeps its threshold but its scores below and
# above it are raised to these powers.
_COMPARATOR_EXPONENTS = (3.0, 0.5)
_MAX_ADAPTED_COUNT = 300
_ADAPTATION_FOLD_COUNT = 3
_MIN_CALIBRATED_COUNT = 20  # With fewer new pieces, adaptation scales an existing calibration instead.
_TOLERANCE_QUANTILE = 0.9
_TOLERANCE_MARGIN = 1.15
_MAX_TOLERANCE = 3.0
_MAX_LISTED_STATES = 8
_CAUSE_BY_MEASURE = {
    Measure.SPECTRUM: Cause.SPECTRUM,
    Measure.BAND: Cause.BAND,
    Measure.TONE: Cause.TONE,
    Measure.ROUGHNESS: Cause.ROUGHNESS,
    Measure.RIDGE: Cause.TONE,
    Measure.BURST: Cause.BAND,
}


class Scoring(NamedTuple):
    """The result of both scorers, with one row per piece.

    Attributes:
        evidence: The comparator's evidence for each `Measure`.
        scores: The combined score.
        is_statistical: Whether the statistical scorer gave the higher score.
        speed_changes: The evident relative change of speed, or 0.
    """

    comparison: Comparison
    evidence: Array
    scores: Array
    is_statistical: Array
    speed_changes: Array


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class NormalDetector(DetectorModel):
    """Scores each piece against stored normal pieces, with a comparator and a statistical scorer.

    Attributes:
        memory: The normal pieces.
        calibrations: One for each tier of `memory`, so that a high-variance state does not desensitise another.
        between: The calibration for speeds between the learned ones, if there are several.
        between_gap: The log speed ratio to the nearest learned speed at which `between` was measured; 0 for any.
        statistical: The statistical scorer, if there was enough training sound.
        quiet_db: The level of the quietest normal running.
        stop_db: The level of the stops in the training sound, if it had any.
        held_out: The score, the strongest measure and its frequency for each held-out piece, in order of time.
        probes: Features of barely detected synthetic faults, by which a later adaptation is checked.
        network: If present it gives the score, 1 at `network_limit`, and `memory` only describes the change.
    """

    tag: ClassVar[str] = "NormalDetector"
    memory: MemoryBank
    calibrations: tuple[Calibration, ...]
    between: Calibration | None = None
    between_gap: float = 0.0
    statistical: StatisticalScorer | None = None
    quiet_db: float
    stop_db: float | None = None
    held_out: Array = field(default_factory=lambda: np.empty((0, 3)))
    probes: tuple[Array, ...] = ()
    encoder: Extractor | None = None
    network: Reconstruction | None = None
    network_limit: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(np.isin(self.memory.tier, range(len(self.calibrations))).all(), "each tier must have a calibration")
        require(self.held_out.shape[1:] == (3,), f"held_out must have 3 columns, got shape {self.held_out.shape}")
        require(self.network_limit > -20, f"network_limit must exceed -20, got {self.network_limit}")

    @property
    def can_adapt(self) -> bool:
        return self.network is None

    @property
    def extractors(self) -> tuple[Extractor, ...]:
        return (self.memory.features,)

    @cached_property
    def _statistical_index(self) -> StatisticalIndex | None:
        return StatisticalIndex(self.statistical, self.memory) if self.statistical else None

    def extract_features(self, pieces: Array, rate_hz: int) -> Array:
        """Return the input of `predict_from_features` and `adapt_to` for ``(pieces, samples)``. It holds no speech."""
        values = extract_cached(self.memory.features, pieces, rate_hz)
        return np.hstack([values, self.encoder(pieces, rate_hz)], dtype=np.float32) if self.encoder else values

    def compute_network_scores(self, pieces: Array, rate_hz: int) -> Array | None:
        """Return the network's scores for ``(pieces, samples)``, or None if there is no network."""
        if self.network is None:
            return None
        return convert_to_scores(self.network.compute_z_scores(self.network.image(pieces, rate_hz)), self.network_limit)

    def predict_batch(
        self, pieces: Array, rate_hz: int, contexts: Sequence[Context] | None = None
    ) -> list[DetectionResult]:
        if self.is_short(pieces, rate_hz):
            text = f"only {pieces.shape[1] / rate_hz:.2g} s of sound, and the model needs {self.piece_s:g} s"
            results = [DetectionResult(2 * self.threshold, UNKNOWN, text, Cause.SHORT)] * len(pieces)
        else:
            values = self.extract_features(pieces, rate_hz)
            results = self.predict_from_features(values, contexts, None, self.compute_network_scores(pieces, rate_hz))
        no_signal = DetectionResult(2 * self.threshold, UNKNOWN, Cause.NO_SIGNAL.value, Cause.NO_SIGNAL)
        return [no_signal if is_silent else result for is_silent, result in zip(is_dead(pieces), results)]

    def predict_from_features(
        self,
        values: Array,
        contexts: Sequence[Context] | None = None,
        mask: Array | None = None,
        network_scores: Array | None = None,
    ) -> list[DetectionResult]:
        """Return a result for each piece.

        Args:
            values: The result of `extract_features`.
            contexts: The speed and state of each piece, if known.
            mask: The entries of `memory` to compare with: shape ``(entries,)`` or ``(pieces, entries)``.
            network_scores: The result of `compute_network_scores`.
        """
        if not len(values):
            return []
        values = np.asarray(values, np.float32)
        scoring = self.compute_scores(values, contexts, mask)
        residuals = scoring.comparison.residuals
        scores = scoring.scores if network_scores is None else network_scores
        levels_db = self.memory.features.compute_level_db(values)
        is_masked = explanation.detect_masking(residuals)
        is_music = np.zeros(len(values), bool)
        if network_scores is None and ((scores > self.threshold) & residuals.cell_note_db.any(axis=1)).any():
            without_notes = scoring.comparison._replace(residuals=residuals.mask_notes())
            is_music = self._compute_comparator_scores(values, contexts, without_notes)[1] <= self.threshold
        results = []
        for index, score in enumerate(scores.tolist()):
            piece_residuals = residuals[index]
            is_anomalous = score > self.threshold
            label, change = self._check_stop(levels_db[index], scoring.evidence[index])
            if change is None:
                context = contexts[index] if contexts else Context()
                change = self._check_context(context, scoring.comparison.coverage[index], is_anomalous)
                change = change or self._check_recorder(values[index], piece_residuals, is_anomalous)
            if change is None and is_anomalous:
                piece_mask = mask if mask is None or mask.ndim == 1 else mask[index]
                label, change = self._explain_anomaly(values, scoring, index, piece_mask, is_music[index])
            elif change is None and is_masked[index]:
                change = Change("drowned by passing sound", Cause.PASSING)
            elif change is None:
                label = NORMAL
                change = explanation.describe_nuisance(
                    self.memory.aligner, piece_residuals, scoring.speed_changes[index]
                )
            # Only what is known to be normal scores under the threshold.
            score = min(score, self.threshold) if label == NORMAL else max(score, self.threshold * (1 + 1e-4))
            results.append(DetectionResult(score, label, *change, round(float(piece_residuals.gain_db), 1)))
        return results

    def compute_scores(
        self,
        values: Array,
        contexts: Sequence[Context] | None,
        mask: Array | None = None,
        comparison: Comparison | None = None,
    ) -> Scoring:
        """Run both scorers. The arguments are those of `predict_from_features`, and the comparison if it is at hand."""
        memory = self.memory
        comparison = comparison or memory.compare(values, contexts, mask)
        evidence, scores = self._compute_comparator_scores(values, contexts, comparison)
        is_known = comparison.coverage == ContextCoverage.KNOWN
        tones = memory.features.split_blocks(values).tones
        speed_changes = is_known * explanation.estimate_speed_changes(
            memory.aligner, tones, memory.blocks.tones[comparison.nearest]
        )
        index = self._statistical_index
        if index is None:
            return Scoring(comparison, evidence, scores, np.zeros(len(values), bool), speed_changes)

        # The statistical scorer compensates for nothing, so it counts only under the learned conditions.
        transient_power = np.square(comparison.residuals.transient_db / _TRANSIENT_SCALE_DB).mean(axis=1)
        weights = self._compute_confidence(values, comparison) * is_known * (speed_changes == 0)
        weights /= 1 + (1 - index.scorer.impulsiveness) * transient_power
        statistical_scores = index.compute_scores(values, mask, weights)
        exponents = np.where(scores < 1, *_COMPARATOR_EXPONENTS) ** (index.scorer.reliability * is_known)
        scores = scores**exponents
        combined = np.maximum(scores, statistical_scores)
        return Scoring(comparison, evidence, combined, (statistical_scores > scores) & (scores <= 1), speed_changes)

    def _compute_comparator_scores(
        self, values: Array, contexts: Sequence[Context] | None, comparison: Comparison
    ) -> tuple[Array, Array]:
        """Return each piece's evidence for each `Measure`, and its score."""
        tiers = self.memory.tier[comparison.nearest]
        evidence = np.empty((len(tiers), len(Measure)))
        scores = np.empty(len(tiers))
        for tier in set(tiers.tolist()):
            rows = slice(None) if (tiers == tier).all() else tiers == tier
            evidence[rows], scores[rows] = self.calibrations[tier].compute_evidence(comparison.residuals[rows])
        is_new = comparison.coverage != ContextCoverage.KNOWN
        if self.between and contexts and is_new.any():
            between_evidence, between_scores = self.between.compute_evidence(comparison.residuals[is_new])
            if self.between_gap:
                # Calibration left out whole speeds, so its gaps were wider. Thresholds grow linearly with the gap.
                gaps = self.memory.measure_speed_gaps(contexts)[is_new, None]
                weights = np.minimum(gaps / self.between_gap, 1)
                known_evidence = np.maximum(evidence[is_new], between_evidence) + 1e-9
                between_evidence = 1 / (weights / (between_evidence + 1e-9) + (1 - weights) / known_evidence)
                between_scores = np.maximum(between_scores, compute_norm(between_evidence))
            evidence[is_new] = between_evidence
            scores[is_new] = between_scores
        confidence = self._compute_confidence(values, comparison)
        return evidence * confidence[:, None], scores * confidence

    def _compute_confidence(self, values: Array, comparison: Comparison) -> Array:
        """Return the factor on each piece's score. A shorter piece is averaged less, so it scatters more."""
        durations_s = self.memory.features.split_blocks(values).duration_s
        completeness = np.minimum(durations_s / self.piece_s + _DURATION_TOLERANCE, 1)
        return np.sqrt(completeness) / self.memory.tolerance[comparison.nearest]

    def _check_stop(self, level_db: float, evidence: Array) -> tuple[str, Change | None]:
        """Return the label and the change of a stopped machine, or ``unknown`` and None if it runs."""
        drop_db = self.quiet_db - level_db
        if not (drop_db > CERTAIN_STOP_DB or (drop_db > STOP_DB and evidence[Measure.SPECTRUM] > 1)):
            return UNKNOWN, None
        is_learned = self.stop_db is not None and abs(level_db - self.stop_db) < CERTAIN_STOP_DB / 2
        return NORMAL if is_learned else UNKNOWN, Change(Cause.STOPPED.value, Cause.STOPPED)

    def _check_context(self, context: Context, coverage: int, is_anomalous: bool) -> Change | None:
        if coverage == ContextCoverage.NEW_STATE:
            known = ", ".join(self.memory.states[:_MAX_LISTED_STATES])
            return Change(f"the state {context.state!r} is new; it knows {known}", Cause.NEW_STATE)
        if coverage == ContextCoverage.NEW_SPEED or (is_anomalous and coverage == ContextCoverage.EXTRAPOLATED):
            speeds = self.memory.get_speeds(context.state)
            span = " to ".join(dict.fromkeys(f"{rpm:.0f}" for rpm in (speeds.min(), speeds.max())))
            return Change(f"{context.rpm:.0f} rpm is a new speed; it knows {span} rpm", Cause.NEW_SPEED)
        return None

    def _check_recorder(self, values: Array, residuals: Residuals, is_anomalous: bool) -> Change | None:
        if residuals.gain_db > _CLIPPED_GAIN_DB[is_anomalous] and self.memory.features.split_blocks(values).clipped:
            return Change(f"clipped, at {residuals.gain_db:+.0f} dB overall: lower the gain", Cause.CLIPPED)
        return None

    def _explain_anomaly(
        self, values: Array, scoring: Scoring, index: int, mask: Array | None, is_music: bool
    ) -> tuple[str, Change]:
        """Return the label and the change of the piece at `index`, which scores above the threshold."""
        grid = self.memory.aligner
        observed = self.memory.features.split_blocks(values[index])
        residuals = scoring.comparison.residuals[index]
        evidence = scoring.evidence[index]
        dropout_s = float(observed.dropout_s.sum())
        # No dropout makes a steady tone, and gaps that the normal sound has too are not dropouts.
        if (
            dropout_s
            and evidence[Measure.TONE] < 1
            and not self.memory.blocks.dropout_s.mean(axis=0).sum() > dropout_s / 2
        ):
            return UNKNOWN, Change(f"{1000 * dropout_s:.0f} ms of lost samples: check the connection", Cause.DROPOUTS)
        microphone_change = explanation.describe_microphone_change(grid, residuals, evidence)
        is_statistical = self._statistical_index is not None and scoring.is_statistical[index]
        if microphone_change and not is_statistical:
            return UNKNOWN, microphone_change
        if self._statistical_index and is_statistical:
            deviation = self._statistical_index.find_deviation(values[index], mask)
            return ANOMALOUS, explanation.describe_deviation(grid, deviation)
        if is_music:
            return UNKNOWN, Change("masked by changing tones, as of music", Cause.PASSING)
        return ANOMALOUS, explanation.describe_fault(grid, observed, residuals, evidence)

    def combine_results(self, results: Sequence[DetectionResult]) -> Row:
        """Return the worst piece's result, so that a short fault is not averaged away."""
        unmasked = [result for result in results if (result.label, result.cause) != (UNKNOWN, Cause.PASSING)]
        candidates = unmasked if 2 * len(unmasked) >= len(results) else results
        worst = max(candidates, key=lambda result: (result.label == ANOMALOUS, result.score))
        return {"label": worst.label} | worst._asdict() | {"score": round(worst.score, 5), "cause": str(worst.cause)}

    def get_held_out_rows(self) -> list[Row]:
        """Return a row for each training piece, scored without its own fold, in order of time."""
        return [
            {
                "start": index * self.piece_s,
                "end": (index + 1) * self.piece_s,
                "label": ANOMALOUS if score > self.threshold else NORMAL,
                "score": score,
                "cause": str(_CAUSE_BY_MEASURE.get(measure, Cause.KNOCKS)) if score > self.threshold else "",
                "change_hz": frequency_hz or None,
            }
            for index, (score, measure, frequency_hz) in enumerate(self.held_out.tolist())
        ]

    def adapt_to(self, values: Array, contexts: Sequence[Context] | None = None) -> Self:
        """Return a detector that also takes these pieces, in order of time, as normal.

        The new sound is calibrated by itself, and the limits for the known sound do not change.
        """
        if not self.can_adapt:
            raise InputError(f"A detector of the recipe {self.recipe!r} cannot adapt. Train it again with this sound.")
        indices = select_evenly(len(values), _MAX_ADAPTED_COUNT)
        values = np.asarray(values, np.float32)[indices]
        contexts = [contexts[index] if contexts else Context() for index in indices]
        old_count = len(self.memory)
        memory = self.memory.extend(values, contexts)
        folds = np.arange(len(values)) * _ADAPTATION_FOLD_COUNT // len(values)
        model = replace(
            self,
            memory=memory,
            statistical=self.statistical and self.statistical.extend(memory, folds),
            quiet_db=min(self.quiet_db, estimate_quiet_level_db(memory.features.compute_level_db(values))),
        )
        if len(values) < 2 * _ADAPTATION_FOLD_COUNT:
            return model
        comparison = memory.compare(values, contexts, folds[:, None] != np.r_[np.full(old_count, -1), folds])
        if len(values) >= _MIN_CALIBRATED_COUNT:
            # Half a minute shows too little of the tail to lower the minimum effect sizes.
            false_alarm_rate = min(self.metadata.get("false_alarms", 1), DEFAULT_FALSE_ALARM_RATE)
            calibration = Calibration.fit(comparison.residuals, false_alarm_rate)
            tier = np.r_[self.memory.tier, np.full(len(values), len(self.calibrations))]
            return replace(model, memory=replace(memory, tier=tier), calibrations=(*self.calibrations, calibration))
        scores = model._compute_comparator_scores(values, contexts, comparison)[1]
        tolerance = np.clip(_TOLERANCE_MARGIN * np.quantile(scores, _TOLERANCE_QUANTILE), 1, _MAX_TOLERANCE)
        tolerances = np.r_[self.memory.tolerance, np.full(len(values), tolerance)]
        return replace(model, memory=replace(memory, tolerance=tolerances))

    def _compute_spectra(self, pieces: list[Array], rate_hz: int) -> Spectra:
        values = np.vstack([self.extract_features(piece[None], rate_hz) for piece in pieces])
        scoring = self.compute_scores(values, None)
        worst = scoring.scores.argmax()
        observed_db = self.memory.features.split_blocks(values).mean[worst].astype(float)
        normal_db = observed_db - scoring.comparison.residuals.overall[worst]
        return Spectra(self.memory.aligner.band_hz, normal_db, observed_db)


def estimate_quiet_level_db(levels_db: Array) -> float:
    """Return the level of the quietest normal running among the levels of training pieces."""
    return float(np.quantile(levels_db, _QUIET_QUANTILE, method="higher"))
