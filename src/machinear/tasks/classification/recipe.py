"""The interface of a classifier's recipe: an extractor, and a way to fit a head to its features."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import numpy as np

from machinear.core import Array, Context
from machinear.features.base import Extractor
from machinear.tasks.base import Recipe
from machinear.tasks.classification.heads import ContextHead, RegimeMixture
from machinear.tasks.classification.model import ClassifierHead
from machinear.tasks.classification.novelty import OutOfDistributionCheck
from machinear.tasks.splits import Split


@dataclass(frozen=True, eq=False)
class Fitting:
    """One training set.

    Attributes:
        features: The extractor.
        values: ``(pieces, ...)``: the columns of `features`, then those of the encoder if there is one.
        labels: ``(pieces,)`` class indices, from 0 with none missing.
        split: The folds for calibration.
        metadata: A recipe may add entries, which go into the model's card.
    """

    features: Any
    values: Array
    labels: Array
    split: Split
    seed: int
    metadata: dict[str, Any] = field(default_factory=dict)
    jobs: int | None = None
    contexts: Sequence[Context] = ()

    @property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    def select(self, mask: Array) -> Fitting:
        """Return the pieces in `mask`, with their labels renumbered."""
        return replace(
            self,
            values=self.values[mask],
            labels=np.unique(self.labels[mask], return_inverse=True)[1],
            split=self.split.select(mask),
            metadata={},
            contexts=list(compress(self.contexts, mask)),
        )


class CandidateHead(NamedTuple):
    """A way to fit an auxiliary head. If `is_preferred`, it is used unless it lowers held-out accuracy."""

    fit: Callable[[Fitting], RegimeMixture | ContextHead]
    is_preferred: bool


@dataclass(frozen=True)
class ClassifierRecipe(Recipe, ABC):
    """Features, and a head to fit to them. A subclass must implement `features` and `head`."""

    piece_s: ClassVar[float | None] = None
    """The piece length that the method prescribes, if any."""

    uses_validation_set: ClassVar[bool] = False
    """Whether the head is so costly that it is fitted once, and calibrated on `get_validation_mask`."""

    is_calibrated: ClassVar[bool] = False
    """Whether the head's probabilities need no temperature scaling."""

    @abstractmethod
    def features(self, rate_hz: int, max_hz: float) -> Extractor:
        """Return the extractor for audio at `rate_hz`, limited to the band below `max_hz`."""

    @abstractmethod
    def head(self, fitting: Fitting) -> ClassifierHead:
        """Return a head that is fitted to `fitting`."""

    def get_validation_mask(self, fitting: Fitting) -> Array:
        """Return the pieces that `head` does not train on."""
        return np.zeros(len(fitting.labels), bool)

    def list_bands_hz(self, rate_hz: int, top_hz: float) -> list[float]:
        """Return the upper band limits to try, narrowest first."""
        return [top_hz]

    def list_candidate_heads(self, fitting: Fitting) -> list[CandidateHead]:
        return []

    def fit_distribution_check(self, fitting: Fitting) -> OutOfDistributionCheck | None:
        return None
