"""What documents an alarm besides its clip: the detector's features of its rows, and spectra."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from machinear.alarms.records import Observation
from machinear.analysis.wear.baseline import compute_band_edges_hz, measure_sound
from machinear.core import Array, Audio, Row
from machinear.monitor.inference.rules import Prediction, Rule
from machinear.monitor.ring_buffer import RingBuffer
from machinear.monitor.store.evidence import Evidence

if TYPE_CHECKING:
    from machinear.tasks.detection.model import NormalDetector

MAX_EVIDENCE_PIECES = 60
_MIN_PIECE_INTERVAL_S = 0.5  # Features at a higher rate could carry speech.


@dataclass(eq=False)
class AlarmSound:
    """The features of the sound that an alarm reports, one piece for each row."""

    pieces: list[Evidence]
    _source: NormalDetector | None = field(default=None, init=False)
    _adapted: NormalDetector = field(init=False)
    _adapted_count: int = field(default=0, init=False)

    def score_residual(self, detector: NormalDetector, piece: Evidence, observation: Observation) -> Observation:
        """Return `observation` as `detector` would report its `piece` if this alarm's sound were normal."""
        # Adapting again only when the pieces have doubled bounds the total cost.
        if detector is not self._source or len(self.pieces) >= 2 * self._adapted_count:
            evidence = Evidence.concatenate(self.pieces)
            self._adapted = detector.adapt_to(evidence.features, evidence.contexts)
            self._adapted_count = len(self.pieces)
            self._source = detector
        [result] = self._adapted.predict_from_features(piece.features, piece.contexts)
        return observation._replace(
            label=result.label,
            score=result.score,
            cause=result.cause,
            change=result.change,
            change_hz=result.change_hz,
        )


def extract_evidence(rule: Rule, prediction: Prediction, ring: RingBuffer) -> Evidence | None:
    """Return the detector's features of a row's highest-scoring piece, or None if `rule` cannot adapt."""
    detector = rule.adaptable_detector
    samples = ring.read_range(prediction.start_s, prediction.end_s)
    rate_hz = ring.session.rate_hz
    piece_count = round(len(samples) / rate_hz / detector.piece_s) if detector else 0
    if not (detector and piece_count):
        return None
    pieces = samples[: len(samples) // piece_count * piece_count].reshape(piece_count, -1)
    features = detector.extract_features(pieces, rate_hz)
    if piece_count > 1:
        results = detector.predict_from_features(features, [prediction.context] * piece_count)
        features = features[[np.argmax([result.score for result in results])]]
    return Evidence(features, [prediction.context])


def may_store_evidence(rule: Rule, prediction: Prediction) -> bool:
    """Return whether a row's features may be stored. Of short rows, only one in several may."""
    stride = math.ceil(_MIN_PIECE_INTERVAL_S / rule.row_s) if rule.is_adaptable else 0
    return bool(stride) and round(prediction.start_s / rule.row_s) % stride == 0


def compute_alarm_spectra(rule: Rule, before: Array, prediction: Prediction, ring: RingBuffer) -> Row | None:
    """Return the detector's spectra of a row or, for another model, those of the audio `before` and in the row."""
    after = ring.read_range(prediction.start_s, prediction.end_s)
    rate_hz = ring.session.rate_hz
    if rule.detector and len(after):
        return _format_spectra(*rule.detector.compute_spectra(Audio(after, rate_hz)))
    if not (len(before) and len(after)):
        return None
    return convert_band_levels(rate_hz, *(measure_sound([part], rate_hz).bands_db for part in (before, after)))


def convert_band_levels(rate_hz: int, before_db: Array, after_db: Array) -> Row:
    """Return levels in the bands of `compute_band_edges_hz` as an alarm's spectra, in dB per hertz."""
    edges_hz = compute_band_edges_hz(rate_hz)
    bandwidth_db = 10 * np.log10(np.diff(edges_hz))
    return _format_spectra((edges_hz[1:] + edges_hz[:-1]) / 2, before_db - bandwidth_db, after_db - bandwidth_db)


def _format_spectra(hz: Array, before_db: Array, after_db: Array) -> Row:
    arrays = {"hz": hz, "before_db": before_db, "after_db": after_db}
    return {name: np.asarray(array, float).round(1).tolist() for name, array in arrays.items()}
