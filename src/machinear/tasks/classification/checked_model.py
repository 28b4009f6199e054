"""A classifier that predicts a healthy class only for audio that its detector also finds normal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Self

from machinear.core import UNKNOWN, Array, Context
from machinear.core.causes import Cause
from machinear.features.base import Extractor
from machinear.runtime.archive import require
from machinear.tasks.classification.model import ClassificationResult, ClassifierModel
from machinear.tasks.detection.base import ANOMALOUS, NORMAL, DetectionResult
from machinear.tasks.detection.model import NormalDetector


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedClassifier(ClassifierModel):
    """A classifier with detectors that were trained on its healthy classes.

    Attributes:
        detectors: The first covers the whole band of the training audio. A second, if any, covers `max_hz`, for
            recordings with a narrower band.
    """

    tag: ClassVar[str] = "CheckedClassifier"
    detectors: tuple[NormalDetector, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.detectors, "a checked classifier needs at least one detector")

    @classmethod
    def from_classifier(cls, model: ClassifierModel, detectors: tuple[NormalDetector, ...]) -> Self:
        return cls(**{field.name: getattr(model, field.name) for field in fields(model)}, detectors=detectors)

    @property
    def extractors(self) -> tuple[Extractor, ...]:
        return self.features, *self.detectors[0].extractors

    def validate(self) -> None:
        super().validate()
        for detector in self.detectors:
            detector.validate()

    def predict_batch(
        self, pieces: Array, rate_hz: int, contexts: Sequence[Context] | None = None
    ) -> list[ClassificationResult]:
        def detect_pieces(indices: list[int]) -> list[DetectionResult]:
            selected_contexts = [contexts[index] if contexts else Context() for index in indices]
            return _run_detectors(self.detectors, pieces[indices], rate_hz, selected_contexts)

        return self.verify_results(super().predict_batch(pieces, rate_hz, contexts), detect_pieces)

    def verify_results(
        self, results: list[ClassificationResult], detect_pieces: Callable[[list[int]], list[DetectionResult]]
    ) -> list[ClassificationResult]:
        """Give a cause to each healthy result that is not normal, and distinguish a stop from another sound.

        Args:
            results: The classifier's results.
            detect_pieces: Returns the detector's results for the pieces at some indices.
        """
        indices = [
            index
            for index, (probabilities, cause, _) in enumerate(results)
            if cause == Cause.OTHER_SOUND or (not cause and self.classes[probabilities.argmax()] in self.healthy)
        ]
        results = list(results)
        for index, detection in zip(indices, detect_pieces(indices) if indices else []):
            result = results[index]
            if detection.label == ANOMALOUS and not result.cause:
                results[index] = result._replace(cause=Cause.NOT_HEALTHY, change=detection.change)
            elif detection.label == UNKNOWN and (not result.cause or detection.cause == Cause.STOPPED):
                results[index] = result._replace(cause=detection.cause, change=detection.change)
        return results


def _run_detectors(
    detectors: Sequence[NormalDetector], pieces: Array, rate_hz: int, contexts: list[Context]
) -> list[DetectionResult]:
    """Use the first detector whose band a piece contains. A codec may cut off well below the Nyquist frequency."""
    detector, *fallbacks = [detector for detector in detectors if detector.max_hz <= rate_hz / 2] or detectors[-1:]
    results = detector.predict_batch(pieces, rate_hz, contexts)
    if not (fallbacks and detector.band_check):
        return results
    indices = [
        index
        for index, result in enumerate(results)
        if result.label != NORMAL and detector.band_check.find_cutoff_hz(pieces[index], rate_hz)
    ]
    if indices:
        retried = _run_detectors(fallbacks, pieces[indices], rate_hz, [contexts[index] for index in indices])
        for index, result in zip(indices, retried):
            results[index] = result
    return results
