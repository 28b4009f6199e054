"""The frozen regressor."""

import math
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
from machinear.runtime.model import AlarmBasis
from machinear.runtime.piecewise import PieceModel
from machinear.tasks.classification.novelty import OTHER_SOUND_DESCRIPTION, OutOfDistributionCheck
from machinear.tasks.regression.features import LineFeatures
from machinear.tasks.regression.heads import AlignmentHead, GridPosterior, KernelHead, collect_evidence

ESTIMATED = "estimated"
"""The label of a row whose value can be trusted."""

_RANGE_TOLERANCE = 0.1  # Of the learned range. Estimates at its ends scatter outwards by less than this.
_SIGNIFICANT_DIGITS = 4  # Of the learned range. No estimate is more precise.


class RegressionResult(NamedTuple):
    """A piece's ``(value, low, high)``, or None with no signal. If there is a `cause`, the label is `unknown`."""

    estimate: Array | None
    cause: str = Cause.NONE
    change: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class RegressorModel(PieceModel):
    """Estimates a number and its 90% interval for each piece, from the audio alone.

    Attributes:
        target: The name of the column that it was trained on.
        alignment_head: None if line positions did not help on held-out pieces.
    """

    tag: ClassVar[str] = "RegressorModel"
    kind: ClassVar[str] = "regressor"
    alarm_basis: ClassVar[AlarmBasis] = AlarmBasis.VALUE
    target: str
    features: LineFeatures
    kernel_head: KernelHead
    alignment_head: AlignmentHead | None
    posterior: GridPosterior
    distribution_check: OutOfDistributionCheck

    @property
    def min_value(self) -> float:
        return self.posterior.min_value

    @property
    def max_value(self) -> float:
        return self.posterior.max_value

    @property
    def extractors(self) -> tuple[Extractor, ...]:
        return (self.features,)

    def card(self) -> dict[str, Any]:
        return super().card() | {"target": self.target, "range": [self.min_value, self.max_value]} | self.metadata

    def predict_batch(
        self, pieces: Array, rate_hz: int, contexts: Sequence[Context] | None = None
    ) -> list[RegressionResult]:
        """Ignore `contexts`, because the speed in them may be the value to estimate."""
        results = self.predict_from_features(extract_cached(self.features, pieces, rate_hz))
        for index in np.flatnonzero(is_dead(pieces)):
            results[index] = RegressionResult(None, Cause.NO_SIGNAL, "no signal")
        return results

    def predict_from_features(self, values: Array) -> list[RegressionResult]:
        """Return a result for each row of `values`, which has the columns of `features`."""
        evidence = collect_evidence(
            self.kernel_head,
            self.alignment_head,
            self.features.compute_broad_features(values),
            self.features.get_line_spectra(values),
            self.posterior.grid,
        )
        in_distribution = self.distribution_check.is_in_distribution(self.features.spectral, values)
        tolerance = _RANGE_TOLERANCE * self.posterior.span
        results = []
        for estimate, is_known in zip(self.posterior.estimate(evidence), in_distribution):
            if not is_known:
                results.append(RegressionResult(estimate, Cause.OTHER_SOUND, OTHER_SOUND_DESCRIPTION))
            elif self.min_value - tolerance <= estimate[0] <= self.max_value + tolerance:
                results.append(RegressionResult(estimate))
            else:
                side = "below" if estimate[0] < self.min_value else "above"
                change = f"{self.target} is {side} the learned range, {self.min_value:g} to {self.max_value:g}"
                results.append(RegressionResult(estimate, Cause.OUT_OF_RANGE, change))
        return results

    def combine_results(self, results: Sequence[RegressionResult]) -> Row:
        """Return the medians of the pieces that have no `cause`. If most have one, use those with the commonest."""
        selected = [result for result in results if not result.cause]
        if 2 * len(selected) < len(results):
            [(change, _)] = Counter(result.change for result in results if result.cause).most_common(1)
            selected = [result for result in results if result.change == change]
        estimate, cause, change = selected[0]
        columns: dict[str, float | None] = dict.fromkeys(("value", "low", "high"))
        if estimate is not None:
            if len(selected) > 1:
                estimate = np.median([result.estimate for result in selected], axis=0)
            decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(self.posterior.span))
            columns = {name: round(float(number), decimals) for name, number in zip(columns, estimate)}
        return {"label": UNKNOWN if cause else ESTIMATED, **columns, "cause": str(cause), "change": change}
