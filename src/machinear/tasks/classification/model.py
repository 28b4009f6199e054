"""The frozen classifier."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from machinear.core import UNKNOWN, Array, Context, Row
from machinear.core.causes import Cause
from machinear.dsp.quality import is_dead
from machinear.features.base import Extractor
from machinear.features.cache import extract_cached
from machinear.features.spectral import SpectralFeatures
from machinear.runtime.archive import require
from machinear.runtime.model import AlarmBasis
from machinear.runtime.network import Network
from machinear.runtime.numerics import softmax
from machinear.runtime.piecewise import PieceModel
from machinear.tasks.classification.heads import AuxiliaryHead, Dense, PosteriorHead
from machinear.tasks.classification.novelty import (
    OTHER_SOUND_DESCRIPTION,
    ConditionNovelty,
    OperatingRange,
    OutOfDistributionCheck,
)

ClassifierHead = Dense | PosteriorHead | Network

_MAX_FAULTY_FRACTION = 0.1  # Of the pieces in a healthy row. False alarms explain up to this fraction.
_MAX_HEALTHY_PROBABILITY = 0.3  # A piece whose healthy classes sum to no more than this indicates a fault.


@dataclass(frozen=True, eq=False)
class ClassProfile:
    """Training statistics for reports.

    Attributes:
        means: Each class's mean features, ``(classes, features)``.
        spread: The standard deviation over all pieces, ``(features,)``.
    """

    tag: ClassVar[str] = "ClassProfile"
    means: Array
    spread: Array


class ClassificationResult(NamedTuple):
    """The class probabilities of a piece. If there is a `cause`, the label is `unknown` and `change` describes it."""

    probabilities: Array
    cause: str = Cause.NONE
    change: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassifierModel(PieceModel):
    """Predicts the class of each piece.

    Attributes:
        temperature: The divisor that calibrates the head's logits.
        encoder: An extractor whose columns follow those of `features`.
        auxiliary_heads: They revise the head's probabilities, in order.
        healthy: The classes that mean healthy.
    """

    tag: ClassVar[str] = "ClassifierModel"
    kind: ClassVar[str] = "classifier"
    alarm_basis: ClassVar[AlarmBasis] = AlarmBasis.PROBABILITY
    stored_names: ClassVar = {
        "distribution_check": "familiarity",
        "auxiliary_heads": "opinions",
        "operating_range": "operating",
    }
    classes: tuple[str, ...]
    features: Extractor
    head: ClassifierHead
    temperature: float
    distribution_check: OutOfDistributionCheck | None
    profile: ClassProfile | None = None
    encoder: Extractor | None = None
    auxiliary_heads: tuple[AuxiliaryHead, ...] = ()
    novelty: ConditionNovelty | None = None
    operating_range: OperatingRange | None = None
    healthy: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.classes) > 1, f"a classifier needs at least 2 classes, got {len(self.classes)}")
        require(self.temperature > 0, f"temperature must be positive, got {self.temperature}")

    @property
    def extractors(self) -> tuple[Extractor, ...]:
        return (self.features,)

    @property
    def class_labels(self) -> tuple[str, ...]:
        return self.classes

    @property
    def healthy_classes(self) -> tuple[str, ...]:
        return self.healthy

    def card(self) -> dict[str, Any]:
        operating_range = self.operating_range.to_card() if self.operating_range else {}
        return super().card() | {"classes": list(self.classes)} | operating_range | self.metadata

    def validate(self) -> None:
        super().validate()
        if self.auxiliary_heads or self.operating_range:
            with np.errstate(all="ignore"):
                self.predict_batch(np.ones((1, 2048), np.float32), self.rate_hz, [Context(1000.0)])

    def predict_batch(
        self, pieces: Array, rate_hz: int, contexts: Sequence[Context] | None = None
    ) -> list[ClassificationResult]:
        values = extract_cached(self.features, pieces, rate_hz)
        if self.encoder:
            values = np.hstack([values, self.encoder(pieces, rate_hz)])
        results = self.predict_from_features(values, contexts)
        for index in np.flatnonzero(is_dead(pieces)):
            uniform = np.full(len(self.classes), 1 / len(self.classes))
            results[index] = ClassificationResult(uniform, Cause.NO_SIGNAL, "no signal")
        return results

    def predict_from_features(
        self, values: Array, contexts: Sequence[Context] | None = None
    ) -> list[ClassificationResult]:
        """Return a result for each row of `values`, which has the columns of `features` and then of `encoder`."""
        contexts = contexts or [Context()] * len(values)
        probabilities = softmax(self.head(values) / self.temperature)
        require(probabilities.shape[1] == len(self.classes), "the head must have one output for each class")
        in_distribution = np.ones(len(values), bool)
        if isinstance(self.features, SpectralFeatures):
            for auxiliary_head in self.auxiliary_heads:
                probabilities = auxiliary_head.blend_probabilities(probabilities, self.features, values, contexts)
            if self.distribution_check:
                in_distribution = self.distribution_check.is_in_distribution(self.features, values)
        if self.novelty:
            probabilities = self.novelty.limit_confidence(probabilities, values)
        results = []
        for row, context, is_known in zip(probabilities, contexts, in_distribution):
            rejection = self.operating_range.check_context(context) if self.operating_range else None
            if rejection is None and not is_known:
                rejection = Cause.OTHER_SOUND, OTHER_SOUND_DESCRIPTION
            results.append(ClassificationResult(row, *(rejection or ())))
        return results

    def pool_results(self, results: Sequence[ClassificationResult]) -> ClassificationResult:
        """Average the pieces that have no `cause`, or return the commonest cause if most have one.

        A fault may be intermittent, so a healthy class also requires that few pieces indicate a fault.
        """
        if len(results) == 1:
            return results[0]
        accepted = [result for result in results if not result.cause]
        probabilities = np.mean([result.probabilities for result in accepted or results], axis=0)
        if 2 * len(accepted) < len(results):
            [(cause, _)] = Counter(result.cause for result in results if result.cause).most_common(1)
            return next(result for result in results if result.cause == cause)._replace(probabilities=probabilities)
        if self.classes[probabilities.argmax()] in self.healthy:
            faults = Counter(filter(None, map(self._describe_fault, results)))
            if faults.total() > _MAX_FAULTY_FRACTION * len(results):
                change = f"{faults.most_common(1)[0][0]}, {faults.total() / len(results):.0%} of the time"
                return ClassificationResult(probabilities, Cause.NOT_HEALTHY, change)
        return ClassificationResult(probabilities)

    def _describe_fault(self, result: ClassificationResult) -> str:
        """Return the fault that a piece indicates, or "" if it indicates none."""
        if result.cause:
            return result.change if result.cause in (Cause.NOT_HEALTHY, Cause.OTHER_SOUND) else ""
        if result.probabilities[[name in self.healthy for name in self.classes]].sum() > _MAX_HEALTHY_PROBABILITY:
            return ""
        return f"like {self.classes[result.probabilities.argmax()]}"

    def combine_results(self, results: Sequence[ClassificationResult]) -> Row:
        probabilities, cause, change = self.pool_results(results)
        index = int(probabilities.argmax())
        return {
            "label": UNKNOWN if cause else self.classes[index],
            "nearest": self.classes[index],
            "score": round(float(probabilities[index]), 4),
            "cause": str(cause),
            "change": change,
        }
